#include "kernels/cpu/quantized/quantized_rows.h"

#include "kernels/cpu/simd/targets.h"
#include "kernels/cpu/support.h"

#define HWY_TARGET_INCLUDE "kernels/cpu/quantized/quantized_rows.cpp"
#include <hwy/foreach_target.h>

#include "kernels/cpu/gemm/gemv-inl.h"
#include "kernels/cpu/quantized/scales-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::detail::cpu::HWY_NAMESPACE {
namespace {

constexpr std::int64_t width = lanes<float>;
/// No load goes further than this past the codes that it wants.
constexpr std::int64_t overreach_bytes = 64;
constexpr std::int64_t prefetch_bytes = 1024;

enum class Reading : std::uint8_t { Bits, Bytes, E2m1, E4m3 };

/// Gives the vectors of 16 codes, which fill whole bytes, in their order.
template <Reading Kind>
class Decoder {
 public:
  static constexpr int vectors = 16 / width;

  explicit Decoder(int bits) : mask_(splat((1U << bits) - 1)) {
    for (int v = 0; v < vectors; ++v) {
      const Words place =
          hn::Mul(hn::Iota(word_tag, v * width), splat(static_cast<std::uint32_t>(bits)));
      // Each lane takes the byte that its code starts in, and the next.
      picks_[v] = hn::Add(hn::Mul(hn::ShiftRight<3>(place), splat(0x101U)), splat(0x100U));
      shifts_[v] = hn::And(place, splat(7U));
    }
  }

  HWY_INLINE Floats operator()(const std::byte* sixteen, int v) const {
    if constexpr (Kind == Reading::Bytes) {
      return to_floats(widened_bytes(sixteen + v * width));
    } else if constexpr (Kind == Reading::E4m3) {
      return small_floats<4, 3>(widened_bytes(sixteen + v * width));
    } else {
      const auto bytes =
          hn::LoadDup128(Tag<std::uint8_t>(), reinterpret_cast<const std::uint8_t*>(sixteen));
      const Words codes =
          hn::Shr(hn::TableLookupBytes(hn::BitCast(word_tag, bytes), picks_[v]), shifts_[v]);
      return Kind == Reading::E2m1 ? small_floats<2, 1>(codes) : to_floats(hn::And(codes, mask_));
    }
  }

 private:
  Words mask_;
  Words picks_[vectors];
  Words shifts_[vectors];
};

template <typename Visit>
HWY_INLINE void visit_decoder(QuantizedFormat format, const Visit& visit) {
  if (format.coding == Coding::Mxfp8) return visit(Decoder<Reading::E4m3>(8));
  if (format.coding != Coding::Affine) return visit(Decoder<Reading::E2m1>(4));
  if (format.bits == 8) return visit(Decoder<Reading::Bytes>(8));
  visit(Decoder<Reading::Bits>(format.bits));
}

/// Note [Nibbles in place]
/// For affine codes of 4 bits a lane takes a whole word, and masks its codes out one by one without
/// shifting them. The row of x is reordered to match, and divided by the codes' powers of 16.
bool reads_nibbles(const QuantizedMatmulShape& shape) {
  return shape.format.has_biases() && shape.format.bits == 4;
}

/// One row at a time, with its scales as floats.
template <typename T>
class RowReader {
 public:
  RowReader(const QuantizedMatmulShape& shape, const QuantizedRows& rows, float* room)
      : format_(shape.format),
        groups_(shape.groups()),
        row_bytes_(shape.row_bytes()),
        rows_(rows),
        room_(room) {}

  [[nodiscard]] HWY_INLINE const std::byte* codes(std::int64_t row) const {
    const std::byte* first = rows_.codes + row * row_bytes_;
    if (HWY_LIKELY(rows_.end - first >= row_bytes_ + overreach_bytes)) return first;
    return static_cast<const std::byte*>(
        std::memcpy(room_ + round_up(groups_, 16) + 16, first, row_bytes_));
  }

