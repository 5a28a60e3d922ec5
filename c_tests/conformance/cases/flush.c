/* The ways to know that data has landed: a flush, an empty get, and the library's barrier. */
#include "harness/harness.h"

enum { ORIGIN = 0, TARGET = 1, PUTS = 20, WORD = sizeof(uint64_t) };

static photon_rid post_flush(int peer) {
    photon_rid request;
    OK(photon_post_flush(peer, &request));
    return request;
}

static void by_flush(int peer) {
    OK(photon_flush(peer));
}

static void by_flush_of_all(int peer) {
    (void)peer;
    OK(photon_flush(PHOTON_ANY_SOURCE));
}

static void by_posted_flush(int peer) {
    await_done(post_flush(peer));
}

static void by_posted_flush_of_all(int peer) {
    (void)peer;
    OK(photon_wait(post_flush(PHOTON_ANY_SOURCE)));
}

static void by_empty_get(int peer) {
    GET(peer, NOTHING, NOTHING, 7, 0, NO_RCE);
    expect_local(7);
}

static struct ring ring;

static void by_empty_direct_get(int peer) {
    await_done(direct_get(peer, slice(ring.target, 0, 0), ring.next_source));
}

static void by_empty_vectored_get(int peer) {
    buffer nothing = slice(ring.target, 0, 0);
    await_done(vectored(photon_post_os_getv_direct, peer, &nothing, &ring.next_source, 1));
}

static void (*const WAYS[])(int peer) = {
    by_flush,     by_flush_of_all,     by_posted_flush,       by_posted_flush_of_all,
    by_empty_get, by_empty_direct_get, by_empty_vectored_get,
};

static void post_packed_puts(size_t round) {
    fill(ring.source, pattern(my_rank, round));
    for (size_t i = 0; i < PUTS; i++)
        PUT(next_rank, slot(ring.source, i, SMALL), slot(ring.next_target, i, SMALL), 0, i, NO_LCE);
}

CASE(data_is_there_after_each_way_of_flushing) {
    ring = start_ring(PUTS * SMALL);
    for (size_t round = 0; round < COUNT_OF(WAYS) * scaled(30); round++) {
        post_packed_puts(round);
        WAYS[round % COUNT_OF(WAYS)](next_rank);
        barrier();
        check_pattern(ring.target, pattern(previous_rank, round));
        expect_remotes(PUTS, previous_rank);
        barrier();
    }
}

static _Atomic bool has_returned;
static size_t way;

static void flush_in_that_way(int peer) {
    WAYS[way](peer);
    has_returned = true;
}

/* An adapter may land the puts of a stopped process, so only these transports can show it. */
CASE(no_way_of_flushing_ends_while_the_target_is_stopped, EXACTLY(2), .transports = "shm,tcp") {
    ring = start_ring(PUTS * SMALL);
    check_put_round(ring);
    for (way = 0; way < COUNT_OF(WAYS); way++) {
        barrier();
        if (my_rank == TARGET) {
            expect_remotes(PUTS, ORIGIN);
            continue;
        }
        stop_rank(TARGET);
        post_packed_puts(way);
        has_returned = false;
        pthread_t flusher = spawn(flush_in_that_way, TARGET);
        linger();
        CHECK(!has_returned);
        resume_rank(TARGET);
        join(flusher);
    }
}

CASE(barrier_passes_only_when_the_members_puts_have_landed) {
    start();
    buffer source = new_registered(WORD), mine = new_registered(rank_count * WORD);
    buffer targets[MAX_RANKS];
    allgather(&mine, targets, sizeof mine);
    for (size_t round = 0; round < scaled(400); round++) {
        fill(source, pattern(my_rank, round));
        for (int peer = 0; peer < rank_count; peer++)
            PUT(peer, source, slot(targets[peer], my_rank, WORD), 0, round, NO_LCE);
        photon_coll kind = round % 2 ? PHOTON_COLL_BARRIER : PHOTON_COLL_IBARRIER;
        run_collective(WORLD, kind, NOTHING, NOTHING, NO_TYPE, 0, NO_OP);
        for (int peer = 0; peer < rank_count; peer++)
            check_pattern(slot(mine, peer, WORD), pattern(peer, round));
        for (int peer = 0; peer < rank_count; peer++)
            await_event(LEDGER);
        barrier();
    }
}

