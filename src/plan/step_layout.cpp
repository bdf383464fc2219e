#include "plan/step_layout.h"

#include <algorithm>

#include "graph/pieces.h"

namespace ferrule::detail {
namespace {

/// Of the table's element at index 0, over the domain of a Gather or a Scatter.
FlatLayout walked_layout(const Node& table, const Op& op, const Shape& domain) {
  Layout layout{{}, table.layout.offset};
  for (const int axis : op.places().walked_axes)
    layout.strides.push_back(axis >= 0 && table.shape[axis] != 1 ? table.layout.strides[axis] : 0);
  return {domain, layout};
}

class LayoutFinder {
 public:
  LayoutFinder(const Tape& tape, const FusedStep& fused) : tape_(tape), fused_(fused) {}

  std::optional<StepLayout> run() && {
    for (std::size_t slot = 0; slot < fused_.operands.size(); ++slot) {
      if (!add_operand(slot)) return std::nullopt;
    }
    for (std::size_t i = 0; fused_.is_piecewise && i < layout_.places.size(); ++i) {
      if (!add_bounds(i)) return std::nullopt;
    }
    if (fused_.reduced != 0) add(dense_rows(), {}, Level::Row);

    strides_.resize(flats_.size());
    std::optional<Shape> shape = common_axes(flats_, strides_);
    if (!shape || shape->size() >= max_rank) return std::nullopt;
    layout_.shape = std::move(*shape);
    layout_.kept_rank = layout_.shape.size();
    if (fused_.reduced != 0) move_reduced_axes_last();
    if (fused_.has_arg_reduce && layout_.kept_rank + 1 != layout_.shape.size()) return std::nullopt;
    for (std::size_t i = 0; i < layout_.places.size(); ++i)
      layout_.places[i].layout = {std::move(strides_[i]), flats_[i].offset};
    if (fused_.is_piecewise && !cut_into_cells()) return std::nullopt;
    return std::move(layout_);
  }

 private:
  /// A piece holds where a coordinate, which is one of `flats_`, is from `start` up to `end`.
  struct Bound {
    std::size_t place;
    std::size_t coordinate;
    std::int64_t start;
    std::int64_t end;
  };

  [[nodiscard]] FlatLayout own_layout(EntryId entry) const {
    return {tape_.node(entry).shape, tape_.node(entry).layout};
  }

  [[nodiscard]] FlatLayout dense_rows() const {
    const Node& domain = tape_.node(fused_.domain);
    FlatLayout rows;
    rows.append(
        {element_count(squeeze(squeeze(domain.shape, domain.unit_axes), fused_.reduced)), 1});
    return rows;
  }

  bool add(FlatLayout layout, std::span<const PathStep> path, Level level) {
    if (!path.empty() || level == Level::Row) {
      std::optional<FlatLayout> seen = follow(tape_, std::move(layout), path);
      const PathStep spread{PathStep::Type::Broadcast, fused_.domain, fused_.reduced};
      if (seen && level == Level::Row) seen = follow(tape_, std::move(*seen), {&spread, 1});
      if (!seen) return false;
      layout = std::move(*seen);
    }
    flats_.push_back(std::move(layout));
    return true;
  }

  bool add_operand(std::size_t slot) {
    const ProgramOperand& operand = fused_.operands[slot];
    const auto place = [&](EntryId array, FlatLayout layout, const Path& path) {
      layout_.places.push_back({slot, array});
      paths_.push_back(&path);
      return add(std::move(layout), path, operand.level);
    };
    if (!operand.pieces.empty()) {
      return std::ranges::all_of(operand.pieces, [&](const Piece& piece) {
        return place(piece.entry, own_layout(piece.entry), piece.path);
      });
    }
    const EntryId id = operand.entry;
    const Node& node = tape_.node(id);
    const std::span<const EntryId> inputs = tape_.inputs(id);
    if (operand.opcode == Opcode::Gather)
      return place(inputs[0], walked_layout(tape_.node(inputs[0]), node, node.shape), operand.path);
    if (operand.opcode == Opcode::Scatter)
      return place(id, walked_layout(node, node, tape_.node(inputs[1]).shape), operand.path);
    if (operand.part < 0) return place(id, own_layout(id), operand.path);
    const Shape& shape = tape_.node(inputs[operand.part]).shape;
    return place(id, {shape, layout_of_part(tape_, id, operand.part)}, operand.path);
  }

