// The bytes of an evaluated array, wherever they are now.
#pragma once

#include <cstddef>
#include <memory>
#include <mutex>
#include <optional>

#include "ferrule/device.h"
#include "ferrule/small_vector.h"
#include "graph/source.h"
#include "runtime/allocation.h"

namespace ferrule::detail {

/// Nothing outside keeps an address: a launch asks for the copy on its device each time. So copies
/// can be made, moved and dropped, and as values never change, none needs to be invalidated. An
/// array and its views share one. Safe from any thread.
class Storage {
 public:
  struct Copy {
    Buffer buffer;
    std::size_t offset = 0;
    Submitted ready;  ///< The work that writes it.
  };

  /// Data that the host wrote has no home until a device first asks for it, and then moves there.
  enum class Placement : std::uint8_t { Placed, Unplaced };

  /// No bytes.
  Storage() = default;
  Storage(Copy copy, std::size_t size_bytes, Placement placement = Placement::Placed);
  Storage(std::shared_ptr<const Source> source, std::size_t size_bytes);

  [[nodiscard]] std::size_t size_bytes() const noexcept { return size_bytes_; }

  /// Makes the copy if there is none. If that throws, nothing has changed.
  Copy on(const Device& device, const Label& label);
  /// Whether the holder of the only reference to this storage may write over its copy on `device`.
  [[nodiscard]] bool may_overwrite(DeviceId device);
  /// The same for another program, once the queue that owns the copy has been waited for.
  [[nodiscard]] bool may_export(DeviceId device);

  /// Whether it waits for a first device.
  [[nodiscard]] bool is_unplaced();
  [[nodiscard]] std::optional<Copy> host_copy();
  /// Waits for the work that writes it, and throws that work's error.
  void wait();
  /// Copies out, without keeping anything on the host and without waiting for later work.
  void read(void* destination, std::size_t offset, std::size_t size_bytes);

  /// While the result lives, others may write to the copy on `device`, which must exist and becomes
  /// the only one: other devices get a fresh copy each time. `exporter` names who was given it.
  static std::shared_ptr<void> pin(const std::shared_ptr<Storage>& storage, const void* exporter,
                                   DeviceId device);
  [[nodiscard]] bool is_pinned_by(const void* exporter, DeviceId device);

 private:
  Copy* find(DeviceId device);
  Copy bring_to_host(const Label& label);
  Copy share(const Device& device, const Label& label);
  Copy upload(const Device& device, const Label& label);

  const std::size_t size_bytes_ = 0;
  std::mutex mutex_;
  SmallVector<Copy, 1> copies_;
  std::shared_ptr<const Source> source_;
  Placement placement_ = Placement::Placed;
  int pins_ = 0;
  const void* exporter_ = nullptr;
};

}  // namespace ferrule::detail
