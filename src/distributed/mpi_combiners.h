// The arithmetic that MPI is given for its reductions.
#pragma once

#include "distributed/communicator.h"
#include "distributed/mpi_api.h"

namespace ferrule::detail {

/// For sums of types up to 16 bits, and for the maxima and minima of integers. Otherwise null.
MpiApi::Combine* combiner_for(Dtype dtype, ReduceOp op);

}  // namespace ferrule::detail
