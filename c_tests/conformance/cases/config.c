/* The config that photon_init takes, and the environment that it reads. */
#include "harness/harness.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Runs the check on the default config with one member changed. */
#define WITH(member, value, check)                                                                 \
    do {                                                                                           \
        struct photon_config_t changed = default_config();                                         \
        changed.member = (value);                                                                  \
        check(changed, #member " = " #value);                                                      \
    } while (0)

static void works(struct photon_config_t config, const char *change) {
    check_ok(try_start(&config), change);
    check_put_round(new_ring(SMALL));
    check_get_round(new_ring(MEDIUM));
    finish();
}

static void is_refused(struct photon_config_t config, const char *change) {
    check_failure(try_start(&config), PHOTON_ERROR, change);
    CHECK_EQ(photon_initialized(), 0);
}

CASE(init_does_not_write_to_the_config) {
    struct photon_config_t config = default_config(), before;
    memcpy(&before, &config, sizeof config);
    OK(try_start(&config));
    CHECK(memcmp(&config, &before, sizeof config) == 0);
}

CASE(config_and_its_strings_need_not_outlive_init) {
    buffer pages = new_pages(4 * KIB);
    struct photon_config_t *config = (void *)bytes_of(pages);
    char *name = strcpy((char *)(config + 1), "absent0");
    *config = default_config();
    config->ibv.eth_dev = config->ibv.ib_dev = config->ugni.eth_dev = config->fi.eth_dev = name;
    config->fi.node = config->fi.service = config->fi.domain = name;
    OK(try_start(config));
    blank(pages);
    check_traffic();
}

CASE(all_zero_limits_work) {
    struct photon_config_t config = default_config();
    memset(&config.cap, 0, sizeof config.cap);
    start_with(config);
    check_traffic();
}

CASE(odd_but_legal_values_work, .max_ranks = 2) {
    WITH(comm, &changed, works);
    WITH(coll, PHOTON_COLL_IFACE_DEFAULT, works);
    WITH(coll, PHOTON_COLL_IFACE_NBC, works);
    WITH(attr.comp_order, PHOTON_ORDER_STRICT, works);
    WITH(attr.comp_order, PHOTON_ORDER_NONE, works);
    WITH(cap.max_cid_size, 1024, works);
    WITH(cap.pwc_buf_size, 100, works);
    WITH(cap.pwc_buf_size, 8192, works);
    WITH(cap.small_pwc_size, 1 << 20, works);
    WITH(cap.ledger_entries, 1, works);
    WITH(cap.ledger_entries, 8192, works);
    WITH(cap.default_rd, 1, works);
    WITH(cap.max_rd, 1, works);
    WITH(cap.use_rcq, 0, works);
    WITH(cap.use_rcq, 1, works);
}

CASE(more_completion_queues_than_ranks_work, .max_ranks = 2, .may_print = true) {
    WITH(cap.num_cq, 64, works);
}

static void works_with_at_most_one_warning(struct photon_config_t config, const char *change) {
    capture_messages();
    works(config, change);
    CHECK(count_lines(captured_messages()) <= (my_rank == 0));
}

CASE(backend_is_only_a_preference, .max_ranks = 3) {
    WITH(backend, PHOTON_BACKEND_VERBS, works_with_at_most_one_warning);
    WITH(backend, PHOTON_BACKEND_UGNI, works_with_at_most_one_warning);
    WITH(backend, PHOTON_BACKEND_FI, works_with_at_most_one_warning);
    WITH(backend, 99, works_with_at_most_one_warning);
}

CASE(bad_values_are_refused, .max_ranks = 2, .may_print = true) {
    WITH(nproc, 0, is_refused);
    WITH(nproc, -1, is_refused);
    WITH(address, -1, is_refused);
    WITH(address, rank_count, is_refused);
    WITH(exch.barrier, NULL, is_refused);
    WITH(exch.allgather, NULL, is_refused);
    WITH(meta_exch, PHOTON_EXCH_XSP, is_refused);
    WITH(meta_exch, 99, is_refused);
    WITH(coll, 99, is_refused);
    WITH(attr.comp_order, 99, is_refused);
    WITH(cap.pwc_buf_size, 3000, is_refused);
    WITH(cap.pwc_buf_size, 16384, is_refused);
    WITH(cap.ledger_entries, 100, is_refused);
    WITH(cap.ledger_entries, 16384, is_refused);
    start();
    check_traffic();
}

CASE(exchanges_that_are_not_there_are_refused, EXACTLY(2), .may_print = true) {
    WITH(meta_exch, PHOTON_EXCH_MPI, is_refused);
    WITH(meta_exch, PHOTON_EXCH_PMI, is_refused);
    WITH(meta_exch, PHOTON_EXCH_TCP, is_refused);
}

static void check_start_learns_rank_and_size(void) {
    struct photon_config_t config = {0};
    OK(photon_init(&config));
    CHECK_EQ(config.address, my_rank);
    CHECK_EQ(config.nproc, rank_count);
    check_traffic();
}

CASE(all_zero_config_without_a_launcher_is_a_job_of_one, EXACTLY(1)) {
    check_start_learns_rank_and_size();
}

CASE(all_zero_config_learns_from_the_launcher, .uses_launcher = true) {
    check_start_learns_rank_and_size();
}

CASE(launcher_serves_init_after_finalize, .uses_launcher = true) {
    for (int round = 0; round < 3; round++)
        works(default_config(), "the launcher's exchange");
}

static void check_variable_is_refused(const char *name, const char *value) {
    setenv(name, value, true);
    is_refused(default_config(), name);
    check_contains(photon_last_error(), name);
    unsetenv(name);
}

CASE(bad_variable_fails_init_and_is_named, .max_ranks = 2, .may_print = true) {
    check_variable_is_refused("PHOTON_TIMEOUT", "soon");
    check_variable_is_refused("PHOTON_LOG", "loud");
    check_variable_is_refused("PHOTON_TRANSPORT", "pigeon");
}

CASE(bad_variable_on_one_rank_fails_init_on_all, .min_ranks = 2, .may_print = true) {
    if (my_rank == 1)
        setenv("PHOTON_TRANSPORT", "pigeon", true);
    is_refused(default_config(), "init");
    check_contains(photon_last_error(), "PHOTON_TRANSPORT");

    setenv("PHOTON_TRANSPORT", settings.transport, true);
    works(default_config(), "the retry");
}

CASE(variables_forgive_case_and_spaces, .max_ranks = 2) {
    char value[sizeof settings.transport + 2];
    snprintf(value, sizeof value, " %s ", settings.transport);
    for (char *letter = value; *letter; letter++)
        *letter = (char)toupper(*letter);
    setenv("PHOTON_TRANSPORT", value, true);
    setenv("PHOTON_LOG", " Warn", true);
    works(default_config(), "init");
}

CASE(unknown_variable_gets_a_suggestion, EXACTLY(1)) {
    setenv("PHOTON_TRANSPROT", "shm", true);
    capture_messages();
    start();
    check_contains(captured_messages(), "PHOTON_TRANSPORT");
}

CASE(log_off_silences_failed_calls, EXACTLY(1)) {
    setenv("PHOTON_LOG", "off", true);
    start();
    FAILS(photon_wait(0));
}

CASE(failed_call_prints_its_error_once, EXACTLY(1)) {
    start();
    capture_messages();
    CHECK_EQ(photon_wait(0), PHOTON_ERROR);
    const char *messages = captured_messages();
    CHECK_EQ(count_lines(messages), 1);
    check_contains(messages, photon_last_error());
}
