// A fused program's launch.
#pragma once

#include <cstdint>
#include <span>

#include "ferrule/shape.h"
#include "kernels/encoder.h"
#include "kernels/program.h"

namespace ferrule::detail {

/// An axis of a table that an index moves along. A negative index counts from its end.
struct IndexedAxis {
  std::int64_t size = 0;
  std::int64_t stride = 0;
};

struct FusedOperand {
  Location data;  ///< No buffer for an Index operand.
  Strides strides;
  std::int64_t first_index = 0;  ///< What an Index operand gives at (0, ..., 0).
  /// For a Gather or a Scatter, one for each index. The element is the one that `strides` lead to,
  /// moved by each index times its axis's stride.
  std::span<const IndexedAxis> indexed_axes = {};
  /// With `OutOfBounds::Raise`, and unless it has no buffer: as `IndexedLaunch::faults`.
  Location faults = {};
};

/// See Note [Domains and levels]. Neighbouring axes are merged wherever all operands allow it.
struct FusedLaunch {
  Shape shape;                             ///< At least one kept axis, then the reduced ones.
  int reduced_rank = 0;                    ///< At least 1 if the program has rows, and otherwise 0.
  std::span<const FusedOperand> operands;  ///< Row operands have stride 0 on the reduced axes.
  std::span<const std::uint64_t> scalars;  ///< As `Scalar::bits`.
};

/// A program made ready for one device. It picks, builds and remembers a variant for each class of
/// layouts that it meets.
class FusedKernel {
 public:
  virtual ~FusedKernel() = default;
  virtual void encode(Encoder& encoder, const FusedLaunch& launch) const = 0;
  /// For launches that do not depend on one another, such as the boxes of one domain or the parts
  /// of a concatenation. A GPU gives them as few variants and dispatches as it can.
  virtual void encode_all(Encoder& encoder, std::span<const FusedLaunch> launches) const {
    for (const FusedLaunch& launch : launches) encode(encoder, launch);
  }
};

}  // namespace ferrule::detail
