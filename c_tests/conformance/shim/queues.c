/*
 * Accounts for the queues as an adapter does. Soft-RoCE frees a request's place as soon as it is
 * done. An adapter frees it only when its completion, or a later one, has been polled.
 */
#include "internal.h"

#include <errno.h>
#include <pthread.h>
#include <stdlib.h>

enum { MAX_PAIRS = 64 };

struct pair {
    struct ibv_qp *real; /* NULL: a free entry */
    struct ibv_qp_cap room;
    bool signals_all;
    bool failed; /* from then on every request completes, signalled or not */
    uint64_t posted, retired;
    uint32_t receives; /* posted, and not yet polled */
    bool *signalled; /* for each place in the send queue */
};

/* Guards everything below, and is held across the real posts and polls to keep their order. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct ibv_context_ops real_ops;
static struct shim_counts counts;
static struct pair pairs[MAX_PAIRS];
static struct ibv_qp *newest;
static _Atomic enum ibv_wc_status first_failure;

static void unlock(int *unused) {
    (void)unused;
    pthread_mutex_unlock(&lock);
}

#define LOCK_UNTIL_RETURN __attribute__((cleanup(unlock), unused)) int held = pthread_mutex_lock(&lock)

struct shim_counts shim_counts(void) {
    LOCK_UNTIL_RETURN;
    return counts;
}

const char *shim_first_failure(void) {
    REQUIRE(first_failure != IBV_WC_SUCCESS, "no completion has failed");
    return REAL(ibv_wc_status_str)(first_failure);
}

void count_cm_connection(void) {
    LOCK_UNTIL_RETURN;
    counts.cm_connections++;
}

struct ibv_qp *newest_queue_pair(void) {
    LOCK_UNTIL_RETURN;
    return newest;
}

static struct pair *find_pair(uint32_t number) {
    for (struct pair *pair = pairs; pair < pairs + MAX_PAIRS; pair++)
        if (pair->real && pair->real->qp_num == number)
            return pair;
    return NULL;
}

/* Devices round sizes up. These give just what was asked for, which leaves no slack. */

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int size, void *owner,
                             struct ibv_comp_channel *channel, int vector) {
    REQUIRE(size <= model->completion_depth, "a completion queue of %d is too deep", size);
    struct ibv_cq *queue = REAL(ibv_create_cq)(context, size, owner, channel, vector);
    if (queue)
        queue->cqe = size;
    return queue;
}

int ibv_resize_cq(struct ibv_cq *queue, int size) {
    REQUIRE(size <= model->completion_depth, "a completion queue of %d is too deep", size);
    LOCK_UNTIL_RETURN;
    int error = REAL(ibv_resize_cq)(queue, size);
    if (!error)
        queue->cqe = size;
    return error;
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *domain, struct ibv_qp_init_attr *wanted) {
    struct ibv_qp_cap room = wanted->cap;
    REQUIRE(room.max_send_wr <= (uint32_t)model->queue_depth, "a send queue of %u is too deep",
            room.max_send_wr);
    REQUIRE(room.max_recv_wr <= (uint32_t)model->queue_depth, "a receive queue of %u is too deep",
            room.max_recv_wr);
    REQUIRE(!wanted->srq, "not every adapter has shared receive queues");
    /* No query gives the inline limit, so asking for too much is how one finds it. */
    if (room.max_inline_data > model->inline_size) {
        errno = EINVAL;
        return NULL;
    }
    struct ibv_qp *real = REAL(ibv_create_qp)(domain, wanted);
    if (!real)
        return NULL;
    wanted->cap = room;

    LOCK_UNTIL_RETURN;
    struct pair *pair = pairs;
    while (pair->real)
        REQUIRE(++pair < pairs + MAX_PAIRS, "too many queue pairs");
    *pair = (struct pair){real, room, wanted->sq_sig_all,
                          .signalled = calloc(room.max_send_wr, sizeof(bool))};
    counts.queue_pairs++;
    return newest = real;
}

int ibv_destroy_qp(struct ibv_qp *real) {
    pthread_mutex_lock(&lock);
    struct pair *pair = find_pair(real->qp_num);
    counts.queue_pairs--;
    if (newest == real)
        newest = NULL;
    free(pair->signalled);
    *pair = (struct pair){0};
    pthread_mutex_unlock(&lock);
    return REAL(ibv_destroy_qp)(real);
}

