/* Memory that a client lends to a server. */
#include "harness/endpoints.h"

#include "shim/shim.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

static photonEndpoint endpoint;

static window share(buffer range, int rights) {
    return share_window(endpoint, range, rights);
}

static void check_refused(int result) {
    CHECK_EQ(result, PHOTON_ERROR);
    check_contains(photon_last_error(), "photon_window_");
}

/* The owner sits in barriers, which never call the library. */
static void check_reads_and_writes(void) {
    const size_t sizes[] = {1, 8, 189, 2048, 2049, 70000, scaled(4 * MIB) + 1};
    endpoint = pair_up(NULL);
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        buffer whole = new_unregistered(sizes[i] + 3), part = slice(whole, 3, sizes[i]);
        window lent = share(whole, BOTH_RIGHTS);
        if (my_rank == SERVER)
            OK(try_write(endpoint, fill(part, pattern(SERVER, i)), lent, 3));
        barrier();
        check_blank(slice(whole, 0, 3));
        check_pattern(part, pattern(SERVER, i));
        fill(whole, pattern(my_rank, i));
        barrier();
        if (my_rank == SERVER) {
            OK(try_read(endpoint, part, lent, 3));
            check_pattern(part, pattern(CLIENT, i) + 3);
        }
        barrier();
        if (my_rank == CLIENT)
            OK(photon_window_deregister(endpoint, &lent));
    }
    OK(photon_endpoint_close(endpoint));
}

CASE(reads_and_writes_need_no_call_by_the_owner, BETWEEN_TWO) {
    check_reads_and_writes();
}

CASE(adapter_connects_through_rdma_cm_and_binds_windows, EXACTLY(2), .transports = "verbs",
     .adapter = "shallow-queues") {
    check_reads_and_writes();
    CHECK_EQ(shim_counts().cm_connections, 1);
    CHECK_EQ(shim_counts().binds, my_rank == CLIENT ? 7 : 0);
    CHECK_EQ(shim_counts().queue_pairs, 0);
}

CASE(adapter_pins_no_short_buffer_of_the_caller, EXACTLY(2), .transports = "verbs",
     .adapter = "plain") {
    endpoint = pair_up(NULL);
    window lent = share(new_unregistered(MEDIUM), BOTH_RIGHTS);
    long before = shim_registrations();
    for (size_t i = 0; my_rank == SERVER && i < 4; i++) {
        buffer source = new_unregistered(MEDIUM), copy = new_unregistered(MEDIUM);
        OK(try_write(endpoint, fill(source, pattern(1, i)), lent, 0));
        fill(source, pattern(0, i));
        OK(try_write(endpoint, slice(source, 0, KIB), lent, 0));
        OK(try_read(endpoint, copy, lent, 0));
        check_pattern(slice(copy, 0, KIB), pattern(0, i));
        check_pattern(slice(copy, KIB, MEDIUM - KIB), pattern(1, i) + KIB);
    }
    CHECK_AT_MOST(shim_registrations() - before, 1);
    barrier();
    OK(photon_endpoint_close(endpoint));
}

CASE(empty_windows_and_accesses_are_allowed, BETWEEN_TWO) {
    endpoint = pair_up(NULL);
    window lent = share(NOTHING, BOTH_RIGHTS);
    OK(try_write(endpoint, NOTHING, lent, 0));
    FAILS(try_read(endpoint, NOTHING, lent, 1));
    CHECK_EQ(photon_window_deregister(endpoint, &lent), my_rank == CLIENT ? 0 : PHOTON_ERROR);
    barrier();
    OK(photon_endpoint_close(endpoint));
}

enum offence { REVOKED, NO_RIGHT, PAST_THE_END, BEFORE_THE_START, WRONG_TOKEN, OFFENCES };

