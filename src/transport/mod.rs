//! Moving records and data between two ranks.
//!
//! A [`Transport`] makes a [`Link`] to each peer that is in use. A link is a *ledger*, an ordered
//! and reliable channel of small [`Record`]s, together with put and get on registered memory.
//! Everything that has a meaning to the application is built on that, once, in the protocol layer.

mod any;
#[cfg(any(test, fuzzing))]
#[cfg_attr(fuzzing, allow(dead_code))]
mod bench;
pub mod control;
pub mod fabric;
mod finding;
pub mod loopback;
pub mod rdma;
mod set;
pub mod shm;
#[cfg(test)]
pub(crate) mod simulated;
pub mod tcp;
#[cfg(feature = "verbs")]
pub mod verbs;

use std::ffi::{CStr, CString};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use rustix::process::Pid;

pub use self::any::{AnyLink, AnyTripwire};
pub use self::finding::{Finding, Obstacle};
pub use self::set::Transports;
use crate::Rank;
use crate::error::{Fault, Refusal};
use crate::memory::{Remote, accessible};
use crate::secret::Proof;
use crate::settings::TransportKind;
use crate::sys::bytes::{Destination, Source};
use crate::sys::unix::Descriptors;

/// The longest body that a record may have.
pub const LONGEST_RECORD: usize = 16 << 10;

/// The longest [`Operation::Packed`].
pub const LONGEST_PACKED: usize = 8 << 10;

/// An entry in a ledger. Its meaning is the protocol layer's business.
#[derive(Clone, Copy, Debug)]
pub struct Record<'a> {
    /// What sort of record it is.
    pub kind: u8,
    /// Enough for most records, and the cheapest part to carry.
    pub word: u64,
    /// The rest, at most [`LONGEST_RECORD`] bytes.
    pub body: Source<'a>,
}

impl Record<'_> {
    /// The kind of the commonest record, for which links may have a shorter path.
    pub const QUICK: u8 = 0;

    /// The commonest record.
    #[inline(always)]
    pub fn quick(word: u64) -> Self {
        Self { kind: Self::QUICK, word, body: Source::EMPTY }
    }
}

/// A [`Record`] that can be kept.
#[derive(Clone, Debug)]
pub struct OwnedRecord {
    kind: u8,
    word: u64,
    body: Box<[u8]>,
}

impl OwnedRecord {
    /// The record.
    pub fn borrow(&self) -> Record<'_> {
        Record { kind: self.kind, word: self.word, body: Source::from(&*self.body) }
    }
}

impl From<Record<'_>> for OwnedRecord {
    fn from(record: Record<'_>) -> Self {
        Self { kind: record.kind, word: record.word, body: record.body.to_vec().into() }
    }
}

/// The local end of a transfer. The application keeps it valid until the transfer is reported.
#[derive(Clone, Copy, Debug)]
pub enum Local {
    /// The source of a put.
    Put(Source<'static>),
    /// The destination of a get.
    Get(Destination<'static>),
}

impl Local {
    /// The bytes, whichever way they go.
    #[inline]
    pub fn bytes(self) -> Source<'static> {
        match self {
            Self::Put(source) => source,
            Self::Get(destination) => destination.as_source(),
        }
    }

    /// Fails unless the processor can make this use of every page. The kernel and adapters check
    /// for themselves.
    #[inline]
    pub fn check_pages(self) -> Result<(), Refusal> {
        match self {
            Self::Put(source) => accessible::check_read(source),
            Self::Get(destination) => accessible::check_write(destination),
        }
    }

    /// The `len` bytes from `offset` on.
    #[inline]
    pub fn part(self, offset: usize, len: usize) -> Self {
        match self {
            Self::Put(source) => Self::Put(source.part(offset, len)),
            Self::Get(destination) => Self::Get(destination.part(offset, len)),
        }
    }
}

/// Something for a link to do. No transfer is empty, and no packed put but [`Operation::FLUSH`].
///
/// Operations take effect in the order of their submission: a put lands after earlier puts, a get
/// sees them, and a record is delivered only once every earlier transfer has ended. A record that
/// goes with a transfer is not delivered if that fails.
#[derive(Clone, Copy, Debug)]
pub enum Operation<'a> {
    /// Delivers a record. It is finished once the link has its own copy.
    Send(Record<'a>),
    /// A short put that is copied out during the call, and that the target applies. Only this may
    /// have no key, and is then checked by address.
    Packed {
        /// At most [`LONGEST_PACKED`] bytes, which are known to be readable.
        data: Source<'a>,
        /// Where they go.
        to: Remote,
        /// With a record the put is finished at once, and a later refusal goes to
        /// [`Sink::lost`]. Without, it is finished when it has landed.
        record: Option<Record<'a>>,
    },
    /// A put or a get, which is finished when the data has landed.
    Transfer {
        /// Our end, and the direction.
        local: Local,
        /// The peer's end.
        remote: Remote,
        /// Follows the data of a put. A get has none.
        record: Option<Record<'a>>,
    },
}

impl Operation<'_> {
    /// An empty put to nowhere. It is never refused, and is finished once every earlier put has
    /// landed and any [loss](Sink::lost) among them has been reported.
    pub const FLUSH: Self = Self::Packed { data: Source::EMPTY, to: Remote::NOWHERE, record: None };

