//! Where the pool's memory comes from: parts of a file that local peers map, if there is one.

use std::io;
use std::sync::Arc;

use rustix::mm::{Advice, madvise};

use crate::sys::mapping::{Mapping, MemoryFile};

/// A process may have only some 65,000 mappings, so parts up to this size share theirs.
const LARGEST_SMALL: usize = 512 << 10;

/// The size of a mapping that small parts share.
const ARENA: usize = 4 << 20;

/// Some memory, and where it lies in the file.
pub struct Part {
    pub address: usize,
    pub len: usize,
    pub offset: Option<u64>,
    /// A large part owns its mapping. A small one is cut from an arena, which the store owns.
    mapping: Option<Mapping>,
}

/// A list for each power of two.
type BySize<T> = [Vec<T>; usize::BITS as usize];

pub struct Store {
    file: Option<Arc<MemoryFile>>,
    /// How much of the file has ever been used.
    end: u64,
    /// The offsets of the file's vacant places.
    vacant: BySize<u64>,
    /// The mappings that small parts are cut from. `cut` bytes of the last are used.
    arenas: Vec<Part>,
    cut: usize,
    /// The addresses and offsets of the small parts that were given back.
    spare: BySize<(usize, Option<u64>)>,
}

fn room_for(len: usize) -> Option<usize> {
    len.max(rustix::param::page_size()).checked_next_power_of_two()
}

/// Adds `place` to its free list. If there is no memory for that, the place is never used again,
/// which wastes only address space.
fn remember<T>(lists: &mut BySize<T>, room: usize, place: T) {
    let list = &mut lists[room.ilog2() as usize];
    if list.try_reserve(1).is_ok() {
        list.push(place);
    }
}

impl Store {
    pub fn new(file: Option<Arc<MemoryFile>>) -> Self {
        let (vacant, spare) =
            (std::array::from_fn(|_| Vec::new()), std::array::from_fn(|_| Vec::new()));
        Self { file, end: 0, vacant, arenas: Vec::new(), cut: ARENA, spare }
    }

    /// `len` zeroed bytes, which are private if the file cannot have them.
    pub fn take(&mut self, len: usize) -> io::Result<Part> {
        let Some(room) = room_for(len).filter(|&room| room <= LARGEST_SMALL) else {
            return self.map(len);
        };
        let spare = self.spare[room.ilog2() as usize].pop();
        let (address, offset) = spare.map_or_else(|| self.cut_off(room), Ok)?;
        Ok(Part { address, len, offset, mapping: None })
    }

    fn cut_off(&mut self, room: usize) -> io::Result<(usize, Option<u64>)> {
        if self.cut + room > ARENA {
            self.arenas.try_reserve(1)?;
            let arena = self.map(ARENA)?;
            self.arenas.push(arena);
            self.cut = 0;
        }
        let (arena, start) = (self.arenas.last().expect("one has room"), self.cut);
        self.cut += room;
        Ok((arena.address + start, arena.offset.map(|offset| offset + start as u64)))
    }

    fn map(&mut self, len: usize) -> io::Result<Part> {
        // The kernel refuses a private mapping that it could never back, but not a shared one. So a
        // private one is made first, which also serves if the file cannot be used.
        let private = Mapping::private(len)?;
        let (mapping, offset) = self.map_shared(len).unwrap_or((private, None));
        Ok(Part { address: mapping.address(), len, offset, mapping: Some(mapping) })
    }

    fn map_shared(&mut self, len: usize) -> Option<(Mapping, Option<u64>)> {
        let (file, room) = (self.file.as_ref()?, room_for(len)?);
        let vacant = &mut self.vacant[room.ilog2() as usize];
        if vacant.is_empty() {
            let end = self.end.checked_add(room as u64)?;
            file.grow(end).ok()?;
            vacant.push(std::mem::replace(&mut self.end, end));
        }
        Some((Mapping::of_file(file, *vacant.last()?, len).ok()?, vacant.pop()))
    }

    /// Nothing may be using the part.
    pub fn give_back(&mut self, Part { address, len, offset, mapping }: Part) {
        let room = room_for(len).expect("it was taken");
        match self.file.as_ref().zip(offset) {
            Some((file, offset)) => file.discard(offset, room as u64),
            None if mapping.is_none() => {
                let start = std::ptr::with_exposed_provenance_mut(address);
                // SAFETY: the pages are this part's alone.
                unsafe {
                    // The advice fails for pages that the program has locked.
                    if madvise(start, room, Advice::LinuxDontNeed).is_err() {
                        start.cast::<u8>().write_bytes(0, room);
                    }
                }
            }
            None => {}
        }
        match (mapping, offset) {
            (None, _) => remember(&mut self.spare, room, (address, offset)),
            (Some(_), Some(offset)) => remember(&mut self.vacant, room, offset),
            (Some(_), None) => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_part_that_was_locked_comes_back_zeroed() {
        let mut store = Store::new(None);
        let part = store.take(1).unwrap();
        let (address, byte) =
            (part.address, std::ptr::with_exposed_provenance_mut::<u8>(part.address));
        // SAFETY: the store keeps the page mapped, and nothing else uses it.
        unsafe {
            rustix::mm::mlock(byte.cast(), 1).unwrap();
            byte.write(7);
            store.give_back(part);
            assert_eq!((store.take(1).unwrap().address, byte.read()), (address, 0));
        }
    }
}
