// Defines the kernels that run a fused program.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <string>

#include "kernels/gpu/elementwise/program_writer.h"

namespace ferrule::detail {

namespace {

std::string tile_memory(const ProgramTraits& traits, const FusedVariant& variant) {
  std::size_t element_bytes = 1;
  for (const Instruction& operand : traits.operands) {
    if (variant.access[operand.slot] != OperandAccess::Transposed) continue;
    element_bytes = std::max(element_bytes, size_of(operand.dtype));
  }
  return fmt::format("Tile<Program::lanes>::Memory<{}>", element_bytes);
}

// Along x there is a total for each warp (and short rows need none), and along y one for each lane
// of each thread.
std::string team_memory(const ProgramTraits& traits, const FusedVariant& variant,
                        std::uint32_t threads) {
  const std::size_t totals =
      variant.form < FusedForm::Columns ? threads / 32 : threads * share_for(traits, variant).lanes;
  return fmt::format("TeamMemory<{}>", totals * traits.total_bytes);
}

/// Gives the initialiser of the program's `Buffers`.
std::string add_buffers(KernelDefinition& definition, const ProgramTraits& traits) {
  std::vector<std::string> names;
  const auto add = [&](Arg::Kind kind, const std::string& type, std::string name) {
    definition.arguments.push_back({kind, type, name});
    names.push_back(std::move(name));
  };
  for (const Instruction& operand : traits.operands) {
    if (operand.opcode == Opcode::Index) continue;
    add(is_written(operand) ? Arg::Kind::Write : Arg::Kind::Read, kernel_type(operand.dtype),
        fmt::format("b{}", operand.slot));
    if (reports_faults(operand))
      add(Arg::Kind::Write, "int64", fmt::format("faults{}", operand.slot));
  }
  return fmt::format("{{{}}}", fmt::join(names, ", "));
}

void add_parameters(KernelDefinition& definition) {
  definition.arguments.push_back({Arg::Kind::Inline, "Program::Parameters", "parameters"});
}

void call_rows(KernelDefinition& definition, const ProgramTraits& traits,
               const FusedVariant& variant, const std::string& buffers) {
  const bool merges = variant.form == FusedForm::Merge;
  if (!variant.has_row_lanes() && traits.passes > 1) {
    definition.max_threads = 1024;
    definition.prefetch = fmt::format("prefetch_row<Program>(context, {}, parameters)", buffers);
  }
  if (merges) definition.label += "_merge";
  definition.header = "rows.h";
  definition.shared_type = team_memory(traits, variant, definition.max_threads);
  definition.arguments.push_back(
      {merges ? Arg::Kind::Read : Arg::Kind::Write, "uint8", "partials"});
  definition.call = fmt::format("{}<Program>(context, memory, {}, partials, parameters)",
                                merges ? "merge_columns" : "map_rows", buffers);
}

void call_scatter(KernelDefinition& definition, const ProgramTraits& traits,
                  const FusedVariant& variant, const std::string& buffers) {
  const Instruction& scatter = traits.operands[traits.scattered];
  const char* body = "scatter_directly";
  if (variant.form != FusedForm::Scatter) {
    const bool is_private = variant.form == FusedForm::PrivateScatter;
    body = is_private ? "scatter_privately" : "scatter_through_cache";
    definition.max_threads = 512;
    definition.shared_type =
        fmt::format("{}Memory<{}>", is_private ? "Private" : "Cache", kernel_type(scatter.dtype));
  }
  definition.header = "scatter.h";
  definition.call = fmt::format("{}<Program, {}, {}>(context, memory, {}, b{}, parameters)", body,
                                scatter.scatter_op < ScatterOp::Overwrite
                                    ? op_struct(static_cast<ReduceOp>(scatter.scatter_op))
                                    : "Overwrite",
                                access_name(variant, scatter.slot), buffers, scatter.slot);
}

}  // namespace

KernelDefinition define_prologue(KernelDefinition scan, const ProgramTraits& traits,
                                 const FusedVariant& variant) {
  scan.label = traits.program.name() + "_" + scan.label;
  scan.declarations = program_struct(traits, variant);
  scan.arguments.pop_back();
  scan.setup = fmt::format("const ScanPrologue<Program> input = {{{}, parameters}}",
                           add_buffers(scan, traits));
  add_parameters(scan);
  return scan;
}

KernelDefinition define_fused(const ProgramTraits& traits, const FusedVariant& variant) {
  KernelDefinition definition;
  definition.label = traits.program.name();
  definition.declarations = program_struct(traits, variant);
  const std::string buffers = add_buffers(definition, traits);
  if (traits.has_rows) {
    call_rows(definition, traits, variant, buffers);
  } else if (traits.scattered >= 0) {
    call_scatter(definition, traits, variant, buffers);
  } else if (variant.form == FusedForm::Tiles) {
    definition.header = "tiles.h";
    definition.shared_type = tile_memory(traits, variant);
    definition.call = fmt::format("map_tiles<Program>(context, memory, {}, parameters)", buffers);
  } else {
    definition.header = "fused.h";
    definition.call =
        fmt::format("map_elements<Program>(context, memory, {}, parameters)", buffers);
  }
  add_parameters(definition);
  return definition;
}

}  // namespace ferrule::detail
