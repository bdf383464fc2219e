// What the host tells the matmuls' kernels. Both compile this file, as they do parameters.h.
#pragma once

namespace ferrule::shader {

/// A "vector" is a row of the left operand, and a "column" one of the right operand.
struct GemvParameters {
  long vectors;
  long columns;
  long depth;
  long vector_stride;
  long vector_depth_stride;
  long column_stride;
  long column_depth_stride;
  int transposed;    ///< Whether the vectors are the product's columns, and the columns its rows.
  int aligned;       ///< Whether 16-byte loads reach every element.
  long loads_early;  ///< The right operand is settled, so it may be read before the left is there.
};

/// Of `TiledGemm`.
enum : int { gemm_tile_threads = 256 };

/// A *line* of an operand is a run of adjacent elements: a row or a column.
struct TileParameters {
  long m;
  long n;
  long k;
  long span;    ///< How much of the depth a threadgroup takes: all, unless it is split.
  long a_lead;  ///< From a line to the next.
  long b_lead;
  int row_tiles;
  int column_tiles;
};

/// Of `WgmmaGemm`. TMA moves square boxes. The helpers are the warps that do not multiply. An
/// instruction that is wider needs more registers than so many threads may start with.
enum : int { wgmma_box = 64, wgmma_width = 128, wgmma_threads = 512, wgmma_helper_warps = 8 };

/// Of `group_rows`.
enum : int { grouping_threads = 1024, most_groups = 4096 };

struct GroupingParameters {
  unsigned pairs;
  unsigned m;
  unsigned lefts;
  unsigned rights;
  unsigned tile_rows;
  unsigned row_tiles;
};

}  // namespace ferrule::shader
