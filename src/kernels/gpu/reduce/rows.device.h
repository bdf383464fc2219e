// Fused programs with rows. A team along x takes a row, with its lanes along that row. A team along
// y takes as many neighbouring rows as there are lanes, which suits sums down columns.
//
// The first chunks of each thread stay in its registers from pass to pass. What a row has beyond
// those is loaded and computed afresh in every pass, so one kernel serves rows of every length.
#pragma once

#include "ferrule/gpu/fused.h"
#include "ferrule/gpu/team.h"

namespace ferrule::shader {

/// Adds a chunk's values to a thread's total.
template <typename Op, typename T, int RowLanes, int Lanes>
FERRULE_FUNCTION void accumulate(FERRULE_THREAD Vector<Wide<T>, RowLanes>& total,
                                 Vector<T, Lanes> values, int count) {
  if constexpr (RowLanes == Lanes) {
#pragma unroll
    for (int i = 0; i < Lanes; ++i) total.lanes[i] = Op::apply(total.lanes[i], values.wide(i));
  } else {
    Wide<T> own = values.wide(0);
#pragma unroll
    for (int i = 1; i < Lanes; ++i) {
      if (i < count) own = Op::apply(own, values.wide(i));
    }
    total.lanes[0] = Op::apply(total.lanes[0], own);
  }
}

/// What `Program::finish` needs to make the value of a Reduce.
template <Along Direction, typename Shared, typename Offset>
struct Reducer {
  Team<Direction> team;
  FERRULE_SHARED Shared& memory;
  Split split;
  FERRULE_DEVICE uint8* partials;
  Offset row;
  Offset rows;

