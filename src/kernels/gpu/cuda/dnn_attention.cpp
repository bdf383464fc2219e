// Attention for 16-bit floats by cuDNN. For the gradients the forward pass runs again, so that
// nothing of it need be kept.
#include <fmt/format.h>

#include <limits>

#include "base/environment.h"
#include "base/recent_cache.h"
#include "ferrule/error.h"
#include "kernels/gpu/cuda/attention_graphs.h"
#include "kernels/gpu/cuda/library_calls.h"
#include "kernels/gpu/kernels.h"
#include "runtime/kernel.h"

namespace ferrule::detail {
namespace {

using cuda::LibraryCall;
using Slot = cuda::AttentionSlot;

constexpr std::int64_t group_threads = 256;
/// Earlier ones get the gradients wrong for some numbers of keys.
constexpr std::size_t oldest_version = 91501;

/// The library takes 0.1 to 1 s to prepare for each new shape, and then runs the forward pass about
/// twice as fast as our kernel does on an H200. That pays for very long sequences, and for batches,
/// whose shapes tend to come again.
bool repays_planning(const AttentionShape& shape) {
  return shape.pairs() * shape.key_size >= std::int64_t{1} << (shape.batch > 1 ? 32 : 37);
}

bool takes_mask_backwards(const AttentionShape& shape, const AttentionLayout& layout) {
  // A mask of keys is repeated for each query, which may not take much more than the operands do.
  const bool is_small =
      layout.mask[2] != 0 ||
      shape.keys <= 4 * shape.key_size * (layout.mask[1] == 0 ? shape.query_heads : 1);
  // With half a tile of keys left over, the library gives NaN for a row of very low scores.
  return is_small && shape.keys % 128 != 64;
}

bool suits_library(const AttentionShape& shape, const AttentionLayout& layout) {
  const auto steps_forward = [&](const AttentionLayout::Steps& steps, std::int64_t heads,
                                 std::int64_t positions) {
    return (steps[0] > 0 || shape.batch == 1) && (steps[1] > 0 || heads == 1) &&
           (steps[2] > 0 || positions == 1);
  };
  if (!layout.cotangent && !repays_planning(shape)) return false;
  if (layout.cotangent && shape.has_mask_array() && !takes_mask_backwards(shape, layout))
    return false;
  return is_half(shape.dtype) && layout.is_aligned && shape.key_size % 8 == 0 &&
         shape.value_size % 8 == 0 && std::min(shape.queries, shape.keys) > 1 &&
         std::max(shape.queries, shape.keys) <= INT32_MAX &&
         (shape.mask != MaskKind::Causal || shape.queries <= shape.keys) &&
         steps_forward(layout.q, shape.query_heads, shape.queries) &&
         steps_forward(layout.k, shape.key_heads, shape.keys) &&
         steps_forward(layout.v, shape.key_heads, shape.keys) &&
         steps_forward(layout.cotangent.value_or(layout.q), shape.query_heads, shape.queries);
}

bool needs_settling(const AttentionShape& shape) {
  return shape.has_sinks || shape.has_mask_array();
}

/// Where things lie in the scratch space, in bytes. The bias is at its start.
struct Places {
  Places(const AttentionShape& shape, const AttentionLayout& layout) {
    const auto take = [&](bool is_needed, std::int64_t bytes) {
      return std::exchange(workspace, workspace + (is_needed ? round_up(bytes, 256) : 0));
    };
    const cuda::DnnLayout bias = cuda::bias_layout(shape, layout);
    const bool is_gradient = layout.cotangent.has_value();
    take(shape.has_mask_array(), bias.sizes[0] * bias.strides[0] * 2);
    statistics = take(true, shape.rows() * 4);
    out = take(is_gradient, shape.rows() * shape.value_size * 2);
    means = take(is_gradient, shape.rows() * 4);
    sums_of_q = take(is_gradient, shape.rows() * shape.key_size * 4);
  }

