/* The library's own listening ports, and callers that are not ranks of the job. */
#include "harness/harness.h"

#include <arpa/inet.h>
#include <malloc.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

/* Counts this process's TCP listeners, each of which must be on loopback, and gives the last. */
static int find_listeners(struct descriptors before, struct sockaddr_in *last) {
    struct descriptors now = open_descriptors();
    int count = 0;
    for (int each = 0; each < MAX_DESCRIPTORS; each++) {
        struct sockaddr_storage address;
        int listens = 0;
        if (!now.is_open[each] || before.is_open[each] ||
            getsockopt(each, SOL_SOCKET, SO_ACCEPTCONN, &listens, &(socklen_t){sizeof listens}) ||
            !listens || getsockname(each, (void *)&address, &(socklen_t){sizeof address}) ||
            address.ss_family == AF_UNIX)
            continue;
        memcpy(last, &address, sizeof *last);
        CHECK(last->sin_family == AF_INET && last->sin_addr.s_addr == htonl(INADDR_LOOPBACK));
        count++;
    }
    return count;
}

CASE(one_host_with_default_settings_listens_on_no_port, EXACTLY(2), .transports = "shm") {
    struct descriptors before = open_descriptors();
    unsetenv("PHOTON_TRANSPORT");
    start();
    check_traffic();
    CHECK_EQ(find_listeners(before, &(struct sockaddr_in){0}), 0);
}

static int call(struct sockaddr_in door, const void *words, size_t size) {
    int caller = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    CHECK_EQ(connect(caller, (void *)&door, sizeof door), 0);
    send(caller, words, size, MSG_NOSIGNAL | MSG_DONTWAIT);
    return caller;
}

static void check_is_dropped_within(int caller, int seconds) {
    struct pollfd end = {.fd = caller, .events = POLLRDHUP};
    CHECK_EQ(poll(&end, 1, seconds * 1000 * settings.patience), 1);
    close(caller);
}

/* Greets as the next rank would, but with a proof of all zeroes. */
static int call_with_a_wrong_secret(struct sockaddr_in door) {
    enum { PREAMBLE = 12, HELLO = 1 + 16 + 8 + 32 + 4 };
    uint8_t greeting[PREAMBLE + 2 + HELLO] = {[PREAMBLE] = HELLO, 0, 1};
    int caller = call(door, "", 0);
    CHECK_EQ(recv(caller, greeting, PREAMBLE, MSG_WAITALL), PREAMBLE);
    greeting[sizeof greeting - 4] = (uint8_t)next_rank;
    CHECK_EQ(send(caller, greeting, sizeof greeting, MSG_NOSIGNAL), sizeof greeting);
    return caller;
}

CASE(strangers_are_dropped_while_the_job_runs_on, EXACTLY(2), .transports = "tcp") {
    enum { SILENT = 300 };
    struct descriptors before = open_descriptors();
    struct sockaddr_in door;
    struct ring ring = start_ring(LARGE);
    CHECK_EQ(find_listeners(before, &door), 1);
    size_t heap = mallinfo2().uordblks;

    int silent[SILENT];
    for (int i = 0; i < SILENT; i++)
        silent[i] = call(door, "", 0);
    /* The pair first connects behind those. */
    check_traffic_on(ring);
    for (int round = 0; round < 200; round++) {
        check_is_dropped_within(call(door, "\x05\0junk.", 7), 1);
        check_is_dropped_within(call(door, "\xff\xff", 2), 1);
        check_is_dropped_within(call(door, bytes_of(ring.source), 64 * KIB), 1);
        check_is_dropped_within(call_with_a_wrong_secret(door), 1);
    }
    check_traffic_on(ring);
    CHECK_AT_MOST(mallinfo2().uordblks, heap + MIB);
    for (int i = 0; i < SILENT; i++)
        check_is_dropped_within(silent[i], 4);
    check_traffic_on(ring);
}
