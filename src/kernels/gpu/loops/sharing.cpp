// Also the choice of a width, by a model of the time that a turn takes.
#include "kernels/gpu/loops/sharing.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "base/sizes.h"

namespace ferrule::detail {
namespace {

using Value = LoopProgram::Value;
using View = LoopProgram::View;

constexpr std::int64_t warp = 32;

// In cycles of an H100, on which these were measured.
constexpr double launch_cycles = 3500;
constexpr double exchange_cycles = 70;
constexpr double grid_exchange_cycles = 2200;
constexpr double cached_load_cycles = 4;
constexpr double schedulers_in_a_unit = 4;
constexpr double threads_in_a_unit = 1024;
/// A compute unit reads so many bytes in a cycle from its own cache, if they fit, or else from the
/// shared one.
constexpr double own_cache_bytes = 160 * kibibyte;
constexpr double own_cache_rate = 96;
constexpr double shared_cache_rate = 24;

// Beyond these, values leave the registers and the kernel takes seconds to compile.
constexpr std::int64_t most_slots = 32;
constexpr double most_instructions = 6000;
constexpr std::int64_t most_serial_terms = 1024;

bool is_contraction(const Value& value) {
  return value.opcode == LoopOp::Reduce || value.opcode == LoopOp::Matmul;
}

std::int64_t words_of(Dtype dtype) { return size_of(dtype) > 4 ? 2 : 1; }

std::int64_t registers_for(int width) {
  return std::min(255, 65536 / (is_grid(width) ? threads_in_grid_group : std::max(width, 256)));
}

/// Instructions for one element.
double cost_of(const Value& value) {
  const auto along = [&] { return static_cast<double>(value.args[0].shape[value.axes[0]]); };
  switch (value.opcode) {
    case LoopOp::Map: break;
    case LoopOp::ArgReduce:
    case LoopOp::Scan: return 4 * along();
    case LoopOp::Gather: return 16;
    case LoopOp::Scatter: return 12.0 * static_cast<double>(element_count(value.args[1].shape));
    case LoopOp::Concatenate:
    case LoopOp::Update: return 2.0 * static_cast<double>(value.args.size());
    default: return 0;
  }
  const MapOp op = value.map_op;
  if (op == MapOp::RandomWord || op == MapOp::Power || op == MapOp::Remainder) return 70;
  if (op >= MapOp::Exp && op <= MapOp::Sigmoid) return 20;
  const bool divides =
      op == MapOp::Divide || op == MapOp::FloorDivide || op == MapOp::Sqrt || op == MapOp::Rsqrt;
  return divides ? 8 : static_cast<double>(words_of(value.dtype));
}

double units_of(const DeviceInfo& device) { return std::max(device.compute_units, 8); }

/// The load of a turn on one member.
struct Load {
  double instructions = 0;
  double latency = 0;
  double exchanges = 0;
  double exchanged_bytes = 0;
  double code = 0;
  double cached_bytes = 0;  ///< Of constants, for the whole team.
  std::int64_t state_registers = 0;
  bool fits = true;
};

void add_contraction(const LoopProgram& program, const Value& value, const Division& division,
                     int width, Load& load) {
  const LoopSum contraction(value);
  const auto terms = static_cast<double>(division.rounds * division.steps);
  double each = 2;
  for (const LoopSum::Factor& factor : contraction.factors) {
    const Value& source = program.values[factor.view->value];
    if (!source.is_in_memory() || division.keeps_constant) continue;
    each += cached_load_cycles;
    load.cached_bytes += static_cast<double>(contraction.results * contraction.terms) *
                         static_cast<double>(size_of(source.dtype));
  }
  const double shuffles = division.rounds * std::log2(division.lanes);
  const auto parts = static_cast<double>(std::min(division.parts, warp));
  load.instructions += terms * each + 2 * shuffles + parts;
  load.latency += terms * (each + 2) + 25 * shuffles + 8 * parts;
  load.exchanges += division.is_shared() ? 1 : 0;
  load.code += division.keeps_constant || width == 1 ? terms : 32;
  load.fits &= width != 1 || terms <= most_serial_terms;
}

Load load_of(const LoopProgram& program, const Sharing& sharing) {
  Load load;
  for (std::size_t i = 0; i < program.values.size(); ++i) {
    const Value& value = program.values[i];
    if (value.is_in_memory() || value.opcode == LoopOp::Scalar) continue;
    const std::int64_t slots = sharing.slots(value.size());
    load.fits &= slots <= most_slots;
    if (value.opcode == LoopOp::State) load.state_registers += slots * words_of(value.dtype);
    if (is_contraction(value))
      add_contraction(program, value, sharing.divisions[i], sharing.width, load);
    if (sharing.is_exchanged[i]) {
      load.instructions += 4.0 * slots;
      load.exchanges += 0.5;
      load.exchanged_bytes += static_cast<double>(value.size() * size_of(value.dtype));
    }
    const double cost = cost_of(value);
    load.instructions += cost * slots;
    load.latency += cost * (2.0 + slots);
    load.code += std::min(cost, 32.0) * slots / 4;
  }
  load.fits &=
      load.code <= most_instructions && 2 * load.state_registers <= registers_for(sharing.width);
  return load;
}

double cycles_in_groups(const Load& load, int width, double teams, double units) {
  const double threads = std::ceil(teams / teams_in_a_group(width) / units) * std::max(width, 64);
  const double rate = load.cached_bytes <= own_cache_bytes ? own_cache_rate : shared_cache_rate;
  const double waiting = width > warp ? 1 + std::log2(width / warp) / 8 : 1;
  const double latency = (load.latency + load.exchanges * exchange_cycles) * waiting;
  return std::max({latency * std::ceil(threads / threads_in_a_unit),
                   load.instructions * threads / warp / schedulers_in_a_unit,
                   load.cached_bytes * threads / std::max<double>(width, warp) / rate});
}

double cycles_in_grid(const Load& load, int width) {
  const double groups = static_cast<double>(width) / threads_in_grid_group;
  return std::ceil(load.exchanges) * grid_exchange_cycles +
         3 * load.exchanged_bytes / groups / shared_cache_rate +
         std::max({load.latency,
                   load.instructions * threads_in_grid_group / warp / schedulers_in_a_unit,
                   load.cached_bytes / groups / shared_cache_rate});
}

}  // namespace

bool Sharing::is_own(const LoopProgram& program, const View& view, std::int64_t count) {
  const std::int64_t size = program.values[view.value].size();
  if (size == 1) return true;
  std::int64_t dense = 1;
  for (std::size_t axis = view.shape.size(); axis-- > 0; dense *= view.shape[axis]) {
    if (view.shape[axis] != 1 && view.strides[axis] != dense) return false;
  }
  return dense == size && size == count;
}

Sharing::Sharing(const LoopProgram& program, int its_width)
    : width(its_width),
      is_exchanged(program.values.size()),
      divisions(program.values.size()),
      spare_registers(std::min<std::int64_t>(registers_for(width), width <= warp ? 128 : 255) -
                      28) {
  for (const Value& state : std::span(program.values).first(program.state_count))
    spare_registers -= 3 * slots(state.size()) * words_of(state.dtype);
  // A count of 0 stands for reading in any order.
  const auto note = [&](const View& view, std::int64_t count) {
    const Value& source = program.values[view.value];
    if (width != 1 && !source.is_in_memory() && source.opcode != LoopOp::Scalar &&
        !is_own(program, view, count))
      is_exchanged[view.value] = true;
  };
  for (std::size_t i = 0; i < program.values.size(); ++i) {
    const Value& value = program.values[i];
    std::int64_t count = 0;
    if (is_contraction(value)) {
      const LoopSum contraction(value);
      divisions[i] = divide(program, contraction);
      if (contraction.results == 1) count = contraction.terms;
    }
    for (std::size_t arg = 0; arg < value.args.size(); ++arg) {
      const bool updates = value.opcode == LoopOp::Update || value.opcode == LoopOp::Scatter;
      const bool is_alike = value.opcode == LoopOp::Map || (updates && arg == 0) ||
                            (value.opcode == LoopOp::Gather && arg != 0);
      note(value.args[arg], is_alike ? value.size() : count);
    }
  }
  for (const View& output : program.outputs) note(output, element_count(output.shape));
}

Division Sharing::divide(const LoopProgram& program, const LoopSum& contraction) {
  const std::int64_t results = contraction.results;
  const std::int64_t terms = contraction.terms;
  const std::int64_t most_lanes = std::min<std::int64_t>(width, warp);
  const auto with_lanes = [&](std::int64_t lanes, std::int64_t most_parts) {
    const std::int64_t parts =
        std::max<std::int64_t>(std::min({width / (results * lanes), most_parts, warp}), 1);
    return Division{lanes, parts, ceil_div(results * parts * lanes, std::int64_t{width}),
                    ceil_div(terms, lanes * parts)};
  };
  const auto size_of_factor = [&](const LoopSum::Factor& factor) {
    return program.values[factor.view->value].size();
  };
  const LoopSum::Factor& largest =
      *std::ranges::max_element(contraction.factors, {}, size_of_factor);
  const Value& source = program.values[largest.view->value];
  // Neighbours should read neighbouring elements, unless they read none.
  Division division = width == 1     ? with_lanes(1, 1)
                      : results == 1 ? Division{most_lanes, width / most_lanes, 1, slots(terms)}
                                     : with_lanes(1, terms / 4);
  const std::int64_t registers = division.rounds * division.steps * words_of(source.dtype);
  if (source.opcode == LoopOp::Constant && registers <= spare_registers) {
    spare_registers -= registers;
    division.keeps_constant = true;
  } else if (width != 1 && results != 1 && (std::abs(largest.inner.back()) == 1 || results < 8)) {
    const auto lanes = static_cast<std::int64_t>(std::bit_floor<std::uint64_t>(
        std::min({std::max({width / results, terms / 4, std::int64_t{1}}), terms, most_lanes})));
    division = with_lanes(lanes, terms / (4 * lanes));
  }
  return division;
}

std::optional<LoopTeam> choose_team(const LoopProgram& program, const DeviceInfo& device) {
  const auto teams = static_cast<double>(element_count(program.rows));
  std::vector<int> widths{1, 4, 8, 16, 32, 64, 128, 256, 512, 1024};
  if (program.rows.empty() && device.backend == Backend::Cuda) {
    for (int groups = device.compute_units; groups > 8; groups /= 4)
      widths.push_back(groups * threads_in_grid_group);
  }
  std::optional<LoopTeam> best;
  for (const int width : widths) {
    // The teams of a warp shuffle together, and so must take the same turns.
    if (program.is_while && width != 1 && width < warp) continue;
    const Load load = load_of(program, Sharing(program, width));
    if (!load.fits) continue;
    const double cycles = is_grid(width) ? cycles_in_grid(load, width)
                                         : cycles_in_groups(load, width, teams, units_of(device));
    if (!best || cycles < best->cycles) best = {width, cycles};
  }
  return best;
}

double cycles_as_launches(const LoopProgram& program, const DeviceInfo& device) {
  const Sharing sharing(program, warp);
  double launches = 1;
  double instructions = 0;
  double constant_bytes = 0;
  for (std::size_t i = 0; i < program.values.size(); ++i) {
    const Value& value = program.values[i];
    const auto size = static_cast<double>(value.size());
    if (value.opcode == LoopOp::Constant) constant_bytes += size * size_of(value.dtype);
    if (value.opcode == LoopOp::Matmul) {
      // Tensor cores take 16-bit floats.
      instructions += size * value.args[0].shape.back() * (is_half(value.dtype) ? 0.15 : 1.5);
    } else if (value.opcode == LoopOp::State || sharing.is_exchanged[i]) {
      instructions += size * 8 * static_cast<double>(size_of(value.dtype));
    }
    instructions += size * std::min(cost_of(value), 70.0);
    launches += value.opcode == LoopOp::Matmul ? 1.5
                : value.opcode > LoopOp::Map   ? 0.75
                : sharing.is_exchanged[i]      ? 0.25
                                               : 0;
  }
  if (program.is_while) launches += 2;
  return launches * launch_cycles + constant_bytes / (units_of(device) * shared_cache_rate) +
         instructions * static_cast<double>(element_count(program.rows)) /
             (units_of(device) * schedulers_in_a_unit * warp);
}

}  // namespace ferrule::detail