  /// Only those of the groups from `first` to `end` are there.
  [[nodiscard]] HWY_INLINE const float* scales(std::int64_t row, std::int64_t first,
                                               std::int64_t end) const {
    // With rows of whole vectors after it, a load may run on into them.
    const std::int64_t readable = (rows_.count - row) * groups_;
    for (std::int64_t g = first; g < end; g += width) {
      if (format_.has_biases()) {
        store(
            load_up_to(reinterpret_cast<const T*>(rows_.scales) + row * groups_ + g, readable - g),
            room_ + g);
        continue;
      }
      const Words codes = widened_bytes(rows_.scales + row * groups_ + g, readable - g);
      store(byte_scales(format_.coding, codes), room_ + g);
    }
    return room_;
  }

  HWY_INLINE void prefetch_groups(std::int64_t row, std::int64_t first, std::int64_t end) const {
    const std::int64_t group_bytes = format_.group_size * format_.bits / 8;
    for (std::int64_t at = first * group_bytes; at < end * group_bytes; at += line_bytes)
      prefetch<2>(rows_.codes, row * row_bytes_ + at);
    const std::int64_t at = (row * groups_ + first) * (format_.has_biases() ? sizeof(T) : 1);
    prefetch<2>(rows_.scales, at);
    if (format_.has_biases()) prefetch<2>(rows_.biases, at);
  }

  [[nodiscard]] const T* biases(std::int64_t row) const {
    return reinterpret_cast<const T*>(rows_.biases) + row * groups_;
  }

  /// The lanes add up to the biases times the groups' sums.
  [[nodiscard]] HWY_INLINE Floats bias_terms(std::int64_t row, const float* sums) const {
    Floats total = splat(0.0F);
    const std::int64_t readable = (rows_.count - row) * groups_;
    for (std::int64_t g = 0; format_.has_biases() && g < groups_; g += width) {
      const Floats own = hn::IfThenElseZero(hn::FirstN(float_tag, std::min(width, groups_ - g)),
                                            load_up_to(biases(row) + g, readable - g));
      total = hn::MulAdd(own, load(sums + g), total);
    }
    return total;
  }

