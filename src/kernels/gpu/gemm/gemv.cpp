#include "kernels/gpu/gemm/gemv.h"

#include <fmt/format.h>

#include <algorithm>

#include "base/sizes.h"
#include "kernels/gpu/codegen/vector_loads.h"
#include "kernels/gpu/gemm/backend.h"
#include "kernels/gpu/gemm/gemm_parameters.device.h"
#include "kernels/gpu/reduce/teams.h"

namespace ferrule::detail {

namespace {

constexpr int most_vectors = 4;
constexpr std::int64_t loads_in_flight = 4;
constexpr std::int64_t fewest_threads = 128;
constexpr std::int64_t most_threads = 512;
/// Of `gemv_single`, measured on an H100.
constexpr int single_columns = 4;
constexpr int single_chunks = 2;

/// One small matmul, or many tiny ones. Not those of attention, which would change their kernel as
/// a context grows.
bool is_short(const MatmulLaunch& launch) {
  const auto steps_fit = [](std::int64_t stride) { return std::abs(stride) < 1 << 24; };
  const std::int64_t count = element_count(launch.batch);
  const std::int64_t size = launch.m * launch.n;
  return (count == 1 ? launch.k <= 64 && launch.m > 1 && size <= 1 << 14
                     : count >= 256 && launch.k <= 128 && size * launch.k <= 1024) &&
         steps_fit(launch.a.column_stride) && steps_fit(launch.b.row_stride);
}

GemvForm short_form(const MatmulLaunch& launch) {
  return launch.k <= 16 ? GemvForm::Tiny : GemvForm::Short;
}
bool is_short(GemvForm form) { return form >= GemvForm::Short; }

/// The matmul as vectors times columns. Where the right operand is the thin one, it is transposed.
struct Gemv {
  explicit Gemv(const MatmulLaunch& launch)
      : transposed(launch.n < launch.m && launch.n <= most_vectors),
        left(transposed ? launch.b : launch.a),
        right(transposed ? launch.a : launch.b),
        sizes{.vectors = transposed ? launch.n : launch.m,
              .columns = transposed ? launch.m : launch.n,
              .depth = launch.k,
              .vector_stride = transposed ? left.column_stride : left.row_stride,
              .vector_depth_stride = transposed ? left.row_stride : left.column_stride,
              .column_stride = transposed ? right.row_stride : right.column_stride,
              .column_depth_stride = transposed ? right.column_stride : right.row_stride,
              .transposed = transposed,
              .aligned = 0,
              .loads_early = 0},
        form(is_short(launch)                                       ? short_form(launch)
             : sizes.column_depth_stride == 1 || sizes.columns == 1 ? GemvForm::Along
                                                                    : GemvForm::Across),
        block(sizes.vectors == 1 || is_short(form) ? 1 : most_vectors),
        blocks(ceil_div(sizes.vectors, block) * element_count(launch.batch)),
        lanes(static_cast<std::int64_t>(16 / size_of(launch.dtype))) {}

