// A linear recurrence, position by position, with its state in registers. See Note [Recurrences].
//
// A threadgroup takes a block of rows that share their vectors, and a few lanes of a warp share
// each row. The operands come through its memory in tiles of positions, each of which is fetched
// while the one before it is computed. Positions past the end change nothing.
#pragma once

#include "ferrule/gpu/recurrence_parameters.h"
#include "ferrule/gpu/vector.h"

namespace ferrule::shader {

/// A thread has `Pieces` times 4 columns of `Rows` rows. If `IsAligned`, each piece moves at once.
template <typename Element, int Rule, int Gate, int Lanes, int Pieces, int Rows, int Tile,
          bool IsAligned, bool GoesBack>
struct RecurrenceForm {
  using T = Element;
  using Layout = RecurrenceLayout;
  enum : int {
    is_additive = Rule == Layout::additive,
    is_delta = Rule == Layout::delta,
    is_low_rank = Rule == Layout::low_rank,
    has_head_gate = Gate == Layout::head_gate,
    has_channel_gate = Gate == Layout::channel_gate,
    is_selective = Gate == Layout::selective_gate,
    is_aligned = IsAligned,
    goes_back = GoesBack,
    lanes = Lanes,
    pieces = Pieces,
    columns = 4 * Pieces,
    rows = Rows,
    tile = Tile,
    run = Tile < 4 ? Tile : 4,  ///< Positions that are unrolled.
    /// Within a warp. Neighbours read the same part of a tile, which is quicker, but for one step
    /// they read adjacent parts of the state.
    lane_step = Tile == 1 ? 1 : warp_size / Lanes,
    row_step = Tile == 1 ? Lanes : 1,
    warp_rows = warp_size / Lanes,
    row_pieces = Lanes * Pieces,
    block_rows = Layout::threads / Lanes * Rows,
    // Where a tile has each vector. The gate comes after those of type T.
    q = 0,
    k = 1,
    a = 2,
    b = 3,
    gate = is_low_rank ? 4 : 2,
  };
};

template <typename T>
struct RecurrenceInputs {
  FERRULE_DEVICE const T* q;
  FERRULE_DEVICE const T* k;
  FERRULE_DEVICE const T* v;
  FERRULE_DEVICE const float* decay;
  FERRULE_DEVICE const float* rate;
  FERRULE_DEVICE const float* state;
  FERRULE_DEVICE const T* a;
  FERRULE_DEVICE const T* b;
  FERRULE_DEVICE const T* of_outputs;
};

template <typename Form>
struct RecurrenceTile {
  Vector<float, 4> vectors[Form::gate + Form::has_channel_gate][Form::tile][Form::row_pieces];
  float values[Form::tile][Form::block_rows];
  float rates[Form::tile][Form::block_rows];
  float gates[Form::tile][Form::block_rows];
  float of_outputs[Form::goes_back ? Form::tile : 1][Form::block_rows];
};

FERRULE_FUNCTION int64 offset_in(FERRULE_CONSTANT RecurrenceLayout& layout, int operand, int64 item,
                                 int position, int head) {
  const RecurrenceStrides strides = layout.strides[operand];
  return item * strides.item + position * strides.position + head * strides.head;
}

/// Four columns of a row of `size`, with zeros past its end.
template <bool IsAligned, typename T>
FERRULE_FUNCTION Vector<T, 4> load_piece(FERRULE_DEVICE const T* row, int column, int size) {
  if constexpr (IsAligned) {
    Vector<T, 4> piece = {};
    if (column < size) piece = load_vector<4>(row + column);
    return piece;
  } else {
    return load_lanes<4>(row, column, 1, size - column);
  }
}

/// Where a thread and its threadgroup are. Rows are counted through all the heads.
template <typename Form>
struct RecurrencePlace {
  int64 item;
  int part;
  int first;  ///< The block's first row.
  int end;
  int index;  ///< Of the thread.
  int lane;
  int own;  ///< The thread's first row, within the block.

