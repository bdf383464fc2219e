#include "file_objects.h"

#include <nanobind/stl/filesystem.h>

#include <algorithm>
#include <cstring>
#include <optional>

#include "ferrule/error.h"

namespace ferrule::python {
namespace {

using Path = std::filesystem::path;

/// Bytes are copied to and from a file object in pieces, so that it never holds an array's memory.
constexpr std::size_t piece_bytes = 1 << 20;

std::optional<Path> path_of(nb::handle file) {
  const nb::object name = nb::hasattr(file.type(), "__fspath__")
                              ? call_python(file.attr("__fspath__"))
                              : nb::borrow(file);
  if (Path path; nb::try_cast(name, path)) return path;
  return std::nullopt;
}

bool is_in_text_mode(nb::handle file) {
  return nb::cast<bool>(call_python(nb::builtins()["isinstance"], file,
                                    nb::module_::import_("io").attr("TextIOBase")));
}

void require_file(nb::handle file, const char* method) {
  if (!nb::hasattr(file, method) || is_in_text_mode(file)) {
    throw InvalidArgument("A file must be a path or an object that is open in binary mode, not " +
                          type_name_of(file) + ".");
  }
}

void read_exactly(nb::handle file, char* destination, std::size_t size_bytes) {
  while (size_bytes > 0) {
    const nb::bytes piece(call_python(file.attr("read"), std::min(size_bytes, piece_bytes)));
    if (piece.size() == 0 || piece.size() > size_bytes)
      throw IoError("cannot load from a file object: it does not give the bytes that it has.");
    std::memcpy(destination, piece.data(), piece.size());
    destination += piece.size();
    size_bytes -= piece.size();
  }
}

Reader reader_of(nb::handle given) {
  require_file(given, "read");
  const nb::object name = nb::getattr(given, "name", nb::none());
  const bool seeks =
      nb::hasattr(given, "seek") &&
      (!nb::hasattr(given, "seekable") || nb::cast<bool>(call_python(given.attr("seekable"))));
  const nb::object file =
      seeks ? nb::borrow(given)
            : nb::module_::import_("io").attr("BytesIO")(call_python(given.attr("read")));
  const auto start = nb::cast<std::size_t>(call_python(file.attr("tell")));
  call_python(file.attr("seek"), 0, SEEK_END);
  const auto end = nb::cast<std::size_t>(call_python(file.attr("tell")));
  call_python(file.attr("seek"), start);
  Path path = "a file object";
  if (nb::isinstance<nb::str>(name)) path = nb::cast<Path>(name);
  return {path.string(), end - std::min(start, end),
          [file, start](void* destination, std::size_t offset, std::size_t size_bytes) {
            const HeldGil gil;
            call_python(file.attr("seek"), start + offset);
            read_exactly(file, static_cast<char*>(destination), size_bytes);
          }};
}

void write_all(nb::handle file, const char* data, std::size_t size_bytes) {
  while (size_bytes > 0) {
    const std::size_t offered = std::min(size_bytes, piece_bytes);
    // A raw file may take only a part, and some objects do not say.
    const nb::object answer = call_python(file.attr("write"), nb::bytes(data, offered));
    const std::size_t taken =
        nb::isinstance<nb::int_>(answer) ? nb::cast<std::size_t>(answer) : offered;
    if (taken == 0 || taken > offered)
      throw IoError("cannot save to a file object: it does not take the bytes.");
    data += taken;
    size_bytes -= taken;
  }
}

}  // namespace

LoadFrom load_from(nb::handle file) {
  if (const std::optional<Path> path = path_of(file)) return *path;
  return reader_of(file);
}

SaveTo save_to(nb::handle file, std::string_view suffix) {
  if (std::optional<Path> path = path_of(file)) {
    if (!path->native().ends_with(suffix)) *path += suffix;
    return *path;
  }
  require_file(file, "write");
  return Writer([file](const void* data, std::size_t size_bytes) {
    const HeldGil gil;
    write_all(file, static_cast<const char*>(data), size_bytes);
  });
}

}  // namespace ferrule::python
