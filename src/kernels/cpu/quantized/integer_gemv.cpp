// One or two rounded rows of x times quantized weights, which are read once and in place.
//
// The weights' rows are four runs of memory, and a *group of rows* has one from each. A lane's
// exact sum is part of one group of codes, and is scaled as a float.
#include <bit>
#include <utility>

#include "kernels/cpu/quantized/integer_matmul.h"
#include "kernels/cpu/simd/targets.h"
#include "kernels/cpu/support.h"

#define HWY_TARGET_INCLUDE "kernels/cpu/quantized/integer_gemv.cpp"
#include <hwy/foreach_target.h>

#include "kernels/cpu/gemm/gemv-inl.h"
#include "kernels/cpu/quantized/quads-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::detail::cpu::HWY_NAMESPACE {
namespace {

/// How far ahead each run is prefetched into the first cache, and into the second. On Zen 4 both
/// together are 1.1 to 1.3 times as fast as neither, and steadier than any way to read one run.
constexpr std::int64_t near_bytes = 384;
constexpr std::int64_t far_bytes = 2048;

/// Copies a rounded row into the order of its use, and gives its end. For each stretch that is the
/// steps and the sums, with zeros past the last group, and then both planes of each vector of
/// quads.
Words* arrange_row(const QuantizedMatmulShape& shape, const std::byte* rounded, Words* to) {
  const RoundedLayout layout(shape);
  const Rows<const std::byte> planes{rounded, layout.plane_bytes};
  const std::int64_t stretch = side * shape.format.group_size;
  const std::int64_t groups = shape.groups();
  for (std::int64_t first = 0, group = 0; first < shape.k; first += stretch, group += side) {
    for (int plane = 0; plane < 2; ++plane) {
      *to++ = hn::IfThenElseZero(hn::FirstN(word_tag, std::min(side, groups - group)),
                                 load_words(planes[plane] + layout.floats_at + 4 * group));
    }
    for (std::int64_t at = first; at < std::min(first + stretch, shape.k);
         at += 8 * side, to += 4) {
      for (int plane = 0; plane < 2; ++plane) {
        Words pair[2] = {load_words(planes[plane] + at),
                         load_words(planes[plane] + at + vector_bytes)};
        if (shape.format.bits == 4) unzip(pair);
        to[plane] = pair[0];
        to[2 + plane] = pair[1];
      }
    }
  }
  return to;
}

/// Each row has a vector to spare after it.
struct GroupOfRows {
  Rows<const std::byte> codes;
  Rows<const std::byte> scales;
  Rows<const std::byte> biases;
};

class RunsOfRows {
 public:
  RunsOfRows(const QuantizedMatmulShape& shape, const QuantizedRows& rows)
      : parts_(shape, rows), length_(ceil_div(rows.count, dot_group)) {}

  [[nodiscard]] std::int64_t length() const { return length_; }

  void prefetch_starts() const {
    for (std::int64_t row = 0; row < dot_group * length_; row += length_) {
      for (const PartRows* part : {&parts_.scales, &parts_.biases, &parts_.codes}) {
        for (int at = 0; at < (part == &parts_.codes ? near_bytes : 2 * line_bytes);
             at += line_bytes)
          prefetch(part->data, row * part->stride + at);
      }
    }
  }

  /// Near the end of an array, its rows are a copy in `spare`.
  [[nodiscard]] HWY_INLINE GroupOfRows group(std::int64_t row, std::byte* spare) const {
    const auto readable = [&](const PartRows& part) FERRULE_INLINE_LAMBDA -> Rows<const std::byte> {
      if (HWY_LIKELY((row + (dot_group - 1) * length_ + 1) * part.stride + vector_bytes <=
                     part.size))
        return {part.data + row * part.stride, length_ * part.stride};
      copy_rows(part, row, spare);
      return {std::exchange(spare, spare + dot_group * part.stride), part.stride};
    };
    return {readable(parts_.codes), readable(parts_.scales), readable(parts_.biases)};
  }

