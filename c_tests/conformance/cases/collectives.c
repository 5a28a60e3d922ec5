/* What each collective computes, when it is complete, and what it leaves alone. */
#include "harness/harness.h"

#include <sched.h>

/* Just past the change of algorithm, and divisible by no rank count under test. */
#define LARGE_COUNT(type) (LARGE_COLLECTIVE / element_size(type) + 3)
#define MOST_BYTES (LARGE_COLLECTIVE + KIB)

static buffer input, output, expected, scratch;

static void start_with_buffers(struct photon_config_t config) {
    start_with(config);
    input = new_unregistered(MOST_BYTES);
    output = new_unregistered(rank_count * MOST_BYTES);
    expected = new_unregistered(MOST_BYTES);
    scratch = new_unregistered(MOST_BYTES);
}

static int join_barrier(photon_rid request) {
    return photon_collective_join(request, NULL, NULL, 0, PHOTON_INT8, NULL);
}

/* The result of combining the inputs of ranks 0 to `last`. */
static buffer combined(int last, size_t size, photon_datatype type, photon_coll_op op) {
    buffer result = fill_elements(slice(expected, 0, size), type, 0);
    for (int rank = 1; rank <= last; rank++)
        combine_elements(result, fill_elements(slice(scratch, 0, size), type, rank), type, op);
    return result;
}

/* In the forms of 1.1. */
static void check_reduction(photon_coll kind, size_t count, photon_datatype type, photon_coll_op op,
                            bool in_place) {
    size_t size = count * element_size(type);
    buffer out = slice(output, 0, size), after = slice(output, size, 8);
    blank(out);
    blank(after);
    buffer in = fill_elements(in_place ? out : slice(input, 0, size), type, my_rank);

    photon_rid request;
    OK(photon_collective_init(kind, by_value(kind), &request, 0));
    OK(photon_collective_join(request, bytes_of(in), bytes_of(out), (int)count, type, &op));
    if (!is_blocking(kind))
        expect_local(kind);

    bool is_scan = kind == PHOTON_COLL_SCAN || kind == PHOTON_COLL_ISCAN;
    if (kind != PHOTON_COLL_REDUCE || my_rank == 0)
        check_elements(out, combined(is_scan ? my_rank : rank_count - 1, size, type, op), type);
    else if (!in_place)
        check_blank(out);
    check_blank(after);
    if (!in_place)
        check_elements(in, fill_elements(slice(scratch, 0, size), type, my_rank), type);
    if (is_blocking(kind))
        expect_local(kind);
}

static const photon_coll REDUCTIONS[] = {PHOTON_COLL_REDUCE, PHOTON_COLL_ALLREDUCE,
                                         PHOTON_COLL_SCAN, PHOTON_COLL_IALLREDUCE,
                                         PHOTON_COLL_ISCAN};

CASE(reductions_take_every_type_and_operation) {
    start_with_buffers(default_config());
    size_t turn = 0;
    for (photon_datatype type = 0; type < PHOTON_DATATYPE_LAST; type++)
        for (photon_coll_op op = PHOTON_COLL_OP_SUM; op <= PHOTON_COLL_OP_BXOR; op++)
            if (op_applies(op, type))
                check_reduction(REDUCTIONS[turn++ % COUNT_OF(REDUCTIONS)], 37, type, op, false);
}

CASE(reductions_take_any_count_and_work_in_place) {
    const size_t counts[] = {0, 1, 1000, LARGE_COLLECTIVE / 8 - 1, LARGE_COUNT(PHOTON_DOUBLE)};
    start_with_buffers(default_config());
    for (size_t k = 0; k < COUNT_OF(REDUCTIONS); k++) {
        for (size_t c = 0; c < COUNT_OF(counts); c++) {
            check_reduction(REDUCTIONS[k], counts[c], PHOTON_DOUBLE, PHOTON_COLL_OP_SUM, false);
            check_reduction(REDUCTIONS[k], counts[c], PHOTON_INT64, PHOTON_COLL_OP_PROD, true);
        }
    }
}

static buffer in_place(size_t size) {
    return buffer_at(PHOTON_IN_PLACE, size);
}

static void check_broadcast(size_t size, int root) {
    buffer data = fill(slice(input, 0, size), pattern(my_rank, 1));
    run_collective(WORLD, PHOTON_COLL_BCAST, data, NOTHING, PHOTON_UINT8, root, NO_OP);
    check_pattern(data, pattern(root, 1));
}

