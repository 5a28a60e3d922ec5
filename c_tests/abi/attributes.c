// Uses each attribute macro, and checks the ones whose effect a program can see.
#undef NDEBUG
#include <assert.h>
#include <photon_attributes.h>
#include <stdlib.h>

struct PHOTON_PACKED packed {
  char first;
  int second;
};
_Static_assert(sizeof(struct packed) == 1 + sizeof(int), "PHOTON_PACKED");

struct PHOTON_ALIGNED(64) aligned {
  char only;
};
_Static_assert(_Alignof(struct aligned) == 64, "PHOTON_ALIGNED");

PHOTON_RETURNS_TWICE int returns_twice(void);
PHOTON_NORETURN void never_returns(void);
PHOTON_MALLOC void *allocates(void);
PHOTON_INTERNAL void internal(void);
PHOTON_NON_NULL(1, 2) void takes_pointers(void *, void *);
PHOTON_WEAK void never_defined(void);
int magnitude(int) PHOTON_ASM(abs);

PHOTON_USED static int kept;
PHOTON_UNUSED static int spare;
PHOTON_AWAYS_INLINE static inline int inlined(void) { return 1; }
PHOTON_NOINLINE static int called(void) { return 2; }
PHOTON_NO_OPTIMIZE static int unoptimized(void) { return 3; }
#ifndef __clang__
PHOTON_OPTIMIZE("O3") void optimized(void);
#endif

static int constructed;
PHOTON_CONSTRUCTOR static void construct(void) { constructed = 1; }
PHOTON_DESTRUCTOR static void succeed(void) { _Exit(EXIT_SUCCESS); }

int main(void) {
  assert(constructed);
  assert(!never_defined);
  assert(magnitude(-6) == inlined() + called() + unoptimized());
  return EXIT_FAILURE;  // Unless the destructor runs.
}