static void check_offence(enum offence offence, bool is_write) {
    enum { SIZE = 20000, MARGIN = 64 };
    endpoint = pair_up(NULL);
    buffer whole = fill(new_unregistered(SIZE + 2 * MARGIN), pattern(my_rank, 0));
    buffer middle = slice(whole, MARGIN, SIZE);
    int other_right = is_write ? PHOTON_WINDOW_READ : PHOTON_WINDOW_WRITE;
    window lent = share(middle, offence == NO_RIGHT ? other_right : BOTH_RIGHTS);
    if (my_rank == CLIENT && offence == REVOKED) {
        OK(photon_window_deregister(endpoint, &lent));
        FAILS(photon_window_deregister(endpoint, &lent));
        lend(endpoint, middle, BOTH_RIGHTS);
    }
    barrier();
    if (my_rank == SERVER) {
        /* The descriptor's length is checked here, and a forged one at the owner. */
        FAILS((is_write ? try_write : try_read)(endpoint, middle, lent, 1));
        check_contains(photon_last_error(), "do not fit a window of 20000");
        FAILS((is_write ? try_write : try_read)(endpoint, middle, lent, UINT32_MAX));
        lent.offset += (offence == PAST_THE_END) - (offence == BEFORE_THE_START);
        lent.token ^= offence == WRONG_TOKEN;
        check_refused((is_write ? try_write : try_read)(endpoint, middle, lent, 0));
    }
    check_pair_carries_on(endpoint);
    check_pattern(whole, pattern(my_rank, 0));
    OK(photon_endpoint_close(endpoint));
}

static void check_each_offence(void) {
    for (enum offence offence = 0; offence < OFFENCES; offence++) {
        check_offence(offence, true);
        check_offence(offence, false);
    }
}

CASE(forbidden_access_fails_and_changes_nothing, BETWEEN_TWO) {
    check_each_offence();
}

/* The adapter's refusal fails the queue pair, and with it the keys of all the windows so far. */
CASE(adapter_is_connected_again_once_for_each_refusal, EXACTLY(2), .transports = "verbs",
     .adapter = "plain", .may_print = true) {
    endpoint = pair_up(NULL);
    buffer bytes = fill(new_unregistered(MEDIUM), pattern(my_rank, 0));
    window older = share(bytes, PHOTON_WINDOW_READ);
    for (int refusals = 1; refusals <= 2; refusals++) {
        window newer = share(bytes, PHOTON_WINDOW_READ);
        if (my_rank == SERVER) {
            check_refused(try_write(endpoint, bytes, newer, 0));
            check_contains(photon_last_error(), "lacks that right");
            OK(try_read(endpoint, bytes, older, 0));
            OK(try_read(endpoint, bytes, newer, 0));
        }
        barrier();
        check_pattern(bytes, pattern(CLIENT, 0));
        check_pair_carries_on(endpoint);
        CHECK_EQ(shim_counts().cm_connections, 1 + refusals);
        barrier();
    }
}

CASE(window_of_another_client_is_refused, EXACTLY(3), WITH_ENDPOINTS) {
    enum { INTRUDER = 2 };
    uint16_t port = open_listener(NULL);
    buffer bytes = fill(new_unregistered(SMALL), pattern(my_rank, 0));
    window lent = {0}, all[3];
    photonEndpoint ends[3] = {0};
    for (int client = CLIENT; client <= INTRUDER; client++) {
        if (my_rank == SERVER || my_rank == client)
            ends[client] = my_rank == SERVER ? accept_one() : connect_to(port, NULL);
        barrier();
    }
    if (my_rank == SERVER) {
        lent = lend(ends[CLIENT], bytes, BOTH_RIGHTS);
        lend(ends[INTRUDER], new_unregistered(SMALL), BOTH_RIGHTS);
        FAILS(photon_window_deregister(ends[INTRUDER], &lent));
    }
    allgather(&lent, all, sizeof lent);
    if (my_rank == INTRUDER)
        check_refused(try_write(ends[INTRUDER], bytes, all[SERVER], 0));
    barrier();
    if (my_rank == CLIENT)
        OK(try_read(ends[CLIENT], bytes, all[SERVER], 0));
    check_pattern(bytes, pattern(my_rank == INTRUDER ? INTRUDER : SERVER, 0));
    barrier();
}

