/* A process whose standard streams are closed, as a daemon's are. */
#include "harness/endpoints.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { STANDARD = 3 };

static void close_streams(void) {
    for (int number = 0; number < STANDARD; number++)
        close(number);
}

/* A placeholder may be there for as long as another thread takes to create a descriptor. */
static void check_streams_are_closed(void) {
    for (int number = 0; number < STANDARD; number++)
        for (int flags; (flags = fcntl(number, F_GETFL)) != -1; sleep_ms(1))
            if (!(flags & O_PATH))
                fail("descriptor %d is in use", number);
}

static atomic_bool is_over;

/* This also finds a descriptor that has such a number only for a moment. */
static void keep_using_streams(int unused) {
    (void)unused;
    for (char byte = 'x'; !is_over; sched_yield())
        for (int number = 0; number < STANDARD; number++)
            if (write(number, &byte, 1) != -1 || read(number, &byte, 1) != -1)
                fail("descriptor %d can be used", number);
}

CASE(job_leaves_them_closed, .max_ranks = 3) {
    close_streams();
    pthread_t user = spawn(keep_using_streams, 0);
    start();
    buffer chunk = fill(pool_alloc(MEDIUM), pattern(my_rank, 0));
    check_traffic();
    is_over = true;
    join(user);
    check_streams_are_closed();
    check_pattern(chunk, pattern(my_rank, 0));
    finish();
    check_streams_are_closed();
}

CASE(launchers_exchange_leaves_them_closed, EXACTLY(2), .uses_launcher = true) {
    close_streams();
    pthread_t user = spawn(keep_using_streams, 0);
    start();
    is_over = true;
    join(user);
    check_streams_are_closed();
}

CASE(closed_between_init_and_first_contact, EXACTLY(2)) {
    start();
    close_streams();
    barrier();
    check_traffic();
    check_streams_are_closed();
}

CASE(endpoints_leave_them_closed, BETWEEN_TWO) {
    close_streams();
    pthread_t user = spawn(keep_using_streams, 0);
    photonEndpoint endpoint = pair_up(NULL);
    buffer message = new_unregistered(MEDIUM);
    send_bytes(endpoint, fill(message, pattern(my_rank, 0)));
    receive_bytes(endpoint, message);
    check_pattern(message, pattern(next_rank, 0));
    is_over = true;
    join(user);
    check_streams_are_closed();
}

static int reopened;

static int reopen_and_gather(void *unused, void *mine, void *all, int size) {
    (void)unused;
    CHECK_EQ(dup2(reopened, STDOUT_FILENO), STDOUT_FILENO);
    allgather(mine, all, size);
    return 0;
}

CASE(one_that_is_reopened_during_init_stays_open, EXACTLY(2)) {
    reopened = memfd_create("output", MFD_CLOEXEC);
    close_streams();
    struct photon_config_t config = default_config();
    config.exch.allgather = reopen_and_gather;
    start_with(config);
    check_traffic();
    CHECK_EQ(write(STDOUT_FILENO, "x", 1), 1);
    CHECK_EQ(lseek(reopened, 0, SEEK_END), 1);
}

/* Has the library print an error, and gives the size of the file that is descriptor 2. */
static off_t size_after_an_error(void) {
    CHECK_EQ(photon_register_buffer(NULL, 1), PHOTON_ERROR);
    return lseek(STDERR_FILENO, 0, SEEK_END);
}

CASE(no_message_lands_in_a_file_that_only_has_the_number, EXACTLY(1)) {
    close(STDERR_FILENO);
    CHECK_EQ(memfd_create("data", MFD_CLOEXEC), STDERR_FILENO);
    CHECK_EQ(size_after_an_error(), 0);

    close(STDERR_FILENO);
    start();
    finish();
    CHECK_EQ(memfd_create("data", 0), STDERR_FILENO);
    CHECK_EQ(size_after_an_error(), 0);
}

CASE(messages_follow_a_daemons_redirection, EXACTLY(1)) {
    int log = memfd_create("log", MFD_CLOEXEC);
    close_streams();
    start();
    finish();
    CHECK(dup2(log, STDOUT_FILENO) >= 0 && dup2(log, STDERR_FILENO) >= 0);
    CHECK(size_after_an_error() > 0);
}
