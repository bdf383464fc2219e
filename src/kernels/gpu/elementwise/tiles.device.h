// Fused programs with no rows, some of whose inputs are contiguous along another axis than the
// output is. Those go through the threadgroup's memory, so that every access is coalesced.
#pragma once

#include "ferrule/gpu/fused.h"

namespace ferrule::shader {

/// Axes 0 and 1 of the inner walk are x, along which the output is contiguous, and y. The outer
/// walk counts tiles. A thread has one chunk, whose lanes lie along y.
///
/// A store to part of a 32-byte sector makes the GPU read the rest. So where the output's lines are
/// not aligned, `split.span` is `tile_threads_y - 1` instead of 0, and each line of a tile starts
/// up to that many elements early. A thread's lanes are `tile_threads_y` lines apart, and so alike.
template <int Lanes>
struct Tile {
  enum : int { height = Lanes * tile_threads_y, margin = tile_threads_y };

  Context context;
  int margin_inside;
  int width_inside;
  int height_inside;
  int x;  ///< Of this thread's chunk. It is negative in the margin.

  /// The odd length of a line keeps a column out of a single bank.
  template <int ElementBytes>
  struct alignas(8) Memory {
    uint8 bytes[(margin + tile_side) * (height + 1) * ElementBytes];
  };

  /// The whole threadgroup calls it together. `corner` is the offset of the tile.
  template <typename T, typename Shared, typename Offset>
  FERRULE_FUNCTION Vector<T, Lanes> read(FERRULE_SHARED Shared& memory,
                                         FERRULE_DEVICE const T* data, Offset corner,
                                         Offset x_stride, Offset y_stride) const {
    constexpr int lines_at_once = tile_side * tile_threads_y / height;
    constexpr int loads = (margin + tile_side) / lines_at_once;
    const Index3 thread_index = context.thread_index();
    const int flat = thread_index.y * tile_side + thread_index.x;
    const int first = flat / height;
    const int y = flat % height;
    T loaded[loads] = {};
#pragma unroll
    for (int i = 0; i < loads; ++i) {
      const int line = first + i * lines_at_once - margin;
      if (y < height_inside && line >= -margin_inside && line < width_inside)
        loaded[i] = data[corner + line * x_stride + y * y_stride];
    }

    auto lines = reinterpret_cast<FERRULE_SHARED T*>(memory.bytes);
#pragma unroll
    for (int i = 0; i < loads; ++i)
      lines[(first + i * lines_at_once) * (height + 1) + y] = loaded[i];
    context.barrier();
    Vector<T, Lanes> values = {};
#pragma unroll
    for (int i = 0; i < Lanes; ++i)
      values.set(i, lines[(margin + x) * (height + 1) + thread_index.y + i * tile_threads_y]);
    context.barrier();
    return values;
  }
};

/// `Program::load_tiles` loads the transposed inputs, and `Program::load` the rest.
template <typename Program, typename Shared>
FERRULE_FUNCTION void map_tiles(Context context, FERRULE_SHARED Shared& memory,
                                typename Program::Buffers buffers,
                                FERRULE_CONSTANT typename Program::Parameters& parameters) {
  using Offset = typename Program::Offset;
  constexpr int height = Tile<Program::lanes>::height;
  Offset index = context.group_index().x;
  const Offset left = parameters.outer.axes[0].take(index) * tile_side;
  const Offset top = parameters.outer.axes[1].take(index) * height;
  typename Program::Place place = {};
  parameters.outer.move_from(2, place.offsets, index);
  parameters.inner.axes[0].move(place.offsets, left);
  parameters.inner.axes[1].move(place.offsets, top);

  const int y = context.thread_index().y;
  const int margin = parameters.split.span;
  const Offset start = place.offsets.of[Program::first_output] +
                       y * parameters.inner.axes[1].strides[Program::first_output];
  const int x = int(context.thread_index().x) - int(start & margin);
  const Tile<Program::lanes> tile = {
      context, left == 0 ? 0 : margin,
      int(smaller<Offset>(tile_side, parameters.inner.axes[0].size - left)),
      int(smaller<Offset>(height, parameters.inner.axes[1].size - top)), x};
  typename Program::Chunk chunk;
  Program::load_tiles(tile, memory, chunk, buffers, place, parameters);

  if (x < -tile.margin_inside || x >= tile.width_inside || y >= tile.height_inside) return;
  parameters.inner.axes[0].move(place.offsets, x);
  parameters.inner.axes[1].move(place.offsets, y);
  place.lanes = (tile.height_inside - y + tile_threads_y - 1) / tile_threads_y;
  typename Program::Row row;
  load_chunk<Program, 0, true>(chunk, buffers, place, parameters);
  finish_chunk<Program, 0, true>(chunk, row, buffers, place, parameters);
}

}  // namespace ferrule::shader
