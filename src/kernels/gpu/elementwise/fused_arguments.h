// The arguments of a fused program's kernel.
#pragma once

#include "kernels/gpu/codegen/parameters.device.h"
#include "kernels/gpu/elementwise/fused_layout.h"

namespace ferrule::detail {

using ArgumentList = SmallVector<Arg, max_arguments>;

/// How the lane axis is cut: see Note [Chunks]. As it is made, each point is a chunk of one lane.
struct Chunks {
  int axis = -1;
  std::int64_t count = 0;
  std::int64_t chunk_step = 1;  ///< In elements.
  shader::Chunking chunking = {0, 0, 1, 1, 1};
};

/// They are the buffers in the order of their slots, each followed by that of its faults if it
/// reports them, and then the `Parameters` that program_writer.cpp declares.
class FusedArguments {
 public:
  /// Appends the buffers.
  FusedArguments(const ProgramTraits& traits, const FusedLaunch& launch, const FusedLayout& layout,
                 ParameterBlock& parameters, ArgumentList& args);

  /// Whether chunks of so many lanes along that axis can move as vectors.
  [[nodiscard]] bool is_aligned(int lane_axis, int lanes) const;
  [[nodiscard]] Chunks cut(int axis, int lanes, bool into_vectors) const;
  [[nodiscard]] Chunks cut(int axis, int lanes) const {
    return cut(axis, lanes, is_aligned(axis, lanes));
  }
  /// See Note [Peeling].
  [[nodiscard]] Chunks peel(int axis, int lanes) const;
  [[nodiscard]] std::int64_t count_points(const Axes& axes, const Chunks& chunks) const;
  [[nodiscard]] Work work() const;

  void append_parameters(shader::Split split, const Chunks& chunks);
  /// For a grid of `tiles`, whose first two axes are those of the inner walk.
  void append_tile_parameters(shader::Split split, const Shape& tiles);

 private:
  [[nodiscard]] bool is_folded(int axis) const {
    return !layout_.folded.empty() && layout_.folded[0] == axis;
  }
  [[nodiscard]] std::int64_t length(int axis) const;
  [[nodiscard]] std::int64_t size(int axis, const Chunks& chunks) const {
    return axis == chunks.axis ? chunks.count : launch_.shape[axis];
  }
  [[nodiscard]] std::int64_t stride(int slot, int axis) const {
    if (is_folded(axis) && variant_.access[slot] == OperandAccess::Strided) return 0;
    return launch_.operands[slot].strides[axis];
  }
  [[nodiscard]] WalkType walk_type(int capacity) const {
    return {variant_.width, static_cast<int>(launch_.operands.size()), capacity};
  }

  void append_head(shader::Split split, const Chunks& chunks);
  void append_walk(const Axes& axes, int capacity, const Chunks& chunks);
  void append_lane_strides(int axis, std::int64_t step);
  void append_fold();

  const ProgramTraits& traits_;
  const FusedLaunch& launch_;
  const FusedLayout& layout_;
  const FusedVariant& variant_;
  ParameterBlock& parameters_;
};

}  // namespace ferrule::detail
