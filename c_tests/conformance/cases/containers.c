/* What containers and batch systems take away from a job on one host. */
#include "harness/harness.h"

#include <dirent.h>
#include <errno.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#define ON_ONE_HOST .min_ranks = 2, .transports = "shm,tcp"
#define OVER_SHM .min_ranks = 2, .max_ranks = 3, .transports = "shm"

CASE(each_rank_has_a_user_namespace_of_its_own, ON_ONE_HOST) {
    enter_namespaces(0);
    start();
    check_traffic();
}

static void check_runs_with_dev_shm(unsigned long flags) {
    enter_namespaces(CLONE_NEWNS);
    CHECK_EQ(mount("tmpfs", "/dev/shm", "tmpfs", flags, "size=1m"), 0);
    start();
    buffer chunk = fill(pool_alloc(4 * MIB), pattern(my_rank, 0));
    buffer fetched = new_registered(chunk.size);
    await_done(direct_get(next_rank, fetched, buffer_of(next_rank, chunk)));
    check_pattern(fetched, pattern(next_rank, 0));
    check_traffic();
}

CASE(dev_shm_has_one_mebibyte, ON_ONE_HOST) {
    check_runs_with_dev_shm(0);
}

CASE(dev_shm_is_read_only, ON_ONE_HOST) {
    check_runs_with_dev_shm(MS_RDONLY);
}

static void check_is_empty(const char *path) {
    DIR *directory = opendir(path);
    CHECK(directory);
    for (struct dirent *entry; (entry = readdir(directory));)
        if (strcmp(entry->d_name, ".") != 0 && strcmp(entry->d_name, "..") != 0)
            fail("%s/%s was left behind", path, entry->d_name);
    closedir(directory);
}

/* A child plays the rank, until it is killed: in init for some seeds, and later for others. */
CASE(ranks_that_are_all_killed_leave_nothing_behind, ON_ONE_HOST, .may_print = true) {
    const char *const places[] = {"/dev/shm", "/tmp", "/run"};
    enter_namespaces(CLONE_NEWNS | CLONE_NEWIPC);
    for (size_t i = 0; i < COUNT_OF(places); i++)
        CHECK_EQ(mount("tmpfs", places[i], "tmpfs", 0, NULL), 0);
    chance shared = new_chance(0);
    int go_on[2];
    CHECK_EQ(pipe(go_on), 0);
    pid_t child = fork(), children[MAX_RANKS];
    if (child == 0) {
        CHECK_EQ(read(go_on[0], &(char){0}, 1), 1);
        struct ring ring = start_ring(LARGE);
        pool_alloc(MEDIUM);
        while (!try_put(next_rank, ring.source, ring.next_target, 0, 0, NO_RCE))
            await_event_or_error(PHOTON_ANY_SOURCE, EVQ, NULL);
        pause();
    }
    allgather(&child, children, sizeof child);
    CHECK_EQ(write(go_on[1], "", 1), 1);
    usleep(any_magnitude(&shared, 100) * 500);
    /* All are stopped first, so that none lives to see another's death. */
    for (int i = 0; my_rank == 0 && i < 2 * rank_count; i++)
        CHECK_EQ(kill(children[i % rank_count], i < rank_count ? SIGSTOP : SIGKILL), 0);
    CHECK_EQ(wait(NULL), child);
    for (size_t i = 0; i < COUNT_OF(places); i++)
        check_is_empty(places[i]);
    CHECK_EQ(count_lines(read_file("/proc/sysvipc/shm")), 1);
}

static void check_reason(int peer, const char *words) {
    const char *reason;
    OK(photon_peer_transport_reason(peer, &reason));
    check_contains(reason, words);
}

static void take_name(const char *name) {
    enter_namespaces(CLONE_NEWUTS | CLONE_NEWNS);
    CHECK_EQ(sethostname(name, strlen(name)), 0);
}

CASE(one_host_that_shows_many_names_and_boot_ids_uses_shm, OVER_SHM, .may_print = true) {
    char text[64];
    sprintf(text, "%08d-0000-0000-0000-000000000001", my_rank);
    take_name(text);
    CHECK_EQ(mount("tmpfs", "/proc/sys/kernel/random", "tmpfs", 0, NULL), 0);
    write_file("/proc/sys/kernel/random/boot_id", text);
    setenv("PHOTON_TRANSPORT", "shm,tcp", true);
    setenv("PHOTON_TCP_INTERFACE", "lo", true);
    start();
    check_traffic();
    check_reason(next_rank, "on one host");
}

CASE(hosts_that_share_a_name_and_a_boot_id_are_told_apart, EXACTLY(8), .only_by_name = true) {
    take_name("twin");
    start();
    check_traffic();
    for (int peer = 0; peer < rank_count; peer++) {
        bool is_near = host_of(&settings, peer) == host_of(&settings, my_rank);
        check_transport_to(peer);
        check_reason(peer, peer == my_rank ? "itself" : is_near ? "one host" : "another network");
    }
}

static void check_reasons_for_tcp(const char *lists[2], const char *reasons[2]) {
    setenv("PHOTON_TRANSPORT", lists[my_rank], true);
    start();
    check_reason(next_rank, reasons[my_rank]);
    barrier();
    finalize();
}

CASE(neighbours_that_use_tcp_say_why, EXACTLY(2), .transports = "tcp") {
    check_reasons_for_tcp((const char *[]){"tcp", "shm,tcp"},
                          (const char *[]){"this rank has no shm", "the peer has no shm"});
    check_reasons_for_tcp((const char *[]){"tcp,shm", "tcp,shm"},
                          (const char *[]){"before shm", "before shm"});
}

CASE(locked_memory_is_limited_to_64_kibibytes, ON_ONE_HOST) {
    /* There, even root is bound by the limit. */
    enter_namespaces(0);
    set_limit(RLIMIT_MEMLOCK, 64 * KIB);
    start();
    check_traffic();
}

CASE(kernel_has_no_getrandom_membarrier_or_epoll_pwait2, ON_ONE_HOST, .max_ranks = 2) {
    deny_call(SYS_getrandom, ENOSYS);
    deny_call(SYS_membarrier, ENOSYS);
    deny_call(SYS_epoll_pwait2, ENOSYS);
    setenv("PHOTON_TIMEOUT", "inf", true);
    start();
    check_traffic();
}

CASE(ranks_on_one_processor_finish_a_thousand_barriers, ON_ONE_HOST) {
    cpu_set_t allowed, first;
    CHECK_EQ(sched_getaffinity(0, sizeof allowed, &allowed), 0);
    CPU_ZERO(&first);
    for (int processor = 0; CPU_COUNT(&first) == 0; processor++)
        if (CPU_ISSET(processor, &allowed))
            CPU_SET(processor, &first);
    CHECK_EQ(sched_setaffinity(0, sizeof first, &first), 0);
    start();
    for (int i = 0; i < 1000; i++)
        OK(try_barrier(WORLD));
    /* A rank that spun through its time slices would have used several times as much. */
    CHECK(cpu_seconds() < 1.0 * settings.patience);
}
