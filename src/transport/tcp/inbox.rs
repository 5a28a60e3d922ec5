//! Cutting what arrives on the socket into frames.

use std::io;

use zerocopy::FromBytes;

use super::{FRAME_LEN, LONGEST_BODY, Prefix};
use crate::error::Fault;
use crate::sys::bytes::Destination;
use crate::sys::stream::Stream;
use crate::transport::{Frame, Header, LAST_WORD};

const CAPACITY: usize = 64 << 10;

/// While at least this much of a body is missing, it is worth receiving in place.
const SHORTEST_IN_PLACE: usize = 16 << 10;

/// Behind such a body, this much is read ahead: the next prefix, and little of its body.
const PEEK: usize = 256;

/// Where a frame, or the next piece of one, lies in the buffer.
#[derive(Clone, Copy)]
pub struct Piece {
    header: Header,
    start: usize,
    len: usize,
    offset: usize,
    missing: usize,
}

pub struct Inbox {
    buffer: Box<[u8]>,
    /// The bytes between these have been read and not taken.
    start: usize,
    end: usize,
    /// The latest piece of a long frame that has more to come.
    partial: Option<Piece>,
}

impl Inbox {
    pub fn new() -> Self {
        Self { buffer: vec![0; CAPACITY].into(), start: 0, end: 0, partial: None }
    }

    /// The next frame or piece that the buffer has.
    #[inline]
    pub fn peek(&self) -> Result<Option<Piece>, Fault> {
        let Some(earlier) = self.partial else { return self.parse(self.start) };
        let next =
            self.piece(earlier.header, self.start, earlier.offset + earlier.len, earlier.missing);
        Ok(Some(next).filter(|next| next.len > 0))
    }

    /// The frame, or its first piece, whose prefix is at this `position`.
    #[inline]
    fn parse(&self, position: usize) -> Result<Option<Piece>, Fault> {
        let Ok((prefix, rest)) = Prefix::read_from_prefix(&self.buffer[position..self.end]) else {
            return Ok(None);
        };
        match prefix.len.get() as usize {
            len if len > LONGEST_BODY => Err(Fault::Protocol("a frame is too long")),
            len if len > rest.len() && len <= FRAME_LEN => Ok(None),
            len => {
                Ok(Some(self.piece(prefix.header.into(), position + size_of::<Prefix>(), 0, len)))
            }
        }
    }

    /// As much of the `rest` of a body as lies from `start` on. Its last word stays whole.
    #[inline]
    fn piece(&self, header: Header, start: usize, offset: usize, rest: usize) -> Piece {
        let len = crate::transport::next_piece(rest, self.end - start);
        Piece { header, start, len, offset, missing: rest - len }
    }

    /// An empty piece, if the rest of the current frame had better be received in place.
    pub fn offer_placement(&self) -> Option<Piece> {
        let Piece { header, offset, len, missing, .. } = self.partial?;
        (missing >= SHORTEST_IN_PLACE)
            .then(|| self.piece(header, self.start, offset + len, missing))
    }

    #[inline]
    pub fn frame(&self, Piece { header, start, len, offset, missing }: Piece) -> Frame<'_> {
        Frame { header, body: self.buffer[start..][..len].into(), offset, missing }
    }

    #[inline]
    pub fn advance(&mut self, piece: Piece) {
        self.start = piece.start + piece.len;
        self.partial = (piece.missing > 0).then_some(piece);
    }

    /// Reads what fits, and says whether the socket may have more.
    pub fn read(&mut self, socket: &Stream) -> io::Result<bool> {
        self.buffer.copy_within(self.start..self.end, 0);
        (self.start, self.end) = (0, self.end - self.start);
        if self.end < CAPACITY {
            self.end += socket.receive(&mut self.buffer[self.end..])?;
        }
        Ok(self.end == CAPACITY)
    }

    /// Reads missing bytes `into` their places, which must leave the last word out. Gives how many,
    /// and whether the socket may have more.
    pub fn read_in_place(
        &mut self,
        socket: &Stream,
        into: &[Destination<'_>],
    ) -> io::Result<(usize, bool)> {
        let len: usize = into.iter().map(|part| part.len()).sum();
        let is_worthwhile =
            |piece: &&mut Piece| piece.missing >= SHORTEST_IN_PLACE.max(len + LAST_WORD);
        let Some(piece) = self.partial.as_mut().filter(is_worthwhile) else { return Ok((0, true)) };
        let received = socket.receive_parts(into, &mut self.buffer[..PEEK])?;
        let placed = received.min(len);
        (piece.len, piece.missing) = (piece.len + placed, piece.missing - placed);
        (self.start, self.end) = (0, received - placed);
        Ok((placed, self.end == PEEK))
    }

    /// See [`Channel::look_ahead`](crate::transport::Channel::look_ahead).
    pub fn look_ahead(&self, visit: &mut dyn FnMut(Frame<'_>) -> bool) {
        let mut position = self.start;
        while self.partial.is_none()
            && let Ok(Some(piece @ Piece { missing: 0, .. })) = self.parse(position)
            && visit(self.frame(piece))
        {
            position = piece.start + piece.len;
        }
    }
}
