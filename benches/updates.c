// Random updates of a peer's table, and a get followed by a compare-and-swap, beside the same on one of MPI's
// shared windows. Start it with mpirun -n 2. Rank 0 works, while rank 1 polls or waits.
#define _POSIX_C_SOURCE 200809L
#include <mpi.h>
#include <string.h>

#include "rounds.h"

enum { WORDS = 1 << 22, BATCH = 1024, STOP = 1 };

static struct photon_buffer_t scratch, table;
static MPI_Win window;
static uint64_t word, state = 1;

static uint64_t random_index(void) {
  state = state * 6364136223846793005u + 1442695040888963407u;
  return (state >> 32) % WORDS;
}

static struct photon_buffer_t random_word(void) {
  return (struct photon_buffer_t){table.addr + random_index() * sizeof word, sizeof word, table.priv};
}

static photon_cid probe(int queue, int *found) {
  int from;
  photon_cid id;
  TRY(photon_probe_completion(PHOTON_ANY_SOURCE, found, NULL, &id, &from, NULL, queue));
  return id;
}

static void await_local_id(void) {
  for (int found = 0; !found;) probe(PHOTON_PROBE_EVQ, &found);
}

static void our_updates(void) {
  for (int i = 0; i < BATCH; i++)
    TRY(photon_atomic_update(1, &table, random_index() * sizeof word, PHOTON_UINT64, PHOTON_ATOMIC_SUM, word));
  TRY(photon_flush(1));
}

static void their_updates(void) {
  for (int i = 0; i < BATCH; i++) MPI_Accumulate(&word, 1, MPI_UINT64_T, 1, random_index(), 1, MPI_UINT64_T, MPI_SUM, window);
  MPI_Win_flush(1, window);
}

static void our_puts(void) {
  for (int i = 0; i < BATCH; i++) {
    struct photon_buffer_t target = random_word();
    TRY(photon_put_with_completion(1, sizeof word, &scratch, &target, (photon_cid){0}, (photon_cid){0}, PHOTON_REQ_PWC_NO_LCE));
  }
  TRY(photon_flush(1));
}

static void our_swap(void) {
  struct photon_buffer_t target = random_word();
  uint64_t previous;
  TRY(photon_get_with_completion(1, sizeof word, &scratch, &target, (photon_cid){0}, (photon_cid){0}, PHOTON_REQ_PWC_NO_RCE));
  await_local_id();
  TRY(photon_atomic_compare_swap(1, &target, 0, PHOTON_UINT64, word, word + 1, &previous, NULL));
}

static void their_swap(void) {
  const MPI_Aint index = random_index();
  MPI_Get(&word, 1, MPI_UINT64_T, 1, index, 1, MPI_UINT64_T, window);
  MPI_Win_flush(1, window);
  uint64_t desired = word + 1, previous;
  MPI_Compare_and_swap(&desired, &word, &previous, MPI_UINT64_T, 1, index, window);
  MPI_Win_flush(1, window);
}

static struct photon_buffer_t registered(void *bytes, size_t size) {
  const struct photon_buffer_priv_t *key;
  if (!bytes) fail("malloc", "out of memory");
  TRY(photon_register_buffer(bytes, size));
  TRY(photon_get_buffer_private(bytes, size, &key));
  return (struct photon_buffer_t){(uintptr_t)bytes, size, *key};
}

static void use_table_of_rank_1(struct photon_buffer_t own) {
  memset((void *)own.addr, 0, own.size);
  table = own;
  MPI_Bcast(&table, sizeof table, MPI_BYTE, 1, MPI_COMM_WORLD);
}

static struct medians per_update(struct medians batch) { return (struct medians){batch.ours / BATCH, batch.theirs / BATCH}; }

int main(int argc, char **argv) {
  int rank;
  uint64_t *shared;
  struct photon_buffer_t pooled;
  MPI_Init(&argc, &argv);
  start_under_mpi(&rank, &(int){0});
  scratch = registered(&word, sizeof word);
  MPI_Win_allocate_shared(WORDS * sizeof word, sizeof word, MPI_INFO_NULL, MPI_COMM_WORLD, &shared, &window);
  memset(shared, 0, WORDS * sizeof word);
  MPI_Win_lock_all(0, window);

  TRY(photon_pool_alloc(WORDS * sizeof word, &pooled));
  use_table_of_rank_1(pooled);
  if (rank == 0) {
    print_heading("Photon", "MPI");
    print_row("update, pool", per_update(race(our_updates, their_updates, 100)), 1);
    print_row("get and swap, pool", race(our_swap, their_swap, 50000), 1);
  }

  use_table_of_rank_1(registered(malloc(WORDS * sizeof word), WORDS * sizeof word));
  if (rank == 0) {
    print_heading("update", "8-byte put");
    print_row("update, malloc", per_update(race(our_updates, our_puts, 100)), 0.5);
    TRY(photon_put_with_completion(1, 0, NULL, NULL, (photon_cid){0}, (photon_cid){.u64 = STOP}, PHOTON_REQ_PWC_NO_LCE));
  } else {
    for (int found = 0; probe(PHOTON_PROBE_LEDGER, &found).u64 != STOP || !found;) {}
  }
  MPI_Win_unlock_all(window);
  MPI_Win_free(&window);
  TRY(photon_finalize());
  MPI_Finalize();
  return EXIT_SUCCESS;
}
