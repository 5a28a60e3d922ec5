//! The target's side: applying or refusing the peer's frames, in order.

use std::collections::VecDeque;

use smallvec::SmallVec;

use super::frame::{AWAITED, FETCH, Kind, MORE, Tag, WITH_MESSAGE};
use super::pending::MOST_UNANSWERED;
use super::pieces::Layouts;
use super::pull::PullSource;
use super::reply::Reply;
use super::{Handler, Link, Status, pull};
use crate::error::{Fault, Refusal};
use crate::memory::{Region, Right};
use crate::rma::{AtomicOp, Token};
use crate::sys::bytes::{Destination, Source};
use crate::transport::{Frame, Header, LAST_WORD};

/// The bytes of a message that is kept. A few need no allocation.
pub type Payload = SmallVec<[u8; SHORT_PAYLOAD]>;

const SHORT_PAYLOAD: usize = 32;

/// A copy of `bytes`, which must be few enough for the heap's reserve.
#[inline]
pub fn payload_of(bytes: Source<'_>) -> Payload {
    if bytes.len() > SHORT_PAYLOAD {
        return Payload::from_vec(bytes.to_vec());
    }
    let mut payload = Payload::from_buf_and_len([0; SHORT_PAYLOAD], bytes.len());
    Destination::from(&mut payload[..]).copy_from(bytes);
    payload
}

/// A message that has arrived.
pub struct Received<'a> {
    /// As it was posted.
    pub kind: u8,
    /// As it was posted.
    pub word: u64,
    /// As it was posted.
    pub body: Body<'a>,
}

/// Where the body of a message is.
pub enum Body<'a> {
    /// In its one frame.
    InFrame(Source<'a>),
    /// In the buffer that the handler has given for it.
    Assembled(&'a mut Vec<u8>),
}

impl Body<'_> {
    /// The bytes.
    #[inline(always)]
    pub fn bytes(&self) -> Source<'_> {
        match self {
            Self::InFrame(bytes) => *bytes,
            Self::Assembled(bytes) => bytes[..].into(),
        }
    }

    /// Takes the bytes, to keep them. Nothing may fail after this, or they would be lost.
    #[inline]
    pub fn into_payload(self) -> Result<Payload, Fault> {
        match self {
            Self::InFrame(bytes) if bytes.len() <= SHORT_PAYLOAD => Ok(payload_of(bytes)),
            Self::InFrame(bytes) => {
                bytes.try_to_vec().map(Payload::from_vec).ok_or(Fault::Exhausted)
            }
            Self::Assembled(bytes) => Ok(Payload::from_vec(std::mem::take(bytes))),
        }
    }
}

/// What the peer's frames have left behind.
#[derive(Default)]
pub struct Target {
    /// Why an earlier frame of the current operation was refused.
    pub spoiled: Option<Refusal>,
    /// The puts and atomics in the frames up to this count have been applied already.
    pub applied_ahead: u64,
    /// As much as has come of a message that takes several frames.
    assembly: Option<Vec<u8>>,
    pub layouts: Layouts,
    pub replies: VecDeque<Reply>,
    /// There is no memory for the next frame, so it stays in the channel.
    pub is_starved: bool,
    /// The peer has said goodbye.
    pub has_left: bool,
}

/// The region of the latest put. A stream of puts uses it again, which saves opening it for each.
#[derive(Default)]
struct OpenRegion(Option<(u64, Region)>);

impl OpenRegion {
    /// The region that allows `len` bytes to be written at `address`, under `key`.
    #[inline(always)]
    fn around(
        &mut self,
        key: u64,
        address: u64,
        len: u64,
        handler: &impl Handler,
    ) -> Result<&Region, Refusal> {
        if !matches!(&self.0, Some((open, region)) if *open == key && region.contains(address, len))
        {
            self.0 = None;
            self.0 = Some((key, handler.open(key, address, len, Right::Write)?));
        }
        Ok(&self.0.as_ref().expect("it has just been opened").1)
    }

