//! The registrations of this process.
//!
//! An allocator's hook may register and unregister. So nothing here calls `malloc` or `free` under
//! the lock, and only pinning calls them at all.

use std::iter;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::Instant;

use zerocopy::FromZeros;

use super::index::{Added, Index, Registrant, Removed};
use super::region::User;
use super::{Extent, Grant, Key, Pin, Pinner, Region, accessible, pin};
use crate::error::{Error, OsError, PinFailure, Refusal};
use crate::log;
use crate::log::{STUCK, Stuck};
use crate::sys::lock::{Lock, wait_until};
use crate::sys::pages::{PageVec, Pages, StableArray};

/// A transport whose peers reach our memory without our help, and so must track registrations.
pub trait Exposure: Send + Sync {
    /// Lets peers use a new registration, which may lie at an offset `in_pool`'s file.
    fn expose(&self, key: Key, extent: Extent, in_pool: Option<u64>);

    /// Refuses peers any new access under `key`.
    fn withdraw(&self, key: Key);

    /// Waits for the accesses that began before a withdrawal: under `key`, or under any. Says
    /// whether they ended before the `deadline`, if there is one.
    fn drain(&self, key: Option<Key>, deadline: Option<Instant>) -> bool;
}

/// A key as programs read it. It stays readable, and nonzero, for the life of the process.
#[derive(FromZeros)]
#[repr(C)]
pub struct KeyRecord([AtomicU64; 2]);

impl KeyRecord {
    /// The key that the record holds now.
    pub fn key(&self) -> Key {
        Key { id: self.0[0].load(Relaxed), token: self.0[1].load(Relaxed) }
    }
}

#[derive(FromZeros)]
#[repr(align(64))]
struct Slot {
    grant: Grant,
    record: KeyRecord,
    /// How many threads of this process are copying to or from the range for a peer.
    users: AtomicU32,
}

struct Table {
    index: Index,
    serial: u64,
    in_job: bool,
    exposure: Option<Arc<dyn Exposure>>,
    pinner: Option<Arc<dyn Pinner>>,
    /// The pin of each slot. Each transfer under way holds another reference to its pin.
    pins: Pins,
    /// A pinned registration has been made over a part of an earlier one, whose pages may differ.
    has_overlaps: bool,
}

type Pins = PageVec<Option<Arc<Pin>>>;

impl Table {
    const EMPTY: Self = Self {
        index: Index::new(),
        serial: 0,
        in_job: false,
        exposure: None,
        pinner: None,
        pins: Pins::new_in(Pages),
        has_overlaps: false,
    };

    fn find(&self, extent: Extent) -> Option<u32> {
        if self.pinner.is_some() { self.index.find_newest(extent) } else { self.index.find(extent) }
    }

    /// Where the pin of slot `number` goes, unless there is no memory for that.
    fn place_for_pin(&mut self, number: u32) -> Option<&mut Option<Arc<Pin>>> {
        let len = self.pins.len().max(number as usize + 1);
        self.pins.try_reserve(len - self.pins.len()).ok()?;
        self.pins.resize(len, None);
        self.pins.get_mut(number as usize)
    }
}

impl Slot {
    fn issue(&self, key: Key, extent: Extent) {
        self.record.0[0].store(key.id, Relaxed);
        self.record.0[1].store(key.token, Relaxed);
        self.grant.issue(key, extent);
    }
}

/// A set of registrations.
pub struct Registry {
    table: Lock<Table>,
    slots: StableArray<Slot>,
    /// Goes up, under the lock, whenever a pin is added or taken away.
    pin_changes: AtomicU64,
}

impl Registry {
    /// A registry with nothing in it.
    pub const fn empty() -> Self {
        Self {
            table: Lock::new(Table::EMPTY),
            slots: StableArray::empty(),
            pin_changes: AtomicU64::new(0),
        }
    }

    /// Lets peers read and write `extent`.
    ///
    /// # Safety
    /// While it is registered, the range must be memory that peers may use at any time.
    pub unsafe fn register(&self, extent: Extent) -> Result<(), Error> {
        self.add(extent, Registrant::Program, None).map(drop)
    }

