//! All that a worker keeps for one peer: its link, its client's session, and how it is connected.

use std::ffi::CStr;
use std::mem;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::wakeup::{Request, Wakeup};
use super::{Counters, Handler, Link, Operation, Status};
use crate::PeerId;
use crate::error::{Error, Fault};
use crate::sys::{heap, thread};
use crate::transport::{AnyChannel, Capabilities, Signal};

/// What a client keeps for one peer.
pub trait Session: Handler + Send + Sized + 'static {
    /// Whether [`push_due`](Self::push_due) may have something to do.
    fn has_due(&self) -> bool;

    /// Gives `link` the operations that its reports have made due, such as the return of credits. A
    /// handler cannot post those itself. Says whether there was memory for them.
    fn push_due(&mut self, link: &mut Link<Self::Token>) -> bool;

    /// The connection has ended with `fault`, or could not be made. It must
    /// [disconnect](Link::disconnect) the link. Says whether the peer is lost for good.
    fn disconnect(&mut self, link: &mut Link<Self::Token>, fault: Fault) -> bool;

    /// The peer has said goodbye. Says whether the connection is to end now, or with its socket.
    fn ends_at_goodbye(&self) -> bool;

    /// What other threads can see of it without the lock: its own status, and how many operations
    /// its program has yet to be told the end of. The worker keeps polling a peer with any status
    /// but [`Status::UNCONFIRMED`].
    fn summary(&self) -> (Status, u32);

    /// Runs whenever its peer's lock is about to be released, but for a brief use.
    #[inline(always)]
    fn before_unlock(&self) {}

    /// Turns [`Link::advances`] into a number that changes whenever its operations move.
    fn advances(&self, of_link: u64) -> u64;

    /// Adds its own counts to those `of_link`.
    fn complete_counters(&self, of_link: Counters) -> Counters;

    /// Gives back the memory of a past burst, but for room for `keep` of each thing.
    fn trim(&mut self, keep: usize);
}

#[derive(Clone, Copy)]
enum State {
    Unopened,
    Opening,
    Open,
    /// The peer has gone, and the last of its frames are waiting for memory.
    Ending(Fault),
    /// Unless the peer [is lost](Connection::is_lost), it can be reopened.
    Ended(Fault),
}

/// How lively a peer has been, and so which of the worker's sets it is in.
#[derive(Default)]
pub(super) struct Activity {
    /// The number of whole rounds since anything happened, or since the channel was unwatched.
    pub idle_rounds: u32,
    pub unwatched_changes: u64,
    /// Implies the three below.
    pub is_watched: bool,
    pub is_active: bool,
    pub has_live: bool,
    pub is_unconfirmed: bool,
}

/// Since when the operations to a peer have stood still.
struct Stall {
    advances: u64,
    since: Instant,
    is_reported: bool,
}

/// One peer's state, which is used under its lock.
pub struct Connection<S: Session> {
    /// The peer.
    pub peer: PeerId,
    /// The protocol.
    pub link: Link<S::Token>,
    /// The client's part.
    pub session: S,
    /// Something has happened under the lock as it is held now, which a waiting thread may want.
    pub has_changed: bool,
    state: State,
    is_lost: bool,
    pub(super) activity: Activity,
    stall: Option<Stall>,
    /// How the channel failed here, and its path, while another is being made.
    interruption: Option<(Fault, Option<String>)>,
    signal: Arc<Signal>,
    wakeup: Arc<Wakeup>,
}

impl<S: Session> Connection<S> {
    #[inline(always)]
    pub(super) fn new(peer: PeerId, session: S, signal: Arc<Signal>, wakeup: Arc<Wakeup>) -> Self {
        let (has_changed, is_lost, activity, stall, interruption) = Default::default();
        Self {
            peer,
            link: Link::default(),
            session,
            has_changed,
            state: State::Unopened,
            is_lost,
            activity,
            stall,
            interruption,
            signal,
            wakeup,
        }
    }

