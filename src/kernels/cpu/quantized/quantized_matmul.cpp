// Spreading a matmul with quantized or gathered matrices over the pool.
//
// Rows of x are grouped into runs that meet one matrix, and a task is a run and a block of columns.
// Where rows must first be rounded or gathered, that is done for a *band* of runs at a time, which
// bounds the memory that it takes.
#include <algorithm>
#include <cstring>
#include <span>

#include "kernels/cpu/elementwise/epilogue.h"
#include "kernels/cpu/kernels.h"
#include "kernels/cpu/quantized/dense_block.h"
#include "kernels/cpu/quantized/integer_matmul.h"
#include "kernels/cpu/quantized/quantized_rows.h"
#include "kernels/cpu/quantized/runs.h"
#include "kernels/launches/quantized_matmul.h"

namespace ferrule::detail::cpu {
namespace {

constexpr std::int64_t most_run_rows = most_rounded_rows;
/// In multiply-adds: the least that pays for handing a task to another thread, and as many as make
/// the slow start of its reads unimportant.
constexpr std::int64_t least_task = 48 * 1024;
constexpr std::int64_t long_task = 1024 * 1024;
constexpr std::int64_t task_elements = 8 * 1024;

enum class Method : std::uint8_t {
  Integers,  ///< See Note [Rounded rows].
  Floats,    ///< A few rows meet the codes as they are.
  Dense,     ///< See dense_block.h.
};

Method exact_method(const QuantizedMatmulShape& shape, std::int64_t rows) {
  const bool is_direct =
      shape.format.has_scales() && !shape.across_groups && rows <= most_direct_rows;
  return is_direct ? Method::Floats : Method::Dense;
}

/// The scratch space: a band, and then the rest for each thread. In bytes.
struct Spaces {
  explicit Spaces(const QuantizedMatmulShape& shape)
      : integer_rows(shape.across_groups ? 0 : rows_for_integers(shape)) {
    const auto size = static_cast<std::int64_t>(size_of(shape.dtype));
    const std::int64_t rows = shape.pairs * shape.m;
    const std::int64_t longest = std::min(rows, most_run_rows);
    // A band has a few tasks for each thread.
    band_rows = std::min(rows, most_run_rows * ceil_div(8 * pool_size() * block_columns, shape.n));
    if (shape.has_indices) band_row = round_up(shape.k * size, line_bytes);
    if (integer_rows >= (shape.has_indices ? 1 : equal_piece(rows, most_run_rows)))
      band_row = RoundedLayout(shape).row_bytes();
    band = (band_rows + (band_rows > 1 ? rounded_strip : 0)) * band_row;

    const std::int64_t prepared =
        std::min<std::int64_t>(longest, most_prepared_rows) * prepared_floats(shape);
    const bool takes_floats = exact_method(shape, 1) == Method::Floats;
    tile_at = std::max(dense_room_bytes(shape, longest),
                       takes_floats ? 4 * (row_room_floats(shape) + prepared) : 0);
    each_thread = tile_at + (shape.has_indices ? longest * block_columns * size : 0);
  }

