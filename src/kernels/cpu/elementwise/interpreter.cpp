#include "kernels/cpu/elementwise/interpreter.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "base/cancellation.h"
#include "kernels/cpu/copy/transposition.h"
#include "kernels/cpu/elementwise/assembly/assembled_strip.h"
#include "kernels/cpu/elementwise/strip.h"
#include "kernels/cpu/elementwise/tile_prefetcher.h"
#include "kernels/cpu/support.h"

namespace ferrule::detail::cpu {
namespace {

/// In elements. A smaller tile is over before a prefetch could help.
constexpr std::int64_t least_prefetched = 256;

/// What a register stands for at the moment.
struct Value {
  Source source;
  /// It lies in an operand's memory, where nothing past its end may be touched.
  bool exact;
  /// Only the piece at hand is there.
  bool is_piece;
  int stored_to;  ///< The operand that has it already, or -1.

  [[nodiscard]] bool uniform() const { return source.stride == 0; }
};

Value in_register(const std::byte* data, std::int64_t stride = 1) {
  return {{data, stride}, false, false, -1};
}
Value in_operand(const std::byte* data, std::int64_t stride = 1) {
  return {{data, stride}, true, false, -1};
}

/// Combines two partial results of a Reduce.
void combine(const Step& reduce, std::byte* out, const std::byte* a, const std::byte* b,
             std::int64_t count) {
  const std::array<Source, 2> sources{{{a, 1}, {b, 1}}};
  run_exactly(reduce, out, sources.data(), 2, count);
}

void fill_granule(std::byte* to, const void* element, std::size_t size) {
  visit_width(size, [&]<typename T>(std::type_identity<T>) {
    T value;
    std::memcpy(&value, element, sizeof(T));
    for (int i = 0; i < granule; ++i) std::memcpy(to + i * sizeof(T), &value, sizeof(T));
  });
}

template <typename T>
void count_up(T* to, T first, T step, std::int64_t count) {
  std::int64_t i = 0;
  for (; i + granule <= count; i += granule) {
    for (int lane = 0; lane < granule; ++lane, first += step) to[i + lane] = first;
  }
  for (; i < count; ++i, first += step) to[i] = first;
}

bool is_uniform(TileStrides strides, TileSize size) {
  return (size.rows == 1 || strides.row == 0) && (size.columns == 1 || strides.column == 0);
}

bool is_dense(TileStrides strides, TileSize size) {
  return (size.columns == 1 || strides.column == 1) &&
         (size.rows == 1 || strides.row == size.columns);
}

/// One thread's state while it runs a task.
class Interpreter {
 public:
  explicit Interpreter(const FusedJob& job)
      : job_(job),
        tiling_(job.tiling),
        schedule_(tiling_.multipass ? job.program->multipass : job.program->whole),
        first_element_(schedule_.constant_registers + schedule_.row_registers),
        constant_base_(thread_workspace()),
        local_base_(constant_base_ + schedule_.constant_registers * granule_bytes),
        row_base_(local_base_ + schedule_.local_registers * local_bytes()),
        element_base_(row_base_ + schedule_.row_registers * (granule_bytes + tiling_.row_bytes)) {
    std::fill_n(position_.begin(), tiling_.rank, 0);
    const std::byte* const end = head(first_element_ + schedule_.element_registers);
    room_for_repeats_ =
        std::min<std::size_t>(repeats_.size(), (constant_base_ + workspace_bytes - end) /
                                                   (granule_bytes + tiling_.element_bytes));
    size_ = {1, 1};
    run(schedule_.constants);
  }

  Interpreter(const Interpreter&) = delete;
  Interpreter& operator=(const Interpreter&) = delete;
  ~Interpreter() {
    if (tiling_.non_temporal_outputs != 0) fence_non_temporal();
  }

  void run_units(std::int64_t begin, std::int64_t end) {
    seek(0, tiling_.kept_rank, begin);
    for (std::int64_t unit = begin; unit < end; ++unit, advance(0, tiling_.kept_rank)) {
      for (std::size_t i = 0; i < schedule_.sections.size(); ++i) {
        if (i % 2 == 0) {
          run(schedule_.sections[i]);
        } else {
          run_pass(schedule_.sections[i], 0, tiling_.tiles_per_unit);
        }
      }
    }
  }

