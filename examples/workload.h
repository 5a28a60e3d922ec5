// What gups.c and hash_table.c do besides communicating: making the work up, and checking it.
// Their versions in OpenSHMEM use it too.
#ifndef WORKLOAD_H
#define WORKLOAD_H

#include <stdint.h>
#include <stdio.h>
#include <time.h>

// The size of each rank's part of a table, and how many keys the hash table gets for each rank.
enum { GUPS_WORDS = 1 << 21, SLOTS = 1024, KEYS = 500 };

// A slot of the hash table. It is free while its key is 0.
struct entry {
  uint64_t key, count;
};

static inline double seconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec + now.tv_nsec * 1e-9;
}

// Numbers that look random. No two values of `n` give the same, and none that is used gives 0.
static inline uint64_t scramble(uint64_t n) {
  n = (n + 1) * 0x9e3779b97f4a7c15;
  n = (n ^ n >> 32) * 0x9e3779b97f4a7c15;
  return n ^ n >> 32;
}

static inline int owner_of(uint64_t key, int size) { return (key >> 32) * size >> 32; }

// The key that `rank` counts in its step `i`. Each round of KEYS * size steps has every key once.
static inline uint64_t key_of(int rank, int size, long i) {
  return scramble((rank * KEYS + i) % (KEYS * size));
}

// Says how a run went, and returns whether it failed.
static inline int report(int rank, long wrong, double operations, double elapsed) {
  if (wrong)
    fprintf(stderr, "Rank %d has %ld wrong entries.\n", rank, wrong);
  else if (rank == 0)
    printf("%.3f million operations a second. Rank 0's part is right.\n",
           operations / elapsed / 1e6);
  return wrong != 0;
}

static inline void fill_gups(uint64_t *part) {
  for (uint64_t i = 0; i < GUPS_WORDS; i++) part[i] = i;
}

// Does every rank's updates of this `part` again, which must leave it as it was filled.
static inline int check_gups(uint64_t *part, int rank, int size, long updates, double start) {
  const double elapsed = seconds() - start;
  long wrong = 0;
  for (long i = 0; i < size * updates; i++)
    if (owner_of(scramble(i), size) == rank) part[scramble(i) % GUPS_WORDS] ^= scramble(i);
  for (uint64_t i = 0; i < GUPS_WORDS; i++) wrong += part[i] != i;
  return report(rank, wrong, (double)size * updates, elapsed);
}

// Each key that belongs in this `part` must have been counted by every rank in every round.
static inline int check_counts(const struct entry *part, int rank, int size, long rounds,
                               double start) {
  const double elapsed = seconds() - start;
  long wrong = 0;
  for (long i = 0; i < KEYS * size; i++) {
    uint64_t key = scramble(i), slot = key % SLOTS;
    while (part[slot].key && part[slot].key != key) slot = (slot + 1) % SLOTS;
    wrong += part[slot].count != (uint64_t)(owner_of(key, size) == rank ? rounds * size : 0);
  }
  return report(rank, wrong, (double)(rounds * KEYS * size * size), elapsed);
}

#endif
