// Launches the kernels of flash_attention.device.h and flash_gradients.device.h.
#include "kernels/gpu/cuda/flash_attention.h"
#include "kernels/gpu/mma_support.h"

#include <fmt/format.h>

#include "kernels/gpu/codegen/pipeline_table.h"
#include "kernels/gpu/cuda/wgmma_source.h"
#include "kernels/gpu/reduce/teams.h"

namespace ferrule::detail {
namespace {

using shader::StepKind;

constexpr std::int64_t flash_threads = 128;
constexpr std::int64_t most_parts = 64;
/// Up to so many queries, the heads of a key head share threadgroups of 16 rows.
constexpr std::int64_t few_queries = 16;
/// From so many keys on, a second dispatch pays. A decoder's launch changes at no other length.
constexpr std::int64_t long_context = 768;
constexpr std::size_t statistics_bytes = 16;
constexpr std::size_t bounds_bytes = shader::bound_count * sizeof(float) * shader::survey_parts;

std::size_t element_bytes(StepKind kind, Dtype dtype) {
  return kind == StepKind::Mask ? 1 : kind == StepKind::Bias ? size_of(dtype) : sizeof(float);
}

/// At least the size of the pass's struct of tiles.
std::size_t shared_bytes(const AttentionForm& form, const FlashTiling& tiling, FlashPass pass) {
  const auto row_bytes = [&](int features) { return features * size_of(form.dtype) + 16; };
  const std::size_t rows = tiling.rows();
  const std::size_t tile = tiling.tile;
  std::size_t arrays = 16 * (most_score_steps + 1);
  for (const StepKind kind : form.array_kinds()) {
    arrays += rows * tile * element_bytes(kind, form.dtype) +
              16 * (pass == FlashPass::Keys ? tile : rows);
  }
  if (tiling.is_warpgroup) {
    const std::size_t key_bytes = 2 * round_up(tiling.key_features, 64);
    return rows * key_bytes + 2 * tile * (key_bytes + 2 * tiling.value_features) +
           round_up(arrays, kibibyte);
  }
  const std::size_t both = row_bytes(tiling.key_features) + row_bytes(tiling.value_features);
  if (pass == FlashPass::Forward)
    return rows * row_bytes(tiling.key_features) + tile * both + arrays;
  return (rows + 2 * tile) * (both + statistics_bytes) + 2 * arrays;
}

shader::Staging staging_of(const AttentionLaunch& launch, int array, bool packs) {
  const AttentionLayout::Steps& steps = launch.layout.arrays[array];
  if (steps[2] == 0 && (!packs || steps[1] == 0)) return shader::Staging::Row;
  if (steps[2] == -steps[3] && !packs) return shader::Staging::Diagonals;
  const auto bytes = static_cast<std::int64_t>(size_of(launch.shape.arrays[array].dtype));
  Alignment alignment;
  alignment.include(launch.arrays[array]);
  for (const std::int64_t size : {steps[0], steps[1], steps[2], launch.shape.keys})
    alignment.include(2, size * bytes);
  return steps[3] == 1 && alignment.bytes() == 16 ? shader::Staging::Pieces
                                                  : shader::Staging::Elements;
}

/// What the kernels of one launch are told.
struct FlashPlan {
  FlashPlan(const AttentionLaunch& launch, bool packs)
      : sizes(attention_parameters(launch.shape, launch.layout)) {
    const AttentionShape& shape = launch.shape;
    for (int i = 0; i < shape.score.steps.array_count(); ++i)
      sizes.arrays[i].staging = staging_of(launch, i, packs);
    flash.packed_heads = packs ? sizes.sharing : 1;
    flash.parts = 1;
    flash.has_result = launch.out.buffer != nullptr && !launch.layout.bias_step;
    flash.survey.hidden_score = hidden_score;
    flash.survey.negligible_gap = negligible_gap;
    flash.survey.logsumexp_terms = launch.layout.logsumexp_terms;
    if (!launch.layout.bias_step) plan_survey(shape, launch.layout, packs);
    if (!launch.layout.cotangent) return;
    std::copy_n(launch.layout.cotangent->begin(), 3, flash.cotangent);
    const PackedGradients packed(shape);
    for (int i = 0; const PackedGradients::Part& part : {packed.q, packed.k, packed.v}) {
      flash.first[i] = part.first;
      flash.position_step[i++] = part.position_step;
    }
    flash.sinks = packed.sinks;
    flash.packed_size = packed.size;
  }

