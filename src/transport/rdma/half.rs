//! Making a link: connecting its queue, and then trying the path.

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Instant;

use super::adapter::Queue;
use super::buffers::Buffers;
use super::link::RdmaLink;
use super::mailbox::Ticket;
use super::send_queue::SendQueue;
use super::{Lease, Rdma};
use crate::error::{Fault, OsError};
use crate::log;
use crate::sys::unix::Descriptors;
use crate::transport::{AnyLink, HalfLink, Introduction, Link};

enum Stage {
    Connecting(Box<dyn Queue>, Lease),
    Trying(Box<RdmaLink>),
}

pub struct Half {
    hub: Arc<Rdma>,
    with: Introduction,
    stage: Option<Stage>,
    /// Our ticket, and then the queue's own description.
    description: Vec<u8>,
    their_ticket: Ticket,
    /// Only the dialer gives up, and then says what is next.
    deadline: Option<Instant>,
}

impl Half {
    pub fn new(hub: Arc<Rdma>, with: Introduction) -> Result<Self, Fault> {
        let lease = Lease::new(hub.clone(), with.peer)?;
        let queue = hub.adapter.clone().open_queue(lease.ticket.queue(), with.dialed)?;
        let description = [&lease.ticket.0.to_le_bytes(), queue.describe()].concat();
        let stage = Some(Stage::Connecting(queue, lease));
        Ok(Self { hub, with, stage, description, their_ticket: Ticket(0), deadline: None })
    }

    /// Says whether the link works.
    fn advance(&mut self) -> Result<bool, Fault> {
        if let Some(Stage::Connecting(queue, _)) = &mut self.stage {
            let Some(capacity) = queue.connect()? else { return Ok(false) };
            let buffers = Buffers::new(capacity.depth, &*self.hub.adapter)?;
            let Some(Stage::Connecting(queue, lease)) = self.stage.take() else { unreachable!() };
            let queue = SendQueue::new(queue, buffers, capacity);
            self.stage =
                Some(Stage::Trying(Box::new(RdmaLink::new(lease, queue, self.their_ticket))));
        }
        match &mut self.stage {
            Some(Stage::Trying(link)) => {
                let works = link.try_path(self.with.dialed)?;
                // A peer whose adapter has our frame is only slow.
                self.deadline.take_if(|_| link.flush());
                Ok(works)
            }
            _ => Ok(false),
        }
    }

    /// A fault has no room for the addresses, which are what shows a wrong route.
    fn warn(&self, fault: Fault) {
        let path = match &self.stage {
            Some(Stage::Connecting(queue, _)) => queue.to_string(),
            Some(Stage::Trying(link)) => link.path(),
            None => return,
        };
        let (kind, peer) = (self.hub.adapter.kind(), self.with.peer);
        log!(Warn, "{kind} cannot reach rank {peer} {path}: {fault}");
    }
}

impl HalfLink for Half {
    fn describe(&self) -> (&[u8], Vec<BorrowedFd<'_>>) {
        (&self.description, Vec::new())
    }

    fn join(&mut self, theirs: &[u8], _: Descriptors) -> Result<(), Fault> {
        let (Some((&ticket, theirs)), Some(Stage::Connecting(queue, _))) =
            (theirs.split_first_chunk(), &mut self.stage)
        else {
            return Err(Fault::Protocol("its half of the link is malformed"));
        };
        self.their_ticket = Ticket(u64::from_le_bytes(ticket));
        self.deadline = self.with.dialed.then(|| Instant::now() + self.hub.timeout);
        queue.join(theirs).inspect_err(|&fault| self.warn(fault))
    }

    fn complete(&mut self) -> Result<Option<AnyLink>, Fault> {
        let now = Instant::now();
        let works = match self.advance() {
            Ok(false) if self.deadline.is_some_and(|deadline| now > deadline) => {
                Err(Fault::Connect(OsError(libc::ETIMEDOUT)))
            }
            works => works,
        };
        let works = works.inspect_err(|&fault| self.warn(fault))?;
        Ok(match self.stage.take_if(|_| works) {
            Some(Stage::Trying(mut link)) => {
                link.mark_proven();
                Some(AnyLink::Other(link))
            }
            _ => None,
        })
    }
}
