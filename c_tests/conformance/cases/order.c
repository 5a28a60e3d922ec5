/* Order from one rank to one peer, and what each event promises about memory. */
#include "harness/harness.h"

/* Lays messages of mixed lengths end to end. */
static size_t offset_of(size_t message) {
    size_t offset = 0;
    for (size_t i = 0; i < message; i++)
        offset += mixed_size(i, 50);
    return offset;
}

static buffer message_in(buffer whole, size_t message) {
    return slice(whole, offset_of(message), mixed_size(message, 50));
}

static void check_mixed_puts_arrive_in_order(struct photon_config_t config) {
    size_t count = 50 + scaled(150);
    start_with(config);
    struct ring ring = new_ring(offset_of(count));
    for (size_t i = 0; i < count; i++)
        PUT(next_rank, message_in(ring.source, i), message_in(ring.next_target, i), i, i, 0);
    for (size_t i = 0; i < count; i++) {
        expect_remote(i, previous_rank);
        check_pattern(message_in(ring.target, i), pattern(previous_rank, 0) + offset_of(i));
    }
    expect_locals(count);
    finish();
}

CASE(remote_ids_follow_posting_order_in_every_mode) {
    struct photon_config_t config = default_config();
    check_mixed_puts_arrive_in_order(config);
    config.cap.use_rcq = 1;
    config.cap.ledger_entries = 8;
    config.attr.comp_order = PHOTON_ORDER_STRICT;
    check_mixed_puts_arrive_in_order(config);
}

/* Short puts with a remote id, short ones without, and long ones may each take their own path. */
static const struct shape {
    size_t size;
    int flags;
} SHAPES[] = {{SMALL, 0}, {SMALL, NO_RCE}, {MEDIUM, 0}, {40 * KIB, NO_RCE}, {LARGE, 0}};

enum { EARLIER = 1, LATER = 2 };

static void post_shape(struct shape shape, buffer source, buffer remote, uint64_t id) {
    PUT(next_rank, slice(source, 0, shape.size), remote, 0, id, shape.flags | NO_LCE);
}

static void expect_shape(struct shape shape, uint64_t id) {
    if (!(shape.flags & NO_RCE))
        expect_remote(id, previous_rank);
}

CASE(later_put_overwrites_an_earlier_one) {
    struct ring ring = start_ring(LARGE);
    buffer later_source = fill(new_registered(LARGE), pattern(my_rank, 1));
    for (size_t pair = 0; pair < COUNT_OF(SHAPES) * COUNT_OF(SHAPES); pair++) {
        struct shape earlier = SHAPES[pair / COUNT_OF(SHAPES)];
        struct shape later = SHAPES[pair % COUNT_OF(SHAPES)];
        /* The ends of the two puts meet, since a transfer writes its end last. */
        post_shape(earlier, ring.source, slice(ring.next_target, LARGE - earlier.size, 0), EARLIER);
        post_shape(later, later_source, slice(ring.next_target, LARGE - later.size, 0), LATER);
        notify(next_rank, 0);
        barrier();

        expect_shape(earlier, EARLIER);
        expect_shape(later, LATER);
        expect_remote(0, previous_rank);
        check_pattern(slice(ring.target, LARGE - later.size, later.size),
                      pattern(previous_rank, 1));
        if (earlier.size > later.size)
            check_pattern(slice(ring.target, LARGE - earlier.size, earlier.size - later.size),
                          pattern(previous_rank, 0));
        barrier();
    }
}

CASE(get_sees_earlier_puts) {
    struct ring ring = start_ring(LARGE);
    buffer fetched = new_registered(LARGE);
    for (size_t round = 0; round < COUNT_OF(SHAPES) * scaled(4); round++) {
        struct shape shape = SHAPES[round % COUNT_OF(SHAPES)];
        buffer copy = slice(fetched, 0, shape.size);
        fill(slice(ring.source, 0, shape.size), pattern(my_rank, round));
        post_shape(shape, ring.source, ring.next_target, round);
        if (round % 2)
            await_done(direct_get(next_rank, copy, ring.next_target));
        else
            GET(next_rank, copy, ring.next_target, 0, 0, NO_LCE | NO_RCE);
        await_no_requests();
        check_pattern(copy, pattern(my_rank, round));
        expect_shape(shape, round);
    }
}

