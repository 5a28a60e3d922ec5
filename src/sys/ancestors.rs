//! What `/proc` tells of the processes that another descends from.

use std::{fs, iter};

use rustix::process::Pid;

/// `process`, its parent, and so on, as far as they can be seen.
pub fn lineage(process: Pid) -> Vec<Pid> {
    // Numbers that are reused during the walk could make a loop.
    const DEEPEST: usize = 256;
    iter::successors(Some(process), |&child| parent_of(child)).take(DEEPEST).collect()
}

fn parent_of(process: Pid) -> Option<Pid> {
    let status = read(process, "status");
    let parent = status.lines().find_map(|line| line.strip_prefix("PPid:"))?;
    Pid::from_raw(parent.trim().parse().ok()?)
}

/// The text of a `file` in the directory of `process`. It is empty if it cannot be read.
pub fn read(process: Pid, file: &str) -> String {
    let bytes = fs::read(format!("/proc/{process}/{file}")).unwrap_or_default();
    String::from_utf8_lossy(&bytes).into_owned()
}

#[cfg(test)]
mod tests {
    use rustix::process::{getpid, getppid};

    use super::*;

    #[test]
    fn parents_are_read_from_the_system() {
        assert_eq!(lineage(getpid()).get(1).copied(), getppid());
    }
}
