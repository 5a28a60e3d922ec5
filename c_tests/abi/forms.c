// Calls the collectives in both forms, and checks which symbol each call reaches, and with what.
// It stands in for the library, and never starts MPI. It is built both as C and as C++.
#undef NDEBUG
#include <assert.h>
#include <limits.h>
#include <string.h>

#ifdef __cplusplus
extern "C" {
#endif
#include <photon_wc.h>
#ifdef __cplusplus
}
#endif

#define WORLD ((photon_coll_comm)PHOTON_COLL_COMM_FIRST)
#define CREATED ((photon_coll_comm)(PHOTON_COLL_COMM_END - 1))

static struct {
  const char *symbol;
  photon_coll_comm comm;
  photon_coll kind;
  void *in, *out;
  int send_count, receive_count, root;
  photon_datatype send_type, receive_type;
  photon_coll_op op;
} last;

static int note(const char *symbol) {
  last.symbol = symbol;
  return PHOTON_OK;
}

#define REACHES(name, call) assert((call) == PHOTON_OK && strcmp(last.symbol, name) == 0)

int(photon_collective_comm_create)(void *ranks, int count, int total, photon_coll_comm *comm) {
  if (!ranks || count > total || !comm) return PHOTON_ERROR;
  *comm = CREATED;
  return note("comm_create");
}

int(photon_collective_init_new_comm)(void *ranks, int count, int total, photon_coll kind,
                                     photon_cid id, photon_rid *request, int flags) {
  assert(ranks && count <= total && kind && id.u64 == 7 && request && flags == 0);
  return note("init_new_comm");
}

int(photon_collective_init)(photon_coll kind, photon_cid id, photon_rid *request, int flags) {
  assert(kind && id.u64 == 7 && request && flags == 0);
  return note("init");
}

int(photon_collective_join)(photon_rid request, void *in, void *out, int count,
                            photon_datatype type, void *op) {
  assert(request == 1 && !in == !count && !out == !op && type == PHOTON_INT32);
  return note("join");
}

int photon_collective_init_on(photon_coll_comm comm, photon_coll kind, photon_cid id,
                              photon_rid *request, int flags) {
  assert(id.u64 == 7 && request && flags == 0);
  last.comm = comm;
  last.kind = kind;
  return note("init_on");
}

int photon_collective_join_typed(photon_rid request, void *in, void *out, int send_count,
                                 int receive_count, photon_datatype send_type,
                                 photon_datatype receive_type, int root, photon_coll_op op) {
  assert(request == 1);
  last.in = in;
  last.out = out;
  last.send_count = send_count;
  last.receive_count = receive_count;
  last.send_type = send_type;
  last.receive_type = receive_type;
  last.root = root;
  last.op = op;
  return note("join_typed");
}

static photon_cid id = {{7}, 0};
static photon_rid request = 1;
static photon_coll_op sum = PHOTON_COLL_OP_SUM;
static int ranks[] = {0, 1}, in[4], out[4];

static void check_earlier_forms(void) {
  photon_coll_comm comm = NULL;
  REACHES("comm_create", photon_collective_comm_create(ranks, 2, 2, &comm));
  assert(comm == CREATED);
  assert(photon_collective_comm_create(ranks, 2, 2, NULL) == PHOTON_ERROR);
  REACHES("init", photon_collective_init(PHOTON_COLL_BARRIER, id, &request, 0));
  REACHES("init_new_comm",
          photon_collective_init_new_comm(ranks, 2, 2, PHOTON_COLL_SCAN, id, &request, 0));
  REACHES("join", photon_collective_join(request, in, out, 4, PHOTON_INT32, &sum));
  REACHES("join", photon_collective_join(request, NULL, NULL, 0, PHOTON_INT32, NULL));

  int (*init)(photon_coll, photon_cid, photon_rid *, int) = photon_collective_init;
  int (*create)(void *, int, int, photon_coll_comm *) = &photon_collective_comm_create;
  REACHES("init", init(PHOTON_COLL_BARRIER, id, &request, 0));
  REACHES("comm_create", create(ranks, 2, 2, &comm));
}

static void check_late_forms(void) {
  photonComm created = PHOTON_COMM_WORLD, made = PHOTON_COMM_WORLD;
  int evaluations = 0;
  REACHES("init_on", photon_collective_init((evaluations++, PHOTON_COMM_WORLD),
                                            (photon_coll)PHOTON_COLL_BCAST, id, &request, 0));
  assert(last.comm == WORLD && last.kind == PHOTON_COLL_BCAST && evaluations == 1);

  assert(photon_collective_comm_create(ranks, 3, 2, &created) == PHOTON_ERROR);
  assert(created == PHOTON_COMM_WORLD);
  REACHES("comm_create", photon_collective_comm_create(ranks, 2, 2, &created));
  REACHES("init_on", photon_collective_init(created, PHOTON_COLL_GATHER, id, &request, 0));
  assert(last.comm == CREATED);
  REACHES("init_on",
          photon_collective_init_new_comm(ranks, 2, 2, PHOTON_COLL_SCAN, id, &request, 0, &made));
  assert(made == created && last.comm == CREATED && last.kind == PHOTON_COLL_SCAN);

  REACHES("join_typed", photon_collective_join(request, in, out, 2, 3, photon_int, photon_double, 5,
                                               photon_op_min));
  assert(last.in == in && last.out == out && last.send_count == 2 && last.receive_count == 3);
  assert(last.send_type == PHOTON_INT32 && last.receive_type == PHOTON_DOUBLE);
  assert(last.root == 5 && last.op == PHOTON_COLL_OP_MIN);
}

