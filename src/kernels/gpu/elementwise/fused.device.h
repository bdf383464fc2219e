// What the code of a fused program is made of, and the kernel for programs with no rows.
//
// Note [Generated programs]
// The host generates a struct `Program` and one of the kernels here, in tiles.h or in rows.h runs
// it. The struct has these members.
//   Offset, Parameters, Buffers   The launch.
//   Chunk, Row                    The Element values of a chunk, and the Row values of its row.
//   lanes, row_lanes              How many elements those values have. See Note [Chunks].
//   passes, held, unroll          Passes over a row; chunks that stay in a thread's registers
//                                 between them; other chunks that a thread has in flight.
//   load(step, ...)               The loads of a pass,
//   load_late(...)                those that find their values in the cache,
//   compute(step, ...)            its ops, and its additions to the totals,
//   store(...)                    and the Element stores, which all belong to the last pass.
//   begin, finish(pass), end      The Row instructions before, between and after the passes.
//   prefetch(count, ...)          Asks for the start of a row to be brought into the cache.
#pragma once

#include "ferrule/gpu/maps.h"
#include "ferrule/gpu/parameters.h"
#include "ferrule/gpu/walk.h"

namespace ferrule::shader {

/// A threadgroup's teams divide `outer` among them, and the threads of one divide `inner`.
template <typename Offset, int Operands, int Scalars, int OuterAxes, int InnerAxes>
struct FusedParameters {
  Split split;
  Chunking chunking;
  uint64 scalars[Scalars];
  Walk<Offset, Operands, OuterAxes> outer;
  Walk<Offset, Operands, InnerAxes> inner;
  Offset lane_strides[Operands];
};

/// A pass over a chunk that has what earlier passes left in it, or else is `Fresh`.
template <int Pass, bool Fresh>
struct Step {};
template <int Number>
struct Pass {};

/// How an operand's elements lie along the lanes of a whole chunk.
enum class Access { Adjacent, Same, Strided };

/// Where a chunk is. One with no lanes lies outside the domain.
template <typename Offset, int Operands>
struct Place {
  Offsets<Offset, Operands> offsets;
  int lanes;
  bool whole;

