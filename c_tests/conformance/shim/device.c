/* What the device says of itself, and the limits on connecting. */
#include "internal.h"

#include <rdma/rdma_cma.h>
#include <sys/param.h>

/* The header wraps the exported function in a macro of the same name. */
#undef ibv_query_port

static struct shim_address last_address;

struct shim_address shim_last_address(void) {
    return last_address;
}

static _Atomic int misses;

void shim_miss_neighbours(int times) {
    misses = times;
}

struct ibv_context *ibv_open_device(struct ibv_device *device) {
    struct ibv_context *context = REAL(ibv_open_device)(device);
    if (context) {
        watch_queues(context);
        present_paging(context);
    }
    return context;
}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *device) {
    int error = REAL(ibv_query_device)(context, device);
    if (error)
        return error;
    device->max_qp_wr = MIN(device->max_qp_wr, model->queue_depth);
    device->max_cqe = MIN(device->max_cqe, model->completion_depth);
    device->max_srq = device->max_srq_wr = 0;
    device->max_qp_rd_atom = MIN(device->max_qp_rd_atom, model->reads);
    device->max_qp_init_rd_atom = MIN(device->max_qp_init_rd_atom, model->reads);
    if (!model->has_windows)
        device->device_cap_flags &=
            ~(IBV_DEVICE_MEM_WINDOW | IBV_DEVICE_MEM_WINDOW_TYPE_2A | IBV_DEVICE_MEM_WINDOW_TYPE_2B);
    return 0;
}

struct ibv_port_attr real_port(struct ibv_context *context, uint8_t port) {
    struct ibv_port_attr attributes = {0};
    REQUIRE(REAL(ibv_query_port)(context, port, (void *)&attributes) == 0, "no port %d", port);
    return attributes;
}

/* The old structure is the beginning of the new one, and has every member used here. */
int ibv_query_port(struct ibv_context *context, uint8_t number, struct _compat_ibv_port_attr *old) {
    int error = REAL(ibv_query_port)(context, number, old);
    if (error)
        return error;
    struct ibv_port_attr *port = (struct ibv_port_attr *)old;
    port->max_msg_sz = MIN(port->max_msg_sz, model->message_size);
    port->active_mtu = MIN(port->active_mtu, model->mtu);
    if (model->message_size == 0)
        port->state = IBV_PORT_DOWN;
    if (model->infiniband)
        present_as_infiniband(port);
    return 0;
}

int ibv_modify_qp(struct ibv_qp *pair, struct ibv_qp_attr *asked, int mask) {
    REQUIRE(!(mask & IBV_QP_PATH_MTU) || asked->path_mtu <= model->mtu,
            "a path MTU of %d is above the port's", 128 << asked->path_mtu);
    REQUIRE(!(mask & IBV_QP_MAX_QP_RD_ATOMIC) || asked->max_rd_atomic <= model->reads,
            "%d outstanding reads are too many to issue", asked->max_rd_atomic);
    REQUIRE(!(mask & IBV_QP_MAX_DEST_RD_ATOMIC) || asked->max_dest_rd_atomic <= model->reads,
            "%d outstanding reads are too many to serve", asked->max_dest_rd_atomic);

    if (mask & IBV_QP_AV && misses-- > 0)
        return ETIMEDOUT;

    struct ibv_qp_attr given = *asked;
    if (mask & IBV_QP_AV) {
        struct ibv_ah_attr *address = &given.ah_attr;
        last_address =
            (struct shim_address){address->dlid, address->is_global, address->grh.sgid_index,
                                  address->grh.traffic_class, address->sl};
        if (model->infiniband)
            translate_address(pair->context, address);
    }
    return REAL(ibv_modify_qp)(pair, &given, mask);
}

int rdma_connect(struct rdma_cm_id *id, struct rdma_conn_param *parameters) {
    count_cm_connection();
    return REAL(rdma_connect)(id, parameters);
}

int rdma_accept(struct rdma_cm_id *id, struct rdma_conn_param *parameters) {
    count_cm_connection();
    return REAL(rdma_accept)(id, parameters);
}
