#include "kernels/gpu/elementwise/fused_layout.h"

#include <algorithm>
#include <cstdlib>
#include <optional>
#include <utility>

#include "kernels/gpu/reduce/teams.h"

namespace ferrule::detail {

namespace {

/// A large transposition with a side of about this or less is quicker without tiles.
constexpr std::int64_t short_side = 16;

// The last axis in [begin, end) along which the elements are neighbours.
std::optional<int> contiguous_axis(const Shape& shape, const Strides& strides, int begin, int end) {
  for (int axis = end; axis-- > begin;) {
    if (shape[axis] > 1 && std::abs(strides[axis]) == 1) return axis;
  }
  return std::nullopt;
}

// The axes of [begin, end): `first`, and then the others from the last one back.
Axes order_axes(int begin, int end, int first) {
  Axes axes{first};
  for (int axis = end; axis-- > begin;) {
    if (axis != first) axes.push_back(axis);
  }
  return axes;
}

void remove_axis(Axes& axes, int axis) {
  axes.resize(std::remove(axes.begin(), axes.end(), axis) - axes.begin());
}

// The first of the Element operands that have the most elements of their own. One that has indices
// counts only if it takes slices.
const Strides* largest_operand(const ProgramTraits& traits, const FusedLaunch& launch) {
  const auto rank = static_cast<int>(launch.shape.size());
  const Strides* largest = nullptr;
  std::int64_t most = 0;
  for (const Instruction& operand : traits.operands) {
    const Strides& strides = launch.operands[operand.slot].strides;
    if (operand.level == Level::Row || operand.opcode == Opcode::Index ||
        (is_indexed(operand) && !contiguous_axis(launch.shape, strides, 0, rank)))
      continue;
    std::int64_t count = 1;
    for (int axis = 0; axis < rank; ++axis) {
      if (strides[axis] != 0 || is_indexed(operand)) count *= launch.shape[axis];
    }
    if (count > std::exchange(most, std::max(most, count))) largest = &strides;
  }
  return largest;
}

// A small launch gains nothing by a variant of its own, and a decoder's growing axis has few lines.
bool is_worth_folding(const FusedLaunch& launch, std::int64_t length) {
  constexpr std::int64_t fewest_elements = 16 * 1024;
  constexpr std::int64_t fewest_lines = 1024;
  return element_count(launch.shape) >= std::max(fewest_elements, fewest_lines * length);
}

// Folds the first of `axes` with those after it, while `guide` is continuous over them and they do
// not make whole chunks. See Note [Folding].
void fold(const ProgramTraits& traits, const FusedLaunch& launch, const Strides* guide, Axes& axes,
          FusedLayout& layout) {
  constexpr std::size_t most_axes = 3;
  const int lanes = share_for(traits, layout.variant).lanes;
  Axes folded = layout.folded.empty() ? Axes{axes[0]} : layout.folded;
  std::int64_t length = 1;
  for (const int axis : folded) length *= launch.shape[axis];
  while (length % lanes != 0 && axes.size() > 1 && folded.size() < most_axes &&
         is_worth_folding(launch, length)) {
    const int next = axes[1];
    if (guide != nullptr && !is_continuous(launch.shape, *guide, {folded.back(), next})) break;
    folded.push_back(next);
    length *= launch.shape[next];
    remove_axis(axes, next);
  }
  if (folded.size() == 1) return;
  layout.variant.folded_axes = static_cast<int>(folded.size());
  classify_operands(traits, launch, folded, layout.variant);
  layout.folded = std::move(folded);
}

// Changes an Elements layout to Tiles if an input is contiguous along another axis.
void try_tiles(const ProgramTraits& traits, const FusedLaunch& launch, FusedLayout& layout) {
  constexpr std::int64_t shortest_side = 8;  // Below it, most of a tile's threads would be idle.
  const int x = layout.inner[0];
  const auto rank = static_cast<int>(launch.shape.size());
  if (launch.shape[x] < shortest_side) return;
  FusedVariant& variant = layout.variant;
  std::optional<int> y;
  for (std::size_t slot = 0; slot < traits.operands.size(); ++slot) {
    if (variant.access[slot] != OperandAccess::Strided) continue;
    if (traits.operands[slot].opcode != Opcode::Load) continue;
    const auto axis = contiguous_axis(launch.shape, launch.operands[slot].strides, 0, rank);
    if (!axis || *axis == x || launch.shape[*axis] < shortest_side || *axis != y.value_or(*axis)) {
      continue;
    }
    y = axis;
    variant.access[slot] = OperandAccess::Transposed;
  }
  if (!y) return;
  for (OperandAccess& access : variant.access) {
    if (access != OperandAccess::Transposed) access = OperandAccess::Strided;
  }
  for (const int axis : layout.inner) {
    if (axis != x && axis != *y) layout.outer.push_back(axis);
  }
  layout.inner = {x, *y};
  variant.form = FusedForm::Tiles;
  variant.outer_capacity = walk_capacity(rank);
  variant.inner_capacity = 2;
}

// Where a transposed input is contiguous along an axis too short for tiles, neighbouring threads go
// along that, and so share its cache lines.
bool try_short_transposition(const ProgramTraits& traits, const FusedLaunch& launch,
                             FusedLayout& layout) {
  const int x = layout.inner[0];
  for (const Instruction& operand : traits.operands) {
    if (operand.opcode != Opcode::Load) continue;
    const Strides& strides = launch.operands[operand.slot].strides;
    const auto y = contiguous_axis(launch.shape, strides, 0, static_cast<int>(strides.size()));
    if (!y || *y == x || strides[x] == 0 || launch.shape[*y] > short_side ||
        launch.shape[x] < shader::tile_side || !is_worth_folding(launch, launch.shape[*y]))
      continue;
    remove_axis(layout.inner, *y);
    layout.inner.insert(layout.inner.begin(), *y);
    layout.variant.lane_axis = 1;
    return true;
  }
  return false;
}

void lay_out_elements(const ProgramTraits& traits, const FusedLaunch& launch, FusedLayout& layout) {
  const auto rank = static_cast<int>(launch.shape.size());
  const Strides& output = launch.operands[traits.first_output].strides;
  const int lane_axis = contiguous_axis(launch.shape, output, 0, rank).value_or(rank - 1);
  layout.inner = order_axes(0, rank, lane_axis);
  layout.variant.inner_capacity = walk_capacity(rank);
  classify_operands(traits, launch, {lane_axis}, layout.variant);
  if (try_short_transposition(traits, launch, layout)) return;
  if (launch.shape[lane_axis] >= short_side || !is_worth_folding(launch, launch.shape[lane_axis]))
    try_tiles(traits, launch, layout);
  if (layout.variant.form != FusedForm::Elements) return;
  // Even a narrow window of an array gains, as neighbouring threads then store side by side.
  const bool is_narrow = launch.shape[lane_axis] < shader::tile_side;
  fold(traits, launch, is_narrow ? nullptr : &output, layout.inner, layout);
}

// A threadgroup clears its memory and adds it to the table, so it must have more to do than that.
FusedForm form_of_scatter(const Instruction& scatter, const FusedLaunch& launch,
                          OffsetWidth width) {
  constexpr std::int64_t fewest_private = 4096;
  constexpr std::int64_t fewest_for_each_element = 32;
  constexpr std::int64_t fewest_cached = 64 * 1024;
  const std::int64_t reach = table_reach(launch, scatter.slot);
  const std::int64_t updates = element_count(launch.shape);
  if (scatter.scatter_op >= ScatterOp::Overwrite || reach == 0) return FusedForm::Scatter;
  if (reach <= static_cast<std::int64_t>(shader::private_table_bytes / size_of(scatter.dtype)) &&
      updates >= std::max(fewest_private, fewest_for_each_element * reach))
    return FusedForm::PrivateScatter;
  return updates >= fewest_cached && width == OffsetWidth::Narrow ? FusedForm::CachedScatter
                                                                  : FusedForm::Scatter;
}

void lay_out_scatter(const ProgramTraits& traits, const FusedLaunch& launch, FusedLayout& layout) {
  const auto rank = static_cast<int>(launch.shape.size());
  std::optional<int> lane_axis =
      contiguous_axis(launch.shape, launch.operands[traits.scattered].strides, 0, rank);
  if (const Strides* largest = lane_axis ? nullptr : largest_operand(traits, launch))
    lane_axis = contiguous_axis(launch.shape, *largest, 0, rank);
  layout.inner = order_axes(0, rank, lane_axis.value_or(rank - 1));
  layout.variant.form =
      form_of_scatter(traits.operands[traits.scattered], launch, layout.variant.width);
  layout.variant.inner_capacity = walk_capacity(rank);
  classify_operands(traits, launch, {layout.inner[0]}, layout.variant);
  if (launch.shape[layout.inner[0]] < shader::tile_side)
    fold(traits, launch, nullptr, layout.inner, layout);
}

// The kept axis along which rows take turns in memory, if their runs along the reduced axis `along`
// are better read as columns.
std::optional<int> interleaving_axis(const ProgramTraits& traits, const FusedLaunch& launch,
                                     const Strides& strides, int along) {
  constexpr std::int64_t shortest_run = 64;
  constexpr std::int64_t longest_odd_run = 1024;
  constexpr std::int64_t fewest_runs = 32;
  const int kept = static_cast<int>(launch.shape.size()) - launch.reduced_rank;
  const std::int64_t run = launch.shape[along];
  std::int64_t runs = 1;
  for (int axis = kept; axis < std::ssize(launch.shape); ++axis) {
    if (axis != along) runs *= launch.shape[axis];
  }
  const bool is_awkward = run < shortest_run || (run % 8 != 0 && run <= longest_odd_run);
  if (traits.passes > 1 || !is_awkward || runs < fewest_runs || !is_worth_folding(launch, run))
    return std::nullopt;
  for (int axis = kept; axis-- > 0;) {
    if (launch.shape[axis] > 1 && is_continuous(launch.shape, strides, {along, axis})) return axis;
  }
  return std::nullopt;
}

// Whether a thread would have too few vectors of a row to take, or would load nothing that others
// do not. `strides` are those of the largest operand. Measured on an H100.
bool suits_short_rows(const ProgramTraits& traits, const FusedLaunch& launch,
                      const Strides* strides, int lanes) {
  constexpr std::int64_t fewest_rows = 4096;
  const std::int64_t length = launch.shape.back();
  const std::int64_t rows = element_count(launch.shape) / length;
  const bool is_cached =
      !traits.has_indices && (strides == nullptr || std::ranges::count(*strides, 0) > 0);
  const bool lacks_vectors = length % lanes != 0 || length == lanes;
  if (length <= 8 * lanes) return (lacks_vectors || is_cached) && rows >= fewest_rows;
  if (is_cached) return traits.passes == 1 && rows >= 4 * fewest_rows;
  return lacks_vectors && traits.stores_elements && length <= 4 * warp_threads &&
         rows >= fewest_rows;
}

// Changes a Rows layout to ShortRows, unless a warp cannot hold a row between its passes.
bool try_short_rows(const ProgramTraits& traits, const FusedLaunch& launch, FusedLayout& layout) {
  constexpr std::int64_t shortest_lane_axis = 16;
  // Across the second axis, what broadcasts along either is loaded once for the lanes or the warp.
  FusedVariant variant = layout.variant;
  variant.form = FusedForm::ShortRows;
  variant.lane_axis =
      layout.outer.size() > 1 && launch.shape[layout.outer[1]] >= shortest_lane_axis;
  classify_operands(traits, launch, {layout.outer[variant.lane_axis]}, variant);
  for (const Instruction& operand : traits.operands) {
    OperandAccess& access = variant.access[operand.slot];
    if (traits.may_load_late(operand) && launch.operands[operand.slot].strides.back() == 0) {
      access = OperandAccess::Repeated;
    } else if (access != OperandAccess::Same) {
      access = OperandAccess::Strided;
    }
  }
  if (traits.passes > 1 && launch.shape.back() > share_for(traits, variant).held * warp_threads)
    return false;
  layout.variant = variant;
  return true;
}

// Changes a Rows layout to OddRows, if the rows of the largest operand are long and not aligned.
void try_odd_rows(const ProgramTraits& traits, const FusedLaunch& launch, const Strides& largest,
                  FusedLayout& layout) {
  constexpr std::int64_t shortest = 64;
  constexpr std::int64_t fewest_elements = 256 * 1024;
  if (launch.shape.back() < shortest || element_count(launch.shape) < fewest_elements) return;
  const auto is_in_step = [&](const Strides& strides, const Strides* other, int lanes) {
    return std::ranges::all_of(layout.outer, [&](int axis) {
      return launch.shape[axis] == 1 ||
             (strides[axis] - (other != nullptr ? (*other)[axis] : 0)) % lanes == 0;
    });
  };
  FusedVariant variant = layout.variant;
  const int lanes = share_for(traits, variant).lanes;
  if (is_in_step(largest, nullptr, lanes)) return;
  bool has_vectors = false;
  for (const Instruction& operand : traits.operands) {
    OperandAccess& access = variant.access[operand.slot];
    if (operand.level == Level::Row || access == OperandAccess::Same) continue;
    const bool keeps_vectors = is_streamed(operand) && access == OperandAccess::Adjacent &&
                               is_in_step(launch.operands[operand.slot].strides, &largest, lanes);
    if (!keeps_vectors) access = OperandAccess::Strided;
    has_vectors |= keeps_vectors;
  }
  variant.form = FusedForm::OddRows;
  if (has_vectors) layout.variant = variant;
}

void lay_out_rows(const ProgramTraits& traits, const FusedLaunch& launch, FusedLayout& layout) {
  const auto rank = static_cast<int>(launch.shape.size());
  const int kept = rank - launch.reduced_rank;
  const Strides* const strides = largest_operand(traits, launch);
  std::optional<int> along;
  std::optional<int> across;
  if (strides != nullptr) {
    along = contiguous_axis(launch.shape, *strides, kept, rank);
    across = along ? interleaving_axis(traits, launch, *strides, *along)
                   : contiguous_axis(launch.shape, *strides, 0, kept);
  }
  layout.outer = order_axes(0, kept, across.value_or(kept - 1));
  layout.inner = order_axes(kept, rank, along.value_or(rank - 1));
  if (along && across) {
    layout.folded = {*along, *across};
    layout.outer[0] = *along;
    remove_axis(layout.inner, *along);
  }
  FusedVariant& variant = layout.variant;
  variant.form = across ? FusedForm::Columns : FusedForm::Rows;
  variant.outer_capacity = walk_capacity(kept);
  variant.inner_capacity = layout.inner.size() == 1 ? 1 : walk_capacity(layout.inner.size());
  classify_operands(traits, launch, {across ? layout.outer[0] : layout.inner[0]}, variant);
  if (across) return fold(traits, launch, strides, layout.outer, layout);
  if (launch.reduced_rank > 1) return;
  if (suits_short_rows(traits, launch, strides, share_for(traits, variant).lanes) &&
      try_short_rows(traits, launch, layout))
    return;
  if (strides != nullptr) try_odd_rows(traits, launch, *strides, layout);
}

}  // namespace

Axes from_last_axis(const FusedLaunch& launch) {
  Axes axes;
  for (auto axis = static_cast<int>(launch.shape.size()); axis-- > 0;) axes.push_back(axis);
  return axes;
}

OffsetWidth offset_width(const FusedLaunch& launch) {
  // Short of 2^31, since indices run some way past the end before they are tested.
  constexpr std::int64_t narrow_limit = std::int64_t{1} << 30;
  if (element_count(launch.shape) > narrow_limit) return OffsetWidth::Wide;
  for (const FusedOperand& operand : launch.operands) {
    std::int64_t reach = 0;
    for (std::size_t axis = 0; axis < launch.shape.size(); ++axis)
      reach += (launch.shape[axis] - 1) * std::abs(operand.strides[axis]);
    for (const IndexedAxis& axis : operand.indexed_axes)
      reach += (axis.size - 1) * std::max<std::int64_t>(std::abs(axis.stride), 1);
    if (reach > narrow_limit) return OffsetWidth::Wide;
  }
  return OffsetWidth::Narrow;
}

std::int64_t table_reach(const FusedLaunch& launch, int slot) {
  const FusedOperand& table = launch.operands[slot];
  std::int64_t reach = 1;
  bool goes_back = false;
  const auto add = [&](std::int64_t size, std::int64_t stride) {
    reach += (size - 1) * stride;
    goes_back |= size > 1 && stride < 0;
  };
  for (std::size_t axis = 0; axis < launch.shape.size(); ++axis)
    add(launch.shape[axis], table.strides[axis]);
  for (const IndexedAxis& axis : table.indexed_axes) add(axis.size, axis.stride);
  return goes_back ? 0 : reach;
}

std::int64_t count_holders(const ProgramTraits& traits, const FusedLaunch& launch,
                           const FusedLayout& layout) {
  const ThreadShare share = share_for(traits, layout.variant);
  std::int64_t chunks = 1;
  for (const int axis : layout.inner)
    chunks *= ceil_div(launch.shape[axis], axis == layout.lane_axis() ? share.lanes : 1);
  return ceil_div(chunks + (layout.variant.form == FusedForm::OddRows ? 1 : 0), share.held);
}

FusedLayout choose_layout(const ProgramTraits& traits, const FusedLaunch& launch) {
  FusedLayout layout;
  layout.variant.width = offset_width(launch);
  if (traits.has_rows) {
    lay_out_rows(traits, launch, layout);
    const std::int64_t smallest_team = layout.variant.has_row_lanes()
                                           ? most_holders_down_columns
                                           : threads_per_unit / (traits.stores_elements ? 2 : 4);
    layout.variant.holds_rows =
        traits.passes > 1 && count_holders(traits, launch, layout) <= smallest_team;
  } else if (traits.scattered >= 0) {
    lay_out_scatter(traits, launch, layout);
  } else {
    lay_out_elements(traits, launch, layout);
  }
  return layout;
}

}  // namespace ferrule::detail
