/*
 * Networks that mislead or break. These cases rewire the namespaces that --hosts makes, so they
 * run one at a time, and put back what they change.
 */
#include "harness/harness.h"

#include <stdio.h>
#include <stdlib.h>

#define ON_FOUR_HOSTS EXACTLY(8), .only_by_name = true

static int host_of_rank(int rank) {
    return host_of(&settings, rank);
}

static bool leads_its_host(void) {
    CHECK_EQ(settings.hosts, 4);
    return host_of_rank(previous_rank) != host_of_rank(my_rank);
}

static void run_ip(const char *commands) {
    FILE *ip = popen("PATH=$PATH:/usr/sbin:/sbin ip -batch -", "w");
    CHECK(ip && fputs(commands, ip) >= 0);
    CHECK_EQ(pclose(ip), 0);
}

/*
 * Ahead of the interface that works, each host gets the address of Docker's bridge, and one in a
 * subnet that all seem to share and that swallows every packet.
 */
static void add_misleading_interfaces(void) {
    char commands[1024];
    int length = sprintf(commands, "link add name docker0 index 10 up type veth peer name void\n"
                                   "link set dev void up\n"
                                   "address add 172.17.0.1/16 dev docker0\n"
                                   "address add 203.0.113.%d/24 dev docker0\n",
                         host_of_rank(my_rank) + 1);
    for (int host = 0; host < settings.hosts; host++)
        length += sprintf(commands + length,
                          "neighbour add 203.0.113.%d lladdr 02:00:00:00:00:01 dev docker0\n",
                          host + 1);
    run_ip(commands);
}

CASE(working_path_is_found_behind_a_duplicate_bridge_address, ON_FOUR_HOSTS) {
    if (leads_its_host())
        add_misleading_interfaces();
    barrier();
    start();
    double began = seconds_now();
    for (int peer = 0; peer < rank_count; peer++)
        check_transport_to(peer);
    CHECK(seconds_now() - began < 5.0 * settings.patience);
    check_traffic();
    finish();
    if (leads_its_host())
        run_ip("link delete dev docker0\n");
}

CASE(hosts_reach_each_other_by_ipv6_alone, ON_FOUR_HOSTS) {
    char command[128];
    sprintf(command, "address add 2001:db8::%d/64 dev eth0 nodad\n", host_of_rank(my_rank) + 1);
    if (leads_its_host())
        run_ip(command);
    barrier();
    setenv("PHOTON_TCP_INTERFACE", "2001:db8::/64", true);
    start();
    check_traffic();
    finish();
    if (leads_its_host())
        run_ip("address flush dev eth0 to 2001:db8::/64\n");
}

enum { CUT_HOST = 3, TIMEOUT_SECONDS = 3 };

static bool is_cut_off_from(int peer) {
    return (host_of_rank(my_rank) == CUT_HOST) != (host_of_rank(peer) == CUT_HOST);
}

/* Each of the puts ends, one way or the other. */
static int count_failures(int puts) {
    int failures = 0;
    for (int i = 0; i < puts; i++) {
        struct event event;
        event.result = photon_wait_completion(PHOTON_ANY_SOURCE, &event.found, NULL, &event.id,
                                              &event.source, NULL, EVQ, -1);
        failures += event.result == PHOTON_ERROR;
        CHECK(event.found || is_cut_off_from(event.source));
    }
    return failures;
}

CASE(cut_link_fails_its_pairs_in_time_and_no_others, ON_FOUR_HOSTS, .may_print = true) {
    enum { PUTS = 200 };
    int far_rank = (my_rank + 2) % rank_count;
    setenv("PHOTON_TIMEOUT", "3", true);
    struct ring ring = start_ring(MIB);
    buffer far_target = buffer_of(far_rank, ring.target);
    for (int peer = 0; peer < rank_count; peer++)
        check_transport_to(peer);
    barrier();

    bool cuts = leads_its_host() && host_of_rank(my_rank) == CUT_HOST;
    for (int i = 0; i < PUTS; i++) {
        if (i == PUTS / 2) {
            if (cuts)
                run_ip("link set dev eth0 down\n");
            barrier();
        }
        PUT(far_rank, slice(ring.source, 0, i % 10 ? MEDIUM : MIB), far_target, i, 0, NO_RCE);
    }
    double cut = seconds_now();
    int failures = count_failures(PUTS);
    CHECK(is_cut_off_from(far_rank) ? failures >= PUTS / 2 : failures == 0);

    /* Idle connections notice too. */
    for (int peer = 0; peer < rank_count; peer++) {
        while (is_cut_off_from(peer) && photon_peer_status(peer) == PHOTON_OK)
            sleep_ms(10);
        if (is_cut_off_from(peer))
            check_contains(photon_last_error(), "stopped answering");
    }
    CHECK(seconds_now() - cut < TIMEOUT_SECONDS + 0.5 * settings.patience);

    int reachable = 0;
    for (int peer = 0; peer < rank_count; peer++)
        if (!is_cut_off_from(peer)) {
            notify(peer, 1);
            reachable++;
        }
    while (reachable--)
        CHECK(!is_cut_off_from(await_event(LEDGER).source));
    barrier();
    finalize();
    if (cuts)
        run_ip("link set dev eth0 up\n");
}
