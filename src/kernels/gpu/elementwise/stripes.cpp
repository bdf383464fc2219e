#include "kernels/gpu/elementwise/stripes.h"

#include <algorithm>

#include "base/sizes.h"

namespace ferrule::detail {

namespace {

// Measured on an H200.
constexpr std::int64_t widest_window_bytes = 256;
constexpr std::int64_t stripe_bytes = 4 << 20;
constexpr std::int64_t fewest_stripes = 8;
constexpr std::int64_t most_launches = 512;
/// A multiple of it leaves every operand as aligned as it was.
constexpr std::int64_t row_granule = 16;

}  // namespace

Stripes::Stripes(const ProgramTraits& traits, std::span<const FusedLaunch> whole) {
  const auto bytes = static_cast<std::int64_t>(size_of(traits.operands[traits.first_output].dtype));
  const auto row_bytes = [&](const FusedLaunch& launch) {
    return launch.operands[traits.first_output].strides[0] * bytes;
  };
  const std::int64_t rows = whole[0].shape[0];
  const std::int64_t count =
      std::min(rows * row_bytes(whole[0]) / stripe_bytes, most_launches / std::ssize(whole));
  const auto is_narrow_window = [&](const FusedLaunch& launch) {
    return launch.shape[0] == rows && row_bytes(launch) == row_bytes(whole[0]) &&
           element_count(launch.shape) / rows * bytes <
               std::min(widest_window_bytes, row_bytes(launch));
  };
  if (count < fewest_stripes || !std::ranges::all_of(whole, is_narrow_window)) return;
  const std::int64_t height = round_up(ceil_div(rows, count), row_granule);
  for (std::int64_t first = 0; first < rows; first += height) {
    for (const FusedLaunch& launch : whole)
      add(traits, launch, first, std::min(height, rows - first));
  }
}

void Stripes::add(const ProgramTraits& traits, const FusedLaunch& whole, std::int64_t first_row,
                  std::int64_t rows) {
  std::vector<FusedOperand>& operands =
      operands_.emplace_back(whole.operands.begin(), whole.operands.end());
  for (const Instruction& instruction : traits.operands) {
    FusedOperand& operand = operands[instruction.slot];
    const std::int64_t distance = first_row * operand.strides[0];
    if (instruction.opcode == Opcode::Index) {
      operand.first_index += distance;
    } else {
      operand.data = operand.data + distance * size_of(instruction.dtype);
    }
  }
  FusedLaunch& launch = launches_.emplace_back(whole);
  launch.shape[0] = rows;
  launch.operands = operands;
}

}  // namespace ferrule::detail
