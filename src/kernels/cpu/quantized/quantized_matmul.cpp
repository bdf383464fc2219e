// Spreading a matmul with quantized or gathered matrices over the pool.
//
// A few rows of x meet the codes as they are. For more, a task dequantizes its block of the weights
// and multiplies that as a dense matrix.
#include <algorithm>
#include <vector>

#include "kernels/cpu/elementwise/epilogue.h"
#include "kernels/cpu/gemm/matmul.h"
#include "kernels/cpu/kernels.h"
#include "kernels/cpu/quantized/quantized_rows.h"
#include "kernels/launches/quantized_matmul.h"

namespace ferrule::detail::cpu {
namespace {

constexpr std::int64_t most_direct_rows = 2 * few_rows;
constexpr std::int64_t most_run_rows = 528;
constexpr std::int64_t dense_block_rows = panel_bytes / sizeof(float);
/// The least that pays for handing a task to another thread.
constexpr std::int64_t task_weights = 64 * 1024;

/// Neighbouring rows of x that meet one matrix, and give neighbouring rows of the result.
struct Run {
  std::int64_t x_row;
  std::int64_t out_row;
  std::int64_t matrix;
  std::int64_t count;
};

/// The scratch space: the prepared rows of x, and then these for each thread. In bytes.
struct Spaces {
  explicit Spaces(const QuantizedMatmulShape& shape) {
    const bool is_quantized = shape.format.has_scales();
    const std::int64_t longest = std::min(shape.pairs * shape.m, most_run_rows);
    const bool has_blocks = longest > most_direct_rows;
    prepared = is_quantized && shape.m <= most_direct_rows
                   ? shape.lefts * shape.m * prepared_floats(shape) * 4
                   : 0;
    dequantized_at = is_quantized ? row_room_floats(shape) * 4 : 0;
    sums_at = dequantized_at +
              (is_quantized && has_blocks
                   ? dense_block_rows * shape.k * static_cast<std::int64_t>(size_of(shape.dtype))
                   : 0);
    each_thread =
        sums_at + (has_blocks && is_half(shape.dtype) ? longest * dense_block_rows * 4 : 0);
  }

  std::int64_t prepared;
  std::int64_t dequantized_at;
  std::int64_t sums_at;
  std::int64_t each_thread;
};

/// For a product that only its epilogue reads: whether `out` is a block for each thread. Otherwise
/// the product has few rows, and is all there.
bool keeps_blocks(const QuantizedMatmulShape& shape) { return shape.m > most_direct_rows; }
TileSize largest_block(const QuantizedMatmulShape& shape) {
  return {std::min(shape.pairs * shape.m, most_run_rows), std::min(shape.n, dense_block_rows)};
}

/// The arguments are the shape, out, the scratch space, x, the parts of the weights and any
/// indices.
class Runner {
 public:
  explicit Runner(const Launch& launch, const FusedJob* epilogue = nullptr, bool has_blocks = false)
      : launch_(launch),
        epilogue_(epilogue),
        has_blocks_(has_blocks),
        shape_(launch.value<QuantizedMatmulShape>(0)),
        spaces_(shape_),
        size_(static_cast<std::int64_t>(size_of(shape_.dtype))) {}

  void run() const {
    const std::vector<Run> runs = find_runs();
    const auto is_dense = [&](const Run& run) { return !is_direct(run); };
    if (spaces_.prepared > 0 && !std::all_of(runs.begin(), runs.end(), is_dense)) {
      parallel_items(shape_.lefts * shape_.m, task_weights / shape_.k,
                     [&](std::int64_t row) { prepare_row(shape_, x_at(row), prepared_at(row)); });
    }
    const bool has_dense = std::any_of(runs.begin(), runs.end(), is_dense);
    // An epilogue counts on short rows being whole.
    const std::int64_t step = has_dense || shape_.n <= dense_block_rows ? dense_block_rows : 16;
    const std::int64_t blocks = ceil_div(shape_.n, step);
    parallel_ranges(
        static_cast<std::int64_t>(runs.size()) * blocks,
        has_dense ? 1 : task_weights / (step * shape_.k), [&](std::int64_t task, std::int64_t end) {
          while (task < end) {
            const Run& run = runs[task / blocks];
            const std::int64_t block = task % blocks;
            const std::int64_t taken = is_direct(run) ? std::min(end - task, blocks - block) : 1;
            run_tile(run, {block * step, std::min((block + taken) * step, shape_.n)}, step);
            task += taken;
          }
        });
  }

