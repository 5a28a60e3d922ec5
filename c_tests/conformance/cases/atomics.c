/* photon_atomic, fetch-and-add and compare-and-swap, on ordinary memory and on the pool's. */
#include "harness/harness.h"

#include <stdlib.h>
#include <string.h>

/* Local peers work on the pool's memory themselves, and ask the owner to work on any other. */
static buffer (*const ALLOCATORS[])(size_t) = {new_registered, pool_alloc};

static buffer zeroed(buffer range) {
    memset(bytes_of(range), 0, range.size);
    return range;
}

static void check_atomic(buffer target, buffer next_target, size_t count, photon_datatype type,
                         photon_atomic_op op) {
    static const photon_coll_op same_op[] = {[PHOTON_ATOMIC_MIN] = PHOTON_COLL_OP_MIN,
                                             [PHOTON_ATOMIC_MAX] = PHOTON_COLL_OP_MAX,
                                             [PHOTON_ATOMIC_SUM] = PHOTON_COLL_OP_SUM,
                                             [PHOTON_ATOMIC_AND] = PHOTON_COLL_OP_BAND,
                                             [PHOTON_ATOMIC_OR] = PHOTON_COLL_OP_BOR,
                                             [PHOTON_ATOMIC_XOR] = PHOTON_COLL_OP_BXOR};
    /* One element in, so that the short types start inside a word. */
    size_t offset = element_size(type), size = count * offset;
    buffer source = buffer_at(malloc(size + 1), size), expected = buffer_at(malloc(size + 1), size);
    CHECK(source.addr && expected.addr);
    blank(slice(target, 0, size + 2 * offset));
    fill_elements(slice(target, offset, size), type, 100);
    barrier();

    ATOMIC(next_rank, fill_elements(source, type, my_rank), slice(next_target, offset, size), type,
           op, 1, 2, 0);
    expect_local(1);
    expect_remote(2, previous_rank);
    if (op == PHOTON_ATOMIC_SWAP)
        fill_elements(expected, type, previous_rank);
    else
        combine_elements(fill_elements(expected, type, 100),
                         fill_elements(source, type, previous_rank), type, same_op[op]);
    check_elements(slice(target, offset, size), expected, type);
    check_blank(slice(target, 0, offset));
    check_blank(slice(target, offset + size, offset));
    free(bytes_of(source));
    free(bytes_of(expected));
}

CASE(every_type_and_operation_combines_each_element, .max_ranks = 3) {
    size_t many = 5000 + scaled(70000);
    start();
    for (size_t i = 0; i < COUNT_OF(ALLOCATORS); i++) {
        buffer target = ALLOCATORS[i](8 * (many + 2)), next_target = buffer_of(next_rank, target);
        for (photon_datatype type = 0; type <= PHOTON_DOUBLE; type++) {
            for (photon_atomic_op op = PHOTON_ATOMIC_MIN; op < PHOTON_ATOMIC_LAST; op++)
                check_atomic(target, next_target, 21, type, op);
            photon_atomic_op first = type < PHOTON_FLOAT ? PHOTON_ATOMIC_AND : PHOTON_ATOMIC_SWAP;
            for (photon_atomic_op op = first; op <= PHOTON_ATOMIC_SWAP; op++)
                check_atomic(target, next_target, 21, type, op);
        }
        check_atomic(target, next_target, 0, PHOTON_INT32, PHOTON_ATOMIC_SUM);
        check_atomic(target, next_target, many, PHOTON_DOUBLE, PHOTON_ATOMIC_SUM);
    }
}

static void check_ids_follow_the_flags(buffer word) {
    uint64_t one = 1;
    const int flags[] = {0, NO_LCE, NO_RCE, NO_LCE | NO_RCE};
    for (uint64_t i = 0; i < COUNT_OF(flags); i++)
        ATOMIC(next_rank, BYTES_IN(one), word, PHOTON_UINT64, PHOTON_ATOMIC_SUM, i / 2, ~i,
               flags[i]);
    expect_locals(2);
    expect_remote(UINT64_MAX, previous_rank);
    expect_remote(UINT64_MAX - 1, previous_rank);
    await_no_requests();
}

