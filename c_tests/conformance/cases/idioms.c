/* The sequences of calls that Photon's own example programs make. */
#include "harness/harness.h"

#include <sched.h>
#include <string.h>

/* Those programs use it on both sides, where it arrives as the wildcard. */
#define TAG ((int)UINT32_MAX)

static struct ring ring;

/* Learns every rank's buffer through Photon alone. */
static void exchange_buffers(buffer mine, buffer *all) {
    photon_rid posted[MAX_RANKS];
    for (int peer = 0; peer < rank_count; peer++)
        posted[peer] = post_recv(peer, mine, TAG);
    for (int peer = 0; peer < rank_count; peer++) {
        photon_rid handle = wait_recv(peer, TAG);
        all[peer] = offered_buffer(handle);
        release_handle(handle, peer);
        OK(photon_wait(posted[peer]));
    }
}

static void start_and_exchange(size_t size) {
    struct photon_config_t config = default_config();
    config.cap.max_cid_size = 1024;
    start_with(config);
    buffer all[MAX_RANKS];
    ring.source = without_key(fill(new_registered(size), pattern(my_rank, 0)));
    ring.target = without_key(new_registered(size));
    exchange_buffers(ring.source, all);
    ring.next_source = all[next_rank];
    exchange_buffers(ring.target, all);
    ring.next_target = all[next_rank];
}

CASE(buffer_exchange_under_the_launcher, .uses_launcher = true) {
    start_and_exchange(LARGE);
    check_traffic_on(ring);
    unregister_range(ring.source);
    unregister_range(ring.target);
}

CASE(interleaved_eager_sends_keep_their_payloads) {
    enum { COUNT = 9, SIZE = 68, GROUP = 3 };
    ring = start_ring(COUNT * SIZE);
    photon_rid posted[COUNT], handles[COUNT];
    for (int i = 0; i < COUNT; i++)
        posted[i] = post_send(next_rank, slot(ring.source, i, SIZE), TAG);
    for (int first = 0; first < COUNT; first += GROUP) {
        for (int i = first; i < first + GROUP; i++)
            handles[i] = wait_send(previous_rank, SIZE, TAG);
        const int order[GROUP] = {first + 1, first, first + 2};
        for (int i = 0; i < GROUP; i++)
            os_get(handles[order[i]], previous_rank, slot(ring.target, order[i], SIZE), 0);
        for (int i = first; i < first + GROUP; i++) {
            await_done(handles[i]);
            send_fin(handles[i], previous_rank);
        }
    }
    for (int i = 0; i < COUNT; i++)
        await_done(posted[i]);
    check_pattern(ring.target, pattern(previous_rank, 0));
}

static void send_or_receive_rounds(int is_receiver) {
    for (size_t round = 0; round < 70 + scaled(200); round++) {
        size_t size = round % 2 ? 64 : 4 * KIB;
        if (is_receiver) {
            serve_send(previous_rank, slice(ring.target, 0, size), TAG);
            check_pattern(slice(ring.target, 0, size), pattern(previous_rank, round));
        } else {
            buffer message = fill(slice(ring.source, 0, size), pattern(my_rank, round));
            await_done(post_send(next_rank, message, TAG));
        }
    }
}

CASE(rendezvous_ping_pong_with_a_receiving_thread) {
    ring = start_ring(4 * KIB);
    run_threads(send_or_receive_rounds, 2);
}

static void pass_on(size_t round, photon_cid remote_id) {
    fill(ring.source, pattern(my_rank, round));
    OK(photon_put_with_completion(next_rank, ring.source.size, &ring.source, &ring.next_target,
                                  by_value(round), remote_id, 0));
    expect_local(round);
}

CASE(ping_pong_with_completion) {
    start_and_exchange(200);
    for (size_t round = 0; round < scaled(500); round++) {
        if (my_rank == 0)
            pass_on(round, by_value(round));
        expect_remote(round, previous_rank);
        check_pattern(ring.target, pattern(previous_rank, round));
        if (my_rank != 0)
            pass_on(round, by_value(round));
    }
}

struct token {
    size_t round;
    char padding[24];
};

static size_t last_round;

