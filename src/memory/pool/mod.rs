//! Memory that is registered already, and that local peers map.
//!
//! Each of four classes has chunks of one size, and registers them a slab at a time as they are
//! needed. Anything larger, or beyond a full class, gets a registration of its own.

mod class;
mod store;

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

use self::class::FreeChunks;
use self::store::{Part, Store};
use super::{Extent, Key, Registry, Remote};
use crate::error::Error;
use crate::sys::lock::Mutex;
use crate::sys::mapping::MemoryFile;

/// The size of each class's chunks, and how many it may have.
pub const CLASSES: [(usize, usize); 4] =
    [(1 << 10, 1024), (16 << 10, 2048), (64 << 10, 128), (1 << 20, 16)];

/// The number of bytes of a class that are registered at a time.
const SLAB: usize = 1 << 20;

/// The counts of one class, in chunks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ClassCounts {
    /// Chunks that are registered.
    pub registered: u64,
    /// Chunks that are allocated now.
    pub in_use: u64,
    /// Allocations since the job began.
    pub allocations: u64,
}

/// The counts of the allocations that have a registration of their own.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SeparateCounts {
    /// Allocations that have not been freed.
    pub in_use: u64,
    /// Their total size.
    pub bytes: u64,
    /// Allocations since the job began.
    pub allocations: u64,
}

struct Class {
    chunk: usize,
    free: FreeChunks,
    /// The memory of all its chunks, which is mapped when the class is first used.
    memory: OnceLock<Part>,
    /// The key of each slab that is registered.
    slabs: Box<[OnceLock<Key>]>,
}

/// An allocation that has a registration of its own.
struct Separate {
    part: Part,
    key: Key,
    /// The registration has ended, and only the memory is left.
    is_revoked: bool,
}

/// What changes only under the lock.
struct State {
    store: Store,
    /// The allocations that have a registration of their own, by address.
    separate: BTreeMap<u64, Separate>,
    separate_counts: SeparateCounts,
}

/// One job's pool.
pub struct Pool {
    registry: &'static Registry,
    classes: [Class; CLASSES.len()],
    state: Mutex<State>,
}

impl Class {
    #[inline]
    fn take(&self) -> Option<Remote> {
        let offset = self.free.take()? * self.chunk;
        let address = self.memory.get()?.address + offset;
        Some(Remote { address: address as u64, key: *self.slabs[offset / SLAB].get()? })
    }

    /// The chunk that starts at `at`, if the class has one there under that key.
    #[inline]
    fn index_of(&self, at: Remote) -> Option<usize> {
        let offset = (at.address as usize).wrapping_sub(self.memory.get()?.address);
        let is_ours =
            *self.slabs.get(offset / SLAB)?.get()? == at.key && offset & (self.chunk - 1) == 0;
        is_ours.then(|| offset >> self.chunk.ilog2())
    }
}

impl Pool {
    /// An empty pool. Its memory is part of `file`, if there is one.
    pub fn new(registry: &'static Registry, file: Option<Arc<MemoryFile>>) -> Self {
        let class = |(chunk, count): (usize, usize)| Class {
            chunk,
            free: FreeChunks::new(count),
            memory: OnceLock::new(),
            slabs: (0..chunk * count / SLAB).map(|_| OnceLock::new()).collect(),
        };
        let state = State {
            store: Store::new(file),
            separate: BTreeMap::new(),
            separate_counts: SeparateCounts::default(),
        };
        Self { registry, classes: CLASSES.map(class), state: Mutex::new(state) }
    }

    /// Allocates `size` registered bytes.
    #[inline]
    pub fn allocate(&self, size: u64) -> Result<Remote, Error> {
        let class = self.classes.iter().find(|class| size <= class.chunk as u64);
        class.and_then(Class::take).map_or_else(|| self.grow(class, size), Ok)
    }

    /// The place of `size` zeroed bytes with a registration of their own, so that their key dies
    /// when they are freed.
    pub fn allocate_separate(&self, size: u64) -> Result<Remote, Error> {
        self.grow(None, size)
    }

    #[cold]
    fn grow(&self, class: Option<&Class>, size: u64) -> Result<Remote, Error> {
        let no_memory = |_| Error::NoPoolMemory { size };
        let state = &mut *self.state.lock();
        while let Some(class) = class {
            if let Some(at) = class.take() {
                return Ok(at);
            }
            let Some(number) = class.slabs.iter().position(|slab| slab.get().is_none()) else {
                break;
            };
            let memory = match class.memory.get() {
                Some(memory) => memory,
                None => {
                    let memory = state.store.take(class.slabs.len() * SLAB).map_err(no_memory)?;
                    class.memory.get_or_init(|| memory)
                }
            };
            let key = self.register(memory, number * SLAB, SLAB)?.key;
            class.slabs[number].get_or_init(|| key);
            let chunks = SLAB / class.chunk;
            (number * chunks..(number + 1) * chunks).rev().for_each(|index| class.free.add(index));
        }
        let len = size.max(1) as usize;
        let part = state.store.take(len).map_err(no_memory)?;
        let at = match self.register(&part, 0, len) {
            Ok(at) => at,
            Err(error) => return (state.store.give_back(part), Err(error)).1,
        };
        state.separate.insert(at.address, Separate { part, key: at.key, is_revoked: false });
        let counts = &mut state.separate_counts;
        counts.in_use += 1;
        counts.bytes += len as u64;
        counts.allocations += 1;
        Ok(at)
    }

