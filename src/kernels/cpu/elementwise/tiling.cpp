#include "kernels/cpu/elementwise/tiling.h"

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <numeric>
#include <utility>

#include "base/system.h"
#include "kernels/cpu/copy/transposition.h"
#include "kernels/cpu/elementwise/assembly/assembler.h"
#include "kernels/cpu/elementwise/operand_layouts.h"
#include "kernels/cpu/elementwise/packing.h"
#include "kernels/cpu/support.h"

namespace ferrule::detail::cpu {
namespace {

// Measured on Zen 5, whose first-level cache has 48 KiB.
/// What a tile's registers should take together, to leave room for the operands that pass by.
constexpr std::int64_t register_budget_bytes = 16 * kibibyte;
/// With fewer elements, going from tile to tile takes longer than the work does.
constexpr std::int64_t smallest_tile = 192;
/// What a tile has even if its registers then pass the budget.
constexpr std::int64_t shortest_best_tile = 512;
/// Long rows that are read where they lie are stacked up to this size, even past the budget. What
/// a tile takes to start, and to reduce a row across lanes, is mostly waiting.
constexpr std::int64_t stacked_elements = 4096;
/// The size of a tile that is only read where it lies.
constexpr std::int64_t most_in_place = 16 * 1024;
/// The same for whole rows, if it needs no register. Memory stands idle between two tiles.
constexpr std::int64_t most_without_registers = 64 * 1024;
constexpr std::int64_t large_copy = 1024 * 1024;
/// The least that a large transposition has.
constexpr std::int64_t fewest_transposed_rows = 256;
/// What a chunk's operands should take together, to be in the second cache for its second sweep.
constexpr std::int64_t chunk_bytes = 256 * kibibyte;
/// With fewer, moving each row's moments takes long beside the chunk's elements.
constexpr std::int64_t fewest_chunk_terms = 128;

class Tiler {
 public:
  Tiler(const CompiledProgram& program, const FusedLaunch& launch, Extent extent)
      : program_(program),
        launch_(launch),
        shape_(launch.shape),
        layouts_(program, launch),
        extent_(extent) {
    tiling_.rank = static_cast<int>(shape_.size());
    tiling_.kept_rank = tiling_.rank - launch.reduced_rank;
  }

  Tiling run() && {
    const bool is_whole = extent_ == Extent::Whole;
    const int first = is_whole || launch_.reduced_rank == 0 ? 0 : tiling_.kept_rank;
    tiling_.column_axis = layouts_.densest_axis(first, tiling_.rank);
    if (is_whole && is_better_planar()) tiling_.column_axis = tiling_.kept_rank - 1;
    tiling_.inner_axis = tiling_.column_axis;
    length_ = shape_[tiling_.column_axis];
    if (element_count(shape_) >= 1024) choose_non_temporal_outputs();
    tile();
    if (is_whole && tiling_.rank > 2) tile_in_groups();
    if (program_.only_copies) tile_large_transposition();
    const TileSize tile = tiling_.tile;
    const std::int64_t row_values = tiling_.reduces_columns() ? tile.rows : tile.columns;
    tiling_.row_bytes = register_bytes(row_values);
    tiling_.partial_bytes = round_up(row_values * program_.widest_bytes, sizeof(double));
    tiling_.element_bytes =
        tiling_.reduces_in_place || tiling_.transposes_in_tiles ? 0 : register_bytes(tile.count());
    tiling_.groups = is_grouped() ? tile.columns / tiling_.group_length : tile.columns;
    for (std::size_t i = 0; i < launch_.operands.size(); ++i) {
      const Strides& strides = launch_.operands[i].strides;
      if (strides[tiling_.inner_axis] != 0 ||
          (!tiling_.indexes_by_groups && strides[tiling_.column_axis] != 0))
        tiling_.vary_by_column |= 1U << i;
      if (tiling_.rank > 1 && layouts_.is_broadcast(i)) tiling_.broadcast |= 1U << i;
    }
    count_tiles();
    return tiling_;
  }

