/* Collectives on some of the ranks, with bad arguments, and with a member that dies. */
#include "harness/harness.h"

#include <limits.h>

struct group {
    int ranks[MAX_RANKS];
    int size, position;
};

/* Every `step`th rank, this one among them, from the highest down. */
static struct group my_group(int step) {
    struct group group = {.size = 0};
    for (int rank = rank_count - 1; rank >= 0; rank--) {
        if (rank == my_rank)
            group.position = group.size;
        if (rank % step == my_rank % step)
            group.ranks[group.size++] = rank;
    }
    return group;
}

static void check_positions(struct group group) {
    photon_coll_comm comm = new_comm(group.ranks, group.size);
    CHECK(new_comm(group.ranks, group.size) == comm);
    int gathered[MAX_RANKS], from_root = my_rank, one = 1, ones;
    run_collective(comm, PHOTON_COLL_ALLGATHER, BYTES_IN(my_rank), BYTES_IN(gathered),
                   PHOTON_INT32, 0, NO_OP);
    for (int i = 0; i < group.size; i++)
        CHECK_EQ(gathered[i], group.ranks[i]);
    run_collective(comm, PHOTON_COLL_BCAST, BYTES_IN(from_root), NOTHING, PHOTON_INT32,
                   group.size - 1, NO_OP);
    CHECK_EQ(from_root, group.ranks[group.size - 1]);

    photon_coll_op sum = PHOTON_COLL_OP_SUM;
    photon_rid request;
    OK(photon_collective_init_new_comm(group.ranks, group.size, rank_count, PHOTON_COLL_SCAN,
                                       by_value(9), &request, 0));
    OK(photon_collective_join(request, &one, &ones, 1, PHOTON_INT32, &sum));
    CHECK_EQ(ones, group.position + 1);
    expect_local(9);
}

/* Neighbours make and join the two communicators in opposite orders. */
static void check_communicators_are_independent(void) {
    struct group backwards = my_group(1);
    int values[] = {1, 100}, sums[2];
    for (int turn = 0; turn < 2; turn++) {
        int which = (turn + my_rank) % 2;
        photon_coll_comm comm = which ? new_comm(backwards.ranks, backwards.size) : WORLD;
        OK(try_join(begin_collective(comm, PHOTON_COLL_IALLREDUCE, which, 0),
                    BYTES_IN(values[which]), BYTES_IN(sums[which]), PHOTON_INT32, 0,
                    PHOTON_COLL_OP_SUM));
    }
    expect_locals(2);
    CHECK(sums[0] == rank_count && sums[1] == 100 * rank_count);
}

CASE(rank_list_gives_the_members_and_their_order) {
    start();
    /* So that the ranks' handles for one list differ. */
    if (my_rank % 2)
        new_comm(&previous_rank, 1);
    check_communicators_are_independent();
    for (int step = 1; step <= 3; step++)
        check_positions(my_group(step));
    check_positions(my_group(rank_count));
}

static void check_bad_communicators(void) {
    photon_coll_comm comm = NULL;
    photon_rid request;
    FAILS(photon_collective_comm_create(NULL, 1, rank_count, &comm));
    FAILS(photon_collective_comm_create(&my_rank, 1, rank_count, NULL));
    FAILS(photon_collective_comm_create(&my_rank, 0, rank_count, &comm));
    FAILS(photon_collective_comm_create(&my_rank, -1, rank_count, &comm));
    FAILS(photon_collective_comm_create(&rank_count, 1, rank_count, &comm));
    FAILS(photon_collective_comm_create((int[]){-1}, 1, rank_count, &comm));
    FAILS(photon_collective_comm_create((int[]){0, 0}, 2, rank_count, &comm));
    CHECK(comm == NULL);

    FAILS(try_barrier(NULL));
    FAILS(try_barrier((photon_coll_comm)(PHOTON_COLL_COMM_END - 1)));
    FAILS(try_barrier(&comm));
    if (next_rank != my_rank) {
        FAILS(try_barrier(new_comm(&next_rank, 1)));
        FAILS(photon_collective_init_new_comm(&next_rank, 1, rank_count, PHOTON_COLL_BARRIER,
                                              by_value(1), &request, 0));
    }
}

static void check_bad_inits(void) {
    const int kinds[] = {0, PHOTON_COLL_MAXVAL, PHOTON_COLL_ALLGATHER + 1, -1, INT_MAX};
    char long_id[9] = "";
    photon_rid request;
    for (size_t i = 0; i < COUNT_OF(kinds); i++)
        FAILS(photon_collective_init((photon_coll)kinds[i], by_value(1), &request, 0));
    FAILS(photon_collective_init(PHOTON_COLL_BARRIER, by_value(1), NULL, 0));
    FAILS(photon_collective_init(PHOTON_COLL_BARRIER, by_pointer(BYTES_IN(long_id)), &request, 0));
}

