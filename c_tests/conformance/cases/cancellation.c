/* No call is a cancellation point. Each case runs on a thread that has been cancelled already. */
#include "harness/collectives.h"
#include "harness/endpoints.h"

#include <stdlib.h>
#include <unistd.h>

static bool has_finished;

/* The helpers that a body uses must not be cancellation points either. */
static void *run_body(void *body) {
    pthread_cancel(pthread_self());
    ((void (*)(void))body)();
    has_finished = true;
    pthread_testcancel();
    return NULL;
}

static void run_cancelled(void (*body)(void)) {
    pthread_t thread;
    void *result;
    CHECK_EQ(pthread_create(&thread, NULL, run_body, (void *)body), 0);
    CHECK_EQ(pthread_join(thread, &result), 0);
    CHECK(has_finished && result == PTHREAD_CANCELED);
}

/* Lets the other rank wait for long enough to fall asleep. */
static void keep_the_peer_waiting(void) {
    int state;
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &state);
    if (my_rank == 0)
        linger();
    pthread_setcancelstate(state, NULL);
}

static void test_for_cancellation(photon_cid unused) {
    (void)unused;
    pthread_testcancel();
}

static void whole_job(void) {
    struct ring ring = start_ring(LARGE);
    check_traffic_on(ring);
    keep_the_peer_waiting();
    OK(try_barrier(WORLD));

    buffer chunk = pool_alloc(LARGE), theirs = buffer_of(next_rank, chunk);
    PUT(next_rank, ring.source, theirs, 1, 2, 0);
    expect_local(1);
    OK(await_event_or_error(previous_rank, LEDGER, test_for_cancellation).result);
    fetch_add(next_rank, slice(theirs, 0, 8), 1);
    photon_rid sent = send_message(next_rank, ring.source);
    receive_message(ADDRESS_OF(previous_rank), ring.target);
    OK(photon_wait(sent));

    barrier();
    pool_free(chunk);
    unregister_range(ring.target);
    FAILS(photon_register_buffer(NULL, 1));
    finish();
}

CASE(job_from_init_to_finalize, .max_ranks = 3, .may_print = true) {
    setenv("PHOTON_LOG", "debug", true);
    run_cancelled(whole_job);
}

CASE(job_under_the_launcher, EXACTLY(2), .uses_launcher = true, .may_print = true) {
    run_cancelled(whole_job);
}

static void outlive_the_peer(void) {
    while (photon_peer_status(1) == PHOTON_OK)
        discard_events(1);
    finalize();
}

CASE(peers_death, EXACTLY(2), .may_print = true) {
    check_put_round(start_ring(SMALL));
    if (my_rank == 1)
        for (;;)
            pause();
    kill_rank(1);
    run_cancelled(outlive_the_peer);
}

static void print_to_a_broken_pipe(void) {
    FAILS(photon_register_buffer(NULL, 1));
}

CASE(message_to_a_broken_pipe, EXACTLY(1)) {
    int ends[2];
    CHECK(pipe(ends) == 0 && close(ends[0]) == 0 && dup2(ends[1], STDERR_FILENO) >= 0);
    run_cancelled(print_to_a_broken_pipe);
}

static void log_and_test(void *context, int level, const char *message) {
    (void)context, (void)level, (void)message;
    pthread_testcancel();
}

static void whole_connection(void) {
    photonEndpoint endpoint = pair_up(OPTIONS(.log = log_and_test));
    buffer source = fill(new_unregistered(LARGE), pattern(my_rank, 0));
    buffer target = new_unregistered(LARGE);
    window lent = lend(endpoint, target, BOTH_RIGHTS);
    keep_the_peer_waiting();
    send_window(endpoint, lent);
    window theirs = receive_window(endpoint);
    OK(try_write(endpoint, source, theirs, 0));
    OK(try_read(endpoint, source, theirs, 0));
    FAILS(try_write(endpoint, source, theirs, 1));
    FAILS_WITH(PHOTON_ERROR_TIMEOUT, try_receive(endpoint, 2));
    barrier();
    OK(photon_window_deregister(endpoint, &lent));
    check_pattern(target, pattern(next_rank, 0));
    barrier();
    if (my_rank == SERVER)
        OK(photon_endpoint_wait_disconnect(endpoint, FOR_EVER));
    OK(photon_endpoint_close(endpoint));
}

CASE(endpoint_from_listen_to_close, BETWEEN_TWO) {
    run_cancelled(whole_connection);
}
