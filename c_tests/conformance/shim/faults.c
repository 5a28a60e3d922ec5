/* Faults. The device itself reports each one, so that the real paths carry the report. */
#include "internal.h"

#include <stdatomic.h>

static atomic_bool spoil_next, withholding, has_dropped;
static _Atomic uint32_t next_remote_key, path_mtu;
static struct ibv_qp *_Atomic breaking;

void shim_spoil_next_transfer(void) {
    spoil_next = true;
}

void shim_replace_next_remote_key(uint32_t key) {
    next_remote_key = key;
}

void shim_limit_path_mtu(uint32_t bytes) {
    path_mtu = bytes;
}

void shim_withhold_completions(bool withhold) {
    withholding = withhold;
}

bool are_completions_withheld(void) {
    return withholding;
}

static uint32_t mtu_of(struct ibv_qp *pair) {
    struct ibv_qp_attr now;
    REQUIRE(REAL(ibv_query_qp)(pair, &now, IBV_QP_PATH_MTU, &(struct ibv_qp_init_attr){0}) == 0,
            "a queue pair cannot be queried");
    return 128u << now.path_mtu;
}

void inject_into_request(struct ibv_qp *pair, struct ibv_send_wr *request) {
    bool is_rdma = request->opcode == IBV_WR_RDMA_WRITE ||
                   request->opcode == IBV_WR_RDMA_WRITE_WITH_IMM || request->opcode == IBV_WR_RDMA_READ;
    if (is_rdma && next_remote_key)
        request->wr.rdma.rkey = atomic_exchange(&next_remote_key, 0);
    if (request->num_sge == 0 || request->send_flags & IBV_SEND_INLINE)
        return;
    bool is_dropped = path_mtu && request->sg_list->length > path_mtu && mtu_of(pair) > path_mtu;
    has_dropped |= is_dropped;
    if (is_dropped || (is_rdma && atomic_exchange(&spoil_next, false)))
        request->sg_list->lkey ^= 0x555555;
}

void inject_into_completion(struct ibv_wc *completion) {
    bool is_cause = completion->status != IBV_WC_SUCCESS && completion->status != IBV_WC_WR_FLUSH_ERR;
    if (is_cause && atomic_exchange(&has_dropped, false))
        completion->status = IBV_WC_RETRY_EXC_ERR;
}

/* No call raises a fatal event. Draining a queue raises a harmless one, which is renamed below. */
void shim_break_newest_queue_pair(void) {
    struct ibv_qp_attr drain = {.qp_state = IBV_QPS_SQD, .en_sqd_async_notify = 1};
    breaking = newest_queue_pair();
    REQUIRE(REAL(ibv_modify_qp)(breaking, &drain, IBV_QP_STATE | IBV_QP_EN_SQD_ASYNC_NOTIFY) == 0,
            "this device cannot drain a send queue");
}

int ibv_get_async_event(struct ibv_context *context, struct ibv_async_event *event) {
    int result = REAL(ibv_get_async_event)(context, event);
    if (result == 0 && event->event_type == IBV_EVENT_SQ_DRAINED && event->element.qp == breaking) {
        REAL(ibv_modify_qp)(breaking, &(struct ibv_qp_attr){.qp_state = IBV_QPS_ERR}, IBV_QP_STATE);
        event->event_type = IBV_EVENT_QP_FATAL;
    }
    return result;
}
