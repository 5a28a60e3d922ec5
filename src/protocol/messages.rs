//! Two-sided messages. The receiver keeps a copy of each until it is asked for, so a send
//! completes with no call of the receiver's.

use std::sync::atomic::Ordering::Relaxed;

use super::message::{Message, Scratch};
use super::peer::Summary;
use super::queue::{Chunks, Queued, Then};
use super::requests::{Class, Request, RequestId, Status};
use super::room::{Charge, Lane};
use super::{Engine, Host};
use crate::Rank;
use crate::error::Error;
use crate::memory::accessible;
use crate::sys::bytes::{Destination, Source};
use crate::transport::LONGEST_RECORD;

/// Marks the request of a message that has arrived. No rank has this bit.
const ARRIVED: Rank = 1 << 30;

/// A message that is waiting to be received.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Envelope {
    /// Who sent it.
    pub sender: Rank,
    /// Its length.
    pub size: u64,
    /// What [`Engine::receive`] takes.
    pub request: RequestId,
}

/// The request for the message that follows so many from `sender`.
fn request_for(sender: Rank, received: u64) -> RequestId {
    RequestId::new(sender | ARRIVED, received as u32)
}

impl<H: Host> Engine<H> {
    /// Sends `bytes`, which need no registration. The request completes once they are all copied.
    pub fn send_message(&self, peer: Rank, bytes: Source<'static>) -> Result<RequestId, Error> {
        self.issue(
            peer,
            Request::awaiting(Class::Transfer, 0, bytes.len() as u64),
            |state, serial| {
                let (scratch, then) = (&mut Scratch::default(), Then::Request(serial));
                if bytes.len() <= LONGEST_RECORD {
                    return self.send_event(state, Message::Letter(bytes).encode(scratch), then);
                }
                let label = Queued::record(Message::Letter(Source::EMPTY).encode(scratch), then);
                self.hold_event(state, Lane::Messages, label.after(Chunks::Borrowed(bytes)))
            },
        )
    }

    /// The oldest message from `sender`, or from whichever rank has the next turn. It stays.
    pub fn peek_message(&self, sender: Option<Rank>) -> Option<Envelope> {
        let first = self.next_sender.load(Relaxed);
        let oldest = |sender| {
            let inbox = &self.peer(sender).lock().books.inbox;
            let size = inbox.messages.front()?.len() as u64;
            Some(Envelope { sender, size, request: request_for(sender, inbox.received.0) })
        };
        self.active
            .iter()
            .filter(|&rank| sender.is_none_or(|sender| sender == rank))
            .filter(|&rank| self.peer(rank).summary().contains(Summary::MESSAGES))
            .filter_map(oldest)
            .min_by_key(|envelope| envelope.sender.wrapping_sub(first))
    }

    fn sender_of(&self, id: RequestId) -> Option<Rank> {
        Some(id.peer() ^ ARRIVED).filter(|&sender| self.known_peer(sender).is_some())
    }

    /// Copies the message that a peek showed into the start of `buffer`, and drops it.
    pub fn receive(&self, id: RequestId, buffer: Destination<'_>) -> Result<(), Error> {
        let sender = self.sender_of(id).ok_or(id.error("is not one that photon_probe gave"))?;
        let mut state = self.lock(sender);
        let inbox = &mut state.books.inbox;
        let message =
            inbox.messages.front().filter(|_| request_for(sender, inbox.received.0) == id);
        let size = message.ok_or(id.error("has been received already"))?.len();
        if size > buffer.len() {
            return Err(Error::MessageTooLong { size: size as u64, room: buffer.len() as u64 });
        }
        accessible::check_write(buffer.part(0, size))
            .map_err(|refusal| Error::Peer { peer: sender, fault: refusal.into() })?;
        let message = inbox.messages.pop_front().expect("it was there a moment ago");
        inbox.received = (inbox.received.0 + 1, size as u64);
        drop(state);
        self.next_sender.store(sender + 1, Relaxed);
        buffer.part(0, size).copy_from(message[..].into());
        // Its memory must be free before the sender is told of the room.
        drop(message);
        self.lock(sender).note_taken(Charge::message(size));
        Ok(())
    }

    /// What a test says of `id`, if that is the request of a message that has arrived. Programs
    /// wait for those as for any other.
    pub(super) fn status_of_message(&self, id: RequestId) -> Option<Status> {
        let sender = self.sender_of(id)?;
        let (count, size) = self.peer(sender).lock().books.inbox.received;
        Some(match count.checked_sub(1).map(|latest| request_for(sender, latest)) {
            _ if id == request_for(sender, count) => Status::Pending(Class::Transfer),
            Some(latest) if id == latest => {
                Status::Complete { class: Class::Transfer, tag: 0, size }
            }
            _ => Status::Unknown,
        })
    }
}

impl RequestId {
    /// The rank that a status names for this request.
    pub fn other_end(self) -> Rank {
        self.peer() & !ARRIVED
    }
}
