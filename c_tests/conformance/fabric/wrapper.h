/*
 * A libfabric that stands in for the providers that cannot run here. It presents the system's
 * tcp;ofi_rxm as the model in FABRIC_MODEL, does the least that the model promises, and aborts a
 * rank that asks for more.
 */
#ifndef CONFORMANCE_FABRIC_WRAPPER_H
#define CONFORMANCE_FABRIC_WRAPPER_H

#include <rdma/fabric.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_rma.h>
#include <stdbool.h>

#pragma GCC visibility push(hidden)

/* No model keeps any order or has anything to sleep on, and each writes in its contexts. */
struct model {
    const char *name;
    const char *provider;
    int mr_mode;
    size_t inject_size, max_msg_size, queue_size;
};

extern const struct model *model;

_Noreturn void violated(const char *rule);
#define REQUIRE(rule) ((rule) ? (void)0 : violated(#rule))

/* Points an object at a copy of one of its tables, and keeps the original in `real`. */
#define INTERPOSE(table, real, ...)                                                                \
    do {                                                                                           \
        static __typeof__(real) copy;                                                              \
        copy = real = *(table);                                                                    \
        __VA_ARGS__;                                                                               \
        (table) = &copy;                                                                           \
    } while (0)

void wrap_regions(struct fid_domain *domain);
void wrap_endpoint(struct fid_ep *endpoint);
void wrap_completions(struct fid_cq *queue);

/* Checks that a descriptor is of an enabled region that has these bytes and this access. */
void check_descriptor(void *descriptor, const void *start, size_t size, uint64_t access);

#pragma GCC visibility pop

#endif
