//! The `fi_context2` of each outstanding operation, and what that operation is.
//!
//! An operation is known by the address of its context, which the provider may write in. Contexts
//! belong to the endpoint rather than to a channel, because posted work cannot be cancelled and may
//! outlive its channel.

use std::ptr;

use super::abi::{Any, fi_context2};
use crate::sys::mapping::Mapping;
use crate::transport::adapter::QueueId;

/// More than any provider's queues hold. Only those that have been used cost memory.
const MOST: usize = 1 << 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// The receive buffer with this index.
    Receive(u16),
    /// The work in a `slot` of a `queue`. A transfer is a read or a write.
    Work { queue: QueueId, slot: u8, is_transfer: bool },
    /// Work whose queue is gone.
    Abandoned,
}

pub struct Contexts {
    memory: Mapping,
    purposes: Vec<Option<Purpose>>,
    free: Vec<usize>,
    /// How many are in use for sends, writes and reads.
    working: usize,
}

impl Contexts {
    pub fn new() -> Option<Self> {
        let memory = Mapping::private(MOST * size_of::<fi_context2>()).ok()?;
        Some(Self {
            memory,
            purposes: Vec::with_capacity(MOST),
            free: Vec::with_capacity(MOST),
            working: 0,
        })
    }

    fn start(&self) -> usize {
        self.memory.address()
    }

    /// A context, unless all are taken.
    pub fn take(&mut self, purpose: Purpose) -> Option<Any> {
        let index = self.free.pop().or(Some(self.purposes.len())).filter(|&index| index < MOST)?;
        if index == self.purposes.len() {
            self.purposes.push(None);
        }
        self.purposes[index] = Some(purpose);
        self.working += usize::from(matches!(purpose, Purpose::Work { .. }));
        Some(ptr::with_exposed_provenance_mut(self.start() + index * size_of::<fi_context2>()))
    }

    /// Frees `context`, and says what it was for. A failure may come with none of ours.
    pub fn give_back(&mut self, context: Any) -> Option<Purpose> {
        let index = context.addr().checked_sub(self.start())? / size_of::<fi_context2>();
        let purpose = self.purposes.get_mut(index)?.take()?;
        self.free.push(index);
        self.working -= usize::from(matches!(purpose, Purpose::Work { .. }));
        Some(purpose)
    }

    pub fn has_work(&self) -> bool {
        self.working > 0
    }

    pub fn has_transfer_of(&self, id: QueueId) -> bool {
        self.purposes.iter().flatten().any(|&purpose| match purpose {
            Purpose::Work { queue, is_transfer, .. } => is_transfer && queue == id,
            _ => false,
        })
    }

    /// Stops waiting for the work of a queue, and says whether there was any.
    pub fn abandon(&mut self, id: QueueId) -> bool {
        let before = self.working;
        for purpose in self.purposes.iter_mut().flatten() {
            if matches!(*purpose, Purpose::Work { queue, .. } if queue == id) {
                *purpose = Purpose::Abandoned;
                self.working -= 1;
            }
        }
        self.working < before
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_context_stays_taken_until_the_provider_gives_it_back_once() {
        let mut contexts = Contexts::new().unwrap();
        let work =
            |queue, is_transfer| Purpose::Work { queue: QueueId(queue), slot: 3, is_transfer };
        let [orphan, other] = [work(1, true), work(2, false)].map(|it| contexts.take(it).unwrap());
        assert!(contexts.has_transfer_of(QueueId(1)) && !contexts.has_transfer_of(QueueId(2)));
        assert!(contexts.abandon(QueueId(1)) && !contexts.abandon(QueueId(1)));
        assert_eq!(contexts.give_back(other), Some(work(2, false)));
        assert!(!contexts.has_work());

        let rest = Vec::from_iter(std::iter::from_fn(|| contexts.take(Purpose::Receive(0))));
        assert!(rest.len() == MOST - 1 && !rest.contains(&orphan));
        assert_eq!(contexts.give_back(orphan), Some(Purpose::Abandoned));
        assert_eq!([orphan, ptr::null_mut()].map(|it| contexts.give_back(it)), [None; 2]);
    }
}
