// The pool's alloc and free beside malloc, register, unregister and free. Rank 0 measures, while
// the other ranks sleep in a barrier, connected to it.
#define _POSIX_C_SOURCE 200809L
#include "rounds.h"

enum { REPEATS = 20000, GOAL = 5 };

static uint64_t size;

static void use_pool(void) {
  struct photon_buffer_t chunk;
  TRY(photon_pool_alloc(size, &chunk));
  TRY(photon_pool_free(&chunk));
}

static void use_malloc(void) {
  void *memory = malloc(size);
  TRY(photon_register_buffer(memory, size));
  TRY(photon_unregister_buffer(memory, size));
  free(memory);
}

static void barrier(void) {
  photon_rid request;
  TRY(photon_collective_init(PHOTON_COLL_BARRIER, (photon_cid){.u64 = 0}, &request,
                             PHOTON_REQ_PWC_NO_LCE));
  TRY(photon_collective_join(request, NULL, NULL, 0, PHOTON_UINT8, NULL));
}

static void measure_each_class(void) {
  struct photon_pool_stats_t stats;
  TRY(photon_pool_stats(&stats));
  print_heading("pool", "register");
  for (size_t i = 0; i < sizeof stats.chunk_size / sizeof *stats.chunk_size; i++) {
    char name[32];
    size = stats.chunk_size[i];
    snprintf(name, sizeof name, "%d KiB", (int)(size >> 10));
    print_row(name, race(use_pool, use_malloc, REPEATS), GOAL);
  }
}

int main(void) {
  struct photon_config_t config = {
      .meta_exch = PHOTON_EXCH_TCP,
      .cap = {-1, -1, -1, -1, -1, -1, -1, -1, -1, -1},
  };
  TRY(photon_init(&config));
  barrier();
  if (config.address == 0) measure_each_class();
  barrier();
  TRY(photon_finalize());
  return EXIT_SUCCESS;
}
