// The bytes of an evaluated array, wherever they are now.
//
// Note [Owning values]
// Storage that has read its bytes forgets their source, and so no longer depends on a file. The
// source stays only behind a mapping, and while spilling is on, so that the copy can be dropped
// rather than written out. If the file has changed by then, the copy is written out after all.
#pragma once

#include <atomic>
#include <cstddef>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>

#include "ferrule/device.h"
#include "ferrule/small_vector.h"
#include "runtime/memory/allocation.h"
#include "storage/source.h"
#include "storage/use_history.h"

namespace ferrule::detail {

struct ExpertCache;
class Mover;

/// Unplaced data up to this size stays on the host as well, where reading it back is free.
inline constexpr std::size_t most_bytes_kept_on_host = 4096;
inline constexpr std::size_t fewest_bytes_evicted = 2048;

/// Nothing outside keeps an address: a launch asks for the copy on its device each time. So copies
/// can be made, moved and dropped, and as values never change, none needs to be invalidated. An
/// array and its views share one. Safe from any thread.
class Storage : public std::enable_shared_from_this<Storage> {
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
  Storage(Copy copy, std::size_t size_bytes, Placement placement = Placement::Placed,
          Mover& mover = real_mover());
  Storage(std::shared_ptr<const Source> source, std::size_t size_bytes,
          Mover& mover = real_mover());

  [[nodiscard]] std::size_t size_bytes() const noexcept { return size_bytes_; }

  /// Makes the copy if there is none. If that throws, nothing has changed.
  Copy on(const Device& device, const Label& label);
  /// Whether the holder of the only reference to this storage may write over its copy on `device`.
  [[nodiscard]] bool may_overwrite(DeviceId device);
  /// The same for another program, once the queue that owns the copy has been waited for.
  [[nodiscard]] bool may_export(DeviceId device);

  /// Whether it waits for a first device.
  [[nodiscard]] bool is_unplaced();
  /// Bytes that are still in their file are read and kept, if there is ample room.
  [[nodiscard]] std::optional<Copy> host_copy();
  /// The work that writes it, unless that is known to have succeeded.
  [[nodiscard]] SmallVector<Submitted, 2> writers();
  /// Copies out, without waiting for later work. It keeps on the host only what `host_copy` does.
  void read(void* destination, std::size_t offset, std::size_t size_bytes);

  /// While the result lives, others may write to the copy on `device`, which must exist and becomes
  /// the only one: other devices get a fresh copy each time. `exporter` names who was given it.
  static std::shared_ptr<void> pin(const std::shared_ptr<Storage>& storage, const void* exporter,
                                   DeviceId device);
  /// The present bytes of pinned storage.
  std::shared_ptr<Storage> snapshot(std::size_t offset, std::size_t size_bytes, const Label& label);
  [[nodiscard]] bool is_pinned();
  [[nodiscard]] bool is_pinned_by(const void* exporter, DeviceId device);

  // The rest is for spilling and for predictions. A *memory* is the host's, which a GPU may share,
  // or that of a discrete GPU.

  /// These two take no lock, and so may be out of date.
  [[nodiscard]] bool is_on(DeviceId memory) const noexcept {
    return (places_ & bit_of(memory)) != 0;
  }
  /// Whether the bytes are also somewhere else.
  [[nodiscard]] bool is_backed(DeviceId memory) const noexcept {
    return (places_ & ~bit_of(memory)) != 0;
  }
  /// Gives up the copy in a memory, after writing it out if it is the last. False if it is in use.
  /// If this throws, nothing has changed.
  bool evict(DeviceId memory);
  [[nodiscard]] std::size_t evictable_bytes(DeviceId memory);

  /// The host's copy, which is made if there is none, and stays. If it can be page-locked for a
  /// discrete GPU, its buffer is that GPU's view of it.
  Copy on_host(const Device& device, const Label& label);
  /// Such a view of a copy that the host has already, if the GPU's queue can read it without
  /// waiting. If the host has none, the system is asked to start on the file.
  std::optional<Copy> locked_copy(const Device& device);
  /// The copy in a GPU's memory, if evicting it would have to write it out.
  std::optional<Copy> only_copy(DeviceId memory);
  /// Takes a copy that was made from one of those two.
  void adopt(Copy copy);

