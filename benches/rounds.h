// Times two rivals in alternating rounds, so that a change in the machine's load hits both alike.
#ifndef BENCHES_ROUNDS_H
#define BENCHES_ROUNDS_H

#include <photon_ext.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

enum { ROUNDS = 31 };

static void fail(const char *what, const char *why) {
  fprintf(stderr, "%s: %s\n", what, why);
  exit(EXIT_FAILURE);
}

#define TRY(call) ((call) == PHOTON_OK ? (void)0 : fail(#call, photon_last_error()))

static double nanoseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1e9 + now.tv_nsec;
}

// The untimed start brings the ranks into step and warms the caches.
static double time_each(void (*step)(void), int repeats) {
  for (int i = 0; i < repeats / 10; i++) step();
  const double start = nanoseconds();
  for (int i = 0; i < repeats; i++) step();
  return (nanoseconds() - start) / repeats;
}

static int ascending(const void *a, const void *b) {
  return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static double median(double times[ROUNDS]) {
  qsort(times, ROUNDS, sizeof *times, ascending);
  return times[ROUNDS / 2];
}

// Nanoseconds for one step.
struct medians {
  double ours, theirs;
};

static inline struct medians race(void (*ours)(void), void (*theirs)(void), int repeats) {
  double our_times[ROUNDS], their_times[ROUNDS];
  for (int round = 0; round < ROUNDS; round++) {
    our_times[round] = time_each(ours, repeats);
    their_times[round] = time_each(theirs, repeats);
  }
  return (struct medians){median(our_times), median(their_times)};
}

static inline void print_heading(const char *ours, const char *theirs) {
  printf("%-26s %12s %12s %10s   (nanoseconds, medians of %d rounds)\n", "", ours, theirs, "speed", ROUNDS);
}

// A goal of 0 is none.
static inline void print_row(const char *name, struct medians times, double goal) {
  const double ratio = times.theirs / times.ours;
  printf("%-26s %12.1f %12.1f %9.2fx", name, times.ours, times.theirs, ratio);
  if (goal > 0) printf("   %s %gx", ratio >= goal ? "meets" : "MISSES", goal);
  putchar('\n');
}

static inline void start_under_mpi(int *rank, int *size) {
  struct photon_config_t config = {
      .meta_exch = PHOTON_EXCH_MPI,
      .cap = {-1, -1, -1, -1, -1, -1, -1, -1, -1, -1},
  };
  TRY(photon_init(&config));
  *rank = config.address;
  *size = config.nproc;
}

#endif