  /// Runs the only pass over one part of a unit's tiles, and keeps the results for `merge_parts`.
  void run_part(std::int64_t unit, std::int64_t part) {
    seek(0, tiling_.kept_rank, unit);
    run(schedule_.sections[0]);
    const std::int64_t tiles = tiling_.tiles_per_unit;
    run_pass(schedule_.sections[1], tiles * part / tiling_.parts,
             tiles * (part + 1) / tiling_.parts);
    int reduce = 0;
    for (const Step& step : schedule_.sections[1]) {
      if (step.action != Action::Reduce) continue;
      std::memcpy(partial(unit, reduce++, part), values_[step.result].source.data,
                  row_values() * step.size);
    }
  }

  /// Adds the other parts' results to the first's, in one of so many slices of them.
  void merge_parts(std::int64_t unit, std::int64_t slice, std::int64_t slices) {
    seek(0, tiling_.kept_rank, unit);
    const std::int64_t most = round_up(ceil_div(row_values(), slices), granule);
    const std::int64_t count = std::min(most, row_values() - slice * most);
    int reduce = 0;
    for (const Step& step : schedule_.sections[1]) {
      if (step.action != Action::Reduce) continue;
      const auto of = [&](std::int64_t part) {
        return partial(unit, reduce, part) + slice * most * step.size;
      };
      for (std::int64_t part = 1; part < tiling_.parts && count > 0; ++part)
        combine(step, of(0), of(0), of(part), count);
      ++reduce;
    }
  }

  void finish_parts(std::int64_t unit) {
    seek(0, tiling_.kept_rank, unit);
    run(schedule_.sections[0]);
    int reduce = 0;
    for (const Step& step : schedule_.sections[1]) {
      if (step.action != Action::Reduce) continue;
      merge(step, body(step.result), partial(unit, reduce++, 0), true);
      values_[step.result] = in_register(body(step.result));
    }
    run(schedule_.sections[2]);
  }

 private:
  // Moving over the domain.

  void seek(int begin, int end, std::int64_t index) {
    for (int axis = end - 1; axis >= begin; --axis) {
      position_[axis] = 0;
      if (index == 0) continue;
      const std::int64_t tiles = ceil_div(job_.shape[axis], tiling_.step(axis));
      position_[axis] = index % tiles * tiling_.step(axis);
      index /= tiles;
    }
    measure();
  }

  void advance(int begin, int end) {
    for (int axis = end - 1; axis >= begin; --axis) {
      position_[axis] += tiling_.step(axis);
      if (position_[axis] < job_.shape[axis]) break;
      position_[axis] = 0;
    }
    measure();
  }

  void measure() {
    const auto left = [&](int axis) { return job_.shape[axis] - position_[axis]; };
    size_.columns = std::min(tiling_.tile.columns, left(tiling_.column_axis));
    if (tiling_.row_axis >= 0) size_.rows = std::min(tiling_.tile.rows, left(tiling_.row_axis));
  }

  [[nodiscard]] std::int64_t row_values() const {
    return tiling_.reduces_columns() ? size_.rows : size_.columns;
  }
  [[nodiscard]] TileSize size_at(Level level) const {
    return level == Level::Element ? size_ : TileSize{1, row_values()};
  }

  [[nodiscard]] std::int64_t offset_of(int slot) const {
    const std::int64_t* strides = job_.operands[slot].strides;
    std::int64_t offset = 0;
    for (int axis = 0; axis < tiling_.rank; ++axis) offset += position_[axis] * strides[axis];
    return offset;
  }
  [[nodiscard]] std::byte* address_of(int slot, std::int64_t size) const {
    return job_.operands[slot].data + offset_of(slot) * size;
  }
  [[nodiscard]] TileStrides strides_of(int slot, Level level) const {
    const std::int64_t* strides = job_.operands[slot].strides;
    const std::int64_t row = tiling_.row_axis < 0 ? 0 : strides[tiling_.row_axis];
    const std::int64_t column = strides[tiling_.column_axis];
    if (level == Level::Element) return {row, column};
    return {0, tiling_.reduces_columns() ? row : column};
  }