/* If every pair failed now, each request and each receive would complete. All must fit. */
static void check_completions_fit(const struct ibv_cq *queue) {
    uint64_t sends = 0, receives = 0;
    for (const struct pair *pair = pairs; pair < pairs + MAX_PAIRS; pair++) {
        if (pair->real && pair->real->send_cq == queue && !pair->failed)
            sends += pair->posted - pair->retired;
        if (pair->real && pair->real->recv_cq == queue && !pair->failed)
            receives += pair->receives;
    }
    REQUIRE(sends + receives <= (uint64_t)queue->cqe,
            "%zu sends and %zu receives could overflow a completion queue of %d", (size_t)sends,
            (size_t)receives, queue->cqe);
}

static void account_for(struct pair *pair, const struct ibv_send_wr *request) {
    size_t length = 0;
    for (int i = 0; i < request->num_sge; i++)
        length += request->sg_list[i].length;
    bool is_inline = request->send_flags & IBV_SEND_INLINE;
    uint32_t depth = pair->room.max_send_wr;

    REQUIRE(length <= model->message_size, "a message of %zu bytes is too long", length);
    REQUIRE(!is_inline || length <= pair->room.max_inline_data, "%zu bytes cannot go inline",
            length);
    REQUIRE(is_inline || (uint32_t)request->num_sge <= pair->room.max_send_sge,
            "%d segments are too many", request->num_sge);
    REQUIRE(pair->failed || pair->posted - pair->retired < depth,
            "a send queue of %u has overflowed", depth);
    pair->signalled[pair->posted++ % depth] =
        pair->signals_all || request->send_flags & IBV_SEND_SIGNALED;

    counts.requests++;
    counts.inline_requests += is_inline;
    counts.inline_bytes += is_inline ? length : 0;
    counts.writes += request->opcode == IBV_WR_RDMA_WRITE;
    counts.writes += request->opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
    counts.binds += request->opcode == IBV_WR_BIND_MW;
    counts.reads += request->opcode == IBV_WR_RDMA_READ;
}

static int post_send(struct ibv_qp *real, struct ibv_send_wr *first, struct ibv_send_wr **refused) {
    LOCK_UNTIL_RETURN;
    struct pair *pair = find_pair(real->qp_num);
    counts.doorbells++;
    for (struct ibv_send_wr *request = first; request; request = request->next) {
        account_for(pair, request);
        inject_into_request(real, request);
    }
    check_completions_fit(real->send_cq);
    return real_ops.post_send(real, first, refused);
}

static int post_receives(struct ibv_qp *real, struct ibv_recv_wr *first,
                         struct ibv_recv_wr **refused) {
    LOCK_UNTIL_RETURN;
    struct pair *pair = find_pair(real->qp_num);
    for (struct ibv_recv_wr *request = first; request; request = request->next)
        REQUIRE(++pair->receives <= pair->room.max_recv_wr, "a receive queue of %u has overflowed",
                pair->room.max_recv_wr);
    check_completions_fit(real->recv_cq);
    return real_ops.post_recv(real, first, refused);
}

static void retire(const struct ibv_wc *completion) {
    struct pair *pair = find_pair(completion->qp_num);
    if (completion->status != IBV_WC_SUCCESS) {
        if (first_failure == IBV_WC_SUCCESS || first_failure == IBV_WC_WR_FLUSH_ERR)
            first_failure = completion->status;
        if (pair)
            pair->failed = true;
    } else if (completion->opcode & IBV_WC_RECV) {
        if (pair)
            pair->receives--;
    } else {
        counts.send_completions++;
        while (pair && !pair->failed && !pair->signalled[pair->retired++ % pair->room.max_send_wr]) {
        }
    }
}

static int poll(struct ibv_cq *queue, int most, struct ibv_wc *completions) {
    LOCK_UNTIL_RETURN;
    if (are_completions_withheld() && newest && queue == newest->send_cq)
        return 0;
    int count = real_ops.poll_cq(queue, most, completions);
    for (int i = 0; i < count; i++) {
        inject_into_completion(&completions[i]);
        retire(&completions[i]);
    }
    return count;
}

void watch_queues(struct ibv_context *context) {
    LOCK_UNTIL_RETURN;
    real_ops = context->ops;
    context->ops.post_send = post_send;
    context->ops.post_recv = post_receives;
    context->ops.poll_cq = poll;
}
