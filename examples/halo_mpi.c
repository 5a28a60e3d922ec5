// halo.c with MPI's one-sided calls, for comparison: each face is an MPI_Put of a subarray type.
//
//   mpicc halo_mpi.c -o halo_mpi
//   mpirun -n 4 ./halo_mpi
#include <mpi.h>

#include "halo.h"

static MPI_Datatype layer_type(int face, int layer) {
  int sizes[3] = {SIDE, SIDE, SIDE}, counts[3] = {N, N, N}, starts[3] = {1, 1, 1};
  counts[face / 2] = 1;
  starts[face / 2] = layer;
  MPI_Datatype type;
  MPI_Type_create_subarray(3, sizes, counts, starts, MPI_ORDER_FORTRAN, MPI_DOUBLE, &type);
  MPI_Type_commit(&type);
  return type;
}

static MPI_Datatype faces[FACES], halos[FACES];

// The steps use the two grids in turn, so one fence both ends an exchange and begins the next.
static void exchange(MPI_Win window, grid *grids, int rank, int size, int step) {
  for (int face = 0; face < FACES; face++)
    MPI_Put(grids[step % 2], 1, faces[face], neighbour(rank, size, face), step % 2 * CELLS, 1,
            halos[face], window);
  MPI_Win_fence(0, window);
}

int main(void) {
  int rank, size;
  MPI_Init(NULL, NULL);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  for (int face = 0; face < FACES; face++) {
    faces[face] = layer_type(face, face_layer(face));
    halos[face] = layer_type(face, halo_layer(face));
  }
  grid *grids;
  MPI_Win window;
  MPI_Win_allocate(2 * sizeof(grid), sizeof(double), MPI_INFO_NULL, MPI_COMM_WORLD, &grids, &window);
  memset(grids, 0, 2 * sizeof(grid));
  heat(grids[0], rank);
  MPI_Win_fence(0, window);
  for (int step = 0; step < STEPS; step++) {
    exchange(window, grids, rank, size, step);
    relax(grids[step % 2], grids[(step + 1) % 2]);
  }
  const int failed = check_against_serial_run(grids[STEPS % 2], rank, size);
  MPI_Win_free(&window);
  return MPI_Finalize() || failed;
}
