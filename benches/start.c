// Joins a job and leaves it, for the script start-up.
#include <photon.h>
#include <stdlib.h>

int main(void) {
  struct photon_config_t config = {.meta_exch = PHOTON_EXCH_PMI};
  return photon_init(&config) == PHOTON_OK && photon_finalize() == PHOTON_OK ? EXIT_SUCCESS : EXIT_FAILURE;
}
