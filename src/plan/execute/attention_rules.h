// The rewrite rules for attention, which ask what its kernels take.
#pragma once

#include <optional>

#include "plan/rewrite/pattern.h"

namespace ferrule::detail {

/// At the end of attention that is written out.
std::optional<Array> fuse_attention(const Match& match);
/// At a node of attention whose masks or biases are still formulas.
std::optional<Array> shrink_attention_masks(const Match& match);

}  // namespace ferrule::detail
