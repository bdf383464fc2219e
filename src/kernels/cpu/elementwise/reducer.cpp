#include "kernels/cpu/elementwise/reducer.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>

#include "kernels/cpu/elementwise/strip.h"

namespace ferrule::detail::cpu {
namespace {

/// A multipass Reduce has three totals, and each is added to the next after so many terms. One long
/// chain of additions would lose the small terms. Its last two registers are for temporaries.
constexpr std::int64_t terms_in_total = 32;
constexpr int totals = reduce_registers - 2;

/// An extreme has only one, which a Locate follows in a second register of its own.
bool has_one_total(const Step& reduce) {
  return reduce.meaning.op == MapOp::Maximum || reduce.meaning.op == MapOp::Minimum;
}

/// Combines two partial results of a Reduce.
void combine(const Step& reduce, std::byte* out, const std::byte* a, const std::byte* b,
             std::int64_t count) {
  const std::array<Source, 2> sources{{{a, 1}, {b, 1}}};
  run_exactly(reduce, out, sources.data(), 2, count);
}

/// What an online sum knows of a row's elements x so far.
struct Moments {
  double centre;
  double sum;          ///< Of exp(x - centre), or of its square.
  double differences;  ///< For squares: the sum of x - centre.
  double count;

  /// Infinities and NaN come out as they do in the sum as written.
  template <MapOp op>
  [[nodiscard]] double sum_about(double other) const {
    const double shift = centre - other;
    if (shift == 0) return sum;
    if (std::isfinite(other) && (std::isinf(sum) || (op == MapOp::Exp && sum == 0))) return sum;
    if constexpr (op == MapOp::Exp) return sum * std::exp(shift);
    const double moved = sum + shift * (2 * differences + count * shift);
    return moved < 0 ? 0 : moved;
  }

