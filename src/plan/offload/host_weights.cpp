#include "plan/offload/host_weights.h"

#include <algorithm>
#include <unordered_set>

#include "plan/offload/expert_cache.h"
#include "plan/offload/host_reads.h"
#include "runtime/device_state.h"
#include "storage/eviction.h"

namespace ferrule::detail {
namespace {

/// Of the limit, for the results of a step.
constexpr std::size_t share_left_free = 32;
/// An array makes way for weights that are used so many times as often.
constexpr std::uint64_t far_colder = 4;

using Bytes = std::int64_t;

/// One for each array of weights that nothing else reads, with the matrices first.
std::vector<HostRead> find_reads(const Tape& tape) {
  std::vector<HostRead> reads;
  std::vector<bool> is_barred(tape.size());
  for (EntryId id = 0; id < tape.size(); ++id) {
    if (is_view(tape[id].kind)) continue;
    std::optional<HostRead> read = host_read_of(tape, id);
    if (read && !reads.empty() && tape.node(id).device != tape.node(reads[0].op).device)
      read.reset();
    if (read) reads.push_back(*read);
    for (const EntryId& input : tape.inputs(id)) {
      const bool is_weight =
          read && &input >= &read->weights.front() && &input <= &read->weights.back();
      if (!is_weight) is_barred[tape.base_of(input)] = true;
    }
  }
  const auto is_any_barred = [&](const HostRead& read) {
    return std::ranges::any_of(read.weights,
                               [&](EntryId entry) { return is_barred[tape.base_of(entry)]; });
  };
  std::erase_if(reads, is_any_barred);
  std::ranges::stable_sort(reads, {}, &HostRead::what);
  std::vector<HostRead> first_reads;
  for (const HostRead& read : reads) {
    if (!is_barred[tape.base_of(read.weights[0])]) first_reads.push_back(read);
    is_barred[tape.base_of(read.weights[0])] = true;
  }
  return first_reads;
}

class Chooser {
 public:
  Chooser(const Tape& tape, const Plan& plan, std::span<const HostRead> reads)
      : tape_(tape), device_(Device::get(tape.node(reads[0].op).device)), stays_(tape.size()) {
    const Usage usage = device_.state().allocator.usage();
    margin_ = static_cast<Bytes>(usage.limit / share_left_free);
    free_ = static_cast<Bytes>(std::min<std::size_t>(usage.limit, INT64_MAX / 2)) -
            static_cast<Bytes>(usage.in_use + usage.stranded) - margin_;
    std::uint64_t interval = UINT64_MAX / far_colder;
    for (const HostRead& read : reads) {
      if (read.what == HostRead::Of::Experts) stacks_.push_back(read);
      if (!is_absent(read)) continue;
      if (read.what == HostRead::Of::Matrix) matrices_.push_back(read);
      if (read.what == HostRead::Of::Rows) tables_.push_back(read);
      if (const UseHistory& history = storage_of(read.weights[0]).history;
          read.what != HostRead::Of::Rows && history.was_used())
        interval = std::min(interval, history.interval(step_clock) / picked_share(read));
    }
    find_cold(far_colder * std::max<std::uint64_t>(interval, plan.steps.size()));
  }

  std::vector<bool> choose() && {
    Bytes wanted = 0;
    for (const HostRead& matrix : matrices_) wanted += bytes_of(matrix);
    const bool are_stacks_split = split_stacks(wanted);
    for (const HostRead& matrix : matrices_) fetch_or_leave(matrix);
    if (are_stacks_split) add_slots();
    cold_.clear();
    for (const HostRead& table : tables_) fetch_or_leave(table);
    return std::move(stays_);
  }

 private:
  [[nodiscard]] Storage& storage_of(EntryId entry) const {
    return *tape_.node(tape_.base_of(entry)).storage;
  }
  [[nodiscard]] bool is_absent(const HostRead& read) const {
    return !storage_of(read.weights[0]).is_on(device_.id());
  }
  [[nodiscard]] Bytes bytes_of(const HostRead& read) const {
    Bytes total = 0;
    for (const EntryId entry : read.weights)
      total += static_cast<Bytes>(storage_of(entry).size_bytes());
    return total;
  }
  [[nodiscard]] std::int64_t experts_in(const HostRead& stack) const {
    return tape_.node(stack.weights[0]).shape[0];
  }
  /// The inverse of the share that one use reads.
  [[nodiscard]] std::uint64_t picked_share(const HostRead& read) const {
    if (read.what != HostRead::Of::Experts) return 1;
    return std::max<std::int64_t>(experts_in(read) / tape_.node(tape_.inputs(read.op).back()).size,
                                  1);
  }
  [[nodiscard]] Bytes slot_bytes(const HostRead& stack) const {
    const Buffer buffer = expert_slots(tape_, stack.op).buffer;
    return buffer ? static_cast<Bytes>(buffer.size()) : 0;
  }

