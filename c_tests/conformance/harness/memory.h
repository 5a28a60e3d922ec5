/* Buffers between guard bytes, and the patterns that show what was moved. */
#ifndef CONFORMANCE_MEMORY_H
#define CONFORMANCE_MEMORY_H

#include <photon.h>
#include <stdbool.h>
#include <stddef.h>

typedef struct photon_buffer_t buffer;

/* New buffers are blank. Their guards lie outside any registration. Main thread only. */
buffer new_unregistered(size_t size);
buffer new_registered(size_t size);

/* Checks the guards of every buffer made so far. */
void check_guards(void);

/* Whole pages, without guards, for cases that change the mapping. */
buffer new_pages(size_t size);

/* Puts fresh pages at the same address, as freeing and allocating again can. */
void replace_pages(buffer pages);

#define BYTES_IN(variable) buffer_at(&(variable), sizeof(variable))
buffer buffer_at(void *address, size_t size);
buffer slice(buffer whole, size_t offset, size_t size);
buffer slot(buffer whole, size_t index, size_t slot_size);
buffer without_key(buffer range);
uint8_t *bytes_of(buffer range);

/* Both give the range with its key filled in. */
buffer look_up(buffer range);
buffer register_range(buffer range);
void unregister_range(buffer range);
bool is_registered(buffer range);

/* Collective: each rank offers one of its buffers and gets that of `peer`. */
buffer buffer_of(int peer, buffer mine);

/*
 * A pattern is a position in one endless stream of bytes, none of them blank. So the part of a
 * pattern that starts at `offset` is `pattern + offset`.
 */
uint64_t pattern(int rank, size_t message);

/* Gives the range back. */
buffer fill(buffer range, uint64_t with);
void blank(buffer range);
void check_pattern(buffer range, uint64_t expected);
void check_blank(buffer range);

/* Watches the last word of a put, without calling Photon. Once that is there, all of it must be. */
void await_pattern(buffer range, uint64_t expected);

/* The same for puts with a remote id, which an adapter that keeps no order may land in any. */
void await_announced_pattern(buffer range, uint64_t expected);

/* The same for bytes that may land in any order: those of a get. */
void await_each_byte(buffer range, uint64_t expected);

#endif