  std::size_t statistics;
  std::size_t out;
  std::size_t means;
  std::size_t sums_of_q;
  std::size_t workspace = 0;
};

/// The arguments are q, k, v, the result, the scratch space, the scale, and any cotangent.
void run_plan(const cuda::DnnPlan& plan, const AttentionShape& shape, const Places& places,
              const Launch& launch, cuda::Stream stream) {
  const bool is_gradient = launch.args.size() > 6;
  const auto pointer = [&](std::size_t argument, std::size_t bytes = 0) {
    return launch.pointer<std::byte>(argument) + bytes;
  };
  const PackedGradients packed(shape);
  std::array numbers{launch.value<float>(5), 1.0F, -std::numeric_limits<float>::infinity()};
  std::array lengths{static_cast<std::int32_t>(shape.queries),
                     static_cast<std::int32_t>(shape.keys)};
  const std::array<void*, Slot::count> slots{pointer(0),
                                             pointer(1),
                                             pointer(2),
                                             is_gradient ? pointer(4, places.out) : pointer(3),
                                             pointer(4, places.statistics),
                                             pointer(4),
                                             is_gradient ? pointer(6) : nullptr,
                                             pointer(3),
                                             pointer(3, 2 * packed.k.first),
                                             pointer(3, 2 * packed.v.first),
                                             pointer(4, places.means),
                                             pointer(4, places.sums_of_q),
                                             numbers.data(),
                                             &numbers[1],
                                             &numbers[2],
                                             lengths.data(),
                                             &lengths[1]};
  plan.run(stream, slots, pointer(4, places.workspace));
}

class CudnnAttention final : public LongAttention {
 public:
  explicit CudnnAttention(Device device) : device_(std::move(device)) {}

  [[nodiscard]] bool takes(const AttentionShape& shape,
                           const AttentionLayout& layout) const override {
    return suits_library(shape, layout) && !calls_for(shape, layout).empty();
  }

  void encode(Encoder& encoder, const AttentionLaunch& launch) const override {
    const AttentionShape& shape = launch.shape;
    const Calls calls = calls_for(shape, launch.layout);
    const Places places(shape, launch.layout);
    const Location scratch =
        encoder.scratch(places.workspace + 256 +
                        std::max(calls.at(0).workspace_bytes, calls.back().workspace_bytes));
    SmallVector<Arg, 7> args{launch.q.read(),    launch.k.read(), launch.v.read(),
                             launch.out.write(), scratch.write(), Arg::value(launch.scale)};
    if (launch.layout.cotangent) args.push_back(launch.cotangent.read());
    if (shape.has_mask_array()) encode_bias(encoder, launch, scratch);
    encoder.commands().dispatch(calls[0].pipeline, {}, {}, args,
                                calls.size() == 1 ? launch.work() : Work{});
    if (needs_settling(shape)) encode_settling(encoder, launch, scratch, places);
    if (calls.size() > 1)
      encoder.commands().dispatch(calls[1].pipeline, {}, {}, args, launch.work());
  }

 private:
  /// The forward one, and then any backward one. None if the library cannot do it.
  using Calls = std::vector<LibraryCall>;

  Calls calls_for(const AttentionShape& shape, const AttentionLayout& layout) const {
    return calls_.get({shape, layout}, [&] {
      try {
        return prepare(shape, layout);
      } catch (const BackendError& error) {
        debug_log(fmt::format("an attention runs without cuDNN: {}", error.what()));
        return Calls{};
      }
    });
  }

  Calls prepare(const AttentionShape& shape, const AttentionLayout& layout) const {
    if (Loaded<cuda::DnnApi>::find() == nullptr)
      throw BackendError(Loaded<cuda::DnnApi>::failure());
    if (cuda::dnn().version < oldest_version) throw BackendError("it must be 9.15.1 or later.");
    const cuda::ContextScope scope(static_cast<cuda::Context>(device_.native_handle()));
    if (!handle_) handle_ = cuda::make_dnn_handle(device_);
    // Room for float32 copies of the operands, but never for all the scores.
    const std::size_t most_bytes = 8 * shape.batch * shape.query_heads *
                                       (shape.queries + shape.keys + 256) *
                                       (shape.key_size + shape.value_size) +
                                   4 * mebibyte;
    const auto call_of = [&](cuda::DnnGraph graph, std::string_view name) {
      const auto plan =
          std::make_shared<const cuda::DnnPlan>(std::move(graph).plan(handle_, most_bytes));
      const auto run = [plan, shape, places = Places(shape, layout)](const Launch& launch,
                                                                     void* stream) {
        run_plan(*plan, shape, places, launch, static_cast<cuda::Stream>(stream));
      };
      return LibraryCall{function_pipeline(fmt::format("{}_{}", name, name_of(shape.dtype)),
                                           {.device = device_.id(), .only_enqueues = true}, run),
                         plan->workspace_bytes()};
    };
    Calls calls{call_of(cuda::attention_graph(shape, layout), "cudnn_attention")};
    if (layout.cotangent)
      calls.push_back(call_of(cuda::attention_gradient_graph(shape, layout), "attention_gradient"));
    return calls;
  }

