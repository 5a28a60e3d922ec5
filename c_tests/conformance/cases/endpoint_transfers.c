/* Scattered and posted reads and writes of a window. The client lends, and the server uses. */
#include "harness/endpoints.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

typedef struct photon_piece_t piece;

static photonEndpoint endpoint;

static int try_pieces(bool is_write, buffer local, window remote, const piece *pieces,
                      size_t count) {
    uint8_t *bytes = bytes_of(local);
    return is_write ? photon_window_write_pieces(endpoint, bytes, local.size, &remote, pieces, count)
                    : photon_window_read_pieces(endpoint, bytes, local.size, &remote, pieces, count);
}

/* Each piece has a slot of its own at each end, in opposite orders, and leaves the rest blank. */
static void check_scattered(size_t count, size_t longest) {
    chance sizes = new_chance(count);
    const size_t gap = longest + 3;
    piece *pieces = calloc(count, sizeof *pieces);
    for (size_t i = 0; i < count; i++)
        pieces[i] = (piece){i * gap, (count - 1 - i) * gap, below(&sizes, longest + 1)};
    buffer whole = new_unregistered(count * gap);
    window lent = share_window(endpoint, whole, BOTH_RIGHTS);
    if (my_rank == SERVER) {
        OK(try_pieces(true, fill(whole, pattern(SERVER, 0)), lent, pieces, count));
        blank(whole);
        OK(try_pieces(false, whole, lent, pieces, count));
    }
    barrier();
    for (const piece *it = pieces; it < pieces + count; it++) {
        size_t at = my_rank == SERVER ? it->local : it->remote;
        check_pattern(slice(whole, at, it->size), pattern(SERVER, 0) + it->local);
        check_blank(slice(whole, at + it->size, gap - it->size));
    }
    free(pieces);
}

CASE(pieces_land_in_their_places_with_no_call_by_the_owner, BETWEEN_TWO) {
    endpoint = pair_up(NULL);
    check_scattered(1, 100);
    check_scattered(scaled(20000), 20);
    check_scattered(scaled(500), 9000);
    check_scattered(3, scaled(3 * MIB));
}

CASE(later_piece_wins_where_destinations_overlap, BETWEEN_TWO) {
    enum { SIZE = 20000, HALF = SIZE / 2 };
    endpoint = pair_up(NULL);
    buffer bytes = fill(new_unregistered(2 * SIZE), pattern(my_rank, 0));
    window lent = share_window(endpoint, bytes, BOTH_RIGHTS);
    if (my_rank == SERVER) {
        buffer copy = new_unregistered(SIZE + HALF);
        OK(try_pieces(false, copy, lent, (piece[]){{HALF, 0, SIZE}, {0, SIZE, SIZE}}, 2));
        check_pattern(slice(copy, 0, SIZE), pattern(CLIENT, 0) + SIZE);
        check_pattern(slice(copy, SIZE, HALF), pattern(CLIENT, 0) + HALF);
        OK(try_pieces(true, bytes, lent, (piece[]){{0, HALF, SIZE}, {SIZE, 0, SIZE}}, 2));
    }
    barrier();
    if (my_rank == CLIENT) {
        check_pattern(slice(bytes, 0, SIZE), pattern(SERVER, 0) + SIZE);
        check_pattern(slice(bytes, SIZE, HALF), pattern(SERVER, 0) + HALF);
    }
}

