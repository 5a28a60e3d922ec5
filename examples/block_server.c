// Serves one file to any number of clients, a thread for each.
//
//   block_server FILE [HOST [PORT]]
//
// It prints its port once clients can connect, and runs until it is interrupted. Set BLOCK_SECRET
// before naming a HOST that others can reach.
#define _DEFAULT_SOURCE
#include "block_protocol.h"

#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <unistd.h>

static int file;

// Gives the number of bytes moved, or -1 with errno set.
static ssize_t carry_out(photonEndpoint client, const struct request *request, void *block) {
    struct photon_window_t window;
    photon_window_decode(request->window, PHOTON_WINDOW_LITTLE_ENDIAN, &window);
    const uint32_t size = window.length < BLOCK_SIZE ? window.length : (uint32_t)BLOCK_SIZE;
    const off_t position = (off_t)le64toh(request->position);

    switch (le64toh(request->operation)) {
    case READ_BLOCK: {
        const ssize_t found = pread(file, block, size, position);
        if (found <= 0 || photon_window_write(client, block, found, &window, 0) == PHOTON_OK)
            return found;
        break;
    }
    case WRITE_BLOCK:
        if (photon_window_read(client, block, size, &window, 0) == PHOTON_OK)
            return pwrite(file, block, size, position);
        break;
    case SET_LENGTH: return ftruncate(file, position);
    }
    errno = EINVAL;
    return -1;
}

static void *serve(void *argument) {
    photonEndpoint client = (photonEndpoint)argument;
    void *block = malloc(BLOCK_SIZE);
    struct request request;
    uint64_t size;
    while (block &&
           photon_endpoint_recv(client, &request, sizeof request, &size, FOR_EVER) == PHOTON_OK &&
           size == sizeof request) {
        const ssize_t moved = carry_out(client, &request, block);
        const struct reply reply = {htole32(moved < 0 ? errno : 0), htole32(moved < 0 ? 0 : moved)};
        if (photon_endpoint_send(client, &reply, sizeof reply, FOR_EVER) != PHOTON_OK)
            break;
    }
    photon_endpoint_close(client);
    free(block);
    return NULL;
}

int main(int count, char **arguments) {
    if (count < 2 || count > 4)
        errx(2, "usage: block_server FILE [HOST [PORT]]");
    file = open(arguments[1], O_RDWR | O_CREAT, 0666);
    if (file < 0)
        err(EXIT_FAILURE, "%s", arguments[1]);

    // The library prints the cause of a failure.
    const struct photon_endpoint_options_t options = block_options();
    photonListener listener;
    uint16_t port = count > 3 ? parse_port(arguments[3]) : 0;
    if (photon_listen(count > 2 ? arguments[2] : "localhost", port, &options, &listener) !=
        PHOTON_OK)
        return EXIT_FAILURE;
    photon_listener_port(listener, &port);
    printf("Serving %s on port %d\n", arguments[1], port);
    fflush(stdout);

    photonEndpoint client;
    while (photon_accept(listener, FOR_EVER, &client) == PHOTON_OK) {
        pthread_t thread;
        if (pthread_create(&thread, NULL, serve, client) == 0)
            pthread_detach(thread);
        else
            photon_endpoint_close(client);
    }
    return EXIT_FAILURE;
}
