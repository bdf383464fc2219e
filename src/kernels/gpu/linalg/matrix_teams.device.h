// Gives each problem of a batch a thread, a warp or a threadgroup. See Note [Matrix teams].
#pragma once

#include "ferrule/gpu/determinants.h"
#include "ferrule/gpu/orthogonal.h"
#include "ferrule/gpu/walk.h"

namespace ferrule::shader {

template <typename T, int Warps, int Words>
struct MatrixMemory {
  T slots[warp_size];
  T work[Warps][Words];
};

/// With more threads than a warp it is the whole threadgroup, and may work in a buffer.
template <typename T, int Height, int Size, bool InBuffer = false>
struct MatrixTeam {
  using Number = T;
  enum : int { height = Height, width = Size / Height, size = Size };

  Context context;
  FERRULE_SHARED T* slots;

  FERRULE_FUNCTION int rank() const { return context.thread_index().x % Size; }
  FERRULE_FUNCTION int down() const { return context.thread_index().x % Height; }
  FERRULE_FUNCTION int across() const { return rank() / Height; }
  FERRULE_FUNCTION void sync() const {
    if (InBuffer) return context.buffer_barrier();
    if (Size > warp_size) return context.barrier();
    context.warp_barrier();
  }
  template <typename Value>
  FERRULE_FUNCTION Value partner(Value value, int mask) const {
    return context.shuffle_xor(value, mask);
  }
  FERRULE_FUNCTION T largest(T value) const {
    for (int mask = 1; mask < warp_size; mask *= 2) value = larger(value, partner(value, mask));
    if (Size > warp_size) {
      if (rank() % warp_size == 0) slots[rank() / warp_size] = value;
      context.barrier();
      for (int warp = 0; warp < Size / warp_size; ++warp) value = larger<T>(value, slots[warp]);
      if (InBuffer) context.barrier();
    }
    sync();
    return value;
  }
};

/// The arguments of a launch.
template <typename T>
struct Problems {
  FERRULE_DEVICE const T* a;
  FERRULE_DEVICE const T* b;
  FERRULE_DEVICE T* out;
  FERRULE_DEVICE int64* fault;
  MatrixBatch batch;

  template <typename Routine, typename Team, typename Numbers, typename Integers>
  FERRULE_FUNCTION void run(Team team, int64 index, Numbers numbers, Integers integers) const {
    const Problem<T, Numbers, Integers> problem = {
        batch.rows,
        batch.columns,
        batch.sides,
        {a + index * batch.a.batch, batch.a.row, batch.a.column},
        {b + index * batch.b.batch, batch.b.row, batch.b.column},
        out + index * batch.result_size,
        numbers,
        integers};
    const Fault found = Routine::run(team, problem);
    if (found != Fault::None && team.rank() == 0) *fault = int64(found);
  }
};

/// Sizes that the compiler knows let it keep a matrix in registers.
template <typename Routine, int Rows, int Columns, int Sides, int Numbers, int Integers, typename T>
FERRULE_FUNCTION void run_by_threads(Context context, Problems<T> problems) {
  const int64 index = flat_thread_index<int64>(context);
  if (index >= problems.batch.count) return;
  problems.batch.rows = Rows;
  problems.batch.columns = Columns;
  problems.batch.sides = Sides;
  T numbers[Numbers];
  int integers[Integers];
  problems.template run<Routine>(SoloTeam<T>(), index, &numbers[0], &integers[0]);
}

/// The integers follow so many numbers.
template <typename Routine, int Height, int Size, typename T, int Teams, int Words>
FERRULE_FUNCTION void run_in_shared(Context context,
                                    FERRULE_SHARED MatrixMemory<T, Teams, Words>& memory,
                                    Problems<T> problems, int64 numbers) {
  const int own = context.thread_index().x / Size;
  const int64 index = int64(context.group_index().x) * Teams + own;
  if (index >= problems.batch.count) return;
  FERRULE_SHARED T* work = memory.work[own];
  problems.template run<Routine>(MatrixTeam<T, Height, Size>{context, memory.slots}, index, work,
                                 reinterpret_cast<FERRULE_SHARED int*>(work + numbers));
}

/// Each threadgroup has `words` of `work`, and takes problems in turn.
template <typename Routine, int Height, int Size, typename T>
FERRULE_FUNCTION void run_in_buffer(Context context, FERRULE_SHARED MatrixMemory<T, 1, 1>& memory,
                                    Problems<T> problems, int64 numbers, FERRULE_DEVICE T* work,
                                    int64 words) {
  const MatrixTeam<T, Height, Size, true> team = {context, memory.slots};
  work += context.group_index().x * words;
  for (int64 index = context.group_index().x; index < problems.batch.count;
       index += context.grid_size().x) {
    problems.template run<Routine>(team, index, work,
                                   reinterpret_cast<FERRULE_DEVICE int*>(work + numbers));
    team.sync();
  }
}

}  // namespace ferrule::shader