  void plan_survey(const AttentionShape& shape, const AttentionLayout& layout, bool packs) {
    const std::int64_t key_cells = ceil_div<std::int64_t>(shape.keys, shader::survey_cell);
    const std::int64_t query_cells = ceil_div<std::int64_t>(shape.queries, shader::survey_cell);
    bool has_mask = false;
    std::int64_t cells = 0;
    for (int i = 0; i < shape.score.steps.array_count(); ++i) {
      const AttentionLayout::Steps& steps = layout.arrays[i];
      if (packs && steps[1] != 0) return;
      // Numbers that differ from head to head seldom hide anything, and take long to read.
      has_mask |= shape.arrays[i].dtype == Dtype::Bool || steps[1] == 0;
      const std::int64_t of_head = key_cells * (steps[2] != 0 ? query_cells : 1);
      const std::int64_t of_item = of_head * (steps[1] != 0 ? shape.query_heads : 1);
      shader::ScoreArrayParameters& array = sizes.arrays[i];
      array.first_cell = std::exchange(cells, cells + of_item * shape.arrays[i].items);
      array.cell_strides[0] = of_item;
      array.cell_strides[1] = steps[1] != 0 ? of_head : 0;
      array.cell_strides[2] = steps[2] != 0 ? key_cells : 0;
      flash.survey.cells[i] = static_cast<int>(cells - array.first_cell);
    }
    const bool is_literal = shape.score.is_literal;
    if (!has_mask || cells > INT32_MAX || shape.keys < (packs ? long_context : 256) ||
        (is_literal && !shape.repays_survey()))
      return;
    flash.survey.has_cells = true;
    flash.survey.finds[shader::bound_of_q] = flash.survey.finds[shader::bound_of_k] =
        shape.repays_survey() && shape.has_bias();
    flash.survey.finds[shader::bound_of_v] = is_literal;
    flash.survey.finds[shader::bound_of_peaks] = layout.cotangent.has_value();
    survey_bytes = bounds_bytes + 2 * sizeof(float) * cells;
  }

  /// For a grid over so many `heads`, which go through so many `rows` between them.
  void choose_section(std::int64_t heads, std::int64_t rows, const AttentionShape& shape) {
    const std::int64_t bytes = rows * (shape.key_size + shape.value_size) * size_of(shape.dtype);
    constexpr std::int64_t cached_bytes = 16 * mebibyte;
    flash.section =
        static_cast<int>(ceil_div(heads, std::min(ceil_div(bytes, cached_bytes), heads)));
  }

  shader::AttentionParameters sizes;
  shader::FlashParameters flash{};
  std::size_t survey_bytes = 0;
};

class TensorCoreAttention final : public AttentionKernel {
 public:
  explicit TensorCoreAttention(const Device& device)
      : generation_(device.info().generation.value_or(0)), units_(device.info().compute_units) {}

  [[nodiscard]] bool takes(const AttentionShape& shape,
                           const AttentionLayout& layout) const override {
    if (!has_mma(generation_, shape.dtype)) return false;
    const AttentionForm form = AttentionForm::of(shape, layout);
    if (layout.cotangent) {
      // The GEMMs of the decomposition are quicker for large heads of float32.
      const std::int64_t largest = is_half(shape.dtype) || shape.score.must_fuse ? 256 : 128;
      return layout.logsumexp_terms != 0 && shape.head_size() <= largest &&
             backward_tiling(shape, form, FlashPass::Queries) &&
             backward_tiling(shape, form, FlashPass::Keys);
    }
    // Many queries would each unpack the codes again.
    if (shape.queries > few_queries && shape.bits != 0) return false;
    return (shape.queries > few_queries || !layout.is_plain() || repays_packing(shape)) &&
           forward_tiling(shape, form).has_value();
  }

