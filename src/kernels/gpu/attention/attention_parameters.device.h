// What the host tells the kernels of attention. Both compile this file, as they do parameters.h.
#pragma once

namespace ferrule::shader {

/// A kernel is compiled for the kinds of its steps, which have four bits each in one word. A Bias
/// has the attention's dtype, and a WideBias is float32.
enum class StepKind : unsigned { None, Scale, Tanh, Mask, Bias, WideBias };

/// How a FlashAttention brings a tile of a score array into shared memory.
enum class Staging : int {
  Elements,
  Pieces,     ///< 16 bytes at a time.
  Row,        ///< It is the same for all queries.
  Diagonals,  ///< It depends only on how far a key is from its query.
};

/// The side of the squares of a score array whose extremes a survey finds, and how many parts it
/// leaves of each of its bounds. See Note [Skipping blocks].
enum SurveyShape : int { survey_cell = 64, survey_parts = 128, survey_threads = 512 };
enum Bound : int { bound_of_q, bound_of_k, bound_of_v, bound_of_peaks, bound_count };

/// How many of a row's parts a thread merges.
enum : int { parts_for_thread = 16 };

/// Of a threadgroup of the FlashAttention for Metal.
enum : int { matrix_attention_queries = 32 };

struct ScoreArrayParameters {
  long strides[4];
  long first_cell;
  long cell_strides[3];
  int items;
  Staging staging;
};

/// Strides are in elements, over (batch, heads, positions).
struct AttentionParameters {
  long q[3];
  long k[3];
  long v[3];
  long scales[4][3];
  ScoreArrayParameters arrays[4];
  float values[8];  ///< Of the steps.
  int batch;
  int heads;
  int sharing;
  int queries;
  int keys;
  int key_size;
  int value_size;
  int behind;
  int ahead;
  int group_shift;  ///< A group of codes has 2 to this power.
  int has_sinks;
  float scale;
};

struct SurveyParameters {
  float hidden_score;
  float negligible_gap;
  int has_cells;
  int finds[bound_count];
  int cells[4];  ///< Of each score array.
  int logsumexp_terms;
};

/// What the kernels on the tensor cores need besides.
struct FlashParameters {
  SurveyParameters survey;
  int packed_heads;  ///< Of one key head, whose queries share a threadgroup.
  int section;       ///< So many threadgroups' heads are taken together, to stay in the cache.
  int parts;         ///< Of the keys.
  int has_result;
  long cotangent[3];
  /// As `PackedGradients` has them, for q, k and v.
  long first[3];
  long position_step[3];
  long sinks;
  long packed_size;
};

struct PartSizes {
  long elements;
  long parts;
};

}  // namespace ferrule::shader
