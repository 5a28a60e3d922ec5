//! A listener's thread, which greets callers. One that has proved nothing costs only its socket,
//! and holds up nobody.

use std::collections::VecDeque;
use std::fmt::Display;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use arrayvec::ArrayVec;
use rustix::event::{PollFd, PollFlags};
use zerocopy::IntoBytes;

use super::backlog::Backlog;
use super::deadline::Deadline;
use super::devices::Offer;
use super::greeting::{Card, Hello, Preamble};
use super::setup::{Meeting, failure_of};
use super::{Endpoint, Error, Options};
use crate::error::{OsError, SetupError};
use crate::log::Level;
use crate::secret::Nonce;
use crate::settings::Settings;
use crate::sys::lock::wait_until;
use crate::sys::stream::{Listener, Stream};
use crate::sys::tcp::wait_for_any;
use crate::sys::{random, thread};

/// With so many callers that have yet to prove themselves, a new one displaces the oldest.
const MOST_CALLERS: usize = 128;

/// A caller cannot be displaced at first, and is dropped in the end.
const GRACE: Duration = Duration::from_secs(1);
const LONGEST_STAY: Duration = Duration::from_secs(10);

/// How long the doors stay shut after an error, such as a lack of descriptors.
const RESPITE: Duration = Duration::from_millis(100);

/// What a listener shares with its threads.
pub struct House {
    pub options: Options,
    pub settings: Settings,
    pub offer: Offer,
    pub backlog: Backlog,
}

impl House {
    /// Anybody can cause this, so it is no warning.
    fn turn_away(&self, peer: SocketAddr, why: impl Display) {
        self.options.logger.say(Level::Info, format_args!("{peer}: turned away: {why}"));
    }

    fn conclude(&self, socket: &Arc<Stream>, peer: SocketAddr, endpoint: Result<Endpoint, Error>) {
        self.backlog.arrive(socket, endpoint.map_err(|why| self.turn_away(peer, why)).ok());
    }
}

struct Caller {
    meeting: Meeting,
    peer: SocketAddr,
    challenge: Nonce,
    said: ArrayVec<u8, { size_of::<Hello>() }>,
    grace: Deadline,
}

impl Caller {
    fn greet(socket: Stream, timeout: Duration) -> Result<Self, Error> {
        let (peer, challenge) = (socket.peer()?, random::bytes()?);
        let deadline = Deadline::after(Some(timeout.min(LONGEST_STAY)));
        let meeting = Meeting { socket: Arc::new(socket), deadline };
        meeting.say(&[Preamble::OURS.as_bytes(), &challenge].concat())?;
        Ok(Self {
            meeting,
            peer,
            challenge,
            said: ArrayVec::new(),
            grace: Deadline::after(Some(GRACE)),
        })
    }

    /// Our card and the caller's, once it has been admitted.
    fn listen(&mut self, house: &House) -> Result<Option<[Card; 2]>, Error> {
        let mut buffer = [0; size_of::<Hello>()];
        match self.meeting.socket.receive(&mut buffer[self.said.len()..]) {
            Ok(len) => self.said.extend(buffer[self.said.len()..][..len].iter().copied()),
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            Err(error) => return Err(failure_of(error)),
        }
        let Some(hello) = Hello::parse(&self.said).map_err(SetupError)? else {
            let is_late = self.meeting.deadline.has_passed();
            return if is_late { Err(Error::TimedOut("its greeting")) } else { Ok(None) };
        };
        let ours = Card::new(&house.options, house.offer, random::bytes()?);
        let (welcome, is_admitted) = hello.answer(ours, &house.options, &self.challenge);
        self.meeting.say(welcome.as_bytes())?;
        let stranger = || SetupError::new("its secret is not ours").into();
        is_admitted.then_some(Some([ours, hello.card])).ok_or_else(stranger)
    }
}

pub struct Lobby<'a> {
    house: &'a Arc<House>,
    /// Each thread that is trying verbs with a client has a share.
    trials: Arc<()>,
    doors: Vec<Listener>,
    /// Oldest first.
    callers: VecDeque<Caller>,
    respite: Option<Deadline>,
}

