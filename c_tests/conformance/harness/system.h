/* The process around the library: threads, filters, its messages and its resources. */
#ifndef CONFORMANCE_SYSTEM_H
#define CONFORMANCE_SYSTEM_H

#include "memory.h"

#include <pthread.h>
#include <stdbool.h>
#include <stddef.h>

/* Starts a thread that runs `body(index)`. */
pthread_t spawn(void (*body)(int), int index);
void join(pthread_t thread);

/* Runs `body(0)` to `body(count - 1)` at once, and waits for them all. */
void run_threads(void (*body)(int), int count);

/* Makes a system call fail on every thread, for good. */
void deny_call(int number, int error);

/* Makes process_vm_readv and process_vm_writev fail on every thread, as containers often do. */
void deny_cross_memory(int error);

/* Has another thread show `visit` each system call of this thread, and of those that it starts. */
struct seccomp_data;
void watch_calls(void (*visit)(const struct seccomp_data *call));

/* Becomes root of a new user namespace, and enters these others. There must be one thread. */
void enter_namespaces(int flags);

/* Sets the soft limit. */
void set_limit(int resource, size_t value);

/* Limits the address space to so much more than it is. The second then takes all that malloc has. */
void allow_more_memory(size_t bytes);
void spend_all_memory(void);

/* The text is valid until the next call. */
const char *read_file(const char *path);
void write_file(const char *path, const char *text);

/* Runs `body` above a guard page, with as much stack as the library promises to need. */
void run_on_small_stack(void (*body)(void));
void run_on(buffer stack, void (*body)(void));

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
int count_descriptors(void);
int count_threads(void);
size_t resident_bytes(void);

/* Calls `visit`, unless it is NULL, with the path of each shared mapping, and counts them. */
int visit_shared_mappings(void (*visit)(const char *path));

/* Counted by the allocator that cases/allocator.c gives the whole program. */
size_t allocations_on_this_thread(void);

/* Processor time used by all threads. */
double cpu_seconds(void);

#endif