 private:
  void tile() {
    long_row_ = shortest_lone_row();
    if (launch_.reduced_rank == 0) return tile_map();
    tiling_.reduces_columns() ? tile_along_rows() : tile_across_rows();
  }

  /// Whether rows are so short that transposing them, into a lane for each, takes less than
  /// reducing across lanes and spreading the results again does.
  [[nodiscard]] bool is_better_planar() const {
    if (launch_.reduced_rank != 1 || !tiling_.reduces_columns() || shape_.back() >= 2 * granule ||
        shape_[tiling_.kept_rank - 1] < 4 * granule ||
        (program_.reduce_count == 1 && !program_.rereads_rows()))
      return false;
    const auto is_transposed_quickly = [&](const OperandUse& use) {
      return use.level == Level::Row || use.opcode == Opcode::Index ||
             (!use.is_table() && (use.size == sizeof(float) || shape_.back() <= 4));
    };
    return std::ranges::all_of(program_.operands, is_transposed_quickly);
  }

  [[nodiscard]] bool is_grouped() const { return tiling_.inner_axis != tiling_.column_axis; }

  /// The inner and the outer axis of columns in groups, if the tiles would be better for them.
  [[nodiscard]] std::pair<int, int> choose_groups() const {
    const int densest = tiling_.column_axis;
    const int around = layouts_.axis_around(densest);
    const std::int64_t count = tiling_.tile.count();
    if (launch_.reduced_rank == 0) {
      const bool is_poor = length_ < 64 && (count < 1024 || tiling_.row_axis != around);
      const bool transposes = count >= smallest_tile && transposed_axis(0, tiling_.rank) >= 0;
      return {densest, is_poor && !transposes ? around : -1};
    }
    if (tiling_.reduces_columns() && launch_.reduced_rank > 1 && length_ < 512) {
      std::int64_t stacked = 1;
      for (int axis = tiling_.kept_rank; axis < tiling_.rank; ++axis)
        stacked *= axis == densest ? 1 : shape_[axis];
      const bool is_short = length_ < (program_.only_reduces_loads ? 256 : 2 * granule);
      if (is_short && around >= 0 && stacked >= 4 && stacked * length_ * shape_[around] >= 1024)
        return {densest, around};
      const int outer = stacking_axis(tiling_.kept_rank, tiling_.rank);
      if (!tiling_.reduces_in_place && length_ * shape_[outer] > std::min(count, smallest_tile * 2))
        return {densest, outer};
    }
    if (tiling_.reduces_columns() || count >= smallest_tile) return {densest, -1};
    return {densest, stacking_axis(0, tiling_.kept_rank)};
  }

  [[nodiscard]] bool has_indices_by_element() const {
    return std::ranges::none_of(program_.operands, [](const OperandUse& use) {
      return use.is_table() &&
             (use.level == Level::Row ||
              std::ranges::any_of(use.indexing.indices, &Indexing::Index::uses_rows));
    });
  }

  /// See Note [Groups].
  void tile_in_groups() {
    const auto [inner, outer] = choose_groups();
    const Schedule& largest = launch_.reduced_rank > 0 ? program_.multipass : program_.whole;
    if (outer < 0 || shape_[inner] > largest_tile(largest, false)) return;
    std::uint32_t grouped = 0;
    for (std::size_t i = 0; i < launch_.operands.size(); ++i) {
      const Strides& strides = launch_.operands[i].strides;
      grouped |= strides[outer] != shape_[inner] * strides[inner] ? 1U << i : 0;
    }
    const bool indexes_by_groups = (grouped & program_.read_by_index) != 0;
    if (indexes_by_groups && (shape_[outer] < 8 || !has_indices_by_element())) return;
    tiling_ = {.rank = tiling_.rank,
               .kept_rank = tiling_.kept_rank,
               .column_axis = outer,
               .tile = {},
               .inner_axis = inner,
               .grouped = grouped,
               .indexes_by_groups = indexes_by_groups,
               .group_length = shape_[inner],
               .non_temporal_outputs = tiling_.non_temporal_outputs};
    length_ = shape_[outer] * shape_[inner];
    tile();
  }

