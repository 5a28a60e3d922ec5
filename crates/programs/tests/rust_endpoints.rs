//! The Rust interface to endpoints, with both ends on this host.

use std::os::fd::{AsRawFd, BorrowedFd};
use std::panic::{self, AssertUnwindSafe};
use std::process::{self, Command};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{env, mem, thread};

use photon::{
    Buffer, Endpoint, EndpointOptions, ErrorKind, Interest, Listener, Piece, RemoteWindow, Rights,
};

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

fn contents(buffer: &Buffer) -> Vec<u8> {
    let mut bytes = vec![0; buffer.len()];
    buffer.read(0, &mut bytes).unwrap();
    bytes
}

fn piece(local: u64, remote: u64, size: u64) -> Piece {
    Piece { local, remote, size }
}

fn is_readable(fd: BorrowedFd<'_>, timeout: Option<Duration>) -> bool {
    let mut wanted = libc::pollfd { fd: fd.as_raw_fd(), events: libc::POLLIN, revents: 0 };
    // SAFETY: there is one entry.
    unsafe { libc::poll(&mut wanted, 1, timeout.map_or(0, |it| it.as_millis() as i32)) == 1 }
}

#[test]
fn pieces_move_in_both_directions_and_a_bad_one_moves_nothing() -> photon::Result<()> {
    let ((server, client), lent) = (pair(), Buffer::from(*b"abcdef"));
    let window = server.lend(lent.clone(), Rights::ReadWrite)?;
    let (remote, ours, mut bytes) = (window.descriptor(), Buffer::from(*b"......"), *b"...");
    client
        .post_read(&remote, &ours.slice(1..)?, &[piece(3, 0, 2), piece(0, 5, 1)])?
        .wait(PATIENCE)?;
    assert_eq!(contents(&ours), b".f..ab");
    client.post_write(&remote, &ours, &[piece(4, 2, 2)])?.wait(PATIENCE)?;
    client.write_pieces(&remote, b"XY", &[piece(0, 5, 1), piece(1, 0, 1)])?;
    client.read_pieces(&remote, &mut bytes, &[piece(2, 0, 1), piece(0, 5, 1)])?;
    assert_eq!(&bytes, b"X.Y");
    for bad in [piece(6, 0, 1), piece(0, 6, 1), piece(u64::MAX, 0, 2), piece(1, 1, u64::MAX)] {
        let posted = client.post_write(&remote, &ours, &[piece(0, 0, 1), bad]);
        assert_eq!(kind(posted), Some(ErrorKind::InvalidInput));
    }
    assert_eq!(contents(&lent), b"YbabeX");
    Ok(())
}

#[test]
fn a_transfer_ends_whether_its_program_polls_or_hands_over() -> photon::Result<()> {
    const LEN: usize = 8 << 20;
    let ((server, client), all) = (pair(), [piece(0, 0, LEN as u64)]);
    let window = server.lend(vec![1; LEN], Rights::Read)?;
    assert!(!client.progress()?);
    for keeps_polling in [true, false] {
        let ours = Buffer::from(vec![0; LEN]);
        let transfer = client.post_read(&window.descriptor(), &ours, &all)?;
        let deadline = Instant::now() + PATIENCE.unwrap();
        client.progress()?;
        if !keeps_polling {
            client.hand_over()?;
        }
        while client.counters()?.in_flight + client.counters()?.queued > 0 {
            assert!(Instant::now() < deadline);
            if keeps_polling { _ = client.progress()? } else { thread::yield_now() }
        }
        transfer.wait(PATIENCE)?;
        assert!(contents(&ours) == vec![1; LEN]);
    }
    Ok(())
}

