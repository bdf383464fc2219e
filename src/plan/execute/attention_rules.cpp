#include "plan/execute/attention_rules.h"

#include "ops/attention/written_attention.h"
#include "plan/execute/attention_binding.h"

namespace ferrule::detail {

std::optional<Array> fuse_attention(const Match& match) {
  const std::optional<FusedAttention> fused =
      fuse_written_attention({}, match.tape[match.id].array);
  if (!fused) return {};
  // Codes that no kernel reads are unpacked first, which still spares the scores.
  const Node& node = *fused->node.node();
  if (node.composite<AttentionParameters>()->bits == 0 && !has_attention_kernel(node)) return {};
  return fused->result;
}

std::optional<Array> shrink_attention_masks(const Match& match) {
  // Any other reader may be its logsumexp, which must keep the same inputs to share its launch.
  if (match.tape[match.id].edges > 1) return {};
  return with_smaller_score_arrays({}, match.tape[match.id].array);
}

}  // namespace ferrule::detail
