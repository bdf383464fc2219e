// How much memory evaluated arrays keep alive.
#include <unordered_set>

#include "ferrule/error.h"
#include "ferrule/eval.h"
#include "graph/node.h"

namespace ferrule {

std::size_t memory::storage_size(std::span<const Array> arrays) {
  std::unordered_set<const detail::Storage*> counted;
  std::size_t size_bytes = 0;
  for (const Array& a : arrays) {
    if (!a.is_evaluated())
      throw InvalidArgument("Arrays must be evaluated before their buffers have a size.");
    const detail::Storage* storage = a.node()->storage.get();
    if (counted.insert(storage).second) size_bytes += storage->size_bytes();
  }
  return size_bytes;
}

}  // namespace ferrule
