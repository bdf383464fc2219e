// Stockham's algorithm, which needs no reordering: each stage reads one array and writes the other.
#include "kernels/cpu/fft/fft_lines.h"

#include <utility>

#include "kernels/cpu/copy/copy.h"
#include "kernels/cpu/simd/targets.h"

#define HWY_TARGET_INCLUDE "kernels/cpu/fft/fft_lines.cpp"
#include <hwy/foreach_target.h>

#include "kernels/cpu/simd/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::detail::cpu::HWY_NAMESPACE {
namespace {

constexpr std::int64_t width = lanes<float>;

/// One point of each line.
struct Point {
  Floats re;
  Floats im;
};

HWY_INLINE Point plus(Point a, Point b) { return {hn::Add(a.re, b.re), hn::Add(a.im, b.im)}; }
HWY_INLINE Point minus(Point a, Point b) { return {hn::Sub(a.re, b.re), hn::Sub(a.im, b.im)}; }
HWY_INLINE Point times(Point a, Point b) {
  return {hn::NegMulAdd(a.im, b.im, hn::Mul(a.re, b.re)),
          hn::MulAdd(a.im, b.re, hn::Mul(a.re, b.im))};
}
HWY_INLINE Point scaled(Point a, float factor) {
  return {hn::Mul(a.re, splat(factor)), hn::Mul(a.im, splat(factor))};
}
HWY_INLINE Point add_scaled(Point a, float factor, Point sum) {
  return {hn::MulAdd(a.re, splat(factor), sum.re), hn::MulAdd(a.im, splat(factor), sum.im)};
}
/// Times -i.
HWY_INLINE Point turned(Point a) { return {a.im, hn::Neg(a.re)}; }
HWY_INLINE Point conjugate(Point a) { return {a.re, hn::Neg(a.im)}; }
HWY_INLINE Point everywhere(std::complex<float> value) {
  return {splat(value.real()), splat(value.imag())};
}

HWY_INLINE void transform_four(Point& a, Point& b, Point& c, Point& d) {
  const Point even = plus(a, c);
  const Point odd = plus(b, d);
  const Point even_gap = minus(a, c);
  const Point odd_gap = turned(minus(b, d));
  a = plus(even, odd);
  b = plus(even_gap, odd_gap);
  c = minus(even, odd);
  d = minus(even_gap, odd_gap);
}

HWY_INLINE void transform_eight(Point* x) {
  constexpr float half_root = 0.70710678F;
  Point even[] = {x[0], x[2], x[4], x[6]};
  Point odd[] = {x[1], x[3], x[5], x[7]};
  transform_four(even[0], even[1], even[2], even[3]);
  transform_four(odd[0], odd[1], odd[2], odd[3]);
  odd[1] = scaled(plus(odd[1], turned(odd[1])), half_root);
  odd[2] = turned(odd[2]);
  odd[3] = scaled(minus(turned(odd[3]), odd[3]), half_root);
  FERRULE_UNROLL
  for (int k = 0; k < 4; ++k) {
    x[k] = plus(even[k], odd[k]);
    x[k + 4] = minus(even[k], odd[k]);
  }
}

/// Terms k and radix - k share their cosines and sines.
template <int Capacity>
HWY_INLINE void transform_odd(Point* x, int radix, const std::complex<float>* roots,
                              std::int64_t root_step) {
  Point sums[Capacity / 2 + 1];
  Point gaps[Capacity / 2 + 1];
  const Point first = x[0];
  for (int k = 1; 2 * k < radix; ++k) {
    sums[k] = plus(x[k], x[radix - k]);
    gaps[k] = turned(minus(x[radix - k], x[k]));
    x[0] = plus(x[0], sums[k]);
  }
  _Pragma("GCC unroll 2") for (int j = 1; 2 * j < radix; ++j) {
    Point cosines = first;
    Point sines = {splat(0.0F), splat(0.0F)};
    _Pragma("GCC unroll 2") for (int k = 1, power = j; 2 * k < radix;
                                 ++k, power += power + j < radix ? j : j - radix) {
      cosines = add_scaled(sums[k], roots[power * root_step].real(), cosines);
      sines = add_scaled(gaps[k], roots[power * root_step].imag(), sines);
    }
    x[j] = plus(cosines, sines);
    x[radix - j] = minus(cosines, sines);
  }
}

/// `done` is the product of the radices before this one. A `Radix` of 0 stands for any odd one.
template <int Radix>
HWY_NOINLINE void run_stage(const FftPass& pass, int any_radix, std::int64_t done,
                            const Point* from, Point* to) {
  constexpr int capacity = Radix != 0 ? Radix : largest_radix;
  const int radix = Radix != 0 ? Radix : any_radix;
  const std::int64_t apart = pass.length / radix;
  const std::complex<float>* const roots = pass.roots;
  for (std::int64_t start = 0; start < apart; start += done) {
    for (std::int64_t i = 0; i < done; ++i) {
      Point x[capacity];
      _Pragma("GCC unroll 8") for (int k = 0; k < radix; ++k) x[k] = from[start + i + k * apart];
      if constexpr (Radix == 2) {
        const Point sum = plus(x[0], x[1]);
        x[1] = minus(x[0], x[1]);
        x[0] = sum;
      } else if constexpr (Radix == 4) {
        transform_four(x[0], x[1], x[2], x[3]);
      } else if constexpr (Radix == 8) {
        transform_eight(x);
      } else {
        transform_odd<capacity>(x, radix, roots, 2 * apart);
      }
      _Pragma("GCC unroll 8") for (int k = 0; k < radix; ++k) {
        to[start * radix + i + k * done] =
            k == 0 || start == 0 ? x[k] : times(x[k], everywhere(roots[2 * k * start]));
      }
    }
  }
}

/// Leaves the result in `data`, which may have changed places with `spare`.
void transform(const FftPass& pass, Point*& data, Point*& spare) {
  for (std::int64_t done = 1, left = pass.length; left > 1; std::swap(data, spare)) {
    int radix = left % 8 == 0 && left % 32 != 16 ? 8 : left % 4 == 0 ? 4 : 2;
    while (left % radix != 0) ++radix;
    const auto stage = radix == 8   ? run_stage<8>
                       : radix == 4 ? run_stage<4>
                       : radix == 2 ? run_stage<2>
                       : radix == 3 ? run_stage<3>
                       : radix == 5 ? run_stage<5>
                                    : run_stage<0>;
    stage(pass, radix, done, data, spare);
    done *= radix;
    left /= radix;
  }
}

/// The inverse transform is the forward one with its results in reverse order.
void reverse(Point* data, std::int64_t length) {
  for (std::int64_t k = 1; 2 * k < length; ++k) {
    const Point held = data[k];
    data[k] = data[length - k];
    data[length - k] = held;
  }
}

void transform_by_chirp(const FftPass& pass, Point*& data, Point*& spare) {
  const FftChirp& chirp = *pass.chirp;
  const FftPass padded{FftKind::Forward, chirp.length, {}, {}, chirp.roots};
  for (std::int64_t k = 0; k < pass.length; ++k)
    data[k] = times(data[k], everywhere(chirp.factors[k]));
  std::memset(static_cast<void*>(data + pass.length), 0,
              (chirp.length - pass.length) * sizeof(Point));
  transform(padded, data, spare);
  // The inverse transform is the forward one between two conjugations.
  for (std::int64_t k = 0; k < chirp.length; ++k)
    data[k] = conjugate(times(data[k], everywhere(chirp.spectrum[k])));
  transform(padded, data, spare);
  for (std::int64_t k = 0; k < pass.length; ++k)
    data[k] = times(conjugate(data[k]), everywhere(chirp.factors[k]));
}

/// Between the spectrum of a real signal and that of its pairs taken as complex numbers.
void untangle(const FftPass& pass, Point* data) {
  const bool forward = pass.kind == FftKind::RealForward;
  const std::int64_t length = pass.length;
  if (forward) {
    data[length] = data[0];
  } else {
    data[0].im = data[length].im = splat(0.0F);
  }
  for (std::int64_t k = 0; 2 * k <= length; ++k) {
    const Point mirrored = conjugate(data[length - k]);
    const Point even = plus(data[k], mirrored);
    const Point root = turned(everywhere(pass.roots[k]));
    const Point odd = times(minus(data[k], mirrored), forward ? root : conjugate(root));
    data[k] = scaled(plus(even, odd), forward ? 0.5F : 1.0F);
    data[length - k] = scaled(conjugate(minus(even, odd)), forward ? 0.5F : 1.0F);
  }
}

void apply_twist(const FftPass& pass, const FftTwist& twist, std::int64_t first, Point* data) {
  std::int64_t coarse = 0;
  std::int64_t fine = 0;
  for (std::int64_t k = 0; k < pass.length; ++k) {
    const float* powers = twist.by_lane + 2 * k * fft_block_lines;
    const Point turn =
        times(times(everywhere(pass.roots[2 * coarse]), everywhere(twist.fine[fine])),
              {load(powers), load(powers + fft_block_lines)});
    data[k] = times(data[k], is_inverse(pass.kind) ? conjugate(turn) : turn);
    fine += first;
    if (fine >= twist.lines) {
      fine -= twist.lines;
      ++coarse;
    }
  }
}

HWY_INLINE void copy_floats(void* to, TileStrides to_strides, const void* from,
                            TileStrides from_strides, TileSize size) {
  copy_tile(static_cast<std::byte*>(to), to_strides, static_cast<const std::byte*>(from),
            from_strides, size, sizeof(float));
}

/// It may leave as they are the lanes past `count`, and imaginary parts that it does not read.
void load_parts(const float* from, LineStrides strides, std::int64_t count, std::int64_t parts,
                Point* data) {
  if (parts == 0 || count == 0) return;
  if (strides.part != 0 && strides.point == 2 * strides.part)
    return copy_floats(data, {width, 1}, from, {strides.part, strides.line}, {parts, count});
  if (strides.part != 1 || strides.line != 2) {
    const TileStrides apart{strides.point, strides.line};
    copy_floats(&data->re, {2 * width, 1}, from, apart, {(parts + 1) / 2, count});
    if (strides.part == 0 || parts == 1) return;
    return copy_floats(&data->im, {2 * width, 1}, from + strides.part, apart, {parts / 2, count});
  }
  for (std::int64_t k = 0; 2 * k < parts; ++k, from += strides.point) {
    prefetch(from, 8 * strides.point);
    const Floats low = load_up_to(from, 2 * count);
    const Floats high = load_up_to(from + width, 2 * count - width);
    data[k] = {hn::ConcatEven(float_tag, high, low), hn::ConcatOdd(float_tag, high, low)};
  }
}

/// Of `count` lines from `line` on.
void load_points(const FftPass& pass, const float* in, std::int64_t line, std::int64_t count,
                 Point* data) {
  const std::int64_t whole = pass.given_parts / 2;
  const std::int64_t first_zero = count < width || pass.in.part == 0 ? 0 : whole;
  std::memset(static_cast<void*>(data + first_zero), 0,
              (pass.length + 1 - first_zero) * sizeof(Point));
  in += line * pass.in.line;
  load_parts(in, pass.in, count, pass.given_parts, data);
  load_parts(in + whole * pass.in.point, pass.in,
             std::clamp<std::int64_t>(pass.longer_lines - line, 0, count), 2, data + whole);
}

void store_points(const Point* data, float* to, LineStrides strides, std::int64_t count,
                  std::int64_t points) {
  if (strides.part == 0)
    return copy_floats(to, {strides.line, strides.point}, data, {1, 2 * width}, {count, points});
  if (strides.point == 2 * strides.part && strides.part != 1)
    return copy_floats(to, {strides.part, strides.line}, data, {width, 1}, {2 * points, count});
  if (strides.point == 2)
    return copy_floats(to, {strides.line, 1}, data, {1, width}, {count, 2 * points});
  for (std::int64_t k = 0; k < points; ++k, to += strides.point) {
    float pairs[2 * width];
    hn::StoreInterleaved2(data[k].re, data[k].im, float_tag, count == width ? to : pairs);
    if (count < width) std::memcpy(to, pairs, 2 * count * sizeof(float));
  }
}

/// Completes the spectrum of a real signal of odd length.
void mirror(Point* data, std::int64_t length) {
  data[0].im = splat(0.0F);
  for (std::int64_t k = 1; 2 * k < length; ++k) data[length - k] = conjugate(data[k]);
}

}  // namespace

