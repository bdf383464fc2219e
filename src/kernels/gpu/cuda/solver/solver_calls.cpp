#include "kernels/gpu/cuda/solver/solver_calls.h"

#include <fmt/format.h>

#include <mutex>

#include "base/environment.h"
#include "base/sizes.h"
#include "ferrule/error.h"
#include "runtime/compile/kernel.h"
#include "runtime/cuda/solver_api.h"
#include "runtime/process/shared_library.h"

namespace ferrule::detail::cuda {
namespace {

using enum LinalgRoutine;
using Api = SolverApi;

/// What cuBLAS may use for a triangular solve.
constexpr std::size_t blas_workspace_bytes = 4 * mebibyte;

const Api& library() { return Loaded<Api>::get(); }

void check(int status, int allocation_failed, std::string_view name) {
  if (status == 0) return;
  const std::string message = fmt::format("{} failed with error {}", name, status);
  if (status == allocation_failed) throw OutOfMemory(message);
  throw BackendError(message);
}
void check_solver(int status) { check(status, Api::solver_allocation_failed, "cuSOLVER"); }
void check_blas(int status) { check(status, Api::blas_allocation_failed, "cuBLAS"); }

}  // namespace

class Solvers {
 public:
  explicit Solvers(CUcontext its_context) : context(its_context) {}
  Solvers(const Solvers&) = delete;
  Solvers& operator=(const Solvers&) = delete;
  ~Solvers() {
    release_in(context, [&] {
      if (options != nullptr) library().cusolverDnDestroyParams(options);
      if (jacobi != nullptr) library().cusolverDnDestroyGesvdjInfo(jacobi);
      if (solver != nullptr) library().cusolverDnDestroy(solver);
      if (blas != nullptr) library().cublasDestroy(blas);
    });
  }

  /// Each handle takes memory of the device, so only that which the shape needs is made.
  void open(const LinalgShape& shape) {
    if (shape.is_triangular_solve()) {
      if (blas == nullptr) check_blas(library().cublasCreate(&blas));
      return;
    }
    if (solver == nullptr) check_solver(library().cusolverDnCreate(&solver));
    if (options == nullptr) check_solver(library().cusolverDnCreateParams(&options));
    if (jacobi == nullptr) check_solver(library().cusolverDnCreateGesvdjInfo(&jacobi));
  }

  CUcontext context;
  std::mutex mutex;  ///< Sizes are asked for while the queue's thread may be in a call.
  Api::Handle solver = nullptr;
  Api::Handle blas = nullptr;
  void* options = nullptr;
  void* jacobi = nullptr;
};

namespace {

shader::SolverScratch scratch_for(const LinalgShape& shape) {
  const auto item = static_cast<std::int64_t>(size_of(shape.dtype));
  const bool copies = shape.routine == Solve || shape.routine == Determinant ||
                      (shape.is_spectral() && shape.routine != Eigh);
  // gesvdp wants room for both bases even where it gives neither.
  const std::int64_t vectors = shape.routine == Svd       ? shape.columns * shape.columns
                               : shape.routine == ThinSvd ? shape.columns * shape.least()
                               : shape.routine == Svdvals
                                   ? (shape.rows + shape.columns) * shape.least()
                               : shape.routine == Eig ? shape.rows * shape.rows
                                                      : 0;
  std::int64_t used = 0;
  const auto after = [&](std::int64_t bytes) { return used += round_up<std::int64_t>(bytes, 256); };
  const std::int64_t matrix_bytes = shape.rows * shape.columns * item;
  return {after(copies ? matrix_bytes : 0),
          after(shape.is_svd() ? matrix_bytes : 0),
          after(4),
          after(8),
          after(3 * shape.least() * 4),
          after(2 * shape.least() * item),
          after(vectors * item)};
}

/// The addresses of one problem.
struct Places {
  std::byte* out;
  std::byte* scratch;
  void* workspace;
  void* host_workspace;
};

class Plan {
 public:
  Plan(std::shared_ptr<Solvers> solvers, const LinalgShape& shape)
      : solvers_(std::move(solvers)),
        shape_(shape),
        scratch_(scratch_for(shape)),
        real_(shape.dtype == Dtype::Float64 ? 1 : 0),
        item_(size_of(shape.dtype)),
        rows_(static_cast<int>(shape.rows)),
        columns_(static_cast<int>(shape.columns)),
        least_(std::min(rows_, columns_)) {}

