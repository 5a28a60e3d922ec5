/* The bound on the bytes that one peer can make a rank hold. */
#include "harness/harness.h"

#include <malloc.h>
#include <stdlib.h>
#include <sys/resource.h>

enum { SENDER = 0, RECEIVER = 1 };

#define LIMIT (4 * MIB)
#define LIMIT_AS_TEXT "4M"
#define DEFAULT_LIMIT ""

static buffer receivers_word;

static void start_with_limit(const char *limit, struct photon_config_t config) {
    setenv("PHOTON_MAX_UNRECEIVED", limit, true);
    start_with(config);
    receivers_word = buffer_of(RECEIVER, new_registered(sizeof(uint64_t)));
}

/* Gives how many of the requests completed before the rest were held back. */
static size_t await_standstill(const photon_rid *requests, size_t count) {
    size_t done = 0;
    for (size_t before = SIZE_MAX; done != before;) {
        before = done;
        /* Each atomic is a round trip, in which any room that was asked for comes back. */
        for (int trip = 0; trip < 4; trip++) {
            fetch_add(RECEIVER, receivers_word, 0);
            while (done < count && is_done(requests[done]))
                done++;
        }
    }
    return done;
}

/* Collective. `relieve` runs on the receiver before it takes the messages. */
static size_t send_until_held_back(size_t size, size_t count, void (*relieve)(void)) {
    buffer data = fill(new_unregistered(size + count), pattern(SENDER, 0));
    buffer target = new_unregistered(size);
    photon_rid *requests = calloc(count, sizeof *requests);
    size_t done = 0;
    barrier();
    for (size_t i = 0; i < count && my_rank == SENDER; i++)
        requests[i] = send_message(RECEIVER, slice(data, i, size));
    if (my_rank == SENDER)
        done = await_standstill(requests, count);
    barrier();
    if (my_rank == RECEIVER) {
        relieve();
        for (size_t i = 0; i < count; i++) {
            receive_message(NULL, target);
            check_pattern(target, pattern(SENDER, 0) + i);
        }
    }
    for (size_t i = done; i < count && my_rank == SENDER; i++)
        await_done(requests[i]);
    free(requests);
    return done;
}

static void do_nothing(void) {
}

CASE(sends_wait_at_the_limit_and_all_arrive, EXACTLY(2)) {
    const size_t sizes[] = {2 * KIB, 100 * KIB, MIB, 5 * MIB};
    start_with_limit(LIMIT_AS_TEXT, default_config());
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        size_t done = send_until_held_back(sizes[i], 2 + 3 * LIMIT / 2 / sizes[i], do_nothing);
        if (my_rank == SENDER) {
            CHECK(done > 0);
            CHECK_AT_MOST(done * sizes[i], LIMIT + sizes[i]);
        }
    }
}

static size_t resident_at_first;

static void check_default_limit(void) {
    CHECK_AT_MOST(resident_bytes() - resident_at_first, (256 + 2 * 4) * MIB);
}

CASE(the_default_limit_is_256_mib, EXACTLY(2), .transports = "shm,tcp") {
    start_with_limit(DEFAULT_LIMIT, default_config());
    resident_at_first = resident_bytes();
    size_t done = send_until_held_back(2 * MIB, scaled(140), check_default_limit);
    if (my_rank == SENDER)
        CHECK(done >= scaled(110));
}

CASE(messages_that_are_held_back_delay_nothing_else, EXACTLY(2)) {
    enum { COUNT = 12 };
    start_with_limit(LIMIT_AS_TEXT, default_config());
    struct ring ring = new_ring(LARGE);
    buffer message = new_unregistered(LARGE);
    photon_rid requests[COUNT];
    for (size_t i = 0; i < COUNT; i++)
        requests[i] = send_message(next_rank, ring.source);
    check_traffic_on(ring);
    OK(try_barrier(WORLD));
    OK(photon_flush(next_rank));
    CHECK(!is_done(requests[COUNT - 1]));
    barrier();
    for (size_t i = 0; i < COUNT; i++)
        receive_message(NULL, message);
    for (size_t i = 0; i < COUNT; i++)
        await_done(requests[i]);
}

