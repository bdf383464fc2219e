// Carving blocks out of reserved addresses. It knows no limit and takes no lock.
//
// Note [Blocks and pages]
// A segment of addresses is tiled by blocks that are live, cached (free, with memory behind them)
// or vacant (free, with none). Like neighbours merge. Any whole granule of a cached block can
// become vacant, even between live neighbours, so the memory held follows the memory used however
// the sizes change. Only the parts of granules that are shared with a live block cannot be given
// back.
//
// On Metal a segment is one buffer, which has all its memory or none. Small blocks share such
// segments, and a large block is a segment of its own, as a long-lived part would pin the rest.
//
// A freed block carries the tick of the last queued work that uses it. Later work on that queue may
// take it at once; the host may touch it, and the system have it back, once that tick has passed.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <optional>
#include <vector>

#include "runtime/driver.h"

namespace ferrule::detail {

/// Numbers a queue's command buffers from 1, in the order of their commits.
using Tick = std::uint64_t;

class Heap {
 public:
  struct Block {
    enum class State : std::uint8_t { Live, Cached, Vacant };

    Address start = 0;
    std::size_t size = 0;
    State state = State::Vacant;
    Tick tick = 0;
    std::uint64_t age = 0;    ///< Higher for a block that was freed later.
    Block* before = nullptr;  ///< Neighbours in the segment.
    Block* after = nullptr;
    Block* previous = nullptr;  ///< Neighbours in a free list.
    Block* next = nullptr;

    [[nodiscard]] Address end() const { return start + size; }
  };

  /// Where a block could go if more memory were committed. Any change to the heap outdates it.
  struct Site {
    Block* first = nullptr;  ///< Null for a new segment.
    std::size_t commit_bytes = 0;
  };

  /// Over indivisible pages, a `segment_bytes` equal to `alignment` gives each block its own
  /// segment.
  Heap(PageSource& pages, std::size_t alignment, std::size_t segment_bytes);
  Heap(const Heap&) = delete;
  Heap& operator=(const Heap&) = delete;
  /// No block may be live or in use.
  ~Heap();

  /// Every size given to this heap is a multiple of it.
  [[nodiscard]] std::size_t alignment() const { return alignment_; }
  /// What its memory grows by.
  [[nodiscard]] std::size_t granule() const { return granule_; }
  [[nodiscard]] const PageSource& pages() const { return pages_; }
  [[nodiscard]] std::size_t committed() const { return committed_; }

  /// The best-fitting cached memory whose tick is at most `passed`, or null.
  Block* take_cached(std::size_t size, Tick passed);
  /// The site that needs the least new memory.
  [[nodiscard]] Site find_site(std::size_t size, Tick passed) const;
  /// Null if the system refuses.
  Block* grow(const Site& site, std::size_t size);
  void give_back(Block* block, Tick tick);

  /// The bytes that `release` could give back once every tick has passed.
  [[nodiscard]] std::size_t releasable() const;
  /// The highest tick among those.
  [[nodiscard]] Tick latest_tick() const;
  /// Gives about `wanted` bytes back to the system, the longest unused first and `spare` not at
  /// all. Returns how many it gave.
  std::size_t release(std::size_t wanted, Tick passed, const Block* spare = nullptr);

 private:
  static constexpr std::size_t bins_per_doubling = 8;
  static constexpr std::size_t bin_count = 64 * bins_per_doubling;

  static std::size_t bin_of(std::size_t size);
  [[nodiscard]] std::size_t next_filled_bin(std::size_t bin) const;
  [[nodiscard]] std::size_t releasable_in(const Block& block) const;
  template <typename Visitor>
  void for_each_releasable(Visitor visit) const;
  [[nodiscard]] std::optional<std::size_t> commit_bytes_from(const Block* first, std::size_t size,
                                                             Tick passed) const;

  void list(Block* block);
  void unlist(Block* block);
  // These take blocks that are in no list, and return such blocks.
  Block* new_block(const Block& contents);
  Block* split(Block* block, Address at);
  Block* merge_with_neighbours(Block* block);
  Block* carve(Block* block, Address start, std::size_t size);

  Block* take(Block* block, std::size_t size);
  Block* add_segment(std::size_t size);
  Block* add_indivisible_segment(std::size_t size);
  void settle_vacant(Block* block);

  PageSource& pages_;
  const bool indivisible_;
  const bool splits_;
  const std::size_t granule_;
  const std::size_t alignment_;
  const std::size_t segment_bytes_;
  std::size_t committed_ = 0;
  std::uint64_t clock_ = 0;

  std::array<Block*, bin_count> cached_{};
  std::array<std::uint64_t, bin_count / 64> filled_bins_{};
  Block* vacant_ = nullptr;
  std::deque<Block> records_;
  Block* unused_records_ = nullptr;
};

}  // namespace ferrule::detail
