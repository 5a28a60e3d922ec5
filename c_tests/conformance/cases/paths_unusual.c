/* Hosts with awkward names, addresses and ports, on which a job still works. */
#include "harness/endpoints.h"
#include "harness/hosts.h"

#include <stdio.h>
#include <stdlib.h>

#define EVERYWHERE "src 0.0.0.0 or src [::]"

static void check_job_works(struct photon_config_t config) {
    start_with(config);
    check_put_round(new_ring(LARGE));
    finish();
}

/* Collective: rank 0 listens at `listened`, and rank 1 connects to `called`. */
static void check_endpoints_meet(const char *listened, const char *called) {
    photonEndpoint endpoint;
    if (my_rank == SERVER)
        OK(photon_listen(listened, 7000, NULL, &listener));
    barrier();
    if (my_rank == SERVER) {
        OK(photon_accept(listener, FOR_EVER, &endpoint));
        OK(photon_listener_close(listener));
    } else {
        OK(photon_connect(called, 7000, NULL, FOR_EVER, &endpoint));
    }
    barrier();
    OK(photon_endpoint_close(endpoint));
}

/* Half of the bridges have the same address on both hosts. The rest swallow every packet. */
CASE(the_last_of_eighty_addresses_is_found, ON_TWO_HOSTS) {
    join_hosts();
    shell("ip link add name bridges index 10 up type veth peer name void; ip link set dev void up\n"
          "for n in $(seq 40); do\n"
          "  echo address add 172.16.$n.1/24 dev bridges\n"
          "  echo address add 10.0.$n.%d/24 dev bridges\n"
          "  echo neighbour add 10.0.$n.%d lladdr 02:00:00:00:00:01 dev bridges\n"
          "done | ip -batch -",
          my_rank + 1, next_rank + 1);
    barrier();
    set_timeout(5);
    check_job_works(default_config());
    check_job_works(meeting_at(FIRST_HOST ":7000"));
}

CASE(host_whose_own_name_is_loopback_is_reached_by_it, ON_TWO_HOSTS) {
    join_hosts();
    set_host_names(my_rank == 0 ? "127.0.1.1 first\n" : FIRST_HOST " first\n");
    check_job_works(meeting_at("first:7000"));
    check_endpoints_meet("first", "first");
}

CASE(localhost_and_loopback_addresses_listen_on_loopback_alone, ON_TWO_HOSTS) {
    const char *const hosts[][2] = {{"localhost", "127.0.1.1"}, {"LOCALHOST.localdomain", "[::1]"}};
    join_hosts();
    set_host_names("127.0.0.1 localhost localhost.localdomain alias\n");
    set_timeout(1);
    for (int i = 0; i < 2; i++) {
        char root[64];
        sprintf(root, "%s:7000", hosts[my_rank][i]);
        OK(photon_listen(hosts[my_rank][i], 7001, NULL, &listener));
        CHECK(count_listeners("sport 7001") == 1 && count_listeners(EVERYWHERE) == 0);
        OK(photon_listener_close(listener));
        struct photon_config_t config = meeting_at(root);
        config.address = 0;
        FAILS(try_start(&config));
        check_contains(photon_last_error(), my_rank && i ? "listened on [::1]" : "listened on 127.");
    }
    /* With no secret, an alias of loopback may be all that keeps strangers out. */
    OK(photon_listen("alias", 7001, NULL, &listener));
    CHECK_EQ(count_listeners(EVERYWHERE), 0);
}

static void learn_name_later(int milliseconds) {
    sleep_ms(milliseconds);
    set_host_names(FIRST_HOST " first\n");
}

CASE(name_that_resolves_late_is_waited_for, ON_TWO_HOSTS) {
    join_hosts();
    for (int is_job = 0; is_job < 2; is_job++) {
        set_host_names("");
        pthread_t learner = spawn(learn_name_later, 300 + 300 * my_rank);
        if (is_job)
            check_job_works(meeting_at("first:7000"));
        else
            check_endpoints_meet("first", "first");
        join(learner);
    }
}

