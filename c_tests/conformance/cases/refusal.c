/*
 * Accesses that the target's registrations do not allow. A refusal may fail the connection, so
 * each attempt gets a freshly started library.
 */
#include "harness/harness.h"

#include <sys/mman.h>

enum { INITIATOR = 0, LOCAL_ID = 1, REMOTE_ID = 2 };

#define WITH_A_REFUSAL .max_ranks = 3, .may_print = true

static int target_rank(void) {
    return rank_count - 1;
}

/* Runs on the initiator, and must see its operation fail. */
typedef void (*attempt)(buffer local, buffer remote);

static void attempt_put(buffer local, buffer remote) {
    int flags = local.size == SMALL ? NO_RCE : 0;
    expect_failed_operation(try_put(target_rank(), local, remote, LOCAL_ID, REMOTE_ID, flags),
                            LOCAL_ID, target_rank());
}

static void attempt_put_without_local_id(buffer local, buffer remote) {
    expect_failed_operation(try_put(target_rank(), local, remote, LOCAL_ID, REMOTE_ID, NO_LCE), 0,
                            target_rank());
}

/* It may complete as soon as it is copied out, and then the failure has no id left to name. */
static void attempt_packed_put(buffer local, buffer remote) {
    if (try_put(target_rank(), local, remote, LOCAL_ID, REMOTE_ID, 0) == PHOTON_ERROR)
        return;
    struct event event = await_event_or_error(PHOTON_ANY_SOURCE, EVQ, NULL);
    CHECK_EQ(event.id.u64, LOCAL_ID);
    if (event.found)
        expect_failed_operation(PHOTON_OK, 0, target_rank());
    else
        CHECK(event.result == PHOTON_ERROR && event.source == target_rank());
}

static void attempt_get(buffer local, buffer remote) {
    expect_failed_operation(try_get(target_rank(), local, remote, LOCAL_ID, REMOTE_ID, 0), LOCAL_ID,
                            target_rank());
}

static void attempt_direct_put(buffer local, buffer remote) {
    photon_rid id;
    int result =
        photon_post_os_put_direct(target_rank(), bytes_of(local), local.size, &remote, 0, &id);
    expect_failed_request(result, &id);
}

static void attempt_direct_get(buffer local, buffer remote) {
    photon_rid id;
    int result =
        photon_post_os_get_direct(target_rank(), bytes_of(local), local.size, &remote, 0, &id);
    CHECK_EQ(result == PHOTON_OK ? photon_wait(id) : result, PHOTON_ERROR);
}

/* Makes the descriptor that the initiator is given, and says which memory must stay blank. */
typedef buffer (*trap)(size_t size, buffer *untouchable);

static void check_other_peers_carry_on(void) {
    const int bystander = 1;
    if (bystander >= target_rank())
        return;
    if (my_rank == bystander) {
        await_event(LEDGER);
        await_event(LEDGER);
    } else {
        notify(bystander, 0);
    }
}

static void check_refused(trap lay, attempt try, size_t size) {
    start();
    buffer untouchable;
    buffer remote = buffer_of(target_rank(), lay(size, &untouchable));
    if (my_rank == INITIATOR)
        try(fill(new_registered(size), pattern(my_rank, 0)), remote);
    barrier();
    check_other_peers_carry_on();
    await_no_requests();
    barrier();
    expect_no_event(PHOTON_PROBE_ANY);
    check_blank(untouchable);
    finalize();
}

static void check_unpacked_puts_are_refused(trap lay) {
    FOR_EACH_SIZE(size) {
        check_refused(lay, attempt_put, size);
        check_refused(lay, attempt_direct_put, size);
    }
    check_refused(lay, attempt_put_without_local_id, MEDIUM);
}

static void check_gets_are_refused(trap lay) {
    FOR_EACH_SIZE(size) {
        check_refused(lay, attempt_get, size);
        check_refused(lay, attempt_direct_get, size);
    }
}

static void check_everything_is_refused(trap lay) {
    check_refused(lay, attempt_packed_put, SMALL);
    check_unpacked_puts_are_refused(lay);
    check_gets_are_refused(lay);
}

static buffer released_range(size_t size, buffer *untouchable) {
    *untouchable = new_registered(size);
    unregister_range(*untouchable);
    return *untouchable;
}

CASE(key_of_a_released_range, WITH_A_REFUSAL) {
    check_everything_is_refused(released_range);
}

static buffer range_registered_anew(size_t size, buffer *untouchable) {
    buffer stale = released_range(size, untouchable);
    register_range(stale);
    return stale;
}

CASE(old_key_of_a_range_registered_anew, WITH_A_REFUSAL) {
    check_everything_is_refused(range_registered_anew);
}

