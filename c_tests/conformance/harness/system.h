/* The process around the library: threads, filters, its messages and its resources. */
#ifndef CONFORMANCE_SYSTEM_H
#define CONFORMANCE_SYSTEM_H

#include <pthread.h>
#include <stdbool.h>
#include <stddef.h>

/* Starts a thread that runs `body(index)`. */
pthread_t spawn(void (*body)(int), int index);
void join(pthread_t thread);

/* Runs `body(0)` to `body(count - 1)` at once, and waits for them all. */
void run_threads(void (*body)(int), int count);

/* Makes process_vm_readv and process_vm_writev fail on every thread, as containers often do. */
void deny_cross_memory(int error);

/* The second call gives what was written to stderr since the first. */
void capture_messages(void);
const char *captured_messages(void);
int count_lines(const char *text);

/* Sets PHOTON_TIMEOUT as low as this machine's patience allows, and gives it in milliseconds. */
int shorten_timeout(void);

enum { MAX_DESCRIPTORS = 1024 };

struct descriptors {
    bool is_open[MAX_DESCRIPTORS];
};

struct descriptors open_descriptors(void);
int count_threads(void);

/* Calls `visit`, unless it is NULL, with the path of each shared mapping, and counts them. */
int visit_shared_mappings(void (*visit)(const char *path));

/* Counted by the allocator that cases/allocator.c gives the whole program. */
size_t allocations_on_this_thread(void);

/* Processor time used by all threads. */
double cpu_seconds(void);

#endif