  [[nodiscard]] std::size_t register_bytes(std::int64_t count) const {
    return round_up(round_up(count, granule) * program_.widest_bytes, line_bytes);
  }

  /// From this length on a row is a tile of its own, which lets all operands stay in place.
  /// Measured on Ice Lake, where stacking rows of 256 is 1.2 to 3 times as fast.
  [[nodiscard]] std::int64_t shortest_lone_row() const {
    bool has_repeats = false;
    int copied = 0;  // If rows are stacked.
    for (std::size_t i = 0; i < launch_.operands.size() && tiling_.rank > 1; ++i) {
      const OperandUse& use = program_.operands[i];
      if (use.level == Level::Row || use.is_only_index) continue;
      has_repeats |= layouts_.is_broadcast(i);
      copied += layouts_.skips_elements(i) ? 1 : 0;
    }
    if (copied > 0 && !is_grouped() && suits_strides(program_, length_)) return 640;
    if (copied > 1) return smallest_tile;
    if (program_.rereads_rows()) return copied != 0 ? 320 : 640;
    // These take several rows where they lie.
    const bool reduces_dense_rows = tiling_.reduces_columns() && !has_repeats && copied == 0;
    return program_.only_reduces_loads || reduces_dense_rows ? smallest_tile : 640;
  }

  /// Whether a tile should have several rows although they are long. The order of a sum down
  /// columns follows from that, and so must not depend on the caches.
  [[nodiscard]] bool stacks_long_rows() const {
    return extent_ != Extent::PartOfRows && !is_grouped() && suits_strides(program_, length_) &&
           program_.read_by_index == 0 &&
           (tiling_.non_temporal_outputs == 0 || launch_.reduced_rank > 0);
  }

  /// Those that would leave the cache before they are read, unless they are updated in place.
  void choose_non_temporal_outputs() {
    std::size_t bytes = 0;
    for (std::size_t i = 0; i < launch_.operands.size(); ++i) {
      const FusedOperand& operand = launch_.operands[i];
      const std::size_t own =
          distinct_elements(shape_, operand.strides) * program_.operands[i].size;
      // The shifted views in a stencil are mostly the same memory.
      const auto overlaps = [&](const FusedOperand& other) {
        const auto [low, high] = std::minmax(operand.data.offset, other.data.offset);
        return other.data.buffer == operand.data.buffer &&
               static_cast<std::size_t>(high - low) < own / 4;
      };
      if (program_.operands[i].opcode != Opcode::Index &&
          std::ranges::none_of(launch_.operands.first(i), overlaps))
        bytes += own;
    }
    for (std::size_t i = 0; i < launch_.operands.size(); ++i) {
      const OperandUse& use = program_.operands[i];
      const Location& place = launch_.operands[i].data;
      if (use.opcode != Opcode::Store || use.level != Level::Element ||
          !(place.is_cold || outgrows_caches(bytes)))
        continue;
      if (!shares_its_memory(launch_, i)) tiling_.non_temporal_outputs |= 1U << i;
    }
  }

  /// An axis in the range along which an operand is contiguous that is not so along the columns.
  [[nodiscard]] int transposed_axis(int begin, int end) const {
    for (std::size_t i = 0; i < launch_.operands.size() && !is_grouped(); ++i) {
      const Strides& strides = launch_.operands[i].strides;
      if (program_.operands[i].opcode == Opcode::Index) continue;
      if (std::abs(strides[tiling_.column_axis]) <= 1) continue;
      for (int axis = begin; axis < end; ++axis) {
        if (strides[axis] == 1 && shape_[axis] > 1) return axis;
      }
    }
    return -1;
  }

