// What a kernel records its dispatches into.
#pragma once

#include <cstddef>

#include "ferrule/command_buffer.h"
#include "ferrule/device.h"

namespace ferrule::detail {

/// A byte position in a buffer that outlives the recording call.
struct Location {
  const Buffer* buffer = nullptr;
  std::size_t offset = 0;

  [[nodiscard]] Arg read() const { return Arg::read(*buffer, offset); }
  [[nodiscard]] Arg write() const { return Arg::write(*buffer, offset); }
  [[nodiscard]] Location operator+(std::size_t bytes) const { return {buffer, offset + bytes}; }
};

/// Recording runs nothing, so a kernel that cannot be compiled or get its scratch space just
/// throws.
class Encoder {
 public:
  explicit Encoder(const Device& device) : device_(device), commands_(device.command_buffer()) {}

  [[nodiscard]] const Device& device() const { return device_; }
  CommandBuffer& commands() { return commands_; }

  /// Working memory with undefined contents, aligned to 256 and counted against the limit. Every
  /// call may return the same memory, so an op asks once, for all that its dispatches need.
  Location scratch(std::size_t size_bytes);

 private:
  const Device& device_;
  CommandBuffer commands_;
  Buffer scratch_;
};

}  // namespace ferrule::detail
