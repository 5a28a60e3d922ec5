/*
 * A rank is killed at a moment that the seed decides. The survivors hear of it within a second, get
 * no wrong data, keep talking to each other, and finalize.
 */
#include "harness/harness.h"

#include <arpa/inet.h>
#include <linux/sched.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#define WITH_A_KILLING .min_ranks = 3, .max_ranks = 4, .may_print = true, .breakers = "shm"

enum { VARIANTS = 5, BURST = 50 };

static int victim;
static size_t size;

/* Each rank's sources hold patterns that differ from one step to the next. */
static buffer sources, targets, counters;
static buffer their_sources[MAX_RANKS], their_targets[MAX_RANKS], their_counters[MAX_RANKS];

static void choose(void) {
    chance shared = new_chance(0);
    victim = (int)below(&shared, rank_count);
    size = any_magnitude(&shared, scaled(2 * MIB));
}

static void die_after(int microseconds) {
    usleep(microseconds);
    kill_rank(my_rank);
}

static void light_the_fuse(int most_microseconds) {
    chance fuse = new_chance(1);
    if (my_rank == victim)
        spawn(die_after, (int)below(&fuse, most_microseconds * settings.patience));
}

static void set_up(void) {
    choose();
    start();
    sources = new_registered(VARIANTS * size);
    for (int variant = 0; variant < VARIANTS; variant++)
        fill(slot(sources, variant, size), pattern(my_rank, variant));
    targets = new_registered(2 * rank_count * size);
    counters = pool_alloc(rank_count * sizeof(uint64_t));
    allgather(&sources, their_sources, sizeof sources);
    allgather(&targets, their_targets, sizeof targets);
    allgather(&counters, their_counters, sizeof counters);
}

static buffer source_for(buffer all, size_t step) {
    return slot(all, step % VARIANTS, size);
}

/* A rank is at most one step ahead of its partner, so two places for each are enough. */
static buffer target_for(buffer all, int sender, size_t step) {
    return slot(all, 2 * sender + step % 2, size);
}

static bool has_right_data(int peer, size_t step) {
    check_pattern(target_for(targets, peer, step), pattern(peer, step % VARIANTS));
    return true;
}

static bool await_id(int peer, int queue, uint64_t expected) {
    struct event event;
    if (photon_wait_completion(peer, &event.found, NULL, &event.id, &event.source, NULL, queue, -1))
        return false;
    CHECK_EQ(event.id.u64, expected);
    return true;
}

/* A step that both of a pair take. It gives false at the first error. */
typedef bool (*step_with)(int peer, size_t step);

static bool swap_puts(int peer, size_t step) {
    buffer there = target_for(their_targets[peer], my_rank, step);
    return !try_put(peer, source_for(sources, step), there, step, step, 0) &&
           await_id(peer, EVQ, step) && await_id(peer, LEDGER, step) && has_right_data(peer, step);
}

static bool swap_bursts(int peer, size_t step) {
    for (size_t i = 0; i < BURST; i++)
        if (try_put(peer, slice(sources, 0, 1), their_targets[peer], 0, step * BURST + i, NO_LCE))
            return false;
    for (size_t i = 0; i < BURST; i++)
        if (!await_id(peer, LEDGER, step * BURST + i))
            return false;
    return true;
}

static bool swap_gets(int peer, size_t step) {
    buffer here = target_for(targets, peer, step);
    return !try_get(peer, here, source_for(their_sources[peer], step), step, step, 0) &&
           await_id(peer, EVQ, step) && has_right_data(peer, step) && await_id(peer, LEDGER, step);
}

static bool swap_offers(int peer, size_t step) {
    uint8_t *here = bytes_of(target_for(targets, peer, step));
    photon_rid ours, theirs;
    return !photon_post_send_buffer_rdma(peer, bytes_of(source_for(sources, step)), size, 1,
                                         &ours) &&
           !photon_wait_send_buffer_rdma(peer, size, 1, &theirs) &&
           !photon_post_os_get(theirs, peer, here, size, 1, 0) && !photon_wait(theirs) &&
           has_right_data(peer, step) && !photon_send_FIN(theirs, peer, 0) && !photon_wait(ours);
}

