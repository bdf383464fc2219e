#include "kernels/gpu/elementwise/program_writer.h"

#include <fmt/format.h>

#include <algorithm>
#include <iterator>
#include <utility>

#include "kernels/gpu/elementwise/map_source.h"
#include "kernels/gpu/source_writer.h"

namespace ferrule::detail {

namespace {

std::string_view lanes_of(Level level) { return level == Level::Row ? "row_lanes" : "lanes"; }

constexpr std::string_view chunk_parameter = "FERRULE_THREAD Chunk& c";
constexpr std::string_view row_parameter = "FERRULE_THREAD Row& r";
constexpr std::string_view place_parameters = "Buffers b, Place at";
constexpr std::string_view whole_or_not = "template <bool Whole> ";

class ProgramWriter : SourceWriter {
 public:
  ProgramWriter(const ProgramTraits& traits, const FusedVariant& variant)
      : traits_(traits),
        variant_(variant),
        share_(share_for(traits, variant)),
        code_(traits.program.code),
        uniform_(uniform_values(traits, variant)) {}

  std::string write() && {
    line("struct Program {{");
    write_constants();
    write_launch_types();
    write_values(Level::Row);
    if (variant_.form != FusedForm::Merge) write_chunk_functions();
    if (traits_.has_rows) write_row_functions();
    line("}};");
    return take_text();
  }

 private:
  void open_function(std::string_view head, std::string_view name, const std::string& parameters,
                     std::string_view result = "void") {
    line("  {}static FERRULE_FUNCTION {} {}({}, FERRULE_CONSTANT Parameters& p) {{", head, result,
         name, parameters);
  }

  // Calls `visit(i)` for each instruction of that level, in order, but for the Scalars.
  template <typename Visit>
  void for_each(Level level, Visit&& visit) const {
    for (int i = 0; i < std::ssize(code_); ++i) {
      if (code_[i].level == level && code_[i].opcode != Opcode::Scalar) visit(i);
    }
  }

  [[nodiscard]] bool is(int i, Opcode opcode) const { return code_[i].opcode == opcode; }
  [[nodiscard]] bool is_load(int i, OperandAccess how) const {
    return is(i, Opcode::Load) && variant_.access[code_[i].slot] == how;
  }
  [[nodiscard]] bool has_row_lanes() const { return variant_.has_row_lanes(); }
  [[nodiscard]] std::string type(int i) const { return kernel_type(code_[i].dtype); }

  [[nodiscard]] std::string variable(int i) const {
    return fmt::format("{}.v{}", code_[i].level == Level::Row ? 'r' : 'c', i);
  }

  // The value of instruction `i` as an instruction of that level uses it.
  [[nodiscard]] std::string value(int i, Level level) const {
    if (is(i, Opcode::Scalar))
      return fmt::format("scalar<{}, {}>(p.scalars[{}])", type(i), lanes_of(level), code_[i].slot);
    return code_[i].level == level ? variable(i) : fmt::format("spread<lanes>({})", variable(i));
  }

  [[nodiscard]] std::string_view access(int i) const {
    if (code_[i].level == Level::Row && !has_row_lanes()) return "Access::Same";
    return access_name(variant_, code_[i].slot);
  }

  // Types.

  void write_constants() {
    bool stores_rows = false;
    for_each(Level::Row, [&](int i) { stores_rows |= is(i, Opcode::Store); });
    line("  enum : int {{ lanes = {}, row_lanes = {}, passes = {}, held = {}, unroll = {} }};",
         share_.lanes, has_row_lanes() ? share_.lanes : 1, traits_.passes, share_.held,
         share_.unroll);
    line("  enum : int {{ operands = {}, first_output = {}, scattered = {}, total_bytes = {} }};",
         traits_.program.operand_count + (variant_.form == FusedForm::Merge ? 1 : 0),
         traits_.first_output, traits_.scattered, traits_.total_bytes);
    line("  enum : int {{ lane_axis = {}, peeled = {} }};", variant_.lane_axis,
         peeled_operand(traits_, variant_));
    line(
        "  enum : bool {{ stores_rows = {}, gathers = {}, has_short_rows = {}, holds_rows = {} }};",
        stores_rows, traits_.gathering.any(), variant_.form == FusedForm::ShortRows,
        variant_.holds_rows);
  }

