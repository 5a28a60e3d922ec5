/* Ranks that finalize, exit or are killed while others carry on. */
#include "harness/harness.h"

#include <stdlib.h>
#include <unistd.h>

enum { SURVIVOR = 0, LEAVER = 1, BYSTANDER = 2 };

static void await_gone(int peer) {
    int status;
    while ((status = photon_peer_status(peer)) == PHOTON_OK)
        sleep_ms(1);
    CHECK_EQ(status, PHOTON_ERROR);
}

/* The leaver sends to the next rank, which makes no call until the leaver is gone. */
static void check_sent_data_outlives_sender(void (*leave)(void), bool await_local_ids) {
    enum { SIZE = 100 };
    size_t count = scaled(5000);
    struct ring ring = start_ring(count * SIZE + LARGE);
    if (my_rank == LEAVER) {
        PUT(next_rank, slice(ring.source, count * SIZE, LARGE),
            slice(ring.next_target, count * SIZE, LARGE), count, 0, NO_RCE);
        for (size_t i = 0; i < count; i++)
            PUT(next_rank, slot(ring.source, i, SIZE), slot(ring.next_target, i, SIZE), i, i, 0);
        if (await_local_ids)
            expect_locals(count + 1);
        leave();
        return;
    }
    await_exit_of(LEAVER);
    if (previous_rank == LEAVER) {
        expect_remotes(count, LEAVER);
        check_pattern(ring.target, pattern(LEAVER, 0));
    }
    expect_no_event(PHOTON_PROBE_ANY);
    finalize();
}

CASE(finalize_sends_what_was_accepted, .min_ranks = 2) {
    check_sent_data_outlives_sender(finalize, false);
}

CASE(what_completed_locally_arrives_after_exit, .min_ranks = 2) {
    check_sent_data_outlives_sender(exit_now, true);
}

/* HPX-5 never finalizes. Under the launcher, which fails the job if any rank exits badly. */
CASE(all_ranks_exit_without_finalize, .uses_launcher = true) {
    start();
    check_traffic();
    notify(next_rank, 1);
    barrier();
    exit_now();
}

CASE(first_and_last_message_races_with_finalize, .min_ranks = 2) {
    chance skew = new_chance(my_rank);
    for (size_t round = 0; round < scaled(200) * settings.effort / rank_count + 1; round++) {
        start();
        usleep(any_magnitude(&skew, 1000) - 1);
        /* Every other round, the last rank is never used. */
        int senders = rank_count - 1 - round % 2;
        for (int i = 0; my_rank == 0 && i < senders; i++)
            CHECK_EQ(await_event(LEDGER).id.u64, round);
        if (my_rank > 0 && my_rank <= senders)
            notify(0, round);
        finalize();
    }
}

CASE(offers_outlive_their_sender_and_then_waits_fail, EXACTLY(2), .may_print = true) {
    struct ring ring = start_ring(SMALL);
    if (my_rank == LEAVER) {
        post_send(SURVIVOR, ring.source, 1);
        finalize();
        return;
    }
    await_exit_of(LEAVER);
    await_gone(LEAVER);
    serve_send(LEAVER, ring.target, 1);
    check_pattern(ring.target, pattern(LEAVER, 0));

    photon_rid handle;
    FAILS(photon_wait_send_buffer_rdma(LEAVER, ANY_SIZE, PHOTON_ANY_TAG, &handle));
    FAILS(photon_wait_recv_buffer_rdma(LEAVER, ANY_SIZE, PHOTON_ANY_TAG, &handle));
    CHECK(!probe(LEAVER, PHOTON_PROBE_ANY).found);
    await_no_requests();
    finalize();
}

CASE(finalize_gives_up_on_a_peer_stopped_in_a_copy, EXACTLY(2), .transports = "shm,fabric",
     .may_print = true) {
    shorten_timeout();
    struct ring ring = start_ring(scaled(32 * MIB));
    if (my_rank == LEAVER) {
        /* A put fails if this rank was stopped before it, since the other has then left. */
        PUT(SURVIVOR, ring.source, ring.next_target, 0, 0, NO_LCE | NO_RCE);
        for (int i = 1; i < 32; i++)
            if (try_put(SURVIVOR, ring.source, ring.next_target, i, i, NO_LCE | NO_RCE) != PHOTON_OK)
                break;
    } else {
        await_pattern(slice(ring.target, 0, 8), pattern(LEAVER, 0));
        stop_rank(LEAVER);
        /* The peer may have been stopped between two copies. */
        if (photon_finalize() != PHOTON_OK)
            check_contains(photon_last_error(), "(PHOTON_TIMEOUT)");
        CHECK(!photon_initialized());
        resume_rank(LEAVER);
    }
    barrier();
    if (my_rank == LEAVER)
        finalize();
}

