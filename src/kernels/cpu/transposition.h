// Transposing a matrix that is too large for the caches.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/cpu/copy.h"

namespace ferrule::detail::cpu {

/// Copies a tile from contiguous columns to contiguous rows, as `stream_run` does. It may use all
/// of the thread's workspace.
void stream_transposed(std::byte* to, std::int64_t to_stride, const std::byte* from,
                       std::int64_t from_stride, TileSize size, std::size_t element_bytes);

/// The largest tile that suits it, in an array of so many elements.
TileSize transposed_tile(std::int64_t count, std::int64_t to_stride, std::size_t element_bytes);

}  // namespace ferrule::detail::cpu
