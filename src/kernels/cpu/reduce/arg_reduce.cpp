// The index of the extreme value along an axis.
//
// The axis is taken a block at a time. The loops of fused programs find each block's extreme, and
// only the best block is searched for its index.
#include <algorithm>

#include "base/cancellation.h"
#include "kernels/cpu/copy/copy.h"
#include "kernels/cpu/elementwise/loops.h"
#include "kernels/cpu/elementwise/scalar_ops.h"
#include "kernels/cpu/kernels.h"
#include "kernels/cpu/support.h"
#include "kernels/launches/reduce.h"

namespace ferrule::detail::cpu {
namespace {

constexpr std::int64_t block_length = 512;
/// The least that pays for handing a task to another thread, in elements.
constexpr std::int64_t task_elements = 64 * 1024;

/// The arguments are the input, the output and this.
struct Plan {
  ArgReduceOp op;
  Dtype dtype;
  std::int64_t rows;
  std::int64_t length;
  std::int64_t stride;
  Domain<1> kept;
};

template <typename T>
class Searcher {
  using Value = std::conditional_t<is_half_type<T>, float,
                                   std::conditional_t<std::is_same_v<T, bool>, std::uint8_t, T>>;

 public:
  struct Found {
    Value value;
    std::int64_t index;
  };

  explicit Searcher(const Plan& plan) : plan_(plan) {
    const ReduceOp op = plan.op == ArgReduceOp::ArgMax ? ReduceOp::Max : ReduceOp::Min;
    reduce_ = reduce_loops(op, dtype_of<Value>()).rows;
    if (is_half_type<T>) widen_ = vector_map_loop(MapOp::Cast, plan.dtype, Dtype::Float32);
  }

  [[nodiscard]] bool beats(Value a, Value b) const {
    if (scalar::is_nan(b)) return false;
    return scalar::is_nan(a) || (plan_.op == ArgReduceOp::ArgMax ? a > b : a < b);
  }

  Found search(const T* row, std::int64_t begin, std::int64_t end) {
    Found best{{}, begin};
    for (std::int64_t first = begin; first < end && end - begin > 1; first += block_length) {
      cancellation_point();
      const std::int64_t count = std::min(block_length, end - first);
      Value extreme;
      reduce_(reinterpret_cast<std::byte*>(&extreme), dense(row, first, count), 1, count);
      if (first == begin || beats(extreme, best.value)) best = {extreme, first};
    }
    if (end - begin == 1) best.value = at(row, begin);
    while (best.index + 1 < end && beats(best.value, at(row, best.index))) ++best.index;
    return best;
  }

 private:
  [[nodiscard]] Value at(const T* row, std::int64_t index) const {
    if constexpr (std::is_same_v<T, bool>) {
      return reinterpret_cast<const std::uint8_t*>(row)[index * plan_.stride];
    } else {
      return static_cast<Value>(row[index * plan_.stride]);
    }
  }

  const std::byte* dense(const T* row, std::int64_t first, std::int64_t count) {
    const auto* data = reinterpret_cast<const std::byte*>(row + first * plan_.stride);
    if (plan_.stride != 1 || (widen_ != nullptr && count % granule != 0)) {
      copy_tile(gathered_.data(), {0, 1}, data, {0, plan_.stride}, {1, count}, sizeof(T));
      data = gathered_.data();
    }
    if (widen_ == nullptr) return data;
    const Source source{data, 1};
    widen_(widened_.data(), &source, round_up(count, granule));
    return widened_.data();
  }

  const Plan& plan_;
  ReduceLoop reduce_;
  MapLoop widen_ = nullptr;
  alignas(line_bytes) std::array<std::byte, block_length * sizeof(T)> gathered_;
  alignas(line_bytes) std::array<std::byte, block_length * sizeof(float)> widened_;
};

template <typename T>
void run_as(const Launch& launch, const Plan& plan) {
  constexpr std::int64_t most_parts = 32;
  const auto row_at = [&](std::int64_t row) {
    return launch.pointer<const T>(0) + plan.kept.offsets(row)[0];
  };
  auto* out = launch.pointer<std::uint32_t>(1);
  const std::int64_t parts = std::min(most_parts, plan.length / task_elements);
  if (parts <= plan.rows) {
    parallel_ranges(
        plan.rows, task_elements / (plan.length + 256), [&](std::int64_t begin, std::int64_t end) {
          Searcher<T> searcher(plan);
          for (std::int64_t row = begin; row < end; ++row) {
            out[row] =
                static_cast<std::uint32_t>(searcher.search(row_at(row), 0, plan.length).index);
          }
        });
    return;
  }
  for (std::int64_t row = 0; row < plan.rows; ++row) {
    std::array<typename Searcher<T>::Found, most_parts> found;
    parallel_for(parts, [&](std::int64_t part) {
      found[part] = Searcher<T>(plan).search(row_at(row), plan.length * part / parts,
                                             plan.length * (part + 1) / parts);
    });
    const Searcher<T> judge(plan);
    for (std::int64_t part = 1; part < parts; ++part) {
      if (judge.beats(found[part].value, found[0].value)) found[0] = found[part];
    }
    out[row] = static_cast<std::uint32_t>(found[0].index);
  }
}

void run(const Launch& launch) {
  const auto& plan = launch.value<Plan>(2);
  visit_dtype(plan.dtype, [&]<typename T>(std::type_identity<T>) {
    if constexpr (!is_complex_type<T>) run_as<T>(launch, plan);
  });
}

}  // namespace

void CpuKernels::arg_reduce(Encoder& encoder, const ArgReduceLaunch& launch) const {
  static const auto& largest = *new PipelinesByDtype("argmax", run);
  static const auto& smallest = *new PipelinesByDtype("argmin", run);
  Plan plan{launch.op,        launch.dtype,       element_count(launch.shape),
            launch.axis_size, launch.axis_stride, {}};
  for (std::size_t axis = 0; axis < launch.shape.size(); ++axis) {
    plan.kept.add_axis(launch.shape[axis], {launch.input.strides[axis]});
  }
  const std::uint64_t elements = product(plan.rows, plan.length);
  encoder.commands().dispatch(
      (launch.op == ArgReduceOp::ArgMax ? largest : smallest)[launch.dtype], {}, {},
      {launch.input.data.read(), launch.out.write(), plan.kept.trimmed(plan)},
      {elements * size_of(launch.dtype) + product(plan.rows, sizeof(std::uint32_t)), elements});
}

}  // namespace ferrule::detail::cpu
