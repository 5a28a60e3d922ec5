/* Bad pages inside a registration, and registrations that end in the middle of a transfer. */
#include "harness/harness.h"

#include <sys/mman.h>
#include <unistd.h>

enum { INITIATOR = 0, LOCAL_ID = 1, REMOTE_ID = 2, TAG = 3 };

/* An adapter cannot pin such a range. With one rank, the initiator is its own target. */
#define WITHOUT_PINNING .max_ranks = 2, .transports = "shm,tcp", .may_print = true

#define HALF (2 * MIB)

enum flaw { GUARD, READ_ONLY, BEYOND_THE_FILE, HOLE, FLAWS };

static int target_rank(void) {
    return rank_count - 1;
}

static size_t page_size(void) {
    return (size_t)sysconf(_SC_PAGESIZE);
}

/* Spoils the page at `HALF`. */
static void spoil(buffer pages, enum flaw flaw) {
    void *page = bytes_of(pages) + HALF;
    if (flaw == GUARD || flaw == READ_ONLY) {
        CHECK_EQ(mprotect(page, page_size(), flaw == GUARD ? PROT_NONE : PROT_READ), 0);
    } else if (flaw == BEYOND_THE_FILE) {
        int empty = memfd_create("empty", 0);
        CHECK(mmap(page, page_size(), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, empty, 0) ==
              page);
        close(empty);
    } else {
        CHECK_EQ(munmap(page, page_size()), 0);
    }
}

