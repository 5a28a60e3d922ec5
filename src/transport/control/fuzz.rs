//! See [`crate::fuzzing`].

use std::sync::Arc;
use std::time::Duration;

use super::line::{Identity, Line, Progress};
use super::message::Message;
use super::socket::Socket;
use super::{Address, Network};
use crate::error::OsError;
use crate::fuzzing::Input;
use crate::secret::Secret;
use crate::settings::TransportKind;
use crate::sys::stream::Stream;
use crate::sys::unix;

fn message(input: &mut Input<'_>) -> Vec<u8> {
    let (nonce, proof, kind) =
        ([input.byte(); 16], [input.byte(); 32], input.choose(&TransportKind::ALL));
    let (half, error) = (input.piece(), OsError(input.number() as i32));
    let message = match input.byte() % 10 {
        0 | 1 => Message::Hello { from: input.number() as u32, nonce },
        2 => Message::Challenge { nonce, proof },
        3 => Message::Offer { proof, kind, serial: input.number(), half },
        4 => Message::Answer { serial: input.number(), half },
        5 => Message::Pass { kind, error },
        6 => Message::Ready,
        7 => Message::Abandon { is_black_hole: input.byte() > 127 },
        8 => Message::Data { from: input.number() as u32, proof },
        _ => return half.to_vec(),
    };
    assert_eq!(Message::decode(&message.encode()).as_ref(), Ok(&message));
    input.spoil(message.encode())
}

/// Nobody who lacks the secret gets past the challenge, as dialer or as listener.
pub fn greetings(mut input: Input<'_>) {
    let me = Identity {
        rank: 255,
        secret: Secret::new(b"unknown to the input"),
        addresses: vec![Address::default(); 256].into(),
        network: Network::default(),
        timeout: Duration::from_secs(1),
        transports: Arc::default(),
    };
    let [ours, stranger] = unix::Socket::pair();
    let mut line = match input.byte() % 2 {
        0 => Line::accepted(Socket::Unix(ours)),
        _ => Line::dialed(Socket::Unix(ours), &me, 0).unwrap(),
    };
    if line.is_connecting() {
        line.greet(&me).unwrap();
    }
    while stranger.send(&message(&mut input), &[]).is_ok()
        && let Ok(progress) = line.read(&me)
    {
        assert!(matches!(progress, Progress::Continuing | Progress::Data { .. }));
    }

    let [ours, stranger] = Stream::pair();
    let mut socket = Socket::tcp(ours, ([127, 0, 0, 1], 1).into());
    while !input.is_spent() && stranger.send(input.piece()).is_ok() && socket.receive().is_ok() {}
}
