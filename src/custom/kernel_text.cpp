#include "custom/kernel_text.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <array>

#include "kernels/gpu/codegen/definition.h"
#include "ops/checks.h"
#include "runtime/compile/digest.h"

namespace ferrule::detail {
namespace {

using fast::KernelCall;
using fast::KernelLanguage;
using fast::KernelSource;

/// The attributes of Metal that a body gets if it names them.
constexpr std::array<std::pair<std::string_view, std::string_view>, 16> metal_attributes{
    {{"uint3", "dispatch_threads_per_threadgroup"},
     {"uint", "dispatch_simdgroups_per_threadgroup"},
     {"uint", "dispatch_quadgroups_per_threadgroup"},
     {"uint", "quadgroup_index_in_threadgroup"},
     {"uint", "quadgroups_per_threadgroup"},
     {"uint", "simdgroup_index_in_threadgroup"},
     {"uint", "simdgroups_per_threadgroup"},
     {"uint", "thread_execution_width"},
     {"uint", "thread_index_in_quadgroup"},
     {"uint", "thread_index_in_simdgroup"},
     {"uint", "thread_index_in_threadgroup"},
     {"uint3", "thread_position_in_threadgroup"},
     {"uint3", "threadgroup_position_in_grid"},
     {"uint3", "threadgroups_per_grid"},
     {"uint", "threads_per_simdgroup"},
     {"uint3", "threads_per_threadgroup"}}};

std::string type_in(KernelLanguage language, Dtype dtype) {
  if (language == KernelLanguage::Portable) return kernel_type(dtype);
  return dtype == Dtype::Bool ? "bool" : fmt::format("{}_t", name_of(dtype));
}

class Writer {
 public:
  Writer(const KernelSource& source, const KernelCall& call) : source_(source), call_(call) {
    for (std::size_t i = 0; i < call.inputs.size(); ++i)
      arguments_.push_back({Arg::Kind::Read, type_in(source.language, call.inputs[i].dtype()),
                            source.input_names[i]});
    for (std::size_t i = 0; i < call.outputs.size(); ++i)
      arguments_.push_back({Arg::Kind::Write, type_in(source.language, call.outputs[i].dtype),
                            source.output_names[i]});
    for (std::size_t i = 0; i < call.inputs.size(); ++i)
      describe(call.inputs[i].shape(), source.input_names[i]);
    if (source.language != KernelLanguage::Cuda)
      add_inline("Index3", "ferrule_grid", bytes_of(&call.grid));
  }

  KernelText write(Backend backend) && {
    const auto text_for = [&](const std::string& name) {
      return source_.language == KernelLanguage::Cuda    ? cuda(name)
             : source_.language == KernelLanguage::Metal ? metal(name)
                                                         : portable(name, backend);
    };
    std::string name = fmt::format("{}_{:.20}", source_.name, digest(text_for(source_.name)));
    std::string text = text_for(name);
    return {std::move(name), std::move(text), std::move(inlines_)};
  }

 private:
  [[nodiscard]] bool uses(std::string_view name) const {
    return source_.body.find(name) != std::string::npos;
  }

  void add_inline(std::string type, std::string name, InlineBytes bytes) {
    arguments_.push_back({Arg::Kind::Inline, std::move(type), std::move(name)});
    inlines_.push_back(std::move(bytes));
  }

  void describe(const Shape& shape, const std::string& name) {
    std::array<std::int32_t, max_rank> sizes{};
    std::array<std::int64_t, max_rank> strides{};
    const auto rank = static_cast<std::int32_t>(shape.size());
    std::int64_t stride = 1;
    for (int axis = rank; axis-- > 0; stride *= shape[axis]) {
      if (shape[axis] > INT32_MAX && uses(name + "_shape"))
        refuse(source_.name, "{}_shape cannot hold {}.", name, shape);
      sizes[axis] = static_cast<std::int32_t>(shape[axis]);
      strides[axis] = stride;
    }
    if (uses(name + "_shape")) add_inline("Axes<int>", name + "_shape", bytes_of(&sizes));
    if (uses(name + "_strides")) add_inline("Axes<long>", name + "_strides", bytes_of(&strides));
    if (uses(name + "_ndim")) add_inline("int", name + "_ndim", bytes_of(&rank));
  }