static void check_bad_reductions(photon_rid request) {
    photon_coll_op sum = PHOTON_COLL_OP_SUM;
    _Alignas(16) char in[32] = "", out[32];
    FAILS(photon_collective_join(0, in, out, 1, PHOTON_INT32, &sum));
    FAILS(photon_collective_join(~request, in, out, 1, PHOTON_INT32, &sum));
    FAILS(photon_collective_join(request, NULL, out, 1, PHOTON_INT32, &sum));
    FAILS(photon_collective_join(request, in, NULL, 1, PHOTON_INT32, &sum));
    FAILS(photon_collective_join(request, in, out, -1, PHOTON_INT32, &sum));
    FAILS(photon_collective_join(request, in, out, 1, NO_TYPE, &sum));
    FAILS(photon_collective_join(request, in, out, 1, (photon_datatype)-1, &sum));
    FAILS(photon_collective_join(request, in, out, 1, PHOTON_INT32, NULL));
    for (photon_datatype type = 0; type < PHOTON_DATATYPE_LAST; type++)
        for (photon_coll_op op = 0; op <= PHOTON_COLL_OP_BXOR + 1; op++)
            if (!op_applies(op, type))
                FAILS(photon_collective_join(request, in, out, 1, type, &op));
}

static void check_bad_gathers(void) {
    photon_rid request = begin_collective(WORLD, PHOTON_COLL_GATHER, 1, 0);
    int all[2 * MAX_RANKS];
    FAILS(try_join(request, BYTES_IN(my_rank), BYTES_IN(all), PHOTON_INT32, -1, NO_OP));
    FAILS(try_join(request, BYTES_IN(my_rank), BYTES_IN(all), PHOTON_INT32, rank_count, NO_OP));
    FAILS(try_join(request, BYTES_IN(my_rank), NOTHING, PHOTON_INT32, my_rank, NO_OP));
    FAILS(photon_collective_join_typed(request, &my_rank, all, 1, 2, PHOTON_INT32, PHOTON_INT32,
                                       my_rank, NO_OP));
    OK(photon_cancel(request, 0));
    FAILS(try_join(request, BYTES_IN(my_rank), BYTES_IN(all), PHOTON_INT32, 0, NO_OP));
}

/* Only one rank errs, so any trace of it would put the ranks out of step. */
CASE(bad_arguments_change_nothing, .max_ranks = 3, .may_print = true) {
    start();
    photon_rid request = begin_collective(WORLD, PHOTON_COLL_ALLREDUCE, 5, 0);
    if (my_rank == 0) {
        check_bad_communicators();
        check_bad_inits();
        check_bad_reductions(request);
        check_bad_gathers();
    }
    int one = 1, sum;
    OK(try_join(request, BYTES_IN(one), BYTES_IN(sum), PHOTON_INT32, 0, PHOTON_COLL_OP_SUM));
    CHECK_EQ(sum, rank_count);
    FAILS(try_join(request, BYTES_IN(one), BYTES_IN(sum), PHOTON_INT32, 0, PHOTON_COLL_OP_SUM));
    expect_local(5);
}

/* The lengths make the ranks choose the same algorithm, and then different ones. */
CASE(unequal_lengths_fail_on_every_rank, .min_ranks = 2, .may_print = true) {
    const size_t odd_lengths[] = {16, 2 * LARGE_COLLECTIVE};
    for (size_t i = 0; i < COUNT_OF(odd_lengths); i++) {
        start();
        buffer data = new_unregistered(my_rank == 1 ? odd_lengths[i] : 8);
        FAILS(try_join(begin_collective(WORLD, PHOTON_COLL_ALLREDUCE, 0, NO_LCE), data, data,
                       PHOTON_INT32, 0, PHOTON_COLL_OP_MAX));
        FAILS(try_barrier(WORLD));
        finish();
    }
}

static void kill_after_a_pause(int rank) {
    linger();
    kill_rank(rank);
}

static void expect_failed_ids(uint64_t count) {
    for (uint64_t id = 1; id <= count; id++) {
        struct event event;
        FAILS((event = await_event_or_error(PHOTON_ANY_SOURCE, EVQ, NULL)).result);
        CHECK(!event.found && event.id.u64 == id);
    }
}

/* The victim never joins. Most survivors of a larger job exchange nothing with it directly. */
CASE(death_fails_every_survivor_and_spares_other_communicators, .min_ranks = 2, .may_print = true) {
    const int victim = rank_count - 1;
    start();
    buffer data = fill_elements(new_unregistered(2 * LARGE_COLLECTIVE), PHOTON_INT32, my_rank);
    buffer sums = new_unregistered(data.size);
    if (my_rank != victim) {
        OK(try_join(begin_collective(WORLD, PHOTON_COLL_IALLREDUCE, 1, 0), data, sums, PHOTON_INT32,
                    0, PHOTON_COLL_OP_SUM));
        OK(try_join(begin_collective(WORLD, PHOTON_COLL_IBARRIER, 2, 0), NOTHING, NOTHING, NO_TYPE,
                    0, NO_OP));
    }
    barrier();
    if (my_rank == victim) {
        await_exit_of(0);
        fail("the victim outlived its killer");
    }

    pthread_t killer = my_rank == 0 ? spawn(kill_after_a_pause, victim) : pthread_self();
    FAILS(try_barrier(WORLD));
    if (my_rank == 0)
        join(killer);
    expect_failed_ids(2);
    FAILS(try_barrier(WORLD));

    struct group everyone = my_group(1);
    FAILS(try_barrier(new_comm(everyone.ranks, everyone.size)));
    OK(try_barrier(new_comm(everyone.ranks + 1, everyone.size - 1)));
    await_no_requests();
    barrier();
    finalize();
}
