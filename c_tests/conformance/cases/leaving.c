/* What finalize and exit do about work that is not finished. */
#include "harness/harness.h"

#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

enum { LEAVER = 0, OTHER = 1 };

static struct ring ring;

/* Far more than any ring or socket takes. */
static void post_to_a_stopped_peer(void) {
    stop_rank(OTHER);
    for (size_t i = 0; i < 5000; i++)
        PUT(OTHER, ring.source, ring.next_target, i, i, 0);
}

static void leave_a_stopped_peer(int by_exit) {
    shorten_timeout();
    ring = start_ring(MEDIUM);
    check_put_round(ring);
    barrier();
    if (my_rank == OTHER)
        return;
    post_to_a_stopped_peer();
    if (by_exit)
        exit(EXIT_SUCCESS);
    FAILS(photon_finalize());
    CHECK(!photon_initialized());
}

static void check_says_what_was_left(const char *text) {
    check_contains(text, "rank 1 has taken nothing for");
    check_contains(text, "operations are left for it");
}

CASE(finalize_says_how_much_was_left_for_a_stopped_peer, EXACTLY(2), .may_print = true) {
    leave_a_stopped_peer(false);
    if (my_rank == LEAVER) {
        check_says_what_was_left(photon_last_error());
        resume_rank(OTHER);
    }
    barrier();
    if (my_rank == OTHER)
        finalize();
}

CASE(exit_says_how_much_was_left_for_a_stopped_peer, EXACTLY(2), .may_print = true) {
    if (my_rank == LEAVER) {
        capture_messages();
        play_rank_in_child(leave_a_stopped_peer, true);
        check_says_what_was_left(captured_messages());
        resume_rank(OTHER);
    } else {
        leave_a_stopped_peer(true);
    }
    barrier();
    if (my_rank == OTHER)
        finalize();
}

/* The peer has room for one message at a time, and takes longer in all than the time-out. */
CASE(finalize_waits_for_as_long_as_the_peer_keeps_taking, EXACTLY(2)) {
    enum { STEPS = 6 };
    const int timeout_ms = shorten_timeout();
    setenv("PHOTON_MAX_UNRECEIVED", "1M", true);
    ring = start_ring(LARGE);
    for (int i = 0; i < STEPS && my_rank == LEAVER; i++)
        send_message(OTHER, ring.source);
    for (int i = 0; i < STEPS && my_rank == OTHER; i++) {
        sleep_ms(timeout_ms / 3);
        receive_message(NULL, ring.target);
        check_pattern(ring.target, pattern(LEAVER, 0));
    }
    finalize();
}

CASE(ranks_that_leave_with_too_many_messages_for_each_other_do_not_wait, EXACTLY(2)) {
    setenv("PHOTON_MAX_UNRECEIVED", "1M", true);
    ring = start_ring(LARGE);
    for (int i = 0; i < 8; i++)
        send_message(next_rank, ring.source);
    barrier();
    finalize();
}

static void post_until_refused(int unused) {
    (void)unused;
    int result;
    while ((result = try_put(OTHER, ring.source, ring.next_target, 1, 0, NO_RCE)) == PHOTON_OK)
        if (try_probe(OTHER, EVQ, NULL).remaining > 64)
            try_probe(OTHER, EVQ, NULL);
    CHECK_EQ(result, PHOTON_ERROR_NOINIT);
    pause();
}

/* If exit went on taking posts, it would last beyond the case's deadline. */
CASE(exit_takes_no_new_posts_from_other_threads, EXACTLY(2)) {
    setenv("PHOTON_TIMEOUT", "1000", true);
    ring = start_ring(scaled(LARGE));
    if (my_rank == LEAVER) {
        for (int i = 0; i < 3; i++)
            spawn(post_until_refused, i);
        sleep_ms(5);
        exit_now();
    }
    await_exit_of(LEAVER);
    finalize();
}