/* Nothing is awaited between the posts, and each would give another result out of turn. */
static void check_order_with_puts_and_gets(buffer next_target, buffer source, size_t size) {
    uint64_t *words = (uint64_t *)zeroed(source).addr, five = 5, added, swapped;
    buffer word = slice(next_target, size - 8, 8), fetched = slice(source, size, 8);
    photon_rid add, swap;
    words[size / 8 - 1] = 1000;
    PUT(next_rank, slice(source, 0, size), next_target, 0, 7, NO_LCE);
    ATOMIC(next_rank, BYTES_IN(five), word, PHOTON_UINT64, PHOTON_ATOMIC_SUM, 0, 8, NO_LCE);
    OK(photon_fetch_add(next_rank, &word, UINT64_MAX, &added, &add));
    OK(photon_compare_swap(next_rank, &word, 1004, 42, &swapped, &swap));
    await_done(direct_get(next_rank, fetched, word));
    OK(photon_wait(swap));
    await_done(add);
    CHECK_EQ(added, 1005);
    CHECK_EQ(swapped, 1004);
    CHECK_EQ(words[size / 8], 42);
    CHECK_EQ(compare_swap(next_rank, word, 41, 0), 42);

    ATOMIC(next_rank, BYTES_IN(five), word, PHOTON_UINT64, PHOTON_ATOMIC_SUM, 0, 9, NO_LCE);
    await_done(direct_put(next_rank, fetched, word));
    CHECK_EQ(fetch_add(next_rank, word, 0), 42);
    for (uint64_t id = 7; id <= 9; id++)
        expect_remote(id, previous_rank);
    await_no_requests();
}

CASE(ids_and_order_are_those_of_a_put, .max_ranks = 3) {
    start();
    buffer source = new_registered(LARGE + 8);
    for (size_t i = 0; i < COUNT_OF(ALLOCATORS); i++) {
        buffer next_target = buffer_of(next_rank, zeroed(ALLOCATORS[i](LARGE)));
        check_ids_follow_the_flags(slice(next_target, 0, 8));
        CHECK_EQ(fetch_add(next_rank, slice(next_target, 0, 8), 0), 4);
        FOR_EACH_SIZE(size)
            check_order_with_puts_and_gets(next_target, source, size);
    }
}

enum { OWNER = 0, THREADS = 2, BURST = 16, REALS = 64 };

struct counters {
    uint64_t counter, tickets;
    double reals[REALS];
};

static struct {
    buffer counter, tickets, reals;
    size_t rounds;
    _Atomic uint64_t ticket_sum;
} contest;

/* Each round adds BURST + 2 to the counter, by each kind of call, and BURST to each real. */
static void add_to_the_counters(int thread) {
    uint64_t one = 1;
    double ones[REALS];
    (void)thread;
    for (int i = 0; i < REALS; i++)
        ones[i] = 1;
    for (size_t round = 0; round < contest.rounds; round++) {
        for (int i = 0; i < BURST; i++) {
            ATOMIC(OWNER, BYTES_IN(one), contest.counter, PHOTON_UINT64, PHOTON_ATOMIC_SUM, 0, 0,
                   NO_LCE | NO_RCE);
            ATOMIC(OWNER, BYTES_IN(ones), contest.reals, PHOTON_DOUBLE, PHOTON_ATOMIC_SUM, 0, 0,
                   NO_LCE | NO_RCE);
        }
        contest.ticket_sum += fetch_add(OWNER, contest.tickets, 1);
        uint64_t guess = fetch_add(OWNER, contest.counter, 1) + 1;
        /* A failed swap is made up for, since retrying takes too long with so many rivals. */
        if (compare_swap(OWNER, contest.counter, guess, guess + 1) != guess)
            fetch_add(OWNER, contest.counter, 1);
    }
}

