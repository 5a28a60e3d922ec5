/* Memory regions whose keys the provider chooses, and that local buffers need too. */
#include "wrapper.h"

#include <stdatomic.h>
#include <stdlib.h>

struct region {
    struct fid_mr shown, *real;
    const char *start;
    size_t size;
    uint64_t access;
    bool is_bound, is_enabled;
};

static struct fi_ops_mr real_regions;

void check_descriptor(void *descriptor, const void *start, size_t size, uint64_t access) {
    const struct region *region = descriptor;
    const char *bytes = start;
    REQUIRE(region && region->is_enabled && region->access & access);
    REQUIRE(region->start <= bytes && bytes + size <= region->start + region->size);
}

static int close_region(struct fid *shown) {
    struct region *region = (struct region *)shown;
    int result = fi_close(&region->real->fid);
    free(region);
    return result;
}

static int bind_region(struct fid *shown, struct fid *endpoint, uint64_t flags) {
    REQUIRE(model->mr_mode & FI_MR_ENDPOINT && endpoint->fclass == FI_CLASS_EP && !flags);
    ((struct region *)shown)->is_bound = true;
    return 0;
}

static int enable_region(struct fid *shown, int command, void *argument) {
    struct region *region = (struct region *)shown;
    REQUIRE(command == FI_ENABLE && !argument && region->is_bound);
    region->is_enabled = true;
    region->shown.key = fi_mr_key(region->real);
    return 0;
}

static int open_region(struct fid *domain, const void *start, size_t size, uint64_t access,
                       uint64_t offset, uint64_t ignored_key, uint64_t flags, struct fid_mr **made,
                       void *context) {
    static struct fi_ops operations = {
        .size = sizeof operations,
        .close = close_region,
        .bind = bind_region,
        .control = enable_region,
    };
    static _Atomic uint64_t next_key = UINT64_C(0xfab) << 52;
    (void)ignored_key;
    struct region *region = malloc(sizeof *region);
    REQUIRE(region);
    *region = (struct region){
        .shown = {.fid.ops = &operations, .mem_desc = region},
        .start = start,
        .size = size,
        .access = access,
        .is_enabled = !(model->mr_mode & FI_MR_ENDPOINT),
    };
    REQUIRE(real_regions.reg(domain, start, size, access, offset, next_key++, flags, &region->real,
                             context) == 0);
    region->shown.key = region->is_enabled ? fi_mr_key(region->real) : FI_KEY_NOTAVAIL;
    *made = &region->shown;
    return 0;
}

void wrap_regions(struct fid_domain *domain) {
    INTERPOSE(domain->mr, real_regions, copy.reg = open_region);
}
