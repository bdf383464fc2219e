// What all CPU kernels share: their pipelines, their working memory and walks over indices.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>
#include <span>
#include <string>
#include <type_traits>
#include <vector>

#include "base/sizes.h"
#include "base/thread_pool.h"
#include "ferrule/dtype.h"
#include "ferrule/shape.h"
#include "runtime/compile/kernel.h"

namespace ferrule::detail::cpu {

/// A kernel that is dispatched as one thread, and spreads itself over the pool.
Pipeline host_pipeline(std::string name, std::function<void(const Launch&)> function);

/// One kernel under a name for each dtype, such as "matmul_float32", so profiles tell them apart.
/// Kernels keep theirs for ever, as a thread may still be recording when the process exits.
class PipelinesByDtype {
 public:
  PipelinesByDtype(const std::string& name, void (*function)(const Launch&));
  const Pipeline& operator[](Dtype dtype) const {
    return pipelines_[static_cast<std::size_t>(dtype)];
  }

 private:
  std::vector<Pipeline> pipelines_;
};

inline constexpr std::size_t workspace_bytes = 368 * kibibyte;
/// The calling thread's own block, aligned to a line. A task may use all of it until it returns.
std::byte* thread_workspace();

/// Calls `body(item)` for each item below `count`. A task takes `grain` of them or more.
template <typename Body>
void parallel_items(std::int64_t count, std::int64_t grain, const Body& body) {
  parallel_ranges(count, grain, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t item = begin; item < end; ++item) body(item);
  });
}

/// The SIMD targets that are built and that this processor has, as Highway's bits, best first.
std::vector<std::int64_t> simd_targets();
/// For tests: kernels made from now on use this target, or the best one if it is 0.
void select_simd_target(std::int64_t target);

/// Calls `visit(std::type_identity<T>{})` with the unsigned integer of that size.
template <typename Visitor>
decltype(auto) visit_width(std::size_t size_bytes, const Visitor& visit) {
  switch (size_bytes) {
    case 1: return visit(std::type_identity<std::uint8_t>{});
    case 2: return visit(std::type_identity<std::uint16_t>{});
    case 4: return visit(std::type_identity<std::uint32_t>{});
    default: return visit(std::type_identity<std::uint64_t>{});
  }
}

/// The same for float32, float16 and bfloat16.
template <typename Visitor>
decltype(auto) visit_float(Dtype dtype, const Visitor& visit) {
  if (dtype == Dtype::Float16) return visit(std::type_identity<Float16>{});
  if (dtype == Dtype::BFloat16) return visit(std::type_identity<BFloat16>{});
  return visit(std::type_identity<float>{});
}

/// And for float64 too.
template <typename Visitor>
decltype(auto) visit_real(Dtype dtype, const Visitor& visit) {
  return dtype == Dtype::Float64 ? visit(std::type_identity<double>{}) : visit_float(dtype, visit);
}

/// A shape and the strides of `Count` operands over it, in a form that can be passed inline.
template <std::size_t Count>
class Domain {
 public:
  using Offsets = std::array<std::int64_t, Count>;

  void add_axis(std::int64_t size, const Offsets& strides) { axes_[rank_++] = {size, strides}; }

  /// The offsets of the point that comes `index`-th in row-major order.
  [[nodiscard]] Offsets offsets(std::int64_t index) const {
    Offsets result{};
    for (std::size_t axis = rank_; axis-- > 0 && index != 0;) {
      const std::int64_t position = index % axes_[axis].size;
      index /= axes_[axis].size;
      for (std::size_t i = 0; i < Count; ++i) result[i] += position * axes_[axis].strides[i];
    }
    return result;
  }

  /// For a struct that ends in this domain: the struct without the axes that are not in use.
  template <typename Owner>
  [[nodiscard]] Arg trimmed(const Owner& owner) const {
    static_assert(std::is_trivially_copyable_v<Owner>);
    return Arg::bytes(&owner, reinterpret_cast<const std::byte*>(axes_.data() + rank_) -
                                  reinterpret_cast<const std::byte*>(&owner));
  }

 private:
  struct Axis {
    std::int64_t size;
    Offsets strides;
  };
  std::size_t rank_ = 0;
  std::array<Axis, max_rank> axes_;
};

/// Of the type that a GEMM in this dtype accumulates in.
constexpr std::int64_t accumulator_bytes(Dtype dtype) { return dtype == Dtype::Float64 ? 8 : 4; }

/// The length of the fewest equal pieces of at most `limit`, rounded up to a multiple of `step`.
constexpr std::int64_t equal_piece(std::int64_t length, std::int64_t limit, std::int64_t step = 1) {
  return round_up(ceil_div(length, ceil_div(length, limit > 1 ? limit : 1)), step);
}

/// How many elements an operand has over a shape, not counting those that broadcasting repeats.
inline std::uint64_t distinct_elements(const Shape& shape, const Strides& strides) {
  std::uint64_t count = 1;
  for (std::size_t axis = 0; axis < shape.size(); ++axis)
    count *= strides[axis] != 0 ? shape[axis] : 1;
  return count;
}

template <typename... Factors>
constexpr std::uint64_t product(Factors... factors) {
  return (static_cast<std::uint64_t>(factors) * ...);
}

}  // namespace ferrule::detail::cpu
