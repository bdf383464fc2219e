#include "kernels/gpu/gemm/matrix_source.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <iterator>

#include "kernels/gpu/elementwise/map_source.h"
#include "kernels/gpu/gemm/gemm_choice.h"
#include "kernels/gpu/source_writer.h"

namespace ferrule::detail {
namespace {

using Source = DerivedProgram::Operand::Source;

/// Calls `visit(instruction)` for each operand that lies in memory.
template <typename Visit>
void for_each_buffer(const DerivedProgram& derived, Visit visit) {
  for (const Instruction& instruction : derived.program.code) {
    if (is_operand(instruction.opcode) && instruction.opcode != Opcode::Index &&
        derived.operands[instruction.slot].source != Source::Matrix)
      visit(instruction);
  }
}

/// For each lane, with what the Maps need while they work.
std::size_t most_live_bytes(const Program& program) {
  const std::vector<Instruction>& code = program.code;
  std::vector<bool> is_live(code.size());
  std::size_t live_bytes = 0;
  std::size_t most = 0;
  for (std::size_t i = code.size(); i-- > 0;) {
    if (is_live[i]) live_bytes -= size_of(code[i].dtype);
    for (const InstructionId arg : code[i].args) {
      if (arg < 0 || is_live[arg] || code[arg].level == Level::Row ||
          code[arg].opcode == Opcode::Scalar)
        continue;
      is_live[arg] = true;
      live_bytes += size_of(code[arg].dtype);
    }
    const bool divides = code[i].map_op == MapOp::Divide || code[i].map_op == MapOp::Sigmoid;
    most = std::max(most, live_bytes + (divides ? 8 : 0));
  }
  return most;
}

}  // namespace

class MatrixCode::Writer : SourceWriter {
 public:
  explicit Writer(const MatrixCode& owner)
      : owner_(owner), program_(owner.derived_.program), code_(program_.code) {}

  std::string write(std::string_view type) && {
    line("struct {} {{", type);
    write_types();
    write_load();
    write_run();
    write_columns();
    write_prefetch();
    line("}};");
    return take_text();
  }

 private:
  /// Calls `visit(i)` for each instruction of that opcode, but for the matrix.
  template <typename Visit>
  void for_each(Opcode opcode, Visit visit) const {
    for (int i = 0; i < std::ssize(code_); ++i) {
      if (code_[i].opcode == opcode && !is_matrix(i)) visit(i);
    }
  }

  [[nodiscard]] bool is_matrix(int i) const {
    return is_operand(code_[i].opcode) &&
           owner_.derived_.operands[code_[i].slot].source == Source::Matrix;
  }
  [[nodiscard]] std::string type(int i) const { return kernel_type(code_[i].dtype); }
  [[nodiscard]] Run run_of(int i) const { return owner_.runs_[code_[i].slot]; }
  [[nodiscard]] std::string_view op(int reduce) const {
    constexpr std::array names{"Add", "Multiply", "Maximum", "Minimum"};
    return names[static_cast<std::size_t>(code_[reduce].reduce_op)];
  }

  [[nodiscard]] std::string_view how(int i) const {
    if (run_of(i) == Run::Same) return "Run::Same";
    if (run_of(i) == Run::Strided) return "Run::Strided";
    return owner_.aligned_ ? "Run::Whole" : "Run::Adjacent";
  }

  void write_types() {
    int indices = 0;
    for_each(Opcode::Index, [&](int) { ++indices; });
    line("  enum : int {{ lanes = {}, operands = {}, piece = {} }};", owner_.lanes_,
         program_.operand_count, owner_.piece_);
    line("  enum : bool {{ aligned = {} }};", owner_.aligned_);
    for (int i = 0; i < std::ssize(code_); ++i) {
      if (is_matrix(i)) line("  using Matrix = {};", type(i));
    }
    line("  using Place = MatrixPlace<operands>;");
    line("  using Parameters = MatrixParameters<operands, {}, {}>;",
         program_.scalar_count + indices + 1, owner_.axes_);
    line("  struct Buffers {{");
    for_each_buffer(owner_.derived_, [&](const Instruction& operand) {
      line("    FERRULE_DEVICE {}{}* b{};", operand.opcode == Opcode::Load ? "const " : "",
           kernel_type(operand.dtype), operand.slot);
    });
    line("  }};\n  struct Inputs {{");
    for_each(Opcode::Load, [&](int i) { line("    Vector<{}, lanes> v{};", type(i), i); });
    for_each(Opcode::Index, [&](int i) { line("    uint64 first{};", i); });
    line("  }};\n  struct Totals {{");
    if (owner_.reduces_columns_)
      for_each(Opcode::Reduce, [&](int i) { line("    Vector<{}, lanes> v{};", type(i), i); });
    line("  }};");
  }

