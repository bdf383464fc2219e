// How a FlashAttention finishes a tile of scores, and which tiles it visits.
#pragma once

#include "ferrule/gpu/flash_tiles.h"

namespace ferrule::shader {

constexpr float log2_e = 1.44269504F;

FERRULE_FUNCTION float not_a_number() { return __uint_as_float(0x7fffffff); }

/// How a threadgroup's four warps share its own rows, which are queries or keys. `FeatureWarps`
/// of them have the same `Strips`, and each sums a share of their features. The rows of the other
/// side come past in tiles of `Tile`.
template <int KeyFeatures, int ValueFeatures, int Strips, int FeatureWarps, int Tile, bool Packs>
struct FlashTiling {
  static constexpr int key_features = KeyFeatures;
  static constexpr int value_features = ValueFeatures;
  static constexpr int strips = Strips;
  static constexpr int feature_warps = FeatureWarps;
  static constexpr int tile = Tile;
  static constexpr bool packs = Packs;  ///< The heads of one key head take turns along the rows.
  static constexpr int rows = 64 * Strips / FeatureWarps;

  static FERRULE_FUNCTION int first_row() {
    return threadIdx.x / warp_size / FeatureWarps * 16 * Strips;
  }
  /// A thread has two rows of each strip.
  static FERRULE_FUNCTION int row(int own) { return first_row() + 8 * own + flash_lane() / 4; }
  static FERRULE_FUNCTION int share() { return threadIdx.x / warp_size % FeatureWarps; }
};

/// Some rows of one item's queries.
struct QueryRows {
  int item;
  int first_head;
  int heads;  ///< That take turns along them.
  int first;
  int count;  ///< From the first to the item's last.

  FERRULE_FUNCTION int query(int row) const { return (first + row) / heads; }
  FERRULE_FUNCTION int head(int row) const { return first_head + (first + row) % heads; }
  FERRULE_FUNCTION int last_query(int rows) const { return query(min(rows, count) - 1); }
};

template <int Value>
struct Known {
  static constexpr int value = Value;
};

/// Calls `visit(Known<step>)` for each.
template <typename Form, int Step = 0, typename Visit>
FERRULE_FUNCTION void for_each_step(const Visit& visit) {
  if constexpr (step_kind(Form::steps, Step) != StepKind::None) {
    visit(Known<Step>{});
    for_each_step<Form, Step + 1>(visit);
  }
}

/// A tile of the score array of each step from `Step` on that has one.
template <typename Form, int Queries, int Keys, int Step = 0,
          StepKind Kind = step_kind(Form::steps, Step)>
struct ArrayTiles {
  using Tile = FlashTile<ArrayElement<Form, Kind>, Queries, Keys>;

