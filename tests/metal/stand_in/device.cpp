// The device's facts, and how a program comes to find the frameworks.
#include "device.h"

#include <dlfcn.h>

#include <string_view>

#include "foundation.h"

namespace stand_in {
namespace {

struct Architecture : Body {
  static constexpr auto class_name = "MTLArchitecture";
};

bool has_core_graphics = false;

bool supports_family(Integer family) {
  if (family > 1000 && family <= 1010) return family - 1000 <= pose().apple_family;
  return family == 2002 || (family == 5001 && pose().has_metal3);
}

/// The stand-in's own file, if it plays that library.
const char* resolve(const char* path) {
  const std::string_view name = path == nullptr ? "" : path;
  bool is_played = name == "/usr/lib/libobjc.A.dylib";
  for (const std::string_view framework : {"Foundation", "CoreGraphics", "Metal", "Accelerate"}) {
    if (name != "/System/Library/Frameworks/" + std::string(framework) + ".framework/" +
                    std::string(framework))
      continue;
    is_played = true;
    if (framework == "CoreGraphics") has_core_graphics = true;
  }
  Dl_info own{};
  return is_played && dladdr(&has_core_graphics, &own) != 0 ? own.dli_fname : path;
}

}  // namespace

void define_device() {
  Definition<Architecture>(Life::Brief).method("name", [](Architecture&) {
    return new_string(pose().architecture);
  });
  Definition<Device>(Life::Lasting)
      .method("name", [](Device&) { return new_string(pose().name); })
      .method(
          "architecture", [](Device&) { return autorelease(make<Architecture>()); }, 14)
      .method("registryID", [](Device&) { return UInteger{0x100000abc}; })
      .method("recommendedMaxWorkingSetSize", [](Device&) { return pose().working_set; })
      .method("maxBufferLength", [](Device&) { return pose().max_buffer_length; })
      .method("hasUnifiedMemory", [](Device&) { return pose().has_unified_memory; })
      .method("supportsFamily:", [](Device&, Integer family) { return supports_family(family); })
      .method("maxThreadsPerThreadgroup", [](Device&) {
        return Size{1024, 1024, 1024};
      });
}

extern "C" Id MTLCreateSystemDefaultDevice() {
  return pose().has_device && has_core_graphics ? make<Device>() : nullptr;
}

}  // namespace stand_in

// It ends in a tail call, since the real one looks at its caller to find that library's run path.
extern "C" void* dlopen(const char* file, int mode) noexcept {
  static const auto real = reinterpret_cast<decltype(&dlopen)>(dlsym(RTLD_NEXT, "dlopen"));
  return real(stand_in::resolve(file), mode);
}
