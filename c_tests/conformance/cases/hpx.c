/* The way HPX-5 4.1 uses Photon. */
#include "harness/harness.h"

#include <string.h>

/* Its config is an unzeroed variable, with device names for a machine that this is not. */
static void start_like_hpx(void) {
    struct photon_config_t config;
    blank(buffer_at(&config, sizeof config));
    config.address = my_rank;
    config.nproc = rank_count;
    config.meta_exch = PHOTON_EXCH_EXTERNAL;
    config.exch = default_config().exch;
    config.comm = NULL;
    config.backend = PHOTON_BACKEND_DEFAULT;
    config.coll = PHOTON_COLL_IFACE_PWC;
    config.attr.comp_order = PHOTON_ORDER_DEFAULT;
    config.ibv.eth_dev = config.ugni.eth_dev = "roce0";
    config.ibv.ib_dev = "qib0+mlx4_0";
    config.ibv.use_cma = config.ibv.use_ud = config.ibv.num_srq = 0;
    config.ibv.ud_gid_prefix = "ff0e::ffff:0000:0000";
    config.ugni.bte_thresh = -1;
    config.fi.provider = "sockets";
    config.fi.eth_dev = config.fi.node = config.fi.service = config.fi.domain = NULL;
    config.forwarder.use_forwarder = 0;
    config.cap = default_config().cap;
    config.cap.max_cid_size = 8;
    config.cap.eager_buf_size = 1024;
    config.cap.ledger_entries = 512;
    config.cap.num_cq = config.cap.use_rcq = 1;

    CHECK_EQ(photon_initialized(), 0);
    OK(try_start(&config));
    blank(buffer_at(&config, sizeof config));
}

CASE(one_key_serves_a_whole_gibibyte_heap) {
    start_like_hpx();
    size_t size = 2 * MIB + scaled(1022 * MIB);
    buffer heap = register_range(new_pages(size)), next_heap = buffer_of(next_rank, heap);
    const size_t offsets[] = {0, size / 2 + 1, size - 2 * MEDIUM};
    for (size_t i = 0; i < COUNT_OF(offsets); i++) {
        struct ring ring = {
            .source = slice(heap, offsets[i], MEDIUM),
            .target = slice(heap, offsets[i] + MEDIUM, MEDIUM),
            .next_source = slice(next_heap, offsets[i], MEDIUM),
            .next_target = slice(next_heap, offsets[i] + MEDIUM, MEDIUM),
        };
        check_put_round(ring);
        check_get_round(ring);
    }
    unregister_range(heap);
}

CASE(chunks_are_registered_with_no_help_from_peers) {
    start_like_hpx();
    buffer source = fill(new_registered(MEDIUM), pattern(my_rank, 0));
    buffer inbox = new_registered(sizeof(buffer)), previous_inbox = buffer_of(previous_rank, inbox);
    enum { KEY_SENT = 1, DATA_SENT = 2 };
    for (int i = 0; i < 14; i++) {
        buffer chunk = register_range(new_pages(scaled(2 * MIB) + MEDIUM));
        buffer place = look_up(slice(chunk, chunk.size - MEDIUM, MEDIUM)), next_place;
        PUT(previous_rank, buffer_at(&place, sizeof place), previous_inbox, 0, KEY_SENT, NO_LCE);
        expect_remote(KEY_SENT, next_rank);
        memcpy(&next_place, bytes_of(inbox), sizeof next_place);
        barrier();
        PUT(next_rank, source, next_place, 0, DATA_SENT, NO_LCE);
        expect_remote(DATA_SENT, previous_rank);
        check_pattern(place, pattern(previous_rank, 0));
        barrier();
    }
}

static photon_cid id_with_dirty_padding(uint64_t value) {
    photon_cid id;
    memset(&id, 0xff, sizeof id);
    id.u64 = value;
    id.size = 0;
    return id;
}

CASE(padding_of_ids_is_ignored) {
    start_like_hpx();
    const uint64_t local = UINT64_C(0xfedcba9876543210), remote = ~local;
    OK(photon_put_with_completion(next_rank, 0, NULL, NULL, id_with_dirty_padding(local),
                                  id_with_dirty_padding(remote), 0));
    expect_local(local);
    expect_remote(remote, previous_rank);
}

/* It registers a source only if a lookup misses, and releases it at that put's local id. */
CASE(overlapping_sources_are_registered_around_each_put) {
    enum { IN_FLIGHT = 64, STEP = 24 };
    start_like_hpx();
    struct ring ring = new_ring(IN_FLIGHT * MEDIUM);
    buffer memory = fill(new_unregistered(IN_FLIGHT * STEP + MEDIUM), pattern(my_rank, 1));
    buffer sources[IN_FLIGHT];
    bool is_own[IN_FLIGHT];
    for (size_t i = 0; i < IN_FLIGHT; i++) {
        sources[i] = slice(memory, i * STEP + 1, i % 3 ? 8 + i * 67 : 8);
        is_own[i] = !is_registered(sources[i]);
        sources[i] = is_own[i] ? register_range(sources[i]) : look_up(sources[i]);
        PUT(next_rank, sources[i], slot(ring.next_target, i, MEDIUM), i, i, 0);
    }
    for (size_t i = 0; i < IN_FLIGHT; i++) {
        uint64_t id = await_event(EVQ).id.u64;
        CHECK(id < IN_FLIGHT);
        if (is_own[id])
            unregister_range(sources[id]);
    }
    for (size_t i = 0; i < IN_FLIGHT; i++) {
        CHECK(!is_registered(sources[i]));
        expect_remote(i, previous_rank);
        check_pattern(slice(ring.target, i * MEDIUM, sources[i].size),
                      pattern(previous_rank, 1) + i * STEP + 1);
    }
}

CASE(wake_up_does_not_overtake_a_large_put) {
    start_like_hpx();
    struct ring ring = new_ring(LARGE);
    for (size_t round = 1; round <= scaled(10); round++) {
        PUT(next_rank, fill(ring.source, pattern(my_rank, round)), ring.next_target, round, 0,
            NO_RCE);
        expect_local(round);
        OK(photon_put_with_completion(next_rank, 0, NULL, NULL, by_value(0), by_value(round),
                                      NO_LCE));
        expect_remote(round, previous_rank);
        check_pattern(ring.target, pattern(previous_rank, round));
        barrier();
    }
}

CASE(shutdown_drains_local_events_only_and_never_finalizes) {
    start_like_hpx();
    struct ring ring = new_ring(LARGE);
    size_t count = scaled(2000), reported = 0;
    for (size_t i = 1; i <= count; i++) {
        buffer source = slice(ring.source, 0, mixed_size(i, 500));
        PUT(next_rank, source, ring.next_target, i % 2 ? i : 0, i, i % 2 ? 0 : NO_LCE);
    }
    struct event event;
    do {
        event = probe(PHOTON_ANY_SOURCE, EVQ);
        CHECK(!event.found || event.id.u64 % 2 == 1);
        reported += event.found;
    } while (event.remaining > 0);
    CHECK_EQ(reported, (count + 1) / 2);
    barrier();
    exit_now();
}
