/* Atomics on one word of 32 or 64 bits, and photon_wait_until. */
#include "harness/harness.h"

#include <string.h>

/* Local peers work on the pool's memory themselves, and ask the owner to work on any other. */
static buffer (*const ALLOCATORS[])(size_t) = {new_registered, pool_alloc};

#define FOR_EACH_WORD_TYPE(type)                                                                   \
    for (photon_datatype type = PHOTON_INT32; type <= PHOTON_UINT64; type++)

/* A word at the very end of its registration, so that an access which is too wide is refused. */
struct word {
    int owner;
    buffer memory;
    uint64_t offset;
    photon_datatype type;
};

static buffer zeroed(buffer range) {
    memset(bytes_of(range), 0, range.size);
    return range;
}

static bool is_signed(photon_datatype type) {
    return type == PHOTON_INT32 || type == PHOTON_INT64;
}

/* The value that a word of this type has once it is given `bits`, widened as C would. */
static uint64_t as_type(uint64_t bits, photon_datatype type) {
    if (element_size(type) == 8)
        return bits;
    return is_signed(type) ? (uint64_t)(int32_t)bits : (uint32_t)bits;
}

static bool is_less(uint64_t left, uint64_t right, photon_datatype type) {
    return is_signed(type) ? (int64_t)left < (int64_t)right : left < right;
}

/* Room for a fetched value, which shows if more than the word's size is written. */
union fetched {
    uint64_t wide;
    uint32_t narrow[2];
};

static uint64_t value_of(union fetched fetched, photon_datatype type) {
    if (element_size(type) == 8)
        return fetched.wide;
    CHECK_EQ(fetched.narrow[1], UINT32_MAX);
    return as_type(fetched.narrow[0], type);
}

enum form { POSTED, WAITING, BY_REQUEST, FORMS };

static uint64_t fetch(struct word at, photon_atomic_op op, uint64_t operand, enum form form) {
    union fetched previous = {UINT64_MAX};
    photon_rid request;
    OK(photon_atomic_fetch(at.owner, &at.memory, at.offset, at.type, op, operand, &previous,
                           form == BY_REQUEST ? &request : NULL));
    if (form == BY_REQUEST)
        OK(photon_wait(request));
    return value_of(previous, at.type);
}

static void update(struct word at, photon_atomic_op op, uint64_t operand) {
    OK(photon_atomic_update(at.owner, &at.memory, at.offset, at.type, op, operand));
}

static uint64_t swap_if(struct word at, uint64_t expected, uint64_t desired, enum form form) {
    union fetched previous = {UINT64_MAX};
    photon_rid request;
    OK(photon_atomic_compare_swap(at.owner, &at.memory, at.offset, at.type, expected, desired,
                                  form == POSTED ? NULL : &previous,
                                  form == BY_REQUEST ? &request : NULL));
    if (form == BY_REQUEST)
        OK(photon_wait(request));
    return value_of(previous, at.type);
}

static uint64_t combined(uint64_t word, photon_atomic_op op, uint64_t operand,
                         photon_datatype type) {
    switch (op) {
    case PHOTON_ATOMIC_MIN: return is_less(operand, word, type) ? operand : word;
    case PHOTON_ATOMIC_MAX: return is_less(word, operand, type) ? operand : word;
    case PHOTON_ATOMIC_SUM: return as_type(word + operand, type);
    case PHOTON_ATOMIC_AND: return word & operand;
    case PHOTON_ATOMIC_OR: return word | operand;
    case PHOTON_ATOMIC_XOR: return word ^ operand;
    default: return operand;
    }
}

/* In both widths the first has its top bit set and the second has not, and their sum carries. */
static const uint64_t VALUES[] = {0xf0000001f000000c, 0x7000000270000005};

static void check_each_operation(struct word at, enum form form, uint64_t before,
                                 uint64_t operand) {
    const photon_atomic_op ops[] = {PHOTON_ATOMIC_MIN, PHOTON_ATOMIC_MAX, PHOTON_ATOMIC_SUM,
                                    PHOTON_ATOMIC_AND, PHOTON_ATOMIC_OR,  PHOTON_ATOMIC_XOR,
                                    PHOTON_ATOMIC_SWAP};
    update(at, PHOTON_ATOMIC_SWAP, before);
    for (size_t i = 0; i < COUNT_OF(ops); i++) {
        if (form == POSTED)
            update(at, ops[i], operand);
        else
            CHECK_EQ(fetch(at, ops[i], operand, form), before);
        CHECK_EQ(fetch(at, PHOTON_ATOMIC_SWAP, before, WAITING),
                 combined(before, ops[i], operand, at.type));
    }
    uint64_t missed = swap_if(at, operand, 1, form), hit = swap_if(at, before, operand, form);
    CHECK(form == POSTED || (missed == before && hit == before));
    CHECK_EQ(fetch(at, PHOTON_ATOMIC_SWAP, 0, WAITING), operand);
}

