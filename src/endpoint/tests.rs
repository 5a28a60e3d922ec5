//! A client and a server in one process, each with a context of its own.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use super::{Context, Endpoint, Error, Listener, Options};
use crate::error::{Fault, Refusal};
use crate::memory::Permission;
use crate::testing::panics::{self, Layer};
use crate::testing::ranks::{DEADLINE, on_threads};
use crate::testing::{Arena, pattern};
use crate::transport::Local;

const WAIT: Option<Duration> = Some(DEADLINE);

/// Gives `body` a client and its server.
fn with_pair(body: impl Fn(Endpoint, Endpoint) + Send + Sync + 'static) {
    on_threads(1, move |_| {
        let (context, host) = (|| Context::new().map(Arc::new), "127.0.0.1");
        let options = Options { receive_depth: 2, send_depth: 2, ..Options::default() };
        let listener = Listener::open(context().unwrap(), Some(host), 0, options.clone()).unwrap();
        let client = Endpoint::connect(context, (host, listener.port()), options, WAIT).unwrap();
        let server = listener.accept(WAIT).unwrap();
        listener.close();
        body(client, server);
    });
}

fn receive(endpoint: &Endpoint) -> Result<Vec<u8>, Error> {
    let mut bytes = vec![0; 100_000];
    let len = endpoint.receive((&mut bytes[..]).into(), WAIT)?;
    bytes.truncate(len);
    Ok(bytes)
}

#[test]
fn the_messages_of_several_threads_arrive_whole_and_outlast_the_close() {
    const SIZES: [usize; 5] = [1, 32, 33, 5000, 70_000];
    with_pair(|client, server| {
        let message = |thread: u8, number: usize| vec![thread; SIZES[number % SIZES.len()]];
        let send = |thread| {
            (0..20)
                .for_each(|number| client.send(message(thread, number)[..].into(), WAIT).unwrap())
        };
        thread::scope(|scope| {
            scope.spawn(|| {
                thread::scope(|scope| (0..3).for_each(|it| _ = scope.spawn(move || send(it))));
                client.close().unwrap();
            });
            let mut counts = [0; 3];
            for _ in 0..60 {
                let bytes = receive(&server).unwrap();
                let count = &mut counts[usize::from(bytes[0])];
                assert!(bytes == message(bytes[0], *count));
                *count += 1;
            }
            assert_eq!(receive(&server), Err(Error::Ended(Fault::Left)));
        });
    });
}

#[test]
fn a_window_allows_only_its_rights_and_only_until_it_is_revoked() {
    const LEN: usize = 100_000;
    with_pair(|client, server| {
        let (ours, theirs) = (Arena::new(2 * LEN), Arena::new(LEN));
        ours.write(0, &pattern(1, LEN));
        let lend = |read, write| server.lend(theirs.part(0, LEN), Permission { read, write });
        let (readable, writable) = (lend(true, false).unwrap(), lend(false, true).unwrap());
        let (put, get) =
            (Local::Put(ours.part(0, LEN).as_source()), Local::Get(ours.part(LEN, LEN)));
        assert_eq!(client.transfer(put, readable, 0), Err(Error::Refused(Refusal::Protected)));
        assert_eq!(client.transfer(get, writable, 0), Err(Error::Refused(Refusal::Protected)));
        client.transfer(put, writable, 0).unwrap();
        client.transfer(get, readable, 0).unwrap();
        assert!(ours.read(LEN, LEN) == pattern(1, LEN));

        // A peer can claim any length, so the owner must check for itself.
        let longer = super::Window { length: LEN as u32 + 1, ..writable };
        assert_eq!(client.transfer(put, longer, 1), Err(Error::Refused(Refusal::OutOfRange)));
        server.revoke(writable).unwrap();
        let shifted = client.transfer(put.part(1, 8), writable, 0);
        assert_eq!(shifted, Err(Error::Refused(Refusal::StaleKey)));
        assert!(theirs.read(0, LEN) == pattern(1, LEN));
    });
}

#[test]
fn an_access_that_meets_a_close_finds_the_connection_ended() {
    // The longer one goes as pieces.
    const LENS: [usize; 2] = [8, 2 << 20];
    with_pair(|client, server| {
        let (ours, theirs) = (Arena::new(LENS[1]), Arena::new(LENS[1]));
        let window = server.lend(theirs.part(0, LENS[1]), Permission { read: true, write: true });
        let window = window.unwrap();
        // This is a close whose goodbye has yet to arrive.
        server.lock().session.is_closing = true;
        for part in LENS.map(|len| ours.part(0, len)) {
            for local in [Local::Get(part), Local::Put(part.as_source())] {
                assert_eq!(client.transfer(local, window, 0), Err(Error::Ended(Fault::Left)));
            }
        }
        server.lock().session.is_closing = false;
        server.close().unwrap();
    });
}

#[test]
fn a_panic_during_a_send_ends_the_connection_and_never_sends_twice() {
    for layer in [Layer::Endpoint, Layer::Rma] {
        with_pair(move |client, server| {
            let send = |byte| client.send([byte][..].into(), WAIT);
            panics::arm(layer);
            assert!(std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| send(1))).is_err());
            client.await_end(WAIT).unwrap();
            assert_eq!(send(2), Err(Error::Ended(Fault::Internal)));
            let received = Vec::from_iter(std::iter::from_fn(|| receive(&server).ok()));
            assert!(received.is_empty() || received == [[1]], "{received:?}");
            assert!(matches!(receive(&server), Err(Error::Ended(_))));
        });
    }
}