    /// Writes `data` at `address`, if the `rest` of its put is allowed, which includes it.
    #[inline(always)]
    fn write(
        &mut self,
        key: u64,
        address: u64,
        rest: u64,
        data: Source<'_>,
        handler: &impl Handler,
    ) -> Result<(), Refusal> {
        self.around(key, address, rest, handler)?.destination(address, data.len())?.land(data);
        Ok(())
    }
}

/// The key, the address and the length of all that is left of a put, from this `offset` within a
/// frame's body of `body_len` bytes.
fn rest_of_put(
    Header { tag, words, .. }: Header,
    offset: usize,
    body_len: usize,
) -> (u64, u64, u64) {
    let [rest, address, key] = words;
    let rest = if Tag(tag).has(MORE) { rest.max(body_len as u64) } else { body_len as u64 };
    (key, address.wrapping_add(offset as u64), rest - offset as u64)
}

fn apply_put(frame: Frame<'_>, handler: &impl Handler) -> Result<(), Refusal> {
    let Frame { header, body, offset, missing } = frame;
    let (key, address, rest) = rest_of_put(header, offset, offset + body.len() + missing);
    OpenRegion::default().write(key, address, rest, body, handler)
}

impl<T: Token> Link<T> {
    /// Takes the frames that have arrived, and says whether there were any. Once the handler has
    /// `enough`, it stops if the channel expects no more.
    #[inline(always)]
    pub(super) fn receive<H: Handler<Token = T>>(
        &mut self,
        handler: &mut H,
        enough: impl Fn(&H) -> bool,
    ) -> Result<bool, Fault> {
        let (applied, mut has_taken) = (self.sequence.applied, false);
        let outcome = loop {
            let taken = match self.take_simple_frames::<true, H>(handler, &enough) {
                Ok(true) => self.take_frame(handler),
                ended => break ended.map(drop),
            };
            match taken {
                Ok(Some(has_moved)) => has_taken |= has_moved,
                ended => {
                    has_taken |= self.target.layouts.is_checking();
                    break ended.map(drop);
                }
            }
            if enough(handler) && !self.channel.expects_more() {
                break Ok(());
            }
        };
        has_taken |= self.sequence.applied > applied;
        if has_taken {
            self.end_batch();
            self.settle_confirmation();
        }
        self.target.is_starved = matches!(outcome, Err(Fault::Exhausted));
        if self.target.is_starved { Ok(has_taken) } else { outcome.map(|()| has_taken) }
    }

    /// The first part of a [`poll`](Self::poll), for a link that has nothing else to do. It takes
    /// only the simplest frames, and says whether there were any. Anything else makes the link busy.
    #[inline(always)]
    pub fn poll_for_simple_frames<H: Handler<Token = T>>(
        &mut self,
        is_signalled: bool,
        handler: &mut H,
        enough: impl Fn(&H) -> bool,
    ) -> bool {
        let applied = self.sequence.applied;
        self.channel.progress(is_signalled);
        // The next poll meets an error again.
        let has_failed = self.take_simple_frames::<false, H>(handler, &enough).is_err();
        let has_taken = self.sequence.applied > applied;
        if has_taken {
            self.end_batch();
        }
        if has_failed || self.is_acknowledgement_due() || self.channel.is_busy() {
            self.status |= Status::BUSY;
        }
        has_taken
    }

