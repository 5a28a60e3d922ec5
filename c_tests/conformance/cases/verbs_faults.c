/* The adapter fails a connection while both ranks live. Another is made, and nothing is lost. */
#include "harness/harness.h"
#include "shim/shim.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

#define WITH_A_FAULT EXACTLY(2), .transports = "verbs", .adapter = "plain", .may_print = true

static struct ring start_connected(size_t size) {
    struct ring ring = start_ring(size);
    check_put_round(ring);
    barrier();
    return ring;
}

CASE(failed_work_request_is_done_again_and_costs_one_line, WITH_A_FAULT) {
    struct ring ring = start_connected(LARGE);
    const long queue_pairs = shim_counts().queue_pairs;
    capture_messages();
    if (my_rank == 0)
        shim_spoil_next_transfer();
    check_put_round(ring);
    barrier();
    const char *said = captured_messages();
    CHECK_EQ(shim_counts().queue_pairs, queue_pairs);
    CHECK_EQ(count_lines(said), my_rank == 0);
    if (my_rank == 0) {
        check_contains(said, shim_first_failure());
        check_contains(said, "made again by verbs");
    }
}

/* Nothing is in flight, so only the event can tell. The shim can raise it only on Soft-RoCE. */
CASE(asynchronous_error_on_soft_roce, WITH_A_FAULT, .only_by_name = true) {
    struct ring ring = start_connected(LARGE);
    capture_messages();
    if (my_rank == 0) {
        linger();
        shim_break_newest_queue_pair();
    }
    linger();
    barrier();
    check_put_round(ring);
    barrier();
    CHECK_EQ(count_lines(captured_messages()), my_rank == 0);
}

/* The queue pair may fail before the target has seen it work. */
CASE(refused_first_access_fails_alone, WITH_A_FAULT) {
    struct ring ring = start_ring(MEDIUM);
    buffer gone = new_registered(MEDIUM), stale = buffer_of(next_rank, gone);
    unregister_range(gone);
    barrier();
    if (my_rank == 0) {
        PUT(1, ring.source, stale, 1, 1, 0);
        PUT(1, ring.source, ring.next_target, 2, 2, 0);
        expect_failed_operation(PHOTON_OK, 1, 1);
        expect_local(2);
    } else {
        expect_remote(2, 0);
        check_pattern(ring.target, pattern(0, 0));
    }
}

