/*
 * Work is refused now and then, and otherwise held back and started in any order that the model
 * allows. The second half of a transfer lands before the first, and completions are shuffled. The
 * library under test makes these calls one at a time for each adapter.
 *
 * If FABRIC_STALL is set, reads and writes never end, and each read keeps writing to its buffer
 * until the endpoint is closed.
 */
#include "wrapper.h"

#include <stdlib.h>
#include <string.h>

enum { MOST_HELD = 256, MOST_FINISHED = 64, LONGEST_INJECT = 4096 };

struct work {
    enum { INJECT, SEND, READ, WRITE } kind;
    struct iovec local;
    struct fi_rma_iov remote;
    fi_addr_t peer;
    void *context;
    uint64_t number;
    size_t moved;
    int error;
    char *copy;
};

static bool is_stalled;
static struct fi_ops_msg real_messages;
static struct fi_ops_rma real_transfers;
static struct fi_ops_cq real_completions;

static struct adapter {
    int number;
    struct fid_ep *endpoint;
    struct work held[MOST_HELD];
    struct fi_cq_msg_entry finished[MOST_FINISHED];
    size_t held_count, finished_count, receive_count;
    uint64_t next_number;
    char copies[MOST_HELD][LONGEST_INJECT];
} adapters[ADAPTERS];

static struct adapter *state_of(const struct fid *object) { return &adapters[adapter_of(object)]; }

static size_t random_below(size_t bound) {
    static _Thread_local unsigned seed = 1;
    return (size_t)rand_r(&seed) % bound;
}

/* As much stack as a caller is promised in all, many times over. */
static void use_stack_and_context(void *context) {
    volatile char frame[64 << 10];
    for (size_t i = sizeof frame; i > 0; i -= 1024)
        frame[i - 1] = 0;
    if (context)
        memset(context, 0xa5, sizeof(struct fi_context2));
}

static ssize_t hold(struct adapter *at, struct work work) {
    REQUIRE(work.local.iov_len <= (work.kind <= SEND ? model->longest_send : model->max_msg_size));
    REQUIRE(work.context || work.kind == INJECT);
    use_stack_and_context(work.context);
    if (at->held_count == MOST_HELD || at->held_count == model->transmits || random_below(8) == 0)
        return -FI_EAGAIN;
    work.number = at->next_number++;
    work.copy = at->held[at->held_count].copy;
    if (work.kind == INJECT)
        memcpy(work.copy, work.local.iov_base, work.local.iov_len);
    at->held[at->held_count++] = work;
    return 0;
}

/* Each place keeps a buffer of its own. */
static void release(struct adapter *at, struct work *work) {
    char *copy = work->copy;
    *work = at->held[--at->held_count];
    at->held[at->held_count].copy = copy;
}

static bool must_wait(struct adapter *at, const struct work *work) {
    if (work->kind == WRITE && chosen->tx_attr->msg_order & FI_ORDER_RMA_WAW)
        for (const struct work *other = at->held; other < at->held + at->held_count; other++)
            if (other->kind == WRITE && other->peer == work->peer && other->number < work->number)
                return true;
    return work->error || at->finished_count == MOST_FINISHED;
}

/* Moves a half of a transfer, and says whether that has ended it. A word is never divided. */
static bool advance_transfer(struct adapter *at, struct work *work) {
    size_t rest = work->local.iov_len - work->moved;
    size_t offset = work->moved == 0 && rest > sizeof(uint64_t) ? rest / 2 : 0;
    work->error = move_part(at->number, work->peer, work->kind == WRITE, work->local.iov_base, work->remote,
                            offset, rest - offset);
    work->moved += rest - offset;
    if (work->error || offset > 0)
        return false;
    at->finished[at->finished_count++] = (struct fi_cq_msg_entry){.op_context = work->context};
    return true;
}

/* Says whether the work is out of our hands. */
static bool advance(struct adapter *at, struct work *work) {
    void *bytes = work->local.iov_base;
    size_t size = work->local.iov_len;
    if (work->kind == INJECT)
        return !real_messages.inject(at->endpoint, work->copy, size, work->peer);
    if (work->kind == SEND)
        return !real_messages.send(at->endpoint, bytes, size, NULL, work->peer, work->context);
    if (is_stalled && work->kind == READ)
        memset(bytes, 0xa5, size);
    return !is_stalled && !must_wait(at, work) && advance_transfer(at, work);
}

static void advance_some(struct adapter *at) {
    for (size_t tries = at->held_count; tries > 0 && random_below(16) > 0; tries--) {
        struct work *work = &at->held[random_below(at->held_count)];
        if (advance(at, work))
            release(at, work);
    }
}

static ssize_t post_inject(struct fid_ep *self, const void *bytes, size_t size, fi_addr_t peer) {
    struct adapter *at = state_of(&self->fid);
    REQUIRE(size <= model->inject_size);
    return hold(at, (struct work){INJECT, {(void *)bytes, size}, .peer = peer});
}

