// The options for printing arrays.
#include "ferrule/printing.h"

#include <atomic>
#include <vector>

#include "bindings.h"

namespace ferrule::python {
namespace {

struct PrintOptions {
  int precision = -1;
};

std::atomic<int> current_precision{-1};

struct PrintScope {
  int precision;
  std::vector<int> outer = {};
};

}  // namespace

std::string array_text(const Array& a) {
  const int precision = current_precision;
  return to_string(a, precision != -1 ? std::optional(precision) : std::nullopt);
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
