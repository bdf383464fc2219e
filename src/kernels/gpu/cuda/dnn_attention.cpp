// Attention for 16-bit floats by cuDNN. For gradients that are not given its result and logsumexp,
// the forward pass runs again.
#include <fmt/format.h>

#include <limits>
#include <tuple>

#include "base/environment.h"
#include "base/recent_cache.h"
#include "ferrule/error.h"
#include "kernels/gpu/cuda/attention_graphs.h"
#include "kernels/gpu/cuda/library_calls.h"
#include "kernels/gpu/kernels.h"
#include "kernels/launches/attention.h"
#include "runtime/compile/kernel.h"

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
  if (layout.is_plain() && !repays_planning(shape)) return false;
  if (layout.cotangent && shape.has_mask_array() && !takes_mask_backwards(shape, layout))
    return false;
  // `mask_as_bias` may shift a row's scores, and not its sink.
  if (shape.mask == MaskKind::Additive && shape.has_sinks) return false;
  return suits_flash_attention(shape, layout) && std::min(shape.queries, shape.keys) > 1 &&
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

/// Where the library's tensors lie. What the launch has no place for is in the scratch space.
struct Places {
  Places(Encoder& encoder, const AttentionLaunch& launch, std::size_t workspace_bytes)
      : result(launch.layout.cotangent ? launch.result : launch.out), logsumexp(launch.logsumexp) {
    const AttentionShape& shape = launch.shape;
    const cuda::DnnLayout mask = cuda::bias_layout(shape, launch.layout);
    const std::size_t backward_rows = launch.layout.cotangent ? shape.rows() : 0;
    const std::array<std::pair<Location*, std::size_t>, 6> needs{
        {{&bias, shape.has_mask_array() ? mask.sizes[0] * mask.strides[0] * 2 : 0},
         {&result, shape.rows() * shape.value_size * 2},
         {&logsumexp, shape.rows() * 4},
         {&means, backward_rows * 4},
         {&sums_of_q, backward_rows * shape.key_size * 4},
         {&workspace, workspace_bytes + 256}}};
    std::size_t total = 0;
    for (const auto& [place, bytes] : needs) total += place->buffer ? 0 : round_up(bytes, 256);
    Location next = encoder.scratch(total);
    for (const auto& [place, bytes] : needs) {
      if (!place->buffer) *place = std::exchange(next, next + round_up(bytes, 256));
    }
  }

  Location bias;
  Location result;
  Location logsumexp;
  Location means;
  Location sums_of_q;
  Location workspace;
};

/// The arguments are the scale, the workspace, and then the slots up to the bias, or for the
/// gradients up to the scalars.
void run_plan(const cuda::DnnPlan& plan, const AttentionShape& shape, const Launch& launch,
              cuda::CUstream stream) {
  std::array numbers{launch.value<float>(0), 1.0F, -std::numeric_limits<float>::infinity()};
  std::array lengths{static_cast<std::int32_t>(shape.queries),
                     static_cast<std::int32_t>(shape.keys)};
  std::array<void*, Slot::count> slots{};
  for (std::size_t i = 2; i < launch.args.size(); ++i) slots[i - 2] = launch.pointer<std::byte>(i);
  for (std::size_t i = 0; i < numbers.size(); ++i) slots[Slot::scale + i] = &numbers[i];
  for (std::size_t i = 0; i < lengths.size(); ++i) slots[Slot::queries + i] = &lengths[i];
  plan.run(stream, slots, launch.pointer<std::byte>(1));
}

enum class Pass : std::uint8_t { Forward, Backward };

class CudnnAttention final : public FlashAttention {
 public:
  explicit CudnnAttention(Device device) : device_(std::move(device)) {}

  [[nodiscard]] bool takes(const AttentionShape& shape,
                           const AttentionLayout& layout) const override {
    return suits_library(shape, layout) && call_for(Pass::Forward, shape, layout) &&
           (!layout.cotangent || call_for(Pass::Backward, shape, layout));
  }

  void encode(Encoder& encoder, const AttentionLaunch& launch) const override {
    const AttentionShape& shape = launch.shape;
    const AttentionLayout& layout = launch.layout;
    const auto planned = [&](Pass pass) { return call_for(pass, shape, layout).value(); };
    const Call forward = layout.cotangent && layout.has_logsumexp ? Call{} : planned(Pass::Forward);
    const Call backward = layout.cotangent ? planned(Pass::Backward) : Call{};
    const Places places(
        encoder, launch,
        std::max(forward ? forward->workspace_bytes : 0, backward ? backward->workspace_bytes : 0));
    const auto arguments = [&](const Arg& result, const Arg& logsumexp) {
      return SmallVector<Arg, 14>{Arg::value(launch.scale),
                                  places.workspace.write(),
                                  launch.q.read(),
                                  launch.k.read(),
                                  launch.v.read(),
                                  result,
                                  logsumexp,
                                  places.bias.read()};
    };
    if (shape.has_mask_array()) encode_bias(encoder, launch, places.bias);
    if (forward) {
      encoder.commands().dispatch(forward->pipeline, {}, {},
                                  arguments(places.result.write(), places.logsumexp.write()),
                                  backward ? Work{} : launch.work());
    }
    if (needs_settling(shape)) encode_settling(encoder, launch, places);
    if (!backward) return;
    const PackedGradients packed(shape);
    auto args = arguments(places.result.read(), places.logsumexp.read());
    args.push_back(launch.cotangent.read());
    for (const Location& place : {launch.out, launch.out + 2 * packed.k.first,
                                  launch.out + 2 * packed.v.first, places.means, places.sums_of_q})
      args.push_back(place.write());
    encoder.commands().dispatch(backward->pipeline, {}, {}, args, launch.work());
  }

