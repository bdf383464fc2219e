// The Metal entry point of a portable kernel.
#include <fmt/format.h>

#include "kernels/gpu/codegen/definition.h"

namespace ferrule::detail {

namespace {

std::string declaration(const KernelArgument& argument) {
  switch (argument.kind) {
    case Arg::Kind::Read: return fmt::format("device const {}* {}", argument.type, argument.name);
    case Arg::Kind::Write: return fmt::format("device {}* {}", argument.type, argument.name);
    case Arg::Kind::Inline: break;
  }
  return fmt::format("constant {}& {}", argument.type, argument.name);
}

}  // namespace

// Without a host name, Metal would know the kernel by its namespace too. Without the bound on
// threads, it might use so many registers that the threadgroup no longer fits.
std::string metal_entry_point(const KernelDefinition& definition, const std::string& name) {
  std::string buffers;
  for (std::size_t slot = 0; slot < definition.arguments.size(); ++slot) {
    buffers +=
        fmt::format("    {} [[buffer({})]],\n", declaration(definition.arguments[slot]), slot);
  }
  return fmt::format(
      "[[host_name(\"{0}\")]] [[max_total_threads_per_threadgroup({1})]] kernel void {0}(\n{2}"
      "    uint3 member [[thread_position_in_threadgroup]],\n"
      "    uint3 group [[threadgroup_position_in_grid]],\n"
      "    uint3 members [[threads_per_threadgroup]],\n"
      "    uint3 groups [[threadgroups_per_grid]]) {{\n"
      "  threadgroup {3} memory;\n"
      "  const Context context = {{to_index(member), to_index(group), to_index(members), "
      "to_index(groups)}};\n"
      "  {4};\n"
      "  {5};\n"
      "}}\n",
      name, definition.max_threads, buffers, definition.shared_type, definition.setup,
      definition.call);
}

}  // namespace ferrule::detail
