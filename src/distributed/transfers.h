// The nodes that move arrays among processes. They have no derivatives.
#pragma once

#include <cstddef>
#include <string_view>

#include "distributed/communicator.h"
#include "ferrule/custom_op.h"
#include "ferrule/function.h"

namespace ferrule::detail {

/// The way that an op's arrays take.
struct Route {
  /// Whether the ranks compare their arrays' shapes and dtypes. NCCL's do so only under
  /// FERRULE_DEBUG, as the host would have to wait for the GPU at each op.
  [[nodiscard]] bool compares() const { return checks || communicator->device == cpu; }

  Communicator* communicator;
  bool checks;
  DeviceId device;  ///< The op's own. It is the communicator's too, unless MPI serves a GPU.
};

// No array is empty. The names are static text.

/// `pattern` is AllReduce or ReduceScatter. Of complex numbers it takes only sums.
Array make_reduction(std::string_view name, Pattern pattern, ReduceOp op, const Array& x,
                     const Route& route);
/// `x` has at least one axis.
Array make_all_gather(std::string_view name, const Array& x, const Route& route);
/// These two run after the arrays `after` are computed.
Array make_send(const Array& x, int peer, const Arrays& after, const Route& route);
Array make_receive(const ArraySpec& spec, int peer, const Arrays& after, const Route& route);

/// The sum of each array. Here some may be empty.
Arrays make_bucketed_sums(const Arrays& arrays, std::size_t bucket_bytes, const Route& route);

}  // namespace ferrule::detail
