#include "elements.h"

#include "case.h"

#include <complex.h>

#define INTEGER_TYPES(X)                                                                           \
    X(PHOTON_INT8, int8_t)                                                                         \
    X(PHOTON_UINT8, uint8_t)                                                                       \
    X(PHOTON_INT16, int16_t)                                                                       \
    X(PHOTON_UINT16, uint16_t)                                                                     \
    X(PHOTON_INT32, int32_t)                                                                       \
    X(PHOTON_UINT32, uint32_t)                                                                     \
    X(PHOTON_INT64, int64_t)                                                                       \
    X(PHOTON_UINT64, uint64_t)
#define REAL_TYPES(X)                                                                              \
    X(PHOTON_FLOAT, float)                                                                         \
    X(PHOTON_DOUBLE, double)                                                                       \
    X(PHOTON_LONG_DOUBLE, long double)
#define COMPLEX_TYPES(X)                                                                           \
    X(PHOTON_FLOAT_COMPLEX, float complex)                                                         \
    X(PHOTON_DOUBLE_COMPLEX, double complex)                                                       \
    X(PHOTON_LONG_DOUBLE_COMPLEX, long double complex)

/* Runs `statement` for each index `i`, if `type` is `name`. `a` and `b` are the elements. */
#define EACH(name, T, first, second, statement)                                                    \
    if (type == name) {                                                                            \
        T *a = (T *)first.addr, *b = (T *)second.addr;                                             \
        (void)b;                                                                                   \
        for (size_t i = 0; i < first.size / sizeof(T); i++)                                        \
            statement;                                                                             \
    }

size_t element_size(photon_datatype type) {
#define SIZE(name, T) [name] = sizeof(T),
    static const size_t sizes[] = {INTEGER_TYPES(SIZE) REAL_TYPES(SIZE) COMPLEX_TYPES(SIZE)};
    return sizes[type];
}

bool op_applies(photon_coll_op op, photon_datatype type) {
    switch (op) {
    case PHOTON_COLL_OP_SUM:
    case PHOTON_COLL_OP_PROD: return true;
    case PHOTON_COLL_OP_MIN:
    case PHOTON_COLL_OP_MAX: return type <= PHOTON_DOUBLE || type == PHOTON_LONG_DOUBLE;
    case PHOTON_COLL_OP_BAND:
    case PHOTON_COLL_OP_BOR:
    case PHOTON_COLL_OP_BXOR: return type <= PHOTON_UINT64;
    default: return false;
    }
}

static uint64_t scramble(uint64_t seed, size_t index) {
    uint64_t bits = ((seed + 1) << 32 | index) * UINT64_C(0x9e3779b97f4a7c15);
    bits = (bits ^ bits >> 31) * UINT64_C(0xbf58476d1ce4e5b9);
    return bits ^ bits >> 29;
}

buffer fill_elements(buffer range, photon_datatype type, uint64_t seed) {
    static const float reals[] = {-2, -1, -0.5, 0.5, 1, 2};
    static const float complex complexes[] = {1 + I, 1 - I, -1 + I, 2, -I};
#define ONE_OF(values) values[scramble(seed, i) % COUNT_OF(values)]
#define FILL_INTEGERS(name, T) EACH(name, T, range, range, a[i] = (T)scramble(seed, i))
#define FILL_REALS(name, T) EACH(name, T, range, range, a[i] = ONE_OF(reals))
#define FILL_COMPLEXES(name, T) EACH(name, T, range, range, a[i] = ONE_OF(complexes))
    INTEGER_TYPES(FILL_INTEGERS) REAL_TYPES(FILL_REALS) COMPLEX_TYPES(FILL_COMPLEXES)
    return range;
}

/* Unsigned, so that overflow wraps. */
static uint64_t combine_bits(uint64_t a, uint64_t b, photon_coll_op op) {
    switch (op) {
    case PHOTON_COLL_OP_SUM: return a + b;
    case PHOTON_COLL_OP_PROD: return a * b;
    case PHOTON_COLL_OP_BAND: return a & b;
    case PHOTON_COLL_OP_BOR: return a | b;
    default: return a ^ b;
    }
}

void combine_elements(buffer into, buffer from, photon_datatype type, photon_coll_op op) {
#define SELECT(name, T)                                                                            \
    EACH(name, T, into, from, a[i] = (a[i] < b[i]) == (op == PHOTON_COLL_OP_MIN) ? a[i] : b[i])
#define WRAP(name, T) EACH(name, T, into, from, a[i] = (T)combine_bits(a[i], b[i], op))
#define COMPUTE(name, T)                                                                           \
    EACH(name, T, into, from, a[i] = op == PHOTON_COLL_OP_SUM ? a[i] + b[i] : a[i] * b[i])
    CHECK(op_applies(op, type));
    if (op == PHOTON_COLL_OP_MIN || op == PHOTON_COLL_OP_MAX) {
        INTEGER_TYPES(SELECT) REAL_TYPES(SELECT)
    } else {
        INTEGER_TYPES(WRAP) REAL_TYPES(COMPUTE) COMPLEX_TYPES(COMPUTE)
    }
}

void check_elements(buffer actual, buffer expected, photon_datatype type) {
#define COMPARE(name, T)                                                                           \
    EACH(name, T, actual, expected,                                                                \
         if (a[i] != b[i]) fail(#T " %zu of %zu is wrong", i, (size_t)actual.size / sizeof(T)))
    CHECK_EQ(actual.size, expected.size);
    INTEGER_TYPES(COMPARE) REAL_TYPES(COMPARE) COMPLEX_TYPES(COMPARE)
}
