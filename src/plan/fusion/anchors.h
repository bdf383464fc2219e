// Matmuls as anchors of fusion: the fused steps just before and after one become part of its step.
// See Note [Anchors].
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <vector>

#include "kernels/launches/matmul.h"
#include "plan/fusion/values.h"
#include "plan/plan.h"

namespace ferrule::detail {

/// What a matmul's step has taken in. That step's root is the matmul, and it has no `fused`. Its
/// reads, writes and donations are those of the whole.
struct Anchor {
  struct Part {
    std::shared_ptr<const Step> step;  ///< A fused one, or null.
    int slot = -1;                     ///< As `MatrixProgram::slot`.
  };

  /// With kernels and slots, but no operands.
  [[nodiscard]] MatmulFusion outline() const;
  /// Whether, with the tape's sizes, the parts lie over the matrices and the device takes them.
  [[nodiscard]] bool is_fusible(const Tape& tape) const;

  EntryId matmul = no_entry;  ///< A Matmul, or a quantized one.
  bool stores_product = true;
  Reduced reduced = Reduced::Nothing;
  Part epilogue = {};
  std::array<Part, 2> prologues = {};
};

/// Of a Matmul, with no addresses.
MatmulLaunch matmul_layout(const Tape& tape, EntryId id);

/// The steps are in an order in which they can run, and stay so.
void fuse_around_anchors(const Tape& tape, const Values& values, std::vector<Step>& steps,
                         std::vector<Guard>& guards);

}  // namespace ferrule::detail
