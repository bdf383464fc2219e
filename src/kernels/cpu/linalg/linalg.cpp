// Chooses a method for a batch of problems, and spreads them over the pool.
#include <complex>
#include <optional>
#include <utility>

#include "base/cancellation.h"
#include "kernels/cpu/copy/copy.h"
#include "kernels/cpu/kernels.h"
#include "kernels/cpu/linalg/lapack.h"
#include "kernels/cpu/linalg/problems.h"
#include "kernels/cpu/support.h"
#include "kernels/launches/linalg.h"
#include "kernels/linalg/workspace.h"

namespace ferrule::detail::cpu {
namespace {

/// A problem with more multiplications than about these gets LAPACK's own threads. Smaller ones
/// share out the pool's.
constexpr std::int64_t most_work_for_a_thread = 400 * 400 * 400;
constexpr std::int64_t task_elements = 1024;

struct Plan {
  LinalgShape shape;
  shader::MatrixBatch batch;
  Method method;
  std::int64_t scratch_bytes;  ///< Of one thread.
  std::int64_t grain;
  bool keeps_lapack_single;
};

/// Up to these sizes a call of LAPACK takes longer than its arithmetic. Measured on Zen 5. Jacobi's
/// methods give vectors other signs than it does, so they take only batches that are worth that.
bool is_small(const LinalgShape& shape) {
  if (!has_team_routine(shape)) return false;
  if (shape.is_spectral()) return shape.most() <= 6 && shape.count >= 64;
  return shape.rows * (shape.columns + shape.sides) <= 12 * 12;
}

void run(const Launch& launch) {
  const auto& plan = launch.value<Plan>(5);
  const shader::MatrixBatch& sizes = plan.batch;
  const auto item = static_cast<std::int64_t>(size_of(plan.shape.dtype));
  std::optional<lapack::SingleThreaded> single;
  if (plan.keeps_lapack_single) single.emplace();
  parallel_ranges(sizes.count, plan.grain, [&](std::int64_t begin, std::int64_t end) {
    HostProblem problem{plan.shape, sizes.rows, sizes.columns, sizes.sides, nullptr,
                        nullptr,    sizes.a,    sizes.b,       nullptr,     {}};
    std::byte* next = launch.pointer<std::byte>(3) +
                      (end - begin == sizes.count ? 0 : pool_slot()) * plan.scratch_bytes;
    for (std::size_t area = 0; area < problem.scratches.size(); ++area)
      problem.scratches[area] = std::exchange(next, next + plan.method.scratch[area]);
    const std::size_t result_bytes = sizes.result_size * size_of(plan.shape.result_dtype());
    for (std::int64_t index = begin; index < end; ++index) {
      cancellation_point();
      problem.a = launch.pointer<std::byte>(0) + index * sizes.a.batch * item;
      problem.b = launch.pointer<std::byte>(1) + index * sizes.b.batch * item;
      problem.out = launch.pointer<std::byte>(2) + index * result_bytes;
      const shader::Fault fault = plan.method.run(problem);
      if (fault == shader::Fault::None) continue;
      std::memset(problem.out, 0, result_bytes);
      __atomic_store_n(launch.pointer<std::int64_t>(4), static_cast<int>(fault), __ATOMIC_RELAXED);
    }
  });
}

}  // namespace

template <typename T>
void copy_to_columns(shader::Matrix<T*> to, HostProblem::Input<T> from, int rows, int columns) {
  constexpr std::int64_t strip = 64;
  parallel_items(ceil_div<std::int64_t>(columns, strip), 1024 / rows, [&](std::int64_t index) {
    const auto first = static_cast<int>(index * strip);
    copy_tile(reinterpret_cast<std::byte*>(&to(0, first)), {to.column, 1},
              reinterpret_cast<const std::byte*>(&from(0, first)), {from.column, from.row},
              {std::min<std::int64_t>(strip, columns - first), rows}, sizeof(T));
  });
}
template void copy_to_columns(shader::Matrix<float*>, HostProblem::Input<float>, int, int);
template void copy_to_columns(shader::Matrix<double*>, HostProblem::Input<double>, int, int);
template void copy_to_columns(shader::Matrix<std::complex<float>*>,
                              HostProblem::Input<std::complex<float>>, int, int);

void CpuKernels::linalg(Encoder& encoder, const LinalgLaunch& launch) const {
  static const auto& pipelines = *new PipelinesByDtype("linalg", run);
  const LinalgShape& shape = launch.shape;
  const std::int64_t elements = shape.rows * (shape.columns + shape.sides);
  const bool is_light = elements * (shape.is_triangular_solve() ? std::min(shape.rows, shape.sides)
                                                                : shape.least()) <=
                        most_work_for_a_thread;
  const bool in_parallel = shape.count > 1 && is_light;
  Plan plan{shape,
            launch.batch(),
            is_small(shape)       ? small_matrix_method(shape)
            : shape.is_spectral() ? spectral_method(shape)
                                  : elimination_method(shape),
            0,
            in_parallel ? task_elements / elements : shape.count,
            (is_light || shares_sides(shape)) && !is_small(shape)};
  for (std::int64_t& bytes : plan.method.scratch)
    plan.scratch_bytes += bytes = round_up<std::int64_t>(bytes, line_bytes);
  const Location scratch = encoder.scratch(std::max<std::int64_t>(plan.scratch_bytes, 1) *
                                           (in_parallel ? pool_size() : 1));
  encoder.commands().dispatch(pipelines[shape.dtype], {}, {},
                              {launch.a.read(), launch.b.read(), launch.out.write(),
                               scratch.write(), launch.fault_argument(), Arg::value(plan)},
                              launch.work());
}

}  // namespace ferrule::detail::cpu
