/* Paths that fail: for a while, which costs nothing, or for longer, which is reported in time. */
#include "harness/endpoints.h"
#include "harness/hosts.h"

#include <stdlib.h>

/* Rank 0 puts to rank 1, and says whether that completed. */
static bool put_arrives(struct ring ring) {
    return try_put(1, ring.source, ring.next_target, 1, 0, NO_RCE) == PHOTON_OK &&
           await_event_or_error(1, EVQ, NULL).result == PHOTON_OK;
}

/* A failed connection may leave one more error event, for ids that may have been lost. */
static void discard_errors(void) {
    while (try_probe(next_rank, EVQ, NULL).result != PHOTON_OK) {
    }
}

/* Collective. */
static void check_connects_afresh(struct ring ring) {
    barrier();
    while (photon_peer_status(next_rank) != PHOTON_OK)
        sleep_ms(10);
    discard_errors();
    barrier();
    check_traffic_on(ring);
}

static void check_put_fails_between(struct ring ring, double least, double most, const char *words) {
    double began = seconds_now();
    CHECK(!put_arrives(ring));
    double took = seconds_now() - began;
    if (took < least || took > most)
        fail("the failure came after %.2f s, and not after %.2f to %.2f s", took, least, most);
    check_blames_the_network(words);
    discard_errors();
}

static void mend_later(int milliseconds) {
    sleep_ms(milliseconds);
    clear_filter();
    shell("ip link set dev eth0 up");
}

CASE(first_contact_waits_for_each_kind_of_trouble_to_pass, ON_TWO_HOSTS) {
    join_hosts();
    for (int trouble = 0; trouble < 4; trouble++) {
        struct ring ring = start_ring(MEDIUM);
        bool is_mine = my_rank == (trouble > 0);
        if (is_mine && trouble < 2)
            shell("ip link set dev eth0 down");
        else if (is_mine)
            filter_input(trouble == 2 ? "drop" : "meta l4proto tcp reject");
        barrier();
        pthread_t mender = is_mine ? spawn(mend_later, 900) : 0;
        CHECK(my_rank == 1 || put_arrives(ring));
        if (is_mine)
            join(mender);
        finish();
    }
}

CASE(firewall_is_reported_with_the_port_and_later_forgotten, ON_TWO_HOSTS) {
    join_hosts();
    double timeout = set_timeout(1);
    setenv("PHOTON_TCP_PORTS", "7001", true);
    struct ring ring = start_ring(LARGE);
    const struct {
        const char *rule, *words;
        double least;
    } kinds[] = {
        {"drop", SUBNET "2:7001: nothing answers", timeout},
        {"meta l4proto tcp reject", SUBNET "2:7001: a firewall rejects", timeout},
        {"meta l4proto tcp reject with tcp reset", SUBNET "2:7001: the connection was refused", 0},
    };
    for (size_t i = 0; i < COUNT_OF(kinds); i++) {
        if (my_rank == 1)
            filter_input(kinds[i].rule);
        barrier();
        if (my_rank == 0)
            check_put_fails_between(ring, kinds[i].least, 2 * timeout, kinds[i].words);
        barrier();
        clear_filter();
    }
    check_connects_afresh(ring);
}

CASE(address_that_both_hosts_have_is_blamed_on_nat, ON_TWO_HOSTS) {
    wire_hosts();
    shell("ip address add 172.17.0.2/16 dev eth0");
    /* With one port, a rank that calls the other reaches itself. */
    const char *const ports[] = {"", "7001"};
    for (size_t i = 0; i < COUNT_OF(ports); i++) {
        setenv("PHOTON_TCP_PORTS", ports[i], true);
        start();
        FAILS(photon_peer_transport(next_rank, &(const char *){0}));
        check_blames_the_network("172.17.0.2:");
        check_blames_the_network("NAT");
        barrier();
        finalize();
    }
}

/* The hosts' timeouts differ, so one gives up while the other still holds the old connection. */
CASE(outage_longer_than_the_timeout_is_not_final, ON_TWO_HOSTS) {
    join_hosts();
    double timeout = set_timeout(my_rank == 0 ? 2 : 60);
    struct ring ring = start_ring(LARGE);
    check_traffic_on(ring);
    blank(ring.target);
    if (my_rank == 1)
        filter_input("drop");
    barrier();
    if (my_rank == 0)
        check_put_fails_between(ring, timeout / 4, 2 * timeout, "stopped answering");
    barrier();
    clear_filter();
    /* What was reported as failed does not arrive once the network is back. */
    sleep_ms(1500);
    check_blank(ring.target);
    barrier();
    CHECK(my_rank == 1 || put_arrives(ring));
    check_connects_afresh(ring);
}

