// Launches fused programs: picks the variant and the grid.
#include "kernels/gpu/elementwise/fused_kernel.h"

#include <algorithm>
#include <bit>
#include <vector>

#include "base/sizes.h"
#include "kernels/gpu/elementwise/fused_arguments.h"
#include "kernels/gpu/elementwise/stripes.h"
#include "kernels/gpu/reduce/teams.h"

namespace ferrule::detail {

namespace {

/// Launches of one batch need threadgroups of one size. A launch in another's variant can rely on
/// nothing that it says of the lanes, and so uses only one.
enum class Company : std::uint8_t { Alone, InBatch, InBorrowedVariant };

/// One launch on its way into the command buffer.
class FusedEncoding {
 public:
  FusedEncoding(Encoder& encoder, const ProgramTraits& traits, const PipelineTable& variants,
                const FusedLaunch& launch, const FusedLayout& layout)
      : encoder_(encoder),
        traits_(traits),
        variants_(variants),
        launch_(launch),
        layout_(layout),
        variant_(layout.variant),
        share_(share_for(traits, variant_)),
        key_(variant_.key()),
        pipeline_(
            variants.get(encoder, key_, [&] { return define_fused(traits, layout.variant); })),
        max_threads_(pipeline_.max_threads_per_threadgroup()),
        units_(encoder.device().info().compute_units),
        arguments_(traits, launch, layout, parameters_, args_) {}

  void encode_unsplit() {
    may_split_ = false;
    encode(Company::Alone);
  }

  void encode(Company company) {
    switch (variant_.form) {
      case FusedForm::Elements: return encode_elements(company);
      case FusedForm::Tiles: return encode_tiles();
      case FusedForm::Rows: return encode_rows(arguments_.cut(layout_.lane_axis(), share_.lanes));
      case FusedForm::OddRows:
        return encode_rows(arguments_.peel(layout_.lane_axis(), share_.lanes));
      case FusedForm::ShortRows: return encode_short_rows();
      case FusedForm::Columns: return encode_columns();
      case FusedForm::PrivateScatter: return encode_private_scatter();
      default: return encode_scatter();
    }
  }

 private:
  void dispatch(Size3 grid, Size3 group, Work work) {
    args_.push_back(parameters_.arg());
    encoder_.commands().dispatch(pipeline_, grid, group, args_, work);
  }

  void offer_to_batch() const {
    variants_.offer_to_batch(encoder_, key_, [&] { return define_fused(traits_, variant_); });
  }

  void dispatch_once(Size3 grid, Size3 group) {
    dispatch(grid, group, arguments_.work());
    offer_to_batch();
  }

  [[nodiscard]] std::int64_t threads_for(std::int64_t chunks) const {
    return std::min(max_threads_, round_up(chunks, warp_threads));
  }

  /// An output that is written lane by lane is best written by neighbouring threads side by side.
  [[nodiscard]] Chunks cut_for_output(bool takes_vectors) const {
    const int axis = layout_.lane_axis();
    return arguments_.cut(axis, share_.lanes,
                          takes_vectors && arguments_.is_aligned(axis, share_.lanes));
  }

  void encode_elements(Company company) {
    const Chunks chunks =
        company == Company::InBorrowedVariant
            ? Chunks{}
            : cut_for_output(variant_.access[traits_.first_output] == OperandAccess::Adjacent);
    const std::int64_t count = arguments_.count_points(layout_.inner, chunks);
    const std::int64_t threads = company == Company::Alone ? threads_for(count) : max_threads_;
    const bool fills_device = count > 4 * threads_per_unit * units_;
    const std::int64_t span = threads * (fills_device ? share_.unroll : 1);
    arguments_.append_parameters({span, 1, shader::Phase::Whole}, chunks);
    dispatch_once(make_size(ceil_div(count, span)), make_size(threads));
  }

  void encode_tiles() {
    const int x = layout_.inner[0];
    const int y = layout_.inner[1];
    const std::int64_t height = share_.lanes * shader::tile_threads_y;
    const std::int64_t margin = has_aligned_lines(x) ? 0 : shader::tile_threads_y - 1;
    Shape tiles{ceil_div(launch_.shape[x] + margin, shader::tile_side),
                ceil_div(launch_.shape[y], height)};
    for (const int axis : layout_.outer) tiles.push_back(launch_.shape[axis]);
    arguments_.append_tile_parameters({margin, 1, shader::Phase::Whole}, tiles);
    dispatch_once(make_size(element_count(tiles)),
                  make_size(shader::tile_side, shader::tile_threads_y));
  }

