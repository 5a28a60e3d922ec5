/* Puts and gets of many pieces under one request. */
#include "harness/harness.h"

#include <stdlib.h>

enum { GAP = 3 };

static size_t piece_size(int index) {
    return index == 5 ? LARGE : index % 50 == 7 ? MEDIUM : (size_t)index * 13 % 90;
}

/* Pieces with gaps between them, from the start of `whole` or from its end. The caller frees. */
static buffer *cut(buffer whole, int count, bool backwards) {
    buffer *pieces = calloc(count + 1, sizeof *pieces);
    CHECK(pieces);
    size_t used = 0;
    for (int i = 0; i < count; i++) {
        size_t size = piece_size(i);
        CHECK(used + size + GAP <= whole.size);
        pieces[i] = slice(whole, backwards ? whole.size - used - size : used, size);
        used += size + GAP;
    }
    return pieces;
}

/* Piece i of `target` holds piece i of the rank's source, and nothing else was written. */
static void check_arrived(buffer target, int count, bool backwards, int rank) {
    buffer *arrived = cut(target, count, backwards), *origins = cut(target, count, !backwards);
    for (int i = 0; i < count; i++) {
        check_pattern(arrived[i], pattern(rank, 0) + origins[i].addr - target.addr);
        blank(arrived[i]);
    }
    check_blank(target);
    free(arrived);
    free(origins);
}

static void transfer(vectored_call *call, buffer local, buffer remote, int count) {
    buffer *locals = cut(local, count, false), *remotes = cut(remote, count, true);
    photon_rid request = vectored(call, next_rank, locals, remotes, count);
    free(locals);
    free(remotes);
    CHECK_AT_MOST(probe(next_rank, EVQ).remaining, 1);
    OK(photon_wait(request));
    barrier();
}

CASE(one_request_moves_every_piece_and_no_gap) {
    const int counts[] = {0, 1, 4, 60, 100 + (int)scaled(2000)};
    struct ring ring = start_ring(LARGE + counts[4] * 200);
    for (size_t i = 0; i < COUNT_OF(counts); i++) {
        transfer(photon_post_os_putv_direct, ring.source, ring.next_target, counts[i]);
        check_arrived(ring.target, counts[i], true, previous_rank);
        transfer(photon_post_os_getv_direct, ring.target, ring.next_source, counts[i]);
        check_arrived(ring.target, counts[i], false, next_rank);
        barrier();
    }
}

CASE(overlapping_pieces_land_in_order, .max_ranks = 2) {
    struct ring ring = start_ring(LARGE);
    buffer local[] = {slice(ring.source, 1, 16), ring.source, slice(ring.source, 100, 8)};
    buffer remote[] = {ring.next_target, ring.next_target, ring.next_target};
    photon_rid request = vectored(photon_post_os_putv_direct, next_rank, local, remote, 3);
    notify(next_rank, 1);
    expect_remote(1, previous_rank);
    check_pattern(slice(ring.target, 0, 8), pattern(previous_rank, 0) + 100);
    check_pattern(slice(ring.target, 8, LARGE - 8), pattern(previous_rank, 0) + 8);
    await_done(request);
}

static void check_refused_at_the_post(vectored_call *call, buffer local, buffer remote) {
    buffer locals[] = {slice(local, 0, SMALL), slice(local, SMALL, KIB), new_unregistered(MEDIUM)};
    buffer remotes[] = {remote, remote, remote};
    photon_rid id;
    CHECK(try_vectored(call, next_rank, locals, remotes, 3, &id) != PHOTON_OK);
    locals[2] = buffer_at(NULL, 8);
    CHECK(try_vectored(call, next_rank, locals, remotes, 3, &id) != PHOTON_OK);
    FAILS(try_vectored(call, rank_count, locals, remotes, 2, &id));
    FAILS(try_vectored(call, next_rank, locals, remotes, 2, NULL));

    void *starts[] = {bytes_of(local), bytes_of(local)};
    uint64_t sizes[] = {8, 8};
    photonBuffer one_missing[] = {&remote, NULL};
    FAILS(call(next_rank, starts, sizes, one_missing, 2, 0, &id));
    FAILS(call(next_rank, starts, sizes, one_missing, -1, 0, &id));
    FAILS(call(next_rank, NULL, sizes, one_missing, 1, 0, &id));
    FAILS(call(next_rank, starts, NULL, one_missing, 1, 0, &id));
    FAILS(call(next_rank, starts, sizes, NULL, 1, 0, &id));
}

CASE(invalid_local_piece_moves_nothing_and_a_remote_one_fails_the_request, .max_ranks = 2,
     .may_print = true) {
    struct ring ring = start_ring(MEDIUM);
    check_refused_at_the_post(photon_post_os_putv_direct, ring.source, ring.next_target);
    check_refused_at_the_post(photon_post_os_getv_direct, ring.target, ring.next_source);
    notify(next_rank, 1);
    expect_remote(1, previous_rank);
    check_blank(ring.target);
    await_no_requests();
    barrier();

    if (my_rank == 0) {
        buffer piece = slice(ring.source, 0, SMALL), local[] = {piece, piece, piece};
        buffer remote[] = {ring.next_target, slice(ring.next_target, MEDIUM - 8, SMALL),
                           ring.next_target};
        photon_rid id;
        expect_failed_request(
            try_vectored(photon_post_os_putv_direct, next_rank, local, remote, 3, &id), &id);
    }
    barrier();
    check_blank(slice(ring.target, SMALL, MEDIUM - SMALL));
    finalize();
}
