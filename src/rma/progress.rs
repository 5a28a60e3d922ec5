//! The progress thread, which makes operations finish while the application is elsewhere.
//!
//! While the application polls, the thread stands by and only does housekeeping and wire-up. When
//! the application stops, the thread polls in its place, and then sleeps until a peer or a call wakes it.

use std::io;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Client;
use super::inspection::Inspector;
use super::wakeup::Request;
use super::worker::{DOORBELL, INSPECTOR};
use crate::error::{Fault, OsError};
use crate::sys::sync::GRACE;
use crate::sys::{heap, thread};
use crate::transport::{AnyChannel, Attention, PollSet, Signal, Transport};
use crate::wireup::{Authenticated, ListenerId, Notice, Plan, Subscriber, Wireup};
use crate::{PeerId, log};

/// How long the thread looks for more of a stream before it sleeps. It never yields instead: that
/// could give the processor away for a whole time slice while no doorbell can wake it.
const LINGER: Duration = Duration::from_micros(30);

/// How long a thread that has just woken gives the application to show that it is polling.
const PROBATION: Duration = Duration::from_micros(20);

/// How long it waits before it tries again to find memory for a frame.
const STARVED_PAUSE: Duration = Duration::from_millis(2);

/// Each look at an application that is polling takes its processor for some microseconds. So after
/// so many looks in a row, the pause between them doubles.
const QUICK_LOOKS: u32 = 16;

/// In a sandbox or an emulator a look takes far longer. So a pause is at least so many times what a
/// look has cost, up to a limit.
const PAUSE_PER_COST: u32 = 64;
const LONGEST_PAUSE: Duration = Duration::from_millis(8);

/// One round of housekeeping in so many also visits the peers that the application keeps busy.
const ROUNDS_PER_FULL_VISIT: u32 = 64;

/// Starts the thread of `client`'s worker. It takes no signals.
pub fn start_progress_thread<C: Client>(client: &Arc<C>) -> io::Result<()> {
    let shared = client.clone();
    let inspector = Inspector::open(&client.worker().poller, INSPECTOR)
        .inspect_err(|error| log!(Info, "photon-info --pid cannot see this process: {error}"))
        .ok();
    let thread = thread::spawn(c"photon", move || {
        let mut thread = ProgressThread {
            client: &*shared,
            inspector,
            tended: Instant::now(),
            rounds: 0,
            looks: 0,
            cheapest_look: None,
            next_review: None,
        };
        let mut outcome = Ok(Ok(()));
        shared.worker().transports.show_life_during(&mut || {
            outcome = panic::catch_unwind(AssertUnwindSafe(|| thread.run()));
        });
        if let Ok(Err(error)) = &outcome {
            log!(Error, "the progress thread cannot wait for events: {error}");
        }
        if !matches!(outcome, Ok(Ok(()))) {
            shared.worker().fail_everything(Fault::Internal);
        }
    })?;
    *client.worker().thread.lock() = Some(thread);
    Ok(())
}

/// Has `act` use the wire-up of `client`'s worker. No peer's lock may be held.
pub fn with_wireup<C: Client, T>(
    client: &C,
    act: impl FnOnce(&mut Wireup, &dyn Subscriber) -> T,
) -> T {
    let result = use_wireup(client, act);
    // There may be a new timer.
    client.worker().wakeup().interrupt();
    result
}

fn use_wireup<C: Client, T>(client: &C, act: impl FnOnce(&mut Wireup, &dyn Subscriber) -> T) -> T {
    let wireup = &mut *client.worker().wireup.lock();
    // These come first: a hang-up for an old channel must not hit the connection that replaces it.
    for request in client.worker().wakeup().take_requests() {
        match request {
            Request::Connect(peer) => client.dial(peer, wireup),
            Request::Replace(peer) => wireup.replace_channel(peer, &Subscription(client)),
            Request::HangUp(peer, applied) => wireup.hang_up(peer, applied),
        }
    }
    act(wireup, &Subscription(client))
}

/// What wire-up's reports do to a client's worker.
struct Subscription<'a, C>(&'a C);