/* Rank 1 still reaches rank 0, and keeps repeating the last message of its call, because it never
 * sees that acknowledged. Those packets do not show that it hears anything. */
CASE(outage_in_one_direction_is_not_blamed_on_the_mtu, ON_TWO_HOSTS) {
    join_hosts();
    double timeout = set_timeout(my_rank == 0 ? 2 : 60);
    struct ring ring = start_ring(LARGE);
    if (my_rank == 1) {
        filter_input("tcp flags == ack meta length < 64 drop");
        struct ring small = ring_slice(ring, 0, SMALL);
        PUT(0, small.source, small.next_target, 1, 0, NO_RCE);
        expect_local(1);
        filter_input("drop");
    }
    barrier();
    if (my_rank == 0)
        check_put_fails_between(ring, timeout / 4, 2 * timeout, "stopped answering");
    barrier();
    clear_filter();
    barrier();
    CHECK(my_rank == 1 || put_arrives(ring));
    check_connects_afresh(ring);
}

CASE(reset_by_a_firewall_is_no_death, ON_TWO_HOSTS) {
    join_hosts();
    struct ring ring = start_ring(LARGE);
    check_traffic_on(ring);
    if (my_rank == 1)
        filter_input("meta l4proto tcp reject with tcp reset");
    barrier();
    if (my_rank == 0)
        check_put_fails_between(ring, 0, 5 * settings.patience, "reset");
    barrier();
    clear_filter();
    barrier();
    CHECK(my_rank == 1 || put_arrives(ring));
    check_connects_afresh(ring);
}

CASE(wrong_mtu_is_named_at_both_ends, ON_TWO_HOSTS) {
    join_hosts();
    shell("ip link set dev eth0 mtu 9000 gso_max_segs 1");
    filter_input("meta length > 1500 drop");
    barrier();
    double timeout = set_timeout(2);
    /* So many addresses make the exchange's own messages long. */
    shell("for n in $(seq 100); do echo address add 203.0.113.$n/32 dev eth0; done | ip -batch -");
    start_with(meeting_at(FIRST_HOST ":7000"));
    struct ring ring = new_ring(LARGE);
    check_put_round(ring_slice(ring, 0, SMALL));
    if (my_rank == 0)
        check_put_fails_between(ring, timeout, 2 * timeout, "MTU");
    while (my_rank == 1 && photon_peer_status(0) == PHOTON_OK)
        sleep_ms(10);
    check_blames_the_network("MTU");
    check_blames_the_network(SUBNET);
    discard_errors();
    barrier();
    finalize();
}

CASE(stopped_peer_with_a_full_window_is_no_broken_path, ON_TWO_HOSTS) {
    join_hosts();
    double timeout = set_timeout(2);
    struct ring ring = start_ring(16 * MIB);
    check_put_round(ring_slice(ring, 0, SMALL));
    if (my_rank == 0) {
        stop_rank(1);
        PUT(1, ring.source, ring.next_target, 1, 0, NO_RCE);
        sleep_ms((int)(1750 * timeout));
        resume_rank(1);
        expect_local(1);
    }
}

CASE(endpoint_waits_for_its_link_and_then_names_the_address, ON_TWO_HOSTS) {
    photonEndpoint endpoint;
    join_hosts();
    double timeout = set_timeout(1);
    if (my_rank == SERVER) {
        OK(photon_listen(NULL, 7000, NULL, &listener));
        filter_input("drop");
    }
    barrier();
    if (my_rank == CLIENT) {
        double began = seconds_now();
        FAILS(photon_connect(FIRST_HOST, 7000, NULL, FOR_EVER, &endpoint));
        CHECK(seconds_now() - began < 2 * timeout);
        check_blames_the_network(FIRST_HOST ":7000: nothing answers");
        shell("ip link set dev eth0 down");
        TIMES_OUT(200, photon_connect(FIRST_HOST, 7000, NULL, 200, &endpoint));
        check_blames_the_network(FIRST_HOST ":7000: there is no route");
    }
    barrier();
    pthread_t mender = spawn(mend_later, 300);
    if (my_rank == CLIENT)
        OK(photon_connect(FIRST_HOST, 7000, NULL, 20000, &endpoint));
    else
        OK(photon_accept(listener, FOR_EVER, &endpoint));
    join(mender);
    barrier();
}
