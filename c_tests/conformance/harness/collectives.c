#include "collectives.h"

#include "calls.h"
#include "case.h"
#include "elements.h"
#include "job.h"

const photon_coll ALL_KINDS[] = {
    PHOTON_COLL_BARRIER,  PHOTON_COLL_REDUCE,     PHOTON_COLL_ALLREDUCE, PHOTON_COLL_SCAN,
    PHOTON_COLL_IBARRIER, PHOTON_COLL_IALLREDUCE, PHOTON_COLL_ISCAN,     PHOTON_COLL_BCAST,
    PHOTON_COLL_GATHER,   PHOTON_COLL_ALLGATHER,
};

bool is_blocking(photon_coll kind) {
    return kind < PHOTON_COLL_IBARRIER || kind > PHOTON_COLL_ISCAN;
}

photon_coll_comm new_comm(const int *ranks, int count) {
    photon_coll_comm comm = NULL;
    OK(photon_collective_comm_create((void *)ranks, count, rank_count, &comm));
    CHECK((uintptr_t)comm >= PHOTON_COLL_COMM_FIRST && (uintptr_t)comm < PHOTON_COLL_COMM_END);
    return comm;
}

photon_rid begin_collective(photon_coll_comm comm, photon_coll kind, uint64_t id, int flags) {
    photon_rid request = 0;
    OK(photon_collective_init_on(comm, kind, by_value(id), &request, flags));
    CHECK(request != 0);
    return request;
}

int try_join(photon_rid request, buffer in, buffer out, photon_datatype type, int root,
             photon_coll_op op) {
    int count = type == NO_TYPE ? 0 : (int)(in.size / element_size(type));
    return photon_collective_join_typed(request, bytes_of(in), bytes_of(out), count, count, type,
                                        type, root, op);
}

void run_collective(photon_coll_comm comm, photon_coll kind, buffer in, buffer out,
                    photon_datatype type, int root, photon_coll_op op) {
    photon_rid request = begin_collective(comm, kind, kind, is_blocking(kind) ? NO_LCE : 0);
    OK(try_join(request, in, out, type, root, op));
    if (!is_blocking(kind))
        expect_local(kind);
}

int try_barrier(photon_coll_comm comm) {
    photon_rid request;
    int result =
        photon_collective_init_on(comm, PHOTON_COLL_BARRIER, by_value(0), &request, NO_LCE);
    return result == PHOTON_OK ? try_join(request, NOTHING, NOTHING, NO_TYPE, 0, NO_OP) : result;
}
