#include "runtime/metal/residency.h"

#include <algorithm>

#include "base/environment.h"
#include "base/sizes.h"
#include "runtime/metal/gpu.h"

namespace ferrule::detail::metal {
namespace {

/// What one queue takes.
constexpr std::size_t most_sets = 32;

/// A change is committed for a whole set, so several small ones are cheaper to keep than one.
std::size_t set_capacity() {
  return std::max(the_gpu().info.recommended_working_set / 20, 64 * mebibyte);
}

}  // namespace

ResidencySets::~ResidencySets() {
  if (is_forked_child()) return;
  const Pool pool;
  for (const Set& set : sets_) selectors::end_residency(set.object);
}

bool ResidencySets::is_supported() const { return the_gpu().has_residency_sets; }

std::optional<std::size_t> ResidencySets::choose_set(std::size_t size_bytes) {
  for (std::size_t i = 0; i < sets_.size(); ++i) {
    if (sets_[i].size_bytes == 0 || sets_[i].size_bytes + size_bytes <= set_capacity()) return i;
  }
  if (sets_.size() == most_sets) {
    const auto emptier = [](const Set& a, const Set& b) { return a.size_bytes < b.size_bytes; };
    return std::min_element(sets_.begin(), sets_.end(), emptier) - sets_.begin();
  }
  Id error = nullptr;
  Object set = Object::adopt(selectors::new_residency_set(
      the_gpu().device, new_object("MTLResidencySetDescriptor").get(), &error));
  if (!set) {
    debug_log("a buffer stays unwired, for want of a residency set: " + describe_error(error));
    return std::nullopt;
  }
  selectors::request_residency(set);
  sets_.push_back({std::move(set)});
  return sets_.size() - 1;
}

void ResidencySets::try_wire(Id buffer, Entry& entry) {
  if (entry.set || wired_ + entry.size_bytes > limit_ || !is_supported()) return;
  entry.set = choose_set(entry.size_bytes);
  if (!entry.set) return;
  Set& set = sets_[*entry.set];
  selectors::add_allocation(set.object, buffer);
  set.size_bytes += entry.size_bytes;
  set.has_changed = true;
  wired_ += entry.size_bytes;
  if (entry.is_mapped) wired_mapped_ += entry.size_bytes;
}

void ResidencySets::unwire(Id buffer, Entry& entry) noexcept {
  if (!entry.set) return;
  Set& set = sets_[*std::exchange(entry.set, std::nullopt)];
  selectors::remove_allocation(set.object, buffer);
  set.size_bytes -= entry.size_bytes;
  set.has_changed = true;
  wired_ -= entry.size_bytes;
  if (entry.is_mapped) wired_mapped_ -= entry.size_bytes;
}

void ResidencySets::commit_changes() noexcept {
  for (Set& set : sets_) {
    if (std::exchange(set.has_changed, false)) selectors::commit(set.object);
  }
}

std::size_t ResidencySets::set_limit(std::size_t limit) {
  require_usable();
  const Pool pool;
  const std::lock_guard lock(mutex_);
  const std::size_t previous = std::exchange(limit_, limit);
  for (auto& [buffer, entry] : buffers_) {
    if (limit > previous) try_wire(buffer, entry);
    if (wired_ > limit) unwire(buffer, entry);
  }
  commit_changes();
  return previous;
}

void ResidencySets::report(MemoryStats& stats) const {
  const std::lock_guard lock(mutex_);
  stats.wired_limit = limit_;
  stats.wired = wired_;
  stats.wired_mapped = wired_mapped_;
  stats.residency_sets =
      std::count_if(sets_.begin(), sets_.end(), [](const Set& set) { return set.size_bytes != 0; });
}

void ResidencySets::add(Id buffer, std::size_t size_bytes, Access access) {
  const Pool pool;
  const std::lock_guard lock(mutex_);
  try_wire(buffer, buffers_[buffer] = {size_bytes, access == Access::ReadOnly, std::nullopt});
  commit_changes();
}

void ResidencySets::remove(Id buffer) noexcept {
  if (is_forked_child()) return;
  const Pool pool;
  const std::lock_guard lock(mutex_);
  const auto found = buffers_.find(buffer);
  unwire(buffer, found->second);
  buffers_.erase(found);
  commit_changes();
}

std::size_t ResidencySets::attach_to(Id queue, std::size_t attached) const {
  const std::lock_guard lock(mutex_);
  for (; attached < sets_.size(); ++attached) {
    selectors::add_residency_set(queue, sets_[attached].object.get());
  }
  return attached;
}

}  // namespace ferrule::detail::metal
