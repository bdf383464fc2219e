// Writes the code of a fused program: see Note [Generated programs].
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <iterator>
#include <string>
#include <string_view>
#include <utility>

#include "kernels/gpu/elementwise/fused_variant.h"
#include "kernels/gpu/elementwise/map_source.h"

namespace ferrule::detail {

namespace {

std::string_view op_struct(ReduceOp op) {
  constexpr std::array names{"Add", "Multiply", "Maximum", "Minimum"};
  return names[static_cast<std::size_t>(op)];
}

std::string_view access_name(OperandAccess access) {
  if (access == OperandAccess::Adjacent || access == OperandAccess::Repeated)
    return "Access::Adjacent";
  return access == OperandAccess::Same ? "Access::Same" : "Access::Strided";
}

std::string_view lanes_of(Level level) { return level == Level::Row ? "row_lanes" : "lanes"; }

constexpr std::string_view chunk_parameter = "FERRULE_THREAD Chunk& c";
constexpr std::string_view row_parameter = "FERRULE_THREAD Row& r";
constexpr std::string_view place_parameters = "Buffers b, Place at";

class ProgramWriter {
 public:
  ProgramWriter(const ProgramTraits& traits, const FusedVariant& variant, ThreadShare share)
      : traits_(traits), variant_(variant), share_(share), code_(traits.program.code) {}

  std::string write() && {
    line("struct Program {{");
    write_constants();
    write_types();
    for (int pass = 0; pass < traits_.passes; ++pass) {
      write_pass(pass, true);
      if (pass > 0) write_pass(pass, false);
    }
    write_late_loads();
    write_stores();
    if (variant_.form == FusedForm::Tiles) write_tile_loads();
    if (traits_.has_rows) write_row_functions();
    line("}};");
    return std::move(text_);
  }

 private:
  template <typename... Args>
  void line(fmt::format_string<Args...> format, Args&&... args) {
    fmt::format_to(std::back_inserter(text_), format, std::forward<Args>(args)...);
    text_ += '\n';
  }

  void open_function(std::string_view head, std::string_view name, const std::string& parameters) {
    line("  {}static FERRULE_FUNCTION void {}({}, FERRULE_CONSTANT Parameters& p) {{", head, name,
         parameters);
  }

  // Calls `visit(i)` for each instruction of that opcode and level.
  template <typename Visit>
  void for_each(Opcode opcode, Level level, Visit&& visit) const {
    for (int i = 0; i < std::ssize(code_); ++i) {
      if (code_[i].opcode == opcode && code_[i].level == level) visit(i);
    }
  }

  [[nodiscard]] std::string type(int i) const { return kernel_type(code_[i].dtype); }
  [[nodiscard]] std::string wide_type(int i) const { return fmt::format("Wide<{}>", type(i)); }
  [[nodiscard]] OperandAccess access(int i) const { return variant_.access[code_[i].slot]; }

  [[nodiscard]] int index_operands_before(int slot) const {
    return static_cast<int>(
        std::count_if(traits_.operands.begin(), traits_.operands.begin() + slot,
                      [](const Instruction& operand) { return operand.opcode == Opcode::Index; }));
  }

  [[nodiscard]] std::string variable(int i) const {
    return fmt::format("{}.v{}", code_[i].level == Level::Row ? 'r' : 'c', i);
  }

  // The value of instruction `i` as an instruction of that level uses it.
  [[nodiscard]] std::string value(int i, Level level) const {
    if (code_[i].opcode == Opcode::Scalar) {
      return fmt::format("scalar<{}, {}>(p.scalars[{}])", type(i), lanes_of(level), code_[i].slot);
    }
    return code_[i].level == level ? variable(i) : fmt::format("spread<lanes>({})", variable(i));
  }

  // The template arguments that `read` and `write` begin with.
  [[nodiscard]] std::string mode(int i) const {
    if (code_[i].level == Level::Row) return "false, Access::Strided";
    return fmt::format("Whole, {}", access_name(access(i)));
  }

