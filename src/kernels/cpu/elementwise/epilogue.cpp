#include "kernels/cpu/elementwise/epilogue.h"

#include <array>

#include "base/system.h"
#include "ferrule/error.h"
#include "kernels/cpu/elementwise/interpreter.h"
#include "kernels/cpu/elementwise/splitting.h"
#include "kernels/cpu/elementwise/tasks.h"
#include "kernels/cpu/support.h"

namespace ferrule::detail::cpu {
namespace {

/// The product's, if its rows are so far apart.
void set_strides(std::int64_t* strides, std::span<const std::int64_t> shape, std::int64_t stride) {
  strides[shape.size() - 1] = 1;
  for (std::size_t axis = shape.size() - 1; axis-- > 0; stride *= shape[axis])
    strides[axis] = stride;
}

BlockedLaunch blocked_launch(const MatmulFusion& fusion, TileSize tile) {
  const MatrixProgram& epilogue = fusion.epilogue;
  const bool reduces = fusion.reduced == Reduced::EachRow;
  return {{epilogue.shape, reduces ? 1 : 0, epilogue.operands, epilogue.scalars},
          reduces ? 0 : 1,
          tile};
}

}  // namespace

const CompiledProgram& program_of(const MatrixProgram& epilogue) {
  return static_cast<const InterpretedKernel*>(epilogue.kernel)->program();
}

EpilogueLaunch::EpilogueLaunch(Encoder& encoder, const MatmulFusion& fusion, TileSize tile,
                               std::size_t scratch_bytes)
    : encoder_(encoder),
      kernel_(*static_cast<const InterpretedKernel*>(fusion.epilogue.kernel)),
      blocked_(blocked_launch(fusion, tile)),
      own_scratch_at_(round_up(scratch_bytes, line_bytes)) {
  const CompiledProgram& program = kernel_.program();
  const Shape& shape = fusion.epilogue.shape;
  FusedOperand& product = blocked_.operands[fusion.epilogue.slot];
  product = {{}, shape};
  set_strides(product.strides.data(), shape, fusion.stores_product ? shape.back() : tile.columns);
  const std::size_t bytes = element_count(shape) * program.operands[fusion.epilogue.slot].size;
  for (FusedOperand& operand : blocked_.operands) operand.data.is_cold |= outgrows_caches(bytes);

  if (fusion.reduced == Reduced::EachRow && tile.columns < shape.back()) {
    FusedLaunch part = blocked_.launch;
    part.shape = Shape(shape.size(), 1);
    part.shape.back() = tile.columns;
    tiling_ = choose_tiling(program, part, Extent::PartOfRows);
    tiling_.block_row_rank = blocked_.row_rank;
    tiling_.units = element_count(shape) / shape.back();
    split_into_parts(tiling_, program, ceil_div(shape.back(), tile.columns));
  } else {
    tiling_ = blocked_.tiling(program);
  }
  if (const std::size_t all = own_scratch_at_ + tiling_.scratch_bytes; all > 0)
    scratch_ = encoder.scratch(all);
}

void EpilogueLaunch::encode(std::string_view name, InterpretedKernel::Anchor run,
                            std::span<const Arg> args, Work work) const {
  if (!kernel_.encode_within(encoder_, {name, run, args, work, scratch_ + own_scratch_at_},
                             blocked_.launch, tiling_))
    throw InvalidArgument("A matmul and its epilogue have too many arguments for one dispatch.");
}

void run_epilogue(const FusedJob& job, const ProductTile& tile) {
  FusedJob own = job;
  const int last = job.tiling.rank - 1;
  std::array<std::int64_t, MatrixProgram::most_axes + 1> strides;
  set_strides(strides.data(), std::span(job.shape).first(last + 1), tile.stride);
  std::size_t slot = 0;
  while (job.operands[slot].data != nullptr || job.program->operands[slot].opcode != Opcode::Load)
    ++slot;
  own.operands[slot] = {tile.data, strides.data(),
                        -tile.rows.begin * tile.stride - tile.columns.begin, nullptr};
  if (job.tiling.parts == 1) return run_block(own, tile.rows, tile.columns);

  // Each row is a unit.
  own.narrow(last, tile.columns.begin, tile.columns.size());
  own.first_index = tile.columns.begin;
  const std::size_t unit_bytes = job.tiling.scratch_bytes / job.tiling.units;
  own.scratch += tile.rows.begin * unit_bytes;
  for_each_box(own, 0, last, tile.rows, [&] {
    run_part(own, {0, own.units()}, {0, own.tiles_along(last)}, tile.part);
    own.scratch += own.units() * unit_bytes;
  });
}

void finish_epilogue(const FusedJob& job) {
  if (job.tiling.parts > 1) finish_job(job);
}

}  // namespace ferrule::detail::cpu
