// The node that finds some of a row's order without sorting it.
#pragma once

#include "base/selection_shape.h"
#include "graph/composite.h"

namespace ferrule::detail {

SelectionShape selection_shape(const Array& a, const SelectionParameters& parameters);

/// Indices along the last axis of `a`, which is not complex64 and has an element `kth`.
Array select_along_rows(const Array& a, SelectionKind kind, std::int64_t kth, DeviceId device);

}  // namespace ferrule::detail
