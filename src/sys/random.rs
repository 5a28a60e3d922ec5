//! Random bytes from the kernel.

use std::fs::File;
use std::io::{self, Read};

use rustix::io::{Errno, retry_on_intr};
use rustix::rand::{GetRandomFlags, getrandom};

use super::cancellation;
use super::fd::StandardReserved;

/// `N` bytes that nobody can predict.
pub fn bytes<const N: usize>() -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    let mut filled = 0;
    while filled < N {
        match retry_on_intr(|| getrandom(&mut bytes[filled..], GetRandomFlags::empty())) {
            // The kernel lacks the call, or a seccomp filter forbids it.
            Err(Errno::NOSYS | Errno::PERM) => {
                let _guards = (cancellation::Disabled::enter(), StandardReserved::enter());
                return File::open("/dev/urandom")?.read_exact(&mut bytes).map(|()| bytes);
            }
            other => filled += other?,
        }
    }
    Ok(bytes)
}
