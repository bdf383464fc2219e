// GEMM of 16-bit floats by Metal's tensor operations, which the Neural Accelerators run. It
// needs version 4.0 of the language.
#pragma once

#include <MetalPerformancePrimitives/MetalPerformancePrimitives.h>
#include <metal_tensor>

#include "ferrule/gpu/gemm_tiles.h"

namespace ferrule::shader {

/// `lines` runs of `length` elements. Tensors check their edges, and take no pointer to const.
template <typename T>
FERRULE_FUNCTION auto as_tensor(device const T* first, int64 length, int64 lines, int64 stride) {
  using Native = typename Choice<is_same<T, Float16>, half, bfloat>::Type;
  using Extents = metal::dextents<int32, 2>;
  return metal::tensor<device Native, Extents, metal::tensor_inline>(
      reinterpret_cast<device Native*>(const_cast<device T*>(first)),
      Extents(int32(length), int32(lines)), metal::array<int32, 2>{1, int32(stride)});
}

/// An operand is transposed if its columns are contiguous. Every offset in a matrix fits 32 bits.
template <bool TransposedA, bool TransposedB, typename T, typename Launch, typename Out>
FERRULE_FUNCTION void gemm_nax(Context context, threadgroup NothingShared&, device const T* a,
                               device const T* b, device Out* out, constant Launch& launch) {
  using namespace mpp::tensor_ops;
  constant GemmParameters& sizes = launch.sizes;
  Offsets<int64, Launch::operands> at = {};
  launch.tiles.move(at, context.group_index().x);
  const int top = int(at.of[Launch::first_row]);
  const int left = int(at.of[Launch::first_column]);
  a += at.of[Launch::a];
  b += at.of[Launch::b];
  out += at.of[Launch::out];

  auto whole_a = TransposedA ? as_tensor(a, sizes.m, sizes.k, sizes.a_column_stride)
                             : as_tensor(a, sizes.k, sizes.m, sizes.a_row_stride);
  auto whole_b = TransposedB ? as_tensor(b, sizes.k, sizes.n, sizes.b_column_stride)
                             : as_tensor(b, sizes.n, sizes.k, sizes.b_row_stride);
  auto rows = whole_a.slice(TransposedA ? top : 0, TransposedA ? 0 : top);
  auto columns = whole_b.slice(TransposedB ? 0 : left, TransposedB ? left : 0);

  constexpr auto descriptor =
      matmul2d_descriptor(gemm_side, gemm_side, static_cast<int>(metal::dynamic_extent),
                          TransposedA, TransposedB, false);
  matmul2d<descriptor, metal::execution_simdgroups<gemm_threads / 32>> product;
  auto sums =
      product
          .template get_destination_cooperative_tensor<decltype(rows), decltype(columns), float>();
#pragma unroll
  for (uint16 i = 0; i < sums.get_capacity(); ++i) {
    if (sums.is_valid_element(i)) sums[i] = 0;
  }
  product.run(rows, columns, sums);
#pragma unroll
  for (uint16 i = 0; i < sums.get_capacity(); ++i) {
    if (!sums.is_valid_element(i)) continue;
    const auto place = sums.get_multidimensional_index(i);
    const int column = place[0];
    const int row = place[1];
    if (top + row < sizes.m && left + column < sizes.n)
      out[row * sizes.n + column] = narrow<Out>(float(sums[i]));
  }
}

}  // namespace ferrule::shader
