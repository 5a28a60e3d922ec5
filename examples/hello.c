// A first program: each rank writes its number into the next one's memory. Use photon-run -n 4.
#include <photon_ext.h>
#include <stdio.h>
#include <stdlib.h>
int main(void) {
  if (photon_init(NULL)) return 1;  // A call that fails prints why, and returns nonzero.
  const int rank = photon_job_rank(), size = photon_job_size(), next = (rank + 1) % size;
  struct photon_buffer_t *all = (struct photon_buffer_t *)calloc(size, sizeof *all);
  if (photon_pool_alloc_all(sizeof(int32_t), all)) return 1;  // all[r] describes rank r's word.
  if (photon_atomic_update(next, &all[next], 0, PHOTON_INT32, PHOTON_ATOMIC_SWAP, rank)) return 1;
  if (photon_barrier()) return 1;  // After this, every rank's write has landed.
  printf("Rank %d of %d has heard from rank %d.\n", rank, size, *(int32_t *)all[rank].addr);
  free(all);
  return photon_finalize();
}
