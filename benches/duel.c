// Photon against UCX and against the bare mechanism, on the same work, in the same two processes.
//
//   make duel [UCX=prefix] [DUEL_TRANSPORT=shm|tcp|pool|denied|threads] [DUEL_CASES="latency:SIZE stream:SIZE ..."]
//
// The work: SIZE bytes leave one malloc'd buffer, land in the peer's, and the peer learns of it.
// Contenders take turns in short rounds, because a virtual machine's speed drifts by the second.
// UCX runs single-threaded (its fastest mode) with default settings, and for each case gets the best
// of three ways: tags, active messages, and a put followed by a fence and an empty active message.
// A speed-up is the median over rounds of the other's time divided by Photon's: above 1, Photon wins.
//
// Three variants run over shared memory:
//   pool     each library allocates the buffer that the bytes land in; the bare mechanism is memcpy
//   denied   process_vm_writev and process_vm_readv fail, as in many containers
//   threads  one thread posts while another takes the completions; UCX is in its multi-threaded mode
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <netinet/tcp.h>
#include <photon_ext.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <time.h>
#include <ucp/api/ucp.h>
#include <unistd.h>

enum { ROUNDS = 11, WINDOW = 64, LARGEST = 32 << 20, RING = 256 << 10, LINE = 64, SMALL = 16 << 10 };
static const double ROUND_SECONDS = 0.03;

typedef struct { _Alignas(128) _Atomic uint64_t n; } Counter;
static struct {
  Counter gate, taken[2];
  _Alignas(4096) char ring[2][RING];
  char landing[2][LARGEST];
  char exchange[2][1 << 16];
} *shared;

static int me, over_tcp, in_pool, denied, threaded, bare_socket;
static pid_t other;
static char *out, *in, *photon_in, *ucx_in, *bare_in;
static cpu_set_t every_cpu;

static void need(int holds, const char *what) {
  if (holds) return;
  fprintf(stderr, "duel: rank %d: %s\n", me, what);
  kill(other, SIGKILL);
  _exit(2);
}

static double now(void) {
  struct timespec t;
  clock_gettime(CLOCK_MONOTONIC, &t);
  return t.tv_sec + t.tv_nsec * 1e-9;
}

static void meet_while(void (*idle)(void)) {
  static uint64_t round;
  round += 2;
  atomic_fetch_add(&shared->gate.n, 1);
  while (atomic_load(&shared->gate.n) < round)
    if (idle) idle();
}

static int barrier(void *unused) {
  (void)unused;
  meet_while(NULL);
  return 0;
}

static int allgather(void *unused, void *mine, void *all, int size) {
  need((size_t)size <= sizeof shared->exchange[0], "exchange too large");
  memcpy(shared->exchange[me], mine, size);
  barrier(unused);
  for (int rank = 0; rank < 2; rank++) memcpy((char *)all + rank * size, shared->exchange[rank], size);
  return barrier(unused);
}

// A contender sends `count` messages and waits until its buffer is free, or receives `count`.
typedef struct {
  void (*send)(size_t size, long count);
  void (*receive)(size_t size, long count);
  void (*idle)(void);
  char **inbox;
} Contender;

static _Atomic long completed;
static long wanted_completions;

// Posts `count` times with no window, as HPX-5 does, while `reap` runs until all have completed.
static void post_beside(void *(*reap)(void *), void (*post)(size_t), size_t size, long count) {
  pthread_t reaper;
  pthread_attr_t anywhere;
  completed = 0;
  wanted_completions = count;
  need(!pthread_attr_init(&anywhere) && !pthread_attr_setaffinity_np(&anywhere, sizeof every_cpu, &every_cpu) &&
           !pthread_create(&reaper, &anywhere, reap, NULL),
       "cannot start a thread");
  while (count--) post(size);
  pthread_join(reaper, NULL);
  pthread_attr_destroy(&anywhere);
}

// ---- Photon

static struct photon_buffer_t local_buffer, peer_buffer;