  void encode(Encoder& encoder, const AttentionLaunch& launch) const override {
    AttentionForm form = AttentionForm::of(launch.shape, launch.layout);
    Alignment of_result;
    if (launch.out.buffer != nullptr) of_result.include(launch.out);
    form.is_aligned &= of_result.bytes() == 16;
    if (const std::optional<int> step = launch.layout.bias_step)
      return encode_bias_gradient(encoder, launch, form, *step);
    if (launch.layout.cotangent) return encode_backward(encoder, launch, form);
    encode_forward(encoder, launch, form);
  }

 private:
  /// Whether a few queries do better here than with a threadgroup each, which reads the keys again
  /// for every head.
  [[nodiscard]] bool repays_packing(const AttentionShape& shape) const {
    return shape.queries * shape.sharing() >= 4 &&
           (shape.reach() >= long_context || shape.rows() > 2 * units_);
  }

  /// With fewer keys in a tile, or else fewer rows, until its shared memory fits.
  [[nodiscard]] std::optional<FlashTiling> fitted(const AttentionShape& shape,
                                                  const AttentionForm& form, FlashTiling tiling,
                                                  FlashPass pass) const {
    const std::size_t most_bytes = (generation_ == 75                         ? 64
                                    : generation_ == 80                       ? 163
                                    : generation_ == 90 || generation_ == 100 ? 227
                                                                              : 99) *
                                   kibibyte;
    // Two threadgroups on a compute unit hide each other's waits.
    for (const std::size_t limit :
         {std::min<std::size_t>(most_bytes, 112 * kibibyte), most_bytes}) {
      for (FlashTiling tried = tiling; tried.feature_warps <= 4; tried.feature_warps *= 2) {
        const std::int64_t share = 16 * tried.feature_warps;
        tried.key_features =
            static_cast<int>(round_up(shape.key_size, pass == FlashPass::Forward ? 16 : share));
        tried.value_features = static_cast<int>(round_up(shape.value_size, share));
        for (tried.tile = tiling.tile; tried.tile >= 16; tried.tile /= 2) {
          if (shared_bytes(form, tried, pass) <= limit) return tried;
        }
      }
    }
    return std::nullopt;
  }

  /// The largest with which two threadgroups share a compute unit, and all units have work.
  [[nodiscard]] std::optional<FlashTiling> warpgroup_tiling(const AttentionShape& shape,
                                                            const AttentionForm& form) const {
    if (generation_ != 90 || !is_half(shape.dtype) || !form.is_aligned || shape.bits != 0 ||
        shape.queries < 64 || shape.head_size() > 256)
      return {};
    FlashTiling tiling{.key_features = static_cast<int>(round_up(shape.key_size, 16)),
                       .value_features = static_cast<int>(round_up(shape.value_size, 64)),
                       .is_warpgroup = true};
    const bool may_be_tall = shape.value_size <= 128 && shape.queries > 128 &&
                             shape.reach() >= 4096 && shape.rows() >= 256 * units_;
    for (tiling.strips = may_be_tall ? 2 : 1; tiling.strips > 0; --tiling.strips) {
      for (tiling.tile = tiling.strips == 1 && shape.head_size() <= 64 ? 128 : 64;
           tiling.tile >= 32; tiling.tile /= 2) {
        if (shared_bytes(form, tiling, FlashPass::Forward) <= 113 * kibibyte) return tiling;
      }
    }
    return {};
  }

