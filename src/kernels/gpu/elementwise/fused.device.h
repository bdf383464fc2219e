// How the code of a fused program is run on chunks, and the kernel for programs with no rows.
//
// Note [Generated programs]
// The host generates a struct `Program`, and one of the kernels here or in tiles.h, rows.h,
// scatter.h or scan.h runs it. The struct has these members.
//   Offset, Parameters, Buffers   The launch.
//   Chunk, Row                    The Element values of a chunk, and the Row values of its row.
//   lanes, row_lanes              How many elements those values have. See Note [Chunks].
//   lane_axis, peeled             Which axis of their walk they lie along; see Note [Peeling].
//   passes, held, unroll          Passes over a row; chunks that stay in a thread's registers
//                                 between them; other chunks that a thread has in flight.
//   load(step, ...)               The loads of a pass,
//   gather(step, ...)             if it `gathers`, its Gathers and the ops that give their indices,
//   load_late(...)                the loads that find their values in the cache (for short
//                                 rows, those that are made once, before the loop),
//   compute(step, ...)            its other ops, and its additions to the totals,
//   store(...)                    and the Element stores, which all belong to the last pass.
//   begin, finish(pass), end      The Row instructions before, between and after the passes.
//   prefetch(count, ...)          Asks for the start of a row to be brought into the cache.
//   result(...), pick(...)        What a Scatter or a scan takes, and where a Scatter puts it.
#pragma once

#include "ferrule/gpu/maps.h"
#include "ferrule/gpu/picks.h"

namespace ferrule::shader {

/// A pass over a chunk that has what earlier passes left in it, or else is `Fresh`.
template <int Pass, bool Fresh>
struct Step {};
template <int Number>
struct Pass {};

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
FERRULE_FUNCTION void gather_chunk(FERRULE_THREAD typename Program::Chunk& chunk,
                                   FERRULE_THREAD typename Program::Row& row,
                                   typename Program::Buffers buffers, typename Program::Place place,
                                   FERRULE_CONSTANT typename Program::Parameters& parameters) {
  if constexpr (Program::gathers) {
    if (place.whole) {
      Program::template gather<true>(Step<Number, Fresh>(), chunk, row, buffers, place, parameters);
    } else if (place.lanes > 0) {
      Program::template gather<false>(Step<Number, Fresh>(), chunk, row, buffers, place,
                                      parameters);
    }
  }
}

template <typename Program, int Number, bool Fresh>
FERRULE_FUNCTION void compute_chunk(FERRULE_THREAD typename Program::Chunk& chunk,
                                    FERRULE_THREAD typename Program::Row& row,
                                    typename Program::Buffers buffers,
                                    typename Program::Place place,
                                    FERRULE_CONSTANT typename Program::Parameters& parameters) {
  if (place.lanes == 0) return;
  if (place.whole) {
    Program::template load_late<true>(chunk, buffers, place, parameters);
  } else if constexpr (!Program::has_short_rows) {
    Program::template load_late<false>(chunk, buffers, place, parameters);
  }
  Program::compute(Step<Number, Fresh>(), chunk, row, place, parameters);
  if constexpr (Number == Program::passes - 1) {
    if (place.whole) {
      Program::template store<true>(chunk, row, buffers, place, parameters);
    } else {
      Program::template store<false>(chunk, row, buffers, place, parameters);
    }
  }
}

/// All that follows `load_chunk`.
template <typename Program, int Number, bool Fresh>
FERRULE_FUNCTION void finish_chunk(FERRULE_THREAD typename Program::Chunk& chunk,
                                   FERRULE_THREAD typename Program::Row& row,
                                   typename Program::Buffers buffers, typename Program::Place place,
                                   FERRULE_CONSTANT typename Program::Parameters& parameters) {
  gather_chunk<Program, Number, Fresh>(chunk, row, buffers, place, parameters);
  compute_chunk<Program, Number, Fresh>(chunk, row, buffers, place, parameters);
}

/// The place of the chunk `index` of the inner walk, from that of its row. Lanes that lie along the
/// outer walk are those of the row.
template <typename Program>
FERRULE_FUNCTION typename Program::Place place_of(typename Program::Place place,
                                                  typename Program::Offset index,
                                                  typename Program::Offset end,
                                                  FERRULE_CONSTANT
                                                  typename Program::Parameters& parameters) {
  if constexpr (Program::row_lanes > 1) {
    parameters.inner.move(place.offsets, index);
  } else if constexpr (Program::peeled >= 0) {
    place.template peel<Program::lanes>(Program::peeled, index, parameters);
  } else {
    const auto chunk =
        parameters.inner.template move_along<Program::lane_axis>(place.offsets, index);
    place.template measure<Program::lanes>(parameters.chunking, chunk);
  }
  place.whole = place.whole && index < end;
  place.lanes = index < end ? place.lanes : 0;
  place.index = index;
  return place;
}

/// A pass over `Count` fresh chunks, `stride` apart. All the loads are issued before any is used,
/// and then so are all the gathers.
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
  if constexpr (Program::gathers) {
#pragma unroll
    for (int i = 0; i < Count; ++i)
      gather_chunk<Program, Number, true>(chunks[i], row, buffers, places[i], parameters);
  }
#pragma unroll
  for (int i = 0; i < Count; ++i)
    compute_chunk<Program, Number, true>(chunks[i], row, buffers, places[i], parameters);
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