static int photon_event(int queue) {
  int flag, source;
  photon_cid id;
  need(photon_probe_completion(PHOTON_ANY_SOURCE, &flag, NULL, &id, &source, NULL, queue) == PHOTON_OK, "probe failed");
  return flag;
}

static long photon_unfinished;

static void photon_idle(void) { photon_unfinished -= photon_event(PHOTON_PROBE_EVQ); }

static void photon_reap(long down_to) {
  while (photon_unfinished > down_to) photon_idle();
}

static inline void photon_post(size_t size) {
  photon_cid id = {.u64 = 1};
  need(photon_put_with_completion(!me, size, &local_buffer, &peer_buffer, id, id, 0) == PHOTON_OK, "put failed");
}

static void *photon_reaper(void *unused) {
  for (long left = wanted_completions; left;) left -= photon_event(PHOTON_PROBE_EVQ);
  return unused;
}

static void photon_sender(size_t size, long count) {
  if (threaded) return post_beside(photon_reaper, photon_post, size, count);
  for (long i = 0; i < count; i++) {
    photon_reap(WINDOW - 1);
    photon_post(size);
    photon_unfinished++;
  }
  photon_reap(0);
}

static void photon_receiver(size_t size, long count) {
  (void)size;
  while (count) count -= photon_event(PHOTON_PROBE_LEDGER);
}

static struct photon_buffer_t photon_pin(void *at) {
  const struct photon_buffer_priv_t *key;
  need(!photon_register_buffer(at, LARGEST) && !photon_get_buffer_private(at, LARGEST, &key), "registration failed");
  return (struct photon_buffer_t){(uintptr_t)at, LARGEST, *key};
}

static void photon_open(void) {
  setenv("PHOTON_TRANSPORT", over_tcp ? "tcp" : "shm", 1);
  setenv("PHOTON_TCP_INTERFACE", "lo", 1);
  struct photon_config_t config = {
      .address = me, .nproc = 2, .cap = {-1, -1, -1, -1, -1, -1, -1, -1, -1, 1}, .exch = {barrier, allgather},
      .meta_exch = PHOTON_EXCH_EXTERNAL, .coll = PHOTON_COLL_IFACE_PWC};
  need(photon_init(&config) == PHOTON_OK, "photon_init failed");
  local_buffer = photon_pin(out);
  struct photon_buffer_t mine = photon_pin(in), both[2];
  need(!in_pool || !photon_pool_alloc(LARGEST, &mine), "the pool has no memory");
  photon_in = (char *)mine.addr;
  allgather(NULL, &mine, both, sizeof mine);
  peer_buffer = both[!me];
}

// ---- UCX

static ucp_worker_h worker;
static ucp_ep_h endpoint;
static ucp_rkey_h peer_key;
static char *ucx_peer_in;
static long active_arrivals;

static void ucx_idle(void) { ucp_worker_progress(worker); }

static void ucx_finish(ucs_status_ptr_t request) {
  need(!UCS_PTR_IS_ERR(request), "UCX operation failed");
  if (!request) return;
  while (ucp_request_check_status(request) == UCS_INPROGRESS) ucx_idle();
  ucp_request_free(request);
}

static void *ucx_reaper(void *unused) {
  while (completed < wanted_completions) ucx_idle();
  return unused;
}

static void on_sent(void *request, ucs_status_t status, void *unused) {
  (void)unused;
  need(status == UCS_OK, "UCX operation failed");
  ucp_request_free(request);
  completed++;
}

static ucs_status_ptr_t (*ucx_chosen_post)(size_t);

static void ucx_post_and_count(size_t size) {
  ucs_status_ptr_t request = ucx_chosen_post(size);
  need(!UCS_PTR_IS_ERR(request), "UCX operation failed");
  if (!request) completed++;
}

