/* Scattered and strided puts and gets. */
#include "harness/harness.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { LOCAL_ID = 1, REMOTE_ID = 2, MOST_PIECES = 1 << 20 };
enum direction { PUTTING, GETTING };

/* A list of pieces, and the strides that give the same if it has `dimensions` of 0 or more. */
struct shape {
    struct photon_piece_t *pieces;
    size_t count;
    const struct photon_stride_t *strides;
    int dimensions;
};

static struct shape new_list(size_t count) {
    struct shape shape = {calloc(count + 1, sizeof *shape.pieces), count, NULL, -1};
    CHECK(shape.pieces);
    return shape;
}

static struct shape strided(struct photon_piece_t first, const struct photon_stride_t *strides,
                            int dimensions) {
    size_t count = 1;
    for (int i = 0; i < dimensions; i++)
        count *= strides[i].count;
    struct shape shape = new_list(count);
    for (size_t number = 0; number < count; number++) {
        struct photon_piece_t *piece = memcpy(&shape.pieces[number], &first, sizeof first);
        for (size_t i = 0, rest = number; i < (size_t)dimensions; rest /= strides[i++].count) {
            piece->local += rest % strides[i].count * strides[i].local;
            piece->remote += rest % strides[i].count * strides[i].remote;
        }
    }
    shape.strides = strides, shape.dimensions = dimensions;
    return shape;
}

/* Pieces of up to `longest` bytes anywhere in `room` bytes, so some overlap. One in 16 is empty. */
static struct shape random_list(size_t count, size_t longest, size_t room) {
    struct shape shape = new_list(count);
    chance source = new_chance(count);
    for (size_t i = 0; i < count; i++) {
        size_t size = i % 16 == 5 ? 0 : longest - below(&source, longest / 2 + 1);
        shape.pieces[i].local = below(&source, room - size + 1);
        shape.pieces[i].remote = below(&source, room - size + 1);
        shape.pieces[i].size = size;
    }
    return shape;
}

/* Posts to the next rank from a copy of the description, and then spoils that copy. */
static int try_post(enum direction direction, buffer local, buffer remote, struct shape shape) {
    bool is_list = shape.dimensions < 0;
    size_t size = is_list ? shape.count * sizeof *shape.pieces
                          : shape.dimensions * sizeof *shape.strides;
    void *copy = malloc(size + 1);
    CHECK(copy);
    if (size > 0)
        memcpy(copy, is_list ? (void *)shape.pieces : (const void *)shape.strides, size);
    photon_cid ours = by_value(LOCAL_ID), theirs = by_value(REMOTE_ID);
    local.size = remote.size = 0;
    int result;
    if (is_list) {
        result = (direction == PUTTING ? photon_put_pieces : photon_get_pieces)(
            next_rank, &local, &remote, copy, shape.count, ours, theirs, 0);
    } else {
        local.addr += shape.pieces[0].local, remote.addr += shape.pieces[0].remote;
        result = (direction == PUTTING ? photon_put_strided : photon_get_strided)(
            next_rank, &local, &remote, shape.pieces[0].size, copy, shape.dimensions, ours, theirs, 0);
    }
    explicit_bzero(copy, size);
    free(copy);
    return result;
}

/* `target` must hold the pieces of that rank's source, copied in order, and nothing else. */
static void check_arrived(buffer target, enum direction direction, struct shape shape, int rank) {
    uint8_t *source = malloc(target.size), *expected = malloc(target.size);
    CHECK(source && expected);
    fill(buffer_at(source, target.size), pattern(rank, 0));
    blank(buffer_at(expected, target.size));
    for (struct photon_piece_t *it = shape.pieces; it < shape.pieces + shape.count; it++)
        memcpy(expected + (direction == PUTTING ? it->remote : it->local),
               source + (direction == PUTTING ? it->local : it->remote), it->size);
    CHECK(memcmp(bytes_of(target), expected, target.size) == 0);
    blank(target);
    free(source);
    free(expected);
}

/* Collective: puts and gets round the ring, and frees the shape. Each id shows that all has landed. */
static void check_shape(struct ring ring, struct shape shape) {
    OK(try_post(PUTTING, ring.source, ring.next_target, shape));
    expect_remote(REMOTE_ID, previous_rank);
    check_arrived(ring.target, PUTTING, shape, previous_rank);
    expect_local(LOCAL_ID);
    OK(try_post(GETTING, without_key(ring.target), ring.next_source, shape));
    expect_local(LOCAL_ID);
    check_arrived(ring.target, GETTING, shape, next_rank);
    expect_remote(REMOTE_ID, previous_rank);
    free(shape.pieces);
    barrier();
}

