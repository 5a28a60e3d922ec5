/* Every call on endpoints with each of its arguments spoiled, on as little stack as is promised. */
#include "harness/endpoints.h"

#include <limits.h>
#include <string.h>

static uint16_t port;
static photonEndpoint near, far;
static photonRegion region;
static photon_transfer transfer;
static const struct photon_piece_t ONE_BYTE[] = {{0, 0, 1}};
static _Alignas(16) char room[256];

/* Misaligned, which must do no harm. */
static void *const bytes = room + 1, *const out = room + 65, *const lent = room + 129;

static void refuse_transfer(void *handle, void *data, uint64_t size, const window *remote,
                            const struct photon_piece_t *pieces, uint64_t count) {
    FAILS(photon_window_write_pieces(handle, data, size, remote, pieces, count));
    FAILS(photon_window_read_pieces(handle, data, size, remote, pieces, count));
    FAILS(photon_window_post_write(handle, data, size, remote, pieces, count, out));
    FAILS(photon_window_post_read(handle, data, size, remote, pieces, count, out));
}

static void refuse_as_transfer(void *handle, photon_transfer number) {
    FAILS(photon_transfer_test(handle, number, out));
    FAILS(photon_transfer_wait(handle, number, 0));
    FAILS(photon_transfer_cancel(handle, number));
}

static void refuse_as_region(void *handle) {
    FAILS(photon_window_lend(far, handle, 0, 1, BOTH_RIGHTS, out));
    FAILS(photon_region_deregister(handle));
    check_contains(photon_last_error(), "no open region");
}

static void refuse_as_endpoint(void *handle) {
    FAILS(photon_endpoint_counters(handle, out));
    refuse_transfer(handle, bytes, 1, lent, ONE_BYTE, 1);
    refuse_as_transfer(handle, transfer);
    FAILS(photon_endpoint_fd(handle, PHOTON_ENDPOINT_RECV, out));
    FAILS(photon_window_register64(handle, bytes, 1, BOTH_RIGHTS, out));
    FAILS(photon_window_lend(handle, region, 0, 1, BOTH_RIGHTS, out));
    FAILS(photon_endpoint_transport(handle, out));
    FAILS(photon_endpoint_max_message_size(handle, out));
    FAILS(photon_endpoint_send(handle, bytes, 1, 0));
    FAILS(photon_endpoint_recv(handle, bytes, 1, out, 0));
    FAILS(photon_endpoint_wait_disconnect(handle, 0));
    FAILS(photon_window_register(handle, bytes, 1, BOTH_RIGHTS, out));
    FAILS(photon_window_deregister(handle, lent));
    FAILS(photon_window_write(handle, bytes, 1, lent, 0));
    FAILS(photon_window_read(handle, bytes, 1, lent, 0));
    FAILS(photon_endpoint_close(handle));
    check_contains(photon_last_error(), "no open endpoint");
}

static void refuse_as_listener(void *handle) {
    FAILS(photon_listener_port(handle, out));
    FAILS(photon_listener_fd(handle, out));
    FAILS(photon_accept(handle, 0, out));
    FAILS(photon_listener_close(handle));
    check_contains(photon_last_error(), "no open listener");
}

static void spoil_pointers(void) {
    FAILS(photon_listen(LOOPBACK, 0, NULL, NULL));
    FAILS(photon_listener_port(listener, NULL));
    FAILS(photon_accept(listener, 0, NULL));
    FAILS(photon_connect(NULL, port, NULL, 0, out));
    FAILS(photon_connect(LOOPBACK, port, NULL, 0, NULL));
    FAILS(photon_connect(LOOPBACK, port, OPTIONS(.secret_size = 1), 0, out));
    FAILS(photon_endpoint_counters(near, NULL));
    FAILS(photon_endpoint_transport(near, NULL));
    FAILS(photon_endpoint_max_message_size(near, NULL));
    FAILS(photon_endpoint_send(near, NULL, 1, 0));
    FAILS(photon_endpoint_recv(near, NULL, 1, out, 0));
    FAILS(photon_endpoint_recv(near, bytes, 1, NULL, 0));
    FAILS(photon_window_register(near, NULL, 1, BOTH_RIGHTS, out));
    FAILS(photon_window_register(near, bytes, 1, BOTH_RIGHTS, NULL));
    FAILS(photon_window_deregister(near, NULL));
    FAILS(photon_window_write(near, NULL, 1, lent, 0));
    FAILS(photon_window_write(near, bytes, 1, NULL, 0));
    FAILS(photon_window_read(near, NULL, 1, lent, 0));
    FAILS(photon_window_read(near, bytes, 1, NULL, 0));
    FAILS(photon_listener_fd(listener, NULL));
    FAILS(photon_endpoint_fd(near, PHOTON_ENDPOINT_RECV, NULL));
    FAILS(photon_window_register64(near, NULL, 1, BOTH_RIGHTS, out));
    FAILS(photon_window_register64(near, bytes, 1, BOTH_RIGHTS, NULL));
    FAILS(photon_region_register(NULL, 1, BOTH_RIGHTS, out));
    FAILS(photon_region_register(bytes, 1, BOTH_RIGHTS, NULL));
    FAILS(photon_window_lend(near, region, 0, 1, BOTH_RIGHTS, NULL));
    refuse_transfer(near, NULL, 1, lent, ONE_BYTE, 1);
    refuse_transfer(near, bytes, 1, NULL, ONE_BYTE, 1);
    refuse_transfer(near, bytes, 1, lent, NULL, 1);
    FAILS(photon_window_post_write(near, bytes, 1, lent, ONE_BYTE, 1, NULL));
    FAILS(photon_window_post_read(near, bytes, 1, lent, ONE_BYTE, 1, NULL));
    FAILS(photon_transfer_test(near, transfer, NULL));
    FAILS(photon_window_encode(NULL, 0, bytes));
    FAILS(photon_window_encode(lent, 0, NULL));
    FAILS(photon_window_decode(NULL, 0, out));
    FAILS(photon_window_decode(bytes, 0, NULL));
}