    /// Makes it serve a new peer, whose connection is being made.
    pub fn reuse(&mut self, session: S) {
        debug_assert!(!self.link.is_connected());
        (self.link, self.session, self.state) = (Link::default(), session, State::Opening);
        (self.is_lost, self.stall) = Default::default();
    }

    /// The error of an operation that has failed with `fault`.
    pub fn error(&self, fault: impl Into<Fault>) -> Error {
        match fault.into() {
            Fault::Exhausted => Error::OutOfMemory,
            fault => Error::Peer { peer: self.peer, fault },
        }
    }

    /// Why the connection has ended, unless it has been reopened since.
    #[inline(always)]
    pub fn failure(&self) -> Option<Fault> {
        if let State::Ended(fault) = self.state { Some(fault) } else { None }
    }

    /// Whether it has ended, and no other will follow it.
    pub fn is_lost(&self) -> bool {
        self.is_lost
    }

    /// Fails if the peer is gone for good. Any other failure of its connection is forgotten, so that
    /// the next use connects afresh.
    #[inline(always)]
    pub fn reopen(&mut self) -> Result<(), Error> {
        match self.failure() {
            Some(fault) if self.is_lost => return Err(Error::Peer { peer: self.peer, fault }),
            Some(_) => self.state = State::Unopened,
            None => {}
        }
        Ok(())
    }