static buffer made_up_key(size_t size, buffer *untouchable) {
    *untouchable = new_registered(size);
    untouchable->priv.key0 ^= UINT64_C(0x5555555555555555);
    untouchable->priv.key1 ^= UINT64_C(0x5555555555555555);
    return *untouchable;
}

CASE(key_that_was_never_issued, WITH_A_REFUSAL) {
    check_everything_is_refused(made_up_key);
}

static buffer borrowed_key(size_t size, buffer *untouchable) {
    *untouchable = new_unregistered(size);
    untouchable->priv = new_registered(size).priv;
    return *untouchable;
}

CASE(key_of_another_range, WITH_A_REFUSAL) {
    check_everything_is_refused(borrowed_key);
}

static buffer one_byte_too_far(size_t size, buffer *untouchable) {
    buffer range = new_registered(size);
    *untouchable = slice(range, size, 1);
    return slice(range, 1, size);
}

CASE(range_that_ends_past_the_registration, WITH_A_REFUSAL) {
    check_everything_is_refused(one_byte_too_far);
}

static buffer one_byte_too_early(size_t size, buffer *untouchable) {
    buffer range = new_registered(size);
    range.addr--;
    *untouchable = slice(range, 0, 1);
    return range;
}

CASE(range_that_starts_before_the_registration, WITH_A_REFUSAL) {
    check_everything_is_refused(one_byte_too_early);
}

static buffer wrapping_address(size_t size, buffer *untouchable) {
    *untouchable = new_registered(size);
    return (buffer){.addr = UINTPTR_MAX - 7, .size = size, .priv = untouchable->priv};
}

CASE(range_that_wraps_round_the_address_space, WITH_A_REFUSAL) {
    check_everything_is_refused(wrapping_address);
}

static buffer registered_without_key(size_t size, buffer *untouchable) {
    *untouchable = new_registered(size);
    return without_key(*untouchable);
}

CASE(zero_key_unless_the_put_is_packed, WITH_A_REFUSAL) {
    check_unpacked_puts_are_refused(registered_without_key);
    check_gets_are_refused(registered_without_key);
}

static buffer never_registered(size_t size, buffer *untouchable) {
    *untouchable = new_unregistered(size);
    return *untouchable;
}

CASE(packed_put_with_a_zero_key_to_unregistered_memory, WITH_A_REFUSAL) {
    check_refused(never_registered, attempt_packed_put, SMALL);
}

static buffer read_only_range(size_t size, buffer *untouchable) {
    *untouchable = new_pages(size);
    blank(*untouchable);
    CHECK_EQ(mprotect(bytes_of(*untouchable), size, PROT_READ), 0);
    return register_range(*untouchable);
}

CASE(put_into_read_only_memory, WITH_A_REFUSAL) {
    check_refused(read_only_range, attempt_packed_put, SMALL);
    check_unpacked_puts_are_refused(read_only_range);
}

CASE(fin_after_a_failed_transfer_fails_the_posted_buffer, .max_ranks = 2, .may_print = true) {
    struct ring ring = start_ring(MEDIUM);
    photon_rid posted = 0;
    if (my_rank == target_rank()) {
        posted = post_recv(INITIATOR, ring.target, 1);
        unregister_range(ring.target);
    }
    barrier();
    if (my_rank == INITIATOR) {
        photon_rid handle = wait_recv(target_rank(), 1);
        int result = photon_post_os_put(handle, target_rank(), bytes_of(ring.source), MEDIUM, 0, 0);
        /* The FIN is itself refused if the whole connection has failed by then. */
        photon_send_FIN(handle, target_rank(), PHOTON_REQ_NIL);
        expect_failed_request(result, &handle);
    }
    if (my_rank == target_rank())
        expect_failed_request(PHOTON_OK, &posted);
    check_blank(ring.target);
    await_no_requests();
    barrier();
    finalize();
}

static void put_until_refused(buffer source, buffer remote) {
    while (try_put(target_rank(), source, remote, LOCAL_ID, 0, NO_RCE) == PHOTON_OK &&
           await_event_or_error(PHOTON_ANY_SOURCE, EVQ, NULL).found) {
    }
}

CASE(no_put_lands_once_unregister_has_returned, EXACTLY(2), .may_print = true) {
    for (size_t round = 0; round < 2 + scaled(30); round++) {
        struct ring ring = start_ring(mixed_size(round, 3));
        if (my_rank == INITIATOR) {
            put_until_refused(ring.source, ring.next_target);
        } else {
            await_pattern(slice(ring.target, 0, 1), pattern(INITIATOR, 0));
            unregister_range(ring.target);
            blank(slice(ring.target, ring.target.size - 1, 1));
            blank(ring.target);
        }
        barrier();
        check_blank(ring.target);
        finalize();
    }
}
