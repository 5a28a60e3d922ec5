//! The collectives that have been asked for and not yet joined.

use rustc_hash::FxHashMap;

use super::Communicator;
use crate::error::Error;
use crate::job::id::{Completion, Id};

/// A collective that has been asked for, and what its caller said then.
pub struct Intent {
    /// Who takes part.
    pub communicator: Communicator,
    /// The caller's own word for what is to be done.
    pub kind: u32,
    /// The id to report, unless it is suppressed.
    pub id: Option<Completion>,
}

impl Intent {
    /// The bytes of an id by pointer are copied.
    #[inline]
    pub fn new(communicator: Communicator, kind: u32, id: Option<Id<'_>>) -> Self {
        Self { communicator, kind, id: id.map(Completion::from) }
    }
}

/// By serial number. The latest is kept apart, since it is nearly always the next to be joined.
#[derive(Default)]
pub struct Intents {
    latest: Option<Intent>,
    latest_serial: u32,
    earlier: FxHashMap<u32, Intent>,
}

impl Intents {
    #[inline]
    pub fn len(&self) -> usize {
        self.earlier.len() + usize::from(self.latest.is_some())
    }

    /// Gives its serial number.
    #[inline]
    pub fn insert(&mut self, intent: Intent) -> Result<u32, Error> {
        if self.latest.is_some() {
            self.earlier.try_reserve(1).map_err(|_| Error::OutOfMemory)?;
        }
        if let Some(displaced) = self.latest.replace(intent) {
            self.earlier.insert(self.latest_serial, displaced);
        }
        loop {
            self.latest_serial = self.latest_serial.wrapping_add(1);
            if !self.earlier.contains_key(&self.latest_serial) {
                return Ok(self.latest_serial);
            }
        }
    }

    #[inline]
    pub fn get(&self, serial: u32) -> Option<&Intent> {
        if serial == self.latest_serial { self.latest.as_ref() } else { self.earlier.get(&serial) }
    }

    #[inline]
    pub fn remove(&mut self, serial: u32) -> Option<Intent> {
        if serial == self.latest_serial { self.latest.take() } else { self.earlier.remove(&serial) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_keeps_its_number_through_later_ones_and_through_wrapping() {
        let mut intents = Intents::default();
        let insert = |intents: &mut Intents, kind| {
            intents.insert(Intent::new(Communicator(0), kind, None)).unwrap()
        };
        let first = insert(&mut intents, 1);
        let second = insert(&mut intents, 2);
        assert_eq!(intents.remove(second).map(|intent| intent.kind), Some(2));
        assert!(intents.get(second).is_none());

        intents.latest_serial = first.wrapping_sub(1);
        let third = insert(&mut intents, 3);
        assert_eq!(intents.len(), 2);
        assert_eq!([first, third].map(|serial| intents.remove(serial).unwrap().kind), [1, 3]);
    }
}
