//! A link that has an adapter to itself, for a peer that belongs to no job of ours.
//!
//! Such a peer can use nothing but what it is lent, and can starve nobody else of receive buffers.

use std::sync::Arc;
use std::time::Duration;

use super::half::Half;
use super::link::RdmaLink;
use super::{Opened, Rdma};
use crate::error::{Fault, PinFailure, SetupError};
use crate::memory::{Extent, Loan, Permission, Registry};
use crate::transport::{Attention, Link, Transport};

static NOTHING: Registry = Registry::empty();

/// Such a link, before it has met the peer's half.
pub struct SoloHalf {
    half: Half,
    hub: Arc<Rdma>,
}

impl SoloHalf {
    /// The end that `dialed` gives the path so long for its `trial`.
    pub fn new(adapter: Opened, dialed: bool, trial: Duration) -> Result<Self, SetupError> {
        let hub = Arc::new(Rdma::new(adapter, (1, &NOTHING), trial).map_err(SetupError::new)?);
        Ok(Self { half: Half::new(hub.clone(), 0, dialed).map_err(SetupError::new)?, hub })
    }

    /// What the peer needs to know.
    pub fn description(&self) -> &[u8] {
        self.half.description()
    }

    /// Connects to the half that the peer described. Between its steps it calls `pause`, whose
    /// error ends the attempt.
    pub fn connect(
        mut self,
        theirs: &[u8],
        mut pause: impl FnMut() -> Result<(), Fault>,
    ) -> Result<Solo, SetupError> {
        let link = self.half.meet(theirs).and_then(|()| {
            loop {
                match self.half.finish()? {
                    Some(link) => break Ok(link),
                    None => pause()?,
                }
            }
        });
        let link = link.map_err(|fault| SetupError(format!("{}: {fault}", self.half.path())))?;
        Ok(Solo { link, hub: self.hub })
    }
}

/// Such a link. Dropping it stops the queue, and with that every access of the peer's.
pub struct Solo {
    link: Box<RdmaLink>,
    hub: Arc<Rdma>,
}

impl Solo {
    /// The link, with all that the adapter has reported so far.
    pub fn caught_up(&mut self) -> &mut impl Link {
        self.hub.catch_up();
        self.link()
    }

    /// The link.
    pub fn link(&mut self) -> &mut impl Link {
        &mut *self.link
    }

    /// What has the alarm.
    pub fn transport(&self) -> Arc<dyn Transport> {
        self.hub.clone()
    }

    /// Has the next event raise the alarm, and says whether there is news already.
    pub fn arm(&self) -> bool {
        self.hub.silence_alarm();
        self.hub.set_attention(Attention::Asleep);
        self.link.has_mail()
    }

    /// Makes the queue report its failure, if it has failed without a word.
    pub fn test_queue(&mut self) {
        self.link.test_queue();
    }

    /// As [`Queue::lend`](super::Queue::lend).
    pub fn lend(&mut self, extent: Extent, permission: Permission) -> Result<Loan, PinFailure> {
        self.link.lend(extent, permission)
    }

    /// Says, once, that a poll has found the pending loan in effect.
    pub fn take_lent(&mut self) -> bool {
        self.link.take_lent()
    }
}
