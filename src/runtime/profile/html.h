// Pieces of the report's page. All but `escaped` take markup.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace ferrule::detail::html {

/// Bytes that are not UTF-8 become replacement characters.
std::string escaped(std::string_view text);
std::string time_text(double seconds);
std::string bar(double share);
std::string tile(std::string_view name, std::string_view value, std::string_view note);
/// The first rows show, and a click shows the others.
std::string table_of(std::string_view heads, const std::vector<std::string>& rows);

}  // namespace ferrule::detail::html
