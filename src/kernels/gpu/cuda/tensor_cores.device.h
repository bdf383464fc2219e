// The MMA instructions of sm_80 and later, for 16-bit floats. sm_75 has them for float16.
//
// In a warp's fragments, lane l has row l / 4 and columns 2 * (l % 4) and the next, of each 8 by 8
// block. The right operand is held transposed.
#pragma once

#include "ferrule/gpu/vector.h"

namespace ferrule::shader {

/// Four blocks of 8 by 8.
struct Fragment {
  uint32 blocks[4];
};

/// sums (16 by 8: the upper block, then the lower) += left (16 by 16, by columns of blocks) times
/// the two blocks of `right` from `first` on.
template <typename T>
FERRULE_FUNCTION void multiply_add(float (&sums)[4], const Fragment& left, const Fragment& right,
                                   int first) {
#if __CUDA_ARCH__ < 800
  static_assert(is_same<T, Float16>);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 "
        "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(left.blocks[2 * half]), "r"(left.blocks[2 * half + 1]),
          "r"(right.blocks[first + half]));
  }
#else
#define FERRULE_MMA(type)                                                                   \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                                \
      ".f32 "                                                                               \
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                     \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                          \
      : "r"(left.blocks[0]), "r"(left.blocks[1]), "r"(left.blocks[2]), "r"(left.blocks[3]), \
        "r"(right.blocks[first]), "r"(right.blocks[first + 1]))
  if constexpr (is_same<T, Float16>) {
    FERRULE_MMA("f16");
  } else {
    FERRULE_MMA("bf16");
  }
#undef FERRULE_MMA
#endif
}

FERRULE_FUNCTION uint32 shared_address(const void* pointer) {
  return static_cast<uint32>(__cvta_generic_to_shared(pointer));
}

/// Lane l names row l % 8 of block l / 8, in shared memory.
FERRULE_FUNCTION Fragment load_fragment(const void* row) {
  Fragment f;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(f.blocks[0]), "=r"(f.blocks[1]), "=r"(f.blocks[2]), "=r"(f.blocks[3])
               : "r"(shared_address(row)));
  return f;
}

/// The same, with each block transposed.
FERRULE_FUNCTION Fragment load_transposed_fragment(const void* row) {
  Fragment f;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(f.blocks[0]), "=r"(f.blocks[1]), "=r"(f.blocks[2]), "=r"(f.blocks[3])
               : "r"(shared_address(row)));
  return f;
}

/// Starts to copy 16 aligned bytes to shared memory, or zeros if they do not exist. sm_75 copies
/// them at once.
FERRULE_FUNCTION void start_copy(void* to, const void* from, bool exists) {
#if __CUDA_ARCH__ < 800
  *static_cast<uint4*>(to) = exists ? *static_cast<const uint4*>(from) : uint4{};
#else
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
               "r"(exists ? 16 : 0)
               : "memory");
#endif
}

FERRULE_FUNCTION void finish_own_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}

/// Waits for the copies of the whole threadgroup.
FERRULE_FUNCTION void finish_copies(Context context) {
  finish_own_copies();
  context.barrier();
}

FERRULE_FUNCTION float quick_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

}  // namespace ferrule::shader
