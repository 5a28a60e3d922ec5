//! The registrations of this process.
//!
//! Nothing here calls `malloc`, or waits for a thread that might, so an allocator's hook may
//! register and unregister.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64};
use std::time::Instant;

use zerocopy::FromZeros;

use super::index::{Added, Index, Removed};
use super::{Extent, Grant, Key, Remote};
use crate::error::{Error, Refusal};
use crate::sys::bytes::{Destination, Source};
use crate::sys::lock::{Lock, wait_until};
use crate::sys::pages::StableArray;
use crate::sys::protection;

/// A transport whose peers reach our memory without our help, and so must track registrations.
pub trait Exposure: Send + Sync {
    /// Lets peers use a new registration.
    fn expose(&self, key: Key, extent: Extent);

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
    /// Threads of ours that are copying for a peer.
    users: AtomicU32,
    /// The kinds of access that the pages were found to allow.
    proven: AtomicU8,
}

const READ: u8 = 1;
const WRITE: u8 = 2;

struct Book {
    index: Index,
    serial: u64,
    exposure: Option<Arc<dyn Exposure>>,
}

impl Book {
    const EMPTY: Self = Self { index: Index::new(), serial: 0, exposure: None };
}

/// A set of registrations.
pub struct Registry {
    book: Lock<Book>,
    slots: StableArray<Slot>,
}

/// Part of a registration, which cannot be released while this exists.
pub struct Access<'a> {
    slot: &'a Slot,
    whole: Extent,
    address: usize,
    len: usize,
}

impl Registry {
    /// A registry with nothing in it.
    pub const fn empty() -> Self {
        Self { book: Lock::new(Book::EMPTY), slots: StableArray::empty() }
    }

    /// Lets peers read and write `extent`.
    ///
    /// # Safety
    /// While it is registered, the range must be memory that peers may use at any time.
    pub unsafe fn register(&self, extent: Extent) -> Result<(), Error> {
        let mut book = self.book.lock();
        let Added::New(number) = book.index.add(extent).ok_or(Error::RegistryFull)? else {
            return Ok(());
        };
        let Some(slot) = self.slots.get_or_grow(number) else {
            book.index.remove(extent);
            return Err(Error::RegistryFull);
        };
        book.serial = book.serial.wrapping_add(1);
        let key = Key::new(number, book.serial);
        slot.record.0[0].store(key.id, Relaxed);
        slot.record.0[1].store(key.token, Relaxed);
        slot.proven.store(0, Relaxed);
        slot.grant.issue(key, extent);
        if let Some(exposure) = &book.exposure {
            exposure.expose(key, extent);
        }
        Ok(())
    }

    /// Undoes one registration around `extent`. If that is the last under its key, no peer
    /// touches the range once this returns.
    pub fn unregister(&self, extent: Extent) -> Result<(), Error> {
        let mut book = self.book.lock();
        let removed = book.index.remove(extent).ok_or_else(|| unregistered(extent))?;
        if let Removed::Released(number) = removed {
            let (slot, exposure) = (self.slot(number), book.exposure.clone());
            let key = Self::revoke(slot, exposure.as_deref());
            drop(book);
            wait_until(|| slot.users.load(SeqCst) == 0);
            if let Some(exposure) = exposure {
                exposure.drain(Some(key), None);
            }
        }
        Ok(())
    }

    /// The key of a registration that contains `extent`.
    pub fn lookup(&self, extent: Extent) -> Result<&KeyRecord, Error> {
        let number = self.book.lock().index.find(extent).ok_or_else(|| unregistered(extent))?;
        Ok(&self.slot(number).record)
    }

    /// Checks an access that a peer, or this rank itself, is about to ask for.
    pub fn admits(&self, remote: Remote, len: usize) -> Result<(), Refusal> {
        let slot = self.slots.get(Key::slot_of(remote.key.id)).ok_or(Refusal::StaleKey)?;
        slot.grant.admits(remote, len as u64)
    }

