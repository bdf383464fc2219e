// Loading and saving.
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>

#include "bindings.h"
#include "ferrule/error.h"
#include "ferrule/io.h"

namespace ferrule::python {
namespace {

using Path = std::filesystem::path;

nb::object load(const Path& path, const std::optional<std::string>& format, bool return_metadata,
                StreamArgument s) {
  if (format ? *format != "safetensors" : !path.native().ends_with(".safetensors")) {
    throw InvalidArgument(
        "load: unknown file format for " + path.string() +
        ". Only safetensors is read; pass format='safetensors' if the name does not end so.");
  }
  const StreamOrDevice where = s;
  Checkpoint checkpoint;
  {
    const ReleasedGil released;
    checkpoint = load_safetensors(path, where);
  }
  if (return_metadata) return nb::make_tuple(checkpoint.arrays, checkpoint.metadata);
  return nb::cast(checkpoint.arrays);
}

void save(Path path, const nb::dict& arrays, const std::optional<nb::dict>& metadata) {
  NamedArrays named;
  if (!nb::try_cast(arrays, named)) {
    throw InvalidArgument(
        "save_safetensors: the arrays must be a flat dict from strings to arrays.");
  }
  Metadata notes;
  if (metadata && !nb::try_cast(*metadata, notes)) {
    throw InvalidArgument("save_safetensors: the metadata must be a dict from strings to strings.");
  }
  if (!path.native().ends_with(".safetensors")) path += ".safetensors";
  const ReleasedGil released;
  save_safetensors(path, named, notes);
}

}  // namespace

void bind_files(nb::module_& m) {
  m.def("load", &load, "file"_a, "format"_a = nb::none(), "return_metadata"_a = false,
        nb::kw_only(), stream_keyword(),
        nb::sig("def load(file: str | os.PathLike[str], format: str | None = None, "
                "return_metadata: bool = False, *, "
                "stream: ferrule.core.Stream | ferrule.core.Device | ferrule.core.DeviceType | "
                "None = None) -> typing.Any"),
        "A dict of the arrays in a safetensors file; with `return_metadata`, that and the "
        "metadata.\n\n"
        "The header is checked at once. A tensor is mapped, not read, when it is first needed.");
  m.def(
      "save_safetensors", &save, "file"_a, "arrays"_a, "metadata"_a = nb::none(),
      "Saves a dict of arrays, and adds '.safetensors' to a name that lacks it.\n\n"
      "It writes a new file and renames it, so arrays loaded from the old one keep their values.");
}

}  // namespace ferrule::python