static bool swap_messages(int peer, size_t step) {
    static size_t received[MAX_RANKS];
    photon_rid sent;
    if (photon_send(ADDRESS_OF(peer), bytes_of(source_for(sources, step)), size, 0, &sent))
        return false;
    while (received[peer] <= step && photon_peer_status(peer) == PHOTON_OK) {
        struct photon_status_t status;
        int found;
        OK(photon_probe(NULL, &found, &status));
        if (found) {
            int sender = (int)status.src_addr.global.proc_id;
            OK(photon_recv(status.request, bytes_of(target_for(targets, sender, received[sender])),
                           size, 0));
            has_right_data(sender, received[sender]++);
        }
        sched_yield();
    }
    return !photon_wait(sent) && received[peer] > step;
}

/* The pool is mapped, so a dead peer's counter can go on working until the death is noticed. */
static bool swap_additions(int peer, size_t step) {
    buffer word = slot(their_counters[peer], my_rank, sizeof(uint64_t));
    uint64_t previous;
    photon_rid request;
    if (photon_fetch_add(peer, &word, 1, &previous, &request) || photon_wait(request))
        return false;
    CHECK_EQ(previous, step);
    sched_yield();
    return true;
}

static void check_noticed_in_time(double allowed) {
    double noticed = seconds_now();
    await_exit_of(victim);
    CHECK(noticed >= time_of_killing(victim));
    CHECK(noticed - time_of_killing(victim) < allowed * settings.patience);
}

static void check_survivors_carry_on(void) {
    while (photon_peer_status(victim) == PHOTON_OK)
        sleep_ms(1);
    discard_events(victim);
    barrier();
    for (int peer = 0; peer < rank_count; peer++)
        if (peer != victim && peer != my_rank)
            CHECK(swap_puts(peer, 0) && swap_gets(peer, 1));
    barrier();
    finalize();
}

static void kill_during(step_with take_step, int most_microseconds) {
    light_the_fuse(most_microseconds);
    for (size_t step = 0; my_rank == victim; step++)
        for (int peer = 0; peer < rank_count; peer++)
            CHECK(peer == victim || take_step(peer, step));
    for (size_t step = 0; take_step(victim, step); step++) {
    }
    check_noticed_in_time(1);
    check_survivors_carry_on();
}

static void kill_once_connected_during(step_with take_step) {
    set_up();
    for (int peer = 0; peer < rank_count; peer++)
        check_transport_to(peer);
    barrier();
    kill_during(take_step, 20000);
}

CASE(while_connecting, WITH_A_KILLING) {
    set_up();
    kill_during(swap_puts, 1500);
}

CASE(during_puts, WITH_A_KILLING) {
    kill_once_connected_during(swap_puts);
}

CASE(during_bursts_of_short_puts, WITH_A_KILLING) {
    kill_once_connected_during(swap_bursts);
}

CASE(during_gets, WITH_A_KILLING) {
    kill_once_connected_during(swap_gets);
}

CASE(during_rendezvous, WITH_A_KILLING) {
    kill_once_connected_during(swap_offers);
}

CASE(during_messages, WITH_A_KILLING) {
    kill_once_connected_during(swap_messages);
}

CASE(during_atomics, WITH_A_KILLING) {
    kill_once_connected_during(swap_additions);
}

CASE(during_collectives, WITH_A_KILLING) {
    set_up();
    buffer all = new_unregistered(rank_count * size);
    light_the_fuse(20000);
    for (size_t step = 0;; step++) {
        photon_rid request = begin_collective(WORLD, PHOTON_COLL_ALLGATHER, 0, NO_LCE);
        if (try_join(request, source_for(sources, step), all, PHOTON_UINT8, 0, NO_OP))
            break;
        for (int rank = 0; rank < rank_count; rank++)
            check_pattern(slot(all, rank, size), pattern(rank, step % VARIANTS));
    }
    check_noticed_in_time(1);
    check_survivors_carry_on();
}

CASE(during_finalize, WITH_A_KILLING) {
    set_up();
    for (int peer = 0; peer < rank_count; peer++)
        check_transport_to(peer);
    barrier();
    if (my_rank == victim) {
        for (size_t step = 0; step < 2; step++)
            for (int peer = 0; peer < rank_count; peer++)
                PUT(peer, source_for(sources, step), target_for(their_targets[peer], victim, step),
                    0, step, NO_LCE);
        light_the_fuse(2000);
        finalize();
        pause();
    }
    for (size_t step = 0; await_id(victim, LEDGER, step); step++)
        has_right_data(victim, step);
    double noticed = seconds_now();
    await_exit_of(victim);
    CHECK(noticed - time_of_killing(victim) < 1.0 * settings.patience);
    check_survivors_carry_on();
}