  [[nodiscard]] const shader::SolverScratch& scratch() const { return scratch_; }
  [[nodiscard]] std::size_t workspace_bytes() const { return device_bytes_; }

  /// False if the library refuses the shape.
  [[nodiscard]] bool find_sizes() {
    const std::lock_guard lock(solvers_->mutex);
    solvers_->open(shape_);
    if (shape_.is_triangular_solve()) device_bytes_ = blas_workspace_bytes;
    if (shape_.is_triangular_solve()) return true;
    return (shape_.is_spectral() ? find_spectral_sizes() : find_elimination_sizes()) == 0;
  }

  void run(const Launch& launch, CUstream stream, int step) const {
    const std::lock_guard lock(solvers_->mutex);
    std::vector<std::byte> host_workspace(host_bytes_);
    Places at{launch.pointer<std::byte>(0), launch.pointer<std::byte>(1),
              launch.pointer<std::byte>(1) + shape_.count * scratch_.size_bytes,
              host_workspace.data()};
    if (shape_.is_triangular_solve()) {
      check_blas(library().cublasSetStream(solvers_->blas, stream));
      check_blas(library().cublasSetWorkspace(solvers_->blas, at.workspace, device_bytes_));
      return check_blas(update(at.out, launch.pointer<std::byte>(2), launch.value<SolveUpdate>(3)));
    }
    check_solver(library().cusolverDnSetStream(solvers_->solver, stream));
    for (std::int64_t index = 0; index < shape_.count; ++index) {
      check_solver(shape_.is_svd()        ? singular(at)
                   : shape_.is_spectral() ? eigen(at)
                                          : eliminate(at, step));
      at.out += shape_.result_size() * size_of(shape_.result_dtype());
      at.scratch += scratch_.size_bytes;
    }
    // The library's copies from it may still be in flight.
    if (host_bytes_ != 0) check_solver(static_cast<int>(api().cuStreamSynchronize(stream)));
  }

 private:
  [[nodiscard]] Api::Type type() const {
    return shape_.dtype == Dtype::Complex64 ? Api::Complex64 : real_type();
  }
  [[nodiscard]] Api::Type real_type() const { return real_ == 1 ? Api::Float64 : Api::Float32; }
  [[nodiscard]] Api::Type complex_type() const {
    return real_ == 1 ? Api::Complex128 : Api::Complex64;
  }
  [[nodiscard]] Api::Job job() const {
    return shape_.has_vectors() ? Api::Vectors : Api::NoVectors;
  }
  [[nodiscard]] std::size_t variant() const { return shape_.dtype == Dtype::Complex64 ? 2 : real_; }
  [[nodiscard]] int work_count() const {
    return static_cast<int>(std::min<std::size_t>(device_bytes_ / item_, INT32_MAX));
  }

  int find_elimination_sizes() {
    const Api& api = library();
    const Api::Handle handle = solvers_->solver;
    int count = 0;
    int more = 0;
    const int status =
        shape_.routine == Cholesky
            ? api.potrf_size[real_](handle, Api::Lower, rows_, nullptr, rows_, &count)
        : shape_.routine != Qr
            ? api.getrf_size[real_](handle, rows_, columns_, nullptr, rows_, &count)
            : api.geqrf_size[real_](handle, rows_, columns_, nullptr, rows_, &count) |
                  api.orgqr_size[real_](handle, rows_, least_, least_, nullptr, rows_, nullptr,
                                        &more);
    device_bytes_ = std::max(count, more) * item_;
    return std::min(count, more) < 0 ? -1 : status;
  }

