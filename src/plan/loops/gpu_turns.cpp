// Running a loop as a loop kernel, where that is faster.
#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "base/environment.h"
#include "base/sizes.h"
#include "plan/loops/loop_program.h"
#include "plan/loops/turns.h"

namespace ferrule::detail {
namespace {

/// A launch ends after about so long, so that the loop can be interrupted and no watchdog stops it.
constexpr double cycles_in_a_launch = 5e7;
/// Each set of them is tried.
constexpr std::size_t most_row_axes = 3;

struct Choice {
  LoopProgram program;
  LoopTeam team;
};

/// The largest, and in the order in which they lie in memory.
std::vector<RowAxis> best_row_axes(const Loop& loop, const Frame& frame) {
  std::vector<RowAxis> axes = find_row_axes(loop.body, loop.subgraph.state_count);
  std::ranges::sort(axes, std::greater(), &RowAxis::size);
  if (axes.size() > most_row_axes) axes.resize(most_row_axes);
  const Frame turn = loop.turn_frame(frame, 0);
  std::ranges::sort(axes, std::greater(), [&](const RowAxis& axis) {
    std::int64_t longest = 0;
    for (std::size_t i = turn.input_count; i < turn.strides.size(); ++i) {
      const int own = axis.of_value[loop.value_at(i)];
      if (own != RowAxis::none) longest = std::max(longest, turn.strides[i][own]);
    }
    return longest;
  });
  return axes;
}

/// Where a kernel would have too many arguments, its smallest constants are copied into one.
struct Packing {
  Packing(const Loop& loop, const Frame& frame) {
    constexpr std::size_t alignment = 256;
    if (frame.strides.size() <= most_loop_places) return;
    std::vector<std::size_t> constants(frame.input_count - loop.subgraph.first_constant());
    std::iota(constants.begin(), constants.end(), loop.subgraph.first_constant());
    const auto bytes_of = [&](std::size_t i) {
      return element_count(loop.body.inputs[i].shape) * size_of(loop.body.inputs[i].dtype);
    };
    std::ranges::stable_sort(constants, {}, bytes_of);
    const std::size_t count = frame.strides.size() - most_loop_places + 1;
    is_enough = count <= constants.size();
    if (!is_enough) return;
    for (const std::size_t i : std::span(constants).first(count)) {
      offsets.emplace_back(i, size_bytes);
      size_bytes += round_up(bytes_of(i), alignment);
    }
    is_enough = size_bytes <= mebibyte;
  }

  std::vector<std::pair<std::size_t, std::int64_t>> offsets;  ///< With their inputs.
  std::size_t size_bytes = 0;
  bool is_enough = true;
};

/// The fastest comes first.
std::vector<Choice> choices_for(const Loop& loop, Frame frame, const Packing& packing,
                                const DeviceInfo& device) {
  if (!packing.is_enough) return {};
  for (const auto& [input, offset] : packing.offsets)
    frame.strides[input] = contiguous_strides(loop.body.inputs[input].shape);
  const std::vector<RowAxis> axes = best_row_axes(loop, frame);
  std::vector<Choice> choices;
  double as_launches = 0;
  for (unsigned set = 0; set < 1U << axes.size(); ++set) {
    std::vector<const RowAxis*> chosen;
    for (std::size_t i = 0; i < axes.size(); ++i) {
      if (has_axis(set, i)) chosen.push_back(&axes[i]);
    }
    std::optional<LoopProgram> program = lower_loop(loop, frame, chosen);
    if (!program) continue;
    for (const auto& [input, offset] : packing.offsets)
      program->places[input].packed_offset = offset;
    if (as_launches == 0) as_launches = cycles_as_launches(*program, device);
    const std::optional<LoopTeam> team = choose_team(*program, device);
    if (team && team->cycles < as_launches) choices.push_back({std::move(*program), *team});
  }
  std::ranges::sort(choices, {}, [](const Choice& choice) { return choice.team.cycles; });
  return choices;
}

void encode_scan(RoutineEncoder& encoder, const LoopKernel& kernel, const Loop& loop,
                 const Frame& whole, std::int64_t most_turns) {
  // The first launch takes the turns that are left over.
  const std::int64_t count = (loop.subgraph.length - 1) / most_turns;
  const std::int64_t first_turns = loop.subgraph.length - count * most_turns;
  Frame first = loop.turn_frame(whole, 0);
  if (count == 0) return kernel.encode(encoder, first.args(), first_turns);
  Frame rest = loop.turn_frame(whole, first_turns);
  std::vector<Cursor> cursors = moving_cursors(loop.turn_bytes(whole));
  for (Cursor& cursor : cursors) cursor.stride_bytes *= most_turns;
  for (std::size_t i = 0; i < loop.subgraph.state_count; ++i) {
    alternate(encoder, loop, i, count, rest, cursors);
    first.places[first.input_count + i] = rest.places[i];
  }
  kernel.encode(encoder, first.args(), first_turns);
  RoutineEncoder routine(&encoder);
  kernel.encode(routine, rest.within(routine, cursors).args(), most_turns);
  encode_turns(encoder, {routine.finish()}, count, std::move(cursors), TurnLength::Long,
               turn_args(loop, rest));
}

void encode_while_loop(RoutineEncoder& encoder, const LoopKernel& kernel, const Loop& loop,
                       const Frame& whole, std::int64_t most_turns) {
  Frame frame = whole;
  kernel.encode(encoder, frame.args(), most_turns);
  const std::size_t state_count = loop.subgraph.state_count;
  std::copy_n(frame.results().begin(), state_count, frame.places.begin());
  RoutineEncoder routine(&encoder);
  Frame inner = frame.within(routine);
  for (std::size_t i = 0; i < state_count; ++i) {
    inner.places[i] = routine.reserve(loop.state_bytes(i));
    routine.copy(inner.results()[i], inner.places[i], loop.state_bytes(i));
  }
  kernel.encode(routine, inner.args(), most_turns);
  encode_while(encoder, routine.finish(), loop.state_bytes(0), TurnLength::Long,
               turn_args(loop, frame));
}

}  // namespace

bool gains_on_gpu(const Loop& loop, const Frame& frame) {
  return !choices_for(loop, frame, {loop, frame}, Device::get(loop.subgraph.device).info()).empty();
}

void encode_gpu_loop(RoutineEncoder& encoder, const Loop& loop, Frame frame) {
  const Device& device = encoder.device();
  const Packing packing(loop, frame);
  for (const auto& [program, team] : choices_for(loop, frame, packing, device.info())) {
    const std::optional<LoopKernel> kernel = LoopKernel::build(device, program, team.width);
    if (!kernel) continue;
    if (debug_enabled()) {
      debug_log(fmt::format("{} runs as one kernel, with {} threads for each of {} rows",
                            loop.subgraph.name(), team.width, element_count(program.rows)));
    }
    const Location packed = encoder.reserve(packing.size_bytes);
    for (const auto& [input, offset] : packing.offsets) {
      encode_dense_copy(encoder, loop.body.inputs[input], frame.places[input], frame.strides[input],
                        packed + offset);
      frame.places[input] = packed + offset;
    }
    const auto most_turns = static_cast<std::int64_t>(cycles_in_a_launch / (team.cycles + 100)) + 1;
    return (program.is_while ? encode_while_loop : encode_scan)(encoder, *kernel, loop, frame,
                                                                most_turns);
  }
  encode_planned_turns(encoder, loop, frame);
}

}  // namespace ferrule::detail
