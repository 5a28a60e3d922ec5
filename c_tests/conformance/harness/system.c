#include "system.h"

#include "case.h"
#include "job.h"

#include <dirent.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

struct thread_start {
    void (*body)(int);
    int index;
};

static void *run_thread(void *argument) {
    struct thread_start start = *(struct thread_start *)argument;
    free(argument);
    start.body(start.index);
    return NULL;
}

pthread_t spawn(void (*body)(int), int index) {
    struct thread_start *start = malloc(sizeof *start);
    CHECK(start);
    *start = (struct thread_start){body, index};
    pthread_t thread;
    CHECK_EQ(pthread_create(&thread, NULL, run_thread, start), 0);
    return thread;
}

void join(pthread_t thread) {
    CHECK_EQ(pthread_join(thread, NULL), 0);
}

void run_threads(void (*body)(int), int count) {
    pthread_t threads[count];
    for (int i = 0; i < count; i++)
        threads[i] = spawn(body, i);
    for (int i = 0; i < count; i++)
        join(threads[i]);
}

void deny_cross_memory(int error) {
    struct sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_process_vm_readv, 2, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_process_vm_writev, 1, 0),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | error),
    };
    struct sock_fprog filter = {.len = COUNT_OF(rules), .filter = rules};
    CHECK_EQ(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
    CHECK_EQ(syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_TSYNC, &filter), 0);
    CHECK_EQ(syscall(SYS_process_vm_readv, getpid(), NULL, 0, NULL, 0, 0), -1);
}

static int real_stderr;

void capture_messages(void) {
    real_stderr = fcntl(STDERR_FILENO, F_DUPFD_CLOEXEC, 0);
    int capture = memfd_create("messages", MFD_CLOEXEC);
    CHECK_EQ(dup2(capture, STDERR_FILENO), STDERR_FILENO);
    close(capture);
}

const char *captured_messages(void) {
    static char text[4096];
    ssize_t length = pread(STDERR_FILENO, text, sizeof text - 1, 0);
    CHECK(length >= 0);
    text[length] = '\0';
    CHECK_EQ(dup2(real_stderr, STDERR_FILENO), STDERR_FILENO);
    close(real_stderr);
    return text;
}

int count_lines(const char *text) {
    int count = 0;
    for (; *text; text++)
        count += *text == '\n';
    return count;
}

int shorten_timeout(void) {
    char seconds[16];
    snprintf(seconds, sizeof seconds, "%d", settings.patience);
    setenv("PHOTON_TIMEOUT", seconds, true);
    return 1000 * settings.patience;
}

struct descriptors open_descriptors(void) {
    struct descriptors descriptors;
    for (int each = 0; each < MAX_DESCRIPTORS; each++)
        descriptors.is_open[each] = fcntl(each, F_GETFD) != -1;
    return descriptors;
}

int count_threads(void) {
    DIR *tasks = opendir("/proc/self/task");
    CHECK(tasks);
    int count = 0;
    for (struct dirent *entry; (entry = readdir(tasks));)
        count += entry->d_name[0] != '.';
    closedir(tasks);
    return count;
}

int visit_shared_mappings(void (*visit)(const char *path)) {
    FILE *maps = fopen("/proc/self/maps", "re");
    CHECK(maps);
    int count = 0;
    for (char line[1024]; fgets(line, sizeof line, maps);) {
        char permissions[5], path[sizeof line] = "";
        CHECK(sscanf(line, "%*s %4s %*s %*s %*s %[^\n]", permissions, path) >= 1);
        if (permissions[3] != 's')
            continue;
        count++;
        if (visit)
            visit(path);
    }
    fclose(maps);
    return count;
}

double cpu_seconds(void) {
    return (double)clock() / CLOCKS_PER_SEC;
}
