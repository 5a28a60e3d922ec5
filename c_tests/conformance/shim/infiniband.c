/* An InfiniBand port on top of any device. Each rank has a LID, and one GID made from it. */
#include "internal.h"

#include "harness/board.h"

#include <endian.h>
#include <netinet/in.h>
#include <stdlib.h>

static uint16_t own_lid(void) {
    const char *rank = getenv(RANK_VARIABLE) ? getenv(RANK_VARIABLE) : getenv("PHOTON_RANK");
    return SHIM_LID(atoi(rank));
}

static union ibv_gid own_gid(void) {
    return (union ibv_gid){.global = {htobe64(UINT64_C(0xfe80) << 48), htobe64(own_lid())}};
}

void present_as_infiniband(struct ibv_port_attr *port) {
    port->link_layer = IBV_LINK_LAYER_INFINIBAND;
    port->lid = own_lid();
    port->gid_tbl_len = 1;
    port->flags &= ~IBV_QPF_GRH_REQUIRED;
}

ssize_t _ibv_query_gid_table(struct ibv_context *context, struct ibv_gid_entry *table, size_t room,
                             uint32_t flags, size_t size) {
    if (!model->infiniband)
        return REAL(_ibv_query_gid_table)(context, table, room, flags, size);
    /* Each port has room for one. */
    for (size_t i = 0; i < room; i++)
        table[i] = (struct ibv_gid_entry){own_gid(), .port_num = i + 1, .gid_type = IBV_GID_TYPE_IB};
    return room;
}

int ibv_query_gid(struct ibv_context *context, uint8_t port, int index, union ibv_gid *gid) {
    if (!model->infiniband)
        return REAL(ibv_query_gid)(context, port, index, gid);
    *gid = own_gid();
    return index == 0 ? 0 : -1;
}

/* Every rank is on this device, so any peer's real address is the port's own. */
void translate_address(struct ibv_context *context, struct ibv_ah_attr *address) {
    struct ibv_port_attr port = real_port(context, address->port_num);
    *address = (struct ibv_ah_attr){.dlid = port.lid, .port_num = address->port_num};
    if (port.link_layer != IBV_LINK_LAYER_ETHERNET)
        return;

    for (int index = 0; index < port.gid_tbl_len; index++) {
        struct ibv_gid_entry entry;
        if (REAL(_ibv_query_gid_ex)(context, address->port_num, index, &entry, 0, sizeof entry))
            continue;
        address->is_global = true;
        address->grh = (struct ibv_global_route){entry.gid, .sgid_index = index, .hop_limit = 64};
        if (IN6_IS_ADDR_V4MAPPED(&entry.gid))
            return;
    }
}
