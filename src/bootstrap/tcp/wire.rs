//! The bytes that the root and a member exchange once they have authenticated each other.
//!
//! ```text
//! root                          member
//!   empty data frame         ->                    once every rank has joined
//!                            <-  data frame        each allgather
//!   data frame               ->
//! ```
//!
//! The root may send a failure frame in place of any data frame.

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::bootstrap::Place;
use crate::secret::Secret;
use crate::wireup::Credentials;

/// The longest text that a failure frame may carry.
pub const LONGEST_FAILURE: usize = 1024;

/// What the rank with this `place` proves and says in its handshake.
pub fn credentials(place: Place, secret: &Secret) -> Credentials {
    Credentials::new(
        Some(secret),
        &[b"start-up"],
        [place.rank, place.size].map(U32::new).as_bytes(),
    )
}

/// The place that a handshake's `introduction` claims.
pub fn place_in(introduction: &[u8]) -> Option<Place> {
    let [rank, size] = <[U32; 2]>::read_from_bytes(introduction).ok()?.map(U32::get);
    Some(Place { rank, size })
}

/// What precedes the body of a frame.
#[derive(Clone, Copy, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Header {
    kind: U32,
    length: U64,
}

const DATA: U32 = U32::new(1);
const FAILURE: U32 = U32::new(2);

impl Header {
    /// That of a data frame with `length` bytes.
    pub fn data(length: usize) -> Self {
        Self::new(DATA, length)
    }

    /// The length of the text that follows, if this is a well-formed failure frame.
    pub fn failure_length(&self) -> Option<usize> {
        let length = usize::try_from(self.length.get()).ok()?;
        (self.kind == FAILURE && length <= LONGEST_FAILURE).then_some(length)
    }

    fn new(kind: U32, length: usize) -> Self {
        let length = U64::new(length as u64);
        Self { kind, length }
    }
}

/// A whole data frame.
pub fn data_frame(body: &[u8]) -> Vec<u8> {
    [Header::data(body.len()).as_bytes(), body].concat()
}

/// A whole failure frame, with as much of `text` as is allowed.
pub fn failure_frame(text: &str) -> Vec<u8> {
    let body = &text.as_bytes()[..text.len().min(LONGEST_FAILURE)];
    [Header::new(FAILURE, body.len()).as_bytes(), body].concat()
}