impl<C: Client> Subscriber for Subscription<'_, C> {
    fn admit(&self, listener: ListenerId, caller: &Authenticated) -> Option<(PeerId, Plan)> {
        self.0.admit(listener, caller)
    }

    fn prepare(
        &self,
        peer: PeerId,
        transport: &Arc<dyn Transport>,
    ) -> Result<(Arc<Signal>, Option<Arc<PollSet>>), Fault> {
        if heap::is_short() {
            return Err(Fault::Connect(OsError(libc::ENOMEM)));
        }
        let worker = self.0.worker();
        let poll_set =
            worker.transports.prepare_for(&**transport, worker.capacity(), &worker.poller)?;
        let signal = worker.peer(peer).signal.clone();
        signal.take();
        worker.connecting.insert(peer);
        Ok((signal, poll_set))
    }

    fn connected(&self, peer: PeerId, channel: AnyChannel, is_local: bool) {
        let worker = self.0.worker();
        let mut connection = worker.lock(peer);
        if connection.attach(channel) {
            self.0.connected(&mut connection, is_local);
        }
        drop(connection);
        worker.connecting.remove_if(peer, || true);
    }

    fn suspend(&self, peer: PeerId) -> Option<u64> {
        let worker = self.0.worker();
        worker.transports.catch_up();
        worker.lock(peer).suspend()
    }

    fn resume(&self, peer: PeerId, channel: AnyChannel, is_local: bool, applied: u64) {
        let worker = self.0.worker();
        let now = channel.path().unwrap_or_default();
        let mut connection = worker.lock(peer);
        let failure = connection.resume(channel, applied);
        if let Some(transport) = connection.link.transport() {
            self.0.connected(&mut connection, is_local);
            self.0.notice(Notice::Replaced { peer, failure, transport, now });
        }
        drop(connection);
        worker.connecting.remove_if(peer, || true);
    }

    fn disconnected(&self, peer: PeerId, fault: Fault) {
        let worker = self.0.worker();
        // What the peer sent before it went may still be in a device's queue.
        worker.transports.catch_up();
        worker.lock(peer).detach(fault);
        worker.connecting.remove_if(peer, || true);
    }

    fn applied(&self, peer: PeerId, frames: u64) {
        self.0.worker().lock(peer).link.acknowledge(frames);
    }

    fn doorbell(&self, peer: PeerId) {
        self.0.worker().note_ready(peer);
    }

    fn notice(&self, notice: Notice) {
        self.0.notice(notice);
    }
}

struct ProgressThread<'a, C> {
    client: &'a C,
    inspector: Option<Inspector>,
    /// When the worker was last tended, or its channels unwatched.
    tended: Instant,
    rounds: u32,
    /// How many times in a row it has found the application polling.
    looks: u32,
    /// The least processor time that one of the quick looks has taken.
    cheapest_look: Option<Duration>,
    /// When to look again at what is waiting for peers, if anything is.
    next_review: Option<Instant>,
}

