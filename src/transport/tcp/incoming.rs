//! The half of a link that reads frames, and does what they ask.

use std::io;

use super::frame::{Head, Header, Kind};
use super::outgoing::Outgoing;
use crate::error::{Fault, Refusal};
use crate::memory::{Lender, Remote};
use crate::sys::bytes::{Destination, Source};
use crate::sys::stream::Stream;
use crate::transport::Sink;

const READ_AHEAD: usize = 64 << 10;

/// While at least this much of a frame's data is to come, it is received in place.
const SHORTEST_IN_PLACE: u64 = 16 << 10;

/// Behind such data, this much is read ahead: the next head, and little of its data.
const PEEK: usize = 256;

/// The end of such data goes through the buffer, so that it lands last.
const LANDS_LAST: usize = 8;

/// So that other peers get their turn.
const MOST_READS: usize = 8;

/// Where the rest of a frame's data goes.
#[derive(Clone, Copy)]
enum Landing {
    Put(Remote),
    Get(Destination<'static>),
    Nowhere(Refusal),
}

impl Landing {
    /// Lets `write` fill the start of the `left` bytes, and moves past as many as it says.
    fn fill(
        &mut self,
        left: u64,
        memory: &impl Lender,
        write: impl FnOnce(Destination<'_>) -> usize,
    ) -> Option<usize> {
        match self {
            Self::Put(to) => {
                // All the rest is checked, so that a put that overruns changes nothing.
                let written = memory.write(*to, left, write);
                let written = written.inspect(|&len| to.address += len as u64);
                written.map_err(|refusal| *self = Self::Nowhere(refusal)).ok()
            }
            Self::Get(into) => {
                let written = write(*into);
                *into = into.part(written, into.len() - written);
                Some(written)
            }
            Self::Nowhere(_) => None,
        }
    }

    #[inline]
    fn copy(&mut self, left: u64, data: &[u8], memory: &impl Lender) {
        if !data.is_empty() {
            self.fill(left, memory, |rest| {
                rest.part(0, data.len()).land(Source::from(data));
                data.len()
            });
        }
    }

    fn verdict(self) -> Result<(), Refusal> {
        if let Self::Nowhere(refusal) = self { Err(refusal) } else { Ok(()) }
    }
}

/// A frame whose data has not all come.
struct Partial {
    kind: Kind,
    header: Header,
    body: Vec<u8>,
    landing: Landing,
    left: u64,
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
}

impl Incoming {
    pub fn new() -> Self {
        Self { buffer: vec![0; READ_AHEAD].into(), filled: 0, copied_ahead: 0, partial: None }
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
        if let Some(Partial { landing, left: left @ SHORTEST_IN_PLACE.., .. }) = &mut self.partial {
            let (in_place, mut received) = (*left as usize - LANDS_LAST, Ok(0));
            let written = landing.fill(*left, memory, |rest| {
                received =
                    socket.receive_parts(&[rest.part(0, in_place), (&mut room[..PEEK]).into()]);
                received.as_ref().map_or(0, |&len| len.min(in_place))
            });
            match (written, received) {
                (Some(written), Ok(len)) => {
                    (*left, self.filled) = (*left - written as u64, len - written);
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
        Ok(self.filled == READ_AHEAD)
    }

    /// Takes all that the buffer has, but for a head that is not whole. Says whether it took any.
    fn take_buffered(&mut self, around: &mut Surroundings<'_, impl Lender>) -> Result<bool, Fault> {
        let mut bytes = &self.buffer[..self.filled];
        if let Some(partial) = &mut self.partial {
            let data;
            (data, bytes) = split_at_most(bytes, partial.left);
            partial.landing.copy(partial.left, data, &around.outgoing.memory);
            partial.left -= data.len() as u64;
        }
        if let Some(Partial { kind, header, body, landing, .. }) =
            self.partial.take_if(|it| it.left == 0)
        {
            around.conclude(Head { kind, header: &header, body: &body }, landing.verdict())?;
        }
        while let Some((head, rest)) = Head::parse(bytes)? {
            let (len, is_copied) = (head.data_len(), self.filled - bytes.len() < self.copied_ahead);
            let mut landing = match head.kind {
                Kind::Data => Landing::Get(around.outgoing.destination_of_answer(len)?),
                _ => Landing::Put(head.header.remote()),
            };
            let data;
            (data, bytes) = split_at_most(rest, len);
            if !is_copied || head.kind == Kind::Data {
                landing.copy(len, data, &around.outgoing.memory);
            }
            match len - data.len() as u64 {
                0 => around.conclude(head, landing.verdict())?,
                left => {
                    let Head { kind, header, body } = head;
                    self.partial =
                        Some(Partial { kind, header: *header, body: body.to_vec(), landing, left });
                }
            }
        }
        let taken = self.filled - bytes.len();
        self.buffer.copy_within(taken..self.filled, 0);
        (self.filled, self.copied_ahead) = (self.filled - taken, 0);
        Ok(taken > 0)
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
            self.filled += socket.receive(&mut self.buffer[self.filled..]).unwrap_or(0);
        }
        while let Ok(Some((head, rest))) = Head::parse(&self.buffer[self.copied_ahead..self.filled])
        {
            let (len, mut landing) = (head.data_len(), Landing::Put(head.header.remote()));
            let (data, rest) = split_at_most(rest, len);
            if (data.len() as u64) < len {
                return;
            }
            if head.kind != Kind::Data {
                landing.copy(len, data, memory);
            }
            let Ok(()) = landing.verdict() else { return };
            self.copied_ahead = self.filled - rest.len();
        }
    }
}

fn split_at_most(bytes: &[u8], len: u64) -> (&[u8], &[u8]) {
    bytes.split_at(len.min(bytes.len() as u64) as usize)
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
            Kind::Lost => {
                header.verdict().err().into_iter().for_each(|refusal| self.sink.lost(refusal));
                Ok(())
            }
            Kind::Hurry => {
                self.socket.acknowledge_now();
                Ok(())
            }
        }
    }
}
