/* Request ids, photon_test and the three waits on requests. */
#include "harness/harness.h"

enum { TRANSFER_TYPE = 0, POSTED_TYPE = 1 };

static void check_pending(photon_rid request, int type) {
    struct outcome outcome = try_test(request);
    OK(outcome.result);
    CHECK_EQ(outcome.done, 0);
    CHECK_EQ(outcome.type, type);
}

static void check_completes(photon_rid request, int type, int peer, int tag, size_t size) {
    struct outcome outcome = await_done(request);
    struct photon_status_t *status = &outcome.status;
    CHECK_EQ(outcome.type, type);
    CHECK_EQ(status->src_addr.global.proc_id, peer);
    CHECK_EQ(status->tag, tag);
    CHECK_EQ(status->size, size);
    CHECK_EQ(status->count, 1);
    CHECK_EQ(status->error, 0);
    CHECK(is_untouched(&status->request, sizeof status->request));
    CHECK(is_untouched(&status->src_addr.global.prefix, sizeof status->src_addr.global.prefix));
}

static void check_released(photon_rid request) {
    CHECK(!is_done(request));
    OK(photon_wait(request));
}

typedef int (*any_wait)(int *peer, photon_rid *request);

static photon_rid wait_with(any_wait wait, int expected_peer) {
    photon_rid request;
    int peer;
    OK(wait(&peer, &request));
    CHECK_EQ(peer, expected_peer);
    check_released(request);
    return request;
}

CASE(id_holds_the_peer_in_its_upper_half) {
    struct ring ring = start_ring(SMALL);
    photon_rid posted = post_recv(next_rank, ring.target, 1);
    photon_rid handle = wait_recv(previous_rank, 1);
    CHECK_EQ(posted >> 32, next_rank);
    CHECK_EQ(handle >> 32, previous_rank);
    release_handle(handle, previous_rank);
    await_done(posted);
}

CASE(status_gives_the_local_tag_and_the_length_of_the_offer) {
    struct ring ring = start_ring(MEDIUM);
    photon_rid posted = post_recv(previous_rank, ring.target, 11);
    photon_rid handle = wait_recv(next_rank, 11);
    check_pending(posted, POSTED_TYPE);
    check_pending(handle, TRANSFER_TYPE);
    barrier();

    OK(photon_post_os_put(handle, next_rank, bytes_of(ring.source), 100, 22, 0));
    check_completes(handle, TRANSFER_TYPE, next_rank, 22, MEDIUM);
    CHECK(is_done(handle));
    send_fin(handle, next_rank);
    check_released(handle);
    check_completes(posted, POSTED_TYPE, previous_rank, 11, MEDIUM);
    check_released(posted);
}

CASE(status_of_sends_eager_or_not) {
    struct ring ring = start_ring(LARGE);
    FOR_EACH_SIZE(size) {
        photon_rid posted = post_send(next_rank, slice(ring.source, 0, size), 11);
        photon_rid handle = wait_send(previous_rank, size, 11);
        check_pending(handle, TRANSFER_TYPE);
        OK(photon_post_os_get(handle, previous_rank, bytes_of(ring.target), 8, 22, 0));
        check_completes(handle, TRANSFER_TYPE, previous_rank, 22, size);
        send_fin(handle, previous_rank);
        check_completes(posted, POSTED_TYPE, next_rank, 11, size);
    }
}

CASE(status_of_direct_transfers_and_send_requests) {
    struct ring ring = start_ring(MEDIUM);
    photon_rid requests[] = {
        direct_put(next_rank, ring.source, ring.next_target),
        direct_get(next_rank, new_registered(MEDIUM), ring.next_source),
        post_send_request(next_rank, MEDIUM, 0),
    };
    for (size_t i = 0; i < COUNT_OF(requests); i++) {
        check_completes(requests[i], TRANSFER_TYPE, next_rank, 0, MEDIUM);
        check_released(requests[i]);
    }
    OK(photon_wait_send_request_rdma(0));
}

CASE(id_never_issued_but_in_range_tests_as_pending, .max_ranks = 2) {
    start();
    CHECK(!is_done((photon_rid)next_rank << 32 | 5));
}

CASE(released_id_does_not_name_the_next_request, .max_ranks = 2) {
    struct ring ring = start_ring(SMALL);
    photon_rid released = direct_get(next_rank, ring.target, ring.next_source);
    await_done(released);
    for (int i = 0; i < 100; i++) {
        photon_rid request = direct_get(next_rank, ring.target, ring.next_source);
        check_released(released);
        await_done(request);
    }
}

CASE(test_needs_a_status_only_on_completion, .max_ranks = 2, .may_print = true) {
    struct ring ring = start_ring(SMALL);
    photon_rid posted = post_recv(next_rank, ring.target, 1);
    int done, result;
    OK(photon_test(posted, &done, NULL, NULL));
    CHECK_EQ(done, 0);
    barrier();

    release_handle(wait_recv(previous_rank, 1), previous_rank);
    while ((result = photon_test(posted, &done, NULL, NULL)) == PHOTON_OK)
        CHECK_EQ(done, 0);
    CHECK_EQ(result, -1);
    struct photon_status_t status;
    OK(photon_test(posted, &done, NULL, &status));
    CHECK_EQ(done, 1);
}

