// Copies between Metal's buffers and the host's memory.
#pragma once

#include <cstddef>
#include <optional>

#include "runtime/metal/command_stream.h"

namespace ferrule::detail::metal {

/// It uses a kernel and no blit encoder, which on macOS takes only multiples of 4 bytes and would
/// end the compute encoder. One thread uses it at a time, and has a Pool.
class Copier {
 public:
  /// If a side is memory that Metal does not know, this waits for the stream and copies now.
  void copy(CommandStream& stream, const BoundArg& destination, const BoundArg& source,
            std::size_t size_bytes);

 private:
  void encode(CommandStream& stream, const BoundArg& destination, const BoundArg& source,
              std::size_t size_bytes);
  BoundArg staging(Arg::Kind kind);

  std::optional<Pipeline> kernel_;
  Object staging_;
};

}  // namespace ferrule::detail::metal
