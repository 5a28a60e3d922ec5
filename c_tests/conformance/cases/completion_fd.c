/* photon_completion_fd. A wake-up that is lost shows as a job that misses its deadline. */
#include "harness/harness.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <sys/epoll.h>
#include <unistd.h>

static int completion_fd(void) {
    int fd = -1;
    OK(photon_completion_fd(&fd));
    return fd;
}

static bool is_readable_within(int timeout_ms) {
    struct pollfd entry = {.fd = completion_fd(), .events = POLLIN};
    int count;
    while ((count = poll(&entry, 1, timeout_ms)) < 0)
        CHECK_EQ(errno, EINTR);
    return count == 1;
}

static void await_readable(void) {
    CHECK(is_readable_within(-1));
}

/* The thread that queued the last event may only now be raising the descriptor for it. */
static void probe_until_unreadable(void) {
    do
        CHECK(!probe(PHOTON_ANY_SOURCE, PHOTON_PROBE_ANY).found);
    while (is_readable_within(0));
}

CASE(it_is_readable_for_ids_and_not_for_other_traffic, .max_ranks = 3) {
    struct ring ring = start_ring(LARGE);
    CHECK(!is_readable_within(0));
    FOR_EACH_SIZE(size) {
        struct ring part = ring_slice(ring, 0, size);
        PUT(next_rank, part.source, part.next_target, 0, 0, NO_LCE | NO_RCE);
        OK(photon_barrier());
        CHECK(!is_readable_within(0));
    }
    FOR_EACH_SIZE(size) {
        struct ring part = ring_slice(ring, 0, size);
        barrier();
        GET(next_rank, part.target, part.next_source, 1, 0, NO_RCE);
        await_readable();
        expect_local(1);
        probe_until_unreadable();
        barrier();

        PUT(next_rank, part.source, part.next_target, 0, 2, NO_LCE);
        await_readable();
        /* A probe that finds nothing in one queue must not hide what is in the other. */
        CHECK(!probe(PHOTON_ANY_SOURCE, EVQ).found);
        await_readable();
        expect_remote(2, previous_rank);
        probe_until_unreadable();
    }
}

CASE(it_shows_an_earlier_id_and_ends_with_the_job, EXACTLY(1)) {
    start();
    notify(0, 7);
    OK(photon_flush(0));
    int fd = completion_fd();
    CHECK(fd > 2 && fd == completion_fd() && fcntl(fd, F_GETFD) == FD_CLOEXEC);
    await_readable();
    expect_remote(7, 0);
    int found, source;
    photon_cid id;
    do
        OK(photon_wait_completion(0, &found, NULL, &id, &source, NULL, PHOTON_PROBE_ANY, 0));
    while (is_readable_within(0));
    finalize();
    CHECK_EQ(fcntl(fd, F_GETFD), -1);
}

/* Each rank sleeps before nearly every id, and only an edge wakes it. */
CASE(token_goes_round_ranks_that_sleep_in_epoll) {
    start();
    int set = epoll_create1(EPOLL_CLOEXEC);
    struct epoll_event entry = {.events = EPOLLIN | EPOLLET};
    CHECK_EQ(epoll_ctl(set, EPOLL_CTL_ADD, completion_fd(), &entry), 0);
    for (uint64_t lap = 0; lap < 10 + scaled(1000) / rank_count; lap++) {
        if (my_rank == 0)
            notify(next_rank, lap);
        struct event event;
        while (!(event = probe(PHOTON_ANY_SOURCE, LEDGER)).found)
            CHECK(epoll_wait(set, &entry, 1, -1) == 1 || errno == EINTR);
        CHECK_EQ(event.id.u64, lap);
        if (my_rank != 0)
            notify(next_rank, lap);
    }
    close(set);
}

CASE(messages_offers_and_requests_count_once_they_have_been_polled_for, EXACTLY(2),
     .may_print = true) {
    struct ring ring = start_ring(SMALL);
    struct photon_status_t status;
    int found;
    completion_fd();
    OK(photon_wait(send_message(next_rank, ring.source)));
    OK(photon_barrier());
    CHECK(!is_readable_within(0));
    receive_message(NULL, ring.target);

    CHECK(!has_message(NULL));
    barrier();
    OK(photon_wait(send_message(next_rank, ring.source)));
    await_readable();
    receive_message(NULL, ring.target);
    probe_until_unreadable();

    FAILS(photon_probe_ledger(previous_rank, &found, PHOTON_RECV_LEDGER, &status));
    barrier();
    photon_rid posted = post_recv(next_rank, ring.target, 1);
    await_readable();
    photon_rid handle = wait_recv(previous_rank, 1);
    probe_until_unreadable();

    CHECK(!is_done(posted));
    barrier();
    release_handle(handle, previous_rank);
    await_readable();
    await_done(posted);
    probe_until_unreadable();
}

CASE(failed_operation_makes_it_readable, EXACTLY(2), .may_print = true) {
    struct ring ring = start_ring(SMALL);
    check_transport_to(next_rank);
    barrier();
    if (my_rank == 0) {
        uint64_t one = 1;
        stop_rank(1);
        ATOMIC(1, BYTES_IN(one), ring.next_target, PHOTON_UINT64, PHOTON_ATOMIC_SUM, 5, 0, NO_RCE);
        completion_fd();
        probe_until_unreadable();
        kill_rank(1);
        await_readable();
        expect_failed_operation(PHOTON_OK, 5, 1);
    }
    barrier();
    finalize();
}