static ssize_t post_send(struct fid_ep *self, const void *bytes, size_t size, void *descriptor,
                         fi_addr_t peer, void *context) {
    struct adapter *at = state_of(&self->fid);
    check_descriptor(at->number, descriptor, bytes, size, FI_SEND);
    return hold(at, (struct work){SEND, {(void *)bytes, size}, .peer = peer, .context = context});
}

static ssize_t post_transfer(struct adapter *at, const struct fi_msg_rma *transfer, uint64_t flags,
                             bool is_write) {
    struct iovec local = *transfer->msg_iov;
    REQUIRE(uses_rdma() && !(model->has_shm && chosen->caps & FI_LOCAL_COMM));
    REQUIRE(flags & FI_COMPLETION && (flags & FI_DELIVERY_COMPLETE || !is_write));
    REQUIRE(transfer->rma_iov->key <= UINT32_MAX);
    check_descriptor(at->number, *transfer->desc, local.iov_base, local.iov_len,
                     is_write ? FI_WRITE : FI_READ);
    return hold(at, (struct work){is_write ? WRITE : READ, local, *transfer->rma_iov, transfer->addr,
                              .context = transfer->context});
}

static ssize_t post_read(struct fid_ep *self, const struct fi_msg_rma *transfer, uint64_t flags) {
    return post_transfer(state_of(&self->fid), transfer, flags, false);
}

static ssize_t post_write(struct fid_ep *self, const struct fi_msg_rma *transfer,
                          uint64_t flags) {
    return post_transfer(state_of(&self->fid), transfer, flags, true);
}

static ssize_t post_receive(struct fid_ep *self, void *bytes, size_t size, void *descriptor,
                            fi_addr_t peer, void *context) {
    struct adapter *at = state_of(&self->fid);
    check_descriptor(at->number, descriptor, bytes, size, FI_RECV);
    use_stack_and_context(context);
    REQUIRE(!model->most_posted_receives || at->receive_count < model->most_posted_receives);
    if (random_below(8) == 0)
        return -FI_EAGAIN;
    ssize_t result = real_messages.recv(self, bytes, size, NULL, peer, context);
    at->receive_count += result == 0;
    return result;
}

static struct work *find_failed(struct adapter *at) {
    for (struct work *work = at->held; work < at->held + at->held_count; work++)
        if (work->error)
            return work;
    return NULL;
}

static ssize_t read_error(struct fid_cq *queue, struct fi_cq_err_entry *into, uint64_t flags) {
    struct adapter *at = state_of(&queue->fid);
    struct work *failed = find_failed(at);
    if (!failed) {
        ssize_t result = real_completions.readerr(queue, into, flags);
        at->receive_count -= result == 1 && into->flags & FI_RECV;
        return result;
    }
    *into = (struct fi_cq_err_entry){.op_context = failed->context, .err = -failed->error};
    release(at, failed);
    return 1;
}

static ssize_t read_completions(struct fid_cq *queue, void *into, size_t room) {
    struct adapter *at = state_of(&queue->fid);
    advance_some(at);
    if (find_failed(at))
        return -FI_EAVAIL;
    ssize_t result = -FI_EAGAIN;
    if (at->finished_count < MOST_FINISHED)
        result = real_completions.read(queue, at->finished + at->finished_count,
                                       MOST_FINISHED - at->finished_count);
    if (result < 0 && result != -FI_EAGAIN)
        return result;
    at->finished_count += result > 0 ? (size_t)result : 0;

    size_t count = 0;
    while (count < room && at->finished_count > 0 && random_below(8) > 0) {
        struct fi_cq_msg_entry *entry = &at->finished[random_below(at->finished_count)];
        ((struct fi_cq_msg_entry *)into)[count++] = *entry;
        at->receive_count -= (entry->flags & FI_RECV) != 0;
        *entry = at->finished[--at->finished_count];
    }
    return count > 0 ? (ssize_t)count : -FI_EAGAIN;
}

void wrap_transfers(struct fid_ep *opened) {
    struct adapter *at = state_of(&opened->fid);
    at->number = adapter_of(&opened->fid);
    at->endpoint = opened;
    at->held_count = at->receive_count = 0;
    for (size_t i = 0; i < MOST_HELD; i++)
        at->held[i].copy = at->copies[i];
    is_stalled = getenv("FABRIC_STALL");
    INTERPOSE(opened->msg, real_messages, copy.inject = post_inject, copy.send = post_send,
              copy.recv = post_receive);
    INTERPOSE(opened->rma, real_transfers, copy.readmsg = post_read, copy.writemsg = post_write);
}

void wrap_completions(struct fid_cq *queue) {
    state_of(&queue->fid)->finished_count = 0;
    INTERPOSE(queue->ops, real_completions, copy.read = read_completions, copy.readerr = read_error);
}
