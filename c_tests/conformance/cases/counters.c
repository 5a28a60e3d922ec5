/* photon_peer_counters and photon_endpoint_counters. */
#include "harness/endpoints.h"

#include <string.h>

typedef struct photon_counters_t counters;

static counters counters_of(int peer) {
    counters now;
    OK(photon_peer_counters(peer, &now));
    CHECK_EQ(now.sent.total, now.sent.framed + now.sent.direct + now.sent.mapped);
    CHECK_EQ(now.received.total, now.received.framed + now.received.direct + now.received.mapped);
    return now;
}

CASE(unused_peer_has_only_zeroes_and_stays_unconnected, EXACTLY(2)) {
    start();
    for (int i = 0; i < 2; i++) {
        counters now = counters_of(next_rank);
        CHECK_EQ(strlen(now.transport), 0);
        CHECK(!memcmp(&now, &(counters){.transport = now.transport}, sizeof now));
        linger();
    }
    barrier();
}

CASE(every_byte_of_a_put_or_a_get_is_counted_once_by_one_route, EXACTLY(2)) {
    struct ring whole = start_ring(LARGE);
    uint64_t operations = 0, bytes = 0;
    FOR_EACH_SIZE(size) {
        struct ring ring = ring_slice(whole, 0, size);
        for (size_t i = 0; i < scaled(10); i++, operations += 2, bytes += size) {
            if (my_rank == 1) {
                expect_remote(2, 0);
                continue;
            }
            PUT(1, ring.source, ring.next_target, 1, 2, 0);
            expect_local(1);
            GET(1, slice(ring.target, 0, size / 2), ring.next_source, 3, 0, NO_RCE);
            expect_local(3);
        }
    }
    barrier();
    counters both[2], ours = counters_of(next_rank);
    allgather(&ours, both, sizeof ours);
    CHECK(!strcmp(ours.transport, expected_transport(next_rank)));
    CHECK_EQ(both[0].posted, operations);
    CHECK_EQ(both[0].sent.total, bytes);
    CHECK_EQ(both[0].received.total, bytes / 2);
    CHECK_EQ(both[1].posted, 0);
    CHECK_EQ(both[1].taken, operations / 2);
    /* The target sees what goes in frames, and nothing else. */
    CHECK_EQ(both[1].received.total, both[0].sent.framed);
    CHECK_EQ(both[1].sent.total, both[0].received.framed);
    CHECK(both[0].frames_sent >= operations / 2 && both[1].frames_received >= operations / 2);
    CHECK_EQ(ours.failed + ours.live + ours.queued + ours.in_flight + ours.untaken, 0);
}

CASE(strided_transfer_is_one_operation_with_all_its_bytes, EXACTLY(2)) {
    enum { BLOCK = 64 << 10, BLOCKS = 8, LAYOUT = 64 };
    struct ring ring = start_ring(BLOCKS * BLOCK);
    buffer pooled = buffer_of(next_rank, pool_alloc(BLOCKS * BLOCK));
    struct photon_stride_t rows = {BLOCKS, BLOCK, BLOCK};
    for (int i = 0; my_rank == 0 && i < 4; i++) {
        const counters before = counters_of(1);
        const size_t block = i % 2 ? 8 : BLOCK - 8;
        OK(photon_put_strided(1, &ring.source, i < 2 ? &ring.next_target : &pooled, block, &rows, 1,
                              by_value(1), by_value(0), NO_RCE));
        expect_local(1);
        CHECK_EQ(counters_of(1).posted, before.posted + 1);
        CHECK(counters_of(1).sent.total - before.sent.total >= BLOCKS * block);
        /* Pieces that the channel hands back go again, in frames. */
        CHECK_AT_MOST(counters_of(1).sent.framed - before.sent.framed, BLOCKS * block + 2 * LAYOUT);
    }
    barrier();
}

