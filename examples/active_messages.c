// Active messages by put with completion: the put carries the arguments, and its remote id names
// the handler to run on them. Every rank asks every rank to do some sums, and checks the answers.
//
//   cc active_messages.c $(pkg-config --cflags --libs photon) -o active_messages
//   photon-run -n 4 ./active_messages
#include <photon.h>
#include <photon_ext.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>

enum { CALLS_PER_PEER = 1000, SLOTS = 8, WORDS = 8 };

enum action { SUM, MAXIMUM, ANSWER, ACTIONS };

// At most cap.small_pwc_size bytes, so a put copies it at once, and it needs no registration.
struct message {
  uint64_t call;
  uint64_t words[WORDS];
};

// Each rank has one of these for each peer. A call and its answer use the same slot, which the
// caller takes again only when the answer has come. That is all the flow control there is.
struct mailbox {
  struct message calls[SLOTS], answers[SLOTS];
};

static int rank, size;
static struct mailbox *mailboxes;
static struct photon_buffer_t *mailboxes_of;  // Every rank's mailboxes: their address and key.
static long unanswered;

static void fail(const char *what, const char *why) {
  fprintf(stderr, "active_messages: rank %d: %s: %s\n", rank, what, why);
  exit(EXIT_FAILURE);
}

#define TRY(call) ((call) == PHOTON_OK ? (void)0 : fail(#call, photon_last_error()))

static struct message *place(struct mailbox *box, enum action action, unsigned slot) {
  return action == ANSWER ? &box->answers[slot] : &box->calls[slot];
}

static void post(int peer, enum action action, const struct message *message) {
  const unsigned slot = message->call % SLOTS;
  struct photon_buffer_t from = {.addr = (uintptr_t)message, .size = sizeof *message};
  struct photon_buffer_t to = mailboxes_of[peer];
  to.addr = (uintptr_t)place((struct mailbox *)to.addr + rank, action, slot);
  const photon_cid unused = {.u64 = 0}, id = {.u64 = (uint64_t)action * SLOTS + slot};
  TRY(photon_put_with_completion(peer, sizeof *message, &from, &to, unused, id,
                                 PHOTON_REQ_PWC_NO_LCE));
}

// Call n has the arguments n, 2n, 3n and so on. Even calls ask for their sum, odd ones the largest.
static void call(int peer, uint64_t n) {
  struct message message = {.call = n};
  for (int i = 0; i < WORDS; i++) message.words[i] = n * (i + 1);
  post(peer, n % 2 ? MAXIMUM : SUM, &message);
}

static void on_sum(int source, const struct message *message) {
  struct message answer = {.call = message->call};
  for (int i = 0; i < WORDS; i++) answer.words[0] += message->words[i];
  post(source, ANSWER, &answer);
}

static void on_maximum(int source, const struct message *message) {
  struct message answer = {.call = message->call};
  for (int i = 0; i < WORDS; i++)
    if (message->words[i] > answer.words[0]) answer.words[0] = message->words[i];
  post(source, ANSWER, &answer);
}

static void on_answer(int source, const struct message *message) {
  const uint64_t n = message->call;
  if (message->words[0] != n * (n % 2 ? WORDS : WORDS * (WORDS + 1) / 2))
    fail("check", "an answer is wrong");
  unanswered--;
  if (n + SLOTS < CALLS_PER_PEER) call(source, n + SLOTS);
}

static void (*const HANDLERS[ACTIONS])(int source, const struct message *message) = {
    on_sum, on_maximum, on_answer};

// Sleeps until a message comes, and runs its handler. Returns false if a local id comes instead.
static bool serve(void) {
  int found, source;
  photon_cid id;
  TRY(photon_wait_completion(PHOTON_ANY_SOURCE, &found, NULL, &id, &source, NULL, PHOTON_PROBE_ANY,
                             -1));
  if (source == PHOTON_ANY_SOURCE) return false;
  const enum action action = (enum action)(id.u64 / SLOTS);
  HANDLERS[action](source, place(&mailboxes[source], action, id.u64 % SLOTS));
  return true;
}

// Others may still need answers, so a rank that is done serves on until the barrier's id comes.
static void serve_until_all_are_done(void) {
  photon_rid request;
  TRY(photon_collective_init(PHOTON_COLL_IBARRIER, (photon_cid){.u64 = 0}, &request, 0));
  TRY(photon_collective_join(request, NULL, NULL, 0, PHOTON_UINT8, NULL));
  while (serve()) continue;
}

int main(void) {
  TRY(photon_init(NULL));
  rank = photon_job_rank();
  size = photon_job_size();

  mailboxes_of = (struct photon_buffer_t *)calloc(size, sizeof *mailboxes_of);
  TRY(photon_pool_alloc_all(size * sizeof *mailboxes, mailboxes_of));
  mailboxes = (struct mailbox *)mailboxes_of[rank].addr;

  unanswered = (long)size * CALLS_PER_PEER;
  for (int peer = 0; peer < size; peer++)
    for (uint64_t n = 0; n < SLOTS; n++) call(peer, n);
  while (unanswered > 0) serve();
  serve_until_all_are_done();
  if (rank == 0)
    printf("%d ranks made %d calls to each. Every answer was right.\n", size, CALLS_PER_PEER);

  TRY(photon_pool_free(&mailboxes_of[rank]));
  free(mailboxes_of);
  TRY(photon_finalize());
  return EXIT_SUCCESS;
}
