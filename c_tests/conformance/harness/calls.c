#include "calls.h"

#include "case.h"

#include <photon_io.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>

const buffer NOTHING;

static _Thread_local char stale_error[256];

void check_ok(int result, const char *call) {
    if (result != PHOTON_OK)
        fail("%s gave %d: %s", call, result, photon_last_error());
}

void set_stale_error(void) {
    stale_error[0] = '\0';
    if (photon_initialized() && photon_io_finalize() != PHOTON_OK)
        strncat(stale_error, photon_last_error(), sizeof stale_error - 1);
}

void check_failure(int result, int code, const char *call) {
    check_equal(result, code, call);
    const char *error = photon_last_error();
    check_contains(error, " ");
    if (strncmp(error, stale_error, sizeof stale_error - 1) == 0)
        fail("%s did not set the last error", call);
}

photon_cid by_value(uint64_t value) {
    return (photon_cid){.u64 = value};
}

photon_cid by_pointer(buffer bytes) {
    return (photon_cid){.data = bytes_of(bytes), .size = (uint32_t)bytes.size};
}

int try_put(int peer, buffer local, buffer remote, uint64_t local_id, uint64_t remote_id,
            int flags) {
    return photon_put_with_completion(peer, local.size, &local, &remote, by_value(local_id),
                                      by_value(remote_id), flags);
}

int try_get(int peer, buffer local, buffer remote, uint64_t local_id, uint64_t remote_id,
            int flags) {
    return photon_get_with_completion(peer, local.size, &local, &remote, by_value(local_id),
                                      by_value(remote_id), flags);
}

void notify(int peer, uint64_t remote_id) {
    PUT(peer, NOTHING, NOTHING, 0, remote_id, NO_LCE);
}

struct event try_probe(int peer, int flags, id_callback callback) {
    struct event event;
    memset(&event, UNTOUCHED, sizeof event);
    event.result = photon_probe_completion(peer, &event.found, &event.remaining, &event.id,
                                           &event.source, callback, flags);
    CHECK(event.found == 0 || event.found == 1);
    return event;
}

struct event await_event_or_error(int peer, int flags, id_callback callback) {
    for (;; sched_yield()) {
        struct event event = try_probe(peer, flags, callback);
        if (event.found || event.result != PHOTON_OK)
            return event;
    }
}

void discard_events(int peer) {
    struct event event;
    do
        event = try_probe(peer, PHOTON_PROBE_ANY, NULL);
    while (event.found || event.result != PHOTON_OK);
}

struct event probe(int peer, int flags) {
    struct event event = try_probe(peer, flags, NULL);
    OK(event.result);
    return event;
}

struct event await_event(int flags) {
    struct event event = await_event_or_error(PHOTON_ANY_SOURCE, flags, NULL);
    OK(event.result);
    return event;
}

static void expect_event(int flags, uint64_t id, int source) {
    struct event event = await_event(flags);
    CHECK_EQ(event.id.size, 0);
    CHECK_EQ(event.id.u64, id);
    CHECK_EQ(event.source, source);
}

void expect_local(uint64_t id) {
    expect_event(EVQ, id, PHOTON_ANY_SOURCE);
}

void expect_remote(uint64_t id, int source) {
    expect_event(LEDGER, id, source);
}

static void check_nothing_found(struct event event) {
    if (event.found)
        fail("unexpected event: id %zu, source %d", (size_t)event.id.u64, event.source);
}

void expect_no_event(int flags) {
    /* One empty probe may only have handled something internal. */
    for (int attempt = 0; attempt < 16; attempt++)
        check_nothing_found(probe(PHOTON_ANY_SOURCE, flags));
}

void expect_locals(size_t count) {
    bool *seen = calloc(count + 1, sizeof *seen);
    CHECK(seen);
    for (size_t i = 0; i < count; i++) {
        uint64_t id = await_event(EVQ).id.u64;
        CHECK(id < count);
        CHECK(!seen[id]);
        seen[id] = true;
    }
    free(seen);
}

void expect_remotes(size_t count, int source) {
    for (size_t id = 0; id < count; id++)
        expect_remote(id, source);
}

void await_no_requests(void) {
    for (;; sched_yield()) {
        struct event event = probe(PHOTON_ANY_SOURCE, EVQ);
        check_nothing_found(event);
        if (event.remaining == 0)
            return;
    }
}

