//! The descriptors by which an event loop learns that a call on an endpoint would not wait.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, OnceLock};

use bitflags::bitflags;

use super::session::Session;
use super::{Endpoint, Error};
use crate::error;
use crate::rma::ReadyFd;

bitflags! {
    /// What makes an endpoint's descriptor readable. The end of the connection always does.
    #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
    pub struct Interest: u8 {
        /// A message is waiting to be received.
        const RECEIVE = 1;
        /// A send would not wait.
        const SEND = 1 << 1;
        /// A posted transfer has ended, and no test, wait or cancel has seen that yet.
        const TRANSFER = 1 << 2;
    }
}

/// An endpoint's descriptor for each [`Interest`] but the empty one, once it has been asked for.
#[derive(Default)]
pub struct Descriptors([OnceLock<Arc<ReadyFd>>; Interest::all().bits() as usize]);

impl Descriptors {
    /// Whether the program has any, and so may sleep outside the library.
    pub fn are_in_use(&self) -> bool {
        self.0.iter().any(|fd| fd.get().is_some())
    }
}

impl Endpoint {
    /// A descriptor that is readable for as long as any of `interest` holds.
    pub fn fd(&self, interest: Interest) -> Result<BorrowedFd<'_>, Error> {
        let bits = interest.bits();
        let slot = self.descriptors.0.get(usize::from(bits).wrapping_sub(1));
        let slot = slot.ok_or(error::Error::Invalid { what: "the events", value: bits.into() })?;
        if let Some(fd) = slot.get() {
            return Ok(fd.as_fd());
        }
        let made = Arc::new(ReadyFd::new()?);
        let fd = slot.get_or_init(|| {
            self.lock().session.descriptors.push((interest, made.clone()));
            made
        });
        self.hand_over();
        Ok(fd.as_fd())
    }
}

impl Session {
    /// Makes each descriptor readable or not, as things stand now.
    pub(super) fn update_descriptors(&self) {
        if self.descriptors.is_empty() {
            return;
        }
        let ready = self.readiness();
        for (interest, fd) in &self.descriptors {
            fd.set(interest.intersects(ready));
        }
    }

    fn readiness(&self) -> Interest {
        if self.obstacle().is_some() {
            return Interest::all();
        }
        let mut ready = Interest::empty();
        ready.set(Interest::RECEIVE, !self.incoming.is_empty());
        ready.set(Interest::SEND, self.outgoing.check_room().is_ok());
        ready.set(Interest::TRANSFER, self.transfers.has_unseen_end());
        ready
    }
}
