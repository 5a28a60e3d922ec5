//! PMI-1's messages: lines of `name=value` words, of which the first is `cmd`.

use std::io::{self, ErrorKind};
use std::str::FromStr;
use std::time::{Duration, Instant};

use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::net::{RecvFlags, recv};

use crate::bootstrap::within;
use crate::error::SetupError;
use crate::sys::blocking::{send_all, wait_for};
use crate::sys::fd::Fd;

/// Several times what any launcher sends.
const LONGEST_LINE: usize = 4096;

/// How much of a reply an error quotes.
const LONGEST_QUOTE: usize = 100;

/// A connection to the launcher. MPI may share it, so its blocking mode is left alone.
pub struct Wire {
    socket: Fd,
    unread: Vec<u8>,
    /// The time allowed for each line.
    pub timeout: Duration,
}

impl Wire {
    pub fn new(socket: Fd, timeout: Duration) -> Self {
        Self { socket, unread: Vec::new(), timeout }
    }

    /// Sends `request`, and waits for a successful reply with the command `answer`.
    pub fn ask(&mut self, request: &str, answer: &str) -> Result<Reply, SetupError> {
        let line = format!("cmd={request}\n");
        let sent = send_all(&self.socket, line.as_bytes(), Instant::now() + self.timeout);
        sent.map_err(|error| self.explain(answer, &error))?;
        self.expect(answer)
    }

    /// Waits for a successful reply with the command `answer`.
    pub fn expect(&mut self, answer: &str) -> Result<Reply, SetupError> {
        let reply = Reply(self.receive().map_err(|error| self.explain(answer, &error))?);
        match (reply.word("cmd"), reply.word("rc")) {
            (command, _) if command != Some(answer) => {
                Err(reply.complain(&format!("does not answer with {answer}")))
            }
            (_, None | Some("0")) => Ok(reply),
            _ => Err(reply.complain("reports a failure")),
        }
    }

    fn receive(&mut self) -> io::Result<String> {
        let deadline = Instant::now() + self.timeout;
        let mut buffer = [0; 1024];
        loop {
            if let Some(end) = self.unread.iter().position(|&byte| byte == b'\n') {
                let line = String::from_utf8_lossy(&self.unread[..end]).into_owned();
                self.unread.drain(..=end);
                return Ok(line);
            }
            if self.unread.len() > LONGEST_LINE {
                return Err(io::Error::other("its line has no end"));
            }
            match recv(&self.socket, &mut buffer, RecvFlags::DONTWAIT) {
                Ok((0, _)) => return Err(ErrorKind::UnexpectedEof.into()),
                Ok((len, _)) => self.unread.extend(&buffer[..len]),
                Err(Errno::AGAIN | Errno::INTR) => wait_for(&self.socket, PollFlags::IN, deadline)?,
                Err(errno) => return Err(errno.into()),
            }
        }
    }

    fn explain(&self, answer: &str, error: &io::Error) -> SetupError {
        SetupError(match error.kind() {
            ErrorKind::TimedOut => {
                format!("the launcher sent no {answer} {}", within(self.timeout))
            }
            ErrorKind::UnexpectedEof | ErrorKind::BrokenPipe | ErrorKind::ConnectionReset => {
                "the launcher has closed its PMI connection: the job is ending, or MPI_Finalize or \
                 an earlier program has used it up"
                    .into()
            }
            _ => format!("cannot get {answer} from the launcher: {error}"),
        })
    }
}

/// A line from the launcher.
pub struct Reply(String);

impl Reply {
    fn word(&self, name: &str) -> Option<&str> {
        let mut words = self.0.split_ascii_whitespace();
        words.find_map(|word| word.strip_prefix(name)?.strip_prefix('='))
    }

    /// The value of the word `name`.
    pub fn get<T: FromStr>(&self, name: &str) -> Result<T, SetupError> {
        let value = self.word(name).and_then(|text| text.parse().ok());
        value.ok_or_else(|| self.complain(&format!("gives no valid {name}")))
    }

    /// An error that says what the launcher does, and quotes it.
    pub fn complain(&self, fault: &str) -> SetupError {
        let quote: String = self.0.chars().take(LONGEST_QUOTE).collect();
        SetupError(format!("the launcher {fault}: {quote:?}"))
    }
}
