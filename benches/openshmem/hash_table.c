// examples/hash_table.c in OpenSHMEM.
#include <shmem.h>
#include <stdlib.h>

#include "../../examples/workload.h"

// Clearing a lock completes the writes before it.
static void count(uint64_t key, int to, struct entry *part, long *lock) {
  uint64_t slot = key, found;
  struct entry *at;
  shmem_set_lock(lock);
  do {
    at = &part[slot++ % SLOTS];
    found = shmem_uint64_g(&at->key, to);
  } while (found && found != key);
  const uint64_t n = shmem_uint64_g(&at->count, to);
  shmem_uint64_p(&at->key, key, to);
  shmem_uint64_p(&at->count, n + 1, to);
  shmem_clear_lock(lock);
}

int main(int argc, char **argv) {
  const long rounds = argc > 1 ? atol(argv[1]) : 1;
  shmem_init();
  const int rank = shmem_my_pe(), size = shmem_n_pes();
  struct entry *part = shmem_calloc(SLOTS, sizeof *part);
  long *locks = shmem_calloc(size, sizeof *locks);
  if (!part || !locks) shmem_global_exit(EXIT_FAILURE);
  shmem_barrier_all();  // Not counted: Open MPI 4.1 zeroes only after the barrier in shmem_calloc.

  const double start = seconds();
  for (long i = 0; i < rounds * KEYS * size; i++) {
    const uint64_t key = key_of(rank, size, i);
    count(key, owner_of(key, size), part, &locks[owner_of(key, size)]);
  }
  shmem_barrier_all();
  const int failed = check_counts(part, rank, size, rounds, start);

  shmem_free(locks);
  shmem_free(part);
  shmem_finalize();
  return failed;
}
