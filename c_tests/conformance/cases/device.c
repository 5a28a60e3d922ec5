/* photon_get_dev_name and photon_get_dev_addr, which answer on every transport. */
#include "harness/harness.h"

#include <arpa/inet.h>
#include <glob.h>
#include <stdio.h>
#include <string.h>

static photon_addr address_in(int family) {
    photon_addr address;
    memset(&address, UNTOUCHED, sizeof address);
    OK(photon_get_dev_addr(family, &address));
    return address;
}

static const char *device_name(void) {
    char *name = NULL;
    OK(photon_get_dev_name(&name));
    CHECK(name && name[0]);
    return name;
}

CASE(name_and_address_are_given_and_null_is_refused, .max_ranks = 4, .may_print = true) {
    start();
    const char *name = device_name();
    photon_addr address = address_in(AF_INET6);
    CHECK(!is_untouched(&address, sizeof address));
    FAILS(photon_get_dev_name(NULL));
    FAILS(photon_get_dev_addr(AF_INET, NULL));
    check_put_round(new_ring(SMALL));
    CHECK(strcmp(device_name(), name) == 0);
}

CASE(shared_memory_is_at_the_loopback_address, .max_ranks = 2, .transports = "shm") {
    start();
    CHECK(strcmp(device_name(), "shm") == 0);
    CHECK_EQ(address_in(AF_INET).s_addr, htonl(INADDR_LOOPBACK));
    photon_addr long_form = address_in(AF_INET6);
    CHECK(IN6_IS_ADDR_V4MAPPED(long_form.raw));
    CHECK_EQ(long_form.blkaddr.blk3, htonl(INADDR_LOOPBACK));
}

static bool file_holds_gid(const char *path, photon_addr gid) {
    char text[INET6_ADDRSTRLEN];
    uint8_t listed[sizeof gid.raw];
    FILE *file = fopen(path, "re");
    CHECK(file);
    bool found = fscanf(file, "%45s", text) == 1 && inet_pton(AF_INET6, text, listed) == 1 &&
                 memcmp(listed, gid.raw, sizeof listed) == 0;
    fclose(file);
    return found;
}

static bool kernel_lists(const char *device, photon_addr gid) {
    char pattern[128];
    snprintf(pattern, sizeof pattern, "/sys/class/infiniband/%s/ports/*/gids/*", device);
    glob_t entries;
    CHECK_EQ(glob(pattern, 0, NULL, &entries), 0);
    bool found = false;
    for (size_t i = 0; i < entries.gl_pathc && !found; i++)
        found = file_holds_gid(entries.gl_pathv[i], gid);
    globfree(&entries);
    return found;
}

CASE(verbs_gives_the_kernels_name_and_gid, EXACTLY(2), .transports = "verbs") {
    start();
    photon_addr gid = address_in(AF_INET6);
    CHECK(!IN6_IS_ADDR_UNSPECIFIED(gid.raw));
    CHECK(kernel_lists(device_name(), gid));
    if (IN6_IS_ADDR_V4MAPPED(gid.raw))
        CHECK_EQ(address_in(AF_INET).s_addr, gid.blkaddr.blk3);
}