  // A threadgroup's teams divide `outer` among them, and the threads of one divide `inner`.
  void write_launch_types() {
    line("  using Offset = {};", variant_.width == OffsetWidth::Wide ? "int64" : "int32");
    line("  using Place = shader::Place<Offset, operands>;");
    line("  struct Parameters {{\n    Split split;\n    Chunking chunking;");
    line("    uint64 scalars[{}];", std::max(traits_.first_scalars.back(), 1));
    if (variant_.has_outer_walk())
      line("    Walk<Offset, operands, {}> outer;", variant_.outer_capacity);
    line("    Walk<Offset, operands, {}> inner;", variant_.inner_capacity);
    line("    Offset lane_strides[operands];");
    if (variant_.folded_axes != 0)
      line("    Walk<Offset, operands, {}> fold;", variant_.folded_axes);
    line("  }};\n  struct Buffers {{");
    for (const Instruction& operand : traits_.operands) {
      if (operand.opcode == Opcode::Index) continue;
      line("    FERRULE_DEVICE {}{}* b{};", is_written(operand) ? "" : "const ",
           kernel_type(operand.dtype), operand.slot);
      if (reports_faults(operand)) line("    FERRULE_DEVICE int64* faults{};", operand.slot);
    }
    line("  }};");
  }

  [[nodiscard]] std::string total_type(int i) const {
    const std::string wide = fmt::format("Wide<{}>", type(code_[i].args[0]));
    switch (code_[i].opcode) {
      case Opcode::ArgReduce: return fmt::format("Candidate<Word<{}>>", wide);
      case Opcode::SumOfExponentials: return fmt::format("Exponentials<{}>", wide);
      case Opcode::SumOfSquares: return fmt::format("Moments<{}>", wide);
      default: return fmt::format("Wide<{}>", type(i));
    }
  }

  [[nodiscard]] std::string_view merging_op(int i) const {
    if (is(i, Opcode::Reduce)) return op_struct(code_[i].reduce_op);
    return is(i, Opcode::ArgReduce) ? "Winner" : "MergeOnline";
  }

  void write_values(Level level) {
    line("  struct {} {{", level == Level::Row ? "Row" : "Chunk");
    for_each(level, [&](int i) {
      if (!is_written(code_[i])) line("    Vector<{}, {}> v{};", type(i), lanes_of(level), i);
      if (is_reduction(code_[i].opcode))
        line("    Vector<{}, row_lanes> total{};", total_type(i), i);
    });
    line("  }};");
  }

  // Instructions.

  [[nodiscard]] std::string picks_type(const Instruction& instruction) const {
    return fmt::format("Picks<Offset, {}>", has_uniform_indices(instruction, uniform_)
                                                ? "1"
                                                : lanes_of(instruction.level));
  }

  void write_picks(const Instruction& instruction) {
    const int slot = instruction.slot;
    const int first = traits_.first_scalars[slot];
    line("    {} picks{} = {{}};", picks_type(instruction), slot);
    int axis = 0;
    for (const int index : indices_of(instruction)) {
      const std::string faults =
          reports_faults(instruction)
              ? fmt::format("FaultSlot{{b.faults{} + {}, p.scalars[{}]}}", slot, axis, first)
              : "NoFaultSlot()";
      line("    picks{}.move({}, at.lanes, p.scalars + {}, {});", slot,
           value(index, instruction.level), first + 1 + 2 * axis++, faults);
    }
  }

  // `whole` says whether the chunk is.
  [[nodiscard]] std::string memory_access(int i, std::string_view whole) const {
    const Instruction& operand = code_[i];
    const std::string_view lanes = lanes_of(operand.level);
    const std::string place = fmt::format("b.b{0}, {0}, at, p", operand.slot);
    if (is(i, Opcode::Store)) {
      return fmt::format("write<{}, {}>({}, {});", whole, access(i), place,
                         value(operand.args[0], operand.level));
    }
    if (is(i, Opcode::Load))
      return fmt::format("{} = read<{}, {}, {}>({});", variable(i), whole, access(i), lanes, place);
    const bool fills = operand.out_of_bounds == OutOfBounds::Fill &&
                       (is_floating(operand.dtype) || operand.dtype == Dtype::Complex64);
    return fmt::format("{} = shader::gather<{}, {}, {}, {}>({}, picks{});", variable(i), whole,
                       access(i), lanes, fills, place, operand.slot);
  }

  void write_memory_access(int i) {
    if (is(i, Opcode::Gather)) write_picks(code_[i]);
    if (code_[i].level == Level::Element) return line("    {}", memory_access(i, "Whole"));
    if (access(i) == "Access::Adjacent")
      line("    if (at.whole) {} else", memory_access(i, "true"));
    line("    {}", memory_access(i, "false"));
  }

