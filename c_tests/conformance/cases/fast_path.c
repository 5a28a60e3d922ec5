/* What the short paths over shared memory must never do. Timings are left to the benchmarks. */
#include "harness/harness.h"

#include <linux/seccomp.h>
#include <sched.h>
#include <stdatomic.h>
#include <sys/syscall.h>

static atomic_size_t excusable_calls;
static atomic_int other_call = -1;

/* A rank that loses its processor is rightly woken, waited for, or written to directly. */
static void count_call(const struct seccomp_data *call) {
    if (call->nr == SYS_write || call->nr == SYS_futex || call->nr == SYS_sched_yield ||
        call->nr == SYS_getrusage || call->nr == SYS_process_vm_writev ||
        call->nr == SYS_process_vm_readv)
        excusable_calls++;
    else
        other_call = call->nr;
}

/* Two ranks on one processor would have to wake each other in every round. */
static void take_own_processor(void) {
    cpu_set_t set;
    CHECK_EQ(sched_getaffinity(0, sizeof set, &set), 0);
    for (int each = 0, position = 0; each < CPU_SETSIZE; each++)
        if (CPU_ISSET(each, &set) && position++ % 2 != my_rank)
            CPU_CLR(each, &set);
    CHECK_EQ(sched_setaffinity(0, sizeof set, &set), 0);
}

/* The helpers yield while they wait. */
static void spin_for(int queue) {
    int found = 0, source;
    for (photon_cid id; !found;)
        OK(photon_probe_completion(PHOTON_ANY_SOURCE, &found, NULL, &id, &source, NULL, queue));
}

/* Rank 0 sends `count` puts, and rank 1 answers the last. */
static void exchange(struct ring ring, int count) {
    for (int i = 0; my_rank == 1 && i < count; i++)
        spin_for(LEDGER);
    for (int i = 0; i < (my_rank == 0 ? count : 1); i++)
        PUT(next_rank, ring.source, ring.next_target, 1, 2, 0);
    for (int i = 0; i < (my_rank == 0 ? count : 1); i++)
        spin_for(EVQ);
    if (my_rank == 0)
        spin_for(LEDGER);
}

/* Gives the number of rounds in which this rank has made such a call. */
static size_t run_rounds(struct ring whole, size_t count) {
    const size_t sizes[] = {8, 128, KIB};
    size_t disturbed = 0;
    for (size_t round = 0; round < count; round++) {
        size_t before = excusable_calls;
        exchange(ring_slice(whole, 0, sizes[round % 3]), round % 2 ? 1 : 16);
        disturbed += excusable_calls != before;
    }
    return disturbed;
}

/* It must be the runner's only job, since a second would take its processors. */
CASE(conversation_and_bursts_need_no_system_call_and_no_allocation, EXACTLY(2),
     .transports = "shm", .only_by_name = true) {
    enum { WARM_UP = 600, ROUNDS = 30000, QUEUES = 8 };
    struct ring whole = start_ring(KIB);
    watch_calls(count_call);
    take_own_processor();
    run_rounds(whole, WARM_UP);
    size_t allocations = allocations_on_this_thread();
    other_call = -1;
    size_t disturbed = run_rounds(whole, ROUNDS);
    CHECK_EQ(other_call, -1);
    /* A queue gets its memory when a round is first disturbed, and keeps it. */
    CHECK_AT_MOST(allocations_on_this_thread() - allocations, QUEUES);
    CHECK_AT_MOST(disturbed, ROUNDS / 20);
    check_pattern(whole.target, pattern(previous_rank, 0));
}
