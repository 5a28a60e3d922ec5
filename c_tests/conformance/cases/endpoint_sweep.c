/* Every call on endpoints with each of its arguments spoiled, on as little stack as is promised. */
#include "harness/endpoints.h"

#include <limits.h>
#include <string.h>

static uint16_t port;
static photonEndpoint near, far;
static _Alignas(16) char room[256];

/* Misaligned, which must do no harm. */
static void *const bytes = room + 1, *const out = room + 65, *const lent = room + 129;

static void refuse_as_endpoint(void *handle) {
    FAILS(photon_endpoint_counters(handle, out));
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
    FAILS(photon_window_encode(lent, number, bytes));
    FAILS(photon_window_decode(bytes, number, out));
}

static void sweep(void) {
    port = open_listener(NULL);
    near = connect_to(port, NULL), far = accept_one();
    OK(photon_window_register(far, room + 192, 64, BOTH_RIGHTS, lent));
    spoil_pointers();
    spoil_numbers(-2), spoil_numbers(INT_MIN);
    FAILS(photon_window_register(near, bytes, 1, 0, out));
    refuse_as_endpoint(NULL), refuse_as_endpoint(listener), refuse_as_endpoint(room);
    refuse_as_listener(NULL), refuse_as_listener(near), refuse_as_listener(room);

    OK(photon_window_write(near, bytes, 64, lent, 0));
    OK(photon_window_read(near, bytes, 64, lent, 0));
    OK(photon_endpoint_send(near, bytes, 64, INT_MAX));
    OK(photon_endpoint_recv(far, bytes, 64, out, INT_MAX));
    OK(photon_endpoint_close(near));
    OK(photon_endpoint_wait_disconnect(far, FOR_EVER));
    OK(photon_window_deregister(far, lent));
    FAILS_WITH(PHOTON_ERROR_CLOSED, photon_window_register(far, bytes, 1, BOTH_RIGHTS, out));
    FAILS_WITH(PHOTON_ERROR_CLOSED, photon_window_read(far, bytes, 1, lent, 0));
    OK(photon_endpoint_close(far));
    OK(photon_listener_close(listener));
    refuse_as_endpoint(near), refuse_as_listener(listener);
}

CASE(every_call_survives_every_spoiled_argument, EXACTLY(1), WITH_ENDPOINTS) {
    run_on_small_stack(sweep);
}
