// The gradient of a graph that comes again, as one call.
//
// Note [Cached gradients]
// A sweep makes about twice the nodes of the function, and a sampler or a training loop asks for
// the same one again and again. So where the host would take longer over those nodes than the
// device, the second sweep of a graph is made over placeholders, and kept. It then rests on nothing
// but the graph's ops and layouts, and is a compiled call on the values that it reads: see Note
// [Compiled calls]. A graph with a custom rule is swept each time, as functions cannot be compared.
#pragma once

#include <memory>
#include <optional>

#include "graph/traced_graph.h"
#include "transforms/compiled_calls.h"

namespace ferrule::detail {

/// For after the function's trace has ended.
struct GradientCall {
  [[nodiscard]] Arrays operator()() const { return (*sweep)(operands, false); }

  std::shared_ptr<const CompiledCall> sweep;
  Arrays operands;
};

/// That of the first output, by each input.
std::optional<GradientCall> cached_gradient(const Traced& traced);
/// The same by a sweep.
Arrays swept_gradient(const Traced& traced);

}  // namespace ferrule::detail
