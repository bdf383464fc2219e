#include "runtime/metal/gpu.h"

#include <fmt/format.h>

#include <atomic>

#include "base/environment.h"
#include "base/system.h"
#include "base/text.h"
#include "ferrule/error.h"
#include "ferrule/metal.h"
#include "runtime/driver.h"

namespace ferrule::detail {
namespace metal {
namespace {

constexpr Integer oldest_macos = 14;

std::atomic<bool> nax_pipeline_failed{false};

SystemVersion read_system_version() {
  SystemVersion version =
      selectors::system_version(selectors::process_info(require_class("NSProcessInfo")));
  // A program that was linked against an older SDK may be told 16 for 26.
  if (version.major == 16) version.major = 26;
  return version;
}

/// Metal does not tell, and the number only sizes grids.
int usual_cores(std::optional<char> size_class) {
  switch (size_class.value_or('g')) {
    case 'p': return 6;
    case 's': return 20;
    case 'c': return 40;
    case 'd': return 80;
    default: return 10;
  }
}

DeviceInfo describe(Id device) {
  DeviceInfo info;
  info.backend = Backend::Metal;
  info.name = from_ns_string(selectors::name(device));
  if (Id architecture = selectors::architecture(device)) {
    info.architecture = from_ns_string(selectors::name(architecture));
  }
  const Architecture parsed = parse_architecture(info.architecture);
  info.generation = parsed.generation;
  info.architecture_class = parsed.size_class;
  info.registry_id = selectors::registry_id(device);
  info.memory_size = usable_memory();
  info.recommended_working_set = selectors::recommended_working_set(device);
  info.max_buffer_length = selectors::max_buffer_length(device);
  info.max_threads_per_threadgroup = selectors::max_threads_per_threadgroup(device).width;
  info.has_unified_memory = true;
  info.compute_units = usual_cores(parsed.size_class);
  return info;
}

/// Returns why the GPU cannot be used, or nothing.
std::string open(Gpu& gpu) {
  if (find_objc() == nullptr) return "this system has no Metal framework";
  const Pool pool;
  gpu.system = read_system_version();
  if (!gpu.runs_macos(oldest_macos)) {
    return fmt::format("it takes macOS {} or later, and this is {}.{}", oldest_macos,
                       gpu.system.major, gpu.system.minor);
  }
  const Object device = Object::adopt(objc().create_default_device());
  if (!device) return "Metal sees no GPU";
  // The kernels assume SIMD groups of 32. A virtual machine on Apple silicon claims family 5.
  if (!selectors::has_unified_memory(device) ||
      !selectors::supports_family(device, family_apple5)) {
    return fmt::format("it takes Apple silicon, and the GPU is {}",
                       from_ns_string(selectors::name(device)));
  }
  gpu.info = describe(device.get());
  gpu.has_residency_sets = gpu.runs_macos(15) && selectors::supports_family(device, family_metal3);
  gpu.has_matrix_instructions = selectors::supports_family(device, family_apple7);
  gpu.device = objc().retain(device.get());
  return {};
}

enum class Override : std::uint8_t { Auto, On, Off };

Override nax_override() {
  static const Override chosen = [] {
    const std::string text = environment_text("FERRULE_NAX").value_or("auto");
    const std::string word = lower_case(trim(text));
    if (word == "auto") return Override::Auto;
    if (word == "on" || word == "1") return Override::On;
    if (word == "off" || word == "0") return Override::Off;
    throw InvalidArgument(fmt::format("FERRULE_NAX: '{}' is none of auto, on and off.", text));
  }();
  return chosen;
}

}  // namespace

const Gpu& the_gpu() {
  static const Gpu* const gpu = [] {
    auto* made = new Gpu;
    made->unavailable_reason = open(*made);
    return made;
  }();
  return *gpu;
}

Architecture parse_architecture(std::string_view name) {
  constexpr std::string_view prefix = "applegpu_g";
  if (!name.starts_with(prefix)) return {};
  name.remove_prefix(prefix.size());
  std::optional<char> size_class;
  if (!name.empty() && name.back() >= 'a' && name.back() <= 'z') {
    size_class = name.back();
    name.remove_suffix(1);
  }
  const std::optional<int> generation = parse_integer<std::uint16_t>(name);
  return {generation, generation ? size_class : std::nullopt};
}

void note_nax_pipeline_error() noexcept { nax_pipeline_failed = true; }

}  // namespace metal

bool has_metal_framework() { return metal::find_objc() != nullptr; }

}  // namespace ferrule::detail

ferrule::metal::NaxStatus ferrule::metal::nax() {
  using namespace detail::metal;
  const Gpu& found = the_gpu();
  if (found.device == nullptr) return NaxStatus::NoDevice;
  if (nax_override() == Override::Off) return NaxStatus::Override;
  if (!found.runs_macos(26, 2)) return NaxStatus::Os;
  const int first_generation = found.info.architecture_class == 'p' ? 18 : 17;
  if (nax_override() == Override::Auto && found.info.generation.value_or(0) < first_generation) {
    return NaxStatus::Generation;
  }
  return nax_pipeline_failed ? NaxStatus::PipelineError : NaxStatus::On;
}
