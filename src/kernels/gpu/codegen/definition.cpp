#include "kernels/gpu/codegen/definition.h"

#include <fmt/format.h>

#include "runtime/compile/digest.h"

namespace ferrule::detail {

std::string unique_name(const KernelDefinition& definition) {
  std::string text =
      fmt::format("{}\n{}\n{}\n{} {}\n{}\n{}\n{}", definition.header, definition.declarations,
                  definition.shared_type, definition.max_threads, definition.resident_groups,
                  definition.call, definition.setup + definition.prefetch, definition.jobs);
  text += fmt::format(" {} {}", definition.dynamic_shared_bytes, definition.cluster_size);
  for (const KernelArgument& argument : definition.arguments) {
    text +=
        fmt::format("\n{} {} {}", static_cast<int>(argument.kind), argument.type, argument.name);
  }
  const char* const form = definition.jobs != 0 ? "_many" : "";
  return fmt::format("{}{}_{:.20}", definition.label, form, digest(text));
}

std::string kernel_source(Backend backend, const KernelDefinition& definition,
                          const std::string& name) {
  const auto entry_point = backend == Backend::Cuda ? cuda_entry_point : metal_entry_point;
  return fmt::format("#include \"ferrule/gpu/{}\"\nnamespace ferrule::shader {{\n{}\n{}}}\n",
                     definition.header, definition.declarations, entry_point(definition, name));
}

std::string kernel_type(Dtype dtype) {
  switch (dtype) {
    case Dtype::Float16: return "Float16";
    case Dtype::BFloat16: return "BFloat16";
    case Dtype::Float32: return "float";
    case Dtype::Float64: return "double";
    case Dtype::Complex64: return "Complex64";
    default: return std::string(name_of(dtype));
  }
}

}  // namespace ferrule::detail
