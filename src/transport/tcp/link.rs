//! One end of a connection over TCP.

use std::ffi::CStr;
use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::Tcp;
use super::incoming::{Incoming, Surroundings};
use super::outgoing::Outgoing;
use crate::Rank;
use crate::error::{Fault, Refusal};
use crate::settings::TransportKind;
use crate::sys::protection;
use crate::sys::stream::Stream;
use crate::transport::{Admission, AnyTripwire, Link, Local, Operation, Sink, Tripwire};

pub struct TcpLink {
    hub: Arc<Tcp>,
    peer: Rank,
    socket: Stream,
    outgoing: Outgoing,
    incoming: Incoming,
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

/// A longer queue in the kernel only pushes itself out of the cache.
const MOST_UNSENT: i32 = 1 << 20;

/// A link that has had this many arrivals, and no other any between, becomes the favourite. That
/// costs two system calls, and saves the kernel waking `epoll` for each packet.
const WORTH_FAVOURING: u32 = 16;

impl TcpLink {
    pub fn new(hub: Arc<Tcp>, peer: Rank, socket: Stream) -> io::Result<Self> {
        // Only the control socket judges silence.
        socket.keep_alive(hub.timeout.clamp(Duration::from_secs(30), Duration::from_secs(3600)))?;
        socket.limit_unsent(MOST_UNSENT);
        hub.sockets.add(&socket, peer.into())?;
        hub.in_poller.fetch_add(1, Relaxed);
        let (outgoing, incoming) = (Outgoing::new(hub.clone()), Incoming::new());
        Ok(Self {
            hub,
            peer,
            socket,
            outgoing,
            incoming,
            watched: false,
            awaits_room: false,
            favoured: Arc::default(),
            arrivals_in_a_row: 0,
        })
    }

    /// A watched link that is blocked is polled anyway.
    #[inline]
    fn update_interest(&mut self) {
        let wanted = self.outgoing.has_frames() && !self.watched;
        if wanted != self.awaits_room && (self.outgoing.blocked || !wanted) {
            self.awaits_room = wanted;
            let updated = self.hub.sockets.want_writable(&self.socket, self.peer.into(), wanted);
            self.outgoing.failure = self.outgoing.failure.or(updated.err().map(Fault::from));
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
                Err(error) => _ = self.outgoing.failure.get_or_insert(error.into()),
            }
        }
    }
}

impl Link for TcpLink {
    fn submit(&mut self, operation: &Operation<'_>) -> Result<Admission, Refusal> {
        // Part of the answer is copied by us, and not by the kernel, which would report a fault.
        if let Operation::Transfer { local: Local::Get(into), .. } = operation {
            let start = into.as_source().address();
            if !(protection::is_writable(start) && protection::is_writable(start + into.len() - 1))
            {
                return Err(Refusal::Protected);
            }
        }
        let admission = self.outgoing.submit(operation, &self.socket);
        self.update_interest();
        Ok(admission)
    }

    fn poll(&mut self, sink: &mut dyn Sink) -> Result<bool, Fault> {
        let Self { hub, socket, outgoing, .. } = self;
        let sent = outgoing.send(socket);
        let mut around =
            Surroundings { socket, registry: hub.registry, outgoing, sink, delivered: false };
        let received = self.incoming.poll(&mut around);
        let delivered = around.delivered;
        // What the peer had sent is taken before a failure to send is reported.
        let received = match (received, outgoing.failure) {
            (Ok(false) | Err(_), Some(failure)) => return Err(failure),
            (received, _) => received?,
        };
        // The application is likely to answer a record, and the verdict then goes with its answer.
        if received && !outgoing.blocked && (!delivered || outgoing.has_frames()) {
            outgoing.send(socket);
        }
        self.update_favour(received);
        self.update_interest();
        Ok(sent || received)
    }

    fn apply_arrivals(&mut self) {
        self.incoming.copy_ahead(&self.socket, self.hub.registry);
        if self.incoming.has_buffered() {
            self.hub.remind(self.peer);
        }
    }

    fn flush(&mut self) -> bool {
        self.outgoing.flush(&self.socket)
    }

    fn is_busy(&self) -> bool {
        self.outgoing.is_busy()
    }

    fn set_watched(&mut self, watched: bool) {
        self.watched = watched;
        if !watched {
            self.lose_favour();
            self.outgoing.rest();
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