  int find_spectral_sizes() {
    const Api& api = library();
    const Api::Handle handle = solvers_->solver;
    if (shape_.is_hermitian()) {
      return api.syevd_size(handle, solvers_->options, job(), Api::Lower, rows_, type(), nullptr,
                            rows_, real_type(), nullptr, type(), &device_bytes_, &host_bytes_);
    }
    if (shape_.is_svd()) {
      int count = 0;
      const int status =
          api.gesvdp_size(handle, solvers_->options, job(), shape_.routine != Svd, rows_, columns_,
                          type(), nullptr, rows_, real_type(), nullptr, type(), nullptr, rows_,
                          type(), nullptr, columns_, type(), &device_bytes_, &host_bytes_) |
          api.gesvdj_size[variant()](handle, job(), shape_.routine != Svd, rows_, columns_, nullptr,
                                     rows_, nullptr, nullptr, rows_, nullptr, columns_, &count,
                                     solvers_->jacobi);
      device_bytes_ = std::max(device_bytes_, std::max(count, 0) * item_);
      return count < 0 ? -1 : status;
    }
    if (api.geev_size == nullptr) return -1;
    return api.geev_size(handle, solvers_->options, Api::NoVectors, job(), rows_, type(), nullptr,
                         rows_, complex_type(), nullptr, type(), nullptr, 1, type(), nullptr, rows_,
                         type(), &device_bytes_, &host_bytes_);
  }

  /// The library sees a row-major matrix as its transpose, and the solution is one.
  [[nodiscard]] int update(std::byte* x, const std::byte* a, const SolveUpdate& part) const {
    static constexpr std::array<float, 2> factors{-1, 1};
    static constexpr std::array<double, 2> wide_factors{-1, 1};
    const auto* factor = real_ == 1 ? reinterpret_cast<const std::byte*>(wide_factors.data())
                                    : reinterpret_cast<const std::byte*>(factors.data());
    const bool is_turned = part.a.row != 1;
    const auto sides = static_cast<int>(shape_.sides);
    return library().gemm[real_](
        solvers_->blas, Api::Plain, is_turned ? Api::Plain : Api::Transposed, sides, part.rows,
        part.known, factor, x + item_ * part.first_known * sides, sides, shape_.result_size(),
        a + item_ * (part.first_row * part.a.row + part.first_known * part.a.column),
        static_cast<int>(is_turned ? part.a.row : part.a.column), part.a.batch, factor + item_,
        x + item_ * part.first_row * sides, sides, shape_.result_size(),
        static_cast<int>(shape_.count));
  }

  [[nodiscard]] int eliminate(const Places& at, int step) const {
    const Api& api = library();
    const Api::Handle handle = solvers_->solver;
    auto* const info = reinterpret_cast<int*>(at.scratch + scratch_.info);
    auto* const pivots = reinterpret_cast<int*>(at.scratch + scratch_.integers);
    void* const scales = at.scratch + scratch_.values;
    const auto factor = [&](void* a, int* its_pivots) {
      return api.getrf[real_](handle, rows_, columns_, a, rows_, at.workspace, its_pivots, info);
    };
    switch (shape_.routine) {
      case Cholesky:
        return api.potrf[real_](handle, Api::Lower, rows_, at.out, rows_, at.workspace,
                                work_count(), info);
      case Lu: return factor(at.out, pivots);
      case Determinant: return factor(at.scratch, pivots + 2 * shape_.rows);
      case Solve:
        check_solver(factor(at.scratch, pivots));
        return api.getrs[real_](handle, Api::Plain, rows_, static_cast<int>(shape_.sides),
                                at.scratch, rows_, pivots, at.out, rows_, info);
      default:
        if (step == 1) {
          return api.orgqr[real_](handle, rows_, least_, least_, at.out, rows_, scales,
                                  at.workspace, work_count(), info);
        }
        return api.geqrf[real_](handle, rows_, columns_,
                                at.out + (rows_ < columns_ ? item_ * rows_ * rows_ : 0), rows_,
                                scales, at.workspace, work_count(), info);
    }
  }

