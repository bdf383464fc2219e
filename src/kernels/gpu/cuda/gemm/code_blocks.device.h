// Quantized weights on their way to the tensor cores: blocks of codes in shared memory, and how two
// codes become a pair of 16-bit floats. Each weight is rounded once, as `dequantize` rounds it.
#pragma once

#include "ferrule/gpu/quantized_gemv.h"
#include "ferrule/gpu/tensor_cores.h"

namespace ferrule::shader {

/// A group's *factors* are a word, with what its codes are multiplied by and then what is added.
template <typename T, bool Affine, int Bits, int GroupSize>
class CodeFormat {
 public:
  using Element = T;
  using Scale = typename Choice<Affine, uint16, uint8>::Type;  ///< Its bits.
  enum : int { bits = Bits, group_size = GroupSize, has_biases = Affine };

  static FERRULE_FUNCTION uint32 factors_of(uint32 scale, uint32 bias) {
    if constexpr (!Affine) {
      return Pair<T>::make(coded_scale<GroupSize>(scale), 0);
    } else {
      const uint32 both = __byte_perm(scale, bias, 0x5410);
      return is_float16 ? both : Pair<T>::multiply(both, powers_of_two(6, 0));
    }
  }

  /// Of the codes from bit `low` of the word's first half, and from bit `high` of its second. Those
  /// lie in the halves' first bytes, and differ only for affine codes.
  static FERRULE_FUNCTION uint32 weights(uint32 word, int low, int high, uint32 times,
                                         uint32 plus) {
    constexpr uint32 code = (1 << Bits) - 1;
    const uint32 mask = code << low | code << (16 + high);
    if constexpr (!Affine) {
      return Pair<T>::multiply(small_floats(word, low), times);
    } else if constexpr (is_float16) {
      // As the last bits of 1024, which is then taken away.
      const uint32 offsets = powers_of_two(10 - low, 10 - high) | 0x80008000;
      const uint32 biased = merge_bits(word, mask, powers_of_two(10, 10));
      return fused(fused(biased, powers_of_two(-low, -high), offsets), times, plus);
    } else {
      // A byte alone is that many times 2^-133. One product makes it so many 64ths.
      return fused(Pair<T>::multiply(word & mask, powers_of_two(127 - low, 127 - high)), times,
                   plus);
    }
  }

  /// Of the codes `8 * chunk + 2 * index` and the next, among 32. `chunk` must be a constant.
  static FERRULE_FUNCTION uint32 neighbours(const uint32 (&words)[Bits], int chunk, uint32 index,
                                            uint32 factors) {
    const int first = chunk * Bits / 4;
    const uint32 low = words[first];
    const uint32 high = words[smaller(first + 1, Bits - 1)];
    const uint32 times = __byte_perm(factors, 0, 0x1010);
    const uint32 plus = __byte_perm(factors, 0, 0x3232);
    if (Bits == 4 && Affine) return weights(__byte_perm(low, 0, 0x101 * index), 0, 4, times, plus);
    uint32 both;
    if constexpr (Bits == 4) {
      both = __byte_perm(low, 0, 0x4440 + index) * 0x1001;
    } else if constexpr (Bits == 8) {
      both = __byte_perm(low, high, 0x100 + 0x202 * index);
    } else {
      both = uint32((uint64(high) << 32 | low) >> (chunk * Bits % 4 * 8 + 2 * Bits * index));
      both = __byte_perm(both, both << (16 - Bits), 0x7610);
    }
    return weights(both, 0, 0, times, plus);
  }

 private:
  static constexpr bool is_float16 = is_same<T, Float16>;
  static constexpr int exponent_bias = is_float16 ? 15 : 127;
  static constexpr int fraction_bits = is_float16 ? 10 : 7;

  static FERRULE_FUNCTION uint32 powers_of_two(int first, int second) {
    return ((first + exponent_bias) | (second + exponent_bias) << 16) << fraction_bits;
  }

  static FERRULE_FUNCTION uint32 fused(uint32 a, uint32 b, uint32 c) {
    if constexpr (is_float16) {
      asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    } else {
#if __CUDA_ARCH__ >= 800
      asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
#else
      using P = Pair<T>;
      a = P::make(fmaf(P::first(a), P::first(b), P::first(c)),
                  fmaf(P::second(a), P::second(b), P::second(c)));
#endif
    }
    return a;
  }

  /// As `small_float`.
  static FERRULE_FUNCTION uint32 small_floats(uint32 word, int from) {
    constexpr int to = fraction_bits - (Bits == 4 ? 1 : 3);
    constexpr int rebias = exponent_bias - (Bits == 4 ? 1 : 7);
    const uint32 sizes = word << (to - from) & ((1 << (Bits - 1)) - 1) * 0x10001 << to;
    return Pair<T>::multiply(merge_bits(word << (16 - Bits - from), 0x80008000, sizes),
                             powers_of_two(rebias, rebias));
  }
};

/// A stack of matrices, whose lines have `lead` weights.
struct CodeSource {
  const uint32* codes;
  const uint8* scales;
  const uint8* biases;
  int64 lead;
};

/// `Length` weights from each of `Lines` lines. Eight lines in a row meet no bank twice.
template <typename ItsFormat, int Lines, int Length>
struct alignas(16) CodeBlock {
  using Format = ItsFormat;
  enum : int {
    lines = Lines,
    line_words = Length * Format::bits / 32,
    groups = Length / Format::group_size,
  };

  uint32 words[Lines][line_words + 4];
  uint32 factors[groups][Lines];

