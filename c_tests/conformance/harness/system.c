#include "system.h"

#include "case.h"
#include "job.h"

#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <time.h>
#include <ucontext.h>
#include <unistd.h>

/* Stands in front of glibc's, which aborts if it has no memory. So the library must never call it. */
int __cxa_thread_atexit_impl(void (*destructor)(void *), void *object, void *caller) {
    Dl_info library;
    if (dladdr(caller, &library) && strstr(library.dli_fname, "libphoton"))
        fail("the library registered the destructor of a thread-local");
    int (*original)(void (*)(void *), void *, void *) = dlsym(RTLD_NEXT, __func__);
    return original(destructor, object, caller);
}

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

void deny_call(int number, int error) {
    struct sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, number, 1, 0),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | error),
    };
    struct sock_fprog filter = {.len = COUNT_OF(rules), .filter = rules};
    CHECK_EQ(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
    CHECK_EQ(syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_TSYNC, &filter), 0);
}

void deny_cross_memory(int error) {
    deny_call(SYS_process_vm_readv, error);
    deny_call(SYS_process_vm_writev, error);
    CHECK_EQ(syscall(SYS_process_vm_readv, getpid(), NULL, 0, NULL, 0, 0), -1);
}

static _Atomic int notifications = -1;
static void (*visit_call)(const struct seccomp_data *call);

static void serve_notifications(int unused) {
    (void)unused;
    while (notifications < 0)
        sleep_ms(1);
    for (;;) {
        struct seccomp_notif call = {0};
        if (ioctl(notifications, SECCOMP_IOCTL_NOTIF_RECV, &call) != 0) {
            CHECK(errno == EINTR || errno == ENOENT);
            continue;
        }
        struct seccomp_notif_resp go_on = {.id = call.id, .flags = SECCOMP_USER_NOTIF_FLAG_CONTINUE};
        visit_call(&call.data);
        ioctl(notifications, SECCOMP_IOCTL_NOTIF_SEND, &go_on);
    }
}

void watch_calls(void (*visit)(const struct seccomp_data *call)) {
    struct sock_filter rule = BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_USER_NOTIF);
    visit_call = visit;
    pthread_detach(spawn(serve_notifications, 0));
    CHECK_EQ(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
    notifications =
        (int)syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_NEW_LISTENER,
                     &(struct sock_fprog){1, &rule});
    CHECK(notifications >= 0);
}

void enter_namespaces(int flags) {
    char user[32], group[32];
    sprintf(user, "0 %u 1", geteuid());
    sprintf(group, "0 %u 1", getegid());
    CHECK_EQ(unshare(CLONE_NEWUSER | flags), 0);
    write_file("/proc/self/setgroups", "deny");
    write_file("/proc/self/uid_map", user);
    write_file("/proc/self/gid_map", group);
}

void set_limit(int resource, size_t value) {
    struct rlimit limit;
    CHECK_EQ(getrlimit(resource, &limit), 0);
    limit.rlim_cur = value < limit.rlim_max ? value : limit.rlim_max;
    CHECK_EQ(setrlimit(resource, &limit), 0);
}

const char *read_file(const char *path) {
    static char text[4096];
    int file = open(path, O_RDONLY | O_CLOEXEC);
    ssize_t length = read(file, text, sizeof text - 1);
    CHECK(length >= 0 && close(file) == 0);
    text[length] = '\0';
    return text;
}

void write_file(const char *path, const char *text) {
    int file = open(path, O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
    CHECK(write(file, text, strlen(text)) >= 0 && close(file) == 0);
}

void run_on(buffer stack, void (*body)(void)) {
    ucontext_t caller, user_thread;
    CHECK_EQ(getcontext(&user_thread), 0);
    user_thread.uc_stack = (stack_t){.ss_sp = bytes_of(stack), .ss_size = stack.size};
    user_thread.uc_link = &caller;
    makecontext(&user_thread, body, 0);
    CHECK_EQ(swapcontext(&caller, &user_thread), 0);
}

void run_on_small_stack(void (*body)(void)) {
    /* The library's promise, and room for the frames of the case and its helpers. */
    size_t size = 8 * KIB + 768, page = (size_t)getpagesize();
    buffer pages = new_pages(page + size);
    CHECK_EQ(mprotect(bytes_of(pages), page, PROT_NONE), 0);
    run_on(slice(pages, page, size), body);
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

void allow_more_memory(size_t bytes) {
    set_limit(RLIMIT_AS, strtoul(read_file("/proc/self/statm"), NULL, 10) * getpagesize() + bytes);
}

void spend_all_memory(void) {
    static void *volatile taken;
    allow_more_memory(0);
    while ((taken = malloc(64))) {
    }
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

int count_descriptors(void) {
    struct descriptors now = open_descriptors();
    int count = 0;
    for (int each = 0; each < MAX_DESCRIPTORS; each++)
        count += now.is_open[each];
    return count;
}

size_t resident_bytes(void) {
    size_t pages;
    CHECK_EQ(sscanf(read_file("/proc/self/statm"), "%*u %zu", &pages), 1);
    return pages * getpagesize();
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
