// Whether a traced function looked at sizes.
//
// Note [Size reads]
// A graph of Maps alone may still be right for its own sizes only: a mean or a slice that did
// nothing there left no node, and a size that the function read is a constant now. All of those
// went through `Array::shape` or `Array::size`, which note the read. Element-wise ops, which serve
// any sizes, take the shape from the node instead.
#pragma once

#include "graph/node.h"

namespace ferrule::detail {

/// Reads are noted only while one of these lives, on any thread.
class SizeWatch {
 public:
  SizeWatch();
  SizeWatch(const SizeWatch&) = delete;
  SizeWatch& operator=(const SizeWatch&) = delete;
  ~SizeWatch();

  /// Whether the calling thread has read the sizes of an array that depends on that trace's inputs.
  [[nodiscard]] static bool has_seen(TraceNumber trace);
};

}  // namespace ferrule::detail
