/* Listening and connecting: options, secrets, strangers, and the choice of a transport. */
#include "harness/endpoints.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

#define ALONE EXACTLY(1), WITH_ENDPOINTS
#define SECRET(text) .secret = text, .secret_size = sizeof text - 1

static photonEndpoint endpoint;

static pthread_mutex_t log_lock = PTHREAD_MUTEX_INITIALIZER;
static char log_text[16 * KIB];

static void note(void *context, int level, const char *message) {
    CHECK(context == log_text);
    pthread_mutex_lock(&log_lock);
    size_t used = strlen(log_text);
    snprintf(log_text + used, sizeof log_text - used, "%d %s\n", level, message);
    pthread_mutex_unlock(&log_lock);
}

#define LOGGED .log = note, .log_context = log_text

static void await_logged(const char *part) {
    for (bool is_there = false; !is_there; sleep_ms(1)) {
        pthread_mutex_lock(&log_lock);
        is_there = strstr(log_text, part);
        pthread_mutex_unlock(&log_lock);
    }
}

static void check_refused(uint16_t port, const endpoint_options *options, const char *words) {
    FAILS(photon_connect(LOOPBACK, port, options, FOR_EVER, &endpoint));
    check_contains(photon_last_error(), words);
    CHECK(!endpoint);
}

/* A client in this very process connects, talks and leaves, all before it is accepted. */
static void check_serves(const char *host, uint16_t port, const endpoint_options *options) {
    uint64_t word = 7;
    OK(photon_connect(host, port, options, FOR_EVER, &endpoint));
    send_bytes(endpoint, BYTES_IN(word));
    OK(photon_endpoint_close(endpoint));
    OK(photon_accept(listener, FOR_EVER, &endpoint));
    OK(try_receive(endpoint, FOR_EVER));
    OK(photon_endpoint_close(endpoint));
}

CASE(port_is_picked_taken_and_given_up, ALONE) {
    photonListener second;
    uint16_t port = open_listener(NULL);
    CHECK(port > 0);
    TIMES_OUT(20, photon_accept(listener, 20, &endpoint));
    FAILS(photon_listen(LOOPBACK, port, NULL, &second));
    check_contains(photon_last_error(), "in use");
    check_serves(LOOPBACK, port, NULL);

    photonEndpoint never_accepted = connect_to(port, NULL);
    OK(photon_listener_close(listener));
    OK(photon_endpoint_wait_disconnect(never_accepted, FOR_EVER));
    OK(photon_endpoint_close(never_accepted));
    check_refused(port, NULL, "refused");

    OK(photon_listen("localhost", port, NULL, &listener));
    check_serves("localhost", port, NULL);
    OK(photon_listener_close(listener));
    setenv("PHOTON_TCP_INTERFACE", "lo", true);
    OK(photon_listen(NULL, port, NULL, &listener));
    check_serves(LOOPBACK, port, NULL);
    OK(photon_listener_close(listener));
}

static void accept_in_vain(int unused) {
    (void)unused;
    FAILS_WITH(PHOTON_ERROR_CLOSED, photon_accept(listener, FOR_EVER, &(photonEndpoint){0}));
}

CASE(closing_a_listener_ends_its_accepts, ALONE) {
    open_listener(NULL);
    pthread_t waiter = spawn(accept_in_vain, 0);
    sleep_ms(200 * settings.patience);
    OK(photon_listener_close(listener));
    join(waiter);
    FAILS(photon_listener_close(listener));
}

CASE(both_ends_prove_the_secret, ALONE) {
    uint16_t port = open_listener(OPTIONS(SECRET("open sesame"), LOGGED));
    check_refused(port, NULL, "asks for a secret");
    check_refused(port, OPTIONS(SECRET("open barley")), "its secret is not ours");
    await_logged("turned away: its secret is not ours");
    TIMES_OUT(0, photon_accept(listener, 0, &endpoint));
    check_serves(LOOPBACK, port, OPTIONS(SECRET("open sesame")));
    OK(photon_listener_close(listener));

    check_refused(open_listener(NULL), OPTIONS(SECRET("open sesame")), "cannot prove ours");
    FAILS(photon_listen(LOOPBACK, 0, OPTIONS(.secret = "no size"), &listener));
}

CASE(log_callback_gets_what_would_be_printed, ALONE) {
    uint16_t port = open_listener(OPTIONS(LOGGED));
    capture_messages();
    photonEndpoint client = connect_to(port, OPTIONS(LOGGED));
    CHECK_EQ(photon_endpoint_send(client, NULL, 1, 0), PHOTON_ERROR);
    OK(photon_endpoint_close(client));
    await_logged("the peer has closed it");
    OK(photon_listener_close(listener));
    CHECK_EQ(strlen(captured_messages()), 0);
    check_contains(log_text, "3 " LOOPBACK ":");
    check_contains(log_text, "connected over ");
    check_contains(log_text, "1 photon_endpoint_send: the message must not be NULL");
}

