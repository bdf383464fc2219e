// Records a call of cuSOLVER, with the copies before it and the checks after it. None of those
// waits for the device: see Note [Index checks].
#include "kernels/gpu/cuda/solver/solver.h"

#include <fmt/format.h>

#include "base/recent_cache.h"
#include "base/sizes.h"
#include "kernels/gpu/cuda/solver/solver_calls.h"
#include "kernels/gpu/linalg/linalg.h"
#include "kernels/gpu/reduce/teams.h"

namespace ferrule::detail {
namespace {

using enum LinalgRoutine;
using cuda::SolverCall;
using shader::Kept;

constexpr int aid_threads = 512;

struct Tables {
  PipelineTable copies;
  PipelineTable aids;
  PipelineTable blocks;
};

/// The dispatches of one launch.
class Recorder {
 public:
  Recorder(Encoder& encoder, const Tables& tables, const LinalgLaunch& launch, SolverCall call)
      : encoder_(encoder),
        tables_(tables),
        launch_(launch),
        shape_(launch.shape),
        call_(std::move(call)),
        item_(static_cast<std::int64_t>(size_of(shape_.dtype))),
        scratch_(encoder.scratch(shape_.count * call_.scratch.size_bytes + call_.workspace_bytes)) {
  }

  void record() {
    if (shape_.routine == Qr) return record_qr();
    copy_inputs();
    if (shape_.routine == Determinant || shape_.is_hermitian() || shape_.is_svd())
      aid(SolverAid::Start);
    if (shape_.is_svd()) {
      copy(in_scratch(0, shape_.rows), in_scratch(call_.scratch.second_copy, shape_.rows),
           shape_.rows, shape_.columns, {});
    }
    shape_.is_triangular_solve() ? substitute(0, static_cast<int>(shape_.rows)) : run_library(0);
    if (shape_.is_svd() && shape_.has_vectors()) {
      const SmallVector<LinalgPart, 3> parts = shape_.parts();
      const Matrices v = in_scratch(call_.scratch.vectors, shape_.columns);
      copy(v.transposed(), in_result(parts[0].rows + shape_.rows * parts[1].columns, parts[2].rows),
           parts[2].rows, shape_.columns, {.conjugates = true});
    }
    aid(SolverAid::Finish);
  }

 private:
  struct Matrices {
    Location data;
    shader::MatrixStrides strides;

    [[nodiscard]] Matrices transposed() const {
      return {data, {strides.batch, strides.column, strides.row}};
    }
  };
  struct CopyOptions {
    Kept kept = Kept::All;
    bool conjugates = false;
    bool checks = false;
  };

  [[nodiscard]] Matrices in_result(std::int64_t first, std::int64_t rows) const {
    return {launch_.out + first * item_, {shape_.result_size(), 1, rows}};
  }
  [[nodiscard]] Matrices in_scratch(std::int64_t first_byte, std::int64_t rows) const {
    return {scratch_ + first_byte, {call_.scratch.size_bytes / item_, 1, rows}};
  }

  void copy_inputs() {
    const Matrices b{launch_.b, launch_.b_strides};
    if (shape_.is_triangular_solve())
      return copy(b.transposed(), in_result(0, shape_.sides), shape_.sides, shape_.rows, {});
    if (shape_.routine == Solve) copy(b, in_result(0, shape_.rows), shape_.rows, shape_.sides, {});
    const Matrices to = shape_.routine == Cholesky || shape_.routine == Lu
                            ? in_result(0, shape_.rows)
                        : shape_.routine == Eigh ? in_result(shape_.rows, shape_.rows)
                                                 : in_scratch(0, shape_.rows);
    copy({launch_.a, launch_.a_strides}, to, shape_.rows, shape_.columns,
         {.kept = shape_.routine == Cholesky || shape_.is_hermitian() ? Kept::Lower : Kept::All,
          .checks = shape_.is_spectral()});
  }

  /// The matrix is factorized in the place of whichever factor has its size.
  void record_qr() {
    const std::int64_t least = shape_.least();
    const bool is_wide = shape_.rows < shape_.columns;
    const Matrices q = in_result(0, shape_.rows);
    const Matrices r = in_result(shape_.rows * least, least);
    copy({launch_.a, launch_.a_strides}, is_wide ? r : q, shape_.rows, shape_.columns, {});
    run_library(0);
    if (is_wide) copy(r, q, least, least, {});
    copy(is_wide ? r : q, r, least, least, {.kept = Kept::Upper});
    run_library(1);
  }

