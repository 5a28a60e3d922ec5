/* Loading libfabric, choosing its provider, and sharing one endpoint among peers. */
#include "harness/harness.h"

#include <dlfcn.h>
#include <errno.h>
#include <libgen.h>
#include <limits.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/personality.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#define OVER_FABRIC .transports = "fabric"

/* Has the library load this file, from beside the program. */
static void use_library(const char *name) {
    char program[PATH_MAX] = "", *path;
    CHECK(readlink("/proc/self/exe", program, sizeof program - 1) > 0);
    CHECK(asprintf(&path, "%s/%s", dirname(program), name) > 0);
    setenv("PHOTON_FABRIC_LIBRARY", path, true);
}

static void check_init_fails_saying(const char *first, const char *second) {
    struct photon_config_t config = default_config();
    FAILS(try_start(&config));
    check_contains(photon_last_error(), first);
    check_contains(photon_last_error(), second);
}

CASE(missing_library_on_one_rank_fails_init_on_all, EXACTLY(2), OVER_FABRIC, .may_print = true) {
    setenv("PHOTON_TRANSPORT", "fabric,tcp", true);
    unsetenv("PHOTON_FABRIC_PROVIDER");
    if (my_rank == 1)
        use_library("absent.so");
    check_init_fails_saying("cannot load libfabric", "absent.so");
}

CASE(missing_symbol_is_named, EXACTLY(2), OVER_FABRIC, .may_print = true) {
    use_library("fabric-stub-incomplete.so");
    check_init_fails_saying("lacks a symbol", "fi_fabric");
}

CASE(version_must_be_from_1_9_to_2_x, EXACTLY(2), OVER_FABRIC, .may_print = true) {
    const char *const unusable[] = {"1.8", "3.0"}, *const usable[] = {"1.9", "2.99"};
    use_library("fabric-stub.so");
    for (size_t i = 0; i < COUNT_OF(usable); i++) {
        setenv("FABRIC_STUB_VERSION", unusable[i], true);
        check_init_fails_saying("only 1.9 to 2.x", unusable[i]);
        setenv("FABRIC_STUB_VERSION", usable[i], true);
        check_init_fails_saying("fabric", "no provider has");
    }
}

/* This personality makes the kernel call itself Linux 2.6. */
CASE(providers_are_given_the_variables_they_need, EXACTLY(2), OVER_FABRIC, .may_print = true) {
    const char *const variables[] = {"FI_EFA_FORK_SAFE", "RDMAV_FORK_SAFE", "CXI_FORK_SAFE",
                                     "FI_CXI_RX_MATCH_MODE", "FI_SOCKETS_PE_WAITTIME"};
    CHECK(personality(UNAME26) >= 0);
    use_library("fabric-stub.so");
    setenv("FABRIC_STUB_VERSION", "1.9", true);
    for (size_t i = 0; i < COUNT_OF(variables); i++) {
        unsetenv(variables[i]);
        setenv("FABRIC_STUB_REQUIRES", variables[i], true);
        check_init_fails_saying("fabric", "no provider has");
        CHECK(!getenv(variables[i]));
    }
}

CASE(provider_variable_is_strict, EXACTLY(2), OVER_FABRIC, .may_print = true) {
    setenv("PHOTON_TRANSPORT", "fabric,tcp", true);
    if (my_rank == 1)
        setenv("PHOTON_FABRIC_PROVIDER", "absent", true);
    check_init_fails_saying("PHOTON_FABRIC_PROVIDER", "absent");
}

static bool is_libfabric_loaded(void) {
    return dlopen("libfabric.so.1", RTLD_LAZY | RTLD_NOLOAD);
}

static struct photon_config_t preferring(const char *provider) {
    struct photon_config_t config = default_config();
    config.backend = PHOTON_BACKEND_FI;
    config.fi.provider = provider;
    return config;
}

CASE(other_transports_never_load_libfabric, EXACTLY(2), .transports = "shm,tcp") {
    start_with(preferring("sockets"));
    check_traffic();
    CHECK(!is_libfabric_loaded());
}

static void on_signal(int number) {
    (void)number;
}

CASE(programs_own_handlers_are_kept, EXACTLY(2), OVER_FABRIC) {
    const int numbers[] = {SIGINT, SIGTERM, SIGBUS, SIGSEGV, SIGUSR2};
    for (size_t i = 0; i < COUNT_OF(numbers); i++)
        signal(numbers[i], on_signal);
    check_put_round(start_ring(MEDIUM));
    for (size_t i = 0; i < COUNT_OF(numbers); i++)
        CHECK(signal(numbers[i], SIG_DFL) == on_signal);
}