  /// The last axis in the range, for the order of memory, unless its tiles would be tiny.
  [[nodiscard]] int stacking_axis(int begin, int end) const {
    int best = -1;
    for (int axis = end - 1; axis >= begin; --axis) {
      if (axis == tiling_.column_axis || axis == tiling_.inner_axis) continue;
      if (best < 0 || shape_[axis] > shape_[best]) best = axis;
      if (shape_[best] * length_ >= smallest_tile) break;
    }
    return best;
  }

  /// The largest tile that the workspace holds, if Row values are as long as tiles or are single.
  [[nodiscard]] std::int64_t largest_tile(const Schedule& schedule, bool single_row) const {
    const std::size_t registers =
        schedule.constant_registers + schedule.row_registers + schedule.element_registers;
    const std::size_t fixed = (registers + schedule.row_registers) * granule_bytes +
                              schedule.local_registers * schedule.piece * program_.widest_bytes;
    const std::size_t growing =
        schedule.element_registers + (single_row ? 0 : schedule.row_registers);
    const std::size_t each = round_down((workspace_bytes - fixed) / growing, granule_bytes);
    return std::max(granule, static_cast<std::int64_t>(each / program_.widest_bytes));
  }

  /// Most operands stay where they are, and leave their registers unused.
  [[nodiscard]] std::int64_t best_tile(const Schedule& schedule, bool single_row) const {
    std::int64_t registers = schedule.element_registers - 1;
    const bool takes_strides = suits_strides(program_, shape_[tiling_.inner_axis]);
    for (std::size_t i = 0; i < launch_.operands.size(); ++i) {
      const std::int64_t stride = launch_.operands[i].strides[tiling_.inner_axis];
      const bool is_dense =
          (tiling_.grouped >> i & 1) == 0 && (length_ >= long_row_ || !layouts_.is_broadcast(i));
      if (layouts_.is_tiled(i) && (stride == 1 || stride == 0) && (is_dense || takes_strides))
        --registers;
    }
    const std::int64_t bytes =
        std::max<std::int64_t>(1, registers) * static_cast<std::int64_t>(program_.widest_bytes);
    const std::int64_t in_cache = round_down(register_budget_bytes / bytes, shortest_best_tile / 2);
    return std::min(std::max(in_cache, shortest_best_tile), largest_tile(schedule, single_row));
  }

  /// Cuts a length into equal pieces of at most `limit`, which are whole granules if there are two.
  /// Long ones are whole turns of an assembled loop too.
  static std::int64_t piece_of(std::int64_t length, std::int64_t limit) {
    if (length <= limit) return length;
    return std::min(limit,
                    equal_piece(length, limit,
                                limit >= shortest_best_tile ? vectors_in_turn * granule : granule));
  }

  /// The same for the columns, in whole groups.
  [[nodiscard]] std::int64_t columns_within(std::int64_t limit) const {
    if (!is_grouped()) return piece_of(length_, limit);
    const std::int64_t length = tiling_.group_length;
    const std::int64_t groups = shape_[tiling_.column_axis];
    const std::int64_t in_granules = granule / std::gcd(length, granule);
    const std::int64_t most = std::max<std::int64_t>(1, limit / length);
    return length *
           (groups <= most ? groups : std::min(most, equal_piece(groups, most, in_granules)));
  }