  void copy(const Matrices& from, const Matrices& to, std::int64_t rows, std::int64_t columns,
            CopyOptions options) {
    const shader::MatrixCopy sizes{from.strides,
                                   to.strides.batch,
                                   static_cast<int>(to.strides.column),
                                   static_cast<int>(rows),
                                   static_cast<int>(columns),
                                   options.kept,
                                   options.conjugates,
                                   options.checks};
    constexpr std::int64_t side = shader::copy_side;
    encoder_.commands().dispatch(
        tables_.copies.get(encoder_, variant_key(shape_.dtype),
                           [&] { return define_matrix_copy(shape_.dtype); }),
        make_size(shape_.count * ceil_div(rows, side) * ceil_div(columns, side)),
        make_size(shader::copy_threads),
        {from.data.read(), to.data.write(), launch_.fault_argument(), Arg::value(sizes)},
        {static_cast<std::uint64_t>(2 * shape_.count * rows * columns * item_), 0});
  }

  void run_library(int step) {
    encoder_.commands().dispatch(call_.steps[step], {}, {}, {launch_.out.write(), scratch_.write()},
                                 launch_.work());
  }

  /// For so many rows from `first` on. Halving them leaves nearly all of the work to matmuls, and
  /// takes a third of the time of cuBLAS's own trsm.
  void substitute(int first, int rows) {
    const int block = shader::block_row_bytes / static_cast<int>(item_);
    if (rows <= block) return solve_block(first, rows);
    const int known = round_up(rows / 2, block);
    const bool is_upper = shape_.routine == SolveUpper;
    const cuda::SolveUpdate part{launch_.a_strides, is_upper ? first + rows - known : first, known,
                                 is_upper ? first : first + known, rows - known};
    substitute(part.first_known, part.known);
    encoder_.commands().dispatch(
        call_.steps[0], {}, {},
        {launch_.out.write(), scratch_.write(), launch_.a.read(), Arg::value(part)},
        {0, std::uint64_t{2} * shape_.count * part.rows * known * shape_.sides});
    substitute(part.first_row, part.rows);
  }

  /// An upper triangle is a lower one, with rows and columns in reverse.
  void solve_block(int first, int rows) {
    const shader::MatrixStrides& a = launch_.a_strides;
    const std::int64_t way = shape_.routine == SolveUpper ? -1 : 1;
    const std::int64_t corner = way < 0 ? first + rows - 1 : first;
    const shader::DiagonalBlock block{{a.batch, way * a.row, way * a.column},
                                      {shape_.result_size(), way * shape_.sides, 1},
                                      rows,
                                      static_cast<int>(shape_.sides)};
    encoder_.commands().dispatch(
        tables_.blocks.get(encoder_, variant_key(shape_.dtype, a.row != 1),
                           [&] { return define_diagonal_block(shape_.dtype, a.row != 1); }),
        make_size(shape_.count * ceil_div<std::int64_t>(shape_.sides, shader::block_sides)),
        make_size(shader::block_threads),
        {(launch_.a + corner * (a.row + a.column) * item_).read(),
         (launch_.out + corner * shape_.sides * item_).write(), Arg::value(block)},
        {0, static_cast<std::uint64_t>(shape_.count * rows * rows * shape_.sides)});
  }

  void aid(SolverAid which) {
    const shader::MatrixBatch batch = launch_.batch();
    encoder_.commands().dispatch(
        tables_.aids.get(encoder_, variant_key(which, shape_.routine, shape_.dtype),
                         [&] { return define_solver_aid(which, shape_.routine, shape_.dtype); }),
        make_size(shape_.count), make_size(aid_threads),
        {launch_.a.read(), launch_.b.read(), launch_.out.write(), launch_.fault_argument(),
         Arg::value(batch), scratch_.write(), Arg::value(call_.scratch)});
  }