 private:
  [[nodiscard]] std::byte* argument(std::size_t index) const {
    return launch_.pointer<std::byte>(index);
  }
  [[nodiscard]] const std::byte* x_at(std::int64_t row) const {
    return argument(3) + row * shape_.k * size_;
  }
  [[nodiscard]] float* prepared_at(std::int64_t row) const {
    return launch_.pointer<float>(2) + row * prepared_floats(shape_);
  }
  [[nodiscard]] bool is_direct(const Run& run) const {
    return run.count <= most_direct_rows &&
           (shape_.m <= most_direct_rows || !shape_.format.has_scales());
  }

  /// Sorted indices give long runs.
  [[nodiscard]] std::vector<Run> find_runs() const {
    std::vector<Run> runs;
    const auto index = [&](std::size_t from_end, std::int64_t pair, std::int64_t count) {
      return shape_.has_indices
                 ? std::min<std::int64_t>(
                       launch_.pointer<std::uint32_t>(launch_.args.size() - from_end)[pair],
                       count - 1)
                 : 0;
    };
    const std::int64_t piece = equal_piece(shape_.m, most_run_rows);
    for (std::int64_t pair = 0; pair < shape_.pairs; ++pair) {
      for (std::int64_t row = 0; row < shape_.m; row += piece) {
        const Run next{index(2, pair, shape_.lefts) * shape_.m + row, pair * shape_.m + row,
                       index(1, pair, shape_.rights), std::min(piece, shape_.m - row)};
        if (!runs.empty() && runs.back().matrix == next.matrix &&
            runs.back().x_row + runs.back().count == next.x_row &&
            runs.back().count + next.count <= most_run_rows) {
          runs.back().count += next.count;
        } else {
          runs.push_back(next);
        }
      }
    }
    return runs;
  }

  /// Several rows of x take the columns so many at a time.
  void run_tile(const Run& run, Range columns, std::int64_t step) const {
    const TileSize block = largest_block(shape_);
    const std::int64_t stride = has_blocks_ ? block.columns : shape_.n;
    std::byte* const out =
        argument(1) +
        size_ * (has_blocks_ ? pool_slot() * block.count() : run.out_row * stride + columns.begin);
    if (run.count == 1) step = columns.size();
    for (std::int64_t done = 0; done < columns.size(); done += step) {
      multiply(run, columns.begin + done, std::min(step, columns.size() - done), out + done * size_,
               stride);
    }
    if (epilogue_ != nullptr)
      run_epilogue(*epilogue_, {out, stride, {run.out_row, run.out_row + run.count}, columns});
  }

  /// By `count` rows of its matrix, from `first` on.
  void multiply(const Run& run, std::int64_t first, std::int64_t count, std::byte* out,
                std::int64_t out_stride) const {
    std::byte* const own = argument(2) + spaces_.prepared + pool_slot() * spaces_.each_thread;
    const std::int64_t row = run.matrix * shape_.n + first;
    const std::byte* weights = argument(4) + row * shape_.row_bytes();
    if (shape_.format.has_scales()) {
      const std::int64_t offset = row * shape_.groups() * (shape_.format.has_biases() ? size_ : 1);
      const QuantizedRows rows{weights, argument(5) + offset,
                               shape_.format.has_biases() ? argument(6) + offset : nullptr, count,
                               argument(4) + shape_.rights * shape_.n * shape_.row_bytes()};
      auto* const room = reinterpret_cast<float*>(own);
      if (is_direct(run))
        return multiply_rows(shape_, prepared_at(run.x_row), run.count, rows, out, room);
      dequantize_rows(shape_, rows, own + spaces_.dequantized_at, room);
      weights = own + spaces_.dequantized_at;
    }
    const Matmul matmul{shape_.dtype,  run.count,       count,     shape_.k,         {shape_.k, 1},
                        {1, shape_.k}, {out_stride, 1}, run.count, dense_block_rows, shape_.k};
    const MatmulBlock block{x_at(run.x_row),      weights, out, run.count, count, shape_.k,
                            own + spaces_.sums_at};
    is_direct(run) ? gemv_by_dots(matmul, block) : gemm(matmul, block);
  }

