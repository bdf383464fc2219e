// Launches the kernels of recurrence.device.h and recurrence_gradient.device.h.
#include "kernels/gpu/recurrence/recurrence.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>

#include "base/sizes.h"
#include "kernels/gpu/codegen/parameter_block.h"
#include "kernels/gpu/reduce/teams.h"

namespace ferrule::detail {
namespace {

using In = RecurrenceOperand;
using Layout = shader::RecurrenceLayout;
using Pass = RecurrencePass;

/// A warp holds a row of the state, with 16 columns in each thread. With a and b, a tile of four
/// positions has room for only half as many.
constexpr std::int64_t largest_key = 512;
/// What Metal gives a threadgroup.
constexpr int most_shared_bytes = 32 * 1024;

int block_rows(const RecurrenceVariant& variant) {
  return Layout::threads / variant.lanes * variant.rows;
}

/// At least `sizeof(RecurrenceTile)`.
int shared_bytes(const RecurrenceVariant& variant) {
  const int vectors = (variant.rule == RecurrenceRule::LowRank ? 4 : 2) +
                      (variant.gate == RecurrenceGate::Channel ? 1 : 0);
  return 16 * variant.tile * (vectors * variant.lanes * variant.pieces + block_rows(variant));
}

/// Whether whatever has a number for each column can move in pieces of four.
bool is_aligned(const RecurrenceLaunch& launch) {
  Alignment narrow;
  Alignment wide;
  const auto include = [&](const Operand& operand, bool is_wide) {
    Alignment& alignment = is_wide ? wide : narrow;
    const auto bytes = static_cast<std::int64_t>(is_wide ? 4 : size_of(launch.shape.dtype));
    alignment.include(operand.data);
    for (int axis = 0; axis < 3; ++axis) alignment.include(2, operand.strides[axis] * bytes);
  };
  for (std::size_t i = 0; i < launch.shape.operand_count(); ++i) {
    const bool is_by_head = i == In::decay && launch.shape.gate == RecurrenceGate::Head;
    if (!RecurrenceShape::is_by_row(i) && !is_by_head)
      include(launch.operands[i], i == In::decay || i == In::state);
  }
  if (launch.gradient) include(launch.gradient->of_state, true);
  if (launch.state) wide.include(*launch.state);
  return launch.shape.key_size % 4 == 0 && wide.bytes() == 16 &&
         narrow.bytes() >= 4 * size_of(launch.shape.dtype);
}

RecurrenceVariant choose_variant(const RecurrenceLaunch& launch, int compute_units) {
  const RecurrenceShape& shape = launch.shape;
  RecurrenceVariant variant{Pass::Forward, shape.dtype, shape.rule, shape.gate};
  // More lanes would spend more on the sums across them, and fewer would leave the device idle.
  const auto row_pieces = static_cast<unsigned>(ceil_div<std::int64_t>(shape.key_size, 4));
  variant.lanes =
      static_cast<int>(std::bit_ceil(std::max(std::min(row_pieces, 8U), (row_pieces + 3) / 4)));
  variant.pieces = ceil_div(static_cast<int>(row_pieces), variant.lanes);
  // Two rows halve what a thread reads of the tile, where that still leaves each unit some work.
  variant.rows = 2;
  const std::int64_t blocks = shape.batch * shape.rows() / block_rows(variant);
  if (variant.lanes < 8 || 4 * blocks < 3 * compute_units ||
      shape.rows() / shape.units() < block_rows(variant))
    variant.rows = 1;
  variant.tile = shape.length == 1 && !launch.gradient ? 1 : Layout::interval;
  while (shared_bytes(variant) > most_shared_bytes) variant.tile /= 2;
  variant.is_aligned = is_aligned(launch);
  return variant;
}

Layout layout_of(const RecurrenceLaunch& launch, const RecurrenceVariant& variant) {
  const RecurrenceShape& shape = launch.shape;
  Layout layout{};
  const auto set_strides = [&](std::size_t place, const Operand& operand) {
    layout.strides[place] = {operand.strides[0], operand.strides[1], operand.strides[2]};
  };
  for (std::size_t i = 0; i < shape.operand_count(); ++i) {
    set_strides(i, launch.operands[i]);
    layout.gradient_offsets[i] = shape.gradient_offset(i);
  }
  if (launch.gradient) {
    set_strides(Layout::of_outputs, launch.gradient->of_outputs);
    set_strides(Layout::of_state, launch.gradient->of_state);
  }
  layout.gradient_size = shape.gradient_size();
  layout.batch = shape.batch;
  layout.length = static_cast<int>(shape.length);
  layout.intervals = ceil_div<int>(layout.length, Layout::interval);
  layout.parts = 1;
  layout.part_length = layout.length;
  layout.heads = static_cast<int>(shape.heads);
  layout.heads_of_key = static_cast<int>(shape.heads / shape.key_heads);
  layout.key_size = static_cast<int>(shape.key_size);
  layout.value_size = static_cast<int>(shape.value_size);
  layout.rows = static_cast<int>(shape.rows());
  layout.unit_rows = static_cast<int>(shape.rows() / shape.units());
  layout.unit_blocks = ceil_div(layout.unit_rows, block_rows(variant));
  layout.item_blocks = static_cast<int>(shape.units()) * layout.unit_blocks;
  layout.has_outputs = launch.outputs.has_value();
  layout.has_state = launch.state.has_value();
  return layout;
}

const Pipeline& pipeline_of(Encoder& encoder, const PipelineTable& table,
                            const RecurrenceVariant& variant) {
  return table.get(encoder, variant.key(), [&] { return define_recurrence(variant); });
}

/// Sets the layout's parts, and gives their summaries if it has several. See Note [Parts of a
/// recurrence].
std::optional<Location> encode_summaries(Encoder& encoder, const PipelineTable& table,
                                         const RecurrenceLaunch& launch, RecurrenceVariant variant,
                                         Layout& layout) {
  constexpr std::int64_t elements_for_a_unit = 8192;  // Of the state. Measured on an H200.
  constexpr std::int64_t shortest_part = 64;
  // Parts nearly double the work, and each goes through the summaries of all before it.
  constexpr std::int64_t fewest_parts = 4;
  constexpr std::int64_t most_parts = 16;
  const RecurrenceShape& shape = launch.shape;
  const std::int64_t elements = shape.batch * shape.rows() * shape.key_size;
  const std::int64_t parts =
      std::min({elements_for_a_unit * encoder.device().info().compute_units / elements,
                shape.length / shortest_part, most_parts});
  if (shape.rule != RecurrenceRule::Additive || parts < fewest_parts) return std::nullopt;
  layout.part_length =
      static_cast<int>(round_up<std::int64_t>(ceil_div(shape.length, parts), Layout::interval));
  layout.parts = ceil_div(layout.length, layout.part_length);
  const Location summaries = encoder.scratch(2 * elements * layout.parts * sizeof(float));
  variant.pass = Pass::Summaries;
  dispatch_recurrence(encoder, pipeline_of(encoder, table, variant),
                      shape.batch * layout.parts * layout.item_blocks, launch, {summaries.write()},
                      layout);
  return summaries;
}

void encode_gradient(Encoder& encoder, const PipelineTable& table, const RecurrenceLaunch& launch,
                     const RecurrenceLaunch::Gradient& gradient, RecurrenceVariant variant,
                     const Layout& layout) {
  const RecurrenceShape& shape = launch.shape;
  const std::int64_t intervals = shape.batch * layout.intervals;
  const std::size_t row_bytes = intervals * shape.rows() * sizeof(float);
  const std::size_t state_bytes = round_up<std::size_t>(row_bytes * shape.key_size, 256);
  const Location states =
      encoder.scratch(2 * state_bytes + row_bytes * Layout::terms * Layout::interval);
  const Location cotangents = states + state_bytes;
  const Location terms = cotangents + state_bytes;
  const std::int64_t blocks = shape.batch * layout.item_blocks;
  variant.pass = Pass::States;
  dispatch_recurrence(encoder, pipeline_of(encoder, table, variant), blocks, launch,
                      {states.write(), terms.write()}, layout);
  variant.pass = Pass::Cotangents;
  dispatch_recurrence(
      encoder, pipeline_of(encoder, table, variant), blocks, launch,
      {gradient.of_state.data.read(), cotangents.write(), terms.write(), gradient.out.write()},
      layout);
  dispatch_recurrence(
      encoder, pipeline_of(encoder, table, {Pass::Columns, shape.dtype, shape.rule, shape.gate}),
      ceil_div<std::int64_t>(intervals * shape.heads * shape.key_size, Layout::threads), launch,
      {states.read(), cotangents.read(), terms.read(), gradient.out.write()}, layout);
}

}  // namespace

bool suits_recurrence_kernel(const RecurrenceShape& shape) {
  constexpr std::int64_t most = INT32_MAX / 2;
  return shape.key_size <=
             (shape.rule == RecurrenceRule::LowRank ? largest_key / 2 : largest_key) &&
         shape.length <= most && shape.batch * shape.rows() <= most;
}

void encode_recurrence(Encoder& encoder, const PipelineTable& table,
                       const RecurrenceLaunch& launch) {
  const DeviceInfo& device = encoder.device().info();
  const RecurrenceVariant variant = choose_variant(launch, device.compute_units);
  Layout layout = layout_of(launch, variant);
  if (launch.gradient)
    return encode_gradient(encoder, table, launch, *launch.gradient, variant, layout);
  std::optional<Location> state = launch.state;
  std::optional<Location> summaries;
  if (suits_chunks(launch, device)) {
    // A chunk's matmuls spread what is not finite to its earlier positions. The last state shows
    // it.
    state = encode_in_chunks(encoder, table, launch, layout);
    layout.only_repairs = true;
  } else {
    summaries = encode_summaries(encoder, table, launch, variant, layout);
  }
  // The result that is not wanted is not touched.
  const Location& written = state ? *state : launch.outputs.value();
  dispatch_recurrence(encoder, pipeline_of(encoder, table, variant),
                      launch.shape.batch * layout.parts * layout.item_blocks, launch,
                      {summaries ? summaries->read() : unused_argument(*written.buffer),
                       launch.outputs.value_or(written).write(), written.write()},
                      layout);
}

void dispatch_recurrence(Encoder& encoder, const Pipeline& pipeline, std::int64_t groups,
                         const RecurrenceLaunch& launch, std::initializer_list<Arg> more,
                         const Layout& layout) {
  const Arg unused = unused_argument(*launch.operands[In::k].data.buffer);
  SmallVector<Arg, 14> args;
  for (std::size_t i = 0; i < In::most; ++i)
    args.push_back(i < launch.shape.operand_count() ? launch.operands[i].data.read() : unused);
  args.push_back(launch.gradient ? launch.gradient->of_outputs.data.read() : unused);
  for (const Arg& arg : more) args.push_back(arg);
  args.push_back(Arg::value(layout));
  encoder.commands().dispatch(pipeline, make_size(groups), make_size(Layout::threads),
                              {args.data(), args.size()},
                              layout.only_repairs ? Work{} : launch.work());
}

KernelDefinition define_recurrence_pass(std::string_view label, Dtype dtype, std::string_view body,
                                        std::initializer_list<KernelArgument> more) {
  using enum Arg::Kind;
  const std::string type = kernel_type(dtype);
  KernelDefinition definition{
      .label = fmt::format("{}_{}", label, name_of(dtype)),
      .header = "recurrence.h",
      .arguments = {{Read, type, "q"},
                    {Read, type, "k"},
                    {Read, type, "v"},
                    {Read, "float", "decay"},
                    {Read, "float", "rate"},
                    {Read, "float", "state"},
                    {Read, type, "a"},
                    {Read, type, "b"},
                    {Read, type, "of_outputs"}},
      .max_threads = Layout::threads,
      .call = fmt::format("{}(context, memory, RecurrenceInputs<{}>{{q, k, v, decay, rate, state, "
                          "a, b, of_outputs}}",
                          body, type)};
  for (const KernelArgument& argument : more) {
    definition.arguments.push_back(argument);
    definition.call += ", " + argument.name;
  }
  definition.arguments.push_back({Inline, "RecurrenceLayout", "layout"});
  definition.call += ", layout)";
  return definition;
}

KernelDefinition define_recurrence(const RecurrenceVariant& variant) {
  using enum Arg::Kind;
  const auto rule = static_cast<int>(variant.rule);
  const auto gate = static_cast<int>(variant.gate);
  const std::string type = kernel_type(variant.dtype);
  const auto define = [&](std::string_view label, std::string_view body,
                          std::initializer_list<KernelArgument> more) {
    KernelDefinition definition = define_recurrence_pass(label, variant.dtype, body, more);
    if (variant.pass >= Pass::States) definition.header = "recurrence_gradient.h";
    if (variant.pass == Pass::Columns) return definition;
    definition.shared_type =
        fmt::format("RecurrenceTile<RecurrenceForm<{}, {}, {}, {}, {}, {}, {}, {}, {}>>", type,
                    rule, gate, variant.lanes, variant.pieces, variant.rows, variant.tile,
                    variant.is_aligned, variant.pass == Pass::Cotangents);
    return definition;
  };
  switch (variant.pass) {
    case Pass::Summaries:
      return define("recurrence_summaries", "summarize_part", {{Write, "float", "summaries"}});
    case Pass::States:
      return define("recurrence_states", "keep_states",
                    {{Write, "float", "states"}, {Write, "float", "terms"}});
    case Pass::Cotangents:
      return define("recurrence_cotangents", "keep_cotangents",
                    {{Read, "float", "of_state"},
                     {Write, "float", "cotangents"},
                     {Write, "float", "terms"},
                     {Write, "float", "gradient"}});
    case Pass::Columns:
      return define("recurrence_columns", fmt::format("sum_down_columns<{}, {}>", rule, gate),
                    {{Read, "float", "states"},
                     {Read, "float", "cotangents"},
                     {Read, "float", "terms"},
                     {Write, "float", "gradient"}});
    default:
      return define(
          "recurrence", "run_recurrence",
          {{Read, "float", "summaries"}, {Write, type, "outputs"}, {Write, "float", "last"}});
  }
}

}  // namespace ferrule::detail
