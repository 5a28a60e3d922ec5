/* Waits that last. These cases mostly sleep, so they run side by side in a pass of their own. */
#include "harness/harness.h"

#include <stdio.h>
#include <stdlib.h>

#define LASTING .only_by_name = true, .may_print = true

enum { LONG_ENOUGH_MS = 11500 };

CASE(rank_stopped_for_ten_seconds_loses_nothing, EXACTLY(3), LASTING, .breakers = "shm") {
    enum { STOPPED = 1, COUNT = 60 };
    setenv("PHOTON_TIMEOUT", "3", true);
    struct ring ring = start_ring(COUNT * scaled(LARGE));
    buffer fetched = new_registered(ring.source.size);
    check_transport_to(next_rank);
    barrier();
    for (size_t i = 0; i < COUNT; i++) {
        if (my_rank == 0 && i == COUNT / 3)
            stop_rank(STOPPED);
        struct ring part = ring_slice(ring, i * scaled(LARGE), scaled(LARGE));
        PUT(next_rank, part.source, part.next_target, 2 * i, i, 0);
        GET(next_rank, slot(fetched, i, scaled(LARGE)), part.next_source, 2 * i + 1, 0, NO_RCE);
    }
    if (my_rank == 0) {
        sleep_ms(10000);
        OK(photon_peer_status(STOPPED));
        resume_rank(STOPPED);
    }
    OK(try_barrier(WORLD));
    expect_locals(2 * COUNT);
    expect_remotes(COUNT, previous_rank);
    check_pattern(ring.target, pattern(previous_rank, 0));
    check_pattern(fetched, pattern(next_rank, 0));
}

static struct ring ring;

static void wait_in_one_way(int way) {
    int found, source;
    photon_cid id;
    switch (way) {
    case 0: release_handle(wait_recv(1, 7), 1); break;
    case 1: OK(photon_wait(post_recv(1, ring.target, 8))); break;
    case 2: OK(photon_wait_send_request_rdma(9)); break;
    case 3: OK(photon_wait_completion(1, &found, NULL, &id, &source, NULL, LEDGER, -1)); break;
    default: OK(try_barrier(WORLD));
    }
}

CASE(each_wait_says_what_it_waits_for_and_finalize_gives_counts, EXACTLY(2), LASTING) {
    setenv("PHOTON_LOG", "info", true);
    ring = start_ring(SMALL);
    check_put_round(ring);
    if (my_rank == 1) {
        sleep_ms(LONG_ENOUGH_MS + 500 * settings.patience);
        OK(photon_wait(post_recv(0, ring.target, 7)));
        release_handle(wait_recv(0, 8), 0);
        await_done(post_send_request(0, SMALL, 9));
        notify(0, 1);
        OK(try_barrier(WORLD));
        /* The counts name the transport only while this rank is there. */
        await_exit_of(0);
        finalize();
        return;
    }
    capture_messages();
    run_threads(wait_in_one_way, 5);
    finalize();
    const char *said = captured_messages();
    check_contains(said, "waited 10 s for a receive buffer with tag 7 from rank 1, which is over ");
    check_contains(said, "waited 10 s for the FIN of request 0x100000001 from rank 1");
    check_contains(said, "waited 10 s for a send request with tag 9 from any rank");
    check_contains(said, "waited 10 s for a remote id from rank 1");
    check_contains(said, "waited 10 s for a contribution to a collective from rank 1");
    char counts[128];
    sprintf(counts, "rank 1: over %s; 2 posted, 0 failed, 0 live; %s 4 taken, 0 waiting",
            expected_transport(1), "of its ids, offers and messages");
    check_contains(said, counts);
}

static void await_warning_time(int timeout_ms, bool polls) {
    for (double end = seconds_now() + 2.5e-3 * timeout_ms; seconds_now() < end; sleep_ms(1))
        if (polls)
            expect_no_event(LEDGER);
}

CASE(operation_that_does_not_move_is_reported_once, EXACTLY(2), LASTING, .transports = "shm,tcp") {
    int timeout_ms = shorten_timeout();
    ring = start_ring(SMALL);
    check_put_round(ring);
    for (int polls = false; polls <= true; polls++) {
        barrier();
        if (my_rank == 1)
            continue;
        photon_rid request;
        uint64_t previous;
        stop_rank(1);
        capture_messages();
        OK(photon_fetch_add(1, &ring.next_target, 1, &previous, &request));
        await_warning_time(timeout_ms, polls);
        const char *said = captured_messages();
        check_contains(said, "warning: an operation has not moved for");
        check_contains(said, "rank 1, which is over ");
        CHECK_EQ(count_lines(said), 1);
        resume_rank(1);
        await_done(request);
    }
}

CASE(waiting_for_a_peer_to_post_or_join_is_no_warning, EXACTLY(2), .only_by_name = true) {
    int timeout_ms = shorten_timeout();
    ring = start_ring(SMALL);
    if (my_rank == 1) {
        await_warning_time(timeout_ms, false);
        serve_recv(0, ring.source, 1);
    }
    photon_rid offer = my_rank == 0 ? post_recv(1, ring.target, 1) : 0;
    OK(try_barrier(WORLD));
    if (my_rank == 0)
        await_done(offer);
}

CASE(polling_loop_says_what_it_waits_for, EXACTLY(2), LASTING) {
    int timeout_ms = shorten_timeout();
    setenv("PHOTON_LOG", "info", true);
    ring = start_ring(SMALL);
    capture_messages();
    for (int way = 0; way < 3; way++) {
        if (my_rank == 1)
            await_warning_time(timeout_ms, false);
        if (way == 0 && my_rank == 0)
            await_done(post_recv(1, ring.target, 1));
        else if (way == 0)
            serve_recv(0, ring.source, 1);
        else if (way == 1 && my_rank == 0)
            receive_message(NULL, ring.target);
        else if (way == 1)
            await_done(send_message(0, ring.source));
        else
            run_collective(WORLD, PHOTON_COLL_IBARRIER, NOTHING, NOTHING, NO_TYPE, 0, NO_OP);
    }
    const char *said = captured_messages();
    if (my_rank == 0) {
        check_contains(said, "s for the FIN of request 0x100000001 from rank 1");
        check_contains(said, "s for a message from any rank");
        check_contains(said, "s for a contribution to a collective from rank 1");
    }
}
