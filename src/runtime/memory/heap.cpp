#include "runtime/memory/heap.h"

#include <algorithm>
#include <bit>
#include <limits>

#include "base/sizes.h"

namespace ferrule::detail {
namespace {

using State = Heap::Block::State;

/// A bin's blocks differ by an eighth at most, so the best of its first few fits is good enough.
constexpr int fits_compared = 8;

bool is_usable(const Heap::Block* block, Tick passed) {
  return block != nullptr && block->state != State::Live && block->tick <= passed;
}

}  // namespace

Heap::Heap(PageSource& pages, std::size_t alignment, std::size_t segment_bytes)
    : pages_(pages),
      indivisible_(pages.is_indivisible()),
      splits_(!indivisible_ || segment_bytes != alignment),
      granule_(indivisible_ ? segment_bytes : pages.granule()),
      alignment_(alignment),
      segment_bytes_(round_up(segment_bytes, granule_)) {}

Heap::~Heap() { release(committed_, std::numeric_limits<Tick>::max()); }

std::size_t Heap::bin_of(std::size_t size) {
  constexpr int fraction_bits = std::countr_zero(bins_per_doubling);
  const int exponent = static_cast<int>(std::bit_width(size)) - 1;
  const std::size_t fraction = (size >> (exponent - fraction_bits)) % bins_per_doubling;
  return exponent * bins_per_doubling + fraction;
}

std::size_t Heap::next_filled_bin(std::size_t bin) const {
  for (; bin < bin_count; bin = round_down(bin, 64) + 64) {
    const std::uint64_t rest = filled_bins_[bin / 64] >> (bin % 64);
    if (rest != 0) return bin + std::countr_zero(rest);
  }
  return bin_count;
}

void Heap::list(Block* block) {
  const std::size_t bin = bin_of(block->size);
  Block*& head = block->state == State::Cached ? cached_[bin] : vacant_;
  block->previous = nullptr;
  block->next = head;
  if (head != nullptr) head->previous = block;
  head = block;
  if (block->state == State::Cached) filled_bins_[bin / 64] |= std::uint64_t{1} << (bin % 64);
}

void Heap::unlist(Block* block) {
  const std::size_t bin = bin_of(block->size);
  Block*& head = block->state == State::Cached ? cached_[bin] : vacant_;
  (block->previous != nullptr ? block->previous->next : head) = block->next;
  if (block->next != nullptr) block->next->previous = block->previous;
  if (cached_[bin] == nullptr) filled_bins_[bin / 64] &= ~(std::uint64_t{1} << (bin % 64));
}

Heap::Block* Heap::new_block(const Block& contents) {
  if (unused_records_ == nullptr) return &records_.emplace_back(contents);
  Block* block = std::exchange(unused_records_, unused_records_->next);
  *block = contents;
  return block;
}

Heap::Block* Heap::split(Block* block, Address at) {
  Block* tail = new_block(*block);
  tail->start = at;
  tail->size = block->end() - at;
  tail->before = block;
  if (tail->after != nullptr) tail->after->before = tail;
  block->size -= tail->size;
  block->after = tail;
  return tail;
}

Heap::Block* Heap::merge_with_neighbours(Block* block) {
  const auto absorb_next = [this](Block* left) {
    Block* right = left->after;
    left->size += right->size;
    left->tick = std::max(left->tick, right->tick);
    left->age = std::max(left->age, right->age);
    left->after = right->after;
    if (left->after != nullptr) left->after->before = left;
    right->next = std::exchange(unused_records_, right);
  };
  if (block->after != nullptr && block->after->state == block->state) {
    unlist(block->after);
    absorb_next(block);
  }
  if (block->before != nullptr && block->before->state == block->state) {
    block = block->before;
    unlist(block);
    absorb_next(block);
  }
  return block;
}

/// Cuts a range out of a free block, and lists what is left on either side.
Heap::Block* Heap::carve(Block* block, Address start, std::size_t size) {
  if (start != block->start) {
    Block* head = std::exchange(block, split(block, start));
    list(head);
  }
  if (size != block->size) list(split(block, start + size));
  return block;
}

Heap::Block* Heap::take(Block* block, std::size_t size) {
  if (splits_) carve(block, block->start, size);
  block->state = State::Live;
  return block;
}

Heap::Block* Heap::take_cached(std::size_t size, Tick passed) {
  const std::size_t largest =
      splits_ ? std::numeric_limits<std::size_t>::max() : size + 2 * alignment_;
  for (std::size_t bin = next_filled_bin(bin_of(size)); bin < bin_count;
       bin = next_filled_bin(bin + 1)) {
    Block* best = nullptr;
    int fits = 0;
    for (Block* block = cached_[bin]; block != nullptr; block = block->next) {
      if (block->size < size || block->size > largest || block->tick > passed) continue;
      if (best == nullptr || block->size < best->size) best = block;
      if (block->size == size || ++fits == fits_compared) break;
    }
    if (best == nullptr) continue;
    unlist(best);
    return take(best, size);
  }
  return nullptr;
}

std::optional<std::size_t> Heap::commit_bytes_from(const Block* first, std::size_t size,
                                                   Tick passed) const {
  const Address end = first->start + size;
  std::size_t total = 0;
  for (const Block* block = first; is_usable(block, passed); block = block->after) {
    if (block->state == State::Vacant) {
      total += std::min(block->end(), round_up(end, granule_)) - block->start;
    }
    if (block->end() >= end) return total;
  }
  return std::nullopt;
}

Heap::Site Heap::find_site(std::size_t size, Tick passed) const {
  Site best{nullptr, round_up(size, granule_)};
  std::size_t best_gap = std::numeric_limits<std::size_t>::max();
  for (Block* gap = vacant_; gap != nullptr; gap = gap->next) {
    Block* first = is_usable(gap->before, passed) ? gap->before : gap;
    const std::optional<std::size_t> commit_bytes = commit_bytes_from(first, size, passed);
    if (commit_bytes &&
        std::pair(*commit_bytes, gap->size) < std::pair(best.commit_bytes, best_gap)) {
      best = {first, *commit_bytes};
      best_gap = gap->size;
    }
  }
  return best;
}

Heap::Block* Heap::add_segment(std::size_t size) {
  // A process whose address space is limited may still have room for the request itself.
  const std::size_t needed = round_up(size, granule_);
  for (const std::size_t segment_size : {std::max(needed, segment_bytes_), needed}) {
    if (const std::optional<Address> start = pages_.reserve(segment_size)) {
      Block* block = new_block({.start = *start, .size = segment_size});
      list(block);
      return block;
    }
  }
  return nullptr;
}

Heap::Block* Heap::add_indivisible_segment(std::size_t size) {
  const std::size_t segment_size = round_up(size, granule_);
  const std::optional<Address> start = pages_.reserve(segment_size);
  if (!start) return nullptr;
  committed_ += segment_size;
  return take(new_block({.start = *start, .size = segment_size, .state = State::Cached}), size);
}

void Heap::settle_vacant(Block* block) {
  block->state = State::Vacant;
  block->tick = 0;
  block = merge_with_neighbours(block);
  if (block->before != nullptr || block->after != nullptr) return list(block);
  pages_.release(block->start, block->size);
  block->next = std::exchange(unused_records_, block);
}

Heap::Block* Heap::grow(const Site& site, std::size_t size) {
  if (indivisible_) return add_indivisible_segment(size);
  Block* block = site.first != nullptr ? site.first : add_segment(size);
  if (block == nullptr) return nullptr;
  const Address start = block->start;
  const Address end = round_up(start + size, granule_);
  // Each gap that is filled merges into one cached block, which in the end covers the request.
  while (block->state != State::Cached || block->end() < start + size) {
    Block* gap = block->state == State::Vacant ? block : block->after;
    const std::size_t bytes = std::min(gap->end(), end) - gap->start;
    unlist(gap);
    if (!pages_.commit(gap->start, bytes)) {
      settle_vacant(gap);
      return nullptr;
    }
    committed_ += bytes;
    carve(gap, gap->start, bytes)->state = State::Cached;
    block = merge_with_neighbours(gap);
    list(block);
  }
  unlist(block);
  block = carve(block, start, size);
  block->state = State::Live;
  return block;
}

void Heap::give_back(Block* block, Tick tick) {
  block->state = State::Cached;
  // Its earlier tick stays: a block that is freed unused may still be in use by earlier work.
  block->tick = std::max(block->tick, tick);
  block->age = ++clock_;
  list(merge_with_neighbours(block));
}

std::size_t Heap::releasable_in(const Block& block) const {
  if (indivisible_) return block.before == nullptr && block.after == nullptr ? block.size : 0;
  const Address first = round_up(block.start, granule_);
  return std::max(first, round_down(block.end(), granule_)) - first;
}

template <typename Visitor>
void Heap::for_each_releasable(Visitor visit) const {
  for (std::size_t bin = next_filled_bin(bin_of(granule_)); bin < bin_count;
       bin = next_filled_bin(bin + 1)) {
    for (Block* block = cached_[bin]; block != nullptr; block = block->next) {
      if (releasable_in(*block) != 0) visit(block);
    }
  }
}

std::size_t Heap::releasable() const {
  std::size_t total = 0;
  for_each_releasable([&](const Block* block) { total += releasable_in(*block); });
  return total;
}

Tick Heap::latest_tick() const {
  Tick latest = 0;
  for_each_releasable([&](const Block* block) { latest = std::max(latest, block->tick); });
  return latest;
}

std::size_t Heap::release(std::size_t wanted, Tick passed, const Block* spare) {
  std::vector<Block*> idle;
  for_each_releasable([&](Block* block) {
    if (block->tick <= passed && block != spare) idle.push_back(block);
  });
  std::sort(idle.begin(), idle.end(),
            [](const Block* a, const Block* b) { return a->age < b->age; });

  std::size_t released = 0;
  for (Block* block : idle) {
    if (released >= wanted) break;
    const std::size_t whole = releasable_in(*block);
    const std::size_t bytes =
        indivisible_ ? whole : round_up(std::min(whole, wanted - released), granule_);
    unlist(block);
    if (!indivisible_) {
      block = carve(block, round_down(block->end(), granule_) - bytes, bytes);
      pages_.decommit(block->start, bytes);
    }
    settle_vacant(block);
    released += bytes;
  }
  committed_ -= released;
  return released;
}

}  // namespace ferrule::detail
