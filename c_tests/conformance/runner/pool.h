/* Works through a list of jobs, several at a time. */
#ifndef CONFORMANCE_POOL_H
#define CONFORMANCE_POOL_H

#include "supervise.h"

/* Reports each job that fails, or with `verbose` each job, and gives how many passed. */
int run_jobs(const struct job_plan *plans, int count, int at_once, bool verbose);

#endif