  template <int Count>
  FERRULE_FUNCTION void read(uint32 (&to)[Count], int line, int first_word) const {
    constexpr int lanes = Count % 4 == 0 ? 4 : Count % 2 == 0 ? 2 : 1;
#pragma unroll
    for (int w = 0; w < Count; w += lanes) {
      const auto part =
          *reinterpret_cast<const Vector<uint32, lanes>*>(&words[line][first_word + w]);
#pragma unroll
      for (int i = 0; i < lanes; ++i) to[w + i] = part.lanes[i];
    }
  }

  FERRULE_FUNCTION uint32 factors_at(int line, uint32 position) const {
    return factors[position / Format::group_size][line];
  }
};

/// What a block holds. The rest of it is weights of 0.
struct CodeWindow {
  uint64 first;  ///< The weights before it in the stack: whole groups.
  int lines;
  int length;
};

/// `Threads` fill a block together. If `Aligned`, the lines of codes start at multiples of 16
/// bytes. The codes are copied, but the factors pass through registers.
template <typename Block, bool Aligned, int Threads>
class CodeLoader {
  using Format = typename Block::Format;
  using Scale = typename Format::Scale;
  /// A thread fetches the scales of a line in *runs* of up to 8 bytes, which may start anywhere.
  static constexpr int run = Block::groups * sizeof(Scale) < 8 ? Block::groups : 8 / sizeof(Scale);
  static constexpr uint32 runs = Block::lines * (Block::groups / run);
  static constexpr int turns = (runs + Threads - 1) / Threads;
  static constexpr int arrays = Format::has_biases ? 2 : 1;

 public:
  static FERRULE_FUNCTION void start_codes(Block& block, CodeSource source, CodeWindow window,
                                           uint32 thread) {
    constexpr uint32 piece = Aligned ? 4 : 1;
    constexpr uint32 in_line = Block::line_words / piece;
    static_assert(in_line <= Threads);
    constexpr uint32 pace = Threads / in_line;
    const uint32 word = thread % in_line * piece;
    const uint32 top = thread / in_line;
    if (Threads % in_line != 0 && top >= pace) return;
    const int lines = int(32 * word) < window.length * Format::bits ? window.lines : 0;
    const uint32 lead = uint32(source.lead / 8 * Format::bits / 4);
    const uint32* from =
        source.codes + window.first / 8 * Format::bits / 4 + word + uint64(top) * lead;
#pragma unroll 16
    for (uint32 line = 0; line < Block::lines; line += pace, from += uint64(pace) * lead) {
      if (Block::lines % pace != 0 && top + line >= Block::lines) break;
      start_streaming<4 * piece>(&block.words[top + line][word], from, int(top + line) < lines);
    }
  }

  FERRULE_FUNCTION void fetch_factors(CodeSource source, CodeWindow window, uint32 thread) {
#pragma unroll
    for (int i = 0; i < turns * arrays; ++i) {
      const Run own(source, window, thread + i / arrays * Threads);
      const uint64 address = own.address(source, i % arrays);
      const int end = int(address % 8) + own.count * int(sizeof(Scale));
      held_[i][0] = own.count > 0 ? word_at(address / 8 * 8) : 0;
      held_[i][1] = end > 8 ? word_at(address / 8 * 8 + 8) : 0;
    }
  }

  FERRULE_FUNCTION void commit_factors(Block& block, CodeSource source, CodeWindow window,
                                       uint32 thread) const {
#pragma unroll
    for (int turn = 0; turn < turns; ++turn) {
      if (runs % Threads != 0 && thread + turn * Threads >= runs) break;
      const Run own(source, window, thread + turn * Threads);
      uint64 parts[2] = {};
#pragma unroll
      for (int i = 0; i < arrays; ++i) {
        const uint32 shift = uint32(own.address(source, i)) % 8 * 8;
        const auto& words = held_[turn * arrays + i];
        parts[i] = words[0] >> shift | words[1] << 8 << (56 - shift);
      }
#pragma unroll
      for (int i = 0; i < run; ++i) {
        const int bit = 8 * sizeof(Scale) * i;
        block.factors[own.group + i][own.line] =
            i < own.count ? Format::factors_of(Scale(parts[0] >> bit), Scale(parts[1] >> bit)) : 0;
      }
    }
  }

 private:
  struct Run {
    uint32 line;
    uint32 group;
    int count;  ///< Of the groups that exist.
    uint64 first;

    FERRULE_FUNCTION Run(CodeSource source, CodeWindow window, uint32 index)
        : line(index % Block::lines),
          group(runs == Block::lines ? 0 : index / Block::lines * run),
          count(int(line) < window.lines && index < runs
                    ? min(run, window.length / Format::group_size - int(group))
                    : 0),
          first(window.first / Format::group_size + group +
                uint64(line) * (uint32(source.lead) / Format::group_size)) {}

    FERRULE_FUNCTION uint64 address(CodeSource source, int array) const {
      return reinterpret_cast<uint64>(array == 0 ? source.scales : source.biases) +
             first * sizeof(Scale);
    }
  };

  static FERRULE_FUNCTION uint64 word_at(uint64 address) {
    uint64 word;
    asm volatile("ld.global.u64 %0, [%1];" : "=l"(word) : "l"(address));
    return word;
  }

  /// As `start_copy`, and the cache also fetches what the next block will want.
  template <int Bytes>
  static FERRULE_FUNCTION void start_streaming(void* to, const void* from, bool exists) {
    if constexpr (Bytes == 16) {
      asm volatile(
          "cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;" ::"r"(shared_address(to)),
          "l"(from), "r"(exists ? 16 : 0)
          : "memory");
    } else {
      asm volatile(
          "cp.async.ca.shared.global.L2::256B [%0], [%1], 4, %2;" ::"r"(shared_address(to)),
          "l"(from), "r"(exists ? 4 : 0)
          : "memory");
    }
  }

  uint64 held_[turns * arrays][2];  ///< The aligned words that a run lies in.
};

}  // namespace ferrule::shader