  void write_instruction(int i) {
    const Instruction& instruction = code_[i];
    const int slot = instruction.slot;
    const std::string_view lanes = lanes_of(instruction.level);
    switch (instruction.opcode) {
      case Opcode::Load:
        return line("    {} = read<{}, {}>(b.b{}, {}, at, p);", variable(i), mode(i), lanes, slot,
                    slot);
      case Opcode::Index:
        return line("    {} = indices<{}, {}, {}>({}, {}, at, p);", variable(i),
                    access_name(access(i)), type(i), lanes,
                    traits_.program.scalar_count + index_operands_before(slot), slot);
      case Opcode::Map:
        return line("    {} = {};", variable(i),
                    map_expression(traits_.program, i, lanes,
                                   [&](int arg) { return value(arg, instruction.level); }));
      case Opcode::Reduce:
        return line("    accumulate<op::{}>(r.total{}, {}, count);",
                    op_struct(instruction.reduce_op), i,
                    value(instruction.args[0], Level::Element));
      case Opcode::Store:
        return line("    write<{}>(b.b{}, {}, at, p, {});", mode(i), slot, slot,
                    value(instruction.args[0], instruction.level));
      default: return;
    }
  }

  void write_constants() {
    const int lanes = share_.lanes;
    bool stores_rows = false;
    for_each(Opcode::Store, Level::Row, [&](int) { stores_rows = true; });
    line("  enum : int {{ lanes = {}, row_lanes = {}, passes = {}, held = {}, unroll = {} }};",
         lanes, variant_.form == FusedForm::Columns ? lanes : 1, traits_.passes, share_.held,
         share_.unroll);
    line("  enum : int {{ first_output = {} }};", traits_.first_output);
    line("  enum : bool {{ stores_rows = {} }};", stores_rows);
  }

  void write_types() {
    const int operands = traits_.program.operand_count;
    line("  using Offset = {};", variant_.width == OffsetWidth::Wide ? "int64" : "int32");
    line("  using Place = shader::Place<Offset, {}>;", operands);
    line("  using Parameters = FusedParameters<Offset, {}, {}, {}, {}>;", operands,
         traits_.program.scalar_count + index_operands_before(operands) + 1,
         variant_.outer_capacity, variant_.inner_capacity);
    line("  struct Buffers {{");
    for (const Instruction& operand : traits_.operands) {
      if (operand.opcode == Opcode::Index) continue;
      line("    FERRULE_DEVICE {}{}* b{};", operand.opcode == Opcode::Load ? "const " : "",
           kernel_type(operand.dtype), operand.slot);
    }
    for (const Level level : {Level::Element, Level::Row}) {
      line("  }};\n  struct {} {{", level == Level::Row ? "Row" : "Chunk");
      for (const Opcode opcode : {Opcode::Load, Opcode::Index, Opcode::Map, Opcode::Reduce}) {
        for_each(opcode, level,
                 [&](int i) { line("    Vector<{}, {}> v{};", type(i), lanes_of(level), i); });
      }
      for_each(Opcode::Reduce, level,
               [&](int i) { line("    Vector<{}, row_lanes> total{};", wide_type(i), i); });
    }
    line("  }};");
  }

  void write_pass(int pass, bool fresh) {
    const std::vector<int> steps = traits_.steps(pass, fresh);
    const std::string step = fmt::format("Step<{}, {}>, {}", pass, fresh, chunk_parameter);
    open_function("template <bool Whole> ", "load", fmt::format("{}, {}", step, place_parameters));
    for (const int i : steps) {
      const bool loads = code_[i].opcode == Opcode::Load &&
                         access(i) != OperandAccess::Transposed &&
                         access(i) != OperandAccess::Repeated;
      if (loads || code_[i].opcode == Opcode::Index) write_instruction(i);
    }
    line("  }}");
    open_function("", "compute", fmt::format("{}, {}, int count", step, row_parameter));
    for (const int i : steps) {
      if (code_[i].opcode == Opcode::Map || code_[i].opcode == Opcode::Reduce) write_instruction(i);
    }
    line("  }}");
  }