/* Takes a pointer so that the id is read only after the call has written it. */
static photon_rid checked_id(int result, const photon_rid *request) {
    OK(result);
    CHECK(*request != 0);
    return *request;
}

photon_rid post_recv(int peer, buffer target, int tag) {
    photon_rid id = 0;
    return checked_id(photon_post_recv_buffer_rdma(peer, bytes_of(target), target.size, tag, &id),
                      &id);
}

photon_rid post_send(int peer, buffer source, int tag) {
    photon_rid id = 0;
    return checked_id(photon_post_send_buffer_rdma(peer, bytes_of(source), source.size, tag, &id),
                      &id);
}

photon_rid post_send_request(int peer, uint64_t size, int tag) {
    photon_rid id = 0;
    return checked_id(photon_post_send_request_rdma(peer, size, tag, &id), &id);
}

photon_rid wait_recv(int peer, int tag) {
    photon_rid id = 0;
    return checked_id(photon_wait_recv_buffer_rdma(peer, ANY_SIZE, tag, &id), &id);
}

photon_rid wait_send(int peer, uint64_t size, int tag) {
    photon_rid id = 0;
    return checked_id(photon_wait_send_buffer_rdma(peer, size, tag, &id), &id);
}

void os_put(photon_rid handle, int peer, buffer source, uint64_t offset) {
    OK(photon_post_os_put(handle, peer, bytes_of(source), source.size, 0, offset));
}

void os_get(photon_rid handle, int peer, buffer target, uint64_t offset) {
    OK(photon_post_os_get(handle, peer, bytes_of(target), target.size, 0, offset));
}

buffer offered_buffer(photon_rid handle) {
    buffer offered;
    memset(&offered, UNTOUCHED, sizeof offered);
    OK(photon_get_buffer_remote(handle, &offered));
    return offered;
}

void send_fin(photon_rid handle, int peer) {
    OK(photon_send_FIN(handle, peer, PHOTON_REQ_NIL));
}

photon_rid direct_put(int peer, buffer local, buffer remote) {
    photon_rid id = 0;
    return checked_id(photon_post_os_put_direct(peer, bytes_of(local), local.size, &remote, 0, &id),
                      &id);
}

photon_rid direct_get(int peer, buffer local, buffer remote) {
    photon_rid id = 0;
    return checked_id(photon_post_os_get_direct(peer, bytes_of(local), local.size, &remote, 0, &id),
                      &id);
}

void release_handle(photon_rid handle, int peer) {
    OK(photon_send_FIN(handle, peer, PHOTON_REQ_COMPLETED));
}

void serve_recv(int peer, buffer source, int tag) {
    photon_rid handle = wait_recv(peer, tag);
    os_put(handle, peer, source, 0);
    await_done(handle);
    send_fin(handle, peer);
}

void serve_send(int peer, buffer target, int tag) {
    photon_rid handle = wait_send(peer, target.size, tag);
    os_get(handle, peer, target, 0);
    await_done(handle);
    send_fin(handle, peer);
}

bool is_untouched(const void *output, size_t size) {
    const uint8_t *bytes = output;
    for (size_t i = 0; i < size; i++)
        if (bytes[i] != UNTOUCHED)
            return false;
    return true;
}

struct outcome try_test(photon_rid request) {
    struct outcome outcome;
    memset(&outcome, UNTOUCHED, sizeof outcome);
    outcome.result = photon_test(request, &outcome.done, &outcome.type, &outcome.status);
    if (outcome.done != 1)
        CHECK(is_untouched(&outcome.status, sizeof outcome.status));
    return outcome;
}

struct outcome await_done_or_error(photon_rid request) {
    for (;; sched_yield()) {
        struct outcome outcome = try_test(request);
        if (outcome.done || outcome.result != PHOTON_OK)
            return outcome;
    }
}

bool is_done(photon_rid request) {
    struct outcome outcome = try_test(request);
    OK(outcome.result);
    CHECK(outcome.done == 0 || outcome.done == 1);
    return outcome.done;
}

struct outcome await_done(photon_rid request) {
    struct outcome outcome = await_done_or_error(request);
    OK(outcome.result);
    CHECK_EQ(outcome.done, 1);
    return outcome;
}