/* Once the window is revoked its pages are made to fault, or to show any write of an adapter's. */
static void race_revocation(bool is_write, bool by_closing, chance *timing) {
    endpoint = pair_up(NULL);
    buffer range = fill(new_pages(scaled(2 * MIB) / 4096 * 4096), pattern(my_rank, 0));
    window lent = share(range, BOTH_RIGHTS);
    if (my_rank == SERVER) {
        int result = (is_write ? try_write : try_read)(endpoint, range, lent, 0);
        OK(result);
        barrier();
        while (result == PHOTON_OK) {
            check_pattern(range, pattern(is_write ? SERVER : CLIENT, 0));
            result = (is_write ? try_write : try_read)(endpoint, range, lent, 0);
        }
        /* A close refuses accesses for a moment before it ends the connection. */
        if (!by_closing || result != PHOTON_ERROR_CLOSED)
            check_refused(result);
    } else {
        barrier();
        sleep_ms((int)below(timing, 10 * settings.patience));
        OK(by_closing ? photon_endpoint_close(endpoint)
                      : photon_window_deregister(endpoint, &lent));
        blank(range);
        CHECK_EQ(mprotect(bytes_of(range), range.size, PROT_NONE), 0);
    }
    barrier();
    if (my_rank == CLIENT) {
        CHECK_EQ(mprotect(bytes_of(range), range.size, PROT_READ), 0);
        check_blank(range);
    }
    if (my_rank == SERVER || !by_closing)
        OK(photon_endpoint_close(endpoint));
}

static void check_races(void) {
    chance timing = new_chance(0);
    for (size_t round = 0; round < 4 * scaled(10) * settings.effort; round++)
        race_revocation(round % 2 == 0, round % 4 >= 2, &timing);
}

CASE(revocation_races_with_a_stream_of_writes_or_reads, BETWEEN_TWO) {
    check_races();
}

CASE(adapter_without_windows_uses_registrations, EXACTLY(2), .transports = "verbs",
     .adapter = "no-windows", .may_print = true) {
    check_reads_and_writes();
    check_each_offence();
    check_races();
    CHECK_EQ(shim_counts().binds, 0);
}

CASE(constant_memory_is_lent_only_for_reading, BETWEEN_TWO) {
    static const char TEXT[] = "constant";
    char seen[sizeof TEXT];
    window lent;
    endpoint = pair_up(NULL);
    FAILS(photon_window_register(endpoint, (void *)TEXT, sizeof TEXT, BOTH_RIGHTS, &lent));
    check_contains(photon_last_error(), "protected");
    lent = share(buffer_at((void *)TEXT, sizeof TEXT), PHOTON_WINDOW_READ);
    if (my_rank == SERVER) {
        FAILS(try_read(endpoint, buffer_at((void *)TEXT, sizeof TEXT), lent, 0));
        OK(try_read(endpoint, BYTES_IN(seen), lent, 0));
        CHECK(strcmp(seen, TEXT) == 0);
    }
    barrier();
    OK(photon_endpoint_close(endpoint));
}

CASE(guard_page_at_either_end_fails_only_the_accesses_that_reach_it, OWNER_CHECKS) {
    enum { PAGES = 600, GUARD = 300 };
    const size_t page = getpagesize(), guard = GUARD * page;
    const size_t reaches[][2] = {
        {guard, 8}, {guard - 4, 8}, {guard - page, 3 * page}, {0, PAGES * page}};
    endpoint = pair_up(NULL);
    buffer pages = new_pages(PAGES * page), sound = new_unregistered(PAGES * page);
    CHECK_EQ(mprotect(bytes_of(pages) + guard, page, PROT_NONE), 0);
    window guarded = share(pages, BOTH_RIGHTS), whole = share(sound, BOTH_RIGHTS);
    for (size_t i = 0; my_rank == SERVER && i < COUNT_OF(reaches); i++) {
        size_t at = reaches[i][0], size = reaches[i][1];
        FAILS(try_write(endpoint, slice(sound, at, size), guarded, at));
        FAILS(try_read(endpoint, slice(sound, at, size), guarded, at));
        FAILS(try_write(endpoint, slice(pages, at, size), whole, at));
        FAILS(try_read(endpoint, slice(pages, at, size), whole, at));
        OK(try_write(endpoint, slice(sound, 0, guard), guarded, 0));
        OK(try_read(endpoint, slice(sound, 0, page), guarded, guard + page));
    }
    check_pair_carries_on(endpoint);
}

