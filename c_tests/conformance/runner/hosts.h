/* Hosts made of network namespaces. They have no names, so they end with the runner. */
#ifndef CONFORMANCE_HOSTS_H
#define CONFORMANCE_HOSTS_H

/* Joins `count` hosts by a bridge, and moves the caller out of the machine's own network. */
void make_hosts(int count);

/* Moves the caller to one of them. */
void enter_host(int host);

#endif
