/* Choosing a device and an address, and what is said when there is none. */
#include "harness/harness.h"
#include "shim/shim.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define OVER_VERBS EXACTLY(2), .transports = "verbs"

static const char *device_name(void) {
    char *name;
    OK(photon_get_dev_name(&name));
    return name;
}

/* Collective: the device that the library takes of its own accord. */
static const char *default_device(void) {
    start();
    const char *name = strdup(device_name());
    finish();
    return name;
}

static void check_runs_on(const char *device, struct photon_config_t config) {
    start_with(config);
    CHECK(strcmp(device_name(), device) == 0);
    check_put_round(new_ring(MEDIUM));
    finish();
}

static void check_init_fails_naming(const char *variable, const char *value) {
    if (my_rank == 1)
        setenv(variable, value, true);
    struct photon_config_t config = default_config();
    FAILS(try_start(&config));
    check_contains(photon_last_error(), variable);
    check_contains(photon_last_error(), value);
}

CASE(device_variable_is_obeyed, OVER_VERBS) {
    const char *device = default_device();
    setenv("PHOTON_VERBS_DEVICE", device, true);
    check_runs_on(device, default_config());
}

CASE(absent_device_on_one_rank_fails_init_on_all, OVER_VERBS, .may_print = true) {
    check_init_fails_naming("PHOTON_VERBS_DEVICE", "absent0");
}

CASE(absent_gid_on_one_rank_fails_init_on_all, OVER_VERBS, .may_print = true) {
    check_init_fails_naming("PHOTON_VERBS_GID_INDEX", "254");
}

CASE(absent_partition_on_one_rank_fails_init_on_all, OVER_VERBS, .may_print = true) {
    check_init_fails_naming("PHOTON_VERBS_PARTITION", "0x7abc");
}

CASE(device_list_is_only_a_preference, OVER_VERBS) {
    const char *device = default_device();
    char list[128];
    snprintf(list, sizeof list, "absent0+%s+absent1:2", device);
    struct photon_config_t config = default_config();
    config.ibv.ib_dev = list;
    check_runs_on(device, config);
    config.ibv.ib_dev = "absent0+absent1:2";
    check_runs_on(device, config);
}

CASE(queue_counts_are_only_hints, OVER_VERBS) {
    struct photon_config_t config = default_config();
    config.ibv.num_srq = config.cap.num_cq = 2;
    start_with(config);
    check_traffic();
}

CASE(rdma_cm_connects_if_and_only_if_asked, OVER_VERBS, .adapter = "plain") {
    check_put_round(start_ring(SMALL));
    CHECK_EQ(shim_counts().cm_connections, settings.cma_interface[0] != '\0');
}

/* The shim's port is unknown to the kernel, and so to rdma_cm. */
static struct photon_config_t without_rdma_cm(void) {
    struct photon_config_t config = default_config();
    config.ibv.use_cma = 0;
    return config;
}

CASE(infiniband_peer_is_addressed_by_its_lid, OVER_VERBS, .adapter = "infiniband") {
    start_with(without_rdma_cm());
    check_traffic();
    CHECK_EQ(shim_last_address().lid, SHIM_LID(next_rank));
    CHECK(!shim_last_address().is_global);
}

CASE(missed_neighbour_is_asked_for_again, OVER_VERBS, .adapter = "infiniband") {
    shim_miss_neighbours(2);
    start_with(without_rdma_cm());
    check_put_round(new_ring(MEDIUM));
}

CASE(class_level_and_partition_are_obeyed_on_soft_roce, OVER_VERBS, .adapter = "plain",
     .only_by_name = true) {
    setenv("PHOTON_VERBS_TRAFFIC_CLASS", "106", true);
    setenv("PHOTON_VERBS_SERVICE_LEVEL", "3", true);
    setenv("PHOTON_VERBS_PARTITION", "0xffff", true);
    for (int use_cma = 0; use_cma < 2; use_cma++) {
        struct photon_config_t config = default_config();
        config.ibv.use_cma = use_cma;
        start_with(config);
        check_put_round(new_ring(MEDIUM));
        CHECK_EQ(shim_counts().cm_connections > 0, use_cma);
        CHECK_EQ(shim_last_address().traffic_class, 106);
        CHECK_EQ(shim_last_address().service_level, 3);
        finish();
    }
}

/* Soft-RoCE has a link-local GID at index 0, and a routable one at index 1. */
CASE(gid_is_the_routable_one_unless_overridden_on_soft_roce, OVER_VERBS, .adapter = "plain",
     .only_by_name = true) {
    for (int index = 1; index >= 0; index--) {
        start_with(without_rdma_cm());
        check_put_round(new_ring(MEDIUM));
        CHECK(shim_last_address().is_global);
        CHECK_EQ(shim_last_address().source_gid_index, index);
        finish();
        setenv("PHOTON_VERBS_GID_INDEX", "0", true);
    }
}

CASE(path_that_cannot_work_shows_both_gids_on_soft_roce, EXACTLY(2), .transports = "verbs",
     .only_by_name = true, .may_print = true) {
    const char *name;
    setenv("PHOTON_VERBS_GID_INDEX", my_rank ? "1" : "0", true);
    capture_messages();
    start();
    if (my_rank == 1)
        FAILS(photon_peer_transport(0, &name));
    barrier();
    finalize();
    const char *said = captured_messages();
    if (my_rank == 0) {
        check_contains(said, "verbs cannot reach rank 1 from GID fe80::");
        check_contains(said, " to GID ::ffff:");
    }
}

CASE(init_fails_on_a_machine_without_a_device, .transports = "verbs", .may_print = true,
     .only_by_name = true) {
    struct photon_config_t config = default_config();
    FAILS(try_start(&config));
    check_contains(photon_last_error(), "verbs");
    check_contains(photon_last_error(), "RDMA device");
}

CASE(unusable_device_costs_the_job_one_warning_unless_named, EXACTLY(4), .transports = "shm",
     .adapter = "unusable", .only_by_name = true, .may_print = true) {
    unsetenv("PHOTON_TRANSPORT");
    /* The shim cannot hide the port from libfabric. */
    setenv("FI_PROVIDER", "^verbs", true);
    capture_messages();
    start();
    check_traffic();
    finalize();
    const char *said = captured_messages();
    CHECK_EQ(count_lines(said), my_rank == 0);
    if (my_rank == 0)
        check_contains(said, "is not active");

    struct photon_config_t config = default_config();
    setenv("PHOTON_TRANSPORT", "verbs", true);
    FAILS(try_start(&config));
    check_contains(photon_last_error(), "is not active");
}