    /// Opens `len` bytes at `address` for a peer, under the key `id`, or by address if that is 0.
    #[inline(always)]
    pub fn access(&self, id: u64, address: u64, len: u64) -> Result<Access<'_>, Refusal> {
        let id = if id == 0 { self.id_by_address(address, len)? } else { id };
        let slot = self.slots.get(Key::slot_of(id)).ok_or(Refusal::StaleKey)?;
        // Either `unregister` sees this user, or the check sees the grant revoked.
        slot.users.fetch_add(1, SeqCst);
        let mut access = Access {
            slot,
            whole: Extent { start: 0, end: 0 },
            address: address as usize,
            len: len as usize,
        };
        (_, access.whole) = slot.grant.check(id, address, len)?;
        Ok(access)
    }

    /// Starts a job. Keys continue from `seed`, so that one rank's are of no use at another.
    pub fn attach(&self, seed: u64, exposure: Arc<dyn Exposure>) {
        let mut book = self.book.lock();
        book.serial = seed;
        for (number, extent) in book.index.owners() {
            exposure.expose(self.slot(number).record.key(), extent);
        }
        let _freed_after_unlocking = book.exposure.replace(exposure);
        drop(book);
    }

    /// Parts from a job that failed to start. The registrations wait for the next.
    pub fn detach(&self) {
        let _freed_after_unlocking = self.book.lock().exposure.take();
    }

    /// Ends a job, and every registration with it. Says whether the peers were out of its memory
    /// before the `deadline`.
    pub fn clear(&self, deadline: Option<Instant>) -> bool {
        let mut book = self.book.lock();
        let (index, exposure) =
            (std::mem::replace(&mut book.index, Index::new()), book.exposure.take());
        for (number, _) in index.owners() {
            Self::revoke(self.slot(number), exposure.as_deref());
        }
        drop(book);
        for (number, _) in index.owners() {
            wait_until(|| self.slot(number).users.load(SeqCst) == 0);
        }
        exposure.is_none_or(|exposure| exposure.drain(None, deadline))
    }

    /// Leaves the child of a `fork` with no job, and so with none of a job's registrations.
    ///
    /// The lock is not held across the fork: a thread in an allocator's hook may want it while the
    /// forking thread waits for that allocator. So the book may be half written, and is then
    /// forgotten too.
    ///
    /// # Safety
    /// The process must have one thread.
    pub unsafe fn after_fork(&self) {
        let torn = self.book.is_locked();
        // SAFETY: whoever held the lock does not exist in this process.
        unsafe { self.book.raw() }.reset_after_fork();
        let mut book = self.book.lock();
        if torn || book.exposure.is_some() {
            std::mem::forget(std::mem::replace(&mut *book, Book::EMPTY));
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
    fn id_by_address(&self, address: u64, len: u64) -> Result<u64, Refusal> {
        let record = Extent::new(address, len).and_then(|extent| self.lookup(extent));
        record.map(|record| record.key().id).map_err(|_| Refusal::OutOfRange)
    }
}

fn unregistered(extent: Extent) -> Error {
    Error::Unregistered { address: extent.start, len: extent.size() }
}

impl Access<'_> {
    /// Moves to another part of the same registration, if it has such a part.
    #[inline(always)]
    pub fn move_to(&mut self, address: u64, len: usize) -> bool {
        let within = Extent::new(address, len as u64).is_ok_and(|part| self.whole.contains(part));
        if within {
            (self.address, self.len) = (address as usize, len);
        }
        within
    }

    /// The bytes, for reading.
    #[inline]
    pub fn source(&self) -> Result<Source<'_>, Refusal> {
        self.prove(READ, protection::is_readable)?;
        // SAFETY: the range is registered, and stays so while `self` counts as a user.
        Ok(unsafe { Source::new(self.address, self.len) })
    }

    /// The bytes, for writing.
    #[inline]
    pub fn destination(&self) -> Result<Destination<'_>, Refusal> {
        self.prove(WRITE, protection::is_writable)?;
        // SAFETY: as in `source`.
        Ok(unsafe { Destination::new(self.address, self.len) })
    }

    /// Programs register read-only memory, and a put into it must fail rather than crash the
    /// target. Asking costs a system call, so a registration's first access speaks for the rest.
    #[inline]
    fn prove(&self, right: u8, allows: fn(usize) -> bool) -> Result<(), Refusal> {
        if self.slot.proven.load(Relaxed) & right == 0 && self.len > 0 {
            if !(allows(self.address) && allows(self.address + self.len - 1)) {
                return Err(Refusal::Protected);
            }
            self.slot.proven.fetch_or(right, Relaxed);
        }
        Ok(())
    }
}

impl Drop for Access<'_> {
    #[inline]
    fn drop(&mut self) {
        // Releases the copy to whoever waits for the users.
        self.slot.users.fetch_sub(1, Release);
    }
}
