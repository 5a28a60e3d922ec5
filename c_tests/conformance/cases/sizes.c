/* Every way to move data, at lengths on both sides of any likely change of protocol. */
#include "harness/harness.h"

enum { EVERY_LENGTH_UP_TO = 140, MARGIN = 64 };

/* After the short lengths: each power of two, its two neighbours, and one and a half times it. */
static size_t next_length(size_t length) {
    size_t power = 1;
    while (2 * power <= length)
        power *= 2;
    if (length < EVERY_LENGTH_UP_TO || length == power || length == 2 * power - 1)
        return length + 1;
    return length < power + power / 2 ? power + power / 2 : 2 * power - 1;
}

/* Moves each rank's source to a neighbour's target, and gives whose data this rank now holds. */
typedef int (*mover)(struct ring);

static void check_move(mover move, struct ring whole, size_t length) {
    size_t offset = MARGIN + length % 13;
    struct ring ring = ring_slice(whole, offset, length);
    fill(ring.source, pattern(my_rank, length));
    blank(slice(whole.target, 0, offset + length + MARGIN));
    barrier();

    int origin = move(ring);
    check_pattern(ring.target, pattern(origin, length));
    check_blank(slice(whole.target, 0, offset));
    check_blank(slice(ring.target, length, MARGIN));
    barrier();
    check_pattern(ring.source, pattern(my_rank, length));
}

static void sweep(mover move) {
    size_t longest = scaled(4 * MIB) + 1;
    if (rank_count > 3)
        longest = scaled(1 * MIB) + 1;
    struct ring whole = start_ring(longest + 3 * MARGIN);
    for (size_t length = 0; length <= longest; length = next_length(length))
        check_move(move, whole, length);
}

static int by_put(struct ring ring) {
    PUT(next_rank, ring.source, ring.next_target, 1, 2, 0);
    expect_remote(2, previous_rank);
    expect_local(1);
    return previous_rank;
}

static int by_put_without_remote_id(struct ring ring) {
    PUT(next_rank, ring.source, ring.next_target, 1, 0, NO_RCE);
    expect_local(1);
    barrier();
    return previous_rank;
}

static int by_get(struct ring ring) {
    GET(next_rank, ring.target, ring.next_source, 1, 2, 0);
    expect_local(1);
    expect_remote(2, previous_rank);
    return next_rank;
}

static int by_direct_put(struct ring ring) {
    await_done(direct_put(next_rank, ring.source, ring.next_target));
    barrier();
    return previous_rank;
}

static int by_direct_get(struct ring ring) {
    OK(photon_wait(direct_get(next_rank, ring.target, ring.next_source)));
    return next_rank;
}

static int by_posted_receive(struct ring ring) {
    photon_rid posted = post_recv(previous_rank, ring.target, 1);
    serve_recv(next_rank, ring.source, 1);
    await_done(posted);
    return previous_rank;
}

static int by_posted_send(struct ring ring) {
    photon_rid posted = post_send(next_rank, ring.source, 1);
    serve_send(previous_rank, ring.target, 1);
    await_done(posted);
    return previous_rank;
}

CASE(put) {
    sweep(by_put);
}

CASE(put_without_remote_id) {
    sweep(by_put_without_remote_id);
}

CASE(get) {
    sweep(by_get);
}

CASE(put_direct) {
    sweep(by_direct_put);
}

CASE(get_direct) {
    sweep(by_direct_get);
}

CASE(posted_receive) {
    sweep(by_posted_receive);
}

CASE(posted_send) {
    sweep(by_posted_send);
}

CASE(sixteen_mebibytes_by_rendezvous, .max_ranks = 2) {
    size_t length = scaled(16 * MIB);
    struct ring whole = start_ring(length + 3 * MARGIN);
    check_move(by_posted_receive, whole, length);
    check_move(by_posted_send, whole, length);
}

CASE(sixty_four_mebibytes_with_completion, EXACTLY(2)) {
    size_t length = scaled(64 * MIB);
    struct ring whole = start_ring(length + 3 * MARGIN);
    check_move(by_put, whole, length);
    check_move(by_get, whole, length);
}
