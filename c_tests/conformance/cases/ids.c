/* Completion ids by value and by pointer, and the probe's callback. */
#include "harness/harness.h"

#include <string.h>

enum { LONGEST_ID = 16384, WORD = sizeof(uint64_t) };

/* What the last callback was given. */
static struct {
    int calls;
    photon_cid id;
    uint8_t bytes[LONGEST_ID];
    pthread_t thread;
} seen;

/* Reads at least a word behind any pointer, as programs written for Photon do. */
static void remember(photon_cid id) {
    seen.calls++;
    seen.id = id;
    seen.thread = pthread_self();
    if (id.size > 0)
        memcpy(seen.bytes, id.data, id.size < WORD ? WORD : id.size);
}

static struct event await_with_callback(int flags) {
    seen.calls = 0;
    struct event event = await_event_or_error(PHOTON_ANY_SOURCE, flags, remember);
    OK(event.result);
    CHECK_EQ(seen.calls, 1);
    CHECK(pthread_equal(seen.thread, pthread_self()));
    return event;
}

static void start_with_id_limit(int max_cid_size) {
    struct photon_config_t config = default_config();
    config.cap.max_cid_size = max_cid_size;
    start_with(config);
}

CASE(any_value_is_an_id) {
    const uint64_t values[] = {0, 1, UINT64_C(1) << 32, UINT64_C(1) << 63, UINT64_MAX};
    start();
    for (size_t i = 0; i < COUNT_OF(values); i++) {
        PUT(next_rank, NOTHING, NOTHING, values[i], values[i], 0);
        struct event local = await_with_callback(EVQ);
        CHECK(local.id.size == 0 && local.id.u64 == values[i]);
        CHECK(seen.id.size == 0 && seen.id.u64 == values[i]);

        struct event remote = await_with_callback(LEDGER);
        CHECK(remote.id.size == 0 && remote.id.u64 == values[i]);
        CHECK(seen.id.size == WORD && memcmp(seen.bytes, &values[i], WORD) == 0);
    }
}

static void expect_pointer_id(int flags, size_t size, uint64_t expected) {
    struct event event = await_with_callback(flags);
    CHECK_EQ(seen.id.size, size);
    check_pattern(buffer_at(seen.bytes, size), expected);

    bool arrives_by_value = flags == LEDGER && size == WORD;
    CHECK_EQ(event.id.size, arrives_by_value ? 0 : size);
    /* The bytes must last until this thread's next probe, whatever else it calls. */
    await_done(post_send_request(my_rank, 0, 0));
    OK(photon_wait_send_request_rdma(0));
    check_pattern(buffer_at(arrives_by_value ? &event.id.u64 : event.id.data, size), expected);
}

static void check_pointer_ids(struct ring ring, size_t id_size, bool is_get) {
    buffer local_id = fill(new_unregistered(id_size), pattern(my_rank, 1));
    buffer remote_id = fill(new_unregistered(id_size), pattern(my_rank, 2));
    blank(ring.target);
    barrier();
    if (is_get)
        OK(photon_get_with_completion(next_rank, ring.target.size, &ring.target, &ring.next_source,
                                      by_pointer(local_id), by_pointer(remote_id), 0));
    else
        OK(photon_put_with_completion(next_rank, ring.source.size, &ring.source, &ring.next_target,
                                      by_pointer(local_id), by_pointer(remote_id), 0));
    blank(local_id);
    blank(remote_id);
    expect_pointer_id(EVQ, id_size, pattern(my_rank, 1));
    expect_pointer_id(LEDGER, id_size, pattern(previous_rank, 2));
    check_pattern(ring.target, pattern(is_get ? next_rank : previous_rank, 0));
}