static inline void ucx_windowed(ucs_status_ptr_t (*post)(size_t), size_t size, long count) {
  if (threaded && !me) return ucx_chosen_post = post, post_beside(ucx_reaper, ucx_post_and_count, size, count);
  ucs_status_ptr_t pending[WINDOW];
  for (long i = 0; i < count; i++) {
    if (i >= WINDOW) ucx_finish(pending[i % WINDOW]);
    pending[i % WINDOW] = post(size);
  }
  for (long i = count > WINDOW ? count - WINDOW : 0; i < count; i++) ucx_finish(pending[i % WINDOW]);
}

static const ucp_request_param_t plain;
static ucp_request_param_t tagged = {.cb.send = on_sent};
static ucp_request_param_t eager = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS, .flags = UCP_AM_SEND_FLAG_EAGER, .cb.send = on_sent};
static ucs_status_ptr_t post_tag_send(size_t size) { return ucp_tag_send_nbx(endpoint, out, size, 1, &tagged); }
static ucs_status_ptr_t post_tag_receive(size_t size) { return ucp_tag_recv_nbx(worker, in, size, 1, -1, &plain); }
static ucs_status_ptr_t post_active(size_t size) { return ucp_am_send_nbx(endpoint, 0, NULL, 0, out, size, &eager); }

static ucs_status_ptr_t post_put(size_t size) {
  ucs_status_ptr_t request = ucp_put_nbx(endpoint, out, size, (uintptr_t)ucx_peer_in, peer_key, &plain);
  if (UCS_PTR_IS_PTR(request)) ucp_request_free(request);
  ucp_worker_fence(worker);
  return post_active(0);
}

static void put_sender(size_t size, long count) { ucx_windowed(post_put, size, count); }
static void tag_sender(size_t size, long count) { ucx_windowed(post_tag_send, size, count); }
static void tag_receiver(size_t size, long count) { ucx_windowed(post_tag_receive, size, count); }
static void active_sender(size_t size, long count) { ucx_windowed(post_active, size, count); }

static void active_receiver(size_t size, long count) {
  (void)size;
  while (active_arrivals < count) ucx_idle();
  active_arrivals -= count;
}

static ucs_status_t on_active(void *arg, const void *header, size_t header_size, void *data, size_t size,
                              const ucp_am_recv_param_t *param) {
  (void)arg, (void)header, (void)header_size, (void)param;
  memcpy(in, data, size);
  active_arrivals++;
  return UCS_OK;
}

static void ucx_open(void) {
  setenv("UCX_TLS", over_tcp ? "tcp" : "sm,self", 1);
  setenv("UCX_NET_DEVICES", "lo", 1);
  ucp_context_h context;
  ucp_params_t wanted = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_TAG | UCP_FEATURE_AM | UCP_FEATURE_RMA};
  ucp_worker_params_t mode = {.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE, .thread_mode = UCS_THREAD_MODE_SINGLE};
  if (threaded) {
    mode.thread_mode = UCS_THREAD_MODE_MULTI;
    tagged.op_attr_mask |= UCP_OP_ATTR_FIELD_CALLBACK, eager.op_attr_mask |= UCP_OP_ATTR_FIELD_CALLBACK;
  }
  ucp_am_handler_param_t handler = {.field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB, .cb = on_active};
  ucp_address_t *address;
  size_t length;
  need(!ucp_init(&wanted, NULL, &context) && !ucp_worker_create(context, &mode, &worker) &&
           !ucp_worker_set_am_recv_handler(worker, &handler) && !ucp_worker_get_address(worker, &address, &length),
       "UCX did not start");
  static char mine[4096], both[2][sizeof mine];
  need(length <= sizeof mine, "UCX address too long");
  allgather(NULL, memcpy(mine, address, length), both, sizeof mine);
  ucp_ep_params_t peer = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = (ucp_address_t *)both[!me]};
  need(!ucp_ep_create(worker, &peer, &endpoint), "UCX did not connect");

  ucp_mem_map_params_t range = {.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH, .address = in, .length = LARGEST};
  if (in_pool) range = (ucp_mem_map_params_t){.field_mask = UCP_MEM_MAP_PARAM_FIELD_LENGTH | UCP_MEM_MAP_PARAM_FIELD_FLAGS, .length = LARGEST, .flags = UCP_MEM_MAP_ALLOCATE};
  ucp_mem_h memory;
  void *key;
  need(!ucp_mem_map(context, &range, &memory) && !ucp_rkey_pack(context, memory, &key, &length) && length <= sizeof mine, "UCX did not register");
  allgather(NULL, memcpy(mine, key, length), both, sizeof mine);
  need(!ucp_ep_rkey_unpack(endpoint, both[!me], &peer_key), "UCX did not take the key");

  ucp_mem_attr_t place = {.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS};
  char *places[2];
  need(!ucp_mem_query(memory, &place), "UCX did not say where its memory is");
  allgather(NULL, &place.address, places, sizeof *places);
  ucx_in = places[me], ucx_peer_in = places[!me];
}

