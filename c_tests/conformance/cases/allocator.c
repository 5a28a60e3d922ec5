/*
 * Registration from inside malloc, as from HPX-5's jemalloc hook. This file replaces the
 * allocator of the whole program, the library included, with glibc's own behind a switch.
 */
#include "harness/harness.h"

#include <errno.h>
#include <stdlib.h>

void *__libc_malloc(size_t size);
void *__libc_calloc(size_t count, size_t size);
void *__libc_realloc(void *old, size_t size);
void *__libc_memalign(size_t alignment, size_t size);

enum { CHUNKS = 64, CHUNK_SIZE = 4096 };

static atomic_bool hook_is_on;
static pthread_mutex_t hook_lock = PTHREAD_MUTEX_INITIALIZER;
static buffer chunks;
static size_t hook_runs;

/* Like HPX-5's, it holds a lock of its own and is not entered again by its own allocations. */
static void run_hook(void) {
    static _Thread_local bool inside;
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
