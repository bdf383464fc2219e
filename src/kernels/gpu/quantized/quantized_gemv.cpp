#include "kernels/gpu/quantized/quantized_gemv.h"

#include <fmt/format.h>

#include <algorithm>

#include "base/sizes.h"
#include "kernels/gpu/codegen/vector_loads.h"
#include "kernels/gpu/quantized/code_blocks.h"
#include "kernels/gpu/reduce/teams.h"

namespace ferrule::detail {
namespace {

constexpr std::int64_t group_threads = 128;
constexpr std::int64_t team_rows = 4;
constexpr int most_vectors = 4;
/// It stands for the true count, so that a pair's sums do not depend on what runs beside it.
constexpr std::int64_t usual_pairs = 8;

constexpr int nibble_vectors = 2;
constexpr std::int64_t most_nibble_warps = 8;
constexpr std::int64_t nibble_rows = 16;
constexpr int most_batch_vectors = 32;

/// The weights of a row that a thread loads at once.
std::int64_t unit_size(QuantizedFormat format) { return format.has_scales() ? 32 : 8; }

bool has_batch_kernel(const QuantizedMatmulShape& shape, const DeviceInfo& device) {
  return device.backend == Backend::Cuda && device.generation >= 80 && is_half(shape.dtype) &&
         shape.format.has_scales();
}

/// Of `QuantizedBatch`.
std::int64_t block_depth(QuantizedGemvForm form) { return std::int64_t{128} * form.along; }

std::size_t batch_shared_bytes(QuantizedFormat format, QuantizedGemvForm form) {
  const std::size_t depth = block_depth(form);
  return form.stages * (code_block_bytes(format, std::size_t{32} * form.down, depth) +
                        2 * (depth + 16) * form.vectors);
}

/// Measured on an H200. Without clusters, tiles must be short to fill the device.
QuantizedGemvForm batch_form(const QuantizedMatmulShape& shape, const DeviceInfo& device) {
  const int largest_cluster = shape.k > 8192 ? 8 : 4;
  QuantizedGemvForm form{QuantizedGemvForm::Body::Batch,
                         static_cast<int>(std::clamp<std::int64_t>(power_of_two_from(shape.m), 8,
                                                                   most_batch_vectors))};
  if (device.generation != 90 && device.generation != 100) {
    if (batch_shared_bytes(shape.format, form) > 99 * kibibyte) form.along = 2;
    return form;
  }
  form = {form.body, form.vectors, 4, 2, 3};
  if (batch_shared_bytes(shape.format, form) > 110 * kibibyte) form.stages = 2;
  const std::int64_t tiles =
      ceil_div(shape.n, 32 * form.down) * (shape.has_indices ? usual_pairs : 1);
  while (form.cluster < largest_cluster &&
         2 * tiles * form.cluster < 3 * std::int64_t{device.compute_units} &&
         form.cluster * block_depth(form) < shape.k)
    form.cluster *= 2;
  return form;
}

QuantizedGemvForm choose_form(const QuantizedMatmulShape& shape, const DeviceInfo& device,
                              bool has_whole_units) {
  using enum QuantizedGemvForm::Body;
  const bool has_tensor_cores = has_whole_units && has_batch_kernel(shape, device);
  if (has_tensor_cores && shape.m <= nibble_vectors && shape.format.has_biases() &&
      shape.format.bits == 4)
    return {Nibbles, static_cast<int>(shape.m)};
  if (has_tensor_cores && (shape.m > 1 || !shape.has_indices)) return batch_form(shape, device);
  return {Teams, shape.m == 1 ? 1 : most_vectors};
}

/// As few as take a row's spans in the least number of turns.
std::int64_t nibble_warps(const QuantizedMatmulShape& shape) {
  const std::int64_t spans = ceil_div<std::int64_t>(std::max<std::int64_t>(shape.k, 1),
                                                    8 * std::min(shape.format.group_size, 64));
  return ceil_div(spans, ceil_div(spans, most_nibble_warps));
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

struct Threadgroups {
  Size3 size;
  std::int64_t in_row;  ///< How many share out the product's columns.
};

Threadgroups threadgroups_for(const QuantizedMatmulShape& shape, QuantizedGemvForm form,
                              int compute_units) {
  if (form.body == QuantizedGemvForm::Body::Nibbles)
    return {make_size(warp_threads, nibble_warps(shape)), ceil_div(shape.n, nibble_rows)};
  if (form.body == QuantizedGemvForm::Body::Batch) {
    return {make_size(warp_threads, std::int64_t{form.down} * form.along),
            ceil_div(shape.n, 32 * form.down) * form.cluster};
  }
  const std::int64_t members = team_size(shape, ceil_div(shape.m, form.vectors), compute_units);
  const std::int64_t teams = group_threads / members;
  return {make_size(members, teams), ceil_div(shape.n, team_rows * teams)};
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
  const bool has_whole_units = alignment.bytes() == 16 && shape.k % unit_size(format) == 0;
  const QuantizedGemvForm form = choose_form(shape, device, has_whole_units);
  const bool aligned =
      form.body == QuantizedGemvForm::Body::Batch ? shape.row_bytes() % 16 == 0 : has_whole_units;
  const std::int64_t vector_blocks = ceil_div(shape.m, form.vectors);
  const auto [group, column_blocks] = threadgroups_for(shape, form, device.compute_units);

  const auto narrow = [](std::int64_t size) { return static_cast<int>(size); };
  const bool loads_early = !shape.has_indices && launch.weights.is_settled;
  const shader::QuantizedGemvParameters parameters{
      shape.lefts,           shape.rights,      narrow(shape.m),
      narrow(shape.n),       narrow(shape.k),   narrow(column_blocks),
      narrow(vector_blocks), shape.has_indices, loads_early};
  const auto read_if_there = [&](const Location& location) {
    return location.buffer != nullptr ? location.read() : unused_argument(*launch.x.buffer);
  };
  const std::uint64_t key =
      variant_key(shape.dtype, static_cast<int>(format.coding) << 4 | format.bits,
                  format.group_size, static_cast<int>(form.body) << 1 | int{aligned}, form.vectors,
                  form.down << 4 | form.along, form.stages << 4 | form.cluster);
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
  dispatch_for_elements(
      encoder, table, cache, {shape.dtype, shape.pairs * shape.m, shape.n, launch.out}, fusion, key,
      define, make_size(column_blocks * vector_blocks * shape.pairs), group, args, launch.work());
}

KernelDefinition define_quantized_gemv(Dtype dtype, QuantizedFormat format, QuantizedGemvForm form,
                                       bool aligned, Results results) {
  const int vectors = form.vectors;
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
  definition.call += fmt::format(
      "(context, memory, x, codes, scales, biases, left_indices, right_indices, {}, sizes)",
      result);
  if (form.body == QuantizedGemvForm::Body::Batch) {
    definition.label = fmt::format("quantized_batch_{}", name_of(dtype));
    definition.header = "quantized_batch.h";
    definition.declarations = fmt::format(
        "using Kernel = QuantizedBatch<{}, {}, {}, {}, {}, {}, {}>;\n", code_format(dtype, format),
        aligned, vectors / 8, form.down, form.along, form.stages, form.cluster);
    definition.shared_type = "Kernel::Memory";
    definition.dynamic_shared_bytes = batch_shared_bytes(format, form);
    definition.max_threads = warp_threads * form.down * form.along;
    definition.resident_groups = definition.dynamic_shared_bytes < 74 * kibibyte ? 3 : 2;
    definition.cluster_size = form.cluster;
    definition.setup = "Kernel kernel(context, memory, {codes, scales, biases, sizes.k}, sizes)";
    definition.call =
        fmt::format("kernel.run(context, x, left_indices, right_indices, {}, sizes)", result);
  }
  if (form.body == QuantizedGemvForm::Body::Nibbles) {
    definition.shared_type = "NibbleSums";
    definition.max_threads = most_nibble_warps * warp_threads;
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
