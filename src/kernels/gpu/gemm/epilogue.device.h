// A GEMV's epilogue: a fused program that runs at its end, with one lane for each thread.
#pragma once

#include "ferrule/gpu/fused.h"
#include "ferrule/gpu/gemv_single.h"

namespace ferrule::shader {

/// For the results that this threadgroup has just stored, of up to `Count` vectors. The program's
/// domain is that of all the results, in their order.
template <typename Program, int Count, typename Launch>
FERRULE_FUNCTION void run_epilogue(Context context, FERRULE_CONSTANT Launch& launch, GemvPlace at,
                                   typename Program::Buffers buffers,
                                   FERRULE_CONSTANT typename Program::Parameters& parameters) {
  FERRULE_CONSTANT GemvParameters& sizes = launch.sizes;
  const int vectors = smaller<int64>(Count, sizes.vectors - at.of[Launch::first_vector]);
  const int columns = smaller<int64>(launch.groups.axes[0].strides[Launch::first_column],
                                     sizes.columns - at.of[Launch::first_column]);
  const int first = at.of[Launch::out] + at.of[Launch::first_column] * sizes.out_column_stride;
  const Index3 size = context.group_size();
  context.buffer_barrier();
#pragma unroll 1
  for (int i = context.thread_index().y * size.x + context.thread_index().x; i < Count * columns;
       i += size.x * size.y) {
    if (i % Count >= vectors) continue;
    const int index =
        first + i / Count * int(sizes.out_column_stride) + i % Count * int(sizes.out_vector_stride);
    typename Program::Place place = {{}, 1, false};
    parameters.inner.move(place.offsets, index);
    typename Program::Chunk chunk;
    typename Program::Row row;
    load_chunk<Program, 0, true>(chunk, buffers, place, parameters);
    finish_chunk<Program, 0, true>(chunk, row, buffers, place, parameters);
  }
}

}  // namespace ferrule::shader
