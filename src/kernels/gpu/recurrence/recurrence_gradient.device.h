// The gradient of a linear recurrence, in three kernels. See Note [Recurrences].
//
// The first goes forward along the rows, and keeps the state before each interval of positions. The
// second goes back, and keeps the cotangent after each. They also keep the sums along the rows, as
// *terms*. Given those, no element of the state depends on another. So in the third a thread takes
// one column through one interval, row after row, and has the sums down that column to itself.
#pragma once

#include "ferrule/gpu/recurrence.h"

namespace ferrule::shader {

/// Where a row's terms are for an interval, which is counted through the whole batch.
FERRULE_FUNCTION int64 terms_at(FERRULE_CONSTANT RecurrenceLayout& layout, int64 interval, int row,
                                int term) {
  return ((interval * layout.rows + row) * RecurrenceLayout::terms + term) *
         RecurrenceLayout::interval;
}

template <typename Form>
FERRULE_FUNCTION void keep_states(Context context, FERRULE_SHARED RecurrenceTile<Form>& tile,
                                  RecurrenceInputs<typename Form::T> in,
                                  FERRULE_DEVICE float* states, FERRULE_DEVICE float* terms,
                                  FERRULE_CONSTANT RecurrenceLayout& layout) {
  using Layout = RecurrenceLayout;
  const RecurrencePlace<Form> place(context, layout);
  StateRows<Form> state(in.state, Layout::state, in.decay, layout, place);
  TileShare<Form> share(in, layout, place);
  share.fetch(layout, 0);
  for (int start = 0; start < layout.intervals * Layout::interval; start += Form::tile) {
    const int64 interval = place.item * layout.intervals + start / Layout::interval;
    if (start % Layout::interval == 0) state.store(states, interval, layout, place);
    share.put(context, tile);
    share.fetch(layout, start + Form::tile);
#pragma unroll 1
    for (int first = 0; first < Form::tile; first += 4) {
      Vector<float, 4> recalled[Form::rows];
#pragma unroll
      for (int t = 0; t < 4; ++t) {
        const Vector<float, Form::rows> found = state.advance(context, tile, first + t, place);
#pragma unroll
        for (int i = 0; i < Form::rows; ++i) recalled[i].lanes[t] = found.lanes[i];
      }
#pragma unroll
      for (int i = 0; i < Form::rows; ++i) {
        if (place.lane != 0 || place.row(i) >= place.end) continue;
        store_vector(terms + terms_at(layout, interval, place.row(i), Layout::recalled) +
                         (start + first) % Layout::interval,
                     recalled[i]);
      }
    }
  }
}

/// What the way back finds for one row over four positions.
struct RowCotangents {
  Vector<float, 4> recalled;
  Vector<float, 4> of_update;
  Vector<float, 4> of_recalled;
};

/// Stores the row's other terms, and its gradients of v and the rate. `first` is within the tile.
template <typename Form>
FERRULE_FUNCTION void store_row_terms(FERRULE_SHARED RecurrenceTile<Form>& tile, int first, int row,
                                      RowCotangents found, FERRULE_DEVICE float* terms,
                                      FERRULE_DEVICE float* by_row, int positions,
                                      FERRULE_CONSTANT RecurrenceLayout& layout) {
  using Layout = RecurrenceLayout;
  Vector<float, 4> updates;
  Vector<float, 4> of_outputs;
#pragma unroll
  for (int t = 0; t < 4; ++t) {
    const float rate = tile.rates[first + t][row];
    const float value = tile.values[first + t][row];
    const float target = Form::is_delta ? value - found.recalled.lanes[t] : value;
    updates.lanes[t] = target * rate;
    of_outputs.lanes[t] = tile.of_outputs[first + t][row];
    if (t >= positions) continue;
    const int64 at = int64(t) * layout.rows;
    by_row[layout.gradient_offsets[Layout::v] + at] = found.of_update.lanes[t] * rate;
    by_row[layout.gradient_offsets[Layout::rate] + at] = found.of_update.lanes[t] * target;
  }
  store_vector(terms + Layout::update * Layout::interval, updates);
  store_vector(terms + Layout::of_output * Layout::interval, of_outputs);
  store_vector(terms + Layout::of_recalled * Layout::interval, found.of_recalled);
}

/// Takes the cotangent back through position `first + t` of the tile.
template <typename Form>
FERRULE_FUNCTION void step_back(Context context, FERRULE_SHARED RecurrenceTile<Form>& tile,
                                int first, int t, RecurrencePlace<Form> place,
                                FERRULE_THREAD StateRows<Form>& of,
                                FERRULE_THREAD RowCotangents* found) {
  const Columns<Form> q = vector_in(tile, Form::q, first + t, place.lane);
  const Columns<Form> k = vector_in(tile, Form::k, first + t, place.lane);
#pragma unroll
  for (int i = 0; i < Form::rows; ++i) of.rows[i].add(tile.of_outputs[first + t][place.own + i], q);
  const Vector<float, Form::rows> of_update = of.times(context, k);
  Vector<float, Form::rows> of_recalled = {};
  if constexpr (Form::is_low_rank != 0)
    of_recalled = of.times(context, vector_in(tile, Form::b, first + t, place.lane));
#pragma unroll
  for (int i = 0; i < Form::rows; ++i) {
    if constexpr (Form::is_delta != 0) {
      of_recalled.lanes[i] = -of_update.lanes[i] * tile.rates[first + t][place.own + i];
      of.rows[i].add(of_recalled.lanes[i], k);
    }
    found[i].of_update.lanes[t] = of_update.lanes[i];
    found[i].of_recalled.lanes[t] = of_recalled.lanes[i];
  }
  of.decay(tile, first + t, place);
  if constexpr (Form::is_low_rank != 0) {
    const Columns<Form> a = vector_in(tile, Form::a, first + t, place.lane);
#pragma unroll
    for (int i = 0; i < Form::rows; ++i) of.rows[i].add(of_recalled.lanes[i], a);
  }
}

template <typename Form>
FERRULE_FUNCTION void keep_cotangents(Context context, FERRULE_SHARED RecurrenceTile<Form>& tile,
                                      RecurrenceInputs<typename Form::T> in,
                                      FERRULE_DEVICE const float* of_state,
                                      FERRULE_DEVICE float* cotangents, FERRULE_DEVICE float* terms,
                                      FERRULE_DEVICE float* gradient,
                                      FERRULE_CONSTANT RecurrenceLayout& layout) {
  using Layout = RecurrenceLayout;
  const RecurrencePlace<Form> place(context, layout);
  gradient += place.item * layout.gradient_size;
  StateRows<Form> of(of_state, Layout::of_state, in.decay, layout, place);
  TileShare<Form> share(in, layout, place);
  const int last = layout.intervals * Layout::interval - Form::tile;
  share.fetch(layout, last);
  for (int start = last; start >= 0; start -= Form::tile) {
    const int64 interval = place.item * layout.intervals + start / Layout::interval;
    if ((start + Form::tile) % Layout::interval == 0) of.store(cotangents, interval, layout, place);
    share.put(context, tile);
    if (start > 0) share.fetch(layout, start - Form::tile);
#pragma unroll 1
    for (int first = Form::tile - 4; first >= 0; first -= 4) {
      const int position = start + first;
      RowCotangents found[Form::rows] = {};
      FERRULE_DEVICE float* own[Form::rows];
#pragma unroll
      for (int i = 0; i < Form::rows; ++i) {
        own[i] = terms + terms_at(layout, interval, place.row(i), Layout::recalled) +
                 position % Layout::interval;
        if (Form::is_delta && place.row(i) < place.end) found[i].recalled = load_vector<4>(own[i]);
      }
#pragma unroll
      for (int t = 3; t >= 0; --t) step_back(context, tile, first, t, place, of, &found[0]);
#pragma unroll
      for (int i = 0; i < Form::rows; ++i) {
        if (place.lane != 0 || place.row(i) >= place.end) continue;
        store_row_terms(tile, first, place.own + i, found[i], own[i],
                        gradient + int64(position) * layout.rows + place.row(i),
                        layout.length - position, layout);
      }
    }
  }
  of.template store<false>(gradient + layout.gradient_offsets[Layout::state], 0, layout, place);
}

/// A number for each position of an interval.
struct Interval {
  float at[RecurrenceLayout::interval];
};

FERRULE_FUNCTION Interval load_terms(FERRULE_DEVICE const float* terms, int term) {
  Interval found;
#pragma unroll
  for (int t = 0; t < RecurrenceLayout::interval; t += 4) {
    const Vector<float, 4> piece = load_vector<4>(terms + term * RecurrenceLayout::interval + t);
#pragma unroll
    for (int i = 0; i < 4; ++i) found.at[t + i] = piece.lanes[i];
  }
  return found;
}

template <typename T>
FERRULE_FUNCTION Interval load_interval(FERRULE_DEVICE const T* first, int64 step, int positions,
                                        float otherwise) {
  Interval found;
#pragma unroll
  for (int t = 0; t < RecurrenceLayout::interval; ++t) {
    found.at[t] = otherwise;
    if (t < positions) found.at[t] = widen(T(first[t * step]));
  }
  return found;
}

FERRULE_FUNCTION void store_interval(FERRULE_DEVICE float* first, int64 step, int positions,
                                     Interval values) {
#pragma unroll
  for (int t = 0; t < RecurrenceLayout::interval; ++t) {
    if (t < positions) first[t * step] = values.at[t];
  }
}

/// A column's operands over an interval, or their gradients.
struct ColumnOperands {
  Interval q;
  Interval k;
  Interval gate;
  Interval a;
  Interval b;
};

/// What a rule has no use for is never loaded.
struct RowTerms {
  Interval recalled;
  Interval update;
  Interval of_output;
  Interval of_recalled;

