#include "plan/fit/dry_run.h"

#include <algorithm>
#include <deque>

#include "ferrule/error.h"
#include "plan/offload/partial_fetch.h"
#include "runtime/device_state.h"
#include "runtime/memory/holders.h"
#include "storage/eviction.h"
#include "storage/mover.h"

namespace ferrule::detail {
namespace {

/// Each of a memory's heaps may have a granule begun, and so may a new block at either end.
constexpr std::size_t spare_granules = 4;

/// A buffer with an address and a size, and nothing behind them.
Buffer simulated_buffer(const Device& device, std::size_t size_bytes,
                        std::function<void()> on_release = {}) {
  auto allocation = std::make_unique<Allocation>();
  allocation->kind = Allocation::Kind::Simulated;
  allocation->device = device.state().share();
  allocation->address = Address{1} << 40;
  if (device.info().has_unified_memory)
    allocation->host = reinterpret_cast<void*>(allocation->address);
  allocation->may_wire = true;
  allocation->size = size_bytes;
  allocation->on_release = std::move(on_release);
  return Buffer(allocation.release());
}

/// One memory's account. Its buffers must not outlive it.
class Ledger {
 public:
  Ledger(DeviceId id, std::size_t steps, const Premises& premises, const DryRunOptions& how,
         bool spills)
      : device_(Device::get(id)),
        usage_(device_.state().allocator.usage()),
        lists_(how.lists_buffers) {
    result_.id = id;
    result_.limit =
        premises.limit && premises.limit->first == id ? premises.limit->second : usage_.limit;
    result_.granule = usage_.granule;
    result_.needs.resize(steps);
    result_.scratch.resize(steps);
    margin_ = spare_granules * usage_.granule;
    if (spills) unmovable_ = usage_.in_use - std::min(usage_.in_use, movable_bytes(id)) + margin_;
    in_use_ = how.streams_inputs ? unmovable_ - margin_ : usage_.in_use;
    if (!how.streams_inputs) margin_ += usage_.stranded;
    result_.first_use = in_use_;
    result_.first_need = in_use_ + margin_;
    note_peak();
  }

  [[nodiscard]] DeviceId id() const { return result_.id; }
  [[nodiscard]] bool would_pass_limit(std::size_t bytes) const {
    return in_use_ + bytes > result_.limit;
  }

  Buffer charge(const Device& device, std::size_t size_bytes, std::size_t counted,
                const Label& label) {
    const std::size_t waste = std::min(counted, usage_.granule) / 2;
    in_use_ += counted;
    margin_ += waste;
    const std::size_t number = charges_.size();
    ++clock_;
    if (lists_) charges_.push_back({info_of(counted, label), clock_});
    note_peak();
    return simulated_buffer(device, size_bytes, [this, counted, waste, number] {
      in_use_ -= counted;
      margin_ -= waste;
      if (lists_) charges_[number].freed = ++clock_;
    });
  }

  /// For a buffer that is counted already.
  Buffer stand_in(const Storage::CopyState& real) {
    Buffer buffer = simulated_buffer(Device::get(real.device), real.size_bytes, [this, real] {
      in_use_ -= std::min(in_use_, real.own_bytes);
      if (lists_ && real.own_bytes != 0) gone_.emplace_back(real.own, ++clock_);
    });
    if (!real.is_sole_owner) buffer.allocation()->kind = Allocation::Kind::Foreign;
    return buffer;
  }

  void note_stage(StepId first, StepId end, std::size_t own_bytes) {
    std::fill(result_.needs.begin() + first, result_.needs.begin() + end, in_use_ + margin_);
    if (result_.hungriest < 0 || in_use_ + margin_ > result_.needs[result_.hungriest])
      result_.hungriest = first;
    if (own_bytes == 0 || unmovable_ + own_bytes <= result_.stage_need) return;
    result_.stage_need = unmovable_ + own_bytes;
    result_.largest_stage = first;
  }
  void note_scratch(StepId step, std::size_t size_bytes) { result_.scratch[step] = size_bytes; }
  [[nodiscard]] std::size_t granule() const { return usage_.granule; }

  Forecast::Memory finish() {
    result_.final_use = in_use_;
    if (!lists_) return std::move(result_);
    std::vector<const Allocation*> gone;
    for (const auto& [allocation, when] : gone_) {
      if (when < peak_time_) gone.push_back(allocation);
    }
    std::sort(gone.begin(), gone.end());
    std::vector<BufferInfo>& largest = result_.largest;
    largest = device_.state().allocator.snapshot(gone);
    for (const Charge& charge : charges_) {
      if (charge.made <= peak_time_ && charge.freed > peak_time_) largest.push_back(charge.buffer);
    }
    sort_by_size(largest);
    largest.resize(std::min(largest.size(), most_buffers_listed));
    return std::move(result_);
  }

