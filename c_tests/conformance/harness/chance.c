#include "chance.h"

#include "job.h"

static uint64_t scramble(uint64_t word) {
    for (int round = 0; round < 2; round++)
        word = (word ^ word >> 32) * UINT64_C(0x9e3779b97f4a7c15);
    return word ^ word >> 29;
}

chance new_chance(uint64_t stream) {
    return (chance){scramble(scramble((uint64_t)settings.seed) + stream)};
}

uint64_t below(chance *source, uint64_t bound) {
    return scramble(++source->state) % bound;
}

size_t any_magnitude(chance *source, size_t most) {
    size_t low = (size_t)1 << below(source, 64 - __builtin_clzl(most));
    size_t size = low + below(source, low);
    return size < most ? size : most;
}
