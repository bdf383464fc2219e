// What the body of a portable custom kernel can use.
#pragma once

#include "ferrule/gpu/ops.h"
#include "ferrule/gpu/vector.h"

namespace ferrule::shader {

/// A number for each axis of an array.
template <typename T>
struct Axes {
  T values[32];

  FERRULE_FUNCTION T operator[](int axis) FERRULE_CONSTANT { return values[axis]; }
};

FERRULE_FUNCTION Index3 position_in_grid(Context context) {
  const Index3 group = context.group_index();
  const Index3 size = context.group_size();
  const Index3 member = context.thread_index();
  return {group.x * size.x + member.x, group.y * size.y + member.y, group.z * size.z + member.z};
}

FERRULE_FUNCTION bool is_beyond(Index3 position, Index3 grid) {
  return position.x >= grid.x || position.y >= grid.y || position.z >= grid.z;
}

}  // namespace ferrule::shader
