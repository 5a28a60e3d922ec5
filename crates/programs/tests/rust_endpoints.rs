//! The Rust interface to endpoints, with both ends on this host.

use std::panic::{self, AssertUnwindSafe};
use std::process::{self, Command};
use std::sync::Arc;
use std::time::Duration;
use std::{env, mem, thread};

use photon::{Endpoint, EndpointOptions, ErrorKind, Listener, RemoteWindow, Rights};

const HOST: &str = "127.0.0.1";
const PATIENCE: Option<Duration> = Some(Duration::from_secs(30));

fn pair() -> (Endpoint, Endpoint) {
    let listener = Listener::bind(HOST, 0, &EndpointOptions::new()).unwrap();
    let client = Endpoint::connect(HOST, listener.port(), &EndpointOptions::new(), PATIENCE);
    (listener.accept(PATIENCE).unwrap(), client.unwrap())
}

fn kind<T>(result: photon::Result<T>) -> Option<ErrorKind> {
    result.err().map(|error| error.kind())
}

#[test]
fn messages_arrive_whole_and_outlast_their_sender() -> photon::Result<()> {
    let (server, client) = pair();
    assert_eq!(kind(server.receive(Some(Duration::ZERO))), Some(ErrorKind::TimedOut));
    let longest = client.max_message_size();
    assert_eq!(kind(client.send(&vec![0; longest + 1], None)), Some(ErrorKind::InvalidInput));
    let messages = [vec![1; 3], vec![], vec![2; longest]];
    messages.iter().try_for_each(|message| client.send(message, Some(Duration::MAX)))?;
    drop(client);
    server.wait_disconnect(PATIENCE)?;
    for message in messages {
        assert!(server.receive(PATIENCE)? == message);
    }
    assert_eq!(kind(server.receive(PATIENCE)), Some(ErrorKind::Disconnected));
    Ok(())
}

#[test]
fn a_window_gives_only_its_range_and_its_rights() -> photon::Result<()> {
    let (server, client) = pair();
    let (readable, writable) =
        (server.lend(*b"abcd", Rights::Read)?, server.lend([0; 4], Rights::Write)?);
    let (source, mut bytes) = (RemoteWindow::from_bytes(readable.descriptor().to_bytes()), [0; 4]);
    client.read(&source, 0, &mut bytes)?;
    client.write(&writable.descriptor(), 1, &bytes[..2])?;
    writable.read(0, &mut bytes)?;
    assert_eq!(&bytes, b"\0ab\0");

    for offset in [1, 1 << 32] {
        assert_eq!(kind(client.read(&source, offset, &mut bytes)), Some(ErrorKind::InvalidInput));
    }
    let mut stretched = source.to_bytes();
    stretched[12] = 8;
    let refused = [
        client.write(&source, 0, b"x"),
        client.read(&writable.descriptor(), 0, &mut bytes),
        client.read(&RemoteWindow::from_bytes(stretched), 4, &mut bytes),
    ];
    assert_eq!(refused.map(kind), [Some(ErrorKind::Refused); 3]);
    Ok(())
}

#[test]
fn a_scope_takes_its_window_back_even_in_a_panic() {
    let ((server, client), mut bytes, mut name) = (pair(), [0; 2], None);
    let outcome = panic::catch_unwind(AssertUnwindSafe(|| {
        server.with_window(&mut bytes, Rights::ReadWrite, |window| {
            client.write(name.insert(window.descriptor()), 0, b"in").unwrap();
            panic::resume_unwind(Box::new(()))
        })
    }));
    assert!(outcome.is_err());
    assert_eq!(kind(client.write(&name.unwrap(), 0, b"no")), Some(ErrorKind::Refused));
    assert_eq!(&bytes, b"in");
}

#[test]
fn a_window_keeps_its_owner_and_outlives_its_endpoint() -> photon::Result<()> {
    struct Counted([u8; 2], #[expect(dead_code, reason = "only its count is read")] Arc<()>);
    impl AsMut<[u8]> for Counted {
        fn as_mut(&mut self) -> &mut [u8] {
            &mut self.0
        }
    }
    let ((server, client), count, mut bytes) = (pair(), Arc::new(()), [0; 2]);
    let window = server.lend(Counted(*b"ok", count.clone()), Rights::ReadWrite)?;
    drop(server);
    assert_eq!(kind(client.write(&window.descriptor(), 0, b"no")), Some(ErrorKind::Disconnected));
    window.read(0, &mut bytes)?;
    assert_eq!((&bytes, Arc::strong_count(&count)), (b"ok", 2));
    drop(window);
    assert_eq!(Arc::strong_count(&count), 1);
    Ok(())
}

#[test]
fn closing_ends_the_waits_of_other_threads() -> photon::Result<()> {
    let ((server, _client), listener) = (pair(), Listener::bind(HOST, 0, &EndpointOptions::new())?);
    thread::scope(|scope| {
        let receiving = scope.spawn(|| kind(server.receive(PATIENCE)));
        let accepting = scope.spawn(|| kind(listener.accept(PATIENCE)));
        listener.close();
        server.close()?;
        let kinds = [receiving, accepting].map(|thread| thread.join().unwrap());
        assert_eq!(kinds, [Some(ErrorKind::Disconnected); 2]);
        Ok(())
    })
}

#[test]
fn options_are_checked_and_take_effect() -> photon::Result<()> {
    let new = EndpointOptions::new;
    for bad in [new().secret(b""), new().send_depth(0), new().timeout(Duration::ZERO)] {
        assert_eq!(kind(Listener::bind(HOST, 0, &bad)), Some(ErrorKind::InvalidInput));
    }
    let options = new().secret(b"sesame").max_message_size(100).timeout(Duration::MAX);
    let listener = Listener::bind(HOST, 0, &options)?;
    let connect = |options| Endpoint::connect(HOST, listener.port(), &options, Some(Duration::MAX));
    assert_eq!(kind(connect(new().secret(b"barley"))), Some(ErrorKind::Setup));
    assert_eq!(connect(new().secret(b"sesame"))?.max_message_size(), 100);
    Ok(())
}

#[test]
fn exit_delivers_what_was_sent() -> photon::Result<()> {
    const PORT: &str = "PORT_OF_THE_PARENT";
    let (options, message) = (EndpointOptions::new(), vec![5; 1 << 20]);
    if let Ok(port) = env::var(PORT) {
        let client = Endpoint::connect(HOST, port.parse().unwrap(), &options, PATIENCE)?;
        (0..16).try_for_each(|_| client.send(&message, PATIENCE))?;
        mem::forget(client);
        process::exit(0);
    }
    let listener = Listener::bind(HOST, 0, &options)?;
    for transport in ["shm", "tcp"] {
        let mut child = Command::new(env::current_exe().unwrap());
        child.args(["--exact", "exit_delivers_what_was_sent"]).env("PHOTON_TRANSPORT", transport);
        assert!(child.env(PORT, listener.port().to_string()).output().unwrap().status.success());
        let server = listener.accept(PATIENCE)?;
        assert_eq!(server.transport(), transport);
        for _ in 0..16 {
            assert!(server.receive(PATIENCE)? == message);
        }
    }
    Ok(())
}
