#include "supervise.h"

#include "hosts.h"

#include "harness/job.h"
#include "shim/shim.h"

#include <err.h>
#include <fcntl.h>
#include <libgen.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

enum { GRACE_SECONDS = 1, MAX_OUTPUT_SHOWN = 2048 };

struct job {
    const struct job_plan *plan;
    FILE *report;
    char program[PATH_MAX];
    struct board *board;
    int board_file, stdout_file, stderr_file;
    pid_t children[MAX_RANKS]; /* the ranks, or just the launcher; 0 once reaped */
    int child_count;
    bool failed;
};

static int new_memory_file(const char *name, int flags) {
    int file = memfd_create(name, flags);
    if (file < 0)
        err(EXIT_FAILURE, "memfd_create");
    return file;
}

/* Appending keeps ranks from writing over each other. */
static int new_output_file(void) {
    int file = new_memory_file("output", MFD_CLOEXEC);
    fcntl(file, F_SETFL, O_APPEND);
    return file;
}

static void open_job(struct job *job) {
    job->stdout_file = new_output_file();
    job->stderr_file = new_output_file();
    job->board_file = new_memory_file("board", 0);
    if (!realpath("/proc/self/exe", job->program) ||
        ftruncate(job->board_file, sizeof *job->board) != 0 ||
        !(job->board = map_board(job->board_file)))
        err(EXIT_FAILURE, "cannot prepare a job");
    job->board->settings = job->plan->settings;
}

static void close_job(struct job *job) {
    munmap(job->board, sizeof *job->board);
    close(job->board_file);
    close(job->stdout_file);
    close(job->stderr_file);
}

static void set_number(const char *variable, int value) {
    char text[16];
    snprintf(text, sizeof text, "%d", value);
    setenv(variable, text, true);
}

static void reset_signals(void) {
    for (int number = 1; number < NSIG; number++)
        signal(number, SIG_DFL);
    sigset_t none;
    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, NULL);
}

static const char *beside_the_program(const struct job *job, const char *name) {
    char *path;
    if (asprintf(&path, "%s/%s", dirname(strdup(job->program)), name) < 0)
        err(EXIT_FAILURE, "asprintf");
    return path;
}

/* Each rank is a fresh program, so that no two share an address-space layout. */
static _Noreturn void become_child(const struct job *job, int index) {
    const struct job_plan *plan = job->plan;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    reset_signals();
    dup2(job->stdout_file, STDOUT_FILENO);
    dup2(job->stderr_file, STDERR_FILENO);
    set_number(BOARD_VARIABLE, job->board_file);
    setenv("PHOTON_TRANSPORT", plan->settings.transport, true);
    if (plan->in_namespaces)
        enter_host(host_of(&plan->settings, index));
    if (plan->adapter) {
        setenv("LD_PRELOAD", beside_the_program(job, "verbs-shim.so"), true);
        setenv(SHIM_MODEL_VARIABLE, plan->adapter, true);
    }

    char ranks[16];
    const char *command[8], **word = command;
    if (plan->test->uses_launcher) {
        snprintf(ranks, sizeof ranks, "%d", plan->settings.ranks);
        *word++ = beside_the_program(job, "bin/photon-run");
        *word++ = "-n";
        *word++ = ranks;
    } else {
        set_number(RANK_VARIABLE, index);
        if (plan->rank_wrapper)
            *word++ = plan->rank_wrapper;
    }
    *word++ = job->program;
    *word++ = AS_RANK_OPTION;
    *word++ = plan->name;
    *word = NULL;
    execvp(command[0], (char **)command);
    warn("cannot run %s", command[0]);
    _exit(EXIT_FAILURE);
}

static void start_children(struct job *job) {
    job->child_count = job->plan->test->uses_launcher ? 1 : job->plan->settings.ranks;
    for (int index = 0; index < job->child_count; index++) {
        job->children[index] = fork();
        if (job->children[index] < 0)
            err(EXIT_FAILURE, "fork");
        if (job->children[index] == 0)
            become_child(job, index);
    }
}

static void judge_exit(struct job *job, int index, int status) {
    struct seat *seat = &job->board->seats[index];
    bool killed_on_purpose =
        seat->to_be_killed && WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL;
    if (killed_on_purpose || (status == 0 && seat->finished)) {
        publish_arrivals(seat, EXITED);
        return;
    }

    job->failed = true;
    if (seat->failure[0])
        return;
    if (job->plan->test->uses_launcher)
        fprintf(job->report, "  the launcher ");
    else
        fprintf(job->report, "  rank %d ", index);
    if (WIFSIGNALED(status))
        fprintf(job->report, "died: %s\n", strsignal(WTERMSIG(status)));
    else
        fprintf(job->report, "exited early with status %d\n", WEXITSTATUS(status));
}

