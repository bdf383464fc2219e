// GGUF's quantised types. Each stores a row as blocks of a fixed number of elements.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include "storage/source.h"

namespace ferrule::detail::gguf {

struct BlockType {
  std::uint32_t code;
  std::string_view name;
  std::int64_t elements;
  std::size_t size_bytes;
  void (*decode)(const std::uint8_t* block, float* values);
  int affine_bits = 0;  ///< Not 0 if a block is one group of affine codes.
};

/// Null if it is not supported.
const BlockType* block_type(std::uint32_t code);
std::string block_type_names();

enum class BlockPart : std::uint8_t {
  Values,  ///< float16.
  // For affine types, as `dequantize` takes them.
  Codes,
  Scales,
  Biases,
};

/// Decodes the blocks as they are read.
std::shared_ptr<const Source> block_source(std::shared_ptr<const Source> blocks,
                                           const BlockType& type, BlockPart part);

}  // namespace ferrule::detail::gguf
