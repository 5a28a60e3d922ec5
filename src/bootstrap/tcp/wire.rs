//! The frames that ranks exchange once they have authenticated each other.
//!
//! ```text
//! root                parent             member
//!    <------------------ Offer -----------        where it listens for children
//!    ------------------- Assignment ----->        its parent, which may be the root
//!    <------- Block ---     <--- Block ---        each round; the first has empty blocks
//!    -------- Result -->    ---- Result ->
//! ```
//!
//! A failure frame may take the place of any frame, in either direction.

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::Rank;
use crate::bootstrap::Place;
use crate::error::SetupError;
use crate::secret::Secret;
use crate::wireup::Credentials;

/// The longest text that a failure frame carries, so that sending one never has to wait.
const LONGEST_FAILURE: usize = 1024;

/// What the rank with this `place` proves and says in a handshake at the socket of `listener`.
pub fn credentials(place: Place, secret: &[u8], listener: Rank) -> Credentials {
    Credentials::new(
        Some(&Secret::new(secret)),
        &[b"start-up", &listener.to_le_bytes()],
        [place.rank, place.size].map(U32::new).as_bytes(),
    )
}

/// The place that a handshake's `introduction` claims.
pub fn place_in(introduction: &[u8]) -> Option<Place> {
    let [rank, size] = <[U32; 2]>::read_from_bytes(introduction).ok()?.map(U32::get);
    Some(Place { rank, size })
}

/// What a frame's rank and body mean.
#[derive(Clone, Copy, PartialEq, Eq, strum::FromRepr)]
#[repr(u32)]
pub enum Kind {
    /// The rank asks for a parent. The body is empty, or a host's id and an address.
    Offer = 1,
    /// The rank cannot reach the parent that it was given, and takes the root instead.
    Return,
    /// The rank is to be the parent. The body is its depth and its address.
    Assignment,
    /// The rank's contribution to a round.
    Block,
    /// Every rank's block, in rank order.
    Result,
    /// The rank has found that the job cannot start. The body says why.
    Failure,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    kind: U32,
    rank: U32,
    length: U64,
}

/// A frame that has arrived.
pub struct Frame {
    /// It is `None` if the number is not one of ours.
    pub kind: Option<Kind>,
    pub rank: Rank,
    pub body: Vec<u8>,
}

impl Frame {
    /// The frame at the start of `bytes` and its encoded length, if all of it is there.
    pub fn decode(bytes: &[u8]) -> Option<(Self, usize)> {
        let (header, rest) = Header::read_from_prefix(bytes).ok()?;
        let body = rest.get(..usize::try_from(header.length.get()).ok()?)?.to_vec();
        let length = size_of::<Header>() + body.len();
        Some((
            Self { kind: Kind::from_repr(header.kind.get()), rank: header.rank.get(), body },
            length,
        ))
    }

    /// The frame, unless it reports a failure.
    pub fn checked(self) -> Result<Self, Failure> {
        match self.kind {
            Some(Kind::Failure) => Err(Failure {
                reporter: Some(self.rank),
                text: String::from_utf8_lossy(&self.body).into_owned(),
            }),
            _ => Ok(self),
        }
    }
}

/// A whole frame.
pub fn encode(kind: Kind, rank: Rank, body: &[u8]) -> Vec<u8> {
    let (kind, rank, length) = ((kind as u32).into(), rank.into(), (body.len() as u64).into());
    [Header { kind, rank, length }.as_bytes(), body].concat()
}

/// Why the job cannot start. Each rank passes it on to its neighbours in the tree.
pub struct Failure {
    /// The rank that found it, unless that is this one.
    reporter: Option<Rank>,
    text: String,
}

impl Failure {
    /// The frame by which `sender` passes it on.
    pub fn encode(&self, sender: Rank) -> Vec<u8> {
        let body = &self.text.as_bytes()[..self.text.len().min(LONGEST_FAILURE)];
        encode(Kind::Failure, self.reporter.unwrap_or(sender), body)
    }
}

impl From<String> for Failure {
    fn from(text: String) -> Self {
        Self { reporter: None, text }
    }
}

impl From<SetupError> for Failure {
    fn from(error: SetupError) -> Self {
        error.0.into()
    }
}

impl From<Failure> for SetupError {
    fn from(Failure { reporter, text }: Failure) -> Self {
        match reporter {
            Some(rank) => Self(format!("rank {rank} reports: {text}")),
            None => Self(text),
        }
    }
}
