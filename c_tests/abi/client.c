// Uses the headers as HPX-5 does. It is built both as C and as C++, and run.
#undef NDEBUG
#include <assert.h>
#include <photon_config.h>
#include <string.h>

#define LENGTH(array) (sizeof(array) / sizeof *(array))

static void expect_names(const char *const *names, size_t count, const char *expected) {
  char joined[128] = "";
  for (size_t i = 0; i < count; i++) strcat(strcat(joined, i ? " " : ""), names[i]);
  assert(strcmp(joined, expected) == 0);
}

// An option parser gets all of this from photon_config.h alone.
static void check_option_names(void) {
  expect_names(PHOTON_BACKEND_TO_STRING, LENGTH(PHOTON_BACKEND_TO_STRING),
               "default verbs ugni fi INVALID_BACKEND");
  expect_names(PHOTON_ORDER_TO_STRING, LENGTH(PHOTON_ORDER_TO_STRING),
               "default none strict INVALID_COMP_ORDER");
  expect_names(PHOTON_COLL_IFACE_TO_STRING, LENGTH(PHOTON_COLL_IFACE_TO_STRING),
               "default pwc nbc INVALID_COLLECTIVE_INTERACE");
}

#include <photon.h>
#include <photon_ext.h>
#include <photon_io.h>

int main(void) {
  check_option_names();

  // C++ accepts designators only in the order of the members.
  struct photon_buffer_t buffer = {.addr = 1, .size = 2, .priv = {.key0 = 3, .key1 = 4}};
  const uint64_t words[] = {1, 2, 3, 4};
  assert(memcmp(&buffer, words, sizeof words) == 0);

  // A function from each header, to show that each has C linkage.
  assert(photon_initialized() == 0);
  assert(photon_io_finalize() != PHOTON_OK);
  assert(photon_last_error() != NULL);
  return 0;
}
