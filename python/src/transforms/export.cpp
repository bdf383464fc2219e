// Functions and graphs in files.
#include "ferrule/export.h"

#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <numeric>

#include "ferrule/error.h"
#include "ferrule/primitives.h"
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

/// Calls a Python function with its positional arrays, and then those of `named`. To the search for
/// its free sizes, an error of the function's own means that it refuses them.
Function flat(nb::handle function, const NamedArrays& named, bool probes) {
  return [function, &named, probes, is_first = true](const Arrays& inputs) mutable {
    auto next = inputs.end() - static_cast<std::ptrdiff_t>(named.size());
    const nb::object positional = nb::cast(Arrays(inputs.begin(), next));
    nb::dict keywords;
    for (const auto& example : named) keywords[nb::cast(example.first)] = *next++;
    const bool is_probe = probes && !std::exchange(is_first, false);
    try {
      return only_arrays_in(call_python(function, *positional, **keywords),
                            "export_function: the function's result");
    } catch (const nb::python_error& error) {
      if (!is_probe || !error.matches(PyExc_Exception)) throw;
      throw InvalidArgument("The function refuses these sizes.");
    }
  };
}

nb::object to_python(const PrimitiveGraph::Primitive::Argument& argument) {
  return std::visit(
      []<typename T>(const T& value) -> nb::object {
        if constexpr (std::is_same_v<T, Shape>) {
          return to_tuple(value);
        } else if constexpr (std::is_same_v<T, Axes>) {
          return nb::cast(std::vector(value.begin(), value.end()));
        } else {
          return nb::cast(value);
        }
      },
      argument);
}

void export_to_callback(nb::handle callback, nb::handle function, const nb::args& args,
                        const nb::kwargs& kwargs) {
  auto [examples, named] = inputs_from(args, kwargs);
  const auto name_of = [](std::size_t value) { return "v" + std::to_string(value); };
  nb::list keywords;
  for (const auto& [keyword, example] : named) {
    keywords.append(nb::make_tuple(keyword, name_of(examples.size())));
    examples.push_back(example);
  }
  const PrimitiveGraph graph = to_primitives(flat(function, named, false), examples);
  const auto described = [&](const std::vector<std::size_t>& values) {
    nb::list list;
    for (const std::size_t value : values)
      list.append(nb::make_tuple(name_of(value), to_tuple(graph.values[value].shape),
                                 graph.values[value].dtype));
    return list;
  };
  const auto send = [&](const char* type, auto&&... entries) {
    call_python(callback, nb::handle(reinterpret_cast<PyObject*>(&PyDict_Type))(
                              "type"_a = type, std::move(entries)...));
  };
  std::vector<std::size_t> inputs(examples.size());
  std::iota(inputs.begin(), inputs.end(), 0);
  nb::list constants;
  for (const auto& [value, array] : graph.constants)
    constants.append(nb::make_tuple(name_of(value), array));
  send("inputs", "inputs"_a = described(inputs));
  send("keyword_inputs", "keywords"_a = keywords);
  send("outputs", "outputs"_a = described(graph.outputs));
  send("constants", "constants"_a = constants);
  for (const auto& primitive : graph.primitives) {
    nb::list arguments;
    for (const auto& argument : primitive.arguments) arguments.append(to_python(argument));
    send("primitive", "name"_a = primitive.name, "arguments"_a = arguments,
         "inputs"_a = described(primitive.inputs), "outputs"_a = described({primitive.output}));
  }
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
    const auto [examples, named] = inputs_from(args, kwargs);
    exported_.add_trace(flat(function_, named, shapeless_), examples, named, shapeless_);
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
        if (PyCallable_Check(file.ptr()) != 0) {
          if (metadata) throw InvalidArgument("export_function: only a file can hold metadata.");
          return export_to_callback(file, function, args, kwargs);
        }
        Exporter exporter(file, function, shapeless, metadata);
        exporter.add(args, kwargs);
        exporter.close();
      },
      "file_or_callback"_a, "fun"_a, "args"_a, "shapeless"_a = false, "metadata"_a = nb::none(),
      "kwargs"_a,
      "Traces `fun` on example arrays, and saves that with the arrays it captures, for "
      "`import_function` or for C++.\n\n"
      "A callback gets the graph instead, as dicts that name MLX's primitives.");
  m.def("import_function", &import_function, "file"_a, "return_metadata"_a = false,
        "The function in a file that `export_function` wrote. It returns a tuple of arrays.");
  m.def("export_to_dot", &export_to_dot, "file"_a, "args"_a, "kwargs"_a,
        "Writes the unevaluated graph behind the arrays for Graphviz, to a path or a text file. "
        "Keywords name arrays.");
}

}  // namespace ferrule::python
