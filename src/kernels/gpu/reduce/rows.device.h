// Fused programs with rows. A team along x takes a row, with its lanes along that row. A team along
// y takes as many neighbouring rows as there are lanes, which suits sums down columns. Short rows
// would leave a thread too little to do, so there a team along x takes a row for each lane. The
// same suits operands that all broadcast, as the lanes then share what is loaded.
//
// The first chunks of each thread stay in its registers from pass to pass. What a row has beyond
// those is loaded and computed afresh in every pass.
#pragma once

#include "ferrule/gpu/fused.h"
#include "ferrule/gpu/totals.h"

namespace ferrule::shader {

/// What `Program::finish` needs to turn a thread's total into its team's.
template <typename Program, Along Direction, typename Shared>
struct Reducer {
  using Offset = typename Program::Offset;

  Team<Direction> team;
  FERRULE_SHARED Shared& memory;
  FERRULE_DEVICE uint8* partials;
  Offset row;

  /// `number` counts the program's reductions. Each has `total_bytes` in `partials` for each lane
  /// of each row of each part. Columns lie there in their order, for `merge_columns`.
  template <typename Op, typename Total, int Lanes>
  FERRULE_FUNCTION Vector<Total, Lanes> reduce(int number, Vector<Total, Lanes> total,
                                               typename Program::Place place,
                                               FERRULE_CONSTANT
                                               typename Program::Parameters& parameters) const {
    const Split split = parameters.split;
    const Offset rows = parameters.outer.count;
    auto start = partials + int64(number) * split.parts * rows * Lanes * Program::total_bytes;
    if constexpr (Lanes == 1) {
      return settle<Op, (Program::passes > 1)>(team, total, memory, split, start, row, rows);
    } else if constexpr (Program::passes > 1 || Program::has_short_rows) {
      return team.template combine<Op>(total, memory);
    } else {
      total = team.template combine<Op, false>(total, memory);
      if (split.phase != Phase::Parts || row >= rows || team.member() != 0) return total;
      const Offset step = Offset(parameters.chunking.lane_step);
      const Offset first =
          step == 1 ? row * Lanes : (row - place.position) * Lanes + place.position;
      auto slots = reinterpret_cast<FERRULE_DEVICE Vector<Total, 1>*>(start) +
                   int64(team.context.group_index().y) * rows * Lanes;
#pragma unroll
      for (int i = 0; i < Lanes; ++i) slots[first + i * step] = repeat<1>(total.lanes[i]);
      return total;
    }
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
      places[i].index = first + i * stride;
      parameters.inner.move(places[i].offsets, places[i].index);
      Program::template load<true>(Step<0, true>(), chunks[i], buffers, places[i], parameters);
    }
    if constexpr (Program::gathers) {
#pragma unroll
      for (int i = 0; i < Program::unroll; ++i) {
        Program::template gather<true>(Step<0, true>(), chunks[i], row, buffers, places[i],
                                       parameters);
      }
    }
#pragma unroll
    for (int i = 0; i < Program::unroll; ++i) {
      Program::compute(Step<0, true>(), chunks[i], row, places[i], parameters);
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
  constexpr bool has_columns =
      Program::row_lanes > 1 && !Program::has_short_rows && Program::passes == 1;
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
  if constexpr (!Program::holds_rows) {
    typename Program::Chunk repeated;
    if constexpr (Program::has_short_rows) {
      repeated = {};
      Program::template load_late<false>(repeated, buffers, origin, parameters);
    }
#pragma unroll 1
    for (Offset i = first + Program::held * stride; i < range.end; i += unroll * stride) {
      typename Program::Chunk chunks[unroll];
      if constexpr (Program::has_short_rows) {
#pragma unroll
        for (int n = 0; n < unroll; ++n) chunks[n] = repeated;
      }
      sweep<Program, Number, unroll>(chunks, row, buffers, origin, i, stride, range.end,
                                     parameters);
    }
  }
  Program::finish(Pass<Number>(), row, buffers, origin, reducer, parameters);
  if constexpr (Number + 1 < Program::passes) {
    run_passes<Program, Number + 1>(reducer, held, row, buffers, origin, range, parameters);
  }
}

/// The place of a row of the outer walk. A team past the last row still has to meet the others at
/// their barriers, and so gets a place with no lanes.
template <typename Program>
FERRULE_FUNCTION typename Program::Place place_of_row(typename Program::Offset index,
                                                      FERRULE_CONSTANT
                                                      typename Program::Parameters& parameters) {
  typename Program::Place place = {{}, 1, false};
  const bool exists = index < parameters.outer.count;
  const auto chunk =
      parameters.outer.template move_along<Program::lane_axis>(place.offsets, exists ? index : 0);
  if constexpr (Program::row_lanes > 1)
    place.template measure<Program::row_lanes>(parameters.chunking, chunk);
  place.whole = place.whole && exists && !Program::has_short_rows;
  place.lanes = exists ? place.lanes : 0;
  return place;
}

template <typename Program, typename Shared>
FERRULE_FUNCTION void map_rows(Context context, FERRULE_SHARED Shared& memory,
                               typename Program::Buffers buffers, FERRULE_DEVICE uint8* partials,
                               FERRULE_CONSTANT typename Program::Parameters& parameters) {
  using Offset = typename Program::Offset;
  constexpr Along direction =
      Program::row_lanes == 1 || Program::has_short_rows ? Along::X : Along::Y;
  const Team<direction> team = {context};
  const Offset index = team.template index_in_grid<Offset>();
  const auto origin = place_of_row<Program>(index, parameters);
  const bool exists = origin.lanes != 0;
  typename Program::Row row;
  Program::begin(row, buffers, origin, parameters);

  const Reducer<Program, direction, Shared> reducer = {team, memory, partials, index};
  typename Program::Chunk held[Program::held > 0 ? Program::held : 1];
  run_passes<Program, 0>(reducer, held, row, buffers, origin,
                         range_of(context, parameters.split, exists ? parameters.inner.count : 0),
                         parameters);

  if constexpr (Program::stores_rows) {
    context.barrier();  // An output may be an input that another member has yet to load.
    if (exists && team.member() == 0 && parameters.split.phase != Phase::Parts)
      Program::end(row, buffers, origin, parameters);
  }
}

/// As a Reducer, for totals that the parts have left. They are the last operand of the walks, and
/// each reduction has `split.span` of them.
template <typename Program, typename Shared>
struct Merger {
  Team<Along::Y> team;
  FERRULE_SHARED Shared& memory;
  FERRULE_DEVICE const uint8* partials;