/* The counts lie on both sides of a lap of the ring. */
CASE(orderly_end_is_known_after_any_amount_of_traffic, EXACTLY(2), .transports = "shm") {
    for (size_t count = 507; count < 515; count++) {
        struct ring ring = start_ring(SMALL);
        if (my_rank == LEAVER) {
            post_send(SURVIVOR, ring.source, 1);
            for (size_t i = 0; i < count; i++)
                notify(SURVIVOR, i);
            barrier();
        } else {
            expect_remotes(count, LEAVER);
            barrier();
            await_gone(LEAVER);
            serve_send(LEAVER, ring.target, 1);
        }
        finalize();
        barrier();
    }
}

/* Collective, but returns only on the survivor. A bystander shows that other peers carry on. */
static void leave_the_rest_to_the_survivor(void) {
    if (my_rank == SURVIVOR)
        return;
    if (my_rank == BYSTANDER) {
        expect_remote(1, SURVIVOR);
        notify(SURVIVOR, 2);
    }
    await_exit_of(SURVIVOR);
    CHECK(my_rank != LEAVER);
    finalize();
    exit_now();
}

static void check_survivor_carries_on(void) {
    await_no_requests();
    if (rank_count > BYSTANDER) {
        notify(BYSTANDER, 1);
        expect_remote(2, BYSTANDER);
        OK(photon_peer_status(BYSTANDER));
    }
    finalize();
}

#define WITH_A_DEATH .min_ranks = 2, .max_ranks = 4, .may_print = true

static void kill_and_time_the_notice(void) {
    kill_rank(LEAVER);
    double killed = seconds_now();
    await_gone(LEAVER);
    CHECK(seconds_now() - killed < 1.0 * settings.patience);
}

CASE(death_is_noticed_within_a_second, WITH_A_DEATH) {
    start();
    check_traffic();
    leave_the_rest_to_the_survivor();
    OK(photon_peer_status(LEAVER));
    kill_and_time_the_notice();
    CHECK(!probe(LEAVER, PHOTON_PROBE_ANY).found);
    check_survivor_carries_on();
}

CASE(posted_buffer_does_not_hide_a_death_from_a_wait_for_ids, WITH_A_DEATH) {
    struct ring ring = start_ring(SMALL);
    leave_the_rest_to_the_survivor();
    photon_rid post = post_recv(LEAVER, ring.target, 1);
    kill_and_time_the_notice();
    int flag, source;
    photon_cid id;
    FAILS(photon_wait_completion(LEAVER, &flag, NULL, &id, &source, NULL, PHOTON_PROBE_ANY, -1));
    FAILS(photon_wait(post));
    check_survivor_carries_on();
}

CASE(death_of_a_peer_never_used_is_noticed, WITH_A_DEATH) {
    start();
    barrier();
    leave_the_rest_to_the_survivor();
    kill_and_time_the_notice();
    check_survivor_carries_on();
}

CASE(forked_child_does_not_hide_a_death, WITH_A_DEATH) {
    start();
    check_traffic();
    if (my_rank == LEAVER && fork() == 0) {
        alarm(60 * settings.patience);
        await_exit_of(SURVIVOR);
        _exit(EXIT_SUCCESS);
    }
    barrier();
    leave_the_rest_to_the_survivor();
    kill_and_time_the_notice();
    check_survivor_carries_on();
}

CASE(operations_on_a_dead_peer_fail, WITH_A_DEATH) {
    struct ring whole = start_ring(LARGE);
    check_put_round(whole);
    leave_the_rest_to_the_survivor();
    kill_and_time_the_notice();
    FOR_EACH_SIZE(size) {
        struct ring ring = ring_slice(whole, 0, size);
        uint8_t *bytes = bytes_of(ring.source);
        photon_rid id;
        expect_failed_operation(try_put(LEAVER, ring.source, ring.next_target, 1, 2, 0), 1, LEAVER);
        expect_failed_operation(try_get(LEAVER, ring.target, ring.next_source, 3, 4, 0), 3, LEAVER);
        expect_failed_request(photon_post_recv_buffer_rdma(LEAVER, bytes, size, 1, &id), &id);
        expect_failed_request(photon_post_send_buffer_rdma(LEAVER, bytes, size, 1, &id), &id);
        expect_failed_request(photon_post_send_request_rdma(LEAVER, size, 1, &id), &id);
        expect_failed_request(
            photon_post_os_put_direct(LEAVER, bytes, size, &ring.next_target, 0, &id), &id);
        expect_failed_request(try_vectored(photon_post_os_getv_direct, LEAVER, &ring.target,
                                           &ring.next_source, 1, &id),
                              &id);
        expect_failed_request(photon_send(ADDRESS_OF(LEAVER), bytes, size, 0, &id), &id);
        expect_failed_request(photon_fetch_add(LEAVER, &ring.next_target, 1, (void *)bytes, &id),
                              &id);
        expect_failed_operation(try_atomic(LEAVER, ring.source, ring.next_target, PHOTON_INT8,
                                           PHOTON_ATOMIC_SUM, 5, 6, 0),
                                5, LEAVER);
    }
    const char *transport;
    FAILS(photon_peer_transport(LEAVER, &transport));
    check_survivor_carries_on();
}

