// Where a GEMM's operands come from, when its threads load them.
//
// Note [Sources]
// A *source* gives the chunks of an operand's lines. `fetch` only starts the loads of one, and
// `finish`, called a step of the main loop later, makes `lanes` elements of what they brought. The
// lanes from `count` on are zeros, and their memory is not touched. `origin` says where the matrix
// starts, as `TilePlace` has it.
#pragma once

#include "ferrule/gpu/matrix_programs.h"

namespace ferrule::shader {

/// If `Aligned`, chunks are whole or empty.
template <typename T, int Lanes, bool Aligned>
struct PlainSource {
  using Element = T;
  using Held = Vector<T, Lanes>;
  enum : int { lanes = Lanes };

  FERRULE_DEVICE const T* data;
  int64 lead;

  FERRULE_FUNCTION Held fetch(int64 origin, int64 line, int64 position, int count) const {
    FERRULE_DEVICE const T* const first = data + origin + line * lead + position;
    Held held = {};
    if constexpr (Aligned) {
      if (count > 0) held = load_vector<Lanes>(first);
    } else {
      held = load_lanes<Lanes>(first, 0, 1, count);
    }
    return held;
  }
  FERRULE_FUNCTION Held finish(Context, Held held, int) const { return held; }
};

/// A prologue. Its origin counts lines.
template <typename Program>
struct ProgramSource {
  using Element = typename Program::Matrix;
  using Held = typename Program::Inputs;
  enum : int { lanes = Program::lanes };

  typename Program::Buffers buffers;
  FERRULE_CONSTANT typename Program::Parameters* parameters;

  FERRULE_FUNCTION Held fetch(int64 origin, int64 line, int64 position, int count) const {
    return Program::load(
        buffers, matrix_place<Program>(*parameters, origin + line, position, count), *parameters);
  }
  FERRULE_FUNCTION Vector<Element, lanes> finish(Context context, Held held, int count) const {
    Vector<Element, lanes> values;
    typename Program::Totals none;
    Program::template run<1>(context, values, held, none, buffers, {{}, count, 1, 0, 0, false},
                             *parameters);
    if (Program::aligned && count > 0) return values;
#pragma unroll
    for (int i = 0; i < lanes; ++i) {
      if (i >= count) values.set(i, Element());
    }
    return values;
  }
};

/// A block of an operand on its way through the registers of `Threads` threads. It is `Side` rows
/// of a or columns of b, by `Depth`. `AlongDepth` says which way its lines run.
template <typename Source, bool AlongDepth, int Side, int Depth, int Threads>
struct BlockLoader {
  enum : int {
    lanes = Source::lanes,
    lines = AlongDepth ? Side : Depth,
    chunks_in_line = (AlongDepth ? Depth : Side) / lanes,
    pace = Threads / chunks_in_line,
    turns = (lines + pace - 1) / pace,
  };

  typename Source::Held held[turns];
  int counts[turns];

  static FERRULE_FUNCTION int line(int thread_number, int turn) {
    return thread_number / chunks_in_line + turn * pace;
  }
  static FERRULE_FUNCTION int position(int thread_number) {
    return thread_number % chunks_in_line * lanes;
  }

  /// The block starts at `first` along its side, and has `size` there. The same for its depth.
  FERRULE_FUNCTION void fetch(Source source, int thread_number, int64 origin, int64 first, int size,
                              int64 first_depth, int depth) {
    const int along = position(thread_number);
    const int left = (AlongDepth ? depth : size) - along;
    // In 64 bits, so that the compiler steps from one address to the next.
    const int64 top = (AlongDepth ? first : first_depth) + line(thread_number, 0);
#pragma unroll
    for (int turn = 0; turn < turns; ++turn) {
      const int own = line(thread_number, turn);
      counts[turn] = own < (AlongDepth ? size : depth) ? smaller<int>(left, lanes) : 0;
      held[turn] = source.fetch(origin, top + turn * pace,
                                (AlongDepth ? first_depth : first) + along, counts[turn]);
    }
  }

  /// `Layout::put` stores a chunk.
  template <typename Layout, typename Element>
  FERRULE_FUNCTION void commit(Context context, Source source, int thread_number,
                               FERRULE_SHARED Element* block) const {
#pragma unroll
    for (int turn = 0; turn < turns; ++turn) {
      const int own = line(thread_number, turn);
      if (lines % pace != 0 && own >= lines) break;
      Layout::put(block, own, position(thread_number),
                  source.finish(context, held[turn], counts[turn]));
    }
  }
};

}  // namespace ferrule::shader