  FERRULE_FUNCTION RecurrencePlace(Context context, FERRULE_CONSTANT RecurrenceLayout& layout) {
    const int block = context.group_index().x % layout.item_blocks;
    const int sequence = context.group_index().x / layout.item_blocks;
    const int unit = block / layout.unit_blocks;
    item = sequence / layout.parts;
    part = sequence % layout.parts;
    first = unit * layout.unit_rows + block % layout.unit_blocks * Form::block_rows;
    end = (unit + 1) * layout.unit_rows;
    index = context.thread_index().x;
    lane = index / Form::lane_step % Form::lanes;
    own = (index / warp_size * Form::warp_rows + index / Form::row_step % Form::warp_rows) *
          Form::rows;
  }

  FERRULE_FUNCTION int row(int i) const { return first + own + i; }
  FERRULE_FUNCTION int column(int piece) const { return 4 * (lane + piece * Form::lanes); }
};

/// A thread's columns of a row or of a vector.
template <typename Form>
struct Columns {
  float at[Form::columns];

  FERRULE_FUNCTION void set(int piece, Vector<float, 4> values) {
#pragma unroll
    for (int i = 0; i < 4; ++i) at[4 * piece + i] = values.lanes[i];
  }

  FERRULE_FUNCTION void load(FERRULE_DEVICE const float* row, RecurrencePlace<Form> place,
                             int size) {
#pragma unroll
    for (int p = 0; p < Form::pieces; ++p)
      set(p, load_piece<bool(Form::is_aligned)>(row, place.column(p), size));
  }

  template <bool IsAligned = bool(Form::is_aligned)>
  FERRULE_FUNCTION void store(FERRULE_DEVICE float* row, RecurrencePlace<Form> place,
                              int size) const {
#pragma unroll
    for (int p = 0; p < Form::pieces; ++p) {
      const Vector<float, 4> piece = {{at[4 * p], at[4 * p + 1], at[4 * p + 2], at[4 * p + 3]}};
      const int column = place.column(p);
      if constexpr (IsAligned) {
        if (column < size) store_vector(row + column, piece);
      } else {
        store_lanes(row, column, 1, size - column, piece);
      }
    }
  }

  FERRULE_FUNCTION void add(float factor, Columns other) {
#pragma unroll
    for (int i = 0; i < Form::columns; ++i) at[i] = math::fma(factor, other.at[i], at[i]);
  }

  /// The thread's part of the dot product.
  FERRULE_FUNCTION float times(Columns other) const {
    float sums[2] = {at[0] * other.at[0], at[1] * other.at[1]};
#pragma unroll
    for (int i = 2; i < Form::columns; ++i)
      sums[i % 2] = math::fma(at[i], other.at[i], sums[i % 2]);
    return sums[0] + sums[1];
  }
};

template <typename Form>
FERRULE_FUNCTION Columns<Form> vector_in(FERRULE_SHARED RecurrenceTile<Form>& tile, int which,
                                         int t, int lane) {
  Columns<Form> columns;
#pragma unroll
  for (int p = 0; p < Form::pieces; ++p)
    columns.set(p, tile.vectors[which][t][lane + p * Form::lanes]);
  return columns;
}

/// A thread's share of a tile, on its way from the operands to the threadgroup's memory.
template <typename Form>
struct TileShare {
  using T = typename Form::T;
  using Layout = RecurrenceLayout;
  enum : int {
    all_pieces = Form::tile * Form::row_pieces,
    pieces = (all_pieces + Layout::threads - 1) / Layout::threads,
    step = Layout::threads / Form::block_rows,  ///< Between the positions of its numbers.
    numbers = (Form::tile + step - 1) / step,
  };

  Vector<T, 4> vectors[Form::gate][pieces];
  Vector<float, 4> channel_gates[pieces];
  T values[numbers];
  T of_outputs[numbers];
  float rates[numbers];
  float gates[numbers];

  RecurrenceInputs<T> in;  ///< Each leads to what the thread fetches of the first position.
  int index;
  int row_length;  ///< 0 if the row whose numbers it fetches does not exist.