CASE(every_type_and_operation_in_every_form, .max_ranks = 2) {
    start();
    for (size_t i = 0; i < COUNT_OF(ALLOCATORS); i++) {
        buffer own = zeroed(ALLOCATORS[i](16)), memory = buffer_of(next_rank, own);
        FOR_EACH_WORD_TYPE(type) {
            struct word at = {next_rank, memory, 16 - element_size(type), type};
            uint64_t high = as_type(VALUES[0], type), low = as_type(VALUES[1], type);
            for (enum form form = POSTED; form < FORMS; form++)
                check_each_operation(at, form, form % 2 ? high : low, form % 2 ? low : high);
        }
        barrier();
        CHECK(memcmp(bytes_of(own), (uint8_t[16]){0}, 16) == 0);
    }
}

/* The lock is a ticket lock. Its holder hands it on by an atomic in every rank's own memory. */
CASE(lock_of_atomics_and_waits_keeps_a_counter_exact) {
    enum { TICKETS = 0, SERVING = 4, COUNTER = 8 };
    start();
    uint64_t turns = 3 + scaled(200) / rank_count / rank_count;
    for (size_t i = 0; i < COUNT_OF(ALLOCATORS); i++) {
        buffer own = zeroed(ALLOCATORS[i](16)), all[MAX_RANKS];
        allgather(&own, all, sizeof own);
        struct word tickets = {0, all[0], TICKETS, PHOTON_UINT32};
        struct word counter = {0, all[0], COUNTER, PHOTON_UINT64};
        for (uint64_t turn = 0; turn < turns; turn++) {
            uint64_t ticket = fetch(tickets, PHOTON_ATOMIC_SUM, 1, WAITING);
            OK(photon_wait_until(bytes_of(own) + SERVING, PHOTON_UINT32, PHOTON_CMP_EQ, ticket,
                                 -1));
            CHECK_EQ(fetch(counter, PHOTON_ATOMIC_SWAP, ticket + 1, WAITING), ticket);
            for (int rank = 0; rank < rank_count; rank++)
                update((struct word){rank, all[rank], SERVING, PHOTON_UINT32}, PHOTON_ATOMIC_MAX,
                       ticket + 1);
        }
        OK(photon_barrier());
        CHECK_EQ(fetch(counter, PHOTON_ATOMIC_OR, 0, WAITING), turns * rank_count);
    }
}

CASE(each_comparison_heeds_the_sign_and_the_width, EXACTLY(1)) {
    start();
    FOR_EACH_WORD_TYPE(type) {
        uint64_t high = as_type(VALUES[0], type), low = as_type(VALUES[1], type);
        union fetched word = {high};
        if (element_size(type) == 4)
            word = (union fetched){.narrow = {high, 12345}};
        const uint64_t values[] = {high, low};
        for (size_t i = 0; i < COUNT_OF(values); i++) {
            bool less = is_less(high, values[i], type), equal = high == values[i];
            const bool holds[] = {
                [PHOTON_CMP_EQ] = equal, [PHOTON_CMP_NE] = !equal,
                [PHOTON_CMP_LT] = less,  [PHOTON_CMP_LE] = less || equal,
                [PHOTON_CMP_GE] = !less, [PHOTON_CMP_GT] = !less && !equal,
            };
            for (photon_comparison how = PHOTON_CMP_EQ; how <= PHOTON_CMP_GE; how++)
                CHECK_EQ(photon_wait_until(&word, type, how, values[i], how % 2),
                         holds[how] ? PHOTON_OK : PHOTON_ERROR_TIMEOUT);
        }
    }
}

/* Rank 1 is asleep by the time of each change. The last two may wake nobody. */
CASE(sleeper_sees_atomics_and_puts_of_every_kind, EXACTLY(2)) {
    start();
    buffer source = new_registered(MEDIUM);
    for (size_t i = 0; i < COUNT_OF(ALLOCATORS); i++) {
        buffer own = zeroed(ALLOCATORS[i](MEDIUM)), target = buffer_of(1, own);
        struct word last = {1, target, MEDIUM - 8, PHOTON_UINT64};
        for (uint64_t step = 1; step <= 4; step++) {
            barrier();
            if (my_rank == 1) {
                OK(photon_wait_until(bytes_of(own) + last.offset, PHOTON_UINT64, PHOTON_CMP_GE,
                                     step, -1));
                if (step == 4)
                    check_pattern(slice(own, 0, last.offset), pattern(0, step));
                if (step == 2)
                    expect_remote(2, 0);
                continue;
            }
            memcpy(bytes_of(fill(source, pattern(0, step))) + last.offset, &step, 8);
            sleep_ms(5);
            if (step == 1)
                update(last, PHOTON_ATOMIC_SUM, 1);
            else if (step == 4)
                PUT(1, source, target, 0, 0, NO_LCE | NO_RCE);
            else
                PUT(1, slice(source, last.offset, 8), slice(target, last.offset, 8), 0, step,
                    step == 2 ? NO_LCE : NO_LCE | NO_RCE);
            OK(photon_flush(1));
        }
        barrier();
    }
}