/* Only the last piece is at fault. */
CASE(one_bad_piece_is_refused_and_nothing_moves, BETWEEN_TWO) {
    enum { SIZE = 100000 };
    endpoint = pair_up(NULL);
    buffer bytes = fill(new_unregistered(SIZE), pattern(my_rank, 0));
    window lent = share_window(endpoint, slice(bytes, 0, SIZE - 1), BOTH_RIGHTS);
    window readable = share_window(endpoint, bytes, PHOTON_WINDOW_READ);
    window writable = share_window(endpoint, bytes, PHOTON_WINDOW_WRITE);
    window stretched = {lent.offset, lent.token, SIZE}, stale = lent;
    stale.token ^= 1;
    const piece past_the_window[] = {{0, 0, SIZE / 2}, {SIZE - 1, SIZE - 1, 1}};
    const piece past_the_buffer[] = {{0, 0, SIZE / 2}, {SIZE, SIZE - 2, 1}};
    for (int is_write = 0; my_rank == SERVER && is_write < 2; is_write++) {
        FAILS(try_pieces(is_write, bytes, lent, past_the_window, 2));
        FAILS(try_pieces(is_write, bytes, lent, past_the_buffer, 2));
        FAILS(try_pieces(is_write, bytes, stretched, past_the_window, 2));
        check_contains(photon_last_error(), "outside the window");
        FAILS(try_pieces(is_write, bytes, stale, past_the_window, 1));
        check_contains(photon_last_error(), "never lent");
        window wrong = is_write ? readable : writable;
        FAILS(photon_transfer_wait(endpoint, post_whole(endpoint, is_write, bytes, wrong, 0), -1));
        check_contains(photon_last_error(), "lacks that right");
        OK(try_pieces(is_write, bytes, lent, NULL, 0));
    }
    barrier();
    check_pattern(bytes, pattern(my_rank, 0));
    check_pair_carries_on(endpoint);
}

CASE(protected_page_of_the_caller_fails_its_transfer_alone, BETWEEN_TWO) {
    const size_t page = getpagesize();
    endpoint = pair_up(NULL);
    buffer pages = fill(new_pages(3 * page), pattern(my_rank, 0));
    window lent = share_window(endpoint, pages, BOTH_RIGHTS);
    const piece around[] = {{0, 0, page}, {2 * page, 2 * page, page}};
    if (my_rank == SERVER) {
        CHECK_EQ(mprotect(bytes_of(pages) + page, page, PROT_NONE), 0);
        for (int is_write = 0; is_write < 2; is_write++) {
            photon_transfer transfer = post_whole(endpoint, is_write, pages, lent, 0);
            FAILS(photon_transfer_wait(endpoint, transfer, FOR_EVER));
            check_contains(photon_last_error(), "protected");
        }
        check_pattern(slice(pages, 0, page), pattern(SERVER, 0));
        OK(try_pieces(false, pages, lent, around, 2));
    }
    barrier();
    check_pattern(slice(pages, 0, page), pattern(CLIENT, 0));
}

CASE(posted_transfers_and_messages_take_effect_in_order, BETWEEN_TWO) {
    enum { ROUNDS = 40 };
    endpoint = pair_up(OPTIONS(.max_reads = 1));
    const size_t size = scaled(200 * KIB);
    buffer target = new_unregistered(size);
    window lent = share_window(endpoint, target, BOTH_RIGHTS);
    if (my_rank == CLIENT) {
        OK(try_receive(endpoint, FOR_EVER));
        check_pattern(target, pattern(SERVER, ROUNDS - 1));
    } else {
        buffer sources = new_unregistered(ROUNDS * size), copies = new_unregistered(ROUNDS * size);
        photon_transfer writes[ROUNDS], reads[ROUNDS];
        for (size_t i = 0; i < ROUNDS; i++) {
            buffer source = fill(slot(sources, i, size), pattern(SERVER, i));
            writes[i] = post_whole(endpoint, true, source, lent, 0);
            reads[i] = post_whole(endpoint, false, slot(copies, i, size), lent, 0);
        }
        send_bytes(endpoint, NOTHING);
        for (size_t i = ROUNDS; i-- > 0;) {
            for (int has_ended = 0; !has_ended;)
                OK(photon_transfer_test(endpoint, reads[i], &has_ended));
            check_pattern(slot(copies, i, size), pattern(SERVER, i));
            OK(photon_transfer_wait(endpoint, writes[i], FOR_EVER));
        }
    }
    barrier();
}

CASE(posted_transfer_needs_no_further_call_at_either_end, BETWEEN_TWO) {
    endpoint = pair_up(NULL);
    const size_t size = scaled(24 * MIB);
    buffer out = fill(new_unregistered(size), pattern(my_rank, 0)), in = new_unregistered(size);
    window source = share_window(endpoint, out, PHOTON_WINDOW_READ);
    window target = share_window(endpoint, in, PHOTON_WINDOW_WRITE);
    if (my_rank == SERVER) {
        post_whole(endpoint, true, out, target, 0);
        post_whole(endpoint, false, in, source, 0);
    }
    await_each_byte(in, pattern(1 - my_rank, 0));
    barrier();
    OK(photon_endpoint_close(endpoint));
}

