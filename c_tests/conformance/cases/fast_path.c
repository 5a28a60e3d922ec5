/* What the short paths over shared memory must never do. Timings are left to the benchmarks. */
#include "harness/harness.h"

#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stdatomic.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

static _Atomic int notifications = -1;
static atomic_size_t system_calls;

/* Counts each call that the filter reports, and lets it go on. */
static void count_system_calls(int unused) {
    (void)unused;
    while (notifications < 0)
        sleep_ms(1);
    for (struct seccomp_notif call = {0};
         ioctl(notifications, SECCOMP_IOCTL_NOTIF_RECV, &call) == 0; call = (struct seccomp_notif){0}) {
        struct seccomp_notif_resp go_on = {.id = call.id, .flags = SECCOMP_USER_NOTIF_FLAG_CONTINUE};
        system_calls++;
        ioctl(notifications, SECCOMP_IOCTL_NOTIF_SEND, &go_on);
    }
}

/* Those of this thread only. */
static void report_system_calls(void) {
    struct sock_filter rule = BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_USER_NOTIF);
    pthread_detach(spawn(count_system_calls, 0));
    CHECK_EQ(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
    notifications = (int)syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER,
                                 SECCOMP_FILTER_FLAG_NEW_LISTENER, &(struct sock_fprog){1, &rule});
    CHECK(notifications >= 0);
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

/*
 * A rank that loses its processor for a while is rightly woken, so the case looks for one long run
 * in which neither does.
 */
CASE(conversation_and_bursts_need_no_system_call_and_no_allocation, EXACTLY(2),
     .transports = "shm") {
    const size_t sizes[] = {8, 128, KIB};
    struct ring whole = start_ring(KIB);
    report_system_calls();
    for (int clean = false; !clean;) {
        size_t before = system_calls + allocations_on_this_thread();
        for (size_t round = 0; round < 300; round++)
            exchange(ring_slice(whole, 0, sizes[round % 3]), round % 2 ? 1 : 16);
        int ours = system_calls + allocations_on_this_thread() == before;
        photon_rid request;
        OK(photon_collective_init(PHOTON_COLL_ALLREDUCE, by_value(0), &request, NO_LCE));
        OK(photon_collective_join(request, &ours, &clean, 1, PHOTON_INT32,
                                  &(photon_coll_op){PHOTON_COLL_OP_MIN}));
    }
    check_pattern(whole.target, pattern(previous_rank, 0));
}
