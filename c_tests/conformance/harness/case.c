#include "case.h"

#include <inttypes.h>
#include <string.h>

static struct test_case *first;
static struct test_case **end = &first;

void add_case(struct test_case *entry) {
    *end = entry;
    end = &entry->next;
}

const struct test_case *first_case(void) {
    return first;
}

void check_equal(int64_t actual, int64_t expected, const char *expression) {
    if (actual != expected)
        fail("%s is %" PRId64 ", not %" PRId64, expression, actual, expected);
}

void check_at_most(int64_t actual, int64_t most, const char *expression) {
    if (actual > most)
        fail("%s is %" PRId64 ", more than %" PRId64, expression, actual, most);
}

void check_contains(const char *text, const char *part) {
    if (!text || !strstr(text, part))
        fail("\"%s\" does not mention \"%s\"", text ? text : "(null)", part);
}

bool item_is(const char *list, const char *item) {
    size_t length = strcspn(list, ",");
    return length == strlen(item) && strncmp(list, item, length) == 0;
}

const char *next_item(const char *list) {
    const char *comma = strchr(list, ',');
    return comma ? comma + 1 : NULL;
}

bool list_has(const char *list, const char *item) {
    while (list && !item_is(list, item))
        list = next_item(list);
    return list != NULL;
}