  const Launch& launch_;
  const FusedJob* epilogue_;
  bool has_blocks_;  ///< See `keeps_blocks`.
  const QuantizedMatmulShape& shape_;
  Spaces spaces_;
  std::int64_t size_;
};

std::size_t scratch_bytes(const QuantizedMatmulShape& shape) {
  const Spaces spaces(shape);
  return round_up(spaces.prepared + pool_size() * spaces.each_thread + 1, line_bytes);
}

constexpr std::size_t most_arguments = 9;

SmallVector<Arg, most_arguments> arguments_of(const QuantizedMatmulLaunch& launch,
                                              const Location& out, const Location& scratch) {
  SmallVector<Arg, most_arguments> args{Arg::value(launch.shape), out.write(), scratch.write(),
                                        launch.x.read(), launch.weights.read()};
  for (const Location* optional :
       {&launch.scales, &launch.biases, &launch.left_indices, &launch.right_indices}) {
    if (optional->buffer != nullptr) args.push_back(optional->read());
  }
  return args;
}

}  // namespace

bool CpuKernels::has_quantized_matmul(const QuantizedMatmulShape& shape) const {
  return !shape.across_groups;
}

void CpuKernels::quantized_matmul(Encoder& encoder, const QuantizedMatmulLaunch& launch) const {
  const auto run = [](const Launch& bound) { Runner(bound).run(); };
  static const auto& quantized = *new PipelinesByDtype("quantized_matmul", run);
  static const auto& plain = *new PipelinesByDtype("gather_mm", run);
  const QuantizedMatmulShape& shape = launch.shape;
  const auto args = arguments_of(launch, launch.out, encoder.scratch(scratch_bytes(shape)));
  encoder.commands().dispatch((shape.format.has_scales() ? quantized : plain)[shape.dtype], {}, {},
                              args, launch.work());
}

bool CpuKernels::has_fused_quantized_matmul(const QuantizedMatmulShape& shape,
                                            const MatmulFusion& outline) const {
  return outline.reduced == Reduced::Nothing &&
         program_of(outline.epilogue).operands.size() + most_arguments <= max_arguments &&
         (keeps_blocks(shape) ? shape.format.has_scales()
                              : shape.pairs * shape.m <= most_direct_rows);
}

void CpuKernels::fused_quantized_matmul(Encoder& encoder, const QuantizedMatmulLaunch& launch,
                                        const MatmulFusion& fusion) const {
  const QuantizedMatmulShape& shape = launch.shape;
  const TileSize tile =
      keeps_blocks(shape) ? largest_block(shape) : TileSize{shape.pairs * shape.m, shape.n};
  const bool has_blocks = !fusion.stores_product && keeps_blocks(shape);
  const std::size_t product_bytes =
      fusion.stores_product
          ? 0
          : product(has_blocks ? pool_size() : 1, tile.count(), size_of(shape.dtype));
  const EpilogueLaunch epilogue(encoder, fusion, tile, scratch_bytes(shape) + product_bytes);
  const Location out =
      fusion.stores_product ? launch.out : epilogue.scratch() + scratch_bytes(shape);
  const auto in_blocks =
      +[](const Launch& bound, const FusedJob& job) { Runner(bound, &job, true).run(); };
  const auto in_place =
      +[](const Launch& bound, const FusedJob& job) { Runner(bound, &job).run(); };
  epilogue.encode("quantized_matmul", has_blocks ? in_blocks : in_place,
                  arguments_of(launch, out, epilogue.scratch()), launch.work());
}

}  // namespace ferrule::detail::cpu