  [[nodiscard]] std::optional<FlashTiling> forward_tiling(const AttentionShape& shape,
                                                          const AttentionForm& form) const {
    if (const std::optional<FlashTiling> tiling = warpgroup_tiling(shape, form)) return tiling;
    FlashTiling tiling;
    if (shape.queries <= few_queries) {
      tiling.packs = true;
      tiling.feature_warps = 4;
    } else if (shape.value_size > 256) {
      tiling.feature_warps = 4;
    } else if (shape.value_size > 128) {
      tiling.tile = 32;
    } else if (shape.head_size() * size_of(shape.dtype) <= 256 && shape.queries > 128 &&
               shape.rows() >= 256 * units_) {
      tiling.strips = 2;
      tiling.tile = is_half(shape.dtype) ? 64 : 32;
    }
    return fitted(shape, form, tiling, FlashPass::Forward);
  }

  [[nodiscard]] std::optional<FlashTiling> backward_tiling(const AttentionShape& shape,
                                                           const AttentionForm& form,
                                                           FlashPass pass) const {
    const std::int64_t features = shape.key_size + shape.value_size;
    FlashTiling tiling{.feature_warps = pass == FlashPass::Keys && features > 256 ? 2 : 1,
                       .tile = 32};
    if (features <= 128 && is_half(shape.dtype)) {
      const std::int64_t positions = std::min(shape.queries, shape.keys);
      const bool is_large =
          positions > 128 && shape.batch * shape.key_heads * positions >= 256 * units_;
      tiling = is_large ? FlashTiling{.strips = 2, .tile = 32} : FlashTiling{};
    }
    return fitted(shape, form, tiling, pass);
  }

  const Pipeline& pipeline_for(const Encoder& encoder, const AttentionForm& form,
                               const FlashTiling& tiling, FlashPass pass, int step = 0) const {
    const std::uint64_t key = variant_key(
        tiling.key_features / 16, tiling.value_features / 16 * 4 + static_cast<int>(pass),
        tiling.tile / 16 * 8 + tiling.feature_warps,
        (step * 4 + tiling.strips) * 4 + tiling.packs * 2 + tiling.is_warpgroup);
    return passes_.get(encoder, key << 32 | form.key(),
                       [&] { return define_flash_attention(form, tiling, pass, step); });
  }

  /// With the attention's inputs, then `others`, and then the plan.
  static void dispatch(Encoder& encoder, const Pipeline& pipeline, Size3 grid, std::int64_t threads,
                       const AttentionLaunch& launch, std::initializer_list<Arg> others,
                       const FlashPlan& plan, Work work = {}) {
    AttentionArguments args = attention_inputs(launch);
    args.append(others.begin(), others.end());
    args.push_back(Arg::value(plan.sizes));
    args.push_back(Arg::value(plan.flash));
    encoder.commands().dispatch(pipeline, grid, make_size(threads), args, work);
  }

  void encode_survey(Encoder& encoder, const AttentionLaunch& launch, const AttentionForm& form,
                     const FlashPlan& plan, Location found) const {
    if (plan.survey_bytes == 0) return;
    const std::int64_t cells = *std::ranges::max_element(plan.flash.survey.cells);
    const std::int64_t groups = ceil_div(cells, shader::survey_threads / warp_threads);
    dispatch(encoder,
             surveys_.get(encoder, form.key(), [&] { return define_attention_survey(form); }),
             make_size(std::max<std::int64_t>(std::min(groups, 4 * units_), shader::survey_parts),
                       shader::bound_count + launch.shape.score.steps.array_count()),
             shader::survey_threads, launch,
             {launch.layout.cotangent ? launch.logsumexp.read() : unused_argument(*found.buffer),
              found.write()},
             plan);
  }

