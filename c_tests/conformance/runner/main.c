/* The command line: chooses the cases and rank counts, and sums up. */
#include "supervise.h"

#include "harness/frame.h"
#include "harness/job.h"

#include <err.h>
#include <getopt.h>
#include <stdlib.h>
#include <string.h>

enum { EXIT_USAGE = 2 };

static const char USAGE[] =
    "usage: conformance [OPTION...] [FILTER...]\n"
    "Runs the cases whose names contain a FILTER, or all of them.\n"
    "  --transport LIST       the value of PHOTON_TRANSPORT, checked in each job (shm)\n"
    "  --ranks LIST           the job sizes to run at (1,2,3,8)\n"
    "  --scale N              divide the larger sizes and counts by N (1)\n"
    "  --patience N           multiply deadlines and pauses by N (1)\n"
    "  --deny-cross-memory    make process_vm_readv and process_vm_writev fail\n"
    "  --rank-wrapper PROGRAM start each rank as PROGRAM COMMAND..., with " RANK_VARIABLE " set\n"
    "  --list                 name the cases instead of running them\n"
    "  --verbose              name each case that passes, with its time\n";

struct options {
    struct job_plan plan;
    int rank_counts[MAX_RANKS];
    int rank_count_total;
    char **filters;
    bool list, verbose;
};

struct tally {
    int passed, failed;
};

/* "topic/name", where the topic is the case's file. Valid until the next call. */
static const char *full_name(const struct test_case *test) {
    static char name[256];
    const char *topic = basename(test->file);
    snprintf(name, sizeof name, "%.*s/%s", (int)strcspn(topic, "."), topic, test->name);
    return name;
}

static const struct test_case *find_case(const char *name) {
    for (const struct test_case *test = first_case(); test; test = test->next)
        if (strcmp(full_name(test), name) == 0)
            return test;
    errx(EXIT_USAGE, "there is no case %s", name);
}

static int parse_number(const char *text, int most) {
    char *end;
    long number = strtol(text, &end, 10);
    if (*end || number < 1 || number > most)
        errx(EXIT_USAGE, "\"%s\" is not a number from 1 to %d", text, most);
    return (int)number;
}

static void parse_rank_counts(struct options *options, char *list) {
    options->rank_count_total = 0;
    while (list && options->rank_count_total < MAX_RANKS)
        options->rank_counts[options->rank_count_total++] =
            parse_number(strsep(&list, ","), MAX_RANKS);
}

static struct options parse_options(int count, char **arguments) {
    static const struct option known[] = {
        {"transport", required_argument, NULL, 't'},
        {"ranks", required_argument, NULL, 'r'},
        {"scale", required_argument, NULL, 's'},
        {"patience", required_argument, NULL, 'p'},
        {"deny-cross-memory", no_argument, NULL, 'd'},
        {"rank-wrapper", required_argument, NULL, 'w'},
        {"list", no_argument, NULL, 'l'},
        {"verbose", no_argument, NULL, 'v'},
        {"help", no_argument, NULL, 'h'},
        {0},
    };
    struct options options = {
        .plan.settings = {.transport = "shm", .scale = 1, .patience = 1},
        .rank_counts = {1, 2, 3, 8},
        .rank_count_total = 4,
    };
    struct settings *chosen = &options.plan.settings;
    for (int option; (option = getopt_long(count, arguments, "", known, NULL)) != -1;) {
        switch (option) {
        case 't': snprintf(chosen->transport, sizeof chosen->transport, "%s", optarg); break;
        case 'r': parse_rank_counts(&options, optarg); break;
        case 's': chosen->scale = parse_number(optarg, 1000); break;
        case 'p': chosen->patience = parse_number(optarg, 1000); break;
        case 'd': chosen->deny_cross_memory = true; break;
        case 'w': options.plan.rank_wrapper = optarg; break;
        case 'l': options.list = true; break;
        case 'v': options.verbose = true; break;
        case 'h': fputs(USAGE, stdout); exit(EXIT_SUCCESS);
        default: fputs(USAGE, stderr); exit(EXIT_USAGE);
        }
    }
    options.filters = arguments + optind;
    return options;
}

static bool matches(const char *name, char **filters) {
    for (char **filter = filters; *filter; filter++)
        if (strstr(name, *filter))
            return true;
    return !*filters;
}

static bool applies(const struct job_plan *plan) {
    const struct test_case *test = plan->test;
    int ranks = plan->settings.ranks;
    return ranks >= test->min_ranks && (!test->max_ranks || ranks <= test->max_ranks) &&
           (!test->transports || list_has(test->transports, plan->settings.transport));
}

static void run_job(const struct job_plan *plan, bool verbose, struct tally *tally) {
    char *reasons;
    size_t length;
    FILE *report = open_memstream(&reasons, &length);
    if (!report)
        err(EXIT_FAILURE, "open_memstream");

    double began = seconds_now();
    bool passed = supervise(plan, report);
    fclose(report);
    if (verbose || !passed)
        printf("%s %s --ranks %d (%.2f s)\n%s", passed ? "ok  " : "FAIL", plan->name,
               plan->settings.ranks, seconds_now() - began, reasons);
    fflush(stdout);
    free(reasons);
    tally->passed += passed;
    tally->failed += !passed;
}

static void run_or_list(const struct test_case *test, const struct options *options,
                        struct tally *tally) {
    struct job_plan plan = options->plan;
    plan.test = test;
    plan.name = full_name(test);
    for (int i = 0; i < options->rank_count_total; i++) {
        plan.settings.ranks = options->rank_counts[i];
        if (!applies(&plan))
            continue;
        if (options->list) {
            puts(plan.name);
            return;
        }
        run_job(&plan, options->verbose, tally);
    }
}

int main(int count, char **arguments) {
    if (count == 3 && strcmp(arguments[1], AS_RANK_OPTION) == 0)
        run_as_rank(find_case(arguments[2]));

    struct options options = parse_options(count, arguments);
    struct tally tally = {0};
    for (const struct test_case *test = first_case(); test; test = test->next)
        if (matches(full_name(test), options.filters))
            run_or_list(test, &options, &tally);
    if (options.list)
        return EXIT_SUCCESS;

    if (tally.passed + tally.failed == 0)
        errx(EXIT_USAGE, "no case matches at these rank counts; try --list");
    printf("conformance: %d passed, %d failed\n", tally.passed, tally.failed);
    return tally.failed ? EXIT_FAILURE : EXIT_SUCCESS;
}
