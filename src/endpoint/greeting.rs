//! What the two ends say first.
//!
//! ```text
//! server                        client
//!   Preamble, Nonce          ->
//!                            <-  Preamble, Card, Proof
//!   Card, Proof or REFUSED   ->
//! ```
//!
//! The client proves the secret first, so a stranger who calls learns nothing to test guesses
//! against. Without a secret, both prove the empty one.

use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::devices::Offer;
use super::options::Options;
use super::outbox::Amount;
use crate::secret::{Nonce, Proof, Secret};

const REFUSED: Proof = [0; 32];
const CLIENT_SPEAKS: &[u8] = b"endpoint: client";
const SERVER_SPEAKS: &[u8] = b"endpoint: server";

/// Its layout is the same in every version.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Preamble {
    magic: [u8; 8],
    /// Changes with anything that endpoints say to each other.
    own_version: U16,
    links_version: U16,
}

impl Preamble {
    pub const OURS: Self = Self {
        magic: *b"photon\0e",
        own_version: U16::new(2),
        links_version: U16::new(crate::WIRE_VERSION),
    };

    /// Says why the sender cannot be talked to.
    pub fn check(&self) -> Result<(), String> {
        let version = |it: &Self| format!("{}.{}", it.own_version, it.links_version);
        if self.magic != Self::OURS.magic {
            Err("it does not speak the protocol of Photon's endpoints".into())
        } else if self.as_bytes() != Self::OURS.as_bytes() {
            let (theirs, ours) = (version(self), version(&Self::OURS));
            Err(format!("it speaks version {theirs} of the protocol, and this library {ours}"))
        } else {
            Ok(())
        }
    }
}

/// What one end can take.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Card {
    receive_depth: U32,
    max_unreceived: U64,
    pub largest_message: U32,
    pub reads: u8,
    pub offers_verbs: u8,
    pub offers_tcp: u8,
    has_secret: u8,
    nonce: Nonce,
}

impl Card {
    pub fn new(options: &Options, offer: Offer, nonce: Nonce) -> Self {
        Self {
            receive_depth: options.receive_depth.into(),
            max_unreceived: offer.max_unreceived.into(),
            largest_message: options.largest_message.into(),
            reads: options.reads,
            offers_verbs: offer.verbs.into(),
            offers_tcp: offer.tcp.into(),
            has_secret: options.secret.is_some().into(),
            nonce,
        }
    }

    /// What may wait at its end to be received.
    pub fn limit(&self) -> Amount {
        Amount { messages: self.receive_depth.get().into(), bytes: self.max_unreceived.get() }
    }
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Hello {
    preamble: Preamble,
    pub card: Card,
    proof: Proof,
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Welcome {
    pub card: Card,
    proof: Proof,
}

fn secret_of(options: &Options) -> Secret {
    options.secret.clone().unwrap_or_else(|| Secret::new(b""))
}

impl Hello {
    /// Answers the server's `challenge`.
    pub fn new(card: Card, options: &Options, challenge: &Nonce) -> Self {
        let proof = secret_of(options).prove(&[CLIENT_SPEAKS, challenge, card.as_bytes()]);
        Self { preamble: Preamble::OURS, card, proof }
    }

    /// The hello in what a caller has said so far, unless more is to come.
    pub fn parse(said: &[u8]) -> Result<Option<Self>, String> {
        Preamble::read_from_prefix(said).map_or(Ok(()), |(preamble, _)| preamble.check())?;
        Ok(Self::read_from_bytes(said).ok())
    }

    /// The answer of a server with this `card`, and whether it admits the client.
    pub fn answer(&self, card: Card, options: &Options, challenge: &Nonce) -> (Welcome, bool) {
        let (secret, theirs) = (secret_of(options), self.card.as_bytes());
        let is_admitted = secret.verify(&[CLIENT_SPEAKS, challenge, theirs], &self.proof);
        let proof = secret.prove(&[SERVER_SPEAKS, challenge, theirs, card.as_bytes()]);
        (Welcome { card, proof: if is_admitted { proof } else { REFUSED } }, is_admitted)
    }

    /// Says why `welcome` does not admit us.
    pub fn check(
        &self,
        welcome: &Welcome,
        options: &Options,
        challenge: &Nonce,
    ) -> Result<(), &'static str> {
        let statement = [SERVER_SPEAKS, challenge, self.card.as_bytes(), welcome.card.as_bytes()];
        match (self.card.has_secret, welcome.card.has_secret) {
            _ if secret_of(options).verify(&statement, &welcome.proof) => Ok(()),
            (0, _) => Err("it asks for a secret, and the options have none"),
            (_, 0) => Err("it has no secret, so it cannot prove ours"),
            _ => Err("its secret is not ours"),
        }
    }
}
