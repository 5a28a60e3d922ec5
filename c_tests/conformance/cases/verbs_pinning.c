/* When memory is pinned, until when, and what is said when it may not be. */
#include "harness/harness.h"
#include "shim/shim.h"

#include <dlfcn.h>
#include <linux/capability.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/personality.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#define OVER_VERBS EXACTLY(2), .transports = "verbs"

static size_t pinned_bytes(void) {
    FILE *status = fopen("/proc/self/status", "re");
    CHECK(status);
    size_t kibibytes;
    char line[256];
    do
        CHECK(fgets(line, sizeof line, status));
    while (sscanf(line, "VmPin: %zu", &kibibytes) != 1);
    fclose(status);
    return kibibytes * KIB;
}

/* Root is exempt from the limit until it gives up the capability. */
static void limit_locked_memory(size_t bytes) {
    struct __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
    struct __user_cap_data_struct sets[_LINUX_CAPABILITY_U32S_3];
    CHECK_EQ(syscall(SYS_capget, &header, sets), 0);
    sets[CAP_TO_INDEX(CAP_IPC_LOCK)].effective &= ~CAP_TO_MASK(CAP_IPC_LOCK);
    CHECK_EQ(syscall(SYS_capset, &header, sets), 0);
    CHECK_EQ(setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){bytes, bytes}), 0);
}

static void check_error_names_the_limit(size_t limit) {
    char words[64];
    snprintf(words, sizeof words, "locked-memory limit of %zu bytes", limit);
    check_contains(photon_last_error(), words);
}

/* Only rank 1 has a limit, so its memory is in turn a put's and a get's local and remote end. */
CASE(memory_beyond_the_limit_is_copied_after_one_warning, OVER_VERBS, .may_print = true) {
    if (my_rank == 1)
        limit_locked_memory(4 * MIB);
    capture_messages();
    start();
    check_traffic();
    struct ring ring = new_ring(5 * MIB);
    check_put_round(ring);
    check_get_round(ring);
    check_traffic();
    finish();
    const char *said = captured_messages();
    CHECK_EQ(count_lines(said), my_rank);
    if (my_rank == 1)
        check_contains(said, "locked-memory limit of 4194304 bytes");
}

CASE(put_beside_a_read_only_page_breaks_no_connection, OVER_VERBS, .may_print = true) {
    const size_t page = (size_t)getpagesize(), size = 16 * page;
    struct ring ring = start_ring(size);
    buffer pages = new_pages(size + page);
    CHECK(mprotect(bytes_of(pages) + size, page, PROT_READ) == 0);
    ring.target = slice(register_range(pages), 0, size);
    ring.next_target = buffer_of(next_rank, ring.target);
    capture_messages();
    check_put_round(ring);
    barrier();
    CHECK_EQ(count_lines(captured_messages()), 0);
}

CASE(memory_beyond_the_limit_is_paged_on_demand_on_soft_roce, OVER_VERBS, .adapter = "on-demand",
     .only_by_name = true) {
    limit_locked_memory(4 * MIB);
    check_put_round(start_ring(MEDIUM));
    CHECK(!(shim_newest_access() & SHIM_ON_DEMAND));
    struct ring ring = new_ring(5 * MIB);
    CHECK(shim_newest_access() & SHIM_ON_DEMAND);
    long reads = shim_counts().reads;
    check_get_round(ring);
    CHECK(shim_counts().reads > reads);
}

CASE(paging_on_demand_and_relaxed_ordering_can_be_asked_for, OVER_VERBS, .adapter = "on-demand") {
    const unsigned both = SHIM_ON_DEMAND | SHIM_RELAXED_ORDERING;
    for (int is_asked = 0; is_asked < 2; is_asked++) {
        check_put_round(start_ring(MEDIUM));
        CHECK_EQ(shim_newest_access() & both, is_asked ? both : 0);
        finish();
        setenv("PHOTON_VERBS_ON_DEMAND", "yes", true);
        setenv("PHOTON_VERBS_RELAXED_ORDERING", "yes", true);
    }
}

CASE(refused_init_names_the_limit_on_every_rank, OVER_VERBS, .may_print = true) {
    if (my_rank == 1)
        limit_locked_memory(12 * KIB);
    struct photon_config_t config = default_config();
    FAILS(try_start(&config));
    check_error_names_the_limit(12 * KIB);
}

/* It belongs with the verbs cases because it proves something only where there is a device. */
CASE(job_on_one_host_neither_pins_nor_loads_verbs, OVER_VERBS) {
    limit_locked_memory(0);
    unsetenv("PHOTON_TRANSPORT");
    snprintf(settings.transport, sizeof settings.transport, "shm");
    start();
    check_traffic();
    CHECK_EQ(pinned_bytes(), 0);
    CHECK(!dlopen("libibverbs.so.1", RTLD_LAZY | RTLD_NOLOAD));
    CHECK(!dlopen("librdmacm.so.1", RTLD_LAZY | RTLD_NOLOAD));
}

CASE(unregister_and_finalize_unpin, OVER_VERBS) {
    start();
    size_t at_start = pinned_bytes();
    buffer pages = register_range(new_pages(MIB));
    CHECK_EQ(pinned_bytes() - at_start, MIB);
    unregister_range(pages);
    CHECK_EQ(pinned_bytes(), at_start);
    check_traffic();
    finish();
    CHECK_EQ(pinned_bytes(), 0);
}

CASE(stale_key_stays_dead_when_the_device_gives_it_out_again, OVER_VERBS, .adapter = "plain",
     .may_print = true) {
    struct ring ring = start_ring(MEDIUM);
    check_get_round(ring);
    blank(ring.target);
    unregister_range(ring.target);
    register_range(ring.target);
    uint32_t keys[2], key = shim_newest_remote_key();
    allgather(&key, keys, sizeof key);
    if (my_rank == 0) {
        shim_replace_next_remote_key(keys[1]);
        expect_failed_operation(try_put(1, ring.source, ring.next_target, 1, 2, 0), 1, 1);
    }
    barrier();
    check_blank(ring.target);
    finalize();
}

static atomic_bool has_released;

static void release_completions_late(int unused) {
    (void)unused;
    sleep_ms(2000);
    has_released = true;
    shim_withhold_completions(false);
}

/* The put uses the region that peers use, so the key works for as long as the put lasts. */
CASE(unregister_waits_for_its_own_put_however_long, OVER_VERBS, .adapter = "plain") {
    struct ring ring = start_ring(LARGE);
    check_get_round(ring);
    if (my_rank == 0) {
        size_t pinned = pinned_bytes();
        shim_withhold_completions(true);
        pthread_t releaser = spawn(release_completions_late, 0);
        PUT(1, ring.source, ring.next_target, 1, 0, NO_RCE);
        unregister_range(ring.source);
        CHECK(has_released);
        CHECK_AT_MOST(pinned_bytes(), pinned - LARGE);
        join(releaser);
        expect_local(1);
    }
    barrier();
}

/* This personality makes the kernel call itself Linux 2.6. */
CASE(fork_is_prepared_for_on_an_old_kernel, OVER_VERBS, .adapter = "plain") {
    CHECK(personality(UNAME26) >= 0);
    check_put_round(start_ring(MEDIUM));
    CHECK(shim_was_fork_prepared());
}
