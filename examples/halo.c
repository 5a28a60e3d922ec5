// A halo exchange in three dimensions. Each face of a rank's cube goes straight into its neighbour's
// halo, as one strided put. halo.h has the problem, and halo_mpi.c is the same program with MPI.
//
//   cc halo.c $(pkg-config --cflags --libs photon) -o halo
//   photon-run -n 4 ./halo
#include <photon_ext.h>

#include "halo.h"

// A neighbour is at most one step ahead, and so never writes to the grid that is being read. Its
// faces for the next step also show that ours have arrived, so the puts need no local id.
static void exchange(const struct photon_buffer_t *grids_of, int rank, int size, int step) {
  photon_cid id = {{0}, 0};
  for (int face = 0; face < FACES; face++) {
    const int peer = neighbour(rank, size, face), bytes = sizeof(double);
    const int cell = cell_pitch(face) * bytes, row = row_pitch(face) * bytes;
    const struct photon_stride_t strides[] = {{N, cell, cell}, {N, row, row}};
    struct photon_buffer_t from = grids_of[rank], to = grids_of[peer];
    from.addr += (step % 2 * CELLS + first_cell(face, face_layer(face))) * bytes;
    to.addr += (step % 2 * CELLS + first_cell(face, halo_layer(face))) * bytes;
    if (photon_put_strided(peer, &from, &to, bytes, strides, 2, id, id, PHOTON_REQ_PWC_NO_LCE)) abort();
  }
  // Each wait names its peer, because the other neighbour's next faces may be here already.
  for (int face = 0, found, source; face < FACES; face++)
    if (photon_wait_completion(neighbour(rank, size, face), &found, NULL, &id, &source, NULL,
                               PHOTON_PROBE_LEDGER, -1))
      abort();
}

int main(void) {
  if (photon_init(NULL)) return EXIT_FAILURE;  // A call that fails prints why, and returns nonzero.
  const int rank = photon_job_rank(), size = photon_job_size();
  struct photon_buffer_t *grids_of = (struct photon_buffer_t *)calloc(size, sizeof *grids_of);
  if (photon_pool_alloc_all(2 * sizeof(grid), grids_of)) return EXIT_FAILURE;
  grid *grids = (grid *)grids_of[rank].addr;
  heat(grids[0], rank);
  if (photon_barrier()) return EXIT_FAILURE;
  for (int step = 0; step < STEPS; step++) {
    exchange(grids_of, rank, size, step);
    relax(grids[step % 2], grids[(step + 1) % 2]);
  }
  const int failed = check_against_serial_run(grids[STEPS % 2], rank, size);
  free(grids_of);
  return photon_finalize() || failed;
}
