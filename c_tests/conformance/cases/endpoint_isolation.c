/* What a peer that is not trusted costs the process, and what it is given. */
#include "harness/endpoints.h"

#include <fcntl.h>
#include <linux/seccomp.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

/* An adapter's library may start threads of its own. */
CASE(listener_with_many_idle_clients_has_one_thread, BETWEEN_TWO, .transports = "shm,tcp") {
    photonEndpoint endpoints[200];
    const size_t count = scaled(COUNT_OF(endpoints));
    const int threads = count_threads();
    uint16_t port = open_listener(NULL);
    for (size_t i = 0; i < count; i++)
        endpoints[i] = my_rank == SERVER ? accept_one() : connect_to(port, NULL);
    barrier();
    CHECK_EQ(count_threads(), threads + 1);
    barrier();
    for (size_t i = 0; i < count; i++)
        OK(photon_endpoint_close(endpoints[i]));
}

static atomic_int passed, sealed_rings;

static void inspect_descriptor(int descriptor) {
    char path[64], target[256] = "";
    snprintf(path, sizeof path, "/proc/self/fd/%d", descriptor);
    int seals = fcntl(descriptor, F_GET_SEALS);
    passed++;
    sealed_rings += readlink(path, target, sizeof target - 1) > 0 &&
                    strstr(target, "memfd:photon-ring") && seals >= 0 && seals & F_SEAL_SHRINK;
}

/* The caller is another thread of this process, and waits meanwhile. */
static void inspect_call(const struct seccomp_data *call) {
    if (call->nr != SYS_sendmsg)
        return;
    struct msghdr *message = (struct msghdr *)(uintptr_t)call->args[1];
    for (struct cmsghdr *part = CMSG_FIRSTHDR(message); part; part = CMSG_NXTHDR(message, part))
        for (size_t i = 0; CMSG_LEN(i * sizeof(int)) < part->cmsg_len; i++)
            inspect_descriptor(((int *)CMSG_DATA(part))[i]);
}

CASE(peer_is_given_no_descriptor_but_its_sealed_ring, BETWEEN_TWO, .transports = "shm") {
    watch_calls(inspect_call);
    /* A job in the same process has descriptors that must not go along. */
    start();
    pool_alloc(KIB);
    photonEndpoint endpoint = pair_up(NULL);
    buffer block = new_unregistered(LARGE);
    send_window(endpoint, lend(endpoint, block, BOTH_RIGHTS));
    buffer source = fill(new_unregistered(LARGE), pattern(my_rank, 0));
    OK(try_write(endpoint, source, receive_window(endpoint), 0));
    barrier();
    check_pattern(block, pattern(next_rank, 0));
    CHECK_EQ(passed, 1);
    CHECK_EQ(sealed_rings, 1);
    barrier();
    OK(photon_endpoint_close(endpoint));
    finalize();
}
