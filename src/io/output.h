// What the savers share: a new file or a Writer.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>

#include "ferrule/io.h"
#include "io/new_file.h"

namespace ferrule::detail {

/// An array's row-major bytes on the host.
class DenseBytes {
 public:
  explicit DenseBytes(const Array& a);
  [[nodiscard]] std::string_view bytes() const {
    return {static_cast<const char*>(view_.data), size_bytes_};
  }

 private:
  HostView view_;
  std::size_t size_bytes_;
};

class Output;

/// The same, in chunks if it would not fit in memory. The first is computed at once.
class StreamedBytes {
 public:
  explicit StreamedBytes(const Array& a);
  void write_to(Output& output) &&;

 private:
  void compute_from(std::int64_t start);

  const Array& array_;
  int axis_ = 0;
  std::int64_t chunk_length_ = 0;  ///< 0 if it is taken whole.
  std::optional<DenseBytes> chunk_;
};

class Output {
 public:
  /// A Writer must outlive this.
  explicit Output(const SaveTo& to);

  /// How many bytes have been written.
  [[nodiscard]] std::size_t size() const { return size_bytes_; }
  void write(std::string_view bytes);
  void commit();

 private:
  std::optional<NewFile> file_;
  const Writer* writer_;
  std::size_t size_bytes_ = 0;
};

/// The little-endian bytes of numbers, one after another.
template <typename... Numbers>
std::string packed(Numbers... numbers) {
  static_assert((std::is_arithmetic_v<Numbers> && ...));
  std::string bytes;
  (bytes.append(reinterpret_cast<const char*>(&numbers), sizeof numbers), ...);
  return bytes;
}

}  // namespace ferrule::detail