CASE(direct_put_overwrites_an_earlier_packed_put) {
    struct ring ring = start_ring(LARGE);
    buffer packed = fill(new_registered(SMALL), pattern(my_rank, 1));
    FOR_EACH_SIZE(size) {
        PUT(next_rank, packed, ring.next_target, 0, 1, NO_LCE);
        await_done(direct_put(next_rank, slice(ring.source, 0, size), ring.next_target));
        barrier();
        expect_remote(1, previous_rank);
        check_pattern(slice(ring.target, 0, size), pattern(previous_rank, 0));
        barrier();
    }
}

/* PGFem3D sends indices and then values, and reads both at the second id. */
CASE(remote_id_follows_the_data_of_earlier_puts) {
    struct ring ring = start_ring(LARGE);
    for (size_t i = 0; i < COUNT_OF(SHAPES); i++) {
        struct shape shape = {SHAPES[i].size, NO_RCE};
        blank(ring.target);
        barrier();
        post_shape(shape, ring.source, ring.next_target, 0);
        notify(next_rank, i);
        expect_remote(i, previous_rank);
        check_pattern(slice(ring.target, shape.size - 1, 1),
                      pattern(previous_rank, 0) + shape.size - 1);
        check_pattern(slice(ring.target, 0, shape.size), pattern(previous_rank, 0));
    }
}

CASE(local_id_of_a_put_frees_the_source) {
    struct ring whole = start_ring(LARGE);
    FOR_EACH_SIZE(size) {
        struct ring ring = ring_slice(whole, 0, size);
        PUT(next_rank, fill(ring.source, pattern(my_rank, size)), ring.next_target, 1, 2, 0);
        expect_local(1);
        blank(ring.source);
        expect_remote(2, previous_rank);
        check_pattern(ring.target, pattern(previous_rank, size));
        barrier();
    }
}

CASE(local_id_of_an_unpacked_put_means_the_data_has_landed) {
    const struct shape unpacked[] = {{1, NO_RCE}, {128, NO_RCE}, {129, 0}, {MEDIUM, 0}, {LARGE, 0}};
    struct ring ring = start_ring(LARGE);
    for (size_t round = 0; round < COUNT_OF(unpacked) * scaled(4); round++) {
        struct shape shape = unpacked[round % COUNT_OF(unpacked)];
        buffer source = fill(slice(ring.source, 0, shape.size), pattern(my_rank, round));
        PUT(next_rank, source, ring.next_target, 1, round, shape.flags);
        expect_local(1);
        barrier();
        check_pattern(slice(ring.target, 0, shape.size), pattern(previous_rank, round));
        expect_shape(shape, round);
        barrier();
    }
}

CASE(remote_id_of_a_get_frees_the_source) {
    struct ring whole = start_ring(LARGE);
    FOR_EACH_SIZE(size) {
        struct ring ring = ring_slice(whole, 0, size);
        fill(ring.source, pattern(my_rank, size));
        barrier();
        GET(next_rank, ring.target, ring.next_source, 1, 2, 0);
        expect_remote(2, previous_rank);
        blank(slice(ring.source, size - 1, 1));
        blank(ring.source);
        expect_local(1);
        check_pattern(ring.target, pattern(next_rank, size));
    }
}

CASE(each_sender_keeps_its_order_when_all_send_to_all) {
    enum { SIZE = 200 };
    size_t count = scaled(4000) / rank_count + 1, next_from[MAX_RANKS] = {0};
    start();
    buffer source = fill(new_registered(count * SIZE), pattern(my_rank, 0));
    buffer target = new_registered(rank_count * count * SIZE), targets[MAX_RANKS];
    allgather(&target, targets, sizeof target);

    for (size_t i = 0; i < count; i++)
        for (int peer = 0; peer < rank_count; peer++)
            PUT(peer, slice(source, i * SIZE, 1 + i % SIZE),
                slot(targets[peer], my_rank * count + i, SIZE), i * rank_count + peer, i, 0);
    for (size_t received = 0; received < count * rank_count; received++) {
        struct event event = await_event(LEDGER);
        size_t i = next_from[event.source]++, size = 1 + i % SIZE;
        CHECK_EQ(event.id.u64, i);
        buffer place = slot(target, event.source * count + i, SIZE);
        check_pattern(slice(place, 0, size), pattern(event.source, 0) + i * SIZE);
        check_blank(slice(place, size, SIZE - size));
    }
    expect_locals(count * rank_count);
}