  /// Picks the row axis from the range, and fills a tile of about `capacity` elements.
  void fill_tile(int begin, int end, std::int64_t capacity, std::int64_t largest) {
    tiling_.row_axis = transposed_axis(begin, end);
    if (tiling_.row_axis >= 0) {
      // Both ways, a run should be several cache lines, and more if a copy comes from memory.
      const bool is_large_copy =
          program_.ops_per_element <= 1 && element_count(shape_) >= large_copy;
      capacity = std::min<std::int64_t>(largest, is_large_copy ? 16384 : 4096);
      // Short runs of a tall tile must fill their lines.
      const std::int64_t side = capacity >= 16384 && length_ % granule == 0 ? 256
                                : capacity >= 4096                          ? 64
                                : capacity >= 256                           ? 16
                                                                            : 1;
      const std::int64_t rows = std::min(side, shape_[tiling_.row_axis]);
      tiling_.tile.columns = piece_of(length_, round_down(capacity / rows, granule));
    } else {
      tiling_.row_axis = stacking_axis(begin, end);
      tiling_.tile.columns = columns_within(capacity);
      if (tiling_.row_axis < 0 || (length_ >= long_row_ && !stacks_long_rows())) return;
      if (length_ >= long_row_ && length_ == tiling_.tile.columns)
        capacity = std::min(std::max(capacity, stacked_elements), largest);
    }
    tiling_.tile.rows = rows_that_fit(capacity);
  }

  [[nodiscard]] std::int64_t rows_that_fit(std::int64_t capacity) const {
    const std::int64_t rows = std::max<std::int64_t>(1, capacity / tiling_.tile.columns);
    if (rows >= shape_[tiling_.row_axis]) return shape_[tiling_.row_axis];
    return rows > granule           ? round_down(rows, granule)
           : rows > vectors_in_turn ? round_down(rows, vectors_in_turn)
                                    : rows;
  }

  /// Whether it is one Scatter, of an operand that stays where it lies.
  [[nodiscard]] bool only_scatters() const {
    const Section& steps = program_.whole.sections[0];
    return steps.size() == 2 && steps[0].action == Action::Load &&
           steps[1].action == Action::Scatter &&
           launch_.operands[steps[0].slot].strides[tiling_.inner_axis] == 1 &&
           !layouts_.is_broadcast(steps[0].slot) && !layouts_.skips_elements(steps[0].slot);
  }

  void tile_map() {
    if (tiling_.rank == 1 && shape_[0] <= granule) {
      tiling_.tile.columns = shape_[0];
      return;
    }
    const std::int64_t largest = largest_tile(program_.whole, true);
    if (!only_scatters())
      return fill_tile(0, tiling_.rank, best_tile(program_.whole, true), largest);
    long_row_ = most_in_place;
    fill_tile(0, tiling_.rank, std::min(most_in_place, largest), largest);
  }

  /// It needs no registers, so its tiles can have long runs both ways.
  void tile_large_transposition() {
    if (tiling_.row_axis < 0 || is_grouped()) return;
    const Step& load = program_.whole.sections[0].front();
    const Step& store = program_.whole.sections[0].back();
    const std::int64_t rows = shape_[tiling_.row_axis];
    const std::int64_t columns = shape_[tiling_.column_axis];
    const Strides& from = launch_.operands[load.slot].strides;
    const Strides& to = launch_.operands[store.slot].strides;
    if (from[tiling_.row_axis] != 1 || std::abs(from[tiling_.column_axis]) <= 1 ||
        to[tiling_.column_axis] != 1 || rows < fewest_transposed_rows ||
        columns * load.size < shortest_non_temporal_bytes)
      return;
    const std::optional<TileSize> most = tile_for({to[tiling_.row_axis], from[tiling_.column_axis],
                                                   load.size, tiling_.non_temporal_outputs != 0},
                                                  element_count(shape_));
    if (!most) return;
    tiling_.transposes_in_tiles = true;
    tiling_.tile = {piece_of(rows, most->rows), piece_of(columns, most->columns)};
  }

  /// Whether a tile of several whole rows needs no copy of any operand.
  [[nodiscard]] bool has_dense_rows() const {
    for (std::size_t i = 0; i < launch_.operands.size() && tiling_.row_axis >= 0; ++i) {
      const Strides& strides = launch_.operands[i].strides;
      if (program_.operands[i].level == Level::Element &&
          (strides[tiling_.column_axis] != 1 || strides[tiling_.row_axis] != tiling_.tile.columns))
        return false;
    }
    return tiling_.row_axis >= 0;
  }