#[test]
fn a_read_only_buffer_is_never_a_destination() -> photon::Result<()> {
    static TEXT: [u8; 2] = *b"ro";
    // SAFETY: the bytes live for ever, and are not said to be writable.
    let constant = unsafe { Buffer::from_raw_parts(TEXT.as_ptr().cast_mut(), 2, false, ()) };
    let ((server, client), all) = (pair(), [piece(0, 0, 2)]);
    let window = server.lend([0; 2], Rights::ReadWrite)?;
    let refused = [
        kind(client.post_read(&window.descriptor(), &constant, &all)),
        kind(client.lend(constant.clone(), Rights::ReadWrite)),
        kind(constant.slice(1..)?.write(0, b"w")),
        kind(client.lend(constant.clone(), Rights::Read)?.write(0, b"w")),
    ];
    assert_eq!(refused, [Some(ErrorKind::InvalidInput); 4]);
    client.post_write(&window.descriptor(), &constant, &all)?.wait(PATIENCE)?;
    client.send_buffer(&constant, PATIENCE)?;
    assert_eq!(server.receive(PATIENCE)?, TEXT);
    Ok(())
}

#[test]
fn a_transfer_keeps_its_buffer_and_its_result() -> photon::Result<()> {
    const LEN: usize = 32 << 20;
    let ((server, client), owner) = (pair(), Arc::new(()));
    let window = server.lend(vec![1; LEN], Rights::Read)?;
    let (remote, all) = (window.descriptor(), [piece(0, 0, LEN as u64)]);
    let mut bytes = vec![0; LEN];
    // SAFETY: moving the vector leaves its bytes where they are.
    let ours =
        unsafe { Buffer::from_raw_parts(bytes.as_mut_ptr(), LEN, true, (bytes, owner.clone())) };

    let cancelled = client.post_read(&remote, &ours, &all)?;
    cancelled.cancel();
    ours.write(0, &vec![2; LEN])?;
    // This follows whatever the peer still sends for the other.
    let done = client.post_read(&remote, &ours, &[piece(0, 0, 1)])?;
    done.wait(PATIENCE)?;
    done.cancel();
    assert!(contents(&ours)[1..].iter().all(|&byte| byte == 2));
    drop((ours, client));
    assert_eq!((done.test(), Arc::strong_count(&owner)), (Ok(true), 2));
    assert!(matches!(kind(cancelled.test()), Some(ErrorKind::Cancelled) | None));
    drop((cancelled, done));
    assert_eq!(Arc::strong_count(&owner), 1);
    Ok(())
}

#[test]
fn each_client_of_a_registered_buffer_reaches_only_its_slice() -> photon::Result<()> {
    let (whole, pairs) = (Buffer::from([0; 6]), [pair(), pair()]);
    whole.slice(4..)?.register()?;
    let lend = |index: usize| {
        pairs[index].0.lend(whole.slice(1 + 3 * index..)?.slice(..2)?, Rights::Write)
    };
    let windows = [lend(0)?, lend(1)?];
    pairs[0].1.write(&windows[0].descriptor(), 0, b"aa")?;
    pairs[1].1.write(&windows[1].descriptor(), 0, b"bb")?;
    assert_eq!(
        kind(pairs[1].1.write(&windows[0].descriptor(), 0, b"no")),
        Some(ErrorKind::Refused)
    );
    assert_eq!(contents(&whole), b"\0aa\0bb");
    Ok(())
}

#[test]
fn descriptors_show_clients_messages_transfers_and_a_close() -> photon::Result<()> {
    let listener = Listener::bind(HOST, 0, &EndpointOptions::new())?;
    assert!(!is_readable(listener.fd()?, None));
    let client = Endpoint::connect(HOST, listener.port(), &EndpointOptions::new(), PATIENCE)?;
    assert!(is_readable(listener.fd()?, PATIENCE));
    let server = listener.accept(Some(Duration::ZERO))?;
    assert_eq!(kind(client.fd(Interest::empty())), Some(ErrorKind::InvalidInput));

    let fd = client.fd(Interest::RECEIVE | Interest::TRANSFER)?;
    let window = server.lend(*b"x", Rights::Read)?;
    let transfer = client.post_read(&window.descriptor(), &[0].into(), &[piece(0, 0, 1)])?;
    assert!(is_readable(fd, PATIENCE) && transfer.test()? && !is_readable(fd, None));
    server.send(b"", PATIENCE)?;
    assert!(is_readable(fd, PATIENCE));
    assert!(client.receive(Some(Duration::ZERO))?.is_empty() && !is_readable(fd, None));
    client.close()?;
    listener.close();
    assert!(is_readable(fd, None) && is_readable(listener.fd()?, None));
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
