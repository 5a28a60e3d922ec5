// Fetches 10,000 scattered blocks of 4 KiB from another process: by one posted read of a window whose
// owner makes no call, and by one batched request on a plain socket. The socket's ends gather and
// scatter with writev and readv, and so copy nothing themselves. PHOTON_TRANSPORT picks our transport.
#define _DEFAULT_SOURCE
#include "rounds.h"

#include <arpa/inet.h>
#include <netinet/tcp.h>
#include <photon_endpoint.h>
#include <poll.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <unistd.h>

enum { BLOCK = 4096, BLOCKS = 10000, SLOTS = 4 * BLOCKS, MOST_PARTS = 1024, FOR_EVER = -1 };

static const size_t SIZE = (size_t)SLOTS * BLOCK;
static char *memory;
static struct photon_piece_t pieces[BLOCKS];
static uint64_t wanted[BLOCKS], places[BLOCKS];
static photonEndpoint endpoint;
static struct photon_window_t window;
static int rival;

#define MUST(condition) ((condition) ? (void)0 : fail(#condition, "it does not hold"))

// Reads or writes the blocks at these offsets.
static void move_blocks(ssize_t (*move)(int, const struct iovec *, int), int socket,
                        const uint64_t offsets[BLOCKS]) {
    static struct iovec parts[BLOCKS];
    for (int i = 0; i < BLOCKS; i++)
        parts[i] = (struct iovec){memory + offsets[i], BLOCK};
    for (size_t done = 0, next = 0; next < BLOCKS; next = done / BLOCK) {
        parts[next] = (struct iovec){memory + offsets[next] + done % BLOCK, BLOCK - done % BLOCK};
        ssize_t moved = move(socket, parts + next, BLOCKS - next < MOST_PARTS ? BLOCKS - next : MOST_PARTS);
        MUST(moved > 0);
        done += moved;
    }
}

static void fetch_by_socket(void) {
    MUST(write(rival, wanted, sizeof wanted) == sizeof wanted);
    move_blocks(readv, rival, places);
}

static photon_transfer post(void) {
    photon_transfer transfer;
    TRY(photon_window_post_read(endpoint, memory, SIZE, &window, pieces, BLOCKS, &transfer));
    return transfer;
}

static void fetch_and_wait(void) {
    TRY(photon_transfer_wait(endpoint, post(), FOR_EVER));
}

static void fetch_in_event_loop(void) {
    struct pollfd ended = {.events = POLLIN};
    TRY(photon_endpoint_fd(endpoint, PHOTON_ENDPOINT_TRANSFER, &ended.fd));
    const photon_transfer transfer = post();
    MUST(poll(&ended, 1, FOR_EVER) == 1);
    TRY(photon_transfer_wait(endpoint, transfer, 0));
}

// Fills `offsets` with those of different slots, in a random order.
static void choose_slots(uint64_t offsets[BLOCKS]) {
    static uint64_t slots[SLOTS];
    for (int i = 0; i < SLOTS; i++) {
        const int other = random() % (i + 1);
        slots[i] = slots[other], slots[other] = (uint64_t)i * BLOCK;
    }
    memcpy(offsets, slots, BLOCKS * sizeof *offsets);
}

// Each of the server's words holds its own offset.
static void check(void (*fetch)(void)) {
    memset(memory, 0xff, SIZE);
    fetch();
    for (int i = 0; i < BLOCKS; i++)
        for (size_t at = 0; at < BLOCK; at += sizeof(uint64_t))
            MUST(*(uint64_t *)(memory + places[i] + at) == wanted[i] + at);
}

static void compare(const char *way, void (*fetch)(void), double goal) {
    char name[64];
    const char *transport;
    TRY(photon_endpoint_transport(endpoint, &transport));
    snprintf(name, sizeof name, "%s, %s", transport, way);
    check(fetch), check(fetch_by_socket);
    print_row(name, race(fetch, fetch_by_socket, 2), strcmp(transport, "shm") == 0 ? goal : 0.9);
}

static void be_client(void) {
    uint16_t port;
    uint64_t size;
    MUST(read(rival, &port, sizeof port) == sizeof port);
    TRY(photon_connect("127.0.0.1", port, NULL, FOR_EVER, &endpoint));
    TRY(photon_endpoint_recv(endpoint, &window, sizeof window, &size, FOR_EVER));
    choose_slots(wanted), choose_slots(places);
    for (int i = 0; i < BLOCKS; i++)
        pieces[i] = (struct photon_piece_t){places[i], wanted[i], BLOCK};
    print_heading("window", "socket");
    compare("post and wait", fetch_and_wait, 2);
    compare("post and poll", fetch_in_event_loop, 2);
}

static void be_server(void) {
    photonListener listener;
    uint16_t port;
    for (size_t at = 0; at < SIZE; at += sizeof(uint64_t))
        *(uint64_t *)(memory + at) = at;
    TRY(photon_listen("127.0.0.1", 0, NULL, &listener));
    TRY(photon_listener_port(listener, &port));
    MUST(write(rival, &port, sizeof port) == sizeof port);
    TRY(photon_accept(listener, FOR_EVER, &endpoint));
    TRY(photon_window_register64(endpoint, memory, SIZE, PHOTON_WINDOW_READ, &window));
    TRY(photon_endpoint_send(endpoint, &window, sizeof window, FOR_EVER));
    while (recv(rival, wanted, sizeof wanted, MSG_WAITALL) == sizeof wanted)
        move_blocks(writev, rival, wanted);
}

// Both ends of a TCP connection on loopback.
static void connect_sockets(int ends[2]) {
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    const int listener = socket(AF_INET, SOCK_STREAM, 0);
    MUST(bind(listener, (void *)&address, sizeof address) == 0 && listen(listener, 1) == 0);
    MUST(getsockname(listener, (void *)&address, &(socklen_t){sizeof address}) == 0);
    ends[0] = socket(AF_INET, SOCK_STREAM, 0);
    MUST(connect(ends[0], (void *)&address, sizeof address) == 0);
    ends[1] = accept(listener, NULL, NULL);
    for (int i = 0; i < 2; i++)
        MUST(setsockopt(ends[i], IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int)) == 0);
}

int main(void) {
    int ends[2], status = 0;
    connect_sockets(ends);
    const pid_t server = fork();
    rival = ends[server == 0];
    close(ends[server != 0]);
    memory = mmap(NULL, SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    MUST(server >= 0 && memory != MAP_FAILED);
    server == 0 ? be_server() : be_client();
    TRY(photon_endpoint_close(endpoint));
    close(rival);
    MUST(server == 0 || (waitpid(server, &status, 0) == server && status == 0));
    return EXIT_SUCCESS;
}