 private:
  HWY_NOINLINE void copy_rows(const PartRows& part, std::int64_t row, std::byte* to) const {
    for (int j = 0; j < dot_group; ++j, to += part.stride) {
      const std::int64_t offset =
          std::min((row + j * length_) * part.stride, part.size - part.stride);
      std::memcpy(to, part.data + offset, part.stride);
    }
  }

  WeightParts parts_;
  std::int64_t length_;
};

template <typename Dot, typename Quads>
class Gemv {
  static constexpr std::int64_t vector_codes = 4 * side * Quads::per_word;

 public:
  HWY_INLINE Gemv(const QuantizedMatmulShape& shape, const Quads& quads, Rows<Words> x,
                  std::int64_t count)
      : quads_(quads),
        lane_groups_(hn::ShiftRightSame(hn::Iota(word_tag, 0) * splat(4U * Quads::per_word),
                                        std::countr_zero<unsigned>(shape.format.group_size))),
        format_(shape.format),
        dtype_(shape.dtype),
        depth_(shape.k),
        groups_(shape.groups()),
        row_bytes_(shape.row_bytes()),
        x_(x),
        count_(count) {}

  HWY_NOINLINE void run(const RunsOfRows& runs, std::int64_t columns, ResultRows out) const {
    // The results of so many groups of rows are rounded together.
    constexpr std::int64_t batch = side / dot_group;
    const std::int64_t length = runs.length();
    HWY_ALIGN float sums[most_gemv_rows][side] = {};
    for (std::int64_t first = 0; first < length; first += batch) {
      const std::int64_t taken = std::min(batch, length - first);
      for (std::int64_t i = 0; i < taken; ++i) {
        const GroupOfRows rows = runs.group(first + i, reinterpret_cast<std::byte*>(x_[count_]));
        for (std::int64_t turn = 0; turn < count_; ++turn)
          multiply(rows, turn, sums[turn] + i * dot_group);
      }
      for (std::int64_t turn = 0; turn < count_; ++turn) {
        std::uint16_t results[side];
        store_results(load(sums[turn]), dtype_, reinterpret_cast<std::byte*>(results), 0, side);
        for (std::int64_t i = 0; i < taken * dot_group; ++i) {
          const std::int64_t column = i % dot_group * length + first + i / dot_group;
          if (column < columns)
            std::memcpy(out.data + 2 * (turn * out.stride + column), results + i, 2);
        }
      }
    }
  }

 private:
  [[nodiscard]] HWY_INLINE Factors factors_at(const GroupOfRows& rows, int row,
                                              std::int64_t group) const {
    constexpr bool has_biases = !std::is_same_v<Quads, E2m1Quads>;
    const std::byte* scales = rows.scales[row] + group * (has_biases ? 2 : 1);
    prefetch(scales, 2 * line_bytes);
    if constexpr (!has_biases) return e2m1_factors(format_.coding, widened_bytes(scales));
    const std::byte* biases = rows.biases[row] + group * 2;
    prefetch(biases, 2 * line_bytes);
    const auto of = [&]<typename T>(std::type_identity<T>) HWY_ATTR FERRULE_INLINE_LAMBDA {
      return affine_factors(format_.bits, load(reinterpret_cast<const T*>(scales)),
                            load(reinterpret_cast<const T*>(biases)));
    };
    return dtype_ == Dtype::Float16 ? of(std::type_identity<Float16>{})
                                    : of(std::type_identity<BFloat16>{});
  }

