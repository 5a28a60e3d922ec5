/* Random choices that a job's seed decides. */
#ifndef CONFORMANCE_CHANCE_H
#define CONFORMANCE_CHANCE_H

#include <stddef.h>
#include <stdint.h>

typedef struct {
    uint64_t state;
} chance;

/* Ranks that name the same stream get the same numbers. */
chance new_chance(uint64_t stream);

/* From 0 to `bound - 1`. */
uint64_t below(chance *source, uint64_t bound);

/* From 1 to `most`, with each power of two as likely as any other. */
size_t any_magnitude(chance *source, size_t most);

#endif
