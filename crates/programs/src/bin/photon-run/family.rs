//! The job's processes: the ranks, and the descendants that they leave behind.
//!
//! Orphans become our children, whichever session they have moved to. Signals go only to process
//! groups that hold a child we have not yet reaped, so a recycled id is never hit.

use std::collections::{HashMap, HashSet};
use std::{fs, io};

use crate::system::foreign_group;
use photon::Rank;
use rustix::process::{self, Pid, Signal, WaitId, WaitIdOptions, WaitOptions, WaitStatus};

/// The processes for which the launcher answers.
pub struct Family {
    ranks: HashMap<Pid, Rank>,
    /// Children from before our `exec`, such as the `tee` in `photon-run ... > >(tee log)`.
    strangers: HashSet<Pid>,
    /// The process groups that have had their `SIGTERM`.
    terminated: HashSet<Pid>,
}

impl Family {
    /// Makes this process the one that adopts its descendants' orphans.
    pub fn new() -> io::Result<Self> {
        process::set_child_subreaper(Some(process::getpid()))?;
        Ok(Self {
            ranks: HashMap::new(),
            strangers: children().collect(),
            terminated: HashSet::new(),
        })
    }

    /// Records a rank that has started as the leader of a process group.
    pub fn add_rank(&mut self, pid: Pid, rank: Rank) {
        self.ranks.insert(pid, rank);
    }

    /// Whether a rank has yet to be reaped.
    pub fn has_ranks(&self) -> bool {
        !self.ranks.is_empty()
    }

    /// Whether nothing is left of the job.
    pub fn is_gone(&self) -> bool {
        !self.has_ranks() && self.groups().is_empty()
    }

    /// Reaps every child that has ended, `first` before the rest, and gives those that were ranks.
    pub fn reap(&mut self, first: Option<Pid>) -> Vec<(Rank, WaitStatus)> {
        let first = first.and_then(|pid| process::waitpid(Some(pid), WaitOptions::NOHANG).ok()?);
        let rest = std::iter::from_fn(|| process::wait(WaitOptions::NOHANG).ok()?);
        let as_rank = |(pid, status)| {
            self.strangers.remove(&pid);
            Some((self.ranks.remove(&pid)?, status))
        };
        first.into_iter().chain(rest).filter_map(as_rank).collect()
    }

    /// Signals each rank's process group, as a terminal would if the rank ran alone.
    pub fn signal_ranks(&mut self, signal: Signal) {
        for &group in self.ranks.keys() {
            send(group, signal);
        }
        if signal == Signal::TERM {
            self.terminated.extend(self.ranks.keys());
        }
    }

    /// Sends `SIGTERM` to each part of the job that has not had one.
    pub fn terminate(&mut self) {
        for group in self.groups() {
            if self.terminated.insert(group) {
                send(group, Signal::TERM);
            }
        }
    }

    /// Kills each child's process group, whose own orphans then become our children.
    pub fn kill(&self) {
        for group in self.groups() {
            send(group, Signal::KILL);
        }
    }

    fn groups(&self) -> HashSet<Pid> {
        // One that has become another user is beyond our reach, and must not be waited for.
        let is_ours =
            |pid: &Pid| !self.strangers.contains(pid) && process::test_kill_process(*pid).is_ok();
        let groups = children().filter(is_ours).filter_map(foreign_group);
        groups.chain(self.ranks.keys().copied()).collect()
    }
}

fn send(group: Pid, signal: Signal) {
    // It fails only if the group has just ended or is beyond our reach.
    let _ = process::kill_process_group(group, signal);
}

/// Our children, living or not yet reaped. `/proc` only suggests ids: `waitid` knows which are ours.
fn children() -> impl Iterator<Item = Pid> {
    let peek = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries
        .filter_map(|entry| Pid::from_raw(entry.file_name().to_str()?.parse().ok()?))
        .filter(move |&pid| process::waitid(WaitId::Pid(pid), peek).is_ok())
}
