// CUDA's own GEMMs: cuBLASLt's, and ours for Hopper.
#include <fmt/format.h>

#include <algorithm>
#include <limits>
#include <optional>

#include "base/environment.h"
#include "base/recent_cache.h"
#include "kernels/gpu/codegen/parameter_block.h"
#include "kernels/gpu/cuda/gemm/blas_plan.h"
#include "kernels/gpu/cuda/gemm/wgmma_gemm.h"
#include "kernels/gpu/gemm/backend.h"
#include "kernels/launches/matmul.h"
#include "runtime/compile/kernel.h"
#include "runtime/process/shared_library.h"

namespace ferrule::detail {

namespace cuda {
namespace {

constexpr std::size_t most_plans = 512;
constexpr std::int64_t largest_size = std::numeric_limits<std::int32_t>::max();
// The library launches a batch as one axis of its grid.
constexpr std::int64_t largest_batch = 65535;

/// The library takes one axis of the batch, and the host loops over the others.
struct Batching {
  explicit Batching(const MatmulLaunch& launch) : out_strides(launch.batch.size()) {
    std::int64_t stride = launch.m * launch.n;
    for (std::size_t i = launch.batch.size(); i-- > 0; stride *= launch.batch[i]) {
      out_strides[i] = stride;
      const bool forwards = launch.a.batch_strides[i] >= 0 && launch.b.batch_strides[i] >= 0;
      if (forwards && launch.batch[i] > size) {
        axis = i;
        size = launch.batch[i];
      }
    }
  }

  Strides out_strides;
  std::optional<std::size_t> axis;
  std::int64_t size = 1;
};

BlasMatrix describe(const MatmulLaunch& launch, const Batching& batching,
                    const MatrixOperand& matrix, Dtype dtype, std::int64_t rows,
                    std::int64_t columns) {
  // The stride of an axis of one element means nothing, and the library checks it all the same.
  const bool row_major =
      (matrix.column_stride == 1 || columns == 1) && (matrix.row_stride >= columns || rows == 1);
  const std::int64_t lines = row_major ? rows : columns;
  const std::int64_t run = row_major ? columns : rows;
  const std::int64_t stride = row_major ? matrix.row_stride : matrix.column_stride;

  const auto element_bytes = static_cast<std::int64_t>(size_of(dtype));
  Alignment alignment;
  alignment.include(matrix.data);
  alignment.include(lines, stride * element_bytes);
  for (std::size_t i = 0; i < launch.batch.size(); ++i) {
    alignment.include(launch.batch[i], matrix.batch_strides[i] * element_bytes);
  }
  return {.dtype = dtype,
          .transposed = !row_major,
          .leading_stride = lines == 1 ? run : stride,
          .batch_stride = batching.axis ? matrix.batch_strides[*batching.axis] : 0,
          .alignment_bytes = static_cast<std::uint32_t>(alignment.bytes())};
}

BlasProblem describe(const MatmulLaunch& launch, const Batching& batching) {
  const MatrixOperand out{launch.out, launch.n, 1, batching.out_strides};
  return {.dtype = launch.dtype,
          .batch = static_cast<std::int32_t>(std::min(batching.size, largest_batch)),
          .m = launch.m,
          .n = launch.n,
          .k = launch.k,
          .a = describe(launch, batching, launch.a, launch.dtype, launch.m, launch.k),
          .b = describe(launch, batching, launch.b, launch.dtype, launch.k, launch.n),
          .out = describe(launch, batching, out, launch.out_dtype(), launch.m, launch.n)};
}

/// Its pipeline takes (a, b, out, addend) and then the workspace, if it needs one.
struct PreparedMatmul {
  Pipeline pipeline;
  std::size_t workspace_bytes;
};

class CudaGemm final : public GemmBackend {
 public:
  explicit CudaGemm(const Device& device)
      : device_(device.id()), context_(static_cast<CUcontext>(device.native_handle())) {}

  [[nodiscard]] std::int64_t calls_for(const MatmulLaunch& layout, bool /*adds*/) const override {
    const std::int64_t size = Batching(layout).size;
    return element_count(layout.batch) / size * ceil_div(size, largest_batch);
  }

  void encode_wgmma(Encoder& encoder, const GemmEncoding& gemm) const override {
    wgmma_.encode(encoder, gemm);
  }

