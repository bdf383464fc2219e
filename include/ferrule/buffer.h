// A counted reference to a run of bytes that a device can address.
#pragma once

#include <cstddef>
#include <utility>

#include "ferrule/device_id.h"

namespace ferrule {

namespace detail {
struct Allocation;
}

/// Cheap to copy. The memory is freed with the last handle, once no queued work needs it.
class Buffer {
 public:
  /// No buffer; only assignment and the conversion to bool may be used on it.
  Buffer() noexcept = default;
  /// Adopts one reference.
  explicit Buffer(detail::Allocation* allocation) noexcept : allocation_(allocation) {}
  Buffer(const Buffer& other) noexcept;
  Buffer(Buffer&& other) noexcept : allocation_(std::exchange(other.allocation_, nullptr)) {}
  Buffer& operator=(Buffer other) noexcept {
    std::swap(allocation_, other.allocation_);
    return *this;
  }
  ~Buffer() {
    if (allocation_ != nullptr) release();
  }

  explicit operator bool() const noexcept { return allocation_ != nullptr; }
  friend bool operator==(const Buffer&, const Buffer&) = default;

  [[nodiscard]] std::size_t size() const noexcept;
  [[nodiscard]] DeviceId device() const noexcept;
  [[nodiscard]] bool is_read_only() const noexcept;

  /// The bytes as the host addresses them; null for a private buffer of a GPU. The caller
  /// orders its own access against queued work.
  [[nodiscard]] void* contents() const noexcept;
  /// A CUdeviceptr on CUDA, a host pointer on the CPU, and on Metal the MTLBuffer that it lies in.
  [[nodiscard]] void* native_handle() const noexcept;
  /// Where it starts in that MTLBuffer; 0 on other devices.
  [[nodiscard]] std::size_t native_offset() const noexcept;

  /// Copy after all work committed so far to the buffer's device, and return when done.
  void upload(const void* source, std::size_t size_bytes, std::size_t offset = 0) const;
  void download(void* destination, std::size_t size_bytes, std::size_t offset = 0) const;

  [[nodiscard]] detail::Allocation* allocation() const noexcept { return allocation_; }

 private:
  void release() noexcept;

  detail::Allocation* allocation_ = nullptr;
};

}  // namespace ferrule
