//! The half of a link that reads frames, and does what they ask.

use std::io;

use super::frame::{Head, Header, Kind};
use super::landing::{LANDS_LAST, Landing, Payload};
use super::outgoing::Outgoing;
use crate::error::{Fault, Refusal};
use crate::memory::Lender;
use crate::sys::stream::Stream;
use crate::transport::Sink;

const READ_AHEAD: usize = 64 << 10;

/// While at least this much of a frame's data is to come, it is received in place.
const SHORTEST_IN_PLACE: u64 = 16 << 10;

/// Behind such data, this much is read ahead: the next head, and little of its data.
const PEEK: usize = 256;

/// So that other peers get their turn.
const MOST_READS: usize = 8;

/// A frame whose data has not all come.
struct Partial {
    kind: Kind,
    header: Header,
    body: Vec<u8>,
    payload: Payload,
}

/// What frames act on.
pub struct Surroundings<'a, M> {
    pub socket: &'a Stream,
    pub outgoing: &'a mut Outgoing<M>,
    pub sink: &'a mut dyn Sink,
    /// A record has been delivered.
    pub delivered: bool,
}

pub struct Incoming {
    buffer: Box<[u8]>,
    /// The buffer has this many bytes that are yet to be taken.
    filled: usize,
    /// The puts in so many of those have been copied already.
    copied_ahead: usize,
    partial: Option<Partial>,
    /// How many bytes have ever been read.
    pub received: u64,
}

impl Incoming {
    pub fn new() -> Self {
        Self {
            buffer: vec![0; READ_AHEAD].into(),
            filled: 0,
            copied_ahead: 0,
            partial: None,
            received: 0,
        }
    }

    /// Reads and takes what has come, and says whether that was anything.
    pub fn poll(&mut self, around: &mut Surroundings<'_, impl Lender>) -> Result<bool, Fault> {
        let mut moved = self.has_buffered() && self.take_buffered(around)?;
        for _ in 0..MOST_READS {
            let may_have_more = match self.read(around.socket, &around.outgoing.memory) {
                Ok(filled_all) => filled_all,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                Err(error) => return Err(super::fault_of(error)),
            };
            self.take_buffered(around)?;
            moved = true;
            if !may_have_more {
                break;
            }
        }
        Ok(moved)
    }

    /// Says whether the socket filled all that it was offered.
    fn read(&mut self, socket: &Stream, memory: &impl Lender) -> io::Result<bool> {
        let room = &mut self.buffer[self.filled..];
        if let Some(Partial { payload: Payload { landing, left, .. }, .. }) = &mut self.partial
            && *left >= SHORTEST_IN_PLACE
        {
            let (in_place, mut received) = (*left as usize - LANDS_LAST, Ok(0));
            let written = landing.fill(*left, memory, |rest| {
                received =
                    socket.receive_parts(&[rest.part(0, in_place), (&mut room[..PEEK]).into()]);
                Ok(received.as_ref().map_or(0, |&len| len.min(in_place)))
            });
            match (written, received) {
                (Some(written), Ok(len)) => {
                    (*left, self.filled) = (*left - written as u64, len - written);
                    self.received += len as u64;
                    return Ok(len == in_place + PEEK);
                }
                (_, Err(error)) if error.raw_os_error() == Some(libc::EFAULT) => {
                    *landing = Landing::Nowhere(Refusal::Protected);
                }
                (_, Err(error)) => return Err(error),
                (None, Ok(_)) => {}
            }
        }
        let len = socket.receive(room)?;
        self.filled += len;
        self.received += len as u64;
        Ok(self.filled == READ_AHEAD)
    }

    /// Takes all that the buffer has, but for a head or a last word that is not whole. Says
    /// whether it took any.
    fn take_buffered(&mut self, around: &mut Surroundings<'_, impl Lender>) -> Result<bool, Fault> {
        let mut bytes = &self.buffer[..self.filled];
        if let Some(Partial { kind, header, body, payload }) = &mut self.partial
            && let Some(verdict) = payload.take(&mut bytes, &around.outgoing.memory)
        {
            around.conclude(Head { kind: *kind, header, body }, verdict)?;
            self.partial = None;
        }
        while self.partial.is_none()
            && let Some((head, rest)) = Head::parse(bytes)?
        {
            let landing = match head.kind {
                Kind::Data => around.outgoing.landing_of_answer(head.data_len())?,
                _ if self.filled - bytes.len() < self.copied_ahead => Landing::Skipped,
                _ => Landing::Put(head.header.remote()),
            };
            let mut payload = Payload::of(head, landing);
            bytes = rest;
            match payload.take(&mut bytes, &around.outgoing.memory) {
                Some(verdict) => around.conclude(head, verdict)?,
                None => {
                    let Head { kind, header, body } = head;
                    self.partial =
                        Some(Partial { kind, header: *header, body: body.to_vec(), payload });
                }
            }
        }
        let taken = self.filled - bytes.len();
        self.buffer.copy_within(taken..self.filled, 0);
        (self.filled, self.copied_ahead) = (self.filled - taken, 0);
        Ok(taken > 0)
    }

    /// Drops the rest of the answer that is arriving, if one is.
    pub fn abandon_get(&mut self) {
        if let Some(Partial { kind: Kind::Data, payload, .. }) = &mut self.partial {
            payload.landing = Landing::ABANDONED;
        }
    }

    pub fn has_buffered(&self) -> bool {
        self.filled > 0
    }

    /// Reads what fits, and does the copying of the whole puts in it, up to any that is refused. It
    /// takes no frame.
    pub fn copy_ahead(&mut self, socket: &Stream, memory: &impl Lender) {
        if self.partial.is_some() {
            return;
        }
        if self.filled < READ_AHEAD {
            let len = socket.receive(&mut self.buffer[self.filled..]).unwrap_or(0);
            self.filled += len;
            self.received += len as u64;
        }
        while let Ok(Some((head, mut rest))) =
            Head::parse(&self.buffer[self.copied_ahead..self.filled])
        {
            let landing = match head.kind {
                Kind::Data => Landing::Skipped,
                _ => Landing::Put(head.header.remote()),
            };
            let mut payload = Payload::of(head, landing);
            if !payload.is_all_in(rest) || payload.take(&mut rest, memory) != Some(Ok(())) {
                return;
            }
            self.copied_ahead = self.filled - rest.len();
        }
    }
}

impl<M: Lender> Surroundings<'_, M> {
    /// Acts on a frame whose data has landed, or has been refused.
    #[inline]
    fn conclude(
        &mut self,
        Head { kind, header, body }: Head<'_>,
        landed: Result<(), Refusal>,
    ) -> Result<(), Fault> {
        match kind {
            Kind::Put | Kind::AwaitedPut => {
                if let Some(record) = header.record(body).filter(|_| landed.is_ok()) {
                    self.delivered = true;
                    self.sink.received(&record)?;
                }
                self.outgoing.answer_put(kind, landed)
            }
            Kind::Get => self.outgoing.answer_get(header.remote(), header.len.get()),
            Kind::Data => self.outgoing.finish(landed, self.sink),
            Kind::Verdict => (0..header.word.get())
                .try_for_each(|_| self.outgoing.hear_verdict(header.verdict(), self.sink)),
            Kind::Lost => header.verdict().or_else(|refusal| {
                self.outgoing.hear_of_loss(refusal, header.word.get(), self.sink)
            }),
            Kind::Hurry => {
                self.socket.acknowledge_now();
                Ok(())
            }
        }
    }
}
