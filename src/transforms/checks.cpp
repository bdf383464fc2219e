#include "transforms/checks.h"

#include <algorithm>
#include <cmath>

#include "ferrule/fast.h"
#include "ferrule/ops.h"
#include "graph/nodes.h"
#include "graph/subgraph.h"
#include "ops/checks.h"
#include "ops/composites.h"
#include "ops/fft/plain_fft.h"
#include "ops/linalg_routine.h"
#include "ops/quantized/quantized_matmul.h"
#include "ops/recurrence/recurrence.h"
#include "ops/reduce/selection.h"

namespace ferrule::detail {
namespace {

using Inputs = std::span<const Array>;

bool is_like(const Array& a, const Op& op) {
  return a.dtype() == op.dtype && a.shape() == op.shape;
}

bool is_sound_map(const Op& op, Inputs in) {
  const MapRow& row = row_of(op.as<MapAttributes>().op);
  const auto fits = [&](const Array& a) { return broadcasts_to(a.shape(), op.shape); };
  if (in.size() != static_cast<std::size_t>(row.arity) || !std::all_of(in.begin(), in.end(), fits))
    return false;
  const Dtype first = in.front().dtype();
  const Dtype last = in.back().dtype();
  switch (row.op) {
    case MapOp::Cast: return true;
    case MapOp::Imag: return last == Dtype::Complex64 && op.dtype == Dtype::Float32;
    case MapOp::MakeComplex:
      return first == last && last == Dtype::Float32 && op.dtype == Dtype::Complex64;
    case MapOp::RandomWord:
      return first == Dtype::UInt64 && in[1].dtype() == last && last == Dtype::UInt32 &&
             op.dtype == last;
    case MapOp::Select: return first == Dtype::Bool && in[1].dtype() == last && op.dtype == last;
    default:
      return first == last && accepts(row.op, last) &&
             op.dtype == (row.dtype_rule == DtypeRule::Compare ? Dtype::Bool : last);
  }
}

bool is_inside(const Op& op, const Shape& window_shape, const Shape& whole) {
  const Window window = window_of(op, window_shape);
  if (window_shape.size() != whole.size() || window.starts.size() != whole.size()) return false;
  for (std::size_t axis = 0; axis < whole.size(); ++axis) {
    const std::int64_t start = window.starts[axis];
    const std::int64_t end = checked_sum(
        "import", start, checked_product("import", window_shape[axis] - 1, window.steps[axis]));
    if (std::min(start, end) < 0 || std::max(start, end) >= whole[axis]) return false;
  }
  return true;
}

bool is_sound_indexing(const Op& op, Inputs in) {
  const Indexing indexing = indexing_of(op, in);
  const Shape& table = in[0].shape();
  const Shape& domain = indexing.shape;
  const Inputs indices = indexing.indices;
  if (indices.size() > 16 || indexing.indexed_axes.size() != indices.size() ||
      indexing.walked_axes.size() != domain.size())
    return false;
  std::vector<int> uses(table.size());
  const auto use = [&](int axis) {
    return axis >= 0 && axis < std::ssize(table) && ++uses[axis] == 1;
  };
  if (!std::ranges::all_of(indexing.indexed_axes, use)) return false;
  for (std::size_t i = 0; i < domain.size(); ++i) {
    const int axis = indexing.walked_axes[i];
    if (axis != -1 && (!use(axis) || (table[axis] != 1 && table[axis] != domain[i]))) return false;
  }
  return std::count(uses.begin(), uses.end(), 1) == static_cast<std::ptrdiff_t>(uses.size()) &&
         std::all_of(indices.begin(), indices.end(), [&](const Array& index) {
           return is_integer(index.dtype()) && index.itemsize() >= 4 &&
                  index.dtype() != Dtype::UInt64 && broadcasts_to(index.shape(), domain);
         });
}

bool is_sound_scatter(const Op& op, Inputs in) {
  const ScatterOp code = op.as<ScatterAttributes>().op;
  const bool orders = code == ScatterOp::Max || code == ScatterOp::Min;
  return (code >= ScatterOp::Overwrite || size_of(op.dtype) >= 4) &&
         !(orders && op.dtype == Dtype::Complex64) && is_like(in[0], op) &&
         in[1].dtype() == op.dtype && is_sound_indexing(op, in);
}

// The user's own ops check the rest.

bool is_sound(const RopeParameters& rope, Inputs in) {
  if (in.size() < 1U + rope.has_offsets || in.size() > 2U + rope.has_offsets) return false;
  const std::optional<Array> frequencies =
      rope.has_frequencies(in.size()) ? std::optional(in[1]) : std::nullopt;
  fast::rope(in[0], rope.rotated, rope.interleaved,
             frequencies ? std::nullopt : std::optional(rope.base), rope.scale,
             rope.has_offsets ? fast::RopeOffset(in.back()) : rope.offset, frequencies);
  return in[0].ndim() == 4 &&
         (!frequencies || frequencies->dtype() == working_dtype(in[0].dtype())) &&
         (!rope.has_offsets || in.back().dtype() == Dtype::Int32 ||
          in.back().dtype() == Dtype::Int64);
}

bool is_sound(const ScoreFunction& score) {
  const auto is_known = [](const ScoreStep& step) {
    return step.op >= ScoreOp::Scale && step.op <= ScoreOp::Array && !std::isnan(step.value);
  };
  return score.steps.count >= 0 && score.steps.count <= most_score_steps &&
         std::ranges::all_of(score.steps, is_known) &&
         score.steps.array_count() <= most_score_arrays && score.window >= 0 &&
         !(score.is_literal && (score.causal || score.window != 0 || score.has_sinks));
}

bool is_sound(const AttentionParameters& attention, Inputs in) {
  if (!is_sound(attention) || in.size() != attention.input_count()) return false;
  const Dtype dtype = in[0].dtype();
  fast::scaled_dot_product_attention(in[0], in[1], in[2], 1);
  const auto is_score_array = [&](const Array& a) {
    Shape scores{in[0].shape(0), in[0].shape(1), in[0].shape(2), in[1].shape(2)};
    if (a.ndim() == 4 && a.shape(0) > 0 && scores[0] % a.shape(0) == 0) scores[0] = a.shape(0);
    return broadcasts_to(a.shape(), scores) &&
           (a.dtype() == Dtype::Bool || a.dtype() == dtype || a.dtype() == working_dtype(dtype));
  };
  return in[1].dtype() == dtype && in[2].dtype() == dtype &&
         std::ranges::all_of(in.subspan(3, attention.steps.array_count()), is_score_array) &&
         (!attention.has_sinks || (in.back().shape() == Shape{in[0].shape(1), 1, 1} &&
                                   in.back().dtype() == working_dtype(dtype)));
}

bool is_result_of(const AttentionParameters& attention, Inputs in, const Array& result) {
  return is_sound(attention, in) && result.dtype() == in[0].dtype() &&
         result.shape() == composite_of(in, attention).shape();
}

bool is_sound(const AttentionLogsumexpParameters& logsumexp, Inputs in) {
  return !in.empty() && (logsumexp.terms == 1 || logsumexp.terms == 2) &&
         is_result_of(logsumexp, in.first(in.size() - 1), in.back());
}

bool is_sound(const AttentionGradientParameters& gradient, Inputs in) {
  const AttentionParameters& attention = gradient;
  if (!is_sound(attention)) return false;
  const std::size_t count = attention.input_count();
  if (in.size() <= count || !is_sound(attention, in.first(count))) return false;
  const auto has_rows = [&](const Array& a, std::int64_t length, Dtype dtype) {
    return a.dtype() == dtype &&
           a.shape() == Shape{in[0].shape(0), in[0].shape(1), in[0].shape(2), length};
  };
  if (!has_rows(in[count], in[2].shape(3), in[0].dtype())) return false;
  return in.size() == count + 1 ||
         (in.size() == count + 3 && is_result_of(attention, in.first(count), in[count + 1]) &&
          (has_rows(in.back(), 1, Dtype::Float32) || has_rows(in.back(), 2, Dtype::Float32)));
}

bool is_sound(const AttentionBiasGradientParameters& gradient, Inputs in) {
  const AttentionParameters& attention = gradient;
  return is_sound(AttentionGradientParameters{attention}, in) && gradient.step >= 0 &&
         gradient.step < gradient.steps.count &&
         gradient.steps[gradient.step].op == ScoreOp::Array &&
         in[3 + gradient.steps.arrays_before(gradient.step)].dtype() != Dtype::Bool;
}

bool is_sound(const StackedQuantizedMatmulParameters& product, Inputs in) {
  if (in.size() != 4 || product.format.coding != Coding::Affine) return false;
  const Dtype dtype = in[0].dtype();
  const Array weights = unpacked_weights(in.subspan(1), product.format, dtype);
  return is_floating(dtype) && in[0].ndim() >= 2 && weights.ndim() > 2 &&
         weights.shape(product.is_transposed ? -1 : -2) == in[0].shape(-1) &&
         in[2].dtype() == dtype && in[3].dtype() == dtype;
}

bool is_sound(const QuantizedMatmulParameters& product, Inputs in) {
  const QuantizedFormat format = product.format;
  if (format.coding > Coding::Plain ||
      in.size() != 1U + format.parts() + (product.has_indices ? 2 : 0))
    return false;
  const Dtype dtype = in[0].dtype();
  const auto is_of_dtype = [&](const Array& a) { return a.dtype() == dtype; };
  const auto is_index = [&](const Array& a) {
    return a.dtype() == Dtype::UInt32 && a.shape() == Shape{in.back().size()};
  };
  const Array weights = unpacked_weights(in.subspan(1, format.parts()), format, dtype);
  return is_floating(dtype) && (product.has_indices ? in[0].ndim() == 3 : in[0].ndim() >= 2) &&
         weights.ndim() == 2 + product.has_indices &&
         weights.shape(product.across_groups ? -2 : -1) == in[0].shape(-1) &&
         is_of_dtype(weights) &&
         (!format.has_biases() || (is_of_dtype(in[2]) && is_of_dtype(in[3]))) &&
         (!product.has_indices || std::all_of(in.end() - 2, in.end(), is_index));
}

bool is_sound(const MaskedMatmulParameters& product, Inputs in) {
  const std::int64_t size = product.block_size;
  if (in.size() != 3 || in[0].ndim() != 3 || in[1].ndim() != 3 || !is_floating(in[0].dtype()) ||
      in[0].dtype() != in[1].dtype() || in[0].shape(0) != in[1].shape(0) ||
      in[0].shape(2) != in[1].shape(1))
    return false;
  const std::int64_t count = in[0].shape(0);
  if (size == 0) return in[2].dtype() == Dtype::Int64 && in[2].shape() == Shape{count, 2};
  return (size == 32 || size == 64) && in[2].dtype() == Dtype::Bool &&
         in[2].shape() == Shape{count, ceil_div(in[0].shape(1), size),
                                ceil_div(in[1].shape(2), size), ceil_div(in[0].shape(2), size)};
}

bool is_sound(const ConvolutionParameters& convolution, Inputs in) {
  const ConvolutionShape& shape = convolution.shape;
  using enum ConvolutionPass;
  check_shape("import", shape.result_shape());
  const auto is_in_range = [](const ConvolutionAxis& axis) {
    return std::min({axis.taps, axis.output, axis.stride, axis.dilation}) > 0 &&
           std::min(axis.input, axis.padding) >= 0 &&
           std::max({axis.taps, axis.output, axis.stride, axis.dilation, axis.padding}) <=
               INT32_MAX;
  };
  return in.size() == 2 && is_floating(shape.dtype) && in[0].dtype() == shape.dtype &&
         in[1].dtype() == shape.dtype && shape.groups > 0 && shape.channels % shape.groups == 0 &&
         shape.filters % shape.groups == 0 &&
         std::all_of(shape.axes.begin(), shape.axes.end(), is_in_range) &&
         shape.pass <= WeightGradient &&
         in[0].shape() ==
             (shape.pass == InputGradient ? shape.output_shape() : shape.input_shape()) &&
         in[1].shape() ==
             (shape.pass == WeightGradient ? shape.output_shape() : shape.weights_shape());
}

bool is_sound(const FftParameters& fft, Inputs in) {
  const FftShape& shape = fft.shape;
  if (shape.kind > FftKind::RealInverse || shape.rank < 1 ||
      shape.rank > (shape.kind == FftKind::RealInverse || shape.inner != 1 ? 1 : 3))
    return false;
  const Array& a = in[0];
  const int first = a.ndim() - 1 - shape.rank;
  return in.size() == 1 && first >= 1 && a.shape(-1) == shape.inner &&
         shape.lengths[shape.rank - 1] >= 1 && a.shape(-2) <= input_length(shape) &&
         std::equal(a.shape().begin() + first, a.shape().end() - 2, shape.lengths.begin()) &&
         (a.dtype() == Dtype::Float32
              ? shape.kind != FftKind::RealInverse
              : a.dtype() == Dtype::Complex64 && shape.kind != FftKind::RealForward);
}

bool is_sound(const LinalgParameters& linalg, Inputs in) {
  return suits_routine(in, linalg.routine);
}

bool is_sound(const RecurrenceParameters& recurrence, Inputs in) {
  return suits_recurrence(in, recurrence);
}

bool is_sound(const SelectionParameters& selection, Inputs in) {
  return in.size() == 1 && in[0].ndim() >= 2 && in[0].dtype() != Dtype::Complex64 &&
         selection.kind <= SelectionKind::Largest && selection.kth >= 0 &&
         selection.kth < in[0].shape(-1) && in[0].shape(-1) < UINT32_MAX;
}

template <typename Rule>
struct UsersRule {
  Rule rule;

