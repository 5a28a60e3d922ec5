//! Copying to and from another process's memory, and getting permission to.

use std::{fs, iter, ptr};

use parking_lot::Mutex;
use rustix::io::Errno;
use rustix::process::{PTracer, Pid, getpid, set_ptracer};

use super::bytes::{Destination, Source};

type Call = unsafe extern "C" fn(
    libc::pid_t,
    *const libc::iovec,
    libc::c_ulong,
    *const libc::iovec,
    libc::c_ulong,
    libc::c_ulong,
) -> isize;

/// Copies `local` to the address `remote` in `process`.
pub fn write(process: Pid, local: Source<'_>, remote: u64) -> Result<(), Errno> {
    // SAFETY: this call only reads the local range.
    unsafe { copy(libc::process_vm_writev, process, local, remote) }
}

/// Fills `local` from the address `remote` in `process`.
pub fn read(process: Pid, local: Destination<'_>, remote: u64) -> Result<(), Errno> {
    // SAFETY: a `Destination` may be written.
    unsafe { copy(libc::process_vm_readv, process, local.as_source(), remote) }
}

/// # Safety
/// `local` must allow the access that `call` makes.
unsafe fn copy(call: Call, process: Pid, local: Source<'_>, remote: u64) -> Result<(), Errno> {
    let mut done = 0;
    while done < local.len() {
        let rest = |start: usize| libc::iovec {
            iov_base: ptr::with_exposed_provenance_mut(start.wrapping_add(done)),
            iov_len: local.len() - done,
        };
        let (here, there) = (rest(local.address()), rest(remote as usize));
        // SAFETY: `here` is part of `local`, and the kernel checks `there`.
        match unsafe { call(process.as_raw_pid(), &here, 1, &there, 1, 0) } {
            0 => return Err(Errno::FAULT),
            moved @ 1.. => done += moved as usize,
            _ => match Errno::from_io_error(&std::io::Error::last_os_error()) {
                Some(Errno::INTR) => {}
                error => return Err(error.unwrap_or(Errno::IO)),
            },
        }
    }
    Ok(())
}

/// Whether the system refuses us access to the memory of `process`.
pub fn is_refused(process: Pid) -> bool {
    // Permission is checked first, so a fault at address 0 means that it was given.
    !matches!(read(process, Destination::from(&mut [0][..]), 0), Ok(()) | Err(Errno::FAULT))
}

/// Lets `process` into our memory if Yama is what keeps it out, by admitting the descendants of
/// the nearest ancestor that it shares with us: the launcher.
pub fn admit(process: Pid) {
    // A process has one such exception, so a later one must cover the earlier ones too.
    static ADMITTED: Mutex<Option<Pid>> = Mutex::new(None);

    let scope = fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").unwrap_or_default();
    if scope.trim() == "1" {
        let mut admitted = ADMITTED.lock();
        if let Some(launcher) = common_ancestor(getpid(), process, *admitted, parent_of)
            && set_ptracer(PTracer::ProcessID(launcher)).is_ok()
        {
            *admitted = Some(launcher);
        }
    }
}

/// The nearest of `ours` and its ancestors that `theirs` descends from, and that is no nearer
/// than `floor`. Never the first process, from which everybody descends.
fn common_ancestor(
    ours: Pid,
    theirs: Pid,
    floor: Option<Pid>,
    parent_of: fn(Pid) -> Option<Pid>,
) -> Option<Pid> {
    let lineage = |first| -> Vec<Pid> {
        iter::successors(Some(first), |&pid| parent_of(pid))
            .take_while(|pid| !pid.is_init())
            .collect()
    };
    let (ours, theirs) = (lineage(ours), lineage(theirs));
    let nearest = ours.iter().position(|&pid| Some(pid) == floor).unwrap_or(0);
    ours[nearest..].iter().copied().find(|pid| theirs.contains(pid))
}

fn parent_of(process: Pid) -> Option<Pid> {
    let status = fs::read(format!("/proc/{process}/status")).ok()?;
    let status = String::from_utf8_lossy(&status);
    let parent = status.lines().find_map(|line| line.strip_prefix("PPid:"))?;
    Pid::from_raw(parent.trim().parse().ok()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A family in which a process's parent is its number without the last digit.
    fn launcher(ours: i32, theirs: i32, floor: i32) -> Option<i32> {
        let pid = |raw| Pid::from_raw(raw).unwrap();
        let parent = |child: Pid| Pid::from_raw(child.as_raw_pid() / 10);
        common_ancestor(pid(ours), pid(theirs), Pid::from_raw(floor), parent).map(Pid::as_raw_pid)
    }

    #[test]
    fn the_launcher_is_the_nearest_shared_ancestor_that_is_not_init() {
        assert_eq!(launcher(1231, 1232, 0), Some(123));
        assert_eq!(launcher(1231, 1241, 0), Some(12));
        assert_eq!(launcher(123, 1231, 0), Some(123));
        assert_eq!(launcher(1231, 1232, 12), Some(12));
        assert_eq!(launcher(12, 13, 0), None);
    }

    #[test]
    fn parents_are_read_from_the_system() {
        assert_eq!(parent_of(getpid()), rustix::process::getppid());
    }
}