  /// The largest is last.
  void find_cold(std::uint64_t shortest_interval) {
    std::unordered_set<const Storage*> stacked;
    for (const HostRead& stack : stacks_) {
      for (const EntryId entry : stack.weights) stacked.insert(&storage_of(entry));
    }
    const auto interval_of = [now = step_clock.load()](const std::shared_ptr<Storage>& storage) {
      return storage->history.interval(now);
    };
    cold_ = storages_in(device_.id());
    std::erase_if(cold_, [&](const std::shared_ptr<Storage>& storage) {
      return interval_of(storage) <= shortest_interval || stacked.contains(storage.get()) ||
             storage->evictable_bytes(device_.id()) == 0;
    });
    std::ranges::sort(cold_, {}, &Storage::size_bytes);
    for (const std::shared_ptr<Storage>& storage : cold_)
      cold_bytes_ += static_cast<Bytes>(storage->size_bytes());
  }

  void evict(Storage& storage) {
    if (storage.is_on(device_.id()) && storage.evict(device_.id()))
      free_ += static_cast<Bytes>(storage.size_bytes());
  }

  bool take_room(Bytes bytes) {
    if (bytes > free_ + (cold_.empty() ? 0 : cold_bytes_)) return false;
    for (; bytes > free_ && !cold_.empty(); cold_.pop_back()) {
      cold_bytes_ -= static_cast<Bytes>(cold_.back()->size_bytes());
      evict(*cold_.back());
    }
    if (bytes > free_) return false;
    free_ -= bytes;
    return true;
  }

  bool leave_on_host(const HostRead& read) {
    if (!bring_to_host(tape_, read)) return false;
    for (const EntryId entry : read.weights) {
      stays_[tape_.base_of(entry)] = true;
      evict(storage_of(entry));
    }
    return true;
  }

  void fetch_or_leave(const HostRead& read) {
    if (!take_room(bytes_of(read))) leave_on_host(read);
  }

  /// Leaves the stacks on the host unless all fit, and takes away slots that are too many or too
  /// few.
  bool split_stacks(Bytes wanted_by_matrices) {
    Bytes total = 0;
    Bytes held = 0;
    for (const HostRead& stack : stacks_) {
      total += bytes_of(stack);
      held += is_absent(stack) ? slot_bytes(stack) : bytes_of(stack);
    }
    const Bytes room = free_ + cold_bytes_ + held - wanted_by_matrices;
    if (stacks_.empty() || (held == total && wanted_by_matrices == 0) || room >= total) {
      for (const HostRead& stack : stacks_) resize_expert_slots(tape_, stack.op, 0);
      free_ -= total - held;
      return false;
    }
    share_ = static_cast<double>(std::max<Bytes>(room, 0)) / static_cast<double>(total);
    std::erase_if(stacks_, [&](const HostRead& stack) { return !leave_on_host(stack); });
    for (const HostRead& stack : stacks_) {
      const ExpertSlots cache = expert_slots(tape_, stack.op);
      const bool is_short = free_ + cold_bytes_ + margin_ / 2 < wanted_by_matrices;
      const std::uint32_t due = slots_due(stack);
      if (!cache.buffer ||
          (cache.slots.count > due ? !is_short : cache.slots.count >= due - due / 4))
        continue;
      free_ += static_cast<Bytes>(cache.buffer.size());
      resize_expert_slots(tape_, stack.op, 0);
    }
    return true;
  }

  [[nodiscard]] std::uint32_t slots_due(const HostRead& stack) const {
    return static_cast<std::uint32_t>(share_ * static_cast<double>(experts_in(stack)));
  }

  void add_slots() {
    for (const HostRead& stack : stacks_) {
      const std::uint32_t count = slots_due(stack);
      if (count != 0 && slot_bytes(stack) == 0 &&
          take_room(bytes_of(stack) / experts_in(stack) * count))
        resize_expert_slots(tape_, stack.op, count);
    }
  }

  const Tape& tape_;
  const Device& device_;
  std::vector<bool> stays_;
  std::vector<HostRead> matrices_;  ///< Those that are absent.
  std::vector<HostRead> tables_;    ///< The same.
  std::vector<HostRead> stacks_;    ///< All.
  std::vector<std::shared_ptr<Storage>> cold_;
  Bytes cold_bytes_ = 0;
  Bytes margin_ = 0;
  Bytes free_ = 0;    ///< Beyond the margin.
  double share_ = 0;  ///< Of each stack, that has slots.
};

}  // namespace

std::vector<bool> choose_host_weights(const Tape& tape, const Plan& plan) {
  const auto is_on_discrete_gpu = [](const Step& step) {
    return memory_of(Device::get(step.device)) != cpu;
  };
  const std::vector<HostRead> reads = std::ranges::any_of(plan.steps, is_on_discrete_gpu)
                                          ? find_reads(tape)
                                          : std::vector<HostRead>();
  const auto is_absent = [&](const HostRead& read) {
    return !tape.node(tape.base_of(read.weights[0])).storage->is_on(tape.node(read.op).device);
  };
  if (std::ranges::none_of(reads, is_absent)) return std::vector<bool>(tape.size());
  return Chooser(tape, plan, reads).choose();
}

}  // namespace ferrule::detail
