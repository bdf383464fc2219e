// The GPU's kernels for linear recurrences. See Note [Recurrences].
#pragma once

#include <cstdint>
#include <span>

#include "kernels/gpu/codegen/definition.h"
#include "kernels/gpu/codegen/pipeline_table.h"
#include "kernels/gpu/recurrence/recurrence_parameters.device.h"
#include "kernels/launches/recurrence.h"

namespace ferrule::detail {

enum class RecurrencePass : std::uint8_t {
  Forward,
  Summaries,  ///< See Note [Parts of a recurrence].
  // The three of a gradient.
  States,
  Cotangents,
  Columns,
  // The two that go in chunks, on CUDA's tensor cores.
  Factors,
  Chunks,
};

/// A variant of those kernels: see `shader::RecurrenceForm`. What a pass has no use for is 0.
struct RecurrenceVariant {
  RecurrencePass pass;
  Dtype dtype;
  RecurrenceRule rule;
  RecurrenceGate gate;
  int lanes = 0;
  int pieces = 0;
  int rows = 0;
  int tile = 0;
  bool is_aligned = false;

  [[nodiscard]] std::uint64_t key() const {
    return variant_key(pass, dtype, rule, gate, lanes, pieces, 2 * rows + (is_aligned ? 1 : 0),
                       tile);
  }
};

bool suits_recurrence_kernel(const RecurrenceShape& shape);
void encode_recurrence(Encoder& encoder, const PipelineTable& table,
                       const RecurrenceLaunch& launch);
/// For the passes up to `Columns`.
KernelDefinition define_recurrence(const RecurrenceVariant& variant);

/// Records a pass that takes the launch's operands, then `more`, and last the layout.
void dispatch_recurrence(Encoder& encoder, const Pipeline& pipeline, std::int64_t groups,
                         const RecurrenceLaunch& launch, std::initializer_list<Arg> more,
                         const shader::RecurrenceLayout& layout);
/// The same for its definition. `body` is given the context, the memory and those arguments.
KernelDefinition define_recurrence_pass(std::string_view label, Dtype dtype, std::string_view body,
                                        std::initializer_list<KernelArgument> more);

// The back end for CUDA defines the rest.

bool suits_chunks(const RecurrenceLaunch& launch, const DeviceInfo& device);
/// Gives where the last state is, which it writes even if the launch does not want it.
Location encode_in_chunks(Encoder& encoder, const PipelineTable& table,
                          const RecurrenceLaunch& launch, const shader::RecurrenceLayout& layout);
/// `pieces` counts a key's columns in 32s.
KernelDefinition define_chunked_recurrence(const RecurrenceVariant& variant);

}  // namespace ferrule::detail