 private:
  QuantizedFormat format_;
  std::int64_t groups_;
  std::int64_t row_bytes_;
  const QuantizedRows& rows_;
  float* room_;
};

template <int Count, typename Decode>
HWY_INLINE void add_codes(const Decode& decode, const QuantizedMatmulShape& shape,
                          const std::byte* codes, const float* scales, Rows<const float> x,
                          Floats (&totals)[Count]) {
  const std::int64_t step = 2 * shape.format.bits;
  const std::int64_t group_size = shape.format.group_size;
  for (std::int64_t at = 0; at < shape.k; ++scales) {
    prefetch(codes, prefetch_bytes);
    Floats sums[Count][Decode::vectors];
    FERRULE_UNROLL
    for (int i = 0; i < Count * Decode::vectors; ++i) sums[i % Count][i / Count] = splat(0.0F);
    for (const std::int64_t end = at + group_size; at < end; at += 16, codes += step) {
      FERRULE_UNROLL
      for (int v = 0; v < Decode::vectors; ++v) {
        const Floats weights = decode(codes, v);
        FERRULE_UNROLL
        for (int i = 0; i < Count; ++i)
          sums[i][v] = hn::MulAdd(weights, load(x[i] + at + v * width), sums[i][v]);
      }
    }
    FERRULE_UNROLL
    for (int i = 0; i < Count; ++i) {
      FERRULE_UNROLL
      for (int v = 1; v < Decode::vectors; ++v) sums[i][0] = hn::Add(sums[i][0], sums[i][v]);
      totals[i] = hn::MulAdd(sums[i][0], splat(*scales), totals[i]);
    }
  }
}

/// See Note [Nibbles in place].
struct Nibbles {};

template <int Count>
HWY_INLINE void add_codes(Nibbles /*tag*/, const QuantizedMatmulShape& shape,
                          const std::byte* codes, const float* scales, Rows<const float> x,
                          Floats (&totals)[Count]) {
  const int group_shift = std::countr_zero(static_cast<unsigned>(shape.format.group_size));
  const bool has_one_scale = shape.format.group_size >= 8 * width;
  const auto lane_groups =
      hn::IndicesFromVec(float_tag, hn::ShiftRightSame(hn::Iota(int_tag, 0), group_shift - 3));
  for (std::int64_t at = 0; at < shape.k; at += 8 * width, codes += 4 * width) {
    prefetch(codes, prefetch_bytes);
    const Words words = hn::BitCast(
        word_tag, hn::LoadU(Tag<std::uint8_t>(), reinterpret_cast<const std::uint8_t*>(codes)));
    Floats sums[Count][2];
    FERRULE_UNROLL
    for (int j = 0; j < 8; ++j) {
      const Floats weights =
          to_floats(j == 7 ? hn::ShiftRight<28>(words) : hn::And(words, splat(0xfU << 4 * j)));
      FERRULE_UNROLL
      for (int i = 0; i < Count; ++i) {
        const Floats values = load(x[i] + at + j * width);
        sums[i][j % 2] =
            j < 2 ? hn::Mul(weights, values) : hn::MulAdd(weights, values, sums[i][j % 2]);
      }
    }
    const float* first = scales + (at >> group_shift);
    const Floats scale =
        has_one_scale
            ? splat(*first)
            : hn::IfThenElseZero(hn::FirstN(float_tag, std::min(width, (shape.k - at) / 8)),
                                 hn::TableLookupLanes(load(first), lane_groups));
    FERRULE_UNROLL
    for (int i = 0; i < Count; ++i)
      totals[i] = hn::MulAdd(hn::Add(sums[i][0], sums[i][1]), scale, totals[i]);
  }
}

template <int Count, typename T, typename Decode>
HWY_NOINLINE void multiply(const Decode& decode, const QuantizedMatmulShape& shape,
                           Rows<const float> x, const QuantizedRows& rows, Rows<T> out,
                           float* room) {
  const RowReader<T> reader(shape, rows, room);
  const std::int64_t sums_at = round_up(shape.k, 128);
  const std::int64_t groups = shape.groups();
  for (std::int64_t row = 0; row < rows.count; ++row) {
    Floats totals[Count];
    FERRULE_UNROLL
    for (int i = 0; i < Count; ++i) totals[i] = reader.bias_terms(row, x[i] + sums_at);
    add_codes<Count>(decode, shape, reader.codes(row), reader.scales(row, 0, groups), x, totals);
    FERRULE_UNROLL
    for (int i = 0; i < Count; ++i) out[i][row] = T(sum_of(totals[i]));
  }
}

struct Block {
  std::int64_t first_row;
  std::int64_t end_row;
  std::int64_t first;
  std::int64_t count;
};

template <typename T, typename Out, typename Decode>
void dequantize(const Decode& decode, const QuantizedMatmulShape& shape, const RowReader<T>& reader,
                Block block, Out* out) {
  constexpr std::int64_t rows_ahead = 16;
  const auto [first_row, end_row, first, count] = block;
  const QuantizedFormat format = shape.format;
  const std::int64_t first_group = first / format.group_size;
  const std::int64_t end_group = ceil_div(first + count, format.group_size);
  for (std::int64_t row = first_row; row < end_row; ++row) {
    if (count < shape.row_length())
      reader.prefetch_groups(row + rows_ahead, first_group, end_group);
    const std::byte* codes = reader.codes(row) + first * format.bits / 8;
    const float* scales = reader.scales(row, first_group, end_group);
    for (std::int64_t g = first_group, at = first; g < end_group; ++g) {
      const Floats scale = splat(scales[g]);
      const Floats bias =
          splat(format.has_biases() ? static_cast<float>(reader.biases(row)[g]) : 0.0F);
      const std::int64_t end = std::min((g + 1) * format.group_size, first + count);
      for (; at < end; at += 16, codes += 2 * format.bits, out += 16) {
        FERRULE_UNROLL
        for (int v = 0; v < Decode::vectors; ++v)
          store(hn::MulAdd(decode(codes, v), scale, bias), out + v * width);
      }
    }
  }
}

template <typename T>
void prepare(const QuantizedMatmulShape& shape, const T* x, float* prepared) {
  std::fill(prepared + shape.k, prepared + prepared_floats(shape), 0.0F);
  convert_run(x, prepared, shape.k);
  if (!shape.format.has_biases()) return;
  float* sums = prepared + round_up(shape.k, 128);
  for (std::int64_t at = 0; at < shape.k; ++sums) {
    Floats sum = splat(0.0F);
    for (const std::int64_t end = at + shape.format.group_size; at < end; at += width)
      sum = hn::Add(sum, load(prepared + at));
    *sums = sum_of(sum);
  }
  for (std::int64_t at = 0; reads_nibbles(shape) && at < shape.k; at += 8 * width) {
    // Three rounds of taking the even and the odd lanes put every eighth element together.
    Floats v[8];
    FERRULE_UNROLL
    for (int j = 0; j < 8; ++j) v[j] = load(prepared + at + j * width);
    transpose(v);
    FERRULE_UNROLL
    for (int j = 0; j < 8; ++j)
      store(hn::Mul(v[j], splat(1.0F / static_cast<float>(1U << 4 * (j % 7)))),
            prepared + at + j * width);
  }
}

}  // namespace