  bool encode(Encoder& encoder, const MatmulLaunch& launch, const Addend& addend) const override {
    const Batching batching(launch);
    BlasProblem problem = describe(launch, batching);
    problem.addend = addend.form;
    const bool adds = addend.form != Addend::Form::None;
    if (adds &&
        (launch.keeps_float32 || address_of(*addend.data.buffer, addend.data.offset) % 16 != 0))
      return false;
    if (std::max({launch.m, launch.n, launch.k, problem.a.leading_stride,
                  problem.b.leading_stride}) > largest_size) {
      return false;
    }
    const std::optional<PreparedMatmul> full = prepare(problem);
    problem.batch = static_cast<std::int32_t>((batching.size - 1) % largest_batch + 1);
    const std::optional<PreparedMatmul> last =
        batching.size > largest_batch ? prepare(problem) : full;
    if (!full || !last) return false;

    const std::size_t workspace_bytes = std::max(full->workspace_bytes, last->workspace_bytes);
    const Location workspace = workspace_bytes > 0 ? encoder.scratch(workspace_bytes) : Location{};
    // The calls are the points of the batch, with the library's axis taken in runs.
    Shape calls = launch.batch;
    if (batching.axis) calls[*batching.axis] = ceil_div(batching.size, largest_batch);
    const std::int64_t count = element_count(calls);
    const Work whole = work_of(launch);
    for (std::int64_t call = 0; call < count; ++call) {
      std::array<Arg, 5> args{launch.a.data.read(), launch.b.data.read(), launch.out.write(),
                              adds ? addend.data.read() : unused_argument(*launch.out.buffer)};
      const bool is_last = move_to_call(launch, batching, calls, call, args);
      if (workspace_bytes > 0) args[4] = workspace.write();
      encoder.commands().dispatch((is_last ? last : full)->pipeline, {}, {},
                                  std::span(args).first(workspace_bytes > 0 ? 5 : 4),
                                  {whole.bytes / count, whole.flops / count});
    }
    return true;
  }

 private:
  // Says whether the call has the last run of the library's axis.
  static bool move_to_call(const MatmulLaunch& launch, const Batching& batching, const Shape& calls,
                           std::int64_t call, std::span<Arg> args) {
    bool is_last = true;
    for (std::size_t i = calls.size(); i-- > 0; call /= calls[i]) {
      std::int64_t position = call % calls[i];
      if (i == batching.axis) {
        is_last = position == calls[i] - 1;
        position *= largest_batch;
      }
      args[0].offset += position * launch.a.batch_strides[i] * size_of(launch.dtype);
      args[1].offset += position * launch.b.batch_strides[i] * size_of(launch.dtype);
      args[2].offset += position * batching.out_strides[i] * size_of(launch.out_dtype());
    }
    return is_last;
  }

  std::optional<PreparedMatmul> prepare(const BlasProblem& problem) const {
    return plans_.get(problem, [&] { return build(problem); });
  }

  std::optional<PreparedMatmul> build(const BlasProblem& problem) const {
    if (Loaded<BlasApi>::find() == nullptr) {
      debug_log("a matmul takes ferrule's own kernel: " + Loaded<BlasApi>::failure());
      return std::nullopt;
    }
    const ContextScope scope(context_);
    if (!handle_) handle_ = make_blas_handle(context_);
    const auto plan = std::make_shared<const BlasPlan>(handle_, problem);
    if (!plan->is_supported()) {
      debug_log("a matmul takes ferrule's own kernel: cuBLASLt has none for it");
      return std::nullopt;
    }
    const auto run = [plan](const Launch& launch, void* stream) {
      plan->run(launch.args[0].address, launch.args[1].address, launch.args[3].address,
                launch.args[2].address, launch.args.size() > 4 ? launch.args[4].address : nullptr,
                static_cast<CUstream>(stream));
    };
    return PreparedMatmul{function_pipeline(fmt::format("matmul_{}", name_of(problem.dtype)),
                                            {.device = device_, .only_enqueues = true}, run),
                          plan->workspace_bytes()};
  }

  WgmmaGemm wgmma_;
  DeviceId device_;
  CUcontext context_;
  RecentCache<BlasProblem, std::optional<PreparedMatmul>> plans_{most_plans};
  mutable BlasHandle handle_;  ///< Made under the lock of `plans_`.
};

}  // namespace
}  // namespace cuda

std::unique_ptr<GemmBackend> make_cuda_gemm(const Device& device) {
  return std::make_unique<cuda::CudaGemm>(device);
}

}  // namespace ferrule::detail
