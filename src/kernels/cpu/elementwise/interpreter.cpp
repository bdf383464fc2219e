#include "kernels/cpu/elementwise/interpreter.h"

#include <algorithm>
#include <cstring>
#include <optional>
#include <variant>

#include "base/cancellation.h"
#include "kernels/cpu/copy/transposition.h"
#include "kernels/cpu/elementwise/assembly/assembled_strip.h"
#include "kernels/cpu/elementwise/reducer.h"
#include "kernels/cpu/elementwise/registers.h"
#include "kernels/cpu/elementwise/step_table.h"
#include "kernels/cpu/elementwise/strip.h"
#include "kernels/cpu/elementwise/tile_prefetcher.h"
#include "kernels/cpu/support.h"

namespace ferrule::detail::cpu {
namespace {

/// In elements. A smaller tile is over before a prefetch could help.
constexpr std::int64_t least_prefetched = 256;
constexpr std::int64_t fewest_prefetched_tiles = 128;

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
        schedule_(job.schedule()),
        cursor_(job),
        registers_(job),
        reducer_(job, cursor_, registers_) {
    run(schedule_.constants);
  }

  Interpreter(const Interpreter&) = delete;
  Interpreter& operator=(const Interpreter&) = delete;
  ~Interpreter() {
    if (tiling_.non_temporal_outputs != 0) fence_non_temporal();
  }

  void run_units(std::int64_t begin, std::int64_t end) {
    const std::vector<Section>& sections = schedule_.sections;
    for_each_unit(begin, end, [&](std::int64_t /*unit*/) {
      for (std::size_t i = 0; i + 1 < sections.size(); i += phase_count) {
        run(sections[i]);
        run_pass(&sections[i], 0, tiling_.tiles_per_unit);
      }
      run(sections.back());
    });
  }

  void run_part(Range units, Range tiles, std::int64_t part) {
    for_each_unit(units.begin, units.end, [&](std::int64_t unit) {
      run(schedule_.sections.front());
      run_pass(schedule_.sections.data(), tiles.begin, tiles.end);
      reducer_.save_part(unit, part);
    });
  }

  void finish_parts(std::int64_t begin, std::int64_t end) {
    for_each_unit(begin, end, [&](std::int64_t unit) {
      run(schedule_.sections.front());
      reducer_.restore_parts(unit);
      run(schedule_.sections.back());
    });
  }

 private:
  template <typename Visit>
  void for_each_unit(std::int64_t begin, std::int64_t end, const Visit& visit) {
    cursor_.seek(0, tiling_.kept_rank, begin);
    for (std::int64_t unit = begin; unit < end; ++unit, cursor_.advance(0, tiling_.kept_rank)) {
      if (unit % 1024 == 1023) cancellation_point();
      visit(unit);
    }
  }

  /// Takes the unit's tiles from `begin` to `end`.
  void run_pass(const Section* phases, std::int64_t begin, std::int64_t end) {
    Progress pass;
    if (phases[absorb_phase].empty()) return run_sweep(phases[element_phase], begin, end, pass);
    // See Note [Chunks].
    for (std::int64_t first = begin; first < end; first += tiling_.tiles_per_chunk) {
      const std::int64_t last = std::min(end, first + tiling_.tiles_per_chunk);
      run_sweep(phases[element_phase], first, last, pass);
      reducer_.find_centres(phases[centre_phase], pass.terms);
      Progress chunk;
      prefetcher_.set_lead(last - first);
      run_sweep(phases[centred_phase], first, last, chunk);
      prefetcher_.set_lead(1);
      reducer_.absorb(phases[absorb_phase], chunk.terms, first == begin);
    }
  }

