#include "pool.h"

#include "harness/job.h"

#include <err.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

struct progress {
    atomic_int taken, passed;
};

static bool run_job(const struct job_plan *plan, bool verbose) {
    char *reasons;
    size_t length;
    FILE *report = open_memstream(&reasons, &length);
    if (!report)
        err(EXIT_FAILURE, "open_memstream");

    double began = seconds_now();
    bool passed = supervise(plan, report);
    fclose(report);
    if (verbose || !passed)
        printf("%s %s --ranks %d --seed %d (%.2f s)\n%s", passed ? "ok  " : "FAIL", plan->name,
               plan->settings.ranks, plan->settings.seed, seconds_now() - began, reasons);
    fflush(stdout);
    free(reasons);
    return passed;
}

/* Each worker is a process, because a supervisor reaps every child that it has. */
int run_jobs(const struct job_plan *plans, int count, int at_once, bool verbose) {
    struct progress *progress =
        mmap(NULL, sizeof *progress, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (progress == MAP_FAILED)
        err(EXIT_FAILURE, "mmap");

    for (int i = 0; i < at_once; i++) {
        pid_t worker = fork();
        if (worker < 0)
            err(EXIT_FAILURE, "fork");
        if (worker > 0)
            continue;
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        /* A report leaves in one write, so that two do not mingle. */
        static char output[64 * KIB];
        setvbuf(stdout, output, _IOFBF, sizeof output);
        for (int index; (index = progress->taken++) < count;)
            progress->passed += run_job(&plans[index], verbose);
        exit(EXIT_SUCCESS);
    }
    while (wait(NULL) > 0) {
    }
    return progress->passed;
}