  bool transposed;
  const MatrixOperand& left;
  const MatrixOperand& right;
  shader::GemvParameters sizes;
  GemvForm form;
  int block;            ///< Vectors that a threadgroup takes.
  std::int64_t blocks;  ///< Of those, in the whole batch.
  std::int64_t lanes;
};

struct Group {
  Size3 size;
  std::int64_t columns;
};

// A thread should have all its loads in flight at once, unless there are threads to spare.
Group group_along(const Gemv& gemv, int compute_units) {
  const std::int64_t chunks = ceil_div(gemv.sizes.depth, gemv.lanes);
  const std::int64_t columns = gemv.sizes.columns * gemv.blocks;
  std::int64_t members = power_of_two_from(
      std::max(ceil_div(chunks, loads_in_flight), std::min<std::int64_t>(chunks, 8)));
  members = std::min(members, most_threads);
  while (members > warp_threads && columns * members > 2 * threads_per_unit * compute_units) {
    members /= 2;
  }
  const std::int64_t teams = std::max<std::int64_t>(fewest_threads / members, 1);
  return {make_size(members, teams), teams};
}

// Wide groups read long runs, and narrow ones reach every compute unit. Two teams read 32 bytes.
Group group_across(const Gemv& gemv, int compute_units) {
  const std::int64_t chunks = ceil_div(gemv.sizes.columns, gemv.lanes);
  std::int64_t teams = std::min(power_of_two_from(chunks), warp_threads);
  while (teams > 2 && ceil_div(chunks, teams) * gemv.blocks < compute_units) teams /= 2;
  const std::int64_t members =
      std::clamp(power_of_two_from(ceil_div(gemv.sizes.depth, loads_in_flight)),
                 warp_threads / teams, most_threads / teams);
  return {make_size(teams, members), teams * gemv.lanes};
}

/// The rounds are of one length, so that the last does not find most threads idle.
Group group_single(const Gemv& gemv) {
  const std::int64_t shares = ceil_div(gemv.sizes.depth, gemv.lanes * single_chunks);
  const std::int64_t rounds = ceil_div(shares, most_threads);
  return {make_size(round_up(ceil_div(shares, rounds), warp_threads)), single_columns};
}

/// For a GEMV that is aligned. With fewer columns, a launch may join a chain.
bool suits_single(const Gemv& gemv) {
  const shader::GemvParameters& sizes = gemv.sizes;
  return gemv.form == GemvForm::Along && sizes.vectors == 1 && gemv.blocks == 1 &&
         sizes.columns >= 256 && sizes.depth >= warp_threads * gemv.lanes &&
         std::max({sizes.columns, sizes.depth, std::abs(sizes.column_stride)}) <= INT32_MAX / 2;
}

Group group_of(const Gemv& gemv, int compute_units) {
  if (gemv.form == GemvForm::Single) return group_single(gemv);
  // Few results are spread over as many compute units as they can be.
  if (is_short(gemv.form))
    return {make_size(gemv.sizes.columns * gemv.blocks > 1 << 14 ? fewest_threads : warp_threads),
            1};
  return gemv.form == GemvForm::Along ? group_along(gemv, compute_units)
                                      : group_across(gemv, compute_units);
}

bool is_aligned(const Gemv& gemv, const MatmulLaunch& launch) {
  const shader::GemvParameters& sizes = gemv.sizes;
  const auto element_bytes = static_cast<std::int64_t>(size_of(launch.dtype));
  Alignment alignment;
  const auto include = [&](const MatrixOperand& matrix, std::int64_t lines, std::int64_t stride) {
    alignment.include(for_vector_loads(matrix.data));
    alignment.include(lines, stride * element_bytes);
    for (std::size_t axis = 0; axis < launch.batch.size(); ++axis) {
      alignment.include(launch.batch[axis], matrix.batch_strides[axis] * element_bytes);
    }
  };
  if (gemv.form == GemvForm::Across) {
    include(gemv.right, sizes.depth, sizes.column_depth_stride);
    return alignment.bytes() == 16 && sizes.column_stride == 1 && sizes.columns % gemv.lanes == 0;
  }
  include(gemv.right, sizes.columns, sizes.column_stride);
  include(gemv.left, sizes.vectors, sizes.vector_stride);
  return alignment.bytes() == 16 && sizes.column_depth_stride == 1 &&
         sizes.vector_depth_stride == 1 && sizes.depth % gemv.lanes == 0;
}

std::int64_t distinct_matrices(const Shape& batch, const MatrixOperand& matrix) {
  std::int64_t count = 1;
  for (std::size_t axis = 0; axis < batch.size(); ++axis) {
    if (matrix.batch_strides[axis] != 0) count *= batch[axis];
  }
  return count;
}

struct GemvDispatch {
  GemvDispatch(const MatmulLaunch& launch, const Device& device)
      : gemv(launch), dtype(launch.dtype), out_dtype(launch.out_dtype()) {
    shader::GemvParameters& sizes = gemv.sizes;
    sizes.aligned = !is_short(gemv.form) && is_aligned(gemv, launch);
    if (sizes.aligned != 0 && suits_single(gemv)) {
      gemv.form = GemvForm::Single;
      sizes.loads_early = gemv.right.data.is_settled;
    }
    const auto [size, columns] = group_of(gemv, device.info().compute_units);

    SmallVector<WalkAxis<5>, 8> axes;
    axes.push_back({ceil_div(sizes.columns, columns), {0, 0, 0, columns, 0}});
    if (sizes.vectors > gemv.block) {
      axes.push_back({ceil_div(sizes.vectors, gemv.block),
                      {gemv.block * sizes.vector_stride, 0, 0, 0, gemv.block}});
    }
    std::int64_t rows = launch.m;
    for (std::size_t axis = launch.batch.size(); axis-- > 0; rows *= launch.batch[axis]) {
      axes.push_back({launch.batch[axis],
                      {gemv.left.batch_strides[axis], gemv.right.batch_strides[axis], rows, 0, 0}});
    }
    if (gemv.form == GemvForm::Single) axes.resize(1);  // The others have one point.
    capacity = gemv.form == GemvForm::Single ? 1 : walk_capacity(axes.size());
    parameters.append(sizes);
    parameters.append_walk(axes, capacity);
    grid = make_size(ceil_div(axes[0].size * gemv.blocks, is_short(gemv.form) ? size.x : 1));
    group = size;
    args = {gemv.left.data.read(), gemv.right.data.read(), parameters.arg()};
  }

  [[nodiscard]] std::uint64_t key() const {
    return variant_key(dtype, out_dtype, gemv.form, gemv.block, capacity);
  }
  [[nodiscard]] KernelDefinition define(Results results) const {
    return define_gemv(dtype, out_dtype, gemv.form, gemv.block, capacity, results);
  }