  void run_sweep(const Section& sweep, std::int64_t begin, std::int64_t end, Progress& progress) {
    for (Repeat& repeat : std::span(repeats_).first(repeat_count_)) {
      if (repeat.step->action == Action::Spread) repeat.from = nullptr;  // It may have changed.
    }
    cursor_.seek(tiling_.kept_rank, tiling_.rank, begin);
    for (std::int64_t tile = begin; tile < end; ++tile) {
      if (progress.tiles % 1024 == 1023) cancellation_point();
      run(sweep, progress.tiles++);
      progress.terms += cursor_.terms();
      cursor_.advance(tiling_.kept_rank, tiling_.rank);
    }
    reducer_.add_up(sweep, progress.tiles);
  }

  // Steps.

  void run(const Section& section, std::int64_t earlier_tiles = 0) {
    prefetcher_.clear();
    for (auto step = section.begin(); step != section.end(); ++step) {
      if (step->assembled != nullptr && run_assembled(*step->assembled)) {
        step += std::ssize(step->assembled->steps()) - 1;
        continue;
      }
      if (step->action != Action::Store || tiling_.grouped != 0) {
        for (int i = 0; i < step->arity; ++i) make_dense(step->args[i]);
      }
      switch (step->action) {
        case Action::Scalar: registers_.set_uniform(*step, &job_.scalars[step->slot]); break;
        case Action::Load: load(*step); break;
        case Action::Index: index(*step); break;
        case Action::Map: step->is_in_strip ? add_to_strip(*step) : map(*step); break;
        case Action::Spread: spread(*step); break;
        case Action::Reduce: reducer_.reduce(*step, earlier_tiles); break;
        case Action::Locate: reducer_.locate(*step, earlier_tiles); break;
        case Action::Centre:
        case Action::Absorb: break;  // They have sections of their own.
        case Action::Settle: reducer_.settle(*step); break;
        case Action::Gather: gather(*step); break;
        case Action::Scatter: scatter(*step); break;
        case Action::Store: store(*step); break;
      }
      if (step->closes_strip) strip_.run(cursor_.size().count(), schedule_.piece, prefetcher());
    }
  }

  const TilePrefetcher& prefetcher() {
    // Only a program of one strip reads its operands all the time.
    if (job_.program->reduce_count == 0 &&
        prefetcher_.operand_count() > job_.program->most_prefetched)
      prefetcher_.clear();
    return prefetcher_;
  }

  /// Makes a strided tile the step's value, with no copy if it is dense and `may_stay`.
  void take(const Step& step, const std::byte* from, TileStrides strides, bool may_stay) {
    const TileSize size = cursor_.size_at(step.level);
    if (is_uniform(strides, size)) {
      registers_.set_uniform(step, from);
    } else if (may_stay && is_dense(strides, size)) {
      registers_[step.result] =
          step.action == Action::Spread ? in_register(from) : in_operand(from);
    } else if (!(may_stay || step.action == Action::Spread) || cursor_.has_plane_of_groups() ||
               !leave_strided(step, from, strides)) {
      lay_out(step, from,
              [&](std::byte* to) { copy_tile(to, size.dense(), from, strides, size, step.size); });
    }
  }

  /// Whether an assembled strip should take the rows of the cursor's plane where they lie.
  [[nodiscard]] bool takes_strides() const {
    return cursor_.plane().rows > 1 && suits_strides(*job_.program, cursor_.plane().columns);
  }

  bool leave_strided(const Step& step, const std::byte* from, TileStrides strides) {
    // A plain copy goes straight from one operand to the other, unless it transposes.
    const bool is_copied = job_.program->only_copies && tiling_.grouped == 0 &&
                           std::abs(strides.column) <= 4 &&
                           (tiling_.non_temporal_outputs == 0 || strides.column == 1);
    const bool suits_loop =
        strides.column == 1 || (strides.column == 0 && step.size == sizeof(float));
    if (step.level != Level::Element || !(is_copied || (suits_loop && takes_strides())))
      return false;
    registers_[step.result] = {{from, strides.column}, true, false, -1, &step, strides.row};
    return true;
  }

  void make_dense(int index) {
    if (!registers_.is_element(index) || registers_[index].strided == nullptr) return;
    const Value value = registers_[index];
    const TileSize plane = cursor_.plane();
    lay_out(*value.strided, value.source.data, [&](std::byte* to) {
      copy_tile(to, plane.dense(), value.source.data, {value.row_stride, value.source.stride},
                plane, value.strided->size);
    });
  }

