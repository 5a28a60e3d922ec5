/*
 * Registration from inside malloc, as from HPX-5's jemalloc hook. This file replaces the
 * allocator of the whole program, the library included, with glibc's own behind a switch.
 */
#include "harness/harness.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

void *__libc_malloc(size_t size);
void *__libc_calloc(size_t count, size_t size);
void *__libc_realloc(void *old, size_t size);
void *__libc_memalign(size_t alignment, size_t size);

enum { CHUNKS = 64, CHUNK_SIZE = 4096 };

static atomic_bool hook_is_on;
static pthread_mutex_t hook_lock = PTHREAD_MUTEX_INITIALIZER;
static buffer chunks;
static size_t hook_runs;
static _Thread_local size_t allocations;

/* Like HPX-5's, it holds a lock of its own and is not entered again by its own allocations. */
static void run_hook(void) {
    static _Thread_local bool inside;
    allocations++;
    if (!hook_is_on || inside)
        return;
    inside = true;
    pthread_mutex_lock(&hook_lock);
    buffer chunk = slot(chunks, hook_runs % CHUNKS, CHUNK_SIZE);
    if (hook_runs++ >= CHUNKS)
        unregister_range(chunk);
    register_range(chunk);
    pthread_mutex_unlock(&hook_lock);
    inside = false;
}

void *malloc(size_t size) {
    run_hook();
    return __libc_malloc(size);
}

void *calloc(size_t count, size_t size) {
    run_hook();
    return __libc_calloc(count, size);
}

void *realloc(void *old, size_t size) {
    run_hook();
    return __libc_realloc(old, size);
}

int posix_memalign(void **result, size_t alignment, size_t size) {
    run_hook();
    *result = __libc_memalign(alignment, size);
    return *result ? 0 : ENOMEM;
}

size_t allocations_on_this_thread(void) {
    return allocations;
}

static void turn_hook_on(void) {
    chunks = new_unregistered(CHUNKS * CHUNK_SIZE);
    hook_is_on = true;
}

static void turn_hook_off(void) {
    hook_is_on = false;
    pthread_mutex_lock(&hook_lock);
    CHECK(hook_runs > 0);
    pthread_mutex_unlock(&hook_lock);
}

CASE(hook_registers_inside_the_allocations_of_transfers) {
    size_t count = scaled(3000);
    struct ring ring = start_ring(LARGE);
    turn_hook_on();
    check_traffic_on(ring);
    for (size_t i = 0; i < count; i++)
        PUT(next_rank, slice(without_key(ring.source), 0, mixed_size(i, 500)), ring.next_target, i,
            i, 0);
    barrier();
    expect_locals(count);
    expect_remotes(count, previous_rank);
    turn_hook_off();
}

CASE(hook_registers_inside_the_allocations_of_registration, .max_ranks = 2) {
    size_t count = scaled(1000);
    start();
    turn_hook_on();
    buffer whole = new_unregistered(count * 16);
    for (size_t i = 0; i < count; i++)
        register_range(slice(whole, i * 16, 8));
    for (size_t i = 0; i < count; i++)
        unregister_range(slice(whole, i * 16, 8));
    turn_hook_off();
}

CASE(unregistering_lands_what_has_arrived_without_allocating, EXACTLY(2), .transports = "shm") {
    start();
    for (size_t round = 0; round < 20; round++) {
        struct ring ring = new_ring(SMALL);
        expect_no_event(LEDGER);
        barrier();
        post_send(next_rank, ring.source, 1);
        PUT(next_rank, ring.source, ring.next_target, round, round, 0);
        expect_local(round);
        barrier();
        size_t before = allocations;
        unregister_range(ring.target);
        CHECK_EQ(allocations, before);
        check_pattern(ring.target, pattern(previous_rank, 0));
        expect_remote(round, previous_rank);
    }
    barrier();
    finalize();
}

static atomic_bool forks_are_over;

static void lock_allocator(void) { pthread_mutex_lock(&hook_lock); }

static void unlock_allocator(void) { pthread_mutex_unlock(&hook_lock); }

/* Before any library's constructor, so that a fork takes this lock last, as it does malloc's. */
static void guard_allocator(void) {
    pthread_atfork(lock_allocator, unlock_allocator, unlock_allocator);
}

__attribute__((used, section(".preinit_array"))) static void (*const at_start)(void) =
    guard_allocator;

static void keep_running_the_hook(int unused) {
    (void)unused;
    while (!forks_are_over)
        run_hook();
}

CASE(fork_does_not_wait_for_a_thread_in_the_hook, EXACTLY(1)) {
    start();
    turn_hook_on();
    pthread_t thread = spawn(keep_running_the_hook, 0);
    for (size_t i = 0; i < scaled(200); i++) {
        pid_t child = fork();
        if (child == 0)
            _exit(0);
        CHECK_EQ(waitpid(child, NULL, 0), child);
    }
    forks_are_over = true;
    join(thread);
    turn_hook_off();
}
