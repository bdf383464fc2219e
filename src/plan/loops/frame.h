// Where the inputs and results of a node that holds a subgraph are, while it is recorded.
#pragma once

#include <vector>

#include "graph/subgraph.h"
#include "kernels/control/control.h"
#include "plan/loops/planned_graph.h"

namespace ferrule::detail {

struct Frame {
  /// Those of the inputs, then those of the results, and then any for faults: see Note [Index
  /// checks].
  std::vector<Location> places;
  /// Of the inputs and the results. A result is dense, but for the first axis of a stacked one.
  std::vector<Strides> strides;
  std::size_t input_count = 0;

  [[nodiscard]] std::span<const Location> inputs() const {
    return std::span(places).first(input_count);
  }
  [[nodiscard]] std::span<const Location> results() const {
    return std::span(places).subspan(input_count, strides.size() - input_count);
  }
  [[nodiscard]] Location faults() const {
    return places.size() > strides.size() ? places.back() : Location{};
  }
  /// One for each place.
  [[nodiscard]] std::vector<Arg> args() const;
  /// These two hold in all turns, if cursors are given.
  [[nodiscard]] std::vector<InputLayout> layouts(std::span<const Cursor> cursors = {}) const;
  [[nodiscard]] bool has_aligned_results(std::span<const Cursor> cursors = {}) const;
  /// The same frame over new operands of a routine, which are where the cursors lead in `turn`, and
  /// every `period` turns after it.
  [[nodiscard]] Frame within(RoutineEncoder& routine, std::span<const Cursor> cursors = {},
                             std::int64_t turn = 0, std::int64_t period = 1) const;

  [[nodiscard]] bool is_aligned(std::size_t place, std::span<const Cursor> cursors) const;
};

/// A loop as it is run: with its body flattened, and perhaps for a share of its rows.
struct Loop {
  const Subgraph& subgraph;
  TracedGraph body;
  std::vector<ArraySpec> outputs;  ///< Of the body.

  Loop(const Subgraph& its_subgraph, TracedGraph its_body);

  [[nodiscard]] std::size_t state_bytes(std::size_t state) const {
    return element_count(outputs[state].shape) * size_of(outputs[state].dtype);
  }
  /// These number the inputs and then the outputs, as a frame does.
  [[nodiscard]] bool is_stacked(std::size_t place) const;
  [[nodiscard]] ValueId value_at(std::size_t place) const;
  [[nodiscard]] const ArraySpec& spec_at(std::size_t place) const;
  /// For each place, how far it moves from a turn to the next.
  [[nodiscard]] std::vector<std::int64_t> turn_bytes(const Frame& frame) const;
  /// The frame of the body in that turn, but for the state.
  [[nodiscard]] Frame turn_frame(Frame frame, std::int64_t turn) const;
};

}  // namespace ferrule::detail