  /// Of a tile: its address, or its first index.
  using Origin = std::variant<const std::byte*, std::int64_t>;

  /// Makes what `copy(to)` writes the step's value. A broadcast operand's tile is likely to be a
  /// later tile too. So if there is room, it goes to a register that no other step overwrites.
  template <typename Copy>
  void lay_out(const Step& step, const Origin& from, const Copy& copy) {
    const bool may_repeat =
        step.level == Level::Element &&
        (step.action == Action::Spread
             ? tiling_.multipass && !tiling_.reduces_columns()
             : step.action != Action::Gather && (tiling_.broadcast >> step.slot & 1) != 0);
    int index = 0;
    while (may_repeat && index < repeat_count_ && repeats_[index].step != &step) ++index;
    std::byte* const spare =
        may_repeat && index < std::ssize(repeats_) ? registers_.spare(index) : nullptr;
    std::byte* const to = spare != nullptr ? spare : registers_.body(step.result);
    registers_[step.result] = in_register(to);
    if (spare == nullptr) return copy(to);
    if (index == repeat_count_) repeats_[repeat_count_++] = {&step, nullptr, {}};
    Repeat& repeat = repeats_[index];
    const TileSize size = cursor_.size();
    if (repeat.from == from && repeat.size.columns == size.columns && repeat.size.rows >= size.rows)
      return;
    copy(to);
    repeat = {&step, from, size};
  }

  /// Of a register.
  [[nodiscard]] GroupStrides dense_groups(std::int64_t stride = 1) const {
    return {cursor_.size().columns * stride, tiling_.group_length * stride, stride};
  }

  /// Has the strips prefetch an operand's next tile, if that lies close together. One that is not
  /// dense may be prefetched for nothing, which a small launch would notice.
  void prefetch_after(int slot, const std::byte* tile, TileStrides strides, std::int64_t bytes) {
    const TileSize size = cursor_.size();
    if (size.count() < least_prefetched) return;
    if (!is_dense(strides, size)) {
      const std::int64_t span =
          bytes * ((size.rows - 1) * strides.row + (size.columns - 1) * strides.column);
      if (tiling_.units * tiling_.tiles_per_unit < fewest_prefetched_tiles || strides.row < 0 ||
          strides.column < 0 || span < std::int64_t{line_bytes} || span > 16 * size.count())
        return;
      for (bytes = 1; bytes < 8 && 5 * bytes * size.count() < 4 * span;) bytes *= 2;
    }
    prefetcher_.add(slot, tile, bytes, size.count());
  }

  void load(const Step& step) {
    const std::byte* const from = cursor_.address_of(step.slot, step.size);
    const TileStrides strides = cursor_.strides_of(step.slot, step.level);
    // A value that is read during the stores must not lie where one of them writes.
    const bool exposed = step.level == Level::Row || step.destination >= 0;
    const bool may_stay = !exposed || !job_.overlaps(step.slot, job_.program->outputs);
    if (cursor_.is_grouped(step.slot)) {
      const GroupStrides groups = cursor_.group_strides_of(step.slot);
      if (may_stay && cursor_.has_plane_of_groups() &&
          leave_strided(step, from, {groups.group, groups.column}))
        return;
      return lay_out(step, from, [&](std::byte* to) {
        copy_groups(to, dense_groups(), from, groups, cursor_.size_at(step.level),
                    tiling_.group_length, step.size);
      });
    }
    if (step.level == Level::Element) {
      if (tiling_.reduces_in_place) {
        registers_[step.result] = in_operand(from, strides.row);
        return;
      }
      if (tiling_.transposes_in_tiles) {
        registers_[step.result] = in_operand(from, strides.column);
        return;
      }
      prefetch_after(step.slot, from, strides, step.size);
    }
    take(step, from, strides, may_stay);
  }

