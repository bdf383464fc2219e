#include "runtime/process/shared_library.h"

#include <dlfcn.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <system_error>

#include "base/environment.h"

namespace ferrule::detail {

namespace fs = std::filesystem;

namespace {

struct SearchDirectories {
  std::mutex mutex;
  std::vector<fs::path> added;
};

SearchDirectories& search_directories() {
  static auto* const instance = new SearchDirectories;
  return *instance;
}

// The empty path leaves the search to the dynamic loader.
std::vector<fs::path> places() {
  std::vector<fs::path> all;
  {
    const std::lock_guard lock(search_directories().mutex);
    all = search_directories().added;
  }
  all.emplace_back();
  for (const char* variable : {"CUDA_HOME", "CUDA_PATH"}) {
    if (const auto root = environment_text(variable)) all.push_back(fs::path(*root) / "lib64");
  }
  all.emplace_back("/usr/local/cuda/lib64");
  return all;
}

}  // namespace

void add_search_directory(const std::string& directory) {
  const std::lock_guard lock(search_directories().mutex);
  std::vector<fs::path>& added = search_directories().added;
  if (std::find(added.begin(), added.end(), directory) == added.end()) {
    added.emplace_back(directory);
  }
}

std::size_t search_directory_count() {
  const std::lock_guard lock(search_directories().mutex);
  return search_directories().added.size();
}

SharedLibrary::SharedLibrary(const std::vector<std::string>& names) {
  std::string refusal;
  for (const fs::path& place : places()) {
    for (const std::string& name : names) {
      const fs::path path = place / name;
      handle_ = dlopen(path.c_str(), RTLD_LAZY | RTLD_LOCAL);
      if (handle_ != nullptr) return;
      const char* message = dlerror();
      std::error_code ignored;
      if (refusal.empty() && message != nullptr && fs::exists(path, ignored)) refusal = message;
    }
  }
  if (!refusal.empty()) throw BackendError(refusal);
  throw BackendError(fmt::format("{} was not found", fmt::join(names, " or ")));
}

void* SharedLibrary::find(const char* name) const { return dlsym(handle_, name); }

void* SharedLibrary::require(const char* name) const {
  if (void* symbol = find(name)) return symbol;
  throw BackendError(fmt::format("the library is too old: it has no {}", name));
}

fs::path SharedLibrary::path(const char* symbol) const {
  Dl_info info{};
  if (dladdr(require(symbol), &info) == 0 || info.dli_fname == nullptr) return {};
  return info.dli_fname;
}

}  // namespace ferrule::detail