  template <typename Op, typename Total>
  FERRULE_FUNCTION Vector<Total, 1> reduce(int number, Vector<Total, 1> total,
                                           typename Program::Place place,
                                           FERRULE_CONSTANT
                                           typename Program::Parameters& parameters) const {
    using Offset = typename Program::Offset;
    auto slots = reinterpret_cast<FERRULE_DEVICE const Vector<Total, 1>*>(
        partials + number * parameters.split.span * Program::total_bytes);
    const Offset count = place.lanes != 0 ? parameters.inner.count : 0;
#pragma unroll 4
    for (Offset i = team.member(); i < count; i += team.size()) {
      auto offsets = place.offsets;
      parameters.inner.move(offsets, i);
      total = team.template merge<Op>(total,
                                      Vector<Total, 1>(slots[offsets.of[Program::operands - 1]]));
    }
    return team.template combine<Op, false>(total, memory);
  }
};

/// The second dispatch for columns that were split, with a team for each. See Note [Split
/// reductions].
template <typename Program, typename Shared>
FERRULE_FUNCTION void merge_columns(Context context, FERRULE_SHARED Shared& memory,
                                    typename Program::Buffers buffers,
                                    FERRULE_DEVICE const uint8* partials,
                                    FERRULE_CONSTANT typename Program::Parameters& parameters) {
  const Team<Along::Y> team = {context};
  const auto origin =
      place_of_row<Program>(team.template index_in_grid<typename Program::Offset>(), parameters);
  typename Program::Row row;
  Program::begin(row, buffers, origin, parameters);
  const Merger<Program, Shared> merger = {team, memory, partials};
  Program::finish(Pass<0>(), row, buffers, origin, merger, parameters);
  if (origin.lanes != 0 && team.member() == 0) Program::end(row, buffers, origin, parameters);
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
