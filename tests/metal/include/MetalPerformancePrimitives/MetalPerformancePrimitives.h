// The tensor operation that multiplies matrices, into registers.
#pragma once

#include <metal_tensor>

extern "C" unsigned stand_in_thread_index();
extern "C" void stand_in_require_threads(unsigned count);

namespace mpp::tensor_ops {

/// This language has no struct as a template's argument, so it converts to a number.
struct matmul2d_descriptor {
  constexpr matmul2d_descriptor(int m, int n, int k, bool transpose_left, bool transpose_right,
                                bool /*relaxed_precision*/)
      : code(k == -1 && (m % 16 == 0 || n % 16 == 0)
                 ? long(m) << 32 | n << 2 | transpose_left << 1 | transpose_right
                 : 0) {}
  constexpr operator long() const { return code; }

  long code;
};

template <long Code, typename Scope>
struct matmul2d {
  static_assert(Code != 0,
                "the stand-in takes only a dynamic k, and a side that is a multiple of 16");
  enum : int { m = Code >> 32, n = int(Code) >> 2, turns_left = Code & 2, turns_right = Code & 1 };

  /// A thread's last slot is not valid, as some may not be.
  struct Sums {
    enum : int { valid = m * n / Scope::threads };

    ushort get_capacity() const { return valid + 1; }
    bool is_valid_element(ushort i) const { return i < valid; }
    float& operator[](ushort i) { return values[i]; }
    metal::array<int, 2> get_multidimensional_index(ushort i) const {
      const int element = i < valid ? i * Scope::threads + stand_in_thread_index() : 0;
      return {element / m, element % m};
    }

    float values[valid + 1];
  };

  template <typename Left, typename Right, typename Element>
  Sums get_destination_cooperative_tensor() const {
    Sums sums;
    for (int i = 0; i <= Sums::valid; ++i) sums[i] = __builtin_nanf("");
    return sums;
  }

  template <typename Left, typename Right>
  void run(thread Left& left, thread Right& right, thread Sums& sums) const {
    stand_in_require_threads(Scope::threads);
    stand_in_barrier();
    const int depth = left.stand_in_extent(turns_left);
    for (int i = 0; i < Sums::valid; ++i) {
      const auto place = sums.get_multidimensional_index(i);
      const bool exists = place[1] < left.stand_in_extent(!turns_left) &&
                          place[0] < right.stand_in_extent(turns_right);
      float sum = depth == right.stand_in_extent(!turns_right) ? 0 : __builtin_nanf("");
      for (int k = 0; exists && k < depth; ++k) {
        sum += (turns_left ? left.stand_in_at(place[1], k) : left.stand_in_at(k, place[1])) *
               (turns_right ? right.stand_in_at(k, place[0]) : right.stand_in_at(place[0], k));
      }
      sums[i] = sum;
    }
  }
};

}  // namespace mpp::tensor_ops
