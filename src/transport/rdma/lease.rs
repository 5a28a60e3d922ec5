//! A link's hold on its peer's mailbox, and the mail that it has collected.

use std::sync::Arc;

use super::Rdma;
use super::mailbox::{Mail, Mailbox, Ticket};
use crate::Rank;
use crate::error::{Fault, OsError};
use crate::sys::bytes::Source;
use crate::sys::random;
use crate::transport::Transport;

pub struct Lease {
    pub hub: Arc<Rdma>,
    pub mailbox: Arc<Mailbox>,
    /// What the peer's frames must show.
    pub ticket: Ticket,
    pub mail: Mail,
}

impl Lease {
    pub fn new(hub: Arc<Rdma>, peer: Rank) -> Result<Self, Fault> {
        let new_mailbox = || Arc::new(Mailbox::new(hub.receive_count));
        let mailbox = hub.mailboxes[peer as usize].get_or_init(new_mailbox).clone();
        let ticket = mailbox.open(peer, u32::from_ne_bytes(random::bytes()?));
        let ticket = ticket.ok_or(Fault::Connect(OsError(libc::EISCONN)))?;
        hub.unheard.insert(peer);
        Ok(Self { mail: Mail::with_room_for(hub.receive_count), hub, mailbox, ticket })
    }

    pub fn collect(&mut self) {
        self.mailbox.collect(&mut self.mail);
    }

    /// Collects all that the adapter has, too.
    pub fn catch_up(&mut self) {
        self.hub.catch_up();
        self.collect();
    }

    /// Makes sure of another poll, for mail that was collected and not acted on.
    pub fn remind(&self) {
        self.hub.deliver(self.ticket.queue().peer(), |_| true, |_| ());
    }

    pub fn mark_heard(&self) {
        self.hub.unheard.remove_if(self.ticket.queue().peer(), || true);
    }

    /// The frames that have been collected, oldest first.
    pub fn frames(&self) -> impl Iterator<Item = Source<'_>> {
        self.mail.arrivals.iter().map(|&arrival| self.hub.frame(arrival))
    }

    /// Returns the buffers of the oldest `count` frames.
    pub fn give_back(&mut self, count: usize) {
        if count > 0 {
            self.hub.give_back(self.mail.arrivals.drain(..count).map(|arrival| arrival.index));
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.mark_heard();
        self.mailbox.close(&mut self.mail);
        self.give_back(self.mail.arrivals.len());
    }
}
