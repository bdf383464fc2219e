#include "runtime/metal/pipelines.h"

#include <fmt/format.h>

#include <algorithm>
#include <filesystem>
#include <variant>

#include "base/environment.h"
#include "ferrule/error.h"
#include "runtime/metal/command_stream.h"
#include "runtime/metal/gpu.h"

namespace ferrule::detail::metal {
namespace {

/// Even safe maths contracts a product and a sum.
constexpr std::string_view preamble = "#pragma METAL fp contract(off)\n#line 1 \"source\"\n";

class MetalKernel final : public Kernel {
 public:
  MetalKernel(std::string name, KernelTraits traits, Object state)
      : Kernel(std::move(name), std::move(traits)), state_(std::move(state)) {}

  void launch(const Launch& launch, void* stream) const override {
    static_cast<CommandStream*>(stream)->dispatch(state_.get(), launch.grid, launch.group,
                                                  launch.args);
  }

 private:
  Object state_;
};

UInteger language_version() {
  if (the_gpu().runs_macos(26)) return 0x40000;
  return the_gpu().runs_macos(15) ? 0x30002 : 0x30001;
}

Object compile_options() {
  Object options = new_object("MTLCompileOptions");
  selectors::set_language_version(options, language_version());
  if (the_gpu().runs_macos(15)) {
    selectors::set_math_mode(options, math_safe);
    selectors::set_math_functions(options, functions_precise);
  } else {
    selectors::set_fast_math(options, false);
  }
  return options;
}

Object constant_values(const Constants& constants) {
  Object values = new_object("MTLFunctionConstantValues");
  for (const Constant& constant : constants) {
    const UInteger type =
        std::holds_alternative<bool>(constant.value) ? data_type_bool : data_type_int;
    std::visit(
        [&](const auto& value) { selectors::set_constant(values, &value, type, constant.index); },
        constant.value);
  }
  return values;
}

std::optional<std::vector<ArgumentSlot>> slots_of(Id reflection, const std::string& name) {
  Id bindings = reflection == nullptr ? nullptr : selectors::bindings(reflection);
  if (bindings == nullptr) return std::nullopt;
  std::vector<ArgumentSlot> slots;
  for (UInteger i = 0; i < selectors::count(bindings); ++i) {
    Id binding = selectors::object_at(bindings, i);
    if (selectors::type(binding) != binding_buffer) {
      throw PipelineError(
          fmt::format("The kernel '{}' has a parameter that is no buffer, and a dispatch gives "
                      "only buffers and "
                      "bytes. Declare threadgroup memory in its body.",
                      name));
    }
    const UInteger index = selectors::index(binding);
    slots.resize(std::max<std::size_t>(slots.size(), index + 1));
    slots[index] = {selectors::buffer_data_size(binding),
                    std::max<UInteger>(selectors::buffer_alignment(binding), 1)};
  }
  return slots;
}

}  // namespace

Object compile_library(const std::string& name, const std::string& source) {
  require_usable();
  debug_log("compiling " + name);
  const Pool pool;
  Id error = nullptr;
  // A compile that succeeds may set the error too, to its warnings.
  Object library = Object::adopt(selectors::new_library_from_source(
      the_gpu().device, to_ns_string(std::string(preamble) + source), compile_options().get(),
      &error));
  if (library) return library;
  throw PipelineError(
      fmt::format("The kernel '{}' does not compile:\n{}", name, describe_error(error)));
}

Object open_kernel_library(const std::string& source) {
  const std::optional<std::string> folder = environment_text("FERRULE_KERNEL_LIBRARY");
  if (!folder) {
    try {
      return compile_library("library", source);
    } catch (const PipelineError& error) {
      throw LibraryError(error.what());
    }
  }
  require_usable();
  const Pool pool;
  const std::string path = std::filesystem::absolute(*folder) / "ferrule.metallib";
  Id error = nullptr;
  Object library =
      Object::adopt(selectors::new_library_from_url(the_gpu().device, to_file_url(path), &error));
  if (library) return library;
  throw LibraryError(
      fmt::format("FERRULE_KERNEL_LIBRARY: {} does not load: {}", path, describe_error(error)));
}

Pipeline make_pipeline(const Object& library, const std::string& name, const Constants& constants) {
  require_usable();
  const Pool pool;
  Id error = nullptr;
  const Object function = Object::adopt(selectors::new_function(
      library, to_ns_string(name), constant_values(constants).get(), &error));
  if (!function) {
    throw PipelineError(fmt::format(
        "The source of the kernel '{0}' has no entry point of that name that can be used: {1}. "
        "Declare it as kernel void {0}(...).",
        name, describe_error(error)));
  }
  Id reflection = nullptr;
  Object state = Object::adopt(selectors::new_pipeline(the_gpu().device, function.get(),
                                                       option_binding_info, &reflection, &error));
  if (!state) {
    throw PipelineError(
        fmt::format("The kernel '{}' does not load: {}", name, describe_error(error)));
  }
  KernelTraits traits{
      .device = gpu,
      .max_threads_per_threadgroup =
          static_cast<std::uint32_t>(selectors::max_total_threads(state)),
      .execution_width = static_cast<std::uint32_t>(selectors::execution_width(state)),
      .slots = slots_of(reflection, name)};
  return Pipeline(std::make_shared<MetalKernel>(name, std::move(traits), std::move(state)));
}

}  // namespace ferrule::detail::metal
