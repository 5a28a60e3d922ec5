//! What the target sends back: refusals, the replies to gets and fetches, and acknowledgements.
//!
//! These pass the backlog, which may be waiting for the peer's own. A link keeps reading while it
//! cannot send, or two that are both full would wait for each other. A few bytes for each operation
//! are all that reading makes it hold.

use super::frame::{Kind, MORE, Tag};
use super::pieces::must_pause;
use super::{Handler, Link};
use crate::error::Refusal;
use crate::memory::Right;
use crate::rma::Token;
use crate::sys::bytes::Source;
use crate::transport::next_piece;

/// What is still to be sent for one get or fetch.
#[derive(Clone, Copy)]
pub enum Reply {
    /// So many bytes of memory, which are read as they go.
    Data { rest: u64, address: u64, key: u64 },
    /// The stream of a get of pieces, from this offset on.
    Stream { offset: usize },
    /// What a fetch has found, or whether pieces are approved.
    Value(Result<u64, Refusal>),
}

impl<T: Token> Link<T> {
    /// Sends the refusals and replies that there is room for.
    pub(super) fn send_replies(&mut self, handler: &impl Handler) {
        while let Some(&(frames, refusal)) = self.sequence.refusals.front()
            && self.send(Tag::new(Kind::Ack, refusal as u8), [frames, 0, 0], Source::EMPTY)
        {
            self.sequence.pop_refusal();
            self.release();
        }
        while let Some(frame) = self.replay.replies.pop_front() {
            if !(self.has_room_in_window()
                && self.send(frame.tag, frame.words, frame.body[..].into()))
            {
                return self.replay.replies.push_front(frame);
            }
        }
        let mut fragment = None;
        while let Some(&reply) = self.target.replies.front()
            && self.has_room_in_window()
            && let Some(left) = self.send_reply(reply, &mut fragment, handler)
        {
            self.target.replies.pop_front();
            match left {
                Some(left) => self.target.replies.push_front(left),
                None => fragment = None,
            }
            if let (Reply::Stream { offset: before }, Some(Reply::Stream { offset })) =
                (reply, left)
                && must_pause(before..offset)
            {
                break;
            }
        }
    }

    /// Sends the next frame of `reply`, and gives what is left of it, unless there is no room.
    fn send_reply(
        &mut self,
        reply: Reply,
        fragment: &mut Option<usize>,
        handler: &impl Handler,
    ) -> Option<Option<Reply>> {
        let (rest, address, key) = match reply {
            Reply::Data { rest, address, key } => (rest, address, key),
            Reply::Stream { offset } => return self.send_stream_reply(offset, handler),
            Reply::Value(value) => {
                let tag = Tag::new(Kind::Reply, value.err().map_or(0, |refusal| refusal as u8));
                return self.send(tag, [value.unwrap_or(0), 0, 0], Source::EMPTY).then_some(None);
            }
        };
        let mut send = || {
            let region = handler.open(key, address, rest, Right::Read)?;
            let most = *fragment.get_or_insert_with(|| {
                self.fragment_len(rest as usize, self.capabilities.copied_len)
            });
            let len = next_piece(rest as usize, most);
            let left = (rest > len as u64).then_some(Reply::Data {
                rest: rest - len as u64,
                address: address + len as u64,
                key,
            });
            let tag = Tag::new(Kind::Reply, 0).with(MORE, left.is_some());
            Ok(self.send(tag, [0; 3], region.source(address, len)?).then_some(left))
        };
        send().unwrap_or_else(|refusal| Some(Some(Reply::Value(Err(refusal)))))
    }

    /// Sends a frame that only acknowledges, if one is due.
    pub(super) fn send_acknowledgement(&mut self) {
        if self.is_acknowledgement_due() && self.sequence.refusals.is_empty() {
            self.send(Tag::new(Kind::Ack, 0), [0; 3], Source::EMPTY);
        }
    }
}
