// The part of cuBLASLt that ferrule uses, declared here so that the build needs no CUDA.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>

#include "runtime/cuda/driver_api.h"

namespace ferrule::detail::cuda {

/// Get it from `Loaded<BlasApi>`. Each function returns 0 on success.
struct BlasApi {
  using Handle = struct OpaqueHandle*;
  using Product = struct OpaqueProduct*;
  using Layout = struct OpaqueLayout*;
  using Preference = struct OpaquePreference*;
  using Algorithm = std::array<std::uint64_t, 8>;

  enum class DataType : int { Float32 = 0, Float64 = 1, Float16 = 2, BFloat16 = 14 };
  enum class ComputeType : int { Float32 = 68, Float64 = 70 };
  enum class ProductAttribute : int { TransposeA = 3, TransposeB = 4, Epilogue = 7, Bias = 8 };
  enum class LayoutAttribute : int { BatchCount = 5, BatchStride = 6 };
  enum class PreferenceAttribute : int {
    WorkspaceBytes = 1,
    ReductionSchemes = 3,
    AlignmentA = 5,
    AlignmentB = 6,
    AlignmentC = 7,
    AlignmentD = 8,
  };
  static constexpr std::uint32_t bias_epilogue = 4;
  static constexpr int allocation_failed = 3;
  static constexpr int not_supported = 15;
  static constexpr std::uint32_t reduce_in_compute_type = 2;
  static constexpr std::uint32_t reduce_in_any_way = 7;

  struct Heuristic {
    Algorithm algorithm;
    std::size_t workspace_bytes;
    int status;
    float waves;
    std::array<int, 4> reserved;
  };

  BlasApi();

  std::size_t version = 0;  ///< 130100 for 13.1.0.
  std::string path;

  const char* (*status_name)(int);
  int (*create)(Handle*);
  int (*destroy)(Handle);
  int (*product_create)(Product*, ComputeType, DataType);
  int (*product_destroy)(Product);
  int (*product_set)(Product, ProductAttribute, const void*, std::size_t);
  int (*layout_create)(Layout*, DataType, std::uint64_t, std::uint64_t, std::int64_t);
  int (*layout_destroy)(Layout);
  int (*layout_set)(Layout, LayoutAttribute, const void*, std::size_t);
  int (*preference_create)(Preference*);
  int (*preference_destroy)(Preference);
  int (*preference_set)(Preference, PreferenceAttribute, const void*, std::size_t);
  int (*heuristic)(Handle, Product, Layout a, Layout b, Layout c, Layout d, Preference, int wanted,
                   Heuristic* results, int* found);
  int (*matmul)(Handle, Product, const void* alpha, const void* a, Layout, const void* b, Layout,
                const void* beta, const void* c, Layout, void* d, Layout, const Algorithm*,
                void* workspace, std::size_t workspace_bytes, Stream);
};

}  // namespace ferrule::detail::cuda
