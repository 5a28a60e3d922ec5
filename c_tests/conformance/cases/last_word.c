/* A program that sees the last word of a put sees all of that put, and every earlier one. */
#include "harness/harness.h"

#include <sched.h>
#include <stdatomic.h>

enum { WORD = sizeof(uint64_t) };

/* On each side of every length at which a transport changes its route. */
static const size_t SIZES[] = {
    16, 104, 136, 4 * KIB, 9 * KIB, 32 * KIB + 8, 200 * KIB, 512 * KIB + 8, 2 * MIB,
};
#define LONGEST (2 * MIB)

static struct way {
    int flags;
    bool target_probes;
} const WAYS[] = {{0, true}, {NO_RCE, true}, {0, false}, {NO_RCE, false}};

static void fill_with_word(buffer range, uint64_t value) {
    for (size_t i = 0; i < range.size / WORD; i++)
        ((uint64_t *)bytes_of(range))[i] = value;
}

/* It looks from the end, since the words next to the last are the likeliest to be late. */
static void watch_last_word(buffer range, uint64_t value, bool probes) {
    const _Atomic uint64_t *words = (const _Atomic uint64_t *)bytes_of(range);
    size_t last = range.size / WORD - 1;
    for (unsigned looks = 1; atomic_load(&words[last]) != value; looks++) {
        if (probes)
            try_probe(PHOTON_ANY_SOURCE, EVQ, NULL);
        if (looks % 4096 == 0)
            sched_yield();
    }
    for (size_t i = last; i-- > 0;)
        if (atomic_load_explicit(&words[i], memory_order_relaxed) != value)
            fail("word %zu of %zu landed after the last", i, last + 1);
}

/* With `parts` 2, the last word is a put of its own. */
static void check_every_size_and_way(buffer mine, int parts) {
    buffer theirs = buffer_of(next_rank, mine);
    uint64_t value = 0;
    for (size_t turn = 0; turn < COUNT_OF(SIZES) * COUNT_OF(WAYS) * scaled(5); turn++) {
        struct way way = WAYS[turn / COUNT_OF(SIZES) % COUNT_OF(WAYS)];
        buffer range = slice(mine, 0, SIZES[turn % COUNT_OF(SIZES)]);
        size_t cut = parts == 2 ? range.size - WORD : 0;
        if (value++, my_rank == 0)
            fill_with_word(range, value);
        barrier();
        if (my_rank == 0) {
            if (cut > 0)
                PUT(1, slice(range, 0, cut), theirs, 0, 0, NO_LCE | NO_RCE);
            PUT(1, slice(range, cut, range.size - cut), slice(theirs, cut, 0), 1, 2, way.flags);
            expect_local(1);
            await_no_requests();
        } else {
            watch_last_word(range, value, way.target_probes);
            if (!way.flags)
                expect_remote(2, 0);
        }
    }
}

CASE(of_a_put_lands_last, EXACTLY(2)) {
    start();
    check_every_size_and_way(new_registered(LONGEST), 1);
}

CASE(of_a_put_into_the_pool_lands_last, EXACTLY(2)) {
    start();
    check_every_size_and_way(pool_alloc(LONGEST), 1);
}

CASE(lands_after_earlier_puts, EXACTLY(2)) {
    start();
    check_every_size_and_way(new_registered(LONGEST), 2);
    check_every_size_and_way(pool_alloc(LONGEST), 2);
}
