// The halo exchange of examples/halo.c, beside packing by hand and examples/halo_mpi.c. Two ranks.
//
// It includes the two examples, so the code that is timed is the code whose lines are counted.
#define main photon_main
#define exchange exchange_by_strides
#include "../examples/halo.c"
#undef main
#undef exchange
#define main mpi_main
#define exchange exchange_by_subarrays
#include "../examples/halo_mpi.c"
#undef main

#include "rounds.h"

enum { RIVALS = 3, MOST_EXCHANGES = 20, ROUND_MICROSECONDS = 4000 };

// For each parity of step, a packed face on its way out and one on its way in.
typedef double mailboxes[2][2][FACES][N * N];

static int rank, size, step;
static struct photon_buffer_t grids_of[2], mailboxes_of[2];
static grid *window_grids;
static MPI_Win window;

static void copy_layer(double *to, int to_cell, int to_row, const double *from, int from_cell,
                       int from_row) {
  for (int row = 0; row < N; row++, to += to_row, from += from_row) {
    if (to_cell == from_cell) memcpy(to, from, N * sizeof *to);
    else for (int cell = 0; cell < N; cell++) to[cell * to_cell] = from[cell * from_cell];
  }
}

static double *by_hand(void) {
  double *cube = ((grid *)grids_of[rank].addr)[step % 2];
  double(*boxes)[FACES][N * N] = (*(mailboxes *)mailboxes_of[rank].addr)[step % 2];
  for (int face = 0; face < FACES; face++) {
    copy_layer(boxes[0][face], 1, N, cube + first_cell(face, face_layer(face)), cell_pitch(face),
               row_pitch(face));
    struct photon_buffer_t from = mailboxes_of[rank], to = mailboxes_of[1 - rank];
    to.addr += (uintptr_t)boxes[1][face] - from.addr;
    from.addr = (uintptr_t)boxes[0][face];
    const photon_cid id = {.u64 = face};
    TRY(photon_put_with_completion(1 - rank, sizeof boxes[0][face], &from, &to, id, id,
                                   PHOTON_REQ_PWC_NO_LCE));
  }
  for (int face = 0, found, source; face < FACES; face++) {
    photon_cid id;
    TRY(photon_wait_completion(1 - rank, &found, NULL, &id, &source, NULL, PHOTON_PROBE_LEDGER, -1));
    copy_layer(cube + first_cell(face, halo_layer(face)), cell_pitch(face), row_pitch(face),
               boxes[1][face], 1, N);
  }
  return cube;
}

static double *by_strides(void) {
  exchange_by_strides(grids_of, rank, size, step);
  return ((grid *)grids_of[rank].addr)[step % 2];
}

static double *by_subarrays(void) {
  exchange_by_subarrays(window, window_grids, rank, size, step);
  return window_grids[step % 2];
}

// Each gives the grid whose halo it has filled.
static double *(*const WAYS[RIVALS])(void) = {by_strides, by_hand, by_subarrays};

// Checks every cell of the halo that one way fills.
static void check(int way, grid *grids) {
  heat(grids[0], rank);
  TRY(photon_barrier());
  MPI_Win_fence(0, window);
  step = 0;
  const double *cube = WAYS[way]();
  static grid theirs;
  heat(theirs, 1 - rank);
  for (int face = 0; face < FACES; face++)
    for (int i = 0; i < N * N; i++) {
      const int at = i / N * row_pitch(face) + i % N * cell_pitch(face);
      if (cube[first_cell(face, halo_layer(face)) + at] != theirs[first_cell(face, face_layer(face)) + at])
        fail("check", "a halo is wrong");
    }
  TRY(photon_barrier());
}

// The mean microseconds of an even `count` of exchanges. With a sweep before each, the caches are as
// a solver leaves them.
static double time_exchanges(int way, int with_sweeps, int count) {
  double total = 0;
  for (int i = -2; i < count; i++) {
    if (with_sweeps) MPI_Barrier(MPI_COMM_WORLD);
    step = i & 1;
    const double start = nanoseconds();
    double *cube = WAYS[way]();
    if (i >= 0) total += nanoseconds() - start;
    if (with_sweeps) relax(cube, cube + (step ? -CELLS : CELLS));
  }
  TRY(photon_barrier());
  MPI_Allreduce(MPI_IN_PLACE, &total, 1, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
  return total / size / count / 1e3;
}

static void compare(const char *memory) {
  for (int way = 0; way < RIVALS; way++)
    check(way, WAYS[way] == by_subarrays ? window_grids : (grid *)grids_of[rank].addr);
  for (int with_sweeps = 0; with_sweeps < 2; with_sweeps++) {
    double times[RIVALS][ROUNDS];
    for (int round = 0; round < ROUNDS; round++)
      for (int way = 0; way < RIVALS; way++) {
        const int is_slow = round == 0 || times[way][round - 1] * MOST_EXCHANGES > ROUND_MICROSECONDS;
        times[way][round] = time_exchanges(way, with_sweeps, is_slow ? 4 : MOST_EXCHANGES);
      }
    const double ours = median(times[0]), hand = median(times[1]), mpi = median(times[2]);
    const double ratio = (hand < mpi ? hand : mpi) / ours;
    if (rank == 0)
      printf("%-11s %-15s %9.1f %9.1f %9.1f %8.2fx   %s 1x\n", memory,
             with_sweeps ? "between sweeps" : "back to back", ours, hand, mpi, ratio,
             ratio >= 1 ? "meets" : "MISSES");
  }
}

// Gives every rank's buffer in `all`.
static void *register_all(size_t bytes, struct photon_buffer_t *all) {
  void *memory = calloc(1, bytes);
  const struct photon_buffer_priv_t *key;
  TRY(photon_register_buffer(memory, bytes));
  TRY(photon_get_buffer_private(memory, bytes, &key));
  struct photon_buffer_t ours = {.addr = (uintptr_t)memory, .size = bytes, .priv = *key};
  MPI_Allgather(&ours, sizeof ours, MPI_BYTE, all, sizeof ours, MPI_BYTE, MPI_COMM_WORLD);
  return memory;
}

int main(void) {
  MPI_Init(NULL, NULL);
  start_under_mpi(&rank, &size);
  if (size != 2) fail("halo", "it needs two ranks");
  for (int face = 0; face < FACES; face++) {
    faces[face] = layer_type(face, face_layer(face));
    halos[face] = layer_type(face, halo_layer(face));
  }
  const char *transport;
  TRY(photon_peer_transport(1 - rank, &transport));
  if (rank == 0)
    printf("Six faces over %-12s %9s %9s %9s %9s   (microseconds, medians of %d rounds)\n", transport,
           "strided", "by hand", "MPI_Put", "speed", ROUNDS);

  TRY(photon_pool_alloc_all(2 * sizeof(grid), grids_of));
  TRY(photon_pool_alloc_all(sizeof(mailboxes), mailboxes_of));
  MPI_Win_allocate(2 * sizeof(grid), sizeof(double), MPI_INFO_NULL, MPI_COMM_WORLD, &window_grids, &window);
  memset(window_grids, 0, 2 * sizeof(grid));
  compare("allocated");
  MPI_Win_free(&window);

  window_grids = register_all(2 * sizeof(grid), grids_of);
  register_all(sizeof(mailboxes), mailboxes_of);
  MPI_Win_create(window_grids, 2 * sizeof(grid), sizeof(double), MPI_INFO_NULL, MPI_COMM_WORLD, &window);
  compare("registered");
  MPI_Win_free(&window);

  TRY(photon_finalize());
  MPI_Finalize();
  return EXIT_SUCCESS;
}
