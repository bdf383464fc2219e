#include "plan/offload/transfers.h"

#include <algorithm>
#include <queue>

#include "base/counters.h"
#include "base/sizes.h"
#include "ferrule/error.h"
#include "runtime/device_state.h"
#include "storage/eviction.h"
#include "storage/mover.h"

namespace ferrule::detail {
namespace {

/// How far a stage looks for something to prefetch.
constexpr StepId prefetch_distance = 192;
/// The same, where other arrays would have to make way for it.
constexpr StepId evicting_distance = 32;
/// The bytes that a link moves while kernels run whose work takes a second at the device's
/// ceilings. Too many only make a stage wait for copies that were due anyway.
constexpr double hidden_bytes_per_second = 64e9;
/// Of the limit, by prefetches that take only what is free.
constexpr std::size_t share_left_free = 8;
constexpr std::size_t smallest_piece = mebibyte;

/// What prefetches may take from other arrays, beyond one step's operands.
std::size_t window_for(std::size_t limit) { return std::min(limit / 16, 256 * mebibyte); }

std::size_t hidden_bytes(Encoder& encoder) {
  if (encoder.device().info().has_unified_memory) return 0;
  const Ceilings ceilings = encoder.device().state().driver->ceilings();
  const auto time_for = [](std::uint64_t amount, double per_second) {
    return per_second > 0 ? static_cast<double>(amount) / per_second : 0;
  };
  double seconds = 0;
  for (const Launch& launch : encoder.recording().launches) {
    seconds += std::max(time_for(launch.work.bytes, ceilings.bytes_per_second),
                        time_for(launch.work.flops, ceilings.flops_per_second));
  }
  return round_down(static_cast<std::size_t>(std::min(seconds, 1.0) * hidden_bytes_per_second),
                    smallest_piece);
}

/// The values whose memory the step's results are likely to take.
SmallVector<EntryId, 2> donors_of(const Tape& tape, const Plan& plan, StepId id) {
  SmallVector<EntryId, 2> donors;
  SmallVector<EntryId, 2> served;
  for (const auto [output, input] : plan.steps[id].donations) {
    const EntryId value = plan.value_of[input];
    if (plan.values[value].last_use != id || plan.values[value].is_kept || tape[value].is_held ||
        tape.node(input).size_bytes() != tape.node(output).size_bytes() ||
        std::ranges::count(donors, value) + std::ranges::count(served, output) != 0)
      continue;
    donors.push_back(value);
    served.push_back(output);
  }
  return donors;
}

}  // namespace

Transfers::Transfers(const Tape& tape, const Plan& plan, const Uses& uses,
                     const std::vector<bool>& stays_on_host)
    : tape_(tape), plan_(plan), uses_(uses), stays_on_host_(stays_on_host) {
  const auto on_gpu = std::ranges::find_if(
      plan.steps, [](const Step& step) { return memory_of(Device::get(step.device)) != cpu; });
  if (on_gpu == plan.steps.end()) return;
  foresee_evictions(Device::get(on_gpu->device));
  std::ranges::sort(evictions_, std::greater(), &Eviction::first);
  note_launch(-1);
}

/// Goes through the plan with Belady's rule: what is needed last leaves first, and of those that
/// are not needed again, what the host has already.
void Transfers::foresee_evictions(const Device& device) {
  const auto size_of_value = [&](EntryId value) {
    if (tape_[value].kind != Kind::Input) return tape_.node(value).size_bytes();
    return stays_on_host_[value] ? 0 : tape_.node(value).storage->size_bytes();
  };
  std::size_t written = 0;
  for (const Step& step : plan_.steps) {
    for (const EntryId value : step.writes) written += size_of_value(value);
  }
  const Usage usage = device.state().allocator.usage();
  if (written < smallest_piece || usage.in_use + written <= usage.limit) return;

  std::size_t in_use = usage.in_use - std::min(usage.in_use, movable_bytes(device.id()));
  const std::size_t capacity = usage.limit - window_for(usage.limit);
  // Whether a value that is soon read again must leave rests on details that this does not see.
  const StepId fewest_idle_steps = std::min<StepId>(64, plan_.steps.size() / 16);
  std::vector<bool> is_present(tape_.size());
  std::vector<bool> is_backed(tape_.size());
  const auto is_sooner = [](const Eviction& a, const Eviction& b) {
    return std::tie(a.end, a.is_backed) < std::tie(b.end, b.is_backed);
  };
  std::priority_queue<Eviction, std::vector<Eviction>, decltype(is_sooner)> idle;
  const auto set_present = [&](EntryId value, bool present) {
    if (is_present[value] == present) return;
    is_present[value] = present;
    in_use = present ? in_use + size_of_value(value) : in_use - size_of_value(value);
  };
  const auto leave_idle = [&](EntryId value, StepId first) {
    const StepId end = uses_.next(value, first);
    set_present(value, end != Uses::never || tape_[value].is_held || plan_.values[value].is_kept);
    if (is_present[value] && size_of_value(value) >= smallest_piece)
      idle.push({value, first, 0, end, is_backed[value]});
  };
  for (EntryId id = 0; id < tape_.size(); ++id) {
    if (tape_[id].kind != Kind::Input) continue;
    is_backed[id] = tape_.node(id).storage->is_backed(device.id());
    if (tape_.node(id).storage->is_on(device.id())) leave_idle(id, 0);
  }
  for (StepId id = 0; id < std::ssize(plan_.steps); ++id) {
    const Step& step = plan_.steps[id];
    if (step.device != device.id()) continue;
    for (const EntryId value : step.reads) set_present(value, true);
    for (const EntryId value : step.writes) set_present(value, true);
    for (const EntryId donor : donors_of(tape_, plan_, id)) set_present(donor, false);
    for (; in_use > capacity && !idle.empty() && idle.top().end > id; idle.pop()) {
      Eviction eviction = idle.top();
      eviction.due = shortages_.emplace_back(id);
      if (!eviction.is_backed && eviction.end - eviction.first >= fewest_idle_steps) {
        evictions_.push_back(eviction);
        is_backed[eviction.value] = true;
      }
      set_present(eviction.value, false);
    }
    for (const EntryId value : step.reads) leave_idle(value, id + 1);
    for (const EntryId value : step.writes) leave_idle(value, id + 1);
  }
}

void Transfers::note_launch(StepId id) {
  for (; !evictions_.empty() && evictions_.back().first <= id + 1; evictions_.pop_back()) {
    const Eviction& eviction = evictions_.back();
    if (Storage* const storage = tape_.node(eviction.value).storage.get()) {
      write_backs_.emplace(eviction.due,
                           Transfer{storage->weak_from_this(), eviction.value, eviction.end});
    }
  }
}

bool Transfers::is_away(const Device& device, EntryId value) const {
  const Storage* const storage = tape_.node(value).storage.get();
  return storage != nullptr && storage->size_bytes() >= fewest_bytes_evicted &&
         !storage->is_on(memory_of(device)) && !stays_on_host_[value];
}

void Transfers::record(Encoder& encoder, StepId end) {
  const std::size_t budget = hidden_bytes(encoder);
  try {
    if (prefetches_) record_prefetches(encoder, end, budget);
  } catch (const Error&) {  // If it matters, the step's own fetch meets it again.
    prefetches_ = false;
  }
  if (!encoder.device().info().has_unified_memory) record_write_backs(encoder, end, budget);
}

bool Transfers::may_prefetch(const Device& device, std::size_t size_bytes, StepId now,
                             StepId use) const {
  Allocator& allocator = device.state().allocator;
  const auto shortage = std::ranges::lower_bound(shortages_, now);
  if ((shortage == shortages_.end() || *shortage >= use) &&
      size_bytes + allocator.limit() / share_left_free <= allocator.room())
    return true;
  if (use >= now + evicting_distance) return false;
  if (uploads_.empty() || use == now || uploads_.front().next_use == use) return true;
  for (const Transfer& upload : uploads_) size_bytes += upload.target.size();
  return size_bytes <= window_for(allocator.limit());
}

void Transfers::record_prefetches(Encoder& encoder, StepId end, std::size_t budget) {
  const Device& device = encoder.device();
  const StepId last = std::min<StepId>(end + prefetch_distance, plan_.steps.size());
  bool is_blocked = false;
  for (StepId id = end; id < last && plan_.steps[id].device == device.id() && !is_blocked; ++id) {
    for (const EntryId value : plan_.steps[id].reads) {
      if (!is_away(device, value)) continue;
      const Node& node = tape_.node(value);
      const std::size_t size_bytes = node.storage->size_bytes();
      const std::optional<Storage::Copy> from = node.storage->locked_copy(device);
      auto upload = std::ranges::find(uploads_, value, &Transfer::value);
      if (!from || (id != end && budget == 0) ||
          (upload == uploads_.end() && !may_prefetch(device, size_bytes, end, id))) {
        is_blocked = true;
        continue;
      }
      if (upload == uploads_.end()) {
        upload =
            uploads_.insert(upload, {node.storage->weak_from_this(), value, id,
                                     device.state().allocator.allocate(
                                         {size_bytes, Ordering::QueueOrdered, label_of(node)})});
      }
      const std::size_t sent = send(encoder, *upload, *from, id == end ? size_bytes : budget);
      budget -= std::min(budget, sent);
      bytes_fetched.add(sent);
    }
  }
}

void Transfers::record_write_backs(Encoder& encoder, StepId end, std::size_t budget) {
  const Device& device = encoder.device();
  for (auto next = write_backs_.begin(); next != write_backs_.end();) {
    auto& [due, transfer] = *next;
    if (due > end && budget == 0) return;
    const std::shared_ptr<Storage> storage = transfer.storage.lock();
    const std::optional<Storage::Copy> from =
        storage && transfer.next_use > end ? storage->only_copy(device.id()) : std::nullopt;
    if (from && !transfer.target) transfer.target = locked_target(*from, storage->size_bytes());
    if (!from || !transfer.target) {
      next = write_backs_.erase(next);
      continue;
    }
    const std::size_t sent = send(encoder, transfer, *from, due <= end ? SIZE_MAX : budget);
    budget -= std::min(budget, sent);
    bytes_spilled.add(sent);
    ++next;
  }
}

std::size_t Transfers::send(Encoder& encoder, Transfer& transfer, const Storage::Copy& from,
                            std::size_t most_bytes) {
  const Device& device = encoder.device();
  const std::size_t offset = transfer.sent_bytes;
  const std::size_t size_bytes = std::min(transfer.target.size() - offset, most_bytes);
  if (size_bytes == 0) return 0;
  const bool is_download = transfer.target.contents() != nullptr;
  const Buffer target = is_download ? share_with(device, transfer.target) : transfer.target;
  encoder.commands().dispatch(
      device.state().driver->side_copy_pipeline(), {}, {},
      {Arg::write(target, offset), Arg::read(from.buffer, from.offset + offset),
       Arg::value(size_bytes), Arg::value(is_download)},
      {2 * size_bytes, 0});
  if (!transfer.arrival) transfer.arrival = device.command_buffer();
  transfer.arrival->wait(from.ready);
  transfer.sent_bytes += size_bytes;
  transfer.is_aboard = true;
  return size_bytes;
}

bool Transfers::arrive(Transfer& transfer, const Submitted& work) {
  if (!std::exchange(transfer.is_aboard, false)) return false;
  transfer.arrival->wait(work);
  if (transfer.sent_bytes != transfer.target.size()) return false;
  const Submitted ready = transfer.arrival->commit();
  if (const std::shared_ptr<Storage> storage = transfer.storage.lock())
    storage->adopt({transfer.target, 0, ready});
  return true;
}

void Transfers::note_commit(const Submitted& work) {
  for (Transfer& upload : uploads_) arrive(upload, work);
  for (auto next = write_backs_.begin(); next != write_backs_.end() && next->second.is_aboard;)
    next = arrive(next->second, work) ? write_backs_.erase(next) : std::next(next);
}

void Transfers::let_go(EntryId value) {
  uploads_.remove_if([&](const Transfer& upload) { return upload.value == value; });
}

bool Transfers::make_way() {
  prefetches_ = false;
  return !std::exchange(uploads_, {}).empty();
}

}  // namespace ferrule::detail
