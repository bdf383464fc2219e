// What a selection and its kernels share.
#pragma once

#include <cstdint>

#include "ferrule/dtype.h"

namespace ferrule::detail {

/// Which of a row's indices it gives. The order is that of a stable sort, in which one element has
/// the place `kth`. Exported functions store these numbers.
enum class SelectionKind : std::uint8_t {
  Partition,  ///< Those before that element, its own, and those after it. Each side rises.
  Element,    ///< Its own.
  Smallest,   ///< The sort's, up to its own.
  Largest,    ///< The sort's, from its own on.
};

/// For all dtypes but complex64.
struct SelectionShape {
  SelectionKind kind = SelectionKind::Partition;
  Dtype dtype = Dtype::Float32;
  std::int64_t rows = 0;
  std::int64_t length = 0;
  std::int64_t kth = 0;

  [[nodiscard]] bool is_sorted() const { return kind >= SelectionKind::Smallest; }
  /// The places of a row that its result has: from `first` up to `end`.
  [[nodiscard]] std::int64_t first() const {
    return kind == SelectionKind::Element || kind == SelectionKind::Largest ? kth : 0;
  }
  [[nodiscard]] std::int64_t end() const {
    return kind == SelectionKind::Element || kind == SelectionKind::Smallest ? kth + 1 : length;
  }
  [[nodiscard]] std::int64_t count() const { return end() - first(); }
};

}  // namespace ferrule::detail
