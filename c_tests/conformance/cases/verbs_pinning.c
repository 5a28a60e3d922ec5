/* When memory is pinned, and what is said when it may not be. */
#include "harness/harness.h"

#include <dlfcn.h>
#include <linux/capability.h>
#include <stdio.h>
#include <stdlib.h>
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

CASE(refused_registration_names_the_limit_and_the_amount, OVER_VERBS, .may_print = true) {
    limit_locked_memory(24 * MIB);
    start();
    buffer too_much = new_pages(40 * MIB);
    FAILS(photon_register_buffer(bytes_of(too_much), too_much.size));
    check_error_names_the_limit(24 * MIB);
    check_contains(photon_last_error(), "41943040 bytes");
    CHECK(!is_registered(too_much));
    check_traffic();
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
