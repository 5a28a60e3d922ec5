//! Who drives a connection: a caller that is waiting anyway, or else the endpoint's own thread.
//!
//! One caller at a time sleeps on the descriptors, and the others on a condition. While any is
//! there, the thread's descriptors are muted, so that news wakes only somebody who wants it.

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use arrayvec::ArrayVec;
use rustix::event::{PollFd, PollFlags};

use super::carrier::Need;
use super::connection::Connection;
use super::deadline::Deadline;
use super::exit::LockNote;
use super::setup::Meeting;
use crate::sys::lock::{Guard, Lock};
use crate::sys::poller::{Bell, Poller};
use crate::sys::sleepers::Sleepers;
use crate::sys::stream::Stream;
use crate::sys::tcp::wait_for_any;
use crate::sys::thread;
use crate::transport::Transport;

/// A caller that has what it came for leaves the rest to the thread after so many advances.
const PARTING_ADVANCES: usize = 3;

/// The thread looks so long for more of a stream, and a caller for its answer, before sleeping.
const LINGER: Duration = Duration::from_micros(50);

/// How long a sleep for [`Need::Time`] lasts.
pub const NAP: Duration = Duration::from_millis(5);

struct State {
    connection: Connection,
    /// The callers that are driving, or waiting for one that is.
    callers: usize,
    /// What the caller that sleeps on the descriptors waits for.
    sleeper: Option<Need>,
    /// What wakes the thread.
    standby: Option<Need>,
}

pub struct Shifts {
    state: Lock<State>,
    changed: Sleepers,
    socket: Arc<Stream>,
    adapter: Option<Arc<dyn Transport>>,
    /// Wakes the caller that sleeps on the descriptors.
    bell: Bell,
    /// The thread sleeps on this. Muting does not hide the socket's end from it.
    standby: Poller,
}

impl Shifts {
    pub fn new(
        connection: Connection,
        meeting: &Meeting,
        adapter: Option<Arc<dyn Transport>>,
    ) -> io::Result<Self> {
        let (socket, standby) = (meeting.socket.clone(), meeting.outlast_shortage(Poller::new)?);
        let bell = meeting.outlast_shortage(Bell::new)?;
        standby.add(&socket, 0)?;
        adapter.iter().try_for_each(|adapter| standby.add(adapter.alarm(), 0))?;
        let state = State { connection, callers: 0, sleeper: None, standby: Some(Need::News) };
        let (state, changed) = (Lock::new(state), Sleepers::default());
        Ok(Self { state, changed, socket, adapter, bell, standby })
    }

    /// Has `act` use the connection, and sets going whatever that has queued.
    pub fn with<T>(&self, act: impl FnOnce(&mut Connection) -> T) -> T {
        let _note = LockNote::using(self);
        let state = &mut self.state.lock();
        let result = act(&mut state.connection);
        self.leave(state);
        result
    }

    /// Drives the connection until `attempt` gives something. It gets two tries whatever the time.
    pub fn wait<T>(
        &self,
        deadline: Deadline,
        mut attempt: impl FnMut(&mut Connection) -> Option<T>,
    ) -> Option<T> {
        let _note = LockNote::using(self);
        let state = &mut self.state.lock();
        let mut outcome = attempt(&mut state.connection);
        if outcome.is_none() {
            state.callers += 1;
            self.set_standby(state, None);
            let mut moved_at = Instant::now();
            loop {
                let is_quiet = self.advance(state, &mut moved_at);
                outcome = attempt(&mut state.connection);
                if outcome.is_some() || deadline.has_passed() {
                    break;
                }
                match is_quiet {
                    true => self.sleep(state, deadline),
                    false => Guard::bump(state),
                }
            }
            state.callers -= 1;
        }
        self.leave(state);
        outcome
    }

