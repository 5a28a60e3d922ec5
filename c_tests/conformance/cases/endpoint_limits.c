/* What holds a sender back, and what is said when a wait lasts for the timeout. */
#include "harness/endpoints.h"

#include <malloc.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

static photonEndpoint endpoint;

/* The reports that contain `awaited`, and all that are warnings. */
static const char *awaited;
static atomic_int reports, level_of_report, warnings;

static void count_report(void *context, int level, const char *message) {
    (void)context;
    warnings += level <= PHOTON_LOG_WARN;
    if (strstr(message, awaited)) {
        level_of_report = level;
        reports++;
    }
}

/* Connecting must fit in it too. */
enum { TIMEOUT_MS = 600 };
#define REPORTING .timeout_ms = TIMEOUT_MS * settings.patience, .log = count_report

static void expect_one_report(int level) {
    CHECK_EQ(reports, 1);
    CHECK_EQ(level_of_report, level);
    CHECK_EQ(warnings, level == PHOTON_LOG_WARN);
}

static int try_send(buffer message, int timeout_ms) {
    return photon_endpoint_send(endpoint, bytes_of(message), message.size, timeout_ms);
}

/* Polls a call that must keep timing out until it is reported, and for two timeouts more. */
#define POLL_PAST_REPORT(call)                                                                     \
    for (double last = 0; !reports || seconds_now() < last + TIMEOUT_MS / 500.0; sleep_ms(1)) {    \
        last = reports && last ? last : seconds_now();                                             \
        FAILS_WITH(PHOTON_ERROR_TIMEOUT, call);                                                    \
    }

/* Collective: the client can send just `count` messages until the server reads. */
static void check_limit(size_t size, size_t count) {
    awaited = "its PHOTON_MAX_UNRECEIVED allows";
    endpoint = pair_up(OPTIONS(.receive_depth = UINT32_MAX, .max_message_size = 4 * MIB,
                               .timeout_ms = 1000 * settings.patience, .log = count_report));
    buffer message = fill(new_unregistered(size), pattern(CLIENT, 0));
    size_t before = resident_bytes();
    reports = warnings = 0;
    barrier();
    if (my_rank == CLIENT) {
        for (size_t i = 0; i < count; i++)
            send_bytes(endpoint, message);
        POLL_PAST_REPORT(try_send(message, 0));
        expect_one_report(PHOTON_LOG_WARN);
    }
    barrier();
    CHECK_AT_MOST(resident_bytes(), before + count * (size + 128) + 24 * MIB);
    for (size_t i = 0; my_rank == SERVER && i <= count; i++)
        receive_bytes(endpoint, message);
    if (my_rank == CLIENT)
        send_bytes(endpoint, message);
    check_pattern(message, pattern(CLIENT, 0));
    OK(photon_endpoint_close(endpoint));
}

CASE(any_depth_holds_only_256_mib_by_default, OWNER_CHECKS) {
    check_limit(MIB, 256);
}

CASE(receivers_setting_bounds_empty_messages_and_admits_one_that_is_longer, BETWEEN_TWO) {
    if (my_rank == SERVER)
        setenv("PHOTON_MAX_UNRECEIVED", "1M", true);
    check_limit(MIB + 1, 1);
    if (settings.scale == 1)
        check_limit(0, MIB / 128);
}

CASE(receiver_without_memory_holds_its_sender_back_and_loses_nothing, OWNER_CHECKS) {
    const size_t sizes[] = {40 * MIB, 0, 100, 70 * KIB, 3, 40 * MIB, 8};
    awaited = "for memory";
    endpoint = pair_up(my_rank == SERVER ? OPTIONS(.max_message_size = 40 * MIB, REPORTING)
                                         : OPTIONS(.max_message_size = 40 * MIB));
    buffer message = new_unregistered(40 * MIB);
    struct rlimit usual;
    CHECK_EQ(getrlimit(RLIMIT_AS, &usual), 0);
    if (my_rank == SERVER)
        spend_all_memory();
    barrier();
    for (size_t i = 0; my_rank == CLIENT && i < COUNT_OF(sizes); i++)
        send_bytes(endpoint, fill(slice(message, 0, sizes[i]), pattern(CLIENT, i)));
    if (my_rank == SERVER) {
        while (!reports)
            sleep_ms(1);
        TIMES_OUT(0, photon_endpoint_wait_disconnect(endpoint, 0));
        set_limit(RLIMIT_AS, usual.rlim_cur);
    }
    for (size_t i = 0; my_rank == SERVER && i < COUNT_OF(sizes); i++) {
        receive_bytes(endpoint, slice(message, 0, sizes[i]));
        check_pattern(slice(message, 0, sizes[i]), pattern(CLIENT, i));
    }
    OK(photon_endpoint_close(endpoint));
}

