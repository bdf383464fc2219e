// Fourier transforms of lines that fit in a threadgroup's memory, by Stockham's algorithm. Strides,
// padding, scaling and the halves of real signals are all settled as a line is loaded and stored.
#pragma once

#include "ferrule/gpu/fft_parameters.h"
#include "ferrule/gpu/vector.h"

namespace ferrule::shader {

struct alignas(8) Point {
  float re;
  float im;
};

FERRULE_FUNCTION Point plus(Point a, Point b) { return {a.re + b.re, a.im + b.im}; }
FERRULE_FUNCTION Point minus(Point a, Point b) { return {a.re - b.re, a.im - b.im}; }
FERRULE_FUNCTION Point times(Point a, Point b) {
  return {math::fma(a.re, b.re, -a.im * b.im), math::fma(a.re, b.im, a.im * b.re)};
}
FERRULE_FUNCTION Point scaled(Point a, float factor) { return {a.re * factor, a.im * factor}; }
FERRULE_FUNCTION Point add_scaled(Point a, float factor, Point sum) {
  return {math::fma(a.re, factor, sum.re), math::fma(a.im, factor, sum.im)};
}
/// Times -i.
FERRULE_FUNCTION Point turned(Point a) { return {a.im, -a.re}; }
FERRULE_FUNCTION Point conjugate(Point a, bool turns = true) {
  return {a.re, turns ? -a.im : a.im};
}

/// exp(-2 pi i k / N). Whole quarter turns are taken off in integers, and Taylor's series do the
/// rest.
template <int N>
FERRULE_FUNCTION Point root_of_unity(uint32 k) {
  const uint32 quarters = (4 * k + N / 2) / N;
  const float angle = float(int(4 * k - quarters * N)) * (1.57079633F / N);
  const float square = angle * angle;
  float sine = 2.75573192e-6F;
  sine = math::fma(sine, square, -1.98412698e-4F);
  sine = math::fma(sine, square, 8.33333333e-3F);
  sine = math::fma(math::fma(sine, square, -0.166666667F), square * angle, angle);
  float cosine = math::fma(-2.75573192e-7F, square, 2.48015873e-5F);
  cosine = math::fma(cosine, square, -1.38888889e-3F);
  cosine = math::fma(cosine, square, 4.16666667e-2F);
  cosine = math::fma(math::fma(cosine, square, -0.5F), square, 1.0F);
  const Point root = (quarters & 1) != 0 ? Point{-sine, -cosine} : Point{cosine, -sine};
  return scaled(root, (quarters & 2) != 0 ? -1.0F : 1.0F);
}

template <int Radix>
struct Points {
  Point at[Radix];
};

/// The radix is a power of two, or odd. Once the loops are unrolled, the roots are constants.
template <int Radix>
FERRULE_FUNCTION Points<Radix> butterfly(Points<Radix> x) {
  Points<Radix> y = x;
  if constexpr (Radix % 2 == 0) {
    Points<Radix / 2> even;
    Points<Radix / 2> odd;
#pragma unroll
    for (int k = 0; k < Radix / 2; ++k) {
      even.at[k] = x.at[2 * k];
      odd.at[k] = x.at[2 * k + 1];
    }
    even = butterfly(even);
    odd = butterfly(odd);
#pragma unroll
    for (int k = 0; k < Radix / 2; ++k) {
      Point term = odd.at[k];
      if (k != 0) term = 4 * k == Radix ? turned(term) : times(term, root_of_unity<Radix>(k));
      y.at[k] = plus(even.at[k], term);
      y.at[k + Radix / 2] = minus(even.at[k], term);
    }
  } else {  // Terms j and Radix - j share their cosines and sines.
#pragma unroll
    for (int j = 1; 2 * j < Radix; ++j) {
      Point cosines = x.at[0];
      Point sines = {0, 0};
#pragma unroll
      for (int k = 1; 2 * k < Radix; ++k) {
        const Point root = root_of_unity<Radix>(j * k % Radix);
        cosines = add_scaled(plus(x.at[k], x.at[Radix - k]), root.re, cosines);
        sines = add_scaled(turned(minus(x.at[Radix - k], x.at[k])), root.im, sines);
      }
      y.at[0] = plus(y.at[0], plus(x.at[j], x.at[Radix - j]));
      y.at[j] = plus(cosines, sines);
      y.at[Radix - j] = minus(cosines, sines);
    }
  }
  return y;
}

/// Turns point r by the power r * k of the root of unity of N. No factor is a product of more than
/// three roots.
template <int N, int Radix>
FERRULE_FUNCTION Points<Radix> twiddle(Points<Radix> x, uint32 k) {
  Points<Radix> factors;
#pragma unroll
  for (int r = 1; r < Radix; ++r) {
    const int last = r % 4 == 0 ? 4 : r < 4 ? 1 : r % 4;
    factors.at[r] =
        r == last ? root_of_unity<N>(r * k) : times(factors.at[r - last], factors.at[last]);
    x.at[r] = times(x.at[r], factors.at[r]);
  }
  return x;
}

/// A gap after every 16 points spreads a stride of a power of two over the banks.
template <int Pitch>
struct FftLine {
  Point points[Pitch];
};
FERRULE_FUNCTION uint32 spread(uint32 k) { return k + k / 16; }

template <int Pitch, int Lines>
struct FftMemory {
  FftLine<Pitch> lines[Lines];
};

/// `Done` is the product of the radices before this one, and `Threads` share the line.
template <int N, int Radix, int Done, int Threads>
FERRULE_FUNCTION void fft_stage(Context context, FERRULE_SHARED Point* line, uint32 member) {
  constexpr int apart = N / Radix;
  constexpr int rounds = (apart + Threads - 1) / Threads;
  Points<Radix> held[rounds];
#pragma unroll
  for (int round = 0; round < rounds; ++round) {
    const uint32 j = smaller<uint32>(member + round * Threads, apart - 1);
#pragma unroll
    for (int r = 0; r < Radix; ++r) held[round].at[r] = line[spread(j + r * apart)];
    if (Done > 1) held[round] = twiddle<Done * Radix>(held[round], j % Done);
    held[round] = butterfly(held[round]);
  }
  context.barrier();
#pragma unroll
  for (int round = 0; round < rounds; ++round) {
    const uint32 j = member + round * Threads;
    if (j >= apart) continue;
#pragma unroll
    for (int r = 0; r < Radix; ++r)
      line[spread(j / Done * Done * Radix + j % Done + r * Done)] = held[round].at[r];
  }
  context.barrier();
}

/// A real signal of even length is *packed*: its pairs are the points of a transform of half that.
enum class Signal { Complex, Real, Packed };

struct MirroredPoints {
  Point own;
  Point mirror;
};

/// Between the spectrum of a packed signal and that of its pairs: twice the points k and N - k.
template <int N>
FERRULE_FUNCTION MirroredPoints untangle(MirroredPoints x, uint32 k, bool is_inverse) {
  const Point root = turned(root_of_unity<2 * N>(k));
  const Point even = plus(x.own, conjugate(x.mirror));
  const Point odd = times(minus(x.own, conjugate(x.mirror)), conjugate(root, is_inverse));
  return {plus(even, odd), conjugate(minus(even, odd))};
}

/// T is float or Point.
template <typename T>
struct InputLine {
  FERRULE_DEVICE const T* data;
  int64 stride;
  uint32 given;