  void write_load() {
    line(
        "  static FERRULE_FUNCTION Inputs load(Buffers b, Place at, FERRULE_CONSTANT Parameters& "
        "p) {{");
    line("    Inputs in;");
    for_each(Opcode::Load, [&](int i) {
      line("    in.v{0} = read_chunk<{1}, lanes, piece>(b.b{2}, {2}, at, p.column_strides[{2}]);",
           i, how(i), code_[i].slot);
    });
    int scalar = program_.scalar_count;
    for_each(Opcode::Index, [&](int i) {
      line("    in.first{} = p.scalars[{}] + at.offsets.of[{}];", i, scalar++, code_[i].slot);
    });
    line("    return in;\n  }}");
  }

  void write_run() {
    line("  template <int Width> static FERRULE_FUNCTION void run(Context context,");
    line(
        "      FERRULE_THREAD Vector<Matrix, lanes>& matrix, Inputs in, FERRULE_THREAD Totals& "
        "totals,");
    line("      Buffers b, Place at, FERRULE_CONSTANT Parameters& p) {{");
    for (int i = 0; i < std::ssize(code_); ++i) {
      const Instruction& instruction = code_[i];
      if (instruction.opcode == Opcode::Store) {
        write_store(i);
      } else if (instruction.opcode == Opcode::Reduce && owner_.reduces_columns_) {
        line("    add_to_columns<op::{}>(totals.v{}, v{}, at.count);", op(i), i,
             instruction.args[0]);
      } else {
        line("    const auto v{} = {};", i, expression(i));
      }
    }
    line("  }}");
  }

  [[nodiscard]] std::string expression(int i) const {
    switch (code_[i].opcode) {
      case Opcode::Scalar:
        return fmt::format("scalar<{}, lanes>(p.scalars[{}])", type(i), code_[i].slot);
      case Opcode::Index:
        return fmt::format("index_chunk<{}, lanes, piece>(in.first{}, at, p.column_strides[{}])",
                           type(i), i, code_[i].slot);
      case Opcode::Map: return map_of(i);
      case Opcode::Reduce:
        return fmt::format("reduce_row<op::{}, Width, aligned ? piece : 1>(context, v{}, at.count)",
                           op(i), code_[i].args[0]);
      default: return is_matrix(i) ? "matrix" : fmt::format("in.v{}", i);
    }
  }

  [[nodiscard]] std::string map_of(int i) const {
    const Instruction& map = code_[i];
    if (owner_.lanes_ > 1 && (map.dtype == Dtype::Float32 || is_half(map.dtype))) {
      if (map.map_op == MapOp::Divide)
        return fmt::format("quotients(v{}, v{})", map.args[0], map.args[1]);
      if (map.map_op == MapOp::Sigmoid) return fmt::format("sigmoids(v{})", map.args[0]);
    }
    return map_expression(program_, i, "lanes", [](int arg) { return fmt::format("v{}", arg); });
  }

  void write_store(int i) {
    const int slot = code_[i].slot;
    const int value = code_[i].args[0];
    if (is_matrix(i)) {
      line("    matrix = v{};", value);
    } else if (code_[i].level == Level::Element) {
      line("    write_chunk<{0}, piece>(b.b{1}, {1}, at, p.column_strides[{1}], v{2});", how(i),
           slot, value);
    } else if (!owner_.reduces_columns_) {
      line("    if (at.is_leader) b.b{0}[at.offsets.of[{0}] + at.part] = v{1}.get(0);", slot,
           value);
    }
  }

  void write_columns() {
    line("  static FERRULE_FUNCTION Totals begin() {{\n    Totals totals;");
    for_each(Opcode::Reduce, [&](int i) {
      if (owner_.reduces_columns_)
        line("    totals.v{} = repeat<lanes>(op::{}::identity<{}>());", i, op(i), type(i));
    });
    line("    return totals;\n  }}");
    line("  template <int Width> static FERRULE_FUNCTION void end(Context context, Totals totals,");
    line("      Buffers b, Place at) {{");
    for_each(Opcode::Store, [&](int i) {
      if (!owner_.reduces_columns_ || code_[i].level != Level::Row) return;
      line("    store_columns<op::{0}, Width, piece>(context, b.b{1}, {1}, at, totals.v{2});",
           op(code_[i].args[0]), code_[i].slot, code_[i].args[0]);
    });
    line("  }}");
  }

  void write_prefetch() {
    line("  static FERRULE_FUNCTION void prefetch(Buffers b, Place at) {{");
    for_each(Opcode::Load, [&](int i) {
      if (run_of(i) != Run::Adjacent) return;
      line("    prefetch_range(b.b{0} + at.offsets.of[{0}], at.count * {1});", code_[i].slot,
           size_of(code_[i].dtype));
    });
    line("  }}");
  }