// ---- The bare mechanism: no library, no checks, no thread safety

static uint64_t ring_sent, ring_received, ring_freed;

// A short payload shares the sequence number's cache line; a longer one starts on the next.
static size_t payload_offset(size_t size) { return size <= LINE - 8 ? 8 : LINE; }

static size_t slot_size(size_t size) {
  size_t slot = LINE;
  while (slot < size + payload_offset(size)) slot *= 2;
  return slot;
}

static void ring_reset(void) {
  memset(shared->ring[me], 0, RING);
  shared->taken[me].n = ring_sent = ring_received = ring_freed = 0;
}

static void ring_put_from(const char *from, size_t size) {
  const size_t slot = slot_size(size), slots = RING / slot;
  while (ring_sent - ring_freed >= slots) ring_freed = atomic_load(&shared->taken[!me].n);
  char *at = shared->ring[!me] + (ring_sent & (slots - 1)) * slot;
  memcpy(at + payload_offset(size), from, size);
  atomic_store_explicit((_Atomic uint64_t *)at, ++ring_sent, memory_order_release);
}

static void ring_take_to(char *to, size_t size) {
  const size_t slot = slot_size(size), slots = RING / slot;
  char *at = shared->ring[me] + (ring_received++ & (slots - 1)) * slot;
  while (atomic_load_explicit((_Atomic uint64_t *)at, memory_order_acquire) != ring_received) {}
  memcpy(to, at + payload_offset(size), size);
  if (!(ring_received & (slots / 4 - 1))) atomic_store_explicit(&shared->taken[me].n, ring_received, memory_order_release);
}

static void ring_put(size_t size) { ring_put_from(out, size); }
static void ring_take(size_t size) { ring_take_to(in, size); }

// Whole pieces, so the last may run past the end of the message.
static void ring_in_pieces(size_t size, int sending) {
  for (size_t at = 0; at < size; at += SMALL) sending ? ring_put_from(out + at, SMALL) : ring_take_to(in + at, SMALL);
}

// Each end copies half through the kernel. Both processes have their buffers at the same addresses.
static void copy_half(size_t size, int sending) {
  const size_t from = sending ? 0 : size / 2, length = sending ? size / 2 : size - size / 2;
  struct iovec source = {out + from, length}, target = {in + from, length};
  ssize_t moved = sending ? process_vm_writev(other, &source, 1, &target, 1, 0) : process_vm_readv(other, &target, 1, &source, 1, 0);
  need(moved == (ssize_t)length, "cross-memory copy failed");
}

static void socket_move(size_t size, long count, int sending) {
  const size_t batch = size > SMALL ? size : size * (SMALL / size);
  for (size_t left = size * count, at = 0; left;) {
    size_t length = left < batch - at ? left : batch - at;
    ssize_t moved = sending ? send(bare_socket, out + at, length, MSG_DONTWAIT) : recv(bare_socket, in + at, length, MSG_DONTWAIT);
    if (moved > 0) left -= moved, at = (at + moved) % batch;
  }
}

