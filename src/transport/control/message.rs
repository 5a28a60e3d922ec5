//! What is said on a control socket.

use zerocopy::little_endian::{I32, U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::error::OsError;
use crate::secret::{Nonce, Proof};
use crate::settings::TransportKind;
use crate::{Rank, WIRE_VERSION};

/// No message is longer.
pub const LONGEST: usize = 512;

/// The messages of a handshake, in order. The two ends take turns.
///
/// Each offer and answer that a process sends has a higher `serial` than the last. That tells a
/// call which replaces a line from one which crossed it and arrives late.
#[derive(Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "each variant describes its fields")]
pub enum Message<'a> {
    /// The dialer says who it is.
    Hello { from: Rank, nonce: Nonce },
    /// The listener proves the secret.
    Challenge { nonce: Nonce, proof: Proof },
    /// The dialer proves it too, and describes its half of a link by one transport.
    Offer { proof: Proof, kind: TransportKind, serial: u64, half: &'a [u8] },
    /// The listener describes the other half.
    Answer { serial: u64, half: &'a [u8] },
    /// Or it cannot use that transport, and waits for the offer of another.
    Pass { kind: TransportKind, error: OsError },
    /// The dialer has joined the halves, and seen them work.
    Ready,
    /// Either end gives up on the handshake, at any point.
    Decline(OsError),
    /// Either end closes the line although its process goes on, perhaps because the path loses
    /// long packets. A line that closes without this shows that the process has ended.
    Abandon { is_black_hole: bool },
    /// The only message, each way, on a second connection that will carry the pair's data.
    Data { from: Rank, proof: Proof },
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
    /// Its bytes.
    pub fn encode(&self) -> Vec<u8> {
        let build = |kind, first: &[u8], second: &[u8]| {
            let header = Header { magic: MAGIC, version: WIRE_VERSION.into(), kind };
            [header.as_bytes(), first, second].concat()
        };
        match self {
            Self::Hello { from, nonce } => build(0, &from.to_le_bytes(), nonce),
            Self::Challenge { nonce, proof } => build(1, nonce, proof),
            Self::Offer { proof, kind, serial, half } => {
                build(2, proof, &[&[*kind as u8], &serial.to_le_bytes()[..], half].concat())
            }
            Self::Answer { serial, half } => build(3, &serial.to_le_bytes(), half),
            Self::Ready => build(4, &[], &[]),
            Self::Decline(error) => build(5, &error.0.to_le_bytes(), &[]),
            Self::Pass { kind, error } => build(6, &[*kind as u8], &error.0.to_le_bytes()),
            Self::Abandon { is_black_hole } => build(7, &[(*is_black_hole).into()], &[]),
            Self::Data { from, proof } => build(8, &from.to_le_bytes(), proof),
        }
    }

    /// The message in `bytes`, or what is wrong with their sender.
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
            2 => Self::Offer {
                proof: take(rest)?,
                kind: take_kind(rest)?,
                serial: take::<U64>(rest)?.get(),
                half: rest,
            },
            3 => Self::Answer { serial: take::<U64>(rest)?.get(), half: rest },
            4 => Self::Ready,
            5 => Self::Decline(OsError(take::<I32>(rest)?.get())),
            6 => Self::Pass { kind: take_kind(rest)?, error: OsError(take::<I32>(rest)?.get()) },
            7 => Self::Abandon { is_black_hole: take::<u8>(rest)? != 0 },
            8 => Self::Data { from: take::<U32>(rest)?.get(), proof: take(rest)? },
            _ => return Err("its greeting is of an unknown kind"),
        })
    }
}
