// The asynchronous machinery of sm_90a: barriers in shared memory, TMA, clusters and warpgroups.
#pragma once

#include "ferrule/gpu/tensor_cores.h"

namespace ferrule::shader {

constexpr int warpgroup_size = 128;

/// A phase ends once so many threads have arrived, and all the bytes that they announced.
struct Mbarrier {
  uint64 state;

  FERRULE_FUNCTION void start(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)),
                 "r"(arrivals)
                 : "memory");
  }
  FERRULE_FUNCTION void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }
  FERRULE_FUNCTION void arrive_expecting(uint32 size_bytes) {
    asm volatile(
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)),
        "r"(size_bytes)
        : "memory");
  }
  /// Once the thread's `start_copy`s so far have ended.
  FERRULE_FUNCTION void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(this))
                 : "memory");
  }
  /// At its twin in that threadgroup of the cluster.
  FERRULE_FUNCTION void arrive_in(uint32 rank) {
    asm volatile(
        "{.reg .b32 twin; mapa.shared::cluster.u32 twin, %0, %1;"
        " mbarrier.arrive.shared::cluster.b64 _, [twin];}" ::"r"(shared_address(this)),
        "r"(rank)
        : "memory");
  }
  /// For the end of a phase of that parity. Phase 0 is the first, and the one before it has ended.
  FERRULE_FUNCTION void wait(uint32 parity) {
    uint32 has_ended;
    do {
      asm volatile(
          "{.reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;"
          " selp.u32 %0, 1, 0, p;}"
          : "=r"(has_ended)
          : "r"(shared_address(this)), "r"(parity)
          : "memory");
    } while (has_ended == 0);
  }
};

/// Where a thread is in a ring of buffers.
template <int Stages>
struct RingPosition {
  uint32 stage = 0;
  uint32 parity = 0;

  FERRULE_FUNCTION void advance() {
    if (++stage != Stages) return;
    stage = 0;
    parity ^= 1;
  }
};

/// After it every thread of the cluster may use the barriers that were started before it.
template <int ClusterSize>
FERRULE_FUNCTION void publish_barriers(Context context) {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  if (ClusterSize == 1) return context.barrier();
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

/// A CUtensorMap. It must be a kernel's parameter.
struct alignas(64) TensorMap {
  uint64 words[16];
};

FERRULE_FUNCTION void prefetch_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

/// Starts to copy a box to the same place in each of the first `Receivers` threadgroups of the
/// cluster, or with 1 to this one. Its bytes count at the barrier of each.
template <int Receivers>
FERRULE_FUNCTION void start_box_copy(void* to, const TensorMap& map, int x, int y, int z,
                                     Mbarrier& barrier) {
  if constexpr (Receivers == 1) {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
        " [%0], [%1, {%2, %3, %4}], [%5];" ::"r"(shared_address(to)),
        "l"(&map), "r"(x), "r"(y), "r"(z), "r"(shared_address(&barrier))
        : "memory");
  } else {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
        ".multicast::cluster [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(shared_address(to)),
        "l"(&map), "r"(x), "r"(y), "r"(z), "r"(shared_address(&barrier)),
        "h"(uint16((1 << Receivers) - 1))
        : "memory");
  }
}

/// Between a thread's own stores to shared memory and the barrier after which wgmma reads them.
FERRULE_FUNCTION void publish_to_tensor_cores() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// A whole warpgroup calls these together.

template <int Count>
FERRULE_FUNCTION void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Count));
}
template <int Count>
FERRULE_FUNCTION void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Count));
}

FERRULE_FUNCTION void begin_wgmmas() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
FERRULE_FUNCTION void commit_wgmmas() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}
/// Waits for those that were committed, and keeps the compiler from reading their sums any earlier.
template <int Strips, int Count>
FERRULE_FUNCTION void await_wgmmas(float (&sums)[Strips][Count]) {
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
#pragma unroll
  for (int i = 0; i < Strips * Count; ++i)
    asm volatile("" : "+f"(sums[i / Count][i % Count])::"memory");
}

template <int Strips, int Count>
FERRULE_FUNCTION void finish_wgmmas(float (&sums)[Strips][Count]) {
  commit_wgmmas();
  await_wgmmas(sums);
}

/// Of a wgmma's operand in shared memory, whose lines have 128 bytes and are swizzled in eights. If
/// they run across the depth, `next_box` is the bytes to the lines that continue them.
FERRULE_FUNCTION uint64 matrix_descriptor(uint32 address, uint32 next_box) {
  constexpr uint64 eight_lines = 1024;
  constexpr uint64 swizzle = uint64(1) << 62;
  return swizzle | eight_lines / 16 << 32 | (next_box / 16 << 16 | (address & 0x3ffff) / 16);
}

/// The inverse of `load_fragment`.
FERRULE_FUNCTION void store_fragment(void* row, Fragment f) {
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(row)),
      "r"(f.blocks[0]), "r"(f.blocks[1]), "r"(f.blocks[2]), "r"(f.blocks[3])
      : "memory");
}

FERRULE_FUNCTION void store_transposed_fragment(void* row, Fragment f) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                   shared_address(row)),
               "r"(f.blocks[0]), "r"(f.blocks[1]), "r"(f.blocks[2]), "r"(f.blocks[3])
               : "memory");
}

}  // namespace ferrule::shader