  /// Of a stack of matrices, until it is fetched whole. See Note [Hot experts].
  [[nodiscard]] std::shared_ptr<const ExpertCache> expert_cache();
  void set_expert_cache(std::shared_ptr<const ExpertCache> cache);

  /// Null unless the bytes can be fetched again.
  [[nodiscard]] std::shared_ptr<const Source> source();
  /// Some of the bytes, which come and go by themselves. Asking again gives the same storage.
  static std::shared_ptr<Storage> part(const std::shared_ptr<Storage>& whole, std::size_t offset,
                                       std::size_t size_bytes);

  /// What a dry run needs to know of a copy.
  struct CopyState {
    DeviceId device;
    std::size_t size_bytes;
    bool is_sole_owner;
    const Allocation* own;  ///< What is freed along with it, or null. It may be gone by now.
    std::size_t own_bytes;
  };
  /// Gives a buffer that stands for a copy. It is called with no lock held.
  using StandIn = std::function<Buffer(const CopyState&)>;

  /// Storage in the same state for a dry run, which leaves this as it is.
  [[nodiscard]] std::shared_ptr<Storage> simulate(Mover& mover, const StandIn& stand_in);

  UseHistory history;
  /// Set before the storage is shared. See Note [Index checks].
  std::shared_ptr<struct IndexCheck> index_check;

 private:
  /// Holds the lock, and keeps this thread's own evictions away while it allocates.
  class Visit;

  static Mover& real_mover();

  static constexpr std::uint64_t source_bit = 1;
  static std::uint64_t bit_of(DeviceId memory) {
    return memory == cpu ? 2 : std::uint64_t{4} << (memory.index % 62);
  }
  void note_places();
  /// The counted buffer in a memory, if nothing else holds it.
  const Allocation* own_allocation(DeviceId memory);
  Copy host_copy_to_upload(const Device& device, const Label& label);
  Copy keep_on_host(const Device& device, Copy host);
  void keep(Copy copy);
  [[nodiscard]] bool has_mapping() const;
  /// The copy for the host to read `size_bytes` from, or none if the source is to be read.
  std::optional<Copy> copy_to_read(std::size_t size_bytes);

  Copy* find(DeviceId device);
  Copy bring_to_host(const Label& label, bool may_map = true);
  Copy share(const Device& device, const Label& label);
  Copy upload(const Device& device, const Label& label);

  const std::size_t size_bytes_ = 0;
  Mover& mover_ = real_mover();
  std::mutex mutex_;
  SmallVector<Copy, 1> copies_;
  std::shared_ptr<const Source> source_;
  Placement placement_ = Placement::Placed;
  int pins_ = 0;
  const void* exporter_ = nullptr;
  std::shared_ptr<Storage> last_snapshot_;  ///< While it is pinned.
  std::atomic<std::uint64_t> places_{0};
  std::atomic<bool> is_visited_{false};

  Buffer locked_;  ///< A GPU's view of the host's copy, which keeps that page-locked.
  std::shared_ptr<const ExpertCache> expert_cache_;
  std::map<std::pair<std::size_t, std::size_t>, std::shared_ptr<Storage>> parts_;
};

/// Lets the storage be evicted from now on, unless it is too small to be worth that.
void enroll(const std::shared_ptr<Storage>& storage);

template <typename... Arguments>
std::shared_ptr<Storage> make_storage(Arguments&&... arguments) {
  auto storage = std::make_shared<Storage>(std::forward<Arguments>(arguments)...);
  enroll(storage);
  return storage;
}

/// The memory that a device's buffers are in.
inline DeviceId memory_of(const Device& device) {
  return device.info().has_unified_memory ? cpu : device.id();
}

}  // namespace ferrule::detail
