// Runs each collective through Photon and through MPI on the same input, and compares the results.
#define HAVE_MPI
#include <float.h>
#include <math.h>
#include <photon_ext.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define LENGTH(array) (sizeof(array) / sizeof *(array))
#define NAMED(handle) #handle, handle

enum { LARGE_BYTES = 64 << 10, MILLIONS = 2000003 };

enum family { INTEGER = 1, REAL = 2, COMPLEX = 4, ANY = 7 };

struct type {
  const char *name;
  MPI_Datatype handle;
  enum family family;
  size_t size;
};

struct op {
  const char *name;
  MPI_Op handle;
  enum family families;
};

struct kind {
  const char *name;
  photon_coll code;
};

struct trial {
  MPI_Comm comm;
  struct kind kind;
  struct type type;
  struct op op;
  int count;
  bool in_place;
};

static const struct type TYPES[] = {
    {NAMED(MPI_DOUBLE), REAL, 8},
    {NAMED(MPI_INT8_T), INTEGER, 1},
    {NAMED(MPI_UINT8_T), INTEGER, 1},
    {NAMED(MPI_INT16_T), INTEGER, 2},
    {NAMED(MPI_UINT16_T), INTEGER, 2},
    {NAMED(MPI_INT32_T), INTEGER, 4},
    {NAMED(MPI_UINT32_T), INTEGER, 4},
    {NAMED(MPI_INT64_T), INTEGER, 8},
    {NAMED(MPI_UINT64_T), INTEGER, 8},
    {NAMED(MPI_FLOAT), REAL, 4},
    {NAMED(MPI_LONG_DOUBLE), REAL, sizeof(long double)},
    {NAMED(MPI_C_FLOAT_COMPLEX), COMPLEX, 8},
    {NAMED(MPI_C_DOUBLE_COMPLEX), COMPLEX, 16},
    {NAMED(MPI_C_LONG_DOUBLE_COMPLEX), COMPLEX, 2 * sizeof(long double)},
};

static const struct op OPS[] = {
    {NAMED(MPI_SUM), ANY},           {NAMED(MPI_PROD), ANY},
    {NAMED(MPI_MIN), INTEGER | REAL}, {NAMED(MPI_MAX), INTEGER | REAL},
    {NAMED(MPI_BAND), INTEGER},      {NAMED(MPI_BOR), INTEGER},
    {NAMED(MPI_BXOR), INTEGER},
};

static const struct kind KINDS[] = {
    {NAMED(PHOTON_COLL_REDUCE)},     {NAMED(PHOTON_COLL_ALLREDUCE)}, {NAMED(PHOTON_COLL_SCAN)},
    {NAMED(PHOTON_COLL_IALLREDUCE)}, {NAMED(PHOTON_COLL_ISCAN)},     {NAMED(PHOTON_COLL_BCAST)},
    {NAMED(PHOTON_COLL_GATHER)},     {NAMED(PHOTON_COLL_ALLGATHER)},
};

static struct trial trial;
static int world_rank, world_size, rank, size, root;
static uint64_t trials_run;

static void require(bool holds, const char *what) {
  if (holds) return;
  fprintf(stderr, "rank %d of %d: %s: %s of %d %s, %s, root %d%s. Last error: %s\n", rank, size,
          what, trial.kind.name, trial.count, trial.type.name, trial.op.name, root,
          trial.in_place ? ", in place" : "", photon_last_error());
  MPI_Abort(MPI_COMM_WORLD, EXIT_FAILURE);
}

#define TRY(call) require((call) == PHOTON_OK, #call " failed")

static bool is(photon_coll code) { return trial.kind.code == code; }
static bool gathers(void) { return is(PHOTON_COLL_GATHER) || is(PHOTON_COLL_ALLGATHER); }
static bool reduces(void) { return !gathers() && !is(PHOTON_COLL_BCAST); }
static bool scans(void) { return is(PHOTON_COLL_SCAN) || is(PHOTON_COLL_ISCAN); }
static bool has_one_receiver(void) { return is(PHOTON_COLL_REDUCE) || is(PHOTON_COLL_GATHER); }

// Floating-point data is handled as reals, of which a complex element has two.
static size_t real_size(void) { return trial.type.size / (trial.type.family == COMPLEX ? 2 : 1); }

static long double real_at(const void *data, size_t i) {
  if (real_size() == sizeof(float)) return ((const float *)data)[i];
  if (real_size() == sizeof(double)) return ((const double *)data)[i];
  return ((const long double *)data)[i];
}