static void bare_sender(size_t size, long count) {
  if (over_tcp) socket_move(size, count, 1);
  else while (count--) {
    if (in_pool) memcpy(shared->landing[!me], out, size), ring_put(0);
    else if (size <= SMALL) ring_put(size);
    else if (denied) ring_in_pieces(size, 1);
    else ring_put(0), copy_half(size, 1), ring_put(0), ring_take(0);
  }
}

static void bare_receiver(size_t size, long count) {
  if (over_tcp) socket_move(size, count, 0);
  else while (count--) {
    if (in_pool) ring_take(0);
    else if (size <= SMALL) ring_take(size);
    else if (denied) ring_in_pieces(size, 0);
    else ring_take(0), copy_half(size, 0), ring_put(0), ring_take(0);
  }
}

static void bare_open(void) {
  bare_in = in_pool ? shared->landing[me] : in;
  struct sockaddr_in mine = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)}, both[2];
  socklen_t length = sizeof mine;
  int one = 1, fd = socket(AF_INET, SOCK_STREAM, 0);
  need(me || !(bind(fd, (void *)&mine, length) || listen(fd, 1) || getsockname(fd, (void *)&mine, &length)), "cannot listen");
  allgather(NULL, &mine, both, sizeof mine);
  need(!me || !connect(fd, (void *)&both[0], sizeof mine), "cannot connect");
  bare_socket = me ? fd : accept(fd, NULL, NULL);
  setsockopt(bare_socket, IPPROTO_TCP, TCP_NODELAY, &one, sizeof one);
}

// ---- The duel

enum { PHOTON, TAG, ACTIVE, PUT, BARE, CONTENDERS };
static const Contender contenders[CONTENDERS] = {
    [PHOTON] = {photon_sender, photon_receiver, photon_idle, &photon_in},
    [TAG] = {tag_sender, tag_receiver, ucx_idle, &ucx_in},
    [ACTIVE] = {active_sender, active_receiver, ucx_idle, &ucx_in},
    [PUT] = {put_sender, active_receiver, ucx_idle, &ucx_in},
    [BARE] = {bare_sender, bare_receiver, NULL, &bare_in},
};

// Seconds per message, as rank 0 saw it, on both ranks.
static double one_round(const Contender *c, int latency, size_t size, long count) {
  static unsigned char stamp;
  memset(out, ++stamp, size > SMALL ? size : SMALL);
  in = *c->inbox;
  ring_reset();
  meet_while(c->idle);
  double start = now();
  if (latency) {
    for (long i = 0; i < count; i++)
      me ? (c->receive(size, 1), c->send(size, 1)) : (c->send(size, 1), c->receive(size, 1));
  } else {
    me ? c->receive(size, count) : c->send(size, count);
  }
  meet_while(c->idle);
  double each = (now() - start) / count / (latency ? 2 : 1), both[2];
  need(!(me || latency) || !memcmp(in, out, size), "wrong data arrived");
  allgather(NULL, &each, both, sizeof each);
  return both[0];
}

static int ascending(const void *a, const void *b) { return (*(double *)a > *(double *)b) - (*(double *)a < *(double *)b); }

static double median(const double *values) {
  double sorted[ROUNDS];
  qsort(memcpy(sorted, values, sizeof sorted), ROUNDS, sizeof *sorted, ascending);
  return sorted[ROUNDS / 2];
}

static double speed_up(const double *theirs, const double *ours) {
  double ratios[ROUNDS];
  for (int r = 0; r < ROUNDS; r++) ratios[r] = theirs[r] / ours[r];
  return median(ratios);
}

// Two long rounds in a row settle the count, so that one slow connect or stall does not.
static long fitting_count(const Contender *c, int latency, size_t size) {
  long count = 2;
  for (int long_rounds = 0; long_rounds < 2;) {
    if (one_round(c, latency, size, count) * count >= ROUND_SECONDS / 2) long_rounds++;
    else long_rounds = 0, count *= 2;
  }
  return count;
}

