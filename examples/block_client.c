// Copies a file to or from a block server.
//
//   block_client HOST PORT put|get FILE
#define _DEFAULT_SOURCE
#include "block_protocol.h"

#include <err.h>
#include <inttypes.h>
#include <stdbool.h>
#include <stdio.h>
#include <sys/types.h>

enum { CONNECT_MS = 10000 };

static photonEndpoint server;
static char block[BLOCK_SIZE];

static void check(int result) {
    if (result != PHOTON_OK)
        errx(EXIT_FAILURE, "%s", photon_last_error());
}

// Lends the first `size` bytes of the block for one request, and gives how many were moved.
static uint32_t ask(enum operation operation, uint64_t position, uint32_t size) {
    struct request request = {htole64(operation), htole64(position), {0}};
    struct photon_window_t window;
    const int rights = operation == READ_BLOCK ? PHOTON_WINDOW_WRITE : PHOTON_WINDOW_READ;
    check(photon_window_register(server, block, size, rights, &window));
    check(photon_window_encode(&window, PHOTON_WINDOW_LITTLE_ENDIAN, request.window));
    check(photon_endpoint_send(server, &request, sizeof request, FOR_EVER));

    struct reply reply;
    uint64_t length;
    check(photon_endpoint_recv(server, &reply, sizeof reply, &length, FOR_EVER));
    // Whatever the server does from here on, the block is ours again.
    check(photon_window_deregister(server, &window));

    if (length != sizeof reply || le32toh(reply.moved) > size)
        errx(EXIT_FAILURE, "a bad reply");
    if (reply.error)
        errx(EXIT_FAILURE, "at the server: %s", strerror((int)le32toh(reply.error)));
    return le32toh(reply.moved);
}

static uint64_t put(FILE *file) {
    uint64_t total = 0;
    for (size_t size; (size = fread(block, 1, sizeof block, file)) > 0; total += size)
        if (ask(WRITE_BLOCK, total, (uint32_t)size) < size)
            errx(EXIT_FAILURE, "the server is full");
    if (!ferror(file))
        ask(SET_LENGTH, total, 0);
    return total;
}

static uint64_t get(FILE *file) {
    uint64_t total = 0;
    for (uint32_t size; !ferror(file) && (size = ask(READ_BLOCK, total, sizeof block)) > 0;)
        total += fwrite(block, 1, size, file);
    return total;
}

int main(int count, char **arguments) {
    const bool is_put = count == 5 && strcmp(arguments[3], "put") == 0;
    if (!is_put && (count != 5 || strcmp(arguments[3], "get") != 0))
        errx(2, "usage: block_client HOST PORT put|get FILE");

    const struct photon_endpoint_options_t options = block_options();
    const char *transport;
    check(photon_connect(arguments[1], parse_port(arguments[2]), &options, CONNECT_MS, &server));
    check(photon_endpoint_transport(server, &transport));

    FILE *file = fopen(arguments[4], is_put ? "rb" : "wb");
    if (!file)
        err(EXIT_FAILURE, "%s", arguments[4]);
    const uint64_t total = is_put ? put(file) : get(file);
    if (ferror(file) || fclose(file) != 0)
        err(EXIT_FAILURE, "%s", arguments[4]);
    check(photon_endpoint_close(server));
    printf("Copied %" PRIu64 " bytes over %s\n", total, transport);
    return EXIT_SUCCESS;
}
