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
use crate::sys::fd::StandardReserved;
use crate::sys::unix::Descriptors;
use crate::transport::{AnyLink, HalfLink, Link};
use crate::{Rank, log};

const TIMED_OUT: Fault = Fault::Connect(OsError(libc::ETIMEDOUT));

enum Stage {
    Connecting(Box<dyn Queue>, Lease),
    Trying(Box<RdmaLink>),
}

pub struct Half {
    hub: Arc<Rdma>,
    peer: Rank,
    dialed: bool,
    stage: Option<Stage>,
    /// Our ticket, and then the queue's own description.
    description: Vec<u8>,
    their_ticket: Ticket,
    /// Only the dialer gives up, and then says what is next.
    deadline: Option<Instant>,
    /// Network libraries open descriptors while a link connects, some on threads of their own.
    _reserved: StandardReserved,
}

impl Half {
    pub fn new(hub: Arc<Rdma>, peer: Rank, dialed: bool) -> Result<Self, Fault> {
        let _reserved = StandardReserved::enter();
        let lease = Lease::new(hub.clone(), peer)?;
        let queue = hub.adapter.clone().open_queue(lease.ticket.queue(), dialed)?;
        let description = [&lease.ticket.0.to_le_bytes(), queue.describe()].concat();
        let stage = Some(Stage::Connecting(queue, lease));
        Ok(Self {
            hub,
            peer,
            dialed,
            stage,
            description,
            their_ticket: Ticket(0),
            deadline: None,
            _reserved,
        })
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
                let works = link.try_path(self.dialed)?;
                // A peer whose adapter has our frame is only slow.
                self.deadline.take_if(|_| link.flush());
                Ok(works)
            }
            _ => Ok(false),
        }
    }

    pub fn description(&self) -> &[u8] {
        &self.description
    }

    /// Starts connecting to the half that the peer described.
    pub fn meet(&mut self, theirs: &[u8]) -> Result<(), Fault> {
        let (Some((&ticket, theirs)), Some(Stage::Connecting(queue, _))) =
            (theirs.split_first_chunk(), &mut self.stage)
        else {
            return Err(Fault::Protocol("its half of the link is malformed"));
        };
        self.their_ticket = Ticket(u64::from_le_bytes(ticket));
        self.deadline = self.dialed.then(|| Instant::now() + self.hub.timeout);
        queue.join(theirs)
    }

    /// The link, once its path is known to work.
    pub fn finish(&mut self) -> Result<Option<Box<RdmaLink>>, Fault> {
        let (now, works) = (Instant::now(), self.advance()?);
        if !works && self.deadline.is_some_and(|deadline| now > deadline) {
            return Err(TIMED_OUT);
        }
        let Some(Stage::Trying(mut link)) = self.stage.take_if(|_| works) else { return Ok(None) };
        link.mark_proven();
        Ok(Some(link))
    }

    /// A fault has no room for the addresses, which are what shows a wrong route.
    pub fn path(&self) -> String {
        match &self.stage {
            Some(Stage::Connecting(queue, _)) => queue.to_string(),
            Some(Stage::Trying(link)) => link.path(),
            None => String::new(),
        }
    }

    fn warn(&self, fault: Fault) {
        let (kind, peer) = (self.hub.adapter.kind(), self.peer);
        let cause = match fault {
            TIMED_OUT => "; a firewall may be dropping its packets, or the path's MTU is too small",
            _ => "",
        };
        log!(Warn, "{kind} cannot reach rank {peer} {}: {fault}{cause}", self.path());
    }
}

impl HalfLink for Half {
    fn describe(&self) -> (&[u8], Vec<BorrowedFd<'_>>) {
        (self.description(), Vec::new())
    }

    fn join(&mut self, theirs: &[u8], _: Descriptors) -> Result<(), Fault> {
        self.meet(theirs).inspect_err(|&fault| self.warn(fault))
    }

    fn complete(&mut self) -> Result<Option<AnyLink>, Fault> {
        let link = self.finish().inspect_err(|&fault| self.warn(fault))?;
        Ok(link.map(|link| AnyLink::Other(link)))
    }
}