void prepare_row(const QuantizedMatmulShape& shape, const std::byte* x, float* prepared) {
  visit_float(shape.dtype, [&]<typename T>(std::type_identity<T>) {
    prepare(shape, reinterpret_cast<const T*>(x), prepared);
  });
}

void multiply_rows(const QuantizedMatmulShape& shape, const float* prepared, std::int64_t count,
                   const QuantizedRows& rows, ResultRows out, float* room) {
  visit_float(shape.dtype, [&]<typename T>(std::type_identity<T>) HWY_ATTR {
    const auto with = [&](const auto& decode) HWY_ATTR {
      const Rows<const float> x{prepared, prepared_floats(shape)};
      const Rows<T> results{reinterpret_cast<T*>(out.data), out.stride};
      if (count == most_prepared_rows)
        return multiply<most_prepared_rows>(decode, shape, x, rows, results, room);
      for (std::int64_t i = 0; i < count; ++i)
        multiply<1>(decode, shape, x.from(i), rows, results.from(i), room);
    };
    reads_nibbles(shape) ? with(Nibbles{}) : visit_decoder(shape.format, with);
  });
}

void dequantize_columns(const QuantizedMatmulShape& shape, const QuantizedRows& rows,
                        std::int64_t first, std::int64_t count, std::byte* out, float* room) {
  visit_float(shape.dtype, [&]<typename T>(std::type_identity<T>) HWY_ATTR {
    visit_decoder(shape.format, [&](const auto& decode) HWY_ATTR {
      dequantize(decode, shape, RowReader<T>(shape, rows, room), {0, rows.count, first, count},
                 reinterpret_cast<T*>(out));
    });
  });
}

void gemv_across(const QuantizedMatmulShape& shape, const Matmul& matmul, const MatmulBlock& block,
                 const QuantizedRows& rows, std::int64_t first, float* room) {
  constexpr std::int64_t step = 8;
  HWY_ALIGN float weights[step * most_across_columns];
  const Rows<float> sums{reinterpret_cast<float*>(block.sums), matmul.block_n};
  std::fill(sums[0], sums[block.m], 0.0F);
  visit_float(shape.dtype, [&]<typename T>(std::type_identity<T>) HWY_ATTR {
    const RowReader<T> reader(shape, rows, room);
    const Rows<const T> x{reinterpret_cast<const T*>(block.a), matmul.a.row};
    for (std::int64_t row = 0; row < rows.count; row += step) {
      const std::int64_t depth = std::min(step, rows.count - row);
      visit_decoder(shape.format, [&](const auto& decode) HWY_ATTR {
        dequantize(decode, shape, reader, {row, row + depth, first, block.n}, weights);
      });
      add_gemv<false>(x.from(0, row), 1, block.m, Rows<const float>{weights, block.n}, depth,
                      block.n, sums);
    }
  });
}

}  // namespace ferrule::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
FERRULE_DISPATCH(prepare_row);
FERRULE_DISPATCH(multiply_rows);
FERRULE_DISPATCH(dequantize_columns);
FERRULE_DISPATCH(gemv_across);
#endif