  void write_late_loads() {
    open_function("template <bool Whole> ", "load_late",
                  fmt::format("{}, {}", chunk_parameter, place_parameters));
    for_each(Opcode::Load, Level::Element, [&](int i) {
      if (access(i) == OperandAccess::Repeated) write_instruction(i);
    });
    line("  }}");
  }

  void write_stores() {
    open_function("template <bool Whole> ", "store",
                  fmt::format("{}, {}, {}", chunk_parameter, row_parameter, place_parameters));
    for_each(Opcode::Store, Level::Element, [&](int i) { write_instruction(i); });
    line("  }}");
  }

  void write_tile_loads() {
    open_function("template <typename Shared> ", "load_tiles",
                  fmt::format("Tile<lanes> tile, FERRULE_SHARED Shared& memory, {}, {}",
                              chunk_parameter, place_parameters));
    for_each(Opcode::Load, Level::Element, [&](int i) {
      if (access(i) != OperandAccess::Transposed) return;
      line(
          "    {0} = tile.read(memory, b.b{1}, at.offsets.of[{1}], p.inner.axes[0].strides[{1}], "
          "p.inner.axes[1].strides[{1}]);",
          variable(i), code_[i].slot);
    });
    line("  }}");
  }

  void write_row_maps(int depth) {
    for_each(Opcode::Map, Level::Row, [&](int i) {
      if (traits_.depths[i] == depth) write_instruction(i);
    });
  }

  void write_row_inputs() {
    for (const Opcode opcode : {Opcode::Load, Opcode::Index}) {
      for_each(opcode, Level::Row, [&](int i) { write_instruction(i); });
    }
    write_row_maps(0);
  }

  // Down columns, each Row value takes a register for every lane. So if the pass needs none, they
  // are left to the one thread that stores.
  [[nodiscard]] bool defers_row_values() const {
    const auto spreads = [&](const Instruction& instruction) {
      return (instruction.level == Level::Element || instruction.opcode == Opcode::Reduce) &&
             std::any_of(instruction.args.begin(), instruction.args.end(),
                         [&](int arg) { return arg >= 0 && code_[arg].level == Level::Row; });
    };
    return variant_.form == FusedForm::Columns && std::none_of(code_.begin(), code_.end(), spreads);
  }

  void write_row_functions() {
    const bool defers = defers_row_values();
    const std::string row_and_place = fmt::format("{}, {}", row_parameter, place_parameters);
    open_function("", "begin", row_and_place);
    if (!defers) write_row_inputs();
    for_each(Opcode::Reduce, Level::Row, [&](int i) {
      line("    r.total{} = repeat<row_lanes>(op::{}::identity<{}>());", i,
           op_struct(code_[i].reduce_op), wide_type(i));
    });
    line("  }}");

    for (int pass = 0; pass < traits_.passes; ++pass) {
      open_function("template <typename Reducer> ", "finish",
                    fmt::format("Pass<{}>, {}, Reducer reducer", pass, row_parameter));
      int number = 0;
      for_each(Opcode::Reduce, Level::Row, [&](int i) {
        if (traits_.depths[i] != pass + 1) return;
        line("    {} = reducer.template reduce<op::{}, {}>({}, r.total{});", variable(i),
             op_struct(code_[i].reduce_op), type(i), number++, i);
      });
      if (!defers) write_row_maps(pass + 1);
      line("  }}");
    }

    open_function("", "prefetch", fmt::format("uint32 count, bool all, {}", place_parameters));
    for_each(Opcode::Load, Level::Element, [&](int i) {
      if (access(i) != OperandAccess::Adjacent) return;
      line(
          "    if (all || at.offsets.of[{0}] != 0) prefetch_range(b.b{0} + at.offsets.of[{0}], "
          "count * {1});",
          code_[i].slot, size_of(code_[i].dtype));
    });
    line("  }}");

    open_function("", "end", row_and_place);
    if (defers) write_row_inputs(), write_row_maps(1);
    for_each(Opcode::Store, Level::Row, [&](int i) { write_instruction(i); });
    line("  }}");
  }

