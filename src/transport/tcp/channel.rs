//! One end of a connection over TCP: when to write, when to read, and how it is polled.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::inbox::{Inbox, Piece};
use super::outbox::Outbox;
use super::{FRAME_LEN, LONGEST_BODY, Tcp};
use crate::PeerId;
use crate::error::{Fault, PathCause, PathFailure, Refusal};
use crate::settings::TransportKind;
use crate::sys::bytes::{Destination, Source};
use crate::sys::stream::Stream;
use crate::transport::{Capabilities, Channel, Frame, Header, PollSet, Setup, Signal};

/// A longer queue in the kernel only pushes itself out of the cache.
const MOST_UNSENT: i32 = 128 << 10;

/// Up to this length, copying a body costs less than a range of its own in the system call.
const LONGEST_COPIED: usize = 2 << 10;

/// The most reads in one poll, so that other peers get their turn.
const MOST_READS: u8 = 8;

/// A frame is part of a burst if it follows the last this closely, with no poll between.
const BURST_GAP: Duration = Duration::from_micros(10);
const LONGEST_HELD: Duration = Duration::from_micros(200);

/// After so many arrivals, with none from another peer between, the socket is read without asking
/// `epoll` first. The change costs two system calls, and saves one and a wake-up for each packet.
const WORTH_READING_DIRECTLY: u32 = 16;

/// Only the control socket can tell whether the peer has ended, and it does so at nearly the same
/// moment as the data socket closes. If it has not after this long, the peer is running.
const WAIT_FOR_CAUSE: Duration = Duration::from_secs(2);

#[derive(Clone, Copy)]
struct Burst {
    latest: Instant,
    last_written: Instant,
}

pub struct TcpChannel {
    transport: Arc<Tcp>,
    peer: PeerId,
    socket: Arc<Stream>,
    /// The peer's, unless the socket is a Unix socket.
    address: Option<SocketAddr>,
    has_control_socket: bool,
    signal: Arc<Signal>,
    poll_set: Arc<PollSet>,

    outbox: Outbox,
    burst: Option<Burst>,
    /// The socket has refused some bytes, and is not offered more until the next poll.
    is_blocked: bool,

    inbox: Inbox,
    /// What `receive` gave last.
    current: Option<Piece>,
    /// How many more times this poll may read the socket.
    reads_left: u8,
    /// The caller has been offered to receive in place, and has not done so.
    is_placement_declined: bool,

    /// Why the socket is of no more use, and since when.
    failure: Option<(Fault, Instant)>,
    is_watched: bool,
    /// While this holds, the poll set does not have the socket.
    is_read_directly: bool,
    /// The poll set reports when the socket has room.
    awaits_room: bool,
    arrivals_in_a_row: u32,
}

impl TcpChannel {
    pub fn new(transport: Arc<Tcp>, setup: Setup) -> io::Result<Self> {
        let (socket, poll_set) = setup.data_socket.zip(setup.poll_set).expect("it asked for both");
        socket.limit_unsent(MOST_UNSENT);
        poll_set.add(&socket, setup.peer)?;
        Ok(Self {
            transport,
            peer: setup.peer,
            address: socket.peer().ok(),
            socket,
            has_control_socket: setup.has_control_socket,
            signal: setup.signal,
            poll_set,
            outbox: Outbox::new(),
            burst: None,
            is_blocked: false,
            inbox: Inbox::new(),
            current: None,
            reads_left: 0,
            is_placement_declined: false,
            failure: None,
            is_watched: false,
            is_read_directly: false,
            awaits_room: false,
            arrivals_in_a_row: 0,
        })
    }

    /// Keeps the first error that is not just a full or an empty socket.
    fn note_error(&mut self, error: io::Error) {
        if error.kind() != ErrorKind::WouldBlock && self.failure.is_none() {
            self.failure = Some((Fault::of_stream(error), Instant::now()));
            self.socket.discard_on_close();
        }
    }

