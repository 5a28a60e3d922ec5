/* photon_send, photon_probe and photon_recv, and photon_cancel. */
#include "harness/harness.h"

#include <sys/socket.h>

CASE(any_size_arrives_in_order_with_no_call_by_the_receiver) {
    const size_t sizes[] = {0, 1, LARGE, 8, 8 * KIB, 8 * KIB + 1, 0, 64 * KIB, scaled(4 * MIB), 3};
    start();
    buffer data = new_unregistered(LARGE + scaled(4 * MIB));
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        buffer message = fill(slice(data, 0, sizes[i]), pattern(my_rank, i));
        photon_rid sent = send_message(next_rank, message);
        if (i % 2)
            OK(photon_wait(sent));
        else
            await_done(sent);
    }
    barrier();
    expect_no_event(PHOTON_PROBE_ANY);
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        receive_message(NULL, slice(data, 0, sizes[i]));
        check_pattern(slice(data, 0, sizes[i]), pattern(previous_rank, i));
    }
    CHECK(!has_message(NULL));
}

/* Rank 0's address is all zero, and so means any source: it is asked for when it alone is left. */
CASE(probe_picks_a_source_and_its_status_addresses_the_reply) {
    enum { COUNT = 3 };
    photon_rid sent[MAX_RANKS][COUNT];
    start();
    buffer source = fill(new_unregistered(MEDIUM + COUNT), pattern(my_rank, 0));
    buffer target = new_unregistered(MEDIUM);
    for (int i = 0; i < COUNT; i++)
        for (int peer = 0; peer < rank_count; peer++)
            sent[peer][i] = send_message(peer, slice(source, i, i % 2 ? SMALL : MEDIUM));

    struct photon_status_t status;
    for (int peer = rank_count - 1; peer >= 0; peer--) {
        for (int i = 0; i < COUNT; i++) {
            status = await_message(ADDRESS_OF(peer));
            CHECK_EQ(status.src_addr.global.prefix, 0);
            CHECK_EQ(status.src_addr.global.proc_id, peer);
            CHECK_EQ(await_message(ADDRESS_OF(peer)).request, status.request);
            blank(target);
            OK(photon_recv(status.request, bytes_of(target), target.size, 0));
            CHECK_EQ(status.size, i % 2 ? SMALL : MEDIUM);
            check_pattern(slice(target, 0, status.size), pattern(peer, 0) + i);
            check_blank(slice(target, status.size, MEDIUM - status.size));
            OK(photon_wait(sent[peer][i]));
        }
        CHECK(!has_message(ADDRESS_OF(peer)));
    }
    barrier();

    photon_rid reply;
    OK(photon_send(&status.src_addr, NULL, 0, 0, &reply));
    OK(photon_wait(reply));
    for (int peer = 0; my_rank == 0 && peer < rank_count; peer++)
        receive_message(NULL, NOTHING);
}

static void check_bad_addresses(void) {
    photon_addr group = {.global = {.prefix = 0xff0e, .proc_id = 0}};
    photon_addr *const bad[] = {&group, ADDRESS_OF(rank_count), ADDRESS_OF(UINT64_C(1) << 32)};
    struct photon_status_t status;
    photon_rid id;
    int flag = 0;
    OK(photon_register_addr(&group, AF_INET6));
    for (size_t i = 0; i < COUNT_OF(bad); i++) {
        FAILS(photon_send(bad[i], &flag, sizeof flag, 0, &id));
        FAILS(photon_probe(bad[i], &flag, &status));
    }
    OK(photon_unregister_addr(&group, AF_INET6));
    FAILS(photon_send(NULL, &flag, sizeof flag, 0, &id));
}