 private:
  struct Charge {
    BufferInfo buffer;
    std::uint64_t made;
    std::uint64_t freed = UINT64_MAX;
  };

  void note_peak() {
    if (in_use_ > result_.peak) peak_time_ = clock_;
    result_.peak = std::max(result_.peak, in_use_);
    // With nothing charged, no page is needed that is not there.
    if (clock_ != 0) result_.need = std::max(result_.need, in_use_ + margin_);
  }

  const Device& device_;
  const Usage usage_;
  const bool lists_;
  Forecast::Memory result_;
  std::size_t in_use_ = 0;
  std::size_t margin_ = 0;
  std::size_t unmovable_ = 0;
  std::uint64_t clock_ = 0;
  std::uint64_t peak_time_ = 0;
  std::vector<Charge> charges_;
  std::vector<std::pair<const Allocation*, std::uint64_t>> gone_;
};

/// It is the mover of its simulated storage, so what `Storage` would do is what it counts.
class DryRun final : public Stager, Mover {
 public:
  DryRun(const Tape& tape, const Plan& plan, const Premises& premises, const DryRunOptions& how)
      : Stager(tape, plan), premises_(premises), how_(how), storages_(tape.size()) {
    ledger_of(Device::cpu());
    for (const Step& step : plan.steps) ledger_of(Device::get(step.device));
    simulate_inputs();
  }

  Forecast finish() && {
    for (const Array& target : how_.targets) {
      const Node& node = *target.node();
      const EntryId id = node.is_evaluated() ? no_entry : plan_.value_of[node.entry];
      if (id != no_entry && tape_[id].kind != Kind::Input) continue;
      const Node& input = id == no_entry ? node : tape_.node(id);
      Storage& storage = *kept_.emplace_back(simulated(*input.storage));
      if (storage.is_unplaced() && !tape_.spills())
        storage.on(Device::get(node.device), label_of(node));
      passing_.clear();
    }
    Forecast forecast;
    for (Ledger& ledger : ledgers_) forecast.memories.push_back(ledger.finish());
    return forecast;
  }

 private:
  class CountingEncoder final : public Encoder {
   public:
    CountingEncoder(const Device& device, DryRun& run) : Encoder(device), dry_run_(run) {}
    [[nodiscard]] bool is_dry_run() const override { return true; }
    [[nodiscard]] Backlog* backlog() const override { return dry_run_.how_.backlog; }

    std::size_t scratch_bytes = 0;

   private:
    Buffer allocate(const Request& request) override {
      scratch_bytes += request.size_bytes;
      return dry_run_.allocate(device(), request);
    }
    DryRun& dry_run_;
  };

  Ledger& ledger_of(const Device& device) {
    const DeviceId id = memory_of(device);
    for (Ledger& ledger : ledgers_) {
      if (ledger.id() == id) return ledger;
    }
    return ledgers_.emplace_back(id, plan_.steps.size(), premises_, how_, tape_.spills());
  }

  std::shared_ptr<Storage> simulated(Storage& real) {
    std::weak_ptr<Storage>& known = by_real_[&real];
    std::shared_ptr<Storage> storage = known.lock();
    if (storage) return storage;
    const auto stand_in = [&](const Storage::CopyState& copy) {
      return ledger_of(Device::get(copy.device)).stand_in(copy);
    };
    Mover& mover = *this;
    known = storage = how_.streams_inputs
                          ? std::make_shared<Storage>(nullptr, real.size_bytes(), mover)
                          : real.simulate(mover, stand_in);
    return storage;
  }

  /// A storage is freed once all that own it are entries that the tape has let go.
  void simulate_inputs() {
    struct Owners {
      long on_tape = 0;
      bool is_held = false;
    };
    std::unordered_map<const Storage*, Owners> owners;
    for (EntryId id = 0; id < tape_.size(); ++id) {
      if (tape_[id].kind != Kind::Input) continue;
      Owners& own = owners[tape_.node(id).storage.get()];
      ++own.on_tape;
      own.is_held |= tape_[id].is_held || plan_.values[id].is_kept;
    }
    for (EntryId id = 0; id < tape_.size(); ++id) {
      if (tape_[id].kind != Kind::Input) continue;
      const std::shared_ptr<Storage>& storage = tape_.node(id).storage;
      const auto originals = premises_.originals.find(storage.get());
      const long count =
          storage.use_count() - (originals != premises_.originals.end() ? originals->second : 0);
      const Owners& own = owners[storage.get()];
      storages_[id] = simulated(*storage);
      if (own.is_held || count != own.on_tape) kept_.push_back(storages_[id]);
    }
  }