  FERRULE_FUNCTION void measure(FERRULE_CONSTANT Chunking& chunking, Offset position) {
    whole = position < Offset(chunking.whole_chunks);
    lanes = position < Offset(chunking.long_chunks) ? chunking.long_lanes : chunking.short_lanes;
  }
};

template <bool Whole, Access How, int Lanes, typename T, typename Place, typename Parameters>
FERRULE_FUNCTION Vector<T, Lanes> read(FERRULE_DEVICE const T* data, int slot, Place place,
                                       FERRULE_CONSTANT Parameters& parameters) {
  const auto offset = place.offsets.of[slot];
  if constexpr (How == Access::Same) {
    return repeat<Lanes>(data[offset]);
  } else if constexpr (Whole && How == Access::Adjacent) {
    return load_vector<Lanes>(data + offset);
  } else {
    return load_lanes<Lanes>(data, offset, parameters.lane_strides[slot],
                             Whole ? Lanes : place.lanes);
  }
}

template <bool Whole, Access How, int Lanes, typename T, typename Place, typename Parameters>
FERRULE_FUNCTION void write(FERRULE_DEVICE T* data, int slot, Place place,
                            FERRULE_CONSTANT Parameters& parameters, Vector<T, Lanes> values) {
  const auto offset = place.offsets.of[slot];
  if constexpr (Whole && How == Access::Adjacent) {
    store_vector(data + offset, values);
  } else {
    store_lanes(data, offset, parameters.lane_strides[slot], Whole ? Lanes : place.lanes, values);
  }
}

/// The offsets that `read` would use, counted from the scalar `first`.
template <Access How, typename T, int Lanes, typename Place, typename Parameters>
FERRULE_FUNCTION Vector<T, Lanes> indices(int first, int slot, Place place,
                                          FERRULE_CONSTANT Parameters& parameters) {
  Vector<T, Lanes> values;
#pragma unroll
  for (int i = 0; i < Lanes; ++i) {
    values.lanes[i] = T(parameters.scalars[first] + int64(place.offsets.of[slot]) +
                        (How == Access::Same ? 0 : i * int64(parameters.lane_strides[slot])));
  }
  return values;
}

/// A Row value as an Element instruction sees it.
template <int Lanes, typename T, int RowLanes>
FERRULE_FUNCTION Vector<T, Lanes> spread(Vector<T, RowLanes> value) {
  if constexpr (Lanes == RowLanes) {
    return value;
  } else {
    return repeat<Lanes>(value.get(0));
  }
}

template <typename Program, int Number, bool Fresh>
FERRULE_FUNCTION void load_chunk(FERRULE_THREAD typename Program::Chunk& chunk,
                                 typename Program::Buffers buffers, typename Program::Place place,
                                 FERRULE_CONSTANT typename Program::Parameters& parameters) {
  if (place.whole) {
    Program::template load<true>(Step<Number, Fresh>(), chunk, buffers, place, parameters);
  } else if (place.lanes > 0) {
    Program::template load<false>(Step<Number, Fresh>(), chunk, buffers, place, parameters);
  }
}

template <typename Program, int Number, bool Fresh>
FERRULE_FUNCTION void finish_chunk(FERRULE_THREAD typename Program::Chunk& chunk,
                                   FERRULE_THREAD typename Program::Row& row,
                                   typename Program::Buffers buffers, typename Program::Place place,
                                   FERRULE_CONSTANT typename Program::Parameters& parameters) {
  if (place.lanes == 0) return;
  if (place.whole) {
    Program::template load_late<true>(chunk, buffers, place, parameters);
  } else {
    Program::template load_late<false>(chunk, buffers, place, parameters);
  }
  Program::compute(Step<Number, Fresh>(), chunk, row, place.lanes, parameters);
  if constexpr (Number == Program::passes - 1) {
    if (place.whole) {
      Program::template store<true>(chunk, row, buffers, place, parameters);
    } else {
      Program::template store<false>(chunk, row, buffers, place, parameters);
    }
  }
}

/// The place of the chunk `index` of the inner walk, from that of its row. Lanes that lie along the
/// outer walk are those of the row.
template <typename Program>
FERRULE_FUNCTION typename Program::Place place_of(typename Program::Place place,
                                                  typename Program::Offset index,
                                                  typename Program::Offset end,
                                                  FERRULE_CONSTANT
                                                  typename Program::Parameters& parameters) {
  const auto position = parameters.inner.move(place.offsets, index);
  if constexpr (Program::row_lanes == 1) place.measure(parameters.chunking, position);
  place.whole = place.whole && index < end;
  place.lanes = index < end ? place.lanes : 0;
  return place;
}

/// A pass over `Count` fresh chunks, `stride` apart. All the loads are issued before any is used.
template <typename Program, int Number, int Count>
FERRULE_FUNCTION void sweep(FERRULE_THREAD typename Program::Chunk* chunks,
                            FERRULE_THREAD typename Program::Row& row,
                            typename Program::Buffers buffers, typename Program::Place origin,
                            typename Program::Offset first, typename Program::Offset stride,
                            typename Program::Offset end,
                            FERRULE_CONSTANT typename Program::Parameters& parameters) {
  typename Program::Place places[Count];
#pragma unroll
  for (int i = 0; i < Count; ++i) {
    places[i] = place_of<Program>(origin, first + i * stride, end, parameters);
    load_chunk<Program, Number, true>(chunks[i], buffers, places[i], parameters);
  }
#pragma unroll
  for (int i = 0; i < Count; ++i) {
    finish_chunk<Program, Number, true>(chunks[i], row, buffers, places[i], parameters);
  }
}

/// A threadgroup takes `split.span` chunks, up to `unroll` for each of its threads.
template <typename Program>
FERRULE_FUNCTION void map_elements(Context context, FERRULE_SHARED NothingShared&,
                                   typename Program::Buffers buffers,
                                   FERRULE_CONSTANT typename Program::Parameters& parameters) {
  using Offset = typename Program::Offset;
  const Offset span = parameters.split.span;
  const Offset begin = Offset(context.group_index().x) * span;
  typename Program::Chunk chunks[Program::unroll];
  typename Program::Row row;
  sweep<Program, 0, Program::unroll>(chunks, row, buffers, {}, begin + context.thread_index().x,
                                     context.group_size().x,
                                     smaller(begin + span, parameters.inner.count), parameters);
}

}  // namespace ferrule::shader