    /// Takes frames for as long as they are whole puts or bare words, as most are. For those nothing
    /// is called that may allocate, so their region can stay open. If it `MAY_ALLOCATE`, it also takes
    /// any message that has one frame. Says whether it has stopped at another frame.
    #[inline(always)]
    fn take_simple_frames<const MAY_ALLOCATE: bool, H: Handler<Token = T>>(
        &mut self,
        handler: &mut H,
        enough: &impl Fn(&H) -> bool,
    ) -> Result<bool, Fault> {
        let is_usual =
            self.target.spoiled.is_none() && self.sequence.applied >= self.target.applied_ahead;
        let mut open = OpenRegion::default();
        loop {
            let Some(Frame { header, body, offset, missing }) = self.channel.receive()? else {
                return Ok(false);
            };
            let (tag, [word, address, key]) = (Tag(header.tag), header.words);
            let is = |kind| (tag.0 & !(AWAITED | WITH_MESSAGE)) as u8 == kind as u8;
            let is_message = is(Kind::Message) && self.target.assembly.is_none();
            let has_word = (if is_message { body.is_empty() } else { tag.has(WITH_MESSAGE) })
                && handler.has_room_for_word(tag.code());
            let mut len = body.len();
            let is_done = match () {
                () if !is_usual || offset | missing != 0 => false,
                () if is_message && !has_word => {
                    MAY_ALLOCATE && {
                        open.0 = None;
                        let message =
                            Received { kind: tag.code(), word, body: Body::InFrame(body) };
                        handler.received(message).inspect_err(|_| self.status |= Status::BUSY)?;
                        true
                    }
                }
                () if tag.has(WITH_MESSAGE) && !has_word => false,
                () if is(Kind::Put) => {
                    open.write(key, address, body.len() as u64, body, handler).is_ok()
                }
                () if is(Kind::Pull) => match body.read() {
                    Some(source) => {
                        len = PullSource::put_len(&source);
                        self.take_pull(header.words, source, handler)?
                    }
                    None => false,
                },
                () => is_message,
            };
            if !is_done {
                break;
            }
            if self.capabilities.allocates_to_receive {
                open.0 = None;
            }
            if has_word {
                handler.received_word(word);
            }
            self.has_delivered |= has_word | is_message;
            self.pass(tag, header.acknowledged, len);
            if enough(handler) && !self.channel.expects_more() {
                return Ok(false);
            }
        }
        // Any other frame may change what the short paths rely on.
        self.status |= Status::BUSY;
        Ok(true)
    }

    /// Says whether the put has landed. A refusal is left for [`take_frame`](Self::take_frame) to send.
    #[inline(never)]
    fn take_pull(
        &mut self,
        words: [u64; 3],
        source: PullSource,
        handler: &impl Handler,
    ) -> Result<bool, Fault> {
        let outcome = pull::apply(&mut self.channel, words, source, handler)?;
        self.target.spoiled = outcome.err();
        Ok(outcome == Ok(true))
    }

    #[inline(always)]
    fn end_batch(&mut self) {
        self.sent_at_last_arrival = self.sequence.sent;
        self.release();
    }

    /// Moves past a frame that has been applied or refused, and has brought `len` bytes.
    #[inline(always)]
    fn pass(&mut self, tag: Tag, acknowledged: u16, len: usize) {
        self.channel.advance();
        self.traffic.received.framed = self.traffic.received.framed.wrapping_add(len as u64);
        self.sequence.acknowledge(acknowledged);
        self.sequence.applied += 1;
        if tag.has(AWAITED) {
            self.sequence.wanted = self.sequence.applied;
        }
    }

    /// Gives the channel the room of the frames back, and with it any side acknowledgement.
    #[inline(always)]
    pub(super) fn release(&mut self) {
        let (count, sequence) = (self.sequence.tellable(), &mut self.sequence);
        self.channel.release(count as u16, sequence.told < sequence.wanted);
        if self.capabilities.has_side_acknowledgements {
            sequence.told = count;
        }
    }

