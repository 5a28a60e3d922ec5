/*
 * Seeded mixes of every operation, size and flag, from several threads on each rank, against a
 * model.
 *
 * Each thread has a *lane* at each rank: memory that only it uses, of which it keeps a copy. It
 * works in batches, of changes and then reads, and a batch ends with a get. Every thread also
 * serves: it takes whatever ids, messages and offers have come, and checks their order and their
 * data.
 */
#include "harness/harness.h"

#include <endian.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>

enum { THREADS = 3, MOST_RANKS = 4, BATCH = 48, USUAL_OPERATIONS = 400000 };

/* With an even seed, the longest transfers take several chunks. */
#define LANE (settings.seed % 2 ? 160 * KIB : 1200 * KIB)

/* A lane ends in the number of the latest put that reached its end. It is big-endian, so that it is
 * no lower while a later put is halfway through it. */
#define STAMP_AT (LANE - sizeof(uint64_t))

enum id_sort { STAMPED_PUT, OTHER_PUT, FINISHED_GET, ID_SORTS };
enum errand { TAKE, GIVE, RENEW, NOTIFY, ERRANDS };

/* What a rank knows of the lane of one thread of one peer. */
static struct guest {
    buffer memory;
    bool is_from_pool;
    uint64_t put_ids, get_ids, get_id_sum, messages, notices;
} guests[MOST_RANKS][THREADS];
static pthread_mutex_t serving = PTHREAD_MUTEX_INITIALIZER;
static buffer scratch;

/* What a thread knows of its lane at one peer. */
struct lane {
    buffer remote;
    uint8_t *model;
    uint64_t put_ids, get_ids, get_id_sum, messages, notices;
};

struct operation {
    atomic_bool awaits_id;
    photon_rid request;
    buffer local;
    /* Where in the model `local` must match once it has ended, or NULL. */
    const uint8_t *expected;
    uint64_t previous, expected_previous;
};

static struct worker {
    int number, peer;
    chance chance;
    struct lane lanes[MOST_RANKS], *lane;
    buffer staging;
    size_t staged, count;
    struct operation operations[BATCH + 1];
} workers[THREADS];

static atomic_size_t operations_done;
static atomic_bool awaits_collective;

/* Ids. The first word says all, and one by pointer repeats it. */

#define COLLECTIVE_ID UINT64_MAX

static photon_cid some_form_of(struct worker *me, uint64_t id, uint64_t room[3]) {
    room[0] = room[1] = room[2] = id;
    return below(&me->chance, 4) ? by_value(id)
                                 : by_pointer(buffer_at(room, 8 * (1 + below(&me->chance, 3))));
}

static uint64_t value_of(photon_cid id) {
    const uint64_t *words = id.size ? id.data : &id.u64;
    CHECK(id.size <= 8 || words[id.size / 8 - 1] == words[0]);
    return words[0];
}

static uint64_t remote_id(const struct worker *me, enum id_sort sort, uint64_t number) {
    return (number * ID_SORTS + sort) * THREADS + me->number;
}

/* Serving */

static void take_local_ids(void) {
    for (struct event event; (event = probe(PHOTON_ANY_SOURCE, EVQ)).found;) {
        uint64_t id = value_of(event.id);
        if (id == COLLECTIVE_ID)
            CHECK(atomic_exchange(&awaits_collective, false));
        else
            CHECK(
                atomic_exchange(&workers[id % THREADS].operations[id / THREADS].awaits_id, false));
    }
}

static void take_remote_ids(void) {
    for (struct event event; (event = probe(PHOTON_ANY_SOURCE, LEDGER)).found;) {
        uint64_t id = value_of(event.id), number = id / THREADS / ID_SORTS;
        struct guest *guest = &guests[event.source][id % THREADS];
        enum id_sort sort = id / THREADS % ID_SORTS;
        if (sort == FINISHED_GET)
            guest->get_ids++, guest->get_id_sum += number;
        else
            CHECK_EQ(number, ++guest->put_ids);
        const volatile uint64_t *stamp = (uint64_t *)(guest->memory.addr + STAMP_AT);
        CHECK(sort != STAMPED_PUT || be64toh(*stamp) >= number);
    }
}

