#include "frame.h"

#include "calls.h"
#include "job.h"
#include "system.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

static const struct test_case *current_case;
static _Thread_local bool inside_init;

size_t mixed_size(size_t index, size_t large_every) {
    return index % large_every == large_every - 1 ? LARGE : index % 2 ? MEDIUM : SMALL;
}

/* Clients' callbacks are safe only inside init, on the calling thread. */
static void check_callback(void *first_argument) {
    CHECK(inside_init);
    CHECK(first_argument == NULL);
}

static int exchange_barrier(void *unused) {
    check_callback(unused);
    barrier();
    return 0;
}

static int exchange_allgather(void *unused, void *mine, void *all, int size) {
    check_callback(unused);
    allgather(mine, all, size);
    return 0;
}

struct photon_config_t default_config(void) {
    struct photon_config_t config = {
        .address = my_rank,
        .nproc = rank_count,
        .exch = {.barrier = exchange_barrier, .allgather = exchange_allgather},
        .meta_exch = current_case->uses_launcher ? PHOTON_EXCH_TCP : PHOTON_EXCH_EXTERNAL,
        .coll = PHOTON_COLL_IFACE_PWC,
    };
    memset(&config.cap, -1, sizeof config.cap);
    if (settings.cma_interface[0]) {
        config.ibv.use_cma = 1;
        config.ibv.eth_dev = settings.cma_interface;
    }
    return config;
}

int try_start(struct photon_config_t *config) {
    inside_init = true;
    int result = photon_init(config);
    inside_init = false;
    return result;
}

void start_with(struct photon_config_t config) {
    OK(try_start(&config));
}

void start(void) {
    start_with(default_config());
}

void finalize(void) {
    OK(photon_finalize());
}

const char *expected_transport(int peer) {
    static const char *const transports[] = {"shm", "verbs", "fabric", "tcp"};
    if (peer == my_rank)
        return "self";
    bool same_host = host_of(&settings, peer) == host_of(&settings, my_rank);
    for (const char *item = settings.transport; item; item = next_item(item))
        for (size_t i = same_host ? 0 : 1; i < COUNT_OF(transports); i++)
            if (item_is(item, transports[i]))
                return transports[i];
    fail("none of %s reaches rank %d", settings.transport, peer);
}

void check_transport_to(int peer) {
    const char *name;
    OK(photon_peer_transport(peer, &name));
    const char *expected = expected_transport(peer);
    if (strcmp(name, expected) != 0)
        fail("rank %d is reached over %s, not %s", peer, name, expected);
}

/* The transports are checked last so that the case itself makes the first use of each peer. */
void finish(void) {
    await_no_requests();
    barrier();
    expect_no_event(PHOTON_PROBE_ANY);
    check_transport_to(my_rank);
    check_transport_to(next_rank);
    barrier();
    finalize();
}

struct ring new_ring(size_t size) {
    struct ring ring;
    ring.source = fill(new_registered(size), pattern(my_rank, 0));
    ring.target = new_registered(size);
    ring.next_source = buffer_of(next_rank, ring.source);
    ring.next_target = buffer_of(next_rank, ring.target);
    return ring;
}

struct ring start_ring(size_t size) {
    start();
    return new_ring(size);
}

struct ring ring_slice(struct ring ring, size_t offset, size_t size) {
    return (struct ring){
        .source = slice(ring.source, offset, size),
        .target = slice(ring.target, offset, size),
        .next_source = slice(ring.next_source, offset, size),
        .next_target = slice(ring.next_target, offset, size),
    };
}

static void begin_round(struct ring ring) {
    fill(ring.source, pattern(my_rank, 0));
    blank(ring.target);
    barrier();
}

static void end_round(struct ring ring, int data_from) {
    expect_local(1);
    expect_remote(2, previous_rank);
    check_pattern(ring.target, pattern(data_from, 0));
    barrier();
}

void check_put_round(struct ring ring) {
    begin_round(ring);
    PUT(next_rank, ring.source, ring.next_target, 1, 2, 0);
    end_round(ring, previous_rank);
}

void check_get_round(struct ring ring) {
    begin_round(ring);
    GET(next_rank, ring.target, ring.next_source, 1, 2, 0);
    end_round(ring, next_rank);
}

static void check_send_round(struct ring ring) {
    begin_round(ring);
    photon_rid posted = post_send(next_rank, ring.source, 1);
    serve_send(previous_rank, ring.target, 1);
    OK(photon_wait(posted));
    check_pattern(ring.target, pattern(previous_rank, 0));
}

void check_traffic_on(struct ring large_ring) {
    FOR_EACH_SIZE(size) {
        struct ring ring = ring_slice(large_ring, 0, size);
        check_put_round(ring);
        check_get_round(ring);
        check_send_round(ring);
    }
    barrier();
}

void check_traffic(void) {
    check_traffic_on(new_ring(LARGE));
}

void exit_now(void) {
    check_guards();
    mark_finished();
    exit(EXIT_SUCCESS);
}

void run_as_rank(const struct test_case *test) {
    current_case = test;
    join_job();
    if (settings.deny_cross_memory)
        deny_cross_memory(EPERM);

    test->run();
    if (photon_initialized())
        finish();
    exit_now();
}
