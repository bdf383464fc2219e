// The kernels that `Device::pipeline` offers on a GPU. Their bodies are in device/library.h.
#include "runtime/library.h"

#include <fmt/format.h>

#include <utility>

#include "ferrule/error.h"
#include "kernels/gpu/definition.h"

namespace ferrule::detail {

namespace {

constexpr int highest_exponent = 16;

std::optional<std::vector<KernelArgument>> arguments_of(std::string_view name) {
  using enum Arg::Kind;
  using List = std::vector<KernelArgument>;
  const KernelArgument count{Inline, "uint64", "count"};
  const KernelArgument out{Write, "float", "out"};
  if (name == "fill_uint32") {
    return List{{Write, "uint32", "out"}, {Inline, "uint32", "value"}, count};
  }
  if (name == "add_float32") return List{{Read, "float", "a"}, {Read, "float", "b"}, out, count};
  if (name == "scale_float32") {
    return List{{Read, "float", "x"}, out, {Inline, "float", "factor"}, count};
  }
  return std::nullopt;
}

std::string template_arguments(std::string_view name, const Constants& constants) {
  if (name != "scale_float32") {
    if (constants.empty()) return "";
    throw InvalidArgument(fmt::format("The kernel '{}' takes no constants.", name));
  }
  bool accumulates = false;
  int exponent = 1;
  for (const Constant& constant : constants) {
    const bool* flag = std::get_if<bool>(&constant.value);
    const int* number = std::get_if<int>(&constant.value);
    if (constant.index == 0 && flag != nullptr) {
      accumulates = *flag;
    } else if (constant.index == 1 && number != nullptr && *number >= 0 &&
               *number <= highest_exponent) {
      exponent = *number;
    } else {
      throw InvalidArgument(
          fmt::format("The kernel '{}' cannot take that constant {}: its constant 0 is a bool, and "
                      "its constant 1 an int from 0 to {}.",
                      name, constant.index, highest_exponent));
    }
  }
  return fmt::format("<{}, {}>", accumulates, exponent);
}

}  // namespace

std::optional<std::string> gpu_library_source(Backend backend, std::string_view name,
                                              const Constants& constants) {
  std::optional<std::vector<KernelArgument>> arguments = arguments_of(name);
  if (!arguments) return std::nullopt;
  std::string call =
      fmt::format("library::{}{}(context, memory", name, template_arguments(name, constants));
  for (const KernelArgument& argument : *arguments) call += ", " + argument.name;
  const KernelDefinition definition{.label = std::string(name),
                                    .header = "library.h",
                                    .arguments = std::move(*arguments),
                                    .max_threads = 1024,
                                    .call = call + ")"};
  return inline_gpu_headers(backend, kernel_source(backend, definition, definition.label));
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