CASE(flush_covers_long_puts_and_atomics_that_report_nothing) {
    ring = start_ring(LARGE);
    uint64_t one = 1;
    buffer counter = new_registered(WORD), next_counter = buffer_of(next_rank, counter);
    uint64_t before = *(uint64_t *)bytes_of(counter);
    barrier();
    for (size_t i = 0; i < PUTS; i++) {
        PUT(next_rank, ring.source, ring.next_target, 0, 0, NO_LCE | NO_RCE);
        ATOMIC(next_rank, BYTES_IN(one), next_counter, PHOTON_UINT64, PHOTON_ATOMIC_SUM, 0, 0,
               NO_LCE | NO_RCE);
    }
    OK(photon_flush(PHOTON_ANY_SOURCE));
    barrier();
    CHECK_EQ(*(uint64_t *)bytes_of(counter), before + PUTS);
    check_pattern(ring.target, pattern(previous_rank, 0));
}

CASE(ids_that_are_held_back_delay_no_flush) {
    struct photon_config_t config = default_config();
    config.cap.max_rd = PUTS - 1;
    start_with(config);
    ring = new_ring(PUTS * SMALL);
    for (size_t i = 0; i < PUTS; i++) {
        PUT(next_rank, slot(ring.source, i, SMALL), slot(ring.next_target, i, SMALL), 0, i, NO_LCE);
        OK(photon_flush(next_rank));
    }
    barrier();
    check_pattern(ring.target, pattern(previous_rank, 0));
    expect_remotes(PUTS, previous_rank);
    await_no_requests();
}

CASE(flush_reports_a_refused_put_once, EXACTLY(2), .transports = "shm,tcp", .may_print = true) {
    ring = start_ring(SMALL);
    /* With no key, only the target can tell that the address is wrong. */
    buffer nowhere = without_key(buffer_of(next_rank, new_unregistered(SMALL)));
    PUT(next_rank, ring.source, nowhere, 0, 1, NO_LCE);
    FAILS(photon_flush(next_rank));
    OK(photon_flush(next_rank));
    expect_failed_operation(PHOTON_OK, 0, next_rank);

    PUT(next_rank, ring.source, nowhere, 0, 1, NO_LCE);
    FAILS(photon_wait(post_flush(PHOTON_ANY_SOURCE)));
    check_contains(photon_last_error(), my_rank ? "with rank 0" : "with rank 1");
    expect_failed_operation(PHOTON_OK, 0, next_rank);

    PUT(next_rank, ring.source, nowhere, 0, 1, NO_LCE);
    expect_failed_operation(PHOTON_OK, 0, next_rank);
    OK(photon_flush(PHOTON_ANY_SOURCE));
    check_put_round(ring);
}

CASE(flush_reports_a_refused_get_from_the_own_rank, EXACTLY(1), .may_print = true) {
    ring = start_ring(MEDIUM);
    unregister_range(ring.source);
    GET(my_rank, ring.target, ring.source, 1, 0, NO_RCE);
    FAILS(photon_flush(my_rank));
    OK(photon_flush(my_rank));
    expect_failed_operation(PHOTON_OK, 1, my_rank);
}

CASE(peer_that_left_with_everything_fails_no_flush, EXACTLY(2)) {
    ring = start_ring(PUTS * SMALL);
    if (my_rank == TARGET) {
        expect_remotes(PUTS, ORIGIN);
        finalize();
        return;
    }
    post_packed_puts(0);
    await_no_requests();
    await_exit_of(TARGET);
    OK(photon_flush(TARGET));
    OK(photon_flush(PHOTON_ANY_SOURCE));
    finalize();
}

CASE(flush_fails_if_the_target_dies_first, EXACTLY(2), .transports = "shm,tcp",
     .may_print = true) {
    ring = start_ring(PUTS * SMALL);
    check_put_round(ring);
    barrier();
    while (my_rank == TARGET)
        sleep_ms(100);
    stop_rank(TARGET);
    post_packed_puts(0);
    photon_rid request = post_flush(TARGET);
    kill_rank(TARGET);
    FAILS(photon_wait(request));
    FAILS(photon_flush(TARGET));
    finalize();
}
