/* The way PGFem3D uses Photon, with the harness's barrier and allgather as its collectives. */
#include "harness/harness.h"

static void start_like_pgfem3d(void) {
    struct photon_config_t config = default_config();
    config.cap.ledger_entries = config.cap.eager_buf_size = 8;
    config.cap.small_pwc_size = 1024;
    config.cap.use_rcq = 1;
    config.ibv.eth_dev = "mlnx0";
    config.ibv.ib_dev = "mlx4_0+mlx5_0+qib0+hfi1_0";
    config.fi.provider = "sockets";
    start_with(config);
}

enum { ROW_SIZE = 16 * 1024 };

/* From 0, which must be a valid id, to beyond the longest packed put. */
static size_t size_between(int sender, int receiver, size_t round) {
    return (sender + 3 * receiver + round) % 5 * 700;
}

static void exchange_sizes(size_t round) {
    for (int peer = 0; peer < rank_count; peer++)
        PUT(peer, NOTHING, NOTHING, peer, size_between(my_rank, peer, round), 0);
    expect_locals(rank_count);
    barrier();

    bool heard[MAX_RANKS] = {false};
    for (int i = 0; i < rank_count; i++) {
        struct event event = await_event(LEDGER);
        CHECK(!heard[event.source]);
        heard[event.source] = true;
        CHECK_EQ(event.id.u64, size_between(event.source, my_rank, round));
    }
}

/* Indices and then values go to each peer under one id. Both are read at the second. */
static void exchange_rows(size_t round, buffer source) {
    buffer area = new_registered(rank_count * ROW_SIZE), areas[MAX_RANKS];
    allgather(&area, areas, sizeof area);
    for (int peer = 0; peer < rank_count; peer++) {
        size_t split = size_between(my_rank, peer, round);
        buffer row = slot(areas[peer], my_rank, ROW_SIZE);
        PUT(peer, slice(source, 0, split), row, 2 * peer, round, 0);
        PUT(peer, slice(source, split, ROW_SIZE - split), slice(row, split, 0), 2 * peer + 1, round,
            0);
    }
    expect_locals(2 * rank_count);

    int heard[MAX_RANKS] = {0};
    for (int i = 0; i < 2 * rank_count; i++) {
        struct event event = await_event(LEDGER);
        CHECK_EQ(event.id.u64, round);
        size_t split = size_between(event.source, my_rank, round);
        size_t known = ++heard[event.source] == 1 ? split : ROW_SIZE;
        check_pattern(slice(area, event.source * ROW_SIZE, known), pattern(event.source, round));
    }
    barrier();
    unregister_range(area);
}

CASE(sizes_then_rows_go_from_all_to_all) {
    start_like_pgfem3d();
    buffer source = without_key(new_registered(ROW_SIZE));
    for (size_t round = 0; round < 4 + scaled(16); round++) {
        exchange_sizes(round);
        exchange_rows(round, fill(source, pattern(my_rank, round)));
    }
}

CASE(remote_ids_far_beyond_the_ledger_survive_a_collective) {
    enum { SIZE = 1000 };
    size_t count = 20 + scaled(1000);
    start_like_pgfem3d();
    struct ring ring = new_ring(count * SIZE);
    for (size_t i = 0; i < count; i++)
        PUT(next_rank, slot(ring.source, i, SIZE), slot(ring.next_target, i, SIZE), i, i, 0);
    expect_locals(count);
    barrier();
    expect_remotes(count, previous_rank);
    check_pattern(ring.target, pattern(previous_rank, 0));
}
