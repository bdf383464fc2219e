// The values of the forward pass, as the backward pass gets them.
//
// A chain of element-wise ops that hangs on one large array is computed again from that array. The
// forward kernel then writes none of the chain out, and the copy fuses into the backward kernel.
#pragma once

#include "ops/remaking.h"

namespace ferrule::detail {

class SavedValues {
 public:
  /// It must outlive this.
  explicit SavedValues(const Traced& traced);

  const Array& operator[](ValueId id);

 private:
  static constexpr ValueId none = -1;

  struct Facts {
    const TracedGraph::Instruction* instruction = nullptr;  ///< If it is computed again.
    ValueId anchor = none;  ///< The one large array that it then comes from.
    int cost = 0;
    bool is_stored = false;  ///< Whatever the backward pass does.
    bool is_reduced = false;
    bool is_widened = false;
  };

  void consider(const TracedGraph::Instruction& instruction);
  Array for_chain(ValueId id);

  const Arrays& originals_;
  std::vector<Facts> facts_;
  Arrays copies_;  ///< Null until they are asked for.
};

}  // namespace ferrule::detail