  /// `number` counts the program's Reduces. Each has 8 bytes a lane for each part of each row.
  template <typename Op, typename T, int Lanes>
  FERRULE_FUNCTION Vector<T, Lanes> reduce(int number, Vector<Wide<T>, Lanes> total) const {
    const int64 start = int64(number) * split.parts * rows * Lanes * 8;
    return narrow<T>(settle<Op>(team, total, memory, split, partials + start, row, rows));
  }
};

/// The one pass down columns whose chunks are whole, for as long as a thread has `unroll` of them
/// left. It tests no bounds, and loads what repeats only once. Gives where it stopped.
template <typename Program, typename Offset>
FERRULE_FUNCTION Offset sweep_whole_columns(FERRULE_THREAD typename Program::Row& row,
                                            typename Program::Buffers buffers,
                                            typename Program::Place origin, Offset first,
                                            Offset stride, Offset end,
                                            FERRULE_CONSTANT
                                            typename Program::Parameters& parameters) {
  typename Program::Chunk repeated = {};
  Program::template load_late<true>(repeated, buffers, origin, parameters);
#pragma unroll 1
  for (; first + (Program::unroll - 1) * stride < end; first += Program::unroll * stride) {
    typename Program::Chunk chunks[Program::unroll];
    typename Program::Place places[Program::unroll];
#pragma unroll
    for (int i = 0; i < Program::unroll; ++i) {
      chunks[i] = repeated;
      places[i] = origin;
      parameters.inner.move(places[i].offsets, first + i * stride);
      Program::template load<true>(Step<0, true>(), chunks[i], buffers, places[i], parameters);
    }
#pragma unroll
    for (int i = 0; i < Program::unroll; ++i) {
      Program::compute(Step<0, true>(), chunks[i], row, Program::lanes, parameters);
      Program::template store<true>(chunks[i], row, buffers, places[i], parameters);
    }
  }
  return first;
}

template <typename Program, int Number, typename Reducer>
FERRULE_FUNCTION void run_passes(Reducer reducer, FERRULE_THREAD typename Program::Chunk* held,
                                 FERRULE_THREAD typename Program::Row& row,
                                 typename Program::Buffers buffers, typename Program::Place origin,
                                 Range<typename Program::Offset> range,
                                 FERRULE_CONSTANT typename Program::Parameters& parameters) {
  using Offset = typename Program::Offset;
  const Offset stride = reducer.team.size();
  Offset first = range.begin + reducer.team.member();
  constexpr bool has_columns = Program::row_lanes > 1 && Program::passes == 1;
  if constexpr (has_columns) {
    if (origin.whole)
      first =
          sweep_whole_columns<Program>(row, buffers, origin, first, stride, range.end, parameters);
  }
  if constexpr (Program::held > 0 && Number == 0) {
    sweep<Program, 0, Program::held>(held, row, buffers, origin, first, stride, range.end,
                                     parameters);
  } else if constexpr (Program::held > 0) {
    // One at a time: what a later pass loads, such as a norm's weights, would double the registers.
#pragma unroll
    for (int i = 0; i < Program::held; ++i) {
      const auto place = place_of<Program>(origin, first + i * stride, range.end, parameters);
      load_chunk<Program, Number, false>(held[i], buffers, place, parameters);
      finish_chunk<Program, Number, false>(held[i], row, buffers, place, parameters);
    }
  }
  // Chunks that are not whole take more registers.
  constexpr int unroll =
      has_columns ? (Program::unroll * 2 + Program::lanes - 1) / Program::lanes : Program::unroll;
#pragma unroll 1
  for (Offset i = first + Program::held * stride; i < range.end; i += unroll * stride) {
    typename Program::Chunk chunks[unroll];
    sweep<Program, Number, unroll>(chunks, row, buffers, origin, i, stride, range.end, parameters);
  }
  Program::finish(Pass<Number>(), row, reducer, parameters);
  if constexpr (Number + 1 < Program::passes) {
    run_passes<Program, Number + 1>(reducer, held, row, buffers, origin, range, parameters);
  }
}

template <typename Program, typename Shared>
FERRULE_FUNCTION void map_rows(Context context, FERRULE_SHARED Shared& memory,
                               typename Program::Buffers buffers, FERRULE_DEVICE uint8* partials,
                               FERRULE_CONSTANT typename Program::Parameters& parameters) {
  using Offset = typename Program::Offset;
  constexpr Along direction = Program::row_lanes == 1 ? Along::X : Along::Y;
  const Team<direction> team = {context};
  const Offset rows = parameters.outer.count;
  const Offset index = team.template index_in_grid<Offset>();
  // A team past the last row still has to meet the others at their barriers.
  const bool exists = index < rows;

  typename Program::Place origin = {{}, 1, false};
  const Offset position = parameters.outer.move(origin.offsets, exists ? index : 0);
  if constexpr (direction == Along::Y) origin.measure(parameters.chunking, position);
  typename Program::Row row;
  Program::begin(row, buffers, origin, parameters);

  const Reducer<direction, Shared, Offset> reducer = {team,     memory, parameters.split,
                                                      partials, index,  rows};
  typename Program::Chunk held[Program::held > 0 ? Program::held : 1];
  run_passes<Program, 0>(reducer, held, row, buffers, origin,
                         range_of(context, parameters.split, exists ? parameters.inner.count : 0),
                         parameters);

  if constexpr (Program::stores_rows) {
    context.barrier();  // An output may be an input that another member has yet to load.
    if (exists && team.member() == 0 && parameters.split.phase != Phase::Parts) {
      Program::end(row, buffers, origin, parameters);
    }
  }
}

/// For CUDA. A team loads nothing while it reduces, so it asks for the row of one that starts soon.
/// Where there is none, a first team asks for its own, and so for a norm's weights.
template <typename Program, typename Context>
FERRULE_FUNCTION void prefetch_row(Context context, typename Program::Buffers buffers,
                                   FERRULE_CONSTANT typename Program::Parameters& parameters) {
  using Offset = typename Program::Offset;
  constexpr int threads_ahead = 512;  // For each compute unit. Measured on an H100.
  const Team<Along::X> team = {context};
  if (team.member() != 0 || parameters.chunking.whole_chunks == 0) return;
  const Offset own = team.template index_in_grid<Offset>();
  Offset index = own + context.compute_units() *
                           (team.size() > threads_ahead ? team.size() : threads_ahead) /
                           team.size();
  if (index >= parameters.outer.count) {
    if (own != 0) return;
    index = 0;
  }
  typename Program::Place place = {{}, 1, false};
  parameters.outer.move(place.offsets, index);
  Program::prefetch(
      smaller<Offset>(parameters.chunking.whole_chunks, 8 * team.size()) * Program::lanes,
      index == 0, buffers, place, parameters);
}

}  // namespace ferrule::shader
