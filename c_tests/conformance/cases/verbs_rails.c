/* A host with two devices, whose networks are apart: SOFTROCE_DEVICES=2 scripts/softroce. */
#include "harness/harness.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define ON_TWO_DEVICES EXACTLY(2), .transports = "verbs", .only_by_name = true

enum { PACKET = 4096 };
#define LONG MIB

static size_t packets_of(int device) {
    char path[128];
    snprintf(path, sizeof path, "/sys/class/infiniband/rxe%d/ports/1/hw_counters/sent_pkts", device);
    FILE *file = fopen(path, "re");
    size_t count;
    CHECK(file && fscanf(file, "%zu", &count) == 1);
    fclose(file);
    return count;
}

/* Collective: how many hundredths of the data of a put and a get cross the second device. */
static size_t share_of_the_second(struct ring ring) {
    /* The first use of a key fetches it. */
    for (int i = 0; i < 2; i++) {
        check_put_round(ring);
        check_get_round(ring);
    }
    barrier();
    size_t before[2] = {packets_of(0), packets_of(1)};
    barrier();
    check_put_round(ring);
    check_get_round(ring);
    barrier();
    size_t first = packets_of(0) - before[0], second = packets_of(1) - before[1];
    barrier();
    CHECK(first + second >= 4 * LONG / PACKET);
    return 100 * second / (first + second);
}

static void check_is_halved(struct ring ring) {
    size_t share = share_of_the_second(ring);
    CHECK(share >= 40);
    CHECK_AT_MOST(share, 60);
}

static void start_at_home_on_the_first(void) {
    struct photon_config_t config = default_config();
    config.ibv.ib_dev = "rxe0+rxe1";
    start_with(config);
}

CASE(long_transfers_are_striped, ON_TWO_DEVICES) {
    start_at_home_on_the_first();
    struct ring ring = new_ring(LONG);
    check_is_halved(ring);

    /* The last word of a put with no id still lands last. */
    blank(ring.target);
    barrier();
    PUT(next_rank, ring.source, ring.next_target, 1, 0, NO_RCE);
    await_pattern(ring.target, pattern(previous_rank, 0));
    expect_local(1);
}

CASE(one_rail_can_be_asked_for, ON_TWO_DEVICES) {
    setenv("PHOTON_RAILS", "1", true);
    start_at_home_on_the_first();
    CHECK_EQ(share_of_the_second(new_ring(LONG)), 0);
}

CASE(neighbours_take_a_device_each_and_still_reach_each_other, ON_TWO_DEVICES) {
    char *name;
    start();
    OK(photon_get_dev_name(&name));
    CHECK(strcmp(name, my_rank == 0 ? "rxe0" : "rxe1") == 0);
    check_is_halved(new_ring(LONG));
    check_traffic();
}

CASE(rank_with_one_device_is_reached_on_that, ON_TWO_DEVICES) {
    for (int poor = 0; poor < rank_count; poor++) {
        setenv("PHOTON_VERBS_DEVICE", my_rank == poor ? "rxe1" : "", true);
        start_at_home_on_the_first();
        CHECK_EQ(share_of_the_second(new_ring(LONG)), 100);
        finish();
    }
}

CASE(released_key_is_dead_on_both_devices, ON_TWO_DEVICES, .may_print = true) {
    start_at_home_on_the_first();
    struct ring ring = new_ring(LONG);
    check_is_halved(ring);
    blank(ring.target);
    unregister_range(ring.target);
    barrier();
    if (my_rank == 0)
        expect_failed_operation(try_put(1, ring.source, ring.next_target, 1, 2, 0), 1, 1);
    barrier();
    check_blank(ring.target);
    finalize();
}
