/* Everything that a case needs. */
#ifndef CONFORMANCE_HARNESS_H
#define CONFORMANCE_HARNESS_H

#include "calls.h"
#include "case.h"
#include "chance.h"
#include "collectives.h"
#include "elements.h"
#include "frame.h"
#include "job.h"
#include "memory.h"
#include "system.h"

#endif
