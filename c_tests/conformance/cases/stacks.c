/* Calls from user-level threads with small stacks, as HPX-5 makes them. */
#include "harness/harness.h"

static struct ring ring;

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

static void use_collectives(void) {
    new_comm(&my_rank, 1);
    for (size_t size = 16; size <= 128 * KIB; size *= 8 * KIB) {
        buffer in = new_unregistered(size), out = new_unregistered(rank_count * size);
        fill_elements(in, PHOTON_LONG_DOUBLE, my_rank);
        for (size_t i = 0; i < COUNT_OF(ALL_KINDS); i++)
            run_collective(WORLD, ALL_KINDS[i], in, out, PHOTON_LONG_DOUBLE, 0, PHOTON_COLL_OP_SUM);
    }
}

static void use_pool_and_atomics(void) {
    FOR_EACH_SIZE(size) {
        buffer chunk = pool_alloc(4 * size), next_chunk = buffer_of(next_rank, chunk);
        ATOMIC(next_rank, slice(ring.source, 0, size), next_chunk, PHOTON_UINT64, PHOTON_ATOMIC_MAX,
               1, 2, 0);
        expect_local(1);
        expect_remote(2, previous_rank);
        compare_swap(next_rank, next_chunk, fetch_add(next_rank, ring.next_target, 1), 0);
        barrier();
        pool_free(chunk);
    }
}

static void use_vectors_and_messages(void) {
    FOR_EACH_SIZE(size) {
        buffer local[] = {slice(ring.source, 0, size), slice(ring.source, 0, 8)};
        buffer remote[] = {ring.next_target, ring.next_target};
        await_done(vectored(photon_post_os_putv_direct, next_rank, local, remote, 2));
        await_done(vectored(photon_post_os_getv_direct, next_rank, local, remote, 2));
        OK(photon_wait(send_message(next_rank, local[0])));
        receive_message(NULL, local[0]);
    }
    OK(photon_cancel(begin_collective(WORLD, PHOTON_COLL_BARRIER, 1, 0), 0));
}

static void use_pieces(void) {
    for (int64_t block = 8; block < (int64_t)LARGE / 8; block *= 64) {
        const struct photon_stride_t strides[] = {{9, block + 1, block + 2}};
        const struct photon_piece_t pieces[] = {{0, 1, 4 * block}, {1, 0, 4 * block}};
        OK(photon_put_strided(next_rank, &ring.source, &ring.next_target, block, strides, 1,
                              by_value(1), by_value(2), 0));
        OK(photon_get_pieces(next_rank, &ring.target, &ring.next_source, pieces, 2, by_value(1),
                             by_value(2), NO_LCE | NO_RCE));
        OK(photon_flush(next_rank));
        expect_local(1);
        expect_remote(2, previous_rank);
    }
}

/* Each family gets a fresh library, so that it also makes the connections on its small stack. */
CASE(every_call_fits_in_eight_kibibytes) {
    void (*const families[])(void) = {
        use_completions, use_rendezvous,       use_registration,        use_extensions,
        use_collectives, use_pool_and_atomics, use_vectors_and_messages, use_pieces};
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
        FAILS(try_barrier(WORLD));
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
