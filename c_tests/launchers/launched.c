// A program for run.sh, whose arguments are the steps that each rank takes. It has MPI only
// if it is compiled with WITH_MPI.
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include <fcntl.h>
#include <photon.h>
#include <photon_ext.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>
#ifdef WITH_MPI
#include <mpi.h>
#endif

#define REQUIRE(condition) ((condition) ? (void)0 : fail(#condition))

enum { DESCRIPTORS = 256 };

static int rank, size;

static void fail(const char *what) {
  fprintf(stderr, "launched: rank %d: %s does not hold\n", rank, what);
  exit(EXIT_FAILURE);
}

static void init(int exchange, int address, int nproc) {
  struct photon_config_t config = {.meta_exch = exchange, .address = address, .nproc = nproc};
  REQUIRE(photon_init(&config) == PHOTON_OK);
  rank = config.address;
  size = config.nproc;
}

static void init_pmi(void) { init(PHOTON_EXCH_PMI, 0, 0); }
static void init_tcp(void) { init(PHOTON_EXCH_TCP, 0, 0); }
static void init_as_before(void) { init(PHOTON_EXCH_PMI, rank, size); }
static void init_alone(void) { init(PHOTON_EXCH_TCP, 0, 1); }
static void finalize(void) { REQUIRE(photon_finalize() == PHOTON_OK); }

// Only rank 1 is wrong, but all must fail.
static void init_with_a_wrong_place(void) {
  struct photon_config_t config = {.meta_exch = PHOTON_EXCH_PMI, .nproc = size};
  config.address = rank == 1 ? 0 : rank;
  REQUIRE(photon_init(&config) == PHOTON_ERROR);
  REQUIRE(strstr(photon_last_error(), "is rank 1 of"));
}

// Each rank reads a word from the one before it.
static void ring(void) {
  static int words[2];
  const int next = (rank + 1) % size, previous = (rank + size - 1) % size;
  photon_rid ours, theirs;
  words[0] = 1000 + rank;
  words[1] = 0;
  REQUIRE(photon_register_buffer(words, sizeof words) == PHOTON_OK);
  REQUIRE(photon_post_send_buffer_rdma(next, &words[0], sizeof(int), 1, &ours) == PHOTON_OK);
  REQUIRE(photon_wait_send_buffer_rdma(previous, sizeof(int), 1, &theirs) == PHOTON_OK);
  REQUIRE(photon_post_os_get(theirs, previous, &words[1], sizeof(int), 1, 0) == PHOTON_OK);
  REQUIRE(photon_wait(theirs) == PHOTON_OK);
  REQUIRE(photon_send_FIN(theirs, previous, PHOTON_REQ_NIL) == PHOTON_OK);
  REQUIRE(photon_wait(ours) == PHOTON_OK);
  REQUIRE(words[1] == 1000 + previous);
  printf("ring %d/%d\n", rank, size);
  fflush(stdout);
}

// The child's exit must not be taken for the rank's.
static void fork_and_exit(void) {
  int status;
  const pid_t child = fork();
  if (child == 0) exit(EXIT_SUCCESS);
  REQUIRE(waitpid(child, &status, 0) == child && status == 0);
}

static char *program, **first_environment;

// Runs `body` in a child, and waits until that and all its descendants have ended.
static void in_child(void (*body)(void)) {
  int ends[2];
  char nothing;
  REQUIRE(pipe(ends) == 0);
  const pid_t child = fork();
  if (child == 0) {
    body();
    _exit(EXIT_SUCCESS);
  }
  close(ends[1]);
  REQUIRE(read(ends[0], &nothing, 1) == 0 && close(ends[0]) == 0 && waitpid(child, NULL, 0) == child);
}

static void try_to_join(void) {
  struct photon_config_t config = {.meta_exch = PHOTON_EXCH_TCP};
  if (photon_init(&config) == PHOTON_OK) exit(EXIT_FAILURE);
}