  Gemv gemv;
  Dtype dtype;
  Dtype out_dtype;
  int capacity;
  Size3 grid;
  Size3 group;
  ParameterBlock parameters;
  SmallVector<Arg, max_arguments> args;
};

}  // namespace

Work work_of(const MatmulLaunch& launch) {
  const std::uint64_t outputs = element_count(launch.batch) * launch.m * launch.n;
  const std::uint64_t inputs = launch.k * (distinct_matrices(launch.batch, launch.a) * launch.m +
                                           distinct_matrices(launch.batch, launch.b) * launch.n);
  return {inputs * size_of(launch.dtype) + outputs * size_of(launch.out_dtype()),
          2 * outputs * launch.k};
}

bool suits_gemv(const MatmulLaunch& launch, const DeviceInfo& device) {
  const int compute_units = device.compute_units;
  // So much takes no longer than a launch, whichever kernel does it.
  constexpr double small_elements = 1 << 20;
  // A GEMM splits a long depth, which here would leave most of the device idle.
  const std::int64_t most_for_a_lone_group = device.backend == Backend::Cuda ? 1 << 15 : 1 << 17;

  if (is_short(launch)) return true;
  const Gemv gemv(launch);
  const shader::GemvParameters& sizes = gemv.sizes;
  const double elements = static_cast<double>(gemv.blocks) * static_cast<double>(sizes.columns) *
                          static_cast<double>(sizes.depth);
  const bool is_cuda = device.backend == Backend::Cuda;
  // Otherwise a team has too little to load, or its loads are short runs or single elements.
  const bool streams =
      !is_cuda || (gemv.form == GemvForm::Across
                       ? sizes.vectors == 1 && sizes.depth <= 8 * sizes.columns * gemv.blocks
                       : sizes.depth >= 64 * sizes.vectors &&
                             (sizes.vectors == 1 ||
                              (sizes.vector_depth_stride == 1 && sizes.depth % gemv.lanes == 0)));
  if (elements > small_elements ? sizes.vectors > most_vectors || !streams
                                : is_cuda && sizes.vectors > 16)
    return false;
  const std::int64_t columns = group_of(gemv, compute_units).columns;
  return ceil_div(sizes.columns, columns) * gemv.blocks >= compute_units / 4 ||
         columns * sizes.depth <= most_for_a_lone_group;
}

void encode_gemv(Encoder& encoder, const PipelineTable& table, const ProgramCache& cache,
                 const MatmulLaunch& launch, const MatmulFusion& fusion) {
  GemvDispatch dispatch(launch, encoder.device());
  dispatch_for_elements(
      encoder, table, cache,
      {launch.out_dtype(), element_count(launch.batch) * launch.m, launch.n, launch.out}, fusion,
      dispatch.key(), [&](Results results) { return dispatch.define(results); }, dispatch.grid,
      dispatch.group, dispatch.args, work_of(launch));
}

KernelDefinition define_gemv(Dtype dtype, Dtype out_dtype, GemvForm form, int vectors, int axes,
                             Results results) {
  constexpr std::array bodies{"gemv_along", "gemv_across", "gemv_single", "gemv_short",
                              "gemv_short"};
  const char* body = bodies[static_cast<std::size_t>(form)];
  const std::string type = kernel_type(dtype);
  const bool is_single = form == GemvForm::Single;
  const int count = is_single                 ? single_columns
                    : form == GemvForm::Short ? 32
                    : form == GemvForm::Tiny  ? 8
                                              : vectors;
  const std::size_t totals = form == GemvForm::Across ? most_threads * 16 / size_of(dtype)
                                                      : most_threads / warp_threads * count;
  const std::string held =
      fmt::format("; WeightRound<{}, {}, {}> held; held.load_early(context, right, launch.sizes)",
                  type, single_columns, single_chunks);
  KernelDefinition definition{
      .label = fmt::format("{}_{}", body, name_of(dtype)),
      .header = is_single ? "gemv_single.h" : "gemv.h",
      .arguments = {{Arg::Kind::Read, type, "left"},
                    {Arg::Kind::Read, type, "right"},
                    {Arg::Kind::Inline, fmt::format("GemvLaunch<{}>", axes), "launch"}},
      .shared_type = is_short(form)
                         ? "NothingShared"
                         : fmt::format("TeamMemory<{} * sizeof(Wide<{}>)>", totals, type),
      .max_threads = static_cast<std::uint32_t>(is_short(form) ? fewest_threads : most_threads),
      .call = {},
      .setup = fmt::format(
          "const GemvPlace at = gemv_place(launch, {}){}",
          is_short(form) ? "flat_thread_index<int64>(context)" : "context.group_index().x",
          is_single ? held : ""),
      .prefetch = form == GemvForm::Along ? "prefetch_column(context, right, launch, at)" : ""};
  definition.call =
      fmt::format("{}<{}, {}>(context, memory, left, right, {}, launch, {})", body, type, count,
                  define_results(definition, results, out_dtype, "columns_of(launch.sizes)"),
                  is_single ? "held" : "at");
  return definition;
}

}  // namespace ferrule::detail
