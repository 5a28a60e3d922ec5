/* Collectives whose members disagree. None may be given a wrong value, or wait for ever. */
#include "harness/harness.h"

#define DISAGREEING .min_ranks = 2, .max_ranks = 3, .may_print = true

struct arguments {
    photon_coll kind;
    photon_datatype type;
    photon_coll_op op;
    int root;
};

static buffer in, out;

static void start_with_buffers(size_t size) {
    start();
    in = fill(new_unregistered(size), pattern(my_rank, 0));
    out = new_unregistered(size * rank_count);
}

static int try_with(struct arguments with) {
    photon_rid request = begin_collective(WORLD, with.kind, 0, NO_LCE);
    return try_join(request, in, out, with.type, with.root, with.op);
}

/* The last rank is the odd one. Every rank receives in these, so every rank must fail. */
CASE(other_operation_type_or_kind_fails_on_every_rank, DISAGREEING) {
    const struct arguments usual = {PHOTON_COLL_ALLREDUCE, PHOTON_INT64, PHOTON_COLL_OP_SUM, 0};
    const struct arguments odd[] = {
        {PHOTON_COLL_ALLREDUCE, PHOTON_INT64, PHOTON_COLL_OP_MAX, 0},
        {PHOTON_COLL_ALLREDUCE, PHOTON_DOUBLE, PHOTON_COLL_OP_SUM, 0},
        {PHOTON_COLL_ALLREDUCE, PHOTON_UINT64, PHOTON_COLL_OP_SUM, 0},
        {PHOTON_COLL_ALLGATHER, PHOTON_INT64, PHOTON_COLL_OP_SUM, 0},
    };
    for (size_t i = 0; i < 2 * COUNT_OF(odd); i++) {
        start_with_buffers(i % 2 ? 2 * LARGE_COLLECTIVE : 8);
        FAILS(try_with(my_rank == rank_count - 1 ? odd[i / 2] : usual));
        check_contains(photon_last_error(), "another count, type, operation or root");
        finish();
    }
}

CASE(other_operation_fails_where_a_reduction_or_scan_arrives, DISAGREEING) {
    const photon_coll kinds[] = {PHOTON_COLL_REDUCE, PHOTON_COLL_SCAN};
    const int last = rank_count - 1;
    for (size_t i = 0; i < COUNT_OF(kinds); i++) {
        start_with_buffers(8);
        photon_coll_op op = my_rank == 0 ? PHOTON_COLL_OP_MIN : PHOTON_COLL_OP_MAX;
        int result = try_with((struct arguments){kinds[i], PHOTON_INT32, op, last});
        if (my_rank == last)
            CHECK_EQ(result, PHOTON_ERROR);
        FAILS(try_barrier(WORLD));
        finish();
    }
}

CASE(broadcast_from_two_roots_does_not_feed_the_next, DISAGREEING) {
    start_with_buffers(8);
    struct arguments with = {PHOTON_COLL_BCAST, PHOTON_INT64, NO_OP, my_rank};
    try_with(with);
    with.root = 0;
    fill(in, pattern(my_rank, 1));
    if (try_with(with) == PHOTON_OK)
        check_pattern(in, pattern(0, 1));
    FAILS(try_barrier(WORLD));
}

/* The root only sends, so it hears of the mismatch in the next collective at the latest. */
CASE(broadcast_of_other_types_with_the_same_length_fails, DISAGREEING) {
    const photon_datatype others[] = {PHOTON_INT32, PHOTON_DOUBLE};
    for (size_t i = 0; i < 2 * COUNT_OF(others); i++) {
        start_with_buffers(i % 2 ? 2 * LARGE_COLLECTIVE : 8);
        photon_datatype type = my_rank == 0 ? PHOTON_INT64 : others[i / 2];
        int result = try_with((struct arguments){PHOTON_COLL_BCAST, type, NO_OP, 0});
        if (my_rank != 0) {
            CHECK_EQ(result, PHOTON_ERROR);
            check_contains(photon_last_error(), "another count, type, operation or root");
            check_pattern(in, pattern(my_rank, 0));
        }
        FAILS(try_barrier(WORLD));
        finish();
    }
}

CASE(members_that_wait_for_each_other_fail, DISAGREEING) {
    shorten_timeout();
    const struct arguments each_waits[] = {
        {PHOTON_COLL_BCAST, PHOTON_INT64, NO_OP, next_rank},
        {PHOTON_COLL_REDUCE, PHOTON_INT64, PHOTON_COLL_OP_SUM, my_rank},
    };
    for (size_t i = 0; i < COUNT_OF(each_waits); i++) {
        start_with_buffers(8);
        FAILS(try_with(each_waits[i]));
        check_contains(photon_last_error(), "another count, type, operation or root");
        finish();
    }
}

/* Ranks 1 and 2 are done at once, and join nothing more that could show them the mistake. */
CASE(member_that_waits_for_one_that_has_finished_fails, EXACTLY(3), .may_print = true) {
    shorten_timeout();
    start_with_buffers(8);
    int result = try_with((struct arguments){PHOTON_COLL_BCAST, PHOTON_INT64, NO_OP,
                                             my_rank == 0 ? 1 : 2});
    if (my_rank == 0)
        CHECK_EQ(result, PHOTON_ERROR);
    else if (result == PHOTON_OK)
        check_pattern(in, pattern(2, 0));
}

/* The questions that a waiting member asks must find nothing wrong here. */
CASE(late_member_is_no_mismatch, .min_ranks = 2, .max_ranks = 3) {
    int timeout_ms = shorten_timeout();
    start_with_buffers(8);
    for (int root = 0; root < 2; root++) {
        if (my_rank == root)
            sleep_ms(timeout_ms / 2);
        OK(try_with((struct arguments){PHOTON_COLL_BCAST, PHOTON_INT64, NO_OP, root}));
        check_pattern(in, pattern(0, 0));
    }
}

CASE(arguments_that_do_not_apply_are_not_compared, .min_ranks = 2, .max_ranks = 3) {
    start_with_buffers(8);
    const photon_datatype type = my_rank ? PHOTON_INT64 : PHOTON_UINT8;
    const photon_coll_op op = my_rank ? PHOTON_COLL_OP_SUM : NO_OP;
    OK(try_with((struct arguments){PHOTON_COLL_BARRIER, type, op, my_rank}));
    OK(try_with((struct arguments){PHOTON_COLL_ALLGATHER, type, op, my_rank}));
    OK(try_with((struct arguments){PHOTON_COLL_BCAST, type, op, 0}));
    OK(try_with((struct arguments){PHOTON_COLL_SCAN, PHOTON_INT64, PHOTON_COLL_OP_SUM, my_rank}));
}