CASE(death_fails_posted_buffers_and_handles, WITH_A_DEATH) {
    struct ring ring = start_ring(LARGE);
    if (my_rank == LEAVER) {
        post_recv(SURVIVOR, ring.target, 1);
        post_recv(SURVIVOR, ring.target, 2);
    }
    barrier();
    leave_the_rest_to_the_survivor();
    photon_rid unused = wait_recv(LEAVER, 1), used = wait_recv(LEAVER, 2);
    photon_rid tested = post_recv(LEAVER, ring.target, 1);
    photon_rid awaited = post_send(LEAVER, ring.source, 2);
    photon_rid anonymous = post_send(LEAVER, slice(ring.source, 0, SMALL), 3);
    kill_rank(LEAVER);

    expect_failed_request(PHOTON_OK, &tested);
    FAILS(photon_wait(awaited));
    photon_rid reported;
    int peer;
    FAILS(photon_wait_any_ledger(&peer, &reported));
    CHECK(peer == LEAVER && reported == anonymous);

    FAILS(photon_send_FIN(unused, LEAVER, PHOTON_REQ_COMPLETED));
    if (photon_post_os_put(used, LEAVER, bytes_of(ring.source), LARGE, 0, 0) == PHOTON_OK)
        FAILS(photon_wait(used));
    FAILS(photon_send_FIN(used, LEAVER, PHOTON_REQ_COMPLETED));
    check_survivor_carries_on();
}

static void kill_after_a_pause(int rank) {
    linger();
    kill_rank(rank);
}

CASE(death_ends_a_blocked_wait, WITH_A_DEATH) {
    start();
    barrier();
    leave_the_rest_to_the_survivor();
    pthread_t killer = spawn(kill_after_a_pause, LEAVER);
    photon_rid handle;
    FAILS(photon_wait_recv_buffer_rdma(LEAVER, ANY_SIZE, PHOTON_ANY_TAG, &handle));
    join(killer);
    check_survivor_carries_on();
}

CASE(death_accounts_for_each_operation_in_flight, WITH_A_DEATH) {
    enum { COUNT = 600 };
    struct ring ring = start_ring(LARGE);
    check_put_round(ring);
    leave_the_rest_to_the_survivor();
    stop_rank(LEAVER);
    for (int id = 1; id <= COUNT; id++) {
        buffer local = slice(ring.source, 0, id % 100 ? MEDIUM : LARGE);
        if (id % 3)
            PUT(LEAVER, local, ring.next_target, id, id, 0);
        else
            GET(LEAVER, local, ring.next_source, id, id, 0);
    }
    kill_rank(LEAVER);

    bool seen[COUNT + 1] = {false};
    for (int i = 0; i < COUNT; i++) {
        struct event event = await_event_or_error(PHOTON_ANY_SOURCE, EVQ, NULL);
        if (!event.found)
            CHECK(event.result == PHOTON_ERROR && event.source == LEAVER);
        CHECK(event.id.u64 >= 1 && event.id.u64 <= COUNT && !seen[event.id.u64]);
        seen[event.id.u64] = true;
    }
    check_survivor_carries_on();
}

static _Noreturn void send_for_ever(buffer source, buffer target) {
    for (size_t i = 0;; i++) {
        PUT(SURVIVOR, slice(source, 0, mixed_size(i, 5)), target, 1, i, 0);
        expect_local(1);
    }
}

CASE(sender_killed_in_full_flow_leaves_no_torn_event, WITH_A_DEATH) {
    struct ring ring = start_ring(LARGE);
    buffer target = buffer_of(SURVIVOR, ring.target);
    if (my_rank == LEAVER)
        send_for_ever(ring.source, target);
    leave_the_rest_to_the_survivor();

    size_t received = 5 + scaled(200);
    expect_remotes(received, LEAVER);
    kill_and_time_the_notice();
    for (struct event event; (event = probe(LEAVER, LEDGER)).found; received++)
        CHECK_EQ(event.id.u64, received);
    check_pattern(ring.target, pattern(LEAVER, 0));
    check_survivor_carries_on();
}