  // Registers. Each starts with a granule for uniform values, which a loop that overwrites the
  // register in place therefore leaves alone.

  [[nodiscard]] std::byte* head(int index) const {
    if (index >= first_element_) {
      return element_base_ + (index - first_element_) * (granule_bytes + tiling_.element_bytes);
    }
    const int row = index - schedule_.constant_registers;
    return row >= 0 ? row_base_ + row * (granule_bytes + tiling_.row_bytes)
                    : constant_base_ + index * granule_bytes;
  }
  [[nodiscard]] std::size_t local_bytes() const {
    return schedule_.piece * job_.program->widest_bytes;
  }
  [[nodiscard]] std::byte* body(int index) const { return head(index) + granule_bytes; }
  [[nodiscard]] std::byte* temporary() const {
    return body(first_element_ + schedule_.element_registers - 1);
  }
  [[nodiscard]] std::byte* partial(std::int64_t unit, int reduce, std::int64_t part) const {
    const std::int64_t index = (unit * job_.program->reduce_count + reduce) * tiling_.parts + part;
    return job_.partials + index * tiling_.row_bytes;
  }

  // Steps.

  void run(const Section& section) {
    prefetcher_.clear();
    for (auto step = section.begin(); step != section.end(); ++step) {
      if (step->assembles_strip && run_assembled(*step->assembled))
        step += std::ssize(step->assembled->steps());
      switch (step->action) {
        case Action::Scalar: set_uniform(*step, &job_.scalars[step->slot]); break;
        case Action::Load: load(*step); break;
        case Action::Index: index(*step); break;
        case Action::Map: step->is_in_strip ? add_to_strip(*step) : map(*step); break;
        case Action::Spread: spread(*step); break;
        case Action::Reduce: reduce(*step); break;
        case Action::Store: store(*step); break;
      }
      // A section ends with a Reduce or a Store.
      if (step->is_in_strip && !step[1].is_in_strip)
        strip_.run(size_.count(), schedule_.piece, prefetcher());
    }
  }

  const TilePrefetcher& prefetcher() {
    // Only a program of one strip reads its operands all the time.
    if (job_.program->reduce_count == 0 &&
        prefetcher_.operand_count() > job_.program->most_prefetched)
      prefetcher_.clear();
    return prefetcher_;
  }

  void set_uniform(const Step& step, const void* element) {
    fill_granule(head(step.result), element, step.size);
    values_[step.result] = in_register(head(step.result), 0);
  }

  /// Makes a strided tile the step's value, with no copy if it is dense and `may_stay`.
  void take(const Step& step, const std::byte* from, TileStrides strides, bool may_stay) {
    const TileSize size = size_at(step.level);
    if (is_uniform(strides, size)) {
      set_uniform(step, from);
    } else if (may_stay && is_dense(strides, size)) {
      values_[step.result] = step.action == Action::Load ? in_operand(from) : in_register(from);
    } else if (const std::byte* copy = repeated(step, from, strides)) {
      values_[step.result] = in_register(copy);
    } else {
      copy_tile(body(step.result), size.dense(), from, strides, size, step.size);
      values_[step.result] = in_register(body(step.result));
    }
  }

  /// A tile whose rows are all alike is likely to be the next tile too. So if there is room, it is
  /// laid out in a register of its own, which no other step overwrites.
  const std::byte* repeated(const Step& step, const std::byte* from, TileStrides strides) {
    if (step.level == Level::Row || strides.row != 0 || size_.rows == 1 ||
        (step.action == Action::Spread && !tiling_.multipass))
      return nullptr;
    int index = 0;
    while (index < repeat_count_ && repeats_[index].step != &step) ++index;
    if (index == room_for_repeats_) return nullptr;
    if (index == repeat_count_) repeats_[repeat_count_++] = {&step, nullptr, {}};
    Repeat& repeat = repeats_[index];
    std::byte* const copy = body(first_element_ + schedule_.element_registers + index);
    if (repeat.from != from || repeat.size.columns != size_.columns ||
        repeat.size.rows < size_.rows) {
      copy_tile(copy, size_.dense(), from, strides, size_, step.size);
      repeat = {&step, from, size_};
    }
    return copy;
  }