/* With --hosts, the adders come by shared memory and by the network at once. */
CASE(two_threads_on_every_rank_add_to_one_counter_exactly) {
    start();
    contest.rounds = 2 + scaled(400) / rank_count;
    uint64_t rounds = contest.rounds * THREADS * rank_count;
    for (size_t i = 0; i < COUNT_OF(ALLOCATORS); i++) {
        buffer whole = buffer_of(OWNER, zeroed(ALLOCATORS[i](sizeof(struct counters))));
        contest.counter = slice(whole, offsetof(struct counters, counter), 8);
        contest.tickets = slice(whole, offsetof(struct counters, tickets), 8);
        contest.reals = slice(whole, offsetof(struct counters, reals), 8 * REALS);
        contest.ticket_sum = 0;
        check_transport_to(OWNER);
        barrier();
        run_threads(add_to_the_counters, THREADS);

        uint64_t mine = contest.ticket_sum, sums[MAX_RANKS], total = 0;
        allgather(&mine, sums, sizeof mine);
        for (int rank = 0; rank < rank_count; rank++)
            total += sums[rank];
        CHECK_EQ(total, rounds * (rounds - 1) / 2);
        if (my_rank == OWNER) {
            const struct counters *counters = (struct counters *)whole.addr;
            CHECK_EQ(counters->counter, (BURST + 2) * rounds);
            for (int j = 0; j < REALS; j++)
                CHECK_EQ(counters->reals[j], BURST * rounds);
        }
    }
}

static void check_bad_arguments(buffer remote) {
    const photon_atomic_op sum = PHOTON_ATOMIC_SUM;
    _Alignas(16) uint64_t words[4] = {1, 1, 1, 1}, previous;
    buffer local = BYTES_IN(words), crooked = slice(remote, 4, 32);
    photon_rid id;
    FAILS(try_atomic(rank_count, local, remote, PHOTON_INT64, sum, 1, 2, 0));
    FAILS(photon_atomic(next_rank, NULL, &remote, PHOTON_INT64, sum, 1, 2, 0));
    FAILS(photon_atomic(next_rank, &local, NULL, PHOTON_INT64, sum, 1, 2, 0));
    FAILS(try_atomic(next_rank, buffer_at(NULL, 8), remote, PHOTON_INT64, sum, 1, 2, 0));
    FAILS(try_atomic(next_rank, slice(local, 0, 12), remote, PHOTON_INT64, sum, 1, 2, 0));
    FAILS(try_atomic(next_rank, local, crooked, PHOTON_INT64, sum, 1, 2, 0));
    FAILS(try_atomic(next_rank, local, remote, PHOTON_INT64, 0, 1, 2, 0));
    FAILS(try_atomic(next_rank, local, remote, PHOTON_INT64, PHOTON_ATOMIC_LAST, 1, 2, 0));
    FAILS(try_atomic(next_rank, local, remote, PHOTON_DOUBLE, PHOTON_ATOMIC_XOR, 1, 2, 0));
    for (photon_datatype type = PHOTON_FLOAT_COMPLEX; type <= PHOTON_DATATYPE_LAST; type++)
        FAILS(try_atomic(next_rank, local, remote, type, sum, 1, 2, 0));

    FAILS(photon_fetch_add(-1, &remote, 1, &previous, &id));
    FAILS(photon_fetch_add(next_rank, NULL, 1, &previous, &id));
    FAILS(photon_fetch_add(next_rank, &crooked, 1, &previous, &id));
    FAILS(photon_fetch_add(next_rank, &remote, 1, &previous, NULL));
    FAILS(photon_compare_swap(next_rank, &crooked, 0, 1, &previous, &id));
}

/* A refusal may fail the connection, so each attempt gets a freshly started library. */
CASE(bad_arguments_and_refused_ranges_touch_nothing, .max_ranks = 2, .may_print = true) {
    for (int attempt = 0; attempt < 3; attempt++) {
        start();
        buffer target = new_registered(64), remote = buffer_of(next_rank, target);
        uint64_t words[2] = {1, 1};
        photon_rid id;
        if (my_rank == 0 && attempt == 0) {
            check_bad_arguments(remote);
            expect_failed_operation(try_atomic(next_rank, BYTES_IN(words), slice(remote, 56, 16),
                                               PHOTON_INT64, PHOTON_ATOMIC_SUM, 1, 2, NO_RCE),
                                    1, next_rank);
        } else if (my_rank == 0) {
            buffer word = slice(remote, attempt == 1 ? 64 : 0, 8);
            if (attempt == 2)
                word.priv = (struct photon_buffer_priv_t){~word.priv.key0, ~word.priv.key1};
            expect_failed_request(photon_fetch_add(next_rank, &word, 1, words, &id), &id);
        }
        barrier();
        expect_no_event(PHOTON_PROBE_ANY);
        check_blank(target);
        finalize();
    }
}