CASE(options_of_a_later_release_work_unless_they_use_what_is_new, ALONE) {
    struct {
        endpoint_options known;
        uint64_t new_member;
    } later = {.known = {.size = sizeof later, SECRET("key")}};
    /* With a size of 0, the secret still counts. */
    uint16_t port = open_listener(&(endpoint_options){SECRET("key")});
    check_serves(LOOPBACK, port, &later.known);
    later.new_member = 1;
    check_refused(port, &later.known, "a member that this release lacks");
    check_refused(port, &(endpoint_options){.size = 4}, "the options' size");
    check_refused(port, OPTIONS(.max_reads = 256), "max_reads");
}

/* It reads until the other end hangs up. */
static void await_hang_up(int caller) {
    while (read(caller, (char[256]){0}, 256) > 0) {
    }
    close(caller);
}

CASE(junk_silence_and_other_versions_are_turned_away, ALONE) {
    uint16_t port = open_listener(OPTIONS(.timeout_ms = 1000 * settings.patience, LOGGED));
    int silent = call_plainly(port), junk = call_plainly(port), later = call_plainly(port);
    CHECK_EQ(write(junk, "GET / HTTP/1.1\r\n", 16), 16);
    CHECK_EQ(write(later, "photon\0e\x63\0\1\0", 12), 12);
    await_hang_up(junk), await_hang_up(later);
    await_logged("it speaks version 99.1");
    check_serves(LOOPBACK, port, NULL);
    await_hang_up(silent);
    TIMES_OUT(0, photon_accept(listener, 0, &endpoint));
}

CASE(crowd_of_silent_callers_keeps_no_client_out, EXACTLY(2), WITH_ENDPOINTS) {
    uint16_t port = open_listener(NULL);
    if (my_rank == CLIENT) {
        for (int i = 0; i < 200; i++)
            call_plainly(port);
        /* Sooner than the first of them would run out of time. */
        OK(photon_connect(LOOPBACK, port, NULL, 5000 + 1000 * settings.patience, &endpoint));
    }
    barrier();
    if (my_rank == SERVER)
        CHECK_AT_MOST(count_descriptors(), 128 + 40);
    barrier();
}

static int impostor;

static void answer_as_a_later_release(int unused) {
    (void)unused;
    int caller = accept(impostor, NULL, NULL);
    CHECK_EQ(write(caller, "photon\0e\x63\0\1\0", 12), 12);
    await_hang_up(caller);
}

CASE(server_of_another_version_is_named_and_a_silent_one_times_out, ALONE) {
    uint16_t port;
    impostor = listen_plainly(&port);
    pthread_t answerer = spawn(answer_as_a_later_release, 0);
    check_refused(port, NULL, "it speaks version 99.1");
    join(answerer);
    TIMES_OUT(100, photon_connect(LOOPBACK, port, NULL, 100, &endpoint));
}

CASE(listener_without_descriptors_waits_quietly_and_recovers, EXACTLY(2), WITH_ENDPOINTS) {
    uint16_t port = open_listener(OPTIONS(LOGGED));
    if (my_rank == SERVER)
        set_limit(RLIMIT_NOFILE, 3);
    barrier();
    if (my_rank == CLIENT) {
        endpoint = connect_to(port, NULL);
    } else {
        await_logged("ulimit -n");
        double before = cpu_seconds();
        sleep_ms(300);
        CHECK(cpu_seconds() - before < 0.05 * settings.patience);
        set_limit(RLIMIT_NOFILE, 1024);
        endpoint = accept_one();
    }
    barrier();
}

/* Collective: connects with these values of PHOTON_TRANSPORT, and gives the client's result. */
static const char *transport_between(const char *servers, const char *clients) {
    const char *name = "";
    setenv("PHOTON_TRANSPORT", my_rank == SERVER ? servers : clients, true);
    uint16_t port = open_listener(NULL);
    if (my_rank == CLIENT && photon_connect(LOOPBACK, port, NULL, FOR_EVER, &endpoint) == PHOTON_OK)
        OK(photon_endpoint_transport(endpoint, &name));
    else if (my_rank == CLIENT)
        name = photon_last_error();
    barrier();
    return name;
}

static void check_choice(const char *servers, const char *clients, const char *expected) {
    const char *got = transport_between(servers, clients);
    if (my_rank == CLIENT)
        check_contains(got, expected);
}

CASE(verbs_is_chosen_only_where_both_ends_have_it, EXACTLY(2), .transports = "verbs",
     .may_print = true) {
    check_choice("", "", "shm");
    check_choice("verbs,tcp", "", "verbs");
    check_choice("shm", "verbs,tcp", "verbs");
    check_choice("tcp", "", "tcp");
    check_choice("verbs,tcp", "shm,tcp", "tcp");
    check_choice("tcp", "verbs", "allows at both ends");
    /* The server has a device, and finds it useless only when it tries. */
    if (my_rank == SERVER)
        setenv("PHOTON_VERBS_GID_INDEX", "200", true);
    check_choice("verbs,tcp", "", "tcp");
    if (my_rank == CLIENT)
        setenv("PHOTON_VERBS_DEVICE", "none", true);
    check_choice("verbs,tcp", "", "tcp");
    check_choice("", "verbs", "cannot use verbs");
}
