#include "kernels/gpu/codegen/headers.h"

#include <fmt/format.h>

#include <algorithm>
#include <string>
#include <vector>

#include "runtime/compile/library.h"

namespace ferrule::detail {

namespace {

// Drops leading blanks and then `prefix`, and says whether that was there.
bool skip(std::string_view& text, std::string_view prefix) {
  text.remove_prefix(std::min(text.find_first_not_of(" \t"), text.size()));
  if (!text.starts_with(prefix)) return false;
  text.remove_prefix(prefix.size());
  return true;
}

class Inliner {
 public:
  explicit Inliner(Backend backend)
      : other_backend_(backend == Backend::Cuda ? "metal/" : "cuda/") {}

  void expand(std::string_view text, std::string_view file) {
    for (int number = 1; !text.empty(); ++number) {
      const std::string_view line = text.substr(0, std::min(text.find('\n'), text.size() - 1) + 1);
      text.remove_prefix(line.size());
      const EmbeddedHeader* header = included_by(line);
      if (header == nullptr) {
        result_ += line == "#pragma once\n" ? "\n" : line;
      } else if (std::find(seen_.begin(), seen_.end(), header) != seen_.end()) {
        result_ += '\n';
      } else {
        seen_.push_back(header);
        const std::string name = fmt::format("ferrule/gpu/{}", header->name);
        result_ += fmt::format("#line 1 \"{}\"\n", name);
        expand(header->text, name);
        result_ += fmt::format("#line {} \"{}\"\n", number + 1, file);
      }
    }
  }

  std::string take_result() { return std::move(result_); }

 private:
  // An include of anything else stays, for the compiler to report.
  [[nodiscard]] const EmbeddedHeader* included_by(std::string_view line) const {
    if (!skip(line, "#") || !skip(line, "include") || !skip(line, "\"ferrule/gpu/")) return nullptr;
    const std::string_view name = line.substr(0, line.find('"'));
    for (const EmbeddedHeader& header : embedded_gpu_headers()) {
      if (header.name == name && !header.path.starts_with(other_backend_)) return &header;
    }
    return nullptr;
  }

  std::string_view other_backend_;  ///< Its folder.
  std::vector<const EmbeddedHeader*> seen_;
  std::string result_;
};

}  // namespace

std::string inline_gpu_headers(Backend backend, std::string_view source) {
  Inliner inliner(backend);
  inliner.expand(source, "source");
  return inliner.take_result();
}

}  // namespace ferrule::detail