    /// What a failure of the socket means, once that can be told.
    #[cold]
    fn explain(&self, (fault, since): (Fault, Instant)) -> Result<(), Fault> {
        let cause = match fault {
            _ if !self.has_control_socket => return Err(fault),
            // The closed socket stays readable, so polls keep coming.
            Fault::Died if since.elapsed() < WAIT_FOR_CAUSE => return Ok(()),
            Fault::Died => PathCause::Reset,
            Fault::Silent => PathCause::Silent,
            _ => return Err(fault),
        };
        Err(self.address.map_or(Fault::Dropped, |address| PathFailure::new(address, cause).into()))
    }

    /// Offers the socket what waits, and says whether it took any.
    fn write(&mut self) -> bool {
        if self.outbox.is_empty() || self.failure.is_some() {
            return false;
        }
        let written = self.outbox.write(&self.socket);
        self.is_blocked = !self.outbox.is_empty();
        written.map_err(|error| self.note_error(error)).is_ok()
    }

    #[inline]
    fn make_room(&mut self) -> bool {
        if self.outbox.is_full() && !self.is_blocked {
            self.write();
        }
        !self.outbox.is_full() && self.failure.is_none()
    }

    /// Counts a read that has brought something.
    fn note_arrival(&mut self, may_have_more: bool) {
        self.reads_left = if may_have_more { self.reads_left.saturating_sub(1) } else { 0 };
        if self.transport.latest_sender.load(Relaxed) != self.peer {
            self.transport.latest_sender.store(self.peer, Relaxed);
        }
        self.arrivals_in_a_row += 1;
        if self.is_watched && self.arrivals_in_a_row >= WORTH_READING_DIRECTLY {
            self.set_read_directly(true);
        }
    }

    fn note_failed_read(&mut self, error: io::Error) {
        self.reads_left = 0;
        self.note_error(error);
    }

    fn set_read_directly(&mut self, wanted: bool) {
        self.arrivals_in_a_row = 0;
        match (self.is_read_directly, wanted) {
            (false, true) => self.poll_set.remove(&self.socket),
            (true, false) => {
                if let Err(error) = self.poll_set.add(&self.socket, self.peer) {
                    return self.note_error(error);
                }
            }
            _ => return,
        }
        (self.is_read_directly, self.awaits_room) = (wanted, false);
        self.signal.hold(wanted);
    }

    /// A watched channel that is blocked is polled anyway.
    #[inline]
    fn update_interest(&mut self) {
        let wanted = self.is_blocked && !self.is_watched;
        if wanted != self.awaits_room {
            self.awaits_room = wanted;
            if let Err(error) = self.poll_set.want_writable(&self.socket, self.peer, wanted) {
                self.note_error(error);
            }
        }
    }
}