    /// Acts on the next frame, of any kind, or on as much of it as has come. Says whether that was
    /// anything, unless it must wait for a later poll. After [`Fault::Exhausted`] it can be called again.
    #[inline(never)]
    fn take_frame(&mut self, handler: &mut impl Handler<Token = T>) -> Result<Option<bool>, Fault> {
        let Self { channel, sequence, target, pending, .. } = self;
        let Some(mut frame) = channel.receive()? else { return Ok(None) };
        let Frame { header: header @ Header { words, .. }, offset, missing, .. } = frame;
        let (tag, number) = (Tag(header.tag), sequence.applied + 1);
        let kind = tag.kind();
        if missing > 0 && !matches!(kind, Kind::Put | Kind::Scatter | Kind::Reply) {
            return Err(Fault::Protocol("a frame is too long"));
        }
        let is_spoilable =
            matches!(kind, Kind::Put | Kind::Pull | Kind::Scatter | Kind::Message | Kind::Atomic)
                && !tag.has(FETCH);
        if is_spoilable && (target.spoiled.is_some() || kind != Kind::Message) {
            sequence.reserve_refusal()?;
        }
        let pulled = frame.body.read::<PullSource>().filter(|_| kind == Kind::Pull);
        let len = pulled.as_ref().map_or(offset + frame.body.len(), PullSource::put_len);
        if kind == Kind::Pull && target.spoiled.is_none() && number > target.applied_ahead {
            let source = pulled.ok_or(Fault::Protocol("a pull is malformed"))?;
            frame = Frame::whole(header, Source::EMPTY);
            match pull::apply(channel, words, source, handler)? {
                Ok(false) => return Ok(None),
                ended => target.spoiled = ended.err(),
            }
        }
        let body = frame.body;
        match kind {
            _ if is_spoilable && target.spoiled.is_some() => {}
            Kind::Put | Kind::Pull | Kind::Scatter => {
                target.spoiled = match kind {
                    _ if number <= target.applied_ahead => None,
                    Kind::Put => apply_put(frame, handler).err(),
                    Kind::Scatter => target.layouts.scatter(frame, handler)?.err(),
                    _ => None,
                };
                if tag.has(WITH_MESSAGE) && missing == 0 && target.spoiled.is_none() {
                    // If the message must wait for memory, the put must not be applied again.
                    target.applied_ahead = target.applied_ahead.max(number);
                    handler.received(Received {
                        kind: tag.code(),
                        word: words[0],
                        body: Body::InFrame(Source::EMPTY),
                    })?;
                }
            }
            Kind::Message => target.take_message(tag, words, body, handler)?,
            Kind::Get => target.add_reply(Reply::Data {
                rest: words[0],
                address: words[1],
                key: words[2],
            })?,
            Kind::Atomic if tag.has(FETCH) => {
                target.add_reply(Reply::Value(apply_atomic(tag, words, body, handler)?))?
            }
            Kind::Atomic if number <= target.applied_ahead => {}
            Kind::Atomic => target.spoiled = apply_atomic(tag, words, body, handler)?.err(),
            Kind::Layout if target.take_layout(tag, words, body, handler)? => {}
            Kind::Layout => return Ok(None),
            Kind::Reply if pending.replies == 0 && self.direct_pieces.awaits_verdict() => {
                self.direct_pieces.take_verdict(&frame)?
            }
            Kind::Reply => pending.take_reply(&frame, !self.discards_outputs)?,
            Kind::Ack => match tag.refusal() {
                Some(_) if words[0] <= sequence.acknowledged || words[0] > sequence.sent => {
                    return Err(Fault::Protocol("it refuses an operation that was never sent"));
                }
                Some(refusal) if !pending.refuse(words[0], refusal) => handler.lost(refusal),
                _ => {}
            },
            Kind::Goodbye => target.has_left = true,
            Kind::Unknown => return Err(Fault::Protocol("a frame is of no known kind")),
        }
        if missing > 0 {
            let received = offset + body.len();
            self.channel.advance();
            let placed = self.receive_in_place(header, received, missing, handler);
            return Ok(Some(received + placed > offset));
        }
        if let Some(refusal) = target.spoiled.take_if(|_| is_spoilable && !tag.has(MORE)) {
            sequence.refusals.push_back((number, refusal));
            sequence.wanted = number;
        }
        self.has_delivered |= kind == Kind::Message || tag.has(WITH_MESSAGE);
        self.pass(tag, header.acknowledged, len);
        Ok(Some(true))
    }