    /// Asks for a channel if there is none, and gives the name of its transport if there is.
    pub fn open(&mut self) -> Result<Option<&'static CStr>, Error> {
        match self.state {
            State::Unopened if heap::is_short() => return Err(Error::OutOfMemory),
            State::Unopened => {
                self.state = State::Opening;
                self.wakeup.request(Request::Connect(self.peer));
            }
            State::Ended(fault) => return Err(Error::Peer { peer: self.peer, fault }),
            State::Opening | State::Open | State::Ending(_) => {}
        }
        Ok(self.link.transport())
    }

    /// See [`Link::post`]. It connects if need be.
    #[inline]
    pub fn post(&mut self, operation: Operation<'_>, token: S::Token) -> Result<(), Error> {
        if !matches!(self.state, State::Open) {
            self.open()?;
        }
        self.has_changed = true;
        self.link.post(operation, token, &mut self.session).map_err(|fault| self.error(fault))?;
        self.note_post();
        if self.link.has_backlog() || self.session.has_due() {
            self.drive();
        }
        Ok(())
    }

    /// A program's post to an adapter counts as polling. Each completion would otherwise wake the
    /// progress thread, in the way of the next post.
    #[inline(always)]
    pub fn note_post(&mut self) {
        if self.link.has_work_in_adapter() && !self.wakeup.is_polled() && !thread::is_ours() {
            self.wakeup.set_polled(true);
        }
    }

    /// A program that only posts must still take in the acknowledgements that make room.
    #[inline(never)]
    fn drive(&mut self) {
        if self.link.has_backlog() {
            self.poll();
        } else {
            self.send_due();
        }
    }

    /// Starts what a change to the session has made due, and what has been pushed to the link.
    #[inline(never)]
    pub fn send_due(&mut self) {
        self.has_changed = true;
        while self.failure().is_none() {
            let had_memory = self.session.push_due(&mut self.link);
            let has_moved = self.link.send_queued(&mut self.session, true);
            if !((had_memory || has_moved) && self.session.has_due()) {
                break;
            }
        }
    }

    /// Polls the link, and says whether anything moved.
    #[inline(never)]
    pub fn poll(&mut self) -> bool {
        self.poll_until(|_| false)
    }

    /// [`poll`](Self::poll) that may stop once the session has `enough`.
    #[inline(always)]
    pub fn poll_until(&mut self, enough: impl Fn(&S) -> bool) -> bool {
        let polled = match self.signal.is_poisoned() {
            false => self.link.poll(self.signal.take(), &mut self.session, enough),
            true => Err(Fault::Internal),
        };
        let is_usual = matches!(self.state, State::Open)
            && !(self.session.has_due() | self.link.is_starved() | self.link.has_peer_left());
        let has_moved = match polled {
            Ok(has_moved) if is_usual => has_moved,
            _ => self.follow_poll(polled),
        };
        self.has_changed |= has_moved;
        has_moved
    }

    #[inline(never)]
    fn follow_poll(&mut self, polled: Result<bool, Fault>) -> bool {
        if let State::Ending(fault) = self.state
            && !self.link.is_starved()
        {
            self.detach(fault);
            return true;
        }
        let is_over = self.link.has_peer_left() && self.session.ends_at_goodbye();
        match polled {
            Ok(has_moved) if !is_over => {
                if self.link.is_starved() {
                    self.wakeup.note_starved();
                }
                let (had_changed, before) = (self.has_changed, self.link.frames_sent());
                self.send_due();
                self.has_changed = had_changed;
                has_moved || self.link.frames_sent() > before
            }
            Err(fault @ Fault::Adapter(_))
                if self.link.can_resume() && !self.link.has_peer_left() =>
            {
                self.interruption = Some((fault, self.link.channel().path()));
                self.link.suspend();
                self.wakeup.request(Request::Replace(self.peer));
                true
            }
            _ => {
                // The peer may be waiting for the acknowledgement of its goodbye.
                if polled.is_ok() {
                    let _ = self.link.poll(false, &mut self.session, |_| false);
                }
                self.hang_up(polled.err().unwrap_or(Fault::Left));
                true
            }
        }
    }

    /// Whether the channel is watched, so that a change needs no more than [`Worker::try_briefly`](super::Worker::try_briefly)
    /// does. If so, it stays watched for a while.
    #[inline(always)]
    pub fn keep_watched(&mut self) -> bool {
        self.activity.idle_rounds = 0;
        self.activity.is_watched
    }

    /// Whether polls visit it, and count its live operations.
    #[inline(always)]
    pub fn is_active(&self) -> bool {
        self.activity.is_active
    }

    /// Takes in the puts and ids that come next, if the link has nothing else to do, and gives its
    /// status. Once the session has `enough`, it may stop.
    #[inline(always)]
    pub fn try_receive(&mut self, enough: impl Fn(&S) -> bool) -> Option<Status> {
        let is_quiet = !self.link.status().intersects(Status::BUSY | Status::UNFINISHED);
        if !(is_quiet && self.activity.is_watched) || self.signal.is_poisoned() {
            return None;
        }
        if self.link.poll_for_simple_frames(self.signal.take(), &mut self.session, enough) {
            self.activity.idle_rounds = 0;
        }
        Some(self.link.status())
    }

    /// Starts using `channel`, unless the peer is lost or has one already. Says whether it does.
    pub fn attach(&mut self, channel: AnyChannel) -> bool {
        if self.reopen().is_err() {
            self.wakeup.request(Request::HangUp(self.peer, 0));
        }
        let is_wanted = !self.is_lost && !self.link.is_connected();
        if is_wanted {
            self.state = State::Open;
            self.link.connect(channel);
            // The peer may have used its end already.
            self.signal.raise();
            self.send_due();
        }
        is_wanted
    }

    /// Drops the channel, which is to be replaced, and says how many of the peer's frames have been
    /// applied. It gives nothing while one of them is waiting for memory.
    pub fn suspend(&mut self) -> Option<u64> {
        if self.link.can_resume() && !self.link.is_suspended() {
            // The peer may have counted on those that have reached our adapter, and be about to exit.
            if let Err(fault) = self.take_last_frames() {
                self.interruption = Some((fault, self.link.channel().path()));
            }
            self.has_changed = true;
            if !self.link.suspend() {
                return None;
            }
        }
        Some(self.link.frames_applied())
    }

    /// Goes on over a new `channel`, to a peer that has `applied` so many of our frames. If it was
    /// at this end that the old one failed, it gives the fault and the path.
    pub fn resume(&mut self, channel: AnyChannel, applied: u64) -> Option<(Fault, Option<String>)> {
        if !self.link.is_suspended() {
            // The old one failed at the other end before it was known to work at this.
            self.attach(channel);
        } else if let Err(fault) = self.link.resume(channel, applied, &mut self.session) {
            self.hang_up(fault);
        } else {
            self.activity.is_watched = false;
            self.signal.raise();
            self.send_due();
        }
        self.interruption.take()
    }

    /// Applies the frames that have arrived, and gives the channel's fault if it has one.
    fn take_last_frames(&mut self) -> Result<(), Fault> {
        let mut has_moved = self.link.is_connected() && !self.signal.is_poisoned();
        // A peer that has closed its socket and goes on writing must not keep us here.
        let most = self.link.frames_applied() + 2 * u64::from(Capabilities::LARGEST_WINDOW);
        while has_moved && self.link.frames_applied() < most {
            has_moved = self.link.poll(true, &mut self.session, |_| false)?;
        }
        Ok(())
    }

    /// Takes in what the peer had sent, and ends the connection.
    pub fn detach(&mut self, fault: Fault) {
        let polled = self.take_last_frames();
        if self.link.is_starved()
            && (fault.is_final() || self.session.ends_at_goodbye())
            && fault != Fault::Internal
        {
            return (self.state, self.has_changed) = (State::Ending(fault), true);
        }
        self.end(match polled {
            // If the adapter has failed for good, that is why the peer hung up.
            Err(failure @ Fault::Adapter(_)) if !self.link.can_resume() => failure,
            _ => fault,
        });
    }

    /// Ends the connection, and has the peer told so.
    pub fn hang_up(&mut self, fault: Fault) {
        self.wakeup.request(Request::HangUp(self.peer, self.link.frames_accepted()));
        self.end(fault);
    }

    #[cold]
    fn end(&mut self, fault: Fault) {
        let is_poisoned = self.signal.take_poison();
        if self.is_lost || (self.failure().is_some() && !fault.is_final()) {
            return;
        }
        let fault = match fault {
            _ if is_poisoned => Fault::Internal,
            // What is still in the channel is lost, whatever the peer has said.
            _ if self.link.is_starved() => Fault::Exhausted,
            // The channel fails in one way or another when the peer goes.
            _ if self.link.has_peer_left() && fault != Fault::Internal => Fault::Left,
            _ => fault,
        };
        (self.state, self.has_changed, self.activity.is_watched) =
            (State::Ended(fault), true, false);
        self.interruption = None;
        self.is_lost = self.session.disconnect(&mut self.link, fault);
    }

    /// For how long its operations have been seen not to move, if it has any.
    pub fn stalled_for(&mut self) -> Option<Duration> {
        let advances = self.session.advances(self.link.advances());
        let earlier = self.stall.take().filter(|stall| stall.advances == advances);
        self.stall =
            (self.link.status() | self.session.summary().0).contains(Status::UNFINISHED).then(
                || earlier.unwrap_or(Stall { advances, since: Instant::now(), is_reported: false }),
            );
        self.stall.as_ref().map(|stall| stall.since.elapsed())
    }

    /// What [`stalled_for`](Self::stalled_for) would say if it has found them stalled before.
    pub fn known_stall(&self) -> Option<Duration> {
        let advances = self.session.advances(self.link.advances());
        let is_unfinished =
            (self.link.status() | self.session.summary().0).contains(Status::UNFINISHED);
        let stall = self.stall.as_ref().filter(|stall| is_unfinished && stall.advances == advances);
        stall.map(|stall| stall.since.elapsed())
    }

    /// Says whether they have not moved for `timeout`, and says so only once.
    pub fn has_just_stalled(&mut self, timeout: Duration) -> bool {
        self.stalled_for().is_some_and(|time| time >= timeout)
            && self.stall.as_mut().is_some_and(|stall| !mem::replace(&mut stall.is_reported, true))
    }

    /// See [`Link::is_drained`].
    pub fn drain(&mut self) -> bool {
        // What it sends to find out must be polled for.
        self.has_changed = true;
        self.link.is_drained()
    }

    /// Has [`stalled_for`](Self::stalled_for) count from now on.
    pub fn restart_stall_clock(&mut self) {
        self.stall = None;
    }
}
