//! From a greeting to a link: both ends try verbs if both offer it, and otherwise keep the socket.
//!
//! Each sends the description of its half, which is empty if it has none. If both have one, each
//! then sends a byte that says whether the path works.

use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::time::Duration;

use rustix::event::PollFlags;
use zerocopy::{FromBytes, IntoBytes};

use super::Error;
use super::carrier::Carrier;
use super::deadline::Deadline;
use super::devices::open_solo;
use super::greeting::Card;
use super::messages::Terms;
use super::options::Options;
use super::over_tcp::OverTcp;
use super::over_verbs::OverVerbs;
use crate::error::{Fault, OsError, SetupError};
use crate::log::Level;
use crate::settings::Settings;
use crate::sys::stream::Stream;
use crate::sys::tcp::wait_for;
use crate::transport::Transport;
use crate::transport::rdma::{Solo, SoloHalf};

/// How long a path through the adapters gets to show that it works, if TCP would do.
const TRIAL: Duration = Duration::from_secs(3);

/// A socket on which each step waits, until a deadline.
pub struct Meeting {
    pub socket: Arc<Stream>,
    pub deadline: Deadline,
}

/// What an endpoint is made of.
pub struct Established {
    pub meeting: Meeting,
    pub carrier: Box<dyn Carrier>,
    pub adapter: Option<Arc<dyn Transport>>,
    pub terms: Terms,
}

pub fn failure_of(error: io::Error) -> Error {
    match error.kind() {
        ErrorKind::TimedOut => Error::TimedOut("the other end to answer"),
        ErrorKind::UnexpectedEof => SetupError::new("it hung up").into(),
        _ => error.into(),
    }
}

impl Meeting {
    /// All that is said here fits a new socket's buffer.
    pub fn say(&self, bytes: &[u8]) -> Result<(), Error> {
        match self.socket.send(bytes).map_err(failure_of)? {
            sent if sent == bytes.len() => Ok(()),
            _ => Err(SetupError::new(OsError(libc::ENOBUFS)).into()),
        }
    }

    pub fn hear<T: FromBytes + IntoBytes>(&self) -> Result<T, Error> {
        let mut heard = T::new_zeroed();
        self.fill(heard.as_mut_bytes()).map(|()| heard)
    }

    fn fill(&self, mut rest: &mut [u8]) -> Result<(), Error> {
        while !rest.is_empty() {
            match self.socket.receive(rest) {
                Ok(len) => rest = &mut rest[len..],
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    wait_for(&self.socket, PollFlags::IN, self.deadline.0).map_err(failure_of)?;
                }
                Err(error) => return Err(failure_of(error)),
            }
        }
        Ok(())
    }

    /// Runs `make` again while it lacks descriptors, memory or threads, until the deadline or until
    /// the socket has ended.
    pub fn outlast_shortage<T>(&self, mut make: impl FnMut() -> io::Result<T>) -> io::Result<T> {
        const PAUSE: Duration = Duration::from_millis(20);
        loop {
            let made = make();
            let cause = made.as_ref().err().and_then(io::Error::raw_os_error);
            if !cause.is_some_and(|cause| OsError(cause).is_shortage())
                || self.deadline.has_passed()
                || wait_for(&self.socket, PollFlags::HUP, self.deadline.at_most(PAUSE).0).is_ok()
            {
                return made;
            }
        }
    }

    /// Makes the link that the two cards come to.
    pub fn establish(
        self,
        [ours, theirs]: [Card; 2],
        dialed: bool,
        (options, settings): (&Options, &Settings),
    ) -> Result<Established, Error> {
        let terms = Terms {
            send_depth: options.send_depth,
            our_limit: ours.limit(),
            their_limit: theirs.limit(),
            largest_message: options.largest_message.min(theirs.largest_message.get()),
            reads: options.reads.min(theirs.reads).max(1),
        };
        self.socket.watch_for_silence(settings.timeout)?;
        let has_tcp = ours.offers_tcp != 0 && theirs.offers_tcp != 0;
        let mut why = SetupError::new("one end has no RDMA device, or does not allow it");
        if ours.offers_verbs != 0 && theirs.offers_verbs != 0 {
            let left = self.deadline.left();
            let trial = if has_tcp { TRIAL.min(left / 2) } else { left };
            let adapter = open_solo(settings, self.socket.hosts()?.0, terms.reads);
            match self.try_verbs(adapter.and_then(|it| SoloHalf::new(it, dialed, trial)))? {
                Ok(link) => {
                    let adapter = Some(link.transport());
                    let carrier = Box::new(OverVerbs::new(link, self.socket.clone()));
                    return Ok(Established { meeting: self, carrier, adapter, terms });
                }
                Err(failure) => why = failure,
            }
            if has_tcp {
                let peer = self.socket.peer()?;
                options.logger.say(Level::Warn, format_args!("{peer}: verbs does not work: {why}"));
            }
        }
        if !has_tcp {
            let rule = "PHOTON_TRANSPORT at one end rules out tcp, and verbs does not work";
            return Err(SetupError(format!("{rule}: {why}")).into());
        }
        let carrier = Box::new(OverTcp::new(self.socket.clone(), settings.timeout)?);
        Ok(Established { meeting: self, carrier, adapter: None, terms })
    }

    /// After an inner error both ends know that verbs is off, and the socket is still good.
    fn try_verbs(
        &self,
        half: Result<SoloHalf, SetupError>,
    ) -> Result<Result<Solo, SetupError>, Error> {
        let ours = half.as_ref().map_or(&[][..], SoloHalf::description);
        let len = u8::try_from(ours.len()).expect("a description is short");
        self.say(&[&[len], ours].concat())?;
        let mut theirs = vec![0; self.hear::<u8>()?.into()];
        self.fill(&mut theirs)?;
        let half = match half {
            Ok(_) if theirs.is_empty() => {
                return Ok(Err(SetupError::new("it fails at the other end")));
            }
            Ok(half) => half,
            Err(why) => return Ok(Err(why)),
        };
        let mut verdict = None;
        let link = half.connect(&theirs, || self.pause(&mut verdict));
        self.say(&[link.is_ok().into()])?;
        Ok(match (link, verdict.map_or_else(|| self.hear(), Ok)?) {
            (Ok(_), 0) => Err(SetupError::new("it fails at the other end")),
            (link, _) => link,
        })
    }

    /// Naps, and notes the other end's verdict on the path if that comes.
    fn pause(&self, verdict: &mut Option<u8>) -> Result<(), Fault> {
        std::thread::sleep(Duration::from_micros(500));
        // Once the other end is content, what follows on the socket may be its end.
        if verdict.is_none() {
            let mut byte = [0];
            match self.socket.receive(&mut byte) {
                Ok(_) => *verdict = Some(byte[0]),
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                Err(error) => return Err(error.into()),
            }
        }
        match *verdict {
            Some(0) => Err(Fault::Adapter("the other end has given up")),
            _ if self.deadline.has_passed() => Err(Fault::Connect(OsError(libc::ETIMEDOUT))),
            _ => Ok(()),
        }
    }
}
