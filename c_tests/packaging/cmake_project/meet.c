// Each rank adds 1 to a word of rank 0's, which then prints it.
#include <photon_ext.h>
#include <stdio.h>

int main(void) {
  if (photon_init(NULL) != PHOTON_OK) return 1;
  struct photon_buffer_t all[photon_job_size()];
  if (photon_pool_alloc_all(sizeof(uint32_t), all) != PHOTON_OK ||
      photon_atomic_update(0, &all[0], 0, PHOTON_UINT32, PHOTON_ATOMIC_SUM, 1) != PHOTON_OK ||
      photon_barrier() != PHOTON_OK)
    return 1;
  if (photon_job_rank() == 0) printf("%u ranks have met\n", *(uint32_t *)all[0].addr);
  return photon_finalize();
}
