/* The calls of photon_ext.h, and the small ones that belong to no family. */
#include "harness/harness.h"

#include <photon_io.h>
#include <string.h>
#include <time.h>

/* Exported for Fortran, and in no header. */
void photon_gettime_(double *seconds);

CASE(gettime_gives_wall_clock_seconds_without_init, EXACTLY(1), .may_print = true) {
    double before, after;
    photon_gettime_(&before);
    sleep_ms(2);
    photon_gettime_(&after);
    CHECK(after > before);
    CHECK(after > time(NULL) - 60 && after < time(NULL) + 60);
    photon_gettime_(NULL);
}

CASE(io_calls_say_that_there_is_no_forwarder, EXACTLY(1), .may_print = true) {
    char file[] = "file";
    FAILS(photon_io_init(file, 0, NULL, 1));
    start();
    CHECK_EQ(photon_io_init(file, 0, NULL, 1), PHOTON_ERROR);
    check_contains(photon_last_error(), "forwarder");
    FAILS(photon_wait(0));
    CHECK_EQ(photon_io_finalize(), PHOTON_ERROR);
    check_contains(photon_last_error(), "forwarder");
    photon_io_print_info(NULL);
}

static void fail_differently(int unused) {
    (void)unused;
    CHECK_EQ(strlen(photon_last_error()), 0);
    FAILS(photon_wait(0));
}

CASE(last_error_belongs_to_the_thread_and_survives_success, EXACTLY(1), .may_print = true) {
    start();
    CHECK_EQ(strlen(photon_last_error()), 0);
    FAILS(photon_peer_status(4321));
    join(spawn(fail_differently, 0));
    check_traffic();
    check_contains(photon_last_error(), "4321");
}

CASE(every_pair_knows_its_transport_without_the_peers_help) {
    start();
    for (int turn = 0; turn < rank_count; turn++) {
        for (int peer = 0; my_rank == turn && peer < rank_count; peer++) {
            check_transport_to(peer);
            OK(photon_peer_status(peer));
        }
        barrier();
    }
}

static struct event sleep_for_event(int peer, int flags, int timeout_ms) {
    struct event event;
    memset(&event, UNTOUCHED, sizeof event);
    event.result = photon_wait_completion(peer, &event.found, &event.remaining, &event.id,
                                          &event.source, NULL, flags, timeout_ms);
    return event;
}

CASE(wait_completion_times_out_with_no_event) {
    start();
    notify(next_rank, 1);
    const int timeouts_ms[] = {0, 30};
    for (size_t i = 0; i < COUNT_OF(timeouts_ms); i++) {
        double began = seconds_now();
        struct event event = sleep_for_event(PHOTON_ANY_SOURCE, EVQ, timeouts_ms[i]);
        OK(event.result);
        CHECK(event.found == 0 && event.id.u64 == 0);
        CHECK(seconds_now() - began >= timeouts_ms[i] / 1000.0);
    }
    expect_remote(1, previous_rank);
}

static void expect_to_be_woken(int peer, int flags, uint64_t id) {
    struct event event = sleep_for_event(peer, flags, -1);
    OK(event.result);
    CHECK_EQ(event.found, 1);
    CHECK_EQ(event.id.u64, id);
    CHECK_EQ(event.source, peer);
}

CASE(wait_completion_wakes_for_local_and_remote_ids) {
    struct ring ring = start_ring(LARGE);
    for (size_t round = 0; round < 3 + scaled(100); round++) {
        size_t size = mixed_size(round, 50);
        if (my_rank == 0 && round < 3)
            linger();
        PUT(next_rank, slice(ring.source, 0, size), ring.next_target, round, round, 0);
        expect_to_be_woken(PHOTON_ANY_SOURCE, EVQ, round);
        expect_to_be_woken(previous_rank, LEDGER, round);
        check_pattern(slice(ring.target, 0, size), pattern(previous_rank, 0));
    }
}

static void sleep_or_post(int role) {
    if (role == 0)
        expect_to_be_woken(PHOTON_ANY_SOURCE, EVQ, 1);
    if (role == 1)
        expect_to_be_woken(previous_rank, LEDGER, 2);
    if (role == 2) {
        linger();
        PUT(next_rank, NOTHING, NOTHING, 1, 2, 0);
    }
}

CASE(wait_completion_wakes_for_another_threads_post) {
    start();
    run_threads(sleep_or_post, 3);
}

static uint64_t called_with;

static void remember_id(photon_cid id) {
    called_with = id.u64;
}

CASE(wait_completion_runs_the_callback, .max_ranks = 2) {
    start();
    PUT(next_rank, NOTHING, NOTHING, 77, 0, NO_RCE);
    photon_cid id;
    int found, source;
    OK(photon_wait_completion(PHOTON_ANY_SOURCE, &found, NULL, &id, &source, remember_id,
                              PHOTON_PROBE_ANY, -1));
    CHECK(found && id.u64 == 77 && called_with == 77);
}

CASE(wait_completion_on_a_gone_peer_fails_after_its_last_id, EXACTLY(2), .may_print = true) {
    start();
    if (my_rank == 1) {
        notify(0, 5);
        linger();
    } else {
        expect_to_be_woken(1, LEDGER, 5);
        FAILS(sleep_for_event(1, LEDGER, -1).result);
    }
    finalize();
}
