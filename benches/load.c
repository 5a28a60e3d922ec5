// Whether ten times the load costs ten times the time. Each row gives the time for one item under
// both loads, which should be about the same. Rank 0 measures, with rank 1 as its peer.
#define _POSIX_C_SOURCE 200809L
#include "rounds.h"

#include <photon_ext.h>
#include <signal.h>
#include <string.h>
#include <unistd.h>

enum { FEW = 20000, MANY = 10 * FEW, TRIES = 5, DONE = -1 };

static char memory[800 << 20];

// Whether the items are undone, or asked for, last first.
static int is_reversed;

static int nth(int i, int count) {
    return is_reversed ? count - 1 - i : i;
}

static enum { SEPARATE, IDENTICAL, OVERLAPPING, NESTED_INWARDS, NESTED_OUTWARDS } shape;

struct range {
    char *start;
    size_t size;
};

static struct range range_of(size_t i, size_t count) {
    return (struct range[]){
        [SEPARATE] = {memory + 8 * i, 8},
        [IDENTICAL] = {memory, 4096},
        [OVERLAPPING] = {memory + 8 * i, 8 * count},
        [NESTED_INWARDS] = {memory + 8 * i, 16 * (count - i)},
        [NESTED_OUTWARDS] = {memory + 8 * (count - i), 16 * i + 8},
    }[shape];
}

static void register_ranges(int count) {
    const struct photon_buffer_priv_t *key;
    for (int i = 0; i < count; i++)
        TRY(photon_register_buffer(range_of(i, count).start, range_of(i, count).size));
    for (int i = 0; i < count; i++)
        TRY(photon_get_buffer_private(range_of(i, count).start + 4, 4, &key));
    for (int i = 0; i < count; i++) {
        const struct range range = range_of(nth(i, count), count);
        TRY(photon_unregister_buffer(range.start, range.size));
    }
}

static void take_pool_chunks(int count) {
    static struct photon_buffer_t chunks[MANY];
    for (int i = 0; i < count; i++)
        TRY(photon_pool_alloc(64, &chunks[i]));
    for (int i = 0; i < count; i++)
        TRY(photon_pool_free(&chunks[nth(i, count)]));
}

static void take(int queue, int count, photon_cid *id) {
    for (int found, source; count > 0; count -= found)
        TRY(photon_probe_completion(PHOTON_ANY_SOURCE, &found, NULL, id, &source, NULL, queue));
}

static void leave_ids_unprobed(int count) {
    photon_cid id = {.u64 = 0};
    for (int i = 0; i < count; i++)
        TRY(photon_put_with_completion(0, 0, NULL, NULL, id, id, 0));
    take(PHOTON_PROBE_ANY, 2 * count, &id);
}

static void queue_puts_to_the_peer(int count) {
    photon_cid id = {.u64 = 0};
    for (int i = 0; i < count; i++)
        TRY(photon_put_with_completion(1, 0, NULL, NULL, id, id, 0));
    take(PHOTON_PROBE_EVQ, count, &id);
}

static photon_rid posted[MANY];

static enum { BY_TAG, BY_SIZE, BY_SIZE_IN_ONE_TAG } matching;

// Each offer has a tag or a size of its own. They are too long to be eager.
static void match_offers(int count) {
    enum { SIZE = 4096 };
    const int is_by_tag = matching == BY_TAG;
    for (int i = 0; i < count; i++)
        TRY(photon_post_send_buffer_rdma(0, memory, is_by_tag ? SIZE : SIZE + i, is_by_tag ? i : 0,
                                         &posted[i]));
    for (int taken = 0; taken < count; taken++) {
        const int i = nth(taken, count), tag = is_by_tag ? i : matching == BY_SIZE ? -1 : 0;
        photon_rid handle;
        TRY(photon_wait_send_buffer_rdma(0, is_by_tag ? SIZE : SIZE + i, tag, &handle));
        TRY(photon_send_FIN(handle, 0, PHOTON_REQ_COMPLETED));
        TRY(photon_wait(posted[i]));
    }
}

