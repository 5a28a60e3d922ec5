//! Finding a running process's job and endpoints, and asking them how things stand.

use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, Instant};

use photon::internals::inspection::{DatagramSocket, INSPECTION_SOCKET, PAGE_LEN};
use photon::internals::{Context, SetupError, random_bytes};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, getuid};

/// How long a process has to answer one question, and how often the question is repeated meanwhile.
const PATIENCE: Duration = Duration::from_secs(5);
const REPEAT: Timespec = Timespec { tv_sec: 0, tv_nsec: 250_000_000 };

/// A process of our own user.
pub struct Process(Pid);

impl Process {
    /// The process that has this `id`, or a thread with it.
    pub fn find(id: Pid) -> Result<Self, SetupError> {
        let process = Self(id);
        let user = process.status("Uid")?.split('\t').nth(1).unwrap_or_default().to_owned();
        if user != getuid().as_raw().to_string() {
            return Err(process.error(&format!(
                "belongs to another user ({user}), and answers only that user: try \
                 sudo -u '#{user}' photon-info --pid {id}"
            )));
        }
        Ok(process.status("Tgid")?.parse().ok().and_then(Pid::from_raw).map_or(process, Self))
    }

    pub fn id(&self) -> Pid {
        self.0
    }

    /// All the lines of the report of each of its jobs, and of its endpoints.
    pub fn reports(&self) -> Result<Vec<String>, SetupError> {
        let names = self.socket_names()?;
        let name = random_bytes().map(u128::from_ne_bytes).map(|it| format!("photon-info-{it:x}"));
        let socket = name.and_then(|name| DatagramSocket::bind(&name)).cannot("open a socket")?;
        names.iter().map(|name| self.report(&socket, name)).collect()
    }

    fn report(&self, socket: &DatagramSocket, name: &str) -> Result<String, SetupError> {
        let (mut report, mut next) = (String::new(), Some(0));
        while let Some(first) = next {
            let page = self.page(socket, name, first)?;
            let last_line = page.lines().last().unwrap_or_default();
            next = last_line.strip_prefix("next ").and_then(|id| id.parse().ok());
            next = next.filter(|&id| id > first);
            report += &page;
        }
        Ok(report)
    }

    /// Asks the socket with this `name` about its peers from the `first` on.
    fn page(&self, socket: &DatagramSocket, name: &str, first: u32) -> Result<String, SetupError> {
        let (start, deadline) = (format!("from {first}\n"), Instant::now() + PATIENCE);
        let mut buffer = vec![0; PAGE_LEN];
        while Instant::now() < deadline {
            self.check_running()?;
            match socket.send_to(name.as_bytes(), &first.to_le_bytes()) {
                Err(error) if error.kind() != ErrorKind::WouldBlock => {
                    return Err(self.explain_unreachable(&error));
                }
                _ => {}
            }
            // An interruption only repeats the question sooner.
            let _ = poll(&mut [PollFd::new(socket, PollFlags::IN)], Some(&REPEAT));
            // Anybody can send to our socket, and a repeated question may be answered twice.
            while let Ok((len, sender)) = socket.receive(&mut buffer)
                && Instant::now() < deadline
            {
                let is_from_it = sender.process == Some(self.0) && sender.name == name.as_bytes();
                if is_from_it && buffer[..len].starts_with(start.as_bytes()) {
                    return Ok(String::from_utf8_lossy(&buffer[..len]).into_owned());
                }
            }
        }
        Err(self.error(&format!(
            "has not answered in {} s: it may be frozen with its container, or get no processor time",
            PATIENCE.as_secs()
        )))
    }

    /// The names of the sockets by which it can be asked. There is at least one.
    fn socket_names(&self) -> Result<Vec<String>, SetupError> {
        let descriptors =
            fs::read_dir(self.path("fd")).map_err(|it| self.explain_unreadable(&it))?;
        let files = descriptors.flatten().flat_map(|entry| fs::read_link(entry.path()));
        let files = Vec::from_iter(files.map(|file| file.into_os_string()));
        let sockets = fs::read(self.path("net/unix")).map_err(|it| self.explain_unreadable(&it))?;
        let name_in = |line: &str| {
            let mut columns = line.split_whitespace().skip(6);
            let (inode, name) = (columns.next()?, columns.next()?.strip_prefix('@')?);
            let is_its = || files.contains(&format!("socket:[{inode}]").into());
            (name.starts_with(INSPECTION_SOCKET) && is_its()).then(|| name.to_owned())
        };
        let names = Vec::from_iter(String::from_utf8_lossy(&sockets).lines().filter_map(name_in));
        if names.is_empty() {
            return Err(self.error(&format!(
                "({}) is no Photon rank and has no endpoint, or has not finished photon_init, or uses \
                 another release of the library",
                self.status("Name")?
            )));
        }
        Ok(names)
    }

    fn check_running(&self) -> Result<(), SetupError> {
        match self.status("State")?.chars().next() {
            Some('T') => Err(self.error(&format!(
                "is stopped, and cannot answer until it continues: kill -CONT {}",
                self.0
            ))),
            Some('t') => Err(self.error("is stopped in a debugger, and cannot answer")),
            _ => Ok(()),
        }
    }

    fn explain_unreachable(&self, error: &io::Error) -> SetupError {
        let namespace = |path: &str| fs::metadata(path).ok().map(|it| it.ino());
        match namespace(&self.path("ns/net")) {
            theirs @ Some(_) if theirs != namespace("/proc/self/ns/net") => self.error(&format!(
                "is in another network namespace: run photon-info in its container, or under \
                 nsenter --net --target {}",
                self.0
            )),
            _ if error.kind() == ErrorKind::ConnectionRefused => {
                self.error("has just left its job, or closed its endpoints")
            }
            _ => self.error(&format!("cannot be asked: {error}")),
        }
    }

    fn explain_unreadable(&self, error: &io::Error) -> SetupError {
        match error.kind() {
            ErrorKind::NotFound => self.error("does not exist"),
            ErrorKind::PermissionDenied => {
                self.error("is hidden from this user: it is another's, or has forbidden debugging")
            }
            _ => self.error(&format!("cannot be looked at: {error}")),
        }
    }

    /// The value of a `field` of what the kernel says of it.
    fn status(&self, field: &str) -> Result<String, SetupError> {
        let status = fs::read(self.path("status")).map_err(|it| self.explain_unreadable(&it))?;
        let status = String::from_utf8_lossy(&status);
        let value = status.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(":\t"));
        Ok(value.unwrap_or_default().to_owned())
    }

    fn path(&self, file: &str) -> String {
        format!("/proc/{}/{file}", self.0)
    }

    fn error(&self, problem: &str) -> SetupError {
        SetupError(format!("process {} {problem}", self.0))
    }
}
