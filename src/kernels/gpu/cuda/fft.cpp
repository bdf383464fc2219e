// Fourier transforms by cuFFT.
#include <fmt/format.h>

#include "base/environment.h"
#include "ferrule/error.h"
#include "kernels/gpu/cuda/library_calls.h"
#include "kernels/launches/fft.h"
#include "runtime/compile/kernel.h"
#include "runtime/cuda/fft_api.h"
#include "runtime/process/shared_library.h"

namespace ferrule::detail::cuda {
namespace {

const FftApi& library() { return Loaded<FftApi>::get(); }

void check_status(int status, std::string_view action) {
  if (status == 0) return;
  const std::string message = fmt::format("cuFFT could not {}: error {}", action, status);
  if (status == FftApi::allocation_failed) throw OutOfMemory(message);
  throw BackendError(message);
}

class FftPlan {
 public:
  explicit FftPlan(CUcontext context) : context_(context) {
    check_status(library().cufftCreate(&handle_), "make a plan");
  }
  FftPlan(const FftPlan&) = delete;
  FftPlan& operator=(const FftPlan&) = delete;
  ~FftPlan() {
    release_in(context_, [&] { library().cufftDestroy(handle_); });
  }

  /// Gives the size of its workspace, or none if the library refuses the shape.
  [[nodiscard]] std::optional<std::size_t> make(const FftShape& shape) const {
    check_status(library().cufftSetAutoAllocation(handle_, 0), "make a plan");
    std::array<FftApi::Size, 3> lengths{shape.lengths[0], shape.lengths[1], shape.lengths[2]};
    // Without sizes, the library takes the lines as dense rows and ignores the strides.
    FftApi::Size* const sizes = shape.inner > 1 ? lengths.data() : nullptr;
    const cufftType type = shape.kind == FftKind::RealForward   ? cufftType::FromReal
                           : shape.kind == FftKind::RealInverse ? cufftType::ToReal
                                                                : cufftType::Complex;
    std::size_t workspace_bytes = 0;
    const int status = library().cufftMakePlanMany64(handle_, shape.rank, lengths.data(), sizes,
                                                     shape.inner, 1, sizes, shape.inner, 1, type,
                                                     shape.outer * shape.inner, &workspace_bytes);
    if (status == FftApi::allocation_failed) check_status(status, "make a plan");
    return status == 0 ? std::optional(workspace_bytes) : std::nullopt;
  }

  void run(const Launch& launch, CUstream stream, bool inverse) const {
    check_status(library().cufftSetStream(handle_, stream), "take a stream");
    if (launch.args.size() > 2)
      check_status(library().cufftSetWorkArea(handle_, launch.args[2].address),
                   "take its workspace");
    check_status(library().cufftXtExec(handle_, launch.args[0].address, launch.args[1].address,
                                       inverse ? FftApi::inverse : FftApi::forward),
                 "transform");
  }

 private:
  CUcontext context_;
  int handle_ = 0;
};

}  // namespace

std::optional<LibraryCall> prepare_fft(const Device& device, const FftShape& shape) {
  // The library has one axis for its batch.
  if (shape.inner > 1 && (shape.outer > 1 || is_real(shape.kind))) return std::nullopt;
  // Its plan for several axes is the slower way where one has a large prime factor.
  if (shape.rank > 1 && !is_smooth(shape.points())) return std::nullopt;
  if (Loaded<FftApi>::find() == nullptr) {
    debug_log("a Fourier transform runs as matmuls: " + Loaded<FftApi>::failure());
    return std::nullopt;
  }
  auto* const context = static_cast<CUcontext>(device.native_handle());
  const ContextScope scope(context);
  const auto plan = std::make_shared<const FftPlan>(context);
  const std::optional<std::size_t> workspace_bytes = plan->make(shape);
  if (!workspace_bytes) return std::nullopt;
  const auto run = [plan, inverse = is_inverse(shape.kind)](const Launch& launch, void* stream) {
    plan->run(launch, static_cast<CUstream>(stream), inverse);
  };
  return LibraryCall{function_pipeline("fft", {.device = device.id()}, run), *workspace_bytes};
}

}  // namespace ferrule::detail::cuda
