// Building and launching a loop kernel.
#include <fmt/format.h>

#include <algorithm>

#include "base/sizes.h"
#include "kernels/gpu/codegen/definition.h"
#include "kernels/gpu/loops/sharing.h"

namespace ferrule::detail {
namespace {

/// A grid has there only a total for each warp.
std::size_t shared_bytes_of_group(const LoopSource& source, int width) {
  return std::max<std::size_t>(is_grid(width) ? 0 : source.shared_bytes * teams_in_a_group(width),
                               128);
}

KernelDefinition define_loop(const LoopProgram& program, const LoopSource& source, int width) {
  KernelDefinition definition{.label = "loop",
                              .header = is_grid(width) ? "grid_loop.h" : "loop.h",
                              .arguments = {},
                              .call = {}};
  for (std::size_t i = 0; i < program.places.size(); ++i) {
    if (const std::optional<std::int64_t> offset = program.places[i].packed_offset) {
      if (*offset == 0) definition.arguments.push_back({Arg::Kind::Read, "uint8", "packed"});
      continue;
    }
    const bool is_input = i < program.input_count();
    const int value =
        is_input ? static_cast<int>(i) : program.outputs[i - program.input_count()].value;
    definition.arguments.push_back({is_input ? Arg::Kind::Read : Arg::Kind::Write,
                                    kernel_type(program.values[value].dtype),
                                    fmt::format("b{}", i)});
  }
  if (program.may_raise) definition.arguments.push_back({Arg::Kind::Write, "int64", "faults"});
  if (is_grid(width)) definition.arguments.push_back({Arg::Kind::Write, "uint8", "scratch"});
  std::string parameters;
  std::string names;
  for (const auto& [kind, type, name] : definition.arguments) {
    parameters += fmt::format("FERRULE_DEVICE {}{}* {}, ", kind == Arg::Kind::Read ? "const " : "",
                              type, name);
    names += name + ", ";
  }
  const std::string numbers = fmt::format("LoopNumbers<{}>", source.numbers.size());
  definition.arguments.push_back({Arg::Kind::Inline, numbers, "numbers"});
  definition.shared_type = fmt::format("LoopMemory<{}>", shared_bytes_of_group(source, width));
  definition.max_threads = is_grid(width) ? threads_in_grid_group : width * teams_in_a_group(width);
  definition.declarations = fmt::format(
      "FERRULE_FUNCTION void run_loop(Context context, FERRULE_SHARED {}& memory, {}"
      "FERRULE_CONSTANT {}& p) {{\n{}}}\n",
      definition.shared_type, parameters, numbers, source.body);
  definition.call = fmt::format("run_loop(context, memory, {}numbers)", names);
  return definition;
}

}  // namespace

std::optional<LoopKernel> LoopKernel::build(const Device& device, const LoopProgram& program,
                                            int width) {
  const Backend backend = device.info().backend;
  LoopSource source = write_loop(program, Sharing(program, width));
  if (shared_bytes_of_group(source, width) > (backend == Backend::Cuda ? 48 : 32) * kibibyte ||
      source.numbers.size() * sizeof(std::int64_t) > max_inline_bytes - 256)
    return std::nullopt;
  const KernelDefinition definition = define_loop(program, source, width);
  const std::string name = unique_name(definition);
  LoopKernel kernel(
      device.pipeline_from_source(name, [&] { return kernel_source(backend, definition, name); }));
  kernel.grid_.x =
      is_grid(width) ? width / threads_in_grid_group
                     : ceil_div(element_count(program.rows), std::int64_t{teams_in_a_group(width)});
  kernel.group_.x = definition.max_threads;
  kernel.scratch_bytes_ = is_grid(width) ? std::max<std::size_t>(2 * source.shared_bytes, 1) : 0;
  for (std::size_t i = 0; i < program.places.size() + (program.may_raise ? 1 : 0); ++i) {
    if (i == program.places.size() || program.places[i].packed_offset.value_or(0) == 0)
      kernel.passed_.push_back(i);
  }
  kernel.numbers_ = std::move(source.numbers);
  return kernel;
}

void LoopKernel::encode(Encoder& encoder, std::span<const Arg> args, std::int64_t turns) const {
  std::vector<std::int64_t> numbers = numbers_;
  numbers[0] = turns;
  std::vector<Arg> all;
  all.reserve(passed_.size() + 2);
  for (const std::size_t i : passed_) all.push_back(args[i]);
  if (scratch_bytes_ != 0) all.push_back(encoder.scratch(scratch_bytes_).write());
  all.push_back(Arg::bytes(numbers.data(), numbers.size() * sizeof(std::int64_t)));
  encoder.commands().dispatch(pipeline_, grid_, group_, all);
}

}  // namespace ferrule::detail