/* A post that did all its work would have to touch every page of this buffer. */
CASE(post_leaves_nearly_all_of_a_huge_transfer_for_later, OWNER_CHECKS) {
    const size_t size = 1024 * MIB;
    endpoint = pair_up(NULL);
    buffer huge = new_pages(size);
    window lent = share_window(endpoint, huge, BOTH_RIGHTS);
    if (my_rank == SERVER) {
        size_t before = resident_bytes();
        OK(photon_transfer_cancel(endpoint, post_whole(endpoint, false, huge, lent, 0)));
        CHECK_AT_MOST(resident_bytes(), before + size / 2);
    }
    check_pair_carries_on(endpoint);
}

/* Once it is cancelled, the pages are made to fault, or to show any write of an adapter's. */
static void cancel_and_protect(photon_transfer transfer, buffer pages) {
    OK(photon_transfer_cancel(endpoint, transfer));
    FAILS(photon_transfer_wait(endpoint, transfer, 0));
    blank(pages);
    CHECK_EQ(mprotect(bytes_of(pages), pages.size, PROT_NONE), 0);
}

static void check_untouched(buffer pages) {
    CHECK_EQ(mprotect(bytes_of(pages), pages.size, PROT_READ | PROT_WRITE), 0);
    check_blank(pages);
}

/* The owner is stopped first, or at a random moment of the transfer, or not at all. */
enum stop { AT_FIRST, MEANWHILE, NEVER, STOPS };

static void race_cancel(buffer pages, window lent, bool is_write, enum stop stop, chance *timing) {
    if (stop == AT_FIRST)
        stop_rank(CLIENT);
    photon_transfer transfer = post_whole(endpoint, is_write, pages, lent, 0);
    usleep(below(timing, 3000 * settings.patience));
    if (stop == MEANWHILE)
        stop_rank(CLIENT);
    cancel_and_protect(transfer, pages);
    if (stop != NEVER)
        resume_rank(CLIENT);
}

CASE(cancel_frees_the_buffer_at_any_moment_and_the_pair_carries_on, BETWEEN_TWO) {
    chance timing = new_chance(0);
    endpoint = pair_up(NULL);
    buffer pages = fill(new_pages(scaled(16 * MIB) / 65536 * 65536), pattern(SERVER, 0));
    window lent = share_window(endpoint, pages, BOTH_RIGHTS);
    for (size_t round = 0; round < 2 * STOPS * scaled(3) * settings.effort; round++) {
        if (my_rank == SERVER)
            race_cancel(fill(pages, pattern(SERVER, 0)), lent, round % 2, round / 2 % STOPS, &timing);
        check_pair_carries_on(endpoint);
        /* No byte has been read from the source since it was blanked. */
        my_rank == SERVER ? check_untouched(pages) : check_pattern(pages, pattern(SERVER, 0));
        barrier();
    }
}

CASE(stopped_owner_delays_a_posted_transfer_and_never_fails_it, OWNER_CHECKS) {
    endpoint = pair_up(OPTIONS(.timeout_ms = 300 * settings.patience));
    buffer bytes = fill(new_unregistered(MEDIUM), pattern(my_rank, 0));
    window lent = share_window(endpoint, bytes, BOTH_RIGHTS);
    if (my_rank == SERVER) {
        int has_ended = -1;
        stop_rank(CLIENT);
        photon_transfer transfer = post_whole(endpoint, false, bytes, lent, 0);
        OK(photon_transfer_test(endpoint, transfer, &has_ended));
        CHECK_EQ(has_ended, 0);
        const int longer = 500 * settings.patience;
        TIMES_OUT(longer, photon_transfer_wait(endpoint, transfer, longer));
        resume_rank(CLIENT);
        OK(photon_transfer_wait(endpoint, transfer, FOR_EVER));
        check_pattern(bytes, pattern(CLIENT, 0));
    }
    barrier();
}