CASE(short_put_from_a_guard_page_fails_alone, WITH_A_FAULT) {
    struct ring ring = start_connected(MEDIUM);
    void *guard = mmap(NULL, SMALL, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    FAILS(try_put(next_rank, buffer_at(guard, 8), ring.next_target, 1, 2, 0));
    check_put_round(ring);
}

enum { BATCHES = 4, BATCH = 12, IDS_PER_ROUND = 3 };

/* Both ranks stream everything that must take effect exactly once, and `disturb` the path meanwhile. */
static void check_stream_through(void (*disturb)(size_t batch)) {
    struct ring ring = start_connected(LARGE);
    buffer one = new_registered(8), sum = new_registered(8), fetched = new_registered(LARGE);
    *(uint64_t *)bytes_of(one) = 1;
    *(uint64_t *)bytes_of(sum) = 0;
    buffer next_sum = buffer_of(next_rank, sum);
    for (size_t batch = 0; batch < BATCHES; batch++) {
        photon_rid offer = post_recv(previous_rank, ring.target, 0), handle = wait_recv(next_rank, 0);
        for (size_t i = 0; i < BATCH * IDS_PER_ROUND; i += IDS_PER_ROUND) {
            if (i == BATCH / 2 * IDS_PER_ROUND)
                disturb(batch);
            PUT(next_rank, ring.source, ring.next_target, i, i, 0);
            GET(next_rank, fetched, ring.next_source, i + 1, i + 1, 0);
            ATOMIC(next_rank, one, next_sum, PHOTON_UINT64, PHOTON_ATOMIC_SUM, i + 2, i + 2, 0);
        }
        os_put(handle, next_rank, ring.source, 0);
        await_done(handle);
        send_fin(handle, next_rank);
        expect_locals(BATCH * IDS_PER_ROUND);
        expect_remotes(BATCH * IDS_PER_ROUND, previous_rank);
        await_done(offer);
        CHECK_EQ(*(uint64_t *)bytes_of(sum), (batch + 1) * BATCH);
        check_pattern(ring.target, pattern(previous_rank, 0));
        check_pattern(fetched, pattern(next_rank, 0));
        blank(ring.target);
        blank(fetched);
        barrier();
    }
}

static void spoil_at_one_end_or_both(size_t batch) {
    if (batch >> my_rank & 1)
        shim_spoil_next_transfer();
}

CASE(stream_outlasts_failed_work_requests, WITH_A_FAULT) {
    check_stream_through(spoil_at_one_end_or_both);
}

static void narrow_the_path(size_t batch) {
    if (batch == 1 && my_rank == 1)
        shim_limit_path_mtu(1500);
}

CASE(stream_moves_to_tcp_when_its_path_fails_for_good, WITH_A_FAULT) {
    setenv("PHOTON_TRANSPORT", "verbs,tcp", true);
    check_stream_through(narrow_the_path);
    snprintf(settings.transport, sizeof settings.transport, "tcp");
}

static void widen_the_path_soon(int unused) {
    (void)unused;
    sleep_ms(1000);
    shim_limit_path_mtu(0);
}

static void narrow_the_path_for_a_while(size_t batch) {
    narrow_the_path(batch);
    if (batch == 1)
        pthread_detach(spawn(widen_the_path_soon, 0));
}

CASE(stream_outlasts_an_outage_with_no_other_path, WITH_A_FAULT) {
    check_stream_through(narrow_the_path_for_a_while);
}

static void set_interface(const char *state) {
    char command[64];
    snprintf(command, sizeof command, "ip link set rdma0 %s", state);
    CHECK_EQ(system(command), 0);
}

static void pull_the_first_device(size_t batch) {
    if (batch == 1 && my_rank == 0)
        set_interface("down");
}

/* This changes the machine's network, so it is for the virtual machine alone, with two devices. */
CASE(stream_moves_to_the_other_port_when_one_is_pulled, EXACTLY(2), .transports = "verbs",
     .may_print = true, .only_by_name = true) {
    check_contains(read_file("/proc/sys/kernel/hostname"), "softroce");
    setenv("PHOTON_TIMEOUT", "8", true);
    check_stream_through(pull_the_first_device);
    if (my_rank == 0)
        set_interface("up");
    barrier();
}

CASE(first_connection_waits_for_its_port_on_soft_roce, EXACTLY(2), .transports = "verbs",
     .may_print = true, .only_by_name = true) {
    check_contains(read_file("/proc/sys/kernel/hostname"), "softroce");
    struct ring ring = start_ring(LARGE);
    barrier();
    if (my_rank == 0) {
        set_interface("down");
        PUT(1, ring.source, ring.next_target, 1, 2, 0);
        sleep_ms(1000);
        set_interface("up");
        expect_local(1);
    } else {
        expect_remote(2, 0);
    }
}

#define WITH_A_NARROW_PATH EXACTLY(2), .transports = "verbs", .adapter = "plain", .may_print = true

/* Each direction in turn, since either end may be the one whose packets are dropped. */
CASE(path_that_drops_long_packets_is_passed_over, WITH_A_NARROW_PATH) {
    setenv("PHOTON_TRANSPORT", "verbs,tcp", true);
    snprintf(settings.transport, sizeof settings.transport, "tcp");
    for (int narrow = 0; narrow < rank_count; narrow++) {
        shim_limit_path_mtu(my_rank == narrow ? 1500 : 0);
        capture_messages();
        start();
        if (my_rank == 0)
            check_transport_to(1);
        barrier();
        check_put_round(new_ring(LARGE));
        finish();
        const char *said = captured_messages();
        if (my_rank == narrow)
            check_contains(said, "allows their MTU");
    }
}

CASE(path_that_drops_only_the_longest_packets_fails_once, WITH_A_NARROW_PATH) {
    shim_limit_path_mtu(3000);
    struct ring ring = start_connected(LARGE);
    check_put_round(ring);
    barrier();
    capture_messages();
    check_put_round(ring);
    check_put_round(ring);
    barrier();
    CHECK_EQ(count_lines(captured_messages()), 0);
}

CASE(path_that_stops_carrying_long_packets_is_named, WITH_A_NARROW_PATH) {
    shorten_timeout();
    struct ring ring = start_connected(LARGE);
    OK(photon_flush(next_rank));
    barrier();
    if (my_rank == 0) {
        shim_limit_path_mtu(1500);
        capture_messages();
        expect_failed_operation(try_put(1, ring.source, ring.next_target, 1, 2, 0), 1, 1);
        check_contains(captured_messages(), "allows their MTU");
        shim_limit_path_mtu(0);
    }
    barrier();
    /* The path works again, and the next post finds that out. */
    if (my_rank == 0) {
        PUT(1, ring.source, ring.next_target, 3, 0, NO_RCE);
        expect_local(3);
    }
    barrier();
    discard_events(next_rank);
    finalize();
}