    /// Whether this is [`FLUSH`](Self::FLUSH).
    #[inline]
    pub fn is_flush(&self) -> bool {
        matches!(self, Self::Packed { data, record: None, .. } if data.is_empty())
    }

    /// The peer's memory that it uses, if the peer is not told of it.
    pub fn silent_target(&self) -> Option<Remote> {
        match *self {
            Self::Packed { to: remote, record: None, .. }
            | Self::Transfer { remote, record: None, .. } => Some(remote),
            _ => None,
        }
    }

    /// How many bytes of data must be copied to keep it.
    pub fn packed_len(&self) -> usize {
        if let Self::Packed { data, .. } = self { data.len() } else { 0 }
    }
}

/// What a link did with an operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Admission {
    /// It is finished.
    Finished,
    /// It has begun, and its end goes to [`Sink::finished`].
    Started,
    /// Nothing: there is no room until the link has been polled.
    Full,
}

/// Takes what a link has to report.
pub trait Sink {
    /// The peer's next record. An error ends the link.
    fn received(&mut self, record: &Record<'_>) -> Result<(), Fault>;

    /// The peer's next records, each a [`Record::quick`] with one of these words.
    fn received_quick(&mut self, words: &[u64]) -> Result<(), Fault> {
        words.iter().try_for_each(|&word| self.received(&Record::quick(word)))
    }

    /// The oldest [started](Admission::Started) operation has ended.
    fn finished(&mut self, outcome: Result<(), Refusal>);

    /// The target has refused a packed put that was already reported as finished.
    fn lost(&mut self, refusal: Refusal);
}

/// One end of a connection. One thread at a time uses it, and no call waits for the peer.
pub trait Link: Send {
    /// Begins an operation, or refuses it if it is already known to be wrong.
    fn submit(&mut self, operation: &Operation<'_>) -> Result<Admission, Refusal>;

    /// The commonest operation, by a shorter path if the link has one: a put whose record is
    /// [`Record::quick`], as an [`Operation::Packed`] or else an [`Operation::Transfer`].
    ///
    /// It may answer [`Admission::Full`] for any reason.
    fn try_put(&mut self, data: Source<'static>, to: Remote, word: u64, packed: bool) -> Admission {
        let put = Operation::Packed { data, to, record: Some(Record::quick(word)) };
        if packed { self.submit(&put).unwrap_or(Admission::Full) } else { Admission::Full }
    }

    /// The commonest outcome of [`poll`](Self::poll), by a shorter path if the link has one: the
    /// word of the next record, if that is a [`Record::quick`]. It may give `None` for any reason,
    /// and leaves the link no busier. Only a link with a tripwire may have this path.
    fn try_receive(&mut self) -> Option<u64> {
        None
    }

    /// Whether this process can use the memory at `remote` in place.
    fn maps(&self, remote: Remote) -> bool {
        let _ = remote;
        false
    }

    /// Has `act` use `len` such bytes, unless that would overtake an earlier operation. The link
    /// then has news once it would not.
    fn try_mapped(
        &mut self,
        remote: Remote,
        len: usize,
        act: &mut dyn FnMut(Destination<'_>),
    ) -> Result<(), Refusal> {
        let _ = (remote, len, act);
        Ok(())
    }

    /// Does a bounded amount of work, for us and for the peer, and says whether there was any.
    /// After an error the link is of no more use.
    fn poll(&mut self, sink: &mut dyn Sink) -> Result<bool, Fault>;

    /// Lands the puts that have arrived, and leaves all reporting to [`poll`](Self::poll). An
    /// allocator's hook may call this, so it must not allocate.
    fn apply_arrivals(&mut self) {}

    /// Hurries on whatever was finished before it reached the peer. Says whether all of that would
    /// now arrive if this process ended.
    fn flush(&mut self) -> bool {
        true
    }

    /// This rank is leaving, and its next flush is its last.
    fn part(&mut self) {}

    /// Whether the link has unfinished work, and so wants polling whatever its tripwire says.
    fn is_busy(&self) -> bool;

    /// Says whether somebody keeps an eye on the tripwire. While nobody does, as at first, the
    /// link's news must show in [`Transport::poll`]. News that races with a change may show
    /// only on the tripwire, which is looked at again after [`GRACE`](crate::sys::sync::GRACE).
    fn set_watched(&mut self, watched: bool);

    /// The link's tripwire, if it has a cheaper way to show news than [`Transport::poll`].
    fn tripwire(&self) -> Option<AnyTripwire>;

    /// The name that `photon_peer_transport` gives.
    fn name(&self) -> &'static CStr;
}

/// Shows without a lock or a write whether a link is worth polling.
pub trait Tripwire: Send + Sync {
    /// Whether the link has news.
    fn is_tripped(&self) -> bool;
}

/// Who looks after a rank's links.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Attention {
    /// The application is polling, so asking this rank for help costs it nothing.
    Application,
    /// The progress thread is, on the application's processor time.
    Background,
    /// Nobody: news must make [`Transport::alarm`] readable.
    Asleep,
}

/// What is known of a peer whose control socket has proved the job's secret.
#[derive(Clone, Copy, Debug)]
pub struct Introduction {
    /// The peer.
    pub peer: Rank,
    /// The peer's process, if it is visible from here.
    pub process: Option<Pid>,
    /// Whether this end opened the control socket.
    pub dialed: bool,
    /// The addresses of our end of that socket and of the peer's, if it is TCP.
    pub hosts: Option<(SocketAddr, SocketAddr)>,
    /// By which the dialer and the listener can prove the secret again, on a second connection.
    pub proofs: [Proof; 2],
}

/// What `photon_get_dev_name` and `photon_get_dev_addr` say of a transport.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Device {
    /// The adapter or the interface.
    pub name: CString,
    /// Its IPv4 address, if it has one.
    pub ipv4: Option<Ipv4Addr>,
    /// Its GID, or its IP address in that form.
    pub gid: Ipv6Addr,
}

impl Device {
    /// That of a transport which never leaves the host.
    pub fn local(name: &CStr) -> Self {
        let ipv4 = Ipv4Addr::LOCALHOST;
        Self { name: name.into(), ipv4: Some(ipv4), gid: ipv4.to_ipv6_mapped() }
    }
}

/// One way of reaching peers, and what its links share.
pub trait Transport: Send + Sync {
    /// Which one it is.
    fn kind(&self) -> TransportKind;

