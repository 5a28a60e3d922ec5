/* What the files of the shim share. */
#ifndef CONFORMANCE_SHIM_INTERNAL_H
#define CONFORMANCE_SHIM_INTERNAL_H

#include "shim.h"

#include <infiniband/verbs.h>

/* A limit that the model leaves as the device has it. */
#define ANY INT32_MAX

struct model {
    const char *name;
    uint32_t message_size, inline_size;
    int queue_depth, completion_depth;
    int reads; /* outstanding, in each direction */
    enum ibv_mtu mtu;
    bool infiniband, has_windows, pages_on_demand;
};

extern const struct model *model;

/* The function of that name in libibverbs or librdmacm. */
#define REAL(name) ((__typeof__(name) *)find_real(#name))
void *find_real(const char *name);

#define REQUIRE(condition, ...) ((condition) ? (void)0 : violation(__VA_ARGS__))
_Noreturn void violation(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* The device's own port, whatever the model. */
struct ibv_port_attr real_port(struct ibv_context *context, uint8_t port);

/* infiniband.c: dresses a port up, and turns an address back into one that the device knows. */
void present_as_infiniband(struct ibv_port_attr *port);
void translate_address(struct ibv_context *context, struct ibv_ah_attr *address);

/* regions.c: has the device say whether it pages on demand, as the model does. */
void present_paging(struct ibv_context *context);

/* queues.c: hooks the calls that go through the context. */
void watch_queues(struct ibv_context *context);
struct ibv_qp *newest_queue_pair(void);
void count_cm_connection(void);

/* faults.c: alters a request or a completion as the faults that were asked for require. */
void inject_into_request(struct ibv_qp *pair, struct ibv_send_wr *request);
void inject_into_completion(struct ibv_wc *completion);
bool are_completions_withheld(void);

#endif
