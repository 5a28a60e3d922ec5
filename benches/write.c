// What ib_write_lat and ib_write_bw measure, through Photon. Start it with photon-run -n 2.
//
//   write latency SIZE COUNT      prints the median one-way time of a put, in microseconds
//   write bandwidth SIZE COUNT    prints the rate of a stream of puts, in MiB/s
//   write gets SIZE COUNT         the same for a stream of gets
//   write told-gets SIZE COUNT    the same for gets that each give their target an id
//
// Unlike perftest's bare writes, every put also gives its target a completion id.
#define _POSIX_C_SOURCE 200809L
#include <err.h>
#include <photon.h>
#include <photon_ext.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

// The depth of perftest's send queue.
enum { WINDOW = 128, WARM_UP = 10 };

static struct photon_buffer_t source, peer_target;
static int rank, peer;

#define TRY(call) ((call) == PHOTON_OK ? (void)0 : errx(1, "%s: %s", #call, photon_last_error()))

static double seconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec + now.tv_nsec * 1e-9;
}

static void *allocate(size_t size) {
  void *bytes = calloc(1, size);
  if (!bytes) err(1, "calloc");
  return bytes;
}

static struct photon_buffer_t new_registered(size_t size) {
  void *bytes = allocate(size);
  const struct photon_buffer_priv_t *key;
  TRY(photon_register_buffer(bytes, size));
  TRY(photon_get_buffer_private(bytes, size, &key));
  return (struct photon_buffer_t){(uintptr_t)bytes, size, *key};
}

static void set_up(size_t size) {
  struct photon_config_t config = {
      .meta_exch = PHOTON_EXCH_TCP,
      .cap = {-1, -1, -1, -1, -1, -1, -1, -1, -1, -1},
  };
  TRY(photon_init(&config));
  if (config.nproc != 2) errx(1, "start it with photon-run -n 2");
  rank = config.address;
  peer = 1 - rank;

  photon_rid ours, theirs;
  source = new_registered(size);
  TRY(photon_post_recv_buffer_rdma(peer, (void *)new_registered(size).addr, size, 1, &ours));
  TRY(photon_wait_recv_buffer_rdma(peer, size, 1, &theirs));
  TRY(photon_get_buffer_remote(theirs, &peer_target));
  TRY(photon_send_FIN(theirs, peer, PHOTON_REQ_COMPLETED));
  TRY(photon_wait(ours));
}

static void put(size_t size) {
  const photon_cid id = {.u64 = 1};
  TRY(photon_put_with_completion(peer, size, &source, &peer_target, id, id, PHOTON_REQ_NIL));
}

static void get_with(size_t size, int flags) {
  const photon_cid id = {.u64 = 1};
  TRY(photon_get_with_completion(peer, size, &source, &peer_target, id, id, flags));
}

static void get(size_t size) { get_with(size, PHOTON_REQ_PWC_NO_RCE); }
static void told_get(size_t size) { get_with(size, PHOTON_REQ_NIL); }

static void await(int kind) {
  int found = 0, from;
  photon_cid id;
  while (!found) TRY(photon_probe_completion(PHOTON_ANY_SOURCE, &found, NULL, &id, &from, NULL, kind));
}

static void round_trip(size_t size) {
  if (rank == 1) await(PHOTON_PROBE_LEDGER);
  put(size);
  await(PHOTON_PROBE_EVQ);
  if (rank == 0) await(PHOTON_PROBE_LEDGER);
}

static int ascending(const void *one, const void *other) {
  const double a = *(const double *)one, b = *(const double *)other;
  return (a > b) - (a < b);
}

static double measure_latency(size_t size, int count) {
  double *times = allocate(count * sizeof *times);
  for (int i = 0; i < count; i++) {
    const double start = seconds();
    round_trip(size);
    times[i] = seconds() - start;
  }
  qsort(times, count, sizeof *times, ascending);
  const double median = times[count / 2];
  free(times);
  return median / 2 * 1e6;
}

// The clock stops at the target's answer, since a short put completes locally before it lands.
static double measure_bandwidth(void (*post)(size_t), size_t size, int count) {
  const double start = seconds();
  if (rank == 0) {
    for (int i = 0; i < count + WINDOW; i++) {
      if (i >= WINDOW) await(PHOTON_PROBE_EVQ);
      if (i < count) post(size);
    }
    if (post == get) put(0), await(PHOTON_PROBE_EVQ);
    await(PHOTON_PROBE_LEDGER);
  } else {
    for (int i = 0; i < (post == get ? 1 : count); i++) await(PHOTON_PROBE_LEDGER);
    put(0);
    await(PHOTON_PROBE_EVQ);
  }
  return (double)size * count / (1 << 20) / (seconds() - start);
}

int main(int argc, char **argv) {
  if (argc != 4 || atoi(argv[2]) < 1 || atoi(argv[3]) < 1)
    errx(2, "usage: write latency|bandwidth|gets|told-gets SIZE COUNT");
  const int size = atoi(argv[2]), count = atoi(argv[3]);
  set_up(size);
  for (int i = 0; i < WARM_UP; i++) round_trip(size);
  void (*post)(size_t) = !strcmp(argv[1], "gets") ? get : !strcmp(argv[1], "told-gets") ? told_get : put;
  const double result = strcmp(argv[1], "latency") == 0 ? measure_latency(size, count)
                                                        : measure_bandwidth(post, size, count);
  if (rank == 0) printf("%f\n", result);
  TRY(photon_finalize());
}