    /// What it sends through.
    fn device(&self) -> Device;

    /// Makes our half of a link.
    fn prepare(self: Arc<Self>, with: Introduction) -> Result<Box<dyn HalfLink>, Fault>;

    /// Names the peers whose links have news that no watched tripwire shows.
    fn poll(&self, news: &mut dyn FnMut(Rank));

    /// Makes all that has arrived visible to its links, whatever other threads are doing.
    fn catch_up(&self) {}

    /// Whether something may have arrived that the engine cannot get at yet, as when a peer has
    /// used a link before this end has it. It never waits.
    fn has_unheard_peer(&self) -> bool;

    /// Tells peers and devices who is looking. Going to sleep includes a full fence, and the
    /// caller polls once more after it.
    fn set_attention(&self, attention: Attention);

    /// Becomes readable when the progress thread should poll.
    fn alarm(&self) -> BorrowedFd<'_>;

    /// Makes the alarm quiet again.
    fn silence_alarm(&self);

    /// The process is exiting, and the libraries that it uses are about to take themselves apart.
    /// Other threads may still call it.
    fn halt(&self) {}
}

/// A link that still lacks the peer's half. The halves are swapped over the control socket.
pub trait HalfLink: Send {
    /// What the peer needs to know, and the descriptors that it needs to have.
    fn describe(&self) -> (&[u8], Vec<BorrowedFd<'_>>);

    /// Takes the peer's description. The end that listened describes its own half after this, and
    /// the end that dialed before.
    fn join(&mut self, theirs: &[u8], descriptors: Descriptors) -> Result<(), Fault>;

    /// The link, once the path between the joined halves is known to work. It is asked again and
    /// again until then.
    fn complete(&mut self) -> Result<Option<AnyLink>, Fault>;
}
