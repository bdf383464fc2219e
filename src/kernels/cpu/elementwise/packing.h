// Packing: a small operand that is read many times, and does not run along the tiles' columns, is
// copied once into a layout that does. The points in the distances between all pairs are such.
#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "kernels/cpu/elementwise/job.h"

namespace ferrule::detail::cpu {

/// A bit for each operand that should be packed along the axis.
std::uint32_t choose_packed(const CompiledProgram& program, const FusedLaunch& launch, int axis);
/// Turns an operand's strides into those of its copy, and gives the number of its elements.
std::int64_t pack_strides(std::span<const std::int64_t> shape, std::int64_t* strides, int axis);

/// A job that reads copies of the operands that its tiling names.
class PackedJob {
 public:
  static constexpr std::size_t room_bytes = 128 * kibibyte;

  explicit PackedJob(const FusedJob& given);
  [[nodiscard]] const FusedJob& job() const { return job_; }

 private:
  FusedJob job_;
  std::array<std::array<std::int64_t, max_domain_rank>, max_program_operands> strides_;
  alignas(line_bytes) std::array<std::byte, room_bytes> copies_;
};

}  // namespace ferrule::detail::cpu
