// Every size, offset and number of Photon 1.1's ABI, asserted of the headers. It only has to compile.
// src/abi/types/layout.rs holds the library to the same figures.
#include <photon.h>
#include <photon_endpoint.h>
#include <photon_ext.h>
#include <photon_io.h>
#include <stddef.h>

#define SAME_TYPE(a, ...) _Static_assert(__builtin_types_compatible_p(a, __VA_ARGS__), #a)
#define SIZE(type, size) _Static_assert(sizeof(type) == (size) && _Alignof(type) == 8, #type)
#define ENUM(type) _Static_assert(sizeof(type) == 4, #type)

#define MEMBER(type, member, offset, size, ...)                   \
  _Static_assert(offsetof(type, member) == (offset), #member);    \
  _Static_assert(sizeof(((type *)0)->member) == (size), #member); \
  SAME_TYPE(__typeof__(((type *)0)->member), __VA_ARGS__)

#define VALUE(name, value)                \
  _Static_assert(name == (value), #name); \
  SAME_TYPE(__typeof__(name), int)

SIZE(struct photon_config_t, 208);
MEMBER(struct photon_config_t, address, 0, 4, int);
MEMBER(struct photon_config_t, nproc, 4, 4, int);
MEMBER(struct photon_config_t, ibv.eth_dev, 8, 8, const char *);
MEMBER(struct photon_config_t, ibv.ib_dev, 16, 8, const char *);
MEMBER(struct photon_config_t, ibv.use_cma, 24, 4, int);
MEMBER(struct photon_config_t, ibv.use_ud, 28, 4, int);
MEMBER(struct photon_config_t, ibv.num_srq, 32, 4, int);
MEMBER(struct photon_config_t, ibv.ud_gid_prefix, 40, 8, const char *);
MEMBER(struct photon_config_t, ugni.eth_dev, 48, 8, const char *);
MEMBER(struct photon_config_t, ugni.bte_thresh, 56, 4, int);
MEMBER(struct photon_config_t, fi.eth_dev, 64, 8, const char *);
MEMBER(struct photon_config_t, fi.domain, 72, 8, const char *);
MEMBER(struct photon_config_t, fi.node, 80, 8, const char *);
MEMBER(struct photon_config_t, fi.service, 88, 8, const char *);
MEMBER(struct photon_config_t, fi.provider, 96, 8, const char *);
MEMBER(struct photon_config_t, forwarder.use_forwarder, 104, 4, int);
MEMBER(struct photon_config_t, forwarder.forwarder_eids, 112, 8, char **);
MEMBER(struct photon_config_t, cap.max_cid_size, 120, 4, int);
MEMBER(struct photon_config_t, cap.eager_buf_size, 124, 4, int);
MEMBER(struct photon_config_t, cap.pwc_buf_size, 128, 4, int);
MEMBER(struct photon_config_t, cap.small_msg_size, 132, 4, int);
MEMBER(struct photon_config_t, cap.small_pwc_size, 136, 4, int);
MEMBER(struct photon_config_t, cap.ledger_entries, 140, 4, int);
MEMBER(struct photon_config_t, cap.max_rd, 144, 4, int);
MEMBER(struct photon_config_t, cap.default_rd, 148, 4, int);
MEMBER(struct photon_config_t, cap.num_cq, 152, 4, int);
MEMBER(struct photon_config_t, cap.use_rcq, 156, 4, int);
MEMBER(struct photon_config_t, attr.comp_order, 160, 4, int);
MEMBER(struct photon_config_t, exch.barrier, 168, 8, int (*)(void *));
MEMBER(struct photon_config_t, exch.allgather, 176, 8, int (*)(void *, void *, void *, int));
MEMBER(struct photon_config_t, comm, 184, 8, void *);
MEMBER(struct photon_config_t, meta_exch, 192, 4, int);
MEMBER(struct photon_config_t, backend, 196, 4, photon_cfg_backend_t);
MEMBER(struct photon_config_t, coll, 200, 4, photon_cfg_coll_iface_t);

SIZE(photon_cid, 16);
MEMBER(photon_cid, u64, 0, 8, uint64_t);
MEMBER(photon_cid, data, 0, 8, void *);
MEMBER(photon_cid, size, 8, 4, uint32_t);

SIZE(union photon_addr_t, 16);
MEMBER(union photon_addr_t, raw, 0, 16, uint8_t[16]);
MEMBER(union photon_addr_t, s_addr, 0, 8, unsigned long);
MEMBER(union photon_addr_t, global.prefix, 0, 8, uint64_t);
MEMBER(union photon_addr_t, global.proc_id, 8, 8, uint64_t);
MEMBER(union photon_addr_t, blkaddr.blk0, 0, 4, uint32_t);
MEMBER(union photon_addr_t, blkaddr.blk1, 4, 4, uint32_t);
MEMBER(union photon_addr_t, blkaddr.blk2, 8, 4, uint32_t);
MEMBER(union photon_addr_t, blkaddr.blk3, 12, 4, uint32_t);

SIZE(struct photon_status_t, 48);
MEMBER(struct photon_status_t, src_addr, 0, 16, union photon_addr_t);
MEMBER(struct photon_status_t, request, 16, 8, photon_rid);
MEMBER(struct photon_status_t, size, 24, 8, uint64_t);
MEMBER(struct photon_status_t, tag, 32, 4, int);
MEMBER(struct photon_status_t, count, 36, 4, int);
MEMBER(struct photon_status_t, error, 40, 4, int);

SIZE(struct photon_buffer_priv_t, 16);
MEMBER(struct photon_buffer_priv_t, key0, 0, 8, uint64_t);
MEMBER(struct photon_buffer_priv_t, key1, 8, 8, uint64_t);

SIZE(struct photon_buffer_t, 32);
MEMBER(struct photon_buffer_t, addr, 0, 8, uintptr_t);
MEMBER(struct photon_buffer_t, size, 8, 8, uint64_t);
MEMBER(struct photon_buffer_t, priv, 16, 16, struct photon_buffer_priv_t);

SAME_TYPE(photon_rid, uint64_t);
SAME_TYPE(photon_addr, union photon_addr_t);
SAME_TYPE(photonConfig, struct photon_config_t *);
SAME_TYPE(photonAddr, union photon_addr_t *);
SAME_TYPE(photonStatus, struct photon_status_t *);
SAME_TYPE(photonBuffer, struct photon_buffer_t *);
SAME_TYPE(photonBufferPriv, struct photon_buffer_priv_t *);
SAME_TYPE(photon_coll_comm, void *);

VALUE(PHOTON_OK, 0);
VALUE(PHOTON_ERROR_NOINIT, 1);
VALUE(PHOTON_ERROR, 2);
VALUE(PHOTON_ERROR_RESOURCE, 4);
VALUE(PHOTON_SHUTDOWN, 8);
VALUE(PHOTON_EXCH_TCP, 0);
VALUE(PHOTON_EXCH_MPI, 1);
VALUE(PHOTON_EXCH_PMI, 2);
VALUE(PHOTON_EXCH_XSP, 4);
VALUE(PHOTON_EXCH_EXTERNAL, 8);
VALUE(PHOTON_SEND_LEDGER, 0);
VALUE(PHOTON_RECV_LEDGER, 1);
VALUE(PHOTON_REQ_NIL, 0);
VALUE(PHOTON_REQ_COMPLETED, 1);
VALUE(PHOTON_REQ_PWC_NO_LCE, 2);
VALUE(PHOTON_REQ_PWC_NO_RCE, 4);
VALUE(PHOTON_AMO_FADD, 1);
VALUE(PHOTON_AMO_CSWAP, 2);
VALUE(PHOTON_PROBE_EVQ, 1);
VALUE(PHOTON_PROBE_LEDGER, 2);
VALUE(PHOTON_PROBE_ANY, 0xffff);
VALUE(PHOTON_ANY_TAG, -1);
VALUE(PHOTON_ANY_SOURCE, -1);
VALUE(PHOTON_ANY_SIZE, -1);
VALUE(PHOTON_ORDER_DEFAULT, 0);
VALUE(PHOTON_ORDER_NONE, 1);
VALUE(PHOTON_ORDER_STRICT, 2);
VALUE(PHOTON_COLL_MSG_RING_AT_BR, 65);
VALUE(PHOTON_COLL_MSG_RING_RELEASE_BR, 67);
VALUE(PHOTON_COLL_MSG_TREE_CHILD_AT_BR, 68);
VALUE(PHOTON_COLL_MSG_REC_DOUBLING_TAG, 1);

ENUM(photon_cfg_backend_t);
VALUE(PHOTON_BACKEND_DEFAULT, 0);
VALUE(PHOTON_BACKEND_VERBS, 1);
VALUE(PHOTON_BACKEND_UGNI, 2);
VALUE(PHOTON_BACKEND_FI, 3);
VALUE(PHOTON_BACKEND_MAX, 4);

ENUM(photon_cfg_coll_iface_t);
VALUE(PHOTON_COLL_IFACE_DEFAULT, 0);
VALUE(PHOTON_COLL_IFACE_PWC, 1);
VALUE(PHOTON_COLL_IFACE_NBC, 2);
VALUE(PHOTON_COLL_IFACE_MAX, 3);

ENUM(photon_coll);
VALUE(PHOTON_COLL_BARRIER, 1);
VALUE(PHOTON_COLL_REDUCE, 2);
VALUE(PHOTON_COLL_ALLREDUCE, 3);
VALUE(PHOTON_COLL_SCAN, 4);
VALUE(PHOTON_COLL_IBARRIER, 5);
VALUE(PHOTON_COLL_IALLREDUCE, 6);
VALUE(PHOTON_COLL_ISCAN, 7);
VALUE(PHOTON_COLL_MAXVAL, 8);
VALUE(PHOTON_COLL_BCAST, 9);
VALUE(PHOTON_COLL_GATHER, 10);
VALUE(PHOTON_COLL_ALLGATHER, 11);

ENUM(photon_coll_algo);
VALUE(PHOTON_COLL_ALGO_RING, 1);
VALUE(PHOTON_COLL_ALGO_TREE, 2);
VALUE(PHOTON_COLL_ALGO_REC_DOUBLING, 3);

ENUM(photon_coll_node);
VALUE(PHOTON_COLL_NODE_RING_HEAD, 1);
VALUE(PHOTON_COLL_NODE_RING_REGULAR, 2);
VALUE(PHOTON_COLL_NODE_TREE_ROOT, 3);
VALUE(PHOTON_COLL_NODE_TREE_INTERNAL, 4);
VALUE(PHOTON_COLL_NODE_TREE_LEAF, 5);
VALUE(PHOTON_COLL_NODE_REC_DOUBLING, 6);

ENUM(photon_coll_data);
VALUE(PHOTON_COLL_DATA_DOUBLE, 1);
VALUE(PHOTON_COLL_DATA_INT, 2);

ENUM(photon_coll_op);
VALUE(PHOTON_COLL_OP_SUM, 1);
VALUE(PHOTON_COLL_OP_MIN, 2);
VALUE(PHOTON_COLL_OP_MAX, 3);
VALUE(PHOTON_COLL_OP_PROD, 4);
VALUE(PHOTON_COLL_TYPE, 5);
VALUE(PHOTON_COLL_OP_BAND, 6);
VALUE(PHOTON_COLL_OP_BOR, 7);
VALUE(PHOTON_COLL_OP_BXOR, 8);

VALUE(PHOTON_COLL_COMM_FIRST, 0x1000);
VALUE(PHOTON_COLL_COMM_END, 0x400000);

ENUM(photon_datatype);
VALUE(PHOTON_INT8, 0);
VALUE(PHOTON_UINT8, 1);
VALUE(PHOTON_INT16, 2);
VALUE(PHOTON_UINT16, 3);
VALUE(PHOTON_INT32, 4);
VALUE(PHOTON_UINT32, 5);
VALUE(PHOTON_INT64, 6);
VALUE(PHOTON_UINT64, 7);
VALUE(PHOTON_FLOAT, 8);
VALUE(PHOTON_DOUBLE, 9);
VALUE(PHOTON_FLOAT_COMPLEX, 10);
VALUE(PHOTON_DOUBLE_COMPLEX, 11);
VALUE(PHOTON_LONG_DOUBLE, 12);
VALUE(PHOTON_LONG_DOUBLE_COMPLEX, 13);
VALUE(PHOTON_DATATYPE_LAST, 14);

ENUM(photon_atomic_op);
VALUE(PHOTON_ATOMIC_MIN, 1);
VALUE(PHOTON_ATOMIC_MAX, 2);
VALUE(PHOTON_ATOMIC_SUM, 3);
VALUE(PHOTON_ATOMIC_LAST, 4);
VALUE(PHOTON_ATOMIC_AND, 6);
VALUE(PHOTON_ATOMIC_OR, 7);
VALUE(PHOTON_ATOMIC_XOR, 8);
VALUE(PHOTON_ATOMIC_SWAP, 9);
ENUM(photon_comparison);
VALUE(PHOTON_CMP_EQ, 1);
VALUE(PHOTON_CMP_NE, 2);
VALUE(PHOTON_CMP_LT, 3);
VALUE(PHOTON_CMP_LE, 4);
VALUE(PHOTON_CMP_GT, 5);
VALUE(PHOTON_CMP_GE, 6);

ENUM(photon_info_t);
VALUE(PHOTON_CI, 0);
VALUE(PHOTON_RI, 1);
VALUE(PHOTON_SI, 2);
VALUE(PHOTON_FI, 3);
VALUE(PHOTON_IO, 4);
VALUE(PHOTON_MTU, 5);
VALUE(PHOTON_GET_ALIGN, 6);
VALUE(PHOTON_PUT_ALIGN, 7);
VALUE(PHOTON_COMP_ORDER, 8);

// Scattered and strided transfers.
SIZE(struct photon_piece_t, 24);
MEMBER(struct photon_piece_t, local, 0, 8, uint64_t);
MEMBER(struct photon_piece_t, remote, 8, 8, uint64_t);
MEMBER(struct photon_piece_t, size, 16, 8, uint64_t);
SIZE(struct photon_stride_t, 24);
MEMBER(struct photon_stride_t, count, 0, 8, uint64_t);
MEMBER(struct photon_stride_t, local, 8, 8, int64_t);
MEMBER(struct photon_stride_t, remote, 16, 8, int64_t);

// The counters.
SIZE(struct photon_byte_counts_t, 32);
MEMBER(struct photon_byte_counts_t, total, 0, 8, uint64_t);
MEMBER(struct photon_byte_counts_t, framed, 8, 8, uint64_t);
MEMBER(struct photon_byte_counts_t, direct, 16, 8, uint64_t);
MEMBER(struct photon_byte_counts_t, mapped, 24, 8, uint64_t);

SIZE(struct photon_counters_t, 144);
MEMBER(struct photon_counters_t, transport, 0, 8, const char *);
MEMBER(struct photon_counters_t, posted, 8, 8, uint64_t);
MEMBER(struct photon_counters_t, failed, 16, 8, uint64_t);
MEMBER(struct photon_counters_t, live, 24, 8, uint64_t);
MEMBER(struct photon_counters_t, queued, 32, 8, uint64_t);
MEMBER(struct photon_counters_t, in_flight, 40, 8, uint64_t);
MEMBER(struct photon_counters_t, taken, 48, 8, uint64_t);
MEMBER(struct photon_counters_t, untaken, 56, 8, uint64_t);
MEMBER(struct photon_counters_t, frames_sent, 64, 8, uint64_t);
MEMBER(struct photon_counters_t, frames_received, 72, 8, uint64_t);
MEMBER(struct photon_counters_t, sent, 80, 32, struct photon_byte_counts_t);
MEMBER(struct photon_counters_t, received, 112, 32, struct photon_byte_counts_t);

// What the endpoints add.
VALUE(PHOTON_ERROR_TIMEOUT, 16);
VALUE(PHOTON_ERROR_CLOSED, 32);
VALUE(PHOTON_WINDOW_READ, 1);
VALUE(PHOTON_WINDOW_WRITE, 2);
VALUE(PHOTON_ENDPOINT_RECV, 1);
VALUE(PHOTON_ENDPOINT_SEND, 2);
VALUE(PHOTON_ENDPOINT_TRANSFER, 4);
VALUE(PHOTON_WINDOW_LITTLE_ENDIAN, 0);
VALUE(PHOTON_WINDOW_BIG_ENDIAN, 1);
VALUE(PHOTON_LOG_ERROR, 1);
VALUE(PHOTON_LOG_WARN, 2);
VALUE(PHOTON_LOG_INFO, 3);

SIZE(struct photon_window_t, PHOTON_WINDOW_WIRE_SIZE);
MEMBER(struct photon_window_t, offset, 0, 8, uint64_t);
MEMBER(struct photon_window_t, token, 8, 4, uint32_t);
MEMBER(struct photon_window_t, length, 12, 4, uint32_t);

// Members may be added after these.
MEMBER(struct photon_endpoint_options_t, size, 0, 4, uint32_t);
MEMBER(struct photon_endpoint_options_t, send_depth, 4, 4, uint32_t);
MEMBER(struct photon_endpoint_options_t, receive_depth, 8, 4, uint32_t);
MEMBER(struct photon_endpoint_options_t, max_message_size, 12, 4, uint32_t);
MEMBER(struct photon_endpoint_options_t, max_reads, 16, 4, uint32_t);
MEMBER(struct photon_endpoint_options_t, timeout_ms, 20, 4, uint32_t);
MEMBER(struct photon_endpoint_options_t, secret, 24, 8, const void *);
MEMBER(struct photon_endpoint_options_t, secret_size, 32, 8, uint64_t);
MEMBER(struct photon_endpoint_options_t, log, 40, 8, void (*)(void *, int, const char *));
MEMBER(struct photon_endpoint_options_t, log_context, 48, 8, void *);
