// Many copies in one launch, between a discrete GPU's memory and the host's pages that it can
// address. A call of the driver for each would take longer than most of them do.
#pragma once

#include <vector>

#include "ferrule/device.h"
#include "runtime/compile/kernel.h"

namespace ferrule::detail {

/// For use while a launch runs.
class CopyList {
 public:
  /// Builds the kernel if need be.
  explicit CopyList(const Device& device);

  /// The addresses are the GPU's.
  void add(Address destination, Address source, std::size_t size_bytes);
  /// Enqueues them, in no order, and empties the list.
  void start(void* native_queue);

 private:
  struct Piece {
    std::uint64_t destination;
    std::uint64_t source;
    std::uint64_t size_bytes;
  };

  Pipeline pipeline_;
  std::vector<Piece> pieces_;
};

}  // namespace ferrule::detail
