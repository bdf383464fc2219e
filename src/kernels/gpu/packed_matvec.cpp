// Launches the kernel of device/packed_matvec.h.
#include <fmt/format.h>

#include <algorithm>

#include "base/sizes.h"
#include "kernels/gpu/kernels.h"

namespace ferrule::detail {
namespace {

constexpr std::int64_t group_threads = 128;
constexpr std::int64_t team_rows = 4;
constexpr int most_vectors = 4;

}  // namespace

// With more rows it is quicker to unpack the weights for a dense product. Picked ones are never
// copied for that unless the copies would be small beside x.
bool suits_packed_matvec(const PackedProductShape& shape) {
  return shape.m <= (shape.has_indices ? 128 : 24) && std::max(shape.n, shape.k) <= INT32_MAX / 2;
}

void encode_packed_matvec(Encoder& encoder, const PipelineTable& table,
                          const PackedProductLaunch& launch) {
  const PackedProductShape& shape = launch.shape;
  const PackedFormat format = shape.format;
  Alignment alignment;
  alignment.include(launch.x);
  alignment.include(launch.weights);
  const bool aligned = alignment.bytes() == 16 && shape.k % 8 == 0;
  const int vectors = shape.m == 1 ? 1 : most_vectors;
  const std::int64_t vector_blocks = ceil_div(shape.m, vectors);

  // A member takes one unit, unless there are teams enough to fill the device without that.
  const std::int64_t units = ceil_div(shape.k, format.has_scales() ? 32 : 8);
  const std::int64_t teams = ceil_div(shape.n, team_rows) * vector_blocks * shape.pairs;
  std::int64_t members = std::min(power_of_two_from(units), group_threads);
  while (members > warp_threads &&
         teams * members > 2 * threads_per_unit * encoder.device().info().compute_units)
    members /= 2;
  const std::int64_t column_blocks = ceil_div(shape.n, team_rows * group_threads / members);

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
      make_size(column_blocks * vector_blocks * shape.pairs),
      make_size(members, group_threads / members),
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
  return {.label = fmt::format("{}_{}", format.has_scales() ? "quantized_matvec" : "gather_matvec",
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
          .call = fmt::format("packed_matvec<{}, {}, {}, {}>(context, memory, x, codes, scales, "
                              "biases, left_indices, right_indices, out, sizes)",
                              type, unit, vectors, aligned)};
}

}  // namespace ferrule::detail
