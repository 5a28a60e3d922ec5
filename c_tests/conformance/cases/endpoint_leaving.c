/* What was sent arrives through a close or an exit, or else the loss is reported. */
#include "harness/endpoints.h"

#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#define SILENT_PAIR EXACTLY(2)

/* The default receive depth. Of 1 MiB each, they are more than the sockets or an adapter hold. */
enum { COUNT = 16 };

static photonEndpoint endpoint;
static buffer message;

static void make_message(void) {
    message = new_pages(settings.scale > 1 ? 64 * KIB : MIB);
}

static void connect_pair(const endpoint_options *options) {
    endpoint = pair_up(options);
    make_message();
}

static void send_all(void) {
    for (size_t i = 0; i < COUNT; i++)
        send_bytes(endpoint, fill(message, pattern(CLIENT, i)));
}

/* Gives how many there were before the end. */
static size_t receive_all(void) {
    for (uint64_t size, count = 0;; count++) {
        int result = photon_endpoint_recv(endpoint, bytes_of(message), message.size, &size, -1);
        if (result == PHOTON_ERROR_CLOSED)
            return count;
        OK(result);
        check_pattern(message, pattern(CLIENT, count));
    }
}

static void expect_all_and_a_farewell(void) {
    CHECK_EQ(receive_all(), COUNT);
    check_contains(photon_last_error(), "the peer has closed it");
}

static void resume_server_later(int unused) {
    (void)unused;
    sleep_ms(200 * settings.patience);
    resume_rank(SERVER);
}

/* Collective: the server is stopped, and runs again a moment after the client has sent. */
static void send_to_a_pausing_server(void) {
    barrier();
    if (my_rank == SERVER)
        return;
    stop_rank(SERVER);
    send_all();
    pthread_detach(spawn(resume_server_later, 0));
}

CASE(exit_delivers_to_a_stopped_peer_whose_own_messages_are_unread, SILENT_PAIR) {
    connect_pair(NULL);
    if (my_rank == SERVER)
        send_all();
    send_to_a_pausing_server();
    if (my_rank == SERVER)
        expect_all_and_a_farewell();
}

CASE(forked_child_that_exits_neither_sends_nor_ends_anything, SILENT_PAIR) {
    connect_pair(NULL);
    send_to_a_pausing_server();
    if (my_rank == SERVER) {
        expect_all_and_a_farewell();
        return;
    }
    pid_t child = fork();
    if (child == 0)
        exit(EXIT_SUCCESS);
    int status;
    CHECK(waitpid(child, &status, 0) == child && status == 0);
}

static void exit_from_handler(int unused) {
    (void)unused;
    exit_now();
}

static pthread_t main_thread;

static bool is_asleep(pid_t thread) {
    char path[64];
    snprintf(path, sizeof path, "/proc/self/task/%d/syscall", (int)thread);
    return atoi(read_file(path)) == SYS_futex;
}

static void interrupt_main_thread(int unused) {
    /* The wait wakes once more when the sockets have filled. */
    for (int sightings = 0; sightings < 50; sleep_ms(1))
        sightings = is_asleep(getpid()) ? sightings + 1 : 0;
    CHECK_EQ(pthread_kill(main_thread, SIGUSR1), 0);
    resume_server_later(unused);
}

CASE(exit_from_a_signal_handler_during_a_wait_delivers, SILENT_PAIR) {
    connect_pair(NULL);
    barrier();
    if (my_rank == SERVER) {
        expect_all_and_a_farewell();
        return;
    }
    stop_rank(SERVER);
    send_all();
    main_thread = pthread_self();
    signal(SIGUSR1, exit_from_handler);
    spawn(interrupt_main_thread, 0);
    try_receive(endpoint, FOR_EVER);
    fail("the wait has ended");
}

enum { SENDERS = 3 };

/* It outlives the child that exits. */
static struct {
    atomic_size_t sent[SENDERS];
    uint8_t lent[SMALL], read[SMALL];
} *shared;
static uint16_t port;

static void share_with_children(void) {
    shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    CHECK(shared != MAP_FAILED);
}

