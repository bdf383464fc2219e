// Gather and scatter, for elements of any size.
#pragma once

#include "ferrule/gpu/ops.h"
#include "ferrule/gpu/parameters.h"
#include "ferrule/gpu/vector.h"
#include "ferrule/gpu/walk.h"

namespace ferrule::shader {

/// The walk's operands are the table, the items and then the indices. Strides are in bytes.
template <int Indices, int Axes>
struct IndexedLaunch {
  int64 piece_bytes;  ///< What a thread moves: a power of two, up to 16.
  uint64 fill;
  int64 has_faults;
  IndexedAxis axes[Indices > 0 ? Indices : 1];
  Walk<int64, 2 + Indices, Axes> points;
};

template <int Indices>
struct IndexBuffers {
  FERRULE_DEVICE const uint8* of[Indices > 0 ? Indices : 1];
};

template <typename T>
FERRULE_FUNCTION T load_as(FERRULE_DEVICE const uint8* address) {
  return *reinterpret_cast<FERRULE_DEVICE const T*>(address);
}

template <typename T>
FERRULE_FUNCTION void copy_as(FERRULE_DEVICE const uint8* source, FERRULE_DEVICE uint8* target) {
  *reinterpret_cast<FERRULE_DEVICE T*>(target) = load_as<T>(source);
}

FERRULE_FUNCTION int64 load_index(FERRULE_DEVICE const uint8* address, IndexType type) {
  if (type == IndexType::Int64) return load_as<int64>(address);
  const uint32 word = load_as<uint32>(address);
  return type == IndexType::Int32 ? int64(int32(word)) : int64(word);
}

struct Overwrite {
  static FERRULE_FUNCTION void move(FERRULE_DEVICE const uint8* source,
                                    FERRULE_DEVICE uint8* target, int64 bytes) {
    switch (bytes) {
      case 1: return copy_as<uint8>(source, target);
      case 2: return copy_as<uint16>(source, target);
      case 4: return copy_as<uint32>(source, target);
      case 8: return copy_as<uint64>(source, target);
      default: return copy_as<Vector<uint32, 4>>(source, target);
    }
  }
};

/// `bytes` is a power of two, up to 16.
FERRULE_FUNCTION void fill_piece(FERRULE_DEVICE uint8* target, uint64 pattern, int64 bytes) {
  for (int64 i = 0; i < bytes; ++i) target[i] = uint8(pattern >> (i % 8 * 8));
}

template <typename Op, typename T>
struct Combine {
  static FERRULE_FUNCTION void move(FERRULE_DEVICE const uint8* source,
                                    FERRULE_DEVICE uint8* target, int64) {
    if constexpr (is_same<Op, op::Add>) {
      add_atomically(reinterpret_cast<FERRULE_DEVICE T*>(target), load_as<T>(source));
    } else {
      update_atomically<Op>(reinterpret_cast<FERRULE_DEVICE T*>(target), load_as<T>(source));
    }
  }
};

template <bool Scatters, typename Mover, int Indices, int Axes>
FERRULE_FUNCTION void copy_indexed(Context context, FERRULE_SHARED NothingShared&,
                                   FERRULE_DEVICE const uint8* source, FERRULE_DEVICE uint8* target,
                                   IndexBuffers<Indices> indices, FERRULE_DEVICE int64* faults,
                                   FERRULE_CONSTANT IndexedLaunch<Indices, Axes>& launch) {
  const int64 point = flat_thread_index<int64>(context);
  if (point >= launch.points.count) return;
  Offsets<int64, 2 + Indices> at = {};
  launch.points.move(at, point);
  int64 in_table = at.of[0];
#pragma unroll
  for (int i = 0; i < Indices; ++i) {
    const IndexedAxis axis = launch.axes[i];
    const int64 given = load_index(indices.of[i] + at.of[2 + i], axis.type);
    int64 index = given < 0 ? given + axis.size : given;
    if (index < 0 || index >= axis.size) {
      if (launch.has_faults != 0) faults[i] = given;
      if (Scatters) return;
      if (launch.fill != 0) return fill_piece(target + at.of[1], launch.fill, launch.piece_bytes);
      index = index < 0 ? 0 : axis.size - 1;
    }
    in_table += index * axis.stride;
  }
  source += Scatters ? at.of[1] : in_table;
  target += Scatters ? in_table : at.of[1];
  Mover::move(source, target, launch.piece_bytes);
}

}  // namespace ferrule::shader
