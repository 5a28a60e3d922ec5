/* Preloaded, this stalls libfabric whenever it reads the clock, as a preemption might,
 * while FABRIC_DAWDLE is set.
 *
 * ofi_rxm does that between reading its completions and reading its connections' events. So a
 * peer's last message and its departure both arrive in between, and are seen in the wrong order. */
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

enum { STALL_MICROSECONDS = 700000 };

int clock_gettime(clockid_t clock, struct timespec *now) {
    Dl_info caller;
    if (getenv("FABRIC_DAWDLE") && dladdr(__builtin_return_address(0), &caller) &&
        strstr(caller.dli_fname, "libfabric"))
        usleep(STALL_MICROSECONDS);
    return (int)syscall(SYS_clock_gettime, clock, now);
}
