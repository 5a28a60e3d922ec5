//! What is said on a socket before it carries data, and on a control socket.
//!
//! A change here needs a new [`WIRE_VERSION`].

use zerocopy::little_endian::{I32, U16, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::socket::Socket;
use crate::WIRE_VERSION;
use crate::error::{Fault, HandshakeFailure, OsError};
use crate::secret::{Nonce, Proof};
use crate::settings::TransportKind;

/// What each end says first. Its layout is the same in every release.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Preamble {
    magic: [u8; 8],
    /// That of the handshake, and that of all that follows it.
    versions: [U16; 2],
}

impl Preamble {
    pub const OURS: Self =
        Self { magic: *b"photon\0e", versions: [U16::new(3), U16::new(WIRE_VERSION)] };

    /// Fails if no preamble of any release begins with these `bytes`.
    pub fn check_start(bytes: &[u8]) -> Result<(), HandshakeFailure> {
        let is_possible = bytes.iter().zip(b"photon\0").all(|(theirs, ours)| theirs == ours);
        if is_possible { Ok(()) } else { Err(HandshakeFailure::NotPhoton) }
    }

    /// Says why the sender of these `bytes` cannot be talked to.
    pub fn check(bytes: &[u8]) -> Result<(), HandshakeFailure> {
        match Self::read_from_bytes(bytes) {
            _ if bytes == Self::OURS.as_bytes() => Ok(()),
            Ok(theirs) if bytes.starts_with(b"photon\0") => Err(HandshakeFailure::Version {
                theirs: theirs.versions.map(U16::get),
                ours: Self::OURS.versions.map(U16::get),
            }),
            _ => Err(HandshakeFailure::NotPhoton),
        }
    }
}

/// The messages of a handshake, in order. The two ends take turns.
#[derive(Debug, PartialEq, Eq)]
pub enum Message<'a> {
    /// The listener sets the dialer a challenge.
    Challenge { nonce: Nonce },
    /// The dialer proves the secret, or the key of an earlier `session` if that is not 0.
    Hello { nonce: Nonce, session: u64, proof: Proof, introduction: &'a [u8] },
    /// The listener proves it too.
    Welcome { proof: Proof, introduction: &'a [u8] },
    /// Or it does not accept the dialer's proof.
    Refused { has_secret: bool },
    /// The dialer describes its end of a channel by one transport.
    ///
    /// Each offer and answer that a process sends has a higher `serial` than the last. That tells a
    /// call which replaces a connection from one which crossed it and arrives late.
    Offer { kind: TransportKind, serial: u64, description: &'a [u8] },
    /// The listener describes the other end.
    Answer { serial: u64, description: &'a [u8] },
    /// Or it cannot use the offer with this `serial`, and waits for another.
    Pass { serial: u64, error: OsError },
    /// The dialer has seen the channel work.
    Ready,
    /// Either end gives up on the handshake, at any point.
    Decline(OsError),
    /// Either end closes the socket although its process goes on, perhaps because the path loses
    /// long packets. A socket that closes without this shows that the process has ended.
    Abandon { is_black_hole: bool },
    /// Either end has applied so many frames of a channel that it is about to abandon.
    Applied(u64),
    /// Either end has dropped its channel, after applying so many frames, and wants another. Once
    /// both have said so, the dialer starts its offers afresh.
    Replace(u64),
    /// Either end has written to a channel that the other is not watching.
    Doorbell,
}

const MALFORMED: Fault = Fault::Protocol("a message of the handshake is malformed");

fn take<T: FromBytes>(bytes: &mut &[u8]) -> Result<T, Fault> {
    let (value, rest) = T::read_from_prefix(bytes).map_err(|_| MALFORMED)?;
    *bytes = rest;
    Ok(value)
}

fn take_kind(bytes: &mut &[u8]) -> Result<TransportKind, Fault> {
    TransportKind::from_repr(take::<u8>(bytes)?.into()).ok_or(MALFORMED)
}

impl<'a> Message<'a> {
    /// The bytes that carry it.
    pub fn encode(&self) -> Vec<u8> {
        Socket::framed(&match self {
            Self::Challenge { nonce } => [&[0][..], nonce].concat(),
            Self::Hello { nonce, session, proof, introduction } => {
                [&[1][..], nonce, &session.to_le_bytes(), proof, introduction].concat()
            }
            Self::Welcome { proof, introduction } => [&[2][..], proof, introduction].concat(),
            Self::Refused { has_secret } => vec![3, (*has_secret).into()],
            Self::Offer { kind, serial, description } => {
                [&[4, *kind as u8][..], &serial.to_le_bytes(), description].concat()
            }
            Self::Answer { serial, description } => {
                [&[5][..], &serial.to_le_bytes(), description].concat()
            }
            Self::Pass { serial, error } => {
                [&[6][..], &serial.to_le_bytes(), &error.0.to_le_bytes()].concat()
            }
            Self::Ready => vec![7],
            Self::Decline(error) => [&[8][..], &error.0.to_le_bytes()].concat(),
            Self::Abandon { is_black_hole } => vec![9, (*is_black_hole).into()],
            Self::Applied(frames) => [&[10][..], &frames.to_le_bytes()].concat(),
            Self::Replace(frames) => [&[11][..], &frames.to_le_bytes()].concat(),
            Self::Doorbell => vec![],
        })
    }

    /// The message that a socket has received as `bytes`.
    pub fn decode(bytes: &'a [u8]) -> Result<Self, Fault> {
        let Some((kind, mut rest)) = bytes.split_first() else { return Ok(Self::Doorbell) };
        let rest = &mut rest;
        let number = |rest: &mut &[u8]| take(rest).map(U64::get);
        let error = |rest: &mut &[u8]| take(rest).map(I32::get).map(OsError);
        Ok(match kind {
            0 => Self::Challenge { nonce: take(rest)? },
            1 => Self::Hello {
                nonce: take(rest)?,
                session: number(rest)?,
                proof: take(rest)?,
                introduction: rest,
            },
            2 => Self::Welcome { proof: take(rest)?, introduction: rest },
            3 => Self::Refused { has_secret: take::<u8>(rest)? != 0 },
            4 => Self::Offer { kind: take_kind(rest)?, serial: number(rest)?, description: rest },
            5 => Self::Answer { serial: number(rest)?, description: rest },
            6 => Self::Pass { serial: number(rest)?, error: error(rest)? },
            7 => Self::Ready,
            8 => Self::Decline(error(rest)?),
            9 => Self::Abandon { is_black_hole: take::<u8>(rest)? != 0 },
            10 => Self::Applied(number(rest)?),
            11 => Self::Replace(number(rest)?),
            _ => return Err(MALFORMED),
        })
    }
}
