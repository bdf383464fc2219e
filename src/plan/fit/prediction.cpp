#include "plan/fit/prediction.h"

#include <fmt/format.h>

#include <bit>
#include <cmath>

#include "base/sizes.h"
#include "ferrule/eval.h"
#include "ferrule/function.h"
#include "plan/eval.h"
#include "plan/fit/fitting.h"
#include "runtime/device_state.h"
#include "runtime/memory/holders.h"

namespace ferrule {
namespace detail {
namespace {

/// Of limits between the present one and one that needs no fitting.
constexpr int limits_tried = 4;

/// A copy of what an eval would compute, which fitting may rewrite.
struct Clones {
  explicit Clones(std::span<const Array> arrays) {
    const Tape tape(arrays, current_fusion());
    Arrays clones;
    for (EntryId id = 0; id < tape.size(); ++id) {
      clones.push_back(clone_at(tape, id, clones));
      if (tape[id].is_held && tape[id].kind != Kind::Result) held.push_back(clones.back());
    }
    for (const Array& array : arrays)
      targets.push_back(array.is_evaluated() ? array : clones[array.node()->entry]);
  }

  Array clone_at(const Tape& tape, EntryId id, const Arrays& clones) {
    const Node& node = tape.node(id);
    if (tape[id].kind == Kind::Result) return Array(nullptr);
    if (tape[id].kind == Kind::Input) {
      Array clone = new_input(node.storage, node.dtype, node.shape, node.device);
      clone.node()->set_layout(node.layout);
      clone.node()->has_aligned_storage = node.has_aligned_storage;
      ++premises.originals[node.storage.get()];
      return clone;
    }
    Arrays inputs;
    for (const EntryId input : tape.inputs(id))
      inputs.push_back(clones[tape[id].kind == Kind::Output ? tape.inputs(input).front() : input]);
    Array clone = clone_of(node, inputs);
    clone.node()->serial = node.serial;  // See Note [Rolling].
    premises.is_traced |= node.keeps_inputs;
    return clone;
  }

  Arrays targets;
  Arrays held;
  Premises premises;
};

struct Outlook {
  /// With spilling on, its needs are those of single stages.
  Forecast forecast;
  std::vector<std::string> hungriest;  ///< For each memory.

  [[nodiscard]] const Forecast::Memory* short_memory() const {
    for (const Forecast::Memory& memory : forecast.memories) {
      if (memory.need > memory.limit) return &memory;
    }
    return nullptr;
  }
};

Outlook look_ahead(std::span<const Array> arrays, bool lists_buffers,
                   std::optional<std::pair<DeviceId, std::size_t>> limit = {}) {
  Clones clones(arrays);
  clones.premises.limit = limit;
  Tape tape(clones.targets, current_fusion());
  const std::shared_ptr<const Plan> plan = fit(tape, clones.premises).plan;
  const auto length = is_checking() ? Stager::Length::OneStep : Stager::Length::ManySteps;
  Outlook outlook{
      dry_run(tape, *plan, clones.premises, {length, true, false, lists_buffers, clones.targets}),
      {}};
  std::vector<Forecast::Memory>& memories = outlook.forecast.memories;
  if (tape.spills()) {
    const Forecast streamed =
        dry_run(tape, *plan, clones.premises, {.is_exact = true, .streams_inputs = true});
    for (std::size_t i = memories.size(); i-- > 0;) {
      Forecast::Memory& memory = memories[i];
      // What leaves a GPU goes to the host, which is first.
      if (i != 0 && memory.peak > memory.limit) memories[0].peak += memory.peak - memory.limit;
      memory.need = 0;
      for (const Forecast::Memory& other : streamed.memories) {
        if (other.id != memory.id) continue;
        memory.need = other.stage_need;
        memory.hungriest = other.largest_stage;
      }
      memory.peak = std::min(memory.peak, std::max(memory.limit, memory.need));
    }
  } else if (outlook.short_memory() != nullptr) {
    // A stage that is refused is tried again with fewer steps.
    const Forecast single =
        dry_run(tape, *plan, clones.premises, {.is_exact = true, .targets = clones.targets});
    for (std::size_t i = 0; i < memories.size(); ++i) {
      memories[i].need = single.memories[i].need;
      memories[i].hungriest = single.memories[i].hungriest;
    }
  }
  for (const Forecast::Memory& memory : memories) {
    std::string& text = outlook.hungriest.emplace_back("loading");
    if (memory.hungriest < 0) continue;
    const Node& node = tape.node(plan->steps[memory.hungriest].root);
    text = node.kind == Kind::Custom
               ? node.as<CustomAttributes>().name
               : fmt::format("{} giving {}", op_name(node), array_text(info_of(0, label_of(node))));
    if (node.where && !node.where->empty()) text += " at " + *node.where;
  }
  return outlook;
}

}  // namespace

std::string advice_for(std::span<const Array> arrays) {
  const Outlook now = look_ahead(arrays, false);
  const Forecast::Memory* memory = now.short_memory();
  if (memory == nullptr) return {};
  const auto rounded = [](std::size_t bytes) {
    return round_up(bytes, std::bit_floor(bytes / 16 + 1));
  };
  std::size_t low = memory->limit;
  std::size_t high = rounded(memory->need);
  for (int i = 0; i < limits_tried && high > low + low / 8; ++i) {
    const auto middle = rounded(static_cast<std::size_t>(std::sqrt(static_cast<double>(low + 1)) *
                                                         std::sqrt(static_cast<double>(high))));
    const bool fits = look_ahead(arrays, false, {{memory->id, middle}}).short_memory() == nullptr;
    (fits ? high : low) = middle;
  }
  return fmt::format(" The op that needs the most is {}. A limit of {} ({} bytes) on {} would do.",
                     now.hungriest[memory - now.forecast.memories.data()], format_size(high), high,
                     to_string(memory->id));
}

}  // namespace detail

memory::Prediction memory::predict(std::span<const Array> arrays, DeviceId device) {
  const Device& handle = Device::get(device);
  detail::Queue::settle_all();
  detail::Outlook outlook = detail::look_ahead(arrays, true);
  Prediction prediction;
  prediction.fits = outlook.short_memory() == nullptr;
  prediction.host_peak = outlook.forecast.memories.front().peak;
  for (detail::Forecast::Memory& memory : outlook.forecast.memories) {
    if (memory.id != detail::memory_of(handle)) continue;
    prediction.peak = memory.peak;
    prediction.largest = std::move(memory.largest);
    return prediction;
  }
  prediction.peak = active_memory(device);  // The work does not touch it.
  prediction.largest = snapshot(device);
  prediction.largest.resize(std::min(prediction.largest.size(), detail::most_buffers_listed));
  return prediction;
}

}  // namespace ferrule
