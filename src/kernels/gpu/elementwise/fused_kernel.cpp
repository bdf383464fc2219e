// Launches fused programs: picks the variant and the grid, and fills in the parameters.
#include "kernels/gpu/elementwise/fused_kernel.h"

#include <algorithm>

#include "base/sizes.h"
#include "kernels/gpu/reduce/teams.h"

namespace ferrule::detail {

namespace {

/// How the lane axis is cut: see Note [Chunks].
struct Chunks {
  int axis;
  std::int64_t count;
  std::int64_t chunk_step;  ///< In elements, as is the next.
  std::int64_t lane_step;
  shader::Chunking chunking;
};

constexpr Chunks uncut{.axis = -1, .count = 0, .chunk_step = 1, .lane_step = 1, .chunking = {}};

/// One launch on its way into the command buffer.
class FusedEncoding {
 public:
  FusedEncoding(const ProgramTraits& traits, const FusedLaunch& launch, const FusedLayout& layout,
                ParameterBlock& parameters, SmallVector<Arg, max_arguments>& args)
      : traits_(traits),
        launch_(launch),
        layout_(layout),
        variant_(layout.variant),
        share_(share_for(traits, variant_)),
        args_(args),
        parameters_(parameters) {
    for (const Instruction& operand : traits.operands) {
      const Location& data = launch.operands[operand.slot].data;
      if (operand.opcode == Opcode::Load) args_.push_back(data.read());
      if (operand.opcode == Opcode::Store) args_.push_back(data.write());
    }
  }

  void encode_elements(Encoder& encoder, const Pipeline& pipeline) {
    const Chunks chunks = cut(layout_.inner[0]);
    const std::int64_t count = count_points(layout_.inner, chunks);
    const std::int64_t threads = std::min<std::int64_t>(pipeline.max_threads_per_threadgroup(),
                                                        round_up(count, warp_threads));
    const bool fills_device = count > 4 * threads_per_unit * encoder.device().info().compute_units;
    const std::int64_t span = threads * (fills_device ? share_.unroll : 1);
    append_parameters({span, 1, shader::Phase::Whole}, chunks);
    args_.push_back(parameters_.arg());
    encoder.commands().dispatch(pipeline, make_size(ceil_div(count, span)), make_size(threads),
                                args_, work());
  }

  void encode_tiles(Encoder& encoder, const Pipeline& pipeline) {
    const int x = layout_.inner[0];
    const int y = layout_.inner[1];
    const std::int64_t height = share_.lanes * shader::tile_threads_y;
    const std::int64_t margin = has_aligned_lines(x) ? 0 : shader::tile_threads_y - 1;
    Shape tiles{ceil_div(launch_.shape[x] + margin, shader::tile_side),
                ceil_div(launch_.shape[y], height)};
    for (const int axis : layout_.outer) tiles.push_back(launch_.shape[axis]);

    append_head({margin, 1, shader::Phase::Whole}, uncut);
    parameters_.append_walk(
        walk_type(variant_.outer_capacity), static_cast<int>(tiles.size()),
        [&](int i) { return tiles[i]; },
        [&](int i, int slot) { return i < 2 ? 0 : stride(slot, layout_.outer[i - 2]); });
    append_walk(layout_.inner, variant_.inner_capacity, uncut);
    append_lane_strides(y, shader::tile_threads_y);
    args_.push_back(parameters_.arg());
    encoder.commands().dispatch(pipeline, make_size(element_count(tiles)),
                                make_size(shader::tile_side, shader::tile_threads_y), args_,
                                work());
  }

  void describe_single_lanes() {
    append_parameters({}, uncut);
    args_.push_back(parameters_.arg());
  }

  /// Says whether it took one dispatch.
  bool encode_rows(Encoder& encoder, const Pipeline& pipeline, const PipelineTable& variants) {
    const bool columns = variant_.form == FusedForm::Columns;
    const Chunks chunks = cut(columns ? layout_.outer[0] : layout_.inner[0]);
    TeamProblem problem{.direction = columns ? Along::Y : Along::X,
                        .rows = count_points(layout_.outer, chunks),
                        .length = count_points(layout_.inner, chunks),
                        .share = traits_.passes > 1 ? share_.held : 2 * share_.unroll,
                        .max_threads = pipeline.max_threads_per_threadgroup(),
                        .may_split = traits_.passes == 1};
    const int units = encoder.device().info().compute_units;
    if (traits_.passes > 1 && !columns && problem.rows >= 2 * units)
      problem.max_threads = std::min(problem.max_threads, best_team(problem));
    const TeamGrid teams = plan_teams(problem, units);
    append_parameters(teams.split, chunks);
    const std::size_t totals = problem.rows * traits_.reductions * (columns ? share_.lanes : 1);
    const std::size_t part_bytes = std::max<std::size_t>(totals, 1) * 8;
    const bool merges_by_lanes =
        columns && chunks.chunking.whole_chunks == chunks.count &&
        problem.rows * share_.lanes * teams.split.parts <= most_merged_by_lanes;
    const auto by_lanes = [&](shader::Split split, const Arg& partials) {
      merge_by_lanes(encoder, variants, split, partials);
    };
    args_.resize(args_.size() + 2);
    dispatch_teams(encoder, pipeline, teams, args_, parameters_, part_bytes, work(),
                   merges_by_lanes ? MergeParts(by_lanes) : nullptr);
    return teams.split.phase == shader::Phase::Whole;
  }

