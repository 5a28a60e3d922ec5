/* Long runs of puts to a polling target over shared memory, in which the link tries each route. */
#include "harness/harness.h"

#include <errno.h>
#include <sys/syscall.h>

enum { SENDER, TARGET, SLOTS = 16, ROUNDS = 300 };

/* Each round overwrites the last one's slots, and the target reads each slot as its id comes. */
static void check_long_run(size_t size, int round_of_denial) {
    struct ring ring = start_ring(SLOTS * size);
    for (int round = 0; round < (int)scaled(ROUNDS); round++) {
        if (my_rank == TARGET && round == round_of_denial)
            deny_call(SYS_process_vm_readv, EPERM);
        const uint64_t data = pattern(SENDER, round);
        if (my_rank == SENDER) {
            fill(ring.source, data);
            for (size_t i = 0; i < SLOTS; i++)
                PUT(TARGET, slot(ring.source, i, size), slot(ring.next_target, i, size), i, i, 0);
            expect_locals(SLOTS);
            expect_remote(round, TARGET);
            continue;
        }
        for (size_t i = 0; i < SLOTS; i++) {
            expect_remote(i, SENDER);
            check_pattern(slot(ring.target, i, size), data + i * size);
        }
        PUT(SENDER, NOTHING, NOTHING, 0, round, NO_LCE);
    }
}

CASE(short_puts_stay_whole_and_in_order, EXACTLY(2), .transports = "shm") {
    check_long_run(3 * KIB + 1, -1);
}

CASE(longer_puts_stay_whole_and_in_order, EXACTLY(2), .transports = "shm") {
    check_long_run(70 * KIB + 3, -1);
}

CASE(target_is_denied_its_reads_with_puts_under_way, EXACTLY(2), .transports = "shm") {
    check_long_run(70 * KIB + 3, 2);
}

/* The target reads the source only when it continues, and by then that holds something else. */
CASE(sender_that_has_given_up_is_not_read, EXACTLY(2), .transports = "shm", .may_print = true) {
    const size_t size = 32 * KIB;
    shorten_timeout();
    struct ring ring = start_ring(SLOTS * size);
    check_put_round(ring_slice(ring, 0, size));
    if (my_rank == SENDER) {
        linger();
        stop_rank(TARGET);
        for (size_t i = 1; i < SLOTS; i++)
            PUT(TARGET, slot(ring.source, i, size), slot(ring.next_target, i, size), i, i, 0);
        (void)photon_finalize();
        fill(ring.source, pattern(SENDER, 1));
        resume_rank(TARGET);
    }
    for (bool is_last = false; my_rank == TARGET && !is_last;) {
        const bool has_left = photon_peer_status(SENDER) != PHOTON_OK;
        struct event event = probe(PHOTON_ANY_SOURCE, LEDGER);
        const size_t i = event.id.u64;
        if (event.found)
            check_pattern(slot(ring.target, i, size), pattern(SENDER, 0) + i * size);
        is_last = has_left && !event.found;
    }
    barrier();
    if (my_rank == TARGET)
        finalize();
}
