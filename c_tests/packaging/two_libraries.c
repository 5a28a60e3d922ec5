// Uses libphoton.a and another Rust static library in one program.
#include <photon.h>

int other_library_catches_a_panic(void);

int main(void) {
  struct photon_config_t alone = {.meta_exch = PHOTON_EXCH_TCP};
  return !(photon_init(&alone) == PHOTON_OK && other_library_catches_a_panic() &&
           photon_finalize() == PHOTON_OK);
}