static void spoil_numbers(int number) {
    FAILS(photon_accept(listener, number, out));
    FAILS(photon_connect(LOOPBACK, port, NULL, number, out));
    FAILS(photon_listen(LOOPBACK, 0, &(endpoint_options){.size = number}, out));
    FAILS(photon_listen(LOOPBACK, 0, OPTIONS(.secret = "", .secret_size = number), out));
    FAILS(photon_endpoint_send(near, bytes, 1, number));
    FAILS(photon_endpoint_send(near, bytes, number, 0));
    FAILS(photon_endpoint_recv(near, bytes, 1, out, number));
    FAILS(photon_endpoint_recv(near, bytes, number, out, 0));
    FAILS(photon_endpoint_wait_disconnect(near, number));
    FAILS(photon_window_register(near, bytes, 1, number, out));
    FAILS(photon_window_register(near, bytes, number, BOTH_RIGHTS, out));
    FAILS(photon_window_write(near, bytes, number, lent, 0));
    FAILS(photon_window_read(near, bytes, 1, lent, number));
    FAILS(photon_endpoint_fd(near, number, out));
    FAILS(photon_window_register64(near, bytes, 1, number, out));
    FAILS(photon_window_register64(near, bytes, number, BOTH_RIGHTS, out));
    FAILS(photon_region_register(bytes, 1, number, out));
    FAILS(photon_region_register(bytes, number, BOTH_RIGHTS, out));
    FAILS(photon_window_lend(near, region, number, 2, BOTH_RIGHTS, out));
    FAILS(photon_window_lend(near, region, 2, number, BOTH_RIGHTS, out));
    FAILS(photon_window_lend(near, region, 0, 1, number, out));
    refuse_transfer(near, bytes, number, lent, ONE_BYTE, 1);
    refuse_transfer(near, bytes, 1, lent, ONE_BYTE, number);
    refuse_transfer(near, bytes, 64, lent, &(struct photon_piece_t){number, 0, 2}, 1);
    refuse_transfer(near, bytes, 64, lent, &(struct photon_piece_t){0, number, 2}, 1);
    refuse_transfer(near, bytes, 64, lent, &(struct photon_piece_t){2, 2, number}, 1);
    refuse_as_transfer(near, number);
    FAILS(photon_transfer_wait(near, transfer, number));
    FAILS(photon_window_encode(lent, number, bytes));
    FAILS(photon_window_decode(bytes, number, out));
}

static void sweep(void) {
    port = open_listener(NULL);
    near = connect_to(port, NULL), far = accept_one();
    OK(photon_window_register(far, room + 192, 64, BOTH_RIGHTS, lent));
    OK(photon_region_register(room + 192, 64, BOTH_RIGHTS, &region));
    OK(photon_window_post_write(near, bytes, 1, lent, ONE_BYTE, 1, &transfer));
    spoil_pointers();
    spoil_numbers(-2), spoil_numbers(INT_MIN);
    FAILS(photon_window_register(near, bytes, 1, 0, out));
    refuse_as_endpoint(NULL), refuse_as_endpoint(listener), refuse_as_endpoint(room);
    refuse_as_listener(NULL), refuse_as_listener(near), refuse_as_listener(room);
    refuse_as_region(NULL), refuse_as_region(near), refuse_as_region(room);
    refuse_as_transfer(near, 0), refuse_as_transfer(far, transfer);
    FAILS(photon_endpoint_fd(near, 0, out));

    OK(photon_transfer_wait(near, transfer, INT_MAX));
    refuse_as_transfer(near, transfer);
    OK(photon_window_lend(far, region, 0, 64, BOTH_RIGHTS, out));
    OK(photon_region_deregister(region));
    refuse_as_region(region);
    OK(photon_listener_fd(listener, out));
    OK(photon_endpoint_fd(near, PHOTON_ENDPOINT_SEND, out));
    OK(photon_window_read_pieces(near, bytes, 1, lent, ONE_BYTE, 1));
    OK(photon_window_write(near, bytes, 64, lent, 0));
    OK(photon_window_read(near, bytes, 64, lent, 0));
    OK(photon_endpoint_send(near, bytes, 64, INT_MAX));
    OK(photon_endpoint_recv(far, bytes, 64, out, INT_MAX));
    OK(photon_endpoint_close(near));
    OK(photon_endpoint_wait_disconnect(far, FOR_EVER));
    OK(photon_window_deregister(far, lent));
    FAILS_WITH(PHOTON_ERROR_CLOSED, photon_window_register(far, bytes, 1, BOTH_RIGHTS, out));
    FAILS_WITH(PHOTON_ERROR_CLOSED, photon_window_read(far, bytes, 1, lent, 0));
    FAILS_WITH(PHOTON_ERROR_CLOSED, photon_window_post_read(far, bytes, 1, lent, ONE_BYTE, 1, out));
    OK(photon_endpoint_close(far));
    OK(photon_listener_close(listener));
    refuse_as_endpoint(near), refuse_as_listener(listener);
}

CASE(every_call_survives_every_spoiled_argument, EXACTLY(1), WITH_ENDPOINTS) {
    run_on_small_stack(sweep);
}
