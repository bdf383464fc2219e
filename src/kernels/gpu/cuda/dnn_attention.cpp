// Attention for 16-bit floats by cuDNN, with no mask or a causal one.
#include <fmt/format.h>

#include <limits>
#include <map>
#include <mutex>
#include <set>
#include <tuple>

#include "base/environment.h"
#include "base/recent_cache.h"
#include "ferrule/error.h"
#include "kernels/gpu/attention/attention.h"
#include "kernels/gpu/cuda/attention_graphs.h"
#include "kernels/gpu/cuda/library_calls.h"
#include "runtime/compile/kernel.h"

namespace ferrule::detail {
namespace {

using cuda::LibraryCall;
using Slot = cuda::AttentionSlot;

/// Earlier ones get the gradients wrong for some numbers of keys.
constexpr std::size_t oldest_version = 91501;

/// The library takes 0.1 to 1 s to prepare for each new shape, and then runs up to twice as fast as
/// our kernels on Hopper. A very long sequence repays that at once. Smaller work must come again,
/// as that of a batch or of training tends to. So the first few shapes with the same heads get
/// plans, and if they keep changing, only those with round lengths do.
class PlanningPolicy {
 public:
  [[nodiscard]] bool allows(const AttentionShape& shape, const AttentionLayout& layout) const {
    constexpr std::size_t most_shapes = 3;
    const std::int64_t work = shape.pairs() * shape.key_size;
    if (work >= std::int64_t{1} << 37) return true;
    if (work < std::int64_t{1} << (!layout.is_plain() ? 29 : shape.batch > 1 ? 32 : 37))
      return false;
    if (shape.queries % 512 == 0 && shape.keys == shape.queries) return true;
    const std::lock_guard lock(mutex_);
    auto& known = planned_[{shape.query_heads, shape.key_heads, shape.key_size}];
    const Sizes sizes{shape.batch, shape.queries, shape.keys};
    if (known.size() < most_shapes) known.insert(sizes);
    return known.contains(sizes);
  }

 private:
  using Sizes = std::array<std::int64_t, 3>;