  bool add_bounds(std::size_t place) {
    const std::span<const PathStep> path = *paths_[place];
    const Level level = fused_.operands[layout_.places[place].slot].level;
    for (std::size_t i = 0; i < path.size(); ++i) {
      if (path[i].type != PathStep::Type::Part) continue;
      const Shape& whole = tape_.node(path[i].entry).shape;
      const Window window = window_of_part(tape_, path[i].entry, path[i].detail);
      for (std::size_t axis = 0; axis < whole.size(); ++axis) {
        if (window.shape[axis] == whole[axis]) continue;
        Layout coordinate{Strides(whole.size(), 0)};
        coordinate.strides[axis] = 1;
        bounds_.push_back(
            {place, flats_.size(), window.starts[axis], window.starts[axis] + window.shape[axis]});
        if (!add({whole, coordinate}, path.first(i), level)) return false;
      }
    }
    return true;
  }

  /// They are those along which the last of the layouts, that of the rows, stands still.
  void move_reduced_axes_last() {
    Axes order;
    for (const bool is_reduced : {false, true}) {
      layout_.kept_rank = order.size();
      for (int axis = 0; axis < std::ssize(layout_.shape); ++axis) {
        if ((strides_.back()[axis] == 0) == is_reduced) order.push_back(axis);
      }
    }
    if (std::ranges::is_sorted(order)) return;
    const auto reorder = [&](Shape& values) {
      const Shape old = values;
      for (std::size_t i = 0; i < order.size(); ++i) values[i] = old[order[i]];
    };
    reorder(layout_.shape);
    for (Strides& strides : strides_) reorder(strides);
  }

  /// False if the coordinate moves along several axes.
  bool narrow_box(const Bound& bound) {
    StepLayout::Place& place = layout_.places[bound.place];
    const Strides& strides = strides_[bound.coordinate];
    const std::int64_t first = flats_[bound.coordinate].offset;
    const auto moves = [](std::int64_t stride) { return stride != 0; };
    const auto axis =
        static_cast<std::size_t>(std::ranges::find_if(strides, moves) - strides.begin());
    if (axis == strides.size()) {
      if (first < bound.start || first >= bound.end) place.ends.front() = 0;
      return true;
    }
    if (std::ranges::count_if(strides, moves) > 1) return false;
    const std::int64_t step = std::abs(strides[axis]);
    const auto steps_to = [&](std::int64_t distance) {
      return std::clamp<std::int64_t>((distance + step - 1) / step, 0, layout_.shape[axis]);
    };
    const bool rises = strides[axis] > 0;
    place.starts[axis] =
        std::max(place.starts[axis], steps_to(rises ? bound.start - first : first - bound.end + 1));
    place.ends[axis] =
        std::min(place.ends[axis], steps_to(rises ? bound.end - first : first - bound.start + 1));
    return true;
  }

  bool cut_into_cells() {
    if (layout_.shape.empty()) return false;
    for (StepLayout::Place& place : layout_.places) {
      place.starts = Shape(layout_.shape.size(), 0);
      place.ends = layout_.shape;
    }
    if (!std::ranges::all_of(bounds_, [&](const Bound& bound) { return narrow_box(bound); }))
      return false;
    std::size_t cells = 1;
    for (std::size_t axis = 0; axis < layout_.shape.size() && cells <= most_cells; ++axis) {
      Shape& cuts = layout_.cuts.emplace_back(Shape{0, layout_.shape[axis]});
      for (const StepLayout::Place& place : layout_.places) {
        if (!place.holds_at(place.starts)) continue;
        cuts.push_back(place.starts[axis]);
        cuts.push_back(place.ends[axis]);
      }
      std::ranges::sort(cuts);
      cuts.resize(std::unique(cuts.begin(), cuts.end()) - cuts.begin());
      if (axis >= layout_.kept_rank && cuts.size() > 2) return false;
      cells *= cuts.size() - 1;
    }
    return cells <= most_cells;
  }

  const Tape& tape_;
  const FusedStep& fused_;
  StepLayout layout_;
  SmallVector<const Path*, 8> paths_;  ///< For each place.
  /// For each place, then for each bound, and last for any rows.
  SmallVector<FlatLayout, 8> flats_;
  SmallVector<Strides, 8> strides_;  ///< For each of those.
  std::vector<Bound> bounds_;
};

}  // namespace

bool StepLayout::Place::holds_at(const Shape& point) const {
  for (std::size_t axis = 0; axis < starts.size(); ++axis) {
    if (point[axis] < starts[axis] || point[axis] >= ends[axis]) return false;
  }
  return true;
}

std::optional<StepLayout> lay_out(const Tape& tape, const FusedStep& fused) {
  return LayoutFinder(tape, fused).run();
}

Layout layout_of_part(const Tape& tape, EntryId whole, std::size_t part) {
  const Window window = window_of_part(tape, whole, part);
  Layout layout{tape.node(whole).layout.strides};
  for (std::size_t axis = 0; axis < layout.strides.size(); ++axis) {
    layout.offset += window.starts[axis] * layout.strides[axis];
    layout.strides[axis] *= window.steps[axis];
  }
  return layout;
}

}  // namespace ferrule::detail
