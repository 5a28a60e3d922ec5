/*
 * Work is refused now and then, and otherwise held back and started in any order. Completions are
 * shuffled too. The library under test makes these calls one at a time.
 *
 * If FABRIC_STALL is set, reads and writes never end, and each read keeps writing to its buffer
 * until the endpoint is closed.
 */
#include "wrapper.h"

#include <stdlib.h>
#include <string.h>

enum { MOST_HELD = 256, MOST_FINISHED = 64, LONGEST_INJECT = 64 };

struct work {
    enum { INJECT, SEND, READ, WRITE } kind;
    struct iovec local;
    struct fi_rma_iov remote;
    fi_addr_t peer;
    void *context;
    uint64_t flags;
    char copy[LONGEST_INJECT];
};

static bool is_stalled;
static struct fid_ep *endpoint;
static struct fi_ops_msg real_messages;
static struct fi_ops_rma real_transfers;
static struct fi_ops_cq real_completions;

static struct work held[MOST_HELD];
static struct fi_cq_msg_entry finished[MOST_FINISHED];
static size_t held_count, finished_count;

static size_t random_below(size_t bound) {
    static unsigned seed = 1;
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

static ssize_t hold(struct work work) {
    REQUIRE(work.local.iov_len <= model->max_msg_size && (work.context || work.kind == INJECT));
    use_stack_and_context(work.context);
    if (held_count == model->queue_size || random_below(8) == 0)
        return -FI_EAGAIN;
    held[held_count++] = work;
    return 0;
}

static ssize_t start(struct work *work) {
    void *bytes = work->local.iov_base;
    size_t size = work->local.iov_len;
    struct fi_msg_rma transfer = {&work->local,  NULL, 1, work->peer, &work->remote, 1,
                                  work->context, 0};
    switch (work->kind) {
    case INJECT: return real_messages.inject(endpoint, work->copy, size, work->peer);
    case SEND: return real_messages.send(endpoint, bytes, size, NULL, work->peer, work->context);
    case READ: return real_transfers.readmsg(endpoint, &transfer, work->flags);
    default: return real_transfers.writemsg(endpoint, &transfer, work->flags);
    }
}

static void start_some(void) {
    for (size_t tries = held_count; tries > 0 && random_below(16) > 0; tries--) {
        struct work *work = &held[random_below(held_count)];
        if (is_stalled && work->kind == READ)
            memset(work->local.iov_base, 0xa5, work->local.iov_len);
        else if (!(is_stalled && work->kind == WRITE) && start(work) == 0)
            *work = held[--held_count];
    }
}

static ssize_t post_inject(struct fid_ep *unused, const void *bytes, size_t size, fi_addr_t peer) {
    (void)unused;
    REQUIRE(size <= model->inject_size);
    struct work work = {INJECT, .local.iov_len = size, .peer = peer};
    memcpy(work.copy, bytes, size);
    return hold(work);
}

static ssize_t post_send(struct fid_ep *unused, const void *bytes, size_t size, void *descriptor,
                         fi_addr_t peer, void *context) {
    (void)unused;
    check_descriptor(descriptor, bytes, size, FI_SEND);
    return hold((struct work){SEND, {(void *)bytes, size}, .peer = peer, .context = context});
}

static ssize_t post_transfer(const struct fi_msg_rma *transfer, uint64_t flags, bool is_write) {
    struct iovec local = *transfer->msg_iov;
    check_descriptor(*transfer->desc, local.iov_base, local.iov_len, is_write ? FI_WRITE : FI_READ);
    return hold((struct work){is_write ? WRITE : READ, local, *transfer->rma_iov, transfer->addr,
                              transfer->context, .flags = flags});
}

static ssize_t post_read(struct fid_ep *unused, const struct fi_msg_rma *transfer, uint64_t flags) {
    (void)unused;
    return post_transfer(transfer, flags, false);
}

static ssize_t post_write(struct fid_ep *unused, const struct fi_msg_rma *transfer,
                          uint64_t flags) {
    (void)unused;
    return post_transfer(transfer, flags, true);
}

static ssize_t post_receive(struct fid_ep *self, void *bytes, size_t size, void *descriptor,
                            fi_addr_t peer, void *context) {
    check_descriptor(descriptor, bytes, size, FI_RECV);
    use_stack_and_context(context);
    if (random_below(8) == 0)
        return -FI_EAGAIN;
    return real_messages.recv(self, bytes, size, NULL, peer, context);
}

static ssize_t read_completions(struct fid_cq *queue, void *into, size_t room) {
    start_some();
    ssize_t result = -FI_EAGAIN;
    if (finished_count < MOST_FINISHED)
        result = real_completions.read(queue, finished + finished_count,
                                       MOST_FINISHED - finished_count);
    if (result < 0 && result != -FI_EAGAIN)
        return result;
    finished_count += result > 0 ? (size_t)result : 0;

    size_t count = 0;
    while (count < room && finished_count > 0 && random_below(8) > 0) {
        struct fi_cq_msg_entry *entry = &finished[random_below(finished_count)];
        ((struct fi_cq_msg_entry *)into)[count++] = *entry;
        *entry = finished[--finished_count];
    }
    return count > 0 ? (ssize_t)count : -FI_EAGAIN;
}

void wrap_endpoint(struct fid_ep *opened) {
    endpoint = opened;
    held_count = 0;
    is_stalled = getenv("FABRIC_STALL");
    INTERPOSE(endpoint->msg, real_messages, copy.inject = post_inject, copy.send = post_send,
              copy.recv = post_receive);
    INTERPOSE(endpoint->rma, real_transfers, copy.readmsg = post_read, copy.writemsg = post_write);
}

void wrap_completions(struct fid_cq *queue) {
    finished_count = 0;
    INTERPOSE(queue->ops, real_completions, copy.read = read_completions);
}
