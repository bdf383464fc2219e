#include "plan/loops/turns.h"

#include <algorithm>

#include "base/sizes.h"
#include "base/thread_pool.h"
#include "plan/loops/rows.h"

namespace ferrule::detail {
namespace {

/// The row that stacks a state as each turn finds it, as a gradient wants.
std::optional<std::size_t> row_of_state(const Loop& loop, std::size_t state) {
  const std::vector<ValueId>& outputs = loop.body.outputs;
  const auto found =
      std::find(outputs.begin() + static_cast<std::ptrdiff_t>(loop.subgraph.state_count),
                outputs.end(), state);
  return found != outputs.end() ? std::optional(found - outputs.begin()) : std::nullopt;
}

/// A state lives in the row that stacks it, if there is one. Otherwise it is overwritten in place
/// where the plan allows that, and else it alternates.
void encode_scan(RoutineEncoder& encoder, const Loop& loop, const Frame& whole) {
  const Subgraph& scan = loop.subgraph;
  const std::size_t first_output = whole.input_count;
  std::vector<Cursor> cursors = moving_cursors(loop.turn_bytes(whole));
  Frame frame = loop.turn_frame(whole, 0);
  TracedGraph body = loop.body;
  std::vector<std::optional<std::size_t>> rows(scan.state_count);
  for (std::size_t i = 0; i < scan.state_count; ++i) {
    const std::size_t next = first_output + i;
    frame.places[i] = frame.places[next];
    if (!(rows[i] = row_of_state(loop, i))) continue;
    // The row's own place is then free to lead to the state's result.
    const std::size_t row = first_output + *rows[i];
    const std::int64_t stride = std::exchange(cursors[row].stride_bytes, 0);
    std::swap(frame.places[i], frame.places[row]);
    frame.places[next] = frame.places[i] + stride;
    cursors[i] = {i, stride};
    cursors[next] = {next, stride, Cursor::Switch::OnLastTurn, row};
    body.outputs[*rows[i]] = -1;
  }

  RoutineEncoder routine(&encoder);
  const Frame inner = frame.within(routine, cursors);
  std::vector<Location> outputs;
  for (std::size_t i = 0; i < body.outputs.size(); ++i) {
    if (body.outputs[i] >= 0) outputs.push_back(inner.results()[i]);
  }
  std::erase(body.outputs, -1);
  const PlannedGraph planned(body, inner.layouts(), scan.device, scan.state_count);
  for (std::size_t i = 0; i < scan.state_count; ++i) {
    if (!rows[i] && planned.works_in_place(i)) {
      outputs[i] = inner.places[i];
    } else if (!rows[i]) {
      alternate(encoder, loop, i, scan.length, frame, cursors);
    }
    encoder.copy(whole.places[i], frame.places[i], loop.state_bytes(i));
  }
  planned.encode(routine, inner.inputs(), outputs, inner.faults());
  const RoutineHandle turn = routine.finish();
  const TurnLength length = turn->effort().flops > 0x1p36 ? TurnLength::Long : TurnLength::Short;
  encode_turns(encoder, turn, scan.length, std::move(cursors), length, turn_args(loop, frame));
}

/// The state is in its results. What cannot be overwritten in place is copied there after each
/// turn.
void encode_while_loop(RoutineEncoder& encoder, const Loop& loop, Frame frame) {
  const std::size_t state_count = loop.subgraph.state_count;
  for (std::size_t i = 0; i < state_count; ++i) {
    encoder.copy(frame.places[i], frame.results()[i], loop.state_bytes(i));
    frame.places[i] = frame.results()[i];
  }
  RoutineEncoder routine(&encoder);
  const Frame inner = frame.within(routine);
  const PlannedGraph planned(loop.body, inner.layouts(), loop.subgraph.device, state_count);
  std::vector<Location> outputs;
  outputs.reserve(state_count);
  for (std::size_t i = 0; i < state_count; ++i) {
    outputs.push_back(planned.works_in_place(i) ? inner.places[i]
                                                : routine.reserve(loop.state_bytes(i)));
  }
  planned.encode(routine, inner.inputs(), outputs, inner.faults());
  for (std::size_t i = 0; i < state_count; ++i) {
    if (!planned.works_in_place(i)) routine.copy(outputs[i], inner.places[i], loop.state_bytes(i));
  }
  encode_while(encoder, routine.finish(), loop.state_bytes(0), TurnLength::Short,
               turn_args(loop, frame));
}

/// Whether a share of each result is one run of memory in every turn.
bool leads_results(const Loop& loop, const RowAxis& axis) {
  for (std::size_t i = 0; i < loop.outputs.size(); ++i) {
    const Shape& shape = loop.outputs[i].shape;
    const int own = axis.of_value[loop.body.outputs[i]];
    if (own > 0 && element_count({shape.begin(), shape.begin() + own}) != 1) return false;
  }
  return true;
}

/// How many rows a share should have, or all of them. Measured on 2 cores of Zen 5.
std::int64_t rows_in_a_share(const Loop& loop, const RowAxis& axis) {
  /// With less in all, waking the other threads takes longer.
  constexpr double least_work = 0x1p19;
  /// What a turn writes should stay in a core's second cache.
  constexpr double cached_bytes = 256 * kibibyte;
  /// Every share reads the arrays that have no rows, which a matmul makes up for with so many.
  constexpr std::int64_t rows_for_weights = 32;

  const double work = work_of(loop.body);
  const double turns = loop.subgraph.form == Subgraph::Form::Scan ? loop.subgraph.length : 64;
  const double repeated = work_of(with_rows(loop.body, axis, 0));
  if (work * turns < least_work) return axis.size;
  double own_bytes = 0;
  double common_bytes = 0;
  for (std::size_t i = 0; i < loop.body.inputs.size(); ++i) {
    const auto& [shape, dtype] = loop.body.inputs[i];
    (axis.of_value[i] != RowAxis::none ? own_bytes : common_bytes) +=
        static_cast<double>(element_count(shape) * size_of(dtype));
  }
  const std::int64_t threads = pool_size();
  // Temporaries take about as much again as the inputs, and so do the results.
  const auto wanted = static_cast<std::int64_t>(3 * own_bytes / cached_bytes) + 1;
  std::int64_t rows = ceil_div(axis.size, round_up(wanted, threads));
  if (common_bytes > cached_bytes * (wanted > threads ? 0.125 : 2))
    rows = std::max(rows, rows_for_weights);
  if (rows >= 64) rows = round_up(rows, std::int64_t{16});
  const std::int64_t shares = ceil_div(axis.size, rows);
  const bool is_worth_it = shares >= threads && static_cast<double>(shares) * repeated < work / 4;
  return is_worth_it ? rows : axis.size;
}

/// An axis to share out, and the rows in a share.
std::optional<std::pair<RowAxis, std::int64_t>> choose_shares(const Loop& loop) {
  for (RowAxis& axis : find_row_axes(loop.body, loop.subgraph.state_count)) {
    if (!leads_results(loop, axis)) continue;
    if (const std::int64_t rows = rows_in_a_share(loop, axis); rows < axis.size)
      return std::pair(std::move(axis), rows);
  }
  return std::nullopt;
}

/// The routine for one share of that many rows.
RoutineHandle record_share(const Encoder& encoder, const Loop& loop, const Frame& frame,
                           std::span<const Cursor> cursors, const RowAxis& axis,
                           std::int64_t rows) {
  RoutineEncoder routine(&encoder);
  const Frame shared = frame.within(routine, cursors);
  // Every share makes the results that have no rows, by itself, and then writes the same bytes.
  Frame own = shared;
  std::vector<std::pair<std::size_t, std::size_t>> copies;
  for (std::size_t i = frame.input_count; i < frame.strides.size(); ++i) {
    if (axis.of_value[loop.value_at(i)] != RowAxis::none) continue;
    const auto& [shape, dtype] = loop.subgraph.results[i - frame.input_count];
    copies.emplace_back(i, element_count(shape) * size_of(dtype));
    own.places[i] = routine.reserve(copies.back().second);
  }
  encode_planned_turns(routine, {loop.subgraph, with_rows(loop.body, axis, rows)}, own);
  for (const auto& [i, size_bytes] : copies)
    routine.copy(own.places[i], shared.places[i], size_bytes);
  return routine.finish();
}

}  // namespace

std::vector<Arg> turn_args(const Loop& loop, const Frame& frame) {
  std::vector<Arg> args = frame.args();
  for (std::size_t i = 0; i < loop.subgraph.state_count; ++i) args[i] = frame.places[i].write();
  return args;
}

std::vector<Cursor> moving_cursors(std::span<const std::int64_t> stride_bytes) {
  std::vector<Cursor> cursors;
  cursors.reserve(stride_bytes.size());
  for (const std::int64_t stride : stride_bytes) cursors.push_back({cursors.size(), stride});
  return cursors;
}

void alternate(RoutineEncoder& encoder, const Loop& loop, std::size_t state, std::int64_t count,
               Frame& frame, std::vector<Cursor>& cursors) {
  const std::size_t next = frame.input_count + state;
  frame.places[state] = frame.places[next];
  frame.places[count % 2 == 0 ? next : state] = encoder.reserve(loop.state_bytes(state));
  cursors[state] = {state, 0, Cursor::Switch::OnOddTurns, next};
  cursors[next] = {next, 0, Cursor::Switch::OnOddTurns, state};
}

void encode_planned_turns(RoutineEncoder& encoder, const Loop& loop, const Frame& frame) {
  if (loop.subgraph.form == Subgraph::Form::Scan) return encode_scan(encoder, loop, frame);
  encode_while_loop(encoder, loop, frame);
}

bool suits_row_shares(const Loop& loop) { return choose_shares(loop).has_value(); }

bool encode_row_shares(RoutineEncoder& encoder, const Loop& loop, const Frame& frame) {
  const auto chosen = choose_shares(loop);
  if (!chosen) return false;
  const auto& [axis, rows] = *chosen;
  std::vector<std::int64_t> moves(frame.places.size());
  for (std::size_t i = 0; i < frame.strides.size(); ++i) {
    const int own = axis.of_value[loop.value_at(i)];
    if (own == RowAxis::none) continue;
    moves[i] = rows * frame.strides[i][own + (loop.is_stacked(i) ? 1 : 0)] *
               static_cast<std::int64_t>(size_of(loop.spec_at(i).dtype));
  }
  const std::vector<Cursor> cursors = moving_cursors(moves);
  const RoutineHandle share = record_share(encoder, loop, frame, cursors, axis, rows);
  const std::int64_t rest = axis.size % rows;
  encode_shares(encoder, share,
                rest != 0 ? record_share(encoder, loop, frame, cursors, axis, rest) : share,
                ceil_div(axis.size, rows), cursors, frame.args());
  return true;
}

}  // namespace ferrule::detail