  [[nodiscard]] bool has_adjacent_columns() const {
    for (std::size_t i = 0; i < launch_.operands.size(); ++i) {
      if (program_.operands[i].level == Level::Element &&
          (launch_.operands[i].strides[tiling_.inner_axis] != 1 || (tiling_.grouped >> i & 1) != 0))
        return false;
    }
    return true;
  }

  /// Memory runs along a reduced axis.
  void tile_along_rows() {
    const std::int64_t length = length_;
    const bool one_run = launch_.reduced_rank == 1 && extent_ != Extent::PartOfRows;
    const Schedule& whole = program_.whole;
    tiling_.reduces_in_place =
        program_.only_reduces_loads && length >= long_row_ && has_adjacent_columns();
    const std::int64_t longest_whole = tiling_.reduces_in_place  ? most_in_place
                                       : program_.rereads_rows() ? largest_tile(whole, true)
                                                                 : best_tile(whole, true);
    if (one_run && length >= long_row_ && length <= longest_whole) {
      tiling_.row_axis = tiling_.kept_rank - 1;
      tiling_.tile.columns = length;
      if (program_.rereads_rows() || !has_dense_rows()) {
        // So few rows need no more room for their Row values than one does.
        const std::int64_t room =
            std::min({stacked_elements, largest_tile(whole, true), granule * length});
        if (stacks_long_rows() && !tiling_.reduces_in_place)
          tiling_.tile.rows = rows_that_fit(room);
        return;
      }
      const std::int64_t capacity =
          std::min(whole.element_registers <= 2 ? most_in_place : 2 * best_tile(whole, false),
                   largest_tile(whole, false));
      tiling_.tile.rows =
          rows_that_fit(tiling_.reduces_in_place ? most_without_registers : capacity);
      return;
    }
    tiling_.multipass = !one_run || length >= long_row_ || length > largest_tile(whole, false);
    const Schedule& schedule = tiling_.multipass ? program_.multipass : whole;
    const std::int64_t capacity =
        tiling_.reduces_in_place ? most_in_place : best_tile(schedule, length >= long_row_);
    tiling_.row_axis = stacking_axis(0, tiling_.kept_rank);
    tiling_.tile.columns = tiling_.multipass ? columns_within(capacity) : length;
    if (length < long_row_) tiling_.tile.rows = rows_that_fit(capacity);
  }

