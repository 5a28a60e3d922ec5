/* Declaring a case, and failing it. */
#ifndef CONFORMANCE_CASE_H
#define CONFORMANCE_CASE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct test_case {
    const char *file;
    const char *name;
    void (*run)(void);
    struct test_case *next;

    int min_ranks;
    int max_ranks;          /* 0: no limit */
    const char *transports; /* comma-separated; NULL: all */
    const char *breakers;   /* libfabric providers that break this promise on their own */
    const char *adapter;    /* the model that the shim must present; NULL: the runner's choice */
    bool only_by_name;      /* needs a certain machine, so runs only if a filter matches it */
    bool uses_launcher;     /* started by photon-run rather than by the runner */
    bool may_print;         /* on stderr; stdout must always stay empty */
};

/* Defines a case, whose body runs on every rank. Options are members of `struct test_case`. */
#define CASE(id, ...)                                                                              \
    static void id(void);                                                                          \
    __attribute__((constructor)) static void add_##id(void) {                                      \
        static struct test_case entry = {.file = __FILE__, .name = #id, .run = id, __VA_ARGS__};   \
        add_case(&entry);                                                                          \
    }                                                                                              \
    static void id(void)

#define EXACTLY(count) .min_ranks = (count), .max_ranks = (count)

void add_case(struct test_case *entry);
const struct test_case *first_case(void);

/* Ends the job, reporting the message and the calling thread's stack. */
_Noreturn void fail(const char *format, ...) __attribute__((format(printf, 1, 2)));

void check_equal(int64_t actual, int64_t expected, const char *expression);
void check_at_most(int64_t actual, int64_t most, const char *expression);
void check_contains(const char *text, const char *part);

#define CHECK(condition) ((condition) ? (void)0 : fail("not true: %s", #condition))
#define CHECK_EQ(actual, expected) check_equal((int64_t)(actual), (int64_t)(expected), #actual)
#define CHECK_AT_MOST(actual, most) check_at_most((int64_t)(actual), (int64_t)(most), #actual)

#define COUNT_OF(array) (sizeof(array) / sizeof *(array))
#define KIB ((size_t)1 << 10)
#define MIB ((size_t)1 << 20)

/* Comma-separated lists: whether the first item is this one, the rest or NULL, and a search. */
bool item_is(const char *list, const char *item);
const char *next_item(const char *list);
bool list_has(const char *list, const char *item);

#endif