static void take_messages(void) {
    while (has_message(NULL)) {
        struct photon_status_t status = await_message(NULL);
        OK(photon_recv(status.request, bytes_of(scratch), scratch.size, 0));
        uint8_t thread = bytes_of(scratch)[0];
        CHECK(thread < THREADS);
        uint64_t number = guests[status.src_addr.global.proc_id][thread].messages++;
        check_pattern(slice(scratch, 1, status.size - 1), pattern(thread, number));
    }
}

/* Registers the lane anew, in the other sort of memory. Its thread is waiting for that. */
static void renew(struct guest *guest) {
    take_remote_ids();
    buffer old = guest->memory;
    guest->is_from_pool = !guest->is_from_pool;
    guest->memory =
        guest->is_from_pool ? pool_alloc(LANE) : register_range(buffer_at(malloc(LANE), LANE));
    memcpy(bytes_of(guest->memory), bytes_of(old), LANE);
    if (guest->is_from_pool)
        unregister_range(old), free(bytes_of(old));
    else
        pool_free(old);
}

static void take_offers(int ledger) {
    struct photon_status_t status;
    for (int found; photon_probe_ledger(PHOTON_ANY_SOURCE, &found, ledger, &status) == PHOTON_OK;) {
        int peer = (int)status.src_addr.global.proc_id, tag = status.tag;
        struct guest *guest = &guests[peer][tag / ERRANDS % THREADS];
        if (tag % ERRANDS == NOTIFY) {
            CHECK_EQ(status.size, ++guest->notices);
            OK(photon_wait_send_request_rdma(tag));
            continue;
        }
        buffer data = slice(scratch, 0, status.size);
        if (tag % ERRANDS == TAKE) {
            serve_send(peer, data, tag);
            check_pattern(data, pattern(peer, tag));
        } else if (tag % ERRANDS == GIVE) {
            serve_recv(peer, fill(data, pattern(my_rank, tag)), tag);
        } else {
            renew(guest);
            memcpy(bytes_of(data), &guest->memory, sizeof(buffer));
            serve_recv(peer, data, tag);
        }
    }
}

/* One thread at a time takes what has an order. */
static void serve(void) {
    take_local_ids();
    if (pthread_mutex_trylock(&serving) == 0) {
        take_remote_ids();
        take_messages();
        take_offers(PHOTON_SEND_LEDGER);
        take_offers(PHOTON_RECV_LEDGER);
        pthread_mutex_unlock(&serving);
    }
}

static void await_request(photon_rid request) {
    while (!is_done(request))
        serve(), sched_yield();
}

/* Posting */

/* The next operation, with room for from `least` to `most` bytes. Most are short. */
static struct operation *next_operation(struct worker *me, size_t least, size_t most) {
    size_t bound = most > 512 && below(&me->chance, 32) ? 512 : most;
    size_t size = any_magnitude(&me->chance, bound + 1) - 1;
    struct operation *operation = &me->operations[me->count++];
    *operation =
        (struct operation){.local = slice(me->staging, me->staged, size < least ? least : size)};
    me->staged += (operation->local.size + 7) / 8 * 8;
    if (below(&me->chance, 4) == 0)
        operation->local = without_key(operation->local);
    return operation;
}

static size_t some_offset(struct worker *me, size_t size, size_t end) {
    return below(&me->chance, end - size + 1);
}

static uint64_t expect_id(struct worker *me, struct operation *operation, int flags) {
    operation->awaits_id = !(flags & NO_LCE);
    return (uint64_t)(operation - me->operations) * THREADS + me->number;
}

static int some_flags(struct worker *me) {
    return (int[]){0, 0, NO_LCE, NO_RCE, NO_LCE | NO_RCE}[below(&me->chance, 5)];
}

