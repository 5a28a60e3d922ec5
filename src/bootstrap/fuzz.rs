//! See [`crate::fuzzing`].

use std::io::Write;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use zerocopy::FromBytes;

use super::Place;
use super::pmi::{Client as _, pmi1};
use super::tcp::wire::{Header, Hello, LONGEST_FAILURE, Preamble};
use crate::fuzzing::Input;
use crate::secret::Secret;
use crate::sys::fd::Fd;

pub fn greetings(mut input: Input<'_>) {
    let bytes = input.piece();
    if let Ok((preamble, _)) = Preamble::read_from_prefix(bytes) {
        assert_eq!(preamble.check().is_ok(), bytes.starts_with(b"photon\0x\x01\0\0\0"));
    }
    if let Ok((hello, _)) = Hello::read_from_prefix(bytes) {
        assert!(hello.verify(&Secret::new(b"unknown to the input"), &[0; 16]).is_none());
    }
    if let Ok((header, _)) = Header::read_from_prefix(bytes) {
        assert!(header.failure_length() <= Some(LONGEST_FAILURE));
    }
}

/// Each reply is the right one, that with something after it, or anything.
pub fn pmi_replies(mut input: Input<'_>) {
    let (ours, mut launcher) = UnixStream::pair().unwrap();
    let limits =
        format!("maxes keylen_max={} vallen_max={}", 41 ^ input.number(), 9 ^ input.number());
    let script = [
        "response_to_init",
        &limits,
        "my_kvsname kvsname=job",
        "put_result rc=0",
        "barrier_out",
        "get_result value=0a0b",
    ];
    for reply in script {
        let right = input.spoil(format!("cmd={reply}").into_bytes());
        let line = match input.byte() {
            ..128 => right,
            128..224 => [&right, input.piece()].concat(),
            _ => input.piece().repeat(input.byte().into()),
        };
        launcher.write_all(&[&line[..line.len().min(8192)], b"\n"].concat()).unwrap();
    }
    launcher.shutdown(Shutdown::Write).unwrap();
    let (socket, timeout) = (Fd::open(|| Ok(ours.into())).unwrap(), Duration::from_secs(10));
    let address = pmi1::Address::Inherited { socket, place: Place { rank: 0, size: 2 } };
    let gathered = pmi1::Client::connect(address, timeout)
        .and_then(|mut it| it.allgather("a", &[1, 2], timeout));
    match gathered {
        Ok(all) => assert!(all.len() == 4 && all[..2] == [1, 2]),
        Err(error) => assert!(error.0.contains("launcher") && error.0.len() < 1500, "{error}"),
    }
}
