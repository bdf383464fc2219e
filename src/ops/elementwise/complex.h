// Functions and the order of complex numbers, which are composed from real ops.
#pragma once

#include <optional>
#include <string_view>

#include "base/map_ops.h"
#include "ferrule/function.h"

namespace ferrule::detail {

/// For an op that the back ends lack for complex64; none if it has no meaning there.
std::optional<Array> complex_map(MapOp op, const Array& z, DeviceId device);
std::optional<Array> complex_map(MapOp op, const Array& a, const Array& b, DeviceId device);
Array complex_magnitude(const Array& z, DeviceId device);

enum class NanPlace : std::uint8_t { First, Last };

/// uint64 in the order of the real and then the imaginary parts. All NaNs have one key.
Array order_keys(const Array& z, NanPlace nan, DeviceId device);
/// `sources` are the arrays that the keys came from. No derivative leads back to them.
Array from_order_keys(const Array& keys, const Arrays& sources, DeviceId device);

}  // namespace ferrule::detail
