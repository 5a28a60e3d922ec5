/* Offers, the transfers on their handles, and FIN. */
#include "harness/harness.h"

#include <string.h>

enum { TAG = 7 };

CASE(transfers_may_be_shorter_and_at_an_offset) {
    struct ring ring = start_ring(MEDIUM);
    photon_rid posted = post_recv(previous_rank, ring.target, TAG);
    photon_rid handle = wait_recv(next_rank, TAG);
    os_put(handle, next_rank, slice(ring.source, 0, 100), 1000);
    await_done(handle);
    os_put(handle, next_rank, slice(ring.source, 100, 50), MEDIUM - 50);
    await_done(handle);
    send_fin(handle, next_rank);
    await_done(posted);

    check_blank(slice(ring.target, 0, 1000));
    check_pattern(slice(ring.target, 1000, 100), pattern(previous_rank, 0));
    check_blank(slice(ring.target, 1100, MEDIUM - 1150));
    check_pattern(slice(ring.target, MEDIUM - 50, 50), pattern(previous_rank, 0) + 100);
}

CASE(get_honours_the_offset_eager_or_not) {
    struct ring ring = start_ring(LARGE);
    FOR_EACH_SIZE(size) {
        blank(ring.target);
        photon_rid posted = post_send(next_rank, slice(ring.source, 0, size), TAG);
        photon_rid handle = wait_send(previous_rank, size, TAG);
        os_get(handle, previous_rank, slice(ring.target, 10, size - 10), 10);
        await_done(handle);
        check_blank(slice(ring.target, 0, 10));
        os_get(handle, previous_rank, slice(ring.target, 0, 10), 0);
        await_done(handle);
        send_fin(handle, previous_rank);
        check_pattern(slice(ring.target, 0, size), pattern(previous_rank, 0));
        await_done(posted);
    }
}

CASE(either_direction_works_on_either_offer) {
    struct ring ring = start_ring(MEDIUM);
    photon_rid posted = post_recv(next_rank, ring.source, TAG);
    photon_rid handle = wait_recv(previous_rank, TAG);
    os_get(handle, previous_rank, ring.target, 0);
    send_fin(handle, previous_rank);
    await_done(handle);
    check_pattern(ring.target, pattern(previous_rank, 0));
    await_done(posted);

    blank(ring.target);
    posted = post_send(next_rank, ring.target, TAG);
    handle = wait_send(previous_rank, MEDIUM, TAG);
    os_put(handle, previous_rank, ring.source, 0);
    send_fin(handle, previous_rank);
    await_done(posted);
    check_pattern(ring.target, pattern(next_rank, 0));
    await_done(handle);
}

CASE(empty_offer_has_no_bounds) {
    struct ring ring = start_ring(MEDIUM);
    photon_rid posted = post_recv(previous_rank, slice(ring.target, 0, 0), TAG);
    serve_recv(next_rank, ring.source, TAG);
    await_done(posted);
    check_pattern(ring.target, pattern(previous_rank, 0));
}

CASE(refused_transfer_leaves_the_handle_usable, .may_print = true) {
    struct ring ring = start_ring(MEDIUM);
    uint8_t *source = bytes_of(ring.source), *unregistered = bytes_of(new_unregistered(100));
    buffer offered = slice(ring.target, 0, 100);
    photon_rid posted = post_recv(previous_rank, offered, TAG);
    photon_rid handle = wait_recv(next_rank, TAG);

    FAILS(photon_post_os_put(handle, next_rank, unregistered, 100, TAG, 0));
    FAILS(photon_post_os_put(handle, next_rank, source, 101, TAG, 0));
    FAILS(photon_post_os_put(handle, next_rank, source, 100, TAG, 1));
    FAILS(photon_post_os_put(handle, next_rank, source, 2, TAG, UINT64_MAX));
    FAILS(photon_post_os_put(handle, next_rank ^ 1, source, 100, TAG, 0));
    FAILS_WITH(-1, photon_post_os_get(handle, next_rank, unregistered, 100, TAG, 0));
    FAILS_WITH(-2, photon_post_os_get(handle, next_rank, source, 101, TAG, 0));
    FAILS_WITH(-2, photon_post_os_get(handle, next_rank, source, 100, TAG, 1));
    FAILS_WITH(-2, photon_post_os_get(handle, next_rank, source, 2, TAG, UINT64_MAX));
    FAILS(photon_post_os_get(handle, next_rank ^ 1, source, 100, TAG, 0));
    FAILS(photon_send_FIN(handle, next_rank ^ 1, PHOTON_REQ_NIL));
    FAILS(photon_wait(handle));

    os_put(handle, next_rank, slice(ring.source, 0, 100), 0);
    await_done(handle);
    send_fin(handle, next_rank);
    await_done(posted);
    check_pattern(offered, pattern(previous_rank, 0));
    check_blank(slice(ring.target, 100, MEDIUM - 100));
}

