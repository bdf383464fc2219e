// The runtime's side of spilling: the setting, the file, and whom an allocator asks for room.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "ferrule/device_id.h"

namespace ferrule::detail {

/// A *streamed* array has had to make way before, or others for it.
enum class Victims : std::uint8_t { Streamed, Any };

/// Moves about `size_bytes` of idle arrays out of a memory, and returns whether it moved any.
using Evictor = bool (*)(DeviceId memory, std::size_t size_bytes, Victims victims);
void set_evictor(Evictor evictor);
/// Calls it if spilling is on. No allocator's lock may be held.
bool make_room(DeviceId memory, std::size_t size_bytes, Victims victims);

class SpillFile;

/// Bytes in the process's spill file, which has no name, and so is gone when the process is.
class SpilledBytes {
 public:
  /// Throws IoError.
  SpilledBytes(const void* data, std::size_t size_bytes);
  SpilledBytes(const SpilledBytes&) = delete;
  SpilledBytes& operator=(const SpilledBytes&) = delete;
  ~SpilledBytes();

  [[nodiscard]] std::size_t size_bytes() const { return size_bytes_; }
  void read(void* destination, std::size_t offset, std::size_t size_bytes) const;
  /// Has the system start reading them.
  void expect() const;

 private:
  std::shared_ptr<SpillFile> file_;
  std::size_t offset_;
  std::size_t size_bytes_;
};

}  // namespace ferrule::detail
