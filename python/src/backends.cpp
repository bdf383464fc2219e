// The submodules `cuda` and `metal`: whether each back end can run here.
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <array>
#include <string_view>

#include "bindings.h"
#include "ferrule/cuda.h"
#include "ferrule/metal.h"

namespace ferrule::python {
namespace {

std::string_view nax_status() {
  // In the order of NaxStatus.
  constexpr std::array<std::string_view, 7> names{"on",         "no device",  "override",      "os",
                                                  "no library", "generation", "pipeline error"};
  return names.at(static_cast<std::size_t>(metal::nax()));
}

std::vector<std::string> cuda_architectures() {
  std::vector<std::string> names;
  if (!cuda::is_available()) return names;
  for (const Device& device : Device::all()) {
    const std::string name = device.info().architecture;
    if (device.id() != cpu && std::ranges::count(names, name) == 0) names.push_back(name);
  }
  return names;
}

}  // namespace

void bind_backends(nb::module_& m) {
  const nb::call_guard<ReleasedGil> waits;
  m.def_submodule("cuda", "The CUDA back end.")
      .def("is_available", &cuda::is_available,
           "Whether there is a CUDA device that ferrule can use.")
      .def("unavailable_reason", &cuda::unavailable_reason, "Why not; empty if there is one.")
      .def("get_arch_list", &cuda_architectures, waits,
           "The architectures of the GPUs here, such as 'sm_90': kernels are compiled for them at "
           "run time.")
      .def("precompile_library", &cuda::precompile_library, "folder"_a, "architecture"_a, waits,
           "Compiles the runtime's named kernels into a folder for FERRULE_KERNEL_LIBRARY, for an "
           "architecture such as 'sm_90', and returns how many there are. It needs no GPU.");

  nb::module_ metal =
      m.def_submodule("metal", "The Metal back end, and MLX's older memory functions.");
  bind_memory_names(metal);
  metal.def("is_available", &metal::is_available, "Whether there is a Metal device.")
      .def("unavailable_reason", &metal::unavailable_reason, "Why not; empty if there is one.")
      .def(
          "device_info",
          [m] { return metal::is_available() ? m.attr("device_info")(gpu) : nb::dict(); },
          "Facts about the Metal device; empty if there is none.")
      .def("library_source", &metal::library_source,
           "The source of the runtime's named kernels, to compile into a ferrule.metallib for "
           "FERRULE_KERNEL_LIBRARY. It needs no device.")
      .def("nax", &nax_status, "'on' if matrix products use the Neural Accelerators, or why not.")
      .def(
          "is_nax_available", [] { return metal::nax() == metal::NaxStatus::On; },
          "Whether `nax` is 'on'.")
      .def("start_capture", &metal::start_capture, "path"_a = "", waits,
           "Starts Metal's own capture, to a new .gputrace. That needs a Metal device, and "
           "MTL_CAPTURE_ENABLED=1 at launch.")
      .def("stop_capture", &metal::stop_capture, waits,
           "Stops it, and does nothing if there is none.");
}

}  // namespace ferrule::python