/* Fills the operation's bytes and the model's alike, and gives the place at the peer. */
static buffer change(struct worker *me, buffer local, size_t offset) {
    memcpy(me->lane->model + offset, bytes_of(local), local.size);
    return slice(me->lane->remote, offset, local.size);
}

static buffer fill_anew(struct worker *me, buffer local) {
    return fill(local, below(&me->chance, UINT64_MAX));
}

static void put_with_completion(struct worker *me) {
    int flags = some_flags(me);
    bool is_stamped = !(flags & NO_RCE) && below(&me->chance, 2);
    struct operation *put =
        next_operation(me, is_stamped ? 8 : below(&me->chance, 16) > 0, STAMP_AT);
    size_t size = fill_anew(me, put->local).size;
    uint64_t number = flags & NO_RCE ? 0 : ++me->lane->put_ids, rooms[2][3];
    if (is_stamped)
        memcpy(bytes_of(put->local) + size - 8, &(uint64_t){htobe64(number)}, 8);
    buffer remote =
        change(me, put->local, is_stamped ? LANE - size : some_offset(me, size, STAMP_AT));
    OK(photon_put_with_completion(
        me->peer, size, &put->local, &remote, some_form_of(me, expect_id(me, put, flags), rooms[0]),
        some_form_of(me, remote_id(me, is_stamped ? STAMPED_PUT : OTHER_PUT, number), rooms[1]),
        flags));
}

static void put_directly(struct worker *me) {
    struct operation *put = next_operation(me, 2, STAMP_AT);
    size_t size = fill_anew(me, put->local).size,
           cut = below(&me->chance, 2) * below(&me->chance, size);
    buffer local[] = {slice(put->local, 0, cut), slice(put->local, cut, size - cut)}, remote[2];
    for (int i = 0; i < 2; i++)
        remote[i] = change(me, local[i], some_offset(me, local[i].size, STAMP_AT));
    put->request = cut ? vectored(photon_post_os_putv_direct, me->peer, local, remote, 2)
                       : direct_put(me->peer, local[1], remote[1]);
}

static void add_array(struct worker *me) {
    struct operation *sum = next_operation(me, 8, 32 * KIB);
    sum->local.size -= sum->local.size % 8;
    size_t offset = some_offset(me, fill_anew(me, sum->local).size, STAMP_AT) / 8 * 8;
    for (size_t i = 0; i < sum->local.size / 8; i++)
        ((uint64_t *)(me->lane->model + offset))[i] += ((uint64_t *)sum->local.addr)[i];
    int flags = some_flags(me);
    ATOMIC(me->peer, sum->local, slice(me->lane->remote, offset, sum->local.size), PHOTON_UINT64,
           PHOTON_ATOMIC_SUM, expect_id(me, sum, flags),
           remote_id(me, OTHER_PUT, flags & NO_RCE ? 0 : ++me->lane->put_ids), flags);
}

static void change_word(struct worker *me) {
    struct operation *fetch = next_operation(me, 0, 1);
    size_t offset = some_offset(me, 8, STAMP_AT) / 8 * 8;
    buffer remote = slice(me->lane->remote, offset, 8);
    uint64_t *word = (uint64_t *)(me->lane->model + offset),
             operand = below(&me->chance, UINT64_MAX);
    uint64_t guess = (fetch->expected_previous = *word) + below(&me->chance, 2);
    if (operand % 2) {
        OK(photon_fetch_add(me->peer, &remote, operand, &fetch->previous, &fetch->request));
        *word += operand;
    } else {
        OK(photon_compare_swap(me->peer, &remote, guess, operand, &fetch->previous,
                               &fetch->request));
        *word = *word == guess ? operand : *word;
    }
}

static void send_a_message(struct worker *me) {
    struct operation *send = next_operation(me, 1, LANE);
    bytes_of(send->local)[0] = (uint8_t)me->number;
    fill(slice(send->local, 1, send->local.size - 1), pattern(me->number, me->lane->messages++));
    send->request = send_message(me->peer, send->local);
    if (below(&me->chance, 8) == 0 && photon_cancel(send->request, 0) == PHOTON_OK)
        send->request = 0, me->lane->messages--;
}

