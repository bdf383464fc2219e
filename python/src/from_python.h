// Arrays from Python's numbers, nested lists and buffers.
#pragma once

#include <optional>

#include "array_object.h"

namespace ferrule::python {

/// A bool, int, float or complex, with every digit that a Scalar can hold.
std::optional<Scalar> read_number(nb::handle object);

// Without a dtype, a number takes MLX's default for its kind, and float64 narrows to float32.

Array array_of(Scalar number, std::optional<Dtype> dtype = {});
Array copy_of_buffer(nb::handle object, std::optional<Dtype> dtype = {});
/// What `array(object, dtype)` gives.
Array to_array(nb::handle object, std::optional<Dtype> dtype = {});

}  // namespace ferrule::python
