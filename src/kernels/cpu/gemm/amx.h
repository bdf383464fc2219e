// Intel's matrix units, which multiply tiles of bytes or of bfloat16, and take subnormals as zero.
#pragma once

#include <cstdint>

namespace ferrule::detail::cpu {

/// The first call asks the system for the right to use them.
bool has_amx();

/// The calling thread's tiles, for as long as it lives. A word is two bfloat16 or four bytes that
/// follow each other along k.
class Amx {
 public:
  /// The rows of a tile, and the words of each.
  static constexpr std::int64_t tile = 16;
  static constexpr std::int64_t side = 2 * tile;

  /// A tile spans so many bytes of k. `multiply` needs all 64.
  explicit Amx(int depth_bytes = 4 * tile);
  Amx(const Amx&) = delete;
  Amx& operator=(const Amx&) = delete;
  ~Amx();

  /// Writes a dense square of `side`, from rows of `a` and from two panels of `b` that are a tile
  /// wide and follow each other. The depth is whole tiles.
  static void multiply(const float* a, std::int64_t a_stride, const float* b, std::int64_t depth,
                       float* sums);
  /// Writes one tile's rows of four tiles of 32-bit sums, from rows of signed bytes and a panel of
  /// unsigned ones that is four tiles wide. The depth is in bytes, and is one or two tiles.
  static void multiply_bytes(const void* a, std::int64_t a_stride, const void* b,
                             std::int64_t depth, void* sums);
};

}  // namespace ferrule::detail::cpu
