/* Registration and keys. */
#include "harness/harness.h"

#include <sys/mman.h>

static const struct photon_buffer_priv_t *key_record(buffer range) {
    const struct photon_buffer_priv_t *record;
    OK(photon_get_buffer_private(bytes_of(range), range.size, &record));
    return record;
}

static bool same_key(struct photon_buffer_priv_t one, struct photon_buffer_priv_t other) {
    return one.key0 == other.key0 && one.key1 == other.key1;
}

/* Collective: checks that a peer can write and read this rank's `range` with the key it holds. */
static void check_reachable(buffer range) {
    struct ring ring = new_ring(range.size);
    buffer next_range = buffer_of(next_rank, range);
    check_put_round((struct ring){ring.source, range, ring.next_source, next_range});
    check_get_round((struct ring){range, ring.target, next_range, ring.next_target});
}

CASE(lookup_finds_any_contained_range, EXACTLY(1)) {
    start();
    buffer whole = new_registered(MEDIUM);
    const struct photon_buffer_priv_t *record = key_record(whole);
    CHECK(key_record(slice(whole, 0, 1)) == record);
    CHECK(key_record(slice(whole, 100, 200)) == record);
    CHECK(key_record(slice(whole, MEDIUM - 1, 1)) == record);
    CHECK(key_record(slice(whole, MEDIUM, 0)) == record);
}

CASE(lookup_misses_quietly_unless_wholly_covered, EXACTLY(1)) {
    start();
    buffer whole = new_unregistered(300);
    CHECK(!is_registered(whole));
    register_range(slice(whole, 100, 100));
    register_range(slice(whole, 200, 100));
    CHECK(!is_registered(slice(whole, 0, 100)));
    CHECK(!is_registered(slice(whole, 99, 2)));
    CHECK(!is_registered(slice(whole, 199, 2)));
    CHECK(!is_registered(slice(whole, 299, 2)));
    CHECK(!is_registered(slice(whole, 301, 0)));
}

CASE(keys_are_never_zero_or_all_ones, EXACTLY(1)) {
    start();
    buffer range = new_unregistered(SMALL);
    for (size_t round = 0; round < scaled(1000); round++) {
        struct photon_buffer_priv_t key = register_range(range).priv;
        CHECK(key.key0 != 0 || key.key1 != 0);
        CHECK(key.key0 != UINT64_MAX && key.key1 != UINT64_MAX);
        unregister_range(range);
    }
}

CASE(heap_stack_and_static_memory_register) {
    static uint8_t in_data[MEDIUM];
    uint8_t on_stack[MEDIUM];
    start();
    check_reachable(register_range(slice(new_unregistered(SMALL + 3), 3, SMALL)));
    check_reachable(register_range(buffer_at(in_data, MEDIUM)));
    check_reachable(register_range(buffer_at(on_stack, MEDIUM)));
    unregister_range(buffer_at(on_stack, MEDIUM));
}

CASE(empty_ranges_register, .max_ranks = 2) {
    start();
    unregister_range(register_range(new_unregistered(0)));
    unregister_range(register_range(buffer_at(NULL, 0)));
    CHECK(!is_registered(buffer_at(NULL, 0)));
}

CASE(read_only_memory_is_a_source) {
    struct ring ring = start_ring(LARGE);
    buffer constant = fill(new_pages(LARGE), pattern(my_rank, 1));
    CHECK_EQ(mprotect(bytes_of(constant), LARGE, PROT_READ), 0);
    constant = register_range(constant);
    buffer next_constant = buffer_of(next_rank, constant);
    FOR_EACH_SIZE(size) {
        buffer target = slice(ring.target, 0, size);
        PUT(next_rank, slice(constant, 0, size), ring.next_target, 0, 1, NO_LCE);
        expect_remote(1, previous_rank);
        check_pattern(target, pattern(previous_rank, 1));
        blank(target);
        GET(next_rank, target, next_constant, 2, 0, NO_RCE);
        expect_local(2);
        check_pattern(target, pattern(next_rank, 1));
        blank(target);
        barrier();
    }
}

CASE(registrations_are_counted, .max_ranks = 2) {
    start();
    buffer first = new_registered(MEDIUM);
    buffer again = register_range(first);
    buffer inner = register_range(slice(first, 8, 100));
    check_reachable(first);
    check_reachable(again);
    check_reachable(inner);

    unregister_range(inner);
    unregister_range(again);
    check_reachable(first);
    unregister_range(first);
    CHECK(!is_registered(inner));
}

/* Transports that pin pages pin a contained range afresh, under a new key. */
CASE(contained_range_shares_the_key, EXACTLY(1), .transports = "shm,tcp") {
    start();
    buffer whole = new_registered(MEDIUM);
    CHECK(same_key(register_range(whole).priv, whole.priv));
    CHECK(same_key(register_range(slice(whole, 8, 100)).priv, whole.priv));
}

