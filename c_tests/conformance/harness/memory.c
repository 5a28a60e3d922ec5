#include "memory.h"

#include "calls.h"
#include "case.h"
#include "job.h"

#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum { BLANK = 0xee, GUARD_SIZE = 256 };

struct allocation {
    struct allocation *next;
    size_t size;
    uint8_t bytes[]; /* guard, buffer, guard */
};

static struct allocation *allocations;

buffer new_unregistered(size_t size) {
    struct allocation *allocation = malloc(sizeof *allocation + size + 2 * GUARD_SIZE);
    CHECK(allocation);
    allocation->next = allocations;
    allocation->size = size;
    allocations = allocation;
    blank(buffer_at(allocation->bytes, size + 2 * GUARD_SIZE));
    return buffer_at(allocation->bytes + GUARD_SIZE, size);
}

buffer new_registered(size_t size) {
    return register_range(new_unregistered(size));
}

void check_guards(void) {
    for (struct allocation *each = allocations; each; each = each->next) {
        check_blank(buffer_at(each->bytes, GUARD_SIZE));
        check_blank(buffer_at(each->bytes + GUARD_SIZE + each->size, GUARD_SIZE));
    }
}

static buffer map_pages(void *address, size_t size, int flags) {
    flags |= MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    void *pages = mmap(address, size, PROT_READ | PROT_WRITE, flags, -1, 0);
    CHECK(pages != MAP_FAILED);
    return buffer_at(pages, size);
}

buffer new_pages(size_t size) {
    return map_pages(NULL, size, 0);
}

void replace_pages(buffer pages) {
    map_pages(bytes_of(pages), pages.size, MAP_FIXED);
}

buffer buffer_at(void *address, size_t size) {
    return (buffer){.addr = (uintptr_t)address, .size = size};
}

buffer slice(buffer whole, size_t offset, size_t size) {
    return (buffer){.addr = whole.addr + offset, .size = size, .priv = whole.priv};
}

buffer slot(buffer whole, size_t index, size_t slot_size) {
    CHECK((index + 1) * slot_size <= whole.size);
    return slice(whole, index * slot_size, slot_size);
}

buffer without_key(buffer range) {
    return buffer_at(bytes_of(range), range.size);
}

uint8_t *bytes_of(buffer range) {
    return (uint8_t *)range.addr;
}

buffer look_up(buffer range) {
    const struct photon_buffer_priv_t *key;
    OK(photon_get_buffer_private(bytes_of(range), range.size, &key));
    range.priv = *key;
    return range;
}

buffer register_range(buffer range) {
    OK(photon_register_buffer(bytes_of(range), range.size));
    return look_up(range);
}

void unregister_range(buffer range) {
    OK(photon_unregister_buffer(bytes_of(range), range.size));
}

bool is_registered(buffer range) {
    const struct photon_buffer_priv_t *key = &range.priv;
    int result = photon_get_buffer_private(bytes_of(range), range.size, &key);
    CHECK(key != &range.priv);
    CHECK_EQ(result, key ? PHOTON_OK : PHOTON_ERROR);
    return key != NULL;
}

buffer buffer_of(int peer, buffer mine) {
    buffer all[MAX_RANKS];
    allgather(&mine, all, sizeof mine);
    return all[peer];
}

uint64_t pattern(int rank, size_t message) {
    return (uint64_t)rank << 52 | (uint64_t)message << 32;
}

/* Fibonacci hashing, made odd because BLANK is even. */
static uint8_t byte_at(uint64_t position) {
    return (uint8_t)(position * UINT64_C(0x9e3779b97f4a7c15) >> 56) | 1;
}

buffer fill(buffer range, uint64_t with) {
    uint8_t *bytes = bytes_of(range);
    for (size_t i = 0; i < range.size; i++)
        bytes[i] = byte_at(with + i);
    return range;
}

void blank(buffer range) {
    memset(bytes_of(range), BLANK, range.size);
}

static _Noreturn void fail_at_byte(buffer range, size_t index, uint8_t found, uint8_t expected) {
    fail("byte %zu of %zu is %#x, not %#x (blank is %#x)", index, (size_t)range.size, found,
         expected, BLANK);
}

void check_pattern(buffer range, uint64_t expected) {
    const uint8_t *bytes = bytes_of(range);
    for (size_t i = 0; i < range.size; i++)
        if (bytes[i] != byte_at(expected + i))
            fail_at_byte(range, i, bytes[i], byte_at(expected + i));
}

void check_blank(buffer range) {
    const uint8_t *bytes = bytes_of(range);
    for (size_t i = 0; i < range.size; i++)
        if (bytes[i] != BLANK)
            fail_at_byte(range, i, bytes[i], BLANK);
}

void await_each_byte(buffer range, uint64_t expected) {
    const volatile uint8_t *bytes = bytes_of(range);
    for (size_t i = 0; i < range.size; i++)
        while (bytes[i] != byte_at(expected + i))
            sched_yield();
    atomic_thread_fence(memory_order_acquire);
}

void await_pattern(buffer range, uint64_t expected) {
    size_t last_word = range.size > sizeof(uint64_t) ? range.size - sizeof(uint64_t) : 0;
    await_each_byte(slice(range, last_word, range.size - last_word), expected + last_word);
    check_pattern(range, expected);
}

void await_announced_pattern(buffer range, uint64_t expected) {
    (list_has(settings.transport, "fabric") ? await_each_byte : await_pattern)(range, expected);
}