struct photon_status_t await_offer(int peer, int ledger) {
    for (;; sched_yield()) {
        struct photon_status_t status;
        int found = UNTOUCHED;
        int result = photon_probe_ledger(peer, &found, ledger, &status);
        CHECK_EQ(found, result == PHOTON_OK);
        if (found)
            return status;
        CHECK_EQ(result, PHOTON_ERROR);
    }
}

int try_vectored(vectored_call *call, int peer, const buffer *local, buffer *remote, int count,
                 photon_rid *request) {
    void **starts = calloc(count + 1, sizeof *starts);
    uint64_t *sizes = calloc(count + 1, sizeof *sizes);
    photonBuffer *remotes = calloc(count + 1, sizeof *remotes);
    CHECK(starts && sizes && remotes);
    for (int i = 0; i < count; i++) {
        starts[i] = bytes_of(local[i]);
        sizes[i] = local[i].size;
        remotes[i] = &remote[i];
    }
    int result = call(peer, starts, sizes, remotes, count, 0, request);
    /* Before the transfer ends, because the library must not keep the arrays. */
    free(starts);
    free(sizes);
    free(remotes);
    return result;
}

photon_rid vectored(vectored_call *call, int peer, const buffer *local, buffer *remote, int count) {
    photon_rid id = 0;
    return checked_id(try_vectored(call, peer, local, remote, count, &id), &id);
}

int try_atomic(int peer, buffer local, buffer remote, photon_datatype type, photon_atomic_op op,
               uint64_t local_id, uint64_t remote_id, int flags) {
    return photon_atomic(peer, &local, &remote, type, op, local_id, remote_id, flags);
}

uint64_t fetch_add(int peer, buffer word, uint64_t addend) {
    uint64_t previous;
    photon_rid id = 0;
    OK(photon_wait(checked_id(photon_fetch_add(peer, &word, addend, &previous, &id), &id)));
    return previous;
}

uint64_t compare_swap(int peer, buffer word, uint64_t expected, uint64_t desired) {
    uint64_t previous;
    photon_rid id = 0;
    int result = photon_compare_swap(peer, &word, expected, desired, &previous, &id);
    OK(photon_wait(checked_id(result, &id)));
    return previous;
}

photon_rid send_message(int peer, buffer source) {
    photon_rid id = 0;
    return checked_id(photon_send(ADDRESS_OF(peer), bytes_of(source), source.size, 0, &id), &id);
}

static bool probe_message(photonAddr from, struct photon_status_t *status) {
    int found = UNTOUCHED;
    OK(photon_probe(from, &found, status));
    CHECK(found == 0 || found == 1);
    return found;
}

bool has_message(photonAddr from) {
    struct photon_status_t status;
    return probe_message(from, &status);
}

struct photon_status_t await_message(photonAddr from) {
    struct photon_status_t status;
    while (!probe_message(from, &status))
        sched_yield();
    return status;
}

void receive_message(photonAddr from, buffer target) {
    struct photon_status_t status = await_message(from);
    CHECK_EQ(status.size, target.size);
    OK(photon_recv(status.request, bytes_of(target), target.size, 0));
}

buffer pool_alloc(size_t size) {
    buffer chunk;
    OK(photon_pool_alloc(size, &chunk));
    return chunk;
}

void pool_free(buffer chunk) {
    OK(photon_pool_free(&chunk));
}

void expect_failed_operation(int post_result, uint64_t local_id, int peer) {
    if (post_result != PHOTON_OK) {
        CHECK_EQ(post_result, PHOTON_ERROR);
        return;
    }
    struct event event;
    FAILS((event = await_event_or_error(PHOTON_ANY_SOURCE, EVQ, NULL)).result);
    CHECK_EQ(event.found, 0);
    CHECK_EQ(event.id.u64, local_id);
    CHECK_EQ(event.source, peer);
}

void expect_failed_request(int post_result, const photon_rid *request) {
    if (post_result != PHOTON_OK) {
        CHECK_EQ(post_result, PHOTON_ERROR);
        return;
    }
    struct outcome outcome;
    FAILS_WITH(-1, (outcome = await_done_or_error(*request)).result);
    CHECK_EQ(outcome.done, 0);
    CHECK(!is_done(*request));
}