/* Reaps the children that have exited, and gives whether any is left. */
static bool reap_children(struct job *job) {
    bool any_left = false;
    for (int index = 0; index < job->child_count; index++) {
        int status;
        if (job->children[index] && waitpid(job->children[index], &status, WNOHANG) > 0) {
            job->children[index] = 0;
            judge_exit(job, index, status);
        }
        any_left |= job->children[index] != 0;
    }
    return any_left;
}

/* Gives false if the time ran out. */
static bool await_children(struct job *job, int seconds, bool stop_at_failure) {
    sigset_t exits;
    sigemptyset(&exits);
    sigaddset(&exits, SIGCHLD);
    sigprocmask(SIG_BLOCK, &exits, NULL);

    double deadline = seconds_now() + seconds;
    while (reap_children(job) && !(stop_at_failure && job->failed)) {
        if (seconds_now() > deadline)
            return false;
        sigtimedwait(&exits, NULL, &(struct timespec){.tv_nsec = 100 * 1000 * 1000});
    }
    return true;
}

static void signal_children(const struct job *job, int signal_number) {
    for (int index = 0; index < job->child_count; index++)
        if (job->children[index])
            kill(job->children[index], signal_number);
}

/* Ranks die with their parent, and what they fork waits on the board. We adopt and reap both. */
static void end_all_processes(struct job *job) {
    signal_children(job, SIGKILL);
    for (int index = 0; index < job->child_count; index++)
        if (job->children[index])
            waitpid(job->children[index], NULL, 0);
    for (int rank = 0; rank < job->plan->settings.ranks; rank++)
        publish_arrivals(&job->board->seats[rank], EXITED);
    while (wait(NULL) > 0) {
    }
}

/* Shows the frames that lie in the suite's own sources, if addr2line is there to name them. */
static void report_stack(const struct job *job, const struct seat *seat) {
    char command[64 + MAX_FRAMES * 20];
    int length = sprintf(command, "addr2line -ifps -e /proc/%d/exe </dev/null", (int)getpid());
    for (int i = 0; i < seat->frame_count; i++)
        length += sprintf(command + length, " %zx", (size_t)seat->frames[i]);

    FILE *names = popen(command, "r");
    if (!names)
        return;
    for (char line[256]; fgets(line, sizeof line, names) && !strstr(line, "run_as_rank");)
        fprintf(job->report, "      %s", line);
    pclose(names);
}

static void report_failed_checks(struct job *job) {
    for (int rank = 0; rank < job->plan->settings.ranks; rank++) {
        const struct seat *seat = &job->board->seats[rank];
        if (seat->failure[0]) {
            job->failed = true;
            fprintf(job->report, "  rank %d: %s\n", rank, seat->failure);
            report_stack(job, seat);
        }
    }
}

static void judge_output(struct job *job, int file, const char *stream, bool allowed) {
    char text[MAX_OUTPUT_SHOWN];
    off_t size = lseek(file, 0, SEEK_END);
    off_t start = size > MAX_OUTPUT_SHOWN ? size - MAX_OUTPUT_SHOWN : 0;
    int length = (int)pread(file, text, sizeof text, start);
    if (length > 0 && (job->failed || !allowed)) {
        job->failed = true;
        fprintf(job->report, "  %s%s:\n%.*s", allowed ? "" : "unexpected ", stream, length, text);
    }
}

bool supervise(const struct job_plan *plan, FILE *report) {
    struct job job = {.plan = plan, .report = report};
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    open_job(&job);
    start_children(&job);

    if (!await_children(&job, plan->deadline, true)) {
        job.failed = true;
        fprintf(report, "  missed its deadline\n");
        signal_children(&job, DEADLINE_SIGNAL);
        await_children(&job, GRACE_SECONDS * plan->settings.patience, false);
    }
    end_all_processes(&job);

    report_failed_checks(&job);
    judge_output(&job, job.stdout_file, "stdout", false);
    judge_output(&job, job.stderr_file, "stderr", plan->test->may_print);
    close_job(&job);
    return !job.failed;
}