  /// Or short ones, which share their sectors whatever is done. See tiles.device.h.
  [[nodiscard]] bool has_aligned_lines(int x) const {
    std::int64_t bits = 0;
    for (int axis = 0; axis < std::ssize(launch_.shape); ++axis) {
      if (axis != x) bits |= launch_.operands[traits_.first_output].strides[axis];
    }
    return bits % shader::tile_threads_y == 0 || launch_.shape[x] <= shader::tile_side;
  }

  void encode_scatter() {
    // A cache must live long enough to be used. Measured on an H200.
    const std::int64_t most_groups =
        variant_.form == FusedForm::CachedScatter ? 12 * units_ : 1 << 20;
    const Instruction& scatter = traits_.operands[traits_.scattered];
    const DeviceInfo& device = encoder_.device().info();
    const bool has_vector_atomics = device.backend == Backend::Cuda && device.generation >= 90 &&
                                    scatter.scatter_op == ScatterOp::Sum &&
                                    scatter.dtype == Dtype::Float32 && share_.lanes == 4;
    const bool takes_vectors = variant_.access[scatter.slot] == OperandAccess::Adjacent &&
                               (has_vector_atomics || scatter.scatter_op >= ScatterOp::Overwrite);
    const Chunks chunks = cut_for_output(takes_vectors);
    const std::int64_t shares =
        ceil_div(arguments_.count_points(layout_.inner, chunks), share_.unroll);
    const std::int64_t threads = threads_for(shares);
    arguments_.append_parameters({}, chunks);
    dispatch_once(make_size(std::min(ceil_div(shares, threads), most_groups)), make_size(threads));
  }

  void encode_private_scatter() {
    constexpr std::int64_t groups_per_unit = 3;
    constexpr std::int64_t fewest_updates_per_element = 4;  // Of a threadgroup's memory.
    const std::int64_t reach = table_reach(launch_, traits_.scattered);
    const std::uint64_t room =
        shader::private_table_bytes / size_of(traits_.operands[traits_.scattered].dtype);
    const auto copies = std::min<std::int64_t>(std::bit_floor(room / reach), warp_threads);
    const Chunks chunks = arguments_.cut(layout_.lane_axis(), share_.lanes);
    const std::int64_t groups = std::min(
        {groups_per_unit * units_,
         ceil_div(arguments_.count_points(layout_.inner, chunks), max_threads_ * share_.unroll),
         ceil_div(element_count(launch_.shape), fewest_updates_per_element * reach)});
    arguments_.append_parameters({reach, static_cast<int>(copies), shader::Phase::Whole}, chunks);
    dispatch_once(make_size(groups), make_size(max_threads_));
  }

  [[nodiscard]] TeamProblem team_problem(Along direction, const Chunks& chunks) const {
    const std::int64_t rows = arguments_.count_points(layout_.outer, chunks);
    return {.direction = direction,
            .rows = rows,
            .length = arguments_.count_points(layout_.inner, chunks),
            .share = traits_.passes > 1 ? share_.held : 2 * share_.unroll,
            .max_threads = max_threads_,
            .may_split = may_split_,
            .bytes_per_part = rows * (variant_.has_row_lanes() ? share_.lanes : 1) *
                              std::max(traits_.reductions, 1) * traits_.total_bytes};
  }

  /// A warp's stores are dear if they spread over many cache lines, and so call for larger teams.
  void encode_short_rows() {
    const Chunks chunks = arguments_.cut(layout_.lane_axis(), share_.lanes, false);
    const std::int64_t length = launch_.shape.back();
    const int share = traits_.passes > 1 ? share_.held : traits_.stores_elements ? 4 : 8;
    const std::int64_t members = std::min(power_of_two_from(ceil_div(length, share)), warp_threads);
    const std::int64_t teams = max_threads_ / members;
    arguments_.append_parameters({length, 1, shader::Phase::Whole}, chunks);
    args_.push_back(unused_argument(*args_[0].buffer));
    dispatch_once(make_size(ceil_div(arguments_.count_points(layout_.outer, chunks), teams)),
                  make_size(members, teams));
  }

  void encode_rows(const Chunks& chunks) {
    TeamProblem problem = team_problem(Along::X, chunks);
    if (traits_.passes > 1 && problem.rows >= 2 * units_)
      problem.max_threads = std::min(problem.max_threads, best_team(problem));
    const TeamGrid teams = plan_teams(problem, units_);
    arguments_.append_parameters(teams.split, chunks);
    args_.resize(args_.size() + 2);
    dispatch_teams(encoder_, pipeline_, teams, args_, parameters_, problem.bytes_per_part,
                   arguments_.work());
    if (teams.split.phase == shader::Phase::Whole) offer_to_batch();
  }

