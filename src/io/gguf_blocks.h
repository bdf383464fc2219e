// GGUF's quantized types. Each stores a row as blocks of a fixed number of elements.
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

/// Q8_1 as the `gguf` package lays it out, with floats where ggml has halves.
extern const BlockType wide_q8_1;

/// Null if it is not supported.
const BlockType* block_type(std::uint32_t code);
std::string block_type_names();

enum class BlockPart : std::uint8_t {
  Values,
  // For affine types, as `dequantize` takes them.
  Codes,
  Scales,
  Biases,
};

/// Decodes the blocks as they are read, into codes or into floats of 16 or 32 bits. Reading a
/// number that `floats` cannot hold is an IoError, which names `file` and `tensor`.
std::shared_ptr<const Source> block_source(std::shared_ptr<const Source> blocks,
                                           const BlockType& type, BlockPart part, Dtype floats,
                                           std::string file, std::string tensor);
/// Whether float16 holds that part, and for biases, the values that they give. It reads them all.
bool fits_float16(std::shared_ptr<const Source> blocks, const BlockType& type, BlockPart part);

}  // namespace ferrule::detail::gguf
