// The gradient of a graph that comes again, as one call.
//
// Note [Cached gradients]
// A sweep makes about twice the nodes of the function, and a sampler or a training loop asks for
// the same one again and again. So where the host would take longer over those nodes than the
// device, the second sweep of a graph is made over placeholders, and kept. It then rests on nothing
// but the graph's ops and layouts, and is a compiled call on the values that it reads: see Note
// [Compiled calls]. A graph with a custom rule is swept each time, as functions cannot be compared.
#pragma once

#include <utility>

#include "ferrule/function.h"

namespace ferrule::detail {

/// A function's outputs, and the gradient of the first, which is one number, by each primal.
std::pair<Arrays, Arrays> outputs_and_gradient(const Function& function, const Arrays& primals);

}  // namespace ferrule::detail
