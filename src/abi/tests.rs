//! A panic in any layer below a C call gives an error, and never a second post.

use std::ffi::CStr;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;

use super::boundary::last_error;
use super::completion::photon_put_with_completion;
use super::process::JOB;
use super::types::{PHOTON_ERROR, PHOTON_OK, photon_buffer_priv_t, photon_buffer_t, photon_cid};
use crate::error::{Error, Fault};
use crate::job::{Job, Queues};
use crate::memory::Remote;
use crate::rma::Client;
use crate::settings::TransportKind;
use crate::sys::bytes::Source;
use crate::testing::Arena;
use crate::testing::panics::{self, Layer};
use crate::testing::ranks;
use crate::transport::in_memory::Pipe;
use crate::transport::{AnyChannel, Capabilities, Channel, Frame, Header};

/// Puts 8 bytes to rank 1 through the C entry point.
fn put(from: Arena, to: Arena, id: u64) -> i32 {
    let [mut from, mut to] = [from, to].map(|memory| {
        let Remote { address, key } = memory.remote(0);
        let priv_ = photon_buffer_priv_t { key0: key.id, key1: key.token };
        photon_buffer_t { addr: address as usize, size: 8, priv_ }
    });
    let id = photon_cid { value: id, size: 0 };
    // SAFETY: both descriptors name registered memory that is never freed.
    unsafe { photon_put_with_completion(1, 8, &raw mut from, &raw mut to, id, id, 0) }
}

fn await_fault(job: &Job, peer: u32) -> Fault {
    loop {
        job.poll();
        match job.check_status(peer) {
            Err(Error::Peer { fault, .. }) => return fault,
            _ => thread::yield_now(),
        }
    }
}

fn check_panic_in(layer: Layer) {
    let all = ranks::start(2, TransportKind::Tcp);
    let [(ours, from), (theirs, to)] = &all[..] else { unreachable!() };
    let [near, far] = Pipe::pair(1 << 10, 16).map(AnyChannel::new);
    assert!(ours.worker().lock(1).attach(near) && theirs.worker().lock(0).attach(far));
    JOB.open(ours.clone());

    panics::arm(layer);
    assert_eq!(put(*from, *to, 1), PHOTON_ERROR, "{layer:?}");
    assert!(!panics::is_armed(), "the put has not come by {layer:?}");
    // SAFETY: the text is terminated, and stays until this thread's next failure.
    let text = unsafe { CStr::from_ptr(last_error()) }.to_string_lossy();
    assert!(text.ends_with(&Error::Panicked.to_string()), "{text}");

    // Only a panic under the peer's lock leaves anything in doubt.
    let expected: &[u64] = if layer == Layer::Abi {
        assert_eq!(put(*from, *to, 2), PHOTON_OK);
        ours.worker().lock(1).hang_up(Fault::Left);
        &[1, 2]
    } else {
        assert_eq!(await_fault(ours, 1), Fault::Internal);
        assert_eq!(put(*from, *to, 2), PHOTON_ERROR);
        &[1]
    };
    assert_eq!(await_fault(theirs, 0), Fault::Died);
    let events = std::iter::from_fn(|| theirs.probe(None, Queues { local: false, remote: true }));
    assert_eq!(Vec::from_iter(events.map(|it| it.completion.into_plain().unwrap())), expected);
    JOB.close(Job::interrupt_waits);
    all.iter().for_each(|(job, _)| job.worker().stop());
}

/// One test has them all, since a process has only one job that the C calls can see.
#[test]
fn a_panic_in_a_put_gives_an_error_and_never_a_second_post() {
    let layers = [Layer::Abi, Layer::Job, Layer::Rma, Layer::Transport];
    ranks::on_threads(1, move |_| layers.map(check_panic_in));
}

/// A channel that carries nothing. It arms the progress thread that polls it, and then says so.
struct Arming(Arc<AtomicBool>);

impl Channel for Arming {
    fn capabilities(&self) -> Capabilities {
        Capabilities::frames_only(c"arming", 64)
    }

    fn send(&mut self, _: Header, _: Source<'_>) -> bool {
        false
    }

    fn receive(&mut self) -> Result<Option<Frame<'_>>, Fault> {
        if crate::sys::thread::is_ours() && !self.0.swap(true, SeqCst) {
            panics::arm(Layer::Wireup);
        }
        Ok(None)
    }

    fn advance(&mut self) {}

    fn is_busy(&self) -> bool {
        true
    }
}

#[test]
fn a_panic_in_wire_up_fails_every_operation_and_leaves_no_call_waiting() {
    ranks::on_threads(1, |_| {
        let (all, is_armed) = (ranks::start(3, TransportKind::Tcp), Arc::<AtomicBool>::default());
        let (job, memory) = &all[0];
        assert!(job.worker().lock(1).attach(AnyChannel::new(Arming(is_armed.clone()))));
        while !is_armed.load(SeqCst) {
            thread::yield_now();
        }
        // The first stays in its backlog, and the second makes the progress thread dial.
        let send = |peer| job.send_message(peer, memory.part(0, 8).as_source());
        for (peer, request) in [1, 2].map(|peer| (peer, send(peer).unwrap())) {
            let failure = Error::Peer { peer, fault: Fault::Internal };
            assert_eq!(job.wait_request(request), Err(failure));
            assert_eq!(send(peer).err(), Some(failure));
        }
        assert!(all[2].0.peek_message(None).is_none());
        all.iter().for_each(|(job, _)| job.worker().stop());
    });
}
