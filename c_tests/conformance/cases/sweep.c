/*
 * Every exported function, with each of its arguments spoiled in turn, in each state of the
 * library. All of it runs above a guard page, on as little stack as the library promises to need.
 */
#include "harness/harness.h"

#include <limits.h>
#include <photon_io.h>
#include <stdlib.h>
#include <string.h>

void photon_gettime_(double *seconds);

/* What the calls take. Each `out` is where some result goes. */
static struct arguments {
    int peer, count, flags, type, operation, kind;
    uint64_t size;
    photon_rid request;
    void *bytes, *out, *second_out, *descriptor, *address;
    photon_cid id;
} a;

enum field {
    PEER = 1 << 0,
    COUNT = 1 << 1,
    FLAGS = 1 << 2,
    TYPE = 1 << 3,
    OPERATION = 1 << 4,
    KIND = 1 << 5,
    SIZE = 1 << 6,
    REQUEST = 1 << 7,
    BYTES = 1 << 8,
    OUT = 1 << 9,
    SECOND_OUT = 1 << 10,
    DESCRIPTOR = 1 << 11,
    ADDRESS = 1 << 12,
    ID = 1 << 13,
    /* Not fields: the call needs no job; it would block with sound arguments; it gives 0 without a
       job. */
    ANY_TIME = 1 << 14,
    BLOCKS = 1 << 15,
    QUIET = 1 << 16,
};

static struct ring ring;

static photon_rid joinable(void) {
    photon_rid request = a.request;
    if (request == 1)
        photon_collective_init(PHOTON_COLL_ALLREDUCE, by_value(0), &request, NO_LCE);
    return request;
}

static buffer *local(void) {
    static buffer range;
    range = buffer_at(a.bytes, a.size);
    return &range;
}

static const struct photon_piece_t *piece(void) {
    static struct photon_piece_t only;
    only.size = a.size;
    return &only;
}

static const struct photon_stride_t TWICE = {2, 16, 24};

#define TRANSFER (PEER | BYTES | SIZE | DESCRIPTOR)