 private:
  /// Beyond so many partial results, reading them in vectors matters more.
  static constexpr std::int64_t most_merged_by_lanes = 256 * 1024;

  /// For many rows of several passes. Small teams share a compute unit, so that one loads while
  /// another reduces, but they read again what their registers cannot hold. Measured on an H200.
  [[nodiscard]] std::int64_t best_team(const TeamProblem& problem) const {
    const auto is_stored = [](const Instruction& operand) {
      return operand.opcode == Opcode::Store && operand.level == Level::Element;
    };
    if (std::ranges::none_of(traits_.operands, is_stored)) return threads_per_unit / 4;
    const std::int64_t holders = ceil_div(problem.length, problem.share);
    const bool fills_unit = holders > threads_per_unit * 7 / 8 && holders <= threads_per_unit;
    const bool crowds_cache = holders > 2 * threads_per_unit;
    return fills_unit || crowds_cache ? threads_per_unit : threads_per_unit / 2;
  }

  /// The parts of whole chunks of columns lie as those of rows do. So the Rows form can merge them,
  /// with a team for each lane, where the Columns form finishes a chunk's lanes one after another.
  void merge_by_lanes(Encoder& encoder, const PipelineTable& variants, shader::Split split,
                      const Arg& partials) const {
    FusedLayout layout = layout_;
    layout.variant.form = FusedForm::Rows;
    layout.variant.access.fill(OperandAccess::Strided);
    const Pipeline& pipeline = variants.get(encoder, layout.variant.key(),
                                            [&] { return define_fused(traits_, layout.variant); });
    const TeamGrid teams = plan_teams({.rows = count_points(layout.outer, uncut),
                                       .length = split.parts,
                                       .share = 2,
                                       .max_threads = pipeline.max_threads_per_threadgroup()},
                                      encoder.device().info().compute_units);
    ParameterBlock parameters;
    SmallVector<Arg, max_arguments> args;
    FusedEncoding(traits_, launch_, layout, parameters, args).append_parameters(split, uncut);
    args.push_back(partials);
    args.push_back(parameters.arg());
    encoder.commands().dispatch(pipeline, teams.grid, teams.group, args);
  }

  [[nodiscard]] std::int64_t stride(int slot, int axis) const {
    return launch_.operands[slot].strides[axis];
  }

  [[nodiscard]] WalkType walk_type(int capacity) const {
    return {variant_.width, traits_.program.operand_count, capacity};
  }

  [[nodiscard]] bool is_aligned(int lane_axis) const {
    for (const Instruction& operand : traits_.operands) {
      if (operand.level == Level::Row || operand.opcode == Opcode::Index) continue;
      const OperandAccess access = variant_.access[operand.slot];
      if (access != OperandAccess::Adjacent && access != OperandAccess::Repeated) continue;
      const auto element_bytes = static_cast<std::int64_t>(size_of(operand.dtype));
      Alignment alignment;
      alignment.include(launch_.operands[operand.slot].data);
      for (int axis = 0; axis < std::ssize(launch_.shape); ++axis) {
        if (axis == lane_axis) continue;
        alignment.include(launch_.shape[axis], stride(operand.slot, axis) * element_bytes);
      }
      if (alignment.bytes() < std::min<std::size_t>(16, size_of(operand.dtype) * share_.lanes))
        return false;
    }
    return true;
  }

  /// Or short ones, which share their sectors whatever is done. See tiles.device.h.
  [[nodiscard]] bool has_aligned_lines(int x) const {
    std::int64_t bits = 0;
    for (int axis = 0; axis < std::ssize(launch_.shape); ++axis) {
      if (axis != x) bits |= stride(traits_.first_output, axis);
    }
    return bits % shader::tile_threads_y == 0 || launch_.shape[x] <= shader::tile_side;
  }

