// Photon's barrier and 8-byte allreduce beside MPI's, in one job. Photon's times include its init.
#define _POSIX_C_SOURCE 200809L
#include <mpi.h>

#include "rounds.h"

enum { REPEATS = 20000 };

static int rank, size;

static void collective(photon_coll kind, double *in, double *out, int count) {
  photon_coll_op sum = PHOTON_COLL_OP_SUM;
  photon_rid request;
  TRY(photon_collective_init(kind, (photon_cid){.u64 = 0}, &request, PHOTON_REQ_PWC_NO_LCE));
  TRY(photon_collective_join(request, in, out, count, PHOTON_DOUBLE, &sum));
}

static void our_barrier(void) { collective(PHOTON_COLL_BARRIER, NULL, NULL, 0); }
static void their_barrier(void) { MPI_Barrier(MPI_COMM_WORLD); }

static void our_allreduce(void) {
  double one = 1, sum = 0;
  collective(PHOTON_COLL_ALLREDUCE, &one, &sum, 1);
  if (sum != size) fail("Photon", "the sum is wrong");
}

static void their_allreduce(void) {
  double one = 1, sum = 0;
  MPI_Allreduce(&one, &sum, 1, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
  if (sum != size) fail("MPI", "the sum is wrong");
}

int main(int argc, char **argv) {
  MPI_Init(&argc, &argv);
  start_under_mpi(&rank, &size);

  const struct medians barrier = race(our_barrier, their_barrier, REPEATS);
  const struct medians allreduce = race(our_allreduce, their_allreduce, REPEATS);
  if (rank == 0) {
    print_heading("Photon", "MPI");
    print_row("barrier", barrier, 1);
    print_row("allreduce, 8 bytes", allreduce, 1);
  }
  TRY(photon_finalize());
  MPI_Finalize();
  return EXIT_SUCCESS;
}