CASE(every_form_of_address_serves, ON_TWO_HOSTS) {
    const char *const hosts[] = {"[fe80::1%eth0]", "[fe80::1]", "[2001:db8::1]",
                                 "[::ffff:" FIRST_HOST "]", "[" FIRST_HOST "]"};
    wire_hosts();
    /* At first the hosts have link-local addresses and no others. */
    shell("ip address add fe80::%d/64 dev eth0 nodad", my_rank + 1);
    barrier();
    check_job_works(default_config());
    for (size_t i = 0; i < COUNT_OF(hosts); i++) {
        if (i == 2)
            shell("ip address add 2001:db8::%d/64 dev eth0 nodad\n"
                  "ip address add " SUBNET "%d/24 dev eth0",
                  my_rank + 1, my_rank + 1);
        barrier();
        char root[64];
        sprintf(root, "%s:7000", hosts[i]);
        check_job_works(meeting_at(root));
        check_endpoints_meet(hosts[i], hosts[i]);
    }
}

CASE(root_may_be_an_address_that_nat_forwards, ON_TWO_HOSTS) {
    join_hosts();
    if (my_rank == 1)
        shell("ip route add default dev eth0; nft 'table ip test { chain out { type nat hook output "
              "priority 0; ip daddr 203.0.113.1 dnat to " FIRST_HOST "; }; }'");
    check_job_works(meeting_at("203.0.113.1:7000"));
}

CASE(one_open_port_for_each_rank_is_enough, ON_TWO_HOSTS) {
    join_hosts();
    filter_input("tcp flags == syn tcp dport != 7000-7001 drop");
    setenv("PHOTON_TCP_PORTS", "7000-7001", true);
    start_with(meeting_at(FIRST_HOST ":7000"));
    check_traffic();
    CHECK(count_listeners("sport 7001") == 1 && count_listeners("sport != 7001") == 0);

    uint16_t port;
    photonListener second;
    OK(photon_listen(NULL, 0, NULL, &listener));
    OK(photon_listener_port(listener, &port));
    CHECK_EQ(port, 7000);
    FAILS(photon_listen(NULL, 0, NULL, &second));
    check_contains(photon_last_error(), "PHOTON_TCP_PORTS=7000-7001");
}

static void close_listener_later(int milliseconds) {
    sleep_ms(milliseconds);
    OK(photon_listener_close(listener));
}

CASE(init_waits_for_a_port_and_then_names_the_range, ON_TWO_HOSTS) {
    join_hosts();
    setenv("PHOTON_TCP_PORTS", "7001", true);
    OK(photon_listen(NULL, 0, NULL, &listener));
    set_timeout(1);
    struct photon_config_t config = default_config();
    FAILS(try_start(&config));
    check_contains(photon_last_error(), "no port of PHOTON_TCP_PORTS=7001 is free");
    set_timeout(20);
    pthread_t closer = spawn(close_listener_later, 300);
    check_job_works(config);
    join(closer);
}

/* The ranks share a namespace whose loopback is down. */
CASE(host_with_no_network_runs_a_job, ON_TWO_HOSTS) {
    share_empty_network();
    const char *const transports[] = {"shm", "tcp"}, *name;
    for (int has_other_interface = 0; has_other_interface < 2; has_other_interface++) {
        for (size_t i = 0; i < COUNT_OF(transports); i++) {
            setenv("PHOTON_TRANSPORT", transports[i], true);
            start_with(meeting_at("127.0.0.1:7000"));
            check_traffic();
            OK(photon_peer_transport(next_rank, &name));
            check_contains(name, transports[i]);
            barrier();
            finalize();
        }
        /* With one, even binding to loopback fails. */
        if (my_rank == 0 && !has_other_interface)
            shell("ip link add name eth0 type veth; ip address add " FIRST_HOST "/24 dev eth0");
        barrier();
    }
}
