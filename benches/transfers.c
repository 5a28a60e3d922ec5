// Gets and the rendezvous calls beside a put with completion, and beside MPI's send and receive.
// Start it with mpirun -n 2.
#define _POSIX_C_SOURCE 200809L
#include <mpi.h>
#include <string.h>

#include "rounds.h"

enum { LARGEST = 16 << 20, BYTES_PER_ROUND = 64 << 20, MOST_REPEATS = 5000, TAG = 1 };

static int rank, peer;
static size_t size;
static struct photon_buffer_t source, target, peer_source, peer_target;

static void *address(struct photon_buffer_t buffer) { return (void *)buffer.addr; }

static struct photon_buffer_t new_buffer(struct photon_buffer_t *peers) {
  void *bytes = aligned_alloc(4096, LARGEST);
  const struct photon_buffer_priv_t *key;
  if (!bytes) fail("aligned_alloc", "out of memory");
  TRY(photon_register_buffer(memset(bytes, 1, LARGEST), LARGEST));
  TRY(photon_get_buffer_private(bytes, LARGEST, &key));
  struct photon_buffer_t ours = {(uintptr_t)bytes, LARGEST, *key};
  MPI_Sendrecv(&ours, sizeof ours, MPI_BYTE, peer, TAG, peers, sizeof ours, MPI_BYTE, peer, TAG,
               MPI_COMM_WORLD, MPI_STATUS_IGNORE);
  return ours;
}

static void await_id(void) {
  int found = 0, from;
  photon_cid id;
  while (!found)
    TRY(photon_probe_completion(PHOTON_ANY_SOURCE, &found, NULL, &id, &from, NULL, PHOTON_PROBE_ANY));
}

// In each of these four, the bytes go from rank 0 to rank 1, and both learn of it.

static void put(void) {
  const photon_cid id = {.u64 = 1};
  if (rank == 0) TRY(photon_put_with_completion(peer, size, &source, &peer_target, id, id, 0));
  await_id();
}

static void get(void) {
  const photon_cid id = {.u64 = 1};
  if (rank == 1) TRY(photon_get_with_completion(peer, size, &target, &peer_source, id, id, 0));
  await_id();
}

static void await_transfer(photon_rid request) {
  int done = 0, type;
  struct photon_status_t status;
  while (!done) TRY(photon_test(request, &done, &type, &status));
}

static void into_offered_buffer(int sender) {
  photon_rid request;
  if (rank == sender) {
    TRY(photon_wait_recv_buffer_rdma(peer, size, TAG, &request));
    TRY(photon_post_os_put(request, peer, address(source), size, TAG, 0));
    await_transfer(request);
    TRY(photon_send_FIN(request, peer, 0));
  } else {
    TRY(photon_post_recv_buffer_rdma(peer, address(target), size, TAG, &request));
    TRY(photon_wait(request));
  }
}

static void out_of_offered_buffer(int sender) {
  photon_rid request;
  if (rank == sender) {
    TRY(photon_post_send_buffer_rdma(peer, address(source), size, TAG, &request));
    TRY(photon_wait(request));
  } else {
    TRY(photon_wait_send_buffer_rdma(peer, size, TAG, &request));
    TRY(photon_post_os_get(request, peer, address(target), size, TAG, 0));
    await_transfer(request);
    TRY(photon_send_FIN(request, peer, 0));
  }
}

static void rendezvous_put(void) { into_offered_buffer(0); }
static void rendezvous_get(void) { out_of_offered_buffer(0); }

static void our_round_trip(void) {
  for (int sender = 0; sender < 2; sender++) out_of_offered_buffer(sender);
}

static void receivers_first(void) {
  for (int sender = 0; sender < 2; sender++) into_offered_buffer(sender);
}

// As many as two of those need: the offer, the data and the FIN, each waited for.
static void six_messages(void) {
  const photon_cid id = {.u64 = 1};
  for (int message = 0; message < 6; message++) {
    if (rank != message % 2) await_id();
    else TRY(photon_put_with_completion(peer, size, &source, &peer_target, id, id, PHOTON_REQ_PWC_NO_LCE));
  }
}

static void their_round_trip(void) {
  for (int sender = 0; sender < 2; sender++) {
    if (rank == sender) MPI_Send(address(source), size, MPI_BYTE, peer, TAG, MPI_COMM_WORLD);
    else MPI_Recv(address(target), size, MPI_BYTE, peer, TAG, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
  }
}

static void compare(const char *name, void (*ours)(void), void (*rival)(void), double goal) {
  const int repeats = BYTES_PER_ROUND / size < MOST_REPEATS ? BYTES_PER_ROUND / size : MOST_REPEATS;
  const struct medians times = race(ours, rival, repeats);
  char row[64];
  snprintf(row, sizeof row, "%s, %zu", name, size);
  if (rank == 0) print_row(row, times, goal);
}

int main(int argc, char **argv) {
  MPI_Init(&argc, &argv);
  start_under_mpi(&rank, &(int){0});
  peer = 1 - rank;
  source = new_buffer(&peer_source);
  target = new_buffer(&peer_target);

  if (rank == 0) print_heading("Photon", "its put");
  for (size = 1 << 20; size <= LARGEST; size *= 16) {
    compare("get", get, put, 0.9);
    compare("rendezvous put", rendezvous_put, put, 0.9);
    compare("rendezvous get", rendezvous_get, put, 0.9);
  }
  if (rank == 0) print_heading("Photon", "MPI");
  const size_t sizes[] = {8, 1 << 10, 64 << 10, 1 << 20};
  for (size_t i = 0; i < sizeof sizes / sizeof *sizes; i++) {
    size = sizes[i];
    compare("round trip", our_round_trip, their_round_trip, size < 1 << 10 ? 0.9 : 1);
  }
  if (rank == 0) print_heading("Photon", "3 puts each");
  size = 8;
  compare("receiver first", receivers_first, six_messages, 1);
  TRY(photon_finalize());
  MPI_Finalize();
  return EXIT_SUCCESS;
}
