/* Running out of memory, descriptors or threads is an error that names its cause. */
#include "harness/harness.h"

#include <errno.h>
#include <limits.h>
#include <malloc.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#define SHORT_OF_SOMETHING .transports = "shm,tcp", .may_print = true

static void lift_limit(int resource) {
    struct rlimit limit;
    CHECK_EQ(getrlimit(resource, &limit), 0);
    set_limit(resource, limit.rlim_max);
}

static void allow_more_descriptors(int count) {
    struct descriptors now = open_descriptors();
    int limit = 0;
    while (now.is_open[limit] || count-- > 0)
        limit++;
    set_limit(RLIMIT_NOFILE, limit);
}

static struct ring ring;
static uint64_t word;

static int post_one(int kind, int peer) {
    buffer bytes = slice(ring.source, 0, 100), words = slice(ring.source, 0, 8);
    photon_cid long_id = by_pointer(slice(ring.source, 0, 200));
    photon_rid id;
    switch (kind) {
    case 0: return try_put(peer, bytes, ring.next_target, 1, 2, 0);
    case 1: return try_get(peer, ring.target, ring.next_source, 1, 2, 0);
    case 2: return photon_put_with_completion(peer, 0, NULL, NULL, long_id, long_id, 0);
    case 3: return photon_post_send_buffer_rdma(peer, bytes_of(bytes), bytes.size, 1, &id);
    case 4: return photon_send(ADDRESS_OF(peer), bytes_of(bytes), bytes.size, 0, &id);
    case 5:
        return try_atomic(peer, words, ring.next_target, PHOTON_INT64, PHOTON_ATOMIC_SUM, 1, 2, 0);
    case 6: return photon_fetch_add(peer, &ring.next_target, 1, &word, &id);
    default: return photon_post_send_request_rdma(peer, SMALL, 1, &id);
    }
}

enum { KINDS = 8 };

static void start_unbounded(void) {
    struct photon_config_t config = default_config();
    config.cap.max_rd = INT_MAX;
    config.cap.max_cid_size = 200;
    start_with(config);
    ring = new_ring(MEDIUM);
    check_put_round(ring);
}

CASE(posts_to_a_stopped_peer_are_refused_when_memory_is_spent, EXACTLY(2), SHORT_OF_SOMETHING) {
    int kind = settings.seed % KINDS;
    start_unbounded();
    if (my_rank == 0) {
        chance amount = new_chance(kind);
        stop_rank(1);
        allow_more_memory(MIB + below(&amount, 8 * MIB));
        size_t accepted = 0;
        while (post_one(kind, 1) == PHOTON_OK)
            accepted++;
        check_contains(photon_last_error(), "no memory");
        CHECK(accepted > 1000);
        FAILS(post_one(kind, 1));
        /* All of them now fail at once, with the memory still spent. */
        kill_rank(1);
        while (photon_peer_status(1) == PHOTON_OK)
            sleep_ms(1);
        discard_events(1);
        finalize();
    } else {
        pause();
    }
}

CASE(what_was_accepted_goes_on_when_memory_is_spent, EXACTLY(2), SHORT_OF_SOMETHING) {
    mallopt(M_ARENA_MAX, 1);
    start_unbounded();
    size_t accepted = 0, all[2];
    if (my_rank == 0) {
        photon_cid long_id = by_pointer(slice(ring.source, 0, 200));
        stop_rank(1);
        while (!photon_get_with_completion(1, MEDIUM, &ring.target, &ring.next_source, long_id,
                                           by_value(accepted), 0))
            if (++accepted == 1100)
                spend_all_memory();
        resume_rank(1);
        for (size_t i = 0; i < accepted; i++)
            await_event(EVQ);
        lift_limit(RLIMIT_AS);
    }
    allgather(&accepted, all, sizeof accepted);
    CHECK(all[0] > 1000);
    if (my_rank == 1)
        expect_remotes(all[0], 0);
}

CASE(rank_with_no_memory_for_ids_holds_their_sender_back, EXACTLY(3), SHORT_OF_SOMETHING) {
    /* Ids by value. Anything longer waits for room, as unreceived/ shows. */
    const int kinds[] = {0, 5};
    enum { COUNT = 400000 };
    /* A thread's own arena would have 64 MiB put by. */
    mallopt(M_ARENA_MAX, 1);
    start_unbounded();
    if (my_rank == 1)
        allow_more_memory(2 * MIB);
    barrier();
    int completed = 0;
    if (my_rank == 0) {
        for (int i = 0; i < COUNT; i++)
            OK(post_one(kinds[settings.seed % COUNT_OF(kinds)], 1));
        for (double began = seconds_now(); seconds_now() - began < 0.3;)
            completed += try_probe(1, EVQ, NULL).found;
        CHECK(completed < COUNT);
    }
    barrier();
    if (my_rank == 1) {
        OK(photon_peer_status(0));
        lift_limit(RLIMIT_AS);
        for (int i = 0; i < COUNT; i++)
            expect_remote(2, 0);
    } else if (my_rank == 0) {
        while (completed++ < COUNT)
            expect_local(1);
    }
    barrier();
    finalize();
}

