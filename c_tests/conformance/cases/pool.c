/* The pool of registered memory. */
#include "harness/harness.h"

#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { CLASSES = 4, THREADS = 4 };

static const size_t CHUNK_SIZES[CLASSES] = {KIB, 16 * KIB, 64 * KIB, MIB};
static const size_t CAPACITIES[CLASSES] = {1024, 2048, 128, 16};

static struct photon_pool_stats_t stats(void) {
    struct photon_pool_stats_t now;
    OK(photon_pool_stats(&now));
    return now;
}

static void check_nothing_in_use(void) {
    struct photon_pool_stats_t now = stats();
    for (int class = 0; class < CLASSES; class++)
        CHECK_EQ(now.in_use[class], 0);
    CHECK(now.separate_in_use == 0 && now.separate_bytes == 0);
}

static buffer checked_alloc(size_t size) {
    buffer chunk = pool_alloc(size), found = look_up(chunk);
    CHECK(chunk.addr % 64 == 0 && chunk.size == size);
    CHECK(memcmp(&chunk.priv, &found.priv, sizeof chunk.priv) == 0);
    return chunk;
}

static void check_bounds_of_class(int class) {
    CHECK_EQ(stats().chunk_size[class], CHUNK_SIZES[class]);
    CHECK_EQ(stats().capacity[class], CAPACITIES[class]);
    CHECK_EQ(stats().registered[class], 0);
    buffer least = checked_alloc(class ? CHUNK_SIZES[class - 1] + 1 : 1);
    buffer most = checked_alloc(CHUNK_SIZES[class]);
    CHECK(stats().in_use[class] == 2 && stats().allocations[class] == 2);
    CHECK(stats().registered[class] >= 2);
    CHECK_AT_MOST(stats().registered[class] * CHUNK_SIZES[class], 2 * MIB);
    pool_free(least);
    pool_free(most);
}

/* Each chunk is marked at both ends, which would show an overlap. */
static void check_overflow_of_class(int class) {
    size_t size = CHUNK_SIZES[class], count = CAPACITIES[class] + 1;
    buffer *chunks = calloc(count, sizeof *chunks);
    CHECK(chunks);
    for (size_t i = 0; i < count; i++) {
        chunks[i] = checked_alloc(size);
        fill(slice(chunks[i], 0, 8), pattern(0, i));
        fill(slice(chunks[i], size - 8, 8), pattern(1, i));
    }
    CHECK_EQ(stats().in_use[class], CAPACITIES[class]);
    CHECK_EQ(stats().registered[class], CAPACITIES[class]);
    CHECK(stats().separate_in_use == 1 && stats().separate_bytes >= size);
    for (size_t i = 0; i < count; i++) {
        check_pattern(slice(chunks[i], 0, 8), pattern(0, i));
        check_pattern(slice(chunks[i], size - 8, 8), pattern(1, i));
        pool_free(chunks[i]);
    }
    free(chunks);
}

CASE(classes_grow_on_demand_and_the_rest_is_registered_separately, .max_ranks = 2) {
    start();
    for (int class = 0; class < CLASSES; class++)
        check_bounds_of_class(class);
    check_overflow_of_class(0);
    check_overflow_of_class(2);

    buffer oversize = checked_alloc(MIB + 1);
    CHECK(stats().separate_in_use == 1 && stats().separate_allocations == 3);
    pool_free(oversize);
    CHECK(!is_registered(oversize));
    check_nothing_in_use();

    /* What is not freed goes with the library. */
    checked_alloc(KIB);
    checked_alloc(2 * MIB);
    finish();
    start();
    check_nothing_in_use();
    check_bounds_of_class(0);
}

static int count_mappings(void) {
    FILE *maps = fopen("/proc/self/maps", "r");
    CHECK(maps);
    int count = 0;
    for (int byte; (byte = getc(maps)) != EOF;)
        count += byte == '\n';
    fclose(maps);
    return count;
}

/* A process may have only some 65,000 mappings. */
CASE(chunks_beyond_a_full_class_share_mappings_and_reuse_their_places, EXACTLY(1),
     .transports = "shm,tcp") {
    enum { COUNT = 10000 };
    static buffer chunks[COUNT];
    start();
    const int before = count_mappings();
    for (int round = 0; round < 10; round++) {
        for (size_t i = 0; i < COUNT; i++)
            chunks[i] = round == 0 ? fill(pool_alloc(8), pattern(0, i)) : pool_alloc(8);
        CHECK_AT_MOST(count_mappings(), before + 50 * sysconf(_SC_PAGESIZE) / 4096);
        for (size_t i = 0; i < COUNT; i++) {
            if (round == 0)
                check_pattern(chunks[i], pattern(0, i));
            pool_free(chunks[i]);
        }
    }
    check_nothing_in_use();
}

CASE(double_and_foreign_frees_are_errors, .max_ranks = 2, .may_print = true) {
    start();
    buffer foreign = new_registered(KIB), unset;
    FAILS(photon_pool_free(&foreign));
    FAILS(photon_pool_free(NULL));
    FAILS(photon_pool_alloc(KIB, NULL));
    FAILS(photon_pool_alloc(UINT64_MAX, &unset));
    FAILS(photon_pool_stats(NULL));

    for (size_t size = KIB; size <= 2 * MIB; size *= 2 * KIB) {
        buffer chunk = pool_alloc(size), inside = slice(chunk, 64, size - 64);
        FAILS(photon_pool_free(&inside));
        FAILS(photon_unregister_buffer(bytes_of(chunk), size));
        unregister_range(register_range(chunk));
        FAILS(photon_unregister_buffer(bytes_of(chunk), size));
        CHECK(is_registered(chunk));
        pool_free(chunk);
        FAILS(photon_pool_free(&chunk));
        check_nothing_in_use();
    }
    CHECK(pool_alloc(KIB).addr != pool_alloc(KIB).addr);
}

