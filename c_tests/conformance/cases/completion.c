/* Put and get with completion, and what photon_probe_completion writes. */
#include "harness/harness.h"

typedef int (*operation)(int, uint64_t, photonBuffer, photonBuffer, photon_cid, photon_cid, int);

static const operation OPERATIONS[] = {photon_put_with_completion, photon_get_with_completion};
static const int FLAG_SETS[] = {PHOTON_REQ_NIL, NO_LCE, NO_RCE, NO_LCE | NO_RCE};

enum { LOCAL_ID = 1, REMOTE_ID = 2, LAST_ID = 3 };

/* Collective: the events that `flags` leave must come, and no others. */
static void expect_events_for(int flags) {
    if (!(flags & NO_LCE))
        expect_local(LOCAL_ID);
    await_no_requests();
    if (!(flags & NO_RCE))
        expect_remote(REMOTE_ID, previous_rank);
    barrier();
    notify(next_rank, LAST_ID);
    expect_remote(LAST_ID, previous_rank);
    barrier();
}

CASE(flags_suppress_the_ids_of_a_put) {
    struct ring whole = start_ring(LARGE);
    FOR_EACH_SIZE(size) {
        struct ring ring = ring_slice(whole, 0, size);
        for (size_t i = 0; i < COUNT_OF(FLAG_SETS); i++) {
            blank(ring.target);
            barrier();
            PUT(next_rank, ring.source, ring.next_target, LOCAL_ID, REMOTE_ID, FLAG_SETS[i]);
            expect_events_for(FLAG_SETS[i]);
            check_pattern(ring.target, pattern(previous_rank, 0));
        }
    }
}

CASE(flags_suppress_the_ids_of_a_get) {
    struct ring whole = start_ring(LARGE);
    FOR_EACH_SIZE(size) {
        struct ring ring = ring_slice(whole, 0, size);
        for (size_t i = 0; i < COUNT_OF(FLAG_SETS); i++) {
            blank(ring.target);
            GET(next_rank, ring.target, ring.next_source, LOCAL_ID, REMOTE_ID, FLAG_SETS[i]);
            expect_events_for(FLAG_SETS[i]);
            check_pattern(ring.target, pattern(next_rank, 0));
        }
    }
}

CASE(empty_operations_report_their_ids_with_null_or_zeroed_descriptors) {
    start();
    buffer zeroed = NOTHING;
    photonBuffer descriptors[] = {NULL, &zeroed};
    for (size_t op = 0; op < COUNT_OF(OPERATIONS); op++) {
        for (size_t d = 0; d < COUNT_OF(descriptors); d++) {
            for (size_t f = 0; f < COUNT_OF(FLAG_SETS); f++) {
                OK(OPERATIONS[op](next_rank, 0, descriptors[d], descriptors[d], by_value(LOCAL_ID),
                                  by_value(REMOTE_ID), FLAG_SETS[f]));
                expect_events_for(FLAG_SETS[f]);
            }
        }
    }
}

CASE(descriptors_are_copied_and_their_sizes_ignored) {
    struct ring ring = start_ring(LARGE);
    buffer fetched = new_registered(LARGE);
    buffer locals[] = {ring.source, fetched}, remotes[] = {ring.next_target, ring.next_source};
    for (size_t op = 0; op < COUNT_OF(OPERATIONS); op++) {
        locals[op].size = 1;
        remotes[op].size = 0;
        OK(OPERATIONS[op](next_rank, LARGE, &locals[op], &remotes[op], by_value(LOCAL_ID),
                          by_value(REMOTE_ID), 0));
        blank(buffer_at(&locals[op], sizeof(buffer)));
        blank(buffer_at(&remotes[op], sizeof(buffer)));
        expect_events_for(0);
    }
    check_pattern(ring.target, pattern(previous_rank, 0));
    check_pattern(fetched, pattern(next_rank, 0));
}

CASE(zero_local_key_is_looked_up) {
    struct ring ring = start_ring(LARGE);
    ring.source = without_key(ring.source);
    ring.target = without_key(ring.target);
    check_traffic_on(ring);
}

/* The longest packed put needs neither a registered source nor a remote key. */
static void check_packing_ends_at(int small_pwc_size, size_t longest) {
    struct photon_config_t config = default_config();
    config.cap.small_pwc_size = small_pwc_size;
    start_with(config);
    struct ring ring = new_ring(longest + 1);
    ring.source = new_unregistered(longest + 1);
    FAILS(try_put(next_rank, ring.source, ring.next_target, 1, 2, 0));
    FAILS(try_put(next_rank, slice(ring.source, 0, 1), ring.next_target, 1, 2, NO_RCE));
    FAILS(try_get(next_rank, slice(ring.source, 0, 1), ring.next_source, 1, 2, 0));
    CHECK_EQ(probe(PHOTON_ANY_SOURCE, EVQ).remaining, 0);

    ring.next_target = without_key(ring.next_target);
    check_put_round(ring_slice(ring, 0, longest));
    finish();
}

