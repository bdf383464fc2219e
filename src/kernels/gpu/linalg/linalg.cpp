#include "kernels/gpu/linalg/linalg.h"

#include <fmt/format.h>

#include <array>

#include "base/sizes.h"
#include "kernels/gpu/reduce/teams.h"
#include "kernels/linalg/workspace.h"

namespace ferrule::detail {
namespace {

struct RoutineRow {
  std::string_view label;
  std::string_view expression;
  /// A team's multiplications, over rows * columns * the lesser of those. Right-hand sides come on
  /// top.
  double cubes;
  /// The time of a library's call, and what each column adds to it. Measured on an H100.
  double call_us;
  double column_us;
};

/// In the order of `LinalgRoutine`.
constexpr std::array routine_rows{
    RoutineRow{"cholesky", "run_cholesky(team, problem)", 0.2, 15, 0.4},
    RoutineRow{"solve_lower", "run_triangular_solve(team, problem, Triangle::Lower)", 0, 0, 0},
    RoutineRow{"solve_upper", "run_triangular_solve(team, problem, Triangle::Upper)", 0, 0, 0},
    RoutineRow{"solve", "run_solve(team, problem)", 0.4, 40, 2.2},
    RoutineRow{"lu", "run_lu(team, problem)", 0.4, 20, 2},
    RoutineRow{"determinant", "run_determinant(team, problem)", 0.4, 20, 2},
    RoutineRow{"cofactors", "run_cofactors(team, problem)", 1.4, 0, 0},
    RoutineRow{"qr", "run_qr(team, problem)", 2, 60, 5},
    RoutineRow{"eigvalsh", "run_eigh(team, problem, false)", 25, 200, 8},
    RoutineRow{"eigh", "run_eigh(team, problem, true)", 35, 200, 10},
    RoutineRow{"svdvals", "run_svd(team, problem, Bases::None)", 25, 1000, 25},
    RoutineRow{"thin_svd", "run_svd(team, problem, Bases::Thin)", 35, 1000, 25},
    RoutineRow{"svd", "run_svd(team, problem, Bases::Square)", 35, 1000, 25},
};
static_assert(routine_rows.size() == static_cast<std::size_t>(LinalgRoutine::Eigvals));

const RoutineRow& row_for(const LinalgShape& shape) {
  return routine_rows[static_cast<std::size_t>(shape.routine)];
}

struct TeamForm {
  std::int64_t most_bytes;  ///< Of a problem's working memory.
  int height;
  int size;
  int teams;  ///< In a threadgroup.
};

/// A thread's own memory, then shared memory, and last a buffer.
constexpr std::array team_forms{TeamForm{400, 1, 1, 128}, TeamForm{1536, 8, 32, 8},
                                TeamForm{5120, 8, 32, 4}, TeamForm{30720, 16, 256, 1},
                                TeamForm{INT64_MAX, 32, 512, 1}};
/// Each size has a kernel of its own there, which a smaller batch is not worth.
constexpr std::int64_t fewest_by_threads = 256;

const TeamForm& form_for(const LinalgShape& shape) {
  const std::int64_t bytes = team_workspace(shape).size_bytes(shape.dtype);
  const TeamForm* form = &team_forms[shape.count >= fewest_by_threads ? 0 : 1];
  while (bytes > form->most_bytes) ++form;
  return *form;
}

bool is_in_buffer(const TeamForm& form) { return &form == &team_forms.back(); }

bool are_teams_quicker(const LinalgShape& shape, int compute_units) {
  // The library's triangular solve takes a whole batch at once too.
  if (shape.is_triangular_solve()) return form_for(shape).size <= 32;
  // Of one compute unit.
  const double multiplications_in_a_us = is_in_buffer(form_for(shape)) ? 4e3 : 8e3;
  const RoutineRow& row = row_for(shape);
  const auto least = static_cast<double>(shape.least());
  const auto rows = static_cast<double>(shape.rows);
  // Each element also takes a few loads and stores, and a square basis a column for each row.
  const double work =
      rows * static_cast<double>(shape.columns) *
      (row.cubes * least + static_cast<double>(shape.sides) + 8 +
       (shape.routine == LinalgRoutine::Svd ? static_cast<double>(shape.most()) : 0));
  const auto waves = static_cast<double>(ceil_div<std::int64_t>(shape.count, compute_units));
  return waves * work / multiplications_in_a_us <=
         static_cast<double>(shape.count) * (row.call_us + row.column_us * least);
}

}  // namespace

LinalgKernels::LinalgKernels(const Device& device)
    : compute_units_(device.info().compute_units),
      library_(device.info().backend == Backend::Cuda ? make_cusolver(device) : nullptr) {}

LinalgKernels::Way LinalgKernels::choose(const LinalgShape& shape) const {
  const auto library_or = [&](Way other) {
    return library_ && library_->takes(shape) ? Way::Library : other;
  };
  // A call of the library for a smaller matrix takes many times as long as the CPU does.
  if (!has_team_routine(shape))
    return shape.least() >= (shape.is_general_eig() ? 256 : 64) ? library_or(Way::None) : Way::None;
  if (team_workspace(shape).numbers > INT32_MAX) return library_or(Way::None);
  // Metal's matrices lie in the CPU's memory, and it ends a kernel that runs for long.
  if (!library_) return is_in_buffer(form_for(shape)) ? Way::None : Way::Teams;
  if (are_teams_quicker(shape, compute_units_)) return Way::Teams;
  return library_or(shape.most() <= 512 ? Way::Teams : Way::None);
}

void LinalgKernels::encode(Encoder& encoder, const LinalgLaunch& launch) const {
  const LinalgShape& shape = launch.shape;
  if (choose(shape) == Way::Library) return library_->encode(encoder, launch);
  const TeamForm& form = form_for(shape);
  const TeamWorkspace workspace = team_workspace(shape);
  const shader::MatrixBatch batch = launch.batch();
  const auto item = static_cast<std::int64_t>(size_of(shape.dtype));
  const std::int64_t words = round_up<std::int64_t>(workspace.size_bytes(shape.dtype), 128) / item;
  std::int64_t groups = ceil_div<std::int64_t>(shape.count, form.teams);
  SmallVector<Arg, 8> arguments{launch.a.read(),    launch.b.read(),
                                launch.out.write(), launch.fault_argument(),
                                Arg::value(batch),  Arg::value(workspace.numbers)};
  if (is_in_buffer(form)) {
    groups = std::min<std::int64_t>(groups, 2 * std::int64_t{compute_units_});
    arguments.push_back(encoder.scratch(groups * words * item).write());
    arguments.push_back(Arg::value(words));
  }
  const std::uint64_t key =
      form.size == 1
          ? variant_key(shape.routine, shape.dtype, 0, shape.rows, shape.columns, shape.sides)
          : variant_key(shape.routine, shape.dtype, &form - team_forms.data(), 0, 0, 0);
  encoder.commands().dispatch(teams_.get(encoder, key, [&] { return define_matrix_teams(shape); }),
                              make_size(groups), make_size(form.size * form.teams), arguments,
                              launch.work());
}

KernelDefinition define_over_problems(std::string_view label, Dtype dtype,
                                      std::string_view expression) {
  const std::string type = kernel_type(dtype);
  return {.label = fmt::format("{}_{}", label, name_of(dtype)),
          .header = "matrix_teams.h",
          .declarations = fmt::format(
              "struct Routine {{\n  template <typename Team, typename Given>\n"
              "  static FERRULE_FUNCTION Fault run(Team team, Given problem) {{ return {}; }}\n}};",
              expression),
          .arguments = {{Arg::Kind::Read, type, "a"},
                        {Arg::Kind::Read, type, "b"},
                        {Arg::Kind::Write, type, "out"},
                        {Arg::Kind::Write, "int64", "fault"},
                        {Arg::Kind::Inline, "MatrixBatch", "batch"}},
          .shared_type = fmt::format("MatrixMemory<{}, 1, 1>", type),
          .call = {},
          .setup = fmt::format("const Problems<{}> problems = {{a, b, out, fault, batch}}", type)};
}

KernelDefinition define_matrix_teams(const LinalgShape& shape) {
  const TeamForm& form = form_for(shape);
  const std::string type = kernel_type(shape.dtype);
  KernelDefinition kernel =
      define_over_problems(row_for(shape).label, shape.dtype, row_for(shape).expression);
  kernel.max_threads = form.size * form.teams;
  kernel.arguments.push_back({Arg::Kind::Inline, "int64", "numbers"});
  if (form.size == 1) {
    const auto [numbers, integers] = team_workspace(shape);
    kernel.call = fmt::format("run_by_threads<Routine, {}, {}, {}, {}, {}>(context, problems)",
                              shape.rows, shape.columns, shape.sides, numbers, integers);
  } else if (is_in_buffer(form)) {
    kernel.arguments.push_back({Arg::Kind::Write, type, "work"});
    kernel.arguments.push_back({Arg::Kind::Inline, "int64", "words"});
    kernel.call = fmt::format(
        "run_in_buffer<Routine, {}, {}>(context, memory, problems, numbers, work, words)",
        form.height, form.size);
  } else {
    kernel.shared_type = fmt::format("MatrixMemory<{}, {}, {}>", type, form.teams,
                                     form.most_bytes / size_of(shape.dtype));
    kernel.call = fmt::format("run_in_shared<Routine, {}, {}>(context, memory, problems, numbers)",
                              form.height, form.size);
  }
  return kernel;
}

}  // namespace ferrule::detail