static struct ring new_pool_ring(size_t size) {
    struct ring ring = {.source = fill(slice(pool_alloc(size), 0, size), pattern(my_rank, 0)),
                        .target = slice(pool_alloc(size), 0, size)};
    blank(ring.target);
    ring.next_source = buffer_of(next_rank, ring.source);
    ring.next_target = buffer_of(next_rank, ring.target);
    return ring;
}

static void check_every_shape(struct ring ring) {
    const size_t room = ring.source.size;
    const struct photon_stride_t column[] = {{40, 336, 336}, {9, 14112, 14112}},
                                 rows[] = {{40, 8, 8}, {30, 336, 400}},
                                 mirrored[] = {{50, -4, 4}, {3, 300, -5000}, {2, 0, 20000}},
                                 piled[] = {{1, 77, -77}, {9, 30, 0}}, none[] = {{4, 8, 8}, {0, 1, 1}},
                                 long_blocks[] = {{9, room / 9, -(int64_t)(room / 9)}};
    check_shape(ring, strided((struct photon_piece_t){8, 328, 8}, column, 2));
    check_shape(ring, strided((struct photon_piece_t){0, 3, 8}, rows, 2));
    check_shape(ring, strided((struct photon_piece_t){196, 10001, 4}, mirrored, 3));
    check_shape(ring, strided((struct photon_piece_t){1, 2, 21}, piled, 2));
    check_shape(ring, strided((struct photon_piece_t){0, 0, 8}, none, 2));
    check_shape(ring, strided((struct photon_piece_t){5, 7, MEDIUM}, NULL, 0));
    check_shape(ring, strided((struct photon_piece_t){0, room / 9 * 8, room / 9 - 1}, long_blocks, 1));
    check_shape(ring, new_list(0));
    check_shape(ring, random_list(1, room / 2, room));
    check_shape(ring, random_list(3000, 12, room));
    check_shape(ring, random_list(20 + scaled(400), MEDIUM, room));
    check_shape(ring, random_list(12, room / 5, room));
}

CASE(every_shape_moves_its_pieces_in_order_and_no_gap, .max_ranks = 3) {
    check_every_shape(start_ring(128 * KIB + scaled(MIB)));
}

CASE(so_it_does_in_the_pool, .max_ranks = 2, .transports = "shm") {
    start();
    struct ring ring = new_pool_ring(1200 * KIB);
    check_every_shape(ring);
    finalize();
}

CASE(a_million_pieces_are_one_operation, .max_ranks = 2) {
    check_shape(start_ring(256 * KIB), random_list(scaled(MOST_PIECES), 3, 256 * KIB));
}

CASE(pieces_keep_their_place_among_other_operations, .max_ranks = 3) {
    enum { ROUNDS = 12, SIZE = 64 * KIB };
    struct ring ring = start_ring(SIZE + ROUNDS);
    buffer seen = new_registered(ROUNDS * SIZE);
    const photon_cid none = by_value(0);
    for (int i = 0; i < ROUNDS; i++) {
        /* Long blocks and short ones in turn take different routes. Each covers the whole target. */
        const int64_t block = i % 3 ? 4 * KIB : 16, last = SIZE - block;
        const struct photon_stride_t backwards = {SIZE / block, -block, -block};
        buffer from = slice(ring.source, i + last, 0), there = slice(ring.next_target, last, 0);
        buffer into = slice(seen, i * SIZE + last, 0);
        PUT(next_rank, slice(ring.source, ROUNDS, i % 2 ? SIZE : SMALL), ring.next_target, 0, 2 * i, NO_LCE);
        OK(photon_put_strided(next_rank, &from, &there, block, &backwards, 1, none,
                              by_value(2 * i + 1), NO_LCE));
        OK(photon_get_strided(next_rank, &into, &there, block, &backwards, 1, none, none,
                              NO_LCE | NO_RCE));
    }
    OK(photon_flush(next_rank));
    for (int i = 0; i < ROUNDS; i++)
        check_pattern(slot(seen, i, SIZE), pattern(my_rank, 0) + i);
    expect_remotes(2 * ROUNDS, previous_rank);
    await_no_requests();
}

/* Collective: the transfer must fail at rank 0, and leave both targets blank. */
static void check_refused(struct ring ring, enum direction direction, buffer local, buffer remote,
                          struct shape shape) {
    if (my_rank == 0) {
        expect_failed_operation(try_post(direction, local, remote, shape), LOCAL_ID, next_rank);
        notify(next_rank, 3);
    }
    if (previous_rank == 0)
        expect_remote(3, 0);
    check_blank(ring.target);
    barrier();
}