CASE(what_is_past_a_limit_is_refused_without_memory_to_match, EXACTLY(1), SHORT_OF_SOMETHING) {
    buffer vast = new_pages(1024 * MIB), chunk;
    struct photon_config_t config = default_config();
    allow_more_memory(16 * MIB);
    config.nproc = (1 << 20) + 1;
    FAILS(try_start(&config));
    check_contains(photon_last_error(), "1048576 ranks");
    config.nproc = 1 << 20;
    FAILS(try_start(&config));
    check_contains(photon_last_error(), "no memory");

    start();
    FAILS(photon_put_with_completion(0, 0, NULL, NULL, by_pointer(vast), by_value(1), 0));
    check_contains(photon_last_error(), "cap.max_cid_size");
    FAILS(photon_pool_alloc(vast.size, &chunk));
    photon_rid request = begin_collective(WORLD, PHOTON_COLL_ALLREDUCE, 0, NO_LCE);
    FAILS(try_join(request, vast, vast, PHOTON_UINT8, 0, PHOTON_COLL_OP_SUM));
    check_contains(photon_last_error(), "no memory");
    OK(photon_cancel(request, 0));

    /* The job has used most of that allowance, and how much depends on the build. */
    allow_more_memory(3 * MIB);
    size_t count = 0;
    while (photon_register_buffer(bytes_of(vast) + count, 1) == PHOTON_OK)
        count++;
    check_contains(photon_last_error(), "no room for another registration");
    CHECK(count > 10000);
    unregister_range(slice(vast, 0, 1));
    register_range(slice(vast, 0, 1));
}

CASE(registrations_stop_at_their_limit, EXACTLY(1), SHORT_OF_SOMETHING, .only_by_name = true) {
    enum { LIMIT = 1 << 24 };
    buffer vast = new_pages(LIMIT + 1);
    start();
    allow_more_memory(6144 * MIB);
    for (size_t i = 0; i < LIMIT; i++)
        OK(photon_register_buffer(bytes_of(vast) + i, 1));
    FAILS(photon_register_buffer(bytes_of(vast) + LIMIT, 1));
    check_contains(photon_last_error(), "16777216");
}

CASE(init_without_threads_fails_on_every_rank, .max_ranks = 2, SHORT_OF_SOMETHING) {
    struct photon_config_t config = default_config();
    if (my_rank == 0) {
        deny_call(SYS_clone3, ENOSYS);
        deny_call(SYS_clone, EAGAIN);
    }
    FAILS(try_start(&config));
    check_contains(photon_last_error(), "cannot start the progress thread");
}

/* For cases in which many attempts are meant to run out of time. */
static void make_timeout_brief(void) {
    char time[16];
    snprintf(time, sizeof time, "%dms", 100 * settings.patience);
    setenv("PHOTON_TIMEOUT", time, true);
}

CASE(init_with_each_number_of_descriptors_succeeds_or_names_the_limit, EXACTLY(2),
     SHORT_OF_SOMETHING) {
    struct photon_config_t config = default_config();
    make_timeout_brief();
    for (int spare = 0;; spare++) {
        if (my_rank == 1)
            allow_more_descriptors(spare);
        int result = try_start(&config);
        lift_limit(RLIMIT_NOFILE);
        if (result == PHOTON_OK)
            break;
        check_contains(photon_last_error(), "ulimit -n");
    }
}

/* Collective: says whether rank 0 could connect to rank 1. */
static bool first_rank_connects(void) {
    const char *name;
    bool is_linked = my_rank == 0 && photon_peer_transport(1, &name) == PHOTON_OK, all[2];
    allgather(&is_linked, all, sizeof is_linked);
    return all[0];
}

CASE(connecting_with_each_number_of_descriptors_names_the_limit_and_later_works, EXACTLY(2),
     SHORT_OF_SOMETHING) {
    make_timeout_brief();
    for (int poor = 0; poor < 2; poor++) {
        int failures = 0;
        for (int spare = 0, is_linked = false; !is_linked; spare++) {
            struct ring ring = start_ring(MEDIUM);
            if (my_rank == poor)
                allow_more_descriptors(spare);
            barrier();
            is_linked = first_rank_connects();
            if (!is_linked && my_rank == 0)
                check_contains(photon_last_error(), "ulimit -n");
            failures += !is_linked;
            lift_limit(RLIMIT_NOFILE);
            barrier();
            check_put_round(ring);
            finish();
        }
        CHECK(failures >= 2);
    }
}

static void lift_descriptor_limit(int milliseconds) {
    sleep_ms(milliseconds);
    lift_limit(RLIMIT_NOFILE);
}

CASE(post_waits_until_a_shortage_of_descriptors_has_passed, EXACTLY(2), SHORT_OF_SOMETHING) {
    for (int round = 0; round < 4; round++) {
        struct ring ring = start_ring(MEDIUM);
        if (my_rank == round % 2)
            allow_more_descriptors(round / 2);
        barrier();
        pthread_t lifter = spawn(lift_descriptor_limit, 100);
        check_put_round(ring);
        join(lifter);
        finish();
    }
}

