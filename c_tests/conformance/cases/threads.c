/* Calls from many threads at once. */
#include "harness/harness.h"

#include <sched.h>
#include <stdlib.h>

enum { POSTERS = 3, SLOT_SIZE = 600 };

static struct ring ring;
static size_t message_count;

/* The ids 0 to `message_count - 1`, ticked off by any thread. */
struct checklist {
    atomic_bool *seen;
    atomic_size_t total;
};

static struct checklist local_ids, remote_ids;

static void prepare(size_t per_poster) {
    message_count = POSTERS * (scaled(per_poster) / rank_count + 1);
    local_ids.seen = calloc(message_count, sizeof(atomic_bool));
    remote_ids.seen = calloc(message_count, sizeof(atomic_bool));
    CHECK(local_ids.seen && remote_ids.seen);
    ring = start_ring(message_count * SLOT_SIZE);
}

static void tick(struct checklist *list, uint64_t id) {
    CHECK(id < message_count);
    CHECK(!atomic_exchange(&list->seen[id], true));
    list->total++;
}

static bool is_complete(const struct checklist *list) {
    return list->total == message_count;
}

static buffer message_in(buffer whole, size_t id) {
    return slice(whole, id * SLOT_SIZE, 1 + id * 37 % SLOT_SIZE);
}

static void check_message(size_t id, int origin) {
    buffer message = message_in(ring.target, id);
    check_pattern(message, pattern(origin, 0) + id * SLOT_SIZE);
    check_blank(slice(message, message.size, SLOT_SIZE - message.size));
}

static void post_puts(int poster) {
    for (size_t id = poster; id < message_count; id += POSTERS)
        PUT(next_rank, message_in(ring.source, id), message_in(ring.next_target, id), id, id, 0);
}

static void post_gets(int poster) {
    for (size_t id = poster; id < message_count; id += POSTERS)
        GET(next_rank, message_in(ring.target, id), message_in(ring.next_source, id), id, id, 0);
}

/* `data_side` is the kind of event at which the data must be in this rank's target. */
static void collect(int flags, int data_side) {
    while ((flags & EVQ && !is_complete(&local_ids)) ||
           (flags & LEDGER && !is_complete(&remote_ids))) {
        struct event event = probe(PHOTON_ANY_SOURCE, flags);
        if (!event.found) {
            sched_yield();
            continue;
        }
        int side = event.source == PHOTON_ANY_SOURCE ? EVQ : LEDGER;
        CHECK(side & flags);
        tick(side == EVQ ? &local_ids : &remote_ids, event.id.u64);
        if (side == data_side)
            check_message(event.id.u64, side == EVQ ? next_rank : previous_rank);
    }
}

static void put_or_collect(int role) {
    const int probers[] = {EVQ, LEDGER, LEDGER, PHOTON_PROBE_ANY};
    if (role < POSTERS)
        post_puts(role);
    else
        collect(probers[role - POSTERS], LEDGER);
}

CASE(each_id_of_a_put_reaches_exactly_one_of_many_probers) {
    prepare(10000);
    run_threads(put_or_collect, POSTERS + 4);
}

static void get_then_collect(int poster) {
    post_gets(poster);
    collect(PHOTON_PROBE_ANY, EVQ);
}

CASE(each_id_of_a_get_reaches_exactly_one_of_many_probers) {
    prepare(5000);
    run_threads(get_then_collect, POSTERS);
}

CASE(ids_outlive_the_threads_that_posted_them_and_keep_their_order) {
    prepare(3000);
    run_threads(post_puts, POSTERS);
    size_t posted_by[POSTERS] = {0};
    for (size_t i = 0; i < message_count; i++) {
        uint64_t id = await_event(LEDGER).id.u64;
        CHECK_EQ(id / POSTERS, posted_by[id % POSTERS]++);
        check_message(id, previous_rank);
    }
    expect_locals(message_count);
}

static void churn_registrations(int role) {
    uint8_t own[512];
    for (size_t i = 0; !is_complete(&remote_ids); i++, sched_yield()) {
        buffer inner = register_range(message_in(ring.target, (i + role) % message_count));
        buffer separate = register_range(buffer_at(own + i % 256, 256));
        unregister_range(inner);
        unregister_range(separate);
    }
}

static void put_collect_or_churn(int role) {
    if (role < POSTERS + 2)
        put_or_collect(role);
    else
        churn_registrations(role);
}

CASE(registrations_come_and_go_beside_traffic) {
    prepare(5000);
    run_threads(put_collect_or_churn, POSTERS + 4);
}

/* Each pair of threads has a tag to itself, while a last thread polls for nothing. */
static void send_receive_or_poll(int role) {
    int tag = role % POSTERS;
    if (role == 2 * POSTERS) {
        for (; !is_complete(&remote_ids); sched_yield())
            expect_no_event(PHOTON_PROBE_ANY);
        return;
    }
    for (size_t id = tag; id < message_count; id += POSTERS) {
        if (role < POSTERS) {
            OK(photon_wait(post_send(next_rank, message_in(ring.source, id), tag)));
        } else {
            serve_send(previous_rank, message_in(ring.target, id), tag);
            check_message(id, previous_rank);
            tick(&remote_ids, id);
        }
    }
}

CASE(rendezvous_waits_are_safe_beside_other_pollers) {
    prepare(400);
    run_threads(send_receive_or_poll, 2 * POSTERS + 1);
}

static void get_and_wait_for_any(int poster) {
    for (size_t id = poster; id < message_count; id += POSTERS) {
        photon_rid request;
        int peer;
        direct_get(next_rank, message_in(ring.target, id), message_in(ring.next_source, id));
        OK(photon_wait_any(&peer, &request));
    }
}

CASE(each_transfer_wakes_exactly_one_wait_any) {
    prepare(1000);
    run_threads(get_and_wait_for_any, POSTERS);
    for (size_t id = 0; id < message_count; id++)
        check_message(id, next_rank);
}
