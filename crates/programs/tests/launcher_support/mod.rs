//! Running `photon-run` under a deadline, on pipes or on a terminal.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use std::{mem, ptr};

use parking_lot::Mutex;
use rustix::process::{self, Pid, Signal};
use rustix::pty::{self, OpenptFlags};

/// The program under test.
pub const LAUNCHER: &str = env!("CARGO_BIN_EXE_photon-run");

const DEADLINE: Duration = Duration::from_secs(20);

/// Waits for `condition`, and fails the test at the deadline.
#[track_caller]
pub fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < DEADLINE, "timed out waiting for {what}");
        thread::sleep(Duration::from_millis(5));
    }
}

/// The state letter of process `pid`, if it exists.
pub fn state(pid: &str) -> Option<char> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    stat.rsplit_once(") ")?.1.chars().next()
}

/// The command for a job whose ranks are the shell `script`.
pub fn job(size: u32, script: &str) -> Command {
    let mut command = Command::new(LAUNCHER);
    command.args(["-n", &size.to_string(), "sh", "-c", script]);
    command
}

/// The command for a bash `script` in which `$0` is the launcher.
pub fn shell(script: &str) -> Command {
    let mut command = Command::new("bash");
    command.args(["-c", script, LAUNCHER]);
    command
}

/// Runs `command` to its end.
pub fn run(command: &mut Command) -> Outcome {
    Running::start(command).finish()
}

/// Starts `command` with no signal ignored or blocked, however the tests were started. `nohup` and a
/// shell's `&` ignore some, and a script cannot trap those.
fn spawn(command: &mut Command) -> Child {
    let reset = || {
        // SAFETY: a zeroed set is empty, and no handler is installed.
        unsafe {
            for signal in 1..libc::SIGRTMIN() {
                libc::signal(signal, libc::SIG_DFL);
            }
            libc::sigprocmask(libc::SIG_SETMASK, &mem::zeroed(), ptr::null_mut());
        }
        Ok(())
    };
    // SAFETY: `reset` only makes system calls. If `SIGCHLD` stayed ignored here, no child would
    // leave a status.
    unsafe {
        libc::signal(libc::SIGCHLD, libc::SIG_DFL);
        command.pre_exec(reset).spawn().unwrap()
    }
}

/// How a run ended.
#[derive(Debug)]
pub struct Outcome {
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Outcome {
    /// The lines of standard output, in an order that does not depend on timing.
    pub fn sorted_lines(&self) -> Vec<&str> {
        let mut lines: Vec<_> = self.stdout.lines().collect();
        lines.sort_unstable();
        lines
    }

    /// Checks the status, and that standard error has these `words`.
    #[track_caller]
    pub fn expect(&self, status: i32, words: &str) -> &Self {
        assert_eq!(self.status, Some(status), "{}", self.stderr);
        assert!(self.stderr.contains(words), "{}", self.stderr);
        self
    }
}

/// Everything that has come from a stream so far.
struct Capture {
    bytes: Arc<Mutex<Vec<u8>>>,
    reader: JoinHandle<()>,
}

impl Capture {
    fn new(mut stream: impl Read + Send + 'static) -> Self {
        let bytes = Arc::new(Mutex::new(Vec::new()));
        let shared = Arc::clone(&bytes);
        let reader = thread::spawn(move || {
            let mut buffer = [0; 4096];
            while let Ok(length @ 1..) = stream.read(&mut buffer) {
                shared.lock().extend(&buffer[..length]);
            }
        });
        Self { bytes, reader }
    }

    fn text(&self) -> String {
        String::from_utf8_lossy(&self.bytes.lock()).into_owned()
    }

    fn whole_text(&self) -> String {
        eventually("the end of the output", || self.reader.is_finished());
        self.text()
    }
}

/// A process that leads its own group, which is killed if the test fails first.
pub struct Running {
    child: Child,
    stdin: Box<dyn Write>,
    stdout: Capture,
    stderr: Capture,
}

impl Running {
    /// Starts `command` on pipes.
    pub fn start(command: &mut Command) -> Self {
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = spawn(command.process_group(0));
        Self {
            stdin: Box::new(child.stdin.take().unwrap()),
            stdout: Capture::new(child.stdout.take().unwrap()),
            stderr: Capture::new(child.stderr.take().unwrap()),
            child,
        }
    }

    /// Starts `command` in the foreground of a new terminal, whose screen counts as `stdout`.
    pub fn on_terminal(mut command: Command) -> Self {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let keyboard = File::from(pty::openpt(flags).unwrap());
        pty::unlockpt(&keyboard).unwrap();
        let terminal = || pty::ioctl_tiocgptpeer(&keyboard, flags).unwrap();
        command.stdin(terminal()).stdout(terminal()).stderr(terminal());
        let take_control = || {
            process::setsid()?;
            Ok(process::ioctl_tiocsctty(rustix::stdio::stdin())?)
        };
        // SAFETY: `take_control` only makes system calls.
        unsafe { command.pre_exec(take_control) };
        Self {
            child: spawn(&mut command),
            stdout: Capture::new(keyboard.try_clone().unwrap()),
            stderr: Capture::new(std::io::empty()),
            stdin: Box::new(keyboard),
        }
    }

    /// Waits until standard output has `words` at least `times`, and gives all of it.
    #[track_caller]
    pub fn await_output(&self, words: &str, times: usize) -> String {
        eventually(words, || self.stdout.text().matches(words).count() >= times);
        self.stdout.text()
    }

    /// Writes to its standard input.
    pub fn type_in(&mut self, text: &str) {
        self.stdin.write_all(text.as_bytes()).unwrap();
    }

    /// Signals its whole process group, as a shell's `kill %1` does.
    pub fn signal(&self, signal: Signal) {
        process::kill_process_group(Pid::from_child(&self.child), signal).unwrap();
    }

    /// Does `meanwhile` while it, and no other process, is stopped.
    pub fn while_stopped(&mut self, meanwhile: impl FnOnce(&mut Self)) {
        let pid = Pid::from_child(&self.child);
        process::kill_process(pid, Signal::STOP).unwrap();
        eventually("the launcher to stop", || state(&self.pid()) == Some('T'));
        meanwhile(self);
        process::kill_process(pid, Signal::CONT).unwrap();
    }

    /// Its process id.
    pub fn pid(&self) -> String {
        self.child.id().to_string()
    }

    /// Waits for its end.
    pub fn finish(mut self) -> Outcome {
        eventually("the launcher's exit", || self.child.try_wait().unwrap().is_some());
        Outcome {
            status: self.child.wait().unwrap().code(),
            stdout: self.stdout.whole_text(),
            stderr: self.stderr.whole_text(),
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if let Ok(None) = self.child.try_wait() {
            self.signal(Signal::KILL);
            let _ = self.child.wait();
        }
    }
}