/* Each function, the fields whose spoiling must fail it, and its arguments. */
#define EVERY_CALL(X)                                                                              \
    X(register_buffer, BYTES | ANY_TIME, a.bytes, a.size)                                          \
    X(unregister_buffer, BYTES | SIZE | ANY_TIME, a.bytes, a.size)                                 \
    X(get_buffer_private, BYTES | SIZE | OUT | ANY_TIME, a.bytes, a.size, a.out)                   \
    X(get_buffer_remote, REQUEST | OUT, a.request, a.out)                                          \
    X(post_recv_buffer_rdma, PEER | BYTES | SIZE, a.peer, a.bytes, a.size, 1, a.out)               \
    X(post_send_buffer_rdma, PEER | BYTES | SIZE, a.peer, a.bytes, a.size, 1, a.out)               \
    X(post_send_request_rdma, PEER, a.peer, a.size, 1, a.out)                                      \
    X(wait_recv_buffer_rdma, PEER | OUT | BLOCKS, a.peer, a.size, 77, a.out)                       \
    X(wait_send_buffer_rdma, PEER | OUT | BLOCKS, a.peer, a.size, 77, a.out)                       \
    X(wait_send_request_rdma, BLOCKS, 77)                                                          \
    X(post_os_put, REQUEST | PEER | BYTES | SIZE, a.request, a.peer, a.bytes, a.size, 1, a.size)   \
    X(post_os_get, REQUEST | PEER | BYTES | SIZE, a.request, a.peer, a.bytes, a.size, 1, a.size)   \
    X(send_FIN, REQUEST | PEER | FLAGS, a.request, a.peer, a.flags)                                \
    X(post_os_put_direct, TRANSFER | OUT, a.peer, a.bytes, a.size, a.descriptor, 0, a.out)         \
    X(post_os_get_direct, TRANSFER | OUT, a.peer, a.bytes, a.size, a.descriptor, 0, a.out)         \
    X(post_os_putv_direct, TRANSFER | COUNT | OUT, a.peer, &a.bytes, &a.size,                      \
      (photonBuffer *)&a.descriptor, a.count, 0, a.out)                                            \
    X(post_os_getv_direct, TRANSFER | COUNT | OUT, a.peer, &a.bytes, &a.size,                      \
      (photonBuffer *)&a.descriptor, a.count, 0, a.out)                                            \
    X(test, OUT, a.request, a.out, NULL, a.second_out)                                             \
    X(wait, REQUEST | BLOCKS, a.request)                                                                     \
    X(cancel, REQUEST, a.request, a.flags)                                                         \
    X(wait_any, OUT | SECOND_OUT | BLOCKS, a.out, a.second_out)                                    \
    X(wait_any_ledger, OUT | SECOND_OUT | BLOCKS, a.out, a.second_out)                             \
    X(probe_ledger, PEER | OUT | SECOND_OUT | KIND, a.peer, a.out, a.kind, a.second_out)           \
    X(put_with_completion, TRANSFER | ID | FLAGS, a.peer, a.size, local(), a.descriptor, a.id,     \
      a.id, a.flags)                                                                               \
    X(get_with_completion, TRANSFER | ID | FLAGS, a.peer, a.size, local(), a.descriptor, a.id,     \
      a.id, a.flags)                                                                               \
    X(put_pieces, TRANSFER | COUNT | ID | FLAGS, a.peer, local(), a.descriptor, piece(), a.count,  \
      a.id, a.id, a.flags)                                                                         \
    X(get_pieces, TRANSFER | COUNT | ID | FLAGS, a.peer, local(), a.descriptor, piece(), a.count,  \
      a.id, a.id, a.flags)                                                                         \
    X(put_strided, TRANSFER | COUNT | ID | FLAGS, a.peer, local(), a.descriptor, a.size, &TWICE,   \
      a.count, a.id, a.id, a.flags)                                                                \
    X(get_strided, TRANSFER | COUNT | ID | FLAGS, a.peer, local(), a.descriptor, a.size, &TWICE,   \
      a.count, a.id, a.id, a.flags)                                                                \
    X(probe_completion, PEER | OUT | SECOND_OUT | KIND | QUIET, a.peer, a.out, NULL, a.second_out, \
      a.out, NULL, a.kind)                                                                         \
    X(wait_completion, PEER | OUT | SECOND_OUT | KIND, a.peer, a.out, NULL, a.second_out, a.out,   \
      NULL, a.kind, 0)                                                                             \
    X(collective_comm_create, BYTES | COUNT | OUT, a.bytes, a.count, 0, a.out)                     \
    X(collective_init, KIND | ID | OUT | FLAGS, a.kind, a.id, a.out, a.flags)                      \
    X(collective_init_on, KIND | ID | OUT | FLAGS | ADDRESS, a.address ? WORLD : NULL, a.kind,     \
      a.id, a.out, a.flags)                                                                        \
    X(collective_init_new_comm, BYTES | COUNT | KIND | ID | OUT | FLAGS, a.bytes, a.count, 0,      \
      a.kind, a.id, a.out, a.flags)                                                                \
    X(collective_join, REQUEST | BYTES | OUT | COUNT | TYPE | OPERATION, joinable(), a.bytes,      \
      a.out, a.count, a.type, &a.operation)                                                        \
    X(collective_join_typed, REQUEST | BYTES | OUT | COUNT | TYPE | OPERATION, joinable(),         \
      a.bytes, a.out, a.count, a.count, a.type, a.type, 0, a.operation)                            \
    X(atomic, TRANSFER | TYPE | OPERATION | FLAGS, a.peer, local(), a.descriptor, a.type,          \
      a.operation, 1, 2, a.flags)                                                                  \
    X(fetch_add, PEER | DESCRIPTOR | OUT, a.peer, a.descriptor, 1, a.second_out, a.out)            \
    X(compare_swap, PEER | DESCRIPTOR | OUT, a.peer, a.descriptor, 1, 2, a.second_out, a.out)      \
    X(atomic_update, PEER | DESCRIPTOR | TYPE | OPERATION, a.peer, a.descriptor, a.size,           \
      a.type, a.operation, 1)                                                                      \
    X(atomic_fetch, PEER | DESCRIPTOR | SIZE | TYPE | OPERATION | OUT, a.peer, a.descriptor,       \
      a.size, a.type, a.operation, 1, a.out, NULL)                                                 \
    X(atomic_compare_swap, PEER | DESCRIPTOR | TYPE | OUT, a.peer, a.descriptor, a.size,           \
      a.type, 1, 2, a.out, &a.request)                                                             \
    X(wait_until, BYTES | TYPE | KIND, a.bytes, a.type, a.kind, 0, 0)                              \
    X(completion_fd, OUT, a.out)                                                                   \
    X(barrier, 0, )                                                                                \
    X(pool_alloc_all, SIZE | OUT, a.size, a.out)                                                   \
    X(send, ADDRESS | BYTES | SIZE | OUT, a.address, a.bytes, a.size, a.flags, a.out)              \
    X(probe, OUT | SECOND_OUT, a.address, a.out, a.second_out)                                     \
    X(recv, REQUEST | BYTES | SIZE, a.request, a.bytes, a.size, a.flags)                           \
    X(register_addr, 0, a.address, a.kind)                                                         \
    X(unregister_addr, 0, a.address, a.kind)                                                       \
    X(get_dev_name, OUT, a.out)                                                                    \
    X(get_dev_addr, OUT, a.kind, a.out)                                                            \
    X(peer_transport, PEER | OUT, a.peer, a.out)                                                   \
    X(peer_counters, PEER | OUT, a.peer, a.out)                                                    \
    X(peer_transport_reason, PEER | OUT, a.peer, a.out)                                            \
    X(peer_status, PEER, a.peer)                                                                   \
    X(flush, PEER, a.peer)                                                                         \
    X(post_flush, PEER | OUT, a.peer, a.out)                                                       \
    X(pool_alloc, SIZE | OUT, a.size, a.out)                                                       \
    X(pool_free, DESCRIPTOR, a.descriptor)                                                         \
    X(pool_stats, OUT, a.out)                                                                      \
    X(io_init, BYTES | ANY_TIME, a.bytes, a.flags, a.out, a.count)                                 \
    X(io_finalize, ANY_TIME, )

