// Where the threads of a user's Metal kernel are. The library and every device compile this.
//
// A launch has one axis of threadgroups and one of threads, as the devices' other axes are shorter
// than such kernels need. Each thread works out its place in three.
#pragma once

namespace ferrule::msl {

enum : unsigned { simd_width = 32 };

struct Extent {
  unsigned x;
  unsigned y;
  unsigned z;
};

constexpr unsigned volume(Extent box) { return box.x * box.y * box.z; }

/// The point that comes `index`-th in `box`, with x the fastest.
constexpr Extent unravel(unsigned index, Extent box) {
  if (box.y == 1 && box.z == 1) return {index, 0, 0};
  const unsigned row = index / box.x;
  return {index - row * box.x, row % box.y, row / box.y};
}

struct Geometry {
  Extent threads;
  Extent whole_group;  ///< The size of a threadgroup that is not cut.
  Extent threadgroups;
};

/// A threadgroup at the grid's edge is cut to fit.
struct Group {
  Extent position;
  Extent origin;
  Extent size;
};

constexpr unsigned cut_to(unsigned room, unsigned size) { return size < room ? size : room; }

constexpr Group group_at(Geometry geometry, Extent position) {
  const Extent grid = geometry.threads;
  const Extent whole = geometry.whole_group;
  const Extent origin{position.x * whole.x, position.y * whole.y, position.z * whole.z};
  return {position,
          origin,
          {cut_to(grid.x - origin.x, whole.x), cut_to(grid.y - origin.y, whole.y),
           cut_to(grid.z - origin.z, whole.z)}};
}

constexpr Group nth_group(Geometry geometry, unsigned index) {
  return group_at(geometry, unravel(index, geometry.threadgroups));
}

struct Place {
  Geometry geometry;
  Group group;
  Extent in_grid;
  unsigned index;  ///< In the threadgroup.
};

constexpr Place place_of(Geometry geometry, Group group, unsigned index) {
  const Extent own = unravel(index, group.size);
  const Extent origin = group.origin;
  return {geometry, group, {origin.x + own.x, origin.y + own.y, origin.z + own.z}, index};
}

}  // namespace ferrule::msl
