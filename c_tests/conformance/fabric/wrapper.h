/*
 * A libfabric that stands in for the providers that cannot run here. It presents the model in
 * FABRIC_MODEL, does the least that the model promises, and aborts a rank that asks for more.
 * Sends go through the system's tcp;ofi_rxm. Writes and reads need nothing of their target.
 */
#ifndef CONFORMANCE_FABRIC_WRAPPER_H
#define CONFORMANCE_FABRIC_WRAPPER_H

#include <rdma/fabric.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_rma.h>
#include <stdbool.h>
#include <sys/types.h>

#pragma GCC visibility push(hidden)

/* No model has anything to sleep on, and each writes in its contexts. */
struct model {
    const char *name, *provider, *fabric;
    const char *domain_format; /* of the numbers 0 and 1 */
    int mr_mode;               /* that it needs */
    int optional_mr_mode;      /* that it takes up if the hints allow */
    uint64_t order;            /* that it keeps if the hints ask */
    size_t key_size, inject_size, longest_send, max_msg_size, transmits, receives;
    size_t most_posted_receives; /* 0: no limit but `receives` */
    uint32_t rdma_version;       /* the oldest API with which its device does RMA; 0: none */
    bool has_shm;                /* it hands local peers to shm, unless the hints have none */
    bool pins_for_writing;       /* whatever the access */
    bool needs_event_queue;
};

extern const struct model *model;

/* What the open domain was opened with. */
extern struct fi_info *chosen;

/* Whether the model's device, and not the target's processor, does the writes and reads. */
bool uses_rdma(void);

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

enum { ADAPTERS = 2 };

/* Each domain is one of the adapters, and so is all that is opened under it. */
static inline int adapter_of(const struct fid *object) { return (int)(intptr_t)object->context; }

static inline void set_adapter(struct fid *object, int adapter) {
    object->context = (void *)(intptr_t)adapter;
}

void wrap_regions(struct fid_domain *domain);
void wrap_transfers(struct fid_ep *endpoint);
void wrap_completions(struct fid_cq *queue);

/* Checks that a descriptor is of an enabled region of this adapter, with these bytes and access. */
void check_descriptor(int adapter, void *descriptor, const void *start, size_t size, uint64_t access);
int count_bound_regions(int adapter);

/* The devices, each of which has a table of each process's keys. */

struct device_address {
    pid_t process;
    int table;
};

/* What a key allows. Peers call the first byte `origin`. */
struct grant {
    uint64_t key, access, origin;
    char *start;
    size_t size;
};

struct device_address open_device(int adapter);
void add_peer(int adapter, fi_addr_t peer, struct device_address address);

/* These give 0, or a negated error. */
int add_grant(int adapter, struct grant grant);
void remove_grant(int adapter, uint64_t key);

/* Checks all of a transfer against its key, and then moves `size` of its bytes from `offset` on. */
int move_part(int adapter, fi_addr_t peer, bool is_write, char *local, struct fi_rma_iov remote,
              size_t offset, size_t size);

#pragma GCC visibility pop

/* How many bytes this process has moved through an adapter. */
size_t wrapper_bytes_moved(int adapter);

#endif
