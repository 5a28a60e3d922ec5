/* What puts and gets cost on the adapter, counted from outside the library. */
#include "harness/harness.h"
#include "shim/shim.h"

#include <signal.h>
#include <stdlib.h>

#define COUNTED EXACTLY(2), .transports = "verbs", .adapter = "plain"

enum { SENDER = 0, RECEIVER = 1 };

/* Connects, and lets whatever that sends die down. Nothing is packed, so no fence is owed. */
static struct ring start_quietly(size_t size) {
    struct ring ring = start_ring(size);
    await_done(direct_get(next_rank, ring.target, ring.next_source));
    barrier();
    linger();
    return ring;
}

static struct shim_counts counted_since(struct shim_counts before) {
    struct shim_counts now = shim_counts();
    return (struct shim_counts){
        .doorbells = now.doorbells - before.doorbells,
        .requests = now.requests - before.requests,
        .inline_requests = now.inline_requests - before.inline_requests,
        .inline_bytes = now.inline_bytes - before.inline_bytes,
        .writes = now.writes - before.writes,
        .reads = now.reads - before.reads,
        .send_completions = now.send_completions - before.send_completions,
    };
}

/* Collective: what this rank spends on `count` operations of the sender's, with both ids. */
static struct shim_counts cost_of(bool gets, struct ring ring, size_t size, size_t count) {
    struct shim_counts before = shim_counts();
    barrier();
    for (size_t i = 0; my_rank == SENDER && i < count; i++) {
        if (gets)
            GET(RECEIVER, slice(ring.target, 0, size), ring.next_source, i, i, 0);
        else
            PUT(RECEIVER, slice(ring.source, 0, size), ring.next_target, i, i, 0);
    }
    if (my_rank == SENDER)
        expect_locals(count);
    else
        expect_remotes(count, SENDER);
    barrier();
    linger();
    return counted_since(before);
}

static struct shim_counts cost_of_puts(struct ring ring, size_t size, size_t count) {
    return cost_of(false, ring, size, count);
}

/* After so many small puts in a row, the library leaves them to the target's processor. */
enum { LONG_RUN = 32 };

/* The ids are short, so all but the first are the immediate data of their writes. */
CASE(small_put_is_a_write_until_a_long_run, COUNTED) {
    struct shim_counts cost = cost_of_puts(start_quietly(SMALL), 8, LONG_RUN);
    CHECK_EQ(cost.writes, my_rank == SENDER ? LONG_RUN : 0);
    CHECK_EQ(cost.inline_requests, my_rank == SENDER ? LONG_RUN + 1 : 0);
    CHECK_AT_MOST(cost.doorbells, LONG_RUN);
}

CASE(small_put_in_a_long_run_is_one_inline_request_and_one_doorbell, COUNTED) {
    /* An mlx5 request has 20 bytes ahead of its inline data, and is made of blocks of 64. */
    enum { ONE_BLOCK = 64 - 20 };
    struct ring ring = start_quietly(SMALL);
    cost_of_puts(ring, 8, LONG_RUN);
    for (size_t size = 0; size <= SMALL; size += 8) {
        /* Without a poll between them, the puts would be a burst. */
        expect_no_event(EVQ);
        struct shim_counts cost = cost_of_puts(ring, size, 1);
        CHECK_EQ(cost.requests, my_rank == SENDER);
        CHECK_EQ(cost.inline_requests, my_rank == SENDER);
        CHECK_EQ(cost.doorbells, my_rank == SENDER);
        if (size <= 16)
            CHECK_AT_MOST(cost.inline_bytes, ONE_BLOCK);
    }
}

/* The sender makes no call after the burst's last local id, and stops, so nothing can leave later.
 * An empty put adds a local id that has no frame. */
static void check_burst_has_left(bool has_empty_put) {
    enum { BURST = 2 };
    struct ring ring = start_quietly(SMALL);
    cost_of_puts(ring, 8, LONG_RUN);
    if (my_rank == SENDER) {
        for (size_t i = 0; i < BURST; i++)
            PUT(RECEIVER, slice(ring.source, 0, 8), ring.next_target, i, i, 0);
        if (has_empty_put)
            PUT(RECEIVER, NOTHING, NOTHING, BURST, 0, NO_RCE);
        expect_locals(BURST);
        raise(SIGSTOP);
        if (has_empty_put)
            expect_local(BURST);
    } else {
        await_stop_of(SENDER);
        expect_remotes(BURST, SENDER);
        resume_rank(SENDER);
    }
}

CASE(burst_of_small_puts_has_left_once_its_local_ids_are_reported, COUNTED) {
    check_burst_has_left(false);
}

CASE(burst_of_small_puts_has_left_though_an_empty_put_follows_it, COUNTED) {
    check_burst_has_left(true);
}

