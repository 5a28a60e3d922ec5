/* The window calls refuse a size or offset that does not fit their symbols' 32 bits. This is built
 * as C89 and later, and as C++. */
#undef NDEBUG
#include <assert.h>
#include <photon_endpoint.h>
#include <stdlib.h>
#include <string.h>

#define IS_REFUSED(call) \
  assert((call) == PHOTON_ERROR && strstr(photon_last_error(), "fewer than 4 GiB"))

static photonEndpoint owner, user;
static struct photon_window_t window, unmade;
static char lent[16], local[16] = "fifteen letters";
static int evaluations;

static void ignore(void *context, int level, const char *message) {
  (void)context, (void)level, (void)message;
}

static void connect_to_self(void) {
  static struct photon_endpoint_options_t options;
  photonListener listener;
  uint16_t port;
  options.log = ignore;
  assert(photon_listen("127.0.0.1", 0, &options, &listener) == PHOTON_OK);
  assert(photon_listener_port(listener, &port) == PHOTON_OK);
  assert(photon_connect("127.0.0.1", port, &options, -1, &user) == PHOTON_OK);
  assert(photon_accept(listener, -1, &owner) == PHOTON_OK);
}

static int counted(int value) {
  evaluations++;
  return value;
}

int main(void) {
  int (*symbol)(photonEndpoint, void *, uint32_t, const struct photon_window_t *, uint32_t) =
      photon_window_read;
  const int rights = PHOTON_WINDOW_READ | PHOTON_WINDOW_WRITE, minus_one = -1;
  const uint64_t cut_to_eight = ((uint64_t)1 << 32) + 8;
  const int64_t also_cut_to_eight = 8 - ((int64_t)1 << 32);
  connect_to_self();
  assert(photon_window_register(owner, lent, counted(16), rights, &window) == PHOTON_OK);

  IS_REFUSED(photon_window_register(owner, lent, cut_to_eight, rights, &unmade));
  IS_REFUSED(photon_window_register(owner, lent, also_cut_to_eight, rights, &unmade));
  IS_REFUSED(photon_window_register(owner, lent, minus_one, rights, &unmade));
  IS_REFUSED(photon_window_write(user, local, cut_to_eight, &window, 0));
  IS_REFUSED(photon_window_write(user, local, 8, &window, cut_to_eight));
  IS_REFUSED(photon_window_write(user, local, 0, &window, also_cut_to_eight));
  IS_REFUSED(photon_window_read(user, local, cut_to_eight, &window, 0));
  IS_REFUSED(photon_window_read(user, local, 8, &window, cut_to_eight));
  IS_REFUSED(photon_window_read(user, local, counted(minus_one), &window, counted(0)));
  assert(unmade.length == 0 && lent[0] == 0 && lent[8] == 0 && local[0] == 'f');

  assert(photon_window_write(user, local, counted(7), &window, counted(8)) == PHOTON_OK);
  assert(symbol(user, local + 7, 8, &window, 8) == PHOTON_OK);
  assert(strcmp(local, "fifteenfifteen") == 0 && evaluations == 5);
#if defined(__STDC_VERSION__) && __STDC_VERSION__ >= 199901L
  assert(photon_window_write(user, (char[]){1, 2}, 2, &window, 0) == PHOTON_OK && lent[1] == 2);
#endif
  return EXIT_SUCCESS;
}
