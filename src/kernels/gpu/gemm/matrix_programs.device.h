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
//   piece                         An aligned chunk is made of vectors of so many lanes. Those of a
//                                 team take turns along the row.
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
  int step;   ///< Columns from a lane to the next, within a piece.
  int gap;    ///< And from a piece to the next.
  /// Added to the offsets of Row stores, where they are the partial results of a tile.
  int64 part;
  bool is_leader;  ///< Whether this thread makes those stores.
};

template <typename Program>
FERRULE_FUNCTION typename Program::Place matrix_place(FERRULE_CONSTANT
                                                      typename Program::Parameters& parameters,
                                                      int64 row, int64 column, int count,
                                                      int step = 1, int gap = 0) {
  typename Program::Place place = {{}, count, step, gap, 0, false};
  parameters.rows.move(place.offsets, row);
#pragma unroll
  for (int slot = 0; slot < Program::operands; ++slot)
    place.offsets.of[slot] += column * parameters.column_strides[slot];
  return place;
}

/// How an operand lies along a row. Whole is adjacent, in an aligned program.
enum class Run { Same, Adjacent, Whole, Strided };

/// Copies `Count` lanes, an even number of them unless it is all.
template <int Count, typename T, int ToLanes, int FromLanes>
FERRULE_FUNCTION void copy_lanes(FERRULE_THREAD Vector<T, ToLanes>& to, int at,
                                 Vector<T, FromLanes> from, int first) {
#pragma unroll
  for (int i = 0; i < Count; ++i) {
    if constexpr (is_half<T>) {
      to.pairs[(at + i) / 2] = from.pairs[(first + i) / 2];
    } else {
      to.lanes[at + i] = from.lanes[first + i];
    }
  }
}

template <Run How, int Lanes, int Piece, typename T, typename Place>
FERRULE_FUNCTION Vector<T, Lanes> read_chunk(FERRULE_DEVICE const T* data, int slot, Place place,
                                             int64 stride) {
  data += place.offsets.of[slot];
  Vector<T, Lanes> values = {};
  if constexpr (How == Run::Same) {
    if (place.count > 0) values = repeat<Lanes>(T(*data));
  } else {
#pragma unroll
    for (int i = 0; i < Lanes; i += Piece) {
      Vector<T, Piece> piece = {};
      const int first = i / Piece * place.gap;
      if constexpr (How == Run::Whole) {
        if (i < place.count) piece = load_vector<Piece>(data + first);
      } else if constexpr (How == Run::Adjacent) {
        piece = load_lanes<Piece>(data, first, place.step, place.count - i);
      } else {
        piece = load_lanes<Piece>(data, first * stride, place.step * stride, place.count - i);
      }
      copy_lanes<Piece>(values, i, piece, 0);
    }
  }
  return values;
}

template <Run How, int Piece, int Lanes, typename T, typename Place>
FERRULE_FUNCTION void write_chunk(FERRULE_DEVICE T* data, int slot, Place place, int64 stride,
                                  Vector<T, Lanes> values) {
  data += place.offsets.of[slot];
#pragma unroll
  for (int i = 0; i < Lanes; i += Piece) {
    Vector<T, Piece> piece;
    copy_lanes<Piece>(piece, 0, values, i);
    const int first = i / Piece * place.gap;
    if constexpr (How == Run::Whole) {
      if (i < place.count) store_vector(data + first, piece);
    } else if constexpr (How == Run::Adjacent) {
      store_lanes(data, first, place.step, place.count - i, piece);
    } else {
      store_lanes(data, first * stride, place.step * stride, place.count - i, piece);
    }
  }
}

template <typename T, int Lanes, int Piece, typename Place>
FERRULE_FUNCTION Vector<T, Lanes> index_chunk(uint64 first, Place place, int64 stride) {
  Vector<T, Lanes> values;
#pragma unroll
  for (int i = 0; i < Lanes; ++i)
    values.lanes[i] = T(first + (i / Piece * place.gap + i % Piece * place.step) * stride);
  return values;
}

/// The bits of `a / b`. CUDA's division tests each lane's range and branches, so that lanes cannot
/// overlap, and an epilogue has too few warps to hide that. This has one test for all.
template <typename T, int Lanes>
FERRULE_FUNCTION Vector<T, Lanes> quotients(Vector<T, Lanes> a, Vector<T, Lanes> b) {
#ifdef __CUDA_ARCH__
  Vector<float, Lanes> result;
  float least = 1;
  float most = 1;
#pragma unroll
  for (int i = 0; i < Lanes; ++i) {
    const float x = a.wide(i);
    const float y = b.wide(i);
    least = fminf(least, fminf(fabsf(x), fabsf(y)));
    most = fmaxf(most, fmaxf(fabsf(x), fabsf(y)));
    float inverse;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(y));
    inverse = fmaf(inverse, fmaf(-y, inverse, 1), inverse);
    result.lanes[i] = fmaf(fmaf(-y, x * inverse, x), inverse, x * inverse);
  }
  if (least >= 0x1p-60F && most <= 0x1p60F) return narrow<T>(result);
#endif
  return map<op::Divide, T, Lanes>(a, b);
}

/// The bits of `op::Sigmoid`.
template <typename T, int Lanes>
FERRULE_FUNCTION Vector<T, Lanes> sigmoids(Vector<T, Lanes> x) {
  Vector<float, Lanes> above;
  Vector<float, Lanes> below;
#pragma unroll
  for (int i = 0; i < Lanes; ++i) {
    const float small = math::exp(-math::fabs(x.wide(i)));
    above.lanes[i] = x.wide(i) < 0 ? small : 1.0F;
    below.lanes[i] = 1 + small;
  }
  return narrow<T>(quotients(above, below));
}

/// Over a team of `Width` threads. The whole warp calls it together. `count` is a multiple of
/// `Whole`.
template <typename Op, int Width, int Whole, typename T, int Lanes>
FERRULE_FUNCTION Vector<T, Lanes> reduce_row(Context context, Vector<T, Lanes> values, int count) {
  Wide<T> total = Op::template identity<Wide<T>>();
#pragma unroll
  for (int first = 0; first < Lanes; first += Whole) {
    Wide<T> own = values.wide(first);
#pragma unroll
    for (int i = 1; i < Whole; ++i) own = Op::apply(own, values.wide(first + i));
    total = first >= count ? total : first == 0 ? own : Op::apply(total, own);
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
template <typename Op, int Width, int Piece, typename T, int Lanes, typename Place>
FERRULE_FUNCTION void store_columns(Context context, FERRULE_DEVICE T* data, int slot, Place place,
                                    Vector<T, Lanes> totals) {
#pragma unroll
  for (int mask = Width; mask < warp_size; mask *= 2) {
#pragma unroll
    for (int i = 0; i < Lanes; ++i)
      totals.lanes[i] = Op::apply(totals.lanes[i], context.shuffle_xor(totals.lanes[i], mask));
  }
  if (place.is_leader) write_chunk<Run::Adjacent, Piece>(data + place.part, slot, place, 1, totals);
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
    const auto place = matrix_place<Program>(*parameters, row, column, 1);
    Vector<T, 1> product = repeat<1>(narrow<T>(sum));
    typename Program::Totals none;
    Program::template run<1>(context, product, Program::load(buffers, place, *parameters), none,
                             buffers, place, *parameters);
  }
};

}  // namespace ferrule::shader
