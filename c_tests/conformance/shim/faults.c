/* Faults. The device itself reports each one, so that the real paths carry the report. */
#include "internal.h"

#include <stdatomic.h>

static atomic_bool spoil_next;
static struct ibv_qp *_Atomic breaking;

void shim_spoil_next_transfer(void) {
    spoil_next = true;
}

bool take_spoiling(const struct ibv_send_wr *request) {
    bool is_rdma = request->opcode == IBV_WR_RDMA_WRITE || request->opcode == IBV_WR_RDMA_READ;
    return is_rdma && request->num_sge > 0 && !(request->send_flags & IBV_SEND_INLINE) &&
           atomic_exchange(&spoil_next, false);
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
