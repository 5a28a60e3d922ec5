/* Operations finish with no further call on either side. */
#include "harness/harness.h"

/* Runs each size on busy ranks, and then on ranks whose library has had time to fall asleep. */
static void check_awake_and_asleep(void (*check)(struct ring)) {
    struct ring whole = start_ring(LARGE);
    for (int asleep = 0; asleep <= 1; asleep++) {
        FOR_EACH_SIZE(size) {
            blank(whole.target);
            barrier();
            if (asleep)
                linger();
            check(ring_slice(whole, 0, size));
        }
    }
}

static void put_and_watch_memory(struct ring ring) {
    PUT(next_rank, ring.source, ring.next_target, 1, 2, 0);
    await_announced_pattern(ring.target, pattern(previous_rank, 0));
    barrier();
    expect_local(1);
    expect_remote(2, previous_rank);
}

CASE(put_lands_while_both_sides_watch_memory) {
    check_awake_and_asleep(put_and_watch_memory);
}

static void get_and_watch_memory(struct ring ring) {
    GET(next_rank, ring.target, ring.next_source, 1, 2, 0);
    await_each_byte(ring.target, pattern(next_rank, 0));
    barrier();
    expect_local(1);
    expect_remote(2, previous_rank);
}

CASE(get_lands_while_both_sides_watch_memory) {
    check_awake_and_asleep(get_and_watch_memory);
}

CASE(direct_transfers_land_while_both_sides_watch_memory) {
    struct ring ring = start_ring(LARGE);
    buffer fetched = new_registered(LARGE);
    photon_rid put = direct_put(next_rank, ring.source, ring.next_target);
    photon_rid get = direct_get(next_rank, fetched, ring.next_source);
    await_pattern(ring.target, pattern(previous_rank, 0));
    await_each_byte(fetched, pattern(next_rank, 0));
    barrier();
    await_done(put);
    await_done(get);
}

CASE(long_queue_drains_while_both_sides_watch_memory) {
    enum { SIZE = 100 };
    size_t count = scaled(20000);
    struct ring ring = start_ring(count * SIZE);
    for (size_t i = 0; i < count; i++)
        PUT(next_rank, slot(ring.source, i, SIZE), slot(ring.next_target, i, SIZE), i, i, 0);
    await_announced_pattern(ring.target, pattern(previous_rank, 0));
    barrier();
    expect_locals(count);
    expect_remotes(count, previous_rank);
}

CASE(local_ids_come_while_the_target_sits_in_a_barrier, .min_ranks = 2) {
    struct ring ring = start_ring(LARGE);
    size_t count = scaled(1000);
    if (my_rank == 0) {
        for (size_t i = 0; i < count; i++) {
            struct ring part = ring_slice(ring, 0, mixed_size(i, 101));
            if (i % 3)
                PUT(1, part.source, part.next_target, i, 0, 0);
            else
                GET(1, part.target, part.next_source, i, 0, 0);
        }
        expect_locals(count);
        await_no_requests();
    }
    barrier();
    for (size_t i = 0; my_rank == 1 && i < count; i++)
        expect_remote(0, 0);
}

CASE(remote_id_of_a_get_comes_while_the_initiator_sits_in_a_barrier, .min_ranks = 2) {
    struct ring ring = start_ring(LARGE);
    FOR_EACH_SIZE(size) {
        if (my_rank == 0)
            GET(1, slice(ring.target, 0, size), ring.next_source, 1, 2, 0);
        if (my_rank == 1)
            expect_remote(2, 0);
        barrier();
        if (my_rank == 0) {
            expect_local(1);
            check_pattern(slice(ring.target, 0, size), pattern(1, 0));
        }
    }
}

CASE(rendezvous_needs_each_side_only_in_turn, .min_ranks = 2) {
    struct ring ring = start_ring(LARGE);
    photon_rid request = 0;
    if (my_rank == 0)
        request = post_recv(1, ring.target, 1);
    barrier();
    if (my_rank == 1) {
        request = wait_recv(0, 1);
        os_put(request, 0, ring.source, 0);
        send_fin(request, 0);
    }
    barrier();
    if (my_rank == 0) {
        await_done(request);
        check_pattern(ring.target, pattern(1, 0));
    }
    barrier();
    if (my_rank == 1)
        await_done(request);
}

/* HPX-5 shuts down so: the receiver takes the last message and at once stops calling. */
CASE(local_id_comes_after_the_target_stops_probing, .min_ranks = 2) {
    struct ring ring = start_ring(MEDIUM);
    for (size_t round = 0; round < scaled(100); round++) {
        if (my_rank == 0) {
            PUT(1, slice(ring.source, 0, round % 2 ? MEDIUM : SMALL), ring.next_target, 1, 2, 0);
            expect_local(1);
            await_no_requests();
        }
        if (my_rank == 1)
            expect_remote(2, 0);
        barrier();
    }
}

static void post_to_stopped_rank(struct ring ring, size_t count) {
    stop_rank(1);
    for (size_t i = 0; i < count; i++)
        PUT(1, slice(ring.source, 0, mixed_size(i, 500)), ring.next_target, i, i, 0);
    GET(1, ring.target, ring.next_source, count, 0, NO_RCE);
}

static void check_stopped_rank_catches_up(struct ring ring, size_t count) {
    if (my_rank == 0) {
        resume_rank(1);
        expect_locals(count + 1);
        check_pattern(ring.target, pattern(1, 0));
    } else {
        expect_remotes(count, 0);
        check_pattern(ring.target, pattern(0, 0));
    }
}

CASE(posts_do_not_wait_for_a_stopped_peer_never_used_before, EXACTLY(2)) {
    struct ring ring = start_ring(LARGE);
    size_t count = 500 + scaled(5000);
    if (my_rank == 0)
        post_to_stopped_rank(ring, count);
    check_stopped_rank_catches_up(ring, count);
}

CASE(stopped_peer_is_not_dead, EXACTLY(2), .may_print = true) {
    int timeout_ms = shorten_timeout();
    struct ring ring = start_ring(LARGE);
    size_t count = 500 + scaled(5000);
    check_put_round(ring_slice(ring, 0, SMALL));
    if (my_rank == 0) {
        post_to_stopped_rank(ring, count);
        sleep_ms(timeout_ms * 3 / 2);
        OK(photon_peer_status(1));
    }
    check_stopped_rank_catches_up(ring, count);
}

/* The pauses sweep across the moments at which a library decides to sleep. */
CASE(no_wake_up_is_lost_at_any_pause, EXACTLY(2)) {
    struct ring ring = start_ring(SMALL);
    for (size_t round = 0; round < scaled(300); round++) {
        if (my_rank == (int)(round % 2)) {
            double until = seconds_now() + 1e-6 * (1 << round / 2 % 12) * (1 + round % 7 / 7.0);
            while (seconds_now() < until) {
            }
            PUT(next_rank, fill(ring.source, pattern(my_rank, round)), ring.next_target, 0, round,
                NO_LCE);
        } else {
            await_announced_pattern(ring.target, pattern(previous_rank, round));
            expect_remote(round, previous_rank);
        }
    }
}