static photon_transfer awaited;

static void wait_in_vain(int unused) {
    (void)unused;
    FAILS(photon_transfer_wait(endpoint, awaited, FOR_EVER));
}

CASE(cancel_wakes_a_waiter_and_a_close_or_a_death_ends_the_rest, OWNER_CHECKS) {
    uint16_t port = open_listener(NULL);
    photonEndpoint ends[2];
    window lent[2];
    buffer bytes = new_unregistered(MEDIUM);
    for (int i = 0; i < 2; i++) {
        ends[i] = my_rank == SERVER ? accept_one() : connect_to(port, NULL);
        lent[i] = share_window(ends[i], bytes, BOTH_RIGHTS);
    }
    if (my_rank == CLIENT)
        await_exit_of(SERVER);
    stop_rank(CLIENT);
    endpoint = ends[0];
    awaited = post_whole(endpoint, false, bytes, lent[0], 0);
    pthread_t waiter = spawn(wait_in_vain, 0);
    linger();
    OK(photon_transfer_cancel(endpoint, awaited));
    join(waiter);

    photon_transfer closed = post_whole(endpoint, true, bytes, lent[0], 0);
    OK(photon_endpoint_close(endpoint));
    FAILS(photon_transfer_cancel(endpoint, closed));

    photon_transfer orphaned = post_whole(ends[1], false, bytes, lent[1], 0);
    kill_rank(CLIENT);
    FAILS_WITH(PHOTON_ERROR_CLOSED, photon_transfer_wait(ends[1], orphaned, FOR_EVER));
}

CASE(close_delivers_a_write_that_a_message_follows, BETWEEN_TWO) {
    endpoint = pair_up(NULL);
    buffer bytes = new_unregistered(scaled(16 * MIB));
    window lent = share_window(endpoint, bytes, BOTH_RIGHTS);
    if (my_rank == SERVER) {
        post_whole(endpoint, true, fill(bytes, pattern(SERVER, 0)), lent, 0);
        send_bytes(endpoint, NOTHING);
    } else {
        OK(try_receive(endpoint, FOR_EVER));
        check_pattern(bytes, pattern(SERVER, 0));
    }
    OK(photon_endpoint_close(endpoint));
}

CASE(revocation_fails_a_stream_of_pieces_and_frees_the_window, OWNER_CHECKS) {
    enum { PIECE = 4096 };
    endpoint = pair_up(NULL);
    const size_t count = scaled(2000);
    buffer pages = new_pages(count * PIECE);
    piece *pieces = calloc(count, sizeof *pieces);
    for (size_t i = 0; i < count; i++)
        pieces[i] = (piece){i * PIECE, (count - 1 - i) * PIECE, PIECE};
    for (int round = 0; round < 6; round++) {
        window lent = share_window(endpoint, fill(pages, pattern(my_rank, 0)), BOTH_RIGHTS);
        if (my_rank == SERVER) {
            while (try_pieces(round % 2, pages, lent, pieces, count) == PHOTON_OK) {}
            check_contains(photon_last_error(), "revoked");
        } else {
            sleep_ms(1 + round);
            OK(photon_window_deregister(endpoint, &lent));
            blank(pages);
            CHECK_EQ(mprotect(bytes_of(pages), pages.size, PROT_NONE), 0);
        }
        check_pair_carries_on(endpoint);
        if (my_rank == CLIENT)
            check_untouched(pages);
    }
    free(pieces);
}

CASE(transfers_that_are_never_freed_meet_a_limit, EXACTLY(1), WITH_ENDPOINTS) {
    enum { MOST = 65536 };
    endpoint = connect_to(open_listener(NULL), NULL);
    const window nowhere = {0};
    photon_transfer last = 0, refused;
    for (int i = 0; i < MOST; i++)
        last = post_whole(endpoint, false, NOTHING, nowhere, 0);
    FAILS(photon_window_post_read(endpoint, NULL, 0, &nowhere, NULL, 0, &refused));
    check_contains(photon_last_error(), "65536 transfers");
    OK(photon_transfer_wait(endpoint, last, 0));
    post_whole(endpoint, false, NOTHING, nowhere, 0);
}