static void churn(int thread) {
    enum { HELD = 8 };
    buffer held[HELD];
    for (size_t i = 0, count = HELD + scaled(50000); i < count + HELD; i++) {
        buffer *chunk = &held[i % HELD];
        if (i >= HELD) {
            check_pattern(slice(*chunk, 0, 16), pattern(thread, i - HELD));
            pool_free(*chunk);
        }
        if (i < count) {
            *chunk = pool_alloc(i % 5 ? 16 : 2 * KIB);
            fill(slice(*chunk, 0, 16), pattern(thread, i));
        }
    }
}

CASE(threads_never_share_a_chunk, .max_ranks = 2) {
    start();
    run_threads(churn, THREADS);
    check_nothing_in_use();
    CHECK_EQ(stats().allocations[0] + stats().allocations[1], THREADS * (8 + scaled(50000)));
}

static struct ring new_pool_ring(size_t size) {
    struct ring ring = {.source = fill(pool_alloc(size), pattern(my_rank, 0)),
                        .target = pool_alloc(size)};
    blank(ring.target);
    ring.next_source = buffer_of(next_rank, ring.source);
    ring.next_target = buffer_of(next_rank, ring.target);
    return ring;
}

/* A round may get the last one's addresses, of which a peer must have no stale mapping. */
CASE(chunks_serve_every_transfer_and_a_freed_registration_none, .may_print = true) {
    struct ring ring;
    start();
    for (int round = 0; round < 3; round++) {
        ring = new_pool_ring(round ? MIB + 1 : LARGE);
        check_traffic_on(ring);
        pool_free(ring.source);
        pool_free(ring.target);
    }
    barrier();
    if (my_rank == 0)
        expect_failed_operation(
            try_put(next_rank, new_registered(MEDIUM), ring.next_target, 1, 2, 0), 1, next_rank);
    barrier();
    expect_no_event(PHOTON_PROBE_ANY);
    finalize();
}

static _Atomic int trapped_call = -1;
static atomic_bool accesses_ended;

static void report_system_call(int signal_number, siginfo_t *info, void *context) {
    (void)signal_number, (void)context;
    trapped_call = info->si_syscall;
    accesses_ended = true;
    syscall(SYS_exit, 0);
}

/* On this thread only. Exiting is all that stays allowed. */
static void trap_system_calls(void) {
    struct sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_exit, 1, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_exit_group, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_TRAP),
    };
    struct sock_fprog filter = {.len = COUNT_OF(rules), .filter = rules};
    struct sigaction action = {.sa_sigaction = report_system_call, .sa_flags = SA_SIGINFO};
    CHECK_EQ(sigaction(SIGSYS, &action, NULL), 0);
    CHECK_EQ(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
    CHECK_EQ(syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, 0, &filter), 0);
}

static struct ring mapped[3];

/* The helpers yield only if an operation is not complete at once, which is then a failure too. */
static void access_the_peer(void) {
    for (size_t i = 0; i < COUNT_OF(mapped); i++) {
        struct ring ring = mapped[i];
        buffer word = slice(ring.next_target, 0, 8);
        ATOMIC(next_rank, ring.source, ring.next_target, PHOTON_UINT64, PHOTON_ATOMIC_SUM, 1, 0,
               NO_RCE);
        expect_local(1);
        uint64_t before = fetch_add(next_rank, word, 1);
        CHECK_EQ(compare_swap(next_rank, word, before + 1, 0), before + 1);
        PUT(next_rank, ring.source, ring.next_target, 2, 0, NO_RCE);
        expect_local(2);
        GET(next_rank, ring.target, ring.next_source, 3, 0, NO_RCE);
        expect_local(3);
        await_done(direct_put(next_rank, ring.source, ring.next_target));
        await_done(direct_get(next_rank, ring.target, ring.next_source));
    }
}

static void access_without_system_calls(int unused) {
    (void)unused;
    access_the_peer();
    stop_rank(next_rank);
    linger();
    access_the_peer();
    trap_system_calls();
    for (int round = 0; round < 10; round++)
        access_the_peer();
    accesses_ended = true;
    syscall(SYS_exit, 0);
}

CASE(local_peer_is_reached_with_no_system_call, EXACTLY(2), .transports = "shm") {
    const size_t sizes[COUNT_OF(mapped)] = {8, 64 * KIB, 2 * MIB};
    start();
    for (size_t i = 0; i < COUNT_OF(mapped); i++)
        mapped[i] = new_pool_ring(sizes[i]);
    if (my_rank == 0) {
        pthread_detach(spawn(access_without_system_calls, 0));
        while (!accesses_ended)
            sleep_ms(1);
        CHECK_EQ(trapped_call, -1);
        resume_rank(next_rank);
    }
    barrier();
    for (size_t i = 0; i < COUNT_OF(mapped); i++)
        check_pattern(mapped[i].target, pattern(next_rank, 0));
}
