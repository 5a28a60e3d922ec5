/* PHOTON_TCP_PORTS also confines the ports on which libfabric's providers listen. */
#include "harness/endpoints.h"

#include <arpa/inet.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

/* Below the ports that the kernel picks, and wide enough for jobs that run side by side. */
enum { FIRST_PORT = 21000, LAST_PORT = 21063 };

static bool provider_uses_tcp(void) {
    const char *provider = getenv("PHOTON_FABRIC_PROVIDER");
    return provider && (!strncmp(provider, "tcp", 3) || !strncmp(provider, "sockets", 7));
}

static void allow_ports(int first, int last) {
    char range[32];
    snprintf(range, sizeof range, "%d-%d", first, last);
    setenv("PHOTON_TCP_PORTS", range, true);
}

/* The port on which a descriptor listens for TCP connections, or 0. */
static int listening_port(int descriptor) {
    union {
        struct sockaddr_in in;
        struct sockaddr_storage any;
    } address;
    int listens = 0;
    if (getsockopt(descriptor, SOL_SOCKET, SO_ACCEPTCONN, &listens, &(socklen_t){sizeof listens}) ||
        !listens || getsockname(descriptor, (void *)&address, &(socklen_t){sizeof address}))
        return 0;
    return address.any.ss_family == AF_UNIX ? 0 : ntohs(address.in.sin_port);
}

CASE(every_listener_is_in_the_range, EXACTLY(2), .transports = "fabric") {
    struct descriptors before = open_descriptors();
    allow_ports(FIRST_PORT, LAST_PORT);
    start();
    check_traffic();
    int count = 0;
    for (int each = 0; each < MAX_DESCRIPTORS; each++) {
        int port = before.is_open[each] ? 0 : listening_port(each);
        CHECK(port == 0 || (FIRST_PORT <= port && port <= LAST_PORT));
        count += port != 0;
    }
    CHECK(count > 0 || !provider_uses_tcp());
}

CASE(provider_with_no_free_port_names_the_range, EXACTLY(2), .transports = "fabric",
     .may_print = true) {
    if (!provider_uses_tcp())
        return;
    uint16_t taken;
    listen_plainly(&taken);
    allow_ports(taken, taken);
    struct photon_config_t config = default_config();
    FAILS(try_start(&config));
    check_contains(photon_last_error(), "no port of PHOTON_TCP_PORTS");
}
