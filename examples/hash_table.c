// A hash table that is spread over all ranks, with a lock on each rank's part. Every rank counts
// the same keys in it. benches/openshmem/hash_table.c does it in OpenSHMEM.
//
//   cc hash_table.c $(pkg-config --cflags --libs photon) -o hash_table
//   photon-run -n 4 ./hash_table [ROUNDS]
#include <photon_ext.h>
#include <stdlib.h>

#include "workload.h"

// A call that fails prints why.
#define TRY(call) ((call) == PHOTON_OK ? (void)0 : exit(EXIT_FAILURE))

// A part is SLOTS entries, each a key and then a count, and after those its lock.
enum { ENTRY = sizeof(struct entry), COUNT = sizeof(uint64_t), LOCK = SLOTS * ENTRY };

// Atomics to one rank take effect in order, so the lock is released only after the writes.
static void count(uint64_t key, int to, photonBuffer part) {
  uint64_t at, slot = key, n = 1;
  while (n) TRY(photon_atomic_compare_swap(to, part, LOCK, PHOTON_UINT64, 0, 1, &n, NULL));
  do {
    at = slot++ % SLOTS * ENTRY;
    TRY(photon_atomic_fetch(to, part, at, PHOTON_UINT64, PHOTON_ATOMIC_OR, 0, &n, NULL));
  } while (n && n != key);
  TRY(photon_atomic_fetch(to, part, at + COUNT, PHOTON_UINT64, PHOTON_ATOMIC_OR, 0, &n, NULL));
  TRY(photon_atomic_update(to, part, at, PHOTON_UINT64, PHOTON_ATOMIC_SWAP, key));
  TRY(photon_atomic_update(to, part, at + COUNT, PHOTON_UINT64, PHOTON_ATOMIC_SWAP, n + 1));
  TRY(photon_atomic_update(to, part, LOCK, PHOTON_UINT64, PHOTON_ATOMIC_SWAP, 0));
}

int main(int argc, char **argv) {
  const long rounds = argc > 1 ? atol(argv[1]) : 1;
  TRY(photon_init(NULL));
  const int rank = photon_job_rank(), size = photon_job_size();
  struct photon_buffer_t *parts = (struct photon_buffer_t *)calloc(size, sizeof *parts);
  TRY(photon_pool_alloc_all(LOCK + sizeof(uint64_t), parts));

  const double start = seconds();
  for (long i = 0; i < rounds * KEYS * size; i++) {
    const uint64_t key = key_of(rank, size, i);
    count(key, owner_of(key, size), &parts[owner_of(key, size)]);
  }
  TRY(photon_barrier());
  const int failed = check_counts((struct entry *)parts[rank].addr, rank, size, rounds, start);

  free(parts);
  return photon_finalize() || failed;
}
