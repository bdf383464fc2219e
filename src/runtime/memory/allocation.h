// What a Buffer is inside.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "ferrule/buffer.h"
#include "ferrule/dtype.h"
#include "ferrule/shape.h"
#include "runtime/memory/heap.h"

namespace ferrule::detail {

struct DeviceState;
class File;
struct Wiring;

/// Note [Queue order]
/// A command buffer holds its buffers until it is done, so a freed buffer is idle. But a host that
/// runs ahead of the device would then hold every intermediate of all the work that it has queued,
/// and the peak would depend on timing. So the planner's buffers are *queue-ordered*: a command
/// buffer of their own device holds them only until its commit, and stamps them with its tick. Once
/// freed they count as cache, and only later work on that queue gets them before the tick has
/// passed.
enum class Ordering : std::uint8_t { Idle, QueueOrdered };

inline constexpr std::size_t huge_page_bytes = std::size_t{2} << 20;

/// Who may page-lock a buffer of the host. One that its owner locks shares no page with another.
/// CUDA cannot lock one that does, as a tensor in a file's mapping may.
enum class Locking : std::uint8_t { ByWiredLimit, ByOwner, SharedPages };

/// On unified memory, whether the host may address a GPU's buffer.
enum class Visibility : std::uint8_t { Shared, Private };

/// What a buffer is for, to name it in an error.
struct Label {
  std::string_view purpose = "a buffer";  ///< Static text: an op's name, if it has a shape.
  const Shape* shape = nullptr;
  Dtype dtype = Dtype::UInt8;
  const std::string* where = nullptr;
};

struct Allocation {
  /// A dry run's simulated buffer stands for a block, and is released as a foreign one is.
  enum class Kind : std::uint8_t { Block, Mapping, Foreign, Simulated };

  /// A reference that committed work on the buffer's own queue holds adds this too, so that one
  /// load tells whether a buffer has a single owner.
  static constexpr std::uint64_t one_use = std::uint64_t{1} << 32;

  std::atomic<std::uint64_t> references{1};
  std::atomic<Tick> last_use{0};
  std::shared_ptr<DeviceState> device;
  Address address = 0;
  void* host = nullptr;
  NativeBuffer native;
  std::size_t size = 0;
  Kind kind = Kind::Foreign;
  Ordering ordering = Ordering::Idle;
  Access access = Access::ReadWrite;
  std::function<void()> on_release;   ///< Of all but a block.
  Buffer viewed;                      ///< The host's buffer, if this is a GPU's view of it.
  std::shared_ptr<File> tensor_file;  ///< Of a mapped tensor.

  // The rest is the allocator's, under its lock.
  Address pages = 0;        ///< Where the counted bytes start.
  std::size_t counted = 0;  ///< The size in the statistics.
  Heap* heap = nullptr;
  Heap::Block* block = nullptr;
  bool may_wire = false;
  bool shares_pages = false;
  Wiring* wiring = nullptr;
  Allocation* previous = nullptr;
  Allocation* next = nullptr;
  std::string_view purpose;
  bool holds_array = false;
  Dtype dtype = Dtype::UInt8;
  Shape shape;
  std::string file;
  std::string where;
};

/// The references that are not those of committed work on the buffer's own queue.
inline std::uint64_t owner_count(const Allocation& allocation) {
  const std::uint64_t references = allocation.references.load(std::memory_order_acquire);
  return references % Allocation::one_use - references / Allocation::one_use;
}

/// Whether a write through this handle, queued on the process's handle for `device`, can be seen by
/// no one else.
bool is_sole_owner(const Buffer& buffer, DeviceId device);

/// Throws IoError if it maps a tensor whose file has changed. See Note [Bus errors].
void check_mapping(const Buffer& buffer);

/// Where the device finds a byte of the buffer.
inline Address address_of(const Buffer& buffer, std::size_t offset) {
  return buffer.allocation()->address + offset;
}

/// A buffer of `device` over the pages of `host`. It holds `host`. None if the system refuses.
Buffer share_with(const Device& device, const Buffer& host);

}  // namespace ferrule::detail
