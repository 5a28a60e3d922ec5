/* Floods, and the two bounds that `cap.max_rd` sets. */
#include "harness/harness.h"

#include <stdlib.h>

enum { BOUND = 16, BEYOND = 8 };

static struct ring start_bounded_ring(size_t size) {
    struct photon_config_t config = default_config();
    config.cap.max_rd = BOUND;
    start_with(config);
    return new_ring(size);
}

/* HPX-5 has no flow control, and treats "try again" as fatal. */
CASE(everyone_floods_before_anyone_probes) {
    enum { SIZE = 8 };
    size_t count = scaled(200000) / (rank_count > 3 ? 8 : 1);
    struct ring ring = start_ring(count * SIZE);
    for (size_t i = 0; i < count; i++)
        PUT(next_rank, slot(ring.source, i, SIZE), slot(ring.next_target, i, SIZE), i, i, 0);
    barrier();
    expect_locals(count);
    expect_remotes(count, previous_rank);
    check_pattern(ring.target, pattern(previous_rank, 0));
}

CASE(flood_of_gets_is_queued) {
    enum { SIZE = 64 };
    size_t count = scaled(20000) / rank_count + 1;
    struct ring ring = start_ring(count * SIZE);
    for (size_t i = 0; i < count; i++)
        GET(next_rank, slot(ring.target, i, SIZE), slot(ring.next_source, i, SIZE), i, 7, 0);
    expect_locals(count);
    check_pattern(ring.target, pattern(next_rank, 0));
    for (size_t i = 0; i < count; i++)
        expect_remote(7, previous_rank);
}

CASE(ledger_entries_does_not_limit_offers_or_fins) {
    enum { SIZE = 1000 };
    size_t count = 100 + scaled(2000);
    struct photon_config_t config = default_config();
    config.cap.ledger_entries = config.cap.default_rd = 8;
    start_with(config);
    struct ring ring = new_ring(count * SIZE);
    photon_rid *posted = calloc(2 * count, sizeof *posted);
    CHECK(posted);
    for (size_t i = 0; i < count; i++) {
        posted[2 * i] = post_send(next_rank, slot(ring.source, i, SIZE), 1);
        posted[2 * i + 1] = post_recv(next_rank, ring.target, 2);
    }
    barrier();
    for (size_t i = 0; i < count; i++) {
        serve_send(previous_rank, slot(ring.target, i, SIZE), 1);
        release_handle(wait_recv(previous_rank, 2), previous_rank);
    }
    barrier();
    check_pattern(ring.target, pattern(previous_rank, 0));
    for (size_t i = 0; i < 2 * count; i++)
        await_done(posted[i]);
    free(posted);
}

static void check_every_post_is_refused(struct ring ring) {
    uint8_t *bytes = bytes_of(ring.source);
    photon_rid id;
    FAILS(try_put(next_rank, ring.source, ring.next_target, 0, 0, 0));
    FAILS(try_get(next_rank, ring.target, ring.next_source, 0, 0, 0));
    FAILS(photon_post_recv_buffer_rdma(next_rank, bytes, SMALL, 1, &id));
    FAILS(photon_post_send_buffer_rdma(next_rank, bytes, SMALL, 1, &id));
    FAILS(photon_post_send_request_rdma(next_rank, SMALL, 1, &id));
    FAILS(photon_post_os_put_direct(next_rank, bytes, SMALL, &ring.next_target, 0, &id));
    FAILS(photon_post_os_get_direct(next_rank, bytes, SMALL, &ring.next_source, 0, &id));
    FAILS(try_vectored(photon_post_os_putv_direct, next_rank, &ring.source, &ring.next_target, 1,
                       &id));
    FAILS(try_atomic(next_rank, ring.source, ring.next_target, PHOTON_INT8, PHOTON_ATOMIC_SUM, 0, 0,
                     0));
    FAILS(photon_send(ADDRESS_OF(next_rank), bytes, SMALL, 0, &id));
}

CASE(posts_fail_at_the_bound_on_live_requests, .may_print = true) {
    struct ring ring = start_bounded_ring(SMALL);
    for (int i = 0; i < BOUND; i++)
        PUT(next_rank, ring.source, ring.next_target, 1, 0, NO_RCE);
    check_every_post_is_refused(ring);
    CHECK_EQ(probe(next_rank, LEDGER).remaining, BOUND);
    if (next_rank != my_rank)
        await_done(direct_get(my_rank, new_registered(SMALL), ring.source));

    expect_local(1);
    PUT(next_rank, ring.source, ring.next_target, 1, 0, NO_RCE);
    check_every_post_is_refused(ring);
    for (int i = 0; i < BOUND; i++)
        expect_local(1);
}

