// Carrying derivatives through a traced function, forward and backward.
#pragma once

#include "transforms/derivatives.h"

namespace ferrule::detail {

bool stops_gradient(const Op& op);
/// Whether its rule takes a (co)tangent in float32 as it is. See Note [Long sums].
bool continues_chain(const Op& op);

// The sweeps over any graph and its values. What they take and give for 16-bit floats may be
// float32.
Tangents jvp_sweep(const TracedGraph& graph, const Arrays& values, const Tangents& given);
Tangents vjp_sweep(const Traced& traced, const std::vector<bool>& wanted,
                   const Tangents& cotangents);

/// From a cotangent for each of the first outputs to one for each input.
Arrays input_cotangents(const Traced& traced, const Tangents& cotangents);

enum class Direction : std::uint8_t { Forward, Backward };

/// The graph of a function that has just run, for sweeps that are expected in that direction.
Traced record_for_sweeps(const Trace& trace, const Arrays& inputs, const Arrays& outputs,
                         Direction direction);

/// A function's graph at some inputs. It is a trace, so it lives inside any outer transform.
class Linearization {
 public:
  /// `direction` is that of the sweeps to come, though either may follow.
  Linearization(const Function& function, const Arrays& primals,
                Direction direction = Direction::Backward);

  [[nodiscard]] const Arrays& outputs() const { return outputs_; }
  /// From one for each input to one for each output.
  [[nodiscard]] Arrays jvp(Tangents given) const;
  /// From one for each output to one for each input.
  [[nodiscard]] Arrays vjp(const Tangents& cotangents) const {
    return input_cotangents(traced_, cotangents);
  }

 private:
  Trace trace_;
  Arrays outputs_;
  Traced traced_;
};

}  // namespace ferrule::detail
