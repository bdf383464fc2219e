#include "plan/loops/frame.h"

#include <algorithm>

namespace ferrule::detail {

std::vector<Arg> Frame::args() const {
  std::vector<Arg> args;
  args.reserve(places.size());
  for (const Location& place : places)
    args.push_back(args.size() < input_count ? place.read() : place.write());
  return args;
}

bool Frame::is_aligned(std::size_t place, std::span<const Cursor> cursors) const {
  return phase_of(places[place], cursors.empty() ? 0 : cursors[place].stride_bytes) >= vector_bytes;
}

std::vector<InputLayout> Frame::layouts(std::span<const Cursor> cursors) const {
  std::vector<InputLayout> layouts;
  layouts.reserve(input_count);
  for (std::size_t i = 0; i < input_count; ++i)
    layouts.push_back({strides[i], is_aligned(i, cursors)});
  return layouts;
}

bool Frame::has_aligned_results(std::span<const Cursor> cursors) const {
  for (std::size_t i = input_count; i < strides.size(); ++i) {
    if (!is_aligned(i, cursors)) return false;
  }
  return true;
}

Frame Frame::within(RoutineEncoder& routine, std::span<const Cursor> cursors, std::int64_t turn,
                    std::int64_t period) const {
  Frame inner = *this;
  for (std::size_t i = 0; i < places.size(); ++i) {
    const auto [arg, stride, when, other] = cursors.empty() ? Cursor{i} : cursors[i];
    std::size_t phase = phase_of(places[arg] + turn * stride, period * stride);
    if (when != Cursor::Switch::Never) phase = std::min(phase, phase_of(places[other]));
    inner.places[i] = routine.add_operand(phase);
  }
  return inner;
}

Loop::Loop(const Subgraph& its_subgraph, TracedGraph its_body)
    : subgraph(its_subgraph), body(std::move(its_body)) {
  const std::vector<ArraySpec> specs = specs_of(body);
  for (const ValueId id : body.outputs) outputs.push_back(specs[id]);
}

bool Loop::is_stacked(std::size_t place) const {
  const std::size_t input_count = body.inputs.size();
  return place < input_count ? place >= subgraph.state_count && place < subgraph.first_constant()
                             : place - input_count >= subgraph.state_count;
}

ValueId Loop::value_at(std::size_t place) const {
  return place < body.inputs.size() ? static_cast<ValueId>(place)
                                    : body.outputs[place - body.inputs.size()];
}

const ArraySpec& Loop::spec_at(std::size_t place) const {
  return place < body.inputs.size() ? body.inputs[place] : outputs[place - body.inputs.size()];
}

std::vector<std::int64_t> Loop::turn_bytes(const Frame& frame) const {
  std::vector<std::int64_t> moves(frame.places.size());
  for (std::size_t i = 0; i < frame.strides.size(); ++i) {
    if (!is_stacked(i) || element_count(spec_at(i).shape) == 0) continue;
    const auto item_bytes = static_cast<std::int64_t>(size_of(spec_at(i).dtype));
    moves[i] = frame.strides[i][0] * (subgraph.reverse ? -item_bytes : item_bytes);
  }
  return moves;
}

Frame Loop::turn_frame(Frame frame, std::int64_t turn) const {
  const std::vector<std::int64_t> moves = turn_bytes(frame);
  for (std::size_t i = 0; i < frame.strides.size(); ++i) {
    if (!is_stacked(i)) continue;
    frame.places[i] =
        frame.places[i] + moves[i] * (subgraph.reverse ? turn - (subgraph.length - 1) : turn);
    frame.strides[i] = without_first_axis(frame.strides[i]);
  }
  return frame;
}

}  // namespace ferrule::detail
