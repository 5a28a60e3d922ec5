/* A rank's view of its job. Nothing here calls Photon, so it can stand in for MPI. */
#ifndef CONFORMANCE_JOB_H
#define CONFORMANCE_JOB_H

#include "board.h"

#include <stddef.h>

/* The ranks form a ring, in which a lone rank is its own neighbour. */
extern int my_rank, rank_count, next_rank, previous_rank;
extern struct settings settings;

void join_job(void);

/* Sleeps until every rank has arrived or exited. One thread per rank may use these two. */
void barrier(void);
void allgather(const void *mine, void *all, size_t size);

/* Tells the runner that this rank passed. */
void mark_finished(void);

/* Each returns once it has taken effect. */
void await_exit_of(int rank);
void kill_rank(int rank);
void stop_rank(int rank);
void await_stop_of(int rank);
void resume_rank(int rank);

/* When `kill_rank` was called for it. */
double time_of_killing(int rank);

/* Runs `body(index)` in a child that stands in for this rank, for what cannot be undone. */
void play_rank_in_child(void (*body)(int), int index);

/* A size or count, cut down for slow machines. Never 0. */
size_t scaled(size_t amount);

double seconds_now(void);
void sleep_ms(int milliseconds);

/* Gives something that must not happen the time to happen. */
void linger(void);

#endif
