// Running totals along an axis, and their inverse.
#pragma once

#include <optional>

#include "ferrule/ops/arguments.h"

namespace ferrule {

struct ScanOptions {
  std::optional<int> axis = {};  ///< With none, the array is flattened first.
  bool reverse = false;
  bool inclusive = true;  ///< Otherwise each total leaves its own element out.
};

// These keep the dtype, so small integers wrap. Floats accumulate in float32 or wider.

/// int32 for bool.
Array cumsum(const Array& a, ScanOptions options = {}, StreamOrDevice where = {});
Array cumprod(const Array& a, ScanOptions options = {}, StreamOrDevice where = {});
/// NaN wins.
Array cummax(const Array& a, ScanOptions options = {}, StreamOrDevice where = {});
Array cummin(const Array& a, ScanOptions options = {}, StreamOrDevice where = {});
/// log(cumsum(exp(a))), without overflow; float32 for integers.
Array logcumsumexp(const Array& a, ScanOptions options = {}, StreamOrDevice where = {});

/// Each element minus the one before it, `order` times over.
Array diff(const Array& a, int order = 1, int axis = -1, StreamOrDevice where = {});

}  // namespace ferrule
