// Fused programs that end in a Scatter.
//
// Atomic updates of one address take turns, so those that collide are combined first. A small table
// is *privatized*: each threadgroup accumulates in copies of its own, and adds them to the table at
// its end. And a warp *aggregates* the updates of an element that many of its threads have picked.
#pragma once

#include "ferrule/gpu/fused.h"

namespace ferrule::shader {

/// Takes the place of an op for a Scatter that does not combine.
struct Overwrite {};

/// `Space` is a pointer into a buffer or into the threadgroup's memory.
template <typename Op, typename Space, typename T>
FERRULE_FUNCTION void update(Space address, T value) {
  if constexpr (is_same<Op, Overwrite>) {
    *address = value;
  } else if constexpr (is_same<Op, op::Add>) {
    add_atomically(address, value);
  } else {
    update_atomically<Op>(address, value);
  }
}

/// The address is aligned as the vector is.
template <typename Op, typename T, int Lanes>
FERRULE_FUNCTION void update_vector(FERRULE_DEVICE T* address, Vector<T, Lanes> values) {
  if constexpr (is_same<Op, Overwrite>) {
    store_vector(address, values);
#if __CUDA_ARCH__ >= 900
  } else if constexpr (is_same<Op, op::Add> && is_same<T, float> && Lanes == 4) {
    asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(address),
                 "f"(values.lanes[0]), "f"(values.lanes[1]), "f"(values.lanes[2]),
                 "f"(values.lanes[3]));
#endif
  } else {
#pragma unroll
    for (int i = 0; i < Lanes; ++i) update<Op>(address + i, values.lanes[i]);
  }
}

/// The first `count` of `values` go to the elements from `offset` on, a lane stride apart.
template <typename Offset, typename T, int Lanes>
struct Update {
  Offset offset;
  int count;
  Vector<T, Lanes> values;
};

/// Leaves the total of a crowd's updates to its first thread. Crowds are looked for only among
/// threads that share an element with one nearby. The whole warp calls it together.
template <typename Op, typename Offset, typename T, int Lanes>
FERRULE_FUNCTION void aggregate(Context context, FERRULE_THREAD Update<Offset, T, Lanes>& own) {
  constexpr int nearby = 4;
  constexpr int smallest_crowd = 3;
  const Offset neighbours = context.shuffle_xor(own.offset, nearby);
  uint32 suspects = context.ballot(own.count > 0 && own.offset == neighbours);
#pragma unroll 1
  while (suspects != 0) {
    const int leader = math::count_bits(~suspects & (suspects - 1));
    const Offset offset = context.broadcast(own.offset, leader);
    const int count = context.broadcast(own.count, leader);
    const bool joins = own.offset == offset && own.count == count;
    const uint32 crowd = context.ballot(joins);
    if (math::count_bits(crowd) < smallest_crowd * Lanes) return;
    suspects &= ~crowd;
    Vector<T, Lanes> total = repeat<Lanes>(Op::template identity<T>());
    if (joins) total = own.values;
#pragma unroll 1
    for (int mask = 1; mask < warp_size; mask *= 2)
      total = map<Op, T, Lanes>(total, context.shuffle_xor(total, mask));
    if (joins) own.values = total;
    if (joins && int(context.thread_index().x % warp_size) != leader) own.count = 0;
  }
}

template <typename Op, typename T>
struct DirectTable {
  FERRULE_DEVICE T* data;

  FERRULE_FUNCTION bool aggregates() const { return true; }

  template <typename Offset, int Lanes>
  FERRULE_FUNCTION void apply(Update<Offset, T, Lanes> own, Offset stride, bool is_vector) const {
    if constexpr (Lanes > 1) {
      if (is_vector && own.count > 0) return update_vector<Op>(data + own.offset, own.values);
    }
#pragma unroll
    for (int i = 0; i < Lanes; ++i) {
      if (i < own.count) update<Op>(data + (own.offset + i * stride), own.values.get(i));
    }
  }
};

template <typename T>
struct PrivateMemory {
  T elements[private_table_bytes / sizeof(T)];
};

/// An element's `copies` lie side by side, and neighbouring threads use different ones.
template <typename Op, typename T>
struct PrivateTable {
  FERRULE_SHARED T* elements;
  int copies;
  int member;

  FERRULE_FUNCTION bool aggregates() const { return copies < 8; }

  template <typename Offset, int Lanes>
  FERRULE_FUNCTION void apply(Update<Offset, T, Lanes> own, Offset stride, bool) const {
#pragma unroll
    for (int turn = 0; turn < Lanes; ++turn) {
      // The rows of a warp start in the same bank, so each takes its lanes in another order.
      const int lane = (turn + member / (warp_size / Lanes)) % Lanes;
      T value = own.values.lanes[0];
#pragma unroll
      for (int i = 1; i < Lanes; ++i) {
        if (i == lane) value = own.values.lanes[i];
      }
      if (lane < own.count)
        update<Op>(elements + int(own.offset + lane * stride) * copies + (member & (copies - 1)),
                   value);
    }
  }
};