  /// For many rows of several passes. Small teams share a compute unit, so that one loads while
  /// another reduces, but they read again what their registers cannot hold. Measured on an H200.
  [[nodiscard]] std::int64_t best_team(const TeamProblem& problem) const {
    if (!traits_.stores_elements) return threads_per_unit / 4;
    const std::int64_t holders = ceil_div(problem.length, problem.share);
    const bool fills_unit = holders > threads_per_unit * 7 / 8 && holders <= threads_per_unit;
    const bool crowds_cache = holders > 2 * threads_per_unit;
    return fills_unit || crowds_cache ? threads_per_unit : threads_per_unit / 2;
  }

  [[nodiscard]] int kept_rank() const {
    return static_cast<int>(launch_.shape.size()) - launch_.reduced_rank;
  }

  void encode_columns() {
    const Chunks chunks = arguments_.cut(layout_.lane_axis(), share_.lanes);
    const TeamProblem problem = team_problem(Along::Y, chunks);
    TeamGrid teams = plan_teams(problem, units_);
    if (chunks.axis >= kept_rank()) teams.split.phase = shader::Phase::Parts;
    arguments_.append_parameters(teams.split, chunks);
    if (teams.split.phase == shader::Phase::Whole) {
      args_.push_back(unused_argument(*args_[0].buffer));
      return dispatch_once(teams.grid, teams.group);
    }
    const Location partials = encoder_.scratch(problem.bytes_per_part * teams.split.parts);
    args_.push_back(partials.write());
    dispatch(teams.grid, teams.group, arguments_.work());
    merge_columns(partials, chunks, teams.split.parts);
  }

  /// It is a launch over the kept axes, the parts and a reduced axis that was folded. The partial
  /// results are one more operand, with a line for each line of chunks.
  void merge_columns(Location partials, const Chunks& chunks, std::int64_t parts) const {
    const int kept = kept_rank();
    const bool has_runs = chunks.axis >= kept;
    FusedLayout layout{.variant = {FusedForm::Merge, variant_.width, variant_.outer_capacity, 2},
                       .outer = {},
                       .inner = {kept + 1, kept},
                       .folded = {}};
    Strides strides(kept + 2);
    std::int64_t stride = 1;
    const auto lay_out = [&](int axis) {
      if (axis < kept) layout.outer.push_back(axis);
      strides[axis < kept ? axis : kept + 1] = std::exchange(stride, stride * launch_.shape[axis]);
    };
    std::ranges::for_each(layout_.folded.empty() ? Axes{chunks.axis} : layout_.folded, lay_out);
    stride = chunks.count * share_.lanes;
    std::for_each(layout_.outer.begin() + 1, layout_.outer.end(), lay_out);
    strides[kept] = stride;

    SmallVector<FusedOperand, 8> operands(launch_.operands.begin(), launch_.operands.end());
    for (FusedOperand& operand : operands) {
      operand.strides.resize(kept);
      operand.strides.resize(kept + 2, 0);
    }
    operands.push_back({partials, std::move(strides)});
    FusedLaunch launch{Shape(launch_.shape.begin(), launch_.shape.begin() + kept), 2, operands,
                       launch_.scalars};
    launch.shape.push_back(parts);
    launch.shape.push_back(has_runs ? launch_.shape[chunks.axis] : 1);
    FusedEncoding(encoder_, traits_, variants_, launch, layout)
        .encode_merge(partials, stride * parts);
  }

  void encode_merge(Location partials, std::int64_t totals) {
    TeamProblem problem = team_problem(Along::Y, {});
    problem.share = 4;
    problem.may_split = false;
    const TeamGrid teams = plan_teams(problem, units_);
    arguments_.append_parameters({totals, 1, shader::Phase::Merge}, {});
    args_.push_back(partials.read());
    dispatch(teams.grid, teams.group, {});
  }

