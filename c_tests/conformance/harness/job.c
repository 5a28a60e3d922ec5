#include "job.h"

#include "case.h"

#include <errno.h>
#include <execinfo.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

int my_rank, rank_count, next_rank, previous_rank;
struct settings settings;

static struct seat *seats;

/* Keeps the frames that lie in this program, whose bounds the linker provides. */
__attribute__((noinline)) static void record_stack(struct seat *seat) {
    enum { OWN_FRAMES = 2 }; /* this function and `fail` */
    extern char __executable_start[], etext[];
    void *frames[MAX_FRAMES];
    int count = backtrace(frames, MAX_FRAMES);
    for (int i = OWN_FRAMES; i < count; i++) {
        char *call = (char *)frames[i] - 1;
        if (call >= __executable_start && call < etext)
            seat->frames[seat->frame_count++] = (uintptr_t)(call - __executable_start);
    }
}

void fail(const char *format, ...) {
    static atomic_flag failing = ATOMIC_FLAG_INIT;
    while (atomic_flag_test_and_set(&failing))
        pause();

    struct seat *seat = &seats[my_rank];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(seat->failure, sizeof seat->failure, format, arguments);
    va_end(arguments);
    record_stack(seat);
    _exit(EXIT_FAILURE);
}

static void report_deadline(int signal_number) {
    (void)signal_number;
    fail("still running at the deadline");
}

/* Equal addresses on two ranks would hide a mix-up, and not every machine randomizes them. */
static void stagger_addresses(void) {
    size_t gap = (size_t)(my_rank + 1) * 256 * MIB;
    CHECK(mmap(NULL, gap, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) != MAP_FAILED);
    static void *volatile heap_gap;
    CHECK((heap_gap = malloc((size_t)(my_rank + 1) * KIB)));
}

void join_job(void) {
    const char *descriptor = getenv(BOARD_VARIABLE);
    const char *rank = getenv(RANK_VARIABLE) ? getenv(RANK_VARIABLE) : getenv("PHOTON_RANK");
    struct board *board = descriptor && rank ? map_board(atoi(descriptor)) : NULL;
    if (!board) {
        fputs("conformance: only the runner can start a rank\n", stderr);
        exit(EXIT_FAILURE);
    }
    close(atoi(descriptor));

    settings = board->settings;
    seats = board->seats;
    my_rank = atoi(rank);
    rank_count = settings.ranks;
    next_rank = (my_rank + 1) % rank_count;
    previous_rank = (my_rank + rank_count - 1) % rank_count;

    stagger_addresses();

    /* The first backtrace loads the unwinder, which a signal handler must not do. */
    void *frame;
    backtrace(&frame, 1);
    sigaction(DEADLINE_SIGNAL, &(struct sigaction){.sa_handler = report_deadline}, NULL);
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    /* Under Yama the library admits only launchers that it knows, and the runner is not one. */
    prctl(PR_SET_PTRACER, getppid());
    seats[my_rank].pid = getpid();
}

void barrier(void) {
    uint32_t arrivals = seats[my_rank].arrivals + 1;
    publish_arrivals(&seats[my_rank], arrivals);
    for (int rank = 0; rank < rank_count; rank++)
        await_arrivals(&seats[rank], arrivals);
}

void allgather(const void *mine, void *all, size_t size) {
    CHECK(size <= MAX_GATHERED);
    memcpy(seats[my_rank].gathered, mine, size);
    barrier();
    for (int rank = 0; rank < rank_count; rank++)
        memcpy((char *)all + rank * size, seats[rank].gathered, size);
    barrier();
}

void mark_finished(void) {
    seats[my_rank].finished = true;
}

void await_exit_of(int rank) {
    await_arrivals(&seats[rank], EXITED);
}

static void signal_rank(int rank, int signal_number) {
    CHECK(seats[rank].pid > 0);
    CHECK_EQ(kill(seats[rank].pid, signal_number), 0);
}

void kill_rank(int rank) {
    seats[rank].to_be_killed = true;
    seats[rank].killed_at = seconds_now();
    signal_rank(rank, SIGKILL);
    await_exit_of(rank);
}

double time_of_killing(int rank) {
    return seats[rank].killed_at;
}

void play_rank_in_child(void (*body)(int), int index) {
    pid_t child = fork();
    if (child == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        body(index);
        _exit(EXIT_SUCCESS);
    }
    int status;
    CHECK_EQ(waitpid(child, &status, 0), child);
    if (seats[my_rank].failure[0])
        _exit(EXIT_FAILURE);
    if (status != 0)
        fail("the child for step %d ended with status %#x", index, status);
}

static bool is_stopped(int rank) {
    char path[64], state;
    snprintf(path, sizeof path, "/proc/%d/stat", (int)seats[rank].pid);
    FILE *file = fopen(path, "re");
    CHECK(file && fscanf(file, "%*d (%*[^)]) %c", &state) == 1);
    fclose(file);
    return state == 'T';
}

void await_stop_of(int rank) {
    while (!is_stopped(rank))
        sleep_ms(1);
}

void stop_rank(int rank) {
    signal_rank(rank, SIGSTOP);
    await_stop_of(rank);
}

void resume_rank(int rank) {
    signal_rank(rank, SIGCONT);
}

size_t scaled(size_t amount) {
    return (amount + settings.scale - 1) / settings.scale;
}

double seconds_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec / 1e9;
}

void sleep_ms(int milliseconds) {
    struct timespec left = {milliseconds / 1000, milliseconds % 1000 * 1000000L};
    while (nanosleep(&left, &left) != 0 && errno == EINTR) {
    }
}

void linger(void) {
    sleep_ms(20 * settings.patience);
}
