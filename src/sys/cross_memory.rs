//! Copying to and from another process's memory, and getting permission to.

use std::{fs, io, iter, ptr};

use rustix::io::Errno;
use rustix::process::{PTracer, Pid, getpid, set_ptracer};

use super::bytes::{Destination, Source};
use super::lock::Lock;
use super::mapping::Mapping;
use super::random;

/// Masks an address to a page of any size.
const PAGE_ALIGNED: usize = !0xffff;

type Call = unsafe extern "C" fn(
    libc::pid_t,
    *const libc::iovec,
    libc::c_ulong,
    *const libc::iovec,
    libc::c_ulong,
    libc::c_ulong,
) -> isize;

/// A page at a random address, by which others can tell this process from one that has taken over
/// its number.
pub struct Landmark(Mapping);

impl Landmark {
    /// A new one.
    pub fn new() -> io::Result<Self> {
        // Programs, heaps, libraries and sanitizers keep to the ends of the address space.
        let span = Mapping::private(1)?.address().next_power_of_two() / 4;
        let wish = span + usize::from_ne_bytes(random::bytes()?) % span;
        Mapping::private_near(wish & PAGE_ALIGNED, 1).map(Self)
    }

    /// Where it is.
    pub fn address(&self) -> u64 {
        self.0.address() as u64
    }
}

/// Another process. Each copy begins with a byte at its [`Landmark`], in the same system call. So
/// one that meets a stranger, or a new program, fails before it has changed anything.
#[derive(Clone, Copy)]
pub struct Process {
    /// Its number.
    pub id: Pid,
    /// The address of its landmark.
    pub landmark: u64,
}

impl Process {
    /// Copies `local` to its address `remote`.
    pub fn write(self, local: Source<'_>, remote: u64) -> Result<(), Errno> {
        // SAFETY: this call only reads the local range.
        unsafe { self.copy(libc::process_vm_writev, local, remote) }
    }

    /// Fills `local` from its address `remote`.
    pub fn read(self, local: Destination<'_>, remote: u64) -> Result<(), Errno> {
        // SAFETY: a `Destination` may be written.
        unsafe { self.copy(libc::process_vm_readv, local.as_source(), remote) }
    }

    /// Makes the least copy that there is, which changes nothing.
    pub fn copy_trifle(self) -> Result<(), Errno> {
        self.read(Destination::from(&mut [0][..]), self.landmark)
    }

    /// # Safety
    /// `local` must allow the access that `call` makes.
    unsafe fn copy(self, call: Call, local: Source<'_>, remote: u64) -> Result<(), Errno> {
        let vector = |start, iov_len| libc::iovec {
            iov_base: ptr::with_exposed_provenance_mut(start),
            iov_len,
        };
        let (mut byte, mut done) = (0_u8, 0);
        let byte = (&raw mut byte).expose_provenance();
        loop {
            let rest = |start: usize| vector(start.wrapping_add(done), local.len() - done);
            let here = [vector(byte, 1), rest(local.address())];
            let there = [vector(self.landmark as usize, 1), rest(remote as usize)];
            // SAFETY: `here` is our byte and part of `local`, and the kernel checks `there`.
            match unsafe { call(self.id.as_raw_pid(), here.as_ptr(), 2, there.as_ptr(), 2, 0) } {
                moved @ 1.. if done + moved as usize > local.len() => return Ok(()),
                0 | 1 => return Err(Errno::FAULT),
                moved @ 2.. => done += moved as usize - 1,
                _ => match Errno::from_io_error(&io::Error::last_os_error()) {
                    Some(Errno::INTR) => {}
                    Some(Errno::FAULT) => return Err(Errno::SRCH),
                    error => return Err(error.unwrap_or(Errno::IO)),
                },
            }
        }
    }
}

/// Whether the system keeps us out of the memory of the process `id`.
pub fn is_refused(id: Pid) -> bool {
    // Permission is checked first, so a missing landmark means that it was given.
    let outcome = Process { id, landmark: 0 }.read(Destination::from(&mut [][..]), 0);
    !matches!(outcome, Ok(()) | Err(Errno::SRCH))
}

/// Lets `process` into our memory if Yama is what keeps it out, by admitting the descendants of
/// the nearest ancestor that it shares with us: the launcher.
pub fn admit(process: Pid) {
    // A process has one such exception, so a later one must cover the earlier ones too.
    static ADMITTED: Lock<Option<Pid>> = Lock::new(None);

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
    fn a_process_without_the_landmark_is_neither_written_nor_read() {
        let (landmark, mut memory) = (Landmark::new().unwrap(), [0_u8; 4]);
        let process = Process { id: getpid(), landmark: landmark.address() };
        let address = memory.as_mut_ptr().expose_provenance() as u64;
        assert_eq!(process.write(b"ours"[..].into(), address), Ok(()));
        assert_eq!(process.write(b"ours"[..].into(), 8), Err(Errno::FAULT));
        drop(landmark);
        let mut copy = [0; 4];
        assert_eq!(process.write(b"lost"[..].into(), address), Err(Errno::SRCH));
        assert_eq!(process.read((&mut copy[..]).into(), address), Err(Errno::SRCH));
        assert_eq!((Source::from(&memory[..]).to_vec(), copy), (b"ours".into(), [0; 4]));
    }

    #[test]
    fn parents_are_read_from_the_system() {
        assert_eq!(parent_of(getpid()), rustix::process::getppid());
    }
}
