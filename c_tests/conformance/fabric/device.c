/*
 * An adapter that checks keys and moves bytes without the target's processor. Each process keeps
 * its keys in shared memory, and the initiator copies with process_vm_writev or process_vm_readv.
 */
#include "wrapper.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/uio.h>
#include <unistd.h>

/* As many as cxi has list entries. */
enum { MOST_GRANTS = 16384, MOST_PEERS = 1024 };

struct table {
    /* Held during each copy, so that nothing is touched once its key has been removed. */
    pthread_mutex_t lock;
    pid_t process;
    size_t count;
    struct grant grants[MOST_GRANTS];
};

static struct table *tables[ADAPTERS], *peers[ADAPTERS][MOST_PEERS];
static _Atomic size_t bytes_moved[ADAPTERS];

size_t wrapper_bytes_moved(int adapter) { return bytes_moved[adapter]; }

static struct table *map_table(int file) {
    void *table = mmap(NULL, sizeof(struct table), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    REQUIRE(table != MAP_FAILED);
    return table;
}

struct device_address open_device(int adapter) {
    int file = memfd_create("keys", MFD_CLOEXEC);
    REQUIRE(file >= 0 && ftruncate(file, sizeof(struct table)) == 0);
    struct table *ours = tables[adapter] = map_table(file);
    ours->process = getpid();
    pthread_mutexattr_t shared;
    pthread_mutexattr_init(&shared);
    pthread_mutexattr_setpshared(&shared, PTHREAD_PROCESS_SHARED);
    pthread_mutexattr_setrobust(&shared, PTHREAD_MUTEX_ROBUST);
    pthread_mutex_init(&ours->lock, &shared);
    /* Under Yama, the other ranks are admitted as the runner's children. */
    prctl(PR_SET_PTRACER, getppid());
    return (struct device_address){ours->process, file};
}

void add_peer(int adapter, fi_addr_t peer, struct device_address address) {
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/fd/%d", address.process, address.table);
    REQUIRE(peer < MOST_PEERS);
    int file = open(path, O_RDWR | O_CLOEXEC);
    peers[adapter][peer] = file < 0 ? NULL : map_table(file);
    if (file >= 0)
        close(file);
}

/* Locks the table, and gives the grant with this key if there is one. */
static struct grant *lock_and_find(struct table *table, uint64_t key) {
    if (pthread_mutex_lock(&table->lock) == EOWNERDEAD)
        pthread_mutex_consistent(&table->lock);
    for (size_t i = table->count; i > 0; i--)
        if (table->grants[i - 1].key == key)
            return &table->grants[i - 1];
    return NULL;
}

int add_grant(int adapter, struct grant grant) {
    struct table *ours = tables[adapter];
    bool is_taken = lock_and_find(ours, grant.key);
    int result = is_taken ? -FI_ENOKEY : ours->count == MOST_GRANTS ? -FI_ENOSPC : 0;
    if (result == 0)
        ours->grants[ours->count++] = grant;
    pthread_mutex_unlock(&ours->lock);
    return result;
}

void remove_grant(int adapter, uint64_t key) {
    struct table *ours = tables[adapter];
    struct grant *grant = lock_and_find(ours, key);
    REQUIRE(grant);
    *grant = ours->grants[--ours->count];
    pthread_mutex_unlock(&ours->lock);
}

int move_part(int adapter, fi_addr_t peer, bool is_write, char *local, struct fi_rma_iov remote,
              size_t offset, size_t size) {
    struct table *table = peers[adapter][peer];
    if (!table)
        return -FI_EHOSTUNREACH;
    const struct grant *grant = lock_and_find(table, remote.key);
    int result = -FI_EACCES;
    if (grant && grant->access & (is_write ? FI_REMOTE_WRITE : FI_REMOTE_READ) &&
        remote.len <= grant->size && remote.addr - grant->origin <= grant->size - remote.len) {
        struct iovec here = {local + offset, size};
        struct iovec there = {grant->start + (remote.addr - grant->origin) + offset, size};
        ssize_t moved = is_write ? process_vm_writev(table->process, &here, 1, &there, 1, 0)
                                 : process_vm_readv(table->process, &here, 1, &there, 1, 0);
        result = moved == (ssize_t)size ? 0 : -FI_EHOSTUNREACH;
        bytes_moved[adapter] += size;
    }
    pthread_mutex_unlock(&table->lock);
    return result;
}