/* Far from where the system puts new mappings, so that nothing fills a hole. */
static buffer new_distant_pages(void) {
    static uintptr_t next = (uintptr_t)0x60 << 32;
    void *pages = mmap((void *)(next += 4 * HALF), 2 * HALF, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(pages != MAP_FAILED);
    return buffer_at(pages, 2 * HALF);
}

static buffer new_flawed(enum flaw flaw) {
    buffer pages = new_distant_pages();
    spoil(pages, flaw);
    return register_range(pages);
}

/* Each runs on the initiator, waits for the end of its access, and says whether that succeeded. */
typedef bool (*access_kind)(buffer local, buffer remote);

static bool completes(int posted) {
    if (posted != PHOTON_OK)
        return false;
    struct event event = await_event_or_error(PHOTON_ANY_SOURCE, EVQ, NULL);
    CHECK_EQ(event.id.u64, LOCAL_ID);
    return event.found;
}

static bool put(buffer local, buffer remote) {
    return completes(try_put(target_rank(), local, remote, LOCAL_ID, 0, NO_RCE));
}

static bool get(buffer local, buffer remote) {
    return completes(try_get(target_rank(), local, remote, LOCAL_ID, 0, NO_RCE));
}

static buffer sound_word, sound_remote_word;
static size_t ids_sent;

static void start_with_sound_words(void) {
    start();
    sound_word = new_registered(8);
    sound_remote_word = buffer_of(target_rank(), new_registered(8));
}

/* A packed put completes before it lands, so a get that follows it waits for any refusal. */
static bool put_with_id(buffer local, buffer remote) {
    if (try_put(target_rank(), local, remote, LOCAL_ID, ids_sent, NO_LCE) != PHOTON_OK)
        return false;
    OK(photon_wait(direct_get(target_rank(), sound_word, sound_remote_word)));
    bool has_landed = try_probe(PHOTON_ANY_SOURCE, EVQ, NULL).result == PHOTON_OK;
    ids_sent += has_landed;
    return has_landed;
}

static bool keyless_put(buffer local, buffer remote) {
    return put_with_id(without_key(local), local.size <= SMALL ? without_key(remote) : remote);
}

static bool vectored_put(buffer local, buffer remote) {
    photon_rid id;
    return try_vectored(photon_post_os_putv_direct, target_rank(), &local, &remote, 1, &id) ==
               PHOTON_OK &&
           photon_wait(id) == PHOTON_OK;
}

static bool atomic_sum(buffer local, buffer remote) {
    return completes(try_atomic(target_rank(), local, remote, PHOTON_INT64, PHOTON_ATOMIC_SUM,
                                LOCAL_ID, 0, NO_RCE));
}

static bool fetch_last_word(buffer local, buffer remote) {
    photon_rid id;
    buffer word = slice(remote, local.size - 8, 8);
    uint64_t *previous = (uint64_t *)(bytes_of(local) + local.size - 8);
    return photon_fetch_add(target_rank(), &word, 1, previous, &id) == PHOTON_OK &&
           photon_wait(id) == PHOTON_OK;
}

static const struct {
    access_kind try;
    bool writes_local, writes_remote;
} accesses[] = {
    {put, false, true},           {put_with_id, false, true}, {keyless_put, false, true},
    {vectored_put, false, true},  {atomic_sum, false, true},  {get, true, false},
    {fetch_last_word, true, true},
};

static const size_t sizes[] = {8, 64, 4 * KIB, 48 * KIB, MIB};

static void check_accesses(buffer local, buffer remote, enum flaw flaw, bool is_local_flawed) {
    for (size_t kind = 0; kind < COUNT_OF(accesses); kind++) {
        const access_kind try = accesses[kind].try;
        const bool writes =
            is_local_flawed ? accesses[kind].writes_local : accesses[kind].writes_remote;
        for (size_t i = 0; i < COUNT_OF(sizes); i++) {
            const size_t size = sizes[i], before = HALF - size, after = HALF + page_size();
            /* Beside the page, ending in it, starting in it, and around it. */
            for (size_t at = 0; at < 5; at++) {
                const size_t start =
                    (size_t[]){before, after, before + 8, after - 8, HALF - size / 16 * 8}[at];
                const size_t used = try == fetch_last_word ? start + size - 8 : start;
                const bool is_hit = used < after && start + size > HALF;
                const bool is_allowed = !is_hit || (flaw == READ_ONLY && !writes);
                if (try(slice(local, start, size), slice(remote, start, size)) != is_allowed)
                    fail("flaw %d, access %zu of %zu bytes at %zu: %s", flaw, kind, size, start,
                         is_allowed ? photon_last_error() : "it succeeded");
            }
        }
    }
}

/* Each put that landed has the next id, so that of one that failed would be seen twice. */
static void check_ids(void) {
    if (my_rank == INITIATOR) {
        notify(target_rank(), ids_sent);
        notify(target_rank(), UINT64_MAX);
        ids_sent = 0;
    }
    for (uint64_t next = 0, id;
         my_rank == target_rank() && (id = await_event(LEDGER).id.u64) != UINT64_MAX; next++)
        CHECK_EQ(id, next);
    barrier();
}

/* The target either polls or leaves all to its progress thread, which changes the routes. */
static void check_flaws(bool is_local_flawed, bool target_polls) {
    start_with_sound_words();
    for (enum flaw flaw = 0; flaw < FLAWS; flaw++) {
        buffer flawed = new_flawed(flaw), sound = register_range(new_distant_pages());
        buffer remote = buffer_of(target_rank(), is_local_flawed ? sound : flawed);
        if (my_rank == INITIATOR)
            check_accesses(is_local_flawed ? flawed : sound, remote, flaw, is_local_flawed);
        if (!target_polls)
            barrier();
        check_ids();
    }
}

CASE(bad_page_at_a_polling_target_fails_only_its_accesses, WITHOUT_PINNING) {
    check_flaws(false, true);
}

CASE(bad_page_at_an_idle_target_fails_only_its_accesses, WITHOUT_PINNING) {
    check_flaws(false, false);
}

CASE(bad_local_page_fails_only_its_accesses_to_a_polling_target, WITHOUT_PINNING) {
    check_flaws(true, true);
}

CASE(bad_local_page_fails_only_its_accesses_to_an_idle_target, WITHOUT_PINNING) {
    check_flaws(true, false);
}

CASE(bad_local_page_fails_only_its_accesses_to_the_pool, WITHOUT_PINNING) {
    start_with_sound_words();
    buffer remote = buffer_of(target_rank(), pool_alloc(2 * HALF));
    if (my_rank == INITIATOR)
        check_accesses(new_flawed(GUARD), remote, GUARD, true);
    check_ids();
}

/* Both the transfer and the offer must end with the `expected` code. */
static void check_rendezvous(buffer offered, buffer local, bool is_get, int expected) {
    const int peer = target_rank();
    photon_rid posted = 0;
    if (my_rank == peer)
        posted = (is_get ? post_send : post_recv)(INITIATOR, offered, TAG);
    if (my_rank == INITIATOR) {
        photon_rid handle = is_get ? wait_send(peer, local.size, TAG) : wait_recv(peer, TAG);
        int result = (is_get ? photon_post_os_get : photon_post_os_put)(
            handle, peer, bytes_of(local), local.size, 0, 0);
        OK(photon_send_FIN(handle, peer, PHOTON_REQ_NIL));
        CHECK_EQ(result == PHOTON_OK ? photon_wait(handle) : result, expected);
    }
    if (my_rank == peer)
        CHECK_EQ(photon_wait(posted), expected);
}

CASE(guard_page_fails_only_its_rendezvous_at_both_ends, WITHOUT_PINNING) {
    start();
    buffer flawed = new_flawed(GUARD), sound = register_range(new_distant_pages());
    for (size_t i = 0; i < 2 * COUNT_OF(sizes); i++) {
        const size_t size = sizes[i / 2];
        const bool is_get = i % 2, is_eager = is_get && size <= KIB;
        buffer bad = slice(flawed, HALF - size / 2, size), good = slice(sound, 0, size);
        photon_rid refused;
        if (is_eager)
            FAILS(photon_post_send_buffer_rdma(INITIATOR, bytes_of(bad), size, TAG, &refused));
        else
            check_rendezvous(bad, good, is_get, PHOTON_ERROR);
        check_rendezvous(good, bad, is_get, PHOTON_ERROR);
        check_rendezvous(slice(flawed, HALF - size, size), good, is_get, PHOTON_OK);
    }
}

CASE(guard_page_fails_a_send_or_a_receive_and_the_message_stays, WITHOUT_PINNING) {
    struct ring ring = start_ring(MEDIUM);
    buffer bad = slice(new_flawed(GUARD), HALF - 8, MEDIUM);
    photon_rid request;
    FAILS(photon_send(ADDRESS_OF(next_rank), bytes_of(bad), bad.size, 0, &request));
    OK(photon_wait(send_message(next_rank, ring.source)));
    FAILS(photon_recv(await_message(NULL).request, bytes_of(bad), bad.size, 0));
    receive_message(NULL, ring.target);
    check_pattern(ring.target, pattern(previous_rank, 0));
}

CASE(page_is_checked_afresh_when_it_is_registered_again, WITHOUT_PINNING) {
    start_with_sound_words();
    buffer pages = new_distant_pages();
    /* The first registration is leaked, so the second shares its key. */
    for (int is_guarded = false; is_guarded <= true; is_guarded++) {
        if (is_guarded)
            spoil(pages, GUARD);
        buffer remote = buffer_of(target_rank(), register_range(pages));
        if (my_rank == INITIATOR)
            CHECK_EQ(put_with_id(sound_word, slice(remote, HALF, 8)), !is_guarded);
        barrier();
    }
    if (my_rank == target_rank())
        expect_remote(0, INITIATOR);
}

CASE(sparse_terabyte_costs_only_the_pages_that_are_used, WITHOUT_PINNING) {
    enum { TOUCHED = 64 };
    const size_t size = MIB * MIB, step = size / TOUCHED;
    start();
    buffer word = new_registered(8);
    uint8_t *pages = mmap(NULL, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    CHECK(pages != MAP_FAILED);
    for (size_t i = 0; i < TOUCHED; i++)
        CHECK_EQ(mprotect(pages + i * step, page_size(), PROT_READ | PROT_WRITE), 0);
    const size_t before = resident_bytes();
    buffer remote = buffer_of(target_rank(), register_range(buffer_at(pages, size)));
    for (size_t i = 0; my_rank == INITIATOR && i < TOUCHED; i++) {
        CHECK(atomic_sum(word, slice(remote, i * step, 8)));
        CHECK(!atomic_sum(word, slice(remote, i * step + page_size(), 8)));
    }
    barrier();
    CHECK_AT_MOST(resident_bytes(), before + 4 * MIB + 4 * TOUCHED * page_size());
}

/* The initiator keeps several transfers under way, so that the unregister overtakes some. */
static void check_overtaken(bool is_get) {
    enum { AT_ONCE = 4 };
    struct ring other = start_ring(MEDIUM);
    for (size_t round = 0; round < 4; round++) {
        buffer mine = register_range(fill(new_pages(8 * MIB), pattern(my_rank, round)));
        buffer remote = buffer_of(target_rank(), mine);
        for (bool has_failed = my_rank != INITIATOR, is_first = true; !has_failed;) {
            int posted = 0;
            if (is_first)
                notify(target_rank(), 0);
            is_first = false;
            for (int i = 0; i < AT_ONCE; i++)
                posted += (is_get ? try_get : try_put)(target_rank(), mine, remote, LOCAL_ID, 0,
                                                       NO_RCE) == PHOTON_OK;
            for (has_failed = posted < AT_ONCE; posted > 0; posted--)
                has_failed |= !completes(PHOTON_OK);
            if (is_get && !has_failed)
                check_pattern(mine, pattern(target_rank(), round));
        }
        if (my_rank == target_rank()) {
            await_event(LEDGER);
            sleep_ms(1 + 5 * (int)round);
            unregister_range(mine);
            blank(mine);
        }
        barrier();
        if (my_rank == target_rank())
            check_blank(mine);
        check_put_round(other);
    }
}

CASE(unregister_fails_only_the_gets_that_it_overtakes, EXACTLY(2), .may_print = true) {
    check_overtaken(true);
}

CASE(unregister_fails_only_the_puts_that_it_overtakes, EXACTLY(2), .may_print = true) {
    check_overtaken(false);
}