  FERRULE_FUNCTION Point operator[](uint32 k) const {
    T x = {};
    if (k < given) x = data[k * stride];
    if constexpr (is_same<T, float>) {
      return {x, 0};
    } else {
      return x;
    }
  }
};

/// The inverse transform is the forward one between two conjugations.
template <int N, int Threads, Signal Form, bool IsInverse, typename T>
FERRULE_FUNCTION void load_line(FERRULE_SHARED Point* line, InputLine<T> input, uint32 member) {
  constexpr bool by_pairs = IsInverse && Form != Signal::Complex;
  constexpr int count = by_pairs ? N / 2 + 1 : N;
#pragma unroll
  for (int first = 0; first < count; first += Threads) {
    const uint32 k = first + member;
    if (first + Threads > count && k >= count) continue;
    if constexpr (by_pairs) {
      MirroredPoints x = {input[k], Form == Signal::Packed ? input[N - k] : conjugate(input[k])};
      if (k == 0) x.own.im = x.mirror.im = 0;
      if (Form == Signal::Packed) x = untangle<N>(x, k, true);
      line[spread(N - k)] = conjugate(x.mirror);
      line[spread(k)] = conjugate(x.own);
    } else if constexpr (Form == Signal::Packed) {
      line[spread(k)] = {input[2 * k].re, input[2 * k + 1].re};
    } else {
      line[spread(k)] = conjugate(input[k], IsInverse);
    }
  }
}

template <int N, int Threads, Signal Form, bool IsInverse, typename T>
FERRULE_FUNCTION void store_line(FERRULE_SHARED Point* line, FERRULE_DEVICE T* out, int64 stride,
                                 float scale, uint32 member) {
  constexpr int count = !IsInverse && Form != Signal::Complex ? N / 2 + 1 : N;
#pragma unroll
  for (int first = 0; first < count; first += Threads) {
    const uint32 k = first + member;
    if (first + Threads > count && k >= count) continue;
    const Point x = line[spread(k)];
    const Point y = scaled(conjugate(x, IsInverse), scale);
    if constexpr (Form == Signal::Packed && !IsInverse) {
      const MirroredPoints both = untangle<N>({x, line[spread(k == 0 ? 0 : N - k)]}, k, false);
      out[(N - k) * stride] = scaled(both.mirror, scale / 2);
      out[k * stride] = scaled(both.own, scale / 2);
    } else if constexpr (Form == Signal::Packed) {
      if (stride == 1) {
        reinterpret_cast<FERRULE_DEVICE Point*>(out)[k] = y;
      } else {
        out[2 * k * stride] = y.re;
        out[(2 * k + 1) * stride] = y.im;
      }
    } else if constexpr (is_same<T, float>) {
      out[k * stride] = y.re;
    } else {
      out[k * stride] = y;
    }
  }
}

/// Which of a threadgroup's lines a thread works on. Neighbouring threads have neighbouring lines
/// if those lie side by side in memory, and otherwise neighbouring points.
struct LineShare {
  uint32 line;
  uint32 member;
};

template <int Threads, int Lines>
FERRULE_FUNCTION LineShare share_of(Context context, bool goes_across) {
  const uint32 index = context.thread_index().x;
  return goes_across ? LineShare{index % Lines, index / Lines}
                     : LineShare{index / Threads, index % Threads};
}

/// Spares the division of 64 bits, where it can.
FERRULE_FUNCTION int64 quotient(int64 a, int64 b) {
  return (a | b) >> 32 == 0 ? int64(uint32(a) / uint32(b)) : a / b;
}

/// `Plan` has the sizes, and `run` for its stages.
template <typename Plan, Signal Form, bool IsInverse, int Pitch, int Lines, typename In,
          typename Out>
FERRULE_FUNCTION void fft_lines(Context context, FERRULE_SHARED FftMemory<Pitch, Lines>& memory,
                                FERRULE_DEVICE const In* input, FERRULE_DEVICE Out* out,
                                FERRULE_CONSTANT FftLines& lines) {
  const int64 first = int64(context.group_index().x) * Lines;
  const LineShare from = share_of<Plan::threads, Lines>(context, Plan::loads_across);
  const int64 source = smaller<int64>(first + from.line, lines.count - 1);
  const int64 outer = Plan::stores_across ? quotient(source, lines.inner) : source;
  const int64 batch = quotient(outer, lines.frames);
  input += batch * lines.batch_stride + (outer - batch * lines.frames) * lines.frame_stride +
           (source - outer * lines.inner) * lines.inner_stride;
  load_line<Plan::points, Plan::threads, Form, IsInverse>(
      &memory.lines[from.line].points[0],
      InputLine<In>{input, lines.point_stride, uint32(lines.given)}, from.member);
  context.barrier();

  const LineShare to = share_of<Plan::threads, Lines>(context, Plan::stores_across);
  FERRULE_SHARED Point* line = &memory.lines[to.line].points[0];
  Plan::run(context, line, to.member);
  const int64 target = first + to.line;
  if (target >= lines.count) return;
  const int64 stride = Plan::stores_across ? lines.inner : 1;
  const int64 set = Plan::stores_across ? quotient(target, stride) : target;
  store_line<Plan::points, Plan::threads, Form, IsInverse>(
      line, out + (set * stride * (Plan::results - 1) + target), stride, lines.scale, to.member);
}

}  // namespace ferrule::shader
