// Arrays that stand on their own.
#pragma once

#include "ferrule/array.h"

namespace ferrule {

/// The values that `a` has now. A later write through a writable view of `a` does not reach the
/// result, as it does reach a second handle. Without such a view it is `a` itself.
Array snapshot(Array a);

/// The same, and once it is evaluated it keeps no larger array in memory, as a slice does.
Array copy(const Array& a);

}  // namespace ferrule
