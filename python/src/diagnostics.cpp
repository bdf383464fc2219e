// Binds checking, fault injection and the self-test.
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <cstdint>
#include <string>
#include <string_view>

#include "ferrule/check.h"
#include "ferrule/faults.h"
#include "ferrule/selftest.h"
#include "gil.h"
#include "runtime.h"

namespace ferrule::python {
namespace {

namespace nb = nanobind;
using namespace nb::literals;

std::string file_of(const nb::object& frame) {
  const nb::object name = frame.attr("f_code").attr("co_filename");
  return nb::borrow<nb::bytes>(name.attr("encode")("utf-8", "backslashreplace")).c_str();
}

/// The innermost caller that is not part of the package.
std::string locate_user_line() {
  // Ops are also made without the GIL, as when `eval` decomposes a composite.
  if (!holds_gil()) return {};
  const auto is_ours = [](const nb::object& frame) {
    const nb::object module = frame.attr("f_globals").attr("get")("__name__");
    std::string_view name;
    return nb::try_cast(module, name) && name.starts_with("ferrule.");
  };
  nb::object frame = nb::borrow(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
  if (!frame.is_valid()) return {};
  while (is_ours(frame) && !frame.attr("f_back").is_none()) frame = frame.attr("f_back");
  return file_of(frame) + ":" + std::to_string(nb::cast<int>(frame.attr("f_lineno")));
}

faults::Site site_named(std::string_view name) {
  if (name == "allocation") return faults::Site::Allocation;
  if (name == "compile") return faults::Site::Compile;
  if (name == "command_buffer") return faults::Site::CommandBuffer;
  throw InvalidArgument("'" + std::string(name) +
                        "' is not a site of faults. They are allocation, compile and "
                        "command_buffer.");
}

}  // namespace

void bind_diagnostics(nb::module_& module) {
  set_source_locator(&locate_user_line);
  module.def("set_checking", &set_checking, "on"_a,
             "While checking is on, ops run one at a time, and `eval` raises at the first that "
             "makes a NaN or meets an index out of range, naming it and the line that called it. "
             "Returns the previous setting.");
  module.def("inject_fault", [](std::string_view site, std::uint64_t nth, std::uint64_t count) {
    faults::inject(site_named(site), nth, count);
  });
  module.def("injected_faults",
             [](std::string_view site) { return faults::injected(site_named(site)); });
  module.def("clear_faults", &faults::clear);
  module.def("runtime_checks", &selftest::runtime_checks);
  module.def("run_check",
             [](std::string_view name, DeviceId device, const std::filesystem::path& scratch) {
               return selftest::run_check(name, Device::get(device), scratch);
             });
}

}  // namespace ferrule::python