/* Its size is its number. It is taken by tag alone, so the tag names this rank. */
static void send_a_notice(struct worker *me) {
    int tag = (my_rank * THREADS + me->number) * ERRANDS + NOTIFY;
    OK(photon_post_send_request_rdma(me->peer, ++me->lane->notices, tag,
                                     &next_operation(me, 0, 1)->request));
}

static void get_part(struct worker *me, struct operation *get, int flags) {
    size_t offset = some_offset(me, get->local.size, LANE);
    buffer remote = slice(me->lane->remote, offset, get->local.size);
    uint64_t rooms[2][3];
    get->expected = me->lane->model + offset;
    if (flags & NO_LCE) {
        get->request = flags & NO_RCE ? direct_get(me->peer, get->local, remote)
                                      : vectored(photon_post_os_getv_direct, me->peer, &get->local,
                                                 &remote, 1);
        return;
    }
    if (!(flags & NO_RCE))
        me->lane->get_id_sum += ++me->lane->get_ids;
    OK(photon_get_with_completion(
        me->peer, remote.size, &get->local, &remote,
        some_form_of(me, expect_id(me, get, flags), rooms[0]),
        some_form_of(me, remote_id(me, FINISHED_GET, me->lane->get_ids), rooms[1]), flags));
}

static void check_outcome(struct operation *operation) {
    /* These need no call of the peer's, so some are waited for without serving. */
    if (operation->request % 3 == 1)
        OK(photon_wait(operation->request));
    else if (operation->request)
        await_request(operation->request);
    while (operation->awaits_id)
        serve(), sched_yield();
    CHECK_EQ(operation->previous, operation->expected_previous);
    CHECK(!operation->expected ||
          !memcmp(bytes_of(operation->local), operation->expected, operation->local.size));
}

static void run_batch(struct worker *me) {
    void (*const changes[])(struct worker *) = {
        put_with_completion, put_with_completion, put_with_completion, put_with_completion,
        put_directly,        add_array,           change_word,         send_a_message,
        send_a_notice};
    size_t total = 1 + below(&me->chance, BATCH), gets = 1 + below(&me->chance, total / 3 + 1);
    /* Some batches are all of one sort, as streams are. */
    size_t sorts = below(&me->chance, 4) ? COUNT_OF(changes) : 1;
    while (me->count + gets < total)
        changes[below(&me->chance, sorts)](me);
    while (gets--)
        get_part(me, next_operation(me, 1, LANE), some_flags(me));
    for (size_t i = 0; i < me->count; i++)
        check_outcome(&me->operations[i]);
}

static void run_errand(struct worker *me, enum errand errand) {
    int tag = ((int)below(&me->chance, 1000) * THREADS + me->number) * ERRANDS + errand;
    buffer data = next_operation(me, sizeof(buffer), errand == RENEW ? 1 : LANE)->local;
    if (errand == TAKE) {
        await_request(post_send(me->peer, fill(data, pattern(my_rank, tag)), tag));
        return;
    }
    await_request(post_recv(me->peer, data, tag));
    if (errand == GIVE)
        check_pattern(data, pattern(me->peer, tag));
    else
        memcpy(&me->lane->remote, bytes_of(data), sizeof(buffer));
}

static void check_whole_lane(struct worker *me) {
    struct operation *get = next_operation(me, LANE, LANE);
    get_part(me, get, NO_RCE);
    check_outcome(get);
}

static void run_collective_number(uint64_t number) {
    uint64_t ours = number + my_rank, sum;
    awaits_collective = true;
    photon_rid request = begin_collective(WORLD, PHOTON_COLL_IALLREDUCE, COLLECTIVE_ID, 0);
    OK(try_join(request, BYTES_IN(ours), BYTES_IN(sum), PHOTON_UINT64, 0, PHOTON_COLL_OP_SUM));
    while (awaits_collective)
        serve(), sched_yield();
    CHECK_EQ(sum, rank_count * number + rank_count * (rank_count - 1) / 2);
}