  mutable std::mutex mutex_;
  mutable std::map<Sizes, std::set<Sizes>> planned_;
};

/// By cuDNN's support matrix. It is NVIDIA's front end that checks this, and not the library.
bool has_head_size(int generation, const AttentionShape& shape, const AttentionLayout& layout) {
  const bool has_large = generation == 90 || (generation < 90 && !layout.cotangent);
  return generation >= 80 && shape.head_size() <= (has_large ? 256 : 128);
}

bool suits_library(const AttentionShape& shape, const AttentionLayout& layout) {
  const auto steps_forward = [&](const AttentionLayout::Steps& steps, std::int64_t heads,
                                 std::int64_t positions) {
    return (steps[0] > 0 || shape.batch == 1) && (steps[1] > 0 || heads == 1) &&
           (steps[2] > 0 || positions == 1);
  };
  const ScoreFunction& score = shape.score;
  return is_half(shape.dtype) && AttentionForm::of(shape, layout).is_aligned && shape.bits == 0 &&
         score.steps.empty() && score.window == 0 && !score.has_sinks &&
         (layout.is_plain() || layout.logsumexp_terms == 1) && shape.queries > 16 &&
         shape.keys > 1 && (!score.causal || shape.queries <= shape.keys) &&
         steps_forward(layout.q, shape.query_heads, shape.queries) &&
         steps_forward(layout.k, shape.key_heads, shape.keys) &&
         steps_forward(layout.v, shape.key_heads, shape.keys) &&
         steps_forward(layout.cotangent.value_or(layout.q), shape.query_heads, shape.queries);
}

/// Where the library's tensors lie. What the launch has no place for is in the scratch space.
struct Places {
  Places(Encoder& encoder, const AttentionLaunch& launch, std::size_t workspace_bytes)
      : result(launch.layout.cotangent ? launch.result : launch.out), logsumexp(launch.logsumexp) {
    const AttentionShape& shape = launch.shape;
    const std::size_t backward_rows = launch.layout.cotangent ? shape.rows() : 0;
    const std::array<std::pair<Location*, std::size_t>, 5> needs{
        {{&result, shape.rows() * shape.value_size * 2},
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

  Location result;
  Location logsumexp;
  Location means;
  Location sums_of_q;
  Location workspace;
};

/// The arguments are the scale, the workspace, and then the slots up to the logsumexp, or for the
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

class CudnnAttention final : public AttentionKernel {
 public:
  explicit CudnnAttention(Device device) : device_(std::move(device)) {}

  [[nodiscard]] bool takes(const AttentionShape& shape,
                           const AttentionLayout& layout) const override {
    return has_head_size(device_.info().generation.value_or(0), shape, layout) &&
           suits_library(shape, layout) && policy_.allows(shape, layout) && call_for(shape, layout);
  }

  void encode(Encoder& encoder, const AttentionLaunch& launch) const override {
    const LibraryCall call = call_for(launch.shape, launch.layout).value();
    const Places places(encoder, launch, call.workspace_bytes);
    const bool is_forward = !launch.layout.cotangent;
    SmallVector<Arg, 14> args{Arg::value(launch.shape.score.scale),
                              places.workspace.write(),
                              launch.q.read(),
                              launch.k.read(),
                              launch.v.read(),
                              is_forward ? places.result.write() : places.result.read(),
                              is_forward ? places.logsumexp.write() : places.logsumexp.read()};
    if (!is_forward) {
      const PackedGradients packed(launch.shape);
      args.push_back(launch.cotangent.read());
      for (const Location& place :
           {launch.out, launch.out + 2 * packed.k.first, launch.out + 2 * packed.v.first,
            places.means, places.sums_of_q})
        args.push_back(place.write());
    }
    encoder.commands().dispatch(call.pipeline, {}, {}, args, launch.work());
  }

 private:
  /// None if the library cannot do it.
  using Call = std::optional<LibraryCall>;

  Call call_for(AttentionShape shape, AttentionLayout layout) const {
    // One plan serves any scale, and whatever follows it.
    shape.score = {.causal = shape.score.causal};
    layout.logsumexp_terms = 0;
    return calls_.get({shape, layout}, [&]() -> Call {
      try {
        return prepare(shape, layout);
      } catch (const BackendError& error) {
        debug_log(fmt::format("an attention runs without cuDNN: {}", error.what()));
        return std::nullopt;
      }
    });
  }

  LibraryCall prepare(const AttentionShape& shape, const AttentionLayout& layout) const {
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
    const bool is_forward = !layout.cotangent;
    cuda::DnnGraph graph = is_forward ? cuda::attention_graph(shape, layout)
                                      : cuda::attention_gradient_graph(shape, layout);
    const auto plan =
        std::make_shared<const cuda::DnnPlan>(std::move(graph).plan(handle_, most_bytes));
    const auto run = [plan, shape](const Launch& launch, void* stream) {
      run_plan(*plan, shape, launch, static_cast<cuda::CUstream>(stream));
    };
    const std::string name = fmt::format(
        "{}_{}", is_forward ? "cudnn_attention" : "cudnn_attention_gradient", name_of(shape.dtype));
    return {function_pipeline(name, {.device = device_.id(), .only_enqueues = true}, run),
            plan->workspace_bytes()};
  }

  Device device_;
  PlanningPolicy policy_;
  RecentCache<std::tuple<AttentionShape, AttentionLayout>, Call> calls_{512};
  mutable cuda::DnnHandle handle_;  ///< Made under the lock of `calls_`.
};

}  // namespace

std::unique_ptr<AttentionKernel> make_cudnn_attention(const Device& device) {
  return std::make_unique<CudnnAttention>(device);
}

}  // namespace ferrule::detail
