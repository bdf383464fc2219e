// Strings, errors and the other values of Foundation.
#pragma once

#include <vector>

#include "objects.h"

namespace stand_in {

struct String : Body {
  static constexpr auto class_name = "NSString";
  explicit String(std::string bytes) : text(std::move(bytes)) {}

  std::string text;
};

struct Url : Body {
  static constexpr auto class_name = "NSURL";
  explicit Url(std::string file) : path(std::move(file)) {}

  std::string path;
};

// These give autoreleased objects.
Id new_string(const std::string& text);
Id new_error(Integer code, const std::string& description);
/// It takes over a reference to each.
Id new_array(std::vector<Id> items);

/// Sets `error`, if there is one, and returns nil.
Id fail(Id* error, Integer code, const std::string& description);

}  // namespace stand_in