CASE(long_ids_and_eager_sends_count_too, EXACTLY(2), .transports = "shm,tcp") {
    const size_t size = 8 * KIB, count = 4 * LIMIT / size;
    struct photon_config_t config = default_config();
    config.cap.max_cid_size = config.cap.small_msg_size = size;
    start_with_limit(LIMIT_AS_TEXT, config);
    struct ring ring = new_ring(size);
    check_put_round(ring);
    const size_t before = resident_bytes();
    barrier();
    for (size_t i = 0; i < count && my_rank == SENDER; i++) {
        OK(photon_put_with_completion(RECEIVER, 0, NULL, NULL, by_value(0), by_pointer(ring.source),
                                      NO_LCE));
        post_send(RECEIVER, ring.source, 1);
    }
    for (int trip = 0; trip < 50; trip++)
        OK(try_barrier(WORLD));
    if (my_rank == RECEIVER)
        CHECK_AT_MOST(resident_bytes(), before + 2 * LIMIT);
    for (size_t i = 0; i < count && my_rank == RECEIVER; i++) {
        CHECK_EQ(await_event(LEDGER).id.size, size);
        serve_send(SENDER, ring.target, 1);
    }
    for (size_t i = 0; i < count && my_rank == SENDER; i++) {
        int peer;
        photon_rid request;
        OK(photon_wait_any_ledger(&peer, &request));
    }
}

CASE(message_that_is_held_back_can_be_cancelled, EXACTLY(2)) {
    start_with_limit(LIMIT_AS_TEXT, default_config());
    buffer data = new_unregistered(LIMIT);
    if (my_rank == SENDER) {
        await_done(send_message(RECEIVER, data));
        photon_rid requests[] = {send_message(RECEIVER, data), 0};
        CHECK_EQ(await_standstill(requests, 1), 0);
        requests[1] = send_message(RECEIVER, slice(data, 0, LARGE));
        OK(photon_cancel(requests[0], 0));
        barrier();
        await_done(requests[1]);
        return;
    }
    barrier();
    receive_message(NULL, data);
    receive_message(NULL, slice(data, 0, LARGE));
}

CASE(warning_names_the_setting, EXACTLY(2), .may_print = true) {
    int timeout_ms = shorten_timeout();
    start_with_limit(LIMIT_AS_TEXT, default_config());
    buffer data = new_unregistered(LIMIT);
    if (my_rank == RECEIVER) {
        barrier();
        receive_message(NULL, data);
        receive_message(NULL, data);
        return;
    }
    await_done(send_message(RECEIVER, data));
    capture_messages();
    photon_rid request = send_message(RECEIVER, data);
    sleep_ms(2 * timeout_ms);
    check_contains(captured_messages(), "PHOTON_MAX_UNRECEIVED");
    barrier();
    await_done(request);
}

static void allow_any_memory(void) {
    OK(photon_peer_status(SENDER));
    set_limit(RLIMIT_AS, RLIM_INFINITY);
}

CASE(sends_wait_while_the_receiver_is_short_of_memory, EXACTLY(2), .transports = "shm,tcp") {
    const size_t sizes[] = {KIB, 3 * MIB};
    /* A thread's own arena would have 64 MiB set aside. */
    mallopt(M_ARENA_MAX, 1);
    start_with_limit(DEFAULT_LIMIT, default_config());
    check_transport_to(next_rank);
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        const size_t count = 60 * MIB / sizes[i];
        if (my_rank == RECEIVER) {
            malloc_trim(0);
            allow_more_memory(16 * MIB);
        }
        size_t done = send_until_held_back(sizes[i], count, allow_any_memory);
        CHECK(done < count);
    }
}
