//! Valgrind's client requests: sequences of instructions that do nothing on a real processor.

const RUNNING_ON_VALGRIND: usize = 0x1001;
const CHANGE_ERROR_DISABLEMENT: usize = 0x1801;
const MAKE_DEFINED_IF_ADDRESSABLE: usize = 0x4d43_000b;

/// Valgrind's answer, or 0 without it.
#[inline]
fn request(code: usize, first: usize, second: usize) -> usize {
    let (arguments, mut answer) = ([code, first, second, 0, 0, 0], 0);
    // SAFETY: the rotations add up to whole turns, and Valgrind only reads the arguments.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!(
            "rol rdi, 3", "rol rdi, 13", "rol rdi, 61", "rol rdi, 51", "xchg rbx, rbx",
            in("rax") arguments.as_ptr(), inout("rdx") answer, options(nostack),
        );
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!(
            "ror x12, x12, #3", "ror x12, x12, #13", "ror x12, x12, #51", "ror x12, x12, #61",
            "orr x10, x10, x10",
            in("x4") arguments.as_ptr(), inout("x3") answer, options(nostack),
        );
    }
    answer
}

/// Whether this process runs under Valgrind, which does not see other processes write its memory.
#[inline]
pub fn is_running() -> bool {
    request(RUNNING_ON_VALGRIND, 0, 0) != 0
}

/// Has the `len` bytes at `address` count as initialized, because something else may write them.
#[inline]
pub fn mark_initialized(address: usize, len: usize) {
    request(MAKE_DEFINED_IF_ADDRESSABLE, address, len);
}

/// Runs a system `call` that sends the program's bytes. As with `memcpy`, it is no error that some
/// of them, such as a struct's padding, are not initialized.
#[inline]
pub fn unreported<T>(call: impl FnOnce() -> T) -> T {
    request(CHANGE_ERROR_DISABLEMENT, 1, 0);
    let outcome = call();
    request(CHANGE_ERROR_DISABLEMENT, -1_isize as usize, 0);
    outcome
}

/// Where this thread's table of thread-locals begins. glibc keeps only a pointer to the table's
/// second entry, so Valgrind calls it possibly lost if the thread is still running at exit.
pub fn thread_table() -> usize {
    const ENTRY: usize = 2 * size_of::<usize>();
    #[allow(unused_assignments, reason = "the first value serves other processors")]
    let mut second = ENTRY;
    // SAFETY: these only read the thread's control block.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!("mov {}, fs:8", out(reg) second, options(nostack, readonly));
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("mrs {0}, tpidr_el0", "ldr {0}, [{0}]", out(reg) second, options(nostack, readonly));
    }
    second.wrapping_sub(ENTRY)
}