  FERRULE_FUNCTION TileShare(RecurrenceInputs<T> given, FERRULE_CONSTANT Layout& layout,
                             RecurrencePlace<Form> place)
      : in(given), index(place.index) {
    const int block_head = place.first / layout.value_size;
    const int key_head = block_head / layout.heads_of_key;
    const int row = place.first + index % Form::block_rows;
    const int head = row / layout.value_size;
    const int feature = row - head * layout.value_size;
    row_length = row < place.end ? layout.length : 0;
    in.q += offset_in(layout, Layout::q, place.item, 0, key_head);
    in.k += offset_in(layout, Layout::k, place.item, 0, key_head);
    in.a += offset_in(layout, Layout::a, place.item, 0, key_head);
    in.b += offset_in(layout, Layout::b, place.item, 0, key_head);
    in.decay +=
        offset_in(layout, Layout::decay, place.item, 0, Form::has_head_gate ? head : block_head);
    in.rate += offset_in(layout, Layout::rate, place.item, 0, head);
    in.v += offset_in(layout, Layout::v, place.item, 0, head) + feature;
    in.of_outputs += offset_in(layout, Layout::of_outputs, place.item, 0, head) + feature;
  }

  FERRULE_FUNCTION void fetch(FERRULE_CONSTANT Layout& layout, int start) {
    fetch_vectors(layout, start);
#pragma unroll
    for (int j = 0; j < numbers; ++j) {
      const int t = index / Form::block_rows + j * step;
      const uint32 position = start + t;
      values[j] = of_outputs[j] = T();
      rates[j] = 0.0F;
      gates[j] = 1.0F;
      if ((Form::tile < int(step) && t >= Form::tile) || start + t >= row_length) continue;
      values[j] = in.v[position * layout.strides[Layout::v].position];
      rates[j] = in.rate[position * layout.strides[Layout::rate].position];
      if constexpr (Form::has_head_gate != 0)
        gates[j] = in.decay[position * layout.strides[Layout::decay].position];
      if constexpr (Form::goes_back != 0)
        of_outputs[j] = in.of_outputs[position * layout.strides[Layout::of_outputs].position];
    }
  }

  FERRULE_FUNCTION void fetch_vectors(FERRULE_CONSTANT Layout& layout, int start) {
    constexpr bool is_aligned = Form::is_aligned != 0;
#pragma unroll
    for (int j = 0; j < pieces; ++j) {
      const uint32 own = index + j * Layout::threads;
      const uint32 position = start + own / Form::row_pieces;
      const int column = own % Form::row_pieces * 4;
      const int size = own < all_pieces && int(position) < layout.length ? layout.key_size : 0;
#pragma unroll
      for (int i = 0; i < Form::gate; ++i) {
        FERRULE_DEVICE const T* data = i == 0 ? in.q : i == 1 ? in.k : i == 2 ? in.a : in.b;
        const int operand = i < Form::a ? i : i - Form::a + Layout::a;
        vectors[i][j] = load_piece<is_aligned>(data + position * layout.strides[operand].position,
                                               column, size);
      }
      if constexpr (Form::has_channel_gate != 0) {
        channel_gates[j] = repeat<4>(1.0F);
        if (size != 0) {
          channel_gates[j] = load_piece<is_aligned>(
              in.decay + position * layout.strides[Layout::decay].position, column, size);
        }
      }
    }
  }

  /// The whole threadgroup calls it together.
  FERRULE_FUNCTION void put(Context context, FERRULE_SHARED RecurrenceTile<Form>& tile) const {
    context.barrier();
#pragma unroll
    for (int j = 0; j < pieces; ++j) {
      const int own = index + j * Layout::threads;
      const int t = own / Form::row_pieces;
      if (own >= all_pieces) continue;
#pragma unroll
      for (int i = 0; i < Form::gate; ++i) {
        const Vector<T, 4> narrow = vectors[i][j];
        const Vector<float, 4> wide = {
            {narrow.wide(0), narrow.wide(1), narrow.wide(2), narrow.wide(3)}};
        tile.vectors[i][t][own % Form::row_pieces] = wide;
      }
      if constexpr (Form::has_channel_gate != 0)
        tile.vectors[Form::gate][t][own % Form::row_pieces] = channel_gates[j];
    }
#pragma unroll
    for (int j = 0; j < numbers; ++j) {
      const int t = index / Form::block_rows + j * step;
      const int row = index % Form::block_rows;
      if (t >= Form::tile) continue;
      tile.values[t][row] = widen(values[j]);
      tile.rates[t][row] = rates[j];
      if constexpr (Form::has_head_gate != 0) tile.gates[t][row] = gates[j];
      if constexpr (Form::goes_back != 0) tile.of_outputs[t][row] = widen(of_outputs[j]);
    }
    context.barrier();
  }
};

/// A thread's part of the state, or of its cotangent.
template <typename Form>
struct StateRows {
  using Layout = RecurrenceLayout;

