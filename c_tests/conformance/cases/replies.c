/* A target that owes many replies holds little memory for them, and waits if it has none. */
#include "harness/harness.h"

#include <malloc.h>
#include <sys/resource.h>

#define FLOOD EXACTLY(2), .transports = "shm,tcp", .may_print = true

CASE(target_with_no_memory_still_answers_gets_and_puts, FLOOD) {
    enum { AT_ONCE = 2000 };
    /* A thread's own arena would have 64 MiB put by. */
    mallopt(M_ARENA_MAX, 1);
    struct ring ring = start_ring(MEDIUM);
    struct rlimit limit;
    CHECK_EQ(getrlimit(RLIMIT_AS, &limit), 0);
    check_get_round(ring);
    /* An idle link gives its buffers back. */
    linger();
    if (my_rank == 1)
        spend_all_memory();
    barrier();
    for (int round = 0; my_rank == 0 && round < 4; round++) {
        blank(ring.target);
        for (size_t i = 0; i < AT_ONCE; i++) {
            if (round % 2)
                PUT(1, ring.source, ring.next_target, i, 0, NO_RCE);
            else
                GET(1, ring.target, ring.next_source, i, 0, NO_RCE);
        }
        expect_locals(AT_ONCE);
        if (round % 2 == 0)
            check_pattern(ring.target, pattern(1, 0));
    }
    barrier();
    CHECK_EQ(setrlimit(RLIMIT_AS, &limit), 0);
    if (my_rank == 1)
        check_pattern(ring.target, pattern(0, 0));
}
