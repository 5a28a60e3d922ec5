/* What surrounds a case: starting Photon, the usual buffers, and the closing checks. */
#ifndef CONFORMANCE_FRAME_H
#define CONFORMANCE_FRAME_H

#include "case.h"
#include "memory.h"

/* Lengths for a short put or eager send, for a few records' worth, and for a bulk transfer. */
#define SMALL ((size_t)24)
#define MEDIUM (5 * KIB)
#define LARGE (600 * KIB)

/* SMALL, MEDIUM and LARGE in turn, with LARGE one time in `large_every`. */
size_t mixed_size(size_t index, size_t large_every);

#define FOR_EACH_SIZE(size)                                                                        \
    for (size_t size = SMALL; size; size = size == SMALL ? MEDIUM : size == MEDIUM ? LARGE : 0)

/* The external exchange, or the launcher's, with every limit at its default. */
struct photon_config_t default_config(void);

/* Like photon_init, but lets the exchange callbacks be called meanwhile. */
int try_start(struct photon_config_t *config);
void start_with(struct photon_config_t config);
void start(void);

/*
 * Collective: checks that no event or request is left and that the neighbours are reached over
 * the transport under test, then finalizes. Runs after any case that leaves Photon initialized.
 */
void finish(void);

/* Other ways to end, for cases that leave events, requests or dead peers behind. */
void finalize(void);
_Noreturn void exit_now(void);

/* The first of the transports under test that can reach the peer. The second call asserts it. */
const char *expected_transport(int peer);
void check_transport_to(int peer);

/* Registered buffers for traffic to the next rank. Each source holds `pattern(its rank, 0)`. */
struct ring {
    buffer source, target;
    buffer next_source, next_target;
};

/* Both are collective. The second also starts Photon. */
struct ring new_ring(size_t size);
struct ring start_ring(size_t size);

/* The same ring, cut down to `size` bytes at `offset`. */
struct ring ring_slice(struct ring ring, size_t offset, size_t size);

/* Collective: puts to the next rank and checks what the previous one put. Likewise for get. */
void check_put_round(struct ring ring);
void check_get_round(struct ring ring);

/* Collective: moves checked data round the ring by every family of calls. */
void check_traffic(void);
void check_traffic_on(struct ring large_ring);

/* The life of one rank. */
_Noreturn void run_as_rank(const struct test_case *test);

#endif
