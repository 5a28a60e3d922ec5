/*
 * A library that is preloaded between Photon and libibverbs. It counts what is posted, presents
 * the device as another model, enforces that model's limits, and injects faults. A broken limit
 * aborts the rank with a message.
 */
#ifndef CONFORMANCE_SHIM_H
#define CONFORMANCE_SHIM_H

#include <stdbool.h>
#include <stdint.h>

/* Names one of the models in model.c. */
#define SHIM_MODEL_VARIABLE "CONFORMANCE_ADAPTER"

/* What the InfiniBand model's port calls itself in each rank. */
#define SHIM_LID(rank) (0x100 + (rank))

struct shim_counts {
    long doorbells; /* calls of ibv_post_send */
    long requests, inline_requests, inline_bytes;
    long writes, reads; /* the requests that are RDMA */
    long binds;         /* of memory windows */
    long send_completions;
    long queue_pairs;    /* that exist now */
    long cm_connections; /* calls of rdma_connect and rdma_accept */
};

/* The address that was last given to ibv_modify_qp. */
struct shim_address {
    uint16_t lid;
    bool is_global;
    uint8_t source_gid_index, traffic_class, service_level;
};

/* Weak, so that the suite also links and runs without the shim. */
#pragma weak shim_counts
#pragma weak shim_was_fork_prepared
#pragma weak shim_last_address
#pragma weak shim_spoil_next_transfer
#pragma weak shim_first_failure
#pragma weak shim_break_newest_queue_pair
#pragma weak shim_newest_remote_key
#pragma weak shim_newest_access
#pragma weak shim_registrations
#pragma weak shim_miss_neighbours
#pragma weak shim_replace_next_remote_key
#pragma weak shim_withhold_completions
#pragma weak shim_limit_path_mtu

struct shim_counts shim_counts(void);
struct shim_address shim_last_address(void);

/* Whether ibv_fork_init was called in time, before any memory was registered. */
bool shim_was_fork_prepared(void);

/* How many regions have been made. */
long shim_registrations(void);

/* So many moves to ready-to-receive fail, as when neighbour discovery gets no answer. */
void shim_miss_neighbours(int times);

/* The key of the latest region that peers may use, and its ibv_access_flags. */
uint32_t shim_newest_remote_key(void);
unsigned shim_newest_access(void);
enum { SHIM_ON_DEMAND = 1 << 6, SHIM_RELAXED_ORDERING = 1 << 20 };

/* The next RDMA request uses this key, as if the peer's device had given the old one out again. */
void shim_replace_next_remote_key(uint32_t key);

/* While this is on, work seems not to end. */
void shim_withhold_completions(bool withhold);

/* From now on a longer request goes unanswered, as behind a switch that drops long packets. */
void shim_limit_path_mtu(uint32_t bytes);

/* The next RDMA request that is not inline gets a bad local key, so the device fails it. */
void shim_spoil_next_transfer(void);

/* The status of the first completion that failed, in the words of libibverbs. Devices differ. */
const char *shim_first_failure(void);

/* Raises IBV_EVENT_QP_FATAL on it. It must be idle. Only Soft-RoCE is known to allow this. */
void shim_break_newest_queue_pair(void);

#endif
