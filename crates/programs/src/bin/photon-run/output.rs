//! Merging the ranks' output without mixing their lines.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{self, OptionalActions, OutputModes};

use crate::wait;

/// How long an unfinished line is held, when a person is watching and when not.
const HOLD_FOR_TERMINAL: Duration = Duration::from_millis(100);
const HOLD: Duration = Duration::from_secs(1);

/// C's `stdout` writes to a pipe in blocks of this size, wherever its lines end.
const STDIO_BLOCK: usize = 4096;

/// How long a line that such a block has cut is held. It is no prompt, and the rest may be slow.
const HOLD_AFTER_BLOCK: Duration = Duration::from_secs(30);

/// The longest unfinished line that is held.
const LONGEST_HELD: usize = 1 << 20;

/// Tells the writers to one [`Sink`] apart.
pub type Author = usize;

/// The launcher's standard output or standard error.
pub struct Sink {
    file: BorrowedFd<'static>,
    is_terminal: bool,
    /// Who wrote last, if that left a line unfinished.
    mid_line: Option<Author>,
    error: Option<Errno>,
}

impl Sink {
    /// Writes to `file`.
    pub fn new(file: BorrowedFd<'static>) -> Self {
        Self { file, is_terminal: termios::isatty(file), mid_line: None, error: None }
    }

    /// Why nothing more can be written, if so.
    pub fn error(&self) -> Option<Errno> {
        self.error
    }

    /// Writes `bytes`, on a new line if another author's is unfinished.
    pub fn write(&mut self, author: Author, bytes: &[u8]) {
        let Some(&last) = bytes.last() else { return };
        if self.mid_line.is_some_and(|other| other != author) {
            self.write_all(b"\n");
        }
        self.write_all(bytes);
        self.mid_line = (last != b'\n').then_some(author);
    }

    fn write_all(&mut self, mut bytes: &[u8]) {
        while !bytes.is_empty() && self.error.is_none() {
            match rustix::io::write(self.file, bytes) {
                Ok(written) => bytes = &bytes[written..],
                Err(Errno::AGAIN | Errno::INTR) => wait::for_room(self.file),
                Err(errno) => self.error = Some(errno),
            }
        }
    }

    /// A new source for this sink, and the end of it that a rank writes to.
    pub fn open_source(&self, author: Author) -> io::Result<(Source, OwnedFd)> {
        // With a terminal of its own, a C program writes each line at once, as it would alone.
        let terminal = self.is_terminal.then(|| self.open_terminal().ok());
        let (input, ranks_end) = match terminal.flatten() {
            Some(ends) => ends,
            None => io::pipe().map(|(read, write)| (read.into(), write.into()))?,
        };
        rustix::io::ioctl_fionbio(&input, true)?;
        let source = Source { input, author, held: Vec::new(), due: None };
        Ok((source, ranks_end))
    }

    fn open_terminal(&self) -> io::Result<(OwnedFd, OwnedFd)> {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let ours = pty::openpt(flags)?;
        pty::unlockpt(&ours)?;
        let theirs = pty::ioctl_tiocgptpeer(&ours, flags)?;
        // The real terminal translates line ends, so this one must not.
        let mut modes = termios::tcgetattr(&theirs)?;
        modes.output_modes.remove(OutputModes::OPOST);
        termios::tcsetattr(&theirs, OptionalActions::Now, &modes)?;
        termios::tcsetwinsize(&theirs, termios::tcgetwinsize(self.file)?)?;
        Ok((ours, theirs))
    }
}

/// One stream of one rank.
pub struct Source {
    input: OwnedFd,
    author: Author,
    /// The start of a line.
    held: Vec<u8>,
    due: Option<Instant>,
}

impl Source {
    /// When the unfinished line is to be written as it is.
    pub fn due(&self) -> Option<Instant> {
        self.due
    }

    /// Reads once and writes the lines that this completes. False at the end of the stream.
    pub fn pump(&mut self, sink: &mut Sink, buffer: &mut [u8]) -> bool {
        let fresh = match rustix::io::read(&self.input, &mut *buffer) {
            Err(Errno::AGAIN | Errno::INTR) => return true,
            // A terminal tells of its end with an error.
            Ok(0) | Err(_) => {
                self.flush(sink);
                return false;
            }
            Ok(length) => &buffer[..length],
        };
        let last_line_end = fresh.iter().rposition(|&byte| byte == b'\n');
        let (lines, rest) = fresh.split_at(last_line_end.map_or(0, |at| at + 1));
        if !lines.is_empty() {
            self.held.extend(lines);
            self.flush(sink);
        }
        self.held.extend(rest);
        if self.held.len() > LONGEST_HELD {
            self.flush(sink);
        } else if !rest.is_empty() {
            let due = Instant::now() + hold_time(sink, fresh.len());
            self.due = Some(self.due.map_or(due, |earlier| earlier.min(due)));
        }
        true
    }

    /// Writes what is held.
    pub fn flush(&mut self, sink: &mut Sink) {
        sink.write(self.author, &self.held);
        self.held.clear();
        self.due = None;
    }
}

impl AsFd for Source {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.input.as_fd()
    }
}

fn hold_time(sink: &Sink, bytes_read: usize) -> Duration {
    if sink.is_terminal {
        HOLD_FOR_TERMINAL
    } else if bytes_read.is_multiple_of(STDIO_BLOCK) {
        HOLD_AFTER_BLOCK
    } else {
        HOLD
    }
}
