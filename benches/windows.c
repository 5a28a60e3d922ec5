// An endpoint's window writes and reads beside a job's puts and gets with completion, between the
// same two processes. Each is waited for before the next, since a window call returns only when it
// is done. Rank 0 measures, while rank 1 sleeps and makes no call.
#define _POSIX_C_SOURCE 200809L
#include "rounds.h"

#include <photon_endpoint.h>
#include <string.h>

enum { LARGEST = 1 << 20, FOR_EVER = -1, DEPTH = 8 };

static photonEndpoint endpoint;
static struct photon_buffer_t own;
static uint32_t size;

// Rank 1's memory, by both its names.
static struct {
    struct photon_buffer_t buffer;
    struct photon_window_t window;
} theirs;

static void await(int queue, photon_cid *id) {
    int found, source;
    TRY(photon_wait_completion(PHOTON_ANY_SOURCE, &found, NULL, id, &source, NULL, queue,
                               FOR_EVER));
}

static void post_put(void) {
    const photon_cid id = {.u64 = 0};
    TRY(photon_put_with_completion(1, size, &own, &theirs.buffer, id, id, PHOTON_REQ_PWC_NO_RCE));
}

static void put(void) {
    post_put();
    await(PHOTON_PROBE_EVQ, &(photon_cid){.u64 = 0});
}

static void get(void) {
    photon_cid id = {.u64 = 0};
    TRY(photon_get_with_completion(1, size, &own, &theirs.buffer, id, id, PHOTON_REQ_PWC_NO_RCE));
    await(PHOTON_PROBE_EVQ, &id);
}

static void put_in_a_stream(void) {
    for (int i = 0; i < DEPTH; i++)
        post_put();
    for (int i = 0; i < DEPTH; i++)
        await(PHOTON_PROBE_EVQ, &(photon_cid){.u64 = 0});
}

static void write_window(void) {
    TRY(photon_window_write(endpoint, (void *)own.addr, size, &theirs.window, 0));
}

static void write_as_often(void) {
    for (int i = 0; i < DEPTH; i++)
        write_window();
}

static void read_window(void) {
    TRY(photon_window_read(endpoint, (void *)own.addr, size, &theirs.window, 0));
}

static void measure(void) {
    photon_cid port;
    uint64_t length;
    await(PHOTON_PROBE_LEDGER, &port);
    TRY(photon_connect("127.0.0.1", (uint16_t)port.u64, NULL, FOR_EVER, &endpoint));
    TRY(photon_endpoint_recv(endpoint, &theirs, sizeof theirs, &length, FOR_EVER));

    print_heading("window", "job");
    size = LARGEST;
    print_row("write, 1 MiB", race(write_window, put, 100), 0.8);
    print_row("8 writes, 8 puts at once", race(write_as_often, put_in_a_stream, 20), 0);
    print_row("read, 1 MiB", race(read_window, get, 100), 0);
    size = 4096;
    print_row("write, 4 KiB", race(write_window, put, 1000), 0);
}

static void lend(void) {
    photonListener listener;
    uint16_t port;
    TRY(photon_listen("127.0.0.1", 0, NULL, &listener));
    TRY(photon_listener_port(listener, &port));
    const photon_cid id = {.u64 = port};
    TRY(photon_put_with_completion(0, 0, NULL, NULL, id, id, PHOTON_REQ_PWC_NO_LCE));
    TRY(photon_accept(listener, FOR_EVER, &endpoint));
    TRY(photon_listener_close(listener));

    theirs.buffer = own;
    TRY(photon_window_register(endpoint, (void *)own.addr, LARGEST,
                               PHOTON_WINDOW_READ | PHOTON_WINDOW_WRITE, &theirs.window));
    TRY(photon_endpoint_send(endpoint, &theirs, sizeof theirs, FOR_EVER));
    // A call that waited on the endpoint would do its work.
    while (photon_peer_status(0) == PHOTON_OK)
        nanosleep(&(struct timespec){.tv_nsec = 1e8}, NULL);
}

int main(void) {
    static char memory[LARGEST];
    struct photon_config_t config = {
        .meta_exch = PHOTON_EXCH_TCP,
        .cap = {-1, -1, -1, -1, -1, -1, -1, -1, -1, -1},
    };
    const struct photon_buffer_priv_t *key;
    TRY(photon_init(&config));
    TRY(photon_register_buffer(memset(memory, 1, sizeof memory), sizeof memory));
    TRY(photon_get_buffer_private(memory, sizeof memory, &key));
    own = (struct photon_buffer_t){(uintptr_t)memory, sizeof memory, *key};

    config.address == 0 ? measure() : lend();
    TRY(photon_endpoint_close(endpoint));
    TRY(photon_finalize());
    return EXIT_SUCCESS;
}
