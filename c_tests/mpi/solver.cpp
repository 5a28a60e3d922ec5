// A program in PGFem3D's manner: it starts MPI at the single-thread level, reads its rank from the
// config, gives Photon's handles to MPI and MPI's to Photon, and throws on any result but success.
#include <mpi.h>

#include <cstdio>
#include <numeric>
#include <stdexcept>
#include <string>
#include <vector>

#define HAVE_MPI
#include <photon.h>
#undef HAVE_MPI

namespace {

void require(bool holds, const char *what) {
  if (!holds) throw std::runtime_error(std::string("not true: ") + what);
}

#define REQUIRE(condition) require(condition, #condition)
#define TRY(call) REQUIRE((call) == PHOTON_OK)

class Network {
 public:
  Network() {
    config_.meta_exch = PHOTON_EXCH_MPI;
    config_.coll = PHOTON_COLL_IFACE_PWC;
    config_.cap = {-1, 8, -1, -1, 1024, 8, -1, -1, -1, 1};
    config_.ibv.eth_dev = "mlnx0";
    config_.ibv.ib_dev = "mlx4_0+mlx5_0+qib0+hfi1_0";
    config_.fi.provider = "sockets";
    TRY(photon_init(&config_));
  }
  ~Network() { photon_finalize(); }

  int rank() const { return config_.address; }
  int size() const { return config_.nproc; }

  void barrier() {
    join(PHOTON_COLL_BARRIER, nullptr, nullptr, 0, 0, photon_datatype_null, photon_datatype_null, 0,
         PHOTON_OP_NULL);
  }
  void bcast(void *data, int count, MPI_Datatype type, int root) {
    join(PHOTON_COLL_BCAST, data, nullptr, count, 0, type, photon_datatype_null, root,
         PHOTON_OP_NULL);
  }
  void reduce(const void *in, void *out, int count, MPI_Datatype type, MPI_Op op, int root) {
    join(PHOTON_COLL_REDUCE, in, out, count, count, type, type, root, op);
  }
  void allreduce(const void *in, void *out, int count, MPI_Datatype type, MPI_Op op) {
    join(PHOTON_COLL_ALLREDUCE, in, out, count, 0, type, photon_datatype_null, 0, op);
  }
  void gather(const void *in, void *out, int count, MPI_Datatype type, int root) {
    join(PHOTON_COLL_GATHER, in, out, count, count, type, type, root, PHOTON_OP_NULL);
  }
  void allgather_in_place(void *out, int count, MPI_Datatype type) {
    join(PHOTON_COLL_ALLGATHER, MPI_IN_PLACE, out, 0, count, photon_datatype_null, type, 0,
         PHOTON_OP_NULL);
  }

  void put(int peer, photon_buffer_t from, photon_buffer_t to, uint64_t value) {
    photon_cid id = {};
    id.u64 = value;
    TRY(photon_put_with_completion(peer, from.size, &from, &to, id, id, PHOTON_REQ_NIL));
  }
  uint64_t next_id(int queue, int *source) {
    photon_cid id = {};
    for (int found = 0; !found;)
      TRY(photon_probe_completion(PHOTON_ANY_SOURCE, &found, nullptr, &id, source, nullptr, queue));
    return id.u64;
  }

  const MPI_Comm world = static_cast<MPI_Comm>(PHOTON_COMM_WORLD);

 private:
  void join(photon_coll kind, const void *in, void *out, int send_count, int receive_count,
            MPI_Datatype send_type, MPI_Datatype receive_type, int root, MPI_Op op) {
    photon_rid request;
    TRY(photon_collective_init(static_cast<photonComm>(world), kind, photon_cid{}, &request,
                               PHOTON_REQ_PWC_NO_LCE));
    TRY(photon_collective_join(request, const_cast<void *>(in), out, send_count, receive_count,
                               send_type, receive_type, root, op));
  }