static void exec_to_join(void) { execl(program, program, "try", NULL); }

// As Python and Java do, it passes on a copy of the environment that it made at its start.
static void exec_with_old_copy(void) { execle(program, program, "try", NULL, first_environment); }

static void exec_as_orphan(void) {
  const pid_t parent = getpid();
  if (fork() != 0) return;
  while (getppid() == parent) usleep(1000);
  exec_to_join();
}

static void children_try_to_join(void) {
  in_child(try_to_join);
  in_child(exec_to_join);
  in_child(exec_with_old_copy);
  in_child(exec_as_orphan);
}

static void run_command(void) { REQUIRE(system(getenv("COMMAND")) == 0); }

static void fail_on_rank_1(void) {
  if (rank == 1) exit(3);
  for (;;) pause();
}

static void hang_on_rank_1(void) {
  while (rank == 1) pause();
}

static int flags_at_start[DESCRIPTORS];

// No more is open than at the first such step, and nothing that is ours would outlive `exec`.
static void check_descriptors(void) {
  static int open_before;
  int open_now = 0;
  for (int fd = 0; fd < DESCRIPTORS; fd++) {
    const int flags = fcntl(fd, F_GETFD);
    open_now += flags != -1;
    REQUIRE(flags != 0 || flags_at_start[fd] == 0);
  }
  REQUIRE(open_before == 0 || open_now == open_before);
  open_before = open_now;
}

// A thread that did not block the signal would take it, and the process would die.
static void check_signals(void) {
  sigset_t only;
  sigemptyset(&only);
  sigaddset(&only, SIGUSR1);
  REQUIRE(sigprocmask(SIG_BLOCK, &only, NULL) == 0 && kill(getpid(), SIGUSR1) == 0);
  REQUIRE(sigwaitinfo(&only, NULL) == SIGUSR1 && sigprocmask(SIG_UNBLOCK, &only, NULL) == 0);
}

#ifdef WITH_MPI
static void mpi_init(void) { REQUIRE(MPI_Init(NULL, NULL) == MPI_SUCCESS); }

// What is left is as under Cray's srun, whose MPI has a way of its own to the launcher.
static void forget_launcher(void) { unsetenv("PMI_FD"); }

static void mpi_finalize(void) {
  int world_rank, ranks = 1;
  MPI_Comm_rank(MPI_COMM_WORLD, &world_rank);
  MPI_Allreduce(MPI_IN_PLACE, &ranks, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
  REQUIRE(world_rank == rank && ranks == size && MPI_Finalize() == MPI_SUCCESS);
}
#endif

static const struct step {
  const char *name;
  void (*take)(void);
} STEPS[] = {
    {"pmi", init_pmi},
    {"tcp", init_tcp},
    {"as-before", init_as_before},
    {"alone", init_alone},
    {"wrong-place", init_with_a_wrong_place},
    {"finalize", finalize},
    {"ring", ring},
    {"fork", fork_and_exit},
    {"try", try_to_join},
    {"children", children_try_to_join},
    {"command", run_command},
    {"fail", fail_on_rank_1},
    {"hang", hang_on_rank_1},
    {"descriptors", check_descriptors},
    {"signals", check_signals},
#ifdef WITH_MPI
    {"mpi-init", mpi_init},
    {"forget-launcher", forget_launcher},
    {"mpi-finalize", mpi_finalize},
#endif
    {NULL, NULL},
};

int main(int argc, char **argv, char **environment) {
  program = argv[0];
  first_environment = environment;
  for (int fd = 0; fd < DESCRIPTORS; fd++) flags_at_start[fd] = fcntl(fd, F_GETFD);
  for (int word = 1; word < argc; word++) {
    const struct step *step = STEPS;
    while (step->name && strcmp(step->name, argv[word]) != 0) step++;
    REQUIRE(step->name);
    step->take();
  }
  return EXIT_SUCCESS;
}
