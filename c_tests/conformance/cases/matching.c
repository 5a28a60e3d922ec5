/* Which offer a wait takes, and what photon_probe_ledger shows. */
#include "harness/harness.h"

#include <limits.h>

/* Offers are told apart by their lengths. */
static void check_and_release(photon_rid handle, size_t size) {
    CHECK_EQ(offered_buffer(handle).size, size);
    release_handle(handle, previous_rank);
}

static void await_posted_buffers(int count) {
    for (int i = 0; i < count; i++) {
        photon_rid request;
        int peer;
        OK(photon_wait_any_ledger(&peer, &request));
    }
}

static void check_no_offer(int peer, int ledger) {
    struct photon_status_t status;
    int found = UNTOUCHED;
    CHECK_EQ(photon_probe_ledger(peer, &found, ledger, &status), PHOTON_ERROR);
    CHECK_EQ(found, 0);
}

CASE(receive_offers_match_by_tag_oldest_first) {
    struct ring ring = start_ring(MEDIUM);
    const int tags[] = {5, 6, 0, 6, INT_MAX};
    for (size_t i = 0; i < COUNT_OF(tags); i++)
        post_recv(next_rank, slice(ring.target, 0, 10 + i), tags[i]);
    check_and_release(wait_recv(previous_rank, INT_MAX), 14);
    check_and_release(wait_recv(previous_rank, 6), 11);
    check_and_release(wait_recv(previous_rank, 0), 12);
    check_and_release(wait_recv(previous_rank, 6), 13);
    check_and_release(wait_recv(previous_rank, 5), 10);
    await_posted_buffers(COUNT_OF(tags));
}

CASE(any_negative_tag_is_a_wildcard) {
    struct ring ring = start_ring(MEDIUM);
    const int posted[] = {3, (int)UINT32_MAX, 0, -5};
    const int awaited[] = {-1, (int)UINT32_MAX, -9, INT_MIN};
    for (size_t i = 0; i < COUNT_OF(posted); i++) {
        post_recv(next_rank, slice(ring.target, 0, 10 + i), posted[i]);
        post_send(next_rank, slice(ring.source, 0, 20 + i), posted[i]);
        await_done(post_send_request(next_rank, 30, posted[i]));
    }
    for (size_t i = 0; i < COUNT_OF(awaited); i++) {
        check_and_release(wait_recv(previous_rank, awaited[i]), 10 + i);
        check_and_release(wait_send(previous_rank, ANY_SIZE, awaited[i]), 20 + i);
        OK(photon_wait_send_request_rdma(awaited[i]));
    }
    await_posted_buffers(2 * COUNT_OF(posted));
}

CASE(wait_for_a_receive_offer_ignores_the_length) {
    struct ring ring = start_ring(MEDIUM);
    post_recv(next_rank, ring.target, 1);
    photon_rid handle;
    OK(photon_wait_recv_buffer_rdma(previous_rank, 3, 1, &handle));
    check_and_release(handle, MEDIUM);
    await_posted_buffers(1);
}

CASE(sends_match_by_length_and_tag_eager_or_not) {
    struct ring ring = start_ring(LARGE);
    post_send(next_rank, slice(ring.source, 0, LARGE), 1);
    post_send(next_rank, slice(ring.source, 0, 10), 1);
    post_send(next_rank, slice(ring.source, 0, 11), 2);
    post_send(next_rank, slice(ring.source, 0, MEDIUM), 1);
    post_send(next_rank, slice(ring.source, 0, 12), 1);
    check_and_release(wait_send(previous_rank, 12, 1), 12);
    check_and_release(wait_send(previous_rank, ANY_SIZE, 2), 11);
    check_and_release(wait_send(previous_rank, MEDIUM, PHOTON_ANY_TAG), MEDIUM);
    check_and_release(wait_send(previous_rank, ANY_SIZE, 1), LARGE);
    check_and_release(wait_send(previous_rank, ANY_SIZE, 1), 10);
    await_posted_buffers(5);
}

CASE(wait_takes_offers_only_from_the_named_rank, .min_ranks = 2) {
    struct ring ring = start_ring(MEDIUM);
    for (int peer = 0; peer < rank_count; peer++)
        post_send(peer, slice(ring.source, 0, SMALL), 1);
    for (int peer = rank_count - 1; peer >= 0; peer--) {
        serve_send(peer, slice(ring.target, 0, SMALL), 1);
        check_pattern(slice(ring.target, 0, SMALL), pattern(peer, 0));
    }
    await_posted_buffers(rank_count);
}

