//! A listener of our own on loopback, and a client that knows its secret and keeps to nothing else.

use std::io::{ErrorKind, Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpStream};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use zerocopy::IntoBytes;

use super::frames::{PART, Victim, frame};
use super::input::Input;
use crate::endpoint::{Context, Endpoint, Error, Listener, Logger, Options};
use crate::error::Fault;
use crate::memory::Permission;
use crate::secret::Secret;
use crate::settings::TransportKind;
use crate::transport::{Local, WireHeader};

const SECRET: &[u8] = b"known to the client";
const DEADLINE: Duration = Duration::from_secs(30);
const DEPTH: u32 = 4;
const LARGEST_MESSAGE: u32 = 1000;

const PREAMBLE: usize = 12;
const OFFER_OF_TCP: [u8; 10] = [4, TransportKind::Tcp as u8, 1, 0, 0, 0, 0, 0, 0, 0];
const READY: [u8; 1] = [7];

thread_local! {
    static LISTENER: &'static Listener = Box::leak(Box::new(listen()));
}

fn listen() -> Listener {
    let options = Options {
        receive_depth: DEPTH,
        largest_message: LARGEST_MESSAGE,
        secret: Some(Secret::new(SECRET)),
        logger: Logger(Some(Arc::new(|_, _| {}))),
        ..Options::default()
    };
    Listener::open(Arc::new(Context::new().unwrap()), Some("127.0.0.1"), 0, options).unwrap()
}

fn framed(message: &[u8]) -> Vec<u8> {
    [&(message.len() as u16).to_le_bytes(), message].concat()
}

/// Limits that are as large as they can be, every transport, and no Unix socket.
fn introduction() -> Vec<u8> {
    [&[u8::MAX; 18][..], &[0; 12]].concat()
}

struct Client(TcpStream);

impl Client {
    /// Calls, and gives the preamble and the message that answer the listener's challenge.
    fn dial(listener: &Listener, secret: &[u8], introduction: &[u8]) -> (Self, Vec<u8>) {
        let mut socket = TcpStream::connect((Ipv4Addr::LOCALHOST, listener.port())).unwrap();
        socket.set_read_timeout(Some(DEADLINE)).and(socket.set_nodelay(true)).unwrap();
        let (mut opening, ours) = ([0; PREAMBLE + 3 + 16], [1; 16]);
        socket.read_exact(&mut opening).unwrap();
        let nonces = [&ours, &opening[PREAMBLE + 3..]].concat();
        let secret = Secret::new(secret).derive(&[b"endpoint"]);
        let proof = secret.prove(&[b"dialer", &nonces, introduction]);
        let hello = [&[1][..], &ours, &[0; 8], &proof, introduction].concat();
        (Self(socket), [&opening[..PREAMBLE], &framed(&hello)].concat())
    }

    /// The listener may have hung up already.
    fn send(&mut self, bytes: &[u8]) {
        let _ = self.0.write_all(bytes);
    }

    /// Says that nothing will follow, and gives what has come by the time the other end has closed.
    fn finish(mut self) -> Vec<u8> {
        let (_, mut heard) = (self.0.shutdown(Shutdown::Write), Vec::new());
        let error = self.0.read_to_end(&mut heard).err().map(|error| error.kind());
        assert!(error != Some(ErrorKind::WouldBlock), "the listener has not hung up");
        heard
    }
}

/// Takes the messages that a client has left, which must be within the limits.
fn check_end(server: &Endpoint) {
    server.await_end(Some(DEADLINE)).unwrap();
    let mut buffer = [0; LARGEST_MESSAGE as usize];
    for _ in 0..=DEPTH {
        match server.receive((&mut buffer[..]).into(), Some(DEADLINE)) {
            Ok(len) => assert!(len <= buffer.len()),
            Err(error) => return assert_ne!(error, Error::Ended(Fault::Internal)),
        }
    }
    panic!("it has held more messages than its depth");
}

/// The handshake and the negotiation of a transport, mostly with a valid proof.
pub fn handshakes(bytes: &[u8]) {
    let (mut input, listener) = (Input(bytes), LISTENER.with(|it| *it));
    let secret = if input.byte() < 224 { SECRET } else { b"a guess" };
    let (mut client, hello) = Client::dial(listener, secret, &input.spoil(introduction()));
    let mut script = input.spoil(hello);
    for _ in 0..input.byte() % 6 {
        let message = match input.byte() {
            ..64 => OFFER_OF_TCP.to_vec(),
            64..128 => READY.to_vec(),
            128..176 => [&[4, input.byte() % 5], &OFFER_OF_TCP[2..], input.piece()].concat(),
            _ => [&[input.byte() % 12], input.piece()].concat(),
        };
        script.extend(input.spoil(framed(&message)));
    }
    client.send(&script);
    // A client that has been connected stays until it is accepted and closed.
    client.0.shutdown(Shutdown::Write).ok();
    let heard = thread::scope(|scope| {
        let finishing = scope.spawn(|| client.finish());
        loop {
            let is_last = finishing.is_finished();
            if let Ok(server) = listener.accept(Some(Duration::ZERO)) {
                assert_eq!(secret, SECRET, "a stranger has been admitted");
                check_end(&server);
            }
            if is_last {
                break finishing.join().unwrap();
            }
            thread::yield_now();
        }
    });
    assert!(secret == SECRET || heard.len() <= 8, "a stranger has heard more than a refusal");
}

/// The byte stream of TCP, and the frames and messages of an endpoint in it.
pub fn endpoint_stream(bytes: &[u8]) {
    let (mut input, listener, victim) = (Input(bytes), LISTENER.with(|it| *it), Victim::new());
    let (mut client, hello) = Client::dial(listener, SECRET, &introduction());
    client.send(&[hello, framed(&OFFER_OF_TCP), framed(&READY)].concat());
    let server = listener.accept(Some(DEADLINE)).unwrap();
    let lend = |bytes, write| server.lend(bytes, Permission { read: true, write }).unwrap();
    let (writable, readable) = (lend(victim.writable(), true), lend(victim.guard(), false));
    let revoked = lend(victim.guard(), true);
    server.revoke(revoked).unwrap();
    let places = [writable, writable, readable, revoked].map(|window| window.place(0));
    let get = Local::Get(victim.output().part(0, input.choose(&[0, 8, PART])));
    thread::scope(|scope| {
        let server = &server;
        scope.spawn(move || server.transfer(get, writable, 0));
        while !input.is_spent() {
            let (header, body) = frame(&mut input, &places);
            let len = (body.len() as u32).to_le_bytes();
            let whole = [&len, WireHeader::from(header).as_bytes(), &body].concat();
            let whole = if input.byte() < 192 { whole } else { input.spoil(whole) };
            let (first, rest) = whole.split_at(whole.len() * usize::from(input.byte()) / 256);
            client.send(first);
            client.send(rest);
        }
        client.0.shutdown(Shutdown::Write).ok();
        check_end(server);
    });
    drop(server);
    client.finish();
    victim.check_guards();
}
