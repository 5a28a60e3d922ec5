/* Buffers of each `photon_datatype`, and the arithmetic that the library's is checked against. */
#ifndef CONFORMANCE_ELEMENTS_H
#define CONFORMANCE_ELEMENTS_H

#include "memory.h"

size_t element_size(photon_datatype type);
bool op_applies(photon_coll_op op, photon_datatype type);

/* Integers use all their bits. The others have exact sums and products, in any order. */
buffer fill_elements(buffer range, photon_datatype type, uint64_t seed);

void combine_elements(buffer into, buffer from, photon_datatype type, photon_coll_op op);

/* Compares values, because a long double has padding. */
void check_elements(buffer actual, buffer expected, photon_datatype type);

#endif