  /// Memory runs along a kept axis, so each lane has a row of the domain to itself.
  void tile_across_rows() {
    tiling_.multipass = true;
    const std::int64_t largest = largest_tile(program_.multipass, false);
    const std::int64_t capacity = best_tile(program_.multipass, false);
    if (!program_.rereads_rows()) {
      fill_tile(tiling_.kept_rank, tiling_.rank, capacity, largest);
      tiling_.reduces_in_place =
          program_.only_reduces_loads && tiling_.tile.rows == 1 && has_adjacent_columns();
      if (tiling_.reduces_in_place)
        tiling_.tile.rows = std::min<std::int64_t>(rows_in_place, shape_[tiling_.row_axis]);
      return;
    }

    // Only narrow units give several tasks, and are still in the cache for the next sweep.
    tiling_.row_axis = stacking_axis(tiling_.kept_rank, tiling_.rank);
    const std::int64_t length = shape_[tiling_.row_axis];
    // A few planes that lie far apart are each read in runs of many cache lines.
    const bool is_transposed = transposed_axis(tiling_.kept_rank, tiling_.rank) >= 0;
    const std::int64_t narrowest = length <= (is_transposed ? 4 : 2 * granule) ? 256 : 64;
    const std::int64_t width = std::max(narrowest, round_down(capacity / length, 64));
    tiling_.tile.columns = columns_within(std::min(width, capacity));
    tiling_.multipass = launch_.reduced_rank > 1 ||
                        length * tiling_.tile.columns > largest_tile(program_.whole, false);
    const std::int64_t terms =
        element_count(Shape(shape_.begin() + tiling_.kept_rank, shape_.end())) /
        (tiling_.reduces_groups() ? tiling_.group_length : 1);
    if (tiling_.multipass) {
      const std::int64_t swept = program_.passes == 1 ? std::min(terms, fewest_chunk_terms) : terms;
      // Short rows are not worth cutting into parts, so the tasks must come from the columns.
      const auto units = static_cast<std::int64_t>(std::bit_floor<std::uint64_t>(
          terms < 4096 ? std::clamp<std::int64_t>(length_ / 160, 1, 8) : 1));
      const std::int64_t widest = std::min(round_down(most_cached / swept, granule),
                                           round_up(ceil_div(length_, units), granule));
      tiling_.tile.columns = columns_within(std::min(std::max(width, widest), capacity));
    }
    const bool is_lone = tiling_.tile.columns >= long_row_ && tiling_.tile.columns < length_;
    tiling_.tile.rows = !tiling_.multipass ? length : is_lone ? 1 : rows_that_fit(capacity);
  }

  void count_tiles() {
    for (int axis = 0; axis < tiling_.rank; ++axis) {
      (axis < tiling_.kept_rank ? tiling_.units : tiling_.tiles_per_unit) *=
          ceil_div(shape_[axis], tiling_.step(axis));
    }
    if (!program_.has_online_sums) return;
    const std::int64_t terms = tiling_.reduces_columns() ? tiling_.tile.columns : tiling_.tile.rows;
    std::int64_t bytes = 0;
    for (std::size_t i = 0; i < launch_.operands.size(); ++i)
      bytes += layouts_.is_tiled(i) && !layouts_.is_broadcast(i) ? program_.operands[i].size : 0;
    tiling_.tiles_per_chunk =
        std::max(ceil_div(fewest_chunk_terms, terms),
                 chunk_bytes / (std::max<std::int64_t>(bytes, 4) * tiling_.tile.count()));
  }

  const CompiledProgram& program_;
  const FusedLaunch& launch_;
  const Shape& shape_;
  const OperandLayouts layouts_;
  const Extent extent_;
  Tiling tiling_;
  std::int64_t length_ = 0;  ///< Of all the columns.
  std::int64_t long_row_ = 0;
};

}  // namespace

bool shares_its_memory(const FusedLaunch& launch, std::size_t slot) {
  const Location& place = launch.operands[slot].data;
  return std::ranges::count_if(launch.operands, [&](const FusedOperand& other) {
           return other.data.buffer == place.buffer && other.data.offset == place.offset;
         }) > 1;
}

Tiling choose_tiling(const CompiledProgram& program, const FusedLaunch& launch, Extent extent) {
  return Tiler(program, launch, extent).run();
}

Tiling choose_packed_tiling(const CompiledProgram& program, const FusedLaunch& launch) {
  const Tiling tiling = choose_tiling(program, launch);
  const int axis = tiling.inner_axis;
  const std::uint32_t packed = choose_packed(program, launch, axis);
  if (packed == 0) return tiling;
  SmallVector<FusedOperand, max_program_operands> operands(launch.operands.begin(),
                                                           launch.operands.end());
  for (std::uint32_t rest = packed; rest != 0; rest &= rest - 1)
    pack_strides(launch.shape, operands[std::countr_zero(rest)].strides.data(), axis);
  const FusedLaunch own{launch.shape, launch.reduced_rank, operands, launch.scalars};
  Tiling better = choose_tiling(program, own);
  better.packed = packed;
  better.packed_axis = axis;
  return better;
}

}  // namespace ferrule::detail::cpu
