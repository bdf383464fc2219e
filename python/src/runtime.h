// The runtime's side of the extension.
#pragma once

#include <nanobind/nanobind.h>

namespace ferrule::python {

/// Makes the private submodule `core._runtime`, on which `ferrule.memory`, `ferrule.profile` and
/// the command line are written. `core.Device` must be bound already.
void bind_runtime(nanobind::module_& core);
/// These add to that submodule.
void bind_diagnostics(nanobind::module_& module);
void bind_module_lookup(nanobind::module_& module);
void bind_replacing(nanobind::module_& module);
void bind_walks(nanobind::module_& module);

}  // namespace ferrule::python
