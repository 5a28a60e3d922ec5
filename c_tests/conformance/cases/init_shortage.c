/* photon_init waits until a shortage of descriptors has passed. */
#include "harness/harness.h"

#include <stdlib.h>
#include <sys/resource.h>

static void leave_spare(int count) {
    struct descriptors now = open_descriptors();
    int limit = 0;
    while (now.is_open[limit] || count-- > 0)
        limit++;
    set_limit(RLIMIT_NOFILE, limit);
}

static void end_shortage(int milliseconds) {
    struct rlimit limit;
    sleep_ms(milliseconds);
    CHECK_EQ(getrlimit(RLIMIT_NOFILE, &limit), 0);
    set_limit(RLIMIT_NOFILE, limit.rlim_max);
}

/* Each number stops start-up at another step. */
CASE(init_waits_at_every_step_and_keeps_its_transport, EXACTLY(2), .transports = "shm,tcp") {
    for (int spare = 0; spare < 12; spare++) {
        if (my_rank == spare % 2)
            leave_spare(spare);
        pthread_t ender = spawn(end_shortage, 60);
        start();
        join(ender);
        barrier();
        check_transport_to(next_rank);
        finish();
    }
}

CASE(init_waits_for_the_descriptors_of_a_provider, EXACTLY(2), .transports = "fabric") {
    if (my_rank == 1)
        leave_spare(2);
    pthread_t ender = spawn(end_shortage, 500);
    start();
    join(ender);
    barrier();
    check_transport_to(next_rank);
}

CASE(lasting_shortage_is_named_on_every_rank_near_the_timeout, EXACTLY(2),
     .transports = "shm,fabric,tcp", .may_print = true) {
    struct photon_config_t config = default_config();
    setenv("PHOTON_TIMEOUT", "1", true);
    if (my_rank == 1)
        leave_spare(2);
    double began = seconds_now();
    FAILS(try_start(&config));
    CHECK(my_rank == 0 || seconds_now() - began > 0.8);
    end_shortage(0);
    check_contains(photon_last_error(), "ulimit -n");
}