  template <MapOp op>
  void move_to(double other) {
    sum = sum_about<op>(other);
    differences += count * (centre - other);
    centre = other;
  }
};
static_assert(sizeof(Moments) == absorb_registers * sizeof(float));

/// Calls `visit.template operator()<op, T>()` for the kind and the dtype of an online sum.
template <typename Visit>
void visit_online(const Step& step, const Visit& visit) {
  const auto with = [&]<typename T>(T /*any*/) {
    step.meaning.op == MapOp::Exp ? visit.template operator()<MapOp::Exp, T>()
                                  : visit.template operator()<MapOp::Multiply, T>();
  };
  step.meaning.result == Dtype::Float64 ? with(0.0) : with(0.0F);
}

template <typename T>
T element(Source source, std::int64_t index) {
  return reinterpret_cast<const T*>(source.data)[index * source.stride];
}

}  // namespace

const std::byte* Reducer::dense_tile(const Step& step) {
  const Value& value = registers_[step.args[0]];
  if (tiling_.reduces_in_place || !value.uniform()) return value.source.data;
  const TileSize size = cursor_.size();
  copy_tile(registers_.temporary(), size.dense(), value.source.data, {}, size, step.arg_sizes[0]);
  return registers_.temporary();
}

/// Adds a tile to the first total.
void Reducer::reduce_tile(const Step& step, bool is_first) {
  const std::byte* const in = dense_tile(step);
  const auto [rows, columns] = cursor_.size();
  std::byte* const total = registers_.body(step.result);
  if (!tiling_.reduces_columns() && step.reduce.columns != nullptr) {
    const std::int64_t stride =
        tiling_.reduces_in_place ? registers_[step.args[0]].source.stride : columns;
    return step.reduce.columns(total, !is_first, in, rows, stride, columns);
  }
  std::byte* const out = is_first ? total : registers_.body(step.result + totals);
  if (tiling_.reduces_columns()) step.reduce.rows(out, in, rows, columns);
  merge(step, total, tiling_.reduces_columns() ? out : reduce_by_halves(step, in, out), is_first);
}

/// Adds the last rows to the first, until one is left. That goes to `out`, unless it is all there
/// is.
const std::byte* Reducer::reduce_by_halves(const Step& step, const std::byte* in, std::byte* out) {
  const TileSize size = cursor_.size();
  const std::int64_t row_bytes = size.columns * step.size;
  for (std::int64_t rows = size.rows; rows > 1; rows -= rows / 2) {
    std::byte* to = rows == 2 ? out : registers_.temporary();
    const std::int64_t half = rows / 2;
    combine(step, to, in, in + (rows - half) * row_bytes, half * size.columns);
    if (rows % 2 != 0 && in != to)
      std::memcpy(to + half * row_bytes, in + half * row_bytes, row_bytes);
    in = to;
  }
  return in;
}

void Reducer::merge(const Step& step, std::byte* total, const std::byte* addend,
                    bool is_first) const {
  if (!is_first) return combine(step, total, total, addend, cursor_.row_values());
  if (total != addend) std::memcpy(total, addend, cursor_.row_values() * step.size);
}

void Reducer::finish(const Step& step, const std::byte* total) {
  if (cursor_.row_values() == 1) return registers_.set_uniform(step, total);
  registers_[step.result] = in_register(total);
}

void Reducer::reduce(const Step& step, std::int64_t earlier) {
  const bool carries = !has_one_total(step);
  reduce_tile(step, (carries ? earlier % terms_in_total : earlier) == 0);
  if (!tiling_.multipass) return finish(step, registers_.body(step.result));
  for (int level = 1; carries && level < totals && (earlier + 1) % terms_in_total == 0; ++level) {
    earlier /= terms_in_total;
    const std::int64_t held = level + 1 < totals ? earlier % terms_in_total : earlier;
    merge(step, registers_.body(step.result + level), registers_.body(step.result + level - 1),
          held == 0);
  }
}

void Reducer::locate(const Step& step, std::int64_t earlier) {
  const TileSize size = cursor_.size();
  const std::byte* const extremes = registers_.body(step.args[1]);
  std::byte* const followed = registers_.body(step.result + 1);
  const int axis = tiling_.reduces_columns() ? tiling_.column_axis : tiling_.row_axis;
  const Search search{
      .tile = dense_tile(step),
      .size = size,
      .stride = tiling_.reduces_in_place ? registers_[step.args[0]].source.stride : size.columns,
      .extremes = extremes,
      .earlier_extremes = earlier == 0 ? nullptr : followed,
      .first_index = static_cast<std::uint32_t>(job_.first_index + cursor_.position(axis)),
      .indices = reinterpret_cast<std::uint32_t*>(registers_.body(step.result))};
  (tiling_.reduces_columns() ? step.locate.in_rows : step.locate.in_columns)(search);
  if (tiling_.multipass) std::memcpy(followed, extremes, cursor_.row_values() * step.arg_sizes[1]);
  finish(step, registers_.body(step.result));
}

void Reducer::add_up(const Section& sweep, std::int64_t tiles) {
  const std::int64_t count = cursor_.row_values();
  for (const Step& step : sweep) {
    if (step.action != Action::Reduce) continue;
    std::byte* const result = registers_.body(step.result + totals);
    const std::byte* total = has_one_total(step) ? registers_.body(step.result) : nullptr;
    std::int64_t earlier = has_one_total(step) ? 0 : tiles;
    for (int level = 0; earlier != 0 && level < totals; ++level, earlier /= terms_in_total) {
      if (level + 1 < totals && earlier % terms_in_total == 0) continue;
      const std::byte* const higher = registers_.body(step.result + level);
      if (total != nullptr) combine(step, result, higher, total, count);
      total = total == nullptr ? higher : result;
    }
    if (tiling_.reduces_groups()) {
      const TileSize groups{count / tiling_.group_length, tiling_.group_length};
      std::byte* const each = registers_.body(step.result + totals + 1);
      step.reduce_totals(each, total, groups.rows, groups.columns);
      copy_tile(result, groups.dense(), each, {1, 0}, groups, step.size);
      total = result;
    }
    finish(step, total);
  }
}

void Reducer::find_centres(const Section& centres, std::int64_t terms) {
  for (const Step& step : centres) {
    visit_online(step, [&]<MapOp op, typename T>() {
      const Source so_far = registers_[step.args[0]].source;
      const T scale = op == MapOp::Exp ? 1 : 1 / static_cast<T>(terms);
      constexpr T most = std::numeric_limits<T>::max();
      T* const out = reinterpret_cast<T*>(registers_.body(step.result));
      for (std::int64_t i = 0, count = cursor_.row_values(); i < count; ++i) {
        const T centre = element<T>(so_far, i) * scale;
        out[i] = std::isnan(centre) ? 0 : std::clamp(centre, -most, most);
      }
    });
    finish(step, registers_.body(step.result));
  }
}

void Reducer::absorb(const Section& absorbs, std::int64_t terms, bool is_first) {
  for (const Step& step : absorbs) {
    auto* const moments = reinterpret_cast<Moments*>(registers_.body(step.result));
    visit_online(step, [&]<MapOp op, typename T>() {
      const Source centres = registers_[step.args[0]].source;
      const Source sums = registers_[step.args[1]].source;
      const Source differences = registers_[step.args[step.arity - 1]].source;
      for (std::int64_t i = 0, count = cursor_.row_values(); i < count; ++i) {
        const double centre = element<T>(centres, i);
        Moments own = is_first ? Moments{centre, 0, 0, 0} : moments[i];
        own.move_to<op>(centre);
        own.sum += element<T>(sums, i);
        if constexpr (op != MapOp::Exp) own.differences += element<T>(differences, i);
        own.count += static_cast<double>(terms);
        moments[i] = own;
      }
    });
    registers_[step.result] = in_register(registers_.body(step.result));
  }
}

void Reducer::settle(const Step& step) {
  visit_online(step, [&]<MapOp op, typename T>() {
    const std::byte* const first_part = registers_[step.args[0]].source.data;
    const Source centres = registers_[step.args[1]].source;
    T* const out = reinterpret_cast<T*>(registers_.body(step.result));
    for (std::int64_t i = 0, count = cursor_.row_values(); i < count; ++i) {
      double sum = 0;
      for (std::int64_t part = 0; part < tiling_.parts; ++part) {
        const std::byte* const moments =
            first_part + part * absorb_registers * tiling_.partial_bytes;
        sum += reinterpret_cast<const Moments*>(moments)[i].sum_about<op>(element<T>(centres, i));
      }
      out[i] = static_cast<T>(sum);
    }
  });
  finish(step, registers_.body(step.result));
}

std::byte* Reducer::partial(const Step& step, std::int64_t unit, std::int64_t part) const {
  const int width = step.action == Action::Locate   ? locate_registers
                    : step.action == Action::Absorb ? absorb_registers
                                                    : 1;
  const std::int64_t first = unit * job_.schedule().partial_registers + step.partial;
  return job_.scratch + (first * tiling_.parts + part * width) * tiling_.partial_bytes;
}

void Reducer::save_part(std::int64_t unit, std::int64_t part) {
  const std::int64_t count = cursor_.row_values();
  for (const Step& step : job_.schedule().sections[element_phase]) {
    if (step.level != Level::Row) continue;
    std::byte* const to = partial(step, unit, part);
    std::memcpy(to, registers_[step.result].source.data, count * step.size);
    if (step.action == Action::Locate)
      std::memcpy(to + tiling_.partial_bytes, registers_.body(step.result + 1),
                  count * step.arg_sizes[1]);
  }
  for (const Step& step : job_.schedule().sections[absorb_phase])
    std::memcpy(partial(step, unit, part), registers_.body(step.result), count * sizeof(Moments));
}

void Reducer::merge_parts(std::int64_t unit, std::int64_t slice, std::int64_t slices) {
  const std::int64_t most = round_up(ceil_div(cursor_.row_values(), slices), granule);
  const std::int64_t count = std::min(most, cursor_.row_values() - slice * most);
  for (const Step& step : job_.schedule().sections[element_phase]) {
    if (step.action != Action::Reduce) continue;
    const auto of = [&](std::int64_t part) {
      return partial(step, unit, part) + slice * most * step.size;
    };
    for (std::int64_t part = 1; part < tiling_.parts && count > 0; ++part)
      combine(step, of(0), of(0), of(part), count);
  }
}

/// Each row takes its index from the first part that has its extreme.
void Reducer::restore_indices(const Step& step, std::int64_t unit) {
  const std::int64_t count = cursor_.row_values();
  auto* const indices = reinterpret_cast<std::uint32_t*>(registers_.body(step.result));
  step.locate.in_columns({.tile = partial(step, unit, 0) + tiling_.partial_bytes,
                          .size = {tiling_.parts, count},
                          .stride = static_cast<std::int64_t>(
                              locate_registers * tiling_.partial_bytes / step.arg_sizes[1]),
                          .extremes = registers_.body(step.args[1]),
                          .earlier_extremes = nullptr,
                          .first_index = 0,
                          .indices = indices});
  for (std::int64_t i = 0; i < count; ++i)
    indices[i] = reinterpret_cast<const std::uint32_t*>(partial(step, unit, indices[i]))[i];
}

void Reducer::restore_parts(std::int64_t unit) {
  for (const Step& step : job_.schedule().sections[element_phase]) {
    if (step.level != Level::Row) continue;
    if (step.action == Action::Locate) {
      restore_indices(step, unit);
    } else {
      merge(step, registers_.body(step.result), partial(step, unit, 0), true);
    }
    finish(step, registers_.body(step.result));
  }
  for (const Step& step : job_.schedule().sections[absorb_phase])
    registers_[step.result] = in_register(partial(step, unit, 0));
}

}  // namespace ferrule::detail::cpu