CASE(large_put_with_a_short_id_is_one_request, COUNTED) {
    struct ring ring = start_quietly(LARGE);
    CHECK_AT_MOST(cost_of_puts(ring, LARGE, 1).requests, my_rank == SENDER ? 2 : 0);
    for (size_t size = MEDIUM; size <= LARGE; size *= 10) {
        struct shim_counts cost = cost_of_puts(ring, size, 1);
        CHECK_EQ(cost.requests, my_rank == SENDER);
        CHECK_EQ(cost.writes, my_rank == SENDER);
        CHECK_EQ(cost.doorbells, my_rank == SENDER);
    }
}

CASE(large_get_is_one_read_and_its_record, COUNTED) {
    struct shim_counts cost = cost_of(true, start_quietly(LARGE), LARGE, 1);
    CHECK_AT_MOST(cost.requests, my_rank == SENDER ? 2 : 0);
    CHECK_EQ(cost.reads, my_rank == SENDER);
}

/* The target applies the puts of a long run, so a write that follows must first hear that it has. */
CASE(only_the_large_put_that_ends_a_long_run_pays_for_a_fence, COUNTED) {
    struct ring ring = start_quietly(LARGE);
    cost_of_puts(ring, 8, LONG_RUN + 1);
    CHECK_AT_MOST(cost_of_puts(ring, LARGE, 1).requests, my_rank == SENDER ? 3 : 1);
    cost_of_puts(ring, 8, 1);
    CHECK_AT_MOST(cost_of_puts(ring, LARGE, 1).requests, my_rank == SENDER ? 2 : 0);
}

CASE(small_and_large_puts_and_gets_complete_while_the_target_is_stopped, EXACTLY(2),
     .transports = "verbs") {
    enum { ROUNDS = 20 };
    struct ring ring = start_quietly(LARGE);
    if (my_rank == SENDER) {
        stop_rank(RECEIVER);
        for (size_t i = 0; i < 3 * ROUNDS; i += 3) {
            PUT(RECEIVER, slice(ring.source, 0, 8), ring.next_target, i, i, 0);
            PUT(RECEIVER, ring.source, ring.next_target, i + 1, i + 1, 0);
            GET(RECEIVER, ring.target, ring.next_target, i + 2, i + 2, 0);
        }
        expect_locals(3 * ROUNDS);
        check_pattern(ring.target, pattern(SENDER, 0));
        resume_rank(RECEIVER);
    } else {
        expect_remotes(3 * ROUNDS, SENDER);
    }
}

static unsigned long not_ready_count(void) {
    return strtoul(read_file("/sys/class/infiniband/rxe0/ports/1/hw_counters/rcvd_rnr_err"), NULL, 10);
}

/* The target is stopped, so that every sender gets as far ahead of it as it may. */
CASE(flood_from_many_never_finds_the_receiver_not_ready_on_soft_roce, .min_ranks = 3,
     .transports = "verbs", .only_by_name = true) {
    enum { COUNT = 400 };
    start();
    if (my_rank > 0)
        notify(0, 0);
    for (int source = 1; my_rank == 0 && source < rank_count; source++)
        await_event(LEDGER);
    barrier();
    const unsigned long before = not_ready_count();
    barrier();
    if (my_rank == 0) {
        raise(SIGSTOP);
        for (int i = 0; i < COUNT * (rank_count - 1); i++)
            await_event(LEDGER);
    } else {
        await_stop_of(0);
        /* With a poll after each, every id takes a receive buffer of its own. */
        for (size_t i = 0; i < COUNT; i++) {
            notify(0, i);
            try_probe(0, LEDGER, NULL);
        }
        sleep_ms(1000);
        if (my_rank == 1)
            resume_rank(0);
        await_no_requests();
    }
    barrier();
    CHECK_EQ(not_ready_count(), before);
}

CASE(stream_of_small_puts_has_at_most_one_send_completion_in_sixteen, COUNTED) {
    enum { COUNT = 2048 };
    struct ring ring = start_quietly(SMALL);
    cost_of_puts(ring, 8, LONG_RUN);
    struct shim_counts cost = cost_of_puts(ring, 8, COUNT);
    CHECK_AT_MOST(cost.send_completions, COUNT / 16);
    /* The receiver sends only acknowledgements, in batches. */
    CHECK_AT_MOST(cost.requests, my_rank == SENDER ? COUNT : COUNT / 16);
    CHECK_AT_MOST(cost.doorbells, cost.requests);
}

/* Both ends start at once, so one of them may make a second queue pair and discard it. */
CASE(only_peers_in_use_cost_a_queue_pair, .min_ranks = 3, .transports = "verbs",
     .adapter = "plain") {
    start();
    long at_start = shim_counts().queue_pairs;
    barrier();
    if (my_rank < 2) {
        notify(1 - my_rank, 1);
        expect_remote(1, 1 - my_rank);
    }
    barrier();
    CHECK_EQ(shim_counts().queue_pairs - at_start, my_rank < 2);
    barrier();
}
