// The tiles of a `TiledGemm` that sums over only a part of its depth. The batch has one axis.
#pragma once

#include "ferrule/gpu/product_tiles.h"

namespace ferrule::shader {

/// Each matrix has a start and a stop along the depth.
template <int Rows, int Columns, typename Launch>
struct SegmentTiles {
  FERRULE_CONSTANT Launch* launch;
  FERRULE_DEVICE const int64* segments;

  FERRULE_FUNCTION TilePlace place(uint32 index, int rank) const {
    const BatchTiles<Rows, Columns, 1, Launch> all = {launch};
    TilePlace tile = all.place(index, rank);
    const int64 matrix = uint32(tile.row_tile) / uint32(launch->sizes.row_tiles);
    const int64 start = smaller<int64>(segments[2 * matrix], tile.depth);
    const int64 stop = smaller<int64>(segments[2 * matrix + 1], tile.depth);
    tile.first_depth = start < 0 ? 0 : start;
    tile.depth = stop < tile.first_depth ? 0 : stop - tile.first_depth;
    return tile;
  }

  FERRULE_FUNCTION int64 skip(TilePlace, int64 depth) const { return depth; }
};

/// A tile is a block of the result, and has a flag for each block of the depth.
template <int Side, typename Launch>
struct BlockTiles {
  FERRULE_CONSTANT Launch* launch;
  FERRULE_DEVICE const uint8* kept;

  FERRULE_FUNCTION TilePlace place(uint32 index, int rank) const {
    const BatchTiles<Side, Side, 1, Launch> all = {launch};
    return all.place(index, rank);
  }

  FERRULE_FUNCTION int64 skip(TilePlace tile, int64 depth) const {
    const int64 block = tile.row_tile * launch->sizes.column_tiles + tile.column / Side;
    FERRULE_DEVICE const uint8* const flags = kept + block * ((tile.depth + Side - 1) / Side);
    while (depth < tile.depth && flags[depth / Side] == 0) depth += Side;
    return depth;
  }
};

}  // namespace ferrule::shader