  // For a reduction, this gives its value from its total.
  void write_instruction(int i) {
    const Instruction& instruction = code_[i];
    const std::string_view lanes = lanes_of(instruction.level);
    const auto operand = [&](int arg) { return value(arg, instruction.level); };
    switch (instruction.opcode) {
      case Opcode::Index:
        return line("    {} = indices<{}, {}, {}>({}, {}, at, p);", variable(i), access(i), type(i),
                    lanes, traits_.first_scalars[instruction.slot], instruction.slot);
      case Opcode::Map:
        return line("    {} = {};", variable(i),
                    map_expression(traits_.program, i, lanes, operand));
      case Opcode::Reduce: return line("    {} = narrow<{}>(r.total{});", variable(i), type(i), i);
      case Opcode::ArgReduce: return line("    {} = winners(r.total{});", variable(i), i);
      case Opcode::SumOfExponentials:
      case Opcode::SumOfSquares:
        return line("    {} = sum_about(r.total{}, {});", variable(i), i,
                    operand(instruction.args[1]));
      default: return write_memory_access(i);
    }
  }

  void write_addition_to_total(int i) {
    const std::string term = value(code_[i].args[0], Level::Element);
    if (is(i, Opcode::Reduce))
      return line("    accumulate<{}>(r.total{}, {}, at.lanes);", merging_op(i), i, term);
    if (is_online(code_[i].opcode))
      return line("    add_online(r.total{}, {}, at.lanes);", i, term);
    line("    compete<{}>(r.total{}, {}, at, p.chunking);",
         code_[i].arg_reduce_op == ArgReduceOp::ArgMin, i, term);
  }

  // What runs on chunks.

  void write_chunk_functions() {
    write_values(Level::Element);
    for (int pass = 0; pass < traits_.passes; ++pass) {
      if (pass == 0 || !variant_.holds_rows) write_pass(pass, true);
      if (pass > 0) write_pass(pass, false);
    }
    write_late_loads();
    write_stores();
    if (variant_.form == FusedForm::Tiles) write_tile_loads();
    if (!has_row_lanes() && traits_.passes > 1) write_prefetch();
    if (variant_.form == FusedForm::Prologue) write_result(traits_.operands[traits_.first_output]);
    if (traits_.scattered >= 0) write_scatter(traits_.operands[traits_.scattered]);
  }

  void write_pass(int pass, bool fresh) {
    const std::vector<int> steps = traits_.steps(pass, fresh);
    const std::string step = fmt::format("Step<{}, {}>, {}", pass, fresh, chunk_parameter);
    const auto is_computed = [&](int i) { return is(i, Opcode::Map) || is(i, Opcode::Gather); };
    open_function(whole_or_not, "load", fmt::format("{}, {}", step, place_parameters));
    for (const int i : steps) {
      if (is_load(i, OperandAccess::Transposed) || is_load(i, OperandAccess::Repeated)) continue;
      if (is(i, Opcode::Load) || is(i, Opcode::Index)) write_instruction(i);
    }
    line("  }}");
    if (traits_.gathering.any()) {
      open_function(whole_or_not, "gather",
                    fmt::format("{}, {}, {}", step, row_parameter, place_parameters));
      for (const int i : steps) {
        if (is_computed(i) && traits_.gathering[i]) write_instruction(i);
      }
      line("  }}");
    }
    open_function("", "compute", fmt::format("{}, {}, Place at", step, row_parameter));
    for (const int i : steps) {
      if (is_computed(i) && !traits_.gathering[i]) write_instruction(i);
      if (is_reduction(code_[i].opcode)) write_addition_to_total(i);
    }
    line("  }}");
  }

  void write_late_loads() {
    open_function(whole_or_not, "load_late",
                  fmt::format("{}, {}", chunk_parameter, place_parameters));
    for_each(Level::Element, [&](int i) {
      if (is_load(i, OperandAccess::Repeated)) write_instruction(i);
    });
    line("  }}");
  }

  void write_stores() {
    open_function(whole_or_not, "store",
                  fmt::format("{}, {}, {}", chunk_parameter, row_parameter, place_parameters));
    for_each(Level::Element, [&](int i) {
      if (is(i, Opcode::Store) && variant_.form != FusedForm::Prologue) write_instruction(i);
    });
    line("  }}");
  }

  void write_tile_loads() {
    open_function("template <typename Shared> ", "load_tiles",
                  fmt::format("Tile<lanes> tile, FERRULE_SHARED Shared& memory, {}, {}",
                              chunk_parameter, place_parameters));
    for_each(Level::Element, [&](int i) {
      if (!is_load(i, OperandAccess::Transposed)) return;
      line(
          "    {0} = tile.read(memory, b.b{1}, at.offsets.of[{1}], p.inner.axes[0].strides[{1}], "
          "p.inner.axes[1].strides[{1}]);",
          variable(i), code_[i].slot);
    });
    line("  }}");
  }

