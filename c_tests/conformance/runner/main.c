/* The command line: chooses the cases and rank counts, and sums up. */
#include "hosts.h"
#include "pool.h"

#include "harness/frame.h"
#include "harness/job.h"

#include <err.h>
#include <fcntl.h>
#include <getopt.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { EXIT_USAGE = 2 };

static const char USAGE[] =
    "usage: conformance [OPTION...] [FILTER...]\n"
    "Runs the cases whose names contain a FILTER, or all of them.\n"
    "  --transport LIST       the value of PHOTON_TRANSPORT, checked in each job (shm)\n"
    "  --ranks LIST           the job sizes to run at (1,2,3,8)\n"
    "  --hosts N              spread the ranks over N network namespaces\n"
    "  --use-cma INTERFACE    set ibv.use_cma, and ibv.eth_dev to INTERFACE\n"
    "  --adapter MODEL        preload the shim, which makes the RDMA device act as MODEL\n"
    "  --scale N              divide the larger sizes and counts by N (1)\n"
    "  --patience N           multiply pauses and the cases' own time limits by N (1)\n"
    "  --effort N             multiply the counts of the cases that are meant to run long (1)\n"
    "  --seed N               decides the random choices (1)\n"
    "  --repeat N             run each job N times, with one seed after another (1)\n"
    "  --deadline SECONDS     the time allowed for each job (30)\n"
    "  --jobs N               run N jobs at a time (1)\n"
    "  --deny-cross-memory    make process_vm_readv and process_vm_writev fail\n"
    "  --rank-wrapper PROGRAM start each rank as PROGRAM COMMAND..., with " RANK_VARIABLE " set\n"
    "  --except LIST          leave out the cases whose names contain any of these\n"
    "  --once                 run each case only at the first job size that it applies to\n"
    "  --list                 name the cases instead of running them\n"
    "  --verbose              name each case that passes, with its time\n";

struct options {
    struct job_plan plan;
    int rank_counts[MAX_RANKS];
    int rank_count_total;
    int jobs, repeats;
    char **filters;
    const char *exceptions;
    bool once, list, verbose;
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
        {"hosts", required_argument, NULL, 'H'},
        {"use-cma", required_argument, NULL, 'c'},
        {"adapter", required_argument, NULL, 'a'},
        {"scale", required_argument, NULL, 's'},
        {"patience", required_argument, NULL, 'p'},
        {"effort", required_argument, NULL, 'e'},
        {"seed", required_argument, NULL, 'S'},
        {"repeat", required_argument, NULL, 'R'},
        {"deadline", required_argument, NULL, 'D'},
        {"jobs", required_argument, NULL, 'j'},
        {"deny-cross-memory", no_argument, NULL, 'd'},
        {"rank-wrapper", required_argument, NULL, 'w'},
        {"except", required_argument, NULL, 'x'},
        {"once", no_argument, NULL, 'o'},
        {"list", no_argument, NULL, 'l'},
        {"verbose", no_argument, NULL, 'v'},
        {"help", no_argument, NULL, 'h'},
        {0},
    };
    struct options options = {
        .plan.settings = {.transport = "shm", .hosts = 1, .scale = 1, .patience = 1,
                          .effort = 1, .seed = 1},
        .plan.deadline = 30,
        .jobs = 1,
        .repeats = 1,
        .rank_counts = {1, 2, 3, 8},
        .rank_count_total = 4,
    };
    struct settings *chosen = &options.plan.settings;
    for (int option; (option = getopt_long(count, arguments, "", known, NULL)) != -1;) {
        switch (option) {
        case 't': snprintf(chosen->transport, sizeof chosen->transport, "%s", optarg); break;
        case 'r': parse_rank_counts(&options, optarg); break;
        case 'H': chosen->hosts = parse_number(optarg, MAX_RANKS); break;
        case 'c': snprintf(chosen->cma_interface, IF_NAMESIZE, "%s", optarg); break;
        case 'a': options.plan.adapter = optarg; break;
        case 's': chosen->scale = parse_number(optarg, 1000); break;
        case 'p': chosen->patience = parse_number(optarg, 1000); break;
        case 'e': chosen->effort = parse_number(optarg, 100000); break;
        case 'S': chosen->seed = parse_number(optarg, 1 << 30); break;
        case 'R': options.repeats = parse_number(optarg, 100000); break;
        case 'D': options.plan.deadline = parse_number(optarg, 86400); break;
        case 'j': options.jobs = parse_number(optarg, 64); break;
        case 'd': chosen->deny_cross_memory = true; break;
        case 'w': options.plan.rank_wrapper = optarg; break;
        case 'x': options.exceptions = optarg; break;
        case 'o': options.once = true; break;
        case 'l': options.list = true; break;
        case 'v': options.verbose = true; break;
        case 'h': fputs(USAGE, stdout); exit(EXIT_SUCCESS);
        default: fputs(USAGE, stderr); exit(EXIT_USAGE);
        }
    }
    options.plan.in_namespaces = chosen->hosts > 1;
    options.filters = arguments + optind;
    return options;
}