static void pass_token_on(size_t round) {
    struct token token = {.round = round};
    pass_on(round, by_pointer(buffer_at(&token, sizeof token)));
}

static void reply_from_callback(photon_cid id) {
    struct token token;
    CHECK_EQ(id.size, sizeof token);
    memcpy(&token, id.data, sizeof token);
    check_pattern(ring.target, pattern(previous_rank, token.round));
    size_t round = token.round + (my_rank == 0);
    if (round <= last_round)
        pass_token_on(round);
}

CASE(ping_pong_that_replies_inside_the_callback) {
    last_round = scaled(300);
    start_and_exchange(SMALL);
    if (my_rank == 0)
        pass_token_on(0);
    for (size_t round = 0; round <= last_round; round++)
        OK(await_event_or_error(PHOTON_ANY_SOURCE, LEDGER, reply_from_callback).result);
}

/* Looks only at the id, and so depends on an empty probe zeroing it. */
static void probe_ignoring_the_flag_until(uint64_t wanted) {
    photon_cid id = by_value(wanted);
    do {
        int flag, source;
        sched_yield();
        OK(photon_probe_completion(PHOTON_ANY_SOURCE, &flag, NULL, &id, &source, NULL,
                                   PHOTON_PROBE_ANY));
    } while (id.u64 != wanted);
}

CASE(one_operation_at_a_time_while_the_rest_await_a_sentinel, .min_ranks = 2) {
    enum { DONE = 0xcafe, TRAFFIC = 0xbabe, SENTINEL = 0xdead };
    start_and_exchange(LARGE);
    if (my_rank != 0) {
        probe_ignoring_the_flag_until(SENTINEL);
        return;
    }
    for (size_t size = 0; size <= LARGE; size = 2 * size + 1) {
        PUT(1, fill(slice(ring.source, 0, size), pattern(0, size)), ring.next_target, DONE, TRAFFIC,
            0);
        probe_ignoring_the_flag_until(DONE);
        GET(1, slice(ring.target, 0, size), ring.next_target, DONE, 0, NO_RCE);
        probe_ignoring_the_flag_until(DONE);
        check_pattern(slice(ring.target, 0, size), pattern(0, size));
    }
    for (int peer = 1; peer < rank_count; peer++)
        notify(peer, SENTINEL);
}

enum { REPLY = 1 << 30, CHECKED_SIZE = 300 };

static size_t request_count;

static void post_drain_or_reply(int role) {
    for (size_t i = 0; role == 0 && i < request_count; i++)
        PUT(next_rank, slot(ring.source, i, CHECKED_SIZE), slot(ring.next_target, i, CHECKED_SIZE),
            i, i, 0);
    if (role == 1)
        expect_locals(request_count);
    for (size_t i = 0; role == 2 && i < 2 * request_count; i++) {
        struct event event = await_event(LEDGER);
        CHECK_EQ(event.source, event.id.u64 == REPLY ? next_rank : previous_rank);
        if (event.id.u64 != REPLY) {
            check_pattern(slot(ring.target, event.id.u64, CHECKED_SIZE),
                          pattern(event.source, 0) + event.id.u64 * CHECKED_SIZE);
            notify(event.source, REPLY);
        }
    }
}

CASE(probing_thread_checks_the_data_and_replies) {
    request_count = scaled(3000);
    start_and_exchange(request_count * CHECKED_SIZE);
    run_threads(post_drain_or_reply, 3);
}

CASE(broadcast_whose_root_never_probes, .min_ranks = 2) {
    enum { FORWARDED = 1, ARRIVED = 2 };
    start();
    buffer data = new_registered(scaled(32 * MIB) / rank_count), all[MAX_RANKS];
    exchange_buffers(data, all);
    if (my_rank == 0)
        fill(data, pattern(0, 0));
    else
        probe_ignoring_the_flag_until(ARRIVED);
    for (int child = 2 * my_rank + 1; child <= 2 * my_rank + 2 && child < rank_count; child++)
        PUT(child, data, all[child], FORWARDED, ARRIVED, 0);
    barrier();
    check_pattern(data, pattern(0, 0));
    finalize();
}