    /// Registers `extent` under a key that no other registration shares, and gives that. Memory of
    /// the pool may lie at an offset `in_pool`'s file.
    ///
    /// # Safety
    /// As for [`register`](Self::register).
    pub unsafe fn register_own(&self, extent: Extent, in_pool: Option<u64>) -> Result<Key, Error> {
        Ok(self.add(extent, Registrant::Library, in_pool)?.expect("it shares no key"))
    }

    /// Adds a registration, and returns its key unless it shares that of an earlier one.
    fn add(
        &self,
        extent: Extent,
        registrant: Registrant,
        in_pool: Option<u64>,
    ) -> Result<Option<Key>, Error> {
        accessible::forget(extent);
        // Declared first, so that they are freed after unlocking.
        let (mut pinner, mut pin): (Option<Arc<dyn Pinner>>, _) = (None, None);
        let mut table = self.table.lock();
        let address = |pinner: &Option<Arc<dyn Pinner>>| {
            pinner.as_ref().map(|it| Arc::as_ptr(it).cast::<()>())
        };
        // A job may start or end while the lock is not held.
        while extent.size() > 0 && address(&pinner) != address(&table.pinner) {
            let current = table.pinner.clone();
            drop(table);
            pin = current.as_deref().and_then(|it| pin::for_peers(it, extent));
            pinner = current;
            table = self.table.lock();
        }
        if pinner.is_some() {
            self.pin_changes.fetch_add(1, SeqCst);
            let is_covered = |start| table.index.find(Extent { start, end: start + 1 }).is_some();
            table.has_overlaps |= is_covered(extent.start) || is_covered(extent.end - 1);
        }
        let is_apart = pinner.is_some() || registrant == Registrant::Library;
        let added = if is_apart {
            table.index.add_apart(extent, registrant)
        } else {
            table.index.add(extent)
        };
        let Added::New(number) = added.ok_or(Error::RegistryFull)? else { return Ok(None) };
        table.serial = table.serial.wrapping_add(1);
        let key = Key::new(number, table.serial);
        let issued = self.slots.get_or_grow(number).and_then(|slot| {
            let key = Self::keep_pin(&mut table, key, &mut pin)?;
            slot.issue(key, extent);
            table.exposure.iter().for_each(|exposure| exposure.expose(key, extent, in_pool));
            Some(key)
        });
        issued
            .map(Some)
            .ok_or(Error::RegistryFull)
            .inspect_err(|_| _ = table.index.remove(extent, registrant))
    }

    /// Moves `pin` into the table, if there is one, and returns `key` with the adapter's key in it.
    fn keep_pin(table: &mut Table, key: Key, pin: &mut Option<Arc<Pin>>) -> Option<Key> {
        let Some(adapter_key) = pin.as_ref().map(|pin| pin.remote_key) else { return Some(key) };
        std::mem::swap(table.place_for_pin(Key::slot_of(key.id))?, pin);
        Some(key.with_adapter_key(adapter_key))
    }

    /// Undoes one registration around `extent`. If that is the last under its key, no peer
    /// touches the range once this returns.
    ///
    /// While this rank's own transfers keep the range pinned, peers can reach it through the
    /// adapter too. So a caller that `may_wait` waits for those to end. An allocator's hook that
    /// was reached from the library may not, since it would keep them from ending. The last of them
    /// then unpins the range.
    pub fn unregister(&self, extent: Extent, may_wait: bool) -> Result<(), Error> {
        self.remove(extent, Registrant::Program, may_wait)
    }

    pub(super) fn unregister_own(&self, extent: Extent) -> Result<(), Error> {
        self.remove(extent, Registrant::Library, true)
    }

    /// Undoes the [`register_own`](Self::register_own) that gave `key`, and leaves any other
    /// registration of the same `extent`.
    pub fn unregister_key(&self, key: Key, extent: Extent) -> Result<(), Error> {
        self.release(true, |index| {
            let is_live = self.covers(key.fingerprint(), extent);
            is_live.then(|| index.remove_apart(Key::slot_of(key.id))).flatten()
        })
        .ok_or_else(|| unregistered(extent))
    }

    fn remove(&self, extent: Extent, registrant: Registrant, may_wait: bool) -> Result<(), Error> {
        self.release(may_wait, |index| index.remove(extent, registrant))
            .ok_or_else(|| unregistered(extent))
    }