template <typename Op, typename Table, typename Offset, typename T, int Lanes>
FERRULE_FUNCTION void deliver(Context context, Table table, Update<Offset, T, Lanes> own,
                              Offset stride, bool is_vector) {
  if constexpr (!is_same<Op, Overwrite>) {
    if (table.aggregates()) aggregate<Op>(context, own);
  }
  table.apply(own, stride, is_vector);
}

/// The whole warp calls it together.
template <typename Op, Access How, typename Table, typename T, int Lanes, typename Offset,
          int Count, typename Place, typename Parameters>
FERRULE_FUNCTION void scatter(Context context, Table table, Vector<T, Lanes> values,
                              Picks<Offset, Count> picks, int slot, Place place,
                              FERRULE_CONSTANT Parameters& parameters) {
  if constexpr (Count == 1 && How != Access::Folded) {
    const Update<Offset, T, Lanes> own = {place.offsets.of[slot] + picks.offsets[0],
                                          picks.outside[0] ? 0 : place.lanes, values};
    deliver<Op>(context, table, own, parameters.lane_strides[slot],
                How == Access::Adjacent && place.whole);
  } else {
#pragma unroll
    for (int i = 0; i < Lanes; ++i) {
      const Update<Offset, T, 1> own = {
          offset_of<How>(slot, i, place, parameters) + picks.offsets[i % Count],
          i < place.lanes && !picks.outside[i % Count], repeat<1>(values.get(i))};
      deliver<Op>(context, table, own, Offset(0), false);
    }
  }
}

/// The threadgroups take `unroll` chunks for each thread in turn, until none is left.
template <typename Program, typename Op, Access How, typename Table>
FERRULE_FUNCTION void scatter_chunks(Context context, Table table,
                                     typename Program::Buffers buffers,
                                     FERRULE_CONSTANT typename Program::Parameters& parameters) {
  using Offset = typename Program::Offset;
  const Offset stride = context.group_size().x;
  const Offset span = stride * Program::unroll;
  const Offset end = parameters.inner.count;
#pragma unroll 1
  for (Offset begin = Offset(context.group_index().x) * span; begin < end;
       begin += Offset(context.grid_size().x) * span) {
    const Offset first = begin + context.thread_index().x;
    typename Program::Chunk chunks[Program::unroll] = {};
    typename Program::Row row;
    sweep<Program, 0, Program::unroll>(chunks, row, buffers, {}, first, stride, end, parameters);
#pragma unroll
    for (int i = 0; i < Program::unroll; ++i) {
      const auto place = place_of<Program>({}, first + i * stride, end, parameters);
      scatter<Op, How>(context, table, Program::result(chunks[i], parameters),
                       Program::pick(chunks[i], buffers, place, parameters), Program::scattered,
                       place, parameters);
    }
  }
}

template <typename Program, typename Op, Access How, typename T>
FERRULE_FUNCTION void scatter_directly(Context context, FERRULE_SHARED NothingShared&,
                                       typename Program::Buffers buffers, FERRULE_DEVICE T* table,
                                       FERRULE_CONSTANT typename Program::Parameters& parameters) {
  scatter_chunks<Program, Op, How>(context, DirectTable<Op, T>{table}, buffers, parameters);
}

/// The table reaches over `split.span` elements, and a threadgroup has `split.parts` copies of it.
template <typename Program, typename Op, Access How, typename T>
FERRULE_FUNCTION void scatter_privately(Context context, FERRULE_SHARED PrivateMemory<T>& memory,
                                        typename Program::Buffers buffers, FERRULE_DEVICE T* table,
                                        FERRULE_CONSTANT typename Program::Parameters& parameters) {
  const int reach = int(parameters.split.span);
  const int copies = parameters.split.parts;
  const int member = context.thread_index().x;
  const int members = context.group_size().x;
  const T identity = Op::template identity<T>();
#pragma unroll 1
  for (int i = member; i < reach * copies; i += members) memory.elements[i] = identity;
  context.barrier();
  scatter_chunks<Program, Op, How>(context, PrivateTable<Op, T>{memory.elements, copies, member},
                                   buffers, parameters);
  context.barrier();
#pragma unroll 1
  for (int i = member; i < reach; i += members) {
    T total = identity;
#pragma unroll 1
    for (int copy = 0; copy < copies; ++copy)
      total = Op::apply(total, T(memory.elements[i * copies + ((copy + i) & (copies - 1))]));
    // What lies in a gap of the table is never touched.
    if (bit_cast<Word<T>>(total) != bit_cast<Word<T>>(identity)) update<Op>(table + i, total);
  }
}

}  // namespace ferrule::shader
