// Convolutions by cuDNN.
#include <fmt/format.h>

#include <algorithm>

#include "base/environment.h"
#include "base/sizes.h"
#include "kernels/gpu/cuda/library_calls.h"
#include "runtime/kernel.h"
#include "runtime/shared_library.h"

namespace ferrule::detail::cuda {
namespace {

template <typename Pointer>
using Owned = std::unique_ptr<std::remove_pointer_t<Pointer>, int (*)(Pointer)>;

template <typename Pointer>
Owned<Pointer> make(int (*create)(Pointer*), int (*destroy)(Pointer)) {
  Pointer made = nullptr;
  check_dnn(create(&made), "describe a convolution");
  return {made, destroy};
}

/// The library pads both ends of an axis alike, and counts in 32 bits.
bool suits_library(const ConvolutionShape& shape) {
  return shape.elements() <= INT32_MAX &&
         std::all_of(shape.axes.begin(), shape.axes.end(), [](const ConvolutionAxis& axis) {
           const std::int64_t spare = axis.input + 2 * axis.padding - axis.reach();
           return spare >= 0 && spare < axis.stride &&
                  std::max({axis.stride, axis.dilation, axis.reach()}) <= INT32_MAX;
         });
}

class ConvolutionPlan {
 public:
  ConvolutionPlan(DnnHandle handle, const ConvolutionShape& shape)
      : handle_(std::move(handle)), doubles_(shape.dtype == Dtype::Float64) {
    supported_ = describe(shape) && choose_algorithm(shape);
  }

  [[nodiscard]] bool is_supported() const { return supported_; }
  [[nodiscard]] std::size_t workspace_bytes() const { return workspace_bytes_; }

  void run(const Launch& launch, Stream stream) const {
    static constexpr float singles[] = {0, 1};
    static constexpr double doubles[] = {0, 1};
    const auto number = [&](int value) {
      return doubles_ ? static_cast<const void*>(doubles + value) : singles + value;
    };
    check_dnn(dnn().set_stream(handle_.get(), stream), "take a stream");
    check_dnn(dnn().convolve(handle_.get(), number(1), input_.get(), launch.args[0].address,
                             weights_.get(), launch.args[1].address, convolution_.get(), algorithm_,
                             workspace_bytes_ > 0 ? launch.args[3].address : nullptr,
                             workspace_bytes_, number(0), out_.get(), launch.args[2].address),
              "convolve");
  }

 private:
  bool describe(const ConvolutionShape& shape) {
    using enum DnnApi::DataType;
    const DnnApi::DataType summed = doubles_ ? Float64 : Float32;
    const DnnApi::DataType type = shape.dtype == Dtype::Float16    ? Float16
                                  : shape.dtype == Dtype::BFloat16 ? BFloat16
                                                                   : summed;
    const int rank = shape.axes[0] == ConvolutionAxis{} ? 2 : 3;
    const auto list = [&](std::initializer_list<std::int64_t> leading,
                          std::int64_t ConvolutionAxis::*size) {
      std::vector<int> numbers(leading.begin(), leading.end());
      for (int axis = 3 - rank; axis < 3; ++axis)
        numbers.push_back(static_cast<int>(shape.axes[axis].*size));
      return numbers;
    };
    constexpr int format = DnnApi::channels_last;
    return dnn().tensor_set(input_.get(), format, type, rank + 2,
                            list({shape.batch, shape.channels}, &ConvolutionAxis::input).data()) ==
               0 &&
           dnn().tensor_set(out_.get(), format, type, rank + 2,
                            list({shape.batch, shape.filters}, &ConvolutionAxis::output).data()) ==
               0 &&
           dnn().filter_set(
               weights_.get(), type, format, rank + 2,
               list({shape.filters, shape.channels / shape.groups}, &ConvolutionAxis::taps)
                   .data()) == 0 &&
           dnn().convolution_set(convolution_.get(), rank,
                                 list({}, &ConvolutionAxis::padding).data(),
                                 list({}, &ConvolutionAxis::stride).data(),
                                 list({}, &ConvolutionAxis::dilation).data(),
                                 DnnApi::cross_correlation, summed) == 0 &&
           dnn().convolution_set_groups(convolution_.get(), static_cast<int>(shape.groups)) == 0 &&
           dnn().convolution_set_math(convolution_.get(), is_half(shape.dtype)
                                                              ? DnnApi::Math::TensorCores
                                                              : DnnApi::Math::FullPrecision) == 0;
  }

  /// The workspace counts against the memory limit, so it stays near the size of the operands.
  bool choose_algorithm(const ConvolutionShape& shape) {
    const std::size_t limit = 2 * shape.elements() * size_of(shape.dtype) + 4 * mebibyte;
    std::array<DnnApi::Choice, 16> choices{};
    int found = 0;
    if (dnn().choices(handle_.get(), input_.get(), weights_.get(), convolution_.get(), out_.get(),
                      choices.size(), &found, choices.data()) != 0)
      return false;
    return std::any_of(choices.begin(), choices.begin() + found, [&](const DnnApi::Choice& choice) {
      algorithm_ = choice.algorithm;
      return choice.status == 0 && algorithm_ < DnnApi::first_indirect_algorithm &&
             dnn().workspace(handle_.get(), input_.get(), weights_.get(), convolution_.get(),
                             out_.get(), algorithm_, &workspace_bytes_) == 0 &&
             workspace_bytes_ <= limit;
    });
  }

  DnnHandle handle_;
  bool doubles_;
  Owned<DnnApi::Tensor> input_ = make(dnn().tensor_create, dnn().tensor_destroy);
  Owned<DnnApi::Tensor> out_ = make(dnn().tensor_create, dnn().tensor_destroy);
  Owned<DnnApi::Filter> weights_ = make(dnn().filter_create, dnn().filter_destroy);
  Owned<DnnApi::Convolution> convolution_ =
      make(dnn().convolution_create, dnn().convolution_destroy);
  int algorithm_ = 0;
  std::size_t workspace_bytes_ = 0;
  bool supported_ = false;
};

}  // namespace

std::optional<LibraryCall> prepare_convolution(const Device& device, DnnHandle& handle,
                                               const ConvolutionShape& shape) {
  if (!suits_library(shape)) return std::nullopt;
  if (Loaded<DnnApi>::find() == nullptr) {
    debug_log("a convolution runs as matrix products: " + Loaded<DnnApi>::failure());
    return std::nullopt;
  }
  const ContextScope scope(static_cast<Context>(device.native_handle()));
  if (!handle) handle = make_dnn_handle(device);
  const auto plan = std::make_shared<const ConvolutionPlan>(handle, shape);
  if (!plan->is_supported()) {
    debug_log("a convolution runs as matrix products: cuDNN has no kernel for it");
    return std::nullopt;
  }
  const auto run = [plan](const Launch& launch, void* stream) {
    plan->run(launch, static_cast<Stream>(stream));
  };
  return LibraryCall{function_pipeline(fmt::format("convolution_{}", name_of(shape.dtype)),
                                       {.device = device.id()}, run),
                     plan->workspace_bytes()};
}

}  // namespace ferrule::detail::cuda
