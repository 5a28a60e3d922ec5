/* Watches the registration of memory. */
#include "internal.h"

#include <stdatomic.h>

/* The header wraps the exported functions in macros of the same names. */
#undef ibv_reg_mr
#undef ibv_reg_mr_iova

static atomic_bool has_registered, was_fork_prepared;
static _Atomic uint32_t newest_remote_key;

bool shim_was_fork_prepared(void) {
    return was_fork_prepared;
}

uint32_t shim_newest_remote_key(void) {
    return newest_remote_key;
}

int ibv_fork_init(void) {
    was_fork_prepared |= !has_registered;
    return REAL(ibv_fork_init)();
}

static struct ibv_mr *note(struct ibv_mr *region, int access) {
    has_registered = true;
    if (region && access & IBV_ACCESS_REMOTE_READ)
        newest_remote_key = region->rkey;
    return region;
}

struct ibv_mr *ibv_reg_mr(struct ibv_pd *domain, void *start, size_t size, int access) {
    return note(REAL(ibv_reg_mr)(domain, start, size, access), access);
}

struct ibv_mr *ibv_reg_mr_iova(struct ibv_pd *domain, void *start, size_t size, uint64_t address,
                               int access) {
    return note(REAL(ibv_reg_mr_iova)(domain, start, size, address, access), access);
}