static _Atomic uint32_t flag;

static void store_later(int value) {
    linger();
    flag = value;
}

CASE(sleeper_sees_a_plain_store_of_another_thread, EXACTLY(1)) {
    start();
    pthread_t storer = spawn(store_later, 9);
    OK(photon_wait_until((void *)&flag, PHOTON_UINT32, PHOTON_CMP_EQ, 9, -1));
    join(storer);
}

static void wait_in_vain(int unused) {
    (void)unused;
    FAILS_WITH(PHOTON_ERROR_NOINIT,
               photon_wait_until((void *)&flag, PHOTON_UINT32, PHOTON_CMP_NE, 0, -1));
}

CASE(finalize_ends_a_wait, EXACTLY(1), .may_print = true) {
    start();
    pthread_t waiter = spawn(wait_in_vain, 0);
    linger();
    finalize();
    join(waiter);
}

CASE(wait_sees_the_last_atomic_of_a_rank_and_then_fails, EXACTLY(2), .may_print = true) {
    start();
    buffer own = zeroed(new_registered(8)), target = buffer_of(0, own);
    if (my_rank == 1) {
        update((struct word){0, target, 0, PHOTON_INT64}, PHOTON_ATOMIC_MIN, -1);
    } else {
        OK(photon_wait_until(bytes_of(own), PHOTON_INT64, PHOTON_CMP_LT, 0, -1));
        FAILS(photon_wait_until(bytes_of(own), PHOTON_INT64, PHOTON_CMP_GT, 0, -1));
        check_contains(photon_last_error(), "every other rank");
    }
    finalize();
}

CASE(bad_arguments_change_nothing, .max_ranks = 2, .may_print = true) {
    start();
    const photon_atomic_op add = PHOTON_ATOMIC_SUM;
    const uint64_t too_wide[] = {(uint64_t)UINT32_MAX + 1, (uint64_t)INT32_MIN - 1};
    buffer own = new_registered(16), remote = buffer_of(next_rank, own);
    uint64_t previous;
    photon_rid request;
    FAILS(photon_atomic_update(next_rank, &remote, 2, PHOTON_UINT32, add, 1));
    FAILS(photon_atomic_update(next_rank, &remote, 4, PHOTON_UINT64, add, 1));
    FAILS(photon_atomic_update(next_rank, &remote, -8, PHOTON_UINT64, add, 1));
    FAILS(photon_atomic_update(next_rank, &remote, 0, PHOTON_INT16, add, 1));
    FAILS(photon_atomic_update(next_rank, &remote, 0, PHOTON_DOUBLE, add, 1));
    FAILS(photon_atomic_update(next_rank, &remote, 0, PHOTON_INT64, PHOTON_ATOMIC_LAST, 1));
    FAILS(photon_atomic_fetch(next_rank, &remote, 0, PHOTON_INT64, add, 1, NULL, NULL));
    FAILS(photon_atomic_compare_swap(next_rank, &remote, 0, PHOTON_INT64, 0, 1, NULL, &request));
    CHECK_EQ(request, 0);
    for (size_t i = 0; i < COUNT_OF(too_wide); i++) {
        FAILS(photon_atomic_update(next_rank, &remote, 0, PHOTON_INT32, add, too_wide[i]));
        FAILS(photon_atomic_compare_swap(next_rank, &remote, 0, PHOTON_UINT32, 0, too_wide[i], NULL,
                                         NULL));
        FAILS(photon_wait_until(bytes_of(own), PHOTON_UINT32, PHOTON_CMP_NE, too_wide[i], -1));
    }
    FAILS(photon_wait_until(bytes_of(own) + 4, PHOTON_INT64, PHOTON_CMP_NE, 0, -1));
    FAILS(photon_wait_until(bytes_of(own), PHOTON_INT64, 0, 0, -1));
    FAILS(photon_wait_until(bytes_of(own), PHOTON_INT64, PHOTON_CMP_NE, 0, -2));

    /* Only the owner may know that these are out of range. */
    FAILS(photon_atomic_fetch(next_rank, &remote, 16, PHOTON_UINT32, add, 1, &previous, NULL));
    expect_failed_operation(photon_atomic_update(next_rank, &remote, 16, PHOTON_UINT32, add, 1), 0,
                            next_rank);
    barrier();
    check_blank(own);
}