  void encode_forward(Encoder& encoder, const AttentionLaunch& launch,
                      const AttentionForm& form) const {
    const AttentionShape& shape = launch.shape;
    const FlashTiling tiling = forward_tiling(shape, form).value();
    FlashPlan plan(launch, tiling.packs);
    const std::int64_t heads = shape.batch * shape.query_heads / plan.flash.packed_heads;
    const std::int64_t groups =
        heads * ceil_div<std::int64_t>(shape.queries * plan.flash.packed_heads, tiling.rows());
    plan.choose_section(heads, shape.key_rows(), shape);
    // The number of parts does not follow that of the keys, so a decoder keeps its grid.
    if (shape.reach() >= long_context)
      plan.flash.parts =
          static_cast<int>(std::clamp<std::int64_t>(2 * units_ / groups, 1, most_parts));
    const bool is_split = plan.flash.parts > 1;

    const std::size_t partial_bytes =
        is_split
            ? shape.rows() * plan.flash.parts * (round_up(shape.value_size, 2) + 2) * sizeof(float)
            : 0;
    const std::size_t partials = plan.survey_bytes;
    const Location base =
        partials + partial_bytes != 0 ? encoder.scratch(partials + partial_bytes) : Location{};
    const Arg unused = unused_argument(*launch.q.buffer);
    const Arg out = launch.out.buffer != nullptr ? launch.out.write() : unused;
    const Arg logsumexp = launch.layout.is_plain() ? unused : launch.logsumexp.write();
    encode_survey(encoder, launch, form, plan, base);
    dispatch(encoder, pipeline_for(encoder, form, tiling, FlashPass::Forward),
             make_size(groups, plan.flash.parts), flash_threads, launch,
             {plan.survey_bytes != 0 ? base.read() : unused, out, logsumexp,
              is_split ? (base + partials).write() : unused},
             plan, launch.work());
    if (!is_split) return;
    encoder.commands().dispatch(
        merges_.get(encoder, variant_key(form.dtype, form.is_literal),
                    [&] { return define_attention_merge(form); }),
        make_size(shape.rows(), ceil_div(shape.value_size, flash_threads)),
        make_size(flash_threads,
                  ceil_div<std::int64_t>(plan.flash.parts, shader::parts_for_thread)),
        {(base + partials).read(), out, logsumexp, Arg::value(plan.sizes), Arg::value(plan.flash)});
  }

  /// Takes all the scratch space, and leaves the statistics of each query at its start.
  Location encode_statistics(Encoder& encoder, const AttentionLaunch& launch,
                             const AttentionForm& form, const FlashPlan& plan,
                             std::size_t more_bytes) const {
    const Location scratch = encoder.scratch(statistics_bytes * launch.shape.rows() + more_bytes);
    dispatch(
        encoder,
        statistics_.get(encoder, form.key(), [&] { return define_attention_statistics(form); }),
        make_size(ceil_div(launch.shape.rows(), flash_threads / 8)), flash_threads, launch,
        {launch.cotangent.read(), launch.result.read(), launch.logsumexp.read(), scratch.write(),
         launch.out.write()},
        plan);
    return scratch;
  }

  void encode_backward(Encoder& encoder, const AttentionLaunch& launch,
                       const AttentionForm& form) const {
    const AttentionShape& shape = launch.shape;
    FlashPlan plan(launch, false);
    const Location statistics = encode_statistics(encoder, launch, form, plan, plan.survey_bytes);
    const Location surveyed = statistics + statistics_bytes * shape.rows();
    encode_survey(encoder, launch, form, plan, surveyed);
    for (const FlashPass pass : {FlashPass::Keys, FlashPass::Queries}) {
      const bool by_key = pass == FlashPass::Keys;
      const FlashTiling tiling = backward_tiling(shape, form, pass).value();
      const std::int64_t heads = shape.batch * (by_key ? shape.key_heads : shape.query_heads);
      plan.choose_section(heads, by_key ? shape.rows() : shape.key_rows(), shape);
      dispatch(encoder, pipeline_for(encoder, form, tiling, pass),
               make_size(heads * ceil_div<std::int64_t>(by_key ? shape.keys : shape.queries,
                                                        tiling.rows())),
               flash_threads, launch,
               {launch.cotangent.read(), statistics.read(), surveyed.read(), launch.out.write()},
               plan, by_key ? launch.work() : Work{});
    }
  }