  Columns<Form> rows[Form::rows];
  Columns<Form> exponents[Form::rows];  ///< Of a selective gate, to the base 2.

  FERRULE_FUNCTION StateRows(FERRULE_DEVICE const float* first, int operand,
                             FERRULE_DEVICE const float* decay, FERRULE_CONSTANT Layout& layout,
                             RecurrencePlace<Form> place) {
#pragma unroll
    for (int i = 0; i < Form::rows; ++i) {
      const int head = place.row(i) / layout.value_size;
      const int feature = place.row(i) - head * layout.value_size;
      const int size = place.row(i) < place.end ? layout.key_size : 0;
      rows[i].load(first + offset_in(layout, operand, place.item, head, feature), place, size);
      if constexpr (Form::is_selective != 0) {
        exponents[i].load(decay + offset_in(layout, Layout::decay, place.item, 0, head), place,
                          size);
#pragma unroll
        for (int c = 0; c < Form::columns; ++c) exponents[i].at[c] *= 1.442695041F;
      }
    }
  }

  FERRULE_FUNCTION void fill(float value) {
#pragma unroll
    for (int i = 0; i < Form::rows * Form::columns; ++i)
      rows[i / Form::columns].at[i % Form::columns] = value;
  }

  /// From the `index`-th of dense states.
  FERRULE_FUNCTION void load(FERRULE_DEVICE const float* states, int64 index,
                             FERRULE_CONSTANT Layout& layout, RecurrencePlace<Form> place) {
#pragma unroll
    for (int i = 0; i < Form::rows; ++i) {
      rows[i].load(states + (index * layout.rows + place.row(i)) * layout.key_size, place,
                   place.row(i) < place.end ? layout.key_size : 0);
    }
  }

  template <bool IsAligned = bool(Form::is_aligned)>
  FERRULE_FUNCTION void store(FERRULE_DEVICE float* states, int64 index,
                              FERRULE_CONSTANT Layout& layout, RecurrencePlace<Form> place) const {
#pragma unroll
    for (int i = 0; i < Form::rows; ++i) {
      rows[i].template store<IsAligned>(
          states + (index * layout.rows + place.row(i)) * layout.key_size, place,
          place.row(i) < place.end ? layout.key_size : 0);
    }
  }

  FERRULE_FUNCTION void decay(FERRULE_SHARED RecurrenceTile<Form>& tile, int t,
                              RecurrencePlace<Form> place) {
    Columns<Form> gates = {};
    if constexpr (Form::has_channel_gate != 0) gates = vector_in(tile, Form::gate, t, place.lane);
#pragma unroll
    for (int i = 0; i < Form::rows; ++i) {
#pragma unroll
      for (int c = 0; c < Form::columns; ++c) {
        if constexpr (Form::has_head_gate != 0) gates.at[c] = tile.gates[t][place.own + i];
        if constexpr (Form::is_selective != 0)
          gates.at[c] = math::exp2(tile.rates[t][place.own + i] * exponents[i].at[c]);
        rows[i].at[c] *= gates.at[c];
      }
    }
  }

  /// Each row's dot product with the vector. Their shuffles wait together.
  FERRULE_FUNCTION Vector<float, Form::rows> times(Context context, Columns<Form> other) const {
    Vector<float, Form::rows> sums;
#pragma unroll
    for (int i = 0; i < Form::rows; ++i) sums.lanes[i] = rows[i].times(other);
#pragma unroll
    for (int mask = Form::lanes / 2; mask > 0; mask /= 2) {
#pragma unroll
      for (int i = 0; i < Form::rows; ++i)
        sums.lanes[i] += context.shuffle_xor(sums.lanes[i], mask * Form::lane_step);
    }
    return sums;
  }

