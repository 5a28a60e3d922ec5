// Whether ten times the load costs ten times the time. Each row gives the time for one item under
// both loads, which should be about the same. Rank 0 measures, with rank 1 as its peer.
#define _POSIX_C_SOURCE 200809L
#include "rounds.h"

#include <string.h>

enum { FEW = 20000, MANY = 10 * FEW, TRIES = 5, DONE = -1 };

static char memory[800 << 20];

static void register_ranges(int count) {
    for (int i = 0; i < count; i++)
        TRY(photon_register_buffer(memory + 8 * i, 8));
    for (int i = 0; i < count; i++)
        TRY(photon_unregister_buffer(memory + 8 * i, 8));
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

// Each offer has a tag of its own, and the last is asked for first.
static void match_offers_backwards(int count) {
    photon_rid *posted = malloc(count * sizeof *posted), handle;
    for (int i = 0; i < count; i++)
        TRY(photon_post_send_buffer_rdma(0, memory, 8, i, &posted[i]));
    for (int i = count - 1; i >= 0; i--) {
        TRY(photon_wait_send_buffer_rdma(0, 8, i, &handle));
        TRY(photon_send_FIN(handle, 0, PHOTON_REQ_COMPLETED));
        TRY(photon_wait(posted[i]));
    }
    free(posted);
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
    printf("%-26s %12.1f %12.1f %9.1fx\n", name, few, many, 10 * many / few);
}

int main(void) {
    struct photon_config_t config = {
        .meta_exch = PHOTON_EXCH_TCP,
        .cap = {-1, -1, -1, -1, -1, -1, -1, -1, -1, -1},
    };
    config.cap.max_rd = 4 * MANY;
    TRY(photon_init(&config));
    photon_cid id = {.u64 = 0};
    if (config.address == 0) {
        printf("%-26s %12d %12d %10s   (nanoseconds each, least of %d)\n", "", FEW, MANY, "total",
               TRIES);
        compare("registrations", register_ranges);
        TRY(photon_register_buffer(memset(memory, 1, sizeof memory), sizeof memory));
        compare("unprobed ids", leave_ids_unprobed);
        compare("queued puts", queue_puts_to_the_peer);
        compare("offers, matched backwards", match_offers_backwards);
        compare("2,000 bytes of a message", send_one_message);
        id.u64 = DONE;
        TRY(photon_put_with_completion(1, 0, NULL, NULL, id, id, PHOTON_REQ_PWC_NO_LCE));
    }
    while (id.u64 != (uint64_t)DONE)
        take(PHOTON_PROBE_LEDGER, 1, &id);
    TRY(photon_finalize());
    return EXIT_SUCCESS;
}
