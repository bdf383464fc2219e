#include "kernels/gpu/quantized/quantized_gemv.h"

#include <fmt/format.h>

#include <algorithm>

#include "base/sizes.h"
#include "kernels/gpu/codegen/vector_loads.h"
#include "kernels/gpu/reduce/teams.h"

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

/// The weights of a row that a thread loads at once.
std::int64_t unit_size(QuantizedFormat format) { return format.has_scales() ? 32 : 8; }

bool has_batch_kernel(const QuantizedMatmulShape& shape, const DeviceInfo& device) {
  return device.backend == Backend::Cuda && device.generation >= 80 && is_half(shape.dtype) &&
         shape.format.has_scales();
}

QuantizedGemvForm choose_form(const QuantizedMatmulShape& shape, bool has_tensor_cores) {
  using enum QuantizedGemvForm::Body;
  const auto m = static_cast<int>(shape.m);
  if (has_tensor_cores && m <= nibble_vectors && shape.format.has_biases() &&
      shape.format.bits == 4)
    return {Nibbles, m};
  if (m == 1 || !has_tensor_cores) return {Teams, m == 1 ? 1 : most_vectors};
  return {Batch, static_cast<int>(std::clamp<std::int64_t>(power_of_two_from(m), 8, 32))};
}

/// As few as take a row's spans in the least number of turns.
std::int64_t nibble_warps(const QuantizedMatmulShape& shape) {
  const std::int64_t spans = ceil_div<std::int64_t>(std::max<std::int64_t>(shape.k, 1),
                                                    8 * std::min(shape.format.group_size, 64));
  return ceil_div(spans, ceil_div(spans, batch_warps));
}

/// A member takes one unit, unless there are teams enough to fill the device without that.
std::int64_t team_size(const QuantizedMatmulShape& shape, std::int64_t vector_blocks,
                       int compute_units) {
  const std::int64_t units = ceil_div(shape.k, unit_size(shape.format));
  const std::int64_t teams =
      ceil_div(shape.n, team_rows) * vector_blocks * (shape.has_indices ? usual_pairs : 1);
  std::int64_t members = std::min(power_of_two_from(units), group_threads);
  while (members > warp_threads && teams * members > threads_per_unit / 2 * compute_units)
    members /= 2;
  return members;
}

}  // namespace

// With more rows it is quicker to dequantize the weights for a GEMM. Gathered ones are copied
// for that only if the copies are small beside x.
bool suits_quantized_gemv(const QuantizedMatmulShape& shape, const DeviceInfo& device) {
  return !shape.across_groups &&
         shape.m <= (shape.has_indices                 ? 128
                     : has_batch_kernel(shape, device) ? 64
                                                       : 16) &&
         std::max(shape.n, shape.k) <= INT32_MAX / 2;
}

void encode_quantized_gemv(Encoder& encoder, const PipelineTable& table, const ProgramCache& cache,
                           const QuantizedMatmulLaunch& launch, const MatmulFusion& fusion) {
  const QuantizedMatmulShape& shape = launch.shape;
  const QuantizedFormat format = shape.format;
  const DeviceInfo& device = encoder.device().info();
  Alignment alignment;
  alignment.include(launch.x);
  alignment.include(for_vector_loads(launch.weights));
  const bool aligned = alignment.bytes() == 16 && shape.k % unit_size(format) == 0;
  const QuantizedGemvForm form = choose_form(shape, aligned && has_batch_kernel(shape, device));
  const bool is_batch = form.body != QuantizedGemvForm::Body::Teams;
  const std::int64_t vector_blocks = ceil_div(shape.m, form.vectors);
  const std::int64_t members =
      is_batch ? warp_threads : team_size(shape, vector_blocks, device.compute_units);
  const std::int64_t teams = form.body == QuantizedGemvForm::Body::Nibbles ? nibble_warps(shape)
                             : is_batch                                    ? batch_warps
                                        : group_threads / members;
  const std::int64_t column_blocks = ceil_div(shape.n, is_batch ? batch_rows : team_rows * teams);

  const auto narrow = [](std::int64_t size) { return static_cast<int>(size); };
  const bool loads_early = !shape.has_indices && launch.weights.is_settled;
  const shader::QuantizedGemvParameters parameters{
      shape.lefts,           shape.rights,      narrow(shape.m),
      narrow(shape.n),       narrow(shape.k),   narrow(column_blocks),
      narrow(vector_blocks), shape.has_indices, loads_early};
  const auto read_if_there = [&](const Location& location) {
    return location.buffer != nullptr ? location.read() : unused_argument(*launch.x.buffer);
  };
  const std::uint64_t key = variant_key(shape.dtype, format.coding, format.bits, format.group_size,
                                        form.body, form.vectors, aligned);
  const auto define = [&](Results results) {
    return define_quantized_gemv(shape.dtype, format, form, aligned, results);
  };
  SmallVector<Arg, max_arguments> args{launch.x.read(),
                                       launch.weights.read(),
                                       read_if_there(launch.scales),
                                       read_if_there(launch.biases),
                                       read_if_there(launch.left_indices),
                                       read_if_there(launch.right_indices),
                                       Arg::value(parameters)};
  dispatch_for_elements(encoder, table, cache,
                        {shape.dtype, shape.pairs * shape.m, shape.n, launch.out}, fusion, key,
                        define, make_size(column_blocks * vector_blocks * shape.pairs),
                        make_size(members, teams), args, launch.work());
}

