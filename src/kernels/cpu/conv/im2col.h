// How a convolution is cut into GEMMs, by an implicit im2col.
//
// Note [im2col]
// A task takes a box of output pixels, and a box of taps and channels. It copies the *input tile*
// that they meet, with its padding, to where it stays in the cache. There the element under a pixel
// and a tap lies at the sum of an offset for the pixel and one for the tap. So a GEMM reads its
// windows through two lists of offsets, and the im2col matrix is never laid out. The weights'
// gradient is the same GEMM with the two lists exchanged. The input's gradient is a convolution of
// the cotangent for each *phase*: the input's pixels that are alike modulo the stride.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

#include "base/convolution_shape.h"
#include "base/sizes.h"
#include "kernels/cpu/simd/dispatch.h"
#include "kernels/launches/convolution.h"

namespace ferrule::detail::cpu {

/// For pixels, the image and the three axes. For taps, the three axes and the channel.
using Four = std::array<std::int64_t, 4>;
using ConvolutionAxes = std::array<ConvolutionAxis, 3>;

inline std::int64_t volume(const Four& size) { return size[0] * size[1] * size[2] * size[3]; }
inline std::int64_t dot(const Four& a, const Four& b) {
  return a[0] * b[0] + a[1] * b[1] + a[2] * b[2] + a[3] * b[3];
}
/// Of a dense array whose last axis has this step.
inline Four dense_steps(const Four& size, std::int64_t last) {
  return {size[1] * size[2] * size[3] * last, size[2] * size[3] * last, size[3] * last, last};
}

/// Writes `dot(point, steps)` for each point of a box, in order.
template <typename Offset>
void list_offsets(const Four& size, const Four& steps, Offset* to) {
  for (std::int64_t i = 0; i < size[0]; ++i) {
    for (std::int64_t j = 0; j < size[1]; ++j) {
      for (std::int64_t k = 0; k < size[2]; ++k) {
        for (std::int64_t l = 0; l < size[3]; ++l) *to++ = dot({i, j, k, l}, steps);
      }
    }
  }
}

struct Box {
  Four first;
  Four size;
};

/// Boxes of the size `block`, or smaller at the far edges, that cover `size`.
struct Grid {
  Four size;
  Four block;

  [[nodiscard]] std::int64_t count() const;
  [[nodiscard]] Box operator[](std::int64_t index) const;
};

/// No box has more pixels, or more taps times channels.
inline constexpr std::int64_t largest_box = 1056;

/// The layout of one input tile, in the words that are multiplied.
struct InputTile {
  InputTile(const ConvolutionAxes& axes, const Four& pixels, const Four& taps,
            std::int64_t per_word);

  Four size;  ///< In pixels, each of which has `width` words.
  std::int64_t width;
  /// Along an axis where they would share too little, each pixel has a copy of its own window.
  std::array<bool, 3> shares{};
  Four pixel_steps{};
  Four tap_steps{};
};

/// A convolution that reads one array and writes, with steps, into another. All is in elements.
struct Phase {
  ConvolutionAxes axes;
  std::int64_t first_tap = 0;  ///< In the weights.
  Four tap_steps{};
  std::int64_t first_pixel = 0;  ///< In the result.
  Four pixel_steps{};
};

struct Im2colPlan {
  explicit Im2colPlan(const ConvolutionShape& whole);

  [[nodiscard]] bool is_backward() const { return shape.pass == ConvolutionPass::InputGradient; }
  /// Of one group: in the array that input tiles are cut from, and along the panels.
  [[nodiscard]] std::int64_t channels() const { return taps.size[3]; }
  [[nodiscard]] std::int64_t columns() const {
    return (is_backward() ? shape.channels : shape.filters) / shape.groups;
  }
  [[nodiscard]] std::int64_t column_blocks() const { return ceil_div(columns(), block_columns); }
  /// In the weights.
  [[nodiscard]] std::int64_t column_step() const { return is_backward() ? 1 : shape.depth(); }
  [[nodiscard]] std::int64_t first_weight(std::int64_t group, std::int64_t column) const {
    return group * (shape.filters / shape.groups) * shape.depth() + column * column_step();
  }
  [[nodiscard]] std::int64_t phases() const;
  [[nodiscard]] Phase phase(std::int64_t index) const;
  /// For the weights' gradient: how many tasks share each part of the pixels.
  [[nodiscard]] std::int64_t tiles() const {
    return shape.groups * column_blocks() * ceil_div(taps.count(), tap_boxes_per_tile);
  }

  ConvolutionShape shape;
  Grid pixels{};  ///< Both are those of the largest phase.
  Grid taps{};
  std::int64_t block_columns = 0;
  std::int64_t input_tile_bytes = 0;
  std::int64_t sum_bytes = 0;  ///< For one task.
  std::int64_t tap_boxes_per_tile = 1;
  /// The weights' gradient is a sum over so many parts of the pixels. It depends on sizes alone.
  std::int64_t parts = 1;

 private:
  void cut_taps(std::int64_t deepest, std::int64_t most_channels);
  void cut_pixels(const ConvolutionAxes& axes, std::int64_t most);
};

/// The operands of the pass, and a task's own memory.
struct Im2colTask {
  const Im2colPlan& plan;
  const std::byte* first;
  const std::byte* second;
  std::byte* out;
  std::byte* input_tile;
  std::byte* sums;
};

/// For the forward pass and the input's gradient. There is a task for each phase, block of columns,
/// group and box of pixels.
extern Dispatched<void(const Im2colTask& task, std::int64_t index)> convolve_box;
/// For the weights' gradient. It leaves its result in `sums`.
extern Dispatched<void(const Im2colTask& task, std::int64_t tile, std::int64_t part)>
    correlate_part;
/// Stores one of a tile's boxes of taps, if it has so many. `sums` has those of each part in turn,
/// and is overwritten.
extern Dispatched<void(const Im2colTask& task, std::int64_t tile, std::int64_t box)>
    join_correlated_parts;

}  // namespace ferrule::detail::cpu
