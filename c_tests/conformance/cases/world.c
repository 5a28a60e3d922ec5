/* The short way into a job: default init, rank and size, the barrier, and allocating together. */
#include "harness/harness.h"

#include <string.h>

static void check_place(int rank, int size) {
    CHECK_EQ(photon_job_rank(), rank);
    CHECK_EQ(photon_job_size(), size);
}

static void start_with_no_config(void) {
    check_place(-1, -1);
    OK(try_start(NULL));
    check_place(my_rank, rank_count);
    check_traffic();
    finish();
    check_place(-1, -1);
}

CASE(no_config_and_no_launcher_is_a_job_of_one, EXACTLY(1)) {
    start_with_no_config();
}

CASE(no_config_learns_from_the_launcher, .max_ranks = 3, .uses_launcher = true) {
    start_with_no_config();
}

static uint64_t chunks_in_use(void) {
    struct photon_pool_stats_t stats;
    OK(photon_pool_stats(&stats));
    uint64_t count = stats.separate_in_use;
    for (size_t i = 0; i < COUNT_OF(stats.in_use); i++)
        count += stats.in_use[i];
    return count;
}

/* The second round gets the memory of the first, which is dirty by then. */
CASE(all_allocate_zeroes_and_a_barrier_lands_the_puts_into_them) {
    start();
    buffer all[MAX_RANKS + 1], source = fill(new_registered(MEDIUM), pattern(my_rank, 0));
    for (int round = 0; round < 2; round++) {
        memset(all, UNTOUCHED, sizeof all);
        OK(photon_pool_alloc_all(MEDIUM + my_rank, all));
        CHECK(is_untouched(&all[rank_count], sizeof *all));
        for (int rank = 0; rank < rank_count; rank++)
            CHECK_EQ(all[rank].size, MEDIUM + rank);
        for (size_t i = 0; i < all[my_rank].size; i++)
            CHECK_EQ(bytes_of(all[my_rank])[i], 0);
        OK(photon_barrier());

        PUT(next_rank, source, all[next_rank], 0, 0, NO_LCE | NO_RCE);
        OK(photon_barrier());
        check_pattern(slice(all[my_rank], 0, MEDIUM), pattern(previous_rank, 0));
        pool_free(all[my_rank]);
    }
    CHECK_EQ(chunks_in_use(), 0);
}

CASE(one_rank_that_cannot_allocate_fails_all, .max_ranks = 3, .may_print = true) {
    start();
    buffer all[MAX_RANKS];
    bool is_at_fault = my_rank == rank_count - 1;
    memset(all, UNTOUCHED, sizeof all);
    FAILS(photon_pool_alloc_all(is_at_fault ? UINT64_MAX : 8, all));
    check_contains(photon_last_error(), is_at_fault ? "no memory" : "could not allocate");
    FAILS(photon_pool_alloc_all(8, is_at_fault ? NULL : all));
    CHECK(is_untouched(all, sizeof all));
    CHECK_EQ(chunks_in_use(), 0);
    OK(photon_pool_alloc_all(0, all));
}

CASE(barrier_fails_once_a_rank_has_left_without_it, EXACTLY(2), .may_print = true) {
    start();
    OK(photon_barrier());
    if (my_rank == 0)
        FAILS(photon_barrier());
    finalize();
}
