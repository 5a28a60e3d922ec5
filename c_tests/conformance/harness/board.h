/*
 * The memory that the runner shares with the ranks of one job. It is inherited as a descriptor
 * and waited on with futexes, so it needs neither Photon nor a network.
 */
#ifndef CONFORMANCE_BOARD_H
#define CONFORMANCE_BOARD_H

#include <net/if.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

#define BOARD_VARIABLE "CONFORMANCE_BOARD"
#define RANK_VARIABLE "CONFORMANCE_RANK"

/* Asks a rank to report where it is stuck. */
#define DEADLINE_SIGNAL SIGQUIT

/* The arrival count of a rank that has exited, so that no barrier waits for it. */
#define EXITED UINT32_MAX

enum { MAX_RANKS = 128, MAX_FRAMES = 32, MAX_GATHERED = 64 * 1024 };

struct settings {
    char transport[64];
    char cma_interface[IF_NAMESIZE]; /* empty: without rdma_cm */
    int ranks;
    int hosts;
    int scale;
    int patience;
    int effort;
    int seed;
    bool deny_cross_memory;
};

struct seat {
    _Atomic uint32_t arrivals;
    _Atomic pid_t pid;
    atomic_bool finished;     /* reached the end of its case */
    atomic_bool to_be_killed; /* by its case, on purpose */
    _Atomic double killed_at;
    char failure[1024];
    uintptr_t frames[MAX_FRAMES]; /* of the failure, as offsets into the program */
    int frame_count;
    uint8_t gathered[MAX_GATHERED];
};

struct board {
    struct settings settings;
    struct seat seats[MAX_RANKS];
};

/* Each host has a run of consecutive ranks. */
int host_of(const struct settings *job, int rank);

/* Gives NULL on failure. */
struct board *map_board(int descriptor);

void publish_arrivals(struct seat *seat, uint32_t arrivals);
void await_arrivals(struct seat *seat, uint32_t arrivals);

#endif