  void encode_bias_gradient(Encoder& encoder, const AttentionLaunch& launch,
                            const AttentionForm& form, int step) const {
    const AttentionShape& shape = launch.shape;
    const FlashTiling tiling = backward_tiling(shape, form, FlashPass::Bias).value();
    const FlashPlan plan(launch, false);
    const AttentionShape::ScoreArray bias = shape.array_of(step);
    const std::int64_t matrices = bias.items * shape.query_heads;
    const std::int64_t tiles = matrices * ceil_div<std::int64_t>(shape.queries, tiling.rows()) *
                               ceil_div<std::int64_t>(shape.keys, tiling.tile);
    const shader::PartSizes sums{
        matrices * shape.queries * shape.keys,
        std::clamp<std::int64_t>(6 * units_ / tiles, 1, shape.batch / bias.items)};
    const Location statistics =
        encode_statistics(encoder, launch, form, plan,
                          sums.parts > 1 ? sums.elements * sums.parts * sizeof(float) : 0);
    const Location partials = statistics + statistics_bytes * shape.rows();
    dispatch(encoder, pipeline_for(encoder, form, tiling, FlashPass::Bias, step),
             make_size(tiles, sums.parts), flash_threads, launch,
             {launch.cotangent.read(), statistics.read(), partials.write(), launch.out.write()},
             plan, launch.work());
    if (sums.parts == 1) return;
    encoder.commands().dispatch(sums_.get(encoder, variant_key(bias.dtype),
                                          [&] { return define_sum_of_parts(bias.dtype); }),
                                make_size(ceil_div(sums.elements, flash_threads)),
                                make_size(flash_threads),
                                {partials.read(), launch.out.write(), Arg::value(sums)});
  }

