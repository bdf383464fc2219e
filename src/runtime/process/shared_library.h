// Finding and opening libraries at run time: NVIDIA's, LAPACK and zlib.
#pragma once

#include <atomic>
#include <cstddef>
#include <filesystem>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "ferrule/error.h"

namespace ferrule::detail {

void add_search_directory(const std::string& directory);
std::size_t search_directory_count();

/// Never closed: such libraries start threads and register exit handlers.
class SharedLibrary {
 public:
  /// Opens the first of `names` in the added directories, or else in the system's places. Throws
  /// BackendError.
  explicit SharedLibrary(const std::vector<std::string>& names);

  /// Throws BackendError if there is no such symbol.
  template <typename Function>
  void bind(Function*& function, const char* name) const {
    function = reinterpret_cast<Function*>(require(name));
  }
  /// Leaves null if there is none.
  template <typename Function>
  void bind_if_present(Function*& function, const char* name) const {
    function = reinterpret_cast<Function*>(find(name));
  }

  /// The file that `symbol` is in.
  [[nodiscard]] std::filesystem::path path(const char* symbol) const;

 private:
  [[nodiscard]] void* find(const char* name) const;
  [[nodiscard]] void* require(const char* name) const;

  void* handle_ = nullptr;
};

/// The process's one `Api`, whose constructor opens a library or throws BackendError. A failure is
/// remembered until another directory is added.
template <typename Api>
class Loaded {
 public:
  /// Null if it cannot be opened.
  static const Api* find() {
    if (const Api* api = state().api.load(std::memory_order_acquire)) return api;
    return open();
  }
  static const Api& get() {
    if (const Api* api = find()) return *api;
    throw BackendError(failure());
  }
  /// Why `find` gave null.
  static std::string failure() {
    const std::lock_guard lock(state().mutex);
    return state().failure;
  }

 private:
  struct State {
    std::atomic<const Api*> api{nullptr};
    std::mutex mutex;
    std::optional<std::size_t> directories_tried;
    std::string failure;
  };

  // Never destroyed, since the destructors of other statics use it.
  static State& state() {
    static auto* const instance = new State;
    return *instance;
  }

  static const Api* open() {
    State& shared = state();
    const std::lock_guard lock(shared.mutex);
    const std::size_t directories = search_directory_count();
    if (shared.api == nullptr && shared.directories_tried != directories) {
      shared.directories_tried = directories;
      try {
        shared.api = new Api;
      } catch (const BackendError& error) {
        shared.failure = error.what();
      }
    }
    return shared.api;
  }
};

}  // namespace ferrule::detail
