// Launches the kernels of packed_matvec.h, packed_batch.h and packed_nibbles.h.
#include <fmt/format.h>

#include <algorithm>

#include "base/sizes.h"
#include "kernels/gpu/kernels.h"

namespace ferrule::detail {
namespace {

constexpr std::int64_t group_threads = 128;
constexpr std::int64_t team_rows = 4;
constexpr int most_vectors = 4;
/// It stands for the true count, so that a pair's sums do not depend on what runs beside it.
constexpr std::int64_t usual_pairs = 8;

constexpr int nibble_vectors = 2;
constexpr std::int64_t batch_warps = 8;
constexpr std::int64_t batch_rows = 16;

bool has_batch_kernel(const PackedProductShape& shape, const DeviceInfo& device) {
  return device.backend == Backend::Cuda && device.generation >= 80 && is_half(shape.dtype) &&
         shape.format.has_scales();
}

/// How many a threadgroup takes, which also says by which kernel.
int vectors_for(const PackedProductShape& shape, bool has_tensor_cores) {
  if (has_tensor_cores && shape.m <= nibble_vectors && shape.format.has_biases() &&
      shape.format.bits == 4)
    return nibble_vectors;
  if (shape.m == 1) return 1;
  return has_tensor_cores
             ? static_cast<int>(std::clamp<std::int64_t>(power_of_two_from(shape.m), 8, 32))
             : most_vectors;
}

bool is_for_tensor_cores(int vectors) { return vectors != 1 && vectors != most_vectors; }

/// A member takes one unit, unless there are teams enough to fill the device without that.
std::int64_t team_size(const PackedProductShape& shape, std::int64_t vector_blocks,
                       int compute_units) {
  const std::int64_t units = ceil_div(shape.k, shape.format.has_scales() ? 32 : 8);
  const std::int64_t teams =
      ceil_div(shape.n, team_rows) * vector_blocks * (shape.has_indices ? usual_pairs : 1);
  std::int64_t members = std::min(power_of_two_from(units), group_threads);
  while (members > warp_threads && teams * members > threads_per_unit / 2 * compute_units)
    members /= 2;
  return members;
}

}  // namespace

// With more rows it is quicker to unpack the weights for a dense product. Picked ones are copied
// for that only if the copies are small beside x.
bool suits_packed_matvec(const PackedProductShape& shape, const DeviceInfo& device) {
  return shape.m <= (shape.has_indices                 ? 128
                     : has_batch_kernel(shape, device) ? 64
                                                       : 16) &&
         std::max(shape.n, shape.k) <= INT32_MAX / 2;
}

void encode_packed_matvec(Encoder& encoder, const PipelineTable& table,
                          const PackedProductLaunch& launch) {
  const PackedProductShape& shape = launch.shape;
  const PackedFormat format = shape.format;
  const DeviceInfo& device = encoder.device().info();
  Alignment alignment;
  alignment.include(launch.x);
  alignment.include(launch.weights);
  const bool aligned = alignment.bytes() == 16 && shape.k % 8 == 0;
  const int vectors = vectors_for(shape, aligned && has_batch_kernel(shape, device));
  const bool is_batch = is_for_tensor_cores(vectors);
  const std::int64_t vector_blocks = ceil_div(shape.m, vectors);
  const std::int64_t members =
      is_batch ? warp_threads : team_size(shape, vector_blocks, device.compute_units);
  const std::int64_t teams = is_batch ? batch_warps : group_threads / members;
  const std::int64_t column_blocks = ceil_div(shape.n, is_batch ? batch_rows : team_rows * teams);

  const auto narrow = [](std::int64_t size) { return static_cast<int>(size); };
  const shader::PackedMatvecParameters parameters{
      shape.lefts,     shape.rights,          narrow(shape.m),       narrow(shape.n),
      narrow(shape.k), narrow(column_blocks), narrow(vector_blocks), shape.has_indices};
  const auto read_if_there = [&](const Location& location) {
    return location.buffer != nullptr ? location.read() : unused_argument(*launch.out.buffer);
  };
  encoder.commands().dispatch(
      table.get(
          encoder.device(),
          variant_key(shape.dtype, format.coding, format.bits, format.group_size, vectors, aligned),
          [&] { return define_packed_matvec(shape.dtype, format, vectors, aligned); }),
      make_size(column_blocks * vector_blocks * shape.pairs), make_size(members, teams),
      {launch.x.read(), launch.weights.read(), read_if_there(launch.scales),
       read_if_there(launch.biases), read_if_there(launch.left_indices),
       read_if_there(launch.right_indices), launch.out.write(), Arg::value(parameters)},
      launch.work());
}

KernelDefinition define_packed_matvec(Dtype dtype, PackedFormat format, int vectors, bool aligned) {
  const std::string type = kernel_type(dtype);
  const std::string unit =
      format.has_scales() ? fmt::format("CodedUnit<{}, {}, {}, {}, {}>", type, format.has_biases(),
                                        format.bits, format.group_size, aligned)
                          : fmt::format("PlainUnit<{}, {}>", type, aligned);
  KernelDefinition definition{
      .label = fmt::format("{}_{}", format.has_scales() ? "quantized_matvec" : "gather_matvec",
                           name_of(dtype)),
      .header = "packed_matvec.h",
      .arguments = {{Arg::Kind::Read, type, "x"},
                    {Arg::Kind::Read, "uint32", "codes"},
                    {Arg::Kind::Read, "uint8", "scales"},
                    {Arg::Kind::Read, "uint8", "biases"},
                    {Arg::Kind::Read, "uint32", "left_indices"},
                    {Arg::Kind::Read, "uint32", "right_indices"},
                    {Arg::Kind::Write, type, "out"},
                    {Arg::Kind::Inline, "PackedMatvecParameters", "sizes"}},
      .shared_type = fmt::format(
          "TeamMemory<{}>", group_threads / warp_threads * team_rows * vectors * sizeof(float)),
      .max_threads = group_threads,
      .call = fmt::format("packed_matvec<{}, {}, {}, {}>", type, unit, vectors, aligned)};
  if (is_for_tensor_cores(vectors)) {
    definition.label = fmt::format("quantized_batch_{}", name_of(dtype));
    definition.header = "packed_batch.h";
    definition.shared_type = fmt::format("PackedBatchSums<{}>", ceil_div(vectors, 8));
    definition.max_threads = batch_warps * warp_threads;
    definition.call = fmt::format("packed_batch<{}, {}, {}>", type, unit, vectors / 8);
  }
  if (vectors == nibble_vectors) {
    definition.label = fmt::format("quantized_nibbles_{}", name_of(dtype));
    definition.header = "packed_nibbles.h";
    definition.call = fmt::format("packed_nibbles<{}, {}>", type, format.group_size);
  }
  definition.call +=
      "(context, memory, x, codes, scales, biases, left_indices, right_indices, out, sizes)";
  return definition;
}

}  // namespace ferrule::detail
