#include "runtime/profile/html.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <nlohmann/json.hpp>

namespace ferrule::detail::html {

std::string escaped(std::string_view text) {
  using nlohmann::json;
  std::string result;
  for (const char c : json::parse(json(text).dump(-1, ' ', false, json::error_handler_t::replace))
                          .get<std::string>()) {
    const bool is_markup = std::string_view("<>&\"'").find(c) != std::string_view::npos;
    result += is_markup ? fmt::format("&#{};", static_cast<int>(c)) : std::string(1, c);
  }
  return result;
}

std::string time_text(double seconds) {
  return seconds < 1 ? fmt::format("{:.3g} ms", seconds * 1e3) : fmt::format("{:.4g} s", seconds);
}

std::string bar(double share) {
  return fmt::format(R"(<div class="bar"><div style="width:{:.1f}%"></div></div>)",
                     100 * std::min(share, 1.0));
}

std::string tile(std::string_view name, std::string_view value, std::string_view note) {
  return fmt::format("<div><small>{}</small><b>{}</b><small>{}</small></div>", name, value, note);
}

std::string table_of(std::string_view heads, const std::vector<std::string>& rows) {
  constexpr std::size_t most_rows = 8;
  const auto some = [&](std::size_t first, std::size_t end) {
    return fmt::format("<table><tr>{}</tr>\n{}</table>", heads,
                       fmt::join(rows.begin() + first, rows.begin() + end, "\n"));
  };
  if (rows.size() <= most_rows) return some(0, rows.size());
  return fmt::format("{}<details><summary>{} more</summary>{}</details>", some(0, most_rows),
                     rows.size() - most_rows, some(most_rows, rows.size()));
}

}  // namespace ferrule::detail::html
