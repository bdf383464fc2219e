// An array as text, in MLX's layout.
#include <atomic>
#include <cmath>
#include <iomanip>
#include <locale>
#include <sstream>
#include <vector>

#include "bindings.h"
#include "ferrule/eval.h"
#include "ferrule/ops/indexing.h"
#include "ferrule/ops/shapes.h"

namespace ferrule::python {
namespace {

/// How many elements are shown at each end of a long axis.
constexpr std::int64_t edge = 3;
constexpr std::string_view opening = "array(";
constexpr int most_decimals = 1100;  // Beyond this, every digit of a double is 0.

struct PrintOptions {
  int precision = -1;
};

std::atomic<int> current_precision{-1};

struct PrintScope {
  int precision;
  std::vector<int> outer = {};
};

/// Only the elements that are shown, so that printing fetches little from a GPU.
Array shown_part(const Array& a) {
  Array part = a;
  std::vector<Index> indices;
  for (int axis = 0; axis < a.ndim(); ++axis) {
    indices.emplace_back(Slice{});
    if (a.shape()[axis] <= 2 * edge) continue;
    indices.back() = Slice{.stop = edge};
    const Array head = get_items(part, indices);
    indices.back() = Slice{.start = -edge};
    part = concatenate({head, get_items(part, indices)}, axis);
    indices.back() = Slice{};
  }
  return part;
}

/// A NaN's sign depends on the device, and means nothing.
double printable(double value) { return std::isnan(value) ? std::abs(value) : value; }

void print_number(std::ostream& out, Scalar value) {
  switch (kind_of(value.dtype())) {
    case DtypeKind::Bool: out << (value.as<bool>() ? "True" : "False"); return;
    case DtypeKind::Unsigned: out << value.as<std::uint64_t>(); return;
    case DtypeKind::Signed: out << value.as<std::int64_t>(); return;
    case DtypeKind::Float: out << printable(value.as<double>()); return;
    case DtypeKind::Complex: break;
  }
  const auto number = value.as<std::complex<float>>();
  out << printable(number.real()) << std::showpos << printable(number.imag()) << std::noshowpos
      << 'j';
}

void print_axis(std::ostream& out, const Array& a, int axis, const char*& next) {
  if (axis == a.ndim()) {
    print_number(out, Scalar::load(next, a.dtype()));
    next += a.itemsize();
    return;
  }
  const std::string separator =
      axis + 1 == a.ndim() ? ", " : ",\n" + std::string(opening.size() + axis + 1, ' ');
  const std::int64_t size = a.shape()[axis];
  out << '[';
  for (std::int64_t i = 0; i < std::min(size, 2 * edge); ++i) {
    if (i > 0) out << separator;
    if (i == edge && size > 2 * edge) out << "..." << separator;
    print_axis(out, a, axis + 1, next);
  }
  out << ']';
}

}  // namespace

std::string array_text(const Array& a) {
  eval(a);
  const Array part = shown_part(a);
  std::vector<char> elements(part.nbytes());
  part.copy_to(elements.data());
  std::ostringstream out;
  out.imbue(std::locale::classic());
  if (const int precision = current_precision; precision != -1)
    out << std::fixed << std::setprecision(std::min(precision, most_decimals));
  out << opening;
  const char* next = elements.data();
  print_axis(out, a, 0, next);
  out << ", dtype=" << name_of(a.dtype()) << ')';
  return out.str();
}

void bind_printing(nb::module_& m) {
  const auto precision = "precision"_a = -1;
  nb::class_<PrintOptions>(m, "PrintOptions", "How arrays are printed.")
      .def(nb::init<int>(), precision)
      .def_rw("precision", &PrintOptions::precision,
              "How many decimals; -1 is six significant digits.");
  nb::class_<PrintScope>(m, "_PrintOptionsContext", "What `printoptions` gives.")
      .def("__enter__",
           [](PrintScope& self) {
             self.outer.push_back(current_precision.exchange(self.precision));
           })
      .def("__exit__", [](PrintScope& self, const nb::args& /*error*/) {
        if (self.outer.empty()) return;
        current_precision = self.outer.back();
        self.outer.pop_back();
      });
  m.def(
      "get_printoptions", [] { return PrintOptions{current_precision}; },
      "How arrays are printed now.");
  m.def(
      "set_printoptions", [](int decimals) { current_precision = decimals; }, precision,
      "Prints floats with this many decimals; -1 is six significant digits.");
  m.def(
      "printoptions", [](int decimals) { return PrintScope{decimals}; }, precision,
      "As `set_printoptions`, for the length of a `with` block.");
}

}  // namespace ferrule::python