impl Channel for TcpChannel {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            // The heap's reserve can provide this much.
            copied_len: 120 << 10,
            in_place_len: LONGEST_BODY,
            fills_frames: true,
            shortest_unpacked_piece: LONGEST_COPIED,
            ..Capabilities::frames_only(TransportKind::Tcp.c_name(), FRAME_LEN)
        }
    }

    fn send(&mut self, header: Header, body: Source<'_>) -> bool {
        if body.len() <= FRAME_LEN {
            return self.make_room() && self.outbox.push(header, body, Source::EMPTY);
        }
        self.send_parts(header, &[body])
    }

    fn send_filled(&mut self, header: Header, len: usize, fill: &dyn Fn(Destination<'_>)) -> bool {
        self.make_room() && self.outbox.push_filled(header, len, fill)
    }

    fn send_parts(&mut self, header: Header, body: &[Source<'_>]) -> bool {
        if !self.is_blocked {
            self.write();
        }
        let is_taken = self.outbox.is_empty()
            && self.failure.is_none()
            && self.outbox.write_through(header, body, &self.socket);
        self.is_blocked = !self.outbox.is_empty();
        is_taken
    }

    fn send_in_place(&mut self, header: Header, body: Source<'static>) -> bool {
        if body.len() <= LONGEST_COPIED {
            return self.send(header, body);
        }
        self.make_room() && self.outbox.push(header, Source::EMPTY, body)
    }

    fn frames_in_use(&self) -> u64 {
        self.outbox.frames_in_use()
    }

    /// The first frame of a burst leaves at once. The rest share a system call.
    fn flush(&mut self, may_batch: bool) -> bool {
        if let Some(burst) = self.burst.as_mut().filter(|_| may_batch && !self.outbox.is_full()) {
            let now = Instant::now();
            if now - burst.latest < BURST_GAP && now - burst.last_written < LONGEST_HELD {
                burst.latest = now;
                return true;
            }
        }
        if !self.is_blocked {
            self.write();
        }
        self.burst =
            may_batch.then(Instant::now).map(|now| Burst { latest: now, last_written: now });
        self.update_interest();
        self.is_busy()
    }

    fn undelivered(&mut self) -> u64 {
        self.outbox.undelivered(&self.socket)
    }

    fn progress(&mut self, is_signalled: bool) -> bool {
        if self.transport.latest_sender.load(Relaxed) != self.peer {
            self.set_read_directly(false);
        }
        self.burst = None;
        let has_written = self.write();
        self.update_interest();
        let may_be_readable = is_signalled || self.is_read_directly || self.failure.is_some();
        self.reads_left = if may_be_readable { MOST_READS } else { 0 };
        has_written
    }

    fn receive(&mut self) -> Result<Option<Frame<'_>>, Fault> {
        loop {
            if self.current.is_none() {
                self.current = self.inbox.peek()?;
            }
            if self.current.is_none() && self.reads_left > 0 && !self.is_placement_declined {
                self.current = self.inbox.offer_placement();
                self.is_placement_declined = self.current.is_some();
            }
            if let Some(piece) = self.current {
                return Ok(Some(self.inbox.frame(piece)));
            }
            if self.reads_left == 0 {
                return Ok(None);
            }
            self.is_placement_declined = false;
            match self.inbox.read(&self.socket) {
                Ok(may_have_more) => self.note_arrival(may_have_more),
                Err(error) => {
                    self.note_failed_read(error);
                    return self.failure.map_or(Ok(()), |it| self.explain(it)).map(|()| None);
                }
            }
        }
    }

    fn advance(&mut self) {
        self.current.take().into_iter().for_each(|piece| self.inbox.advance(piece));
    }

    fn receive_in_place(&mut self, into: &[Destination<'_>]) -> Result<usize, Refusal> {
        self.is_placement_declined = false;
        match (self.reads_left > 0).then(|| self.inbox.read_in_place(&self.socket, into)) {
            Some(Ok((placed @ 1.., may_have_more))) => {
                self.note_arrival(may_have_more);
                return Ok(placed);
            }
            Some(Err(error)) if error.raw_os_error() == Some(libc::EFAULT) => {
                return Err(Refusal::Protected);
            }
            Some(Err(error)) => self.note_failed_read(error),
            _ => {}
        }
        Ok(0)
    }

    fn look_ahead(&mut self, visit: &mut dyn FnMut(Frame<'_>) -> bool) {
        // Reading moves what is in the buffer. An error shows again at the next poll.
        self.current = None;
        if self.inbox.read(&self.socket).is_ok() {
            self.poll_set.remind(self.peer);
        }
        self.inbox.look_ahead(visit);
    }

    fn is_busy(&self) -> bool {
        !self.outbox.is_empty() || self.failure.is_some()
    }

    fn set_watched(&mut self, watched: bool) {
        self.is_watched = watched;
        if !watched {
            self.set_read_directly(false);
            self.write();
            self.outbox.trim();
        }
        self.update_interest();
    }
}

impl Drop for TcpChannel {
    fn drop(&mut self) {
        if !self.is_read_directly {
            self.poll_set.remove(&self.socket);
        }
        self.signal.hold(false);
        if self.has_control_socket {
            // A child that is about to `exec` may hold the socket for a while yet.
            self.socket.hang_up();
        }
    }
}
