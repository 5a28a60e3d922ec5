/* Messages between a client and a server, and the end of their connection. */
#include "harness/endpoints.h"

#include <net/if.h>
#include <sched.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

static photonEndpoint endpoint;
static window still_lent;

CASE(boundaries_and_order_are_kept_both_ways, BETWEEN_TWO) {
    const size_t sizes[] = {0, 1, 0, 8, 1984, 2049, 16384, 16385, 32768, scaled(MIB), 3};
    endpoint = pair_up(NULL);
    buffer out = new_unregistered(MIB), in = new_unregistered(MIB);
    for (size_t round = 0; round < 4; round++) {
        for (size_t i = 0; i < COUNT_OF(sizes); i++)
            send_bytes(endpoint, fill(slice(out, 0, sizes[i]), pattern(my_rank, round + i)));
        for (size_t i = 0; i < COUNT_OF(sizes); i++) {
            uint64_t size;
            OK(photon_endpoint_recv(endpoint, bytes_of(in), in.size, &size, FOR_EVER));
            CHECK_EQ(size, sizes[i]);
            check_pattern(slice(in, 0, size), pattern(next_rank, round + i));
        }
    }
    CHECK(!photon_initialized());
    OK(photon_endpoint_close(endpoint));
}

CASE(slow_reader_holds_back_its_sender, BETWEEN_TWO) {
    enum { DEPTH = 5 };
    endpoint = pair_up(OPTIONS(.receive_depth = my_rank == SERVER ? DEPTH : 1, .send_depth = 2));
    for (size_t step = 0, sent = 0; step < 2 * DEPTH; step++) {
        for (; my_rank == CLIENT && sent < DEPTH + step; sent++)
            send_bytes(endpoint, BYTES_IN(sent));
        if (my_rank == CLIENT)
            TIMES_OUT(10, photon_endpoint_send(endpoint, "never seen", 10, 10));
        barrier();
        size_t received;
        if (my_rank == SERVER) {
            receive_bytes(endpoint, BYTES_IN(received));
            CHECK_EQ(received, step);
        }
    }
    barrier();
    OK(photon_endpoint_close(endpoint));
}

CASE(memory_stays_bounded_while_nobody_reads, BETWEEN_TWO) {
    endpoint = pair_up(OPTIONS(.receive_depth = 4));
    buffer message = fill(new_unregistered(MIB), pattern(CLIENT, 0));
    size_t before = resident_bytes();
    barrier();
    for (int i = 0; my_rank == CLIENT && i < 100; i++)
        photon_endpoint_send(endpoint, bytes_of(message), message.size, 2);
    barrier();
    CHECK_AT_MOST(resident_bytes(), before + 8 * MIB);
    OK(photon_endpoint_close(endpoint));
}

CASE(small_buffer_is_an_error_that_gives_the_size_and_keeps_the_message, BETWEEN_TWO) {
    endpoint = pair_up(NULL);
    buffer in = new_unregistered(100);
    send_bytes(endpoint, fill(new_unregistered(100), pattern(my_rank, 0)));
    uint64_t size;
    FAILS(photon_endpoint_recv(endpoint, NULL, 0, &size, FOR_EVER));
    CHECK_EQ(size, 100);
    FAILS(photon_endpoint_recv(endpoint, bytes_of(in), 99, &size, FOR_EVER));
    check_contains(photon_last_error(), "has 100 bytes");
    check_blank(in);
    receive_bytes(endpoint, in);
    check_pattern(in, pattern(next_rank, 0));
    OK(photon_endpoint_close(endpoint));
}

CASE(lower_limit_on_messages_holds_for_both, BETWEEN_TWO) {
    endpoint = pair_up(OPTIONS(.max_message_size = my_rank == SERVER ? 1000 : 2000));
    buffer bytes = new_unregistered(1001);
    uint64_t limit;
    OK(photon_endpoint_max_message_size(endpoint, &limit));
    CHECK_EQ(limit, 1000);
    FAILS(photon_endpoint_send(endpoint, bytes_of(bytes), 1001, FOR_EVER));
    check_contains(photon_last_error(), "limit of 1000");
    send_bytes(endpoint, slice(bytes, 0, 1000));
    receive_bytes(endpoint, slice(bytes, 0, 1000));
    OK(photon_endpoint_close(endpoint));
}