  photon_config_t config_ = {};
};

photon_buffer_t pin(std::vector<double> &values) {
  photon_buffer_t buffer = {reinterpret_cast<uintptr_t>(values.data()),
                            values.size() * sizeof(double), {0, 0}};
  const photon_buffer_priv_t *key;
  TRY(photon_register_buffer(values.data(), buffer.size));
  TRY(photon_get_buffer_private(values.data(), buffer.size, &key));
  buffer.priv = *key;
  return buffer;
}

// Rank r owns r + 1 rows, numbered consecutively across the ranks.
std::vector<double> number_rows(Network &net) {
  std::vector<int> counts(net.size()), starts(net.size() + 1);
  counts[net.rank()] = net.rank() + 1;
  net.allgather_in_place(counts.data(), 1, photon_int);
  std::partial_sum(counts.begin(), counts.end(), starts.begin() + 1);

  std::vector<double> mine(counts[net.rank()]), all(starts.back());
  std::iota(mine.begin(), mine.end(), starts[net.rank()]);
  const MPI_Datatype type = static_cast<MPI_Datatype>(photon_double);
  MPI_Allgatherv(mine.data(), counts[net.rank()], type, all.data(), counts.data(), starts.data(),
                 type, net.world);
  for (size_t row = 0; row < all.size(); row++) REQUIRE(all[row] == row);
  return mine;
}

// Every rank puts its rows to every rank. The remote ids outlast a collective.
void assemble(Network &net, std::vector<double> rows) {
  const int total = net.size() * (net.size() + 1) / 2;
  std::vector<double> all(total, -1);
  const photon_buffer_t source = pin(rows), area = pin(all);
  std::vector<photon_buffer_t> areas(net.size());
  for (int root = 0; root < net.size(); root++)
    net.gather(&area, areas.data(), sizeof area, photon_byte, root);

  int from, received = 0;
  for (int peer = 0; peer < net.size(); peer++) {
    areas[peer].addr += static_cast<size_t>(rows[0]) * sizeof(double);
    net.put(peer, source, areas[peer], rows.size());
  }
  for (int peer = 0; peer < net.size(); peer++)
    REQUIRE(net.next_id(PHOTON_PROBE_EVQ, &from) == rows.size());
  net.barrier();
  for (int peer = 0; peer < net.size(); peer++) received += net.next_id(PHOTON_PROBE_LEDGER, &from);

  REQUIRE(received == total);
  for (int row = 0; row < total; row++) REQUIRE(all[row] == row);
  net.barrier();
  TRY(photon_unregister_buffer(all.data(), area.size));
  TRY(photon_unregister_buffer(rows.data(), source.size));
}

void agree_on_a_step(Network &net) {
  const int last = net.size() - 1;
  char word[5] = "";
  if (net.rank() == last) std::snprintf(word, sizeof word, "step");
  net.bcast(word, sizeof word, photon_char, last);
  REQUIRE(std::string(word) == "step");

  double step = 1.0 / (1 + net.rank());
  net.allreduce(MPI_IN_PLACE, &step, 1, photon_double, static_cast<MPI_Op>(photon_op_min));
  REQUIRE(step == 1.0 / net.size());

  int flag = 1 << net.rank(), flags, highest;
  net.allreduce(&flag, &flags, 1, photon_int, photon_op_bor);
  net.allreduce(&flag, &highest, 1, MPI_INT, photon_op_max);
  REQUIRE(flags == (1 << net.size()) - 1 && highest == 1 << last);

  long unknowns = 1L << 40;
  if (net.rank() == last) net.reduce(MPI_IN_PLACE, &unknowns, 1, photon_long, photon_op_sum, last);
  else net.reduce(&unknowns, nullptr, 1, photon_long, photon_op_sum, last);
  REQUIRE(unknowns == (net.rank() == last ? net.size() : 1L) << 40);
}

void check_no_event_is_left() {
  int found, remaining, source;
  photon_cid id;
  TRY(photon_probe_completion(PHOTON_ANY_SOURCE, &found, &remaining, &id, &source, nullptr,
                              PHOTON_PROBE_ANY));
  REQUIRE(!found && remaining == 0);
}

}  // namespace

int main(int argc, char **argv) {
  int level;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_SINGLE, &level);
  {
    Network net;
    assemble(net, number_rows(net));
    agree_on_a_step(net);
    check_no_event_is_left();
    net.barrier();
    if (net.rank() == 0) std::printf("passed on %d ranks\n", net.size());
  }
  MPI_Finalize();
}