CASE(rendezvous_is_one_operation_at_each_end, EXACTLY(2)) {
    struct ring ring = start_ring(MEDIUM);
    if (my_rank == 0)
        serve_recv(1, ring.source, 7);
    else
        OK(photon_wait(post_recv(0, ring.target, 7)));
    counters now = counters_of(next_rank);
    CHECK(now.posted == 1 && now.live == 0 && now.taken == (my_rank == 0));
}

CASE(pool_of_a_neighbour_is_mapped_and_its_owner_sees_nothing, EXACTLY(2), .transports = "shm") {
    start();
    buffer ours = pool_alloc(MEDIUM), theirs = buffer_of(next_rank, ours);
    await_done(direct_put(next_rank, new_registered(MEDIUM), theirs));
    await_done(direct_get(next_rank, new_registered(SMALL), theirs));
    barrier();
    counters now = counters_of(next_rank);
    CHECK_EQ(now.sent.mapped, MEDIUM);
    CHECK_EQ(now.received.mapped, SMALL);
    CHECK_EQ(now.sent.total + now.received.total, MEDIUM + SMALL);
}

CASE(work_is_queued_until_the_peer_answers, EXACTLY(2), .transports = "shm,tcp") {
    enum { COUNT = 5 };
    struct ring ring = start_ring(SMALL);
    barrier();
    if (my_rank == 0) {
        stop_rank(1);
        for (int i = 0; i < COUNT; i++)
            PUT(1, ring.source, ring.next_target, i, i, 0);
        counters waiting = counters_of(1);
        resume_rank(1);
        CHECK(waiting.queued == COUNT && waiting.live == COUNT && waiting.sent.total == 0);
        expect_locals(COUNT);
        OK(photon_flush(1));
        CHECK_EQ(counters_of(1).queued + counters_of(1).live, 0);
    }
    barrier();
    if (my_rank == 1) {
        CHECK(counters_of(0).untaken == COUNT && counters_of(0).taken == 0);
        expect_remotes(COUNT, 0);
        CHECK(counters_of(0).untaken == 0 && counters_of(0).taken == COUNT);
    }
}

CASE(refused_post_counts_nothing_and_counts_outlast_the_peer, EXACTLY(2), .may_print = true) {
    struct ring ring = start_ring(MEDIUM);
    check_put_round(ring);
    barrier();
    if (my_rank == 1)
        exit_now();
    counters before = counters_of(1);
    await_exit_of(1);
    while (photon_peer_status(1) == PHOTON_OK)
        sleep_ms(1);
    FAILS(try_put(1, ring.source, ring.next_target, 1, 2, 0));
    counters after = counters_of(1);
    CHECK_EQ(strlen(after.transport), 0);
    CHECK(after.posted == before.posted && after.sent.total == MEDIUM);
    CHECK(before.frames_sent > 0 && after.frames_sent >= before.frames_sent);
    finalize();
}

CASE(endpoint_counts_its_messages_and_window_transfers, BETWEEN_TWO) {
    photonEndpoint endpoint = pair_up(NULL);
    buffer block = new_unregistered(LARGE);
    if (my_rank == SERVER) {
        send_window(endpoint, lend(endpoint, block, BOTH_RIGHTS));
    } else {
        window remote = receive_window(endpoint);
        OK(try_write(endpoint, block, remote, 0));
        OK(try_read(endpoint, slice(block, 0, MEDIUM), remote, 0));
    }
    barrier();
    counters now;
    OK(photon_endpoint_counters(endpoint, &now));
    CHECK(!strcmp(now.transport, expected_transport(next_rank)));
    CHECK_EQ(now.posted, my_rank == SERVER ? 1 : 2);
    CHECK_EQ(now.taken, my_rank == CLIENT);
    if (my_rank == CLIENT) {
        CHECK_EQ(now.sent.total, LARGE);
        CHECK_EQ(now.received.total, MEDIUM + PHOTON_WINDOW_WIRE_SIZE);
        CHECK_EQ(now.failed + now.live + now.untaken, 0);
    }
    barrier();
    OK(photon_endpoint_close(endpoint));
}
