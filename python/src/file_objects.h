// Paths and Python's file objects, as places to load from and save to.
#pragma once

#include <string>
#include <string_view>

#include "bindings.h"
#include "ferrule/io.h"

namespace ferrule::python {

// The callbacks take the GIL themselves. The results must be made and destroyed with it held.

/// A file object is read from its position on.
LoadFrom load_from(nb::handle file);
/// A path that lacks the suffix gets it.
SaveTo save_to(nb::handle file, std::string_view suffix);

}  // namespace ferrule::python