CASE(lending_touches_no_page, OWNER_CHECKS) {
    endpoint = pair_up(NULL);
    const size_t size = UINT32_MAX;
    void *pages = mmap(NULL, size, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    size_t before = resident_bytes();
    window lent = share(buffer_at(pages, size), BOTH_RIGHTS);
    CHECK_AT_MOST(resident_bytes(), before + MIB);
    barrier();
    if (my_rank == SERVER)
        OK(try_write(endpoint, buffer_at("!", 1), lent, size - 1));
    barrier();
    CHECK_EQ(((char *)pages)[size - 1], my_rank == CLIENT ? '!' : 0);
}

CASE(refused_and_overtaken_accesses_fail_alone, OWNER_CHECKS) {
    endpoint = pair_up(NULL);
    buffer range = new_unregistered(scaled(32 * MIB));
    size_t last = range.size - 1;
    for (int round = 0; round < 6; round++) {
        window lent = share(fill(range, pattern(CLIENT, round)), BOTH_RIGHTS);
        if (my_rank == SERVER) {
            int result;
            barrier();
            while (!(result = (round % 2 ? try_write : try_read)(endpoint, range, lent, 0)))
                check_pattern(slice(range, last, 1), pattern(CLIENT, round) + last);
            CHECK_EQ(result, PHOTON_ERROR);
            check_contains(photon_last_error(), "revoked");
        } else {
            barrier();
            sleep_ms(1 + round);
            OK(photon_window_deregister(endpoint, &lent));
            blank(range);
        }
        check_pair_carries_on(endpoint);
        if (my_rank == CLIENT)
            check_blank(range);
    }
}

/* An adapter needs no process, so only over TCP does a stopped owner hold an access up. */
CASE(stopped_owner_fails_an_access_after_the_timeout, OWNER_CHECKS) {
    endpoint = pair_up(OPTIONS(.timeout_ms = 300));
    buffer bytes = fill(new_unregistered(SMALL), pattern(my_rank, 0));
    window lent = share(bytes, BOTH_RIGHTS);
    barrier();
    if (my_rank == SERVER) {
        stop_rank(CLIENT);
        TIMES_OUT(300, try_read(endpoint, bytes, lent, 0));
        blank(bytes);
        resume_rank(CLIENT);
    }
    OK(photon_endpoint_wait_disconnect(endpoint, FOR_EVER));
    barrier();
    if (my_rank == SERVER)
        check_blank(bytes);
    OK(photon_endpoint_close(endpoint));
}

enum { WORKERS = 4, LANE = 40000 };
static buffer lanes, scratch;
static window theirs;

static void work_in_one_lane(int lane) {
    buffer own = slot(scratch, lane, LANE);
    for (size_t step = 0; step < scaled(300); step++) {
        window passing = lend(endpoint, own, PHOTON_WINDOW_READ);
        OK(try_write(endpoint, fill(own, pattern(lane, step)), theirs, lane * LANE));
        send_bytes(endpoint, BYTES_IN(step));
        blank(own);
        OK(try_read(endpoint, own, theirs, lane * LANE));
        check_pattern(own, pattern(lane, step));
        OK(try_receive(endpoint, FOR_EVER));
        OK(photon_window_deregister(endpoint, &passing));
    }
}

CASE(threads_at_both_ends_use_windows_with_one_read_at_a_time, BETWEEN_TWO) {
    endpoint = pair_up(OPTIONS(.max_reads = my_rank == SERVER ? 1 : 200));
    lanes = new_unregistered(WORKERS * LANE), scratch = new_unregistered(WORKERS * LANE);
    send_window(endpoint, lend(endpoint, lanes, BOTH_RIGHTS));
    theirs = receive_window(endpoint);
    run_threads(work_in_one_lane, WORKERS);
    barrier();
    OK(photon_endpoint_close(endpoint));
}

CASE(wire_bytes_have_either_order, EXACTLY(1), .may_print = true) {
    const window named = {0x0102030405060708, 0x090a0b0c, 0x0d0e0f10};
    const uint8_t expected[][16] = {
        [PHOTON_WINDOW_LITTLE_ENDIAN] = {8, 7, 6, 5, 4, 3, 2, 1, 12, 11, 10, 9, 16, 15, 14, 13},
        [PHOTON_WINDOW_BIG_ENDIAN] = {1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16},
    };
    for (int order = 0; order < 2; order++) {
        uint8_t wire[PHOTON_WINDOW_WIRE_SIZE];
        window decoded;
        OK(photon_window_encode(&named, order, wire));
        CHECK(memcmp(wire, expected[order], sizeof wire) == 0);
        OK(photon_window_decode(expected[order], order, &decoded));
        CHECK(memcmp(&decoded, &named, sizeof named) == 0);
    }
}