CASE(send_requests_match_by_tag_from_any_rank) {
    struct ring ring = start_ring(MEDIUM);
    post_send(next_rank, ring.source, 100 + my_rank);
    await_done(post_send_request(0, 64, 100 + my_rank));
    if (my_rank == 0)
        for (int peer = rank_count - 1; peer >= 0; peer--)
            OK(photon_wait_send_request_rdma(100 + peer));
    check_and_release(wait_send(previous_rank, ANY_SIZE, PHOTON_ANY_TAG), MEDIUM);
    check_no_offer(PHOTON_ANY_SOURCE, PHOTON_SEND_LEDGER);
    await_posted_buffers(1);
}

CASE(receive_from_any_source_answers_a_send_request) {
    struct ring ring = start_ring(MEDIUM);
    await_done(post_send_request(next_rank, MEDIUM, 4));
    photon_rid posted = post_recv(PHOTON_ANY_SOURCE, ring.target, 4);
    serve_recv(next_rank, ring.source, 4);
    CHECK_EQ(await_done(posted).status.src_addr.global.proc_id, previous_rank);
    check_pattern(ring.target, pattern(previous_rank, 0));
}

/* Probes twice, since probing must not consume the offer. */
static void check_shown(int ledger, size_t size, int tag, photon_rid own_request) {
    photon_rid requests[MAX_RANKS];
    allgather(&own_request, requests, sizeof own_request);
    const int peers[] = {previous_rank, PHOTON_ANY_SOURCE};
    for (size_t i = 0; i < COUNT_OF(peers); i++) {
        struct photon_status_t status = await_offer(peers[i], ledger);
        CHECK_EQ(status.src_addr.global.proc_id, previous_rank);
        CHECK_EQ(status.size, size);
        CHECK_EQ(status.tag, tag);
        CHECK_EQ(status.request, requests[previous_rank]);
    }
    check_no_offer(PHOTON_ANY_SOURCE, !ledger);
}

static void check_ledger_is_empty(int ledger) {
    check_no_offer(previous_rank, ledger);
    check_no_offer(PHOTON_ANY_SOURCE, ledger);
    barrier();
}

CASE(probe_shows_each_kind_of_offer_with_any_tag) {
    struct ring ring = start_ring(MEDIUM);
    const int tags[] = {9, 0, -1};
    for (size_t i = 0; i < COUNT_OF(tags); i++) {
        int tag = tags[i];
        size_t size = i % 2 ? MEDIUM : SMALL;
        check_shown(PHOTON_RECV_LEDGER, MEDIUM, tag, post_recv(next_rank, ring.target, tag));
        check_and_release(wait_recv(previous_rank, tag), MEDIUM);
        check_ledger_is_empty(PHOTON_RECV_LEDGER);

        check_shown(PHOTON_SEND_LEDGER, size, tag,
                    post_send(next_rank, slice(ring.source, 0, size), tag));
        check_and_release(wait_send(previous_rank, size, tag), size);
        check_ledger_is_empty(PHOTON_SEND_LEDGER);
        await_posted_buffers(2);
    }
}

CASE(probe_shows_a_send_request) {
    const uint64_t size = UINT64_C(5) << 32;
    start();
    photon_rid request = post_send_request(next_rank, size, 3);
    check_shown(PHOTON_SEND_LEDGER, size, 3, request);
    await_done(request);
    OK(photon_wait_send_request_rdma(3));
    check_ledger_is_empty(PHOTON_SEND_LEDGER);
}

CASE(probe_of_any_source_shows_the_lowest_rank, .min_ranks = 2) {
    struct ring ring = start_ring(SMALL);
    for (int turn = rank_count - 1; turn >= 0; turn--) {
        if (my_rank == turn)
            post_recv(0, ring.target, 1);
        if (my_rank == 0)
            await_offer(turn, PHOTON_RECV_LEDGER);
        barrier();
    }
    for (int peer = 0; my_rank == 0 && peer < rank_count; peer++) {
        CHECK_EQ(await_offer(PHOTON_ANY_SOURCE, PHOTON_RECV_LEDGER).src_addr.global.proc_id, peer);
        release_handle(wait_recv(peer, 1), peer);
    }
    await_posted_buffers(1);
}

static buffer late_source;

static void post_the_match_late(int seconds) {
    sleep_ms(1000 * seconds);
    post_send(my_rank, late_source, 2222);
}

/* It is slow and involves no transport, so it runs under only one. */
CASE(wait_stuck_beside_another_tag_warns_once, EXACTLY(1), .transports = "shm") {
    start();
    late_source = new_registered(SMALL);
    post_send(my_rank, late_source, 1111);
    capture_messages();
    pthread_t poster = spawn(post_the_match_late, 11);
    check_and_release(wait_send(my_rank, SMALL, 2222), SMALL);
    join(poster);

    const char *messages = captured_messages();
    CHECK_EQ(count_lines(messages), 1);
    check_contains(messages, "1111");
    check_contains(messages, "2222");
    check_and_release(wait_send(my_rank, SMALL, 1111), SMALL);
    await_posted_buffers(2);
}
