// Launches the kernels of chunked_recurrence.device.h, head_chunks.device.h and
// channel_chunks.device.h.
#include <fmt/format.h>

#include <algorithm>

#include "base/sizes.h"
#include "kernels/gpu/codegen/parameter_block.h"
#include "kernels/gpu/recurrence/recurrence.h"

namespace ferrule::detail {
namespace {

using In = RecurrenceOperand;

// As the kernels have them.
constexpr std::int64_t chunk_length = 32;
constexpr std::int64_t chunk_warps = 4;
constexpr std::int64_t chunk_rows = 64;

/// The sizes of the kernels' types, which they check.
struct ChunkBytes {
  int factors;
  int factors_memory;
  int stage;
};

ChunkBytes bytes_of(const RecurrenceVariant& variant) {
  constexpr int length = chunk_length;
  const auto tile = [](int columns) { return 2 * length * (columns + 8); };
  const int depth = 32 * variant.pieces;
  const int square = 4 * length * length;
  if (variant.gate == RecurrenceGate::Head) {
    const int factors = (variant.rule == RecurrenceRule::Delta ? 2 : 1) * tile(length) + 8 * length;
    return {factors, 2 * tile(depth) + 7 * square, factors + 2 * tile(depth) + tile(chunk_rows)};
  }
  const int writes = variant.rule == RecurrenceRule::LowRank ? 2 : 1;
  const int factors = (2 + writes) * tile(depth) + 2 * writes * tile(length) + 4 * depth;
  return {factors, 12 * length * depth + 8 * square, factors + tile(chunk_rows)};
}

/// A warp keeps 16 rows of the state in its registers, and a channel's gates take a thread.
bool has_stage(const RecurrenceShape& shape) {
  return shape.gate == RecurrenceGate::Head
             ? shape.rule != RecurrenceRule::LowRank && shape.key_size <= 256
             : shape.gate == RecurrenceGate::Channel && shape.key_size <= 128;
}

}  // namespace

bool suits_chunks(const RecurrenceLaunch& launch, const DeviceInfo& device) {
  const RecurrenceShape& shape = launch.shape;
  // The state is rounded to be multiplied. Only the delta rule keeps it in the range of v.
  const bool suits_dtype = shape.dtype == Dtype::BFloat16 ||
                           (shape.dtype == Dtype::Float16 && shape.rule == RecurrenceRule::Delta);
  if (device.backend != Backend::Cuda || device.generation.value_or(0) < 80 || !suits_dtype ||
      !has_stage(shape) || shape.length < 2 * chunk_length || shape.key_size % 8 != 0 ||
      shape.value_size % 8 != 0)
    return false;
  Alignment alignment;
  for (const std::size_t operand : {In::q, In::k, In::v, In::b}) {
    if (operand >= shape.operand_count()) continue;
    alignment.include(launch.operands[operand].data);
    for (int axis = 0; axis < 3; ++axis)
      alignment.include(2, 2 * launch.operands[operand].strides[axis]);
  }
  if (launch.outputs) alignment.include(*launch.outputs);
  if (launch.state) alignment.include(*launch.state);
  return alignment.bytes() == 16;
}

Location encode_in_chunks(Encoder& encoder, const PipelineTable& table,
                          const RecurrenceLaunch& launch, const shader::RecurrenceLayout& layout) {
  const RecurrenceShape& shape = launch.shape;
  RecurrenceVariant variant{RecurrencePass::Factors, shape.dtype, shape.rule, shape.gate};
  variant.pieces = ceil_div(layout.key_size, 32);
  const auto pipeline = [&](RecurrencePass pass) -> const Pipeline& {
    variant.pass = pass;
    return table.get(encoder, variant.key(), [&] { return define_chunked_recurrence(variant); });
  };
  const std::int64_t chunks = shape.batch * ceil_div(shape.length, chunk_length);
  const std::size_t all_factors = chunks * shape.heads * bytes_of(variant).factors;
  const std::int64_t shares =
      shape.gate == RecurrenceGate::Head
          ? shape.key_heads * ceil_div(shape.heads / shape.key_heads, chunk_warps)
          : shape.heads;
  const std::size_t state_bytes = shape.batch * shape.rows() * shape.key_size * sizeof(float);
  const Location factors = encoder.scratch(all_factors + (launch.state ? 0 : state_bytes));
  const Location state = launch.state.value_or(factors + all_factors);
  dispatch_recurrence(encoder, pipeline(RecurrencePass::Factors), chunks * shares, launch,
                      {factors.write()}, layout);
  dispatch_recurrence(encoder, pipeline(RecurrencePass::Chunks),
                      shape.batch * shape.heads * ceil_div(shape.value_size, chunk_rows), launch,
                      {factors.read(), launch.outputs.value_or(state).write(), state.write()},
                      layout);
  return state;
}

KernelDefinition define_chunked_recurrence(const RecurrenceVariant& variant) {
  using enum Arg::Kind;
  const bool is_by_head = variant.gate == RecurrenceGate::Head;
  const ChunkBytes bytes = bytes_of(variant);
  const std::string type = kernel_type(variant.dtype);
  KernelDefinition definition;
  if (variant.pass == RecurrencePass::Factors) {
    definition = define_recurrence_pass("recurrence_factors", variant.dtype, "Chunk::find_factors",
                                        {{Write, "Chunk::Factors", "factors"}});
    definition.shared_type = "Chunk::FactorsMemory";
    definition.dynamic_shared_bytes = bytes.factors_memory;
  } else {
    // Every device with these tensor cores gives a threadgroup that much.
    const int stages = std::min(99 * 1024 / bytes.stage, 3);
    definition = define_recurrence_pass(
        "recurrence_chunks", variant.dtype, "run_chunks",
        {{Read, "Chunk::Factors", "factors"}, {Write, type, "outputs"}, {Write, "float", "last"}});
    definition.shared_type = fmt::format("ChunksMemory<Chunk, {}>", stages);
    definition.dynamic_shared_bytes = stages * bytes.stage;
  }
  definition.header = is_by_head ? "head_chunks.h" : "channel_chunks.h";
  definition.declarations = fmt::format(
      "using Chunk = {}Chunk<{}, {}, {}>;\nstatic_assert(sizeof(Chunk::Factors) == {});\n",
      is_by_head ? "Head" : "Channel", type, static_cast<int>(variant.rule), 32 * variant.pieces,
      bytes.factors);
  return definition;
}

}  // namespace ferrule::detail
