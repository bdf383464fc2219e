#include "runtime/cuda/module_kernel.h"

#include <fmt/format.h>

#include <array>
#include <charconv>
#include <memory>
#include <utility>

#include "base/environment.h"
#include "ferrule/error.h"
#include "runtime/cuda/compiler.h"

namespace ferrule::detail::cuda {

namespace {

constexpr int cooperative_attribute = 2;  ///< CU_LAUNCH_ATTRIBUTE_COOPERATIVE

void check_loading(CUresult result, const std::string& name) {
  if (granted(result)) return;
  if (result == CUresult::OutOfMemory) fail(result, fmt::format("load the kernel '{}'", name));
  if (result == CUresult::NotFound) {
    throw PipelineError(fmt::format(
        "The source of the kernel '{0}' has no entry point of that name. Declare it as extern "
        "\"C\" __global__ void {0}(...).",
        name));
  }
  throw PipelineError(fmt::format("The kernel '{}' does not load: {}", name, describe(result)));
}

std::optional<std::vector<std::size_t>> parameter_sizes(CUfunction function) {
  if (api().cuFuncGetParamInfo == nullptr) return std::nullopt;
  std::vector<std::size_t> sizes;
  for (;;) {
    std::size_t offset = 0;
    std::size_t size_bytes = 0;
    const CUresult result = api().cuFuncGetParamInfo(function, sizes.size(), &offset, &size_bytes);
    if (result == CUresult::InvalidValue) return sizes;  // Past the last one.
    if (!granted(result)) return std::nullopt;
    sizes.push_back(size_bytes);
  }
}

}  // namespace

ModuleKernel::ModuleKernel(std::string name, KernelTraits traits, ModuleHandle module,
                           CUfunction function, std::uint32_t shared_bytes, Start start)
    : Kernel(std::move(name), std::move(traits)),
      module_(std::move(module)),
      function_(function),
      shared_bytes_(shared_bytes),
      start_(start) {}

CUDA_KERNEL_NODE_PARAMS ModuleKernel::node_for(const Launch& launch, Parameters& parameters) const {
  // The driver wants the address of each parameter's value, and only reads it.
  for (std::size_t i = 0; i < launch.args.size(); ++i) {
    const BoundArg& arg = launch.args[i];
    parameters[i] = arg.kind == Arg::Kind::Inline
                        ? arg.address
                        : static_cast<void*>(const_cast<void**>(&arg.address));
  }
  return {function_,
          {launch.grid.x, launch.grid.y, launch.grid.z},
          {launch.group.x, launch.group.y, launch.group.z},
          shared_bytes_,
          parameters.data()};
}

void ModuleKernel::launch(const Launch& launch, void* native_queue) const {
  static constexpr CUlaunchAttribute early{CUlaunchAttribute::programmatic_stream_serialization,
                                           {1}};
  static constexpr CUlaunchAttribute cooperative{cooperative_attribute, {1}};
  Parameters parameters{};
  const CUDA_KERNEL_NODE_PARAMS node = node_for(launch, parameters);
  const CUlaunchConfig configuration{node.grid,
                                     node.block,
                                     shared_bytes_,
                                     static_cast<CUstream>(native_queue),
                                     start_ == Start::Early ? &early : &cooperative,
                                     start_ == Start::AfterPredecessor ? 0U : 1U};
  const CUresult result =
      api().cuLaunchKernelEx(&configuration, function_, node.parameters, nullptr);
  if (result != CUresult::Success) fail(result, fmt::format("launch the kernel '{}'", name()));
}

Pipeline load_pipeline(CUcontext context, DeviceId device, const std::string& name,
                       const std::string& image, std::uint32_t shared_bytes, Start start) {
  require_usable();
  const ContextScope scope(context);
  CUmodule loaded = nullptr;
  check_loading(api().cuModuleLoadData(&loaded, image.c_str()), name);
  ModuleHandle module(
      loaded, [context](CUmodule old) { release_in(context, [&] { api().cuModuleUnload(old); }); });
  CUfunction function = nullptr;
  check_loading(api().cuModuleGetFunction(&function, loaded, name.c_str()), name);
  int max_threads = 0;
  check_loading(api().cuFuncGetAttribute(&max_threads, function_max_threads, function), name);

  KernelTraits traits{.device = device,
                      .max_threads_per_threadgroup = static_cast<std::uint32_t>(max_threads),
                      .execution_width = 32,
                      .parameter_sizes = parameter_sizes(function),
                      .only_enqueues = true};
  if (shared_bytes > 0 &&
      !granted(api().cuFuncSetAttribute(function, function_max_dynamic_shared_bytes,
                                        static_cast<int>(shared_bytes))))
    throw PipelineError(fmt::format(
        "The device cannot give the kernel '{}' {} bytes of shared memory.", name, shared_bytes));
  return Pipeline(std::make_shared<ModuleKernel>(name, std::move(traits), std::move(module),
                                                 function, shared_bytes, start));
}

Pipeline build_pipeline(CUcontext context, DeviceId device, int generation, const std::string& name,
                        const std::string& source) {
  require_usable();
  const auto has_line = [&](const std::string& line) {
    return source.find(line) != std::string::npos;
  };
  const bool early = target_generation(generation) >= 90 &&
                     has_line(dependent_launch_promise(name)) &&
                     environment_flag("FERRULE_DEPENDENT_LAUNCH", true);
  const Start start = has_line(cooperative_launch_request(name)) ? Start::Cooperative
                      : early                                    ? Start::Early
                                                                 : Start::AfterPredecessor;
  const std::string request = shared_memory_request(name);
  std::uint32_t shared_bytes = 0;
  if (const std::size_t at = source.find(request); at != std::string::npos)
    std::from_chars(source.data() + at + request.size(), source.data() + source.size(),
                    shared_bytes);
  return load_pipeline(context, device, name, compile_cached(name, source, generation),
                       shared_bytes, start);
}

}  // namespace ferrule::detail::cuda
