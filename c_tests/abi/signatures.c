// The type of every function, asserted of the headers. It only has to compile.
#include <photon.h>
#include <photon_endpoint.h>
#include <photon_ext.h>
#include <photon_io.h>

#define RETURNS(result, name, ...) \
  _Static_assert(__builtin_types_compatible_p(__typeof__(name), result(__VA_ARGS__)), #name)
#define TAKES(name, ...) RETURNS(int, name, __VA_ARGS__)

TAKES(photon_initialized, void);
TAKES(photon_init, photonConfig);
TAKES(photon_finalize, void);
TAKES(photon_cancel, photon_rid, int);

TAKES(photon_register_buffer, void *, uint64_t);
TAKES(photon_unregister_buffer, void *, uint64_t);
TAKES(photon_get_buffer_private, void *, uint64_t, const struct photon_buffer_priv_t **);
TAKES(photon_get_buffer_remote, photon_rid, photonBuffer);

TAKES(photon_post_recv_buffer_rdma, int, void *, uint64_t, int, photon_rid *);
TAKES(photon_post_send_buffer_rdma, int, void *, uint64_t, int, photon_rid *);
TAKES(photon_post_send_request_rdma, int, uint64_t, int, photon_rid *);
TAKES(photon_wait_recv_buffer_rdma, int, uint64_t, int, photon_rid *);
TAKES(photon_wait_send_buffer_rdma, int, uint64_t, int, photon_rid *);
TAKES(photon_wait_send_request_rdma, int);
TAKES(photon_post_os_put, photon_rid, int, void *, uint64_t, int, uint64_t);
TAKES(photon_post_os_get, photon_rid, int, void *, uint64_t, int, uint64_t);
TAKES(photon_send_FIN, photon_rid, int, int);

TAKES(photon_post_os_put_direct, int, void *, uint64_t, photonBuffer, int, photon_rid *);
TAKES(photon_post_os_get_direct, int, void *, uint64_t, photonBuffer, int, photon_rid *);
TAKES(photon_post_os_putv_direct, int, void **, uint64_t *, photonBuffer *, int, int, photon_rid *);
TAKES(photon_post_os_getv_direct, int, void **, uint64_t *, photonBuffer *, int, int, photon_rid *);

TAKES(photon_put_with_completion, int, uint64_t, photonBuffer, photonBuffer, photon_cid, photon_cid,
      int);
TAKES(photon_get_with_completion, int, uint64_t, photonBuffer, photonBuffer, photon_cid, photon_cid,
      int);
TAKES(photon_probe_completion, int, int *, int *, photon_cid *, int *, void (*)(photon_cid), int);

TAKES(photon_collective_comm_create, void *, int, int, photon_coll_comm *);
TAKES(photon_collective_init_new_comm, void *, int, int, photon_coll, photon_cid, photon_rid *,
      int);
TAKES(photon_collective_init, photon_coll, photon_cid, photon_rid *, int);
TAKES(photon_collective_join, photon_rid, void *, void *, int, photon_datatype, void *);
TAKES(photon_collective_init_on, photon_coll_comm, photon_coll, photon_cid, photon_rid *, int);
TAKES(photon_collective_join_typed, photon_rid, void *, void *, int, int, photon_datatype,
      photon_datatype, int, photon_coll_op);

TAKES(photon_atomic, int, photonBuffer, photonBuffer, photon_datatype, photon_atomic_op, photon_rid,
      photon_rid, int);

TAKES(photon_send, photonAddr, void *, uint64_t, int, photon_rid *);
TAKES(photon_recv, photon_rid, void *, uint64_t, int);
TAKES(photon_probe, photonAddr, int *, photonStatus);
TAKES(photon_register_addr, photonAddr, int);
TAKES(photon_unregister_addr, photonAddr, int);

TAKES(photon_test, photon_rid, int *, int *, photonStatus);
TAKES(photon_wait, photon_rid);
TAKES(photon_wait_any, int *, photon_rid *);
TAKES(photon_wait_any_ledger, int *, photon_rid *);
TAKES(photon_probe_ledger, int, int *, int, photonStatus);

TAKES(photon_get_dev_name, char **);
TAKES(photon_get_dev_addr, int, photonAddr);

TAKES(photon_io_init, char *, int, void *, int);
TAKES(photon_io_finalize, void);
RETURNS(void, photon_io_print_info, void *);

RETURNS(const char *, photon_last_error, void);
TAKES(photon_peer_transport, int, const char **);
TAKES(photon_peer_transport_reason, int, const char **);
TAKES(photon_peer_status, int);
TAKES(photon_peer_counters, int, struct photon_counters_t *);
TAKES(photon_flush, int);
TAKES(photon_post_flush, int, photon_rid *);
TAKES(photon_wait_completion, int, int *, int *, photon_cid *, int *, void (*)(photon_cid), int,
      int);
TAKES(photon_fetch_add, int, photonBuffer, uint64_t, uint64_t *, photon_rid *);
TAKES(photon_compare_swap, int, photonBuffer, uint64_t, uint64_t, uint64_t *, photon_rid *);
TAKES(photon_put_pieces, int, photonBuffer, photonBuffer, const struct photon_piece_t *, uint64_t,
      photon_cid, photon_cid, int);
TAKES(photon_put_strided, int, photonBuffer, photonBuffer, uint64_t, const struct photon_stride_t *,
      int, photon_cid, photon_cid, int);
TAKES(photon_get_pieces, int, photonBuffer, photonBuffer, const struct photon_piece_t *, uint64_t,
      photon_cid, photon_cid, int);
TAKES(photon_get_strided, int, photonBuffer, photonBuffer, uint64_t, const struct photon_stride_t *,
      int, photon_cid, photon_cid, int);
TAKES(photon_atomic_update, int, photonBuffer, uint64_t, photon_datatype, photon_atomic_op,
      uint64_t);
TAKES(photon_atomic_fetch, int, photonBuffer, uint64_t, photon_datatype, photon_atomic_op, uint64_t,
      void *, photon_rid *);
TAKES(photon_atomic_compare_swap, int, photonBuffer, uint64_t, photon_datatype, uint64_t, uint64_t,
      void *, photon_rid *);
TAKES(photon_wait_until, const void *, photon_datatype, photon_comparison, uint64_t, int);
TAKES(photon_completion_fd, int *);
TAKES(photon_job_rank, void);
TAKES(photon_job_size, void);
TAKES(photon_barrier, void);
TAKES(photon_pool_alloc_all, uint64_t, struct photon_buffer_t *);
TAKES(photon_pool_alloc, uint64_t, photonBuffer);
TAKES(photon_pool_free, photonBuffer);
TAKES(photon_pool_stats, struct photon_pool_stats_t *);

TAKES(photon_listen, const char *, uint16_t, const struct photon_endpoint_options_t *,
      photonListener *);
TAKES(photon_listener_port, photonListener, uint16_t *);
TAKES(photon_accept, photonListener, int, photonEndpoint *);
TAKES(photon_listener_close, photonListener);
TAKES(photon_connect, const char *, uint16_t, const struct photon_endpoint_options_t *, int,
      photonEndpoint *);
TAKES(photon_endpoint_transport, photonEndpoint, const char **);
TAKES(photon_endpoint_counters, photonEndpoint, struct photon_counters_t *);
TAKES(photon_endpoint_max_message_size, photonEndpoint, uint64_t *);
TAKES(photon_endpoint_send, photonEndpoint, const void *, uint64_t, int);
TAKES(photon_endpoint_recv, photonEndpoint, void *, uint64_t, uint64_t *, int);
TAKES(photon_endpoint_wait_disconnect, photonEndpoint, int);
TAKES(photon_endpoint_close, photonEndpoint);
TAKES(photon_window_register, photonEndpoint, void *, uint32_t, int, struct photon_window_t *);
TAKES(photon_window_deregister, photonEndpoint, const struct photon_window_t *);
TAKES(photon_window_write, photonEndpoint, const void *, uint32_t, const struct photon_window_t *,
      uint32_t);
TAKES(photon_window_read, photonEndpoint, void *, uint32_t, const struct photon_window_t *,
      uint32_t);
TAKES(photon_listener_fd, photonListener, int *);
TAKES(photon_endpoint_fd, photonEndpoint, int, int *);
TAKES(photon_window_register64, photonEndpoint, void *, uint64_t, int, struct photon_window_t *);
TAKES(photon_region_register, void *, uint64_t, int, photonRegion *);
TAKES(photon_region_deregister, photonRegion);
TAKES(photon_window_lend, photonEndpoint, photonRegion, uint64_t, uint64_t, int,
      struct photon_window_t *);
TAKES(photon_window_write_pieces, photonEndpoint, const void *, uint64_t,
      const struct photon_window_t *, const struct photon_piece_t *, uint64_t);
TAKES(photon_window_read_pieces, photonEndpoint, void *, uint64_t, const struct photon_window_t *,
      const struct photon_piece_t *, uint64_t);
TAKES(photon_window_post_write, photonEndpoint, const void *, uint64_t,
      const struct photon_window_t *, const struct photon_piece_t *, uint64_t, uint64_t *);
TAKES(photon_window_post_read, photonEndpoint, void *, uint64_t, const struct photon_window_t *,
      const struct photon_piece_t *, uint64_t, uint64_t *);
TAKES(photon_transfer_test, photonEndpoint, uint64_t, int *);
TAKES(photon_transfer_wait, photonEndpoint, uint64_t, int);
TAKES(photon_transfer_cancel, photonEndpoint, uint64_t);
TAKES(photon_window_encode, const struct photon_window_t *, int, void *);
TAKES(photon_window_decode, const void *, int, struct photon_window_t *);