  [[nodiscard]] Chunks cut(int axis) const {
    const std::int64_t length = launch_.shape[axis];
    const int lanes = share_.lanes;
    const std::int64_t count = ceil_div(length, lanes);
    if (is_aligned(axis)) {
      const std::int64_t whole = length / lanes;
      return {axis, count, lanes, 1, {whole, whole, lanes, static_cast<int>(length % lanes)}};
    }
    const auto fewest_lanes = static_cast<int>(length / count);
    return {axis, count, 1, count, {0, length % count, fewest_lanes + 1, fewest_lanes}};
  }

  [[nodiscard]] std::int64_t size(int axis, const Chunks& chunks) const {
    return axis == chunks.axis ? chunks.count : launch_.shape[axis];
  }

  [[nodiscard]] std::int64_t count_points(const Axes& axes, const Chunks& chunks) const {
    std::int64_t count = 1;
    for (const int axis : axes) count *= size(axis, chunks);
    return count;
  }

  void append_head(shader::Split split, const Chunks& chunks) {
    parameters_.append(split);
    parameters_.append(chunks.chunking);
    for (int i = 0; i < traits_.program.scalar_count; ++i) parameters_.append(launch_.scalars[i]);
    for (const Instruction& operand : traits_.operands) {
      if (operand.opcode != Opcode::Index) continue;
      parameters_.append(launch_.operands[operand.slot].first_index);
    }
    parameters_.append(std::uint64_t{0});
  }

  void append_walk(const Axes& axes, int capacity, const Chunks& chunks) {
    parameters_.append_walk(
        walk_type(capacity), static_cast<int>(axes.size()),
        [&](int i) { return size(axes[i], chunks); },
        [&](int i, int slot) {
          return stride(slot, axes[i]) * (axes[i] == chunks.axis ? chunks.chunk_step : 1);
        });
  }

  void append_lane_strides(int axis, std::int64_t step) {
    for (int slot = 0; slot < traits_.program.operand_count; ++slot) {
      parameters_.append_offset(variant_.width, stride(slot, axis) * step);
    }
    parameters_.align();
  }

  void append_parameters(shader::Split split, const Chunks& chunks) {
    append_head(split, chunks);
    append_walk(layout_.outer, variant_.outer_capacity, chunks);
    append_walk(layout_.inner, variant_.inner_capacity, chunks);
    append_lane_strides(std::max(chunks.axis, 0), chunks.lane_step);
  }

  [[nodiscard]] Work work() const {
    Work work{.flops =
                  static_cast<std::uint64_t>(element_count(launch_.shape)) * traits_.element_ops};
    for (const Instruction& operand : traits_.operands) {
      if (operand.opcode == Opcode::Index) continue;
      std::uint64_t bytes = size_of(operand.dtype);
      for (int axis = 0; axis < std::ssize(launch_.shape); ++axis) {
        if (stride(operand.slot, axis) != 0) bytes *= launch_.shape[axis];
      }
      work.bytes += bytes;
    }
    return work;
  }

  const ProgramTraits& traits_;
  const FusedLaunch& launch_;
  const FusedLayout& layout_;
  const FusedVariant& variant_;
  const ThreadShare share_;
  SmallVector<Arg, max_arguments>& args_;
  ParameterBlock& parameters_;
};

}  // namespace

void GpuFusedKernel::encode(Encoder& encoder, const FusedLaunch& launch) const {
  const FusedLayout layout = choose_layout(traits, launch);
  const std::uint64_t key = layout.variant.key();
  const auto define = [&] { return define_fused(traits, layout.variant); };
  const Pipeline& pipeline = variants_.get(encoder, key, define);
  ParameterBlock parameters;
  SmallVector<Arg, max_arguments> args;
  FusedEncoding encoding(traits, launch, layout, parameters, args);
  if (layout.variant.form == FusedForm::Elements) {
    encoding.encode_elements(encoder, pipeline);
  } else if (layout.variant.form == FusedForm::Tiles) {
    encoding.encode_tiles(encoder, pipeline);
  } else if (!encoding.encode_rows(encoder, pipeline, variants_)) {
    return;
  }
  variants_.offer_to_batch(encoder, key, define);
}

bool suits_epilogue(const FusedLaunch& launch) {
  return std::ssize(launch.shape) <= FusedVariant{}.inner_capacity &&
         offset_width(launch) == OffsetWidth::Narrow;
}

void append_epilogue_arguments(const ProgramTraits& traits, const FusedLaunch& launch,
                               ParameterBlock& parameters, SmallVector<Arg, max_arguments>& args) {
  FusedLayout layout;
  for (auto axis = static_cast<int>(launch.shape.size()); axis-- > 0;) layout.inner.push_back(axis);
  FusedEncoding(traits, launch, layout, parameters, args).describe_single_lanes();
}

}  // namespace ferrule::detail
