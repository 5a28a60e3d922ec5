//! Making an iWARP queue pair's completions mean what InfiniBand's do.
//!
//! Over iWARP, a send or a write completes once the sender's TCP has it. Only a read shows that
//! what came before it has landed, so each completion that is asked for is that of a read.

use std::sync::Arc;

use super::domain::Domain;
use crate::error::OsError;
use crate::memory::{Extent, Pin, Rights};
use crate::sys::bytes::Source;
use crate::sys::mapping::Mapping;
use crate::transport::adapter::{Action, Target, Work};

/// A byte that the peer reads, and that our reads of the peer's go to. Not every device is known to
/// take a read of none.
pub struct Confirmations {
    /// Declared first, so that it is dropped before its memory.
    pin: Pin,
    memory: Mapping,
    batch: Vec<Work>,
}

impl Confirmations {
    pub fn new(domain: &Arc<Domain>) -> Result<Self, OsError> {
        let memory = Mapping::private(1)?;
        let start = memory.address() as u64;
        let pin =
            domain.pin(Extent { start, end: start + 1 }, Rights { write: true, remote: true });
        Ok(Self { pin: pin.map_err(|failure| failure.cause)?, memory, batch: Vec::new() })
    }

    /// What the peer is to read.
    pub fn target(&self) -> Target {
        Target { address: self.memory.address() as u64, key: self.pin.remote_key }
    }

    /// `batch`, with a read of `theirs` after each signalled send or write.
    ///
    /// # Safety
    /// The queue pair that it is posted to must be destroyed before this is dropped.
    pub unsafe fn add_to(&mut self, batch: &[Work], theirs: Target) -> &[Work] {
        // SAFETY: the caller's condition.
        let bytes = unsafe { Source::new(self.memory.address(), 1) };
        let (action, key) = (Action::Read(theirs), Some(self.pin.local_key));
        self.batch.clear();
        for &work in batch {
            match work.signalled && !matches!(work.action, Action::Read(_)) {
                true => self.batch.extend([
                    Work { signalled: false, ..work },
                    Work { action, bytes, key, ..work },
                ]),
                false => self.batch.push(work),
            }
        }
        &self.batch
    }
}