static void check_last_words_of(int leaver) {
    enum { COUNT = 16 };
    endpoint = pair_up(NULL);
    buffer message = new_unregistered(scaled(MIB));
    /* This is never read, which must cost the other direction nothing. */
    if (my_rank != leaver)
        send_bytes(endpoint, message);
    barrier();
    for (size_t i = 0; my_rank == leaver && i < COUNT; i++)
        send_bytes(endpoint, fill(message, pattern(leaver, i)));
    if (my_rank == leaver)
        OK(photon_endpoint_close(endpoint));
    barrier();
    if (my_rank == leaver)
        return;
    OK(photon_endpoint_wait_disconnect(endpoint, FOR_EVER));
    FAILS_WITH(PHOTON_ERROR_CLOSED, photon_endpoint_send(endpoint, "", 1, FOR_EVER));
    for (size_t i = 0; i < COUNT; i++) {
        receive_bytes(endpoint, message);
        check_pattern(message, pattern(leaver, i));
    }
    FAILS_WITH(PHOTON_ERROR_CLOSED, try_receive(endpoint, FOR_EVER));
    check_contains(photon_last_error(), "the peer has closed it");
    OK(photon_endpoint_close(endpoint));
}

CASE(what_was_sent_before_a_close_is_received_first, BETWEEN_TWO) {
    check_last_words_of(CLIENT);
    check_last_words_of(SERVER);
}

CASE(waits_time_out_and_use_no_processor, BETWEEN_TWO) {
    endpoint = pair_up(NULL);
    TIMES_OUT(0, try_receive(endpoint, 0));
    double before = cpu_seconds();
    TIMES_OUT(150, try_receive(endpoint, 150));
    TIMES_OUT(50, photon_endpoint_wait_disconnect(endpoint, 50));
    sleep_ms(150);
    CHECK(cpu_seconds() - before < 0.05 * settings.patience);
    barrier();
    OK(photon_endpoint_close(endpoint));
}

CASE(killed_peer_is_noticed_within_a_second, BETWEEN_TWO) {
    endpoint = pair_up(NULL);
    barrier();
    if (my_rank == CLIENT) {
        linger();
        kill_rank(CLIENT);
    }
    FAILS_WITH(PHOTON_ERROR_CLOSED, try_receive(endpoint, FOR_EVER));
    CHECK(seconds_now() - time_of_killing(CLIENT) < 1.0 * settings.patience);
    check_contains(photon_last_error(), "died");
    OK(photon_endpoint_close(endpoint));
}

/* Collective: the client stops, and the server sends more than the sockets can hold. */
static buffer send_to_a_stopped_peer(void) {
    endpoint = pair_up(OPTIONS(.timeout_ms = 1000 * settings.patience));
    buffer message = new_unregistered(MIB);
    still_lent = lend(endpoint, message, PHOTON_WINDOW_READ);
    barrier();
    if (my_rank == SERVER)
        stop_rank(CLIENT);
    for (size_t i = 0; my_rank == SERVER && i < 16; i++)
        send_bytes(endpoint, fill(message, pattern(SERVER, i)));
    return message;
}

CASE(stopped_peer_is_not_dead, BETWEEN_TWO) {
    buffer message = send_to_a_stopped_peer();
    if (my_rank == SERVER) {
        TIMES_OUT(2500, photon_endpoint_wait_disconnect(endpoint, 2500));
        resume_rank(CLIENT);
    }
    for (size_t i = 0; my_rank == CLIENT && i < 16; i++) {
        receive_bytes(endpoint, message);
        check_pattern(message, pattern(SERVER, i));
    }
    barrier();
    OK(photon_endpoint_close(endpoint));
}

static void take_window_back(int unused) {
    (void)unused;
    FAILS_WITH(PHOTON_ERROR_CLOSED, try_receive(endpoint, FOR_EVER));
    OK(photon_window_deregister(endpoint, &still_lent));
}

CASE(close_that_cannot_deliver_says_so_and_windows_can_be_revoked_meanwhile, BETWEEN_TWO) {
    send_to_a_stopped_peer();
    if (my_rank == SERVER) {
        pthread_t worker = spawn(take_window_back, 0);
        TIMES_OUT(1000, photon_endpoint_close(endpoint));
        join(worker);
        resume_rank(CLIENT);
    }
    barrier();
}

static void set_loopback(bool is_up) {
    struct ifreq request = {.ifr_name = "lo", .ifr_flags = is_up ? IFF_UP : 0};
    CHECK_EQ(ioctl(socket(AF_INET, SOCK_DGRAM, 0), SIOCSIFFLAGS, &request), 0);
}

CASE(silent_host_is_given_up_after_the_timeout, EXACTLY(1), .transports = "tcp",
     .may_print = true) {
    enter_namespaces(CLONE_NEWNET);
    set_loopback(true);
    photonEndpoint idle =
        connect_to(open_listener(OPTIONS(.timeout_ms = 1000)), OPTIONS(.timeout_ms = 1000));
    endpoint = accept_one();
    set_loopback(false);
    send_bytes(endpoint, NOTHING);
    FAILS_WITH(PHOTON_ERROR_CLOSED, try_receive(endpoint, 4000));
    check_contains(photon_last_error(), "stopped answering");
    FAILS_WITH(PHOTON_ERROR_CLOSED, try_receive(idle, 4000));
}

