// What the block server and its client say to each other. The data itself is in no message: each
// request names a window, which the client has lent for that request alone.
#ifndef BLOCK_PROTOCOL_H
#define BLOCK_PROTOCOL_H

#include <endian.h>
#include <err.h>
#include <photon_endpoint.h>
#include <stdlib.h>
#include <string.h>

enum { BLOCK_SIZE = 1 << 20, FOR_EVER = -1 };

enum operation {
    READ_BLOCK,  // the server writes the file's bytes into the window
    WRITE_BLOCK, // the server reads the window into the file
    SET_LENGTH,  // the file ends at the position
};

// Numbers are little-endian.
struct request {
    uint64_t operation, position;
    uint8_t window[PHOTON_WINDOW_WIRE_SIZE];
};

struct reply {
    uint32_t error; // an errno of the server's, or 0
    uint32_t moved; // bytes
};

static uint16_t parse_port(const char *text) {
    char *end;
    const long port = strtol(text, &end, 10);
    if (end == text || *end || port < 0 || port > UINT16_MAX)
        errx(2, "not a port: %s", text);
    return (uint16_t)port;
}

// Both ends take the secret, if there is one, from BLOCK_SECRET.
static struct photon_endpoint_options_t block_options(void) {
    const char *secret = getenv("BLOCK_SECRET");
    struct photon_endpoint_options_t options;
    memset(&options, 0, sizeof options);
    options.size = sizeof options;
    options.max_message_size = sizeof(struct request);
    options.secret = secret;
    options.secret_size = secret ? strlen(secret) : 0;
    return options;
}

#endif
