/* Photon's calls in short forms that fail the case unless they succeed. */
#ifndef CONFORMANCE_CALLS_H
#define CONFORMANCE_CALLS_H

#include "memory.h"

#include <photon_ext.h>

#define NO_LCE PHOTON_REQ_PWC_NO_LCE
#define NO_RCE PHOTON_REQ_PWC_NO_RCE
#define EVQ PHOTON_PROBE_EVQ
#define LEDGER PHOTON_PROBE_LEDGER
#define ANY_SIZE ((uint64_t)PHOTON_ANY_SIZE)

#define OK(call) check_ok(call, #call)
void check_ok(int result, const char *call);

/* The call must give `code`, and put a sentence of its own in photon_last_error. */
#define FAILS_WITH(code, call) (set_stale_error(), check_failure(call, code, #call))
#define FAILS(call) FAILS_WITH(PHOTON_ERROR, call)
void set_stale_error(void);
void check_failure(int result, int code, const char *call);

/* Operations with completion. They move `local.size` bytes, and their ids go by value. */

extern const buffer NOTHING;

photon_cid by_value(uint64_t value);
photon_cid by_pointer(buffer bytes);
int try_put(int peer, buffer local, buffer remote, uint64_t local_id, uint64_t remote_id,
            int flags);
int try_get(int peer, buffer local, buffer remote, uint64_t local_id, uint64_t remote_id,
            int flags);
#define PUT(...) OK(try_put(__VA_ARGS__))
#define GET(...) OK(try_get(__VA_ARGS__))

/* Sends only a remote id. */
void notify(int peer, uint64_t remote_id);

struct event {
    int result;
    int found;
    int remaining;
    int source;
    photon_cid id;
};

typedef void (*id_callback)(photon_cid);

/* These two leave judging the result to the caller. */
struct event try_probe(int peer, int flags, id_callback callback);
struct event await_event_or_error(int peer, int flags, id_callback callback);

/* Takes the ids and failures that are left of a peer that is gone. */
void discard_events(int peer);

struct event probe(int peer, int flags);
struct event await_event(int flags);

/* The next event of that kind must be this one. */
void expect_local(uint64_t id);
void expect_remote(uint64_t id, int source);
void expect_no_event(int flags);

/* The ids 0 to `count - 1`, once each: local ones in any order, remote ones in that order. */
void expect_locals(size_t count);
void expect_remotes(size_t count, int source);

/* Probes for local events, of which there must be none, until no request remains. */
void await_no_requests(void);

/* Rendezvous and direct transfers. */

photon_rid post_recv(int peer, buffer target, int tag);
photon_rid post_send(int peer, buffer source, int tag);
photon_rid post_send_request(int peer, uint64_t size, int tag);
photon_rid wait_recv(int peer, int tag);
photon_rid wait_send(int peer, uint64_t size, int tag);
void os_put(photon_rid handle, int peer, buffer source, uint64_t offset);
void os_get(photon_rid handle, int peer, buffer target, uint64_t offset);
buffer offered_buffer(photon_rid handle);
void send_fin(photon_rid handle, int peer);
photon_rid direct_put(int peer, buffer local, buffer remote);
photon_rid direct_get(int peer, buffer local, buffer remote);

/* Sends FIN with the flag that releases a handle in any state. */
void release_handle(photon_rid handle, int peer);

/* Takes the peer's offer through wait, transfer, test and FIN. */
void serve_recv(int peer, buffer source, int tag);
void serve_send(int peer, buffer target, int tag);

struct outcome {
    int result;
    int done;
    int type;
    struct photon_status_t status;
};

/* Outputs that photon_test leaves alone keep this value in every byte. */
enum { UNTOUCHED = 0x5a };
bool is_untouched(const void *output, size_t size);

struct outcome try_test(photon_rid request);
struct outcome await_done_or_error(photon_rid request);
bool is_done(photon_rid request);
struct outcome await_done(photon_rid request);

/* Polls photon_probe_ledger until it shows an offer. */
struct photon_status_t await_offer(int peer, int ledger);

/* Vectored transfers between `local[i]` and `remote[i]`. */

typedef __typeof__(photon_post_os_putv_direct) vectored_call;
int try_vectored(vectored_call *call, int peer, const buffer *local, buffer *remote, int count,
                 photon_rid *request);
photon_rid vectored(vectored_call *call, int peer, const buffer *local, buffer *remote, int count);

/* Atomics. The last two wait, and give what the word held before. */

int try_atomic(int peer, buffer local, buffer remote, photon_datatype type, photon_atomic_op op,
               uint64_t local_id, uint64_t remote_id, int flags);
#define ATOMIC(...) OK(try_atomic(__VA_ARGS__))
uint64_t fetch_add(int peer, buffer word, uint64_t addend);
uint64_t compare_swap(int peer, buffer word, uint64_t expected, uint64_t desired);

/* Messages. A null address stands for any source. */

#define ADDRESS_OF(rank) (&(photon_addr){.global = {.proc_id = (uint64_t)(rank)}})
photon_rid send_message(int peer, buffer source);
bool has_message(photonAddr from);
struct photon_status_t await_message(photonAddr from);

/* Receives the oldest message from there, which must fill `target`. */
void receive_message(photonAddr from, buffer target);

/* The pool. */

buffer pool_alloc(size_t size);
void pool_free(buffer chunk);

/* An operation that cannot finish must be refused at its post, or else fail later. */
void expect_failed_operation(int post_result, uint64_t local_id, int peer);
void expect_failed_request(int post_result, const photon_rid *request);

#endif
