// A device's memory: its cache, its statistics and its limits. The same code serves every device.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "ferrule/memory.h"
#include "runtime/memory/allocation.h"
#include "runtime/memory/clearing.h"
#include "runtime/memory/heap.h"
#include "runtime/memory/spill.h"
#include "runtime/memory/wiring.h"

namespace ferrule::detail {

struct Request {
  std::size_t size_bytes = 0;
  Ordering ordering = Ordering::Idle;
  Label label = {};
  Locking locking = Locking::ByWiredLimit;
  Visibility visibility = Visibility::Shared;
};

/// The statistics and limits of one memory. On unified memory the CPU's allocator and the GPU's
/// share one, so that everything is counted once; they then live as long as the process.
struct Account {
  Account(std::size_t default_limit, std::optional<std::size_t> users_limit)
      : ceiling(users_limit.value_or(SIZE_MAX)),
        memory_limit(users_limit.value_or(default_limit)) {}

  /// The user's limit, which neither a higher nor a relaxed one lifts.
  const std::size_t ceiling;

  /// Guards all here, and the allocators that share it.
  std::mutex mutex;
  /// Each with the queue whose ticks its blocks carry.
  std::vector<std::pair<Heap*, Queue*>> heaps;
  std::vector<std::shared_ptr<Queue>> queues;
  Allocation* live = nullptr;

  std::size_t active = 0;
  std::size_t mapped = 0;
  std::size_t freed = 0;  ///< And neither used again nor given back since.
  std::size_t peak = 0;
  std::size_t peak_with_mapped = 0;
  std::size_t most_needed = 0;  ///< The peak since the cache was last cleared.
  std::uint64_t system_allocations = 0;
  std::size_t memory_limit;
  bool relaxed = false;
  std::optional<std::size_t> cache_limit;
  Clearing clearing;
  bool has_clearing_thread = false;
};

/// What a plan must fit into.
struct Usage {
  std::size_t limit = 0;
  std::size_t in_use = 0;
  std::size_t stranded = 0;  ///< Free, but in pages that cannot be given back.
  std::size_t granule = 0;
};

/// Safe from any thread. Its lock is never held while it waits for a queue.
class Allocator {
 public:
  Allocator(DeviceState& device, std::shared_ptr<Account> account);

  [[nodiscard]] const std::shared_ptr<Account>& account() const { return shared_account_; }

  /// Throws OutOfMemory.
  Buffer allocate(const Request& request);
  /// The host's, in pages that stay locked for a discrete GPU while they are cached. None if that
  /// would take waiting or spilling, or if the system refuses.
  Buffer allocate_locked(const Request& request, const std::shared_ptr<Driver>& gpu);
  /// A buffer over mapped bytes of `file`, whose pages count against the limit while it lives.
  Buffer count_mapped(const Request& request, void* start, const std::string& file,
                      std::function<void()> on_release);
  /// For the last reference to what the two calls above made.
  void free(Allocation* allocation) noexcept;

  /// Renames a buffer that now holds another array.
  void relabel(const Buffer& buffer, const Label& label);
  /// What a request would count as.
  [[nodiscard]] std::size_t counted_size(const Request& request);

  MemoryStats stats();
  std::size_t limit();
  /// What is not in use, of the limit. It is quicker than `usage`.
  std::size_t room();
  Usage usage();
  /// Without the work that has ended, and without those in `left_out`, which is sorted.
  std::vector<BufferInfo> snapshot(std::span<const Allocation* const> left_out = {});
  void reset_peak();
  void clear_cache();
  [[nodiscard]] bool is_relaxed();
  std::size_t set_memory_limit(std::size_t limit, bool relaxed);
  std::size_t set_cache_limit(std::size_t limit);

  // Only the host's allocator has pages to wire, for itself or for a GPU.
  std::size_t set_wired_limit(Wiring& wiring, std::size_t limit);
  void read_wiring(const Wiring& wiring, MemoryStats& stats);
  /// Leaves the locking of a buffer to its owner from now on. False if its pages are not its own.
  bool leave_locking(const Buffer& buffer);

 private:
  using Lock = std::unique_lock<std::mutex>;

  [[nodiscard]] bool is_private(const Request& request) const;
  Heap& heap_for(const Request& request);
  /// First lets go of the work that has ended, and so of its buffers.
  Lock collect_and_lock();
  [[nodiscard]] std::size_t committed() const;
  [[nodiscard]] std::size_t releasable() const;
  [[nodiscard]] std::size_t cache() const;
  [[nodiscard]] std::size_t cache_limit() const {
    return account_.cache_limit.value_or(account_.memory_limit);
  }
  /// How far `size_bytes` more would take what the device holds past `bound`.
  [[nodiscard]] std::size_t excess(std::size_t size_bytes, std::size_t bound) const;

  /// The limit, or as the last resort of a relaxed one, the ceiling.
  [[nodiscard]] std::size_t last_bound() const {
    return account_.relaxed ? account_.ceiling : account_.memory_limit;
  }

  Heap::Block* try_take(Heap& heap, std::size_t size, const Request& request, std::size_t bound);
  bool try_make_room(std::size_t size, std::size_t bound);
  enum class Outcome : std::uint8_t { Served, Unserved, Stalled };
  template <typename Attempt>
  Outcome wait_for_room(Lock& lock, Attempt attempt);
  bool spill(Lock& lock, std::size_t size, Victims victims);
  template <typename Attempt>
  void insist(Lock& lock, const Request& request, std::size_t size, Attempt attempt);
  [[noreturn]] void refuse(const Request& request, std::size_t size, std::string_view cause) const;

  std::size_t release(std::size_t wanted, const Heap::Block* spare = nullptr);
  void trim();
  void trim_now(Lock& lock, std::size_t cache_to_keep);
  /// See Note [Futile clears].
  void clear_when_due();

  Allocation* enroll(const Request& request, Allocation::Kind kind, Address pages,
                     std::size_t counted);
  Buffer enroll_block(const Request& request, Heap& heap, Heap::Block* block, std::size_t size);
  void note_change();

  DeviceState& device_;
  const std::size_t large_size_;
  const std::shared_ptr<Account> shared_account_;
  Account& account_;
  /// For each source of pages: small blocks for the queue, small ones for the host, and large ones.
  /// Apart, so that a long-lived small block splits no large one, and the host never finds its
  /// blocks in use.
  std::vector<std::unique_ptr<Heap>> heaps_;
  std::unique_ptr<PageSource> locked_pages_;
  std::unique_ptr<Heap> locked_heap_;
  std::vector<Wiring*> wirings_;  ///< Those with a limit above 0.
  std::vector<std::unique_ptr<Allocation>> spare_records_;
};

}  // namespace ferrule::detail
