#include "base/sizes.h"

#include <fmt/format.h>

#include <array>
#include <cmath>
#include <locale>
#include <optional>
#include <sstream>

#include "base/text.h"
#include "ferrule/error.h"

namespace ferrule::detail {
namespace {

/// `unit` is in lower case.
std::optional<long double> bytes_in(std::string_view unit, std::size_t whole_bytes) {
  if (unit.empty() || unit == "b" || unit == "byte" || unit == "bytes") return 1;
  if (unit == "%") return static_cast<long double>(whole_bytes) / 100;
  const std::size_t prefix = std::string_view("kmgtp").find(unit.front());
  if (prefix == std::string_view::npos) return std::nullopt;
  const std::string_view suffix = unit.substr(1);
  const auto power = static_cast<long double>(prefix + 1);
  if (suffix == "b") return std::pow(1000.0L, power);
  if (suffix.empty() || suffix == "i" || suffix == "ib") return std::pow(1024.0L, power);
  return std::nullopt;
}

}  // namespace

std::size_t parse_size(std::string_view text, std::size_t whole_bytes) {
  const std::string lowered = lower_case(trim(text));
  const std::size_t unit_start =
      std::min(lowered.find_first_not_of("0123456789.e+"), lowered.size());
  std::istringstream digits(lowered.substr(0, unit_start));
  digits.imbue(std::locale::classic());
  long double number = 0;
  const bool is_number = (digits >> number) && digits.eof();
  const std::string_view unit = trim(std::string_view(lowered).substr(unit_start));
  const std::optional<long double> scale = bytes_in(unit, whole_bytes);
  if (!is_number || !scale) {
    throw InvalidArgument(fmt::format(
        "'{}' is not a size. Write it as 8GiB, 500 MB, 1.5G, 80% or a number of bytes.", text));
  }
  if (unit == "%" && number > 100) {
    throw InvalidArgument(fmt::format("'{}' is more than all of the memory.", text));
  }
  const long double size_bytes = std::round(number * *scale);
  if (size_bytes >= 0x1p63L)
    throw InvalidArgument(fmt::format("the size '{}' is too large.", text));
  return static_cast<std::size_t>(size_bytes);
}

std::string format_size(std::size_t size_bytes) {
  if (size_bytes < kibibyte) return fmt::format("{} B", size_bytes);
  constexpr std::array units{"KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  double value = static_cast<double>(size_bytes) / 1024;
  std::size_t unit = 0;
  for (; value >= 1024; value /= 1024) ++unit;
  return fmt::format("{:.2f} {}", value, units[unit]);
}

}  // namespace ferrule::detail
