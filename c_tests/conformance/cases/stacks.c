/* Calls from user-level threads with small stacks, as HPX-5 makes them. */
#include "harness/harness.h"

#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

/* The library's promise, and room for the frames of the case and its helpers. */
#define STACK_SIZE (8 * KIB + 768)

static struct ring ring;

static buffer new_stack_above_guard_page(void) {
    size_t page = (size_t)sysconf(_SC_PAGESIZE);
    buffer pages = new_pages(page + STACK_SIZE);
    CHECK_EQ(mprotect(bytes_of(pages), page, PROT_NONE), 0);
    return slice(pages, page, STACK_SIZE);
}

static void run_on(buffer stack, void (*body)(void)) {
    ucontext_t caller, user_thread;
    CHECK_EQ(getcontext(&user_thread), 0);
    user_thread.uc_stack = (stack_t){.ss_sp = bytes_of(stack), .ss_size = stack.size};
    user_thread.uc_link = &caller;
    makecontext(&user_thread, body, 0);
    CHECK_EQ(swapcontext(&caller, &user_thread), 0);
}

static void run_on_small_stack(void (*body)(void)) {
    run_on(new_stack_above_guard_page(), body);
}

static void use_completions(void) {
    FOR_EACH_SIZE(size) {
        PUT(next_rank, slice(without_key(ring.source), 0, size), ring.next_target, 1, 2, 0);
        expect_local(1);
        expect_remote(2, previous_rank);
        GET(next_rank, slice(ring.target, 0, size), ring.next_target, 3, 4, 0);
        expect_local(3);
        expect_remote(4, previous_rank);
        barrier();
    }
    for (int i = 0; i < 2000; i++)
        PUT(next_rank, slice(ring.source, 0, 100), ring.next_target, i, i, 0);
    expect_locals(2000);
    expect_remotes(2000, previous_rank);
}

static void use_rendezvous(void) {
    photon_rid request;
    int peer;
    FOR_EACH_SIZE(size) {
        post_send(next_rank, slice(ring.source, 0, size), 1);
        await_offer(previous_rank, PHOTON_SEND_LEDGER);
        serve_send(previous_rank, slice(ring.target, 0, size), 1);
        OK(photon_wait_any_ledger(&peer, &request));

        post_send_request(next_rank, size, 2);
        OK(photon_wait_any(&peer, &request));
        request = post_recv(PHOTON_ANY_SOURCE, ring.target, 2);
        serve_recv(next_rank, slice(ring.source, 0, size), 2);
        OK(photon_wait(request));
        await_done(direct_put(next_rank, slice(ring.source, 0, size), ring.next_target));
        await_done(direct_get(next_rank, slice(ring.target, 0, size), ring.next_source));
    }
}

static void use_registration(void) {
    enum { COUNT = 300 };
    buffer whole = new_unregistered(COUNT * 16);
    for (int i = 0; i < COUNT; i++)
        register_range(slice(whole, i * 16, 8));
    CHECK(!is_registered(whole));
    for (int i = 0; i < COUNT; i++)
        unregister_range(slice(whole, i * 16, 8));
}

static void use_extensions(void) {
    const char *name;
    photon_cid id;
    int found, source;
    OK(photon_peer_status(next_rank));
    OK(photon_peer_transport(next_rank, &name));
    OK(photon_wait_completion(PHOTON_ANY_SOURCE, &found, NULL, &id, &source, NULL, EVQ, 5));
}

/* Each family gets a fresh library, so that it also makes the connections on its small stack. */
CASE(every_call_fits_in_eight_kibibytes) {
    void (*const families[])(void) = {use_completions, use_rendezvous, use_registration,
                                      use_extensions};
    for (size_t i = 0; i < COUNT_OF(families); i++) {
        ring = start_ring(LARGE);
        run_on_small_stack(families[i]);
        barrier();
        run_on_small_stack(finalize);
    }
}

static void make_calls_fail(void) {
    buffer stale = ring.next_target;
    stale.priv.key0 ^= UINT32_MAX;
    stale.priv.key1 ^= UINT32_MAX;
    FAILS(try_put(rank_count, NOTHING, NOTHING, 1, 2, 0));
    FAILS(photon_unregister_buffer(&stale, sizeof stale));
    expect_failed_operation(try_put(next_rank, ring.source, stale, 1, 2, 0), 1, next_rank);
    if (next_rank != my_rank) {
        photon_rid handle;
        kill_rank(next_rank);
        FAILS(photon_wait_recv_buffer_rdma(next_rank, ANY_SIZE, 1, &handle));
    }
    finalize();
}

CASE(failing_calls_fit_in_eight_kibibytes, .max_ranks = 2, .may_print = true) {
    ring = start_ring(MEDIUM);
    if (my_rank == 0)
        run_on_small_stack(make_calls_fail);
    else
        await_exit_of(0);
}

static void move_own_variables(void) {
    uint8_t sent[200], received[200];
    struct ring variables = {
        .source = look_up(buffer_at(sent, sizeof sent)),
        .target = look_up(buffer_at(received, sizeof received)),
    };
    variables.next_source = buffer_of(next_rank, variables.source);
    variables.next_target = buffer_of(next_rank, variables.target);
    check_put_round(variables);
    check_get_round(variables);
}

CASE(running_stack_is_a_source_and_a_target) {
    start();
    run_on(slot(new_registered(2 * MIB), 3, 32 * KIB), move_own_variables);
}
