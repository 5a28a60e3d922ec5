/* Shared memory where the kernel refuses to copy between processes, as containers often do. */
#include "harness/harness.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/syscall.h>

#define OVER_SHARED_MEMORY .min_ranks = 2, .max_ranks = 3, .transports = "shm"

CASE(calls_missing_from_the_kernel, OVER_SHARED_MEMORY) {
    deny_cross_memory(ENOSYS);
    start();
    check_traffic();
}

CASE(log_names_the_fallback, EXACTLY(2), .transports = "shm", .may_print = true) {
    setenv("PHOTON_LOG", "info", true);
    deny_cross_memory(EPERM);
    struct ring ring = start_ring(LARGE);
    capture_messages();
    check_put_round(ring);
    check_contains(captured_messages(), "copying through the ring");
}

CASE(only_reading_is_denied, OVER_SHARED_MEMORY) {
    deny_call(SYS_process_vm_readv, EPERM);
    start();
    check_traffic();
}

CASE(only_writing_is_denied, OVER_SHARED_MEMORY) {
    deny_call(SYS_process_vm_writev, EPERM);
    start();
    check_traffic();
}

CASE(denied_on_the_first_rank_only, OVER_SHARED_MEMORY) {
    if (my_rank == 0)
        deny_cross_memory(EPERM);
    start();
    check_traffic();
}

CASE(denied_on_all_but_the_first_rank, OVER_SHARED_MEMORY) {
    if (my_rank != 0)
        deny_cross_memory(EPERM);
    start();
    check_traffic();
}

CASE(denied_after_use_on_one_rank_at_a_time, OVER_SHARED_MEMORY) {
    struct ring ring = start_ring(LARGE);
    check_traffic_on(ring);
    for (int turn = 0; turn < rank_count; turn++) {
        if (my_rank == turn)
            deny_cross_memory(EPERM);
        check_traffic_on(ring);
    }
}

static void deny_soon(int error) {
    sleep_ms(1);
    deny_cross_memory(error);
}

CASE(denied_in_the_middle_of_transfers, OVER_SHARED_MEMORY) {
    enum { COUNT = 24 };
    struct ring ring = start_ring(COUNT * LARGE);
    buffer fetched = new_registered(COUNT * LARGE);
    check_put_round(ring_slice(ring, 0, LARGE));
    pthread_t denier = spawn(deny_soon, EPERM);
    for (size_t i = 0; i < COUNT; i++) {
        PUT(next_rank, slot(ring.source, i, LARGE), slot(ring.next_target, i, LARGE), 0, i, NO_LCE);
        GET(next_rank, slot(fetched, i, LARGE), slot(ring.next_source, i, LARGE), i, 0, NO_RCE);
    }
    expect_remotes(COUNT, previous_rank);
    expect_locals(COUNT);
    join(denier);
    check_pattern(ring.target, pattern(previous_rank, 0));
    check_pattern(fetched, pattern(next_rank, 0));
}