/* These take any failure to be fatal, as programs do. */
static void send_for_ever(int sender) {
    size_t *words = calloc(1, message.size);
    for (words[0] = sender;; shared->sent[sender] = ++words[1])
        send_bytes(endpoint, buffer_at(words, message.size));
}

static void receive_for_ever(int unused) {
    (void)unused;
    OK(try_receive(endpoint, FOR_EVER));
}

static void exit_among_busy_threads(int unused) {
    endpoint = connect_to(port, NULL);
    barrier();
    stop_rank(SERVER);
    spawn(receive_for_ever, unused);
    for (int sender = 0; sender < SENDERS; sender++)
        spawn(send_for_ever, sender);
    while (shared->sent[0] + shared->sent[1] + shared->sent[2] < COUNT)
        sleep_ms(1);
    spawn(resume_server_later, unused);
    exit(EXIT_SUCCESS);
}

CASE(exit_stops_other_threads_quietly_and_delivers_what_they_sent, SILENT_PAIR) {
    size_t sent[SENDERS] = {0}, received[SENDERS] = {0}, all[2][SENDERS];
    make_message();
    port = open_listener(NULL);
    if (my_rank == CLIENT) {
        share_with_children();
        play_rank_in_child(exit_among_busy_threads, 0);
        for (int sender = 0; sender < SENDERS; sender++)
            sent[sender] = shared->sent[sender];
    } else {
        endpoint = accept_one();
        barrier();
        size_t *words = (size_t *)bytes_of(message);
        for (uint64_t size; !photon_endpoint_recv(endpoint, words, message.size, &size, FOR_EVER);)
            CHECK_EQ(words[1], received[words[0]]++);
    }
    allgather(sent, all, sizeof sent);
    for (int sender = 0; my_rank == SERVER && sender < SENDERS; sender++)
        CHECK_AT_MOST(all[CLIENT][sender], received[sender]);
}

/* Checks a report of loss, and gives the number of messages in it. */
static size_t messages_left_in(const char *report) {
    char peer[32];
    size_t count, bytes;
    snprintf(peer, sizeof peer, "for " LOOPBACK ":%d ", port);
    check_contains(report, peer);
    CHECK_EQ(sscanf(strstr(report, "up to "), "up to %zu messages (%zu bytes)", &count, &bytes), 2);
    CHECK_EQ(bytes, count * message.size);
    return count;
}

static void send_and_leave(int by_exit) {
    endpoint = connect_to(port, OPTIONS(.timeout_ms = 500 * settings.patience));
    barrier();
    stop_rank(SERVER);
    send_all();
    if (by_exit)
        exit(EXIT_SUCCESS);
    TIMES_OUT(500, photon_endpoint_close(endpoint));
}

static void check_loss_is_reported(bool by_exit) {
    size_t left = 0, all[2];
    make_message();
    port = open_listener(NULL);
    if (my_rank == SERVER) {
        endpoint = accept_one();
        barrier();
    } else {
        capture_messages();
        if (by_exit)
            play_rank_in_child(send_and_leave, true);
        else
            send_and_leave(false);
        const char *printed = captured_messages();
        CHECK_EQ(count_lines(printed), 1);
        left = messages_left_in(by_exit ? printed : photon_last_error());
        resume_rank(SERVER);
    }
    allgather(&left, all, sizeof left);
    if (my_rank == SERVER)
        CHECK_AT_MOST(COUNT, receive_all() + all[CLIENT]);
}

CASE(close_says_how_much_was_left_for_whom, BETWEEN_TWO) {
    check_loss_is_reported(false);
}

CASE(exit_prints_how_much_was_left_for_whom, BETWEEN_TWO) {
    check_loss_is_reported(true);
}

CASE(close_reports_what_an_earlier_time_out_has_lost, OWNER_CHECKS) {
    port = open_listener(NULL);
    message = new_unregistered(MIB);
    const int timeout = 600 * settings.patience;
    endpoint = my_rank == SERVER ? accept_one() : connect_to(port, OPTIONS(.timeout_ms = timeout));
    barrier();
    if (my_rank == CLIENT) {
        stop_rank(SERVER);
        send_all();
        TIMES_OUT(timeout, try_read(endpoint, slice(message, 0, 1), (window){.length = 1}, 0));
        FAILS_WITH(PHOTON_ERROR_TIMEOUT, photon_endpoint_close(endpoint));
        CHECK(messages_left_in(photon_last_error()) > 0);
        resume_rank(SERVER);
    }
    barrier();
}