static void join_sum(photon_coll kind, int64_t *sum) {
    int64_t mine = my_rank + 1;
    int flags = is_blocking(kind) ? NO_LCE : 0;
    OK(try_join(begin_collective(WORLD, kind, 1, flags), BYTES_IN(mine), BYTES_IN(*sum),
                PHOTON_INT64, 0, PHOTON_COLL_OP_SUM));
}

static void check_leaver_passes_on_its_share(bool by_exit) {
    static int64_t sum = -1;
    start();
    if (my_rank == LEAVER)
        join_sum(PHOTON_COLL_IALLREDUCE, &sum);
    barrier();
    if (my_rank == LEAVER) {
        if (by_exit)
            exit_now();
        finalize();
        CHECK_EQ(sum, -1);
        return;
    }
    /* Finalize must have begun by now, for the check of the leaver's output. */
    linger();
    join_sum(PHOTON_COLL_ALLREDUCE, &sum);
    CHECK_EQ(sum, rank_count * (rank_count + 1) / 2);
    finalize();
}

CASE(finalize_passes_on_its_share_of_a_collective_and_writes_no_result, .min_ranks = 2) {
    check_leaver_passes_on_its_share(false);
}

CASE(exit_passes_on_its_share_of_a_collective, .min_ranks = 2) {
    check_leaver_passes_on_its_share(true);
}

/* The other members stay, and never join. In the largest job the deserter is no partner of ours. */
CASE(finalize_stops_when_a_member_leaves_without_joining, .min_ranks = 2) {
    const int deserter = rank_count - 1;
    int64_t sum;
    setenv("PHOTON_TIMEOUT", "1000", true);
    start();
    check_transport_to(LEAVER);
    barrier();
    if (my_rank == LEAVER)
        join_sum(PHOTON_COLL_IALLREDUCE, &sum);
    if (my_rank != LEAVER && my_rank != deserter)
        await_exit_of(LEAVER);
    finalize();
}

CASE(finalize_gives_up_on_a_member_that_never_joins, EXACTLY(2), .may_print = true) {
    shorten_timeout();
    start();
    if (my_rank == LEAVER) {
        int64_t sum;
        join_sum(PHOTON_COLL_IALLREDUCE, &sum);
        FAILS(photon_finalize());
        check_contains(photon_last_error(), "still needs rank 1");
    } else {
        await_exit_of(LEAVER);
        finalize();
    }
}

static void resume_soon(int rank) {
    linger();
    resume_rank(rank);
}

CASE(finalize_sends_an_atomic_and_stores_no_previous_value, EXACTLY(2), .breakers = "shm") {
    ring = start_ring(sizeof(uint64_t));
    const uint64_t *word = (uint64_t *)bytes_of(ring.target), before = *word;
    check_transport_to(next_rank);
    barrier();
    if (my_rank == LEAVER) {
        uint64_t previous = 7;
        photon_rid request;
        stop_rank(OTHER);
        OK(photon_fetch_add(OTHER, &ring.next_target, 1, &previous, &request));
        pthread_t resumer = spawn(resume_soon, OTHER);
        finalize();
        join(resumer);
        CHECK_EQ(previous, 7);
        return;
    }
    await_exit_of(LEAVER);
    CHECK_EQ(*word, before + 1);
    finalize();
}

/* It is shared with a child, so it can still be looked at when that has exited. */
static buffer fetched;

/* The owner cannot answer until leaving has begun. */
static void leave_with_a_get_outstanding(int by_exit) {
    deny_cross_memory(EPERM);
    ring = start_ring(LARGE);
    check_put_round(ring);
    barrier();
    if (my_rank == OTHER)
        return;
    stop_rank(OTHER);
    buffer into = register_range(fetched);
    GET(OTHER, slice(into, 0, SMALL), ring.next_source, 1, 0, NO_RCE);
    GET(OTHER, into, ring.next_source, 2, 0, NO_RCE);
    pthread_t resumer = spawn(resume_soon, OTHER);
    if (by_exit)
        exit(EXIT_SUCCESS);
    finalize();
    join(resumer);
}

