/* The adapter fails one connection. Its operations fail with the reason, and other peers go on. */
#include "harness/harness.h"
#include "shim/shim.h"

#include <stdio.h>
#include <stdlib.h>

#define WITH_A_FAULT .min_ranks = 3, .transports = "verbs", .adapter = "plain", .may_print = true

/* Rank 0 is the victim's previous rank, and the bystander's next. */
enum { VICTIM = 1 };

static struct ring start_connected_to_the_victim_last(void) {
    struct ring ring = start_ring(LARGE);
    buffer previous_source = buffer_of(previous_rank, ring.source);
    if (my_rank == 0) {
        await_done(direct_get(previous_rank, ring.target, previous_source));
        await_done(direct_get(VICTIM, ring.target, ring.next_source));
    }
    barrier();
    return ring;
}

static void check_the_rest_carry_on(struct ring ring) {
    barrier();
    blank(ring.target);
    barrier();
    if (my_rank != 0) {
        PUT(next_rank, ring.source, ring.next_target, 1, 2, 0);
        expect_local(1);
    }
    if (my_rank != VICTIM) {
        expect_remote(2, previous_rank);
        check_pattern(ring.target, pattern(previous_rank, 0));
    }
    await_no_requests();
    barrier();
    expect_no_event(PHOTON_PROBE_ANY);
    finalize();
}

static void check_later_operations_fail(struct ring ring, const char *reason) {
    expect_failed_operation(try_put(VICTIM, ring.source, ring.next_target, 3, 4, 0), 3, VICTIM);
    check_contains(photon_last_error(), reason);
    expect_failed_operation(try_get(VICTIM, ring.target, ring.next_source, 5, 6, 0), 5, VICTIM);
    check_contains(photon_last_error(), reason);
    OK(photon_peer_status(previous_rank));
}

CASE(failed_work_request, WITH_A_FAULT) {
    struct ring ring = start_connected_to_the_victim_last();
    if (my_rank == 0) {
        long queue_pairs = shim_counts().queue_pairs;
        shim_spoil_next_transfer();
        PUT(VICTIM, ring.source, ring.next_target, 1, 2, 0);
        expect_failed_operation(PHOTON_OK, 1, VICTIM);
        /* Only then is the source sure to be the program's again. */
        CHECK_EQ(shim_counts().queue_pairs, queue_pairs - 1);
        check_contains(photon_last_error(), shim_first_failure());
        check_later_operations_fail(ring, shim_first_failure());
    }
    check_the_rest_carry_on(ring);
}

/* Nothing is in flight, so only the event can tell. The shim can raise it only on Soft-RoCE. */
CASE(asynchronous_error_on_soft_roce, WITH_A_FAULT, .only_by_name = true) {
    struct ring ring = start_connected_to_the_victim_last();
    if (my_rank == 0) {
        linger();
        shim_break_newest_queue_pair();
        while (photon_peer_status(VICTIM) == PHOTON_OK)
            sleep_ms(1);
        check_later_operations_fail(ring, "catastrophic error");
    }
    check_the_rest_carry_on(ring);
}

#define WITH_A_NARROW_PATH EXACTLY(2), .transports = "verbs", .adapter = "plain", .may_print = true

/* Each direction in turn, since either end may be the one whose packets are dropped. */
CASE(path_that_drops_long_packets_is_passed_over, WITH_A_NARROW_PATH) {
    setenv("PHOTON_TRANSPORT", "verbs,tcp", true);
    snprintf(settings.transport, sizeof settings.transport, "tcp");
    for (int narrow = 0; narrow < rank_count; narrow++) {
        shim_limit_path_mtu(my_rank == narrow ? 1500 : 0);
        capture_messages();
        start();
        if (my_rank == 0)
            check_transport_to(1);
        barrier();
        check_put_round(new_ring(LARGE));
        finish();
        const char *said = captured_messages();
        if (my_rank == narrow)
            check_contains(said, "allows their MTU");
    }
}

CASE(path_that_stops_carrying_long_packets_is_named, WITH_A_NARROW_PATH) {
    struct ring ring = start_ring(LARGE);
    check_put_round(ring);
    barrier();
    if (my_rank == 0) {
        shim_limit_path_mtu(1500);
        capture_messages();
        expect_failed_operation(try_put(1, ring.source, ring.next_target, 1, 2, 0), 1, 1);
        check_contains(photon_last_error(), "allows their MTU");
        check_contains(captured_messages(), "nothing reaches rank 1 from ");
    }
    barrier();
    finalize();
}