CASE(eager_handle_refuses_a_put_and_an_overrun, .may_print = true) {
    struct ring ring = start_ring(MEDIUM);
    photon_rid posted = post_send(next_rank, slice(ring.source, 0, SMALL), TAG);
    photon_rid handle = wait_send(previous_rank, SMALL, TAG);
    FAILS(photon_post_os_put(handle, previous_rank, bytes_of(ring.target), SMALL, TAG, 0));
    FAILS_WITH(-2, photon_post_os_get(handle, previous_rank, bytes_of(ring.target), SMALL, TAG, 1));
    release_handle(handle, previous_rank);
    await_done(posted);
    check_blank(ring.target);
}

/* An eager send shows as an offer with no address and no key. */
static bool is_sent_eagerly(struct ring whole, size_t size) {
    struct ring ring = ring_slice(whole, 0, size);
    photon_rid posted = post_send(previous_rank, ring.source, TAG);
    photon_rid handle = wait_send(next_rank, ANY_SIZE, TAG);
    buffer offered = offered_buffer(handle);
    buffer expected = offered.addr ? ring.next_source : buffer_at(NULL, size);
    CHECK(memcmp(&offered, &expected, sizeof offered) == 0);

    blank(ring.target);
    os_get(handle, next_rank, ring.target, 0);
    await_done(handle);
    send_fin(handle, next_rank);
    check_pattern(ring.target, pattern(next_rank, 0));
    await_done(posted);
    return offered.addr == 0;
}

CASE(limits_decide_which_sends_are_eager, .max_ranks = 2) {
    static const struct {
        int small_msg_size, eager_buf_size, longest_eager;
    } limits[] = {
        {-1, -1, 1024}, {0, -1, 0}, {100, -1, 100}, {-1, 8, 8}, {65536, 65536, 8192}, {-1, 0, -1},
    };
    for (size_t i = 0; i < COUNT_OF(limits); i++) {
        struct photon_config_t config = default_config();
        config.cap.small_msg_size = limits[i].small_msg_size;
        config.cap.eager_buf_size = limits[i].eager_buf_size;
        start_with(config);
        struct ring ring = new_ring(16 * KIB);
        if (limits[i].longest_eager >= 0)
            CHECK(is_sent_eagerly(ring, limits[i].longest_eager));
        CHECK(!is_sent_eagerly(ring, limits[i].longest_eager + 1));
        finish();
    }
}

CASE(offered_buffer_is_known_until_the_transfer_is_seen_complete, .may_print = true) {
    struct ring ring = start_ring(MEDIUM);
    photon_rid posted = post_recv(previous_rank, ring.target, TAG);
    photon_rid handle = wait_recv(next_rank, TAG);
    OK(photon_get_buffer_remote(handle, NULL));
    os_put(handle, next_rank, ring.source, 0);
    buffer offered = offered_buffer(handle);
    CHECK(memcmp(&offered, &ring.next_target, sizeof offered) == 0);
    await_done(handle);
    FAILS(photon_get_buffer_remote(handle, &offered));
    send_fin(handle, next_rank);
    await_done(posted);
}

CASE(posted_buffer_completes_only_at_fin) {
    struct ring whole = start_ring(LARGE);
    FOR_EACH_SIZE(size) {
        struct ring ring = ring_slice(whole, 0, size);
        photon_rid posted = post_send(next_rank, ring.source, TAG);
        photon_rid handle = wait_send(previous_rank, size, TAG);
        os_get(handle, previous_rank, ring.target, 0);
        await_done(handle);
        barrier();
        CHECK(!is_done(posted));
        barrier();
        send_fin(handle, previous_rank);
        await_done(posted);
    }
}

