// What a kernel records its dispatches into.
#pragma once

#include <cstddef>
#include <cstdint>

#include "ferrule/command_buffer.h"
#include "ferrule/device.h"

namespace ferrule::detail {

struct Request;

/// A byte position in a buffer that outlives the recording call.
struct Location {
  const Buffer* buffer = nullptr;
  std::size_t offset = 0;
  /// The part of the buffer that the array lies in.
  std::size_t reach_offset = 0;
  std::size_t reach_bytes = SIZE_MAX;

  [[nodiscard]] Arg read() const {
    return Arg::read(*buffer, offset).within(reach_offset, reach_bytes);
  }
  [[nodiscard]] Arg write() const {
    return Arg::write(*buffer, offset).within(reach_offset, reach_bytes);
  }
  [[nodiscard]] Location operator+(std::size_t bytes) const {
    return {buffer, offset + bytes, reach_offset, reach_bytes};
  }
};

/// For a parameter that the kernel will not use in this launch: none of the bytes of some buffer.
inline Arg unused_argument(const Buffer& any) { return Arg::read(any, any.size()).within(0, 0); }

/// Recording runs nothing, so a kernel that cannot be compiled or get its scratch space just
/// throws.
class Encoder {
 public:
  explicit Encoder(const Device& device) : device_(device), commands_(device.command_buffer()) {}
  Encoder(const Encoder&) = delete;
  Encoder& operator=(const Encoder&) = delete;
  virtual ~Encoder() = default;

  [[nodiscard]] const Device& device() const { return device_; }
  /// If so, its commands will be dropped.
  [[nodiscard]] virtual bool is_rehearsing() const { return false; }
  CommandBuffer& commands() { return commands_; }

  /// Working memory with undefined contents, aligned to 256 and counted against the limit. Every
  /// call may return the same memory, so an op asks once, for all that its dispatches need.
  Location scratch(std::size_t size_bytes);

 protected:
  [[nodiscard]] virtual Buffer allocate(const Request& request);

 private:
  const Device& device_;
  CommandBuffer commands_;
  Buffer scratch_;
};

}  // namespace ferrule::detail
