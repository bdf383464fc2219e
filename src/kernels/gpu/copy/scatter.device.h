// Fused programs that end in a Scatter.
//
// Atomic updates of one address take turns, so those that collide are combined first. A small table
// is *privatized*: each threadgroup accumulates in copies of its own, and adds them to the table at
// its end. Of a large one it *caches* the lines that it meets first, which those that are picked
// most are likely to be. And a warp *aggregates* the updates of an element that many of its threads
// have picked.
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

/// The rows of a warp start in the same bank, so each takes its lanes in another order.
template <typename T, int Lanes>
struct Turn {
  int lane;
  T value;

  FERRULE_FUNCTION Turn(Vector<T, Lanes> values, int turn, int member)
      : lane((turn + member / (warp_size / Lanes)) % Lanes), value(values.lanes[0]) {
#pragma unroll
    for (int i = 1; i < Lanes; ++i) {
      if (i == lane) value = values.lanes[i];
    }
  }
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
    for (int i = 0; i < Lanes; ++i) {
      const Turn<T, Lanes> turn(own.values, i, member);
      const int element = int(own.offset + turn.lane * stride);
      if (turn.lane < own.count)
        update<Op>(elements + element * copies + (member & (copies - 1)), turn.value);
    }
  }
};

/// Direct-mapped. A line that has been given its place keeps it.
template <typename T>
struct CacheMemory {
  enum : int { place_bits = 10, places = 1 << place_bits, line_size = 4, vacant = -1 };

  T elements[places * line_size];
  int lines[places];
};

template <typename Op, typename T>
struct CachedTable {
  using Memory = CacheMemory<T>;

  struct Claim {
    static FERRULE_FUNCTION int apply(int holder, int line) {
      return holder == Memory::vacant ? line : holder;
    }
  };

  FERRULE_DEVICE T* data;
  FERRULE_SHARED Memory& memory;
  int member;

  FERRULE_FUNCTION bool aggregates() const { return true; }

  /// Where that element is in the cache, or -1. Runs of 8 lines stay together.
  FERRULE_FUNCTION int find(int offset) const {
    const int line = offset / Memory::line_size;
    const int place =
        int(uint32(line / 8) * 0x9e3779b1U >> (35 - Memory::place_bits)) * 8 + line % 8;
    update_atomically<Claim>(memory.lines + place, line);
    return memory.lines[place] == line ? place * Memory::line_size + offset % Memory::line_size
                                       : -1;
  }

  template <int Lanes>
  FERRULE_FUNCTION void apply(Update<int, T, Lanes> own, int stride, bool is_vector) const {
    if constexpr (Lanes > 1) {
      if (is_vector && own.count > 0) {
        const int first = find(own.offset);
        if (first < 0) return update_vector<Op>(data + own.offset, own.values);
        own.offset = first;
        return PrivateTable<Op, T>{memory.elements, 1, member}.apply(own, 1, true);
      }
    }
#pragma unroll
    for (int i = 0; i < Lanes; ++i) {
      if (i >= own.count) return;
      const int element = find(own.offset + i * stride);
      if (element < 0) {
        update<Op>(data + (own.offset + i * stride), own.values.lanes[i]);
      } else {
        update<Op>(memory.elements + element, own.values.lanes[i]);
      }
    }
  }
};

/// What lies in a gap of the table is never touched.
template <typename Op, typename T>
FERRULE_FUNCTION void flush(FERRULE_DEVICE T* address, T total) {
  if (bit_cast<Word<T>>(total) != bit_cast<Word<T>>(Op::template identity<T>()))
    update<Op>(address, total);
}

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
    flush<Op>(table + i, total);
  }
}

/// Offsets are narrow, and not negative.
template <typename Program, typename Op, Access How, typename T>
FERRULE_FUNCTION void scatter_through_cache(Context context, FERRULE_SHARED CacheMemory<T>& memory,
                                            typename Program::Buffers buffers,
                                            FERRULE_DEVICE T* table,
                                            FERRULE_CONSTANT
                                            typename Program::Parameters& parameters) {
  using Memory = CacheMemory<T>;
  const int member = context.thread_index().x;
  const int members = context.group_size().x;
#pragma unroll 1
  for (int i = member; i < Memory::places * Memory::line_size; i += members) {
    memory.elements[i] = Op::template identity<T>();
    if (i < Memory::places) memory.lines[i] = Memory::vacant;
  }
  context.barrier();
  scatter_chunks<Program, Op, How>(context, CachedTable<Op, T>{table, memory, member}, buffers,
                                   parameters);
  context.barrier();
#pragma unroll 1
  for (int i = member; i < Memory::places * Memory::line_size; i += members) {
    const int line = memory.lines[i / Memory::line_size];
    flush<Op>(table + (line * Memory::line_size + i % Memory::line_size), T(memory.elements[i]));
  }
}

}  // namespace ferrule::shader
