#include "endpoints.h"

#include <arpa/inet.h>
#include <string.h>

photonListener listener;

uint16_t open_listener(const endpoint_options *options) {
    uint16_t port = 0, all[MAX_RANKS];
    if (my_rank == SERVER) {
        OK(photon_listen(LOOPBACK, 0, options, &listener));
        OK(photon_listener_port(listener, &port));
    }
    allgather(&port, all, sizeof port);
    return all[SERVER];
}

static photonEndpoint check_carrier(photonEndpoint endpoint) {
    const char *name;
    OK(photon_endpoint_transport(endpoint, &name));
    CHECK(strcmp(name, settings.transport) == 0);
    return endpoint;
}

photonEndpoint accept_one(void) {
    photonEndpoint endpoint;
    OK(photon_accept(listener, FOR_EVER, &endpoint));
    return check_carrier(endpoint);
}

photonEndpoint connect_to(uint16_t port, const endpoint_options *options) {
    photonEndpoint endpoint;
    OK(photon_connect(LOOPBACK, port, options, FOR_EVER, &endpoint));
    return check_carrier(endpoint);
}

photonEndpoint pair_up(const endpoint_options *options) {
    uint16_t port = open_listener(options);
    if (my_rank != SERVER)
        return connect_to(port, options);
    photonEndpoint endpoint = accept_one();
    OK(photon_listener_close(listener));
    return endpoint;
}

static struct sockaddr_in on_loopback(uint16_t port) {
    return (struct sockaddr_in){AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}, {0}};
}

int call_plainly(uint16_t port) {
    struct sockaddr_in address = on_loopback(port);
    int caller = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    CHECK_EQ(connect(caller, (void *)&address, sizeof address), 0);
    return caller;
}

int listen_plainly(uint16_t *port) {
    struct sockaddr_in address = on_loopback(0);
    int door = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    CHECK(bind(door, (void *)&address, sizeof address) == 0 && listen(door, 8) == 0);
    CHECK_EQ(getsockname(door, (void *)&address, &(socklen_t){sizeof address}), 0);
    *port = ntohs(address.sin_port);
    return door;
}

void send_bytes(photonEndpoint endpoint, buffer bytes) {
    OK(photon_endpoint_send(endpoint, bytes_of(bytes), bytes.size, FOR_EVER));
}

void receive_bytes(photonEndpoint endpoint, buffer bytes) {
    uint64_t size;
    OK(photon_endpoint_recv(endpoint, bytes_of(bytes), bytes.size, &size, FOR_EVER));
    CHECK_EQ(size, bytes.size);
}

int try_receive(photonEndpoint endpoint, int timeout_ms) {
    uint64_t word, size;
    return photon_endpoint_recv(endpoint, &word, sizeof word, &size, timeout_ms);
}

window lend(photonEndpoint endpoint, buffer range, int rights) {
    window lent;
    OK(photon_window_register(endpoint, bytes_of(range), range.size, rights, &lent));
    CHECK_EQ(lent.length, range.size);
    return lent;
}

void send_window(photonEndpoint endpoint, window lent) {
    uint8_t wire[PHOTON_WINDOW_WIRE_SIZE];
    OK(photon_window_encode(&lent, PHOTON_WINDOW_LITTLE_ENDIAN, wire));
    send_bytes(endpoint, BYTES_IN(wire));
}

window receive_window(photonEndpoint endpoint) {
    uint8_t wire[PHOTON_WINDOW_WIRE_SIZE];
    window lent;
    receive_bytes(endpoint, BYTES_IN(wire));
    OK(photon_window_decode(wire, PHOTON_WINDOW_LITTLE_ENDIAN, &lent));
    return lent;
}

window share_window(photonEndpoint endpoint, buffer range, int rights) {
    if (my_rank == SERVER)
        return receive_window(endpoint);
    window lent = lend(endpoint, range, rights);
    send_window(endpoint, lent);
    return lent;
}

void check_pair_carries_on(photonEndpoint endpoint) {
    buffer bytes = fill(new_unregistered(MEDIUM), pattern(my_rank, 0));
    window lent = share_window(endpoint, bytes, BOTH_RIGHTS);
    if (my_rank == SERVER) {
        OK(try_read(endpoint, bytes, lent, 0));
        send_bytes(endpoint, bytes);
    } else {
        receive_bytes(endpoint, bytes);
    }
    check_pattern(bytes, pattern(CLIENT, 0));
}

photon_transfer post_whole(photonEndpoint endpoint, bool is_write, buffer local, window remote,
                           uint64_t at) {
    const struct photon_piece_t whole = {0, at, local.size};
    uint8_t *bytes = bytes_of(local);
    photon_transfer transfer;
    OK(is_write ? photon_window_post_write(endpoint, bytes, local.size, &remote, &whole, 1, &transfer)
                : photon_window_post_read(endpoint, bytes, local.size, &remote, &whole, 1, &transfer));
    return transfer;
}

int try_write(photonEndpoint endpoint, buffer from, window remote, uint32_t at) {
    return photon_window_write(endpoint, bytes_of(from), from.size, &remote, at);
}

int try_read(photonEndpoint endpoint, buffer into, window remote, uint32_t at) {
    return photon_window_read(endpoint, bytes_of(into), into.size, &remote, at);
}