    /// Ends the registration that `remove` takes out of the index, if it finds one.
    fn release(
        &self,
        may_wait: bool,
        remove: impl FnOnce(&mut Index) -> Option<Removed>,
    ) -> Option<()> {
        let mut table = self.table.lock();
        let removed = remove(&mut table.index)?;
        if let Removed::Released(number) = removed {
            let (slot, exposure) = (self.slot(number), table.exposure.clone());
            let key = Self::revoke(slot, exposure.as_deref());
            let pin = table.pins.get_mut(number as usize).and_then(Option::take);
            let pinned = pin.map(|pin| (pin, table.pinner.clone()));
            if pinned.is_some() {
                self.pin_changes.fetch_add(1, SeqCst);
            }
            drop(table);
            wait_for_transfers(|| slot.users.load(SeqCst) == 0);
            if let Some(exposure) = exposure {
                exposure.drain(Some(key), None);
            }
            if let Some((pin, pinner)) = pinned {
                // Unlike a look at the count, unwrapping also stops a weak reference from reviving it.
                let mut in_use = Some(pin);
                wait_for_transfers(|| {
                    in_use = in_use.take().and_then(|pin| Arc::try_unwrap(pin).err());
                    if in_use.is_some() {
                        pinner.iter().for_each(|pinner| pinner.release_finished());
                    }
                    in_use.is_none() || !may_wait
                });
            }
        }
        Some(())
    }

    /// The key of a registration that contains `extent`.
    pub fn lookup(&self, extent: Extent) -> Result<&KeyRecord, Error> {
        let number = self.table.lock().find(extent).ok_or_else(|| unregistered(extent))?;
        Ok(&self.slot(number).record)
    }

    /// Whether the key with this `fingerprint` names a live registration around `extent`. It takes
    /// no lock.
    #[inline]
    pub fn covers(&self, fingerprint: u64, extent: Extent) -> bool {
        let slot = self.slots.get(Key::slot_of(fingerprint));
        slot.is_some_and(|slot| slot.grant.check(fingerprint, extent.start, extent.size()).is_ok())
    }

    /// The pin of the newest registration around `extent`. Unless that may differ for another part of
    /// the registration, it also gives the whole range.
    pub(super) fn pin_around(&self, extent: Extent) -> Option<(Arc<Pin>, Option<Extent>)> {
        let table = self.table.lock();
        let number = table.find(extent)?;
        let whole = table.index.next_owner(number).filter(|_| !table.has_overlaps);
        Some((table.pins.get(number as usize)?.clone()?, whole.map(|(_, whole)| whole)))
    }

    /// A number that changes whenever the answers of [`pin_around`](Self::pin_around) may.
    #[inline]
    pub(super) fn pin_changes(&self) -> u64 {
        self.pin_changes.load(SeqCst)
    }

    /// The pin and the range of the registration whose key has this `fingerprint`.
    pub fn pin_of(&self, fingerprint: u64) -> Option<(Arc<Pin>, Extent)> {
        let (table, number) = (self.table.lock(), Key::slot_of(fingerprint));
        let grant = &self.slots.get(number)?.grant;
        let extent = grant.check(fingerprint, grant.start(), 0).ok()?;
        Some((table.pins.get(number as usize)?.clone()?, extent))
    }

    /// Opens the registration that allows a peer `len` bytes at `address`: the one whose key has
    /// this `fingerprint`, or any if that is 0.
    #[inline(always)]
    pub fn open(
        &'static self,
        fingerprint: u64,
        address: u64,
        len: u64,
    ) -> Result<Region, Refusal> {
        let fingerprint = if fingerprint == 0 { self.find(address, len)? } else { fingerprint };
        let slot = self.slots.get(Key::slot_of(fingerprint)).ok_or(Refusal::StaleKey)?;
        // Either `unregister` sees this user, or the check sees the grant revoked.
        let user = User::enter(&slot.users);
        let extent = slot.grant.check(fingerprint, address, len)?;
        // SAFETY: the range is registered, and stays so while it has a user.
        Ok(unsafe { Region::registered(extent, user) })
    }

