//! One end of a connection over TCP.

use std::ffi::CStr;
use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::{Framer, Tcp};
use crate::Rank;
use crate::error::{Fault, Refusal};
use crate::memory::Registry;
use crate::settings::TransportKind;
use crate::sys::stream::Stream;
use crate::transport::{Admission, AnyTripwire, Link, Operation, Sink, Tripwire};

pub struct TcpLink {
    hub: Arc<Tcp>,
    peer: Rank,
    socket: Stream,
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

impl TcpLink {
    pub fn new(hub: Arc<Tcp>, peer: Rank, socket: Stream) -> io::Result<Self> {
        // Only the control socket judges silence.
        socket.keep_alive(hub.timeout.clamp(Duration::from_secs(30), Duration::from_secs(3600)))?;
        hub.sockets.add(&socket, peer.into())?;
        hub.in_poller.fetch_add(1, Relaxed);
        let framer = Framer::new(&socket, hub.registry, hub.pool.clone());
        Ok(Self {
            hub,
            peer,
            socket,
            framer,
            watched: false,
            awaits_room: false,
            favoured: Arc::default(),
            arrivals_in_a_row: 0,
        })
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
        let admission = self.framer.submit(operation, &self.socket)?;
        self.update_interest();
        Ok(admission)
    }

    fn poll(&mut self, sink: &mut dyn Sink) -> Result<bool, Fault> {
        let (sent, received) = self.framer.poll(&self.socket, sink)?;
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