CASE(contained_range_gets_a_new_key_and_the_older_stays_valid, .transports = "verbs") {
    start();
    buffer whole = new_registered(MEDIUM);
    buffer inner = register_range(slice(whole, 8, 1000));
    CHECK(!same_key(inner.priv, whole.priv));
    CHECK(same_key(look_up(slice(inner, 8, 8)).priv, inner.priv));
    check_reachable(inner);
    check_reachable(slice(whole, 8, 1000));

    unregister_range(inner);
    CHECK(same_key(look_up(inner).priv, whole.priv));
    check_reachable(whole);
}

CASE(count_goes_beyond_sixteen_bits, EXACTLY(1), .transports = "shm,tcp") {
    enum { TIMES = 70000 };
    start();
    buffer range = new_unregistered(SMALL);
    for (int i = 0; i < TIMES; i++)
        register_range(range);
    for (int i = 0; i < TIMES; i++)
        unregister_range(look_up(range));
    CHECK(!is_registered(range));
}

CASE(unregister_takes_any_contained_range, EXACTLY(1), .may_print = true) {
    start();
    buffer whole = new_registered(MEDIUM);
    FAILS(photon_unregister_buffer(bytes_of(whole), MEDIUM + 1));
    unregister_range(slice(whole, 100, 1));
    CHECK(!is_registered(whole));
    FAILS(photon_unregister_buffer(bytes_of(whole), MEDIUM));
}

CASE(unregister_prefers_the_exact_range_then_the_smallest, .max_ranks = 2) {
    start();
    buffer whole = new_unregistered(1000);
    buffer narrow = register_range(slice(whole, 0, 300));
    buffer wide = register_range(slice(whole, 100, 900));
    unregister_range(slice(whole, 150, 100));
    CHECK(!is_registered(narrow));
    check_reachable(wide);

    buffer enclosing = register_range(whole);
    unregister_range(wide);
    check_reachable(enclosing);
    unregister_range(enclosing);
    CHECK(!is_registered(wide));
}

CASE(lookup_agrees_with_a_model_of_overlapping_ranges, EXACTLY(1)) {
    enum { RANGES = 40, SPAN = 1000 };
    start();
    buffer whole = new_unregistered(SPAN), ranges[RANGES];
    /* In order of length, so that none lies inside an earlier one and only raises its count. */
    for (size_t i = 0; i < RANGES; i++)
        ranges[i] = register_range(slice(whole, i * 373 % (SPAN - 250), 10 + 6 * i));

    for (size_t live = RANGES; live > 0; unregister_range(ranges[--live])) {
        for (size_t query = 0; query < 500; query++) {
            buffer asked = slice(whole, query * 131 % SPAN, 1 + query * 17 % 200);
            bool covered = false;
            for (size_t i = 0; i < live; i++)
                covered |= asked.addr >= ranges[i].addr &&
                           asked.addr + asked.size <= ranges[i].addr + ranges[i].size;
            CHECK_EQ(is_registered(asked), covered);
        }
    }
}

CASE(key_record_stays_put_and_outlives_its_registration, EXACTLY(1)) {
    size_t count = scaled(5000);
    start();
    buffer kept = new_registered(SMALL), others = new_unregistered(count * 16);
    const struct photon_buffer_priv_t *record = key_record(kept);
    for (size_t i = 0; i < count; i++)
        register_range(slice(others, i * 16, 8));
    CHECK(key_record(kept) == record);
    CHECK(same_key(*record, kept.priv));

    for (size_t i = 0; i < count; i++)
        unregister_range(slice(others, i * 16, 8));
    unregister_range(kept);
    CHECK(record->key0 != 0 || record->key1 != 0);
}

CASE(leaked_range_registers_again_with_new_pages) {
    start();
    buffer pages = register_range(new_pages(LARGE));
    check_reachable(pages);
    replace_pages(pages);
    check_reachable(register_range(pages));
}

/* A documented limit where pages are pinned. */
CASE(leaked_key_follows_the_address, .transports = "shm,tcp") {
    start();
    buffer pages = register_range(new_pages(LARGE));
    check_reachable(pages);
    replace_pages(pages);
    check_reachable(look_up(pages));
}

CASE(nonzero_local_key_is_trusted) {
    struct ring large_ring = start_ring(LARGE);
    buffer released = new_registered(LARGE), unknown = new_unregistered(LARGE);
    unregister_range(released);
    unknown.priv = (struct photon_buffer_priv_t){12345, 67890};
    FOR_EACH_SIZE(size) {
        struct ring ring = ring_slice(large_ring, 0, size);
        buffer locals[] = {slice(released, 0, size), slice(unknown, 0, size)};
        for (size_t i = 0; i < COUNT_OF(locals); i++) {
            check_put_round((struct ring){locals[i], ring.target, NOTHING, ring.next_target});
            check_get_round((struct ring){ring.source, locals[i], ring.next_source, NOTHING});
        }
    }
}

CASE(local_range_may_be_unregistered_in_flight) {
    struct ring ring = start_ring(LARGE);
    PUT(next_rank, ring.source, ring.next_target, 1, 2, 0);
    unregister_range(ring.source);
    expect_local(1);
    expect_remote(2, previous_rank);
    check_pattern(ring.target, pattern(previous_rank, 0));
}