static bool is_chosen(const struct test_case *test, char **filters) {
    for (char **filter = filters; *filter; filter++)
        if (strstr(full_name(test), *filter))
            return true;
    return !*filters && !test->only_by_name;
}

static bool is_excepted(const struct test_case *test, const char *exceptions) {
    const char *name = full_name(test);
    for (const char *item = exceptions; item; item = next_item(item))
        if (memmem(name, strlen(name), item, strcspn(item, ",")))
            return true;
    return false;
}

static bool applies(const struct job_plan *plan) {
    const struct test_case *test = plan->test;
    int ranks = plan->settings.ranks;
    const char *provider = getenv("PHOTON_FABRIC_PROVIDER");
    if (provider && test->breakers && list_has(test->breakers, provider))
        return false;
    return ranks >= test->min_ranks && (!test->max_ranks || ranks <= test->max_ranks) &&
           (!test->transports || list_has(test->transports, plan->settings.transport));
}

/* Adds the case's jobs, for each rank count that it applies to and each seed, and gives how many. */
static int plan_jobs(const struct test_case *test, const struct options *options,
                     struct job_plan *plans) {
    struct job_plan plan = options->plan;
    plan.test = test;
    plan.name = strdup(full_name(test));
    if (test->adapter)
        plan.adapter = test->adapter;
    /* The launcher starts ranks on its own host only. */
    if (test->uses_launcher)
        plan.settings.hosts = 1;

    int count = 0;
    for (int i = 0; i < options->rank_count_total && !(options->once && count); i++) {
        plan.settings.ranks = options->rank_counts[i];
        for (int repeat = 0; applies(&plan) && repeat < options->repeats; repeat++) {
            plans[count] = plan;
            plans[count++].settings.seed += repeat;
        }
    }
    return count;
}

/* The runner needs its children's statuses, and its own files must not become their streams. */
static void undo_an_odd_start(void) {
    signal(SIGCHLD, SIG_DFL);
    int null;
    while ((null = open("/dev/null", O_RDWR)) <= STDERR_FILENO)
        if (null < 0)
            err(EXIT_FAILURE, "/dev/null");
    dup2(null, STDIN_FILENO);
    close(null);
}

int main(int count, char **arguments) {
    if (count == 3 && strcmp(arguments[1], AS_RANK_OPTION) == 0)
        run_as_rank(find_case(arguments[2]));

    undo_an_odd_start();
    struct options options = parse_options(count, arguments);
    struct job_plan *plans = NULL;
    int total = 0;
    for (const struct test_case *test = first_case(); test; test = test->next) {
        if (!is_chosen(test, options.filters) || is_excepted(test, options.exceptions))
            continue;
        int most = total + options.rank_count_total * options.repeats;
        if (!(plans = reallocarray(plans, most, sizeof *plans)))
            err(EXIT_FAILURE, "reallocarray");
        int added = plan_jobs(test, &options, plans + total);
        if (added && options.list)
            puts(full_name(test));
        total += added;
    }
    if (options.list)
        return EXIT_SUCCESS;
    if (total == 0)
        errx(EXIT_USAGE, "no case matches at these rank counts; try --list");

    if (options.plan.in_namespaces)
        make_hosts(options.plan.settings.hosts);
    double began = seconds_now();
    int passed = run_jobs(plans, total, options.jobs, options.verbose);
    printf("conformance: %d passed, %d failed, in %.0f s\n", passed, total - passed,
           seconds_now() - began);
    return passed == total ? EXIT_SUCCESS : EXIT_FAILURE;
}
