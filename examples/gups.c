// Random updates in the manner of the GUPS benchmark: each rank xors random numbers into random
// words of a table that is spread over all ranks. benches/openshmem/gups.c does it in OpenSHMEM.
//
//   cc gups.c $(pkg-config --cflags --libs photon) -o gups
//   photon-run -n 4 ./gups [UPDATES_PER_RANK]
#include <photon_ext.h>
#include <stdlib.h>

#include "workload.h"

int main(int argc, char **argv) {
  const long updates = argc > 1 ? atol(argv[1]) : 100000;
  if (photon_init(NULL)) return EXIT_FAILURE;  // A call that fails prints why, and returns nonzero.
  const int rank = photon_job_rank(), size = photon_job_size();
  struct photon_buffer_t *parts = (struct photon_buffer_t *)calloc(size, sizeof *parts);
  if (photon_pool_alloc_all(GUPS_WORDS * sizeof(uint64_t), parts)) return EXIT_FAILURE;
  fill_gups((uint64_t *)parts[rank].addr);
  if (photon_barrier()) return EXIT_FAILURE;

  const double start = seconds();
  for (long i = 0; i < updates; i++) {
    const uint64_t x = scramble(rank * updates + i), at = x % GUPS_WORDS * sizeof x;
    const int to = owner_of(x, size);
    if (photon_atomic_update(to, &parts[to], at, PHOTON_UINT64, PHOTON_ATOMIC_XOR, x)) abort();
  }
  if (photon_barrier()) return EXIT_FAILURE;
  const int failed = check_gups((uint64_t *)parts[rank].addr, rank, size, updates, start);

  free(parts);
  return photon_finalize() || failed;
}
