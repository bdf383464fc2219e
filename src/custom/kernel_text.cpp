#include "custom/kernel_text.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <bit>
#include <sstream>

#include "base/sizes.h"
#include "base/text.h"
#include "custom/msl/tokens.h"
#include "ops/checks.h"
#include "runtime/compile/digest.h"

namespace ferrule::detail {
namespace {

using fast::KernelCall;
using fast::KernelLanguage;

std::string type_in(KernelLanguage language, Dtype dtype) {
  if (language == KernelLanguage::Portable) return kernel_type(dtype);
  return dtype == Dtype::Bool ? "bool" : std::string(name_of(dtype)) + "_t";
}

/// What a template argument is declared as, and its value.
std::pair<std::string_view, std::string> spelled(KernelLanguage language,
                                                 const fast::TemplateArgument& argument) {
  if (const Dtype* dtype = std::get_if<Dtype>(&argument.second))
    return {"typename", type_in(language, *dtype)};
  if (const bool* flag = std::get_if<bool>(&argument.second))
    return {"bool", *flag ? "true" : "false"};
  const std::int64_t number = std::get<std::int64_t>(argument.second);
  return {number == static_cast<std::int32_t>(number) ? "int" : "long", std::to_string(number)};
}

/// Leaves out the toolkit's headers for which cuda/conventions.device.h stands.
std::string without_known_includes(std::string_view source) {
  Tokens tokens(source);
  for (std::size_t i = 0; i < tokens.size(); ++i) {
    if (!tokens.is_directive(i)) continue;
    const Tokens words(tokens[i].substr(1));
    if (words[0] == "include" &&
        words.is_any(2, {"cuda_fp16", "cuda_bf16", "cuda_runtime", "cooperative_groups", "stdint",
                         "cstdint", "math", "cmath"}))
      tokens.output(i).clear();
  }
  return tokens.written();
}

std::string_view line_of(std::string_view text, int number) {
  for (; number > 1; --number) text.remove_prefix(std::min(text.find('\n'), text.size() - 1) + 1);
  return trim(text.substr(0, text.find('\n')));
}

}  // namespace

PreparedKernel::PreparedKernel(fast::KernelSource source) : KernelSource(std::move(source)) {
  for (const std::string& input : input_names)
    described.push_back({uses(input + "_shape"), uses(input + "_strides"), uses(input + "_ndim")});
  fingerprint = digest(fmt::format("{} {} {} {} {} {} {}", static_cast<int>(language), input_names,
                                   output_names, atomic_outputs, digest(body), digest(header),
                                   digest(shared)));
}

msl::Geometry geometry_of(const KernelCall& call) {
  const auto clipped = [](std::uint32_t size, std::uint32_t threads) {
    return std::max(std::min(size, threads), 1U);
  };
  const auto groups = [](std::int64_t threads, std::int64_t size) {
    return static_cast<std::uint32_t>(ceil_div(threads, size));
  };
  const Size3 grid = call.grid;
  const msl::Extent group{clipped(call.threadgroup.x, grid.x), clipped(call.threadgroup.y, grid.y),
                          clipped(call.threadgroup.z, grid.z)};
  return {{grid.x, grid.y, grid.z},
          group,
          {groups(grid.x, group.x), groups(grid.y, group.y), groups(grid.z, group.z)}};
}

KernelText::KernelText(const PreparedKernel& kernel, const KernelCall& call, Backend backend)
    : kernel_(kernel), call_(call), backend_(backend) {
  const auto add_array = [&](Arg::Kind kind, Dtype dtype, const std::string& name) {
    if (kernel.language == KernelLanguage::Metal && dtype == Dtype::Float64)
      refuse(kernel.name, "{} is of float64, which Metal lacks. Use float32.", name);
    arguments_.push_back({kind, type_in(kernel.language, dtype), name});
  };
  for (std::size_t i = 0; i < call.inputs.size(); ++i)
    add_array(Arg::Kind::Read, call.inputs[i].dtype(), kernel.input_names[i]);
  for (std::size_t i = 0; i < call.outputs.size(); ++i)
    add_array(Arg::Kind::Write, call.outputs[i].dtype, kernel.output_names[i]);
  for (std::size_t i = 0; i < call.inputs.size(); ++i) describe(i);
  if (kernel.language == KernelLanguage::Portable)
    add_inline("Index3", "ferrule_grid", bytes_of(&call.grid));
  if (kernel.language == KernelLanguage::Metal) {
    const msl::Geometry geometry = geometry_of(call);
    if (arguments_.size() < max_arguments) {
      add_inline("ferrule_Geometry", "ferrule_geometry", bytes_of(&geometry));
    } else {
      fixed_geometry_ = geometry;
    }
  }
  if (arguments_.size() > max_arguments)
    refuse(kernel.name, "its arrays and shapes are {} arguments, but it may have only {}.",
           arguments_.size(), max_arguments);
}

void KernelText::add_inline(std::string type, std::string name, InlineBytes bytes) {
  arguments_.push_back({Arg::Kind::Inline, std::move(type), std::move(name)});
  inlines_.push_back(std::move(bytes));
}

void KernelText::describe(std::size_t input) {
  const Shape& shape = call_.inputs[input].shape();
  const std::string& name = kernel_.input_names[input];
  const PreparedKernel::Described wanted = kernel_.described[input];
  std::array<std::int32_t, max_rank> sizes{};
  std::array<std::int64_t, max_rank> strides{};
  const auto rank = static_cast<std::int32_t>(shape.size());
  std::int64_t stride = 1;
  for (int axis = rank; axis-- > 0; stride *= shape[axis]) {
    if (shape[axis] > INT32_MAX && wanted.shape)
      refuse(kernel_.name, "{}_shape cannot hold {}.", name, shape);
    sizes[axis] = static_cast<std::int32_t>(shape[axis]);
    strides[axis] = stride;
  }
  if (wanted.shape) add_inline("Axes<int>", name + "_shape", bytes_of(&sizes));
  if (wanted.strides) add_inline("Axes<long>", name + "_strides", bytes_of(&strides));
  if (wanted.rank) add_inline("int", name + "_ndim", bytes_of(&rank));
}

/// As in MLX, whose users' functions name these address spaces.
KernelText::Passing KernelText::passing(std::size_t slot) const {
  if (arguments_[slot].kind == Arg::Kind::Inline)
    return arguments_[slot].type.starts_with("Axes<") ? Passing::ConstantPointer
                                                      : Passing::Reference;
  if (slot >= call_.inputs.size() || kernel_.language != KernelLanguage::Metal)
    return Passing::Pointer;
  const Array& input = call_.inputs[slot];
  if (input.ndim() == 0) return Passing::Reference;
  return backend_ == Backend::Metal && input.size() < 8 ? Passing::ConstantPointer
                                                        : Passing::Pointer;
}

/// What the compiler must leave registers for. It has few values, so that one kernel serves many
/// calls.
std::uint32_t KernelText::most_threads() const {
  const Size3 group = call_.threadgroup;
  const std::uint32_t threads = group.x * group.y * group.z;
  if (kernel_.language == KernelLanguage::Portable) return threads;
  return backend_ == Backend::Cuda ? std::max(std::bit_ceil(threads), 256U) : 1024;
}

std::string KernelText::entry_point() const {
  std::string key = kernel_.fingerprint + std::to_string(most_threads()) + geometry_constant();
  for (std::size_t slot = 0; slot < arguments_.size(); ++slot)
    key.append(1, static_cast<char>(passing(slot))).append(arguments_[slot].type);
  for (const fast::TemplateArgument& argument : call_.template_arguments)
    key.append(" ")
        .append(argument.first)
        .append("=")
        .append(spelled(kernel_.language, argument).second);
  return kernel_.name + "_" + digest(key).substr(0, 20);
}

std::string KernelText::write() const {
  if (kernel_.language == KernelLanguage::Portable) return portable();
  if (kernel_.language == KernelLanguage::Cuda) return cuda();
  return backend_ == Backend::Metal ? metal() : translated();
}

/// So that the compiler counts the user's own lines.
std::string KernelText::numbered(std::string_view text, std::string_view part) const {
  return fmt::format("\n#line 1 \"{}{}\"\n{}\n\n#line 1 \"<generated>\"\n", kernel_.name, part,
                     text);
}

KernelText::Template KernelText::as_template() const {
  if (call_.template_arguments.empty()) return {};
  std::vector<std::string> parameters;
  std::vector<std::string> values;
  for (const fast::TemplateArgument& argument : call_.template_arguments) {
    auto [kind, value] = spelled(kernel_.language, argument);
    parameters.push_back(fmt::format("{} {}", kind, argument.first));
    values.push_back(std::move(value));
  }
  return {fmt::format("template <{}>\n", fmt::join(parameters, ", ")),
          fmt::format("<{}>", fmt::join(values, ", "))};
}

std::string KernelText::body_with_constants() const {
  std::string constants;
  for (const fast::TemplateArgument& argument : call_.template_arguments) {
    const auto [kind, value] = spelled(kernel_.language, argument);
    constants += kind == "typename"
                     ? fmt::format("using {} = {};\n", argument.first, value)
                     : fmt::format("constexpr {} {} = {};\n", kind, argument.first, value);
  }
  return constants + "{" + numbered(kernel_.body, "") + "}";
}

std::string KernelText::portable() const {
  const std::string name = entry_point();
  return kernel_source(
      backend_,
      {.label = name,
       .header = "custom.h",
       .declarations = numbered(kernel_.header, " header") + "struct CustomMemory {" +
                       numbered(kernel_.shared, " shared") + "};",
       .arguments = arguments_,
       .shared_type = "CustomMemory",
       .max_threads = most_threads(),
       .call = "const Index3 position = position_in_grid(context);\nif (is_beyond(position, "
               "Index3(ferrule_grid))) return;\n" +
               body_with_constants()},
      name);
}

/// The body is a template, so that `if constexpr` may leave out what would not compile.
std::string KernelText::cuda() const {
  std::vector<std::string> outer;
  std::vector<std::string> inner;
  std::vector<std::string_view> names;
  for (const auto& [kind, type, name] : arguments_) {
    const bool is_inline = kind == Arg::Kind::Inline;
    inner.push_back(fmt::format("{}{}{} {}", kind == Arg::Kind::Write ? "" : "const ", type,
                                is_inline ? '&' : '*', name));
    outer.push_back(is_inline ? fmt::format("const __grid_constant__ {} {}", type, name)
                              : inner.back());
    names.emplace_back(name);
  }
  const auto [heading, values] = as_template();
  return fmt::format(
      "#include \"ferrule/gpu/conventions.h\"{}{}__forceinline__ void ferrule_body({}) {{{{{}}}}}\n"
      "extern \"C\" __global__ void __launch_bounds__({}) {}({}) {{\n  ferrule_body{}({});\n}}\n",
      numbered(without_known_includes(kernel_.header), " header"), heading, fmt::join(inner, ", "),
      numbered(without_known_includes(kernel_.body), ""), most_threads(), entry_point(),
      fmt::join(outer, ", "), values, fmt::join(names, ", "));
}

std::string quote_faulty_line(const fast::KernelSource& source, std::string_view message) {
  std::istringstream lines{std::string(message)};
  for (std::string line; std::getline(lines, line);) {
    if (!line.starts_with(source.name) || line.find(": warning") != std::string::npos) continue;
    std::string_view rest = std::string_view(line).substr(source.name.size());
    const bool is_header = rest.starts_with(" header");
    if (is_header) rest.remove_prefix(7);
    if (!rest.starts_with(':') && !rest.starts_with('(')) continue;
    const auto number = parse_integer<int>(rest.substr(1, rest.find_first_of(":)", 1) - 1));
    if (!number) continue;
    return fmt::format("{}Line {} of its {} is: {}", message.ends_with('\n') ? "" : "\n", *number,
                       is_header ? "header" : "source",
                       line_of(is_header ? source.header : source.body, *number));
  }
  return "";
}

}  // namespace ferrule::detail
