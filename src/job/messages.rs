//! Two-sided messages. The receiver keeps a copy of each until it is asked for, so a send
//! completes with no call of the receiver's.

use std::sync::atomic::Ordering::Relaxed;

use super::Job;
use super::flow::Charge;
use super::message::Message;
use super::requests::{Class, Request, RequestId, RequestStatus};
use super::session::{Continuation, OTHER_EVENTS};
use crate::Rank;
use crate::error::Error;
use crate::memory::accessible;
use crate::sys::bytes::{Destination, Source};

/// Marks the request of a message that has arrived. No rank has this bit.
const ARRIVED: Rank = 1 << 30;

/// A message that is waiting to be received.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Envelope {
    /// Who sent it.
    pub sender: Rank,
    /// Its length.
    pub size: u64,
    /// What [`Job::receive`] takes.
    pub request: RequestId,
}

/// The request for the message that follows so many from `sender`.
fn request_for(sender: Rank, received: u64) -> RequestId {
    RequestId::new(sender | ARRIVED, received as u32)
}

impl Job {
    /// Sends `bytes`, which need no registration. The request completes once they are all copied.
    pub fn send_message(&self, peer: Rank, bytes: Source<'static>) -> Result<RequestId, Error> {
        let request = Request::awaiting(Class::Transfer, 0, bytes.len() as u64);
        self.issue(peer, request, |connection, serial| {
            connection.send_event(Message::TwoSided(bytes), Continuation::Request(serial))
        })
    }

    /// The oldest message from `sender`, or from whichever rank has the next turn. It stays.
    pub fn peek_message(&self, sender: Option<Rank>) -> Option<Envelope> {
        let first = self.next_sender.load(Relaxed);
        let oldest = |sender| {
            let session = &self.worker.lock(sender).session;
            let size = session.messages.front()?.len() as u64;
            Some(Envelope { sender, size, request: request_for(sender, session.received.0) })
        };
        self.worker
            .peers_with(OTHER_EVENTS)
            .filter(|&rank| sender.is_none_or(|sender| sender == rank))
            .filter_map(oldest)
            .min_by_key(|envelope| envelope.sender.wrapping_sub(first))
    }

    fn sender_of(&self, id: RequestId) -> Option<Rank> {
        Some(id.peer() ^ ARRIVED).filter(|&sender| self.worker.known_peer(sender).is_some())
    }

    /// Copies the message that a peek showed into the start of `buffer`, and drops it.
    pub fn receive(&self, id: RequestId, buffer: Destination<'_>) -> Result<(), Error> {
        let sender = self.sender_of(id).ok_or(id.error("is not one that photon_probe gave"))?;
        let mut connection = self.worker.lock(sender);
        let session = &mut connection.session;
        let message =
            session.messages.front().filter(|_| request_for(sender, session.received.0) == id);
        let size = message.ok_or(id.error("has been received already"))?.len();
        if size > buffer.len() {
            return Err(Error::MessageTooLong { size: size as u64, room: buffer.len() as u64 });
        }
        accessible::check_write(buffer.part(0, size))
            .map_err(|refusal| Error::Peer { peer: sender, fault: refusal.into() })?;
        let message = session.messages.pop_front().expect("it was there a moment ago");
        session.received = (session.received.0 + 1, size as u64);
        drop(connection);
        self.next_sender.store(sender + 1, Relaxed);
        buffer.part(0, size).copy_from(message[..].into());
        // Its memory must be free before the sender is told of the room.
        drop(message);
        self.worker.lock(sender).note_taken(Charge::message(size));
        Ok(())
    }

    /// What a test says of `id`, if that is the request of a message that has arrived. Programs
    /// wait for those as for any other.
    pub(super) fn status_of_message(&self, id: RequestId) -> Option<RequestStatus> {
        let sender = self.sender_of(id)?;
        let (count, size) = self.worker.lock(sender).session.received;
        Some(match count.checked_sub(1).map(|latest| request_for(sender, latest)) {
            _ if id == request_for(sender, count) => RequestStatus::Pending(Class::Transfer),
            Some(latest) if id == latest => {
                RequestStatus::Complete { class: Class::Transfer, tag: 0, size }
            }
            _ => RequestStatus::Unknown,
        })
    }
}

impl RequestId {
    /// The rank that a status names for this request.
    pub fn other_end(self) -> Rank {
        self.peer() & !ARRIVED
    }
}
