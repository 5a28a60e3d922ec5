//! Making a channel: connecting its queue, and then trying the path.

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use zerocopy::little_endian::{U16, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::buffers::Buffers;
use super::channel::{AdapterChannel, Dedicated, Terms};
use super::completion_queue::ChannelKey;
use super::driver::Queue;
use super::receive_queue::ReceiveQueue;
use super::send_queue::SendQueue;
use super::{AdapterTransport, USUAL_BUFFER};
use crate::PeerId;
use crate::error::Fault;
use crate::sys::fd::StandardReserved;
use crate::sys::unix::Descriptors;
use crate::transport::{AnyChannel, Channel, Connecting, Setup};

const TIMED_OUT: Fault = Fault::Adapter(
    "the connection timed out; a firewall may be dropping its packets, or the path's MTU is too small",
);

/// What precedes the queue's own description.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Parameters {
    channel_key: U64,
    buffer_size: U16,
    window: U16,
}

#[expect(clippy::large_enum_variant, reason = "one exists at a time, while connecting")]
enum Stage {
    Connecting(Box<dyn Queue>, ReceiveQueue),
    Trying(AdapterChannel),
}

pub struct ConnectingChannel {
    transport: Arc<AdapterTransport>,
    setup: Setup,
    is_dedicated: bool,
    stage: Option<Stage>,
    description: Vec<u8>,
    theirs: Option<Parameters>,
    /// When the trial of the path fails. Only the dialer has one, since it chooses the next
    /// transport.
    deadline: Option<Instant>,
    /// Network libraries open descriptors while they connect, some on threads of their own.
    _reserved: StandardReserved,
}

impl ConnectingChannel {
    /// Our end of a channel that uses the completion queue with this `index`.
    pub fn new(
        transport: Arc<AdapterTransport>,
        index: PeerId,
        setup: Setup,
        is_dedicated: bool,
    ) -> Result<Self, Fault> {
        let _reserved = StandardReserved::enter();
        let receiver = ReceiveQueue::open(transport.clone(), index, setup.signal.clone())?;
        let (id, own) = (receiver.channel_key.queue(), Vec::from_iter(receiver.own_receives()));
        // SAFETY: wherever the two are kept, the queue is declared first, and so is dropped first.
        let queue = unsafe { transport.adapter.clone().open_queue(id, setup.dialed, &own) }?;
        let ours = Parameters {
            channel_key: receiver.channel_key.0.into(),
            buffer_size: (transport.buffer_size as u16).into(),
            window: receiver.window().into(),
        };
        let description = [ours.as_bytes(), queue.describe()].concat();
        let stage = Some(Stage::Connecting(queue, receiver));
        Ok(Self {
            transport,
            setup,
            is_dedicated,
            stage,
            description,
            theirs: None,
            deadline: None,
            _reserved,
        })
    }

    /// Says whether the channel works.
    fn advance(&mut self) -> Result<bool, Fault> {
        if let (Some(Stage::Connecting(queue, _)), Some(theirs)) = (&mut self.stage, self.theirs) {
            let Some(capacity) = queue.connect()? else { return Ok(false) };
            let size = self.transport.buffer_size.min(theirs.buffer_size.get().into());
            let buffers = Buffers::new(capacity.depth, size, &*self.transport.adapter)?;
            let Some(Stage::Connecting(queue, receiver)) = self.stage.take() else {
                unreachable!()
            };
            let terms = Terms {
                their_key: receiver.is_shared().then_some(ChannelKey(theirs.channel_key.get())),
                buffer_size: size,
                window: receiver.window().min(theirs.window.get()),
                is_replaceable: self.setup.has_control_socket,
            };
            let queue = SendQueue::new(queue, buffers, capacity);
            self.stage = Some(Stage::Trying(AdapterChannel::new(queue, receiver, terms)));
        }
        let Some(Stage::Trying(channel)) = &mut self.stage else { return Ok(false) };
        let works = channel.try_path(self.setup.dialed)?;
        // If the peer's adapter has our frame, the path works and the peer is only slow, so the
        // deadline is cancelled.
        self.deadline.take_if(|_| channel.undelivered() == 0);
        Ok(works)
    }
}

impl Connecting for ConnectingChannel {
    fn describe(&self) -> (&[u8], Vec<BorrowedFd<'_>>) {
        (&self.description, Vec::new())
    }

    fn join(&mut self, theirs: &[u8], _: Descriptors) -> Result<(), Fault> {
        let parsed = Parameters::read_from_prefix(theirs).ok();
        let parsed = parsed.filter(|(terms, _)| {
            usize::from(terms.buffer_size.get()) >= USUAL_BUFFER && terms.window > 0
        });
        let (Some((terms, theirs)), Some(Stage::Connecting(queue, _))) = (parsed, &mut self.stage)
        else {
            return Err(Fault::Protocol("its end of the channel is malformed"));
        };
        self.theirs = Some(terms);
        self.deadline = self.setup.dialed.then(|| Instant::now() + self.setup.trial);
        queue.join(theirs)
    }

    fn complete(&mut self) -> Result<Option<AnyChannel>, Fault> {
        let (now, works) = (Instant::now(), self.advance()?);
        if !works && self.deadline.is_some_and(|deadline| now > deadline) {
            return Err(TIMED_OUT);
        }
        let Some(Stage::Trying(mut channel)) = self.stage.take_if(|_| works) else {
            return Ok(None);
        };
        channel.queue.driver.proven();
        channel.queue.driver.set_waker(self.setup.wake_peer.clone());
        if let Some(poll_set) = self.setup.poll_set.take().filter(|_| self.is_dedicated) {
            poll_set.add(self.transport.adapter.event_fd(), self.setup.peer)?;
            channel.dedicated =
                Some(Dedicated { poll_set, signal: self.setup.signal.clone(), is_watched: false });
        }
        Ok(Some(AnyChannel::new(channel)))
    }

    fn limit_trial(&mut self, longest: Duration) {
        self.setup.trial = self.setup.trial.min(longest);
    }

    fn path(&self) -> Option<String> {
        self.stage.as_ref().map(|stage| match stage {
            Stage::Connecting(queue, _) => queue.to_string(),
            Stage::Trying(channel) => channel.queue.driver.to_string(),
        })
    }
}