  /// Whether an operand shares its memory with one of a set of others.
  [[nodiscard]] bool overlaps(int slot, std::uint32_t others) const {
    for (; others != 0; others &= others - 1) {
      if (job_.operands[std::countr_zero(others)].data == job_.operands[slot].data) return true;
    }
    return false;
  }

  void load(const Step& step) {
    const std::byte* const from = address_of(step.slot, step.size);
    const TileStrides strides = strides_of(step.slot, step.level);
    if (step.level == Level::Element) {
      if (tiling_.reduces_in_place) {
        values_[step.result] = in_operand(from, strides.row);
        return;
      }
      if (tiling_.transposes_in_tiles) {
        values_[step.result] = in_operand(from, strides.column);
        return;
      }
      if (size_.count() >= least_prefetched && is_dense(strides, size_))
        prefetcher_.add(step.slot, from, step.size, size_.count());
    }
    // A value that is read during the stores must not lie where one of them writes.
    const bool exposed = step.level == Level::Row || step.destination >= 0;
    take(step, from, strides, !exposed || !overlaps(step.slot, job_.program->outputs));
  }

  void spread(const Step& step) {
    const Source source = values_[step.args[0]].source;
    const std::int64_t stride = source.stride;
    take(step, source.data,
         tiling_.reduces_columns() ? TileStrides{stride, 0} : TileStrides{0, stride},
         !values_[step.args[0]].exact);
  }

  void index(const Step& step) {
    const TileSize size = size_at(step.level);
    const TileStrides strides = strides_of(step.slot, step.level);
    const std::int64_t first = job_.operands[step.slot].first_index + offset_of(step.slot);
    if (is_uniform(strides, size)) return set_uniform(step, &first);
    visit_width(step.size, [&]<typename T>(std::type_identity<T>) {
      for (std::int64_t row = 0; row < size.rows; ++row) {
        count_up<T>(reinterpret_cast<T*>(body(step.result)) + row * size.columns,
                    first + row * strides.row, strides.column, size.columns);
      }
    });
    values_[step.result] = in_register(body(step.result));
  }

  /// Of constants or Row values.
  void map(const Step& step) {
    std::array<Source, 3> sources;
    bool uniform = true;
    bool exact = false;
    for (int i = 0; i < step.arity; ++i) {
      const Value& value = values_[step.args[i]];
      sources[i] = value.source;
      uniform &= value.uniform();
      exact |= value.exact;
    }
    if (uniform) {
      step.loop(head(step.result), sources.data(), granule);
      values_[step.result] = in_register(head(step.result), 0);
      return;
    }
    if (exact) {
      run_exactly(step, body(step.result), sources.data(), step.arity, row_values());
    } else {
      step.loop(body(step.result), sources.data(), round_up(row_values(), granule));
    }
    values_[step.result] = in_register(body(step.result));
  }

  /// Whether a Map can write its result to the operand that it is stored to.
  [[nodiscard]] bool stores_directly(const Step& step) const {
    const int slot = step.destination;
    return slot >= 0 && is_dense(strides_of(slot, Level::Element), size_) &&
           !overlaps(slot, step.unread);
  }
  [[nodiscard]] bool is_non_temporal(const Step& step) const {
    return step.ends_with_strip && (tiling_.non_temporal_outputs >> step.destination & 1) != 0;
  }

  bool run_assembled(const AssembledStrip& strip) {
    if (size_.count() < strip.turn()) return false;
    const Ports& ports = strip.ports();
    AssembledStrip::Binding binding;
    for (int port = 0; port < ports.input_count; ++port) {
      const Value& value = values_[ports.all[port].held];
      binding.addresses[port] = value.source.data;
      binding.uniform |= std::uint64_t{value.uniform()} << port;
    }
    for (int port = ports.input_count; port < std::ssize(ports.all); ++port) {
      const Step& step = strip.steps()[ports.all[port].step];
      const bool is_stored = stores_directly(step);
      std::byte* const out =
          is_stored ? address_of(step.destination, step.size) : body(step.result);
      binding.addresses[port] = out;
      binding.non_temporal |= std::uint64_t{is_stored && is_non_temporal(step)} << port;
      values_[step.result] = {{out, 1}, is_stored, false, is_stored ? step.destination : -1};
    }
    return strip.run(binding, size_.count(), prefetcher());
  }

