#include "ferrule/printing.h"

#include <cmath>
#include <iomanip>
#include <locale>
#include <sstream>
#include <vector>

#include "ferrule/eval.h"
#include "ferrule/ops/indexing.h"
#include "ferrule/ops/shapes.h"

namespace ferrule {
namespace {

/// How many elements are shown at each end of a long axis.
constexpr std::int64_t edge = 3;
constexpr std::string_view opening = "array(";
constexpr int most_decimals = 1100;  // Beyond this, every digit of a double is 0.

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

std::string to_string(const Array& a, std::optional<int> decimals) {
  eval(a);
  const Array part = shown_part(a);
  std::vector<char> elements(part.nbytes());
  part.copy_to(elements.data());
  std::ostringstream out;
  out.imbue(std::locale::classic());
  if (decimals) out << std::fixed << std::setprecision(std::min(*decimals, most_decimals));
  out << opening;
  const char* next = elements.data();
  print_axis(out, a, 0, next);
  out << ", dtype=" << name_of(a.dtype()) << ')';
  return out.str();
}

std::ostream& operator<<(std::ostream& out, const Array& a) {
  const bool is_fixed = (out.flags() & std::ios::floatfield) == std::ios::fixed;
  return out << to_string(
             a, is_fixed ? std::optional(static_cast<int>(out.precision())) : std::nullopt);
}

}  // namespace ferrule