  /// Takes the rows through one position, and gives what each recalled: S g k, or S a.
  FERRULE_FUNCTION Vector<float, Form::rows> advance(Context context,
                                                     FERRULE_SHARED RecurrenceTile<Form>& tile,
                                                     int t, RecurrencePlace<Form> place) {
    Vector<float, Form::rows> recalled = {};
    const Columns<Form> k = vector_in(tile, Form::k, t, place.lane);
    if constexpr (Form::is_low_rank != 0)
      recalled = times(context, vector_in(tile, Form::a, t, place.lane));
    decay(tile, t, place);
    if constexpr (Form::is_delta != 0) recalled = times(context, k);
#pragma unroll
    for (int i = 0; i < Form::rows; ++i) {
      const float value = tile.values[t][place.own + i];
      const float target = Form::is_delta ? value - recalled.lanes[i] : value;
      rows[i].add(target * tile.rates[t][place.own + i], k);
    }
    if constexpr (Form::is_low_rank != 0) {
      const Columns<Form> b = vector_in(tile, Form::b, t, place.lane);
#pragma unroll
      for (int i = 0; i < Form::rows; ++i) rows[i].add(recalled.lanes[i], b);
    }
    return recalled;
  }
};

/// The parts that a thread has of the outputs of its rows, over a run of positions.
template <typename Form>
struct OutputParts {
  enum : int {
    count = Form::run * Form::rows,
    kept = int(count) > int(Form::lanes) ? count / Form::lanes : 1,
    twins = int(count) < int(Form::lanes) ? Form::lanes / count : 1,
  };

  float parts[count];

