// What a job's size costs: starting, a token round the ring, an empty probe, and memory.
//
//   GLIBC_TUNABLES=glibc.malloc.tcache_count=0 photon-run -n 256 scale
//
// Without that setting, what malloc has cached counts as in use.
#include <malloc.h>
#include <photon_ext.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { PEERS_USED = 16, BYTES = 4096, PUTS = 2000, PROBES = 2000000 };

static char memory[BYTES];

static void need(int result) {
  if (result != PHOTON_OK) exit(EXIT_FAILURE);
}

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + time.tv_nsec * 1e-9;
}

// Private and shared pages, but not those of code. Both ranks of a pair count what they share.
static long resident_kib(void) {
  FILE *status = fopen("/proc/self/status", "r");
  long total = 0, kib;
  for (char line[256]; status && fgets(line, sizeof line, status);)
    if (sscanf(line, "RssAnon: %ld", &kib) == 1 || sscanf(line, "RssShmem: %ld", &kib) == 1) total += kib;
  if (status) fclose(status);
  return total;
}

static void await_id(int queue) {
  int found, source;
  photon_cid id;
  need(photon_wait_completion(PHOTON_ANY_SOURCE, &found, NULL, &id, &source, NULL, queue, -1));
}

static void notify(int peer) {
  need(photon_put_with_completion(peer, 0, NULL, NULL, (photon_cid){0}, (photon_cid){0}, PHOTON_REQ_PWC_NO_LCE));
}

static void join(photon_coll kind, void *in, void *out, int bytes) {
  photon_rid request;
  need(photon_collective_init(kind, (photon_cid){0}, &request, PHOTON_REQ_PWC_NO_LCE));
  need(photon_collective_join(request, in, out, bytes, PHOTON_UINT8, NULL));
}

static double empty_probe_ns(void) {
  int found, source;
  photon_cid id;
  double start = now();
  for (int i = 0; i < PROBES; i++)
    need(photon_probe_completion(PHOTON_ANY_SOURCE, &found, NULL, &id, &source, NULL, PHOTON_PROBE_ANY));
  return (now() - start) * 1e9 / PROBES;
}

// Enough goes each way to touch every page of the pair's rings.
static void flood(int peer, struct photon_buffer_t *ours, struct photon_buffer_t *theirs) {
  for (int i = 0; i < PUTS; i++) {
    need(photon_put_with_completion(peer, i % 2 ? 8 : 128, ours, theirs, (photon_cid){0}, (photon_cid){0}, 0));
    await_id(PHOTON_PROBE_EVQ);
    await_id(PHOTON_PROBE_LEDGER);
  }
}

int main(void) {
  struct photon_config_t config = {.meta_exch = PHOTON_EXCH_TCP};
  memset(&config.cap, -1, sizeof config.cap);
  double start = now();
  long before = resident_kib();
  size_t heap = mallinfo2().uordblks;
  need(photon_init(&config));
  const int rank = config.address, size = config.nproc;
  long idle = resident_kib() - before;
  heap = mallinfo2().uordblks - heap;

  if (rank == 0) notify(1 % size);
  await_id(PHOTON_PROBE_LEDGER);
  if (rank != 0) notify((rank + 1) % size);
  double token = now() - start;

  const struct photon_buffer_priv_t *key;
  need(photon_register_buffer(memory, BYTES));
  need(photon_get_buffer_private(memory, BYTES, &key));
  struct photon_buffer_t ours = {(uintptr_t)memory, BYTES, *key}, *all = calloc(size, sizeof ours);
  const int peers = size - 1 < PEERS_USED ? size - 1 : PEERS_USED;
  // Every rank but the first is about to sleep.
  before = resident_kib();
  int ranks[PEERS_USED + 1];
  for (int i = 0; i <= peers; i++) ranks[i] = i;
  if (rank <= peers) {
    photon_rid request;
    need(photon_collective_init_new_comm(ranks, peers + 1, size, PHOTON_COLL_ALLGATHER, (photon_cid){0}, &request, PHOTON_REQ_PWC_NO_LCE));
    need(photon_collective_join(request, &ours, all, sizeof ours, PHOTON_UINT8, NULL));
    for (int peer = !rank; peer <= (rank ? 0 : peers); peer++) {
      if (rank) await_id(PHOTON_PROBE_LEDGER);
      else notify(peer);
      flood(peer, &ours, &all[peer]);
    }
  }
  if (rank == 0) {
    long each = peers ? (resident_kib() - before) / peers : 0;
    nanosleep(&(struct timespec){.tv_sec = 1}, NULL);
    printf("%d ranks: start and token %.2f s, empty probe %.1f ns; after init %ld KiB resident and %zu bytes of heap; %ld KiB for each peer in use\n",
           size, token, empty_probe_ns(), idle, heap, each);
  }
  join(PHOTON_COLL_BARRIER, NULL, NULL, 0);
  free(all);
  return photon_finalize();
}
