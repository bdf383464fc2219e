// The whole source of a kernel in Metal: for Metal itself, and translated for CUDA and the CPU.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <array>
#include <bit>

#include "base/recent_cache.h"
#include "custom/kernel_text.h"
#include "runtime/compile/library.h"

namespace ferrule::detail {
namespace {

/// Each is a function of `ferrule_Thread`. The first two are the same whatever the threadgroup.
constexpr auto attribute_names = std::to_array<std::string_view>(
    {"thread_position_in_grid", "threads_per_grid", "dispatch_threads_per_threadgroup",
     "dispatch_simdgroups_per_threadgroup", "dispatch_quadgroups_per_threadgroup",
     "quadgroup_index_in_threadgroup", "quadgroups_per_threadgroup",
     "simdgroup_index_in_threadgroup", "simdgroups_per_threadgroup", "thread_execution_width",
     "thread_index_in_quadgroup", "thread_index_in_simdgroup", "thread_index_in_threadgroup",
     "thread_position_in_threadgroup", "threadgroup_position_in_grid", "threadgroups_per_grid",
     "threads_per_simdgroup", "threads_per_threadgroup"});

/// A macro of the header may name it for the body.
bool names(const PreparedKernel& kernel, std::string_view attribute) {
  return kernel.uses(attribute) || kernel.header.find(attribute) != std::string::npos;
}

const std::string& translated_helpers() {
  static const auto& text = *new std::string(
      translate_metal(inline_gpu_headers(Backend::Metal, "#include \"ferrule/gpu/helpers.h\"\n"),
                      "")
          .header);
  return text;
}

}  // namespace

Cooperation PreparedKernel::cooperation() const {
  // Programs often make the same kernel again for each call.
  static const auto& known = *new RecentCache<std::string, Cooperation>(4096);
  return known.get(fingerprint, [&] { return translate_metal(header, body).cooperation; });
}

std::string KernelText::pointee(std::size_t slot) const {
  const auto& [kind, type, name] = arguments_[slot];
  if (kind == Arg::Kind::Write) return kernel_.atomic_outputs ? "atomic<" + type + ">" : type;
  return "const " + (type.starts_with("Axes<") ? type.substr(5, type.size() - 6) : type);
}

/// All but the geometry.
std::size_t KernelText::own_arguments() const {
  return arguments_.size() - (fixed_geometry_ ? 0 : 1);
}

std::string KernelText::geometry_constant() const {
  if (!fixed_geometry_) return "";
  const auto numbers = std::bit_cast<std::array<unsigned, 9>>(*fixed_geometry_);
  return fmt::format("  const ferrule_Geometry ferrule_geometry = {{{}}};\n",
                     fmt::join(numbers, ", "));
}

std::string KernelText::attributes() const {
  std::string text;
  for (const std::string_view name : attribute_names) {
    if (names(kernel_, name)) text += fmt::format("  auto {0} = ferrule_thread.{0}();\n", name);
  }
  return text;
}

std::string KernelText::metal() const {
  std::string parameters;
  for (std::size_t slot = 0; slot < arguments_.size(); ++slot) {
    parameters +=
        fmt::format("    {} {}{} {} [[buffer({})]],\n",
                    passing(slot) == Passing::Pointer ? "device" : "constant", pointee(slot),
                    passing(slot) == Passing::Reference ? '&' : '*', arguments_[slot].name, slot);
  }
  return fmt::format(
      "#include \"ferrule/gpu/conventions.h\"{}kernel void {}(\n{}"
      "    uint ferrule_group [[threadgroup_position_in_grid]],\n"
      "    uint ferrule_index [[thread_index_in_threadgroup]]) {{\n{}"
      "  const ferrule_Thread ferrule_thread = ferrule_thread_at(ferrule_geometry, ferrule_group, "
      "ferrule_index);\n"
      "  if (ferrule_is_spare(ferrule_thread)) return;\n{}{}}}\n",
      numbered(kernel_.header, " header"), entry_point(), parameters, geometry_constant(),
      attributes(), body_with_constants());
}

std::string KernelText::translated() const {
  const Translation made = translate_metal(kernel_.header, kernel_.body);
  const bool knows_threadgroups =
      std::any_of(attribute_names.begin() + 2, attribute_names.end(),
                  [&](std::string_view name) { return names(kernel_, name); });
  std::string parameters;
  for (std::size_t slot = 0; slot < own_arguments(); ++slot) {
    // Other threads may write to an output while this one stands at a barrier.
    const bool is_own = arguments_[slot].kind != Arg::Kind::Write || !made.cooperation.is_any();
    parameters += fmt::format(",\n    {}{} {}{}", pointee(slot),
                              passing(slot) == Passing::Reference ? '&' : '*',
                              is_own ? "__restrict__ " : "", arguments_[slot].name);
  }
  return fmt::format(
      "#define FERRULE_LANES_MEET {:d}\n"
      "#define FERRULE_SHARES_THREADGROUP {:d}\n"
      "#define FERRULE_THREADS_MEET (FERRULE_LANES_MEET || FERRULE_SHARES_THREADGROUP)\n"
      "#define FERRULE_KNOWS_THREADGROUPS {:d}\n"
      "#define FERRULE_IS_STRAIGHT {:d}\n"
      "#include \"ferrule/gpu/msl_{}.h\"\n"
      "#include \"ferrule/gpu/msl_threads.h\"\n"
      "namespace ferrule::msl {{\n{}namespace program {{{}"
      "{}FERRULE_BODY void ferrule_body(const ferrule_Thread ferrule_thread{}) {{\n"
      "{}{{{}}}}}\n{}}}}}\n",
      made.cooperation.in_simd_groups, made.cooperation.in_threadgroups, knows_threadgroups,
      !made.cooperation.is_any() && !made.has_loops, backend_ == Backend::Cuda ? "cuda" : "host",
      translated_helpers(), numbered(made.header, " header"), as_template().heading, parameters,
      attributes(), numbered(made.body, ""), translated_entry_point());
}

std::string KernelText::translated_entry_point() const {
  const bool is_cuda = backend_ == Backend::Cuda;
  std::vector<std::string> parameters;
  std::string variables;
  std::string values;
  for (std::size_t slot = 0; slot < own_arguments(); ++slot) {
    const std::string type = pointee(slot);
    const std::string name = fmt::format("ferrule_{}", slot);
    const bool is_reference = passing(slot) == Passing::Reference;
    if (is_cuda && arguments_[slot].kind == Arg::Kind::Inline) {
      parameters.push_back(fmt::format("__grid_constant__ {} {}",
                                       is_reference ? type : "const ferrule_Axes<" + type + ">",
                                       name));
      values += fmt::format(", {}{}", name, is_reference ? "" : ".ferrule_values");
      continue;
    }
    parameters.push_back(fmt::format("{}* {}", type, name));
    variables +=
        fmt::format("  {0}* {1} = ferrule_argument<{0}>(ferrule_call, {2});\n", type, name, slot);
    values += fmt::format(", {}{}", is_reference ? "*" : "", name);
  }
  if (!fixed_geometry_) parameters.emplace_back("const ferrule_Geometry ferrule_geometry");
  const std::string heading =
      is_cuda
          ? fmt::format("__global__ void __launch_bounds__({}) {}(\n    {}) {{\n{}", most_threads(),
                        entry_point(), fmt::join(parameters, ", "), geometry_constant())
          : fmt::format("FERRULE_ENTRY void {}(const ferrule_Call& ferrule_call) {{\n{}",
                        entry_point(), variables);
  return fmt::format(
      "extern \"C\" {}  ferrule_run(ferrule_{}, [&](ferrule_Place ferrule_place) {{\n"
      "    ferrule_body{}(ferrule_Thread{{ferrule_place}}{});\n  }});\n}}\n",
      heading, is_cuda ? "geometry" : "call", as_template().arguments, values);
}

}  // namespace ferrule::detail
