#include "ferrule/custom_kernel.h"

#include <algorithm>
#include <set>
#include <tuple>

#include "base/recent_cache.h"
#include "custom/host/host_pipeline.h"
#include "custom/kernel_text.h"
#include "ferrule/ops.h"
#include "ferrule/transforms.h"
#include "graph/trace.h"
#include "ops/checks.h"
#include "runtime/compile/digest.h"
#include "runtime/compile/library.h"
#include "runtime/cuda/compiler.h"
#include "runtime/cuda/module_kernel.h"
#include "runtime/device_scope.h"

namespace ferrule::fast {

using namespace detail;

namespace {

constexpr std::string_view op = "kernel";

void check_name(const std::string& name, std::set<std::string>& taken) {
  const auto is_letter = [](char c) {
    return c == '_' || (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z');
  };
  const auto is_allowed = [&](char c) { return is_letter(c) || (c >= '0' && c <= '9'); };
  if (name.empty() || !is_letter(name[0]) || !std::all_of(name.begin(), name.end(), is_allowed))
    refuse(op, "'{}' is no identifier: use letters, digits and _.", name);
  if (!taken.insert(name).second) refuse(op, "the name '{}' is given twice.", name);
}

std::set<std::string> checked_names(const KernelSource& source) {
  std::set<std::string> taken;
  for (const std::string& name : source.input_names) check_name(name, taken);
  for (const std::string& name : source.output_names) check_name(name, taken);
  return taken;
}

void check_call(const KernelSource& source, const KernelCall& call) {
  if (call.inputs.size() != source.input_names.size() ||
      call.outputs.size() != source.output_names.size()) {
    refuse(source.name, "it has {} inputs and {} outputs, but was given {} and {}.",
           source.input_names.size(), source.output_names.size(), call.inputs.size(),
           call.outputs.size());
  }
  std::set<std::string> taken = checked_names(source);
  for (const TemplateArgument& argument : call.template_arguments)
    check_name(argument.first, taken);
}

void check_threadgroup(std::string_view name, Size3 group, std::uint64_t most) {
  const double threads = 1.0 * group.x * group.y * group.z;
  if (threads < 1 || threads > static_cast<double>(most))
    refuse(name, "the threadgroup is ({}, {}, {}), but must have from 1 to {} threads.", group.x,
           group.y, group.z, most);
}

/// For a device of CUDA. `make_image` is called only the first time for these `contents`.
template <typename MakeImage>
Pipeline cuda_pipeline(const Device& device, const std::string& name, const std::string& contents,
                       std::uint32_t shared_bytes, const MakeImage& make_image) {
  static const auto& loaded =
      *new RecentCache<std::tuple<int, std::string, std::string, std::uint32_t>, Pipeline>(256);
  return loaded.get({device.id().index, name, contents, shared_bytes}, [&] {
    return cuda::load_pipeline(static_cast<cuda::CUcontext>(device.native_handle()), device.id(),
                               name, make_image(), shared_bytes, cuda::Start::AfterPredecessor);
  });
}

/// A grid of threadgroups, and their size.
struct Dispatch {
  Size3 grid;
  Size3 group;
};

Dispatch dispatch_as_given(const KernelCall& call) {
  const auto [threads, group, grid] = geometry_of(call);
  return {{grid.x, grid.y, grid.z}, {group.x, group.y, group.z}};
}

/// See kernels/msl/msl_place.device.h.
Dispatch dispatch_along_x(const PreparedKernel& kernel, const KernelCall& call, Backend backend) {
  const auto [threads, group, grid] = geometry_of(call);
  if (1.0 * grid.x * grid.y * grid.z > INT32_MAX || threads.x > INT32_MAX)
    refuse(kernel.name,
           "the grid is ({}, {}, {}), but may have only 2**31 - 1 threadgroups, and as many "
           "threads along x.",
           threads.x, threads.y, threads.z);
  // CUDA starts no more small blocks in a second than large ones.
  constexpr std::uint32_t full_block = 128;
  std::uint32_t together = 1;
  if (backend == Backend::Cuda && volume(group) < full_block) {
    const auto [in_simd_groups, in_threadgroups] = kernel.cooperation();
    if (!in_threadgroups && (!in_simd_groups || volume(group) % msl::simd_width == 0))
      together = full_block / volume(group);
  }
  return {{(volume(grid) + together - 1) / together}, {volume(group) * together}};
}

Arrays launched(const std::string& name, const Pipeline& pipeline, const KernelCall& call,
                Dispatch dispatch, std::vector<InlineBytes> inlines) {
  check_threadgroup(name, dispatch.group, pipeline.max_threads_per_threadgroup());
  Arrays inputs = call.inputs;
  std::vector<std::size_t> initial_bytes;
  for (std::size_t i = 0; call.initial_value && i < call.outputs.size(); ++i) {
    const auto& [shape, dtype] = call.outputs[i];
    initial_bytes.push_back(inputs.emplace_back(full(shape, *call.initial_value, dtype)).nbytes());
  }
  const auto record = [=, inlines = std::move(inlines)](
                          const Device& /*device*/, CommandBuffer& commands,
                          std::span<const Arg> given, std::span<const Arg> outputs) {
    const std::size_t own = given.size() - initial_bytes.size();
    for (std::size_t i = 0; i < initial_bytes.size(); ++i)
      commands.copy(*given[own + i].buffer, given[own + i].offset, *outputs[i].buffer,
                    outputs[i].offset, initial_bytes[i]);
    std::vector<Arg> args(given.begin(), given.begin() + static_cast<std::ptrdiff_t>(own));
    args.insert(args.end(), outputs.begin(), outputs.end());
    for (const InlineBytes& bytes : inlines) args.push_back(Arg::bytes(bytes.data(), bytes.size()));
    commands.dispatch(pipeline, dispatch.grid, dispatch.group, args);
  };
  return custom_op(name, inputs, call.outputs, record);
}

Arrays run_on_cpu(const KernelSource& source, const KernelCall& call) {
  Arrays results = source.cpu(call.inputs);
  if (results.size() != call.outputs.size())
    refuse(source.name, "its CPU body gave {} arrays for {} outputs.", results.size(),
           call.outputs.size());
  for (std::size_t i = 0; i < results.size(); ++i) {
    if (results[i].shape() != call.outputs[i].shape)
      refuse(source.name, "its CPU body gave shape {} for {}, which has shape {}.",
             results[i].shape(), source.output_names[i], call.outputs[i].shape);
    results[i] = astype(results[i], call.outputs[i].dtype);
  }
  return results;
}

Pipeline pipeline_for(const PreparedKernel& kernel, const KernelText& text, const Device& device) {
  const std::string name = text.entry_point();
  const Backend backend = device.info().backend;
  if (kernel.language == KernelLanguage::Cuda) {
    return cuda_pipeline(device, name, "", kernel.shared_bytes, [&] {
      return cuda::compile_cached(name, inline_gpu_headers(backend, text.write()),
                                  device.info().generation.value());
    });
  }
  if (backend != Backend::Cpu)
    return device.pipeline_from_source(name, [&] { return text.write(); });
  return host_pipeline(name, [&] {
    return HostSource{inline_gpu_headers(backend, text.write()), kernel.cooperation().is_any(),
                      text.fixed_geometry()};
  });
}

Arrays run_compiled(const PreparedKernel& kernel, const KernelCall& call, const Device& device) {
  const Backend backend = device.info().backend;
  const bool is_cuda = kernel.language == KernelLanguage::Cuda;
  if (is_cuda ? backend != Backend::Cuda
              : kernel.language == KernelLanguage::Portable && backend == Backend::Cpu) {
    throw BackendError(fmt::format("The kernel '{}' needs {}, but the device is {}.", kernel.name,
                                   is_cuda ? "CUDA" : "a GPU or a CPU body",
                                   to_string(device.id())));
  }
  const Dispatch dispatch = kernel.language == KernelLanguage::Metal
                                ? dispatch_along_x(kernel, call, backend)
                                : dispatch_as_given(call);
  const KernelText text(kernel, call, backend);
  try {
    return launched(kernel.name, pipeline_for(kernel, text, device), call, dispatch,
                    text.inlines());
  } catch (const PipelineError& error) {
    throw PipelineError(error.what() + quote_faulty_line(kernel, error.what()));
  }
}

CustomRules rules_of(const KernelSource& source, const std::vector<ArraySpec>& outputs) {
  CustomRules rules = source.rules;
  if (!source.cpu) return rules;
  const Function plain = [body = source.cpu, outputs](const Arrays& inputs) {
    Arrays results = body(inputs);
    for (std::size_t i = 0; i < std::min(results.size(), outputs.size()); ++i)
      results[i] = astype(results[i], outputs[i].dtype);
    return results;
  };
  if (!rules.vjp)
    rules.vjp = [plain](const Arrays& primals, const Arrays& cotangents,
                        const Arrays& /*outputs*/) {
      return vjp(plain, primals, cotangents).second;
    };
  if (!rules.jvp)
    rules.jvp = [plain](const Arrays& primals, const Arrays& tangents) {
      return jvp(plain, primals, tangents).second;
    };
  return rules;
}

}  // namespace

CustomKernel::CustomKernel(KernelSource source) {
  std::set<std::string> own;
  check_name(source.name, own);
  checked_names(source);
  if (source.output_names.empty()) refuse(source.name, "a kernel needs an output.");
  source_ = std::make_shared<const PreparedKernel>(std::move(source));
}

Arrays CustomKernel::operator()(const KernelCall& call, StreamOrDevice where) const {
  const DeviceScope scope(where);
  const auto& source = static_cast<const PreparedKernel&>(*source_);
  check_call(source, call);
  check_threadgroup(source.name, call.threadgroup, 1024);
  const Device& device = Device::get(default_device());
  Arrays results = source.cpu && device.id() == cpu ? run_on_cpu(source, call)
                                                    : run_compiled(source, call, device);
  return with_rules(call.inputs, std::move(results), rules_of(source, call.outputs));
}

std::string CustomKernel::text(const KernelCall& call, Backend backend) const {
  check_call(*source_, call);
  return KernelText(static_cast<const PreparedKernel&>(*source_), call, backend).write();
}

Arrays precompiled_cuda_kernel(const std::string& name, const std::string& image,
                               const KernelCall& call,
                               const std::vector<std::variant<bool, std::int32_t, float>>& scalars,
                               std::uint32_t shared_bytes, StreamOrDevice where) {
  const DeviceScope scope(where);
  const Device& device = Device::get(default_device());
  if (device.info().backend != Backend::Cuda)
    throw BackendError(fmt::format("The kernel '{}' needs CUDA, but the device is {}.", name,
                                   to_string(device.id())));
  check_threadgroup(name, call.threadgroup, 1024);
  std::vector<InlineBytes> inlines;
  inlines.reserve(scalars.size());
  for (const auto& scalar : scalars)
    inlines.push_back(std::visit([](const auto& value) { return bytes_of(&value); }, scalar));
  return launched(name,
                  cuda_pipeline(device, name, digest(image), shared_bytes, [&] { return image; }),
                  call, dispatch_as_given(call), std::move(inlines));
}

}  // namespace ferrule::fast
