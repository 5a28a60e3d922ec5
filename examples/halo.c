// Heat spreads over a plate whose rows are divided among the ranks. In each step a rank puts its
// edge rows into its neighbours' halos, and computes its inner rows while they travel. At the end
// rank 0 checks the result against a serial run, bit for bit.
//
//   cc halo.c $(pkg-config --cflags --libs photon) -o halo
//   photon-run -n 4 ./halo
#include <photon.h>
#include <photon_ext.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { COLUMNS = 256, ROWS_PER_RANK = 32, STEPS = 200 };

typedef double row[COLUMNS];

// Rows 0 and ROWS_PER_RANK + 1 are the halos. Even steps read one grid and odd steps the other. A
// neighbour is at most one step ahead, so it never overwrites a halo that is still being read.
typedef row grid[ROWS_PER_RANK + 2];

static int rank, size;
static grid *grids;
static struct photon_buffer_t *grids_of;  // Every rank's grids: their address and key.

static void fail(const char *what, const char *why) {
  fprintf(stderr, "halo: rank %d: %s: %s\n", rank, what, why);
  exit(EXIT_FAILURE);
}

#define TRY(call) ((call) == PHOTON_OK ? (void)0 : fail(#call, photon_last_error()))

static void *allocate(size_t count, size_t each) {
  void *memory = calloc(count, each);
  if (!memory) fail("calloc", "out of memory");
  return memory;
}

// Fills `count` rows, of which the first is row `first` of the plate.
static void heat(row *rows, int first, int count) {
  for (int i = 0; i < count; i++)
    for (int j = 1; j < COLUMNS - 1; j++) rows[i][j] = ((first + i) * 31 + j * 17) % 101;
}

static void relax(row *from, row *to, int first, int last) {
  for (int i = first; i <= last; i++)
    for (int j = 1; j < COLUMNS - 1; j++)
      to[i][j] = (from[i - 1][j] + from[i + 1][j] + from[i][j - 1] + from[i][j + 1]) / 4;
}

// PHOTON_COLL_GATHER to rank 0, or PHOTON_COLL_ALLGATHER. It is complete when the join returns.
static void gather(photon_coll kind, void *mine, void *all, int bytes) {
  photon_rid request;
  TRY(photon_collective_init(PHOTON_COMM_WORLD, kind, (photon_cid){.u64 = 0}, &request,
                             PHOTON_REQ_PWC_NO_LCE));
  TRY(photon_collective_join(request, mine, all, bytes, bytes, photon_byte, photon_byte, 0,
                             PHOTON_OP_NULL));
}

static int exists(int peer) { return peer >= 0 && peer < size; }

static void put_row(int peer, int step, int ours, int theirs) {
  if (!exists(peer)) return;
  struct photon_buffer_t from = grids_of[rank], to = grids_of[peer];
  from.addr += step % 2 * sizeof(grid) + ours * sizeof(row);
  to.addr += step % 2 * sizeof(grid) + theirs * sizeof(row);
  photon_cid id = {.u64 = step};
  TRY(photon_put_with_completion(peer, sizeof(row), &from, &to, id, id, PHOTON_REQ_NIL));
}

// Waits until our row has left (PHOTON_PROBE_EVQ) or the peer's has come (PHOTON_PROBE_LEDGER).
// It names the peer, because the other neighbour's row for the next step may be here already.
static void await_row(int peer, int step, int queue) {
  if (!exists(peer)) return;
  int found, source;
  photon_cid id;
  TRY(photon_wait_completion(peer, &found, NULL, &id, &source, NULL, queue, -1));
  if (id.u64 != (uint64_t)step) fail("check", "a row came out of turn");
}

static void take_step(int step) {
  row *from = grids[step % 2], *to = grids[(step + 1) % 2];
  put_row(rank - 1, step, 1, ROWS_PER_RANK + 1);
  put_row(rank + 1, step, ROWS_PER_RANK, 0);
  relax(from, to, 2, ROWS_PER_RANK - 1);

  for (int peer = rank - 1; peer <= rank + 1; peer += 2) {
    await_row(peer, step, PHOTON_PROBE_LEDGER);
    await_row(peer, step, PHOTON_PROBE_EVQ);
  }
  relax(from, to, 1, 1);
  relax(from, to, ROWS_PER_RANK, ROWS_PER_RANK);
}

static void check_against_serial_run(row *plate) {
  const int rows = size * ROWS_PER_RANK;
  row *serial[2] = {allocate(rows + 2, sizeof(row)), allocate(rows + 2, sizeof(row))};
  heat(serial[0] + 1, 0, rows);
  for (int step = 0; step < STEPS; step++) relax(serial[step % 2], serial[(step + 1) % 2], 1, rows);
  if (memcmp(plate, serial[STEPS % 2] + 1, rows * sizeof(row)) != 0)
    fail("check", "the plate differs from the serial run");
  printf("After %d steps on %d ranks, the plate equals the serial run.\n", STEPS, size);
  free(serial[0]);
  free(serial[1]);
}

int main(void) {
  struct photon_config_t config = {
      .meta_exch = PHOTON_EXCH_TCP,
      .cap = {-1, -1, -1, -1, -1, -1, -1, -1, -1, -1},  // The default for each limit.
  };
  TRY(photon_init(&config));
  rank = config.address;
  size = config.nproc;

  // The pool's memory is registered already, and ranks on one host reach it with a plain copy.
  struct photon_buffer_t memory;
  TRY(photon_pool_alloc(2 * sizeof(grid), &memory));
  grids = memset((void *)memory.addr, 0, 2 * sizeof(grid));
  heat(grids[0] + 1, rank * ROWS_PER_RANK, ROWS_PER_RANK);
  grids_of = allocate(size, sizeof *grids_of);
  gather(PHOTON_COLL_ALLGATHER, &memory, grids_of, sizeof memory);

  for (int step = 0; step < STEPS; step++) take_step(step);

  row *plate = rank == 0 ? allocate(size * ROWS_PER_RANK, sizeof(row)) : NULL;
  gather(PHOTON_COLL_GATHER, grids[STEPS % 2] + 1, plate, ROWS_PER_RANK * sizeof(row));
  if (rank == 0) check_against_serial_run(plate);

  free(plate);
  free(grids_of);
  TRY(photon_pool_free(&memory));
  TRY(photon_finalize());
  return EXIT_SUCCESS;
}
