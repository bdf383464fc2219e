// Binds memory, device facts, counters, the profile and capture.
#include "runtime.h"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "bindings.h"
#include "ferrule/cuda.h"
#include "ferrule/device.h"
#include "ferrule/eval.h"
#include "ferrule/memory.h"
#include "ferrule/profile.h"
#include "ferrule/version.h"
#include "transforms/trees.h"

namespace ferrule::python {
namespace {

// Any call that reaches a device may wait for a lock or for work in flight, and the thread that
// holds those may need the GIL to release a buffer that Python lent.
using Unlocked = nb::call_guard<ReleasedGil>;

/// Binds a plain struct, with read-only fields and a repr that lists them.
template <typename Struct, typename... Types>
void bind_record(nb::module_& module, const char* name, const char* doc,
                 std::pair<const char*, Types Struct::*>... fields) {
  nb::class_<Struct> record(module, name, doc);
  (record.def_ro(fields.first, fields.second), ...);
  record.def("__repr__", [name, names = std::vector{fields.first...}](nb::handle self) {
    nb::list parts;
    for (const char* field : names)
      parts.append(nb::str("{}={!r}").format(field, self.attr(field)));
    return nb::str("{}({})").format(name, nb::str(", ").attr("join")(parts));
  });
}

void bind_records(nb::module_& module) {
  using std::make_pair;
  using Stats = MemoryStats;
  bind_record<Stats>(
      module, "MemoryStats",
      "One consistent reading, in bytes. active + mapped + cache + fragmented is what the device "
      "holds.",
      make_pair("active", &Stats::active), make_pair("peak", &Stats::peak),
      make_pair("mapped", &Stats::mapped),
      make_pair("active_with_mapped", &Stats::active_with_mapped),
      make_pair("peak_with_mapped", &Stats::peak_with_mapped), make_pair("cache", &Stats::cache),
      make_pair("fragmented", &Stats::fragmented), make_pair("memory_limit", &Stats::memory_limit),
      make_pair("cache_limit", &Stats::cache_limit), make_pair("wired_limit", &Stats::wired_limit),
      make_pair("wired", &Stats::wired), make_pair("wired_mapped", &Stats::wired_mapped),
      make_pair("system_allocations", &Stats::system_allocations),
      make_pair("residency_sets", &Stats::residency_sets), make_pair("graphs", &Stats::graphs),
      make_pair("plans", &Stats::plans), make_pair("executables", &Stats::executables));
  bind_record<Counters>(
      module, "Counters",
      "Counts since the process began. In a loop that has warmed up, plans_built, kernels_built "
      "and update_copies do not rise.",
      make_pair("plans_built", &Counters::plans_built),
      make_pair("kernels_built", &Counters::kernels_built),
      make_pair("update_copies", &Counters::update_copies),
      make_pair("plan_hits", &Counters::plan_hits), make_pair("stages", &Counters::stages),
      make_pair("dispatches", &Counters::dispatches),
      make_pair("graph_replays", &Counters::graph_replays),
      make_pair("bytes_fetched", &Counters::bytes_fetched),
      make_pair("bytes_spilled", &Counters::bytes_spilled),
      make_pair("evals_fitted", &Counters::evals_fitted),
      make_pair("executable_hits", &Counters::executable_hits),
      make_pair("steps_bound", &Counters::steps_bound),
      make_pair("host_matmuls", &Counters::host_matmuls));
  bind_record<DeviceInfo>(module, "DeviceFacts", "What `ferrule info` shows of a device.",
                          make_pair("name", &DeviceInfo::name),
                          make_pair("architecture", &DeviceInfo::architecture),
                          make_pair("memory_size", &DeviceInfo::memory_size),
                          make_pair("compute_units", &DeviceInfo::compute_units));
}

/// A file's name need not be UTF-8.
nb::str lenient_text(std::string_view text) {
  return nb::steal<nb::str>(
      PyUnicode_DecodeUTF8(text.data(), static_cast<Py_ssize_t>(text.size()), "backslashreplace"));
}

void bind_holders(nb::module_& module) {
  const auto text_of = [](std::string BufferInfo::*field) {
    return [field](const BufferInfo& self) -> std::optional<nb::str> {
      if ((self.*field).empty()) return std::nullopt;
      return lenient_text(self.*field);
    };
  };
  nb::class_<BufferInfo>(module, "BufferInfo", "A live buffer, or one that a prediction foresees.")
      .def_ro("bytes", &BufferInfo::bytes, "As it counts in the statistics.")
      .def_prop_ro(
          "shape",
          [](const BufferInfo& self) -> std::optional<nb::tuple> {
            if (!self.dtype) return std::nullopt;
            return nb::tuple(nb::cast(std::vector(self.shape.begin(), self.shape.end())));
          },
          "None unless it holds one array.")
      .def_prop_ro("dtype", [](const BufferInfo& self) { return self.dtype; })
      .def_ro("op", &BufferInfo::op, "What made it.")
      .def_prop_ro("file", text_of(&BufferInfo::file), "Its file's name, if it is a mapping.")
      .def_prop_ro("where", text_of(&BufferInfo::where),
                   "The user's source line, under FERRULE_TRACE_MEMORY=1.")
      .def("__repr__", [](nb::handle self) {
        return nb::str(
                   "BufferInfo(bytes={0.bytes}, shape={0.shape}, dtype={0.dtype}, op={0.op!r}, "
                   "file={0.file!r}, where={0.where!r})")
            .format(self);
      });
  module.def("snapshot", &memory::snapshot, Unlocked());
  module.def("buffer_table", [](const std::vector<BufferInfo>& buffers, std::size_t most_rows) {
    return lenient_text(memory::table(buffers, most_rows));
  });
  module.def("predict", [](nb::handle trees, DeviceId device) {
    const Arrays arrays = arrays_in(trees);
    const ReleasedGil released;
    memory::Prediction found = memory::predict(arrays, device);
    return std::tuple(found.peak, found.host_peak, found.fits, std::move(found.largest));
  });
}

void bind_memory(nb::module_& module) {
  module.def("set_spill", &memory::set_spill, "on"_a, "directory"_a.none(), Unlocked());
  module.def("is_spilling", &memory::is_spilling);
  module.def("physical_memory", &memory::physical_memory,
             "The machine's memory in bytes; 0 where the system does not say.");
  module.def("format_size", &memory::format_size, "size"_a, "Bytes as text, such as '1.50 GiB'.");
  module.def("parse_size", &memory::parse_size, Unlocked());
  module.def("memory_stats", &memory::stats, Unlocked());
  module.def("reset_peak_memory", &memory::reset_peak_memory, Unlocked());
  module.def("clear_cache", &memory::clear_cache, Unlocked());
  module.def("set_memory_limit", &memory::set_memory_limit, Unlocked());
  module.def("set_cache_limit", &memory::set_cache_limit, Unlocked());
  module.def("set_wired_limit", &memory::set_wired_limit, Unlocked());
  module.def("can_wire", &memory::can_wire, Unlocked());

  struct ClosableScope {
    ClosableScope(std::size_t limit, bool relaxed, DeviceId device)
        : scope(std::in_place, limit, relaxed, device) {}
    std::optional<memory::LimitScope> scope;
  };
  nb::class_<ClosableScope>(module, "LimitScope")
      .def(nb::init<std::size_t, bool, DeviceId>(), Unlocked())
      .def(
          "close", [](ClosableScope& self) { self.scope.reset(); }, Unlocked());
}

std::vector<DeviceId> devices() {
  std::vector<DeviceId> ids;
  for (const Device& device : Device::all()) ids.push_back(device.id());
  return ids;
}

std::vector<std::tuple<std::string, std::string>> cuda_libraries() {
  std::vector<std::tuple<std::string, std::string>> rows;
  for (const cuda::LibraryStatus& library : cuda::libraries()) {
    rows.emplace_back(library.name, library.detail);
  }
  return rows;
}

void bind_device_facts(nb::module_& module) {
  module.def("devices", &devices, Unlocked());
  module.def("parse_device", &parse_device, Unlocked());
  module.def("device_name", [](DeviceId id) { return to_string(id); });
  module.def(
      "device_facts", [](DeviceId id) { return Device::get(id).info(); }, Unlocked());
  module.def(
      "free_memory", [](DeviceId id) { return Device::get(id).free_memory(); }, Unlocked());
  module.def("cuda_libraries", &cuda_libraries, Unlocked());
  // A path, because a folder's name need not be UTF-8.
  module.def("add_library_directory",
             [](const std::filesystem::path& path) { cuda::add_library_directory(path.string()); });
}

std::vector<std::tuple<std::string, std::uint64_t, double>> profile_report() {
  std::vector<std::tuple<std::string, std::uint64_t, double>> rows;
  for (const profile::Entry& entry : profile::report()) {
    rows.emplace_back(entry.kernel, entry.dispatches, entry.seconds);
  }
  return rows;
}

void bind_observation(nb::module_& module) {
  module.def("counters", &counters,
             "How often ferrule has planned, compiled, copied and launched.");
  module.def("set_fusion", &set_fusion, "on"_a,
             "With fusion off every op is a kernel of its own, which is slow and serves as a "
             "reference. Returns the previous setting.");
  module.def("profile_enabled", &profile::enabled);
  module.def("profile_enable", &profile::enable, Unlocked());
  module.def("profile_report", &profile_report, Unlocked());
  module.def("profile_table", &profile::table, Unlocked());
  module.def("profile_reset", &profile::reset, Unlocked());
  module.def("start_capture", &start_capture, "path"_a, Unlocked(),
             "Records kernels, command buffers, compiles and memory counters into a new .json "
             "file, as a Chrome trace that Perfetto opens. A .html file gets a report that stands "
             "alone. A path that exists, or a second start, is an error.");
  module.def("stop_capture", &stop_capture, Unlocked(),
             "Waits for work in flight and completes the file. Does nothing if there is no "
             "capture.");
}

}  // namespace

void bind_runtime(nb::module_& core) {
  nb::module_ module = core.def_submodule("_runtime", "Private: use ferrule and ferrule.memory.");
  module.def("version", &version);
  bind_records(module);
  bind_memory(module);
  bind_holders(module);
  bind_device_facts(module);
  bind_observation(module);
  bind_diagnostics(module);
  bind_module_lookup(module);
  bind_replacing(module);
  bind_walks(module);
}

}  // namespace ferrule::python