#define DEFINE(name, needs, ...)                                                                   \
    static int call_##name(void) {                                                                 \
        return (photon_##name)(__VA_ARGS__);                                                       \
    }
EVERY_CALL(DEFINE)

#define LIST(name, needs, ...) {"photon_" #name, needs, call_##name},
static const struct call {
    const char *name;
    int needs;
    int (*make)(void);
} CALLS[] = {EVERY_CALL(LIST)};

static void make_sound(size_t misalignment) {
    static _Alignas(16) char outs[2][512], descriptor[64], address[32];
    memcpy(descriptor + misalignment, &ring.next_target, sizeof(buffer));
    a = (struct arguments){
        .count = 1,
        .type = PHOTON_INT64,
        .operation = 1,
        .kind = 1,
        .size = 8,
        .request = 1,
        .bytes = bytes_of(ring.source) + misalignment,
        .descriptor = descriptor + misalignment,
        .out = outs[0] + misalignment,
        .second_out = outs[1] + misalignment,
        .address = address + misalignment,
        .id = by_value(1),
    };
}

enum { WAYS = 4 };

static void spoil(enum field field, int way) {
    const int number = (int[WAYS]){-2, INT_MIN, INT_MAX, 1 << 28}[way];
    const photon_rid stale[WAYS] = {0, UINT64_MAX, (photon_rid)1 << 61 | 12345, 50000000};
    switch (field) {
    case PEER: a.peer = number; break;
    case COUNT: a.count = number; break;
    case FLAGS: a.flags = number; break;
    case TYPE: a.type = number; break;
    case OPERATION: a.operation = number; break;
    case KIND: a.kind = number; break;
    case SIZE: a.size = (uint64_t[WAYS]){UINT64_MAX, -8, 1ull << 63, 1ull << 50}[way]; break;
    case REQUEST: a.request = stale[way]; break;
    case BYTES: a.bytes = NULL; break;
    case OUT: a.out = NULL; break;
    case SECOND_OUT: a.second_out = NULL; break;
    case DESCRIPTOR: a.descriptor = NULL; break;
    case ADDRESS: a.address = NULL; break;
    default: a.id = (photon_cid){.data = way % 2 ? NULL : &a, .size = way % 2 ? 8 : UINT32_MAX};
    }
}