    fn register(&self, part: &Part, offset: usize, len: usize) -> Result<Remote, Error> {
        let extent = Extent::new((part.address + offset) as u64, len as u64)?;
        let in_file = part.offset.map(|start| start + offset as u64);
        // SAFETY: `free` and `drop` both end the registration before they unmap the part.
        let key = unsafe { self.registry.register_own(extent, in_file) }?;
        Ok(Remote { address: extent.start, key })
    }

    /// Takes back what [`allocate`](Self::allocate) gave. If that ends a registration, it calls
    /// `before_release` first.
    #[inline]
    pub fn free(&self, at: Remote, before_release: impl FnOnce()) -> Result<(), Error> {
        match self.classes.iter().find_map(|class| Some(class.free.give_back(class.index_of(at)?)))
        {
            Some(true) => Ok(()),
            Some(false) => Err(Error::NotFromPool { address: at.address }),
            None => {
                before_release();
                self.free_separate(at)
            }
        }
    }

    #[cold]
    fn free_separate(&self, Remote { address, key }: Remote) -> Result<(), Error> {
        let mut state = self.state.lock();
        let is_ours = state.separate.get(&address).is_some_and(|it| it.key == key);
        let Separate { part, is_revoked, .. } = is_ours
            .then(|| state.separate.remove(&address))
            .flatten()
            .ok_or(Error::NotFromPool { address })?;
        state.separate_counts.in_use -= 1;
        state.separate_counts.bytes -= part.len as u64;
        drop(state);
        if !is_revoked {
            self.registry.unregister_own(Extent::new(address, part.len as u64)?)?;
        }
        self.state.lock().store.give_back(part);
        Ok(())
    }

    /// Ends the registration of what [`allocate_separate`](Self::allocate_separate) gave, and keeps
    /// the memory until it is freed.
    pub fn revoke(&self, Remote { address, key }: Remote) -> Result<(), Error> {
        let mut state = self.state.lock();
        let separate = state.separate.get_mut(&address).filter(|it| it.key == key);
        let separate = separate.ok_or(Error::NotFromPool { address })?;
        let extent = Extent::new(address, separate.part.len as u64)?;
        separate.is_revoked = true;
        drop(state);
        self.registry.unregister_key(key, extent)
    }

    /// What is in use, at about this moment.
    pub fn counts(&self) -> ([ClassCounts; CLASSES.len()], SeparateCounts) {
        let count = |class: &Class| ClassCounts {
            registered: (class.slabs.iter().flat_map(OnceLock::get).count() * SLAB / class.chunk)
                as u64,
            in_use: class.free.in_use() as u64,
            allocations: class.free.ever_taken(),
        };
        (self.classes.each_ref().map(count), self.state.lock().separate_counts)
    }
}

/// Ends the registrations that are left, so that no peer can reach the memory once it is unmapped.
impl Drop for Pool {
    fn drop(&mut self) {
        let unregister = |address: usize, len: usize| {
            let extent = Extent { start: address as u64, end: (address + len) as u64 };
            // It fails if the end of the job has cleared the registry already, as it usually has.
            let _ = self.registry.unregister_own(extent);
        };
        for class in &self.classes {
            let Some(memory) = class.memory.get() else { continue };
            let slabs = class.slabs.iter().flat_map(OnceLock::get).count();
            (0..slabs).for_each(|number| unregister(memory.address + number * SLAB, SLAB));
        }
        self.state
            .lock()
            .separate
            .values()
            .filter(|it| !it.is_revoked)
            .for_each(|it| unregister(it.part.address, it.part.len));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn dropping_a_pool_ends_its_registrations() {
        static REGISTRY: Registry = Registry::empty();
        let pool = Pool::new(&REGISTRY, None);
        let allocations = [8, 2 << 20].map(|size| pool.allocate(size).unwrap());
        let is_open = |at: Remote| REGISTRY.open(at.key.fingerprint(), at.address, 8).is_ok();
        assert_eq!(allocations.map(is_open), [true; 2]);
        drop(pool);
        assert_eq!(allocations.map(is_open), [false; 2]);
    }
}