  void spread(const Step& step) {
    const Source source = registers_[step.args[0]].source;
    take(step, source.data, cursor_.spread_strides(source.stride), !registers_[step.args[0]].exact);
  }

  void index(const Step& step) {
    const TileSize size = cursor_.size_at(step.level);
    const TileStrides strides = cursor_.strides_of(step.slot, step.level);
    const std::int64_t first = cursor_.offset_of(step.slot);
    const bool is_grouped = cursor_.is_grouped(step.slot);
    if (!is_grouped && is_uniform(strides, size)) return registers_.set_uniform(step, &first);
    const std::int64_t length = is_grouped ? tiling_.group_length : size.columns;
    const std::int64_t group_stride = is_grouped ? cursor_.group_strides_of(step.slot).group : 0;
    const auto count = [&]<typename T>(T* to) {
      for (std::int64_t row = 0; row < size.rows; ++row) {
        for (std::int64_t group = 0; group * length < size.columns; ++group, to += length)
          count_up<T>(to, first + row * strides.row + group * group_stride, strides.column, length);
      }
    };
    lay_out(step, first, [&](std::byte* to) {
      visit_width(step.size,
                  [&]<typename T>(std::type_identity<T>) { count(reinterpret_cast<T*>(to)); });
    });
  }

  void prefetch_indices(const Step& step, const TableTile& table) {
    if (step.level != Level::Element || tiling_.indexes_by_groups) return;
    const IndexTile* tile = table.indices.data();
    for (const Indexing::Index& index : job_.program->operands[step.slot].indexing.indices) {
      if (index.slot >= 0)
        prefetch_after(index.slot, tile->data, tile->strides,
                       job_.program->operands[index.slot].size);
      ++tile;
    }
  }

  void gather(const Step& step) {
    StepTable places(job_, cursor_, registers_, step);
    const TableTile& table = places.tile();
    prefetch_indices(step, table);
    const TileSize size = cursor_.size_at(step.level);
    if (size.rows == 1 && !tiling_.indexes_by_groups &&
        (size.columns == 1 || table.is_indexed_by_rows())) {
      const std::byte* const first = find_first(table);
      if (first != nullptr) return take(step, first, table.strides, true);
    }
    const int slot = step.destination;
    const bool is_stored = stores_directly(step) && (tiling_.non_temporal_outputs >> slot & 1) == 0;
    std::byte* const to =
        is_stored ? cursor_.address_of(slot, step.size) : registers_.body(step.result);
    places.for_each_plane([&](const TableTile& own, TileSize plane, std::int64_t first) {
      gather_tile(to + first * step.size, plane.columns, own, plane,
                  job_.program->operands[step.slot].indexing.fill);
    });
    registers_[step.result] = result_at(to, is_stored ? slot : -1);
  }

  void scatter(const Step& step) {
    StepTable places(job_, cursor_, registers_, step);
    prefetch_indices(step, places.tile());
    const Source source = registers_[step.args[0]].source;
    places.for_each_plane([&](const TableTile& own, TileSize plane, std::int64_t first) {
      const std::byte* items = source.data + first * source.stride * step.size;
      TileStrides strides{plane.columns * source.stride, source.stride};
      if (source.stride == 0 && own.is_in_runs()) {
        strides.column = 1;
        copy_tile(registers_.temporary(), strides, items, {}, {1, plane.columns}, step.size);
        items = registers_.temporary();
      }
      scatter_tile(own, items, strides, plane, job_.program->operands[step.slot].indexing.loops,
                   job_.share);
    });
  }

  /// Of constants or Row values.
  void map(const Step& step) {
    std::array<Source, 3> sources;
    bool uniform = true;
    bool exact = false;
    for (int i = 0; i < step.arity; ++i) {
      const Value& value = registers_[step.args[i]];
      sources[i] = value.source;
      uniform &= value.uniform();
      exact |= value.exact;
    }
    if (uniform) {
      step.loop(registers_.head(step.result), sources.data(), granule);
      registers_[step.result] = in_register(registers_.head(step.result), 0);
      return;
    }
    if (exact) {
      run_exactly(step, registers_.body(step.result), sources.data(), step.arity,
                  cursor_.row_values());
    } else {
      step.loop(registers_.body(step.result), sources.data(),
                round_up(cursor_.row_values(), granule));
    }
    registers_[step.result] = in_register(registers_.body(step.result));
  }

