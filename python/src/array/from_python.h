// Arrays from Python's numbers, nested lists and buffers.
#pragma once

#include <optional>

#include "array/array_object.h"

namespace ferrule::python {

/// A bool, int, float or complex, with every digit that a Scalar can hold.
std::optional<Scalar> read_number(nb::handle object);

// Without a dtype, a number takes MLX's default for its kind, and float64 narrows to float32.

Array array_of(Scalar number, std::optional<Dtype> dtype = {});
/// Also takes what offers its elements by `__mlx_array__`, DLPack or `__array__`.
Array copy_of_buffer(nb::handle object, std::optional<Dtype> dtype = {});
/// Whether that takes it.
bool offers_elements(nb::handle object);
/// Whether it has `__mlx_array__`.
bool is_array_like(nb::handle object);
/// What `asarray(object, dtype, copy=copy)` gives.
Array as_an_array(nb::handle object, std::optional<Dtype> dtype, std::optional<bool> copy);
/// What `array(object, dtype)` gives.
Array to_array(nb::handle object, std::optional<Dtype> dtype = {});

}  // namespace ferrule::python
