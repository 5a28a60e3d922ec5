/* Before init, after finalize, and starting again. */
#include "harness/harness.h"

#include <sched.h>
#include <string.h>

#define NEEDS_INIT(call) FAILS_WITH(PHOTON_ERROR_NOINIT, call)

static void check_collectives_need_init(void) {
    photon_coll_op sum = PHOTON_COLL_OP_SUM;
    photon_coll_comm comm;
    photon_rid id;
    int word = 0;
    NEEDS_INIT(photon_collective_comm_create(&word, 1, rank_count, &comm));
    NEEDS_INIT(photon_collective_init(PHOTON_COLL_BARRIER, by_value(1), &id, 0));
    NEEDS_INIT(photon_collective_init_on(WORLD, PHOTON_COLL_BARRIER, by_value(1), &id, 0));
    NEEDS_INIT(photon_collective_init_new_comm(&word, 1, rank_count, PHOTON_COLL_BARRIER,
                                               by_value(1), &id, 0));
    NEEDS_INIT(photon_collective_join(1, &word, &word, 1, PHOTON_INT32, &sum));
    NEEDS_INIT(
        photon_collective_join_typed(1, &word, &word, 1, 1, PHOTON_INT32, PHOTON_INT32, 0, sum));
}

static void check_other_families_need_init(void) {
    uint64_t word = 0;
    buffer some = buffer_at(&word, sizeof word);
    struct photon_pool_stats_t stats;
    struct photon_status_t status;
    photon_rid id;
    int flag;
    NEEDS_INIT(try_vectored(photon_post_os_putv_direct, 0, &some, &some, 1, &id));
    NEEDS_INIT(try_vectored(photon_post_os_getv_direct, 0, &some, &some, 1, &id));
    NEEDS_INIT(try_atomic(0, some, some, PHOTON_INT64, PHOTON_ATOMIC_SUM, 1, 2, 0));
    NEEDS_INIT(photon_fetch_add(0, &some, 1, &word, &id));
    NEEDS_INIT(photon_compare_swap(0, &some, 1, 2, &word, &id));
    NEEDS_INIT(photon_send(ADDRESS_OF(0), &word, sizeof word, 0, &id));
    NEEDS_INIT(photon_probe(NULL, &flag, &status));
    NEEDS_INIT(photon_recv(1, &word, sizeof word, 0));
    NEEDS_INIT(photon_register_addr(ADDRESS_OF(0), 0));
    NEEDS_INIT(photon_unregister_addr(ADDRESS_OF(0), 0));
    NEEDS_INIT(photon_cancel(1, 0));
    NEEDS_INIT(photon_pool_alloc(8, &some));
    NEEDS_INIT(photon_pool_free(&some));
    NEEDS_INIT(photon_pool_stats(&stats));
}

static void check_calls_need_init(void) {
    char bytes[8];
    buffer some = buffer_at(bytes, sizeof bytes);
    photon_rid id = 1;
    struct photon_status_t status;
    photon_cid event;
    const char *name;
    char *device;
    int flag, peer;

    CHECK_EQ(photon_initialized(), 0);
    NEEDS_INIT(photon_finalize());
    NEEDS_INIT(photon_unregister_buffer(bytes, 8));
    NEEDS_INIT(photon_get_buffer_remote(1, &some));
    NEEDS_INIT(photon_post_recv_buffer_rdma(0, bytes, 8, 0, &id));
    NEEDS_INIT(photon_post_send_buffer_rdma(0, bytes, 8, 0, &id));
    NEEDS_INIT(photon_post_send_request_rdma(0, 8, 0, &id));
    NEEDS_INIT(photon_wait_recv_buffer_rdma(0, 8, 0, &id));
    NEEDS_INIT(photon_wait_send_buffer_rdma(0, 8, 0, &id));
    NEEDS_INIT(photon_wait_send_request_rdma(0));
    NEEDS_INIT(photon_post_os_put(1, 0, bytes, 8, 0, 0));
    NEEDS_INIT(photon_post_os_get(1, 0, bytes, 8, 0, 0));
    NEEDS_INIT(photon_send_FIN(1, 0, 0));
    NEEDS_INIT(photon_post_os_put_direct(0, bytes, 8, &some, 0, &id));
    NEEDS_INIT(photon_post_os_get_direct(0, bytes, 8, &some, 0, &id));
    NEEDS_INIT(try_put(0, some, some, 1, 2, 0));
    NEEDS_INIT(try_get(0, some, some, 1, 2, 0));
    NEEDS_INIT(photon_wait(1));
    NEEDS_INIT(photon_wait_any(&peer, &id));
    NEEDS_INIT(photon_wait_any_ledger(&peer, &id));
    NEEDS_INIT(photon_probe_ledger(0, &flag, PHOTON_SEND_LEDGER, &status));
    NEEDS_INIT(photon_peer_transport(0, &name));
    NEEDS_INIT(photon_peer_status(0));
    NEEDS_INIT(photon_get_dev_name(&device));
    NEEDS_INIT(photon_get_dev_addr(0, &status.src_addr));
    NEEDS_INIT(photon_wait_completion(0, &flag, NULL, &event, &peer, NULL, EVQ, 0));
    check_collectives_need_init();
    check_other_families_need_init();

    struct outcome outcome = try_test(1);
    CHECK_EQ(outcome.result, PHOTON_ERROR_NOINIT);
    CHECK(is_untouched(&outcome.done, sizeof outcome.done));

    const struct photon_buffer_priv_t *key = &some.priv;
    NEEDS_INIT(photon_get_buffer_private(bytes, 8, &key));
    CHECK(key == NULL);

    expect_no_event(PHOTON_PROBE_ANY);
}

