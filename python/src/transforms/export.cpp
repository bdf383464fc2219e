// Functions and graphs in files.
#include "ferrule/export.h"

#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "ferrule/error.h"
#include "file_objects.h"
#include "transforms/trees.h"

namespace ferrule::python {
namespace {

/// Arrays, or one sequence and one dict of them.
std::pair<Arrays, NamedArrays> inputs_from(const nb::args& args, const nb::kwargs& kwargs) {
  nb::list positional(args);
  nb::object named = kwargs;
  if (kwargs.empty() && !args.empty() && PyDict_Check(args[args.size() - 1].ptr()))
    named = positional.attr("pop")();
  if (positional.size() == 1 && is_list_or_tuple(positional[0]))
    positional = nb::list(nb::object(positional[0]));
  std::pair<Arrays, NamedArrays> inputs;
  if (!nb::try_cast(positional, inputs.first) || !nb::try_cast(named, inputs.second))
    throw InvalidArgument(
        "The inputs of an exported function are arrays, or one tuple and one dict of them.");
  return inputs;
}

class Exporter {
 public:
  Exporter(nb::object file, nb::object function, bool shapeless,
           const std::optional<std::string>& metadata)
      : file_(std::move(file)), function_(std::move(function)), shapeless_(shapeless) {
    exported_.metadata = metadata.value_or("");
  }

  void add(const nb::args& args, const nb::kwargs& kwargs) {
    if (!function_.is_valid()) throw Error("exporter: it is closed.");
    const std::pair<Arrays, NamedArrays> examples = inputs_from(args, kwargs);
    const auto call = [&](const Arrays& inputs) {
      auto next = inputs.begin() + static_cast<std::ptrdiff_t>(examples.first.size());
      const nb::object positional = nb::cast(Arrays(inputs.begin(), next));
      nb::dict named;
      for (const auto& example : examples.second) named[nb::cast(example.first)] = *next++;
      return only_arrays_in(call_python(function_, *positional, **named),
                            "export_function: the function's result");
    };
    exported_.add_trace(call, examples.first, examples.second, shapeless_);
  }

  void close(bool saves = true) {
    if (!function_.is_valid()) return;
    if (saves)
      call_without_gil([this](const SaveTo& to) { exported_.save(to); }, save_to(file_, ""));
    function_.reset();
    exported_ = {};
  }

 private:
  nb::object file_;
  nb::object function_;
  bool shapeless_;
  ExportedFunction exported_;
};

nb::object import_function(nb::handle file, bool return_metadata) {
  const ExportedFunction function = call_without_gil(ExportedFunction::load, load_from(file));
  const nb::object callable =
      nb::cpp_function([function](const nb::args& args, const nb::kwargs& kwargs) {
        const auto [positional, named] = inputs_from(args, kwargs);
        return nb::tuple(nb::cast(function(positional, named)));
      });
  return return_metadata ? nb::make_tuple(callable, function.metadata) : callable;
}

void export_to_dot(nb::handle file, const nb::args& outputs, const nb::kwargs& names) {
  NamedArrays named;
  if (!nb::try_cast(names, named))
    throw InvalidArgument("export_to_dot: only arrays can be named.");
  const std::string text = to_dot(arrays_in(outputs), named);
  if (nb::hasattr(file, "write")) {
    call_python(file.attr("write"), text);
  } else {
    const nb::object path = call_python(nb::module_::import_("pathlib").attr("Path"), file);
    call_python(path.attr("write_text"), text, "encoding"_a = "utf-8");
  }
}

}  // namespace

void bind_export(nb::module_& m) {
  using Text = const std::optional<std::string>&;
  nb::class_<Exporter>(
      m, "FunctionExporter",
      "Gathers traces of a function, one for each call, and writes them when it is closed.")
      .def("__call__", &Exporter::add)
      .def(
          "close", [](Exporter& self) { self.close(); }, "Writes the file.")
      .def("__enter__", [](nb::handle_t<Exporter> self) { return self; })
      .def(
          "__exit__",
          [](Exporter& self, nb::handle error, const nb::args& /*details*/) {
            self.close(error.is_none());
          },
          "error"_a.none(), "details"_a);
  m.def(
      "exporter",
      [](const nb::object& file, const nb::callable& function, bool shapeless, Text metadata) {
        return Exporter(file, function, shapeless, metadata);
      },
      "file"_a, "fun"_a, nb::kw_only(), "shapeless"_a = false, "metadata"_a = nb::none(),
      "A context that exports a trace of `fun` for each call of it. They share their captured "
      "arrays.");
  m.def(
      "export_function",
      [](const nb::object& file, const nb::callable& function, const nb::args& args, bool shapeless,
         Text metadata, const nb::kwargs& kwargs) {
        Exporter exporter(file, function, shapeless, metadata);
        exporter.add(args, kwargs);
        exporter.close();
      },
      "file"_a, "fun"_a, "args"_a, "shapeless"_a = false, "metadata"_a = nb::none(), "kwargs"_a,
      "Traces `fun` on example arrays, and saves that with the arrays it captures, for "
      "`import_function` or for C++.");
  m.def("import_function", &import_function, "file"_a, "return_metadata"_a = false,
        "The function in a file that `export_function` wrote. It returns a tuple of arrays.");
  m.def("export_to_dot", &export_to_dot, "file"_a, "args"_a, "kwargs"_a,
        "Writes the unevaluated graph behind the arrays for Graphviz, to a path or a text file. "
        "Keywords name arrays.");
}

}  // namespace ferrule::python