CASE(bad_arguments_and_a_short_buffer_keep_the_message, .max_ranks = 2, .may_print = true) {
    start();
    buffer target = new_unregistered(MEDIUM);
    photon_rid id;
    check_bad_addresses();
    FAILS(photon_send(ADDRESS_OF(next_rank), NULL, 1, 0, &id));
    OK(photon_wait(send_message(next_rank, fill(new_unregistered(MEDIUM), pattern(my_rank, 0)))));

    struct photon_status_t status = await_message(NULL);
    FAILS(photon_probe(NULL, NULL, &status));
    FAILS(photon_recv(status.request, bytes_of(target), MEDIUM - 1, 0));
    FAILS(photon_recv(status.request, NULL, MEDIUM, 0));
    FAILS(photon_recv(0, bytes_of(target), MEDIUM, 0));
    FAILS(photon_recv(~status.request, bytes_of(target), MEDIUM, 0));
    check_blank(target);
    receive_message(NULL, target);
    check_pattern(target, pattern(previous_rank, 0));
    FAILS(photon_recv(status.request, bytes_of(target), MEDIUM, 0));
    CHECK(!has_message(NULL));
}

CASE(sends_wait_at_the_bound_on_unreceived_messages, .max_ranks = 3) {
    enum { BOUND = 4 };
    int numbers[BOUND + 1], received;
    struct photon_config_t config = default_config();
    config.cap.max_rd = BOUND;
    start_with(config);
    for (int i = 0; i <= BOUND; i++)
        numbers[i] = i;
    for (int i = 0; i < BOUND; i++)
        await_done(send_message(next_rank, BYTES_IN(numbers[i])));
    photon_rid waiting = send_message(next_rank, BYTES_IN(numbers[BOUND]));
    OK(try_barrier(WORLD));
    linger();
    CHECK(!is_done(waiting));
    barrier();

    for (int i = 0; i <= BOUND; i++) {
        receive_message(NULL, BYTES_IN(received));
        CHECK_EQ(received, i);
        if (i == 0)
            await_done(waiting);
    }
}

/* Nothing can start, because the peer is stopped and there is no connection to it yet. */
static void cancel_what_has_not_started(struct ring ring) {
    stop_rank(next_rank);
    photon_rid first = send_message(next_rank, slice(ring.source, 1, SMALL));
    photon_rid withdrawn[] = {
        send_message(next_rank, ring.source),
        direct_put(next_rank, ring.source, ring.next_target),
        direct_get(next_rank, ring.target, ring.next_source),
        vectored(photon_post_os_putv_direct, next_rank, &ring.source, &ring.next_target, 1),
        post_recv(next_rank, ring.target, 1),
        post_send(next_rank, ring.source, 2),
    };
    photon_rid last = send_message(next_rank, slice(ring.source, 2, SMALL));
    for (size_t i = 0; i < COUNT_OF(withdrawn); i++) {
        OK(photon_cancel(withdrawn[i], 0));
        FAILS(photon_cancel(withdrawn[i], 0));
    }
    resume_rank(next_rank);
    OK(photon_wait(first));
    OK(photon_wait(last));
}

static void check_only_the_rest_arrived(struct ring ring) {
    buffer target = new_unregistered(SMALL);
    struct photon_status_t status;
    int found;
    for (int offset = 1; offset <= 2; offset++) {
        receive_message(NULL, target);
        check_pattern(target, pattern(previous_rank, 0) + offset);
    }
    CHECK(!has_message(NULL));
    CHECK_EQ(photon_probe_ledger(previous_rank, &found, PHOTON_SEND_LEDGER, &status), PHOTON_ERROR);
    CHECK_EQ(photon_probe_ledger(previous_rank, &found, PHOTON_RECV_LEDGER, &status), PHOTON_ERROR);
    check_blank(ring.target);
}

CASE(cancel_withdraws_only_what_has_not_started, EXACTLY(2), .may_print = true) {
    struct ring ring = start_ring(MEDIUM);
    if (my_rank == 0)
        cancel_what_has_not_started(ring);
    else
        check_only_the_rest_arrived(ring);
    check_blank(ring.target);
    barrier();

    photon_rid posted = post_recv(previous_rank, ring.target, 3);
    photon_rid sent = send_message(next_rank, ring.source);
    await_offer(next_rank, PHOTON_RECV_LEDGER);
    receive_message(NULL, new_unregistered(MEDIUM));
    barrier();
    FAILS(photon_cancel(posted, 0));
    FAILS(photon_cancel(sent, PHOTON_SHUTDOWN));
    FAILS(photon_cancel(0, 0));
    serve_recv(next_rank, ring.source, 3);
    OK(photon_wait(posted));
    OK(photon_wait(sent));
    check_pattern(ring.target, pattern(previous_rank, 0));
}
