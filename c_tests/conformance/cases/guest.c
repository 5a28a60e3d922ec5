/* The library leaves its host process alone: signals, descriptors, files, fork and idle time. */
#include "harness/harness.h"

#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/time.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <unistd.h>

/* The runner starts each rank with default dispositions and an empty mask. */
static void check_signals_are_as_at_exec(void) {
    sigset_t blocked;
    pthread_sigmask(SIG_SETMASK, NULL, &blocked);
    CHECK(sigisemptyset(&blocked));
    for (int number = 1; number < NSIG; number++) {
        struct sigaction action;
        if (number != DEADLINE_SIGNAL && sigaction(number, NULL, &action) == 0 &&
            action.sa_handler != SIG_DFL)
            fail("the disposition of signal %d has changed", number);
    }
}

CASE(signal_dispositions_and_mask_are_unchanged, .max_ranks = 2) {
    start();
    check_traffic();
    check_signals_are_as_at_exec();
    finish();
    check_signals_are_as_at_exec();
}

/* Any thread of the library's that took the signal would end the process. */
CASE(library_threads_take_no_signals, .max_ranks = 2) {
    start();
    check_traffic();
    sigset_t wanted;
    sigemptyset(&wanted);
    sigaddset(&wanted, SIGUSR1);
    pthread_sigmask(SIG_BLOCK, &wanted, NULL);
    kill(getpid(), SIGUSR1);
    linger();
    CHECK_EQ(sigwaitinfo(&wanted, NULL), SIGUSR1);
}

static void do_nothing(int signal_number) {
    (void)signal_number;
}

CASE(interrupted_system_calls_do_no_harm, .max_ranks = 3) {
    struct timeval period = {.tv_usec = 200 * settings.patience};
    sigaction(SIGALRM, &(struct sigaction){.sa_handler = do_nothing}, NULL);
    CHECK_EQ(setitimer(ITIMER_REAL, &(struct itimerval){period, period}, NULL), 0);
    for (size_t round = 0; round < scaled(5); round++) {
        start();
        check_traffic();
        finish();
    }
}

static void visit_new_descriptors_after_traffic(void (*visit)(int descriptor)) {
    struct descriptors before = open_descriptors();
    start();
    check_traffic();
    struct descriptors after = open_descriptors();
    for (int each = 0; each < MAX_DESCRIPTORS; each++)
        if (after.is_open[each] && !before.is_open[each])
            visit(each);
}

/* A descriptor that has been closed since gives -1, which has the bit too. */
static void check_closes_on_exec(int descriptor) {
    CHECK(fcntl(descriptor, F_GETFD) & FD_CLOEXEC);
}

CASE(no_descriptor_leaks_to_exec) {
    visit_new_descriptors_after_traffic(check_closes_on_exec);
}

CASE(no_descriptor_of_the_launchers_exchange_leaks_to_exec, EXACTLY(2), .uses_launcher = true) {
    visit_new_descriptors_after_traffic(check_closes_on_exec);
}

static void check_descriptor_has_no_name(int descriptor) {
    struct stat file;
    if (fstat(descriptor, &file) == 0 && S_ISREG(file.st_mode))
        CHECK_EQ(file.st_nlink, 0);

    struct sockaddr_un address = {0};
    socklen_t length = sizeof address;
    if (getsockname(descriptor, (struct sockaddr *)&address, &length) == 0 &&
        address.sun_family == AF_UNIX && address.sun_path[0] != '\0')
        fail("a socket is bound to %s", address.sun_path);
}

static void check_mapping_has_no_name(const char *path) {
    struct stat file;
    if (strstr(path, "SYSV") || (stat(path, &file) == 0 && S_ISREG(file.st_mode)))
        fail("%s is mapped", path);
}

/* What has no name while the job runs cannot outlive it, however it ends. */
CASE(nothing_has_a_name_in_the_file_system,
     .breakers = "shm" /* its peers find each other through files in /dev/shm */) {
    visit_new_descriptors_after_traffic(check_descriptor_has_no_name);
    visit_shared_mappings(check_mapping_has_no_name);
}

static pid_t fork_child(void (*body)(struct ring), struct ring ring) {
    pid_t child = fork();
    CHECK(child >= 0);
    if (child == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        body(ring);
        exit(EXIT_SUCCESS);
    }
    return child;
}

static void reap(pid_t child) {
    int status;
    CHECK_EQ(waitpid(child, &status, 0), child);
    CHECK_EQ(status, 0);
}

static void try_to_use_the_parents_library(struct ring ring) {
    CHECK_EQ(photon_initialized(), 0);
    CHECK_EQ(try_put(next_rank, ring.source, ring.next_target, 1, 2, 0), PHOTON_ERROR_NOINIT);
    expect_no_event(PHOTON_PROBE_ANY);
    CHECK_EQ(photon_finalize(), PHOTON_ERROR_NOINIT);
}

CASE(forked_child_sees_no_library_and_harms_nothing, .may_print = true) {
    struct ring ring = start_ring(LARGE);
    check_traffic_on(ring);
    PUT(next_rank, ring.source, ring.next_target, 3, 4, 0);
    reap(fork_child(try_to_use_the_parents_library, ring));
    expect_local(3);
    expect_remote(4, previous_rank);
    check_traffic_on(ring);
    OK(photon_peer_status(next_rank));
}

static void hold_the_pages(struct ring ring) {
    (void)ring;
    pause();
}

CASE(puts_land_in_the_parent_while_a_child_shares_its_pages, .max_ranks = 3) {
    struct ring ring = start_ring(LARGE);
    pid_t child = fork_child(hold_the_pages, ring);
    check_traffic_on(ring);
    kill(child, SIGKILL);
    CHECK_EQ(waitpid(child, NULL, 0), child);
}

CASE(idle_rank_uses_no_processor, .max_ranks = 2) {
    struct ring ring = start_ring(LARGE);
    check_traffic_on(ring);
    photon_rid posted = post_recv(next_rank, ring.target, 1);
    notify(next_rank, 1);
    sleep_ms(100 * settings.patience);

    double used = cpu_seconds(), began = seconds_now();
    sleep_ms(300 * settings.patience);
    CHECK(cpu_seconds() - used < 0.01 * (seconds_now() - began));

    expect_remote(1, previous_rank);
    release_handle(wait_recv(previous_rank, 1), previous_rank);
    await_done(posted);
}

CASE(blocked_rank_uses_little_processor, EXACTLY(2)) {
    struct ring ring = start_ring(SMALL);
    check_put_round(ring);
    if (my_rank == 0) {
        sleep_ms(300 * settings.patience);
        await_done(post_recv(1, ring.target, 1));
    } else {
        double used = cpu_seconds(), began = seconds_now();
        release_handle(wait_recv(0, 1), 0);
        CHECK(cpu_seconds() - used < 0.2 * (seconds_now() - began));
    }
}