  void write_prefetch() {
    open_function("", "prefetch", fmt::format("uint32 count, bool all, {}", place_parameters));
    for_each(Level::Element, [&](int i) {
      if (!is_load(i, OperandAccess::Adjacent)) return;
      line(
          "    if (all || at.offsets.of[{0}] != 0) prefetch_range(b.b{0} + at.offsets.of[{0}], "
          "count * {1});",
          code_[i].slot, size_of(code_[i].dtype));
    });
    line("  }}");
  }

  void write_result(const Instruction& output) {
    open_function("", "result", std::string(chunk_parameter),
                  fmt::format("Vector<{}, lanes>", kernel_type(output.dtype)));
    line("    return {};\n  }}", value(output.args[0], Level::Element));
  }

  void write_scatter(const Instruction& scatter) {
    write_result(scatter);
    open_function("", "pick", fmt::format("{}, {}", chunk_parameter, place_parameters),
                  picks_type(scatter));
    write_picks(scatter);
    line("    return picks{};\n  }}", scatter.slot);
  }

  // What runs once for each row.

  void write_row_values(int depth) {
    for_each(Level::Row, [&](int i) {
      if (traits_.depths[i] == depth && !is(i, Opcode::Store)) write_instruction(i);
    });
  }

  // Down columns, each Row value takes a register for every lane. So if the pass needs none, they
  // are left to the one thread that stores.
  [[nodiscard]] bool defers_row_inputs() const {
    const auto is_row = [&](int arg) { return arg >= 0 && code_[arg].level == Level::Row; };
    const auto spreads = [&](const Instruction& instruction) {
      if (is_reduction(instruction.opcode)) return is_row(instruction.args[0]);
      return instruction.level == Level::Element && std::ranges::any_of(instruction.args, is_row);
    };
    return has_row_lanes() && traits_.passes == 1 && std::ranges::none_of(code_, spreads);
  }

  // What follows the last pass is left to `end`, which no part of a split row runs.
  void write_finish(int pass) {
    open_function(
        "template <typename Reducer> ", "finish",
        fmt::format("Pass<{}>, {}, {}, Reducer reducer", pass, row_parameter, place_parameters));
    int number = 0;
    for_each(Level::Row, [&](int i) {
      if (!is_reduction(code_[i].opcode) || traits_.depths[i] != pass + 1) return;
      line("    r.total{0} = reducer.template reduce<{1}>({2}, r.total{0}, at, p);", i,
           merging_op(i), number++);
    });
    if (pass + 1 < traits_.passes) write_row_values(pass + 1);
    line("  }}");
  }

  void write_row_functions() {
    const bool defers = defers_row_inputs();
    const std::string row_and_place = fmt::format("{}, {}", row_parameter, place_parameters);
    open_function("", "begin", row_and_place);
    if (!defers) write_row_values(0);
    for_each(Level::Row, [&](int i) {
      if (!is_reduction(code_[i].opcode)) return;
      line("    r.total{} = repeat<row_lanes>({}::identity<{}>());", i, merging_op(i),
           total_type(i));
    });
    line("  }}");

    for (int pass = 0; pass < traits_.passes; ++pass) write_finish(pass);

    open_function("", "end", row_and_place);
    if (defers) write_row_values(0);
    write_row_values(traits_.passes);
    for_each(Level::Row, [&](int i) {
      if (is(i, Opcode::Store)) write_instruction(i);
    });
    line("  }}");
  }

  const ProgramTraits& traits_;
  const FusedVariant& variant_;
  const ThreadShare share_;
  const std::vector<Instruction>& code_;
  const InstructionSet uniform_;
};

}  // namespace

std::string program_struct(const ProgramTraits& traits, const FusedVariant& variant) {
  return ProgramWriter(traits, variant).write();
}

std::string_view op_struct(ReduceOp op) {
  constexpr std::array names{"op::Add", "op::Multiply", "op::Maximum", "op::Minimum"};
  return names[static_cast<std::size_t>(op)];
}

std::string_view access_name(const FusedVariant& variant, int slot) {
  switch (variant.access[slot]) {
    case OperandAccess::Adjacent:
    case OperandAccess::Repeated: return "Access::Adjacent";
    case OperandAccess::Same: return "Access::Same";
    default: return variant.folded_axes != 0 ? "Access::Folded" : "Access::Strided";
  }
}

}  // namespace ferrule::detail