static void check_gather(photon_coll kind, size_t size, int root, bool is_in_place) {
    bool receives = kind == PHOTON_COLL_ALLGATHER || my_rank == root;
    buffer out = slice(output, 0, rank_count * size);
    blank(out);
    is_in_place &= receives;
    buffer in = fill(is_in_place ? slot(out, my_rank, size) : slice(input, 0, size),
                     pattern(my_rank, 2));
    run_collective(WORLD, kind, is_in_place ? in_place(size) : in, receives ? out : NOTHING,
                   PHOTON_UINT8, root, NO_OP);
    for (int rank = 0; receives && rank < rank_count; rank++)
        check_pattern(slot(out, rank, size), pattern(rank, 2));
}

static void check_reduce(size_t size, int root, bool is_in_place) {
    is_in_place &= my_rank == root;
    buffer out = my_rank == root ? slice(output, 0, size) : NOTHING;
    buffer in = fill_elements(is_in_place ? out : slice(input, 0, size), PHOTON_UINT8, my_rank);
    run_collective(WORLD, PHOTON_COLL_REDUCE, is_in_place ? in_place(size) : in, out, PHOTON_UINT8,
                   root, PHOTON_COLL_OP_BXOR);
    if (my_rank == root)
        check_elements(out, combined(rank_count - 1, size, PHOTON_UINT8, PHOTON_COLL_OP_BXOR),
                       PHOTON_UINT8);
}

CASE(any_rank_may_be_the_root) {
    const size_t sizes[] = {0, 5, MEDIUM, LARGE_COUNT(PHOTON_UINT8)};
    start_with_buffers(default_config());
    for (int root = 0; root < rank_count; root++) {
        for (size_t i = 0; i < COUNT_OF(sizes); i++) {
            bool is_in_place = (root + rank_count) % 2;
            check_broadcast(sizes[i], root);
            check_reduce(sizes[i], root, is_in_place);
            check_gather(PHOTON_COLL_GATHER, sizes[i], root, is_in_place);
            if (root < 2)
                check_gather(PHOTON_COLL_ALLGATHER, sizes[i], 0, is_in_place);
        }
    }
}

/* The latecomer tells every rank before it joins, so nobody may leave without having heard. */
CASE(barrier_waits_for_the_last_rank_and_yields_its_id) {
    struct ring ring = start_ring(SMALL);
    buffer targets[MAX_RANKS];
    allgather(&ring.target, targets, sizeof ring.target);
    for (int late = 0; late < rank_count; late += 1 + rank_count / 3) {
        if (my_rank == late) {
            linger();
            for (int peer = 0; peer < rank_count; peer++)
                await_done(direct_put(peer, ring.source, targets[peer]));
        }
        photon_rid request;
        OK(photon_collective_init(PHOTON_COLL_BARRIER, by_value(late), &request, 0));
        OK(join_barrier(request));
        check_pattern(ring.target, pattern(late, 0));
        struct event event = probe(PHOTON_ANY_SOURCE, EVQ);
        CHECK(event.found && event.id.u64 == (uint64_t)late);
        OK(try_barrier(WORLD));
        expect_no_event(PHOTON_PROBE_ANY);
    }

    buffer name = fill(new_unregistered(7), pattern(my_rank, 3));
    photon_rid request;
    OK(photon_collective_init(PHOTON_COLL_IBARRIER, by_pointer(name), &request, 0));
    blank(name);
    OK(join_barrier(request));
    photon_cid id = await_event(EVQ).id;
    CHECK_EQ(id.size, name.size);
    check_pattern(buffer_at(id.data, id.size), pattern(my_rank, 3));
}

/* Rank 0 joins them all before the others start, and nobody calls Photon until they are done. */
CASE(many_outstanding_advance_by_themselves_and_end_in_order) {
    enum { MOST = 1000 };
    static const photon_coll kinds[] = {PHOTON_COLL_IALLREDUCE, PHOTON_COLL_ISCAN,
                                        PHOTON_COLL_IBARRIER};
    static int64_t mine[MOST], results[MOST];
    static photon_rid requests[MOST];
    photon_coll_op sum = PHOTON_COLL_OP_SUM;
    int count = 3 * (int)scaled(MOST / 3 / rank_count) + 1;
    start();

    /* Made in reverse, because the joins give the order. */
    for (int i = count - 1; i >= 0; i--)
        OK(photon_collective_init(kinds[i % 3], by_value(i), &requests[i],
                                  i % 7 == 1 ? NO_LCE : 0));
    if (my_rank != 0)
        barrier();
    for (int i = 0; i < count; i++) {
        mine[i] = i + 1;
        OK(photon_collective_join(requests[i], &mine[i], &results[i], 1, PHOTON_INT64, &sum));
    }
    if (my_rank == 0) {
        if (rank_count > 1)
            expect_no_event(EVQ);
        barrier();
    }

    while (*(volatile int64_t *)&results[count - 1] != count * rank_count)
        sched_yield();
    barrier();
    for (int i = 0; i < count; i++)
        if (i % 7 != 1)
            expect_local(i);
    await_no_requests();
    for (int i = 0; i < count; i++)
        CHECK_EQ(results[i], (i + 1) * (i % 3 == 0 ? rank_count : i % 3 == 1 ? my_rank + 1 : 0));
}