  typename Choice<has_array(Kind), Tile, NothingShared>::Type own;
  ArrayTiles<Form, Queries, Keys, Step + 1> later;
};
template <typename Form, int Queries, int Keys, int Step>
struct ArrayTiles<Form, Queries, Keys, Step, StepKind::None> {};

template <int Step, typename Tiles>
FERRULE_FUNCTION auto& tile_of(Tiles& tiles) {
  if constexpr (Step == 0) {
    return tiles.own;
  } else {
    return tile_of<Step - 1>(tiles.later);
  }
}

/// Brings in the tiles of the arrays that have a bit in `active`.
template <typename Form, int Queries, int Keys>
FERRULE_FUNCTION void stage_arrays(ArrayTiles<Form, Queries, Keys>& tiles,
                                   const AttentionInputs<Form>& inputs,
                                   const AttentionParameters& sizes, QueryRows rows, int first_key,
                                   uint32 active) {
  for_each_step<Form>([&](auto step) {
    constexpr StepKind kind = step_kind(Form::steps, step.value);
    if constexpr (has_array(kind)) {
      constexpr int index = arrays_before(Form::steps, step.value);
      if ((active >> index & 1) == 0) return;
      using Element = ArrayElement<Form, kind>;
      const ScoreArrayParameters& array = sizes.arrays[index];
      auto& tile = tile_of<step.value>(tiles);
      const Element* const start = reinterpret_cast<const Element*>(inputs.arrays[index]) +
                                   offset_of(array, rows.item, rows.first_head) +
                                   first_key * array.strides[3];
      const auto row = [&](int i) {
        return start + (rows.head(i) - rows.first_head) * array.strides[1] +
               rows.query(i) * array.strides[2];
      };
      const int keys = sizes.keys - first_key;
      // A bias for each head comes from memory, which takes longer than a tile does.
      if (array.staging <= Staging::Pieces && threadIdx.x < min(Queries, rows.count) &&
          2 * Keys < keys)
        asm volatile(
            "prefetch.global.L2 [%0];" ::"l"(row(threadIdx.x) + 2 * Keys * array.strides[3]));
      if (array.staging == Staging::Pieces) return tile.fetch_pieces(row, rows.count, keys);
      if (array.staging == Staging::Elements)
        return tile.fetch_elements(row, rows.count, keys, array.strides[3]);
      const int before = array.staging == Staging::Row ? 0 : Queries - 1;
      for (int key = int(threadIdx.x) - before; key < Keys; key += flash_threads) {
        const bool exists = key > -rows.count && key < keys;
        (&tile.at[0][0])[before + key] = exists ? row(0)[key * array.strides[3]] : Element{};
      }
    }
  });
}

/// Takes a warp's scores through the steps, and multiplies `slopes` by the derivatives of those
/// from `FirstSlope` on. With `ByKey`, its rows are keys.
template <typename Tiling, bool ByKey, int FirstSlope, typename Form, int Queries, int Keys,
          int Strips, int Blocks>
FERRULE_FUNCTION void take_steps(float (&scores)[Strips][Blocks][4],
                                 float (&slopes)[Strips][Blocks][4],
                                 ArrayTiles<Form, Queries, Keys>& tiles,
                                 const AttentionParameters& sizes, uint32 active) {
#pragma unroll
  for (int i = 0; i < Strips * Blocks * 4; ++i)
    scores[i / 4 / Blocks][i / 4 % Blocks][i % 4] *= sizes.scale;
  for_each_step<Form>([&](auto step) {
    constexpr StepKind kind = step_kind(Form::steps, step.value);
    constexpr int index = has_array(kind) ? arrays_before(Form::steps, step.value) : 0;
    if (has_array(kind) && (active >> index & 1) == 0) return;
#pragma unroll
    for (int i = 0; i < Strips * Blocks * 4; ++i) {
      const int s = i / 4 / Blocks;
      const int b = i / 4 % Blocks;
      float operand = 0;
      if constexpr (has_array(kind)) {
        const auto& tile = tile_of<step.value>(tiles);
        const Staging staging = sizes.arrays[index].staging;
        const int pitch = staging == Staging::Row         ? 0
                          : staging == Staging::Diagonals ? -1
                                                          : tile.pitch;
        const auto* origin = &tile.at[0][0] + (staging == Staging::Diagonals ? Queries - 1 : 0);
        const int row = Tiling::row(2 * s + i % 4 / 2);
        const int column = 8 * b + flash_lane() % 4 * 2 + i % 2;
        operand = widen(origin[ByKey ? column * pitch + row : row * pitch + column]);
      }
      float unwanted = 0;
      take_step<kind, Form::is_literal>(scores[s][b][i % 4],
                                        step.value >= FirstSlope ? slopes[s][b][i % 4] : unwanted,
                                        operand, sizes.values[step.value]);
    }
  });
}

/// The positions of the other side that a row's position reaches.
template <bool ByKey>
struct Reach {
  const AttentionParameters& sizes;

  FERRULE_FUNCTION int first(int own) const {
    const int shift = sizes.keys - sizes.queries;
    return max(ByKey ? own - shift - sizes.ahead : own + shift - sizes.behind, 0);
  }
  FERRULE_FUNCTION int end(int own) const {
    const int shift = sizes.keys - sizes.queries;
    return ByKey ? min(own - shift + sizes.behind + 1, sizes.queries)
                 : min(own + shift + sizes.ahead + 1, sizes.keys);
  }

  /// Hides what is out of reach in the tile from `start` on. `position(row)` is that of an own row.
  template <typename Tiling, typename Position, int Strips, int Blocks>
  FERRULE_FUNCTION void hide(float (&scores)[Strips][Blocks][4], float (&slopes)[Strips][Blocks][4],
                             const Position& position, int start) const {
    if (first(position(Tiling::first_row() + 16 * Strips - 1)) <= start &&
        end(position(Tiling::first_row())) >= start + 8 * Blocks)
      return;
#pragma unroll
    for (int r = 0; r < 2 * Strips; ++r) {
      const int own = position(Tiling::row(r));
      const int low = first(own) - start - flash_lane() % 4 * 2;
      const int high = end(own) - start - flash_lane() % 4 * 2;
#pragma unroll
      for (int i = 0; i < 2 * Blocks; ++i) {
        const int column = i / 2 * 8 + i % 2;
        if (column >= low && column < high) continue;
        scores[r / 2][i / 2][r % 2 * 2 + i % 2] = lowest<float>();
        slopes[r / 2][i / 2][r % 2 * 2 + i % 2] = 0;
      }
    }
  }
};

// A survey leaves `survey_parts` parts of each of its bounds, and then the extremes of each cell.
// See Note [Skipping blocks].

struct Extremes {
  float lowest;
  float highest;  ///< NaN if any is.
};

FERRULE_FUNCTION float warp_maximum(Context context, float value) {
#pragma unroll
  for (int mask = 1; mask < warp_size; mask *= 2)
    value = math::maximum_or_nan(value, context.shuffle_xor(value, mask));
  return value;
}

/// What a survey says of a tile.
struct Verdict {
  float ceiling;
  uint32 active;  ///< A bit for each score array that may change a score.
};

template <typename Form>
struct Survey {
  const AttentionParameters& sizes;
  const Extremes* cells = nullptr;
  float largest_product = not_a_number();
  bool may_skip = false;
  float lowest_peak = 0;  ///< Of any row, for the gradients.

