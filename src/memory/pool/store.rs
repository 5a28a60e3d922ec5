//! Where the pool's memory comes from: parts of a file that local peers map, if there is one.

use std::io;
use std::sync::Arc;

use crate::sys::mapping::{Mapping, MemoryFile};

/// Parts start at multiples of this, which is a multiple of any page size.
const SMALLEST_PART: usize = 64 << 10;

/// Some memory, and where it lies in the file.
pub struct Part {
    pub mapping: Mapping,
    pub offset: Option<u64>,
}

pub struct Store {
    file: Option<Arc<MemoryFile>>,
    /// How much of the file has ever been used.
    end: u64,
    /// For each power of two, the offsets of the vacant places of that size.
    vacant: [Vec<u64>; usize::BITS as usize],
}

fn room_for(len: usize) -> Option<usize> {
    len.max(SMALLEST_PART).checked_next_power_of_two()
}

impl Store {
    pub fn new(file: Option<Arc<MemoryFile>>) -> Self {
        Self { file, end: 0, vacant: std::array::from_fn(|_| Vec::new()) }
    }

    /// `len` zeroed bytes, which are private if the file cannot have them.
    pub fn take(&mut self, len: usize) -> io::Result<Part> {
        // The system checks private memory against what it has, and a file's against nothing.
        let private = Mapping::private(len)?;
        Ok(self.take_shared(len).unwrap_or(Part { mapping: private, offset: None }))
    }

    fn take_shared(&mut self, len: usize) -> Option<Part> {
        let (file, room) = (self.file.as_ref()?, room_for(len)?);
        let vacant = &mut self.vacant[room.ilog2() as usize];
        if vacant.is_empty() {
            let end = self.end.checked_add(room as u64)?;
            file.grow(end).ok()?;
            vacant.push(std::mem::replace(&mut self.end, end));
        }
        let mapping = Mapping::of_file(file, *vacant.last()?, len).ok()?;
        Some(Part { mapping, offset: vacant.pop() })
    }

    /// Nothing may be using the part.
    pub fn give_back(&mut self, Part { mapping, offset }: Part) {
        let room = room_for(mapping.bytes().len());
        if let (Some(file), Some(offset), Some(room)) = (&self.file, offset, room) {
            file.discard(offset, room as u64);
            self.vacant[room.ilog2() as usize].push(offset);
        }
    }
}