  const MatrixCode& owner_;
  const Program& program_;
  const std::vector<Instruction>& code_;
};

MatrixCode::MatrixCode(const DerivedProgram& derived, BoundProgram bound, ChunkWidth width,
                       bool reduces_columns)
    : derived_(derived),
      bound_(std::move(bound)),
      piece_(width.piece),
      lanes_(width.piece),
      reduces_columns_(reduces_columns),
      aligned_(piece_ > 1 && bound_.shape.back() % piece_ == 0),
      axes_(bound_.shape.size() == 2 ? 1 : MatrixProgram::most_axes) {
  for (const FusedOperand& operand : bound_.operands) {
    const Strides& strides = operand.strides;
    const bool repeats = std::all_of(strides.begin(), strides.end() - 1,
                                     [](std::int64_t stride) { return stride == 0; });
    runs_.push_back(piece_ == 1           ? Run::Strided
                    : strides.back() == 0 ? Run::Same
                    : strides.back() != 1 ? Run::Strided
                    : repeats             ? Run::Repeated
                                          : Run::Adjacent);
  }
  for_each_buffer(derived, [&](const Instruction& operand) { aligned_ &= is_aligned(operand); });
  if (aligned_) add_pieces(width.most);
  fill_parameters();
}

/// More lanes hide more latency and spare exchanges along a row, but take registers and code.
void MatrixCode::add_pieces(int most_lanes) {
  constexpr std::size_t most_held_bytes = 256;
  constexpr int most_instructions = 1200;
  std::size_t held_bytes = most_live_bytes(derived_.program);
  // The next chunk's inputs, and the columns' totals.
  for (const Instruction& instruction : derived_.program.code) {
    const bool is_loaded =
        instruction.opcode == Opcode::Load && runs_[instruction.slot] != Run::Same;
    if (is_loaded || (reduces_columns_ && instruction.opcode == Opcode::Reduce))
      held_bytes += size_of(instruction.dtype);
  }
  const int instructions = cost_of(derived_.program, -1).instructions;
  while (2 * lanes_ <= std::min(most_lanes, 4 * piece_) &&
         2 * lanes_ * held_bytes <= most_held_bytes &&
         2 * lanes_ * instructions <= most_instructions)
    lanes_ *= 2;
}

bool MatrixCode::is_aligned(const Instruction& operand) const {
  const Run run = runs_[operand.slot];
  if (run == Run::Same || run == Run::Strided) return true;
  const FusedOperand& bound = bound_.operands[operand.slot];
  const auto element_bytes = static_cast<std::int64_t>(size_of(operand.dtype));
  Alignment alignment;
  alignment.include(bound.data);
  for (std::size_t axis = 0; axis + 1 < bound_.shape.size(); ++axis)
    alignment.include(bound_.shape[axis], bound.strides[axis] * element_bytes);
  return alignment.bytes() >= std::min<std::size_t>(16, element_bytes * piece_);
}

void MatrixCode::fill_parameters() {
  for (const std::uint64_t scalar : bound_.scalars) parameters_.append(scalar);
  for (const Instruction& instruction : derived_.program.code) {
    if (instruction.opcode == Opcode::Index)
      parameters_.append(bound_.operands[instruction.slot].first_index);
  }
  parameters_.append(std::uint64_t{0});
  for (const FusedOperand& operand : bound_.operands) parameters_.append(operand.strides.back());
  const int rank = static_cast<int>(bound_.shape.size()) - 1;
  parameters_.append_walk(
      {OffsetWidth::Wide, derived_.program.operand_count, axes_}, rank,
      [&](int axis) { return bound_.shape[rank - 1 - axis]; },
      [&](int axis, int slot) { return bound_.operands[slot].strides[rank - 1 - axis]; });
}

std::uint64_t MatrixCode::key() const {
  std::uint64_t key =
      piece_ << 10 | lanes_ << 3 | int{reduces_columns_} << 2 | int{aligned_} << 1 | int{axes_ > 1};
  for (const Run run : runs_) key = key << 2 | static_cast<int>(run);
  return key;
}

void MatrixCode::define(KernelDefinition& definition, std::string_view type,
                        std::string_view name) const {
  definition.declarations += Writer(*this).write(type);
  std::vector<std::string> names;
  for_each_buffer(derived_, [&](const Instruction& operand) {
    names.push_back(fmt::format("{}{}", name, operand.slot));
    definition.arguments.push_back(
        {operand.opcode == Opcode::Load ? Arg::Kind::Read : Arg::Kind::Write,
         kernel_type(operand.dtype), names.back()});
  });
  definition.arguments.push_back(
      {Arg::Kind::Inline, fmt::format("{}::Parameters", type), fmt::format("{}_parameters", name)});
  definition.setup +=
      fmt::format("; const {}::Buffers {}_buffers = {{{}}}", type, name, fmt::join(names, ", "));
}

void MatrixCode::append_arguments(SmallVector<Arg, max_arguments>& args) const {
  for_each_buffer(derived_, [&](const Instruction& operand) {
    const Location& data = bound_.operands[operand.slot].data;
    args.push_back(operand.opcode == Opcode::Load ? data.read() : data.write());
  });
  args.push_back(parameters_.arg());
}

}  // namespace ferrule::detail