impl<C: Client> ProgressThread<'_, C> {
    fn run(&mut self) -> io::Result<()> {
        let (worker, wakeup) = (self.client.worker(), self.client.worker().wakeup());
        while !wakeup.is_stopping() {
            wakeup.set_asleep(false);
            // A long post or poll does our work too, and we would only hinder it.
            if wakeup.set_polled(false) || worker.is_being_driven() {
                self.stand_by()?;
            } else {
                self.looks = 0;
                if self.work()? {
                    self.sleep()?;
                }
            }
        }
        Ok(())
    }

    fn stand_by(&mut self) -> io::Result<()> {
        let worker = self.client.worker();
        worker.transports.set_attention(Attention::Application);
        self.looks = self.looks.saturating_add(1);
        let is_quick = self.looks <= QUICK_LOOKS;
        let fair = self.cheapest_look.unwrap_or_default() * PAUSE_PER_COST;
        let pause = fair.clamp(if is_quick { GRACE } else { 2 * GRACE }, LONGEST_PAUSE);
        let began = is_quick.then(thread::processor_time);
        let is_woken = self.wait(Some(pause))?;
        if let Some(cost) = began.filter(|_| !is_woken).map(|it| thread::processor_time() - it) {
            self.cheapest_look = Some(self.cheapest_look.map_or(cost, |least| least.min(cost)));
        }
        match is_woken {
            true if worker.wakeup().waiters.has_any() => _ = self.client.progress(),
            true => self.await_application(),
            false => {}
        }
        self.tend_if_due();
        Ok(())
    }

    /// Polls for as long as that achieves something. Says whether it is time to sleep.
    fn work(&mut self) -> io::Result<bool> {
        let (worker, wakeup) = (self.client.worker(), self.client.worker().wakeup());
        worker.transports.set_attention(Attention::Background);
        let (mut moves, mut moved_at) = (0_u64, Instant::now());
        while !wakeup.is_polled() && !wakeup.is_stopping() {
            if self.client.progress() {
                (moves, moved_at) = (moves + 1, Instant::now());
            } else if worker.crowding.is_crowded() || moves < 2 || moved_at.elapsed() > LINGER {
                return Ok(true);
            }
            if self.tend_if_due() {
                self.wait(Some(Duration::ZERO))?;
            }
        }
        Ok(false)
    }

    /// After a false result, only a peer or a new call can give the worker anything to do.
    fn poll_thoroughly(&self) -> bool {
        self.client.worker().poll_links(true) | self.client.advance(true)
    }

    /// Asks to be woken for any arrival, and sleeps if two looks find none.
    fn sleep(&mut self) -> io::Result<()> {
        let (worker, wakeup) = (self.client.worker(), self.client.worker().wakeup());
        wakeup.set_asleep(true);
        worker.unwatch_all();
        worker.transports.set_attention(Attention::Asleep);
        self.tended = Instant::now();
        if self.poll_thoroughly() {
            return self.wait(Some(Duration::ZERO)).map(drop);
        }
        // A sender that saw its channel still watched has published its frame by the end of this.
        while let Some(grace) = GRACE.checked_sub(self.tended.elapsed()) {
            if self.wait(Some(grace))? {
                return Ok(());
            }
        }
        if wakeup.is_polled() || self.poll_thoroughly() || worker.tend(true) {
            return Ok(());
        }
        self.wait(None)?;
        if wakeup.is_polled() {
            self.await_application();
        }
        Ok(())
    }

    /// A poll at some time during a sleep says little about the present. If the application shares
    /// our processor, it can only show that it is still polling while we keep off it.
    fn await_application(&self) {
        self.client.worker().wakeup().set_polled(false);
        self.client.progress();
        thread::sleep(PROBATION);
    }

    fn tend_if_due(&mut self) -> bool {
        let is_due = self.tended.elapsed() >= GRACE;
        if is_due {
            self.rounds = self.rounds.wrapping_add(1);
            self.client.worker().tend(self.rounds.is_multiple_of(ROUNDS_PER_FULL_VISIT));
            self.client.advance(false);
            self.tended = Instant::now();
        }
        is_due
    }

    fn review_if_due(&mut self) {
        let wakeup = self.client.worker().wakeup();
        if self.next_review.take_if(|at| *at <= Instant::now()).is_some() {
            wakeup.review(|| self.client.review());
        }
        if self.next_review.is_none() && wakeup.is_review_needed() {
            self.next_review = Some(Instant::now() + self.client.review_period());
        }
    }

    /// Sleeps for at most `timeout`, sees to the doorbells and sockets, and says whether any was ready.
    fn wait(&mut self, mut timeout: Option<Duration>) -> io::Result<bool> {
        let (client, worker) = (self.client, self.client.worker());
        self.review_if_due();
        client.run_deferred();
        let mut any = worker.wakeup().take_starved();
        if any {
            // The frame's channel stays ready, so its descriptor would not let us sleep.
            thread::sleep(STARVED_PAUSE);
            timeout = Some(Duration::ZERO);
        }
        let due = worker.wireup.lock().next_due();
        let until_due = due.into_iter().chain(self.next_review).min();
        let until_due = until_due.map(|at| at.saturating_duration_since(Instant::now()));
        worker.poller.wait(timeout.into_iter().chain(until_due).min(), |token| {
            any = true;
            match token {
                ..DOORBELL => worker.transports.clear_event_fd(token),
                DOORBELL => {
                    worker.wakeup().doorbell.clear();
                    use_wireup(client, |_, _| ());
                }
                INSPECTOR => self.inspector.iter().for_each(|it| it.answer(client)),
                socket => {
                    use_wireup(client, |wireup, subscriber| wireup.handle(socket, subscriber))
                }
            }
        })?;
        if let Some(now) = due.map(|_| Instant::now()).filter(|&now| Some(now) >= due) {
            use_wireup(client, |wireup, subscriber| wireup.handle_timers(now, subscriber));
            any = true;
        }
        Ok(any)
    }
}
