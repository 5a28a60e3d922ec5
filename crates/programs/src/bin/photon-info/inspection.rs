//! `--pid`: what a running process has exchanged with each peer, and what it is waiting for.

use std::collections::BTreeMap;
use std::fmt::{self, Display};

use photon::internals::SetupError;
use rustix::process::Pid;
use serde_json::{Value, json};

use crate::Document;
use crate::process::Process;

/// All that one process has said.
pub struct Inspection {
    process: Pid,
    reports: Vec<Report>,
}

/// That of a job, or of a process's endpoints.
#[derive(Default)]
struct Report {
    title: String,
    waiting: Waiting,
    peers: Vec<Peer>,
}

#[derive(Default)]
struct Peer {
    name: String,
    transport: Option<String>,
    error: Option<String>,
    stalled_seconds: Option<u64>,
    counters: BTreeMap<String, u64>,
    waiting: Waiting,
}

#[derive(Default)]
struct Waiting {
    /// Each thing, and what it waits for.
    listed: Vec<(String, String)>,
    unlisted: u64,
}

impl Inspection {
    /// Asks the process with this `id`.
    pub fn of(id: Pid) -> Result<Self, SetupError> {
        let process = Process::find(id)?;
        let mut reports = Vec::from_iter(process.reports()?.iter().map(|it| Report::read(it)));
        // A rank comes before the endpoints.
        reports.sort_by(|one, other| other.title.cmp(&one.title));
        Ok(Self { process: process.id(), reports })
    }
}

impl Report {
    /// Lines that it does not know are passed over, so that a later library may add some.
    fn read(text: &str) -> Self {
        let mut report = Self::default();
        for (word, rest) in text.lines().filter_map(|line| line.split_once(' ')) {
            match (word, report.peers.last_mut()) {
                ("title", _) => report.title = rest.into(),
                ("peer", _) => report.peers.push(Peer { name: rest.into(), ..Peer::default() }),
                (_, Some(peer)) => peer.read(word, rest),
                (_, None) => report.waiting.read(word, rest),
            }
        }
        report
    }
}

impl Peer {
    fn read(&mut self, word: &str, rest: &str) {
        let counter = |(name, count): (&str, &str)| Some((name.into(), count.parse().ok()?));
        match word {
            "transport" => self.transport = Some(rest.into()),
            "error" => self.error = Some(rest.into()),
            "stalled_seconds" => self.stalled_seconds = rest.parse().ok(),
            "count" => self.counters.extend(rest.split_once(' ').and_then(counter)),
            _ => self.waiting.read(word, rest),
        }
    }

    fn count(&self, name: &str) -> u64 {
        self.counters.get(name).copied().unwrap_or(0)
    }

    /// Writes such counters as "3 posted, 0 failed".
    fn list(&self, names: &[&str]) -> String {
        let entry = |name: &&str| format!("{} {}", self.count(name), name.replace('_', " "));
        Vec::from_iter(names.iter().map(entry)).join(", ")
    }

    fn traffic(&self, direction: &str) -> String {
        let [framed, direct, mapped] =
            ["framed", "direct", "mapped"].map(|route| self.count(&format!("{direction}_{route}")));
        let (total, frames) = (self.count(direction), self.count(&format!("frames_{direction}")));
        format!("{total} bytes: {framed} in {frames} frames, {direct} direct, {mapped} mapped")
    }
}

impl Waiting {
    fn read(&mut self, word: &str, rest: &str) {
        match (word, rest.split_once('\t')) {
            ("waiting", Some((what, awaited))) => self.listed.push((what.into(), awaited.into())),
            ("unlisted", _) => self.unlisted += rest.parse().unwrap_or(0),
            _ => {}
        }
    }

    fn write(&self, indent: &str, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (what, awaited) in &self.listed {
            writeln!(out, "{indent}{what} waits for {awaited}")?;
        }
        match self.unlisted {
            0 => Ok(()),
            count => writeln!(out, "{indent}and {count} more that are not listed"),
        }
    }

    fn to_json(&self) -> Value {
        self.listed.iter().map(|(what, awaited)| json!({ "what": what, "for": awaited })).collect()
    }
}

impl Display for Peer {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.error, &self.transport) {
            (Some(error), _) => write!(out, "  {}, out of reach: {error}", self.name),
            (None, Some(transport)) => write!(out, "  {}, over {transport}", self.name),
            (None, None) => write!(out, "  {}, not connected yet", self.name),
        }?;
        match self.stalled_seconds {
            Some(seconds @ 1..) => writeln!(out, "; nothing has moved for {seconds} s"),
            _ => writeln!(out),
        }?;
        let operations = self.list(&["posted", "failed", "live", "queued", "in_flight"]);
        writeln!(out, "    operations  {operations}")?;
        writeln!(out, "    arrivals    {}", self.list(&["taken", "untaken"]))?;
        writeln!(out, "    sent        {}", self.traffic("sent"))?;
        writeln!(out, "    received    {}", self.traffic("received"))?;
        self.waiting.write("    ", out)
    }
}

impl Display for Inspection {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        for Report { title, waiting, peers } in &self.reports {
            writeln!(out, "Process {}: {title}", self.process)?;
            waiting.write("  ", out)?;
            peers.iter().try_for_each(|peer| peer.fmt(out))?;
        }
        Ok(())
    }
}

impl Document for Inspection {
    fn to_json(&self) -> Value {
        let peer = |peer: &Peer| {
            json!({
                "name": peer.name,
                "transport": peer.transport,
                "error": peer.error,
                "stalled_seconds": peer.stalled_seconds,
                "counters": peer.counters,
                "waiting": peer.waiting.to_json(),
                "unlisted": peer.waiting.unlisted,
            })
        };
        let report = |report: &Report| {
            json!({
                "title": report.title,
                "waiting": report.waiting.to_json(),
                "unlisted": report.waiting.unlisted,
                "peers": Vec::from_iter(report.peers.iter().map(peer)),
            })
        };
        let reports = Vec::from_iter(self.reports.iter().map(report));
        json!({ "pid": self.process.as_raw_pid(), "reports": reports })
    }
}