static const int STEPS[] = {SYS_socket, SYS_connect, SYS_memfd_create, SYS_ftruncate,  SYS_mmap,
                            SYS_bind,   SYS_listen,  SYS_getsockopt,   SYS_setsockopt, SYS_fcntl};

static void connect_without(int step) {
    setenv("PHOTON_TRANSPORT", settings.transport[0] == 's' ? "shm,tcp" : "tcp", true);
    make_timeout_brief();
    struct ring ring = start_ring(MEDIUM);
    if (my_rank == step % 2)
        deny_call(STEPS[step / 2], ENOBUFS);
    barrier();
    if (first_rank_connects())
        check_put_round(ring);
    finalize();
}

CASE(each_step_of_connecting_may_fail_at_either_end, EXACTLY(2), SHORT_OF_SOMETHING) {
    for (size_t step = 0; step < 2 * COUNT_OF(STEPS); step++)
        play_rank_in_child(connect_without, (int)step);
}

CASE(few_descriptors_serve_a_ring_and_all_to_all_names_the_limit, EXACTLY(8), SHORT_OF_SOMETHING) {
    make_timeout_brief();
    struct ring ring = start_ring(MEDIUM);
    allow_more_descriptors(my_rank == 0 ? 12 : 100);
    check_put_round(ring);
    int failures = 0, all[MAX_RANKS], total = 0;
    for (int rank = 0; rank < rank_count; rank++) {
        const char *name;
        for (int peer = 0; rank == my_rank && peer < rank_count; peer++)
            if (photon_peer_transport(peer, &name) != PHOTON_OK) {
                check_contains(photon_last_error(), "ulimit -n");
                failures++;
            }
        barrier();
    }
    allgather(&failures, all, sizeof failures);
    for (int rank = 0; rank < rank_count; rank++)
        total += all[rank];
    CHECK(total > 0);
    /* Nothing spins on a listener that cannot accept. */
    double before = cpu_seconds();
    sleep_ms(300);
    CHECK(cpu_seconds() - before < 0.05 * settings.patience);
    check_put_round(ring);
}

static int in_flight[2];

static void take_descriptors_back(int milliseconds) {
    sleep_ms(milliseconds);
    close(in_flight[0]);
    close(in_flight[1]);
}

/* The kernel counts those for each user, so any other job can use them up. */
CASE(connecting_waits_while_too_many_descriptors_are_in_flight, EXACTLY(2), .transports = "shm") {
    enum { LIMIT = 64 };
    enter_namespaces(0);
    struct ring ring = start_ring(MEDIUM);
    struct {
        struct cmsghdr header;
        int descriptors[2 * LIMIT];
    } rights = {{sizeof rights, SOL_SOCKET, SCM_RIGHTS}, {0}};
    for (size_t i = 0; i < COUNT_OF(rights.descriptors); i++)
        rights.descriptors[i] = STDERR_FILENO;
    struct msghdr message = {.msg_control = &rights, .msg_controllen = sizeof rights};
    CHECK(socketpair(AF_UNIX, SOCK_DGRAM, 0, in_flight) == 0 &&
          sendmsg(in_flight[0], &message, 0) == 0);
    barrier();
    set_limit(RLIMIT_NOFILE, LIMIT);
    pthread_t taker = spawn(take_descriptors_back, 100);
    check_put_round(ring);
    join(taker);
}

/* Rank 0 serves the others in turn. Every third is killed. */
CASE(server_outlives_its_clients_and_stays_steady, .min_ranks = 8, SHORT_OF_SOMETHING) {
    start();
    buffer served = buffer_of(0, new_registered(LARGE)), own = new_registered(LARGE);
    if (my_rank > 0) {
        if (my_rank > 1)
            await_exit_of(my_rank - 1);
        PUT(0, fill(own, pattern(my_rank, 0)), served, 0, 1, NO_LCE);
        expect_remote(2, 0);
        if (my_rank % 3 == 0)
            kill_rank(my_rank);
        finalize();
        return;
    }
    int descriptors = 0, mappings = 0;
    size_t resident = 0;
    for (int client = 1; client < rank_count; client++) {
        expect_remote(1, client);
        check_pattern(served, pattern(client, 0));
        notify(client, 2);
        await_exit_of(client);
        /* The next client may be connected already. */
        if (client == 2)
            descriptors = count_descriptors(), mappings = visit_shared_mappings(NULL),
            resident = resident_bytes();
    }
    while (photon_peer_status(rank_count - 1) == PHOTON_OK)
        sleep_ms(1);
    linger();
    CHECK_AT_MOST(count_descriptors(), descriptors);
    CHECK_AT_MOST(visit_shared_mappings(NULL), mappings);
    CHECK_AT_MOST(resident_bytes(), resident + MIB);
    finalize();
}