    /// Pins every registration that it can, now and until the job ends. It comes before
    /// [`attach`](Self::attach), because it changes the keys.
    pub fn pin_with(&self, pinner: Arc<dyn Pinner>) -> Result<(), PinFailure> {
        let _freed_after_unlocking = self.table.lock().pinner.replace(pinner.clone());
        let next_owner = |from| {
            let table = self.table.lock();
            let (number, extent) = table.index.next_owner(from)?;
            Some((number, extent, self.slot(number).record.key()))
        };
        let owners = iter::successors(next_owner(0), |&(number, ..)| next_owner(number + 1));
        for (number, extent, key) in owners.filter(|(_, extent, _)| extent.size() > 0) {
            let mut pin = pin::for_peers(&*pinner, extent);
            let (slot, mut table) = (self.slot(number), self.table.lock());
            // An allocator's hook may have released it meanwhile.
            if slot.grant.check(key.fingerprint(), extent.start, 0).is_ok() {
                let no_room = PinFailure { len: extent.size(), cause: OsError(libc::ENOSPC) };
                let key = Self::keep_pin(&mut table, key, &mut pin).ok_or(no_room)?;
                slot.grant.revoke();
                slot.issue(key, extent);
            }
        }
        Ok(())
    }

    /// Starts a job. Keys continue from `seed`, so that one rank's are of no use at another.
    pub fn attach(&self, seed: u64, exposure: Option<Arc<dyn Exposure>>) {
        let mut table = self.table.lock();
        (table.serial, table.in_job) = (seed, true);
        if let Some(exposure) = &exposure {
            for (number, extent) in table.index.owners() {
                exposure.expose(self.slot(number).record.key(), extent, None);
            }
        }
        let _freed_after_unlocking = std::mem::replace(&mut table.exposure, exposure);
        drop(table);
    }

    /// Undoes [`attach`](Self::attach) for a job that failed to start. The registrations are kept
    /// for the next job.
    pub fn detach(&self) {
        let mut table = self.table.lock();
        let index = std::mem::replace(&mut table.index, Index::new());
        let kept = Table { index, serial: table.serial, ..Table::EMPTY };
        let _freed_after_unlocking = std::mem::replace(&mut *table, kept);
        drop(table);
    }

    /// Ends a job, and every registration with it. Says whether every peer's access ended before
    /// the `deadline`. A pin that a transfer is using lasts until its channel is dropped.
    pub fn clear(&self, deadline: Option<Instant>) -> bool {
        let mut table = self.table.lock();
        let empty = Table { serial: table.serial, ..Table::EMPTY };
        let old = std::mem::replace(&mut *table, empty);
        self.pin_changes.fetch_add(1, SeqCst);
        for (number, _) in old.index.owners() {
            Self::revoke(self.slot(number), old.exposure.as_deref());
        }
        drop(table);
        // A copy that we make for a peer may depend on that peer, so this wait has a deadline too.
        let is_late = || deadline.is_some_and(|deadline| Instant::now() > deadline);
        let mut are_all_out = true;
        for (number, _) in old.index.owners() {
            let is_unused = || self.slot(number).users.load(SeqCst) == 0;
            wait_until(|| is_unused() || is_late());
            are_all_out &= !is_late() || is_unused();
        }
        old.exposure.is_none_or(|exposure| exposure.drain(None, deadline)) && are_all_out
    }

    /// Refuses peers any further access to the registrations that overlap `extent`, without
    /// waiting for the accesses under way. It is for a process that is exiting.
    pub fn revoke_overlapping(&self, extent: Extent) {
        let table = self.table.lock();
        for (number, registered) in table.index.owners() {
            if registered.overlaps(extent) {
                Self::revoke(self.slot(number), table.exposure.as_deref());
            }
        }
    }

    /// Leaves the child of a `fork` with no job, and so with none of a job's registrations.
    ///
    /// The lock is not held across the fork: a thread in an allocator's hook may want it while the
    /// forking thread waits for that allocator. So the table may be half written, and is then
    /// forgotten too.
    ///
    /// # Safety
    /// The process must have one thread.
    pub unsafe fn after_fork(&self) {
        let torn = self.table.is_locked();
        // SAFETY: whoever held the lock does not exist in this process.
        unsafe { self.table.raw() }.reset_after_fork();
        let mut table = self.table.lock();
        if torn || table.in_job || table.pinner.is_some() {
            std::mem::forget(std::mem::replace(&mut *table, Table::EMPTY));
            for slot in (0..).map_while(|number| self.slots.get(number)) {
                slot.grant.revoke();
                slot.users.store(0, Relaxed);
            }
        }
    }