CASE(early_fin_follows_the_put) {
    size_t size = scaled(16 * MIB) / rank_count;
    struct ring ring = start_ring(size);
    photon_rid posted = post_recv(previous_rank, ring.target, TAG);
    photon_rid handle = wait_recv(next_rank, TAG);
    os_put(handle, next_rank, ring.source, 0);
    send_fin(handle, next_rank);
    await_done(posted);
    check_pattern(slice(ring.target, size - 1, 1), pattern(previous_rank, 0) + size - 1);
    check_pattern(ring.target, pattern(previous_rank, 0));
    await_done(handle);
    CHECK(!is_done(handle));
}

CASE(early_fin_follows_the_get) {
    size_t size = scaled(16 * MIB) / rank_count;
    struct ring ring = start_ring(size);
    photon_rid posted = post_send(next_rank, ring.source, TAG);
    photon_rid handle = wait_send(previous_rank, size, TAG);
    os_get(handle, previous_rank, ring.target, 0);
    send_fin(handle, previous_rank);
    await_done(posted);
    blank(slice(ring.source, size - 1, 1));
    blank(ring.source);
    await_done(handle);
    check_pattern(ring.target, pattern(previous_rank, 0));
}

CASE(fin_works_after_wait_released_the_handle) {
    struct ring ring = start_ring(LARGE);
    photon_rid posted = post_recv(previous_rank, ring.target, TAG);
    photon_rid handle = wait_recv(next_rank, TAG);
    os_put(handle, next_rank, ring.source, 0);
    OK(photon_wait(handle));
    CHECK(!is_done(handle));
    CHECK_EQ(probe(PHOTON_ANY_SOURCE, EVQ).remaining, 1);
    send_fin(handle, next_rank);
    OK(photon_wait(posted));
    check_pattern(ring.target, pattern(previous_rank, 0));
}

CASE(fin_with_the_flag_releases_a_pending_transfer) {
    struct ring ring = start_ring(LARGE);
    photon_rid posted = post_recv(previous_rank, ring.target, TAG);
    photon_rid handle = wait_recv(next_rank, TAG);
    os_put(handle, next_rank, ring.source, 0);
    release_handle(handle, next_rank);
    OK(photon_wait(posted));
    check_pattern(ring.target, pattern(previous_rank, 0));
    await_no_requests();
    CHECK(!is_done(handle));
}

CASE(fin_without_a_transfer_releases_the_handle_once, .may_print = true) {
    struct ring ring = start_ring(SMALL);
    photon_rid posted = post_recv(previous_rank, ring.target, TAG);
    photon_rid handle = wait_recv(next_rank, TAG);
    send_fin(handle, next_rank);
    FAILS(photon_send_FIN(handle, next_rank, PHOTON_REQ_NIL));
    FAILS(photon_send_FIN(handle, next_rank, PHOTON_REQ_COMPLETED));
    await_done(posted);
    check_blank(ring.target);
}

CASE(only_a_handle_takes_fin_or_a_transfer, .may_print = true) {
    struct ring ring = start_ring(SMALL);
    photon_rid others[] = {
        post_recv(next_rank, ring.target, TAG),
        direct_get(next_rank, ring.target, ring.next_source),
    };
    for (size_t i = 0; i < COUNT_OF(others); i++) {
        FAILS(photon_send_FIN(others[i], next_rank, PHOTON_REQ_NIL));
        FAILS(photon_post_os_put(others[i], next_rank, bytes_of(ring.source), SMALL, TAG, 0));
    }
    release_handle(wait_recv(previous_rank, TAG), previous_rank);
    await_done(others[0]);
    await_done(others[1]);
}

CASE(direct_transfers_ignore_flags_and_remote_length_and_raise_no_event) {
    struct ring ring = start_ring(MEDIUM);
    ring.next_target.size = 1;
    ring.next_source.size = 0;
    photon_rid request;
    OK(photon_post_os_put_direct(next_rank, bytes_of(ring.source), MEDIUM, &ring.next_target, ~0,
                                 &request));
    await_pattern(ring.target, pattern(previous_rank, 0));
    expect_no_event(PHOTON_PROBE_ANY);
    await_done(request);
    barrier();

    OK(photon_post_os_get_direct(next_rank, bytes_of(ring.target), MEDIUM, &ring.next_source, ~0,
                                 &request));
    linger();
    expect_no_event(PHOTON_PROBE_ANY);
    await_done(request);
    check_pattern(ring.target, pattern(next_rank, 0));
}
