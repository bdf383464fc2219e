// Convolutions with too few filters, or for the input's gradient too few channels, to fill a
// vector.
//
// A task copies an input tile with each channel in a *plane* of its own. A vector then holds
// neighbouring pixels, and a tap is an offset in the plane.
#pragma once

#include "kernels/cpu/conv/im2col.h"

namespace ferrule::detail::cpu {

struct PlanarPlan {
  explicit PlanarPlan(const ConvolutionShape& shape);

  [[nodiscard]] bool is_suited() const { return channels_at_once > 0; }
  /// Of all groups together.
  [[nodiscard]] std::int64_t channels() const { return whole.shape.groups * whole.channels(); }
  [[nodiscard]] std::int64_t columns() const { return whole.shape.groups * whole.columns(); }
  /// The weights' gradient is a sum over so many parts of the pixels. It depends on sizes alone.
  [[nodiscard]] std::int64_t parts() const { return std::min<std::int64_t>(pixels.count(), 32); }

  Im2colPlan whole;
  Grid pixels{};
  std::int64_t plane_size = 0;
  std::int64_t channels_at_once = 0;
};

struct PlanarTask {
  const PlanarPlan& plan;
  const std::byte* first;
  const std::byte* second;
  std::byte* out;
};

/// For the forward pass and the input's gradient. There is a task for each phase and box of pixels.
extern Dispatched<void(const PlanarTask& task, std::int64_t index)> convolve_planes;
/// Writes one part's share of the weights' gradient.
extern Dispatched<void(const PlanarTask& task, std::int64_t part)> correlate_planes;

}  // namespace ferrule::detail::cpu