CASE(suppressed_requests_free_their_places_unprobed) {
    struct ring ring = start_bounded_ring(MEDIUM);
    buffer fetched = new_registered(SMALL);
    for (int i = 0; i < 4 * BOUND; i++) {
        PUT(next_rank, ring.source, ring.next_target, 0, 0, NO_LCE | NO_RCE);
        await_done(direct_get(next_rank, fetched, ring.next_target));
    }
}

/* Collective: leaves each rank with as many unprobed ids as it may hold. */
static void fill_next_rank_with_ids(void) {
    for (int i = 0; i < BOUND; i++)
        PUT(next_rank, NOTHING, NOTHING, i, i, 0);
    expect_locals(BOUND);
}

CASE(only_ids_wait_at_the_bound_on_unprobed_events) {
    struct ring ring = start_bounded_ring(BEYOND * MEDIUM);
    fill_next_rank_with_ids();
    photon_rid posted = post_recv(previous_rank, ring.target, 1);
    photon_rid handle = wait_recv(next_rank, 1);

    for (int i = 0; i < BEYOND; i++)
        PUT(next_rank, slot(ring.source, i, MEDIUM), slot(ring.next_target, i, MEDIUM), i,
            BOUND + i, 0);
    release_handle(handle, next_rank);
    await_done(posted);
    await_announced_pattern(ring.target, pattern(previous_rank, 0));
    linger();
    expect_no_event(EVQ);
    CHECK_EQ(probe(next_rank, EVQ).remaining, BEYOND);
    barrier();

    expect_remotes(BOUND + BEYOND, previous_rank);
    expect_locals(BEYOND);
}

CASE(waiting_id_goes_as_soon_as_one_is_probed) {
    start_bounded_ring(SMALL);
    fill_next_rank_with_ids();
    PUT(next_rank, NOTHING, NOTHING, 1, BOUND, 0);
    barrier();
    expect_remote(0, previous_rank);
    expect_local(1);
    for (int id = 1; id <= BOUND; id++)
        expect_remote(id, previous_rank);
}

CASE(waiting_ids_go_while_their_sender_sits_in_a_barrier, .min_ranks = 2) {
    start_bounded_ring(SMALL);
    if (my_rank == 0) {
        fill_next_rank_with_ids();
        for (int i = 0; i < BEYOND; i++)
            notify(1, BOUND + i);
        linger();
        CHECK_EQ(probe(1, EVQ).remaining, BEYOND);
    }
    barrier();
    if (my_rank == 1)
        expect_remotes(BOUND + BEYOND, 0);
    barrier();
}

CASE(send_requests_wait_at_the_bound_on_unprobed_events) {
    start_bounded_ring(SMALL);
    for (int tag = 0; tag < BOUND; tag++)
        await_done(post_send_request(next_rank, SMALL, tag));
    photon_rid waiting = post_send_request(next_rank, SMALL, BOUND);
    linger();
    CHECK(!is_done(waiting));
    barrier();
    for (int tag = 0; tag <= BOUND; tag++)
        OK(photon_wait_send_request_rdma(tag));
    await_done(waiting);
}

CASE(finalize_does_not_wait_for_a_peer_to_probe, EXACTLY(2), .may_print = true) {
    start_bounded_ring(SMALL);
    if (my_rank == 0) {
        fill_next_rank_with_ids();
        notify(1, BOUND);
        finalize();
    }
    barrier();
    if (my_rank == 1) {
        expect_remotes(BOUND, 0);
        finalize();
    }
}

/* An atomic stays live until the target has answered, so a flood always reaches the bound. */
CASE(flood_with_no_local_ids_waits_for_the_transport) {
    const size_t count = 20 * BOUND;
    struct ring ring = start_bounded_ring(MEDIUM);
    uint64_t one = 1, *word = (uint64_t *)bytes_of(ring.target), before = *word;
    struct ring rest = ring_slice(ring, sizeof one, MEDIUM - sizeof one);
    buffer fetched = new_registered(MEDIUM);
    barrier();
    for (size_t i = 0; i < count; i++) {
        ATOMIC(next_rank, BYTES_IN(one), ring.next_target, PHOTON_UINT64, PHOTON_ATOMIC_SUM, 0, 0,
               NO_LCE | NO_RCE);
        PUT(next_rank, rest.source, rest.next_target, 0, 0, NO_LCE | NO_RCE);
        GET(next_rank, fetched, ring.next_source, 0, 0, NO_LCE | NO_RCE);
    }
    OK(try_barrier(WORLD));
    CHECK_EQ(*word, before + count);
}

CASE(post_with_no_local_id_fails_at_once_if_only_a_probe_makes_room, .may_print = true) {
    start_bounded_ring(SMALL);
    fill_next_rank_with_ids();
    for (int i = 0; i < BOUND; i++)
        notify(next_rank, BOUND + i);
    FAILS(try_put(next_rank, NOTHING, NOTHING, 0, 0, NO_LCE));
    barrier();
    expect_remotes(2 * BOUND, previous_rank);
}
