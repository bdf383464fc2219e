// scan, while_loop and cond, over trees.
#pragma once

#include "bindings.h"

namespace ferrule::python {

void bind_loops(nb::module_& m);

}  // namespace ferrule::python