/* Passes bytes on at a pace that makes the client's messages take several time-outs. */
static void relay_slowly(int door) {
    static char bytes[64 * KIB];
    struct pollfd ends[] = {{accept(door, NULL, NULL), POLLIN, 0}, {call_plainly(port), POLLIN, 0}};
    for (; poll(ends, 2, -1) > 0; sleep_ms(10 * settings.patience)) {
        for (int from = 0; from < 2; from++) {
            ssize_t size = ends[from].revents ? read(ends[from].fd, bytes, sizeof bytes) : 0;
            if (ends[from].revents && size <= 0)
                ends[from].fd = -1;
            else if (size > 0)
                send(ends[!from].fd, bytes, size, MSG_NOSIGNAL);
        }
    }
}

CASE(slow_path_is_waited_for_as_long_as_it_moves, EXACTLY(1), .transports = "tcp") {
    uint16_t relay_port;
    port = open_listener(OPTIONS(.receive_depth = 2 * COUNT + 1));
    int door = listen_plainly(&relay_port);
    CHECK_EQ(setsockopt(door, SOL_SOCKET, SO_RCVBUF, &(int){128 * KIB}, sizeof(int)), 0);
    spawn(relay_slowly, door);
    endpoint = connect_to(relay_port, OPTIONS(.timeout_ms = 700 * settings.patience));
    photonEndpoint far = accept_one();
    message = new_unregistered(400 * KIB);
    window lent = lend(far, new_unregistered(SMALL), BOTH_RIGHTS);
    send_all();
    OK(try_write(endpoint, new_unregistered(SMALL), lent, 0));
    send_all();
    OK(photon_endpoint_close(endpoint));
    for (size_t i = 0; i < 2 * COUNT; i++) {
        receive_bytes(far, message);
        check_pattern(message, pattern(CLIENT, i % COUNT));
    }
}

static window theirs;

static void read_in_vain(int unused) {
    (void)unused;
    FAILS_WITH(PHOTON_ERROR_CLOSED, try_read(endpoint, BYTES_IN(shared->read), theirs, 0));
}

static void resume_server_once_closing(int unused) {
    (void)unused;
    FAILS_WITH(PHOTON_ERROR_CLOSED, photon_endpoint_wait_disconnect(endpoint, FOR_EVER));
    FAILS_WITH(PHOTON_ERROR_CLOSED, try_receive(endpoint, 0));
    FAILS_WITH(PHOTON_ERROR_CLOSED, photon_endpoint_send(endpoint, "", 1, 0));
    resume_rank(SERVER);
}

CASE(nothing_is_taken_or_written_once_a_close_has_begun, OWNER_CHECKS) {
    connect_pair(OPTIONS(.receive_depth = COUNT + 1));
    share_with_children();
    buffer source = fill(new_unregistered(SMALL), pattern(SERVER, 0));
    buffer own = my_rank == SERVER ? source : BYTES_IN(shared->lent);
    if (my_rank == SERVER)
        send_window(endpoint, lend(endpoint, own, BOTH_RIGHTS));
    send_window(endpoint, lend(endpoint, own, BOTH_RIGHTS));
    theirs = receive_window(endpoint);
    barrier();
    if (my_rank == SERVER) {
        raise(SIGSTOP);
        CHECK(try_write(endpoint, source, theirs, 0) != PHOTON_OK);
        expect_all_and_a_farewell();
        return;
    }
    await_stop_of(SERVER);
    pthread_t reader = spawn(read_in_vain, 0), resumer = spawn(resume_server_once_closing, 0);
    sleep_ms(200 * settings.patience);
    send_all();
    OK(photon_endpoint_close(endpoint));
    join(reader), join(resumer);
    for (size_t i = 0; i < SMALL; i++)
        CHECK(!shared->lent[i] && !shared->read[i]);
}
