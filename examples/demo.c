// Two ranks put data into each other's memory, check it, and report latency and bandwidth.
//
//   cc demo.c $(pkg-config --cflags --libs photon) -o demo
//   photon-run -n 2 ./demo
#define _POSIX_C_SOURCE 200809L
#include <photon.h>
#include <photon_ext.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

enum { ROUND_TRIPS = 20000, PASSES = 16, BLOCKS = 16, BLOCK_SIZE = 1 << 20 };
enum { WORDS = BLOCKS * BLOCK_SIZE / sizeof(uint64_t) };

static uint64_t outbox[WORDS], inbox[WORDS];
static struct photon_buffer_t peer_inbox;
static int rank, peer;

static void fail(const char *what, const char *why) {
  fprintf(stderr, "demo: rank %d: %s: %s\n", rank, what, why);
  exit(EXIT_FAILURE);
}

#define TRY(call) ((call) == PHOTON_OK ? (void)0 : fail(#call, photon_last_error()))

static void expect(uint64_t found, uint64_t wanted) {
  if (found != wanted) fail("check", "wrong data arrived");
}

static double seconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec + now.tv_nsec * 1e-9;
}

static void join_job(void) {
  TRY(photon_init(NULL));
  if (photon_job_size() != 2) fail("two ranks are needed", "start it with photon-run -n 2");
  rank = photon_job_rank();
  peer = 1 - rank;
}

// Offers our inbox to the peer, and learns the address and key of its own.
static void exchange_inboxes(void) {
  const int tag = 1;
  photon_rid ours, theirs;
  TRY(photon_post_recv_buffer_rdma(peer, inbox, sizeof inbox, tag, &ours));
  TRY(photon_wait_recv_buffer_rdma(peer, PHOTON_ANY_SIZE, tag, &theirs));
  TRY(photon_get_buffer_remote(theirs, &peer_inbox));
  TRY(photon_send_FIN(theirs, peer, PHOTON_REQ_COMPLETED));
  TRY(photon_wait(ours));
}

// Starts copying part of our outbox to the same part of the peer's inbox. Both ranks get `id` as a
// completion: we when that part may be reused, the peer when the data has arrived.
static void put(uint64_t offset, uint64_t size, uint64_t id) {
  struct photon_buffer_t from = {.addr = (uintptr_t)outbox + offset, .size = size};
  struct photon_buffer_t to = {peer_inbox.addr + offset, size, peer_inbox.priv};
  photon_cid cid = {.u64 = id};
  TRY(photon_put_with_completion(peer, size, &from, &to, cid, cid, PHOTON_REQ_NIL));
}

// Polls for the next id of one of our puts (PHOTON_PROBE_EVQ) or the peer's (PHOTON_PROBE_LEDGER).
static uint64_t next_completion(int kind) {
  int found = 0, source;
  photon_cid id;
  while (!found)
    TRY(photon_probe_completion(PHOTON_ANY_SOURCE, &found, NULL, &id, &source, NULL, kind));
  return id.u64;
}

static void send_word(uint64_t word) {
  outbox[0] = word;
  put(0, sizeof word, word);
  expect(next_completion(PHOTON_PROBE_EVQ), word);
}

static void receive_word(uint64_t word) {
  expect(next_completion(PHOTON_PROBE_LEDGER), word);
  expect(inbox[0], word);
}

// Returns the seconds that one word takes one way.
static double measure_latency(void) {
  const double start = seconds();
  for (uint64_t trip = 1; trip <= ROUND_TRIPS; trip++) {
    if (rank == 0) send_word(trip);
    receive_word(trip);
    if (rank == 1) send_word(trip);
  }
  return (seconds() - start) / (2 * ROUND_TRIPS);
}

static uint64_t pattern(uint64_t pass, uint64_t word) { return pass << 32 | word; }

// Returns the seconds until the peer has all of the outbox.
static double send_blocks(uint64_t pass) {
  for (uint64_t word = 0; word < WORDS; word++) outbox[word] = pattern(pass, word);
  receive_word(pass);  // The peer is done with its inbox.

  const double start = seconds();
  for (uint64_t block = 0; block < BLOCKS; block++) put(block * BLOCK_SIZE, BLOCK_SIZE, block);
  for (uint64_t block = 0; block < BLOCKS; block++) next_completion(PHOTON_PROBE_EVQ);
  return seconds() - start;
}

static void receive_blocks(uint64_t pass) {
  send_word(pass);
  for (uint64_t block = 0; block < BLOCKS; block++)
    expect(next_completion(PHOTON_PROBE_LEDGER), block);
  for (uint64_t word = 0; word < WORDS; word++) expect(inbox[word], pattern(pass, word));
}

// Returns bytes per second on rank 0, once rank 1 has checked them all.
static double measure_bandwidth(void) {
  if (rank == 1) {
    for (uint64_t pass = 1; pass <= PASSES; pass++) receive_blocks(pass);
    send_word(0);
    return 0;
  }
  double elapsed = 0;
  for (uint64_t pass = 1; pass <= PASSES; pass++) elapsed += send_blocks(pass);
  receive_word(0);
  return PASSES * sizeof outbox / elapsed;
}

int main(void) {
  join_job();
  TRY(photon_register_buffer(outbox, sizeof outbox));
  TRY(photon_register_buffer(inbox, sizeof inbox));
  exchange_inboxes();

  const char *transport;
  TRY(photon_peer_transport(peer, &transport));
  const double latency = measure_latency();
  const double bandwidth = measure_bandwidth();
  if (rank == 0) {
    printf("Two ranks over %s. All data arrived intact.\n", transport);
    printf("  latency    %7.2f us    (8-byte puts, one way)\n", latency * 1e6);
    printf("  bandwidth  %7.2f GB/s  (1 MiB puts)\n", bandwidth / 1e9);
  }

  TRY(photon_unregister_buffer(inbox, sizeof inbox));
  TRY(photon_unregister_buffer(outbox, sizeof outbox));
  TRY(photon_finalize());
  return EXIT_SUCCESS;
}
