//! Asking whether an access would fault, without making it.
//!
//! For one byte, the futex call does that on every kernel, and no sandbox can forbid it. It is the
//! second choice only because Valgrind takes it for a use of the byte, which may be uninitialised.

use std::io;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;

use libc::{MADV_POPULATE_READ, MADV_POPULATE_WRITE};

/// Whether the byte at `address` can be read.
pub fn is_readable(address: usize) -> bool {
    populates(address, 1, MADV_POPULATE_READ)
        || succeeds(libc::FUTEX_CMP_REQUEUE, word_of(address), word_of(address), 0)
}

/// Whether the byte at `address` can be written. The kernel may atomically add 0 to find out.
pub fn is_writable(address: usize) -> bool {
    static UNWATCHED: u32 = 0;
    let add_nothing = libc::FUTEX_OP(libc::FUTEX_OP_ADD, 0, libc::FUTEX_OP_CMP_EQ, 1);
    populates(address, 1, MADV_POPULATE_WRITE)
        || succeeds(
            libc::FUTEX_WAKE_OP,
            (&raw const UNWATCHED).addr(),
            word_of(address),
            add_nothing,
        )
}

/// Whether the first and the last page of the `len` bytes at `address` pass the test `is_allowed`.
pub fn at_both_ends(address: usize, len: usize, is_allowed: fn(usize) -> bool) -> bool {
    let Some(last) = len.checked_sub(1).map(|offset| address + offset) else { return true };
    is_allowed(address) && (page_of(last) == page_of(address) || is_allowed(last))
}

/// Whether all the `len` bytes at `address` can be read, and written too if it `wants_writing`.
pub fn allows(address: usize, len: usize, wants_writing: bool) -> bool {
    let (advice, is_allowed): (_, fn(usize) -> bool) = match wants_writing {
        true => (MADV_POPULATE_WRITE, is_writable),
        false => (MADV_POPULATE_READ, is_readable),
    };
    // The advice also fails before Linux 5.14, and for a device's memory.
    len == 0 || populates(address, len, advice) || pages_of(address, len).all(is_allowed)
}

/// Whether any of the `len` bytes at `address` can be written.
pub fn is_any_writable(address: usize, len: usize) -> bool {
    pages_of(address, len).any(is_writable)
}

fn pages_of(address: usize, len: usize) -> impl Iterator<Item = usize> {
    (page_of(address)..address + len).step_by(rustix::param::page_size())
}

/// Whether all the `len` bytes at `address` are mapped, in any way. The call has no other effect.
///
/// One `msync` would say the same, but Valgrind takes that for a read of every byte.
#[inline(never)]
pub fn is_mapped(address: usize, len: usize) -> bool {
    let (page, end) = (rustix::param::page_size(), address.saturating_add(len));
    let mut unused = [0; 256];
    let step = unused.len() * page;
    (page_of(address)..end).step_by(step).all(|start| {
        let (len, start) = (step.min(end - start), std::ptr::without_provenance_mut(start));
        // SAFETY: the kernel checks the range, and there is a byte for each of its pages.
        let result = unsafe { libc::mincore(start, len, unused.as_mut_ptr()) };
        result == 0 || io::Error::last_os_error().raw_os_error() != Some(libc::ENOMEM)
    })
}

fn page_of(address: usize) -> usize {
    address & !(rustix::param::page_size() - 1)
}

fn populates(address: usize, len: usize, advice: libc::c_int) -> bool {
    const UNKNOWN: u8 = 2;
    static IS_HEEDED: AtomicU8 = AtomicU8::new(UNKNOWN);
    if IS_HEEDED.load(Relaxed) == UNKNOWN {
        IS_HEEDED.store(heeds_protection(advise).into(), Relaxed);
    }
    IS_HEEDED.load(Relaxed) == 1 && advise(address, len, advice)
}

/// Whether the advice fails for code, which is never writable. An emulator may accept any advice.
/// Oracle's UEK5 and UEK6 kernels took these two numbers for `MADV_DOEXEC` and `MADV_DONTEXEC`, which
/// ignore protection. The second, which is tried here, only clears a flag that code never has.
fn heeds_protection(advise: fn(usize, usize, libc::c_int) -> bool) -> bool {
    !advise(page_of as *const () as usize, 1, MADV_POPULATE_WRITE)
}

fn advise(address: usize, len: usize, advice: libc::c_int) -> bool {
    let start = page_of(address);
    let (start, len) = (std::ptr::without_provenance_mut(start), address - start + len);
    // SAFETY: the kernel checks the range, and changes no byte of it.
    unsafe { libc::madvise(start, len, advice) == 0 }
}

fn word_of(address: usize) -> usize {
    address & !(align_of::<u32>() - 1)
}

fn succeeds(operation: libc::c_int, first: usize, second: usize, argument: libc::c_int) -> bool {
    let (operation, nobody) = (operation | libc::FUTEX_PRIVATE_FLAG, 0_usize);
    // SAFETY: the kernel checks the addresses, and neither operation changes a value.
    let result = unsafe {
        libc::syscall(libc::SYS_futex, first, operation, nobody, nobody, second, argument)
    };
    result >= 0 || io::Error::last_os_error().raw_os_error() != Some(libc::EFAULT)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn writable_constant_and_unmapped_memory_are_told_apart() {
        static CONSTANT: [u8; 8] = *b"constant";
        let mut variable = [7_u8; 8];
        let rights = |address| (is_readable(address), is_writable(address));
        assert_eq!(rights(variable[5..].as_mut_ptr() as usize), (true, true));
        assert_eq!(rights(CONSTANT.as_ptr() as usize), (true, false));
        assert_eq!(rights(8), (false, false));
        assert_eq!(variable, [7; 8]);
    }

    #[test]
    fn advice_that_only_needs_a_mapping_is_not_trusted() {
        assert!(!heeds_protection(|address, len, _| is_mapped(address, len)));
        assert!(heeds_protection(advise));
    }

    #[test]
    fn both_ends_are_tried_when_they_are_on_different_pages() {
        let page = rustix::param::page_size();
        let on_second_page = |address| page_of(address) == rustix::param::page_size();
        let allowed = [(page, page), (page, page + 1), (page - 1, 2), (0, 0)]
            .map(|(address, len)| at_both_ends(address, len, on_second_page));
        assert_eq!(allowed, [true, false, false, true]);
    }
}