  const ProgramTraits& traits_;
  const FusedVariant& variant_;
  const ThreadShare share_;
  const std::vector<Instruction>& code_;
  std::string text_;
};

std::string tile_memory(const ProgramTraits& traits, const FusedVariant& variant) {
  std::size_t element_bytes = 1;
  for (const Instruction& operand : traits.operands) {
    if (variant.access[operand.slot] != OperandAccess::Transposed) continue;
    element_bytes = std::max(element_bytes, size_of(operand.dtype));
  }
  return fmt::format("Tile<Program::lanes>::Memory<{}>", element_bytes);
}

// Along x there is a total for each warp, and along y one for each thread.
std::string team_memory(const ProgramTraits& traits, const FusedVariant& variant,
                        std::uint32_t threads) {
  std::size_t total_bytes = 4;
  for (const Instruction& instruction : traits.program.code) {
    if (instruction.opcode != Opcode::Reduce) continue;
    total_bytes = std::max(total_bytes, size_of(instruction.dtype));
  }
  const std::size_t totals =
      variant.form == FusedForm::Rows ? threads / 32 : threads * share_for(traits, variant).lanes;
  return fmt::format("TeamMemory<{}>", totals * total_bytes);
}

/// Gives the initialiser of the program's `Buffers`.
std::string add_buffers(KernelDefinition& definition, const ProgramTraits& traits) {
  std::vector<std::string> names;
  for (const Instruction& operand : traits.operands) {
    if (operand.opcode == Opcode::Index) continue;
    names.push_back(fmt::format("b{}", operand.slot));
    definition.arguments.push_back(
        {operand.opcode == Opcode::Load ? Arg::Kind::Read : Arg::Kind::Write,
         kernel_type(operand.dtype), names.back()});
  }
  return fmt::format("{{{}}}", fmt::join(names, ", "));
}

}  // namespace

KernelDefinition define_epilogue(KernelDefinition gemv, int vectors, const ProgramTraits& traits) {
  FusedVariant variant;
  variant.access.fill(OperandAccess::Strided);
  gemv.label += "_" + traits.program.name();
  gemv.header = "epilogue.h";
  gemv.declarations = ProgramWriter(traits, variant, {}).write();
  gemv.call += fmt::format("; run_epilogue<Program, {}>(context, launch, at, {}, parameters)",
                           vectors, add_buffers(gemv, traits));
  gemv.arguments.push_back({Arg::Kind::Inline, "Program::Parameters", "parameters"});
  return gemv;
}

KernelDefinition define_fused(const ProgramTraits& traits, const FusedVariant& variant) {
  KernelDefinition definition;
  definition.label = traits.program.name();
  definition.declarations = ProgramWriter(traits, variant, share_for(traits, variant)).write();
  const std::string buffers = add_buffers(definition, traits);
  const std::string common = "context, memory, " + buffers;

  if (variant.form == FusedForm::Elements) {
    definition.header = "fused.h";
    definition.call = fmt::format("map_elements<Program>({}, parameters)", common);
  } else if (variant.form == FusedForm::Tiles) {
    definition.header = "tiles.h";
    definition.shared_type = tile_memory(traits, variant);
    definition.call = fmt::format("map_tiles<Program>({}, parameters)", common);
  } else {
    if (variant.form == FusedForm::Rows && traits.passes > 1) {
      definition.max_threads = 1024;
      definition.prefetch = fmt::format("prefetch_row<Program>(context, {}, parameters)", buffers);
    }
    definition.header = "rows.h";
    definition.shared_type = team_memory(traits, variant, definition.max_threads);
    definition.arguments.push_back({Arg::Kind::Write, "uint8", "partials"});
    definition.call = fmt::format("map_rows<Program>({}, partials, parameters)", common);
  }
  definition.arguments.push_back({Arg::Kind::Inline, "Program::Parameters", "parameters"});
  return definition;
}

}  // namespace ferrule::detail
