#include "runtime/compile/kernel.h"

namespace ferrule {
namespace detail {
namespace {

class FunctionKernel final : public Kernel {
 public:
  using Function = std::function<void(const Launch&, void*)>;

  FunctionKernel(std::string name, KernelTraits traits, Function function)
      : Kernel(std::move(name), std::move(traits)), function_(std::move(function)) {}

  void launch(const Launch& launch, void* native_queue) const override {
    function_(launch, native_queue);
  }

 private:
  Function function_;
};

}  // namespace

Pipeline function_pipeline(std::string name, KernelTraits traits,
                           std::function<void(const Launch&, void* native_queue)> function) {
  return Pipeline(
      std::make_shared<FunctionKernel>(std::move(name), std::move(traits), std::move(function)));
}

}  // namespace detail

const std::string& Pipeline::name() const noexcept { return kernel_->name(); }

std::uint32_t Pipeline::max_threads_per_threadgroup() const noexcept {
  return kernel_->traits().max_threads_per_threadgroup;
}

std::uint32_t Pipeline::execution_width() const noexcept {
  return kernel_->traits().execution_width;
}

}  // namespace ferrule