static void wait_in_vain(int is_for_the_end) {
    FAILS_WITH(PHOTON_ERROR_CLOSED, is_for_the_end
                                        ? photon_endpoint_wait_disconnect(endpoint, FOR_EVER)
                                        : try_receive(endpoint, FOR_EVER));
}

CASE(close_ends_the_waits_of_other_threads_and_leaves_nothing, BETWEEN_TWO) {
    OK(photon_endpoint_close(pair_up(NULL)));
    int descriptors = count_descriptors();
    endpoint = pair_up(NULL);
    if (my_rank == SERVER) {
        pthread_t waiters[] = {spawn(wait_in_vain, 0), spawn(wait_in_vain, 1)};
        sleep_ms(200 * settings.patience);
        OK(photon_endpoint_close(endpoint));
        join(waiters[0]), join(waiters[1]);
    } else {
        OK(photon_endpoint_wait_disconnect(endpoint, FOR_EVER));
        OK(photon_endpoint_close(endpoint));
    }
    FAILS(photon_endpoint_close(endpoint));
    CHECK_EQ(count_descriptors(), descriptors);
    while (count_threads() > 1)
        sleep_ms(1);
}

enum { TALKERS = 3 };
static atomic_size_t total_heard;

/* The first threads talk and the others listen. Each listener sees each talker's count rise. */
static void talk_or_listen(int thread) {
    size_t latest[TALKERS] = {0};
    for (size_t i = 1; i <= scaled(5000); i++) {
        size_t message[] = {thread, i};
        if (thread < TALKERS) {
            send_bytes(endpoint, BYTES_IN(message));
        } else {
            receive_bytes(endpoint, BYTES_IN(message));
            CHECK(message[1] > latest[message[0]]);
            total_heard += latest[message[0]] = message[1];
        }
    }
}

CASE(threads_share_an_endpoint, BETWEEN_TWO) {
    endpoint = pair_up(OPTIONS(.receive_depth = 3));
    run_threads(talk_or_listen, 2 * TALKERS);
    CHECK_EQ(total_heard, TALKERS * scaled(5000) * (scaled(5000) + 1) / 2);
    OK(photon_endpoint_close(endpoint));
}

static void greet_each_other(void) {
    int word = my_rank;
    send_bytes(endpoint, BYTES_IN(word));
    receive_bytes(endpoint, BYTES_IN(word));
    CHECK_EQ(word, next_rank);
}

CASE(endpoint_works_before_beside_and_after_a_job, BETWEEN_TWO) {
    endpoint = pair_up(NULL);
    struct ring ring = start_ring(MEDIUM);
    greet_each_other();
    check_put_round(ring);
    OK(photon_endpoint_close(endpoint));
    endpoint = pair_up(NULL);
    check_get_round(ring);
    finish();
    greet_each_other();
    OK(photon_endpoint_close(endpoint));
}

static void listen_for_a_while(int unused) {
    (void)unused;
    photonListener own;
    OK(photon_listen(LOOPBACK, 0, NULL, &own));
    TIMES_OUT(5, photon_accept(own, 5, &(photonEndpoint){0}));
    OK(photon_listener_close(own));
}

static void listen_on_many_threads(int count) {
    run_threads(listen_for_a_while, count);
}

static void accept_in_vain(int unused) {
    (void)unused;
    CHECK(photon_accept(listener, FOR_EVER, &(photonEndpoint){0}) != PHOTON_OK);
}

CASE(forked_child_makes_its_own_while_the_parent_waits, EXACTLY(1), WITH_ENDPOINTS) {
    open_listener(NULL);
    pthread_t waiter = spawn(accept_in_vain, 0);
    linger();
    for (size_t i = 0; i < scaled(40); i++)
        play_rank_in_child(listen_on_many_threads, 8);
    OK(photon_listener_close(listener));
    join(waiter);
}

CASE(forked_child_has_no_endpoint_and_harms_none, BETWEEN_TWO) {
    endpoint = pair_up(NULL);
    pid_t child = fork();
    if (child == 0)
        _exit(photon_endpoint_close(endpoint));
    int status;
    CHECK(waitpid(child, &status, 0) == child && WEXITSTATUS(status) == PHOTON_ERROR);
    greet_each_other();
    OK(photon_endpoint_close(endpoint));
}
