// Running a loop on the CPU: in shares of its rows, or as a small loop.
#include <algorithm>

#include "base/sizes.h"
#include "base/thread_pool.h"
#include "plan/loops/loop_program.h"
#include "plan/loops/rows_last.h"
#include "plan/loops/turns.h"

namespace ferrule::detail {
namespace {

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
  // Rounding the rows up may leave a few of many threads without a share.
  const bool is_worth_it =
      2 * shares > threads && static_cast<double>(shares) * repeated < work / 4;
  return is_worth_it ? rows : axis.size;
}

/// An axis to share out, and the rows in a share.
std::optional<std::pair<RowAxis, std::int64_t>> choose_shares(const Loop& loop) {
  for (RowAxis& axis : find_row_axes(loop.body, loop.subgraph.state_count)) {
    if (!leads_results(loop, axis)) continue;
    if (const std::int64_t rows = rows_in_a_share(loop, axis);
        rows < axis.size || suits_rows_last(loop, axis, rows))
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
  if (suits_rows_last(loop, axis, rows)) {
    encode_with_rows_last(routine, loop, own, axis, rows);
  } else {
    encode_planned_turns(routine, {loop.subgraph, with_rows(loop.body, axis, rows)}, own);
  }
  for (const auto& [i, size_bytes] : copies)
    routine.copy(own.places[i], shared.places[i], size_bytes);
  return routine.finish();
}

void encode_row_shares(RoutineEncoder& encoder, const Loop& loop, const Frame& frame,
                       const RowAxis& axis, std::int64_t rows) {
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
}

/// A matmul of several rows would otherwise transpose its right operand in every turn.
void transpose_weights(RoutineEncoder& encoder, const Loop& loop, Frame& frame) {
  constexpr std::int64_t fewest_turns = 4;
  constexpr std::int64_t most_elements = 1 << 20;
  if (loop.subgraph.form == Subgraph::Form::Scan && loop.subgraph.length < fewest_turns) return;
  for (const auto& [op, inputs, result, result_count] : loop.body.code) {
    if (op.kind != Kind::Matmul) continue;
    const auto input = static_cast<std::size_t>(inputs[1]);
    if (input < loop.subgraph.first_constant() || input >= frame.input_count) continue;
    const Shape& shape = loop.body.inputs[input].shape;
    if (shape.size() == 2 && frame.strides[input][1] != 1 && shape[1] >= 16 &&
        element_count(shape) <= most_elements && element_count(op.shape) > shape[1])
      make_dense(encoder, loop, input, frame);
  }
}

std::optional<Pipeline> small_loop_for(const Loop& loop, const Frame& frame) {
  constexpr double most_work = 1 << 14;
  if (work_of(loop.body) > most_work) return std::nullopt;
  const std::optional<LoopProgram> program = lower_loop(loop, frame, {});
  return program ? small_loop_pipeline(*program) : std::nullopt;
}

}  // namespace

bool gains_on_cpu(const Loop& loop, const Frame& frame) {
  return choose_shares(loop) || small_loop_for(loop, frame);
}

void encode_cpu_loop(RoutineEncoder& encoder, const Loop& loop, Frame frame) {
  if (const std::optional<Pipeline> small = small_loop_for(loop, frame)) {
    const std::int64_t turns =
        loop.subgraph.form == Subgraph::Form::Scan ? loop.subgraph.length : INT64_MAX;
    std::vector<Arg> args = loop.turn_frame(frame, 0).args();
    args.push_back(Arg::value(turns));
    return encoder.commands().dispatch(*small, {}, {}, args);
  }
  transpose_weights(encoder, loop, frame);
  const auto shares = choose_shares(loop);
  if (!shares) return encode_planned_turns(encoder, loop, frame);
  encode_row_shares(encoder, loop, frame, shares->first, shares->second);
}

}  // namespace ferrule::detail
