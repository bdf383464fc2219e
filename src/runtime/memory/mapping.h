// A whole file in the address space. Only the parts that buffers hold count as memory.
#pragma once

#include <cstddef>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>

#include "ferrule/buffer.h"
#include "runtime/memory/allocation.h"
#include "runtime/memory/bus_errors.h"

namespace ferrule::detail {

class Mapping : public std::enable_shared_from_this<Mapping> {
 public:
  /// It needs the descriptor no longer. Throws OutOfMemory or IoError.
  Mapping(int descriptor, std::size_t size_bytes, const std::filesystem::path& path);
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  ~Mapping();

  /// How many the process has.
  static std::size_t count();
  /// What a part counts as: the pages that it lies in.
  static std::size_t counted_bytes(std::size_t offset, std::size_t size_bytes);

  [[nodiscard]] const void* pages() const { return pages_; }
  /// A read-only buffer of the CPU, counted as mapped. It holds the mapping.
  [[nodiscard]] Buffer part(std::size_t offset, std::size_t size_bytes, Locking locking);

  /// See Note [Bus errors].
  void guard() { guard_.emplace(pages_, size_bytes_); }
  [[nodiscard]] bool has_faulted() const { return guard_ && guard_->has_faulted(); }

 private:
  char* pages_ = nullptr;
  std::size_t size_bytes_;
  std::string name_;
  std::optional<BusErrorGuard> guard_;
};

}  // namespace ferrule::detail