    /// One turn of the thread's work: drives the connection, and sleeps until there may be more to
    /// do or until `deadline`. Says whether the connection still lasts.
    pub fn serve(&self, deadline: Deadline) -> bool {
        let (mut state, mut moved_at) = (self.state.lock(), Instant::now());
        while state.callers == 0
            && moved_at < deadline.0
            && !self.advance(&mut state, &mut moved_at)
        {
            Guard::bump(&mut state);
        }
        let need = self.leave(&mut state);
        if state.connection.fault().is_some() {
            return false;
        }
        drop(state);
        if need == Need::Time {
            thread::sleep(NAP);
        } else if let Err(error) = self.standby.wait(Some(deadline.left()), drop) {
            self.with(|connection| connection.end(error.into()));
        }
        true
    }

    /// Says whether nothing has moved for long enough to sleep.
    fn advance(&self, state: &mut State, moved_at: &mut Instant) -> bool {
        let moved = state.connection.advance();
        if moved {
            self.announce(state);
            *moved_at = Instant::now();
        }
        !moved && (state.sleeper.is_some() || moved_at.elapsed() > LINGER)
    }

    fn announce(&self, state: &State) {
        self.changed.wake();
        if state.sleeper.is_some() {
            self.bell.ring();
        }
    }

    fn sleep(&self, state: &mut Guard<'_, State>, deadline: Deadline) {
        // The last attempt may have queued something.
        if state.connection.advance() {
            return self.announce(state);
        }
        let need = state.connection.rest();
        match state.sleeper {
            _ if need == Need::Poll => {}
            _ if need == Need::Time => {
                let drowsy = self.changed.join();
                unlocked(state, || drowsy.sleep(deadline.left().min(NAP)));
            }
            Some(theirs) => {
                if theirs != need {
                    self.bell.ring();
                }
                let drowsy = self.changed.join();
                unlocked(state, || drowsy.sleep(deadline.left()));
            }
            None => {
                state.sleeper = Some(need);
                let slept = unlocked(state, || self.await_descriptors(need, deadline));
                state.sleeper = None;
                slept.unwrap_or_else(|error| _ = state.connection.end(error.into()));
            }
        }
    }

    fn await_descriptors(&self, need: Need, deadline: Deadline) -> io::Result<()> {
        let room = if need == Need::Room { PollFlags::OUT } else { PollFlags::empty() };
        let mut watched = ArrayVec::<_, 3>::new();
        watched.push(PollFd::new(&self.bell, PollFlags::IN));
        watched.push(PollFd::new(&self.socket, PollFlags::IN | room));
        let alarm = self.adapter.as_ref().map(|adapter| adapter.alarm());
        watched.extend(alarm.map(|alarm| PollFd::from_borrowed_fd(alarm, PollFlags::IN)));
        wait_for_any(&mut watched, deadline.0)?;
        if !watched[0].revents().is_empty() {
            self.bell.silence();
        }
        Ok(())
    }

    /// Leaves the connection in somebody's hands, and gives what it needs.
    fn leave(&self, state: &mut State) -> Need {
        let connection = &mut state.connection;
        let is_quiet = (0..PARTING_ADVANCES).any(|_| !connection.advance());
        let need = if is_quiet { connection.rest() } else { Need::Poll };
        self.set_standby(state, (state.callers == 0).then_some(need));
        if state.connection.fault().is_some() {
            self.socket.hang_up();
        }
        self.announce(state);
        need
    }

    /// A poll is asked for by waiting for room, which the socket has or will get.
    fn set_standby(&self, state: &mut State, need: Option<Need>) {
        let before = std::mem::replace(&mut state.standby, need);
        // Neither call can fail for a descriptor that is in the set.
        let set = |source, wants_room: Option<bool>| match wants_room {
            Some(wants_room) => _ = self.standby.want_writable(source, 0, wants_room),
            None => _ = self.standby.mute(source, 0),
        };
        if before != need {
            set(self.socket.as_fd(), need.map(|need| need != Need::News));
        }
        if let Some(adapter) = self.adapter.as_ref().filter(|_| before.is_some() != need.is_some())
        {
            set(adapter.alarm(), need.map(|_| false));
        }
    }
}

/// Sleeps without the lock.
fn unlocked<T>(state: &mut Guard<'_, State>, sleep: impl FnOnce() -> T) -> T {
    Guard::unlocked(state, || {
        let _note = LockNote::released();
        sleep()
    })
}