  FERRULE_FUNCTION void load(FERRULE_DEVICE const float* terms) {
    update = load_terms(terms, RecurrenceLayout::update);
    of_output = load_terms(terms, RecurrenceLayout::of_output);
    recalled = load_terms(terms, RecurrenceLayout::recalled);
    of_recalled = load_terms(terms, RecurrenceLayout::of_recalled);
  }
};

/// Adds what one element of the state gives, from its value before the interval and its cotangent
/// after it.
template <int Rule>
FERRULE_FUNCTION void add_element(FERRULE_THREAD const ColumnOperands& in,
                                  FERRULE_THREAD ColumnOperands& sums, float state, float of,
                                  FERRULE_THREAD const RowTerms& row) {
  using Layout = RecurrenceLayout;
  Interval before;
#pragma unroll
  for (int t = 0; t < Layout::interval; ++t) {
    before.at[t] = state;
    state = math::fma(state, in.gate.at[t], row.update.at[t] * in.k.at[t]);
    if constexpr (Rule == Layout::low_rank)
      state = math::fma(row.recalled.at[t], in.b.at[t], state);
    sums.q.at[t] = math::fma(state, row.of_output.at[t], sums.q.at[t]);
  }
#pragma unroll
  for (int t = Layout::interval - 1; t >= 0; --t) {
    of = math::fma(row.of_output.at[t], in.q.at[t], of);
    sums.k.at[t] = math::fma(of, row.update.at[t], sums.k.at[t]);
    if constexpr (Rule == Layout::delta) {
      sums.k.at[t] = math::fma(before.at[t] * in.gate.at[t], row.of_recalled.at[t], sums.k.at[t]);
      of = math::fma(row.of_recalled.at[t], in.k.at[t], of);
    }
    sums.gate.at[t] = math::fma(of, before.at[t], sums.gate.at[t]);
    if constexpr (Rule == Layout::low_rank) {
      sums.a.at[t] = math::fma(before.at[t], row.of_recalled.at[t], sums.a.at[t]);
      sums.b.at[t] = math::fma(of, row.recalled.at[t], sums.b.at[t]);
      of = math::fma(of, in.gate.at[t], row.of_recalled.at[t] * in.a.at[t]);
    } else {
      of *= in.gate.at[t];
    }
  }
}

/// The sums over `count` rows, of which the pointers lead to the first. Few warps fit on a unit, so
/// each asks for its elements a group of rows ahead, and for its terms a row ahead.
template <int Rule>
FERRULE_FUNCTION ColumnOperands add_rows(FERRULE_THREAD const ColumnOperands& in,
                                         FERRULE_DEVICE const float* states,
                                         FERRULE_DEVICE const float* cotangents,
                                         FERRULE_DEVICE const float* terms, int64 step, int count) {
  constexpr int group = 4;
  constexpr int64 terms_step = RecurrenceLayout::terms * RecurrenceLayout::interval;
  constexpr int ahead =
      Rule == RecurrenceLayout::low_rank ? 0 : 1;  // It has no registers to spare.
  ColumnOperands sums = {};
  RowTerms rows[2];
  rows[0].load(terms);
  Vector<float, group> next_states = load_lanes<group>(states, int64(0), step, count);
  Vector<float, group> next_cotangents = load_lanes<group>(cotangents, int64(0), step, count);
#pragma unroll 1
  for (int first = 0; first < count; first += group) {
    const Vector<float, group> state = next_states;
    const Vector<float, group> of = next_cotangents;
    const int next = first + group;
    next_states = load_lanes<group>(states, next * step, step, count - next);
    next_cotangents = load_lanes<group>(cotangents, next * step, step, count - next);
#pragma unroll
    for (int i = 0; i < group; ++i) {
      rows[(i + ahead) % 2].load(terms + smaller(first + i + ahead, count - 1) * terms_step);
      if (first + i < count) add_element<Rule>(in, sums, state.lanes[i], of.lanes[i], rows[i % 2]);
    }
  }
  return sums;
}

template <int Rule, int Gate, typename T>
FERRULE_FUNCTION void sum_down_columns(Context context, FERRULE_SHARED NothingShared&,
                                       RecurrenceInputs<T> in, FERRULE_DEVICE const float* states,
                                       FERRULE_DEVICE const float* cotangents,
                                       FERRULE_DEVICE const float* terms,
                                       FERRULE_DEVICE float* gradient,
                                       FERRULE_CONSTANT RecurrenceLayout& layout) {
  using Layout = RecurrenceLayout;
  const int64 point = int64(context.group_index().x) * Layout::threads + context.thread_index().x;
  const int64 step = int64(layout.heads) * layout.key_size;
  const int64 interval = point / step;
  const int64 item = interval / layout.intervals;
  if (item >= layout.batch) return;
  const int head = int(point % step / layout.key_size);
  const int column = int(point % layout.key_size);
  const int start = int(interval % layout.intervals) * Layout::interval;
  const int positions = layout.length - start;

  ColumnOperands own = {};
#pragma unroll
  for (int i = 0; i < (Rule == Layout::low_rank ? 4 : 2); ++i) {
    const int operand = i < 2 ? i : i - 2 + Layout::a;
    FERRULE_DEVICE const T* data = i == 0 ? in.q : i == 1 ? in.k : i == 2 ? in.a : in.b;
    (i == 0   ? own.q
     : i == 1 ? own.k
     : i == 2 ? own.a
              : own.b) =
        load_interval(
            data + offset_in(layout, operand, item, start, head / layout.heads_of_key) + column,
            layout.strides[operand].position, positions, 0.0F);
  }
  own.gate = load_interval(in.decay + offset_in(layout, Layout::decay, item, start, head) +
                               (Gate == Layout::channel_gate ? column : 0),
                           layout.strides[Layout::decay].position, positions, 1.0F);

  const int row = head * layout.value_size;
  const int64 at = (interval * layout.rows + row) * layout.key_size + column;
  const ColumnOperands sums =
      add_rows<Rule>(own, states + at, cotangents + at, terms + terms_at(layout, interval, row, 0),
                     layout.key_size, layout.value_size);
  gradient += item * layout.gradient_size + start * step + point % step;
  store_interval(gradient + layout.gradient_offsets[Layout::q], step, positions, sums.q);
  store_interval(gradient + layout.gradient_offsets[Layout::k], step, positions, sums.k);
  store_interval(gradient + layout.gradient_offsets[Layout::decay], step, positions, sums.gate);
  if constexpr (Rule == Layout::low_rank) {
    store_interval(gradient + layout.gradient_offsets[Layout::a], step, positions, sums.a);
    store_interval(gradient + layout.gradient_offsets[Layout::b], step, positions, sums.b);
  }
}

}  // namespace ferrule::shader
