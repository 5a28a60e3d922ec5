/* Bad arguments get an error code and a sentence, leak nothing, and leave the library usable. */
#include "harness/harness.h"

#include <limits.h>

#define WITH_BAD_INPUT .max_ranks = 2, .may_print = true

static void check_still_usable(void) {
    CHECK_EQ(probe(PHOTON_ANY_SOURCE, EVQ).remaining, 0);
    check_traffic();
}

static void check_one_peer_is_needed(struct ring ring, int peer) {
    uint8_t *bytes = bytes_of(ring.source);
    const char *name;
    photon_rid id;
    FAILS(photon_post_send_buffer_rdma(peer, bytes, SMALL, 1, &id));
    FAILS(photon_post_send_request_rdma(peer, SMALL, 1, &id));
    FAILS(photon_wait_recv_buffer_rdma(peer, SMALL, 1, &id));
    FAILS(photon_wait_send_buffer_rdma(peer, SMALL, 1, &id));
    FAILS(photon_post_os_put_direct(peer, bytes, SMALL, &ring.next_target, 0, &id));
    FAILS(photon_post_os_get_direct(peer, bytes, SMALL, &ring.next_source, 0, &id));
    FAILS(try_put(peer, ring.source, ring.next_target, 1, 2, 0));
    FAILS(try_get(peer, ring.target, ring.next_source, 1, 2, 0));
    FAILS(try_put(peer, NOTHING, NOTHING, 1, 2, NO_LCE | NO_RCE));
    FAILS(photon_peer_transport(peer, &name));
    FAILS(photon_peer_status(peer));
}

CASE(bad_ranks, WITH_BAD_INPUT) {
    struct ring ring = start_ring(SMALL);
    check_one_peer_is_needed(ring, PHOTON_ANY_SOURCE);
    const int peers[] = {rank_count, -2, INT_MAX, INT_MIN};
    for (size_t i = 0; i < COUNT_OF(peers); i++) {
        struct photon_status_t status;
        photon_cid event;
        photon_rid id;
        int peer = peers[i], flag, source;
        check_one_peer_is_needed(ring, peer);
        FAILS(photon_post_recv_buffer_rdma(peer, bytes_of(ring.target), SMALL, 1, &id));
        FAILS(photon_probe_ledger(peer, &flag, PHOTON_SEND_LEDGER, &status));
        FAILS(photon_probe_completion(peer, &flag, NULL, &event, &source, NULL, EVQ));
        FAILS(photon_wait_completion(peer, &flag, NULL, &event, &source, NULL, EVQ, -1));
    }
    check_still_usable();
}

static void check_is_no_handle(struct ring ring, photon_rid id) {
    buffer offered;
    FAILS(photon_get_buffer_remote(id, &offered));
    FAILS(photon_post_os_put(id, 0, bytes_of(ring.source), SMALL, 0, 0));
    FAILS(photon_post_os_get(id, 0, bytes_of(ring.target), SMALL, 0, 0));
    FAILS(photon_send_FIN(id, 0, PHOTON_REQ_COMPLETED));
}

CASE(bad_request_ids, WITH_BAD_INPUT) {
    struct ring ring = start_ring(SMALL);
    const photon_rid ids[] = {0, (photon_rid)rank_count << 32 | 1, 0x7fffffff, UINT64_MAX};
    for (size_t i = 0; i < COUNT_OF(ids); i++) {
        FAILS_WITH(-1, try_test(ids[i]).result);
        FAILS(photon_wait(ids[i]));
        check_is_no_handle(ring, ids[i]);
    }
    const photon_rid never_issued = 5;
    check_is_no_handle(ring, never_issued);
    check_still_usable();
}

CASE(null_outputs, WITH_BAD_INPUT) {
    struct ring ring = start_ring(SMALL);
    uint8_t *bytes = bytes_of(ring.source);
    photon_rid posted = post_recv(next_rank, ring.target, 1), id;
    struct photon_status_t status;
    photon_cid event;
    int flag, peer;
    await_offer(previous_rank, PHOTON_RECV_LEDGER);

    FAILS(photon_get_buffer_private(bytes, SMALL, NULL));
    FAILS(photon_wait_recv_buffer_rdma(previous_rank, SMALL, 1, NULL));
    FAILS(photon_wait_send_buffer_rdma(previous_rank, SMALL, 1, NULL));
    FAILS(photon_post_os_put_direct(next_rank, bytes, SMALL, &ring.next_target, 0, NULL));
    FAILS(photon_post_os_get_direct(next_rank, bytes, SMALL, &ring.next_source, 0, NULL));
    FAILS_WITH(-1, photon_test(posted, NULL, NULL, &status));
    FAILS(photon_wait_any(&peer, NULL));
    FAILS(photon_wait_any(NULL, &id));
    FAILS(photon_wait_any_ledger(&peer, NULL));
    FAILS(photon_wait_any_ledger(NULL, &id));
    FAILS(photon_probe_ledger(previous_rank, NULL, PHOTON_RECV_LEDGER, &status));
    FAILS(photon_probe_ledger(previous_rank, &flag, PHOTON_RECV_LEDGER, NULL));
    FAILS(photon_probe_completion(0, NULL, NULL, &event, &peer, NULL, EVQ));
    FAILS(photon_probe_completion(0, &flag, NULL, NULL, &peer, NULL, EVQ));
    FAILS(photon_probe_completion(0, &flag, NULL, &event, NULL, NULL, EVQ));
    FAILS(photon_wait_completion(0, NULL, NULL, &event, &peer, NULL, EVQ, -1));
    FAILS(photon_wait_completion(0, &flag, NULL, NULL, &peer, NULL, EVQ, -1));
    FAILS(photon_wait_completion(0, &flag, NULL, &event, NULL, NULL, EVQ, -1));
    FAILS(photon_peer_transport(0, NULL));

    release_handle(wait_recv(previous_rank, 1), previous_rank);
    await_done(posted);
    check_still_usable();
}

