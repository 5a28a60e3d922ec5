// What a target that makes no call costs, and what sharing a processor does. Start it with photon-run -n 2.
#define _GNU_SOURCE
#include <sched.h>

#include "rounds.h"

enum { FLOOD = 20000, ROUND_TRIPS = 500 };

static int rank;
static cpu_set_t every_processor;
static struct photon_buffer_t own, peer;
static uint64_t word;

static void pin_to(int nth) {
  cpu_set_t only;
  CPU_ZERO(&only);
  for (int cpu = 0, seen = 0; cpu < CPU_SETSIZE; cpu++)
    if (CPU_ISSET(cpu, &every_processor) && seen++ == nth) CPU_SET(cpu, &only);
  if (sched_setaffinity(0, sizeof only, &only)) fail("sched_setaffinity", "two processors are needed");
}

static void collective(photon_coll kind, void *in, void *out, int bytes) {
  photon_rid request;
  TRY(photon_collective_init(kind, (photon_cid){0}, &request, PHOTON_REQ_PWC_NO_LCE));
  TRY(photon_collective_join(request, in, out, bytes, PHOTON_UINT8, NULL));
}

static void start(const char *transport, int shares_a_processor) {
  struct photon_config_t config = {.meta_exch = PHOTON_EXCH_TCP, .cap = {-1, -1, -1, -1, -1, -1, -1, -1, -1, -1}};
  const struct photon_buffer_priv_t *key;
  struct photon_buffer_t both[2];
  setenv("PHOTON_TRANSPORT", transport, 1);
  pin_to(shares_a_processor ? 0 : rank);
  TRY(photon_init(&config));
  TRY(photon_register_buffer(&word, sizeof word));
  TRY(photon_get_buffer_private(&word, sizeof word, &key));
  own = (struct photon_buffer_t){(uintptr_t)&word, sizeof word, *key};
  collective(PHOTON_COLL_ALLGATHER, &own, both, sizeof own);
  peer = both[!rank];
}

static double median_time(void (*step)(void), int repeats) {
  double times[ROUNDS];
  for (int round = 0; round < ROUNDS; round++) times[round] = time_each(step, repeats);
  return median(times);
}

static void flood(void) {
  for (int i = 0; i < FLOOD; i++)
    TRY(photon_put_with_completion(1, sizeof word, &own, &peer, (photon_cid){0}, (photon_cid){0},
                                   PHOTON_REQ_PWC_NO_LCE | PHOTON_REQ_PWC_NO_RCE));
  TRY(photon_flush(1));
}

static double flood_over(const char *transport) {
  start(transport, 0);
  // Rank 1 sleeps until the last put shows, and its library's thread does the work.
  double each = 0;
  if (rank == 0) {
    each = median_time(flood, 1) / FLOOD;
    word = 1, flood(), word = 0;
  }
  while (rank == 1 && !__atomic_load_n(&word, __ATOMIC_ACQUIRE)) nanosleep(&(struct timespec){.tv_nsec = 10000000}, NULL);
  collective(PHOTON_COLL_BARRIER, NULL, NULL, 0);
  word = 0;
  TRY(photon_finalize());
  return each;
}

static void round_trip(void) {
  for (int sender = 0; sender < 2; sender++) {
    int found = rank == sender, from;
    photon_cid id = {0};
    if (found) TRY(photon_put_with_completion(!rank, sizeof word, &own, &peer, id, id, PHOTON_REQ_PWC_NO_LCE));
    while (!found) TRY(photon_probe_completion(PHOTON_ANY_SOURCE, &found, NULL, &id, &from, NULL, PHOTON_PROBE_LEDGER));
  }
}

static double round_trip_on_one_processor(int from_the_start) {
  start("shm", from_the_start);
  pin_to(0);
  const double each = median_time(round_trip, ROUND_TRIPS);
  TRY(photon_finalize());
  return each;
}

int main(void) {
  const char *given = getenv("PHOTON_RANK");
  if (!given || sched_getaffinity(0, sizeof every_processor, &every_processor)) fail("neighbours", "start it with photon-run -n 2");
  rank = atoi(given);
  struct medians floods, trips;
  floods.ours = flood_over("shm"), floods.theirs = flood_over("tcp");
  trips.ours = round_trip_on_one_processor(0), trips.theirs = round_trip_on_one_processor(1);
  if (rank == 0) {
    print_heading("shm", "tcp");
    print_row("put to an idle target", floods, 1);
    print_heading("after init", "from start");
    print_row("round trip, one processor", trips, 0.33);
  }
  return EXIT_SUCCESS;
}
