// The submodules `cuda` and `metal`: whether each back end can run here.
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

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

}  // namespace

void bind_backends(nb::module_& m) {
  const nb::call_guard<ReleasedGil> waits;
  m.def_submodule("cuda", "The CUDA back end.")
      .def("is_available", &cuda::is_available,
           "Whether there is a CUDA device that ferrule can use.")
      .def("unavailable_reason", &cuda::unavailable_reason, "Why not; empty if there is one.")
      .def("precompile_library", &cuda::precompile_library, "folder"_a, "architecture"_a, waits,
           "Compiles the runtime's named kernels into a folder for FERRULE_KERNEL_LIBRARY, for an "
           "architecture such as 'sm_90', and returns how many there are. It needs no GPU.");

  nb::module_ metal = m.def_submodule(
      "metal", "Metal, for which ferrule has no back end, and MLX's older memory functions.");
  bind_memory_names(metal);
  metal.def("is_available", &metal::is_available, "Whether there is a Metal device.")
      .def(
          "device_info", [] { return nb::dict(); }, "Empty, as there is no Metal device.")
      .def("nax", &nax_status, "'on' if matrix products use the Neural Accelerators, or why not.")
      .def("start_capture", &metal::start_capture, "path"_a = "",
           "Starts Metal's own capture. Without a Metal device it raises RuntimeError.")
      .def("stop_capture", &metal::stop_capture, "Stops it, and does nothing if there is none.");
}

}  // namespace ferrule::python
