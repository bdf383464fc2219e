// The CUDA entry point of a portable kernel.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include "kernels/gpu/definition.h"
#include "runtime/cuda/module_kernel.h"

namespace ferrule::detail {

namespace {

std::string declaration(const KernelArgument& argument) {
  switch (argument.kind) {
    case Arg::Kind::Read: return fmt::format("const {}* {}", argument.type, argument.name);
    case Arg::Kind::Write: return fmt::format("{}* {}", argument.type, argument.name);
    case Arg::Kind::Inline: break;
  }
  // Without the attribute, a struct that is indexed at run time is copied to each thread's stack.
  return fmt::format("const __grid_constant__ {} {}", argument.type, argument.name);
}

}  // namespace

std::string cuda_entry_point(const KernelDefinition& definition, const std::string& name) {
  std::vector<std::string> parameters;
  parameters.reserve(definition.arguments.size());
  for (const KernelArgument& argument : definition.arguments) {
    parameters.push_back(declaration(argument));
  }
  return fmt::format(
      "{}extern \"C\" __global__ void __launch_bounds__({}) {}({}) {{\n"
      "  __shared__ {} memory;\n"
      "  const Context context = {{}};\n"
      "  await_predecessor();\n"
      "  {};\n"
      "}}\n",
      cuda::dependent_launch_promise(name), definition.max_threads, name,
      fmt::join(parameters, ", "), definition.shared_type, definition.call);
}

}  // namespace ferrule::detail