CASE(wait_remembers_other_fins) {
    struct ring ring = start_ring(SMALL);
    photon_rid posted[3];
    for (int tag = 0; tag < 3; tag++)
        posted[tag] = post_recv(next_rank, ring.target, tag);
    for (int tag = 0; tag < 3; tag++)
        release_handle(wait_recv(previous_rank, tag), previous_rank);
    OK(photon_wait(posted[2]));
    check_released(posted[2]);
    CHECK(is_done(posted[1]));
    CHECK_EQ(wait_with(photon_wait_any_ledger, next_rank), posted[0]);
}

CASE(wait_waits_for_its_own_transfer) {
    enum { COUNT = 6 };
    struct ring ring = start_ring(LARGE);
    buffer targets[COUNT];
    photon_rid requests[COUNT];
    for (int i = 0; i < COUNT; i++) {
        targets[i] = new_registered(mixed_size(i, 3));
        requests[i] = direct_get(next_rank, targets[i], ring.next_source);
    }
    for (int i = COUNT - 1; i >= 0; i--) {
        OK(photon_wait(requests[i]));
        check_pattern(targets[i], pattern(next_rank, 0));
        check_released(requests[i]);
    }
}

CASE(wait_works_on_an_eager_get) {
    struct ring ring = start_ring(SMALL);
    photon_rid posted = post_send(next_rank, ring.source, 1);
    photon_rid handle = wait_send(previous_rank, SMALL, 1);
    os_get(handle, previous_rank, ring.target, 0);
    OK(photon_wait(handle));
    check_pattern(ring.target, pattern(previous_rank, 0));
    send_fin(handle, previous_rank);
    OK(photon_wait(posted));
}

CASE(wait_any_reports_only_transfers_and_send_requests) {
    struct ring ring = start_ring(MEDIUM);
    PUT(next_rank, NOTHING, NOTHING, 1, 2, 0);
    photon_rid posted = post_send(next_rank, ring.source, 1);
    photon_rid handle = wait_send(previous_rank, MEDIUM, 1);
    os_get(handle, previous_rank, ring.target, 0);
    CHECK_EQ(wait_with(photon_wait_any, previous_rank), handle);
    check_pattern(ring.target, pattern(previous_rank, 0));
    send_fin(handle, previous_rank);
    barrier();

    photon_rid request = direct_get(next_rank, ring.target, ring.next_source);
    CHECK_EQ(wait_with(photon_wait_any, next_rank), request);
    check_pattern(ring.target, pattern(next_rank, 0));
    request = post_send_request(next_rank, 8, 1);
    CHECK_EQ(wait_with(photon_wait_any, next_rank), request);

    OK(photon_wait_send_request_rdma(1));
    await_done(posted);
    expect_local(1);
    expect_remote(2, previous_rank);
}

CASE(wait_any_sees_what_other_calls_met_and_skips_what_they_released) {
    struct ring ring = start_ring(SMALL);
    photon_rid released = direct_put(next_rank, ring.source, ring.next_target);
    photon_rid met = direct_put(next_rank, ring.source, ring.next_target);
    PUT(next_rank, ring.source, ring.next_target, 1, 0, NO_RCE);
    expect_local(1);
    await_done(released);
    CHECK_EQ(wait_with(photon_wait_any, next_rank), met);
}

CASE(wait_any_ledger_reports_each_fin_once) {
    struct ring ring = start_ring(SMALL);
    for (size_t round = 0; round < scaled(150); round++) {
        photon_rid posted[MAX_RANKS];
        for (int peer = 0; peer < rank_count; peer++)
            posted[peer] = post_recv(peer, ring.target, 1);
        for (int peer = 0; peer < rank_count; peer++)
            release_handle(wait_recv(peer, 1), peer);
        for (int i = 0; i < rank_count; i++) {
            photon_rid request;
            int peer;
            OK(photon_wait_any_ledger(&peer, &request));
            CHECK(peer >= 0 && peer < rank_count);
            CHECK_EQ(request, posted[peer]);
            posted[peer] = 0;
        }
    }
}

static buffer late_target;

static void post_and_answer_late(int tag) {
    linger();
    post_recv(my_rank, late_target, tag);
    release_handle(wait_recv(my_rank, tag), my_rank);
}

CASE(wait_any_ledger_blocks_with_nothing_outstanding, EXACTLY(1), .may_print = true) {
    start();
    late_target = new_registered(SMALL);
    pthread_t poster = spawn(post_and_answer_late, 1);
    wait_with(photon_wait_any_ledger, my_rank);
    join(poster);
}

CASE(posts_without_an_id_pointer_still_make_requests, .may_print = true) {
    struct ring ring = start_ring(MEDIUM);
    OK(photon_post_recv_buffer_rdma(next_rank, bytes_of(ring.target), MEDIUM, 1, NULL));
    OK(photon_post_send_buffer_rdma(next_rank, bytes_of(ring.source), MEDIUM, 2, NULL));
    OK(photon_post_send_request_rdma(next_rank, MEDIUM, 3, NULL));
    wait_with(photon_wait_any, next_rank);

    release_handle(wait_recv(previous_rank, 1), previous_rank);
    release_handle(wait_send(previous_rank, MEDIUM, 2), previous_rank);
    OK(photon_wait_send_request_rdma(3));
    wait_with(photon_wait_any_ledger, next_rank);
    wait_with(photon_wait_any_ledger, next_rank);
}