static int translate(photonDatatype type, photon_datatype own_type, photonOp op,
                     photon_coll_op own_op) {
  REACHES("join_typed", photon_collective_join(request, in, out, 1, 1, type, type, 0, op));
  return last.send_type == own_type && last.op == own_op;
}

static void check_handles(void) {
  assert(translate(photon_byte, PHOTON_UINT8, photon_op_bor, PHOTON_COLL_OP_BOR));
  assert(translate(photon_long, PHOTON_INT64, photon_op_sum, PHOTON_COLL_OP_SUM));
  assert(translate(photon_char, CHAR_MIN ? PHOTON_INT8 : PHOTON_UINT8, photon_op_max,
                   PHOTON_COLL_OP_MAX));
  assert(translate(photon_datatype_null, PHOTON_DATATYPE_LAST, PHOTON_OP_NULL, PHOTON_COLL_TYPE));
#ifdef HAVE_MPI
  assert(PHOTON_COMM_WORLD == MPI_COMM_WORLD && photon_long == MPI_LONG);
  assert(translate(MPI_UNSIGNED, PHOTON_UINT32, MPI_BXOR, PHOTON_COLL_OP_BXOR));
  assert(translate(MPI_UNSIGNED_LONG, PHOTON_UINT64, MPI_BAND, PHOTON_COLL_OP_BAND));
  assert(translate(MPI_SHORT, PHOTON_INT16, MPI_PROD, PHOTON_COLL_OP_PROD));
  assert(translate(MPI_CXX_DOUBLE_COMPLEX, PHOTON_DOUBLE_COMPLEX, MPI_SUM, PHOTON_COLL_OP_SUM));
  assert(translate(MPI_DOUBLE_INT, PHOTON_DATATYPE_LAST, MPI_MAXLOC, PHOTON_COLL_TYPE));

  photon_collective_join(request, MPI_IN_PLACE, out, 1, 1, MPI_INT, MPI_INT, 0, MPI_SUM);
  assert(last.in == PHOTON_IN_PLACE);
  photon_collective_init(MPI_COMM_NULL, PHOTON_COLL_BARRIER, id, &request, 0);
  assert(last.comm == NULL);
#endif
}

#ifndef __cplusplus
#define LITERAL_ID (photon_cid){.u64 = 7, .size = 0}

// The preprocessor takes each comma in these for the end of an argument.
static void check_compound_literals(void) {
  const photon_coll kind = PHOTON_COLL_REDUCE;
  photon_coll_comm own;
  photonComm late[1];
  REACHES("init", photon_collective_init(kind, (photon_cid){.u64 = 7, .size = 0}, &request, 0));
  REACHES("init", photon_collective_init(kind, (photon_cid){{7}, 0,}, &request, 0));
  REACHES("init", photon_collective_init(PHOTON_COLL_SCAN, LITERAL_ID, &request, 0));
  REACHES("init_on", photon_collective_init(PHOTON_COMM_WORLD, kind, LITERAL_ID, &request, 0));
  REACHES("init_on", photon_collective_init(PHOTON_COMM_WORLD, (kind), id, &request, 0));

  REACHES("comm_create", photon_collective_comm_create((int[]){0, 1}, 2, 2, &own));
  REACHES("comm_create", photon_collective_comm_create((int[]){0, 1, 2}, 3, 3, late));
  REACHES("init_new_comm",
          photon_collective_init_new_comm((int[]){0, 1}, 2, 2, kind, id, &request, 0));
  REACHES("init_new_comm", photon_collective_init_new_comm((int[]){0, 1, 2, 3, 4, 5, 6, 7, 8, 9},
                                                           10, 10, kind, LITERAL_ID, &request, 0));
  REACHES("init_on", photon_collective_init_new_comm((int[]){0, 1}, 2, 2, kind, LITERAL_ID,
                                                     &request, 0, late));

  REACHES("join", photon_collective_join(request, (int[]){1, 2, 3, 4}, out, 4, PHOTON_INT32,
                                         &(photon_coll_op){PHOTON_COLL_OP_MAX}));
  REACHES("join_typed", photon_collective_join(request, (int[]){1, 2}, out, 2, 2, photon_int,
                                               photon_int, 0, photon_op_sum));
}
#endif

int main(void) {
  check_earlier_forms();
  check_late_forms();
  check_handles();
#ifndef __cplusplus
  check_compound_literals();
#endif
  return 0;
}