  FERRULE_FUNCTION Survey(Context context, const float* found, const AttentionParameters& all,
                          const SurveyParameters& survey)
      : sizes(all) {
    if (Form::arrays == 0 || !survey.has_cells) return;
    const auto bound = [&](Bound which) {
      const auto parts = load_vector<4>(found + which * survey_parts + 4 * flash_lane());
      return warp_maximum(
          context, math::maximum_or_nan(math::maximum_or_nan(parts.lanes[0], parts.lanes[1]),
                                        math::maximum_or_nan(parts.lanes[2], parts.lanes[3])));
    };
    cells = reinterpret_cast<const Extremes*>(found + bound_count * survey_parts);
    if (survey.finds[bound_of_q])
      largest_product = bound(bound_of_q) * bound(bound_of_k) * fabsf(sizes.scale) * sizes.key_size;
    may_skip = !Form::is_literal || bound(bound_of_v) >= 0;
    if (survey.finds[bound_of_peaks]) lowest_peak = -bound(bound_of_peaks);
  }

  /// The tile's last query and last key exist.
  FERRULE_FUNCTION Verdict of_tile(int item, int head, int first_query, int last_query,
                                   int first_key, int last_key) const {
    if (cells == nullptr) return {not_a_number(), ~0U};
    Verdict verdict = {largest_product, 0};
    float& ceiling = verdict.ceiling;
    for_each_step<Form>([&](auto step) {
      constexpr StepKind kind = step_kind(Form::steps, step.value);
      const float value = sizes.values[step.value];
      if constexpr (kind == StepKind::Scale) {
        ceiling = value > 0 ? ceiling * value : not_a_number();
      } else if constexpr (kind == StepKind::Tanh) {
        ceiling = ceiling < highest<float>() ? 1.0F : not_a_number();
      } else {
        constexpr int index = arrays_before(Form::steps, step.value);
        const ScoreArrayParameters& array = sizes.arrays[index];
        Extremes all = {highest<float>(), lowest<float>()};
#pragma unroll 1
        for (int i = first_query / survey_cell; i <= last_query / survey_cell; ++i) {
          const Extremes* row =
              cells + array.first_cell + offset_of(array.cell_strides, item % array.items, head, i);
#pragma unroll 1
          for (int j = first_key / survey_cell; j <= last_key / survey_cell; ++j)
            all = {fminf(all.lowest, row[j].lowest),
                   math::maximum_or_nan(all.highest, row[j].highest)};
        }
        const float neutral = kind == StepKind::Mask ? 1 : 0;
        if (all.lowest != neutral || all.highest != neutral) verdict.active |= 1U << index;
        if constexpr (kind != StepKind::Mask) {
          const bool hides = !Form::is_literal && all.highest == lowest<float>();
          ceiling = hides ? all.highest : ceiling + all.highest;
        } else if (all.highest == 0 || (all.lowest == 0 && value > ceiling)) {
          ceiling = value;
        }
      }
    });
    if (!may_skip) ceiling = not_a_number();
    return verdict;
  }
};

/// Goes through the numbers from `first` on, `step` apart and before `end`. Each lane judges one of
/// the next 32. All warps go the same way.
template <bool Judges>
struct TileWalk {
  int first;
  int end;
  int step;
  uint32 wanted = 0;
  uint32 own_active = 0;
  uint32 active = ~0U;  ///< Of the last one that it gave.

  /// -1 after the last. `judge(tile, active)` says whether to visit one.
  template <typename Judge>
  FERRULE_FUNCTION int next(Context context, const Judge& judge) {
    if constexpr (!Judges) {
      first += step;
      return first - step < end ? first - step : -1;
    } else {
      for (; wanted == 0; first += warp_size * step) {
        if (first >= end) return -1;
        const int own = first + flash_lane() * step;
        wanted = context.ballot(own < end && judge(own, own_active));
      }
      const int lane = __ffs(wanted) - 1;
      wanted &= wanted - 1;
      active = __shfl_sync(0xffffffff, own_active, lane);
      return first + (lane - warp_size) * step;
    }
  }
};

/// A threadgroup's share of the work, in a grid whose x is over blocks of rows and heads.
struct FlashPlace {
  int item;
  int head;  ///< The first, if it has several.
  int block;

  /// The heads of a section take each block together, so that their keys stay in the cache. Those
  /// that share a key head are neighbours, and then the items, which may share a bias.
  FERRULE_FUNCTION FlashPlace(const AttentionParameters& sizes, int section, int heads_at_once,
                              bool is_backwards) {
    const int turns = sizes.sharing / heads_at_once;
    const int all = sizes.batch * sizes.heads / heads_at_once;
    const int blocks = gridDim.x / all;
    const int first = blockIdx.x / (section * blocks) * section;
    const int rest = blockIdx.x - first * blocks;
    const int count = min(section, all - first);
    const int own = first + rest % count;
    item = own / turns % sizes.batch;
    head = own / turns / sizes.batch * sizes.sharing + own % turns * heads_at_once;
    block = is_backwards ? blocks - 1 - rest / count : rest / count;
  }
};

}  // namespace ferrule::shader
