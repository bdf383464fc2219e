// What reading and writing GGUF share.
//
// A file is a magic string, a version, the two counts, typed metadata, a list of tensors, and from
// the next multiple of the alignment their data. Sizes are listed from the last axis to the first.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "ferrule/dtype.h"

namespace ferrule::detail::gguf {

inline constexpr std::string_view magic = "GGUF";
inline constexpr std::uint32_t latest_version = 3;
inline constexpr std::string_view alignment_key = "general.alignment";
inline constexpr std::size_t default_alignment = 32;

struct TypeCode {
  std::uint32_t code;
  Dtype dtype;
};

inline constexpr std::uint32_t text_code = 8;
inline constexpr std::uint32_t list_code = 9;
inline constexpr std::array<TypeCode, 11> number_codes{{{0, Dtype::UInt8},
                                                        {1, Dtype::Int8},
                                                        {2, Dtype::UInt16},
                                                        {3, Dtype::Int16},
                                                        {4, Dtype::UInt32},
                                                        {5, Dtype::Int32},
                                                        {6, Dtype::Float32},
                                                        {7, Dtype::Bool},
                                                        {10, Dtype::UInt64},
                                                        {11, Dtype::Int64},
                                                        {12, Dtype::Float64}}};
inline constexpr std::array<TypeCode, 8> tensor_codes{{{0, Dtype::Float32},
                                                       {1, Dtype::Float16},
                                                       {24, Dtype::Int8},
                                                       {25, Dtype::Int16},
                                                       {26, Dtype::Int32},
                                                       {27, Dtype::Int64},
                                                       {28, Dtype::Float64},
                                                       {30, Dtype::BFloat16}}};

/// The first row with that member, or null.
template <typename Row, std::size_t Count, typename Key>
const Row* find_row(const std::array<Row, Count>& table, Key Row::*member, Key key) {
  for (const Row& row : table) {
    if (row.*member == key) return &row;
  }
  return nullptr;
}

}  // namespace ferrule::detail::gguf
