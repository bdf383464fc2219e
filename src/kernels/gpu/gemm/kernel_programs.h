// The programs' side of one launch of a matmul's kernel: their code, their arguments, and the
// kernel that finishes what a tile cannot. See Note [Partial epilogues].
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "base/recent_cache.h"
#include "kernels/gpu/codegen/pipeline_table.h"
#include "kernels/gpu/gemm/matrix_source.h"

namespace ferrule::detail {

const Program& program_of(const MatrixProgram& program);
/// Whether a kernel's arguments have room for the programs.
bool fits_in_a_kernel(const MatmulFusion& fusion);

/// The matrices of the batch lie one under another.
struct ProductLayout {
  Dtype dtype;
  std::int64_t rows;
  std::int64_t columns;
  Location out;
  std::int64_t out_lead = columns;  ///< From a row to the next.
};

/// How a kernel cuts up the product.
struct Partition {
  ChunkWidth epilogue_lanes;  ///< With 1 it may have no reductions.
  std::array<int, 2> prologue_lanes = {1, 1};
  std::int64_t splits = 1;  ///< Of the depth. With more than 1 the epilogue may have no reductions.
  std::int64_t column_tiles = 1;
  std::int64_t warps_in_column = 1;  ///< How many run the epilogue on each column.
  std::size_t held_bytes = 0;        ///< Of scratch space, for the caller.
};

struct PreparedPrograms;
/// By a hash of the programs. It serves one device.
using ProgramCache = RecentCache<std::uint64_t, std::shared_ptr<const PreparedPrograms>>;

class KernelPrograms {
 public:
  /// It takes the encoder's scratch space.
  KernelPrograms(Encoder& encoder, const ProgramCache& cache, const ProductLayout& product,
                 const MatmulFusion& fusion, const Partition& partition);

  /// The dtype in which the kernel hands over the product, whose splits lie one under another.
  static Dtype handed_dtype(Dtype product, std::int64_t splits) {
    return splits > 1 && is_half(product) ? Dtype::Float32 : product;
  }
  /// For a kernel's call: the members of a TileEpilogue or a ProgramResult, and a prologue's
  /// source.
  static constexpr std::string_view epilogue_members = "epilogue_buffers, &epilogue_parameters";
  static std::string prologue_source(int side);

  [[nodiscard]] Location held() const { return held_; }
  /// For `unused_argument`.
  [[nodiscard]] const Buffer& any_buffer() const;

  [[nodiscard]] KernelDefinition with_programs(KernelDefinition definition) const;
  /// Records the kernel, and what finishes its work. `define` and `args` leave out the programs,
  /// and `key` need not tell them apart.
  template <typename Define>
  void dispatch(std::uint64_t key, const Define& define, Size3 grid, Size3 group,
                const SmallVector<Arg, max_arguments>& args, Work work) const {
    const auto define_all = [&] { return with_programs(define()); };
    record(table().get(encoder_, full_key(key), define_all), grid, group, args, work);
    if (!has_finish()) table().offer_to_batch(encoder_, full_key(key), define_all);
  }
  /// The same in two steps, for a caller that wraps the pipeline.
  template <typename Define>
  const Pipeline& pipeline(std::uint64_t key, const Define& define) const {
    return table().get(encoder_, full_key(key), [&] { return with_programs(define()); });
  }
  void record(const Pipeline& pipeline, Size3 grid, Size3 group,
              SmallVector<Arg, max_arguments> args, Work work) const;

 private:
  [[nodiscard]] const PipelineTable& table() const;
  [[nodiscard]] bool has_finish() const;
  [[nodiscard]] std::uint64_t full_key(std::uint64_t key) const;
  Location take_scratch(std::size_t partial_bytes);
  BoundProgram bind_split_depth(const Shape& shape, std::int64_t splits);
  BoundProgram bind_partials(const Shape& shape, const Partition& partition);

  Encoder& encoder_;
  const ProductLayout product_;
  const MatmulFusion& fusion_;
  const std::size_t held_bytes_;
  Location held_;
  std::shared_ptr<const PreparedPrograms> prepared_;
  std::optional<MatrixCode> epilogue_;
  std::array<std::optional<MatrixCode>, 2> prologues_;
  BoundProgram finish_;
};

/// What a kernel that makes single elements of a product does with them.
enum class Results : std::uint8_t { Stored, ToEpilogue };
/// Adds what it needs for that after its other arguments, and gives the object that it puts them
/// in.
std::string define_results(KernelDefinition& definition, Results results, Dtype dtype,
                           std::string_view columns);

/// Records such a kernel. `define` takes its Results, and `args` leave those out. Without an
/// epilogue it is kept in `table`.
template <typename Define>
void dispatch_for_elements(Encoder& encoder, const PipelineTable& table, const ProgramCache& cache,
                           const ProductLayout& product, const MatmulFusion& fusion,
                           std::uint64_t key, const Define& define, Size3 grid, Size3 group,
                           SmallVector<Arg, max_arguments>& args, Work work) {
  if (fusion.epilogue) {
    const auto with_epilogue = [&] { return define(Results::ToEpilogue); };
    return KernelPrograms(encoder, cache, product, fusion, {})
        .dispatch(key, with_epilogue, grid, group, args, work);
  }
  const auto alone = [&] { return define(Results::Stored); };
  args.push_back(product.out.write());
  encoder.commands().dispatch(table.get(encoder, key, alone), grid, group, args, work);
  table.offer_to_batch(encoder, key, alone);
}

}  // namespace ferrule::detail
