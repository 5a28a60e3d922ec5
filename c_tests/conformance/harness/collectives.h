/* Photon's collectives in short forms. job.h has the barrier that does not use Photon. */
#ifndef CONFORMANCE_COLLECTIVES_H
#define CONFORMANCE_COLLECTIVES_H

#include "memory.h"

#define WORLD ((photon_coll_comm)PHOTON_COLL_COMM_FIRST)

/* For where a type or an operation does not apply. */
#define NO_TYPE PHOTON_DATATYPE_LAST
#define NO_OP PHOTON_COLL_TYPE

/* From this many bytes on, the library uses its algorithms for large data. */
#define LARGE_COLLECTIVE ((size_t)64 << 10)

extern const photon_coll ALL_KINDS[10];
bool is_blocking(photon_coll kind);

photon_coll_comm new_comm(const int *ranks, int count);
photon_rid begin_collective(photon_coll_comm comm, photon_coll kind, uint64_t id, int flags);

/* `in` gives both counts. */
int try_join(photon_rid request, buffer in, buffer out, photon_datatype type, int root,
             photon_coll_op op);

/* Both leave no event behind. The first also waits for a kind that does not block. */
void run_collective(photon_coll_comm comm, photon_coll kind, buffer in, buffer out,
                    photon_datatype type, int root, photon_coll_op op);
int try_barrier(photon_coll_comm comm);

#endif