 private:
  /// None if the library cannot do it.
  using Call = std::optional<LibraryCall>;

  Call call_for(Pass pass, const AttentionShape& shape, AttentionLayout layout) const {
    // One forward plan serves whatever follows it, unless that needs another bias.
    layout.has_logsumexp = false;
    if (pass == Pass::Forward && !shape.has_mask_array()) layout.cotangent.reset();
    return calls_.get({pass, shape, layout}, [&]() -> Call {
      try {
        return prepare(pass, shape, layout);
      } catch (const BackendError& error) {
        debug_log(fmt::format("an attention runs without cuDNN: {}", error.what()));
        return std::nullopt;
      }
    });
  }

  LibraryCall prepare(Pass pass, const AttentionShape& shape, const AttentionLayout& layout) const {
    if (Loaded<cuda::DnnApi>::find() == nullptr)
      throw BackendError(Loaded<cuda::DnnApi>::failure());
    if (cuda::dnn().version < oldest_version) throw BackendError("it must be 9.15.1 or later.");
    const cuda::ContextScope scope(static_cast<cuda::CUcontext>(device_.native_handle()));
    if (!handle_) handle_ = cuda::make_dnn_handle(device_);
    // Room for float32 copies of the operands, but never for all the scores.
    const std::size_t most_bytes = 8 * shape.batch * shape.query_heads *
                                       (shape.queries + shape.keys + 256) *
                                       (shape.key_size + shape.value_size) +
                                   4 * mebibyte;
    const bool is_forward = pass == Pass::Forward;
    cuda::DnnGraph graph = is_forward ? cuda::attention_graph(shape, layout)
                                      : cuda::attention_gradient_graph(shape, layout);
    const auto plan =
        std::make_shared<const cuda::DnnPlan>(std::move(graph).plan(handle_, most_bytes));
    const auto run = [plan, shape](const Launch& launch, void* stream) {
      run_plan(*plan, shape, launch, static_cast<cuda::CUstream>(stream));
    };
    const std::string name = fmt::format(
        "{}_{}", is_forward ? "cudnn_attention" : "attention_gradient", name_of(shape.dtype));
    return {function_pipeline(name, {.device = device_.id(), .only_enqueues = true}, run),
            plan->workspace_bytes()};
  }

  void encode_bias(Encoder& encoder, const AttentionLaunch& launch, Location bias) const {
    const Dtype dtype = launch.shape.dtype;
    const auto [sizes, type, strides] = cuda::bias_layout(launch.shape, launch.layout);
    const AttentionLayout::Steps& mask = launch.layout.mask;
    const shader::BiasParameters parameters{sizes[0] * sizes[1] * sizes[2],
                                            sizes[1],
                                            sizes[2],
                                            sizes[3],
                                            strides[2],
                                            {mask[0], mask[1], mask[2], mask[3]},
                                            masking_of(launch.shape.mask)};
    encoder.commands().dispatch(
        biases_.get(encoder, variant_key(dtype), [&] { return define_mask_as_bias(dtype); }),
        make_size(ceil_div<std::int64_t>(parameters.rows * warp_threads, group_threads)),
        make_size(group_threads), {launch.mask.read(), bias.write(), Arg::value(parameters)},
        {static_cast<std::uint64_t>(3 * sizes[0] * strides[0]), 0});
  }

  void encode_settling(Encoder& encoder, const AttentionLaunch& launch,
                       const Places& places) const {
    const AttentionShape& shape = launch.shape;
    const PackedGradients packed(shape);
    const bool gives_terms = launch.layout.cotangent && shape.has_sinks;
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
         gives_terms ? launch.cotangent.read() : unused, places.result.write(),
         places.logsumexp.write(), (launch.out + (gives_terms ? 2 * packed.sinks : 0)).write(),
         Arg::value(parameters)},
        {static_cast<std::uint64_t>(4 * shape.rows() * shape.value_size), 0});
  }

  Device device_;
  RecentCache<std::tuple<Pass, AttentionShape, AttentionLayout>, Call> calls_{512};
  mutable cuda::DnnHandle handle_;  ///< Made under the lock of `calls_`.
  PipelineTable biases_;
  PipelineTable settlings_;
};

}  // namespace

std::unique_ptr<FlashAttention> make_cudnn_attention(const Device& device) {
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
                    {Arg::Kind::Write, "float", "logsumexp"},
                    {Arg::Kind::Write, type, "of_sinks"},
                    {Arg::Kind::Inline, "SettleParameters", "sizes"}},
      .max_threads = group_threads,
      .call = "settle_rows(context, memory, sinks, cotangent, out, logsumexp, of_sinks, sizes)"};
}

}  // namespace ferrule::detail