CASE(only_packed_puts_need_no_keys, .max_ranks = 3, .may_print = true) {
    check_packing_ends_at(-1, 128);
    check_packing_ends_at(1024, 1024);
    check_packing_ends_at(0, 0);
}

CASE(packed_put_is_copied_during_the_call) {
    size_t count = scaled(5000);
    struct ring ring = start_ring(count * SMALL);
    buffer scratch = new_unregistered(SMALL);
    for (size_t i = 0; i < count; i++)
        PUT(next_rank, fill(scratch, pattern(my_rank, i)), slot(ring.next_target, i, SMALL), 0, i,
            NO_LCE);
    blank(scratch);
    for (size_t i = 0; i < count; i++) {
        expect_remote(i, previous_rank);
        check_pattern(slot(ring.target, i, SMALL), pattern(previous_rank, i));
    }
}

CASE(empty_local_probe_zeroes_the_id_and_echoes_the_rank) {
    start();
    const int peers[] = {PHOTON_ANY_SOURCE, next_rank}, flags[] = {EVQ, PHOTON_PROBE_ANY};
    for (size_t p = 0; p < COUNT_OF(peers); p++) {
        for (size_t f = 0; f < COUNT_OF(flags); f++) {
            struct event event = probe(peers[p], flags[f]);
            CHECK_EQ(event.found, 0);
            CHECK_EQ(event.id.u64, 0);
            CHECK(is_untouched(&event.id.size, sizeof event.id.size));
            CHECK_EQ(event.source, peers[p]);
            CHECK_EQ(event.remaining, 0);
        }
    }
}

CASE(empty_ledger_probe_leaves_the_id) {
    start();
    struct event event = probe(PHOTON_ANY_SOURCE, LEDGER);
    CHECK_EQ(event.found, 0);
    CHECK(is_untouched(&event.id, sizeof event.id));
    CHECK_EQ(event.source, PHOTON_ANY_SOURCE);
    CHECK_EQ(event.remaining, 0);
}

CASE(local_events_come_before_remote_ones) {
    struct ring ring = start_ring(SMALL);
    notify(next_rank, REMOTE_ID);
    PUT(next_rank, ring.source, ring.next_target, LOCAL_ID, 0, NO_RCE);
    /* The get comes back behind the put, so by then both events are waiting. */
    await_done(direct_get(next_rank, new_registered(SMALL), ring.next_target));
    barrier();
    linger();
    CHECK_EQ(await_event(EVQ | LEDGER).id.u64, LOCAL_ID);
    CHECK_EQ(await_event(EVQ | LEDGER).id.u64, REMOTE_ID);
}

CASE(local_probe_of_one_rank_does_not_filter, .min_ranks = 2) {
    start();
    PUT(next_rank, NOTHING, NOTHING, LOCAL_ID, 0, NO_RCE);
    struct event event = await_event_or_error(my_rank, EVQ, NULL);
    OK(event.result);
    CHECK_EQ(event.id.u64, LOCAL_ID);
    CHECK_EQ(event.source, my_rank);
}

CASE(ledger_probe_of_one_rank_filters) {
    enum { EACH = 5 };
    start();
    for (int i = 0; i < EACH; i++)
        for (int peer = 0; peer < rank_count; peer++)
            notify(peer, pattern(my_rank, i));
    barrier();
    for (int peer = rank_count - 1; peer >= 0; peer--) {
        for (int i = 0; i < EACH; i++) {
            struct event event = await_event_or_error(peer, LEDGER, NULL);
            OK(event.result);
            CHECK_EQ(event.source, peer);
            CHECK_EQ(event.id.u64, pattern(peer, i));
        }
        CHECK(!probe(peer, LEDGER).found);
    }
}

CASE(remaining_counts_live_requests_of_every_kind, .min_ranks = 2) {
    struct ring ring = start_ring(MEDIUM);
    photon_rid posted = post_recv(my_rank, ring.target, 1);
    photon_rid handle = wait_recv(my_rank, 1);
    photon_rid direct = direct_put(next_rank, ring.source, ring.next_target);
    for (int i = 0; i < 3; i++)
        PUT(next_rank, ring.source, ring.next_target, LOCAL_ID, i, 0);
    expect_remotes(3, previous_rank);
    CHECK_EQ(probe(my_rank, LEDGER).remaining, 2);
    CHECK_EQ(probe(next_rank, LEDGER).remaining, 4);
    CHECK_EQ(probe(PHOTON_ANY_SOURCE, LEDGER).remaining, 6);

    for (int left = 5; left >= 3; left--)
        CHECK_EQ(await_event(EVQ).remaining, left);
    await_done(direct);
    release_handle(handle, my_rank);
    await_done(posted);
    CHECK_EQ(probe(PHOTON_ANY_SOURCE, EVQ).remaining, 0);
}