static void try_call(const struct call *call, bool must_fail, enum field spoiled) {
    set_stale_error();
    int result = call->make();
    if (result == PHOTON_OK && must_fail)
        fail("%s succeeds with field %#x spoiled", call->name, spoiled);
    if (result != PHOTON_OK) {
        check_contains(photon_last_error(), call->name);
        CHECK(!strstr(photon_last_error(), "panicked"));
    } else if (call->make == call_register_buffer) {
        OK(call_unregister_buffer());
    } else if (call->make == call_unregister_buffer) {
        register_range(ring.source);
    }
}

static void sweep(void) {
    bool in_job = photon_initialized();
    for (const struct call *call = CALLS; call < CALLS + COUNT_OF(CALLS); call++) {
        bool lacks_job = !in_job && !(call->needs & (ANY_TIME | QUIET));
        for (enum field field = PEER; field <= ID; field *= 2) {
            for (int way = 0; way < WAYS; way++) {
                bool is_needed = call->needs & field && (in_job || !(call->needs & QUIET));
                make_sound(0);
                spoil(field, way);
                if (is_needed || lacks_job || !(call->needs & BLOCKS))
                    try_call(call, is_needed || lacks_job, field);
            }
        }
        make_sound(1);
        if (lacks_job || !(call->needs & BLOCKS))
            try_call(call, lacks_job, 0);
    }
    make_sound(1);
    photon_gettime_(NULL);
    photon_gettime_(a.out);
    photon_io_print_info(NULL);
    CHECK_EQ(photon_job_rank(), in_job ? 0 : -1);
    CHECK_EQ(photon_job_size(), in_job ? 1 : -1);
    CHECK(in_job || photon_finalize() == PHOTON_ERROR_NOINIT);
}

/* With sound arguments these return only if there is something for them. */
static void sweep_waits(void) {
    photon_rid request;
    make_sound(1);
    OK(photon_post_send_request_rdma(0, 8, INT_MAX, &request));
    OK(photon_wait_send_request_rdma(INT_MAX));
    OK(call_wait_any());
    post_recv(0, ring.source, 77), post_send(0, ring.source, 77);
    a.size = ring.source.size;
    for (int i = 0; i < 2; i++) {
        OK(i ? call_wait_send_buffer_rdma() : call_wait_recv_buffer_rdma());
        release_handle(*(photon_rid *)memcpy(&request, a.out, sizeof request), 0);
        OK(call_wait_any_ledger());
    }
}

CASE(every_call_survives_every_spoiled_argument_in_every_state, EXACTLY(1), .may_print = true) {
    ring.source = new_unregistered(64);
    memset(bytes_of(ring.source), 0, ring.source.size);
    FAILS(photon_init(&(struct photon_config_t){.nproc = -1}));
    run_on_small_stack(sweep);

    /* Logging takes the most stack. */
    setenv("PHOTON_LOG", "debug", true);
    static _Alignas(16) char config[sizeof(struct photon_config_t) + 1];
    struct photon_config_t usual = default_config();
    OK(try_start(memcpy(config + 1, &usual, sizeof usual)));
    register_range(ring.source);
    ring.next_target = new_registered(64);
    run_on_small_stack(sweep);
    run_on_small_stack(sweep_waits);
    run_on_small_stack(finalize);
    run_on_small_stack(sweep);
}
