//! The thread that carries the ranks' output to ours.

use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::thread::{self, JoinHandle};
use std::time::Instant;

use rustix::io::Errno;
use rustix::stdio::{stderr, stdout};

use crate::output::{Author, Sink, Source};
use crate::wait;

/// As much as a pipe holds.
const READ_BYTES: usize = 64 * 1024;

const LAUNCHER: Author = Author::MAX;

/// The ranks' streams, each tied to the sink that it goes to.
pub struct Relay {
    /// Standard output, then standard error if that is another file.
    sinks: Vec<Sink>,
    /// Each with the index of its sink.
    sources: Vec<(Source, usize)>,
}

impl Relay {
    /// A relay with no ranks yet.
    pub fn new() -> Self {
        let identity = |file| rustix::fs::fstat(file).map(|stat| (stat.st_dev, stat.st_ino));
        let mut sinks = vec![Sink::new(stdout())];
        // Where ours are one file, so are a rank's, which keeps the order of what it writes.
        if identity(stdout()) != identity(stderr()) {
            sinks.push(Sink::new(stderr()));
        }
        let sources = Vec::new();
        Self { sinks, sources }
    }

    /// How many descriptors each rank costs.
    pub fn channels_per_rank(&self) -> u64 {
        self.sinks.len() as u64
    }

    /// Standard output and standard error for one more rank.
    pub fn connect(&mut self) -> io::Result<(OwnedFd, OwnedFd)> {
        let output = self.add_source(0)?;
        let errors = match self.sinks.len() {
            1 => output.try_clone()?,
            _ => self.add_source(1)?,
        };
        Ok((output, errors))
    }

    /// Starts relaying.
    pub fn spawn(self) -> io::Result<RunningRelay> {
        let (control, far_end) = UnixStream::pair()?;
        let thread = thread::Builder::new().spawn(move || self.run(far_end))?;
        Ok(RunningRelay { control, thread })
    }

    fn add_source(&mut self, sink: usize) -> io::Result<OwnedFd> {
        let (source, ranks_end) = self.sinks[sink].open_source(self.sources.len())?;
        self.sources.push((source, sink));
        Ok(ranks_end)
    }

    fn run(mut self, mut control: UnixStream) -> io::Result<()> {
        let mut buffer = vec![0; READ_BYTES];
        let mut is_job_over = false;
        loop {
            let due = self.sources.iter().filter_map(|(source, _)| source.due());
            let (ready, is_told) = self.wait(&control, due.min());
            // This goes by what the streams hold, as one that was passed on may never be closed.
            if is_job_over && !ready.contains(&true) {
                break;
            }
            is_job_over = is_told;
            self.serve(&ready, &mut buffer);
        }
        for (source, sink) in &mut self.sources {
            source.flush(&mut self.sinks[*sink]);
        }
        let mut last_words = Vec::new();
        control.read_to_end(&mut last_words)?;
        if let Some(errors) = self.sinks.last_mut() {
            errors.write(LAUNCHER, &last_words);
        }
        // A reader that has had enough, like `head`, is no failure of ours.
        let mut errors = self.sinks.iter().filter_map(Sink::error);
        let error = errors.find(|&error| error != Errno::PIPE);
        error.map_or(Ok(()), |error| Err(error.into()))
    }

    /// Says which sources have input, and whether `control` has.
    fn wait(&self, control: &UnixStream, deadline: Option<Instant>) -> (Vec<bool>, bool) {
        let inputs = self.sources.iter().map(|(source, _)| source.as_fd());
        let mut ready = wait::for_input(inputs.chain([control.as_fd()]), deadline);
        let is_told = ready.pop() == Some(true);
        (ready, is_told)
    }

    fn serve(&mut self, ready: &[bool], buffer: &mut [u8]) {
        // Time that we then spend on a slow reader must not count against a rank's line.
        let now = Instant::now();
        let mut ready = ready.iter();
        self.sources.retain_mut(|(source, sink)| {
            let sink = &mut self.sinks[*sink];
            if ready.next() == Some(&true) {
                return source.pump(sink, buffer);
            }
            if source.due().is_some_and(|due| due <= now) {
                source.flush(sink);
            }
            true
        });
        // Closing its stream gives a rank the `SIGPIPE` that it would have had without us.
        self.sources.retain(|&(_, sink)| self.sinks[sink].error().is_none());
    }
}

/// The relay's thread. As a descriptor, it has input once the thread has finished.
pub struct RunningRelay {
    control: UnixStream,
    thread: JoinHandle<io::Result<()>>,
}

impl RunningRelay {
    /// Asks it to write what is left, then `last_words` on standard error, and to finish.
    pub fn finish_with(&self, last_words: Option<String>) {
        // These fail only if the thread is gone, which `join` reports.
        let _ = (&self.control).write_all(last_words.unwrap_or_default().as_bytes());
        let _ = self.control.shutdown(Shutdown::Write);
    }

    /// Waits for it to finish, and says whether the output could be written.
    pub fn join(self) -> io::Result<()> {
        let outcome = self.thread.join();
        outcome.unwrap_or_else(|_| Err(io::Error::other("its thread panicked")))
    }
}

impl AsFd for RunningRelay {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.control.as_fd()
    }
}
