// examples/gups.c in OpenSHMEM.
#include <shmem.h>
#include <stdlib.h>

#include "../../examples/workload.h"

int main(int argc, char **argv) {
  const long updates = argc > 1 ? atol(argv[1]) : 100000;
  shmem_init();
  const int rank = shmem_my_pe(), size = shmem_n_pes();
  uint64_t *part = shmem_malloc(GUPS_WORDS * sizeof *part);
  if (!part) shmem_global_exit(EXIT_FAILURE);
  fill_gups(part);
  shmem_barrier_all();

  const double start = seconds();
  for (long i = 0; i < updates; i++) {
    const uint64_t x = scramble(rank * updates + i);
    shmem_uint64_atomic_xor(&part[x % GUPS_WORDS], x, owner_of(x, size));
  }
  shmem_barrier_all();
  const int failed = check_gups(part, rank, size, updates, start);

  shmem_free(part);
  shmem_finalize();
  return failed;
}
