// What the writers of kernel source share.
#pragma once

#include <fmt/format.h>

#include <iterator>
#include <string>
#include <utility>

namespace ferrule::detail {

class SourceWriter {
 protected:
  template <typename... Args>
  void line(fmt::format_string<Args...> format, Args&&... args) {
    fmt::format_to(std::back_inserter(text_), format, std::forward<Args>(args)...);
    text_ += '\n';
  }

  std::string take_text() { return std::move(text_); }

 private:
  std::string text_;
};

}  // namespace ferrule::detail