    /// Has the channel put what is `missing` of a frame straight in its place, and says how much it
    /// did. The last word is left out: the kernel fills a buffer in no set order.
    fn receive_in_place(
        &mut self,
        header: Header,
        received: usize,
        missing: usize,
        handler: &impl Handler,
    ) -> usize {
        let (len, shortest) = (missing - LAST_WORD, self.capabilities.shortest_unpacked_piece);
        let mut receive = |into: &[Destination<'_>]| self.channel.receive_in_place(into);
        let placed = match Tag(header.tag).kind() {
            Kind::Reply if self.discards_outputs => return 0,
            Kind::Reply => return self.pending.place_reply(len, shortest, receive),
            _ if self.target.spoiled.is_some() => return 0,
            Kind::Scatter => {
                let offset = header.words[1] as usize + received;
                self.target.layouts.place(offset..offset + len, shortest, handler, receive)
            }
            _ => {
                let (key, address, rest) = rest_of_put(header, received, received + missing);
                let region = handler.open(key, address, rest, Right::Write);
                region.and_then(|region| receive(&[region.unchecked(address, len)]))
            }
        };
        self.target.spoiled = placed.err();
        placed.unwrap_or(0)
    }

    /// Applies the puts that have arrived, up to any frame that they must not overtake, and leaves all
    /// else to the next poll. An allocator's hook may call this, so it does not allocate.
    pub fn apply_arrivals(&mut self, handler: &impl Handler) {
        let Self { channel, target, sequence, .. } = self;
        let mut number = sequence.applied;
        channel.look_ahead(&mut |frame| {
            number += 1;
            let (tag, words) = (Tag(frame.header.tag), frame.header.words);
            let is_passed = match tag.kind() {
                _ if target.spoiled.is_some() || tag.has(FETCH) => false,
                _ if number <= target.applied_ahead => true,
                Kind::Put => apply_put(frame, handler).is_ok(),
                Kind::Atomic => {
                    matches!(apply_atomic(tag, words, frame.body, handler), Ok(Ok(_)))
                }
                Kind::Get | Kind::Pull | Kind::Layout | Kind::Scatter | Kind::Unknown => false,
                _ => true,
            };
            target.applied_ahead = target.applied_ahead.max(number - u64::from(!is_passed));
            is_passed
        });
        self.settle();
    }
}

impl Target {
    pub(super) fn add_reply(&mut self, reply: Reply) -> Result<(), Fault> {
        if self.replies.len() == MOST_UNANSWERED {
            return Err(Fault::Protocol("it never reads its answers"));
        }
        self.replies.push_back(reply);
        Ok(())
    }

    fn take_message(
        &mut self,
        tag: Tag,
        [word, len, _]: [u64; 3],
        body: Source<'_>,
        handler: &mut impl Handler,
    ) -> Result<(), Fault> {
        let kind = tag.code();
        let buffer = match &mut self.assembly {
            None if !tag.has(MORE) => {
                return handler.received(Received { kind, word, body: Body::InFrame(body) });
            }
            None => self.assembly.insert(handler.allocate(kind, len)?),
            Some(buffer) => buffer,
        };
        let (before, after) = (buffer.len(), buffer.len() + body.len());
        if after > buffer.capacity()
            || tag.has(MORE) != ((after as u64) < len)
            || after as u64 > len
        {
            return Err(Fault::Protocol("the parts of a message do not add up"));
        }
        body.append_to(buffer);
        if !tag.has(MORE) {
            handler
                .received(Received { kind, word, body: Body::Assembled(buffer) })
                .inspect_err(|_| buffer.truncate(before))?;
            self.assembly = None;
        }
        Ok(())
    }
}

/// Gives what the last element held before.
fn apply_atomic(
    tag: Tag,
    [rest, address, key]: [u64; 3],
    operands: Source<'_>,
    handler: &impl Handler,
) -> Result<Result<u64, Refusal>, Fault> {
    let op = AtomicOp::from_code(tag.code());
    let shape = op.and_then(|op| Some((op, op.target_len(address, operands.len()).ok()?)));
    let (op, len) = shape.ok_or(Fault::Protocol("an atomic is malformed"))?;
    let apply = || {
        // `rest` counts the operands of this frame and of those to come.
        let whole = (rest / op.arity() as u64).max(len as u64);
        let region = handler.open(key, address, whole, Right::Update)?;
        let target = region.destination(address, len)?;
        // A window may start at any address, whatever its offsets are.
        op.target_len(target.as_source().address() as u64, operands.len())
            .map_err(|_| Refusal::Protected)?;
        Ok(op.apply(operands, target))
    };
    Ok(apply())
}