static uint64_t next_random(uint64_t *state) {
  uint64_t bits = *state += UINT64_C(0x9e3779b97f4a7c15);
  bits = (bits ^ bits >> 31) * UINT64_C(0xbf58476d1ce4e5b9);
  return bits ^ bits >> 29;
}

// Integers are filled in whole words, for which there is room. Reals lie within 1/2 of 0 or, for a
// product, of 1.
static void fill(void *data, size_t bytes) {
  uint64_t state = trials_run << 32 | (uint64_t)world_rank << 24;
  if (trial.type.family == INTEGER) {
    for (size_t i = 0; i <= bytes / 8; i++) ((uint64_t *)data)[i] = next_random(&state);
    return;
  }
  for (size_t i = 0; i < bytes / real_size(); i++) {
    long double value = (int64_t)next_random(&state) * 0x1p-64L;
    if (trial.op.handle == MPI_PROD && (trial.type.family == REAL || i % 2 == 0)) value += 1;
    if (real_size() == sizeof(float)) ((float *)data)[i] = value;
    else if (real_size() == sizeof(double)) ((double *)data)[i] = value;
    else ((long double *)data)[i] = value;
  }
}

// What rounding in another order can change. It is 0 where nothing is rounded.
static long double tolerance(void) {
  const long double epsilon = real_size() == sizeof(float)    ? FLT_EPSILON
                              : real_size() == sizeof(double) ? DBL_EPSILON
                                                              : LDBL_EPSILON;
  if (trial.op.handle == MPI_SUM) return epsilon * (size - 1) * size / 2;
  if (trial.op.handle == MPI_PROD) return 4 * epsilon * (size - 1) * powl(1.6L, size);
  return 0;
}

static void compare(const void *ours, const void *theirs, size_t bytes) {
  if (memcmp(ours, theirs, bytes) == 0) return;
  require(trial.type.family != INTEGER && reduces(), "the results differ");
  const long double allowed = tolerance();
  for (size_t i = 0; i < bytes / real_size(); i++)
    require(fabsl(real_at(ours, i) - real_at(theirs, i)) <= allowed, "the results differ");
}

static void compare_with_other_ranks(const void *ours, void *scratch, size_t bytes) {
  memcpy(scratch, ours, bytes);
  MPI_Bcast(scratch, (int)bytes, MPI_BYTE, 0, trial.comm);
  // Only the first ten bytes of x87's long double mean anything.
  const size_t stride = real_size(), used = LDBL_MANT_DIG == 64 && stride > 8 ? 10 : stride;
  if (memcmp(ours, scratch, bytes) == 0) return;
  for (size_t at = 0; at < bytes; at += stride)
    require(memcmp((const char *)ours + at, (char *)scratch + at, used) == 0, "the ranks differ");
}

static void run_mpi(void *in, void *out) {
  const int n = trial.count;
  MPI_Datatype type = trial.type.handle;
  if (is(PHOTON_COLL_BCAST))
    MPI_Bcast(memcpy(out, in, n * trial.type.size), n, type, root, trial.comm);
  else if (is(PHOTON_COLL_GATHER)) MPI_Gather(in, n, type, out, n, type, root, trial.comm);
  else if (is(PHOTON_COLL_ALLGATHER)) MPI_Allgather(in, n, type, out, n, type, trial.comm);
  else if (is(PHOTON_COLL_REDUCE)) MPI_Reduce(in, out, n, type, trial.op.handle, root, trial.comm);
  else if (scans()) MPI_Scan(in, out, n, type, trial.op.handle, trial.comm);
  else MPI_Allreduce(in, out, n, type, trial.op.handle, trial.comm);
}

static void run_photon(void *in, void *out, bool receives) {
  const size_t bytes = trial.count * trial.type.size;
  if (is(PHOTON_COLL_BCAST)) {
    in = memcpy(out, in, bytes);
    out = NULL;
  } else if (trial.in_place && receives) {
    memcpy((char *)out + (gathers() ? rank * bytes : 0), in, bytes);
    in = MPI_IN_PLACE;
  }
  photon_rid request;
  photon_cid id = {.u64 = trials_run};
  int found, source;
  TRY(photon_collective_init(trial.comm, trial.kind.code, id, &request, 0));
  TRY(photon_collective_join(request, in, out, trial.count, trial.count, trial.type.handle,
                             trial.type.handle, root, trial.op.handle));
  TRY(photon_wait_completion(PHOTON_ANY_SOURCE, &found, NULL, &id, &source, NULL, PHOTON_PROBE_EVQ,
                             -1));
  require(found && id.u64 == trials_run, "the id is wrong");
}

