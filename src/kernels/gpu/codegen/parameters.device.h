// The structs that the host fills and kernels read. Both compile this file, so it includes nothing
// and uses only types that have one size everywhere; long has 64 bits. Strides are in elements.
#pragma once

namespace ferrule::shader {

/// Note [Split reductions]
/// When rows are too few to occupy the device, the grid's y axis cuts each into parts. A first
/// dispatch leaves the parts' results in scratch memory. A second dispatch, with no cut, combines
/// them in a fixed order, so the result repeats exactly.
enum class Phase : int { Whole, Parts, Merge };

struct Split {
  long span;  ///< How much of a row a part takes.
  int parts;
  Phase phase;
};

/// Note [Chunks]
/// A thread takes a *chunk* of a few elements, its *lanes*, along one axis. If the operands are
/// aligned, the lanes are neighbours and a *whole* chunk moves as one vector. Otherwise the lanes
/// are as far apart as the axis has chunks, so that neighbouring threads still touch neighbouring
/// elements. The host chooses at each launch, so sizes and alignments never call for a new kernel.
struct Chunking {
  long whole_chunks;  ///< The chunks before this one are whole.
  long long_chunks;   ///< Those before this one have `long_lanes`, and the rest `short_lanes`.
  long lane_step;     ///< From one lane to the next, in positions along the axis.
  int long_lanes;
  int short_lanes;
};

/// What a threadgroup has for its copies of a Scatter's table. Metal allows no more.
enum : int { private_table_bytes = 32768 };

/// A transposing group is `tile_side` by `tile_threads_y` threads. Measured on an H200.
enum TileShape : int { tile_side = 32, tile_threads_y = 8, tile_lanes = 8 };

/// One spatial axis of a convolution. Everything along it fits in 32 bits.
struct WindowAxis {
  int input;
  int taps;
  int output;
  int stride;
  int dilation;
  int padding;
};

/// Each `line` of the input gives so many `windows`, `step` apart, from `padding` before its start.
/// A window has a `run` of its elements, and then zeros up to its `width`.
struct Im2colParameters {
  int count;  ///< Of the result's elements.
  int line;
  int windows;
  int step;
  int padding;
  int run;
  int width;
};

struct GroupedConvolutionParameters {
  int count;  ///< Of the result's elements.
  int groups;
  int channels;
  int filters;
  int is_input_gradient;
  WindowAxis axes[3];
};

/// How many neighbouring outputs a thread of the depthwise convolution takes.
enum DepthwiseShape : int { depthwise_run = 4 };

/// The square of results that a threadgroup of Metal's GEMM takes, and its threads.
enum GemmShape : int { gemm_side = 64, gemm_threads = 128 };

struct GemmParameters {
  long m;
  long n;
  long k;
  long a_row_stride;
  long a_column_stride;
  long b_row_stride;
  long b_column_stride;
};

enum class IndexType : long { Int32, UInt32, Int64 };

struct IndexedAxis {
  long size;
  long stride;
  IndexType type;
};

/// The positions that a thread scans at a time.
enum ScanChunk : int { scan_lanes = 8 };

struct ScanParameters {
  Split split;
  long lines;
  long length;
  long inner;
  long reverse;
  long inclusive;
  long aligned;  ///< Whether a thread's positions move as one vector.
  long padding;  ///< The most that a line may need before it for that.
};

/// A threadgroup has a thread for each digit. Its tile of keys takes this many bytes.
enum SortShape : int { digit_bits = 8, sort_threads = 1 << digit_bits, sort_tile_bytes = 16384 };

struct SortParameters {
  long rows;
  long length;
  long run;    ///< What short rows are padded to.
  long tiles;  ///< Of a long row.
  int shift;   ///< Of the digit that this pass goes by.
  int key_bits;
};

struct RopeParameters {
  enum : int { most_heads = 8 };

  long heads;  ///< That a thread takes. They lie these steps apart.
  long input_step;
  long out_step;
  long pairs;
  long offset;
  float log_base;
  float scale;
  int interleaved;
  int has_frequencies;
  long offset_bytes;  ///< Of each of the offsets that are added to `offset`; 0 if there are none.
};

struct QuantizedGemvParameters {
  long lefts;
  long rights;
  int m;
  int n;
  int k;
  int column_blocks;  ///< The grid is over (column block, block of vectors, pair).
  int vector_blocks;
  int has_indices;
  long loads_early;  ///< Whether the weights may be read before the kernel ahead has finished.
};

}  // namespace ferrule::shader