static void check_get_is_abandoned(bool by_exit) {
    void *shared = mmap(NULL, LARGE, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    CHECK(shared != MAP_FAILED);
    blank(fetched = buffer_at(shared, LARGE));
    if (my_rank == LEAVER && by_exit)
        play_rank_in_child(leave_with_a_get_outstanding, by_exit);
    else
        leave_with_a_get_outstanding(by_exit);
    if (my_rank == LEAVER) {
        resume_rank(OTHER);
        linger();
        check_blank(fetched);
    }
    barrier();
    if (my_rank == OTHER)
        finalize();
}

/* An adapter's read cannot be stopped, so leaving waits for it instead. */
CASE(finalize_leaves_the_buffer_of_an_outstanding_get_alone, EXACTLY(2), .transports = "shm,tcp") {
    check_get_is_abandoned(false);
}

CASE(exit_leaves_the_buffer_of_an_outstanding_get_alone, EXACTLY(2), .transports = "shm,tcp") {
    check_get_is_abandoned(true);
}

enum { IN_FRAME = 16 << 10 };

/* Stands for a `main` that returns. The frames of `exit` then lie where its buffer was. */
__attribute__((noinline)) static void offer_a_buffer_in_this_frame(void) {
    static int64_t sum;
    uint8_t bytes[IN_FRAME];
    buffer_of(OTHER, register_range(BYTES_IN(bytes)));
    /* This keeps the exit waiting until the other rank has made its puts. */
    join_sum(PHOTON_COLL_IALLREDUCE, &sum);
    barrier();
}

CASE(puts_to_a_buffer_in_the_frame_of_main_fail_once_it_has_returned, EXACTLY(2),
     .transports = "shm,tcp", .may_print = true) {
    start();
    if (my_rank == LEAVER) {
        offer_a_buffer_in_this_frame();
        exit_now();
    }
    buffer source = fill(new_registered(IN_FRAME), pattern(my_rank, 0));
    buffer gone = buffer_of(LEAVER, source);
    barrier();
    linger();
    expect_failed_operation(try_put(LEAVER, source, gone, 1, 0, NO_RCE), 1, LEAVER);
    source.size = SMALL;
    gone = slice(gone, IN_FRAME - SMALL, SMALL);
    expect_failed_operation(try_put(LEAVER, source, gone, 2, 0, NO_RCE), 2, LEAVER);
    int64_t sum;
    join_sum(PHOTON_COLL_ALLREDUCE, &sum);
    CHECK_EQ(sum, 3);
    finalize();
}

static pthread_t waiting_thread;

static void exit_from_handler(int number) {
    (void)number;
    exit_now();
}

static void signal_then_resume(int rank) {
    linger();
    pthread_kill(waiting_thread, SIGTERM);
    resume_soon(rank);
}

/* An adapter delivers to a stopped peer, so there the exit could end before it has been resumed. */
CASE(exit_from_a_signal_handler_during_a_wait_delivers, EXACTLY(2),
     .transports = "shm,tcp,fabric") {
    const size_t count = scaled(1000);
    ring = start_ring(count * MEDIUM);
    check_transport_to(next_rank);
    barrier();
    if (my_rank == LEAVER) {
        photon_rid never_served = post_recv(OTHER, ring.target, 1);
        stop_rank(OTHER);
        for (size_t i = 0; i < count; i++)
            PUT(OTHER, slot(ring.source, i, MEDIUM), slot(ring.next_target, i, MEDIUM), i, i, 0);
        signal(SIGTERM, exit_from_handler);
        waiting_thread = pthread_self();
        spawn(signal_then_resume, OTHER);
        fail("the wait has returned %d", photon_wait(never_served));
    }
    await_exit_of(LEAVER);
    expect_remotes(count, LEAVER);
    check_pattern(ring.target, pattern(LEAVER, 0));
    finalize();
}
