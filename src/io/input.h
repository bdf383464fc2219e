// What the loaders share: a file or a Reader, whose header is not trusted.
#pragma once

#include <fmt/format.h>

#include <bit>
#include <cstddef>
#include <memory>
#include <string>
#include <string_view>

#include "ferrule/io.h"
#include "storage/source.h"

namespace ferrule::detail {

static_assert(std::endian::native == std::endian::little,
              "elements are stored as they lie in memory");

inline constexpr std::size_t max_header_bytes = 100'000'000;
inline constexpr int max_nesting = 8;

/// Throws IoError.
[[noreturn]] void fail_to_load(std::string_view name, std::string_view cause);

class Input {
 public:
  /// A Reader must outlive this.
  explicit Input(const LoadFrom& from, LoadOptions options = {});

  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] std::size_t size() const { return size_bytes_; }
  /// Whether a part is read only when it is needed.
  [[nodiscard]] bool is_lazy() const { return file_ != nullptr; }

  template <typename... Arguments>
  [[noreturn]] void fail(fmt::format_string<Arguments...> cause, Arguments&&... arguments) const {
    fail_to_load(name_, fmt::format(cause, std::forward<Arguments>(arguments)...));
  }

  // These fail if the bytes are not all there.
  void require(std::size_t offset, std::size_t size_bytes) const;
  void read(void* destination, std::size_t offset, std::size_t size_bytes) const;
  [[nodiscard]] std::string text(std::size_t offset, std::size_t size_bytes) const;
  /// A part that can be read later.
  [[nodiscard]] std::shared_ptr<const Source> part(std::size_t offset, std::size_t size_bytes,
                                                   Dtype dtype = Dtype::UInt8) const;

  /// The size of a tensor. Fails if it could not exist.
  [[nodiscard]] std::size_t checked_bytes(std::string_view tensor, const Shape& shape,
                                          std::size_t item_bytes) const;

 private:
  LoadOptions options_;
  std::shared_ptr<File> file_;
  const Reader* reader_ = nullptr;
  std::string name_;
  std::size_t size_bytes_ = 0;
};

/// The row-major elements of a source, on the default device.
Array stored_array(std::shared_ptr<const Source> source, const Shape& shape, Dtype dtype,
                   std::endian order = std::endian::little);

/// For JSON. The parser's own hook for this takes quadratic time on large objects.
bool is_too_deep(std::string_view text, int deepest = max_nesting);

/// Text from a file, fit for a message: quoted, with control characters escaped, and not long.
std::string shown(std::string_view text);

}  // namespace ferrule::detail