KernelDefinition define_quantized_gemv(Dtype dtype, QuantizedFormat format, QuantizedGemvForm form,
                                       bool aligned, Results results) {
  const auto [body, vectors] = form;
  const std::string type = kernel_type(dtype);
  const std::string unit = format.has_scales() ? fmt::format("QuantizedUnit<{}, {}, {}, {}, {}>",
                                                             type, format.has_biases(), format.bits,
                                                             format.group_size, aligned)
                                               : fmt::format("PlainUnit<{}, {}>", type, aligned);
  KernelDefinition definition{
      .label = fmt::format("{}_{}", format.has_scales() ? "quantized_gemv" : "gather_gemv",
                           name_of(dtype)),
      .header = "quantized_gemv.h",
      .arguments = {{Arg::Kind::Read, type, "x"},
                    {Arg::Kind::Read, "uint32", "codes"},
                    {Arg::Kind::Read, "uint8", "scales"},
                    {Arg::Kind::Read, "uint8", "biases"},
                    {Arg::Kind::Read, "uint32", "left_indices"},
                    {Arg::Kind::Read, "uint32", "right_indices"},
                    {Arg::Kind::Inline, "QuantizedGemvParameters", "sizes"}},
      .shared_type = fmt::format(
          "TeamMemory<{}>", group_threads / warp_threads * team_rows * vectors * sizeof(float)),
      .max_threads = group_threads,
      .call = fmt::format("quantized_gemv<{}, {}, {}, {}>", type, unit, vectors, aligned)};
  const std::string result = define_results(definition, results, dtype, "sizes.n");
  if (body != QuantizedGemvForm::Body::Teams) {
    definition.label = fmt::format("quantized_batch_{}", name_of(dtype));
    definition.header = "quantized_batch.h";
    definition.shared_type = fmt::format("QuantizedBatchSums<{}>", ceil_div(vectors, 8));
    definition.max_threads = batch_warps * warp_threads;
    definition.call = fmt::format("quantized_batch<{}, {}, {}>", type, unit, vectors / 8);
  }
  definition.call += fmt::format(
      "(context, memory, x, codes, scales, biases, left_indices, right_indices, {}, sizes)",
      result);
  if (body == QuantizedGemvForm::Body::Nibbles) {
    definition.label = fmt::format("quantized_nibbles_{}", name_of(dtype));
    definition.header = "quantized_nibbles.h";
    definition.resident_groups = vectors == 1 ? 3 : 2;
    definition.setup = fmt::format("NibbleRows<{}, {}> rows(context, codes, scales, biases, sizes)",
                                   type, format.group_size);
    definition.call = fmt::format(
        "quantized_nibbles<{}>(context, memory, x, rows, left_indices, right_indices, {}, sizes)",
        vectors, result);
  }
  return definition;
}

}  // namespace ferrule::detail
