// The kernel that runs before a GEMM to align an operand for TMA.
#pragma once

#include "ferrule/gpu/mma_gemm.h"

namespace ferrule::shader {

/// A point of `chunks` is 8 elements of the copy, and its axis 0 runs along a line.
template <int Axes>
struct PaddingLaunch {
  int64 length;
  Walk<int64, 1, Axes> chunks;
};

template <typename T, typename Launch>
FERRULE_FUNCTION void pad_lines(Context context, const T* from, T* to, const Launch& launch) {
  const int64 index = flat_thread_index<int64>(context);
  if (index >= launch.chunks.count) return;
  Offsets<int64, 1> at = {};
  const int count = smaller<int64>(8, launch.length - 8 * launch.chunks.move(at, index));
  const ShiftedSource<T> source = {from, 0};
  store_vector(to + 8 * index, source.finish(context, source.fetch(at.of[0], 0, 0, count), count));
}

}  // namespace ferrule::shader