  /// Whether a step can write its result to the operand that it is stored to, wherever that lies.
  [[nodiscard]] bool may_store(const Step& step) const {
    return step.destination >= 0 && job_.share.index == 0 &&
           !job_.overlaps(step.destination, step.unread);
  }

  /// And as a dense tile.
  [[nodiscard]] bool stores_directly(const Step& step) const {
    const int slot = step.destination;
    return may_store(step) && !cursor_.is_grouped(slot) &&
           is_dense(cursor_.strides_of(slot, Level::Element), cursor_.size());
  }

  /// Or else as rows of the plane: how far apart they are.
  [[nodiscard]] std::optional<std::int64_t> stride_to_store(const Step& step) const {
    const int slot = step.destination;
    if (!step.ends_with_strip || !may_store(step) || !takes_strides() ||
        cursor_.is_grouped(slot) != cursor_.has_plane_of_groups())
      return std::nullopt;
    const TileStrides strides = cursor_.strides_of(slot, Level::Element);
    if (strides.column != 1) return std::nullopt;
    return cursor_.is_grouped(slot) ? cursor_.group_strides_of(slot).group : strides.row;
  }

  [[nodiscard]] bool is_non_temporal(const Step& step) const {
    return step.ends_with_strip && step.destination >= 0 &&
           (tiling_.non_temporal_outputs >> step.destination & 1) != 0;
  }

  bool run_assembled(const AssembledStrip& strip) {
    if (cursor_.size().count() < strip.turn()) return false;
    if (run_assembled(strip, true)) return true;
    for (const Port& port : std::span(strip.ports().all).first(strip.ports().input_count))
      make_dense(port.held);
    return run_assembled(strip, false);
  }

  bool run_assembled(const AssembledStrip& strip, bool may_store_strided) {
    const Ports& ports = strip.ports();
    const TileSize plane = cursor_.plane();
    AssembledStrip::Binding binding;
    auto& [frame, form] = binding;
    bool is_strided = false;
    for (int port = 0; port < ports.input_count; ++port) {
      const Value& value = registers_[ports.all[port].held];
      const bool has_strides = value.strided != nullptr;
      frame.addresses[port] = value.source.data;
      frame.row_bytes[port] =
          (has_strides ? value.row_stride : plane.columns * value.source.stride) *
          ports.all[port].size;
      (has_strides ? form.spread : form.uniform) |= std::uint64_t{value.source.stride == 0} << port;
      is_strided |= has_strides;
    }
    const bool has_strided_input = is_strided;
    for (int port = ports.input_count; port < std::ssize(ports.all); ++port) {
      const Step& step = strip.steps()[ports.all[port].step];
      // Rows that share their cache lines go by way of a register.
      const bool is_copied = is_non_temporal(step) && plane.columns % granule != 0;
      bool is_stored = stores_directly(step) && !(is_copied && has_strided_input);
      const std::optional<std::int64_t> stride =
          may_store_strided && !is_stored && !is_copied ? stride_to_store(step) : std::nullopt;
      is_stored |= stride.has_value();
      is_strided |= stride.has_value();
      frame.addresses[port] = is_stored ? cursor_.address_of(step.destination, step.size)
                                        : registers_.body(step.result);
      frame.row_bytes[port] = stride.value_or(plane.columns) * step.size;
      form.non_temporal |= std::uint64_t{is_stored && is_non_temporal(step)} << port;
      registers_[step.result] = result_at(frame.addresses[port], is_stored ? step.destination : -1);
    }
    return strip.run(binding, is_strided ? plane : TileSize{1, plane.count()}, prefetcher());
  }

