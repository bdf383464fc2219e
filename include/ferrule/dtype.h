// Element types, their C++ counterparts and their promotion.
#pragma once

#include <array>
#include <complex>
#include <cstddef>
#include <cstdint>
#include <string_view>
#include <type_traits>

#include "ferrule/half.h"

namespace ferrule {

enum class Dtype : std::uint8_t {
  Bool,
  UInt8,
  UInt16,
  UInt32,
  UInt64,
  Int8,
  Int16,
  Int32,
  Int64,
  Float16,
  BFloat16,
  Float32,
  Float64,
  Complex64,
};

enum class DtypeKind : std::uint8_t { Bool, Unsigned, Signed, Float, Complex };

struct DtypeRow {
  Dtype dtype;
  std::string_view name;
  std::size_t size_bytes;
  DtypeKind kind;
};

inline constexpr std::array dtype_table{
    DtypeRow{Dtype::Bool, "bool", 1, DtypeKind::Bool},
    DtypeRow{Dtype::UInt8, "uint8", 1, DtypeKind::Unsigned},
    DtypeRow{Dtype::UInt16, "uint16", 2, DtypeKind::Unsigned},
    DtypeRow{Dtype::UInt32, "uint32", 4, DtypeKind::Unsigned},
    DtypeRow{Dtype::UInt64, "uint64", 8, DtypeKind::Unsigned},
    DtypeRow{Dtype::Int8, "int8", 1, DtypeKind::Signed},
    DtypeRow{Dtype::Int16, "int16", 2, DtypeKind::Signed},
    DtypeRow{Dtype::Int32, "int32", 4, DtypeKind::Signed},
    DtypeRow{Dtype::Int64, "int64", 8, DtypeKind::Signed},
    DtypeRow{Dtype::Float16, "float16", 2, DtypeKind::Float},
    DtypeRow{Dtype::BFloat16, "bfloat16", 2, DtypeKind::Float},
    DtypeRow{Dtype::Float32, "float32", 4, DtypeKind::Float},
    DtypeRow{Dtype::Float64, "float64", 8, DtypeKind::Float},
    DtypeRow{Dtype::Complex64, "complex64", 8, DtypeKind::Complex},
};

constexpr const DtypeRow& row_of(Dtype dtype) {
  return dtype_table[static_cast<std::size_t>(dtype)];
}
constexpr std::string_view name_of(Dtype dtype) { return row_of(dtype).name; }
constexpr std::size_t size_of(Dtype dtype) { return row_of(dtype).size_bytes; }
constexpr DtypeKind kind_of(Dtype dtype) { return row_of(dtype).kind; }

constexpr bool is_integer(Dtype dtype) {
  return kind_of(dtype) == DtypeKind::Unsigned || kind_of(dtype) == DtypeKind::Signed;
}
constexpr bool is_floating(Dtype dtype) { return kind_of(dtype) == DtypeKind::Float; }
constexpr bool is_inexact(Dtype dtype) { return is_floating(dtype) || dtype == Dtype::Complex64; }
constexpr bool is_half(Dtype dtype) { return dtype == Dtype::Float16 || dtype == Dtype::BFloat16; }

/// The type in which two operands meet, by MLX's rules.
Dtype promote_types(Dtype a, Dtype b);

/// Calls `visit(std::type_identity<T>{})` with the C++ type of `dtype`.
template <typename Visitor>
constexpr decltype(auto) visit_dtype(Dtype dtype, Visitor&& visit) {
  switch (dtype) {
    case Dtype::Bool: return visit(std::type_identity<bool>{});
    case Dtype::UInt8: return visit(std::type_identity<std::uint8_t>{});
    case Dtype::UInt16: return visit(std::type_identity<std::uint16_t>{});
    case Dtype::UInt32: return visit(std::type_identity<std::uint32_t>{});
    case Dtype::UInt64: return visit(std::type_identity<std::uint64_t>{});
    case Dtype::Int8: return visit(std::type_identity<std::int8_t>{});
    case Dtype::Int16: return visit(std::type_identity<std::int16_t>{});
    case Dtype::Int32: return visit(std::type_identity<std::int32_t>{});
    case Dtype::Int64: return visit(std::type_identity<std::int64_t>{});
    case Dtype::Float16: return visit(std::type_identity<Float16>{});
    case Dtype::BFloat16: return visit(std::type_identity<BFloat16>{});
    case Dtype::Float32: return visit(std::type_identity<float>{});
    case Dtype::Float64: return visit(std::type_identity<double>{});
    case Dtype::Complex64: break;
  }
  return visit(std::type_identity<std::complex<float>>{});
}

/// A C++ type that some dtype stands for.
template <typename T>
concept Element =
    (std::is_arithmetic_v<T> && !std::is_same_v<T, long double>) || std::is_same_v<T, Float16> ||
    std::is_same_v<T, BFloat16> || std::is_same_v<T, std::complex<float>>;

template <Element T>
constexpr Dtype dtype_of() {
  if constexpr (std::is_same_v<T, BFloat16>) return Dtype::BFloat16;
  const DtypeKind kind = std::is_same_v<T, bool>                  ? DtypeKind::Bool
                         : std::is_same_v<T, std::complex<float>> ? DtypeKind::Complex
                         : !std::is_integral_v<T>                 ? DtypeKind::Float
                         : std::is_signed_v<T>                    ? DtypeKind::Signed
                                                                  : DtypeKind::Unsigned;
  std::size_t row = 0;
  while (dtype_table[row].kind != kind || dtype_table[row].size_bytes != sizeof(T)) ++row;
  return dtype_table[row].dtype;
}

}  // namespace ferrule