  Buffer charge(const Device& device, std::size_t size_bytes, std::size_t counted,
                const Label& label) {
    Ledger& ledger = ledger_of(device);
    if (end_ - first_ > 1 && !tape_.spills() && ledger.would_pass_limit(counted))
      throw OutOfMemory("a stage of a dry run is too long.");
    return ledger.charge(device, size_bytes, counted, label);
  }

  Buffer allocate(const Device& device, const Request& request) override {
    return charge(device, request.size_bytes, device.state().allocator.counted_size(request),
                  request.label);
  }

  Buffer fetch(const Source& source, bool maps, const Label& label) override {
    Buffer buffer = charge(Device::cpu(), source.size_bytes(), source.counted_bytes(maps), label);
    if (maps) buffer.allocation()->kind = Allocation::Kind::Foreign;  // It is read-only.
    return buffer;
  }

  Buffer share(const Device& device, const Buffer& host) override {
    Buffer view = simulated_buffer(device, host.size());
    view.allocation()->viewed = host;
    return view;
  }

  Submitted upload(const Device& /*device*/, const Storage::Copy& from,
                   const Buffer& /*to*/) override {
    passing_.push_back(from.buffer);
    return {};
  }

  void read(const Storage::Copy& /*from*/, void* /*to*/, std::size_t /*size_bytes*/) override {}
  void count_fetched(std::size_t /*size_bytes*/) override {}

  [[nodiscard]] bool is_away(const Device& device, EntryId value) const override {
    const Storage* storage = storages_[value].get();
    return storage != nullptr && storage->size_bytes() >= fewest_bytes_evicted &&
           !storage->is_on(memory_of(device));
  }

  Slot bring(const Device& device, EntryId value) override {
    Storage& storage = *storages_[value];
    const std::size_t size_bytes = storage.size_bytes();
    const Label label = label_of(tape_.node(value));
    const bool is_input = tape_[value].kind == Kind::Input;
    const bool is_only_owner = !tape_[value].is_held && storages_[value].use_count() == 1 &&
                               (is_input || plan_.values[value].aliases.empty());
    if (how_.streams_inputs && is_input) {
      // A picked row may be held twice.
      const std::size_t bytes = std::min<std::size_t>(
          size_bytes, 2 * size_bytes / sparsity(tape_, plan_.steps[end_ - 1].root, value));
      picked_away_ += size_bytes - bytes;
      return {{charge(device, size_bytes, bytes, label), 0, {}}, size_bytes, is_only_owner};
    }
    const bool may_overwrite = is_only_owner && storage.may_overwrite(device.id());
    return {storage.on(device, label), size_bytes, may_overwrite};
  }

  void launch(const Device& device) override {
    Ledger& ledger = ledger_of(device);
    CountingEncoder encoder(device, *this);
    if (how_.is_exact) encode_steps(binding(encoder), first_, end_);
    ledger.note_scratch(first_, encoder.scratch_bytes);
    std::size_t own_bytes = encoder.scratch_bytes;
    for (const Slot& slot : slots())
      own_bytes += slot.size_bytes + std::min(slot.size_bytes, 2 * ledger.granule());
    for (Ledger& each : ledgers_)
      each.note_stage(first_, end_, &each == &ledger ? own_bytes - picked_away_ : 0);

    for (StepId id = first_; id < end_; ++id) {
      for_each_output(plan_.steps[id], [&](EntryId value, Slot& slot) {
        storages_[value] = std::make_shared<Storage>(
            slot.copy, slot.size_bytes, Storage::Placement::Placed, static_cast<Mover&>(*this));
        if (plan_.values[value].is_kept && !how_.streams_inputs) kept_.push_back(storages_[value]);
      });
    }
  }

  void end_stage() override {
    passing_.clear();
    picked_away_ = 0;
    for (StepId step = first_; step < end_; ++step) {
      for (const EntryId entry : plan_.steps[step].releases) storages_[entry].reset();
    }
  }

  const Premises& premises_;
  const DryRunOptions& how_;
  std::deque<Ledger> ledgers_;
  std::vector<std::shared_ptr<Storage>> storages_;  ///< For each entry. All are simulated.
  std::vector<std::shared_ptr<Storage>> kept_;
  std::unordered_map<const Storage*, std::weak_ptr<Storage>> by_real_;
  std::vector<Buffer> passing_;  ///< The host's side of the stage's uploads.
  std::size_t picked_away_ = 0;  ///< Of the stage's inputs.
};

}  // namespace

Forecast dry_run(const Tape& tape, const Plan& plan, const Premises& premises,
                 const DryRunOptions& how) {
  DryRun run(tape, plan, premises, how);
  run.run(how.length);
  return std::move(run).finish();
}

}  // namespace ferrule::detail