/* Collective: has the ranks meet over TCP, at a port of loopback that rank 0 holds. */
static struct photon_config_t meeting_over_tcp(void) {
    struct sockaddr_in ours = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    struct sockaddr_in all[MAX_RANKS];
    int holder = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    CHECK_EQ(bind(holder, (void *)&ours, sizeof ours), 0);
    CHECK_EQ(setsockopt(holder, SOL_SOCKET, SO_REUSEPORT, &(int){1}, sizeof(int)), 0);
    CHECK_EQ(getsockname(holder, (void *)&ours, &(socklen_t){sizeof ours}), 0);
    allgather(&ours, all, sizeof ours);
    char root[32];
    sprintf(root, "127.0.0.1:%d", ntohs(all[0].sin_port));
    setenv("PHOTON_ROOT", root, true);
    setenv("PHOTON_SECRET", "of this job", true);
    struct photon_config_t config = default_config();
    config.meta_exch = PHOTON_EXCH_TCP;
    return config;
}

/* A rank that dies before it has called anybody cannot be told from one that is late. */
CASE(during_start_up, WITH_A_KILLING, .transports = "shm,tcp") {
    choose();
    struct photon_config_t config = meeting_over_tcp();
    shorten_timeout();
    light_the_fuse(6000);
    bool has_started = try_start(&config) == PHOTON_OK, all[MAX_RANKS];
    if (my_rank == victim)
        pause();
    while (has_started && photon_peer_status(victim) == PHOTON_OK)
        sleep_ms(1);
    check_noticed_in_time(has_started ? 1 : 2.5);

    allgather(&has_started, all, sizeof has_started);
    for (int peer = 0; has_started && peer < rank_count; peer++)
        if (peer != victim && all[peer])
            CHECK(!try_put(peer, NOTHING, NOTHING, 0, 7, NO_LCE) && await_id(peer, LEDGER, 7));
    barrier();
    if (has_started)
        finalize();
}

/* A child with the number `pid`, which has blank memory at `range`. It exits with 0 if that is
 * still so once `go_on` is readable. */
static void start_stranger(pid_t pid, buffer range, int ready, int go_on) {
    struct clone_args wishes = {
        .exit_signal = SIGCHLD, .set_tid = (uintptr_t)&pid, .set_tid_size = 1};
    long child = syscall(SYS_clone3, &wishes, sizeof wishes);
    CHECK(child >= 0);
    if (child == 0) {
        replace_pages(range);
        blank(range);
        CHECK(write(ready, "", 1) == 1 && read(go_on, &(char){0}, 1) == 1);
        check_blank(range);
        _exit(EXIT_SUCCESS);
    }
}

/* It needs a process namespace of its own, in which numbers can be chosen. */
CASE(no_copy_goes_to_the_next_owner_of_a_pid, EXACTLY(3), .transports = "shm", .only_by_name = true,
     .may_print = true) {
    enum { WRITER, TARGET, WITNESS, PUTS = 2000 };
    start();
    buffer range = register_range(new_pages(16 * MIB)), remote = buffer_of(TARGET, range);
    pid_t mine = getpid(), pids[MAX_RANKS];
    allgather(&mine, pids, sizeof mine);
    check_transport_to(TARGET);
    if (my_rank == WRITER) {
        fill(range, pattern(WRITER, 0));
        barrier();
        for (int i = 0; i < PUTS && !try_put(TARGET, range, remote, 0, 0, NO_RCE); i++)
            while (!try_probe(PHOTON_ANY_SOURCE, EVQ, NULL).found && !photon_peer_status(TARGET)) {
            }
        CHECK(photon_peer_status(TARGET) != PHOTON_OK);
    } else {
        barrier();
    }
    if (my_rank == WITNESS) {
        int ready[2], go_on[2], status;
        CHECK(pipe(ready) == 0 && pipe(go_on) == 0);
        linger();
        stop_rank(WRITER);
        kill_rank(TARGET);
        start_stranger(pids[TARGET], remote, ready[1], go_on[0]);
        CHECK_EQ(read(ready[0], &(char){0}, 1), 1);
        resume_rank(WRITER);
        await_exit_of(WRITER);
        CHECK(write(go_on[1], "", 1) == 1 && wait(&status) == pids[TARGET] && status == 0);
    } else if (my_rank == TARGET) {
        pause();
    }
    finalize();
}
