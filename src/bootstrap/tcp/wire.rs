//! The bytes that the root and a member exchange.
//!
//! ```text
//! root                          member
//!                            <-  Preamble
//!   Preamble, Nonce          ->
//!                            <-  Hello
//!   Proof, or REFUSED        ->
//!   empty data frame         ->                    once every rank has joined
//!                            <-  data frame        each allgather
//!   data frame               ->
//! ```
//!
//! The root may send a failure frame in place of any data frame. The member proves the secret
//! first, so a stranger who calls the root learns nothing to test guesses against.

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::bootstrap::Place;
use crate::secret::{Nonce, Proof, Secret};

/// The root's answer to a hello with a wrong proof.
pub const REFUSED: Proof = [0; 32];

/// The longest text that a failure frame may carry.
pub const LONGEST_FAILURE: usize = 1024;

/// What each side says first. Its layout is the same in every version.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Preamble {
    /// Tells our protocol from any other.
    pub magic: [u8; 8],
    /// Changes with anything else in this file.
    pub version: U32,
}

impl Preamble {
    /// This build's.
    pub const OURS: Self = Self { magic: *b"photon\0x", version: U32::new(1) };

    /// Says why the sender cannot be talked to, in words that follow its name.
    pub fn check(&self) -> Result<(), String> {
        if self.magic != Self::OURS.magic {
            Err("does not speak Photon's start-up protocol".into())
        } else if self.version != Self::OURS.version {
            Err(format!(
                "speaks version {} of the start-up protocol, not {}: every rank needs the same \
                 release of the library",
                self.version,
                Self::OURS.version
            ))
        } else {
            Ok(())
        }
    }
}

/// A member's claim to a place in the job.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Hello {
    claim: Claim,
    proof: Proof,
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Claim {
    rank: U32,
    size: U32,
    nonce: Nonce,
}

const MEMBER_SPEAKS: &[u8] = b"start-up: member";
const ROOT_SPEAKS: &[u8] = b"start-up: root";

impl Hello {
    /// Answers the root's `challenge`, and sets the root one of our own.
    pub fn new(place: Place, nonce: Nonce, secret: &Secret, challenge: &Nonce) -> Self {
        let claim = Claim { rank: place.rank.into(), size: place.size.into(), nonce };
        let proof = secret.prove(&[MEMBER_SPEAKS, challenge, claim.as_bytes()]);
        Self { claim, proof }
    }

    /// The place claimed, if the sender knows the secret.
    pub fn verify(&self, secret: &Secret, challenge: &Nonce) -> Option<Place> {
        let statement = [MEMBER_SPEAKS, challenge, self.claim.as_bytes()];
        secret
            .verify(&statement, &self.proof)
            .then_some(Place { rank: self.claim.rank.get(), size: self.claim.size.get() })
    }

    /// The root's proof in return.
    pub fn welcome(&self, secret: &Secret, challenge: &Nonce) -> Proof {
        secret.prove(&[ROOT_SPEAKS, challenge, self.claim.as_bytes()])
    }

    /// Whether `proof` is the [`welcome`](Self::welcome) of a root that knows the secret.
    pub fn is_welcomed_by(&self, proof: &Proof, secret: &Secret, challenge: &Nonce) -> bool {
        secret.verify(&[ROOT_SPEAKS, challenge, self.claim.as_bytes()], proof)
    }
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
