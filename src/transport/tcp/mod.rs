//! The transport that needs nothing but sockets.
//!
//! Each pair in use has a data socket beside its control socket: a stopped peer fills the one's
//! window, while the other's keep-alives still tell it from a silent host. The target applies every
//! operation. A long payload is sent from where it lies and received in place.

mod frame;
mod framer;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod half;
mod incoming;
mod landing;
mod link;
mod outbox;
mod outgoing;
mod pool;
mod replies;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::ffi::CString;
use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

pub use self::framer::Framer;
use self::half::Half;
use self::pool::Pool;
use super::control::{Network, stream_fault};
use super::{Attention, Device, HalfLink, Introduction, Transport};
use crate::Rank;
use crate::error::{Fault, PathFailure, Refusal};
use crate::memory::Registry;
use crate::rank_set::NewsBoard;
use crate::secret::{self, Proof};
use crate::settings::TransportKind;
use crate::sys::interfaces;
use crate::sys::lock::Lock;
use crate::sys::poller::{Bell, Poller};
use crate::sys::stall::StallWatch;
use crate::sys::stream::Stream;

const NOBODY: Rank = Rank::MAX;

/// What the progress thread knows of a link's socket, without the link's lock.
struct Watched {
    socket: Weak<Stream>,
    address: SocketAddr,
    stall: StallWatch,
}

/// One rank's end of the transport.
pub struct Tcp {
    rank: Rank,
    registry: &'static Registry,
    timeout: Duration,
    device: Device,
    /// For each handshake that awaits its data socket, the proof that it must show, and the socket
    /// once it has.
    expected: Lock<BTreeMap<Rank, (Proof, Option<Stream>)>>,
    watched: Lock<BTreeMap<Rank, Watched>>,
    pool: Arc<Pool>,
    /// The links' sockets, by rank.
    sockets: Poller,
    /// How many those are. A link that is the favourite keeps its own.
    in_poller: AtomicU32,
    latest_sender: AtomicU32,
    /// The peers whose frames were read and not yet taken.
    reminders: NewsBoard,
    bell: Bell,
    /// Watches the bell, and the sockets only while the progress thread sleeps: a message should
    /// not wake that thread when the application is about to read it.
    alarm: Poller,
    armed: AtomicBool,
    arming: Lock<()>,
}

impl Tcp {
    /// The transport for `rank` in a job of `size`, which `is_spread` over hosts or not.
    pub fn new(
        rank: Rank,
        (size, registry): (u32, &'static Registry),
        network: &Network,
        is_spread: bool,
        timeout: Duration,
    ) -> io::Result<Self> {
        let outward =
            network.choose(!is_spread).first().map(|each| (each.name.clone(), each.net.addr()));
        let (name, address) = outward.unwrap_or(("lo".into(), Ipv4Addr::LOCALHOST.into()));
        let gid = interfaces::as_ipv6(address);
        let (alarm, bell, sockets) = (Poller::new()?, Bell::new()?, Poller::new()?);
        alarm.add(&bell, 0)?;
        alarm.add(&sockets, 0)?;
        alarm.mute(&sockets, 0)?;
        Ok(Self {
            rank,
            registry,
            timeout,
            device: Device {
                name: CString::new(name).unwrap_or_default(),
                ipv4: gid.to_ipv4_mapped(),
                gid,
            },
            expected: Lock::default(),
            watched: Lock::default(),
            pool: Arc::new(Pool::new()),
            sockets,
            in_poller: AtomicU32::new(0),
            latest_sender: AtomicU32::new(NOBODY),
            reminders: NewsBoard::new(size),
            bell,
            alarm,
            armed: AtomicBool::new(false),
            arming: Lock::new(()),
        })
    }

    /// Takes a connection that claims to be the data socket of the handshake with `peer`. Says
    /// whether its `proof` bears that out.
    pub fn deliver(&self, peer: Rank, proof: &Proof, socket: Stream) -> bool {
        let mut expected = self.expected.lock();
        let place = expected.get_mut(&peer).filter(|(right, _)| secret::are_equal(right, proof));
        place.map(|(_, place)| place.get_or_insert(socket)).is_some()
    }

    /// The peers to which the network has delivered nothing of what we sent, for the whole timeout.
    pub fn stalled_links(&self, now: Instant) -> Vec<(Rank, PathFailure)> {
        let mut stalled = Vec::new();
        self.watched.lock().retain(|&peer, Watched { socket, address, stall }| {
            let Some(socket) = socket.upgrade() else { return false };
            let cause = stall.check(&socket, self.timeout, now);
            stalled.extend(cause.map(|cause| (peer, PathFailure::new(*address, cause))));
            true
        });
        stalled
    }

    /// The link to `peer` is about to be reported as failed, so no more of it may arrive.
    pub fn discard_unsent(&self, peer: Rank) {
        let socket = self.watched.lock().remove(&peer).and_then(|it| it.socket.upgrade());
        socket.iter().for_each(|socket| socket.discard_on_close());
    }

    /// Makes sure that the link to `peer` is polled, though its socket may have nothing more.
    fn remind(&self, peer: Rank) {
        self.reminders.post(peer);
        self.bell.ring();
    }
}

/// What an error of a data socket means for its link.
fn fault_of(error: io::Error) -> Fault {
    match error.raw_os_error() {
        Some(libc::EFAULT) => Refusal::Protected.into(),
        _ => stream_fault(error),
    }
}

impl Transport for Tcp {
    fn kind(&self) -> TransportKind {
        TransportKind::Tcp
    }

    fn device(&self) -> Device {
        self.device.clone()
    }

    fn prepare(self: Arc<Self>, with: Introduction) -> Result<Box<dyn HalfLink>, Fault> {
        Ok(Box::new(Half::new(self, with)?))
    }

    fn poll(&self, news: &mut dyn FnMut(Rank)) {
        self.reminders.drain(&mut *news);
        if self.in_poller.load(Relaxed) > 0 {
            // It fails only for a defect, and the alarm then keeps the progress thread trying.
            let _ = self.sockets.wait(Some(Duration::ZERO), |peer| news(peer as Rank));
        }
    }

    fn has_unheard_peer(&self) -> bool {
        false
    }

    fn set_attention(&self, attention: Attention) {
        let wanted = attention == Attention::Asleep;
        if self.armed.load(Relaxed) != wanted || wanted {
            let _arming = self.arming.lock();
            if self.armed.swap(wanted, Relaxed) != wanted {
                // Neither can fail for a descriptor that is in the set.
                let _ = match wanted {
                    true => self.alarm.want_writable(&self.sockets, 0, false),
                    false => self.alarm.mute(&self.sockets, 0),
                };
            }
        }
    }

    fn alarm(&self) -> BorrowedFd<'_> {
        self.alarm.as_fd()
    }

    fn silence_alarm(&self) {
        self.bell.silence();
    }
}
