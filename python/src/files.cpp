// Loading and saving.
#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>

#include "ferrule/error.h"
#include "file_objects.h"

namespace ferrule::python {
namespace {

constexpr int deepest_list = 8;

/// Bytes that are not UTF-8, as a tokenizer's pieces may be, come back when they are saved.
nb::object to_text(const std::string& bytes) {
  return from_slot(
      PyUnicode_DecodeUTF8(bytes.data(), static_cast<Py_ssize_t>(bytes.size()), "surrogateescape"));
}

std::string from_text(nb::handle text) {
  const auto bytes = nb::borrow<nb::bytes>(
      from_slot(PyUnicode_AsEncodedString(text.ptr(), "utf-8", "surrogateescape")));
  return {bytes.c_str(), bytes.size()};
}

nb::object to_object(const Array& a) { return nb::cast(a); }
nb::object to_object(const std::string& text) { return to_text(text); }
nb::object to_object(const GgufValue& item);
nb::object to_object(const std::vector<GgufValue>& items) {
  nb::list list;
  for (const GgufValue& item : items) list.append(to_object(item));
  return list;
}
nb::object to_object(const GgufValue& item) {
  return std::visit([](const auto& value) { return to_object(value); }, item.value);
}

template <typename Value>
nb::object to_object(const std::map<std::string, Value>& named) {
  nb::dict dict;
  for (const auto& [name, value] : named) dict[to_text(name)] = to_object(value);
  return dict;
}

/// By the name, or for a file object with none that tells, by the first bytes.
std::string format_of(const LoadFrom& from) {
  const Reader* reader = std::get_if<Reader>(&from);
  const std::string name =
      reader != nullptr ? reader->name : std::get<std::filesystem::path>(from).string();
  for (const std::string format : {"npy", "npz", "safetensors", "gguf"}) {
    if (name.ends_with("." + format)) return format;
  }
  if (std::string start(9, '\0'); reader != nullptr && reader->size_bytes >= start.size()) {
    reader->read(start.data(), 0, start.size());
    if (start.starts_with("\x93NUMPY")) return "npy";
    if (start.starts_with("GGUF")) return "gguf";
    if (start.back() == '{') return "safetensors";
    if (start.starts_with("PK")) return "npz";
  }
  throw InvalidArgument("load: unknown file format for " + name +
                        ". Pass format='npy', 'npz', 'safetensors' or 'gguf'.");
}

nb::object load(nb::handle file, const std::optional<std::string>& given, bool return_metadata,
                bool mapped, StreamArgument s) {
  const LoadFrom from = load_from(file);
  const std::string format = given ? *given : format_of(from);
  const StreamOrDevice where = s;
  const LoadOptions options{mapped};
  const auto contents = [&](const auto& loaded) -> nb::object {
    if (return_metadata)
      return nb::make_tuple(to_object(loaded.arrays), to_object(loaded.metadata));
    return to_object(loaded.arrays);
  };
  if (format == "safetensors")
    return contents(call_without_gil(load_safetensors, from, where, options));
  if (format == "gguf") return contents(call_without_gil(load_gguf, from, where, options));
  if (format != "npy" && format != "npz")
    throw InvalidArgument("load: unknown file format '" + format +
                          "'. It is 'npy', 'npz', 'safetensors' or 'gguf'.");
  if (return_metadata) throw InvalidArgument("load: the format " + format + " has no metadata.");
  return format == "npy" ? to_object(call_without_gil(load_npy, from, where, options))
                         : to_object(call_without_gil(load_npz, from, where, options));
}

NamedArrays named_arrays(const std::string& op, nb::handle arrays) {
  NamedArrays named;
  if (!nb::try_cast(arrays, named))
    throw InvalidArgument(op + ": the arrays must be a flat dict from strings to arrays.");
  return named;
}

void save_tensors(nb::handle file, const nb::dict& arrays,
                  const std::optional<nb::dict>& metadata) {
  const NamedArrays named = named_arrays("save_safetensors", arrays);
  Metadata notes;
  if (metadata && !nb::try_cast(*metadata, notes))
    throw InvalidArgument("save_safetensors: the metadata must be a dict from strings to strings.");
  call_without_gil(save_safetensors, save_to(file, ".safetensors"), named, notes);
}

void save_archive(const nb::tuple& positional, const nb::dict& keywords, Compression method) {
  if (positional.empty() && !keywords.contains("file"))
    throw nb::type_error("savez: the argument 'file' is missing.");
  const nb::object file =
      positional.empty() ? keywords.attr("pop")("file") : nb::object(positional[0]);
  NamedArrays named = named_arrays("savez", keywords);
  for (std::size_t i = 1; i < positional.size(); ++i) {
    const std::string name = "arr_" + std::to_string(i - 1);
    if (!named.emplace(name, OperandArgument{positional[i]}.array()).second)
      throw InvalidArgument("savez: " + name +
                            " is the name of an unnamed array, and is given as a keyword too.");
  }
  call_without_gil(save_npz, save_to(file, ".npz"), named, method);
}

/// By Python's own interface, as nanobind takes at most 1,024 keywords and a model may have more.
template <Compression Method>
void def_archiver(nb::module_& m, const char* name, const char* doc) {
  const PyCFunctionWithKeywords call = [](PyObject*, PyObject* positional, PyObject* keywords) {
    return guarded([&] {
      nb::dict own;
      if (keywords != nullptr) own.update(keywords);
      save_archive(nb::borrow<nb::tuple>(positional), own, Method);
      return nb::none().release().ptr();
    });
  };
  static PyMethodDef method{name, reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(call)),
                            METH_VARARGS | METH_KEYWORDS, doc};
  m.attr(name) = from_slot(PyCFunction_NewEx(&method, nullptr, m.attr("__name__").ptr()));
}

GgufValue gguf_value(nb::handle object, int depth = 0) {
  if (const Array* a = as_array(object)) return {*a};
  if (nb::isinstance<nb::str>(object)) return {from_text(object)};
  if (!is_list_or_tuple(object) || depth == deepest_list)
    throw InvalidArgument(
        "save_gguf: metadata must be arrays, strings, or lists of them at most 8 deep, not " +
        type_name_of(object) + ".");
  std::vector<GgufValue> items;
  for (const nb::handle item : nb::tuple(object)) items.push_back(gguf_value(item, depth + 1));
  return {std::move(items)};
}

void save_model(nb::handle file, const nb::dict& arrays, const std::optional<nb::dict>& metadata) {
  GgufMetadata values;
  for (const auto [key, value] : metadata.value_or(nb::dict())) {
    if (!nb::isinstance<nb::str>(key))
      throw InvalidArgument("save_gguf: the metadata's keys must be strings.");
    values.emplace(from_text(key), gguf_value(value));
  }
  call_without_gil(save_gguf, save_to(file, ".gguf"), named_arrays("save_gguf", arrays), values);
}

}  // namespace