  void add_to_strip(const Step& step) {
    Strip::Call& call = strip_.add();
    call = {&step, nullptr, {}, nullptr, {}, false, false};
    for (int i = 0; i < step.arity; ++i) {
      const Value& value = values_[step.args[i]];
      call.sources[i] = value.source;
      call.advances[i] = value.is_piece || value.uniform() ? 0 : step.arg_sizes[i];
      call.is_exact |= value.exact;
    }
    const int slot = step.destination;
    const bool is_stored = stores_directly(step);
    if (step.is_local()) {
      call.out = local_base_ + (max_registers - 1 - step.result) * local_bytes();
    } else if (!is_stored) {
      call.out = body(step.result);
    } else if (is_non_temporal(step)) {
      call.out = body(step.result);
      call.non_temporal_out = address_of(slot, step.size);
    } else {
      call.out = address_of(slot, step.size);
      call.is_exact = true;
    }
    const bool is_piece = step.is_local() || call.non_temporal_out != nullptr;
    call.advances[result_position] = is_piece ? 0 : step.size;
    values_[step.result] = {{call.out, 1}, is_stored && !is_piece, is_piece, is_stored ? slot : -1};
  }

  void store(const Step& step) {
    const Source source = values_[step.args[0]].source;
    std::byte* to = address_of(step.slot, step.size);
    if (source.data == to || values_[step.args[0]].stored_to == step.slot) return;
    const TileSize size = size_at(step.level);
    const TileStrides strides = strides_of(step.slot, step.level);
    if (tiling_.transposes_in_tiles) {
      const std::int64_t before = position_[tiling_.column_axis];
      return transpose_tile(
          {strides.row, source.stride, step.size, tiling_.non_temporal_outputs != 0},
          {to, source.data, size, before, job_.shape[tiling_.column_axis] - before - size.columns});
    }
    if ((tiling_.non_temporal_outputs >> step.slot & 1) != 0 && source.stride == 1 &&
        strides.column == 1 && size.columns * step.size >= shortest_non_temporal_bytes) {
      for (std::int64_t row = 0; row < size.rows; ++row) {
        copy_non_temporal(to + row * strides.row * step.size,
                          source.data + row * size.columns * step.size, size.columns * step.size);
      }
      return;
    }
    copy_tile(to, strides, source.data, {size.columns * source.stride, source.stride}, size,
              step.size);
  }

  // Reductions.

  /// Reduces a tile to a Row value. That goes to `out`, unless the tile is one already.
  const std::byte* reduce_tile(const Step& step, std::byte* out) {
    const Value& value = values_[step.args[0]];
    const std::byte* in = value.source.data;
    if (tiling_.reduces_in_place) {  // The stride is then that of the rows.
      tiling_.reduces_columns()
          ? step.reduce(out, in, size_.rows, size_.columns)
          : step.reduce_columns(out, in, size_.rows, value.source.stride, size_.columns);
      return out;
    }
    if (value.uniform()) {
      copy_tile(temporary(), size_.dense(), in, {}, size_, step.size);
      in = temporary();
    }
    if (tiling_.reduces_columns()) {
      step.reduce(out, in, size_.rows, size_.columns);
      return out;
    }
    if (step.square != nullptr) {
      Step squaring = step;
      squaring.loop = step.square;
      combine(squaring, temporary(), in, in, size_.count());
      in = temporary();
    }
    // Adds the last rows to the first, until one is left.
    const std::int64_t row_bytes = size_.columns * step.size;
    for (std::int64_t rows = size_.rows; rows > 1; rows -= rows / 2) {
      std::byte* to = rows == 2 ? out : temporary();
      const std::int64_t half = rows / 2;
      combine(step, to, in, in + (rows - half) * row_bytes, half * size_.columns);
      if (rows % 2 != 0 && in != to) {
        std::memcpy(to + half * row_bytes, in + half * row_bytes, row_bytes);
      }
      in = to;
    }
    return in;
  }

  void merge(const Step& step, std::byte* total, const std::byte* addend, bool is_first) const {
    if (!is_first) return combine(step, total, total, addend, row_values());
    if (total != addend) std::memcpy(total, addend, row_values() * step.size);
  }