static void duel(const char *name) {
  const char *colon = strchr(name, ':');
  const size_t size = colon ? strtoul(colon + 1, NULL, 0) : 0;
  const int latency = !strncmp(name, "latency:", 8);
  need((latency || !strncmp(name, "stream:", 7)) && size && size <= LARGEST, "a case is latency:SIZE or stream:SIZE");
  need(!(threaded && latency), "threads has only streams");

  long counts[CONTENDERS];
  for (int c = 0; c < CONTENDERS; c++) counts[c] = fitting_count(&contenders[c], latency, size);
  double times[CONTENDERS][ROUNDS];
  for (int r = 0; r < ROUNDS; r++) {
    for (int turn = 0; turn < CONTENDERS; turn++) {
      const int c = (r + turn) % CONTENDERS;
      times[c][r] = one_round(&contenders[c], latency, size, counts[c]);
    }
  }
  const double *photon = times[PHOTON], *bare = times[BARE], *ucx = times[TAG];
  for (int c = ACTIVE; c <= PUT; c++)
    if (speed_up(times[c], ucx) < 1) ucx = times[c];
  if (!me)
    printf("%-17s %12.1f %12.1f %12.1f %8.2f %8.2f\n", name, median(photon) * 1e9, median(ucx) * 1e9, median(bare) * 1e9,
           speed_up(ucx, photon), speed_up(bare, photon));
}

static void pin_to_own_cpu(void) {
  cpu_set_t mine;
  need(!sched_getaffinity(0, sizeof every_cpu, &every_cpu) && CPU_COUNT(&every_cpu) >= 2, "two processors are needed");
  CPU_ZERO(&mine);
  for (int cpu = 0, seen = 0; seen <= me; cpu++)
    if (CPU_ISSET(cpu, &every_cpu) && seen++ == me) CPU_SET(cpu, &mine);
  need(!sched_setaffinity(0, sizeof mine, &mine), "cannot pin");
}

static void deny_cross_memory(void) {
  struct sock_filter rules[] = {
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_process_vm_readv, 2, 0),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_process_vm_writev, 1, 0),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
  };
  struct sock_fprog filter = {sizeof rules / sizeof *rules, rules};
  need(!prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) && !prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter), "cannot filter system calls");
}

static void on_child_exit(int signal) {
  int status;
  if (waitpid(other, &status, WNOHANG) > 0 && status) _exit(128 + signal);
}

int main(int argc, char **argv) {
  static const char *usual[] = {"latency:8", "latency:1024", "latency:16384", "stream:8",
                                "stream:65536", "stream:1048576", "stream:16777216", NULL};
  const char *way = argc > 1 ? argv[1] : "";
  over_tcp = !strcmp(way, "tcp"), in_pool = !strcmp(way, "pool"), denied = !strcmp(way, "denied"), threaded = !strcmp(way, "threads");
  if (strcmp(way, "shm") && !(over_tcp || in_pool || denied || threaded))
    return fputs("usage: duel shm|tcp|pool|denied|threads [latency:SIZE | stream:SIZE]...\n", stderr), 2;
  shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  out = aligned_alloc(4096, LARGEST), in = aligned_alloc(4096, LARGEST);
  setvbuf(stdout, NULL, _IOLBF, 0);
  printf("%-17s %12s %12s %12s %8s %8s\n", argv[1], "photon ns", "ucx ns", "bare ns", "vs ucx", "vs bare");

  signal(SIGCHLD, on_child_exit);
  other = fork();
  if ((me = !other)) other = getppid(), prctl(PR_SET_PDEATHSIG, SIGKILL);
  prctl(PR_SET_PTRACER, other);
  pin_to_own_cpu();
  memset(in, 0, LARGEST);
  if (denied) deny_cross_memory();

  ucx_open(), bare_open(), photon_open();
  for (const char **name = argc > 2 ? (const char **)argv + 2 : usual; *name; name++)
    if (argc > 2 || !threaded || **name == 's') duel(*name);
  barrier(NULL);
  if (!me) wait(NULL);
  _exit(0);
}
