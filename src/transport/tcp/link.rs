//! One end of a connection over TCP.

use std::ffi::CStr;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::{Framer, Tcp, Watched};
use crate::Rank;
use crate::error::{Fault, PathCause, PathFailure, Refusal};
use crate::memory::Registry;
use crate::settings::TransportKind;
use crate::sys::stall::StallWatch;
use crate::sys::stream::Stream;
use crate::transport::{Admission, AnyTripwire, Link, Operation, Sink, Tripwire};

pub struct TcpLink {
    hub: Arc<Tcp>,
    peer: Rank,
    socket: Arc<Stream>,
    /// The peer's, unless the socket is a Unix socket.
    address: Option<SocketAddr>,
    /// When the socket was found closed or reset.
    closed_at: Option<Instant>,
    framer: Framer<&'static Registry>,
    watched: bool,
    /// The transport's poller reports when the socket has room.
    awaits_room: bool,
    /// While this is so, the transport's poller does not have the socket.
    favoured: Arc<Favoured>,
    arrivals_in_a_row: u32,
}

/// Always tripped while its link's socket is tried without asking `epoll`.
#[derive(Default)]
struct Favoured(AtomicBool);

impl Tripwire for Favoured {
    fn is_tripped(&self) -> bool {
        self.0.load(Relaxed)
    }
}

/// A link that has had this many arrivals, and no other any between, becomes the favourite. That
/// costs two system calls, and saves the kernel waking `epoll` for each packet.
const WORTH_FAVOURING: u32 = 16;

/// Only the control socket can tell whether the peer has ended, and does so at nearly the same
/// moment as the data socket closes. If it has not after this long, the peer is running.
const WAIT_FOR_CAUSE: Duration = Duration::from_secs(2);

impl TcpLink {
    pub fn new(
        hub: Arc<Tcp>,
        peer: Rank,
        socket: Stream,
        address: Option<SocketAddr>,
    ) -> io::Result<Self> {
        let socket = Arc::new(socket);
        if let Some(address) = address {
            // The kernel must not judge silence here, since a stopped peer lets the window fill.
            let (shortest, longest) = (Duration::from_secs(30), Duration::from_secs(3600));
            socket.keep_alive(hub.timeout.clamp(shortest, longest))?;
            socket.resend_often(hub.timeout);
            let (socket, stall) = (Arc::downgrade(&socket), StallWatch::default());
            hub.watched.lock().insert(peer, Watched { socket, address, stall });
        }
        hub.sockets.add(&socket, peer.into())?;
        hub.in_poller.fetch_add(1, Relaxed);
        let framer = Framer::new(&socket, hub.registry, hub.pool.clone());
        Ok(Self {
            hub,
            peer,
            socket,
            address,
            closed_at: None,
            framer,
            watched: false,
            awaits_room: false,
            favoured: Arc::default(),
            arrivals_in_a_row: 0,
        })
    }

    pub fn socket(&self) -> &Stream {
        &self.socket
    }

    fn path_fault(&self, cause: PathCause) -> Fault {
        self.address.map_or(Fault::Dropped, |address| PathFailure::new(address, cause).into())
    }

    /// What a poll gives when the socket has failed.
    #[cold]
    fn fail(&mut self, fault: Fault) -> Result<bool, Fault> {
        self.socket.discard_on_close();
        if fault != Fault::Died {
            let is_silent = fault == Fault::Silent;
            return Err(if is_silent { self.path_fault(PathCause::Silent) } else { fault });
        }
        // The closed socket stays readable, so polls keep coming. The first may have taken records.
        match self.closed_at {
            None => self.closed_at = Some(Instant::now()),
            Some(since) if since.elapsed() < WAIT_FOR_CAUSE => return Ok(false),
            Some(_) => return Err(self.path_fault(PathCause::Reset)),
        }
        Ok(true)
    }

    /// A watched link that is blocked is polled anyway.
    #[inline]
    fn update_interest(&mut self) {
        let wanted = self.framer.outgoing.has_frames() && !self.watched;
        if wanted != self.awaits_room && (self.framer.outgoing.blocked || !wanted) {
            self.awaits_room = wanted;
            let updated = self.hub.sockets.want_writable(&self.socket, self.peer.into(), wanted);
            self.framer.outgoing.failure =
                self.framer.outgoing.failure.or(updated.err().map(Fault::from));
        }
    }

    #[inline]
    fn update_favour(&mut self, has_received: bool) {
        if self.hub.latest_sender.load(Relaxed) != self.peer {
            self.lose_favour();
            if has_received {
                self.hub.latest_sender.store(self.peer, Relaxed);
            }
        } else if has_received && self.watched && !self.favoured.is_tripped() {
            self.arrivals_in_a_row += 1;
            if self.arrivals_in_a_row >= WORTH_FAVOURING {
                self.favoured.0.store(true, Relaxed);
                self.leave_poller();
            }
        }
    }

    fn leave_poller(&mut self) {
        self.hub.sockets.remove(&self.socket);
        self.hub.in_poller.fetch_sub(1, Relaxed);
        self.awaits_room = false;
    }

    fn lose_favour(&mut self) {
        self.arrivals_in_a_row = 0;
        if self.favoured.is_tripped() {
            match self.hub.sockets.add(&self.socket, self.peer.into()) {
                Ok(()) => {
                    self.hub.in_poller.fetch_add(1, Relaxed);
                    self.favoured.0.store(false, Relaxed);
                }
                Err(error) => _ = self.framer.outgoing.failure.get_or_insert(error.into()),
            }
        }
    }
}

impl Link for TcpLink {
    fn submit(&mut self, operation: &Operation<'_>) -> Result<Admission, Refusal> {
        if self.closed_at.is_some() {
            return Ok(Admission::Full);
        }
        let admission = self.framer.submit(operation, &self.socket)?;
        self.update_interest();
        Ok(admission)
    }

    fn poll(&mut self, sink: &mut dyn Sink) -> Result<bool, Fault> {
        if self.closed_at.is_some() {
            return self.fail(Fault::Died);
        }
        let (sent, received) = match self.framer.poll(&self.socket, sink) {
            Ok(moved) => moved,
            Err(fault) => return self.fail(fault),
        };
        self.update_favour(received);
        self.update_interest();
        Ok(sent || received)
    }

    fn apply_arrivals(&mut self) {
        self.framer.incoming.copy_ahead(&self.socket, &self.hub.registry);
        if self.framer.incoming.has_buffered() {
            self.hub.remind(self.peer);
        }
    }

    fn flush(&mut self) -> bool {
        self.framer.flush(&self.socket)
    }

    fn is_busy(&self) -> bool {
        self.framer.is_busy()
    }

    fn set_watched(&mut self, watched: bool) {
        self.watched = watched;
        if !watched {
            self.lose_favour();
            self.framer.outgoing.rest();
        }
        self.update_interest();
    }

    fn tripwire(&self) -> Option<AnyTripwire> {
        Some(AnyTripwire::Other(self.favoured.clone()))
    }

    fn name(&self) -> &'static CStr {
        TransportKind::Tcp.c_name()
    }
}

impl Drop for TcpLink {
    fn drop(&mut self) {
        if !self.favoured.0.swap(false, Relaxed) {
            self.leave_poller();
        }
        // A child that is about to `exec` may hold the socket for a while yet.
        self.socket.hang_up();
    }
}
