#include "hosts.h"

#include "harness/board.h"

#include <err.h>
#include <fcntl.h>
#include <sched.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

/* Reserved for documentation, and not the subnet of scripts/softroce. */
#define SUBNET "198.51.100."

static int hosts[MAX_RANKS];

__attribute__((format(printf, 1, 2))) static void run_ip(const char *format, ...) {
    FILE *commands = popen("PATH=$PATH:/usr/sbin:/sbin ip -batch -", "w");
    if (!commands)
        err(EXIT_FAILURE, "popen");
    va_list arguments;
    va_start(arguments, format);
    vfprintf(commands, format, arguments);
    va_end(arguments);
    if (pclose(commands) != 0)
        errx(EXIT_FAILURE, "cannot wire the hosts: that needs iproute2, veth and bridge");
}

static void map_to_root(const char *path, unsigned id) {
    FILE *map = fopen(path, "we");
    if (!map || fprintf(map, "0 %u 1\n", id) < 0 || fclose(map) != 0)
        err(EXIT_FAILURE, "cannot write %s", path);
}

/* An ordinary user may make networks only inside a user namespace. */
static void gain_the_right_to_make_networks(void) {
    uid_t user = geteuid();
    if (user == 0)
        return;
    if (unshare(CLONE_NEWUSER) != 0)
        err(EXIT_FAILURE, "--hosts needs root or user namespaces");
    map_to_root("/proc/self/uid_map", user);
}

static int enter_new_network(void) {
    int network = -1;
    if (unshare(CLONE_NEWNET) != 0 ||
        (network = open("/proc/self/ns/net", O_RDONLY | O_CLOEXEC)) < 0)
        err(EXIT_FAILURE, "cannot make a network namespace");
    return network;
}

static void enter_network(int network) {
    if (setns(network, CLONE_NEWNET) != 0)
        err(EXIT_FAILURE, "cannot enter a network namespace");
}

void make_hosts(int count) {
    gain_the_right_to_make_networks();
    int hub = enter_new_network();
    run_ip("link add name hub up type bridge\n");

    for (int host = 0; host < count; host++) {
        hosts[host] = enter_new_network();
        /* The index leaves room for interfaces that a case puts ahead of this one. */
        run_ip("link add name eth0 index 50 type veth peer name host%d netns /proc/%d/fd/%d\n"
               "address add " SUBNET "%d/24 dev eth0\n"
               "link set dev eth0 up\n"
               "link set dev lo up\n",
               host, (int)getpid(), hub, host + 1);
        enter_network(hub);
        run_ip("link set dev host%d master hub up\n", host);
    }
}

void enter_host(int host) {
    enter_network(hosts[host]);
}