CASE(calls_before_init_give_noinit, .max_ranks = 2, .may_print = true) {
    check_calls_need_init();
    start();
    check_traffic();
}

CASE(calls_after_finalize_give_noinit, .max_ranks = 2, .may_print = true) {
    start();
    check_traffic();
    finish();
    check_calls_need_init();
}

CASE(initialized_follows_init_and_finalize) {
    for (int round = 0; round < 3; round++) {
        CHECK_EQ(photon_initialized(), 0);
        start();
        CHECK_EQ(photon_initialized(), 1);
        check_traffic();
        finish();
    }
}

CASE(second_init_warns_and_changes_nothing) {
    struct ring ring = start_ring(MEDIUM);
    if (my_rank == 0) {
        struct photon_config_t config = default_config();
        capture_messages();
        OK(photon_init(&config));
        CHECK_EQ(count_lines(captured_messages()), 1);
    }
    check_put_round(ring);
}

static int failing_allgather(void *unused, void *mine, void *all, int size) {
    (void)unused, (void)mine, (void)all, (void)size;
    return 1;
}

CASE(failed_init_can_be_retried, .min_ranks = 2, .may_print = true) {
    struct photon_config_t config = default_config();
    config.exch.allgather = failing_allgather;
    FAILS(try_start(&config));
    CHECK_EQ(photon_initialized(), 0);
    start();
    check_traffic();
}

CASE(registration_before_init_is_queued) {
    buffer kept = new_unregistered(MEDIUM), undone = new_unregistered(MEDIUM);
    OK(photon_register_buffer(bytes_of(kept), kept.size));
    OK(photon_register_buffer(bytes_of(undone), undone.size));
    unregister_range(undone);

    struct ring ring = start_ring(MEDIUM);
    CHECK(!is_registered(undone));
    ring.target = look_up(kept);
    ring.next_target = buffer_of(next_rank, ring.target);
    check_put_round(ring);
}

CASE(registration_between_two_inits_is_queued, .max_ranks = 2) {
    start();
    buffer dropped = new_registered(SMALL), queued = new_unregistered(SMALL);
    finish();
    OK(photon_register_buffer(bytes_of(queued), queued.size));
    start();
    CHECK(!is_registered(dropped));
    CHECK(is_registered(queued));
}

CASE(finalize_drops_requests_events_and_offers) {
    struct ring ring = start_ring(LARGE);
    post_recv(next_rank, ring.target, 1);
    post_send(next_rank, ring.source, 2);
    post_send_request(next_rank, 8, 3);
    wait_recv(previous_rank, 1);
    PUT(next_rank, ring.source, ring.next_target, 4, 5, 0);
    await_announced_pattern(ring.target, pattern(previous_rank, 0));
    barrier();
    finalize();

    start();
    struct photon_status_t status;
    int found;
    CHECK_EQ(photon_probe_ledger(PHOTON_ANY_SOURCE, &found, PHOTON_SEND_LEDGER, &status),
             PHOTON_ERROR);
    CHECK_EQ(probe(PHOTON_ANY_SOURCE, LEDGER).remaining, 0);
    check_traffic();
}

