// An MPI program that uses only Photon 1.1. Each rank writes a message into the next rank's memory,
// first by rendezvous and then by a put with completion, and checks what it received.
//
//   mpicc mpi_ring.c $(pkg-config --cflags --libs photon) -o mpi_ring
//   mpirun -n 4 ./mpi_ring
#include <mpi.h>
#include <photon.h>
#include <stdio.h>
#include <stdlib.h>

enum { WORDS = 1 << 18, TAG = 13 };

static uint32_t outbox[WORDS], inbox[WORDS];
static int rank, size, next, previous;

static void require(int holds, const char *what) {
  if (holds) return;
  fprintf(stderr, "mpi_ring: rank %d: %s failed\n", rank, what);
  MPI_Abort(MPI_COMM_WORLD, EXIT_FAILURE);
}

#define TRY(call) require((call) == PHOTON_OK, #call)

static uint32_t pattern(int sender, int round, uint32_t word) {
  return (2u * sender + round) * WORDS + word;
}

static void fill_outbox(int round) {
  for (uint32_t word = 0; word < WORDS; word++) outbox[word] = pattern(rank, round, word);
}

static void check_inbox(int round) {
  for (uint32_t word = 0; word < WORDS; word++)
    require(inbox[word] == pattern(previous, round, word), "the check of the data");
}

static void test_until_done(photon_rid request) {
  struct photon_status_t status;
  for (int done = 0, type; !done;) TRY(photon_test(request, &done, &type, &status));
}

// The receiver offers its inbox, the sender writes to it, and FIN tells the receiver so.
// Returns the next rank's inbox, which stays usable for as long as it is registered.
static struct photon_buffer_t send_by_rendezvous(void) {
  photon_rid receive, send;
  struct photon_buffer_t next_inbox;
  TRY(photon_post_recv_buffer_rdma(previous, inbox, sizeof inbox, TAG, &receive));
  TRY(photon_wait_recv_buffer_rdma(next, PHOTON_ANY_SIZE, TAG, &send));
  TRY(photon_get_buffer_remote(send, &next_inbox));
  TRY(photon_post_os_put(send, next, outbox, sizeof outbox, TAG, 0));
  test_until_done(send);
  TRY(photon_send_FIN(send, next, PHOTON_REQ_NIL));
  test_until_done(receive);
  return next_inbox;
}

static uint64_t next_completion(int kind) {
  photon_cid id;
  for (int found = 0, source; !found;)
    TRY(photon_probe_completion(PHOTON_ANY_SOURCE, &found, NULL, &id, &source, NULL, kind));
  return id.u64;
}

// One call moves the data and tells both ends, with no handshake.
static void send_with_completion(struct photon_buffer_t next_inbox) {
  struct photon_buffer_t from = {.addr = (uintptr_t)outbox, .size = sizeof outbox};
  photon_cid id = {.u64 = (uint64_t)rank};
  TRY(photon_put_with_completion(next, sizeof outbox, &from, &next_inbox, id, id, PHOTON_REQ_NIL));
  require(next_completion(PHOTON_PROBE_EVQ) == (uint64_t)rank, "the check of the local id");
  require(next_completion(PHOTON_PROBE_LEDGER) == (uint64_t)previous, "the check of the remote id");
}

int main(int argc, char **argv) {
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  next = (rank + 1) % size;
  previous = (rank + size - 1) % size;

  struct photon_config_t config = {
      .address = rank,
      .nproc = size,
      .cap = {-1, -1, -1, -1, -1, -1, -1, -1, -1, -1},  // The default for each limit.
      .meta_exch = PHOTON_EXCH_MPI,
      .coll = PHOTON_COLL_IFACE_PWC,
  };
  TRY(photon_init(&config));
  TRY(photon_register_buffer(outbox, sizeof outbox));
  TRY(photon_register_buffer(inbox, sizeof inbox));

  fill_outbox(0);
  const struct photon_buffer_t next_inbox = send_by_rendezvous();
  check_inbox(0);
  MPI_Barrier(MPI_COMM_WORLD);  // No inbox may be overwritten before it has been checked.

  fill_outbox(1);
  send_with_completion(next_inbox);
  check_inbox(1);
  MPI_Barrier(MPI_COMM_WORLD);
  if (rank == 0) printf("All data went round a ring of %d ranks intact.\n", size);

  TRY(photon_unregister_buffer(inbox, sizeof inbox));
  TRY(photon_unregister_buffer(outbox, sizeof outbox));
  TRY(photon_finalize());
  MPI_Finalize();
  return EXIT_SUCCESS;
}
