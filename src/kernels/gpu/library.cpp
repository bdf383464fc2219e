// The kernels that `Device::pipeline` offers on a GPU. Their bodies are in library.device.h.
//
// On CUDA each kernel and set of constants is a source of its own. On Metal one library has them
// all, and the constants are function constants.
#include "runtime/compile/library.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <utility>

#include "ferrule/error.h"
#include "kernels/gpu/codegen/definition.h"

namespace ferrule::detail {

namespace {

constexpr int highest_exponent = 16;
constexpr std::array<std::string_view, 3> names{"fill_uint32", "add_float32", "scale_float32"};

std::vector<KernelArgument> arguments_of(std::string_view name) {
  using enum Arg::Kind;
  const KernelArgument count{Inline, "uint64", "count"};
  const KernelArgument out{Write, "float", "out"};
  if (name == "fill_uint32") return {{Write, "uint32", "out"}, {Inline, "uint32", "value"}, count};
  if (name == "add_float32") return {{Read, "float", "a"}, {Read, "float", "b"}, out, count};
  return {{Read, "float", "x"}, out, {Inline, "float", "factor"}, count};
}

/// With a value for each that the kernel has.
Constants complete_constants(std::string_view name, const Constants& constants) {
  if (name != "scale_float32") {
    if (constants.empty()) return {};
    throw InvalidArgument(fmt::format("The kernel '{}' takes no constants.", name));
  }
  Constants all{{0, false}, {1, 1}};
  for (const Constant& constant : constants) {
    const int* number = std::get_if<int>(&constant.value);
    const bool is_exponent = number != nullptr && *number >= 0 && *number <= highest_exponent;
    if (!(constant.index == 0 && number == nullptr) && !(constant.index == 1 && is_exponent)) {
      throw InvalidArgument(
          fmt::format("The kernel '{}' cannot take that constant {}: its constant 0 is a bool, and "
                      "its constant 1 an int from 0 to {}.",
                      name, constant.index, highest_exponent));
    }
    all[constant.index] = constant;
  }
  return all;
}

/// `constants` are the expressions that follow the arguments in the call of the body.
KernelDefinition define(std::string_view name, const std::vector<std::string>& constants) {
  std::vector<KernelArgument> arguments = arguments_of(name);
  std::string call = fmt::format("library::{}(context, memory", name);
  for (const KernelArgument& argument : arguments) call += ", " + argument.name;
  for (const std::string& constant : constants) call += ", " + constant;
  return {.label = std::string(name),
          .header = "library.h",
          .arguments = std::move(arguments),
          .max_threads = 1024,
          .call = call + ")"};
}

std::string cuda_source(std::string_view name, const Constants& constants) {
  std::vector<std::string> literals;
  for (const Constant& constant : constants) {
    std::visit([&](auto value) { literals.push_back(fmt::format("{}", value)); }, constant.value);
  }
  return kernel_source(Backend::Cuda, define(name, literals), std::string(name));
}

std::string metal_source() {
  std::string source =
      "#include \"ferrule/gpu/library.h\"\n"
      "constant bool scale_accumulates [[function_constant(0)]];\n"
      "constant int scale_exponent [[function_constant(1)]];\n";
  for (const std::string_view name : names) {
    std::vector<std::string> constants;
    if (name == "scale_float32") constants = {"scale_accumulates", "scale_exponent"};
    source += kernel_source(Backend::Metal, define(name, constants), std::string(name));
  }
  return source;
}

}  // namespace

std::optional<LibrarySource> gpu_library_source(Backend backend, std::string_view name,
                                                const Constants& constants) {
  if (std::find(names.begin(), names.end(), name) == names.end()) return std::nullopt;
  Constants all = complete_constants(name, constants);
  if (backend == Backend::Cuda)
    return LibrarySource{inline_gpu_headers(backend, cuda_source(name, all))};
  return LibrarySource{inline_gpu_headers(backend, metal_source()), std::move(all)};
}

std::vector<LibraryKernel> gpu_library_kernels() {
  std::vector<LibraryKernel> kernels{{"fill_uint32", {}}, {"add_float32", {}}};
  for (const bool accumulates : {false, true}) {
    for (int exponent = 0; exponent <= highest_exponent; ++exponent) {
      kernels.push_back({"scale_float32", {{0, accumulates}, {1, exponent}}});
    }
  }
  return kernels;
}

}  // namespace ferrule::detail