impl Lobby<'_> {
    /// Serves until the backlog is closed, and the last trial has ended.
    pub fn serve(house: &Arc<House>, doors: Vec<Listener>) {
        let (mut trials, callers) = (Arc::new(()), VecDeque::new());
        let mut lobby = Lobby { house, trials: trials.clone(), doors, callers, respite: None };
        while !house.backlog.is_closed() {
            if let Err(error) = lobby.attend() {
                lobby.pause(error);
                std::thread::sleep(RESPITE);
            }
        }
        drop(lobby);
        wait_until(|| Arc::get_mut(&mut trials).is_some());
    }

    /// When a new caller may come in, if that does not depend on the backlog.
    fn opening_time(&self) -> Option<Deadline> {
        let oldest = self.callers.front().filter(|_| self.callers.len() >= MOST_CALLERS);
        oldest.map(|oldest| oldest.grace).max(self.respite).filter(|time| !time.has_passed())
    }

    fn is_open(&self) -> bool {
        self.opening_time().is_none() && self.house.backlog.has_room()
    }

    fn attend(&mut self) -> io::Result<()> {
        let (opening_time, bell) = (self.opening_time(), &self.house.backlog.bell);
        let is_open = opening_time.is_none() && self.house.backlog.has_room();
        let sockets = self.callers.iter().map(|it| PollFd::new(&it.meeting.socket, PollFlags::IN));
        let doors = self.doors.iter().filter(|_| is_open).map(|it| PollFd::new(it, PollFlags::IN));
        let mut watched =
            Vec::from_iter(sockets.chain(doors).chain([PollFd::new(bell, PollFlags::IN)]));
        let due =
            self.callers.front().map(|it| it.meeting.deadline).into_iter().chain(opening_time);
        wait_for_any(&mut watched, due.min().unwrap_or(Deadline::after(None)).0)?;
        bell.silence();

        let has_spoken = Vec::from_iter(watched.iter().map(|it| !it.revents().is_empty()));
        for (mut caller, has_spoken) in
            std::mem::take(&mut self.callers).into_iter().zip(has_spoken)
        {
            let is_due = has_spoken || caller.meeting.deadline.has_passed();
            match if is_due { caller.listen(self.house) } else { Ok(None) } {
                Ok(None) => self.callers.push_back(caller),
                Ok(Some(cards)) => self.admit(caller, cards),
                Err(why) => self.house.turn_away(caller.peer, why),
            }
        }
        (0..self.doors.len()).for_each(|door| self.let_one_in(door));
        Ok(())
    }

    fn let_one_in(&mut self, door: usize) {
        match self.is_open().then(|| self.doors[door].accept()) {
            Some(Ok(socket)) => {
                self.respite = None;
                // One that is gone already has no name to report.
                self.callers.extend(Caller::greet(socket, self.house.settings.timeout));
                for oldest in self.callers.drain(..self.callers.len().saturating_sub(MOST_CALLERS))
                {
                    self.house.turn_away(oldest.peer, "it is silent, and others are waiting");
                }
            }
            Some(Err(error)) if error.kind() != ErrorKind::WouldBlock => self.pause(error),
            _ => {}
        }
    }

    fn pause(&mut self, error: io::Error) {
        if self.respite.replace(Deadline::after(Some(RESPITE))).is_none() {
            let (logger, error) = (&self.house.options.logger, OsError::from(error));
            logger.say(Level::Warn, format_args!("clients must wait: {error}"));
        }
    }

    fn admit(&self, Caller { mut meeting, peer, .. }: Caller, cards: [Card; 2]) {
        let (house, socket) = (self.house, meeting.socket.clone());
        meeting.deadline = Deadline::after(Some(house.settings.timeout));
        house.backlog.expect(&socket);
        let connect = move |house: Arc<House>| {
            let (House { options, settings, .. }, socket) = (&*house, meeting.socket.clone());
            let established = meeting.establish(cards, false, (options, settings));
            let start = |it| Endpoint::start(it, peer, settings.timeout, options.logger.clone());
            house.conclude(&socket, peer, established.and_then(start));
        };
        // Only a trial of verbs has to wait for the client.
        if cards.iter().any(|card| card.offers_verbs == 0) {
            return connect(house.clone());
        }
        let (shared, share) = (house.clone(), self.trials.clone());
        let trial = move || {
            connect(shared);
            drop(share);
        };
        if let Err(error) = thread::spawn(c"photon-trial", trial) {
            house.conclude(&socket, peer, Err(error.into()));
        }
    }
}
