//! What is said on a control socket.

use zerocopy::little_endian::{I32, U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::error::OsError;
use crate::secret::{Nonce, Proof};
use crate::settings::TransportKind;
use crate::{Rank, WIRE_VERSION};

/// No message is longer.
pub const LONGEST: usize = 512;

/// The messages of a handshake, in order. The two ends take turns.
#[derive(Debug, PartialEq, Eq)]
pub enum Message<'a> {
    /// The dialer says who it is.
    Hello { from: Rank, nonce: Nonce },
    /// The listener proves the secret.
    Challenge { nonce: Nonce, proof: Proof },
    /// The dialer proves it too, and describes its half of a link by one transport.
    Offer { proof: Proof, kind: TransportKind, half: &'a [u8] },
    /// The listener describes the other half.
    Answer { half: &'a [u8] },
    /// Or it cannot use that transport, and waits for the offer of another.
    Pass { kind: TransportKind, error: OsError },
    /// The dialer has joined the halves, and seen them work.
    Ready,
    /// Either end gives up, at any point.
    Decline(OsError),
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Header {
    magic: [u8; 6],
    version: U16,
    kind: u8,
}

const MAGIC: [u8; 6] = *b"photon";

fn take<T: FromBytes>(bytes: &mut &[u8]) -> Result<T, &'static str> {
    let (value, rest) = T::read_from_prefix(bytes).map_err(|_| "a greeting is too short")?;
    *bytes = rest;
    Ok(value)
}

fn take_kind(bytes: &mut &[u8]) -> Result<TransportKind, &'static str> {
    let code: u8 = take(bytes)?;
    TransportKind::ALL.into_iter().find(|&kind| kind as u8 == code).ok_or("it names no transport")
}

impl<'a> Message<'a> {
    pub fn encode(&self) -> Vec<u8> {
        let build = |kind, first: &[u8], second: &[u8]| {
            let header = Header { magic: MAGIC, version: WIRE_VERSION.into(), kind };
            [header.as_bytes(), first, second].concat()
        };
        match self {
            Self::Hello { from, nonce } => build(0, &from.to_le_bytes(), nonce),
            Self::Challenge { nonce, proof } => build(1, nonce, proof),
            Self::Offer { proof, kind, half } => build(2, proof, &[&[*kind as u8], *half].concat()),
            Self::Answer { half } => build(3, half, &[]),
            Self::Ready => build(4, &[], &[]),
            Self::Decline(error) => build(5, &error.0.to_le_bytes(), &[]),
            Self::Pass { kind, error } => build(6, &[*kind as u8], &error.0.to_le_bytes()),
        }
    }

    pub fn decode(mut bytes: &'a [u8]) -> Result<Self, &'static str> {
        let rest = &mut bytes;
        let header: Header = take(rest)?;
        if header.magic != MAGIC {
            return Err("its greeting is not Photon's");
        }
        if header.version.get() != WIRE_VERSION {
            return Err("it speaks another version of the wire protocol");
        }
        Ok(match header.kind {
            0 => Self::Hello { from: take::<U32>(rest)?.get(), nonce: take(rest)? },
            1 => Self::Challenge { nonce: take(rest)?, proof: take(rest)? },
            2 => Self::Offer { proof: take(rest)?, kind: take_kind(rest)?, half: rest },
            3 => Self::Answer { half: rest },
            4 => Self::Ready,
            5 => Self::Decline(OsError(take::<I32>(rest)?.get())),
            6 => Self::Pass { kind: take_kind(rest)?, error: OsError(take::<I32>(rest)?.get()) },
            _ => return Err("its greeting is of an unknown kind"),
        })
    }
}