CASE(messages_that_wait_without_memory_outlast_their_sender, EXACTLY(2), .transports = "shm,tcp",
     .may_print = true) {
    enum { COUNT = 16, SIZE = 2 * KIB };
    /* Otherwise the endpoint's thread would have an arena of its own, with room to spare. */
    mallopt(M_ARENA_MAX, 1);
    endpoint = pair_up(NULL);
    buffer message = new_unregistered(SIZE);
    if (my_rank == SERVER)
        spend_all_memory();
    barrier();
    for (size_t i = 0; my_rank == CLIENT && i < COUNT; i++)
        send_bytes(endpoint, fill(message, pattern(CLIENT, i)));
    if (my_rank == CLIENT)
        return;
    await_exit_of(CLIENT);
    for (size_t i = 0; i < COUNT; i++) {
        receive_bytes(endpoint, message);
        check_pattern(message, pattern(CLIENT, i));
    }
    FAILS_WITH(PHOTON_ERROR_CLOSED, try_receive(endpoint, FOR_EVER));
}

static rlim_t usual_limit;

static void lift_memory_limit_later(int unused) {
    (void)unused;
    linger();
    set_limit(RLIMIT_AS, usual_limit);
}

CASE(sender_without_memory_waits_for_it, OWNER_CHECKS) {
    /* No arena of malloc's has room for this in reserve. */
    endpoint = pair_up(OPTIONS(.max_message_size = 70 * MIB));
    buffer message = fill(new_unregistered(70 * MIB), pattern(my_rank, 0));
    struct rlimit usual;
    CHECK_EQ(getrlimit(RLIMIT_AS, &usual), 0);
    usual_limit = usual.rlim_cur;
    if (my_rank == CLIENT) {
        allow_more_memory(32 * MIB);
        TIMES_OUT(20, try_send(message, 20));
        check_contains(photon_last_error(), "memory");
        pthread_t lifter = spawn(lift_memory_limit_later, 0);
        send_bytes(endpoint, message);
        join(lifter);
    } else {
        receive_bytes(endpoint, message);
        check_pattern(message, pattern(CLIENT, 0));
    }
}

CASE(send_that_waits_for_the_depth_is_one_warning, BETWEEN_TWO) {
    awaited = "receive_depth";
    endpoint = pair_up(my_rank == CLIENT ? OPTIONS(REPORTING) : OPTIONS(.receive_depth = 1));
    if (my_rank == CLIENT) {
        send_bytes(endpoint, NOTHING);
        while (!reports)
            TIMES_OUT(3 * TIMEOUT_MS, try_send(NOTHING, 3 * TIMEOUT_MS));
        expect_one_report(PHOTON_LOG_WARN);
    }
    barrier();
}

CASE(receive_that_waits_for_the_peers_program_is_one_note, OWNER_CHECKS) {
    awaited = "for the peer to send";
    endpoint = pair_up(OPTIONS(REPORTING));
    POLL_PAST_REPORT(try_receive(endpoint, 0));
    expect_one_report(PHOTON_LOG_INFO);
    barrier();
}

CASE(messages_that_do_not_move_are_one_warning_though_no_call_is_made, BETWEEN_TWO) {
    enum { COUNT = 16 };
    awaited = "have not moved";
    endpoint = pair_up(my_rank == CLIENT ? OPTIONS(REPORTING) : NULL);
    buffer message = new_unregistered(settings.scale > 1 ? 64 * KIB : MIB);
    barrier();
    if (my_rank == CLIENT) {
        stop_rank(SERVER);
        for (int i = 0; i < COUNT; i++)
            send_bytes(endpoint, message);
        while (!reports)
            sleep_ms(1);
        /* The peer's kernel may yet make a little room, and a later stall is reported afresh. */
        for (int before = 0; before != reports; sleep_ms(3 * TIMEOUT_MS * settings.patience))
            CHECK_AT_MOST(before = reports, 3);
        CHECK_EQ(level_of_report, PHOTON_LOG_WARN);
        resume_rank(SERVER);
    }
    for (int i = 0; my_rank == SERVER && i < COUNT; i++)
        receive_bytes(endpoint, message);
    barrier();
}

CASE(one_descriptor_is_enough_for_a_client, EXACTLY(2), .transports = "tcp") {
    uint16_t port = open_listener(NULL);
    int lowest_free = dup(STDERR_FILENO);
    close(lowest_free);
    if (my_rank == SERVER)
        set_limit(RLIMIT_NOFILE, lowest_free + 1);
    barrier();
    if (my_rank == CLIENT)
        send_bytes(endpoint = connect_to(port, NULL), NOTHING);
    else
        receive_bytes(accept_one(), NOTHING);
    barrier();
}
