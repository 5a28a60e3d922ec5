/*
 * Networks that a case builds for itself, and may break as it likes. Each rank moves to a network
 * namespace of its own, which ends with it. The runner's --hosts gives the right to make those.
 */
#ifndef CONFORMANCE_HARNESS_HOSTS_H
#define CONFORMANCE_HARNESS_HOSTS_H

#include "harness.h"

#define ON_TWO_HOSTS EXACTLY(2), .only_by_name = true, .may_print = true

/* Reserved for documentation. Rank r has the address SUBNET followed by r + 1. */
#define SUBNET "192.0.2."
#define FIRST_HOST SUBNET "1"

/* Runs a shell command, which must succeed. */
void shell(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* Collective: gives each rank an interface `eth0` with no address, joined to the other's. */
void wire_hosts(void);

/* Collective: the same with the addresses of SUBNET. */
void join_hosts(void);

/* Collective: moves both ranks to one namespace, in which even loopback is down. */
void share_empty_network(void);

/* Applies an nftables rule to what arrives at this host, or removes all such rules. */
void filter_input(const char *rule);
void clear_filter(void);

/* Gives this process an /etc/hosts of its own, with no other source of names, or rewrites it. */
void set_host_names(const char *lines);

/* Sets PHOTON_TIMEOUT to so many seconds times the patience, and gives that. */
double set_timeout(int seconds);

/* A config for the TCP exchange, which meets at `root`. */
struct photon_config_t meeting_at(const char *root);

/* How many TCP sockets of this host listen at an address that `ss` would select by `filter`. */
int count_listeners(const char *filter);

/* The last error must contain `words`, and must not say that a rank has ended. */
void check_blames_the_network(const char *words);

#endif