  /// Each round of the sum over the lanes hands half of the parts to the other lane.
  FERRULE_FUNCTION void store(Context context, FERRULE_DEVICE typename Form::T* outputs, int start,
                              FERRULE_CONSTANT RecurrenceLayout& layout,
                              RecurrencePlace<Form> place) {
    int first = 0;
#pragma unroll
    for (int mask = Form::lanes / 2; mask > 0; mask /= 2) {
      const int half_count = count * mask / Form::lanes;
      const bool is_upper = (place.lane & mask) != 0;
      if (half_count == 0) parts[0] += context.shuffle_xor(parts[0], mask * Form::lane_step);
#pragma unroll
      for (int i = 0; i < count / 2; ++i) {
        if (i >= half_count) continue;
        const float lower = parts[i];
        const float upper = parts[i + half_count];
        parts[i] = (is_upper ? upper : lower) +
                   context.shuffle_xor(is_upper ? lower : upper, mask * Form::lane_step);
      }
      first += is_upper ? half_count : 0;
    }
#pragma unroll
    for (int i = 0; i < kept; ++i) {
      const int position = start + (first + i) / Form::rows;
      const int row = place.row((first + i) % Form::rows);
      if (place.lane % twins == 0 && position < layout.length && row < place.end) {
        outputs[(place.item * layout.length + position) * layout.rows + row] =
            narrow<typename Form::T>(parts[i]);
      }
    }
  }
};

/// Whether any of the block's rows is not finite in the last state.
template <typename Form>
FERRULE_FUNCTION bool is_spoiled(Context context, FERRULE_SHARED RecurrenceTile<Form>& tile,
                                 StateRows<Form> found, FERRULE_DEVICE const float* last,
                                 FERRULE_CONSTANT RecurrenceLayout& layout,
                                 RecurrencePlace<Form> place) {
  const Columns<Form> zeros = {};
  float sum = 0.0F;
  found.load(last, place.item, layout, place);
#pragma unroll
  for (int i = 0; i < Form::rows; ++i) sum += found.rows[i].times(zeros);
  if (place.index == 0) tile.values[0][0] = 0.0F;
  context.barrier();
  if (sum != 0.0F) tile.values[0][0] = 1.0F;
  context.barrier();
  return tile.values[0][0] != 0.0F;
}

// Note [Parts of a recurrence]
// A small state would leave most of the device idle. Under the additive rule, all that a run of
// positions does is to scale the state and add to it. So a long sequence is cut into parts that run
// side by side, once a first kernel has found those two *summaries* of each.

template <typename Form>
FERRULE_FUNCTION void summarize_part(Context context, FERRULE_SHARED RecurrenceTile<Form>& tile,
                                     RecurrenceInputs<typename Form::T> in,
                                     FERRULE_DEVICE float* summaries,
                                     FERRULE_CONSTANT RecurrenceLayout& layout) {
  const RecurrencePlace<Form> place(context, layout);
  if (place.part + 1 == layout.parts) return;
  StateRows<Form> added(in.state, RecurrenceLayout::state, in.decay, layout, place);
  StateRows<Form> scale = added;
  added.fill(0.0F);
  scale.fill(1.0F);
  TileShare<Form> share(in, layout, place);
  const int begin = place.part * layout.part_length;
  share.fetch(layout, begin);
  for (int start = begin; start < begin + layout.part_length; start += Form::tile) {
    share.put(context, tile);
    share.fetch(layout, start + Form::tile);
#pragma unroll 4
    for (int t = 0; t < Form::tile; ++t) {
      added.advance(context, tile, t, place);
      scale.decay(tile, t, place);
    }
  }
  scale.store(summaries, 2 * (place.item * layout.parts + place.part), layout, place);
  added.store(summaries, 2 * (place.item * layout.parts + place.part) + 1, layout, place);
}

/// Takes the state past the parts before the thread's own.
template <typename Form>
FERRULE_FUNCTION void skip_parts(FERRULE_THREAD StateRows<Form>& state,
                                 FERRULE_DEVICE const float* summaries,
                                 FERRULE_CONSTANT RecurrenceLayout& layout,
                                 RecurrencePlace<Form> place) {
  for (int part = 0; part < place.part; ++part) {
    StateRows<Form> scale = state;
    StateRows<Form> added = state;
    scale.load(summaries, 2 * (place.item * layout.parts + part), layout, place);
    added.load(summaries, 2 * (place.item * layout.parts + part) + 1, layout, place);
#pragma unroll
    for (int i = 0; i < Form::rows; ++i) {
#pragma unroll
      for (int c = 0; c < Form::columns; ++c)
        state.rows[i].at[c] =
            math::fma(state.rows[i].at[c], scale.rows[i].at[c], added.rows[i].at[c]);
    }
  }
}

template <typename Form>
FERRULE_FUNCTION void run_recurrence(Context context, FERRULE_SHARED RecurrenceTile<Form>& tile,
                                     RecurrenceInputs<typename Form::T> in,
                                     FERRULE_DEVICE const float* summaries,
                                     FERRULE_DEVICE typename Form::T* outputs,
                                     FERRULE_DEVICE float* last,
                                     FERRULE_CONSTANT RecurrenceLayout& layout) {
  const RecurrencePlace<Form> place(context, layout);
  constexpr bool is_step = Form::tile == 1;
  StateRows<Form> state(in.state, RecurrenceLayout::state, in.decay, layout, place);
  if (!is_step && layout.only_repairs && !is_spoiled(context, tile, state, last, layout, place))
    return;
  if (!is_step && Form::is_additive) skip_parts(state, summaries, layout, place);
  const int begin = is_step ? 0 : place.part * layout.part_length;
  const int end = is_step ? 1 : smaller(begin + layout.part_length, int(layout.length));
  TileShare<Form> share(in, layout, place);
  share.fetch(layout, begin);
  for (int start = begin; start < end; start += Form::tile) {
    share.put(context, tile);
    if (!is_step) share.fetch(layout, start + Form::tile);
#pragma unroll 1
    for (int first = 0; first < Form::tile && start + first < end; first += Form::run) {
      OutputParts<Form> found;
#pragma unroll
      for (int t = 0; t < Form::run; ++t) {
        state.advance(context, tile, first + t, place);
        const Columns<Form> q = vector_in(tile, Form::q, first + t, place.lane);
#pragma unroll
        for (int i = 0; i < Form::rows; ++i)
          found.parts[t * Form::rows + i] = state.rows[i].times(q);
      }
      if (layout.has_outputs) found.store(context, outputs, start + first, layout, place);
    }
  }
  if (layout.has_state && end == layout.length) state.store(last, place.item, layout, place);
}

}  // namespace ferrule::shader