static void cancel_requests(int count) {
    for (int i = 0; i < count; i++)
        TRY(photon_post_send_request_rdma(1, 8, i, &posted[i]));
    for (int i = 0; i < count; i++)
        TRY(photon_cancel(posted[nth(i, count)], 0));
}

static void send_one_message(int count) {
    photon_addr self = {.global = {0, 0}};
    struct photon_status_t status;
    photon_rid request;
    TRY(photon_send(&self, memory, 2000 * (uint64_t)count, 0, &request));
    TRY(photon_wait(request));
    for (int found = 0; !found;)
        TRY(photon_probe(NULL, &found, &status));
    TRY(photon_recv(status.request, memory + sizeof memory / 2, status.size, 0));
}

static double least_for_each(void (*work)(int), int count) {
    double least = 1e18;
    for (int i = 0; i < TRIES; i++) {
        const double start = nanoseconds();
        work(count);
        const double each = (nanoseconds() - start) / count;
        least = each < least ? each : least;
    }
    return least;
}

static void compare(const char *name, void (*work)(int)) {
    const double few = least_for_each(work, FEW), many = least_for_each(work, MANY);
    printf("%-32s %-8s %10.1f %10.1f %9.1fx\n", name, is_reversed ? "reversed" : "", few, many,
           10 * many / few);
    fflush(stdout);
}

static void compare_both_ways(const char *name, void (*work)(int)) {
    compare(name, work);
    is_reversed = 1;
    compare(name, work);
    is_reversed = 0;
}

// Requests can be cancelled while they wait for credits, which ids to a stopped peer have used up.
static void compare_cancels(pid_t peer) {
    TRY(kill(peer, SIGSTOP));
    for (int i = 0; i < FEW; i++)
        TRY(photon_put_with_completion(1, 0, NULL, NULL, (photon_cid){.u64 = 0},
                                       (photon_cid){.u64 = 0}, PHOTON_REQ_PWC_NO_LCE));
    compare_both_ways("cancels", cancel_requests);
    TRY(kill(peer, SIGCONT));
}

static void compare_all(pid_t peer) {
    const char *const shapes[] = {"registrations, separate", "registrations, identical",
                                  "registrations, overlapping", "registrations, nested inwards",
                                  "registrations, nested outwards"};
    const char *const matchings[] = {"offers, by tag", "offers, by size",
                                     "offers, by size in one tag"};
    printf("%-41s %10d %10d %10s   (nanoseconds each, least of %d)\n", "", FEW, MANY, "total",
           TRIES);
    for (shape = SEPARATE; shape <= NESTED_OUTWARDS; shape++)
        compare_both_ways(shapes[shape], register_ranges);
    compare_both_ways("pool chunks", take_pool_chunks);
    TRY(photon_register_buffer(memset(memory, 1, sizeof memory), sizeof memory));
    compare("unprobed ids", leave_ids_unprobed);
    compare("queued puts", queue_puts_to_the_peer);
    for (matching = BY_TAG; matching <= BY_SIZE_IN_ONE_TAG; matching++)
        compare_both_ways(matchings[matching], match_offers);
    compare("2,000 bytes of a message", send_one_message);
    compare_cancels(peer);
}

int main(void) {
    struct photon_config_t config = {
        .meta_exch = PHOTON_EXCH_TCP,
        .cap = {-1, -1, -1, -1, -1, -1, -1, -1, -1, -1},
    };
    config.cap.max_rd = 4 * MANY;
    TRY(photon_init(&config));
    photon_cid id = {.u64 = getpid()};
    if (config.address == 0) {
        take(PHOTON_PROBE_LEDGER, 1, &id);
        compare_all((pid_t)id.u64);
        id.u64 = DONE;
    }
    TRY(photon_put_with_completion(!config.address, 0, NULL, NULL, id, id, PHOTON_REQ_PWC_NO_LCE));
    while (id.u64 != (uint64_t)DONE)
        take(PHOTON_PROBE_LEDGER, 1, &id);
    TRY(photon_finalize());
    return EXIT_SUCCESS;
}