  Encoder& encoder_;
  const ProgramTraits& traits_;
  const PipelineTable& variants_;
  const FusedLaunch& launch_;
  const FusedLayout& layout_;
  const FusedVariant& variant_;
  const ThreadShare share_;
  const std::uint64_t key_;
  const Pipeline& pipeline_;
  const std::int64_t max_threads_;
  const int units_;
  bool may_split_ = traits_.passes == 1;
  ParameterBlock parameters_;
  ArgumentList args_;
  FusedArguments arguments_;
};

/// Rows that are stored again are worth the largest of teams.
bool outgrows_registers(const ProgramTraits& traits, const FusedLaunch& launch,
                        const FusedLayout& layout) {
  if (layout.variant.has_row_lanes() || !traits.stores_elements) return !layout.variant.holds_rows;
  return count_holders(traits, launch, layout) > threads_per_unit;
}

/// Whether a launch is too thin beside one of `elements` to be worth a variant other than `lender`.
bool should_borrow(const FusedLaunch& launch, const FusedVariant& own, const FusedVariant& lender,
                   std::int64_t elements) {
  constexpr std::int64_t always_thin = 32 * 1024;
  constexpr std::int64_t thin_share = 64;
  return lender.form == FusedForm::Elements && own.key() != lender.key() &&
         own.width <= lender.width && std::ssize(launch.shape) <= lender.inner_capacity &&
         element_count(launch.shape) <= std::max(always_thin, elements / thin_share);
}

}  // namespace

GpuFusedKernel::GpuFusedKernel(const Program& program) : traits(program) {
  if (traits.passes == 1) return;
  const Program online = with_online_reductions(program);
  if (ProgramTraits(online).passes < traits.passes)
    online_ = std::make_unique<GpuFusedKernel>(online);
}

void GpuFusedKernel::encode(Encoder& encoder, const FusedLaunch& launch) const {
  const FusedLayout layout = choose_layout(traits, launch);
  if (online_ && outgrows_registers(traits, launch, layout))
    return online_->encode(encoder, launch);
  FusedEncoding(encoder, traits, variants_, launch, layout).encode(Company::Alone);
}

void GpuFusedKernel::encode_unsplit(Encoder& encoder, const FusedLaunch& launch) const {
  FusedEncoding(encoder, traits, variants_, launch, choose_layout(traits, launch)).encode_unsplit();
}

void GpuFusedKernel::encode_all(Encoder& encoder, std::span<const FusedLaunch> launches) const {
  if (launches.size() < 2 || traits.has_rows) return FusedKernel::encode_all(encoder, launches);
  if (encoder.device().info().backend != Backend::Cuda) return encode_together(encoder, launches);
  const Stripes stripes(traits, launches);  // They are many, so they need batches.
  encode_together(encoder, stripes.launches().empty() ? launches : stripes.launches());
}

void GpuFusedKernel::encode_together(Encoder& encoder,
                                     std::span<const FusedLaunch> launches) const {
  const auto elements = [](const FusedLaunch& launch) { return element_count(launch.shape); };
  const FusedLaunch& largest = *std::ranges::max_element(launches, {}, elements);
  const FusedVariant lender = choose_layout(traits, largest).variant;
  const auto encode_job = [&](const FusedLaunch& launch, const FusedLayout& layout, Company company,
                              bool is_first) {
    if (!is_first) encoder.allow_batch(static_cast<int>(launches.size()));
    FusedEncoding(encoder, traits, variants_, launch, layout).encode(company);
  };

  // Those in other variants go last, so that they do not break the batch.
  std::vector<std::pair<const FusedLaunch*, FusedLayout>> others;
  bool is_first = true;
  for (const FusedLaunch& launch : launches) {
    FusedLayout layout = choose_layout(traits, launch);
    if (should_borrow(launch, layout.variant, lender, elements(largest))) {
      encode_job(launch, {lender, {}, from_last_axis(launch), {}}, Company::InBorrowedVariant,
                 std::exchange(is_first, false));
    } else if (layout.variant.key() == lender.key()) {
      encode_job(launch, layout, Company::InBatch, std::exchange(is_first, false));
    } else {
      others.emplace_back(&launch, std::move(layout));
    }
  }
  std::ranges::stable_sort(others, {}, [](const auto& job) { return job.second.variant.key(); });
  for (const auto& [launch, layout] : others) encode_job(*launch, layout, Company::InBatch, false);
}

bool suits_whole_rows(const RowsShape& shape, int compute_units) {
  // One threadgroup gets through so much in the time that a few more dispatches would take.
  constexpr std::int64_t quick_row = 64 * 1024;
  constexpr std::int64_t quick_column = 1024;
  constexpr std::int64_t shortest_run = 64;
  if (shape.interleaved == 1) return shape.length <= quick_row || shape.rows >= compute_units / 2;
  if (shape.run == 1) return shape.length <= quick_column && shape.interleaved >= 4;
  // Short runs waste the bus, which only a small array does not mind. Larger ones are folded.
  if (shape.run < shortest_run)
    return shape.rows * shape.length <= 4 * quick_row && shape.length <= quick_row / 4;
  return shape.run % 8 == 0 && (shape.length <= quick_row / 2 || shape.rows >= 2 * compute_units);
}

}  // namespace ferrule::detail
