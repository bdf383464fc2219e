// What reading and writing safetensors share.
//
// A file is the length of its header as 8 little-endian bytes, the header, and the data. The header
// is a JSON object that gives each tensor's dtype, shape and range of bytes within the data.
#pragma once

#include <array>
#include <cstddef>
#include <string_view>

#include "ferrule/dtype.h"

namespace ferrule::detail::safetensors {

inline constexpr std::size_t length_bytes = 8;
inline constexpr std::string_view metadata_key = "__metadata__";

/// In the order of `dtype_table`.
inline constexpr std::array<std::string_view, dtype_table.size()> dtype_codes{
    "BOOL", "U8",  "U16", "U32",  "U64", "I8",  "I16",
    "I32",  "I64", "F16", "BF16", "F32", "F64", "C64"};
static_assert(!dtype_codes.back().empty(), "every dtype needs a code");

}  // namespace ferrule::detail::safetensors
