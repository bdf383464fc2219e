// A kernel that is ready to dispatch.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <variant>
#include <vector>

namespace ferrule {

namespace detail {
class Kernel;
}

/// A value that a library kernel is specialised on.
struct Constant {
  int index;
  std::variant<bool, int> value;
};
using Constants = std::vector<Constant>;

/// Cheap to copy.
class Pipeline {
 public:
  explicit Pipeline(std::shared_ptr<const detail::Kernel> kernel) : kernel_(std::move(kernel)) {}

  [[nodiscard]] const std::string& name() const noexcept;
  [[nodiscard]] std::uint32_t max_threads_per_threadgroup() const noexcept;
  /// How many threads run in lockstep: a warp or a SIMD group on a GPU, 1 on the CPU.
  [[nodiscard]] std::uint32_t execution_width() const noexcept;
  /// Whether both handles lead to one compiled kernel.
  [[nodiscard]] bool same_as(const Pipeline& other) const noexcept {
    return kernel_ == other.kernel_;
  }

  [[nodiscard]] const std::shared_ptr<const detail::Kernel>& kernel() const noexcept {
    return kernel_;
  }

 private:
  std::shared_ptr<const detail::Kernel> kernel_;
};

}  // namespace ferrule