static size_t quota;

static void work(int number) {
    enum { PER_COLLECTIVE = 2000 };
    struct worker *me = &workers[number];
    for (size_t done = 0, collectives = 0; done < quota; done += me->count) {
        me->peer = (int)below(&me->chance, rank_count);
        me->lane = &me->lanes[me->peer];
        me->count = me->staged = 0;
        uint64_t choice = below(&me->chance, 256);
        if (choice < 32) {
            run_errand(me, choice == 0 ? RENEW : choice % 2 ? TAKE : GIVE);
        } else if (choice == 32) {
            unregister_range(me->staging);
            me->staging = register_range(me->staging);
            check_whole_lane(me);
        } else {
            run_batch(me);
        }
        operations_done += me->count;
        while (number == 0 &&
               collectives < (done + me->count < quota ? done + me->count : quota) / PER_COLLECTIVE)
            run_collective_number(collectives++);
    }
}

static void set_up(void) {
    struct photon_config_t config = default_config();
    config.cap.max_cid_size = 24;
    start_with(config);
    scratch = new_registered(LANE);
    for (int thread = 0; thread < THREADS; thread++) {
        struct worker *worker = &workers[thread];
        *worker =
            (struct worker){.number = thread, .chance = new_chance(my_rank * THREADS + thread)};
        worker->staging = new_registered((BATCH + 1) * LANE);
        for (int rank = 0; rank < rank_count; rank++) {
            guests[rank][thread].memory = register_range(buffer_at(calloc(1, LANE), LANE));
            CHECK((worker->lanes[rank].model = calloc(1, LANE)));
        }
        for (int rank = 0; rank < rank_count; rank++) {
            buffer all[MOST_RANKS];
            allgather(&guests[rank][thread].memory, all, sizeof(buffer));
            for (int peer = 0; rank == my_rank && peer < rank_count; peer++)
                worker->lanes[peer].remote = all[peer];
        }
    }
}

/* Collective: works, and serves until every rank has done so. */
static void soak(size_t operations) {
    quota = operations / rank_count / THREADS + 1;
    run_threads(work, THREADS);
    run_collective_number(0);
}

/* Collective: exactly what was sent has been taken. */
static void check_totals(void) {
    static struct lane sent[MOST_RANKS][THREADS][MOST_RANKS], ours[THREADS][MOST_RANKS];
    for (int thread = 0; thread < THREADS; thread++)
        memcpy(ours[thread], workers[thread].lanes, sizeof ours[thread]);
    allgather(ours, sent, sizeof ours);
    for (int rank = 0; rank < rank_count; rank++) {
        for (int thread = 0; thread < THREADS; thread++) {
            const struct lane *lane = &sent[rank][thread][my_rank];
            const struct guest *guest = &guests[rank][thread];
            while (guest->put_ids < lane->put_ids || guest->get_ids < lane->get_ids ||
                   guest->messages < lane->messages || guest->notices < lane->notices)
                serve(), sched_yield();
            CHECK(guest->put_ids == lane->put_ids && guest->get_id_sum == lane->get_id_sum &&
                  guest->messages == lane->messages && guest->notices == lane->notices);
        }
    }
}

CASE(every_operation_agrees_with_the_model, .max_ranks = MOST_RANKS) {
    size_t operations = scaled(USUAL_OPERATIONS) * settings.effort;
    set_up();
    soak(operations / 5);
    size_t warm = resident_bytes();
    soak(operations - operations / 5);
    check_totals();
    CHECK(operations_done * rank_count >= operations);
    /* A short run is still touching its buffers for the first time. */
    CHECK_AT_MOST(resident_bytes(), warm + (settings.effort >= 10 ? 4 * MIB : 48 * MIB));
}