CASE(ids_by_pointer_are_copied_and_delivered) {
    const size_t id_sizes[] = {1, 7, 8, 9, 16, 33, 255, 256, 1024, LONGEST_ID};
    const size_t data_sizes[] = {0, SMALL, MEDIUM, 100 * KIB};
    start_with_id_limit(LONGEST_ID);
    struct ring whole = new_ring(100 * KIB);
    for (size_t i = 0; i < COUNT_OF(id_sizes); i++) {
        for (size_t d = 0; d < COUNT_OF(data_sizes); d++) {
            check_pointer_ids(ring_slice(whole, 0, data_sizes[d]), id_sizes[i], false);
            check_pointer_ids(ring_slice(whole, 0, data_sizes[d]), id_sizes[i], true);
        }
    }
}

CASE(ids_of_queued_operations_are_copied) {
    enum { ID_SIZE = 500 };
    size_t count = scaled(3000);
    start_with_id_limit(1024);
    buffer id = new_unregistered(ID_SIZE);
    for (size_t i = 0; i < count; i++)
        OK(photon_put_with_completion(next_rank, 0, NULL, NULL, by_value(0),
                                      by_pointer(fill(id, pattern(my_rank, i))), NO_LCE));
    blank(id);
    barrier();
    for (size_t i = 0; i < count; i++) {
        await_with_callback(LEDGER);
        check_pattern(buffer_at(seen.bytes, ID_SIZE), pattern(previous_rank, i));
    }
}

static void check_longest_id(int max_cid_size, size_t longest) {
    start_with_id_limit(max_cid_size);
    photon_cid too_long = by_pointer(new_unregistered(longest + 1)), fine = by_value(1);
    FAILS(photon_put_with_completion(next_rank, 0, NULL, NULL, too_long, fine, 0));
    FAILS(photon_put_with_completion(next_rank, 0, NULL, NULL, fine, too_long, 0));
    FAILS(photon_get_with_completion(next_rank, 0, NULL, NULL, too_long, fine, 0));
    FAILS(photon_get_with_completion(next_rank, 0, NULL, NULL, fine, too_long, 0));
    if (longest > 0)
        check_pointer_ids(new_ring(SMALL), longest, false);
    check_put_round(new_ring(SMALL));
    finish();
}

CASE(id_longer_than_the_limit_is_refused, .max_ranks = 2, .may_print = true) {
    check_longest_id(-1, 8);
    check_longest_id(0, 0);
    check_longest_id(100, 100);
    check_longest_id(1 << 20, LONGEST_ID);
}

CASE(callback_is_not_run_without_an_event) {
    struct ring ring = start_ring(MEDIUM);
    PUT(next_rank, ring.source, ring.next_target, 1, 2, NO_LCE | NO_RCE);
    while (try_probe(PHOTON_ANY_SOURCE, PHOTON_PROBE_ANY, remember).remaining > 0) {
    }
    await_pattern(ring.target, pattern(previous_rank, 0));
    CHECK_EQ(seen.calls, 0);
}

static void probe_again_then_check(photon_cid id) {
    struct event inner = await_event(LEDGER);
    check_pattern(buffer_at(inner.id.data, inner.id.size), pattern(previous_rank, 1));
    check_pattern(buffer_at(id.data, id.size), pattern(previous_rank, 0));
}

CASE(id_survives_a_probe_made_inside_its_callback) {
    enum { ID_SIZE = 100 };
    start_with_id_limit(ID_SIZE);
    for (size_t i = 0; i < 2; i++) {
        photon_cid id = by_pointer(fill(new_unregistered(ID_SIZE), pattern(my_rank, i)));
        OK(photon_put_with_completion(next_rank, 0, NULL, NULL, by_value(0), id, NO_LCE));
    }
    struct event outer = await_event_or_error(PHOTON_ANY_SOURCE, LEDGER, probe_again_then_check);
    OK(outer.result);
    CHECK_EQ(outer.id.size, ID_SIZE);
    check_pattern(buffer_at(outer.id.data, ID_SIZE), pattern(previous_rank, 0));
}