  int generation_;
  std::int64_t units_;
  PipelineTable passes_;
  PipelineTable surveys_;
  PipelineTable merges_;
  PipelineTable statistics_;
  PipelineTable sums_;
};

KernelDefinition with_plan(KernelDefinition definition, std::string call) {
  definition.arguments.push_back({Arg::Kind::Inline, "AttentionParameters", "sizes"});
  definition.arguments.push_back({Arg::Kind::Inline, "FlashParameters", "flash"});
  definition.max_threads = flash_threads;
  definition.call = std::move(call);
  return definition;
}

}  // namespace

std::unique_ptr<AttentionKernel> make_tensor_core_attention(const Device& device) {
  return std::make_unique<TensorCoreAttention>(device);
}

KernelDefinition define_flash_attention(const AttentionForm& form, const FlashTiling& tiling,
                                        FlashPass pass, int step) {
  using enum Arg::Kind;
  const std::string type = kernel_type(form.dtype);
  const std::string_view inputs = "{inputs, cotangent, statistics, sizes, flash}";
  KernelDefinition definition;
  if (pass == FlashPass::Forward) {
    definition = with_plan(
        form.define("flash_attention", "flash_attention.h",
                    {{Read, "float", "surveyed"},
                     {Write, type, "out"},
                     {Write, "float", "logsumexp"},
                     {Write, "float", "partials"}}),
        "flash_attention<Form, Tiling>(context, memory, inputs, surveyed, out, logsumexp, "
        "partials, sizes, flash)");
  } else if (pass == FlashPass::Bias) {
    definition =
        with_plan(form.define("attention_bias_gradient", "flash_gradients.h",
                              {{Read, type, "cotangent"},
                               {Read, "RowStatistics", "statistics"},
                               {Write, "float", "partials"},
                               {Write, "uint8", "out"}}),
                  fmt::format("flash_bias_gradient<{}, Form>(context, memory, {}, out, partials)",
                              step, inputs));
  } else {
    definition = with_plan(
        form.define(pass == FlashPass::Keys ? "attention_gradient" : "attention_query_gradient",
                    "flash_gradients.h",
                    {{Read, type, "cotangent"},
                     {Read, "RowStatistics", "statistics"},
                     {Read, "float", "surveyed"},
                     {Write, type, "out"}}),
        fmt::format("flash_gradients<Form>(context, memory, {}, surveyed, out)", inputs));
  }
  definition.declarations += fmt::format("using Tiling = FlashTiling<{}, {}, {}, {}, {}, {}>;",
                                         tiling.key_features, tiling.value_features, tiling.strips,
                                         tiling.feature_warps, tiling.tile, tiling.packs);
  definition.shared_type =
      pass == FlashPass::Forward
          ? "ForwardTiles<Form, Tiling>"
          : fmt::format("BackwardTiles<Form, Tiling, {}>", pass == FlashPass::Keys);
  if (tiling.is_warpgroup) {
    definition.header = "flash_warpgroup.h";
    definition.declarations +=
        fmt::format("struct Scores {{\n{}}};\nstruct Values {{\n{}}};\n",
                    cuda::wgmma_function({form.dtype, tiling.tile}),
                    cuda::wgmma_function({form.dtype, tiling.value_features, true, true, false}));
    definition.shared_type = "WarpgroupTiles<Form, Tiling, Scores, Values>";
  }
  if (tiling.packs) definition.resident_groups = 2;
  definition.dynamic_shared_bytes = static_cast<std::uint32_t>(shared_bytes(form, tiling, pass));
  return definition;
}

KernelDefinition define_attention_survey(const AttentionForm& form) {
  KernelDefinition definition = with_plan(
      form.define("attention_survey", "flash_survey.h",
                  {{Arg::Kind::Read, "float", "logsumexp"}, {Arg::Kind::Write, "float", "found"}}),
      "survey_attention(context, memory, inputs, logsumexp, found, sizes, flash.survey)");
  definition.shared_type = "MaximaOfWarps";
  definition.max_threads = shader::survey_threads;
  return definition;
}

KernelDefinition define_attention_merge(const AttentionForm& form) {
  const std::string type = kernel_type(form.dtype);
  KernelDefinition definition = with_plan(
      {.label = fmt::format("attention_merge_{}", name_of(form.dtype)),
       .header = "flash_attention.h",
       .arguments = {{Arg::Kind::Read, "float", "partials"},
                     {Arg::Kind::Write, type, "out"},
                     {Arg::Kind::Write, "float", "logsumexp"}},
       .shared_type = "PartSums",
       .call = {}},
      fmt::format("merge_parts<{}, {}>(context, memory, partials, out, logsumexp, sizes, flash)",
                  type, form.is_literal));
  definition.max_threads = flash_threads * most_parts / shader::parts_for_thread;
  return definition;
}

KernelDefinition define_attention_statistics(const AttentionForm& form) {
  using enum Arg::Kind;
  const std::string type = kernel_type(form.dtype);
  return with_plan(form.define("attention_statistics", "flash_gradients.h",
                               {{Read, type, "cotangent"},
                                {Read, type, "result"},
                                {Read, "float", "logsumexp"},
                                {Write, "RowStatistics", "statistics"},
                                {Write, type, "out"}}),
                   "find_statistics(context, memory, inputs, cotangent, result, logsumexp, "
                   "statistics, out, sizes, flash)");
}

KernelDefinition define_sum_of_parts(Dtype dtype) {
  return {.label = fmt::format("sum_of_parts_{}", name_of(dtype)),
          .header = "flash_gradients.h",
          .arguments = {{Arg::Kind::Read, "float", "partials"},
                        {Arg::Kind::Write, kernel_type(dtype), "out"},
                        {Arg::Kind::Inline, "PartSizes", "sizes"}},
          .max_threads = flash_threads,
          .call = "sum_parts(memory, partials, out, sizes)"};
}

}  // namespace ferrule::detail