  /// By one row of x.
  HWY_INLINE void multiply(const GroupOfRows& rows, std::int64_t turn, float* results) const {
    const std::int64_t stretch = side * format_.group_size;
    const int group_shift = std::countr_zero<unsigned>(format_.group_size);
    const Words* x = x_[turn];
    Rows<const std::byte> codes = rows.codes;
    // Two rows of x each prefetch half of a later row.
    std::int64_t ahead = far_bytes + (count_ == 1 ? 0 : (2 + turn) * row_bytes_ / 2);
    const std::int64_t lag = count_ == 1 ? 0 : quads_.bytes / 2;
    Floats totals[dot_group];
    FERRULE_UNROLL
    for (Floats& total : totals) total = splat(0.0F);
    for (std::int64_t first = 0, group = 0; first < depth_; first += stretch, group += side) {
      // What follows a row's last group may be a NaN.
      const auto is_own = hn::FirstN(float_tag, std::min(side, groups_ - group));
      Floats scales[dot_group];
      FERRULE_UNROLL
      for (int j = 0; j < dot_group; ++j) {
        const Factors factors = factors_at(rows, j, group);
        scales[j] = hn::IfThenElseZero(is_own, factors.scale) * as_floats(x[0]);
        totals[j] =
            hn::MulAdd(hn::IfThenElseZero(is_own, factors.bias), as_floats(x[1]), totals[j]);
      }
      x += 2;
      const std::int64_t length = std::min(stretch, depth_ - first);
      for (std::int64_t at = 0; at < length; at += vector_codes) {
        const auto picks = hn::IndicesFromVec(
            float_tag,
            hn::BitCast(int_tag,
                        lane_groups_ + splat(static_cast<std::uint32_t>(at >> group_shift))));
        FERRULE_UNROLL
        for (int j = 0; j < dot_group; ++j) {
          prefetch<1>(codes[j], near_bytes);
          prefetch<2>(codes[j], ahead);
        }
        Words sums[dot_group];
        dot(codes, x, sums);
        FERRULE_UNROLL
        for (int j = 0; j < dot_group; ++j)
          totals[j] =
              hn::MulAdd(to_floats(sums[j]), hn::TableLookupLanes(scales[j], picks), totals[j]);
        codes.data += quads_.bytes;
        ahead -= lag;
        x += 2 * Quads::per_word;
      }
    }
    store_sums(totals, results);
  }

  /// Of one vector of each row. The rows take turns, as each instruction waits for the one before.
  HWY_INLINE void dot(Rows<const std::byte> codes, const Words* x, Words (&sums)[dot_group]) const {
    constexpr int count = Quads::per_word * dot_group;
    Words quads[count];
    FERRULE_UNROLL
    for (int j = 0; j < dot_group; ++j) {
      const Words words = in_register(quads_.read(codes[j]));
      FERRULE_UNROLL
      for (int i = 0; i < Quads::per_word; ++i) quads[i * dot_group + j] = Quads::quad(words, i);
      sums[j] = splat(0U);
    }
    const auto add_plane =
        [&]<int Plane>(std::integral_constant<int, Plane>) HWY_ATTR FERRULE_INLINE_LAMBDA {
          FERRULE_UNROLL
          for (int i = 0; i < count; ++i) {
            Words& sum = sums[i % dot_group];
            sum = Dot::add_product(x[i / dot_group * 2 + Plane],
                                   Dot::template operand<Plane>(quads[i]), sum);
          }
        };
    add_plane(std::integral_constant<int, 0>{});
    FERRULE_UNROLL
    for (Words& sum : sums) sum = Dot::carried(sum);
    add_plane(std::integral_constant<int, 1>{});
  }

  Quads quads_;
  Words lane_groups_;  ///< The group of each lane in a stretch's first vector.
  QuantizedFormat format_;
  Dtype dtype_;
  std::int64_t depth_;
  std::int64_t groups_;
  std::int64_t row_bytes_;
  Rows<Words> x_;  ///< The rest of the workspace follows them.
  std::int64_t count_;
};

}  // namespace

void integer_gemv(const QuantizedMatmulShape& shape, const std::byte* rounded, std::int64_t count,
                  const QuantizedRows& rows, ResultRows out) {
  const RunsOfRows runs(shape, rows);
  runs.prefetch_starts();
  Rows<Words> x{reinterpret_cast<Words*>(thread_workspace()), 0};
  for (std::int64_t i = 0; i < count; ++i)
    x.stride = arrange_row(shape, rounded + i * RoundedLayout(shape).row_bytes(), x[i]) - x[i];
  visit_dot([&]<typename Dot>(Dot) HWY_ATTR {
    visit_quads(shape.format, [&]<typename Quads>(const Quads& quads) HWY_ATTR {
      Gemv<Dot, Quads>(shape, quads, x, count).run(runs, rows.count, out);
    });
  });
}

}  // namespace ferrule::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
FERRULE_DISPATCH(integer_gemv);
#endif
