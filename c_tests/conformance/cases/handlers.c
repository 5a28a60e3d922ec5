/* The program's signal handlers while libfabric, and the libraries that it needs, are loaded. */
#include "harness/harness.h"

#include <link.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#define OVER_FABRIC EXACTLY(2), .transports = "fabric"

static buffer page;
static atomic_int faults;
static atomic_bool has_started;

static void open_the_page(int unused) {
    (void)unused;
    mprotect(bytes_of(page), page.size, PROT_READ);
    faults++;
}

static void keep_faulting(int unused) {
    (void)unused;
    for (; !has_started; sleep_ms(1)) {
        int before = faults;
        mprotect(bytes_of(page), page.size, PROT_NONE);
        (void)*(volatile uint8_t *)bytes_of(page);
        CHECK(faults > before);
    }
}

/* Debian's libfabric needs libinfinipath, which by default takes SIGSEGV as it is loaded. */
CASE(fault_during_init_reaches_the_programs_handler, OVER_FABRIC) {
    page = new_pages(1);
    signal(SIGSEGV, open_the_page);
    pthread_t thread = spawn(keep_faulting, 0);
    while (!faults)
        sleep_ms(1);
    start();
    has_started = true;
    join(thread);
    check_traffic();
}

static int is_libfabric(struct dl_phdr_info *library, size_t size, void *unused) {
    (void)size, (void)unused;
    return strstr(library->dlpi_name, "libfabric.so") != NULL;
}

static void set_handler_during_loading(int number) {
    while (!dl_iterate_phdr(is_libfabric, NULL))
        sched_yield();
    signal(number, open_the_page);
}

CASE(one_that_another_thread_sets_during_init_stays, OVER_FABRIC) {
    pthread_t thread = spawn(set_handler_during_loading, SIGWINCH);
    start();
    join(thread);
    CHECK(signal(SIGWINCH, SIG_DFL) == open_the_page);
}

CASE(variables_that_turn_them_off_do_not_stay, OVER_FABRIC) {
    unsetenv("UCX_HANDLE_ERRORS");
    start();
    CHECK(!getenv("UCX_HANDLE_ERRORS"));
}
