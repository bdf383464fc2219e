// What the code of an epilogue or a prologue is made of.
//
// Note [Matrix programs]
// A thread runs the program on a *chunk*: `lanes` elements of one row. Every value has that many
// lanes, a Row value too. The threads that share a row of a tile are a *team*, within one warp. The
// host (matrix_source.h) generates a struct with these members.
//   Parameters, Buffers, Place    The launch, and where a chunk is.
//   Matrix                        The type of the matrix's elements.
//   Inputs, load(...)             What a chunk reads from memory.
//   run(...)                      The rest. An epilogue is given `matrix`, and a prologue sets it.
//   Totals, begin(...), end(...)  Reductions down the columns, over all the rows that a warp takes.
//   prefetch(...)                 Asks for a row's inputs to be brought into the cache.
//   aligned                       Whether chunks are whole, and move as vectors.
//   unroll                        How many chunks a thread should have in flight.
#pragma once

#include "ferrule/gpu/maps.h"
#include "ferrule/gpu/walk.h"

namespace ferrule::shader {

/// After the program's scalars come each Index operand's first index, and a spare one.
template <int Operands, int Scalars, int Axes>
struct MatrixParameters {
  uint64 scalars[Scalars];
  int64 column_strides[Operands];
  Walk<int64, Operands, Axes> rows;
};

template <int Operands>
struct MatrixPlace {
  Offsets<int64, Operands> offsets;
  int count;  ///< Of the lanes that are inside the matrix.
  int step;   ///< Columns from a lane to the next.
  /// Added to the offsets of Row stores, where they are the partial results of a tile.
  int64 part;
  bool is_leader;  ///< Whether this thread makes those stores.
};

template <typename Program>
FERRULE_FUNCTION typename Program::Place matrix_place(FERRULE_CONSTANT
                                                      typename Program::Parameters& parameters,
                                                      int64 row, int64 column, int count,
                                                      int step) {
  typename Program::Place place = {{}, count, step, 0, false};
  parameters.rows.move(place.offsets, row);
#pragma unroll
  for (int slot = 0; slot < Program::operands; ++slot)
    place.offsets.of[slot] += column * parameters.column_strides[slot];
  return place;
}

/// How an operand lies along a row. Whole is adjacent, in an aligned program.
enum class Run { Same, Adjacent, Whole, Strided };

template <Run How, int Lanes, typename T, typename Place>
FERRULE_FUNCTION Vector<T, Lanes> read_chunk(FERRULE_DEVICE const T* data, int slot, Place place,
                                             int64 stride) {
  data += place.offsets.of[slot];
  if constexpr (How == Run::Adjacent) {
    return load_lanes<Lanes>(data, 0, place.step, place.count);
  } else if constexpr (How == Run::Strided) {
    return load_lanes<Lanes>(data, int64(0), place.step * stride, place.count);
  } else {
    Vector<T, Lanes> values = {};
    if constexpr (How == Run::Same) {
      if (place.count > 0) values = repeat<Lanes>(T(*data));
    } else {
      if (place.count > 0) values = load_vector<Lanes>(data);
    }
    return values;
  }
}

template <Run How, int Lanes, typename T, typename Place>
FERRULE_FUNCTION void write_chunk(FERRULE_DEVICE T* data, int slot, Place place, int64 stride,
                                  Vector<T, Lanes> values) {
  data += place.offsets.of[slot];
  if constexpr (How == Run::Whole) {
    if (place.count > 0) store_vector(data, values);
  } else if constexpr (How == Run::Adjacent) {
    store_lanes(data, 0, place.step, place.count, values);
  } else {
    store_lanes(data, int64(0), place.step * stride, place.count, values);
  }
}

template <typename T, int Lanes, typename Place>
FERRULE_FUNCTION Vector<T, Lanes> index_chunk(uint64 first, int slot, Place place, int64 stride) {
  Vector<T, Lanes> values;
#pragma unroll
  for (int i = 0; i < Lanes; ++i)
    values.lanes[i] = T(first + place.offsets.of[slot] + i * place.step * stride);
  return values;
}

/// Over a team of `Width` threads. The whole warp calls it together.
template <typename Op, int Width, typename T, int Lanes>
FERRULE_FUNCTION Vector<T, Lanes> reduce_row(Context context, Vector<T, Lanes> values, int count) {
  Wide<T> total = Op::template identity<Wide<T>>();
#pragma unroll
  for (int i = 0; i < Lanes; ++i) {
    if (i < count) total = i == 0 ? values.wide(0) : Op::apply(total, values.wide(i));
  }
#pragma unroll
  for (int mask = 1; mask < Width; mask *= 2)
    total = Op::apply(total, context.shuffle_xor(total, mask));
  return repeat<Lanes>(narrow<T>(total));
}

template <typename Op, typename T, int Lanes>
FERRULE_FUNCTION void add_to_columns(FERRULE_THREAD Vector<T, Lanes>& totals,
                                     Vector<T, Lanes> values, int count) {
#pragma unroll
  for (int i = 0; i < Lanes; ++i) {
    if (i < count) totals.lanes[i] = Op::apply(totals.lanes[i], values.lanes[i]);
  }
}

/// Over the teams of a warp, and stored by the first.
template <typename Op, int Width, typename T, int Lanes, typename Place>
FERRULE_FUNCTION void store_columns(Context context, FERRULE_DEVICE T* data, int slot, Place place,
                                    Vector<T, Lanes> totals) {
#pragma unroll
  for (int mask = Width; mask < warp_size; mask *= 2) {
#pragma unroll
    for (int i = 0; i < Lanes; ++i)
      totals.lanes[i] = Op::apply(totals.lanes[i], context.shuffle_xor(totals.lanes[i], mask));
  }
  store_lanes(data + place.offsets.of[slot] + place.part, 0, place.step,
              place.is_leader ? place.count : 0, totals);
}

/// With no array in memory, for a lane that is not a constant.
template <typename T, int Lanes>
FERRULE_FUNCTION T lane_of(Vector<T, Lanes> values, int lane) {
  T value = values.lanes[0];
#pragma unroll
  for (int i = 1; i < Lanes; ++i) value = lane == i ? values.lanes[i] : value;
  return value;
}

// Where a kernel that makes single elements of a product puts them. Rows are of the whole batch.

template <typename T>
struct DenseResult {
  FERRULE_DEVICE T* out;
  int64 columns;

  FERRULE_FUNCTION void put(Context, int64 row, int64 column, Wide<T> sum) const {
    out[row * columns + column] = narrow<T>(sum);
  }
};

/// For a program of one lane, with no reductions.
template <typename Program>
struct ProgramResult {
  using T = typename Program::Matrix;

  typename Program::Buffers buffers;
  FERRULE_CONSTANT typename Program::Parameters* parameters;

  FERRULE_FUNCTION void put(Context context, int64 row, int64 column, Wide<T> sum) const {
    const auto place = matrix_place<Program>(*parameters, row, column, 1, 1);
    Vector<T, 1> product = repeat<1>(narrow<T>(sum));
    typename Program::Totals none;
    Program::template run<1>(context, product, Program::load(buffers, place, *parameters), none,
                             buffers, place, *parameters);
  }
};

}  // namespace ferrule::shader
