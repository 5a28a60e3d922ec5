/*
 * System calls that move less than they were asked to. This file replaces the C library's for the
 * whole program, behind a switch.
 */
#include "harness/harness.h"

#include <dlfcn.h>
#include <errno.h>
#include <stdarg.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

enum { MOST_PARTS = 32 };

static atomic_bool is_shortening;
static atomic_size_t shortened;

/* Copies the vectors, cut to a length that differs from call to call. */
static void shorten(const struct iovec *from, struct iovec to[MOST_PARTS], size_t count) {
    size_t left = 2 + shortened++ * 7919 % 50000;
    CHECK(count <= MOST_PARTS);
    for (size_t i = 0; i < count; i++) {
        to[i] = (struct iovec){from[i].iov_base, from[i].iov_len < left ? from[i].iov_len : left};
        left -= to[i].iov_len;
    }
}

static ssize_t copy(long call, pid_t pid, const struct iovec *here, size_t here_count,
                    const struct iovec *there, size_t there_count) {
    struct iovec cut[MOST_PARTS];
    if (is_shortening)
        shorten(here, cut, here_count), here = cut;
    return syscall(call, pid, here, here_count, there, there_count, 0);
}

ssize_t process_vm_writev(pid_t pid, const struct iovec *here, unsigned long here_count,
                          const struct iovec *there, unsigned long there_count,
                          unsigned long flags) {
    (void)flags;
    return copy(SYS_process_vm_writev, pid, here, here_count, there, there_count);
}

ssize_t process_vm_readv(pid_t pid, const struct iovec *here, unsigned long here_count,
                         const struct iovec *there, unsigned long there_count,
                         unsigned long flags) {
    (void)flags;
    return copy(SYS_process_vm_readv, pid, here, here_count, there, there_count);
}

/* The library makes its socket calls through this, since sendmsg is a cancellation point. */
long syscall(long call, ...) {
    static long (*_Atomic real)(long, ...);
    if (!real)
        real = (long (*)(long, ...))dlsym(RTLD_NEXT, "syscall");
    long words[6];
    va_list arguments;
    va_start(arguments, call);
    for (size_t i = 0; i < COUNT_OF(words); i++)
        words[i] = va_arg(arguments, long);
    va_end(arguments);

    struct iovec cut[MOST_PARTS];
    struct msghdr shorter;
    if (is_shortening && (call == SYS_sendmsg || call == SYS_recvmsg)) {
        shorter = *(struct msghdr *)words[1];
        shorten(shorter.msg_iov, cut, shorter.msg_iovlen);
        shorter.msg_iov = cut, words[1] = (long)&shorter;
    }
    return real(call, words[0], words[1], words[2], words[3], words[4], words[5]);
}

CASE(transfers_go_on_from_where_a_call_stopped, EXACTLY(2), .transports = "shm,tcp") {
    struct ring ring = start_ring(4 * MIB + 1);
    is_shortening = true;
    check_put_round(ring);
    check_get_round(ring);
    CHECK(settings.deny_cross_memory || shortened > 0);
}

static uint64_t checksum(buffer range) {
    uint64_t sum = 0;
    for (size_t i = 0; i < range.size; i++)
        sum = sum * 31 + bytes_of(range)[i];
    return sum;
}

/* Rank 0's only buffer goes to rank 1's, is wiped, and comes back. */
static void check_there_and_back(size_t size) {
    start();
    buffer own = register_range(new_pages(size)), remote = buffer_of(1, own);
    uint64_t sum = my_rank == 0 ? checksum(fill(own, pattern(0, size))) : 0, sums[2];
    if (my_rank == 0) {
        PUT(1, own, remote, 1, 2, 0);
        expect_local(1);
        blank(own);
        GET(1, own, remote, 3, 0, NO_RCE);
        expect_local(3);
    } else {
        expect_remote(2, 0);
    }
    allgather(&sum, sums, sizeof sum);
    CHECK_EQ(checksum(own), sums[0]);
}

CASE(transfers_beyond_two_gibibytes, EXACTLY(2), .only_by_name = true) {
    check_there_and_back(2048 * MIB + 1);
}

CASE(transfers_beyond_four_gibibytes, EXACTLY(2), .only_by_name = true) {
    check_there_and_back(4096 * MIB + 1);
}