    fn slot(&self, number: u32) -> &Slot {
        self.slots.get(number).expect("every owner has a slot")
    }

    fn revoke(slot: &Slot, exposure: Option<&dyn Exposure>) -> Key {
        let key = slot.record.key();
        slot.grant.revoke();
        if let Some(exposure) = exposure {
            exposure.withdraw(key);
        }
        key
    }

    #[cold]
    fn find(&self, address: u64, len: u64) -> Result<u64, Refusal> {
        let record = Extent::new(address, len).and_then(|extent| self.lookup(extent));
        record.map(|record| record.key().fingerprint()).map_err(|_| Refusal::OutOfRange)
    }
}

/// Waits with no time limit, because the caller may free the memory as soon as this returns.
fn wait_for_transfers(mut have_ended: impl FnMut() -> bool) {
    let mut stuck = Stuck::default();
    wait_until(|| {
        let is_over = have_ended();
        if !is_over && stuck.is_due() {
            log!(Info, "{STUCK} a transfer to end, on memory that is being released");
        }
        is_over
    });
}

fn unregistered(extent: Extent) -> Error {
    Error::Unregistered { address: extent.start, len: extent.size() }
}

#[cfg(test)]
mod tests {
    use std::sync::Mutex;
    use std::time::Duration;

    use super::*;
    use crate::memory::Rights;

    /// An adapter with one transfer, which ends at a set time.
    struct SlowAdapter(Mutex<Option<Arc<Pin>>>, Instant);

    impl Pinner for SlowAdapter {
        fn pin(&self, _: Extent, rights: Rights) -> Result<Pin, PinFailure> {
            Ok(Pin { local_key: 1, remote_key: 1, rights, region: Box::new(()) })
        }

        fn release_finished(&self) {
            self.0.lock().unwrap().take_if(|_| Instant::now() > self.1);
        }
    }

    /// An adapter that pins at most so many bytes at a time.
    struct LimitedAdapter(u64);

    impl Pinner for LimitedAdapter {
        fn pin(&self, extent: Extent, rights: Rights) -> Result<Pin, PinFailure> {
            let pin = Pin { local_key: 1, remote_key: 1, rights, region: Box::new(()) };
            let failure = PinFailure { len: extent.size(), cause: OsError(libc::ENOMEM) };
            (extent.size() <= self.0).then_some(pin).ok_or(failure)
        }
    }

    #[test]
    fn what_cannot_be_pinned_has_a_key_of_its_own_that_no_adapter_knows() {
        let (registry, long) = (Registry::empty(), Extent { start: 8, end: 800 });
        let register = |extent| {
            // SAFETY: nothing uses the range.
            unsafe { registry.register(extent) }.unwrap();
            registry.lookup(extent).unwrap().key()
        };
        let first = register(long);
        registry.pin_with(Arc::new(LimitedAdapter(100))).unwrap();
        assert_eq!(registry.lookup(long).unwrap().key(), first);
        let second = register(long);
        assert_ne!(second, first);
        assert_eq!([first, second].map(Key::adapter_key), [Key::UNPINNED; 2]);
        assert!(registry.pin_around(long).is_none());
        assert_eq!(register(Extent { start: 8, end: 16 }).adapter_key(), 1);
    }

    #[test]
    fn unregistering_waits_for_as_long_as_a_transfer_uses_the_pin() {
        let (registry, extent) = (Registry::empty(), Extent { start: 8, end: 16 });
        let end = Instant::now() + Duration::from_millis(1500);
        let adapter = Arc::new(SlowAdapter(Mutex::default(), end));
        registry.pin_with(adapter.clone()).unwrap();
        // SAFETY: nothing uses the range.
        unsafe { registry.register(extent) }.unwrap();
        let pin = registry.pin_around(extent).unwrap().0;
        let watched = Arc::downgrade(&pin);
        *adapter.0.lock().unwrap() = Some(pin);
        registry.unregister(extent, true).unwrap();
        assert_eq!(watched.strong_count(), 0);
    }
}
