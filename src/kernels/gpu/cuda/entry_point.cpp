// The CUDA entry point of a portable kernel.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include "kernels/gpu/codegen/definition.h"
#include "runtime/cuda/module_kernel.h"
#include "runtime/queue/batches.h"

namespace ferrule::detail {

namespace {

std::string declaration(const KernelArgument& argument) {
  return fmt::format("{}{}{} {}", argument.kind == Arg::Kind::Read ? "const " : "", argument.type,
                     argument.kind == Arg::Kind::Inline ? "" : "*", argument.name);
}

/// The parts of an entry point that give its body `context` and its arguments.
struct Arrival {
  std::string types;
  std::string parameters;
  std::string statements;
};

Arrival alone(const KernelDefinition& definition) {
  std::vector<std::string> parameters;
  parameters.reserve(definition.arguments.size());
  for (const KernelArgument& argument : definition.arguments) {
    // Without the attribute, a struct that is indexed at run time is copied to each thread's stack.
    parameters.push_back((argument.kind == Arg::Kind::Inline ? "const __grid_constant__ " : "") +
                         declaration(argument));
  }
  return {"", fmt::format("{}", fmt::join(parameters, ", ")), "  const Context context = {};\n"};
}

/// See Note [Batches].
Arrival in_batch(const KernelDefinition& definition) {
  std::string members;
  std::string statements =
      "  int job = 0;\n"
      "  uint32 first_group = 0;\n"
      "  while (blockIdx.x >= batch.ends[job]) first_group = batch.ends[job++];\n"
      "  const Context context = {first_group, batch.ends[job] - first_group};\n";
  for (const KernelArgument& argument : definition.arguments) {
    members += fmt::format("  alignas(8) {};\n", declaration(argument));
    statements += fmt::format("  {1} {0} = batch.jobs[job].{0};\n", argument.name,
                              argument.kind == Arg::Kind::Inline ? "const auto&" : "auto");
  }
  return {fmt::format("struct Job {{\n{}}};\nstruct Batch {{ uint32 ends[{}]; Job jobs[{}]; }};\n",
                      members, most_jobs, definition.jobs),
          "const __grid_constant__ Batch batch", statements};
}

/// See batches.cpp.
Arrival in_uniform_batch(const KernelDefinition& definition) {
  std::string values;
  std::string addresses;
  std::string statements =
      "  const uint32 job = blockIdx.x / batch.groups;\n"
      "  const Context context = {job * batch.groups, batch.groups};\n";
  for (const KernelArgument& argument : definition.arguments) {
    const bool is_inline = argument.kind == Arg::Kind::Inline;
    (is_inline ? values : addresses) += fmt::format("  alignas(8) {};\n", declaration(argument));
    statements += is_inline ? fmt::format("  const auto& {0} = batch.{0};\n", argument.name)
                            : fmt::format("  auto {0} = batch.jobs[job].{0};\n", argument.name);
  }
  return {fmt::format(
              "struct Job {{\n{}}};\nstruct Batch {{\n  uint32 groups;\n{}  Job jobs[{}];\n}};\n",
              addresses, values, definition.jobs),
          "const __grid_constant__ Batch batch", statements};
}

std::string shared_memory(const KernelDefinition& definition) {
  if (definition.dynamic_shared_bytes == 0)
    return fmt::format("  __shared__ {} memory;\n", definition.shared_type);
  return fmt::format(
      "  extern __shared__ __align__(1024) uint8 dynamic_memory[];\n"
      "  static_assert(sizeof({0}) <= {1});\n"
      "  auto& memory = *reinterpret_cast<{0}*>(dynamic_memory);\n",
      definition.shared_type, definition.dynamic_shared_bytes);
}

}  // namespace

std::string cuda_entry_point(const KernelDefinition& definition, const std::string& name) {
  const Arrival arrival = definition.jobs == 0          ? alone(definition)
                          : definition.jobs > most_jobs ? in_uniform_batch(definition)
                                                        : in_batch(definition);
  std::string bounds = std::to_string(definition.max_threads);
  if (definition.resident_groups != 0) bounds += fmt::format(", {}", definition.resident_groups);
  const std::string cluster = definition.cluster_size == 1
                                  ? ""
                                  : fmt::format("__cluster_dims__({}) ", definition.cluster_size);
  // That header has a barrier for the whole grid.
  const std::string start = definition.header == "grid_loop.h"
                                ? cuda::cooperative_launch_request(name)
                                : cuda::dependent_launch_promise(name);
  return fmt::format(
      "{}{}{}{}\nextern \"C\" __global__ void {}__launch_bounds__({}) {}({}) {{\n"
      "{}{}"
      "  start_successor();\n"
      "  {};\n"
      "  {};\n"
      "  await_predecessor();\n"
      "  {};\n"
      "}}\n",
      arrival.types, start, cuda::shared_memory_request(name), definition.dynamic_shared_bytes,
      cluster, bounds, name, arrival.parameters, shared_memory(definition), arrival.statements,
      definition.setup, definition.prefetch, definition.call);
}

}  // namespace ferrule::detail
