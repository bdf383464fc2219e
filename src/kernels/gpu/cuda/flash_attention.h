// The variants of FlashAttention on the tensor cores.
#pragma once

#include "kernels/gpu/attention/attention.h"

namespace ferrule::detail {

/// As in flash_scores.device.h.
struct FlashTiling {
  int key_features = 0;
  int value_features = 0;
  int strips = 1;
  int feature_warps = 1;
  int tile = 64;
  bool packs = false;
  bool is_warpgroup = false;  ///< As in flash_warpgroup.device.h.

  [[nodiscard]] int rows() const { return 64 * strips / feature_warps; }
};

enum class FlashPass : std::uint8_t { Forward, Queries, Keys, Bias };

/// `step` is the one that adds the bias.
KernelDefinition define_flash_attention(const AttentionForm& form, const FlashTiling& tiling,
                                        FlashPass pass, int step = 0);
KernelDefinition define_attention_survey(const AttentionForm& form);
KernelDefinition define_attention_merge(const AttentionForm& form);
KernelDefinition define_attention_statistics(const AttentionForm& form);
KernelDefinition define_sum_of_parts(Dtype dtype);

}  // namespace ferrule::detail
