#include "kernels/cpu/quantized/dense_block.h"

#include <algorithm>
#include <functional>

namespace ferrule::detail::cpu {
namespace {

/// The depth may be a whole vocabulary, of which a thread must not hold 64 columns.
constexpr std::int64_t deepest_piece = 4096;

/// Where things are in the room, in bytes. It starts with what reading quantized rows needs.
struct RoomLayout {
  RoomLayout(const QuantizedMatmulShape& shape, std::int64_t rows) {
    const bool is_quantized = shape.format.has_scales();
    const std::int64_t tile_bytes = rows * block_columns * 4;
    piece_at = sums_at = totals_at = end = is_quantized ? row_room_floats(shape) * 4 : 0;
    if (rows <= most_direct_rows) return;
    const auto size = static_cast<std::int64_t>(size_of(shape.dtype));
    sums_at += is_quantized ? block_columns * std::min(shape.k, deepest_piece) * size : 0;
    totals_at = sums_at + (is_half(shape.dtype) ? tile_bytes : 0);
    end = totals_at + (is_quantized && shape.k > deepest_piece ? 2 * tile_bytes : 0);
  }

  std::int64_t piece_at;
  std::int64_t sums_at;
  std::int64_t totals_at;  ///< Of the pieces so far, and then the product of the next.
  std::int64_t end;
};

class DenseProduct {
 public:
  DenseProduct(const QuantizedMatmulShape& shape, const DenseBlock& block, std::byte* room)
      : shape_(shape),
        dense_(block),
        room_(room),
        layout_(shape, block.rows),
        size_(static_cast<std::int64_t>(size_of(shape.dtype))),
        matmul_{.dtype = shape.dtype,
                .m = block.rows,
                .n = block.columns,
                .k = shape.k,
                .a = {block.x_stride, 1},
                .b = strides_of(shape.row_length()),
                .out = {block.out.stride, 1},
                .block_n = block_columns},
        block_{block.x, block.weights.codes,   block.out.data, block.rows, block.columns,
               shape.k, room + layout_.sums_at} {}

  void run() {
    const bool is_quantized = shape_.format.has_scales();
    if (!is_quantized && shape_.across_groups) block_.b += dense_.first_column * size_;
    if (dense_.rows <= most_direct_rows)
      return shape_.across_groups ? add_up_rows() : gemv_by_dots(matmul_, block_);
    if (!is_quantized) return gemm(matmul_, block_);
    shape_.k <= deepest_piece ? multiply_piece(0, shape_.k, matmul_, block_) : multiply_in_pieces();
  }

 private:
  [[nodiscard]] TileStrides strides_of(std::int64_t row_length) const {
    return shape_.across_groups ? TileStrides{row_length, 1} : TileStrides{1, row_length};
  }
  [[nodiscard]] float* row_room() const { return reinterpret_cast<float*>(room_); }

  void add_up_rows() {
    matmul_.block_n = round_up(dense_.columns, 16);
    block_.sums = thread_workspace();
    if (shape_.format.has_scales()) {
      gemv_across(shape_, matmul_, block_, dense_.weights, dense_.first_column, row_room());
    } else {
      gemv_by_rows(matmul_, block_);
    }
    add_up_sums(matmul_, block_, 1);
  }

  void multiply_piece(std::int64_t first, std::int64_t depth, Matmul matmul,
                      MatmulBlock block) const {
    std::byte* const piece = room_ + layout_.piece_at;
    if (shape_.across_groups) {
      dequantize_columns(shape_, dense_.weights.part(shape_, first, depth), dense_.first_column,
                         dense_.columns, piece, row_room());
    } else {
      dequantize_columns(shape_, dense_.weights, first, depth, piece, row_room());
    }
    matmul.k = block.k = depth;
    matmul.b = strides_of(shape_.across_groups ? dense_.columns : depth);
    block.a += first * size_;
    block.b = piece;
    gemm(matmul, block);
  }

  void multiply_in_pieces() {
    const std::int64_t count = dense_.rows * block_columns;
    auto* const totals = reinterpret_cast<float*>(room_ + layout_.totals_at);
    std::fill_n(totals, 2 * count, 0.0F);
    Matmul matmul = matmul_;
    matmul.out = {block_columns, 1};
    matmul.keeps_float32 = is_half(shape_.dtype);
    MatmulBlock block = block_;
    block.out = reinterpret_cast<std::byte*>(totals + count);
    const std::int64_t step = equal_piece(shape_.k, deepest_piece, 128);
    for (std::int64_t first = 0; first < shape_.k; first += step) {
      multiply_piece(first, std::min(step, shape_.k - first), matmul, block);
      std::transform(totals, totals + count, totals + count, totals, std::plus());
    }
    block_.sums = reinterpret_cast<std::byte*>(totals);
    add_up_sums(matmul_, block_, 1);
  }

  const QuantizedMatmulShape& shape_;
  const DenseBlock& dense_;
  std::byte* room_;
  RoomLayout layout_;
  std::int64_t size_;
  Matmul matmul_;
  MatmulBlock block_;
};

}  // namespace

std::int64_t dense_room_bytes(const QuantizedMatmulShape& shape, std::int64_t rows) {
  return RoomLayout(shape, rows).end;
}

void multiply_dense(const QuantizedMatmulShape& shape, const DenseBlock& block, std::byte* room) {
  DenseProduct(shape, block, room).run();
}

}  // namespace ferrule::detail::cpu