  void add_to_strip(const Step& step) {
    Strip::Call& call = strip_.add();
    call = {&step, nullptr, {}, nullptr, {}, false};
    for (int i = 0; i < step.arity; ++i) {
      const Value& value = registers_[step.args[i]];
      call.sources[i] = value.source;
      call.advances[i] = value.is_piece || value.uniform() ? 0 : step.arg_sizes[i];
      call.is_exact |= value.exact;
    }
    const int slot = step.destination;
    const bool is_stored = stores_directly(step);
    if (step.is_local()) {
      call.out = registers_.local(step.result);
    } else if (!is_stored) {
      call.out = registers_.body(step.result);
    } else if (is_non_temporal(step)) {
      call.out = registers_.body(step.result);
      call.non_temporal_out = cursor_.address_of(slot, step.size);
    } else {
      call.out = cursor_.address_of(slot, step.size);
      call.is_exact = true;
    }
    const bool is_piece = step.is_local() || call.non_temporal_out != nullptr;
    call.advances[result_position] = is_piece ? 0 : step.size;
    registers_[step.result] = {
        {call.out, 1}, is_stored && !is_piece, is_piece, is_stored ? slot : -1, nullptr, 0};
  }

  void store(const Step& step) {
    const Value& value = registers_[step.args[0]];
    const Source source = value.source;
    std::byte* to = cursor_.address_of(step.slot, step.size);
    if (source.data == to || value.stored_to == step.slot || job_.share.index != 0) return;
    TileSize size = cursor_.size_at(step.level);
    if (cursor_.is_grouped(step.slot)) {
      return copy_groups(to, cursor_.group_strides_of(step.slot), source.data,
                         dense_groups(source.stride), size, tiling_.group_length, step.size);
    }
    const TileStrides strides = cursor_.strides_of(step.slot, step.level);
    if (tiling_.transposes_in_tiles) {
      const std::int64_t before = cursor_.position(tiling_.column_axis);
      return transpose_tile(
          {strides.row, source.stride, step.size, tiling_.non_temporal_outputs != 0},
          {to, source.data, size, before, job_.shape[tiling_.column_axis] - before - size.columns});
    }
    const TileStrides from{
        value.strided != nullptr ? value.row_stride : size.columns * source.stride, source.stride};
    if (strides.row == size.columns * strides.column && value.strided == nullptr)
      size = {1, size.count()};
    if ((tiling_.non_temporal_outputs >> step.slot & 1) != 0 && source.stride == 1 &&
        strides.column == 1 && size.columns * step.size >= shortest_non_temporal_bytes) {
      for (std::int64_t row = 0; row < size.rows; ++row) {
        copy_non_temporal(to + row * strides.row * step.size,
                          source.data + row * from.row * step.size, size.columns * step.size);
      }
      return;
    }
    copy_tile(to, strides, source.data, from, size, step.size);
  }

  const FusedJob& job_;
  const Tiling& tiling_;
  const Schedule& schedule_;
  TileCursor cursor_;
  Registers registers_;
  Reducer reducer_;

  struct Repeat {
    const Step* step;
    Origin from;
    TileSize size;
  };
  std::array<Repeat, 16> repeats_;
  int repeat_count_ = 0;

  TilePrefetcher prefetcher_;
  Strip strip_;
};

}  // namespace

void run_units(const FusedJob& job, std::int64_t begin, std::int64_t end) {
  Interpreter(job).run_units(begin, end);
}

void run_part(const FusedJob& job, Range units, Range tiles, std::int64_t part) {
  Interpreter(job).run_part(units, tiles, part);
}

void merge_parts(const FusedJob& job, std::int64_t unit, std::int64_t slice, std::int64_t slices) {
  TileCursor cursor(job);
  cursor.seek(0, job.tiling.kept_rank, unit);
  Registers registers(job);
  Reducer(job, cursor, registers).merge_parts(unit, slice, slices);
}

void finish_parts(const FusedJob& job, std::int64_t begin, std::int64_t end) {
  Interpreter(job).finish_parts(begin, end);
}

}  // namespace ferrule::detail::cpu