  void encode_bias(Encoder& encoder, const AttentionLaunch& launch, Location bias) const {
    const Dtype dtype = launch.shape.dtype;
    const auto [sizes, type, strides] = cuda::bias_layout(launch.shape, launch.layout);
    const AttentionLayout::Steps& mask = launch.layout.mask;
    const shader::BiasParameters parameters{sizes[0] * strides[0],
                                            sizes[1],
                                            sizes[2],
                                            sizes[3],
                                            strides[2],
                                            {mask[0], mask[1], mask[2], mask[3]},
                                            launch.shape.mask == MaskKind::Boolean};
    encoder.commands().dispatch(
        biases_.get(encoder, variant_key(dtype), [&] { return define_mask_as_bias(dtype); }),
        make_size(ceil_div<std::int64_t>(parameters.count, group_threads)),
        make_size(group_threads), {launch.mask.read(), bias.write(), Arg::value(parameters)},
        {static_cast<std::uint64_t>(3 * parameters.count), 0});
  }

  void encode_settling(Encoder& encoder, const AttentionLaunch& launch, Location scratch,
                       const Places& places) const {
    const AttentionShape& shape = launch.shape;
    const PackedGradients packed(shape);
    const bool is_gradient = launch.layout.cotangent.has_value();
    const bool gives_terms = is_gradient && shape.has_sinks;
    const AttentionLayout::Steps steps = launch.layout.cotangent.value_or(AttentionLayout::Steps{});
    const shader::SettleParameters parameters{shape.rows(),
                                              shape.query_heads,
                                              shape.queries,
                                              shape.value_size,
                                              {steps[0], steps[1], steps[2]},
                                              gives_terms ? packed.size : 0,
                                              packed.size - packed.sinks,
                                              shape.has_mask_array(),
                                              shape.has_sinks};
    const Arg unused = unused_argument(*launch.out.buffer);
    encoder.commands().dispatch(
        settlings_.get(encoder, variant_key(shape.dtype),
                       [&] { return define_settle_rows(shape.dtype); }),
        make_size(ceil_div(shape.rows() * warp_threads, group_threads)), make_size(group_threads),
        {shape.has_sinks ? launch.sinks.read() : unused,
         gives_terms ? launch.cotangent.read() : unused,
         (is_gradient ? scratch + places.out : launch.out).write(),
         (scratch + places.statistics).write(),
         (launch.out + (gives_terms ? 2 * packed.sinks : 0)).write(), Arg::value(parameters)},
        {static_cast<std::uint64_t>(4 * shape.rows() * shape.value_size), 0});
  }

  Device device_;
  RecentCache<std::pair<AttentionShape, AttentionLayout>, Calls> calls_{256};
  mutable cuda::DnnHandle handle_;  ///< Made under the lock of `calls_`.
  PipelineTable biases_;
  PipelineTable settlings_;
};

}  // namespace

std::unique_ptr<LongAttention> make_cudnn_attention(const Device& device) {
  return std::make_unique<CudnnAttention>(device);
}

KernelDefinition define_mask_as_bias(Dtype dtype) {
  return {.label = fmt::format("mask_as_bias_{}", name_of(dtype)),
          .header = "attention_aids.h",
          .arguments = {{Arg::Kind::Read, "uint8", "mask"},
                        {Arg::Kind::Write, kernel_type(dtype), "bias"},
                        {Arg::Kind::Inline, "BiasParameters", "sizes"}},
          .max_threads = group_threads,
          .call = "mask_as_bias(context, memory, mask, bias, sizes)"};
}

KernelDefinition define_settle_rows(Dtype dtype) {
  const std::string type = kernel_type(dtype);
  return {
      .label = fmt::format("settle_rows_{}", name_of(dtype)),
      .header = "attention_aids.h",
      .arguments = {{Arg::Kind::Read, "float", "sinks"},
                    {Arg::Kind::Read, type, "cotangent"},
                    {Arg::Kind::Write, type, "out"},
                    {Arg::Kind::Write, "float", "statistics"},
                    {Arg::Kind::Write, type, "of_sinks"},
                    {Arg::Kind::Inline, "SettleParameters", "sizes"}},
      .max_threads = group_threads,
      .call = "settle_rows(context, memory, sinks, cotangent, out, statistics, of_sinks, sizes)"};
}

}  // namespace ferrule::detail