  std::int64_t integer_rows;
  std::int64_t band_rows;
  std::int64_t band_row = 0;
  std::int64_t band;
  std::int64_t tile_at;  ///< After a method's room: results on their way to rows that lie apart.
  std::int64_t each_thread;
};

/// For a product that only its epilogue reads: whether `out` is a block for each thread. Otherwise
/// the product has few rows, and is all there.
bool keeps_blocks(const QuantizedMatmulShape& shape) { return shape.m > most_direct_rows; }
TileSize largest_block(const QuantizedMatmulShape& shape) {
  return {std::min(shape.pairs * shape.m, most_run_rows), std::min(shape.n, block_columns)};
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
        size_(static_cast<std::int64_t>(size_of(shape_.dtype))),
        order_(shape_, indices(2), indices(1)) {}

  void run() {
    const auto runs = order_.runs(most_run_rows);
    for (const Run *first = runs.begin(), *end = first; first != runs.end(); first = end) {
      band_first_ = first->first;
      while (end != runs.end() && end->first + end->count <= band_first_ + spaces_.band_rows) ++end;
      prepare_band({first, end});
      multiply_band({first, end});
    }
  }

 private:
  /// What is known of each row of the band.
  struct Row {
    Method method;  ///< Of its run.
    bool is_rounded = false;
  };

  [[nodiscard]] std::byte* argument(std::size_t index) const {
    return launch_.pointer<std::byte>(index);
  }
  [[nodiscard]] const std::uint32_t* indices(std::size_t from_end) const {
    return shape_.has_indices ? launch_.pointer<std::uint32_t>(launch_.args.size() - from_end)
                              : nullptr;
  }
  [[nodiscard]] const std::byte* x_at(std::int64_t place) const {
    return argument(3) + order_.x_row(place) * shape_.k * size_;
  }
  [[nodiscard]] std::byte* band_at(std::int64_t place) const {
    return argument(2) + (place - band_first_) * spaces_.band_row;
  }
  [[nodiscard]] std::byte* own_space() const {
    return argument(2) + spaces_.band + pool_slot() * spaces_.each_thread;
  }
  [[nodiscard]] const Row& row_at(std::int64_t place) const { return rows_[place - band_first_]; }

  void prepare_band(std::span<const Run> runs) {
    rows_.clear();
    for (const Run& run : runs) {
      const bool rounds = run.count <= spaces_.integer_rows && spaces_.band_row > 0;
      rows_.resize(rows_.size() + run.count,
                   {rounds ? Method::Integers : exact_method(shape_, run.count)});
    }
    const auto for_each_row = [&](const auto& body) {
      parallel_items(std::ssize(rows_), task_elements / shape_.k,
                     [&](std::int64_t i) { body(rows_[i], band_first_ + i); });
    };
    const auto rounds = [](const Row& row) { return row.method == Method::Integers; };
    if (std::any_of(rows_.begin(), rows_.end(), rounds)) {
      for_each_row([&](Row& row, std::int64_t place) {
        row.is_rounded = rounds(row) && round_row(shape_, x_at(place), band_at(place));
      });
    }
    bool gathers = false;
    for (const Run& run : runs) {
      // A few rows that stay floats are multiplied again. More are not worth that.
      const std::span own(&rows_[run.first - band_first_], run.count);
      const auto left = std::count_if(own.begin(), own.end(), [](Row r) { return !r.is_rounded; });
      if (left * 8 > run.count)
        std::fill(own.begin(), own.end(), Row{exact_method(shape_, run.count)});
      gathers |= own[0].method == Method::Dense && !run.has_dense_x;
    }
    if (!gathers) return;
    for_each_row([&](const Row& row, std::int64_t place) {
      if (row.method == Method::Dense) std::memcpy(band_at(place), x_at(place), shape_.k * size_);
    });
  }

  void multiply_band(std::span<const Run> runs) const {
    // An epilogue counts on short rows being whole.
    const bool are_single = runs.size() == rows_.size() && !shape_.across_groups && !has_blocks_;
    const std::int64_t step = are_single && shape_.n > block_columns ? 16 : block_columns;
    const std::int64_t blocks = ceil_div(shape_.n, step);
    const std::int64_t block_work = step * shape_.k * std::ssize(rows_) / std::ssize(runs);
    const std::int64_t work = std::ssize(runs) * blocks * block_work;
    const std::int64_t grain = std::clamp(work / pool_size(), least_task, long_task) / block_work;
    parallel_ranges(std::ssize(runs) * blocks, grain, [&](std::int64_t task, std::int64_t end) {
      while (task < end) {
        const Run& run = runs[task / blocks];
        const std::int64_t block = task % blocks;
        const bool is_wide = run.count <= most_direct_rows && run.has_dense_out && !has_blocks_;
        const std::int64_t taken = is_wide ? std::min(end - task, blocks - block) : 1;
        run_tile(run, {block * step, std::min((block + taken) * step, shape_.n)});
        task += taken;
      }
    });
  }

  void run_tile(const Run& run, Range columns) const {
    const auto result_at = [&](std::int64_t place) {
      return ResultRows{argument(1) + (order_.out_row(place) * shape_.n + columns.begin) * size_,
                        shape_.n};
    };
    const TileSize block = largest_block(shape_);
    const ResultRows tile =
        has_blocks_ ? ResultRows{argument(1) + pool_slot() * block.count() * size_, block.columns}
        : run.has_dense_out ? result_at(run.first)
                            : ResultRows{own_space() + spaces_.tile_at, block_columns};
    multiply(run, columns, tile);
    for (std::int64_t done = 0, count = run.count; done < run.count; done += count) {
      const std::int64_t place = run.first + done;
      if (!run.has_dense_out) count = std::min(run.count - done, shape_.m - place % shape_.m);
      ResultRows rows = row_of(tile, done);
      if (!run.has_dense_out && !has_blocks_) {
        const ResultRows result = result_at(place);
        for (std::int64_t i = 0; i < count; ++i)
          std::memcpy(row_of(result, i).data, row_of(rows, i).data, columns.size() * size_);
        rows = result;
      }
      const std::int64_t row = order_.out_row(place);
      if (epilogue_ != nullptr)
        run_epilogue(*epilogue_, {rows.data, rows.stride, {row, row + count}, columns});
    }
  }

  [[nodiscard]] ResultRows row_of(ResultRows rows, std::int64_t row) const {
    return {rows.data + row * rows.stride * size_, rows.stride};
  }

  [[nodiscard]] QuantizedRows weights(std::int64_t matrix, Range rows) const {
    const std::int64_t count = shape_.rights * shape_.rows();
    const QuantizedRows all{argument(4), shape_.format.has_scales() ? argument(5) : nullptr,
                            shape_.format.has_biases() ? argument(6) : nullptr, count,
                            argument(4) + count * shape_.row_bytes()};
    return all.part(shape_, matrix * shape_.rows() + rows.begin, rows.size());
  }

  void multiply(const Run& run, Range columns, ResultRows out) const {
    const Method method = row_at(run.first).method;
    if (method == Method::Integers) {
      const QuantizedRows rows = weights(run.matrix, columns);
      (suits_integer_gemv(shape_, run.count) ? integer_gemv : integer_gemm)(
          shape_, band_at(run.first), run.count, rows, out);
      for (std::int64_t i = 0; i < run.count; ++i) {
        if (!row_at(run.first + i).is_rounded)
          multiply_floats(run.first + i, 1, rows, row_of(out, i));
      }
      return;
    }
    const std::int64_t step = shape_.across_groups ? most_across_columns
                              : run.count == 1     ? columns.size()
                                                   : block_columns;
    for (std::int64_t first = columns.begin; first < columns.end; first += step) {
      const Range block{first, std::min(first + step, columns.end)};
      const ResultRows to{out.data + (first - columns.begin) * size_, out.stride};
      if (method == Method::Dense) {
        multiply_dense(shape_, dense_block(run, block, to), own_space());
      } else {
        multiply_floats(run.first, run.count, weights(run.matrix, block), to);
      }
    }
  }

  void multiply_floats(std::int64_t first, std::int64_t count, const QuantizedRows& rows,
                       ResultRows out) const {
    auto* const room = reinterpret_cast<float*>(own_space());
    float* const prepared = room + row_room_floats(shape_);
    for (std::int64_t done = 0; done < count; done += most_prepared_rows) {
      const std::int64_t taken = std::min<std::int64_t>(most_prepared_rows, count - done);
      for (std::int64_t i = 0; i < taken; ++i)
        prepare_row(shape_, x_at(first + done + i), prepared + i * prepared_floats(shape_));
      multiply_rows(shape_, prepared, taken, rows, row_of(out, done), room);
    }
  }

  [[nodiscard]] DenseBlock dense_block(const Run& run, Range columns, ResultRows out) const {
    return {.x = run.has_dense_x ? x_at(run.first) : band_at(run.first),
            .x_stride = run.has_dense_x ? shape_.k : spaces_.band_row / size_,
            .rows = run.count,
            .weights = weights(run.matrix, shape_.across_groups ? Range{0, shape_.k} : columns),
            .first_column = columns.begin,
            .columns = columns.size(),
            .out = out};
  }

  const Launch& launch_;
  const FusedJob* epilogue_;
  bool has_blocks_;  ///< See `keeps_blocks`.
  const QuantizedMatmulShape& shape_;
  Spaces spaces_;
  std::int64_t size_;
  RowOrder order_;
  std::int64_t band_first_ = 0;  ///< A place of the order.
  SmallVector<Row, 64> rows_;
};

std::size_t scratch_bytes(const QuantizedMatmulShape& shape) {
  const Spaces spaces(shape);
  return round_up(spaces.band + pool_size() * spaces.each_thread + 1, line_bytes);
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

bool CpuKernels::has_quantized_matmul(const QuantizedMatmulShape& /*shape*/) const { return true; }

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