CASE(one_piece_outside_a_registration_moves_nothing, .max_ranks = 2, .may_print = true) {
    const size_t room = 64 * KIB + scaled(2 * MIB);
    struct ring ring = start_ring(room);
    for (size_t longest = 8; longest; longest = longest == 8 ? room / 8 : 0) {
        for (int is_local = 0; is_local < 2; is_local++) {
            struct shape shape = random_list(20, longest, room);
            struct photon_piece_t *last = &shape.pieces[19];
            *(is_local ? &last->local : &last->remote) = room - last->size + 1;
            check_refused(ring, PUTTING, ring.source, ring.next_target, shape);
            check_refused(ring, GETTING, ring.target, ring.next_source, shape);
            free(shape.pieces);
        }
    }
    const struct photon_stride_t backwards[] = {{3, 8, -8}};
    struct shape shape = strided((struct photon_piece_t){0, 15, 8}, backwards, 1);
    check_refused(ring, PUTTING, ring.source, ring.next_target, shape);
    free(shape.pieces);
    check_shape(ring, random_list(20, 8, room));
}

/* An adapter cannot pin such a range. */
CASE(a_guard_page_fails_the_transfer_only_if_a_piece_touches_it, .max_ranks = 2,
     .transports = "shm,tcp", .may_print = true) {
    const size_t page = (size_t)sysconf(_SC_PAGESIZE), half = 2 * MIB;
    struct ring ring = start_ring(2 * half + page);
    buffer pages = new_pages(2 * half + page);
    blank(pages);
    CHECK_EQ(mprotect(bytes_of(pages) + half, page, PROT_NONE), 0);
    buffer ours = register_range(pages), theirs = buffer_of(next_rank, ours);
    for (size_t block = 8; block; block = block == 8 ? half : 0) {
        const struct photon_stride_t touching[] = {{2, half + page - 1, half + page - 1}};
        struct shape shape = strided((struct photon_piece_t){0, 0, block}, touching, 1);
        check_refused(ring, PUTTING, ring.source, theirs, shape);
        check_refused(ring, PUTTING, ours, ring.next_target, shape);
        check_refused(ring, GETTING, ring.target, theirs, shape);
        check_refused(ring, GETTING, ours, ring.next_source, shape);
        check_blank(slice(ours, 0, half));
        free(shape.pieces);
        barrier();
    }
    const struct photon_stride_t around[] = {{2, half + page, half + page}};
    struct shape shape = strided((struct photon_piece_t){0, 0, half}, around, 1);
    OK(try_post(PUTTING, ring.source, theirs, shape));
    expect_local(LOCAL_ID);
    expect_remote(REMOTE_ID, previous_rank);
    check_pattern(slice(ours, half + page, half), pattern(previous_rank, 0) + half + page);
    free(shape.pieces);
}

static void check_bad_strides(struct ring ring, uint64_t block, struct photon_stride_t stride,
                              int dimensions, const char *cause) {
    struct photon_stride_t strides[40];
    for (size_t i = 0; i < COUNT_OF(strides); i++)
        strides[i] = stride;
    FAILS(photon_put_strided(next_rank, &ring.source, &ring.next_target, block, strides, dimensions,
                             by_value(1), by_value(2), 0));
    check_contains(photon_last_error(), cause);
}

static void check_bad_list(struct ring ring, const struct photon_piece_t *pieces, uint64_t count,
                           const char *cause) {
    FAILS(photon_get_pieces(next_rank, &ring.target, &ring.next_source, pieces, count, by_value(1),
                            by_value(2), 0));
    check_contains(photon_last_error(), cause);
}

CASE(a_bad_description_is_refused_with_its_cause, .max_ranks = 2, .may_print = true) {
    struct ring ring = start_ring(MEDIUM);
    check_bad_strides(ring, 8, (struct photon_stride_t){1ull << 32, 0, 0}, 2, "67108864 blocks");
    check_bad_strides(ring, 1ull << 63, (struct photon_stride_t){2, 0, 0}, 1, "address space");
    check_bad_strides(ring, 1ull << 39, (struct photon_stride_t){4, 0, 0}, 1, "1 TiB");
    check_bad_strides(ring, 8, (struct photon_stride_t){2, 8, INT64_MIN / 2}, 1, "address space");
    check_bad_strides(ring, 8, (struct photon_stride_t){2, -8, 8}, 1, "outside the registration");
    check_bad_strides(ring, 8, (struct photon_stride_t){1, 8, 8}, 33, "32 dimensions");
    check_bad_strides(ring, 8, (struct photon_stride_t){1, 8, 8}, -1, "count");
    const struct photon_piece_t wrapping[] = {{0, 0, 8}, {UINT64_MAX - 7, 0, 8}};
    check_bad_list(ring, wrapping, 2, "address space");
    check_bad_list(ring, wrapping, MOST_PIECES + 1, "1048576 pieces");
    check_bad_list(ring, wrapping, (1ull << 32) + 1, "1048576 pieces");
    check_bad_list(ring, NULL, 1, "NULL");

    OK(photon_put_pieces(next_rank, NULL, NULL, NULL, 0, by_value(1), by_value(2), 0));
    expect_local(1);
    expect_remote(2, previous_rank);
    check_blank(ring.target);
}
