/* Memory regions, by each model's rules for keys, offsets and binding. */
#include "wrapper.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

/* cxi has only so many regions of the kind that lower keys ask for. */
enum { LEAST_PLAIN_KEY = 100 };

struct region {
    struct fid_mr shown;
    struct grant grant;
    bool is_bound, is_enabled;
};

static struct fi_ops_mr real_regions;
static _Atomic int bound_counts[ADAPTERS];

static bool has_mode(int mode) { return chosen->domain_attr->mr_mode & mode; }

static bool is_remote(uint64_t access) { return access & (FI_REMOTE_READ | FI_REMOTE_WRITE); }

int count_bound_regions(int adapter) { return bound_counts[adapter]; }

void check_descriptor(int adapter, void *descriptor, const void *start, size_t size,
                      uint64_t access) {
    const struct region *region = descriptor;
    const char *bytes = start;
    if (!region && !has_mode(FI_MR_LOCAL))
        return;
    REQUIRE(region && region->is_enabled && region->grant.access & access);
    REQUIRE(adapter_of(&region->shown.fid) == adapter && region->grant.start <= bytes);
    REQUIRE(bytes + size <= region->grant.start + region->grant.size);
}

static int close_region(struct fid *shown) {
    struct region *region = (struct region *)shown;
    if (region->is_enabled && is_remote(region->grant.access))
        remove_grant(adapter_of(shown), region->grant.key);
    bound_counts[adapter_of(shown)] -= region->is_bound;
    free(region);
    return 0;
}

static int bind_region(struct fid *shown, struct fid *endpoint, uint64_t flags) {
    REQUIRE(has_mode(FI_MR_ENDPOINT) && endpoint->fclass == FI_CLASS_EP && !flags);
    ((struct region *)shown)->is_bound = true;
    REQUIRE(adapter_of(endpoint) == adapter_of(shown));
    bound_counts[adapter_of(shown)]++;
    return 0;
}

static int enable_region(struct fid *shown, int command, void *argument) {
    struct region *region = (struct region *)shown;
    REQUIRE(command == FI_ENABLE && !argument && region->is_bound == has_mode(FI_MR_ENDPOINT));
    int result = is_remote(region->grant.access) ? add_grant(adapter_of(shown), region->grant) : 0;
    region->is_enabled = result == 0;
    region->shown.key = region->grant.key;
    return result;
}

static bool is_writable(const char *byte) {
    char *page = (char *)byte - (uintptr_t)byte % (uintptr_t)getpagesize();
    return madvise(page, 1, MADV_POPULATE_WRITE) == 0;
}

static int open_region(struct fid *domain, const void *start, size_t size, uint64_t access,
                       uint64_t offset, uint64_t key, uint64_t flags, struct fid_mr **made,
                       void *context) {
    static struct fi_ops operations = {
        .size = sizeof operations,
        .close = close_region,
        .bind = bind_region,
        .control = enable_region,
    };
    static _Atomic uint32_t next_key = 0xfab << 20;
    (void)context;
    REQUIRE(!offset && !flags && chosen->domain_attr->threading == FI_THREAD_SAFE);
    /* The keys that cxi chooses are addresses, which it checks against no region. */
    REQUIRE(!is_remote(access) || !has_mode(model->optional_mr_mode & FI_MR_PROV_KEY));
    if (has_mode(FI_MR_PROV_KEY))
        key = next_key++;
    else if (is_remote(access))
        REQUIRE(key >= LEAST_PLAIN_KEY && key <= UINT32_MAX);
    if (model->pins_for_writing && !is_writable(start))
        return -FI_EFAULT;

    struct region *region = malloc(sizeof *region);
    REQUIRE(region);
    *region = (struct region){
        .shown = {.fid.ops = &operations, .mem_desc = region, .key = FI_KEY_NOTAVAIL},
        .grant = {key, access, has_mode(FI_MR_VIRT_ADDR) ? (uintptr_t)start : 0, (char *)start,
                  size},
    };
    set_adapter(&region->shown.fid, adapter_of(domain));
    int result = has_mode(FI_MR_ENDPOINT) ? 0 : enable_region(&region->shown.fid, FI_ENABLE, NULL);
    if (result)
        free(region);
    else
        *made = &region->shown;
    return result;
}

void wrap_regions(struct fid_domain *domain) {
    INTERPOSE(domain->mr, real_regions, copy.reg = open_region);
}
