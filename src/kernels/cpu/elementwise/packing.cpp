#include "kernels/cpu/elementwise/packing.h"

#include <algorithm>
#include <bit>

#include "kernels/cpu/support.h"

namespace ferrule::detail::cpu {
namespace {

/// The calling thread packs alone, so that must be a small part of the work.
constexpr std::uint64_t fewest_reads = 32;

struct Layout {
  std::byte* data;
  const std::int64_t* strides;
};

/// Copies lines along `axis`, for each place on the other axes from `outer` on.
void copy_lines(std::span<const std::int64_t> shape, int outer, int axis, Layout to, Layout from,
                std::int64_t size) {
  if (outer == std::ssize(shape)) {
    return copy_tile(to.data, {0, 1}, from.data, {0, from.strides[axis]}, {1, shape[axis]}, size);
  }
  const std::int64_t count = outer == axis || from.strides[outer] == 0 ? 1 : shape[outer];
  for (std::int64_t i = 0; i < count; ++i) {
    copy_lines(shape, outer + 1, axis, to, from, size);
    to.data += to.strides[outer] * size;
    from.data += from.strides[outer] * size;
  }
}

}  // namespace

std::uint32_t choose_packed(const CompiledProgram& program, const FusedLaunch& launch, int axis) {
  if (program.scattered >= 0 || launch.shape[axis] < granule) return 0;
  const auto elements = static_cast<std::uint64_t>(element_count(launch.shape));
  std::uint32_t packed = 0;
  std::size_t used_bytes = 0;
  for (std::size_t i = 0; i < launch.operands.size(); ++i) {
    const Strides& strides = launch.operands[i].strides;
    if (program.operands[i].opcode != Opcode::Load || strides[axis] == 0 || strides[axis] == 1)
      continue;
    const std::uint64_t count = distinct_elements(launch.shape, strides);
    const std::size_t bytes = round_up(count * program.operands[i].size, line_bytes);
    if (count > elements / fewest_reads || used_bytes + bytes > PackedJob::room_bytes) continue;
    packed |= 1U << i;
    used_bytes += bytes;
  }
  return packed;
}

std::int64_t pack_strides(std::span<const std::int64_t> shape, std::int64_t* strides, int axis) {
  std::int64_t count = shape[axis];
  for (auto other = static_cast<int>(shape.size()); other-- > 0;) {
    if (other != axis && strides[other] != 0)
      strides[other] = std::exchange(count, count * shape[other]);
  }
  strides[axis] = 1;
  return count;
}

PackedJob::PackedJob(const FusedJob& given) : job_(given) {
  const auto shape = std::span(given.shape).first(given.tiling.rank);
  const int axis = given.tiling.packed_axis;
  std::byte* next = copies_.data();
  for (std::uint32_t rest = given.tiling.packed; rest != 0; rest &= rest - 1) {
    const int slot = std::countr_zero(rest);
    const BoundOperand& operand = given.operands[slot];
    const std::int64_t size = given.program->operands[slot].size;
    std::int64_t* const strides = strides_[slot].data();
    std::copy_n(operand.strides, shape.size(), strides);
    const std::int64_t count = pack_strides(shape, strides, axis);
    copy_lines(shape, 0, axis, {next, strides}, {operand.data, operand.strides}, size);
    job_.operands[slot] = {next, strides, 0, nullptr};
    next += round_up(count * size, line_bytes);
  }
}

}  // namespace ferrule::detail::cpu