CASE(finalize_is_not_collective, .min_ranks = 2) {
    start();
    check_traffic();
    for (int turn = 0; turn < rank_count; turn++) {
        if (turn == my_rank)
            finalize();
        barrier();
    }
}

CASE(finalize_gives_back_descriptors_threads_and_mappings) {
    /* The first round lets libraries that we load set up whatever they keep for good. */
    start();
    check_traffic();
    finish();
    linger();
    struct descriptors descriptors = open_descriptors();
    int threads = count_threads(), mappings = visit_shared_mappings(NULL);

    for (size_t round = 0; round < scaled(8); round++) {
        check_put_round(start_ring(MEDIUM));
        finish();
    }
    struct descriptors now = open_descriptors();
    CHECK(memcmp(&now, &descriptors, sizeof now) == 0);
    CHECK_EQ(visit_shared_mappings(NULL), mappings);
    /* A joined thread stays listed for a moment. */
    while (count_threads() > threads)
        sched_yield();
}

static struct ring racing_ring;
static atomic_int calls_made;

/* Counts the call, and gives whether the library was still there for it. */
static bool went_through(int result) {
    calls_made++;
    sched_yield();
    if (result != PHOTON_ERROR_NOINIT)
        OK(result);
    return result == PHOTON_OK;
}

static void call_until_finalized(int role) {
    struct ring ring = racing_ring;
    const struct photon_buffer_priv_t *key;
    switch (role) {
    case 0:
        while (went_through(try_put(next_rank, ring.source, ring.next_target, 1, 2, 0))) {
        }
        break;
    case 1:
        while (went_through(photon_get_buffer_private(bytes_of(ring.source), 1, &key)))
            probe(PHOTON_ANY_SOURCE, PHOTON_PROBE_ANY);
        break;
    default:
        while (went_through(try_get(next_rank, ring.target, ring.next_source, 0, 0, NO_RCE))) {
        }
    }
}

CASE(calls_that_race_with_finalize_finish_or_give_noinit, .max_ranks = 3, .may_print = true) {
    for (size_t round = 0; round < scaled(10); round++) {
        racing_ring = start_ring(round % 2 ? MEDIUM : SMALL);
        if (my_rank == 0) {
            calls_made = 0;
            pthread_t threads[3];
            for (size_t role = 0; role < COUNT_OF(threads); role++)
                threads[role] = spawn(call_until_finalized, (int)role);
            while (calls_made < 100)
                sched_yield();
            finalize();
            for (size_t role = 0; role < COUNT_OF(threads); role++)
                join(threads[role]);
        }
        barrier();
        if (my_rank != 0)
            finalize();
    }
}

static photon_rid never_answered;

static void block_until_finalized(int role) {
    photon_rid id;
    photon_cid cid;
    int flag, peer;
    switch (role) {
    case 0: NEEDS_INIT(photon_wait(never_answered)); break;
    case 1: NEEDS_INIT(photon_wait_any(&peer, &id)); break;
    case 2: NEEDS_INIT(photon_wait_any_ledger(&peer, &id)); break;
    case 3: NEEDS_INIT(photon_wait_recv_buffer_rdma(next_rank, 8, 9, &id)); break;
    case 4: NEEDS_INIT(photon_wait_send_buffer_rdma(next_rank, 8, 9, &id)); break;
    case 5: NEEDS_INIT(photon_wait_send_request_rdma(9)); break;
    case 6: NEEDS_INIT(photon_wait_completion(-1, &flag, NULL, &cid, &peer, NULL, EVQ, -1)); break;
    default: linger(); finalize();
    }
}

CASE(finalize_wakes_blocked_calls, .max_ranks = 2, .may_print = true) {
    start();
    if (my_rank == 0) {
        never_answered = post_recv(next_rank, new_registered(SMALL), 1);
        run_threads(block_until_finalized, 8);
    }
    barrier();
    if (my_rank != 0)
        finalize();
}