CASE(null_inputs, WITH_BAD_INPUT) {
    struct ring ring = start_ring(SMALL);
    uint8_t *bytes = bytes_of(ring.source);
    buffer *local = &ring.source, *remote = &ring.next_target, null_range = buffer_at(NULL, SMALL);
    photon_cid fine = by_value(1), dangling = by_pointer(buffer_at(NULL, 8));
    photon_rid id;
    FAILS(photon_register_buffer(NULL, SMALL));
    FAILS(photon_post_os_put_direct(next_rank, bytes, SMALL, NULL, 0, &id));
    FAILS(photon_post_os_get_direct(next_rank, bytes, SMALL, NULL, 0, &id));
    FAILS(photon_put_with_completion(next_rank, SMALL, NULL, remote, fine, fine, 0));
    FAILS(photon_put_with_completion(next_rank, SMALL, local, NULL, fine, fine, 0));
    FAILS(photon_put_with_completion(next_rank, SMALL, &null_range, remote, fine, fine, 0));
    FAILS(photon_put_with_completion(next_rank, SMALL, local, remote, dangling, fine, 0));
    FAILS(photon_put_with_completion(next_rank, SMALL, local, remote, fine, dangling, 0));
    FAILS(photon_get_with_completion(next_rank, SMALL, NULL, remote, fine, fine, 0));
    FAILS(photon_get_with_completion(next_rank, SMALL, local, NULL, fine, fine, 0));
    FAILS(photon_get_with_completion(next_rank, SMALL, local, remote, dangling, fine, 0));
    FAILS(photon_get_with_completion(next_rank, SMALL, local, remote, fine, dangling, 0));
    check_still_usable();
}

CASE(bad_flags, WITH_BAD_INPUT) {
    struct ring ring = start_ring(SMALL);
    photon_rid posted = post_recv(next_rank, ring.target, 1);
    photon_rid handle = wait_recv(previous_rank, 1);
    const int request_flags[] = {8, -1, INT_MAX};
    for (size_t i = 0; i < COUNT_OF(request_flags); i++) {
        FAILS(try_put(next_rank, ring.source, ring.next_target, 1, 2, request_flags[i]));
        FAILS(try_get(next_rank, ring.target, ring.next_source, 1, 2, request_flags[i]));
        FAILS(photon_send_FIN(handle, previous_rank, request_flags[i]));
    }

    struct photon_status_t status;
    photon_cid event;
    int flag, source;
    const int probe_flags[] = {0, 4, 0x10000 | EVQ, -1};
    for (size_t i = 0; i < COUNT_OF(probe_flags); i++) {
        FAILS(photon_probe_completion(0, &flag, NULL, &event, &source, NULL, probe_flags[i]));
        FAILS(photon_wait_completion(0, &flag, NULL, &event, &source, NULL, probe_flags[i], -1));
    }
    FAILS(photon_probe_ledger(0, &flag, 2, &status));
    FAILS(photon_probe_ledger(0, &flag, -1, &status));

    release_handle(handle, previous_rank);
    await_done(posted);
    check_still_usable();
}

static void check_range_is_refused(struct ring ring, buffer range) {
    uint8_t *bytes = bytes_of(range);
    buffer *remote = &ring.next_target;
    photon_rid id = 1;
    FAILS(photon_post_recv_buffer_rdma(next_rank, bytes, range.size, 1, &id));
    CHECK_EQ(id, 0);
    id = 1;
    FAILS(photon_post_send_buffer_rdma(next_rank, bytes, range.size, 1, &id));
    CHECK_EQ(id, 0);
    FAILS_WITH(-1, photon_post_os_put_direct(next_rank, bytes, range.size, remote, 0, &id));
    FAILS_WITH(-1, photon_post_os_get_direct(next_rank, bytes, range.size, remote, 0, &id));
    FAILS(try_put(next_rank, without_key(range), *remote, 1, 2, NO_RCE));
    FAILS(try_get(next_rank, without_key(range), *remote, 1, 2, 0));
    FAILS(photon_unregister_buffer(bytes, range.size));
}

CASE(unregistered_ranges, WITH_BAD_INPUT) {
    struct ring ring = start_ring(MEDIUM);
    check_range_is_refused(ring, new_unregistered(SMALL));
    check_range_is_refused(ring, new_unregistered(MEDIUM));
    check_range_is_refused(ring, slice(ring.source, 1, MEDIUM));
    check_range_is_refused(ring, buffer_at(NULL, SMALL));
    check_still_usable();
}

CASE(overflowing_ranges, WITH_BAD_INPUT) {
    struct ring ring = start_ring(SMALL);
    buffer endless = slice(ring.source, 0, UINT64_MAX);
    CHECK(!is_registered(endless));
    FAILS(photon_register_buffer(bytes_of(endless), endless.size));
    FAILS(photon_register_buffer((void *)(UINTPTR_MAX - 7), 16));
    FAILS(photon_unregister_buffer(bytes_of(endless), endless.size));
    FAILS(try_put(next_rank, endless, ring.next_target, 1, 2, 0));
    FAILS(try_get(next_rank, endless, ring.next_source, 1, 2, 0));
    photon_rid id;
    FAILS(photon_post_recv_buffer_rdma(next_rank, bytes_of(endless), endless.size, 1, &id));
    FAILS(photon_post_send_buffer_rdma(next_rank, bytes_of(endless), endless.size, 1, &id));
    check_still_usable();
}