/* Long enough for the library to slip in a barrier, which keeps the root from running away. */
CASE(long_run_of_broadcasts_stays_in_order, .min_ranks = 2, .max_ranks = 3) {
    start();
    for (int i = 0; i < 1100; i++) {
        int value = my_rank == 0 ? i : -1;
        run_collective(WORLD, PHOTON_COLL_BCAST, BYTES_IN(value), NOTHING, PHOTON_INT32, 0, NO_OP);
        CHECK_EQ(value, i);
    }
}

static uint64_t digest(buffer range) {
    uint64_t hash = 0;
    for (size_t i = 0; i < range.size; i++)
        hash = hash * 1099511628211 + bytes_of(range)[i];
    return hash;
}

/* The terms differ so much in size that each order of adding rounds differently. */
static uint64_t digest_of_inexact_sum(size_t count, int latecomer) {
    double *terms = (double *)input.addr;
    for (size_t i = 0; i < count; i++)
        terms[i] = (my_rank % 2 ? -1.0 : 1.0) / (1 + (my_rank * 7919 + i * 104729) % 99991);
    if (my_rank == latecomer)
        sleep_ms(2);
    buffer out = slice(output, 0, count * sizeof *terms);
    run_collective(WORLD, PHOTON_COLL_ALLREDUCE, slice(input, 0, out.size), out, PHOTON_DOUBLE, 0,
                   PHOTON_COLL_OP_SUM);
    return digest(out);
}

static void check_same_on_every_rank(uint64_t value) {
    uint64_t values[MAX_RANKS];
    allgather(&value, values, sizeof value);
    CHECK_EQ(value, values[0]);
}

CASE(floating_point_results_have_the_same_bits_everywhere_and_every_time, .min_ranks = 2) {
    const size_t counts[] = {100, LARGE_COUNT(PHOTON_DOUBLE)};
    start_with_buffers(default_config());
    for (size_t i = 0; i < COUNT_OF(counts); i++) {
        uint64_t first = digest_of_inexact_sum(counts[i], 0);
        check_same_on_every_rank(first);
        for (int latecomer = 1; latecomer < rank_count; latecomer++)
            CHECK_EQ(digest_of_inexact_sum(counts[i], latecomer), first);
    }

    /* With these, even the order of two operands shows. */
    double odd[] = {my_rank % 2 ? 0.0 : -0.0, my_rank % 2 ? 1.0 : __builtin_nan(""),
                    my_rank % 2 ? __builtin_nan("1") : __builtin_nan("2")};
    for (photon_coll_op op = PHOTON_COLL_OP_SUM; op <= PHOTON_COLL_OP_PROD; op++) {
        buffer out = slice(output, 0, sizeof odd);
        run_collective(WORLD, PHOTON_COLL_ALLREDUCE, buffer_at(odd, sizeof odd), out, PHOTON_DOUBLE,
                       0, op);
        check_same_on_every_rank(digest(out));
    }
}

/* Both bounds of `cap.max_rd` are reached: every request is live, and ids wait at the senders. */
CASE(pending_completions_neither_hold_up_a_collective_nor_are_lost, .min_ranks = 2) {
    enum { BOUND = 8 };
    struct photon_config_t config = default_config();
    config.cap.max_rd = BOUND;
    start_with_buffers(config);
    for (int i = 0; i < BOUND; i++)
        PUT(next_rank, NOTHING, NOTHING, i, i, 0);
    expect_locals(BOUND);
    for (int i = 0; i < BOUND; i++)
        PUT(next_rank, NOTHING, NOTHING, i, BOUND + i, 0);
    PUT(my_rank, NOTHING, NOTHING, BOUND, 0, NO_RCE);

    for (size_t size = 8; size <= LARGE_COLLECTIVE; size *= 8 * KIB) {
        OK(try_barrier(WORLD));
        check_broadcast(size, rank_count - 1);
        check_reduce(size, 0, false);
        check_gather(PHOTON_COLL_ALLGATHER, size, 0, false);
    }
    barrier();
    expect_remotes(2 * BOUND, previous_rank);
    expect_locals(BOUND + 1);
}