  void reduce(const Step& step) {
    if (tiling_.multipass) return accumulate(step);
    std::byte* out = body(step.result);
    merge(step, out, reduce_tile(step, out), true);
    finish(step, out);
  }

  void finish(const Step& step, const std::byte* total) {
    if (row_values() == 1) return set_uniform(step, total);
    values_[step.result] = in_register(total);
  }

  /// A multipass Reduce has three totals, and each is added to the next after so many terms. One
  /// long chain of additions would lose the small terms.
  static constexpr std::int64_t terms = 32;
  static constexpr int totals = reduce_registers - 1;

  void accumulate(const Step& step) {
    const std::byte* addend = reduce_tile(step, body(step.result + totals));
    std::int64_t earlier = tiles_done_;
    for (int level = 0; level < totals; ++level, earlier /= terms) {
      const std::int64_t held = level + 1 < totals ? earlier % terms : earlier;
      merge(step, body(step.result + level), addend, held == 0);
      if (held + 1 != terms) break;
      addend = body(step.result + level);
    }
  }

  void finish_accumulating(const Step& step) {
    std::byte* total = nullptr;
    std::int64_t earlier = tiles_done_;
    for (int level = 0; level < totals; ++level, earlier /= terms) {
      if ((level + 1 < totals ? earlier % terms : earlier) == 0) continue;
      std::byte* higher = body(step.result + level);
      if (total != nullptr) merge(step, higher, total, false);
      total = higher;
    }
    finish(step, total);
  }

  void run_pass(const Section& pass, std::int64_t begin, std::int64_t end) {
    repeat_count_ = 0;  // The Row values may have changed.
    seek(tiling_.kept_rank, tiling_.rank, begin);
    for (tiles_done_ = 0; tiles_done_ < end - begin; ++tiles_done_) {
      if (tiles_done_ % 1024 == 1023) cancellation_point();
      run(pass);
      advance(tiling_.kept_rank, tiling_.rank);
    }
    for (const Step& step : pass) {
      if (step.action == Action::Reduce) finish_accumulating(step);
    }
  }

  const FusedJob& job_;
  const Tiling tiling_;
  const Schedule& schedule_;
  const int first_element_;
  std::byte* const constant_base_;
  std::byte* const local_base_;
  std::byte* const row_base_;
  std::byte* const element_base_;

  std::array<std::int64_t, max_rank + 2> position_;  ///< Of the tile's first element.
  TileSize size_;
  std::int64_t tiles_done_ = 0;  ///< In this pass.
  std::array<Value, max_registers> values_;

  struct Repeat {
    const Step* step;
    const std::byte* from;
    TileSize size;
  };
  std::array<Repeat, 8> repeats_;
  int repeat_count_ = 0;
  int room_for_repeats_;

  TilePrefetcher prefetcher_;
  Strip strip_;
};

}  // namespace

std::size_t partial_bytes(const CompiledProgram& program, const Tiling& tiling) {
  return tiling.parts > 1
             ? product(tiling.units, program.reduce_count, tiling.parts, tiling.row_bytes)
             : 0;
}

void interpret(const FusedJob& job) {
  const Tiling& tiling = job.tiling;
  if (tiling.parts == 1) {
    parallel_ranges(tiling.units, tiling.units_per_task, [&](std::int64_t begin, std::int64_t end) {
      Interpreter(job).run_units(begin, end);
    });
    return;
  }
  parallel_for(tiling.units * tiling.parts, [&](std::int64_t task) {
    Interpreter(job).run_part(task % tiling.units, task / tiling.units);
  });
  // The parts lie in the caches of other threads, from which one alone would read them slowly.
  constexpr std::size_t slice_bytes = 16 * kibibyte;
  const auto slices = static_cast<std::int64_t>(
      ceil_div(partial_bytes(*job.program, tiling) / tiling.units, slice_bytes));
  parallel_for(tiling.units * slices, [&](std::int64_t task) {
    Interpreter(job).merge_parts(task / slices, task % slices, slices);
  });
  parallel_items(tiling.units, slice_bytes / tiling.row_bytes,
                 [&](std::int64_t unit) { Interpreter(job).finish_parts(unit); });
}

}  // namespace ferrule::detail::cpu
