/* Windows of 4 GiB and more, and one region that is lent to many clients. */
#include "harness/endpoints.h"

#include "shim/shim.h"

#include <sys/mman.h>

enum { CLIENTS = 3, PART = 8192 };

#define HUGE_SIZE (5 * 1024 * MIB + 3)

static int wait_for_whole(photonEndpoint endpoint, bool is_write, buffer local, window remote,
                          uint64_t at) {
    photon_transfer transfer = post_whole(endpoint, is_write, local, remote, at);
    return photon_transfer_wait(endpoint, transfer, FOR_EVER);
}

/* Collective: the server uses the end of the client's window on `huge`, and tries to pass it. */
static void check_huge_window(photonEndpoint endpoint, buffer huge, window lent) {
    const uint64_t last = HUGE_SIZE - MEDIUM;
    buffer bytes = new_unregistered(MEDIUM);
    if (my_rank == CLIENT) {
        send_window(endpoint, lent);
    } else {
        lent = receive_window(endpoint);
        OK(wait_for_whole(endpoint, true, fill(bytes, pattern(SERVER, 0)), lent, last));
        blank(bytes);
        FAILS(wait_for_whole(endpoint, true, bytes, lent, last + 1));
        check_contains(photon_last_error(), "outside the window");
        FAILS(wait_for_whole(endpoint, false, bytes, lent, last + 1));
        check_blank(bytes);
        OK(wait_for_whole(endpoint, false, bytes, lent, last));
        /* The calls of 32 bits reach as far as they can name. */
        OK(try_write(endpoint, slice(bytes, 0, 8), lent, UINT32_MAX - 8));
        FAILS(try_write(endpoint, bytes, lent, (uint64_t)UINT32_MAX - 8));
    }
    barrier();
    CHECK_EQ(lent.length, UINT32_MAX);
    check_pattern(my_rank == CLIENT ? slice(huge, last, MEDIUM) : bytes, pattern(SERVER, 0));
    if (my_rank == CLIENT) {
        check_pattern(slice(huge, UINT32_MAX - 8, 8), pattern(SERVER, 0));
        OK(photon_window_deregister(endpoint, &lent));
    }
}

CASE(window_of_over_4_gib_is_bounded_by_its_owner, OWNER_CHECKS) {
    photonEndpoint endpoint = pair_up(NULL);
    buffer huge = new_pages(HUGE_SIZE);
    window lent;
    OK(photon_window_register64(endpoint, bytes_of(huge), huge.size, BOTH_RIGHTS, &lent));
    check_huge_window(endpoint, huge, lent);
}

/* It needs no memory over verbs either, since a region is not pinned. */
CASE(so_is_one_of_a_region, BETWEEN_TWO) {
    photonEndpoint endpoint = pair_up(NULL);
    buffer huge = new_pages(HUGE_SIZE + PART);
    photonRegion region;
    window lent;
    OK(photon_region_register(bytes_of(huge), huge.size, BOTH_RIGHTS, &region));
    OK(photon_window_lend(endpoint, region, PART, HUGE_SIZE, BOTH_RIGHTS, &lent));
    check_huge_window(endpoint, slice(huge, PART, HUGE_SIZE), lent);
    OK(photon_region_deregister(region));
}

static photonEndpoint owners[CLIENTS], users[CLIENTS];

static void connect_clients_to_self(void) {
    uint16_t port = open_listener(NULL);
    for (int i = 0; i < CLIENTS; i++)
        users[i] = connect_to(port, NULL), owners[i] = accept_one();
}

CASE(each_client_of_a_region_reaches_only_its_own_window, EXACTLY(1), WITH_ENDPOINTS) {
    connect_clients_to_self();
    buffer whole = new_pages(CLIENTS * PART), bytes = new_unregistered(PART);
    photonRegion region;
    window lent[CLIENTS];
    OK(photon_region_register(bytes_of(whole), whole.size, BOTH_RIGHTS, &region));
    for (int i = 0; i < CLIENTS; i++) {
        OK(photon_window_lend(owners[i], region, i * PART, PART, BOTH_RIGHTS, &lent[i]));
        OK(try_write(users[i], fill(bytes, pattern(i, 0)), lent[i], 0));
    }
    blank(bytes);
    for (int is_write = 0; is_write < 2; is_write++) {
        const window own = lent[1], longer = {own.offset, own.token, 2 * PART},
                     earlier = {own.offset - 1, own.token, PART};
        FAILS((is_write ? try_write : try_read)(users[1], bytes, lent[0], 0));
        FAILS((is_write ? try_write : try_read)(users[1], bytes, longer, 1));
        FAILS((is_write ? try_write : try_read)(users[1], bytes, earlier, 0));
    }
    check_blank(bytes);
    for (int i = 0; i < CLIENTS; i++)
        check_pattern(slot(whole, i, PART), pattern(i, 0));

    /* Neither a revocation nor a close disturbs the other clients. */
    OK(photon_window_deregister(owners[0], &lent[0]));
    FAILS(try_read(users[0], bytes, lent[0], 0));
    OK(photon_endpoint_close(owners[2]));
    OK(try_read(users[1], bytes, lent[1], 0));
    check_pattern(bytes, pattern(1, 0));
}

CASE(deregistering_a_region_revokes_its_windows_and_no_others, EXACTLY(1), WITH_ENDPOINTS) {
    connect_clients_to_self();
    buffer whole = fill(new_pages(PART), pattern(0, 0)), bytes = new_unregistered(PART);
    photonRegion region;
    window lent[CLIENTS], other = lend(owners[0], new_unregistered(PART), BOTH_RIGHTS);
    OK(photon_region_register(bytes_of(whole), PART, PHOTON_WINDOW_READ, &region));
    FAILS(photon_window_lend(owners[0], region, 0, PART, BOTH_RIGHTS, lent));
    check_contains(photon_last_error(), "a right that its region lacks");
    FAILS(photon_window_lend(owners[0], region, 1, PART, PHOTON_WINDOW_READ, lent));
    check_contains(photon_last_error(), "do not fit a region of 8192");
    for (int i = 0; i < CLIENTS; i++) {
        OK(photon_window_lend(owners[i], region, 0, PART, PHOTON_WINDOW_READ, &lent[i]));
        OK(try_read(users[i], bytes, lent[i], 0));
        check_pattern(bytes, pattern(0, 0));
    }
    OK(photon_region_deregister(region));
    CHECK_EQ(munmap(bytes_of(whole), PART), 0);
    for (int i = 0; i < CLIENTS; i++) {
        FAILS(try_read(users[i], bytes, lent[i], 0));
        check_contains(photon_last_error(), "revoked");
        FAILS(photon_window_deregister(owners[i], &lent[i]));
    }
    OK(try_read(users[0], bytes, other, 0));
}

CASE(adapter_pins_nothing_for_the_windows_of_a_region, EXACTLY(1), .transports = "verbs",
     .adapter = "plain") {
    connect_clients_to_self();
    buffer whole = new_unregistered(PART), bytes = new_unregistered(PART);
    long before = shim_registrations();
    photonRegion region;
    OK(photon_region_register(bytes_of(whole), PART, BOTH_RIGHTS, &region));
    for (int i = 0; i < CLIENTS; i++) {
        window lent;
        OK(photon_window_lend(owners[i], region, 0, PART, BOTH_RIGHTS, &lent));
        OK(try_write(users[i], fill(bytes, pattern(i, 0)), lent, 0));
        check_pattern(whole, pattern(i, 0));
    }
    CHECK_EQ(shim_registrations(), before);
}