CASE(stopped_peer_does_not_hold_up_the_others, EXACTLY(3), OVER_FABRIC) {
    enum { COUNT = 3000, STOPPED = 1, BYSTANDER = 2 };
    struct ring ring = start_ring(LARGE);
    buffer elsewhere = buffer_of(BYSTANDER, ring.source);
    check_put_round(ring);
    if (my_rank == 0) {
        linger();
        stop_rank(STOPPED);
        for (int i = 0; i < COUNT; i++)
            PUT(STOPPED, slice(ring.source, 0, i % 50 ? 1500 : MEDIUM), ring.next_target, 0, i,
                NO_LCE);
        GET(BYSTANDER, ring.target, elsewhere, 1, 0, NO_RCE);
        expect_local(1);
        check_pattern(ring.target, pattern(BYSTANDER, 0));
        resume_rank(STOPPED);
    }
    barrier();
    if (my_rank == STOPPED)
        expect_remotes(COUNT, 0);
}

/* Needs a provider whose transfers are direct. */
CASE(direct_transfers_need_nothing_of_a_stopped_target, EXACTLY(2), OVER_FABRIC,
     .only_by_name = true) {
    enum { TARGET = 1, COUNT = 8, SKIPPED = 24 };
    struct ring ring = start_ring(SKIPPED + COUNT * MEDIUM);
    buffer remote = slice(ring.next_target, SKIPPED, COUNT * MEDIUM);
    buffer fetched = new_registered(remote.size);
    check_traffic();
    OK(photon_flush(next_rank));
    barrier();
    if (my_rank != TARGET) {
        stop_rank(TARGET);
        for (size_t i = 0; i < COUNT; i++)
            PUT(TARGET, slot(ring.source, i, MEDIUM), slot(remote, i, MEDIUM), i, 0, NO_RCE);
        for (size_t i = 0; i < COUNT; i++)
            GET(TARGET, slot(fetched, i, MEDIUM), slot(remote, i, MEDIUM), COUNT + i, 0, NO_RCE);
        expect_locals(2 * COUNT);
        check_pattern(fetched, pattern(my_rank, 0));
        resume_rank(TARGET);
    }
    barrier();
    if (my_rank == TARGET) {
        check_blank(slice(ring.target, 0, SKIPPED));
        check_pattern(slice(ring.target, SKIPPED, remote.size), pattern(previous_rank, 0));
    }
}

/* Needs the wrapper, whose models have two adapters. */
CASE(long_transfers_are_striped_over_two_adapters, EXACTLY(2), OVER_FABRIC, .only_by_name = true) {
    struct ring ring = start_ring(MIB);
    void *wrapper = dlopen(getenv("PHOTON_FABRIC_LIBRARY"), RTLD_NOW | RTLD_NOLOAD);
    size_t (*moved)(int) = wrapper ? dlsym(wrapper, "wrapper_bytes_moved") : NULL;
    CHECK(moved);
    for (int is_put = 0; is_put < 2; is_put++) {
        size_t first, second;
        /* The first transfers under a key use one adapter, while the other's key is fetched. */
        do {
            first = moved(0), second = moved(1);
            await_done(is_put ? direct_put(next_rank, ring.source, ring.next_target)
                              : direct_get(next_rank, ring.target, ring.next_source));
        } while (moved(0) == first || moved(1) == second);
        CHECK_AT_MOST(moved(0) - first, MIB / 2 + KIB);
        CHECK_AT_MOST(moved(1) - second, MIB / 2 + KIB);
        barrier();
    }
    check_put_round(ring);
    check_get_round(ring);
}

CASE(ranks_of_a_host_take_different_adapters, EXACTLY(2), OVER_FABRIC, .only_by_name = true) {
    char *name, ours[32] = "", all[2][sizeof ours];
    start();
    OK(photon_get_dev_name(&name));
    strncpy(ours, name, sizeof ours - 1);
    allgather(ours, all, sizeof ours);
    CHECK(strcmp(all[0], all[1]) != 0);
    check_traffic();
}

/* Needs the shm provider, which has nothing to sleep on. The target's timers are made to fail. */
CASE(sender_wakes_an_idle_peer, EXACTLY(2), OVER_FABRIC, .only_by_name = true) {
    struct ring ring = start_ring(SMALL);
    check_traffic();
    OK(photon_flush(next_rank));
    if (my_rank == 1)
        deny_call(SYS_timerfd_settime, EPERM);
    barrier();
    if (my_rank == 0) {
        sleep_ms(100);
        PUT(1, ring.source, ring.next_target, 0, 0, NO_LCE | NO_RCE);
    } else {
        await_pattern(ring.target, pattern(0, 0));
    }
    barrier();
}