void transform_lines(const FftPass& pass, const FftTwist* twist, const float* in, float* out,
                     std::int64_t first, std::int64_t count, std::byte* work) {
  const std::int64_t length = pass.length;
  const std::int64_t results =
      pass.kind != FftKind::RealForward ? length : (pass.is_packed ? length : length / 2) + 1;
  auto* data = reinterpret_cast<Point*>(work);
  Point* spare = data + (pass.chirp != nullptr ? pass.chirp->length : length) + 1;
  for (std::int64_t line = first; line < first + count; line += width) {
    const std::int64_t taken = std::min(width, first + count - line);
    load_points(pass, in, line, taken, data);
    if (pass.kind == FftKind::RealInverse)
      pass.is_packed ? untangle(pass, data) : mirror(data, length);
    (pass.chirp != nullptr ? transform_by_chirp : transform)(pass, data, spare);
    if (is_inverse(pass.kind)) reverse(data, length);
    if (pass.kind == FftKind::RealForward && pass.is_packed) untangle(pass, data);
    if (twist != nullptr) apply_twist(pass, *twist, line, data);
    for (std::int64_t k = 0; k < results && pass.scale != 1; ++k)
      data[k] = scaled(data[k], pass.scale);
    store_points(data, out + line * pass.out.line, pass.out, taken, results);
  }
}

}  // namespace ferrule::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
FERRULE_DISPATCH(transform_lines);
#endif