void bind_files(nb::module_& m) {
  m.def("load", &load, "file"_a, "format"_a = nb::none(), "return_metadata"_a = false,
        nb::kw_only(), "mapped"_a = false, stream_keyword(),
        nb::sig(
            "def load(file: str | os.PathLike[str] | typing.IO[bytes], format: str | None = None, "
            "return_metadata: bool = False, *, mapped: bool = False, "
            "stream: ferrule.core.Stream | ferrule.core.Device | ferrule.core.DeviceType | "
            "None = None) -> typing.Any"),
        "The array in an npy file, or a dict of those in an npz, safetensors or GGUF file; with "
        "`return_metadata`, that and the metadata.\n\n"
        "The header is checked at once. From a path, a tensor is read into memory when it is first "
        "needed. With `mapped` it is mapped instead, and nothing may write to the file while the "
        "array lives.");
  m.def(
      "save",
      [](nb::handle file, OperandArgument a) {
        call_without_gil(save_npy, save_to(file, ".npy"), a.array());
      },
      "file"_a, "arr"_a,
      "Saves an array in NumPy's format, and adds '.npy' to a name that lacks it.");
  def_archiver<Compression::None>(
      m, "savez",
      "savez(file, *args, **kwargs)\n--\n\n"
      "Saves arrays in an npz file. Those with no name become arr_0, arr_1, ...");
  def_archiver<Compression::Deflate>(
      m, "savez_compressed",
      "savez_compressed(file, *args, **kwargs)\n--\n\nAs `savez`, but deflated.");
  m.def(
      "save_safetensors", &save_tensors, "file"_a, "arrays"_a, "metadata"_a = nb::none(),
      "Saves a dict of arrays, and adds '.safetensors' to a name that lacks it.\n\n"
      "It writes a new file and renames it, so arrays loaded from the old one keep their values.");
  m.def("save_gguf", &save_model, "file"_a, "arrays"_a, "metadata"_a = nb::none(),
        "Saves a dict of arrays as GGUF. The metadata holds strings, lists of them, and arrays of "
        "up to one axis.");
}

}  // namespace ferrule::python
