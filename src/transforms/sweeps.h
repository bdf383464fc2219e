// Carrying derivatives through a traced function, forward and backward.
#pragma once

#include "transforms/derivatives.h"

namespace ferrule::detail {

/// A function's graph at some inputs. It is a trace, so it lives inside any outer transform.
class Linearization {
 public:
  Linearization(const Function& function, const Arrays& primals);

  [[nodiscard]] const Arrays& outputs() const { return outputs_; }
  /// From one for each input to one for each output.
  [[nodiscard]] Arrays jvp(const Tangents& tangents) const;
  /// From one for each output to one for each input.
  [[nodiscard]] Arrays vjp(const Tangents& cotangents) const;

 private:
  Trace trace_;
  Arrays outputs_;
  Traced traced_;
};

}  // namespace ferrule::detail