  /// So that the compiler counts the user's own lines.
  [[nodiscard]] std::string numbered(const std::string& text, std::string_view part) const {
    return fmt::format("\n#line 1 \"{}{}\"\n{}\n", source_.name, part, text);
  }

  [[nodiscard]] std::string body() const {
    std::string constants;
    for (const auto& [name, value] : call_.template_arguments) {
      if (const Dtype* dtype = std::get_if<Dtype>(&value)) {
        constants += fmt::format("using {} = {};\n", name, type_in(source_.language, *dtype));
      } else if (const bool* flag = std::get_if<bool>(&value)) {
        constants += fmt::format("constexpr bool {} = {};\n", name, *flag);
      } else {
        constants += fmt::format("constexpr auto {} = {};\n", name, std::get<std::int64_t>(value));
      }
    }
    return constants + "{" + numbered(source_.body, "") + "}";
  }

  [[nodiscard]] std::string cuda(const std::string& name) const {
    std::vector<std::string> parameters;
    parameters.reserve(arguments_.size());
    for (const auto& [kind, type, own] : arguments_) {
      parameters.push_back(
          kind == Arg::Kind::Inline
              ? fmt::format("const __grid_constant__ {} {}", type, own)
              : fmt::format("{}{}* {}", kind == Arg::Kind::Read ? "const " : "", type, own));
    }
    return fmt::format(
        "#include \"ferrule/gpu/conventions.h\"{}extern \"C\" __global__ void {}({}) {{\n{}}}\n",
        numbered(source_.header, " header"), name, fmt::join(parameters, ", "), body());
  }

  [[nodiscard]] std::string metal_parameter(std::size_t slot) const {
    const auto& [kind, type, name] = arguments_[slot];
    if (kind == Arg::Kind::Read)
      return fmt::format("device const {}{} {}", type, call_.inputs[slot].ndim() == 0 ? '&' : '*',
                         name);
    if (kind == Arg::Kind::Write)
      return fmt::format("device {}* {}", source_.atomic_outputs ? "atomic<" + type + ">" : type,
                         name);
    if (!type.starts_with("Axes<")) return fmt::format("constant {}& {}", type, name);
    return fmt::format("constant {}* {}", type == "Axes<int>" ? "int" : "long", name);
  }

  [[nodiscard]] std::string metal(const std::string& name) const {
    std::string parameters;
    for (std::size_t slot = 0; slot < arguments_.size(); ++slot)
      parameters += fmt::format("    {} [[buffer({})]],\n", metal_parameter(slot), slot);
    for (const auto& [type, attribute] : metal_attributes) {
      if (uses(attribute)) parameters += fmt::format("    {0} {1} [[{1}]],\n", type, attribute);
    }
    return fmt::format(
        "#include \"ferrule/gpu/conventions.h\"{}kernel void {}(\n{}"
        "    uint3 thread_position_in_grid [[thread_position_in_grid]]) {{\n"
        "  const uint3 threads_per_grid = {{ferrule_grid.x, ferrule_grid.y, ferrule_grid.z}};\n"
        "  if (is_beyond(thread_position_in_grid, threads_per_grid)) return;\n{}}}\n",
        numbered(source_.header, " header"), name, parameters, body());
  }

  [[nodiscard]] std::string portable(const std::string& name, Backend backend) const {
    const Size3 group = call_.threadgroup;
    return kernel_source(
        backend,
        {.label = name,
         .header = "custom.h",
         .declarations = numbered(source_.header, " header") + "struct CustomMemory {" +
                         numbered(source_.shared, " shared") + "};",
         .arguments = arguments_,
         .shared_type = "CustomMemory",
         .max_threads = group.x * group.y * group.z,
         .call = "const Index3 position = position_in_grid(context);\nif (is_beyond(position, "
                 "Index3(ferrule_grid))) return;\n" +
                 body()},
        name);
  }

  const KernelSource& source_;
  const KernelCall& call_;
  std::vector<KernelArgument> arguments_;
  std::vector<InlineBytes> inlines_;
};

}  // namespace

KernelText kernel_text(const KernelSource& source, const KernelCall& call, Backend backend) {
  return Writer(source, call).write(backend);
}

}  // namespace ferrule::detail
