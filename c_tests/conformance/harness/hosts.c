#include "hosts.h"

#include <fcntl.h>
#include <sched.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mount.h>
#include <unistd.h>

#define TOOLS "PATH=$PATH:/usr/sbin:/sbin; set -e; "

void shell(const char *format, ...) {
    char command[2048] = TOOLS;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(command + strlen(TOOLS), sizeof command - strlen(TOOLS), format, arguments);
    va_end(arguments);
    if (system(command) != 0)
        fail("this has failed, and needs iproute2 and nftables: %s", command + strlen(TOOLS));
}

void wire_hosts(void) {
    CHECK_EQ(settings.hosts, 2);
    CHECK_EQ(unshare(CLONE_NEWNET), 0);
    pid_t mine = getpid(), pids[2];
    allgather(&mine, pids, sizeof mine);
    /* The index leaves room for interfaces that a case puts ahead of this one. */
    if (my_rank == 0)
        shell("ip link add name eth0 index 500 type veth peer name eth0 index 501 netns %d", pids[1]);
    barrier();
    shell("ip link set dev eth0 addrgenmode none up; ip link set dev lo up");
    barrier();
}

void join_hosts(void) {
    wire_hosts();
    shell("ip address add " SUBNET "%d/24 dev eth0", my_rank + 1);
    barrier();
}

void share_empty_network(void) {
    CHECK_EQ(unshare(CLONE_NEWNET), 0);
    pid_t mine = getpid(), pids[2];
    allgather(&mine, pids, sizeof mine);
    char path[64];
    sprintf(path, "/proc/%d/ns/net", pids[0]);
    int network = open(path, O_RDONLY | O_CLOEXEC);
    CHECK_EQ(setns(network, CLONE_NEWNET), 0);
    close(network);
    barrier();
}

void filter_input(const char *rule) {
    shell("nft 'table inet test { chain in { type filter hook input priority 0; iif eth0 %s; }; }'",
          rule);
}

void clear_filter(void) {
    shell("nft flush ruleset");
}

void set_host_names(const char *lines) {
    static bool is_private;
    if (!is_private) {
        CHECK_EQ(unshare(CLONE_NEWNS), 0);
        CHECK_EQ(mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL), 0);
        CHECK_EQ(mount("tmpfs", "/etc", "tmpfs", 0, NULL), 0);
        write_file("/etc/nsswitch.conf", "hosts: files\n");
        is_private = true;
    }
    write_file("/etc/hosts.new", lines);
    CHECK_EQ(rename("/etc/hosts.new", "/etc/hosts"), 0);
}

double set_timeout(int seconds) {
    char text[16];
    snprintf(text, sizeof text, "%d", seconds * settings.patience);
    setenv("PHOTON_TIMEOUT", text, true);
    return seconds * settings.patience;
}

struct photon_config_t meeting_at(const char *root) {
    setenv("PHOTON_ROOT", root, true);
    setenv("PHOTON_SECRET", "of this job", true);
    struct photon_config_t config = default_config();
    config.meta_exch = PHOTON_EXCH_TCP;
    return config;
}

int count_listeners(const char *filter) {
    char command[256];
    snprintf(command, sizeof command, TOOLS "ss -Hltn '%s'", filter);
    FILE *lines = popen(command, "r");
    CHECK(lines);
    int count = 0;
    for (int each; (each = fgetc(lines)) != EOF;)
        count += each == '\n';
    CHECK_EQ(pclose(lines), 0);
    return count;
}

void check_blames_the_network(const char *words) {
    const char *error = photon_last_error();
    check_contains(error, words);
    if (strstr(error, "died") || strstr(error, "left the job"))
        fail("a running rank is said to have ended: %s", error);
}
