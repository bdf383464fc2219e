// The submodule `config`: named integers that a program and its libraries share.
#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>

#include <cstdlib>
#include <map>
#include <string>
#include <vector>

#include "bindings.h"

namespace ferrule::python {
namespace {

using Settings = std::map<std::string, int>;

Settings process_settings;  // The GIL guards it.
thread_local Settings thread_settings;

struct ScopedUpdate {
  Settings settings;
  std::vector<Settings> outer = {};
};

int get(const std::string& name, int fallback) {
  for (const Settings* settings : {&thread_settings, &process_settings}) {
    if (const auto found = settings->find(name); found != settings->end()) return found->second;
  }
  const char* text = std::getenv(name.c_str());  // NOLINT(concurrency-mt-unsafe): under the GIL.
  return text != nullptr ? static_cast<int>(std::strtol(text, nullptr, 10)) : fallback;
}

ScopedUpdate scoped_update(const nb::kwargs& given) {
  ScopedUpdate scope;
  if (!nb::try_cast(given, scope.settings))
    throw nb::type_error("scoped_update: the values must be ints.");
  return scope;
}

}  // namespace

void bind_config(nb::module_& core) {
  nb::module_ m = core.def_submodule(
      "config", "MLX's store of named integers. None of them changes what ferrule does.");
  nb::class_<ScopedUpdate>(m, "ScopedUpdate", "What `scoped_update` gives.")
      .def("__enter__",
           [](nb::pointer_and_handle<ScopedUpdate> self) {
             self.p->outer.push_back(thread_settings);
             for (const auto& [name, value] : self.p->settings) thread_settings[name] = value;
             return nb::borrow(self.h);
           })
      .def("__exit__", [](ScopedUpdate& self, const nb::args& /*error*/) {
        if (self.outer.empty()) return;
        thread_settings = std::move(self.outer.back());
        self.outer.pop_back();
      });
  m.def("get", &get, "name"_a, "default_value"_a,
        "The value from `scoped_update`, else from `update`, else from the environment, else the "
        "default.");
  m.def(
      "update", [](const std::string& name, int value) { process_settings[name] = value; },
      "name"_a, "value"_a, "Sets a value for the process.");
  m.def("scoped_update", &scoped_update, "configs"_a,
        "Sets values for the calling thread, for the length of a `with` block.");
}

}  // namespace ferrule::python
