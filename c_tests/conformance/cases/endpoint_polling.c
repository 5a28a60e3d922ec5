/* The descriptors of endpoints and listeners. The server sleeps only in poll. */
#include "harness/endpoints.h"

#include <fcntl.h>
#include <poll.h>

static photonEndpoint endpoint;

static int fd_for(int events) {
    int fd = -1;
    OK(photon_endpoint_fd(endpoint, events, &fd));
    return fd;
}

static bool is_readable_within(int fd, int timeout_ms) {
    return poll(&(struct pollfd){fd, POLLIN, 0}, 1, timeout_ms) == 1;
}

static bool is_readable(int fd) {
    return is_readable_within(fd, 0);
}

static void await_readable(int fd) {
    while (!is_readable_within(fd, FOR_EVER)) {}
}

CASE(listener_is_readable_just_while_a_client_waits, BETWEEN_TWO) {
    uint16_t port = open_listener(NULL);
    int fd = -1;
    if (my_rank == SERVER) {
        OK(photon_listener_fd(listener, &fd));
        CHECK(fd > 2 && fcntl(fd, F_GETFD) == FD_CLOEXEC && !is_readable(fd));
        FAILS_WITH(PHOTON_ERROR_TIMEOUT, photon_accept(listener, 0, &endpoint));
    }
    barrier();
    for (int client = 0; client < 3; client++) {
        if (my_rank == CLIENT) {
            connect_to(port, NULL);
        } else {
            await_readable(fd);
            OK(photon_accept(listener, 0, &endpoint));
        }
    }
    if (my_rank == SERVER) {
        CHECK(!is_readable(fd));
        OK(photon_listener_close(listener));
        CHECK_EQ(fcntl(fd, F_GETFD), -1);
    }
    barrier();
}

CASE(endpoint_is_readable_just_while_a_message_waits_and_at_the_end, BETWEEN_TWO) {
    endpoint = pair_up(NULL);
    if (my_rank == CLIENT) {
        for (size_t round = 0; round < scaled(300); round++) {
            send_bytes(endpoint, BYTES_IN(round));
            OK(try_receive(endpoint, FOR_EVER));
        }
        barrier();
    } else {
        /* The first message may be there before the descriptor is. */
        const int fd = fd_for(PHOTON_ENDPOINT_RECV), other = fd_for(PHOTON_ENDPOINT_TRANSFER);
        CHECK(fd == fd_for(PHOTON_ENDPOINT_RECV) && fd != other);
        for (size_t round = 0; round < scaled(300); round++) {
            await_readable(fd);
            CHECK(is_readable(fd) && !is_readable(other));
            OK(try_receive(endpoint, 0));
            CHECK(!is_readable(fd));
            FAILS_WITH(PHOTON_ERROR_TIMEOUT, try_receive(endpoint, round % 16 == 0));
            send_bytes(endpoint, NOTHING);
        }
        barrier();
        await_readable(fd), await_readable(other);
        FAILS_WITH(PHOTON_ERROR_CLOSED, try_receive(endpoint, 0));
        CHECK(is_readable(fd));
    }
    OK(photon_endpoint_close(endpoint));
}

CASE(endpoint_is_readable_just_while_a_send_would_not_wait, BETWEEN_TWO) {
    enum { DEPTH = 4 };
    endpoint = pair_up(OPTIONS(.receive_depth = DEPTH));
    const int fd = fd_for(PHOTON_ENDPOINT_SEND);
    for (int round = 0; round < 3; round++) {
        for (int i = 0; my_rank == SERVER && i < DEPTH; i++) {
            await_readable(fd);
            OK(photon_endpoint_send(endpoint, NULL, 0, 0));
        }
        if (my_rank == SERVER) {
            CHECK(!is_readable(fd));
            FAILS_WITH(PHOTON_ERROR_TIMEOUT, photon_endpoint_send(endpoint, NULL, 0, 0));
        }
        barrier();
        for (int i = 0; my_rank == CLIENT && i < DEPTH; i++)
            OK(try_receive(endpoint, FOR_EVER));
        barrier();
    }
}

CASE(endpoint_is_readable_from_the_end_of_a_transfer_until_that_is_freed, BETWEEN_TWO) {
    endpoint = pair_up(NULL);
    buffer bytes = fill(new_unregistered(scaled(4 * MIB)), pattern(my_rank, 0));
    window lent = share_window(endpoint, bytes, BOTH_RIGHTS);
    const int fd = fd_for(PHOTON_ENDPOINT_TRANSFER | PHOTON_ENDPOINT_RECV);
    for (size_t round = 0; my_rank == SERVER && round < 12; round++) {
        buffer part = slice(bytes, 0, round % 3 ? SMALL : bytes.size);
        photon_transfer transfer = post_whole(endpoint, round % 2, part, lent, 0);
        await_readable(fd);
        /* A blocking call's transfer is its own. */
        OK(try_read(endpoint, slice(bytes, 0, 1), lent, 0));
        CHECK(is_readable(fd));
        int has_ended = 1;
        OK(round % 4 ? photon_transfer_test(endpoint, transfer, &has_ended)
                     : photon_transfer_cancel(endpoint, transfer));
        CHECK(has_ended && !is_readable(fd));
        check_pattern(part, pattern(CLIENT, 0));
    }
    barrier();
}