  /// The method by the polar decomposition is the quicker. It perturbs a matrix that is nearly
  /// singular, which then goes by Jacobi's.
  [[nodiscard]] int singular(const Places& at) const {
    const Api& api = library();
    auto* const info = reinterpret_cast<int*>(at.scratch + scratch_.info);
    std::byte* const values = at.scratch + scratch_.values;
    std::byte* const v = at.scratch + scratch_.vectors;
    std::byte* const u =
        shape_.has_vectors() ? at.out + least_ * item_ : v + item_ * columns_ * least_;
    double perturbation = 0;
    check_solver(api.gesvdp(solvers_->solver, solvers_->options, job(), shape_.routine != Svd,
                            rows_, columns_, type(), at.scratch, rows_, real_type(), values, type(),
                            u, rows_, type(), v, columns_, type(), at.workspace, device_bytes_,
                            at.host_workspace, host_bytes_, info, &perturbation));
    if (perturbation == 0) return 0;
    // It may report that it has not converged, when it has only reached the level of rounding.
    auto* const unread_info = reinterpret_cast<int*>(at.scratch + scratch_.integers);
    return api.gesvdj[variant()](solvers_->solver, job(), shape_.routine != Svd, rows_, columns_,
                                 at.scratch + scratch_.second_copy, rows_, values, u, rows_, v,
                                 columns_, at.workspace, work_count(), unread_info,
                                 solvers_->jacobi);
  }

  [[nodiscard]] int eigen(const Places& at) const {
    const Api& api = library();
    const Api::Handle handle = solvers_->solver;
    auto* const info = reinterpret_cast<int*>(at.scratch + scratch_.info);
    std::byte* const values = at.scratch + scratch_.values;
    std::byte* const vectors = at.scratch + scratch_.vectors;
    std::byte* const first_basis = at.out + least_ * item_;
    if (shape_.is_hermitian()) {
      return api.syevd(handle, solvers_->options, job(), Api::Lower, rows_, type(),
                       shape_.has_vectors() ? first_basis : at.scratch, rows_, real_type(), values,
                       type(), at.workspace, device_bytes_, at.host_workspace, host_bytes_, info);
    }
    const bool is_complex = shape_.dtype == Dtype::Complex64;
    return api.geev(handle, solvers_->options, Api::NoVectors, job(), rows_, type(), at.scratch,
                    rows_, complex_type(), is_complex ? at.out : values, type(), nullptr, 1, type(),
                    is_complex ? first_basis : vectors, rows_, type(), at.workspace, device_bytes_,
                    at.host_workspace, host_bytes_, info);
  }

  std::shared_ptr<Solvers> solvers_;
  LinalgShape shape_;
  shader::SolverScratch scratch_;
  std::size_t real_;  ///< Its place in a `ForReals`.
  std::size_t item_;
  int rows_;
  int columns_;
  int least_;
  std::size_t device_bytes_ = 0;
  std::size_t host_bytes_ = 0;
};

}  // namespace

std::optional<SolverCall> prepare_solver(const Device& device, std::shared_ptr<Solvers>& solvers,
                                         const LinalgShape& shape) {
  if (shape.routine == Cofactors || shape.count > INT32_MAX) return std::nullopt;
  std::shared_ptr<Plan> plan;
  try {
    library();
    auto* const context = static_cast<CUcontext>(device.native_handle());
    const ContextScope scope(context);
    if (!solvers) solvers = std::make_shared<Solvers>(context);
    plan = std::make_shared<Plan>(solvers, shape);
    if (!plan->find_sizes()) return std::nullopt;
  } catch (const BackendError& error) {
    debug_log(fmt::format("a large matrix goes without cuSOLVER: {}", error.what()));
    return std::nullopt;
  }
  SolverCall call{{}, plan->scratch(), plan->workspace_bytes()};
  // The others may wait for the device within a call.
  const bool only_enqueues = shape.routine == Cholesky || shape.is_triangular_solve();
  for (int step = 0; step < (shape.routine == Qr ? 2 : 1); ++step) {
    call.steps.push_back(
        function_pipeline(shape.is_triangular_solve() ? "solve_update" : "cusolver",
                          {.device = device.id(), .only_enqueues = only_enqueues},
                          [plan, step](const Launch& launch, void* stream) {
                            plan->run(launch, static_cast<CUstream>(stream), step);
                          }));
  }
  return call;
}

}  // namespace ferrule::detail::cuda
