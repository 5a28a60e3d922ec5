/* Runs one case as a job of its own, and judges it. */
#ifndef CONFORMANCE_SUPERVISE_H
#define CONFORMANCE_SUPERVISE_H

#include "harness/board.h"
#include "harness/case.h"

#include <stdio.h>

#define AS_RANK_OPTION "--as-rank"

struct job_plan {
    const struct test_case *test;
    const char *name;
    struct settings settings;
    int deadline;             /* in seconds */
    bool in_namespaces;       /* those of make_hosts */
    const char *adapter;      /* NULL, or the model that the shim presents */
    const char *rank_wrapper; /* NULL, or a program that is given each rank's command to run */
};

/* Gives whether the case passed, and otherwise writes why not to `report`. */
bool supervise(const struct job_plan *plan, FILE *report);

#endif
