/* Endpoints between two ranks, neither of which need have joined a job. */
#ifndef CONFORMANCE_ENDPOINTS_H
#define CONFORMANCE_ENDPOINTS_H

#include "harness.h"

#include <photon_endpoint.h>

#define LOOPBACK "127.0.0.1"
#define WITH_ENDPOINTS .may_print = true
#define BETWEEN_TWO EXACTLY(2), WITH_ENDPOINTS
/* Where the owner of a window checks each access, and not its adapter. */
#define OWNER_CHECKS EXACTLY(2), .transports = "shm,fabric,tcp", .may_print = true

enum { SERVER, CLIENT, FOR_EVER = -1, BOTH_RIGHTS = PHOTON_WINDOW_READ | PHOTON_WINDOW_WRITE };

typedef struct photon_endpoint_options_t endpoint_options;
typedef struct photon_window_t window;

#define OPTIONS(...) (&(endpoint_options){.size = sizeof(endpoint_options), __VA_ARGS__})

/* Collective: the server listens, and every rank learns its port. */
extern photonListener listener;
uint16_t open_listener(const endpoint_options *options);

/* Both check that the connection has the runner's transport. */
photonEndpoint accept_one(void);
photonEndpoint connect_to(uint16_t port, const endpoint_options *options);

/* Collective: each of the two ranks gives its own options, and gets its end. */
photonEndpoint pair_up(const endpoint_options *options);

/* A plain socket on loopback, which is connected to `port`, or listens on one that it gives. */
int call_plainly(uint16_t port);
int listen_plainly(uint16_t *port);

void send_bytes(photonEndpoint endpoint, buffer bytes);
/* The message must be just as long. */
void receive_bytes(photonEndpoint endpoint, buffer bytes);
int try_receive(photonEndpoint endpoint, int timeout_ms);

window lend(photonEndpoint endpoint, buffer range, int rights);
void send_window(photonEndpoint endpoint, window lent);
window receive_window(photonEndpoint endpoint);

/* Collective, between two: the client lends its `range`, and both learn the window. */
window share_window(photonEndpoint endpoint, buffer range, int rights);

/* Collective, between two: messages and windows work both ways. */
void check_pair_carries_on(photonEndpoint endpoint);

/* Posts one piece: all of `local`, and as much of the window from byte `at` on. */
photon_transfer post_whole(photonEndpoint endpoint, bool is_write, buffer local, window remote,
                           uint64_t at);

int try_write(photonEndpoint endpoint, buffer from, window remote, uint32_t at);
int try_read(photonEndpoint endpoint, buffer into, window remote, uint32_t at);

/* The call must run out of time, and not before `milliseconds` have passed. */
#define TIMES_OUT(milliseconds, call)                                                              \
    do {                                                                                           \
        double began = seconds_now();                                                              \
        FAILS_WITH(PHOTON_ERROR_TIMEOUT, call);                                                    \
        CHECK(seconds_now() - began >= (milliseconds) / 1000.0);                                   \
    } while (0)

#endif