  Encoder& encoder_;
  const Tables& tables_;
  const LinalgLaunch& launch_;
  const LinalgShape& shape_;
  SolverCall call_;
  std::int64_t item_;
  Location scratch_;
};

class Cusolver final : public LinalgLibrary {
 public:
  explicit Cusolver(Device device) : device_(std::move(device)) {}

  [[nodiscard]] bool takes(const LinalgShape& shape) const override {
    return call_for(shape).has_value();
  }
  void encode(Encoder& encoder, const LinalgLaunch& launch) const override {
    Recorder(encoder, tables_, launch, call_for(launch.shape).value()).record();
  }

 private:
  std::optional<SolverCall> call_for(const LinalgShape& shape) const {
    return calls_.get(shape, [&] { return cuda::prepare_solver(device_, solvers_, shape); });
  }

  Device device_;
  RecentCache<LinalgShape, std::optional<SolverCall>> calls_{256};
  mutable std::shared_ptr<cuda::Solvers> solvers_;  ///< Made under the lock of `calls_`.
  Tables tables_;
};

std::string finishing(const LinalgShape& shape) {
  switch (shape.routine) {
    case Cholesky: return "finish_cholesky(team, problem)";
    case SolveLower:
    case SolveUpper: return "check_diagonal(team, problem.a, problem.rows)";
    case Solve: return "check_diagonal(team, copy_in(problem), problem.rows)";
    case Lu: return "finish_lu(team, problem)";
    case Determinant: return "finish_determinant(team, problem)";
    case Eigvals:
    case Eig:
      return fmt::format("finish_eig<{}>(team, problem, {})", shape.dtype != Dtype::Complex64,
                         shape.has_vectors());
    default: return "finish_values(team, problem)";
  }
}

}  // namespace

std::unique_ptr<LinalgLibrary> make_cusolver(const Device& device) {
  return std::make_unique<Cusolver>(device);
}

KernelDefinition define_matrix_copy(Dtype dtype) {
  const std::string type = kernel_type(dtype);
  return {.label = fmt::format("copy_matrices_{}", name_of(dtype)),
          .header = "solver_aids.h",
          .arguments = {{Arg::Kind::Read, type, "from"},
                        {Arg::Kind::Write, type, "to"},
                        {Arg::Kind::Write, "int64", "fault"},
                        {Arg::Kind::Inline, "MatrixCopy", "copy"}},
          .shared_type = fmt::format("CopyMemory<{}>", type),
          .max_threads = shader::copy_threads,
          .call = "copy_matrices(context, memory, from, to, fault, copy)"};
}

KernelDefinition define_diagonal_block(Dtype dtype, bool is_row_major) {
  const std::string type = kernel_type(dtype);
  return {
      .label = fmt::format("solve_diagonal_block_{}", name_of(dtype)),
      .header = "diagonal_block.h",
      .arguments = {{Arg::Kind::Read, type, "a"},
                    {Arg::Kind::Write, type, "x"},
                    {Arg::Kind::Inline, "DiagonalBlock", "block"}},
      .shared_type = fmt::format("StripMemory<{}>", type),
      .max_threads = shader::block_threads,
      .call = fmt::format("solve_diagonal_block<{}>(context, memory, a, x, block)", is_row_major)};
}

KernelDefinition define_solver_aid(SolverAid aid, LinalgRoutine routine, Dtype dtype) {
  const LinalgShape shape{routine, dtype};
  KernelDefinition kernel = define_over_problems(
      "solver_aid", shape.result_dtype(),
      aid == SolverAid::Finish ? finishing(shape)
      : routine == Determinant ? "start_determinant(team, problem)"
                               : fmt::format("start_values(team, problem, {})", routine == Eigh));
  kernel.header = "solver_aids.h";
  kernel.arguments.push_back({Arg::Kind::Write, "uint8", "scratch"});
  kernel.arguments.push_back({Arg::Kind::Inline, "SolverScratch", "parts"});
  kernel.shared_type =
      fmt::format("MatrixMemory<{}, 1, 1>", dtype == Dtype::Float64 ? "double" : "float");
  kernel.max_threads = aid_threads;
  kernel.call =
      fmt::format("run_aid<Routine, {}>(context, memory, problems, scratch, parts)", aid_threads);
  return kernel;
}

}  // namespace ferrule::detail
