/*
 * Correct programs that are apt to mislead Valgrind and the sanitizers, under which under-stress runs
 * them: memory that only a peer has written, uninitialized bytes in transit, and threads that
 * synchronize only through the library.
 */
#include "harness/collectives.h"
#include "harness/endpoints.h"

#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

static buffer uninitialized(size_t size) {
    void *block = malloc(size);
    CHECK(block);
    return buffer_at(block, size);
}

static void release(buffer block) {
    unregister_range(block);
    free(bytes_of(block));
}

static void put_round(buffer source, buffer next_target) {
    barrier();
    PUT(next_rank, source, next_target, 1, 2, 0);
    expect_local(1);
    expect_remote(2, previous_rank);
    barrier();
}

static void get_round(buffer target, buffer next_source) {
    barrier();
    GET(next_rank, target, next_source, 1, 2, 0);
    expect_local(1);
    expect_remote(2, previous_rank);
    barrier();
}

/* Uninitialized bytes go every way first, and must taint nothing that takes the same way later. */
static void check_transfers_into(buffer target) {
    buffer junk = register_range(uninitialized(target.size)), next_junk = buffer_of(next_rank, junk);
    buffer source = fill(register_range(uninitialized(target.size)), pattern(my_rank, 0));
    buffer next_source = buffer_of(next_rank, source), next_target = buffer_of(next_rank, target);
    for (int round = 0; round < 3; round++) {
        get_round(target, next_junk);
        memcpy(bytes_of(target), bytes_of(junk), target.size);
        put_round(source, next_target);
        check_pattern(target, pattern(previous_rank, 0));

        put_round(junk, next_target);
        memcpy(bytes_of(target), bytes_of(junk), target.size);
        get_round(target, next_source);
        check_pattern(target, pattern(next_rank, 0));
    }
    release(junk);
    release(source);
}

CASE(what_a_peer_wrote_is_initialized, EXACTLY(2)) {
    start();
    FOR_EACH_SIZE(size) {
        buffer block = register_range(uninitialized(size)), chunk = pool_alloc(size);
        check_transfers_into(block);
        check_transfers_into(slice(chunk, 0, size));
        release(block);
        pool_free(chunk);
    }
}

CASE(messages_and_collectives_carry_uninitialized_bytes, EXACTLY(2)) {
    start();
    FOR_EACH_SIZE(size) {
        buffer junk = register_range(uninitialized(size)), target = uninitialized(2 * size);
        photon_rid sent = send_message(next_rank, junk);
        receive_message(ADDRESS_OF(previous_rank), slice(target, 0, size));
        OK(photon_wait(sent));
        run_collective(WORLD, PHOTON_COLL_ALLGATHER, junk, target, PHOTON_UINT8, 0, NO_OP);
        fill(junk, pattern(0, 0) + my_rank * size);
        run_collective(WORLD, PHOTON_COLL_ALLGATHER, junk, target, PHOTON_UINT8, 0, NO_OP);
        check_pattern(target, pattern(0, 0));
        release(junk);
        free(bytes_of(target));
    }
    check_traffic();
}

enum { THREADS = 2, TURNS = 20 };
static struct ring lanes;
static _Thread_local size_t arrived_lane;

static struct ring lane(size_t index) {
    return ring_slice(lanes, index * MEDIUM, MEDIUM);
}

static void check_arrival(photon_cid id) {
    arrived_lane = *(const uint64_t *)id.data;
    check_pattern(lane(arrived_lane).target, pattern(0, arrived_lane));
}

/* Each lane is one token that goes back and forth. Whichever thread gets it uses its buffers. */
static void pass_tokens(int first_lane) {
    arrived_lane = first_lane;
    for (int turn = 0; turn < TURNS; turn++) {
        if (my_rank == 1)
            OK(await_event_or_error(0, LEDGER, check_arrival).result);
        struct ring own = lane(arrived_lane);
        blank(own.target);
        PUT(next_rank, fill(own.source, pattern(0, arrived_lane)), own.next_target, 0, arrived_lane,
            NO_LCE);
        if (my_rank == 0)
            OK(await_event_or_error(1, LEDGER, check_arrival).result);
    }
}

CASE(threads_hand_buffers_over_through_the_library, EXACTLY(2)) {
    lanes = start_ring(THREADS * MEDIUM);
    run_threads(pass_tokens, THREADS);
}

CASE(progress_thread_fills_a_buffer, EXACTLY(2)) {
    struct ring ring = start_ring(MEDIUM);
    check_put_round(ring);
    blank(ring.target);
    barrier();
    if (my_rank == 0) {
        linger();
        PUT(1, ring.source, ring.next_target, 1, 2, 0);
        GET(1, ring.target, ring.next_source, 3, 0, NO_RCE);
        expect_local(1);
        expect_local(3);
    }
    barrier();
    if (my_rank == 1)
        expect_remote(2, 0);
    check_pattern(ring.target, pattern(next_rank, 0));
}

static void fork_a_child_that_exits(void) {
    pid_t child = fork();
    if (child == 0)
        exit(EXIT_SUCCESS);
    int status;
    CHECK(waitpid(child, &status, 0) == child && status == 0);
}

CASE(nothing_leaks_in_a_child_or_without_finalize, EXACTLY(2), .may_print = true) {
    struct ring ring = start_ring(LARGE);
    check_traffic_on(ring);
    pool_alloc(SMALL);
    fork_a_child_that_exits();
    barrier();
    exit_now();
}

CASE(endpoints_fill_and_send_uninitialized_memory, BETWEEN_TWO) {
    photonEndpoint endpoint = pair_up(NULL);
    FOR_EACH_SIZE(size) {
        buffer source = uninitialized(size), target = uninitialized(size);
        window lent = lend(endpoint, target, BOTH_RIGHTS);
        send_window(endpoint, lent);
        window theirs = receive_window(endpoint);
        OK(try_write(endpoint, source, theirs, 0));
        OK(try_write(endpoint, fill(source, pattern(my_rank, 0)), theirs, 0));
        send_bytes(endpoint, NOTHING);
        receive_bytes(endpoint, NOTHING);
        check_pattern(target, pattern(next_rank, 0));
        OK(photon_window_deregister(endpoint, &lent));
        free(bytes_of(source));
        free(bytes_of(target));
    }
    buffer junk = uninitialized(MEDIUM);
    send_bytes(endpoint, junk);
    receive_bytes(endpoint, junk);
    free(bytes_of(junk));
    fork_a_child_that_exits();
    barrier();
    if (my_rank == SERVER)
        OK(photon_endpoint_close(endpoint));
}