/* Needs fabric/dawdle.c preloaded. */
CASE(stalled_rank_survives_a_last_message_and_a_death, EXACTLY(2), OVER_FABRIC,
     .only_by_name = true) {
    start();
    check_traffic();
    barrier();
    if (my_rank == 0) {
        sleep_ms(300);
        notify(1, 1);
        sleep_ms(5);
        kill_rank(0);
    }
    setenv("FABRIC_DAWDLE", "yes", true);
    while (photon_peer_status(0) == PHOTON_OK)
        probe(PHOTON_ANY_SOURCE, LEDGER);
    unsetenv("FABRIC_DAWDLE");
    finalize();
}

/* Rank 0 has a get from the victim and a put from it under way, and neither ever ends. */
CASE(stalled_transfers_write_nothing_once_failed, EXACTLY(3), OVER_FABRIC, .only_by_name = true,
     .may_print = true) {
    enum { VICTIM = 1, BYSTANDER = 2 };
    use_library("fabric-wrapper.so");
    unsetenv("PHOTON_FABRIC_PROVIDER");
    setenv("FABRIC_MODEL", "cxi", true);
    setenv("FABRIC_STALL", "yes", true);
    struct ring ring = start_ring(8 * MEDIUM);
    buffer fetched = new_registered(ring.target.size), first_target = buffer_of(0, ring.target);
    if (my_rank == 0) {
        check_transport_to(VICTIM);
        check_transport_to(BYSTANDER);
    }
    barrier();
    if (my_rank == VICTIM)
        PUT(0, ring.source, first_target, 0, 0, NO_LCE | NO_RCE);
    if (my_rank == 0)
        GET(VICTIM, fetched, ring.next_source, 1, 0, NO_RCE);
    barrier();
    if (my_rank == 0) {
        linger();
        kill_rank(VICTIM);
        expect_failed_operation(PHOTON_OK, 1, VICTIM);
        blank(fetched);
        blank(ring.target);
        for (int i = 0; i < 1000; i++)
            expect_no_event(EVQ);
        check_blank(fetched);
        check_blank(ring.target);
    }
    if (my_rank == VICTIM)
        await_exit_of(0);
    barrier();
    finalize();
}

/* The rest need ranks on two hosts that have no RDMA device. */
#define BETWEEN_HOSTS EXACTLY(2), OVER_FABRIC, .only_by_name = true

static void check_choice(struct photon_config_t config, const char *expected, int warnings) {
    unsetenv("PHOTON_TRANSPORT");
    capture_messages();
    start_with(config);
    CHECK_EQ(count_lines(captured_messages()), my_rank == 0 ? warnings : 0);
    check_put_round(new_ring(MEDIUM));
    const char *name;
    OK(photon_peer_transport(next_rank, &name));
    check_contains(name, expected);
    barrier();
    finalize();
}

CASE(between_hosts_software_is_used_only_when_named, BETWEEN_HOSTS) {
    struct photon_config_t config = preferring("sockets");
    config.backend = PHOTON_BACKEND_UGNI;
    check_choice(config, "tcp", 0);
    CHECK(!is_libfabric_loaded());
    check_choice(preferring(NULL), "tcp", 1);
    check_choice(preferring("absent"), "tcp", 1);
    check_choice(preferring("sockets"), "fabric", 0);
    setenv("PHOTON_FABRIC_LIBRARY", "libfabric.so.1", true);
    check_choice(default_config(), "tcp", 0);
    setenv("PHOTON_FABRIC_PROVIDER", "tcp", true);
    check_choice(default_config(), "fabric", 0);
}

CASE(between_hosts_hardware_is_used_unasked, BETWEEN_HOSTS) {
    use_library("fabric-wrapper.so");
    setenv("FABRIC_MODEL", "cxi", true);
    struct photon_config_t config = default_config();
    config.backend = PHOTON_BACKEND_UGNI;
    check_choice(config, "fabric", 0);
    check_choice(preferring("psm2"), "fabric", 1);
}

static bool is_verbs_tried(void) {
    unsetenv("PHOTON_TRANSPORT");
    struct photon_config_t config = default_config();
    config.backend = PHOTON_BACKEND_VERBS;
    capture_messages();
    start_with(config);
    const char *messages = captured_messages();
    check_contains(messages, "fabric uses cxi");
    bool is_tried = strstr(messages, "cannot use verbs");
    finalize();
    return is_tried;
}

CASE(between_hosts_slingshot_comes_before_verbs, BETWEEN_HOSTS, .may_print = true) {
    use_library("fabric-wrapper.so");
    setenv("FABRIC_MODEL", "cxi", true);
    setenv("PHOTON_LOG", "info", true);
    CHECK(unshare(CLONE_NEWNS) == 0 && mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL) == 0);
    CHECK(mount("none", "/sys/class", "tmpfs", 0, NULL) == 0);
    CHECK(is_verbs_tried());
    CHECK(mkdir("/sys/class/cxi", 0700) == 0 && mkdir("/sys/class/cxi/cxi0", 0700) == 0);
    CHECK(!is_verbs_tried());
}