  template <typename... Arguments>
  Arrays operator()(const Arguments&... arguments) const {
    return rule(arguments...);
  }
};
using UsersVjp = UsersRule<decltype(CustomRules::vjp)>;
using UsersJvp = UsersRule<decltype(CustomRules::jvp)>;

}  // namespace

bool is_sound(const Op& op, Inputs in) {
  check_shape("import", op.shape);
  const bool is_unary = in.size() == 1;
  const auto is_axis = [&](int axis) { return axis >= 0 && axis < in[0].ndim(); };
  const auto has_own_dtype = [&](const Array& a) { return a.dtype() == op.dtype; };
  const bool keeps_dtype = !in.empty() && std::all_of(in.begin(), in.end(), has_own_dtype);
  if (element_count(op.shape) == 0 ||
      std::any_of(in.begin(), in.end(), [](const Array& a) { return a.size() == 0; }))
    return false;
  switch (op.kind) {
    case Kind::Constant:
      return in.empty() && (op.dtype != Dtype::Bool || op.as<ConstantAttributes>().bits <= 1);
    case Kind::Iota:
      return in.empty() && op.shape.size() == 1 &&
             (op.dtype == Dtype::Int32 || op.dtype == Dtype::Int64);
    case Kind::Map: return is_sound_map(op, in);
    case Kind::Reduce:
      return is_unary && keeps_dtype && in[0].shape().size() == op.shape.size() &&
             (op.as<ReduceAttributes>().op < ReduceOp::Max
                  ? is_inexact(op.dtype) || size_of(op.dtype) >= 4
                  : op.dtype != Dtype::Complex64);
    case Kind::ArgReduce:
      return is_unary && is_axis(op.as<ArgReduceAttributes>().axis) &&
             in[0].dtype() != Dtype::Complex64;
    case Kind::Scan:
      return is_unary && is_axis(op.as<ScanAttributes>().axis) &&
             accepts(op.as<ScanAttributes>().op, in[0].dtype());
    case Kind::ArgSort:
      return is_unary && in[0].ndim() > 0 && is_like(argsort(in[0]), op) &&
             in[0].dtype() != Dtype::Complex64;
    case Kind::Reshape: return is_unary && in[0].size() == element_count(op.shape);
    case Kind::Mark: return is_unary;
    case Kind::Transpose: {
      const Axes& order = op.as<TransposeAttributes>().order;
      return is_unary && !order.empty() && std::ranges::all_of(order, is_axis) &&
             is_like(transpose(in[0], order), op);
    }
    case Kind::Broadcast: return is_unary && broadcasts_to(in[0].shape(), op.shape);
    case Kind::Slice: return is_unary && is_inside(op, op.shape, in[0].shape());
    case Kind::Alias: {
      const auto& [strides, offset_bytes] = op.as<AliasAttributes>();
      const auto item = static_cast<std::int64_t>(size_of(op.dtype));
      return is_unary && (!keeps_dtype ||
                          (offset_bytes % item == 0 &&
                           is_like(as_strided(in[0], op.shape, strides, offset_bytes / item), op)));
    }
    case Kind::SliceUpdate:
      return in.size() == 2 && keeps_dtype && is_inside(op, in[1].shape(), in[0].shape());
    case Kind::Concatenate: {
      const int axis = op.as<ConcatenateAttributes>().axis;
      return keeps_dtype && is_axis(axis) && is_like(concatenate({in.begin(), in.end()}, axis), op);
    }
    case Kind::Gather: return !in.empty() && is_sound_indexing(op, in);
    case Kind::Scatter: return in.size() >= 2 && is_sound_scatter(op, in);
    case Kind::Matmul:
      return in.size() == 2 && keeps_dtype && is_floating(op.dtype) &&
             std::min(in[0].ndim(), in[1].ndim()) >= 2 && is_like(matmul(in[0], in[1]), op);
    case Kind::Composite:
      return !in.empty() &&
             std::visit([&](const auto& parameters) { return is_sound(parameters, in); },
                        op.as<CompositeAttributes>().parameters);
    default: return false;  // No file has the other kinds.
  }
}

bool is_sound(const Subgraph& subgraph, std::span<const Array> inputs) {
  using enum Subgraph::Form;
  const bool is_cond = subgraph.form == Cond;
  const bool has_state = subgraph.form == Scan || subgraph.form == While;
  if (subgraph.graphs.size() != (is_cond ? 2 : 1) || subgraph.first_constant() > inputs.size() ||
      (subgraph.form == Scan ? subgraph.length < 1 : subgraph.sequence_count != 0) ||
      (!has_state && subgraph.state_count != 0))
    return false;
  const auto is_same = [](const ArraySpec& a, const ArraySpec& b) {
    return a.dtype == b.dtype && a.shape == b.shape;
  };
  const auto outputs_of = [](const TracedGraph& graph) {
    const std::vector<ArraySpec> specs = specs_of(graph);
    std::vector<ArraySpec> outputs;
    outputs.reserve(graph.outputs.size());
    for (const ValueId id : graph.outputs) outputs.push_back(specs[id]);
    return outputs;
  };
  std::vector<ArraySpec> given;
  for (const Array& input : inputs) given.push_back({input.shape(), input.dtype()});
  for (ArraySpec& sequence :
       std::span(given).subspan(subgraph.state_count, subgraph.sequence_count)) {
    if (sequence.shape.empty() || sequence.shape[0] != subgraph.length) return false;
    sequence.shape = without_first_axis(sequence.shape);
  }
  const std::vector<ArraySpec> outputs = outputs_of(subgraph.body());
  if (is_cond) {
    if (given.empty() || !is_same(given[0], {{}, Dtype::Bool})) return false;
    given.erase(given.begin());
  }
  if (subgraph.form == While && (subgraph.state_count == 0 || given[0].dtype != Dtype::Bool ||
                                 outputs.size() != subgraph.state_count))
    return false;
  return outputs.size() >= subgraph.state_count &&
         std::ranges::equal(std::span(given).first(subgraph.state_count),
                            std::span(outputs).first(subgraph.state_count), is_same) &&
         std::ranges::all_of(subgraph.graphs, [&](const TracedGraph& graph) {
           return std::ranges::equal(graph.inputs, given, is_same) &&
                  std::ranges::equal(outputs_of(graph), outputs, is_same);
         });
}

Arrays matched(std::string_view op, std::string_view what, const Arrays& given,
               std::string_view counterparts_name, std::span<const Array> counterparts) {
  if (given.size() != counterparts.size())
    refuse(op, "there are {} {}s for {} {}s.", given.size(), what, counterparts.size(),
           counterparts_name);
  Arrays results;
  results.reserve(given.size());
  for (std::size_t i = 0; i < given.size(); ++i) {
    if (given[i].shape() != counterparts[i].shape())
      refuse(op, "{} {} has shape {}, but its {} has shape {}.", what, i, given[i].shape(),
             counterparts_name, counterparts[i].shape());
    const Dtype dtype = counterparts[i].dtype();
    results.push_back(astype(given[i], is_integer(dtype) ? Dtype::Float32 : dtype));
  }
  return results;
}

CustomRules as_users(CustomRules rules) {
  if (rules.vjp) rules.vjp = UsersVjp{std::move(rules.vjp)};
  if (rules.jvp) rules.jvp = UsersJvp{std::move(rules.jvp)};
  return rules;
}

bool are_users(const CustomRules& rules) {
  return rules.vjp.target<UsersVjp>() != nullptr || rules.jvp.target<UsersJvp>() != nullptr;
}

}  // namespace ferrule::detail
