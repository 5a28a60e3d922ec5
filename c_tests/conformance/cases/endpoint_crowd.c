/* A server with a thousand clients, each a process of its own. Four in ten misbehave. */
#include "harness/endpoints.h"

#include <malloc.h>
#include <stdlib.h>
#include <sys/param.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum manner { KILLED = 1, SILENT_AT_THE_DOOR = 3, SILENT_ONCE_IN = 5, STOPPED = 7, MANNERS = 10 };
enum { BLOCK = 64 * KIB };

static int at_once, timeout_ms;
static atomic_size_t to_accept, served;

static void die_after(int milliseconds) {
    struct sigevent death = {.sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGKILL};
    struct itimerspec when = {.it_value = {milliseconds / 1000, milliseconds % 1000 * 1000000 + 1}};
    timer_t timer;
    CHECK(!timer_create(CLOCK_MONOTONIC, &death, &timer) && !timer_settime(timer, 0, &when, NULL));
}

static void be_a_client(uint16_t port, size_t number) {
    enum manner manner = number % MANNERS;
    if (manner == SILENT_AT_THE_DOOR) {
        for (int caller = call_plainly(port); read(caller, &(char){0}, 1) > 0;) {
        }
        return;
    }
    photonEndpoint endpoint = connect_to(port, NULL);
    if (manner == SILENT_ONCE_IN)
        return OK(photon_endpoint_wait_disconnect(endpoint, FOR_EVER));
    buffer block = new_unregistered(BLOCK);
    window lent = lend(endpoint, block, PHOTON_WINDOW_WRITE);
    send_window(endpoint, lent);
    if (manner == KILLED || manner == STOPPED) {
        die_after(manner == KILLED ? (int)(number / MANNERS % 3) : 3 * timeout_ms / 2);
        raise(manner == STOPPED ? SIGSTOP : 0);
        pause();
    }
    receive_bytes(endpoint, NOTHING);
    OK(photon_window_deregister(endpoint, &lent));
    check_pattern(block, pattern(SERVER, 0));
    send_bytes(endpoint, NOTHING);
    OK(photon_endpoint_close(endpoint));
}

static void send_clients(uint16_t port, size_t count) {
    for (size_t started = 0, ended = 0; ended < count;) {
        if (started < count && started - ended < (size_t)at_once) {
            pid_t child = fork();
            CHECK(child >= 0);
            if (child == 0) {
                prctl(PR_SET_PDEATHSIG, SIGKILL);
                be_a_client(port, started);
                _exit(EXIT_SUCCESS);
            }
            started++;
        } else {
            int status;
            CHECK(wait(&status) > 0);
            if (status != 0 && status != SIGKILL)
                _exit(EXIT_FAILURE);
            ended++;
        }
    }
}

static buffer block;

static void serve_clients(int unused) {
    (void)unused;
    while ((ssize_t)to_accept-- > 0) {
        photonEndpoint endpoint = accept_one();
        uint8_t wire[PHOTON_WINDOW_WIRE_SIZE];
        uint64_t size;
        window lent;
        served += !photon_endpoint_recv(endpoint, wire, sizeof wire, &size, timeout_ms) &&
                  !photon_window_decode(wire, PHOTON_WINDOW_LITTLE_ENDIAN, &lent) &&
                  !try_write(endpoint, block, lent, 0) &&
                  !photon_endpoint_send(endpoint, NULL, 0, timeout_ms) &&
                  !try_receive(endpoint, timeout_ms);
        photon_endpoint_close(endpoint);
    }
}

static void run_wave(uint16_t port, size_t tens) {
    if (my_rank == CLIENT) {
        send_clients(port, tens * MANNERS);
    } else {
        to_accept = tens * (MANNERS - 1);
        served = 0;
        run_threads(serve_clients, at_once);
        CHECK_EQ(served, tens * (MANNERS - 4));
    }
    barrier();
    malloc_trim(0);
}

CASE(server_keeps_serving_and_stays_steady, BETWEEN_TWO, .only_by_name = true) {
    at_once = MAX(scaled(100), 5), timeout_ms = 1000 * settings.patience;
    /* Trimming gives back the free end of the first arena alone. */
    mallopt(M_ARENA_MAX, 1);
    struct rlimit limit;
    CHECK_EQ(getrlimit(RLIMIT_NOFILE, &limit), 0);
    set_limit(RLIMIT_NOFILE, limit.rlim_max);
    block = fill(new_unregistered(BLOCK), pattern(SERVER, 0));
    uint16_t port = open_listener(OPTIONS(.timeout_ms = timeout_ms));

    run_wave(port, scaled(20));
    int descriptors = count_descriptors(), mappings = visit_shared_mappings(NULL);
    size_t resident = resident_bytes(), heap = mallinfo2().uordblks;
    run_wave(port, scaled(80));
    CHECK_EQ(count_descriptors(), descriptors);
    CHECK_EQ(visit_shared_mappings(NULL), mappings);
    /* What glibc keeps for the listener's thread counts as in use, and can come to this much. */
    CHECK_AT_MOST(mallinfo2().uordblks, heap + 256 * KIB);
    CHECK_AT_MOST(resident_bytes(), resident + 2 * MIB);
    while (count_threads() > (my_rank == SERVER ? 2 : 1))
        sleep_ms(1);
}
