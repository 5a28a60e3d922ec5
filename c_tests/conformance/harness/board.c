#include "board.h"

#include <limits.h>
#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

int host_of(const struct settings *job, int rank) {
    return rank * job->hosts / job->ranks;
}

struct board *map_board(int descriptor) {
    void *board =
        mmap(NULL, sizeof(struct board), PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
    return board == MAP_FAILED ? NULL : board;
}

void publish_arrivals(struct seat *seat, uint32_t arrivals) {
    seat->arrivals = arrivals;
    syscall(SYS_futex, &seat->arrivals, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
}

void await_arrivals(struct seat *seat, uint32_t arrivals) {
    for (uint32_t seen; (seen = seat->arrivals) < arrivals;)
        syscall(SYS_futex, &seat->arrivals, FUTEX_WAIT, seen, NULL, NULL, 0);
}
