// What a loop kernel needs where its team is the whole grid. See Note [Loop kernels].
#pragma once

#include "ferrule/gpu/loop.h"

namespace ferrule::shader {

/// Each barrier adds 2^31 to it in all. A queue runs one launch of a kernel at a time.
__device__ uint32 arrivals;

/// The launch is cooperative. After it, each thread sees what the others have stored.
FERRULE_FUNCTION void grid_barrier() {
  __syncthreads();
  if (threadIdx.x == 0) {
    const uint32 share = blockIdx.x == 0 ? 0x80000000 - (gridDim.x - 1) : 1;
    uint32 before;
    uint32 now;
    asm volatile("atom.add.release.gpu.u32 %0, [%1], %2;"
                 : "=r"(before)
                 : "l"(&arrivals), "r"(share)
                 : "memory");
    do {
      asm volatile("ld.acquire.gpu.u32 %0, [%1];" : "=r"(now) : "l"(&arrivals) : "memory");
    } while (((before ^ now) & 0x80000000) == 0);
  }
  __syncthreads();
}

/// Gives every thread the `Op` of so many values. The whole warp calls it together.
template <typename Op, typename T>
FERRULE_FUNCTION T combine_parts(Context context, const T* parts, uint32 count) {
  T total = Op::template identity<T>();
  for (uint32 i = threadIdx.x % warp_size; i < count; i += warp_size)
    total = Op::apply(total, parts[i]);
  return combine_neighbours<Op, warp_size>(context, total);
}

/// Stores the `Op` of the totals of a threadgroup's warps as its part.
template <typename Op, typename T, int Bytes>
FERRULE_FUNCTION void store_part(Context context, LoopMemory<Bytes>& memory, T total, T* parts) {
  T* const totals = reinterpret_cast<T*>(memory.bytes);
  if (threadIdx.x % warp_size == 0) totals[threadIdx.x / warp_size] = total;
  __syncthreads();
  if (threadIdx.x >= warp_size) return;
  total = combine_parts<Op>(context, totals, blockDim.x / warp_size);
  if (threadIdx.x == 0) parts[blockIdx.x] = total;
}

}  // namespace ferrule::shader