static void run(struct trial next) {
  trial = next;
  MPI_Comm_rank(trial.comm, &rank);
  MPI_Comm_size(trial.comm, &size);
  root = ++trials_run / 3 % size;

  const bool receives = !has_one_receiver() || rank == root;
  const size_t in_bytes = trial.count * trial.type.size;
  const size_t out_bytes = !receives ? 0 : gathers() ? size * in_bytes : in_bytes;
  void *in = calloc(1, in_bytes + sizeof(uint64_t));
  void *ours = calloc(1, out_bytes + 1), *theirs = calloc(1, out_bytes + 1);
  require(in && ours && theirs, "out of memory");

  fill(in, in_bytes);
  run_photon(in, ours, receives);
  run_mpi(in, theirs);
  compare(ours, theirs, out_bytes);
  if (reduces() && !scans() && !has_one_receiver())
    compare_with_other_ranks(ours, theirs, out_bytes);
  free(in);
  free(ours);
  free(theirs);
}

// MPICH 4.0 compares unsigned integers as signed ones, so for those it is no reference.
static bool mpi_is_wrong(struct type type, struct op op) {
#if defined(MPICH_NUMVERSION) && MPICH_NUMVERSION < 40100000
  return strstr(type.name, "UINT") && (op.handle == MPI_MIN || op.handle == MPI_MAX);
#else
  (void)type, (void)op;
  return false;
#endif
}

// On both sides of the change of algorithm.
static void try_every_type_and_operation(struct kind kind) {
  const size_t ops = kind.code < PHOTON_COLL_BCAST ? LENGTH(OPS) : 1;
  for (size_t t = 0; t < LENGTH(TYPES); t++) {
    for (size_t o = 0; o < ops; o++) {
      if (!(OPS[o].families & TYPES[t].family) || mpi_is_wrong(TYPES[t], OPS[o])) continue;
      const int large = LARGE_BYTES / TYPES[t].size + 3;
      run((struct trial){MPI_COMM_WORLD, kind, TYPES[t], OPS[o], 13, o % 2});
      run((struct trial){MPI_COMM_WORLD, kind, TYPES[t], OPS[o], large, t % 2});
    }
  }
}

static void try_counts(MPI_Comm comm, struct kind kind) {
  const int counts[] = {0, 1, 2, 7, 1000, LARGE_BYTES / 8 - 1, LARGE_BYTES / 8, 50001};
  for (size_t c = 0; c < LENGTH(counts); c++)
    for (int in_place = 0; in_place <= 1; in_place++)
      run((struct trial){comm, kind, TYPES[0], OPS[0], counts[c], in_place});
}

// Bytes for the gathers, whose results grow with the job.
static void try_millions(struct kind kind) {
  const struct type type = TYPES[kind.code > PHOTON_COLL_BCAST ? 1 : 0];
  run((struct trial){MPI_COMM_WORLD, kind, type, OPS[0], MILLIONS, false});
}

int main(int argc, char **argv) {
  MPI_Init(&argc, &argv);
  struct photon_config_t config = {.meta_exch = PHOTON_EXCH_MPI};
  memset(&config.cap, -1, sizeof config.cap);
  TRY(photon_init(&config));
  world_rank = config.address;
  world_size = config.nproc;

  MPI_Comm half_backwards;
  MPI_Comm_split(MPI_COMM_WORLD, world_rank % 2, -world_rank, &half_backwards);
  for (size_t k = 0; k < LENGTH(KINDS); k++) {
    try_every_type_and_operation(KINDS[k]);
    try_counts(MPI_COMM_WORLD, KINDS[k]);
    try_counts(half_backwards, KINDS[k]);
    try_counts(MPI_COMM_SELF, KINDS[k]);
    try_millions(KINDS[k]);
  }
  MPI_Comm_free(&half_backwards);

  MPI_Barrier(MPI_COMM_WORLD);
  if (world_rank == 0) printf("passed on %d ranks\n", world_size);
  TRY(photon_finalize());
  MPI_Finalize();
  return EXIT_SUCCESS;
}
