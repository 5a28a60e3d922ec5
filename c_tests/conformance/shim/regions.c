/* Watches the registration of memory. */
#include "internal.h"

#include <stdatomic.h>
#include <sys/resource.h>

static atomic_long registrations;
static atomic_bool was_fork_prepared;
static _Atomic uint32_t newest_remote_key, newest_access;
static __typeof__(verbs_get_ctx(NULL)->query_device_ex) real_query;

long shim_registrations(void) {
    return registrations;
}

bool shim_was_fork_prepared(void) {
    return was_fork_prepared;
}

uint32_t shim_newest_remote_key(void) {
    return newest_remote_key;
}

int ibv_fork_init(void) {
    was_fork_prepared |= registrations == 0;
    return REAL(ibv_fork_init)();
}

unsigned shim_newest_access(void) {
    return newest_access;
}

/* Paging on demand is modelled by pinning beyond the locked-memory limit, so it needs root. */
static struct ibv_mr *register_on_demand(struct ibv_pd *domain, void *start, size_t size,
                                         uint64_t address, unsigned access) {
    REQUIRE(model->pages_on_demand, "the device has no on-demand paging");
    struct rlimit before;
    getrlimit(RLIMIT_MEMLOCK, &before);
    setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){RLIM_INFINITY, RLIM_INFINITY});
    struct ibv_mr *region =
        REAL(ibv_reg_mr_iova2)(domain, start, size, address, access & ~IBV_ACCESS_ON_DEMAND);
    setrlimit(RLIMIT_MEMLOCK, &before);
    return region;
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *domain, void *start, size_t size, uint64_t address,
                                unsigned access) {
    registrations++;
    struct ibv_mr *region = access & IBV_ACCESS_ON_DEMAND
                                ? register_on_demand(domain, start, size, address, access)
                                : REAL(ibv_reg_mr_iova2)(domain, start, size, address, access);
    if (region && access & IBV_ACCESS_REMOTE_READ) {
        newest_remote_key = region->rkey;
        newest_access = access;
    }
    return region;
}

static int query_with_paging(struct ibv_context *context,
                             const struct ibv_query_device_ex_input *input,
                             struct ibv_device_attr_ex *device, size_t size) {
    int error = real_query(context, input, device, size);
    if (size >= offsetof(struct ibv_device_attr_ex, odp_caps) + sizeof device->odp_caps)
        device->odp_caps = (struct ibv_odp_caps){model->pages_on_demand, {.rc_odp_caps = ~0U}};
    return error;
}

void present_paging(struct ibv_context *context) {
    real_query = verbs_get_ctx(context)->query_device_ex;
    verbs_get_ctx(context)->query_device_ex = query_with_paging;
}
