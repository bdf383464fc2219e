#include "ops/attention/written_attention.h"

#include <cmath>
#include <numeric>

#include "base/environment.h"
#include "ferrule/ops.h"
#include "graph/nodes.h"
#include "ops/attention/plain_attention.h"
#include "ops/attention/score_axes.h"
#include "ops/attention/score_chain.h"
#include "ops/attention/score_formulas.h"
#include "ops/composites.h"
#include "ops/indexing/windows.h"
#include "ops/remaking.h"
#include "runtime/device_scope.h"
#include "runtime/device_traits.h"

namespace ferrule::detail {
namespace {

using Spread = ScoreAxes::Spread;

/// With larger heads, two GEMMs are quicker for any but a decoder's few queries.
constexpr std::int64_t largest_head = 256;

/// For tests, whose arrays are too small to gain.
bool ignores_speed() { return environment_flag("FERRULE_ALWAYS_FUSE_ATTENTION", false); }

/// Whether a factor can be moved across a matmul with no risk of an overflow.
bool is_moderate(double factor) {
  return std::abs(factor) >= 0x1p-24 && std::abs(factor) <= 0x1p24;
}

/// `a` before it was widened, and with `scale` also before it was multiplied by constants, which
/// then go into that.
Array before_scaling(const GraphReader& reader, const Array& a, double* scale, int depth = 12) {
  const Kind kind = reader.kind_of(a);
  if (depth == 0) return a;
  const auto earlier = [&](const Array& input) {
    return before_scaling(reader, input, scale, depth - 1);
  };
  if (kind >= Kind::Reshape && kind <= Kind::Slice) {
    const Array found = earlier(input_of(a));
    return found.node() == input_of(a).node() ? a : apply_one(*a.node(), {&found, 1});
  }
  if (reader.is_float_copy(a)) {
    const bool is_same = input_of(a).dtype() == a.dtype();
    if (!is_same && input_of(a).itemsize() >= a.itemsize()) return a;
    const Array found = earlier(input_of(a));
    return is_same && found.node() == input_of(a).node() ? a : found;
  }
  const std::optional<MapOp> op = reader.map_op_of(a);
  if (scale == nullptr || (op != MapOp::Multiply && op != MapOp::Divide)) return a;
  for (std::size_t i = op == MapOp::Divide; i < 2; ++i) {
    const double factor = reader.number_of(input_of(a, i)).value_or(0);
    if (!is_moderate(factor) || input_of(a, 1 - i).shape() != a.shape()) continue;
    *scale *= op == MapOp::Divide ? 1 / factor : factor;
    return earlier(input_of(a, 1 - i));
  }
  return a;
}

/// Keys or values before their heads were repeated.
Array before_repeating(const GraphReader& reader, const Array& heads) {
  const Array* copy = &heads;
  while (reader.kind_of(*copy) == Kind::Transpose || reader.kind_of(*copy) == Kind::Reshape)
    copy = &input_of(*copy);
  if (!reader.is_float_copy(*copy) || reader.kind_of(input_of(*copy)) != Kind::Broadcast)
    return heads;
  const Array& source = input_of(input_of(*copy));
  for (int axis = -copy->ndim(); axis < 0; ++axis) {
    const std::int64_t count = copy->shape(axis);
    if (count == 1 || copy->strides()[axis + copy->ndim()] != heads.strides()[1] ||
        heads.shape(1) % count != 0 || (-axis <= source.ndim() && source.shape(axis) != 1))
      continue;
    Shape once = copy->shape();
    once[axis + copy->ndim()] = 1;
    // The copy has the axes of `heads` in the order of their strides.
    Axes order{0, 1, 2, 3};
    std::ranges::stable_sort(order, std::greater(), [&](int i) { return heads.strides()[i]; });
    Shape stored;
    Axes back(4);
    for (const int i : order) {
      back[i] = static_cast<int>(stored.size());
      stored.push_back(heads.shape(i) / (i == 1 ? count : 1));
    }
    return transpose(reshape(broadcast_to(source, once), stored), back);
  }
  return heads;
}

Factors joined(std::initializer_list<Factors> groups) {
  Factors all;
  for (const Factors& group : groups) all.append(group.begin(), group.end());
  return all;
}

class Builder {
 public:
  Builder(const GraphReader& reader, const ScoreChain& chain)
      : reader_(reader),
        product_(*chain.product),
        chain_(chain),
        first_(chain.scores->shape()),
        last_(first_) {}

  std::optional<FusedAttention> build() && {
    if (!follow_axes() || !find_operands() || !sort_factors() ||
        !(parameters_.must_fuse || is_worthwhile()))
      return {};
    add_operands();
    for (std::size_t i = 0; i < chain_.links.size(); ++i) {
      if (!add_step(chain_.links[i], axes_[i])) return {};
    }
    parameters_.scale = static_cast<float>(scale_);
    if (!std::isnormal(parameters_.scale) || !(parameters_.must_fuse || repays_recomputing()))
      return {};
    shrink_score_arrays(reader_, inputs_, parameters_);
    if (scales_.empty()) align_heads(inputs_);
    inputs_.insert(inputs_.end(), scales_.begin(), scales_.end());
    const Array node = composite_of(inputs_, parameters_);
    const Factors order = joined({batch_, query_, key_head_, sharing_, {feature_factor}});
    return FusedAttention{
        node, astype(last_.with_features(summed_axis())
                         .ungrouped(slice_axis(node, 3, {0, product_.shape(summed_axis())}), order,
                                    product_.shape()),
                     product_.dtype())};
  }

 private:
  /// Of the weights, in the second matmul.
  [[nodiscard]] int summed_axis() const { return chain_.side == 0 ? -1 : -2; }
  [[nodiscard]] ScoreAxes axes_of_q() const { return first_.with_features(key_axis_); }
  [[nodiscard]] ScoreAxes axes_of_k() const {
    const ScoreAxes axes = first_.with_features(-3 - key_axis_);
    return parameters_.bits != 0 ? axes.with_last_two_swapped() : axes;
  }
  [[nodiscard]] ScoreAxes axes_of_v() const {
    return last_.with_features(-3 - summed_axis()).with_last_two_swapped();
  }

  /// Also checks that the softmax and the second matmul are over one axis of the first.
  bool follow_axes() {
    const ScoreChain::Link* softmax = nullptr;
    for (const ScoreChain::Link& link : chain_.links) {
      const Node& node = *link.array->node();
      const Kind kind = reader_.kind_of(*link.array);
      if (node.device != product_.device() && kind == Kind::Map) return false;
      if (kind == Kind::Transpose) last_.transpose(node.as<TransposeAttributes>().order);
      if (kind == Kind::Reshape && !last_.reshape(node.shape)) return false;
      if (link.softmax_axes != 0) softmax = &link;
      axes_.push_back(last_);
    }
    for (const Factor& factor : last_.factors()) {
      if (factor.axis == summed_axis()) keys_.push_back(factor);
    }
    if (softmax == nullptr || keys_.empty()) return false;
    key_axis_ = first_.axis_of(keys_[0]);
    const ScoreAxes& at_softmax = axes_[softmax - chain_.links.begin()];
    return key_axis_ >= -2 && std::ranges::all_of(last_.factors(), [&](const Factor& factor) {
             const bool is_key = factor.axis == summed_axis();
             return is_key == (first_.axis_of(factor) == key_axis_) &&
                    is_key == has_axis(softmax->softmax_axes, -1 - at_softmax.axis_of(factor));
           });
  }

  bool find_operands() {
    const Array& scores = *chain_.scores;
    const Array& weights = input_of(product_, chain_.side);
    const std::int64_t value_size = product_.shape(summed_axis());
    if (scores.device() != product_.device() || scores.node()->kind != product_.node()->kind ||
        product_.size() / value_size != weights.size() / weights.shape(summed_axis()))
      return false;
    const std::size_t of_q = key_axis_ == -1 ? 0 : 1;
    const bool has_codes = scores.node()->kind == Kind::Composite;
    inputs_ = {before_scaling(reader_, input_of(scores, of_q), &scale_),
               has_codes ? input_of(scores, 1)
                         : before_scaling(reader_, input_of(scores, 1 - of_q), &scale_),
               has_codes ? input_of(product_, 1)
                         : before_scaling(reader_, input_of(product_, 1 - chain_.side), nullptr)};
    // The kernels round the weights to their dtype, so that must be what the second matmul's is.
    const bool is_narrow = inputs_[0].dtype() == weights.dtype() &&
                           (has_codes || inputs_[1].dtype() == weights.dtype());
    dtype_ = is_narrow ? weights.dtype() : Dtype::Float32;
    const auto is_double = [](const ScoreChain::Link& link) {
      return link.array->dtype() == Dtype::Float64;
    };
    if (scores.dtype() == Dtype::Float64 || std::ranges::any_of(chain_.links, is_double))
      return false;
    return !has_codes || (of_q == 0 && is_narrow && find_scales());
  }

  bool find_scales() {
    const auto& of_k = *chain_.scores->node()->composite<StackedQuantizedMatmulParameters>();
    const auto& of_v = *product_.node()->composite<StackedQuantizedMatmulParameters>();
    parameters_.bits = of_k.format.bits;
    parameters_.group_size = of_k.format.group_size;
    scales_ = {input_of(*chain_.scores, 2), input_of(*chain_.scores, 3), input_of(product_, 2),
               input_of(product_, 3)};
    return of_k.is_transposed && !of_v.is_transposed && of_v.format.bits == parameters_.bits &&
           of_v.format.group_size == parameters_.group_size && chain_.scores->dtype() == dtype_;
  }

  /// Into the queries, the heads that share keys, the heads of the keys, and the batch.
  bool sort_factors() {
    const auto is_row = [&](const Factor& factor) {
      return first_.axis_of(factor) == -3 - key_axis_;
    };
    const auto has_own_keys = [&, of_k = axes_of_k(), of_v = axes_of_v()](const Factor& factor) {
      return of_k.varies(inputs_[1], factor) || of_v.varies(inputs_[2], factor);
    };
    for (const Factor& factor : last_.factors()) {
      if (is_row(factor) && (query_.empty() || factor.size > query_[0].size)) query_ = {factor};
    }
    for (const Factor& factor : last_.factors()) {
      if (factor.axis != summed_axis() && (query_.empty() || factor.stride != query_[0].stride))
        batch_.push_back(factor);
    }
    std::ranges::sort(batch_, std::greater(), &Factor::stride);
    for (; !batch_.empty() && !has_own_keys(batch_.back()); batch_.pop_back())
      sharing_.insert(sharing_.begin(), batch_.back());
    if (!batch_.empty() && first_.axis_of(batch_.back()) > -chain_.scores->ndim()) {
      key_head_ = {batch_.back()};
      batch_.pop_back();
    }
    return query_.empty() || !has_own_keys(query_[0]);
  }

  [[nodiscard]] bool is_worthwhile() const {
    const std::int64_t queries = query_.empty() ? 1 : query_[0].size;
    const std::int64_t head = std::max(inputs_[0].shape(key_axis_), product_.shape(summed_axis()));
    const std::int64_t keys = chain_.scores->shape(key_axis_);
    const bool is_gpu = traits_of(product_.device()).is_simt;
    // A decoder's keys grow, and an eval that has such a node replaced is bound anew each time. The
    // same holds for the decomposition of a product by codes.
    if (queries <= 16 && !reader_.is_for_gradients())
      return parameters_.bits != 0 ||
             (keys >= 256 && chain_.scores->size() >= (is_gpu ? 1 << 18 : 1 << 16));
    // With fewer positions, the kernels' tiles are mostly empty.
    return parameters_.bits != 0 ||
           (std::min(queries, keys) >= (is_gpu ? 24 : 48) && head <= largest_head);
  }

  /// The backward pass makes the scores again, and once more for each bias that learns. Where
  /// arithmetic is slow, that pays only for scores that are many, or that a mask may hide.
  [[nodiscard]] bool repays_recomputing() const {
    if (!reader_.is_for_gradients()) return true;
    const std::int64_t scores = chain_.scores->size();
    if (traits_of(product_.device()).is_simt)
      return is_half(dtype_) || std::max(inputs_[1].shape(3), inputs_[2].shape(3)) <= 64 ||
             scores >= 1 << 26;
    // Matmuls may be twice as fast in 16 bits, and the backward pass has three in float32.
    if (scores >= (is_half(dtype_) ? 1 << 25 : 1 << 22)) return true;
    const std::span<const Array> arrays = std::span(inputs_).subspan(3);
    const auto learns = [&](const Array& a) { return reader_.may_need_gradient(a); };
    const auto may_hide = [](const Array& a) { return a.shape(1) == 1 && a.shape(2) > 1; };
    const std::int64_t keys = inputs_[1].shape(2);
    return std::ranges::none_of(arrays, learns) && keys >= 256 &&
           std::ranges::any_of(arrays, may_hide);
  }

  void add_operands() {
    const std::array of_q{batch_, joined({key_head_, sharing_}), query_, Factors{feature_factor}};
    const std::array of_keys{batch_, key_head_, keys_, Factors{feature_factor}};
    inputs_[0] = astype(axes_of_q().grouped(inputs_[0], of_q, Spread::Full), dtype_);
    inputs_[1] = axes_of_k().grouped(inputs_[1], of_keys, Spread::Full);
    inputs_[2] = axes_of_v().grouped(inputs_[2], of_keys, Spread::Full);
    for (std::size_t i = 0; i < scales_.size(); ++i)
      scales_[i] = (i < 2 ? axes_of_k() : axes_of_v()).grouped(scales_[i], of_keys, Spread::Full);
    if (parameters_.bits != 0) return;
    const Array k = before_repeating(reader_, inputs_[1]);
    const Array v = before_repeating(reader_, inputs_[2]);
    const bool are_alike = k.shape(1) == v.shape(1);
    inputs_[1] = astype(are_alike ? k : inputs_[1], dtype_);
    inputs_[2] = astype(are_alike ? v : inputs_[2], dtype_);
  }

  /// Over (batch, heads, queries, keys). None if it would have to grow to about the scores' size.
  [[nodiscard]] std::optional<Array> with_score_axes(Array a, const ScoreAxes& axes,
                                                     Spread spread) const {
    while (reader_.kind_of(a) == Kind::Broadcast) a = Array(input_of(a));
    for (int axis = 0; axis < a.ndim() && !reader_.may_need_gradient(a); ++axis) {
      if (a.strides()[axis] == 0) a = slice_axis(a, axis, {0, 1});
    }
    Array grouped =
        axes.grouped(a, std::array{batch_, joined({key_head_, sharing_}), query_, keys_}, spread);
    if (grouped.size() > a.size() && 2 * grouped.size() > chain_.scores->size()) return {};
    return grouped;
  }

  bool push(ScoreStep step) {
    if (parameters_.steps.count == most_score_steps || std::isnan(step.value)) return false;
    parameters_.steps.push_back(step);
    return true;
  }

  bool add_scale(double factor) {
    if (!is_moderate(factor)) return false;
    if (!parameters_.steps.empty()) return push({ScoreOp::Scale, static_cast<float>(factor)});
    scale_ *= factor;
    return true;
  }

  bool add_array(const Array& given, const ScoreAxes& axes, double fill = 0) {
    const bool is_mask = given.dtype() == Dtype::Bool;
    Array array = is_mask ? given : before_scaling(reader_, given, nullptr);
    if (!is_mask && array.dtype() != dtype_) array = astype(given, Dtype::Float32);
    const std::optional<Array> grouped = with_score_axes(array, axes, Spread::Repeating);
    if (!grouped || parameters_.steps.array_count() == most_score_arrays) return false;
    inputs_.push_back(*grouped);
    return push({ScoreOp::Array, static_cast<float>(fill)});
  }

  bool add_factor(MapOp op, const Array& factor, const ScoreAxes& axes) {
    if (const std::optional<double> number = reader_.number_of(factor))
      return add_scale(op == MapOp::Divide ? 1 / *number : *number);
    // An array, such as a learned temperature, goes into the queries.
    const std::optional<Array> grouped = with_score_axes(factor, axes, Spread::Least);
    if (!grouped || grouped->shape(3) != 1 || !parameters_.steps.empty() ||
        factor.dtype() != dtype_)
      return false;
    inputs_[0] = op == MapOp::Divide ? inputs_[0] / *grouped : inputs_[0] * *grouped;
    return true;
  }

  bool add_mask(const Array& keeps, const Array& fill, const ScoreAxes& axes) {
    if (const std::optional<double> number = reader_.number_of(fill))
      return add_array(keeps, axes, *number);
    return fill.size() == 1 && add_array(keeps, axes) && add_array(where(keeps, 0, fill), axes);
  }

  bool add_step(const ScoreChain::Link& link, const ScoreAxes& axes) {
    const Array& a = *link.array;
    const std::optional<MapOp> op = reader_.map_op_of(a);
    if (!op || link.softmax_axes != 0) return true;
    switch (*op) {
      case MapOp::Negative: return add_scale(-1);
      case MapOp::Tanh: return push({ScoreOp::Tanh});
      case MapOp::Multiply:
      case MapOp::Divide: return add_factor(*op, input_of(a, 1 - link.input), axes);
      case MapOp::Add: return add_array(input_of(a, 1 - link.input), axes);
      case MapOp::Subtract:
        return link.input == 0 ? add_array(-input_of(a, 1), axes)
                               : add_scale(-1) && add_array(input_of(a), axes);
      case MapOp::Select:
        return add_mask(link.input == 1 ? input_of(a) : logical_not(input_of(a)),
                        input_of(a, 3 - link.input), axes);
      default: return true;  // A cast.
    }
  }

  const GraphReader& reader_;
  const Array& product_;
  const ScoreChain& chain_;
  ScoreAxes first_;
  ScoreAxes last_;
  std::vector<ScoreAxes> axes_;  ///< After each link.
  int key_axis_ = -1;            ///< Of the first matmul's result.
  Factors batch_, key_head_, sharing_, query_, keys_;
  Dtype dtype_ = Dtype::Float32;
  double scale_ = 1;
  AttentionParameters parameters_{{.is_literal = true, .must_fuse = ignores_speed()}};
  Arrays inputs_;
  Arrays scales_;  ///< And biases, of codes.
};

}  // namespace

std::optional<FusedAttention> fuse_written_attention(const GraphReader& reader, const Array& end) {
  const std::optional<ScoreChain> chain = find_score_chain(reader, end);
  if (!chain) return {};
  const DeviceScope scope(end.device());
  return Builder(reader, *chain).build();
}

std::optional<Array> with_smaller_score_arrays(const GraphReader& reader, const Array& attention) {
  if (reader.kind_of(attention) != Kind::Composite) return {};
  const Node& node = *attention.node();
  const auto* given = node.composite<AttentionParameters>();
  if (given == nullptr || given->steps.empty()) return {};
  const DeviceScope scope(node.device);
  Arrays inputs(node.inputs.begin(), node.inputs.end());
  AttentionParameters parameters = *given;
  if (!shrink_score_arrays(reader, inputs, parameters)) return {};
  return composite_of(inputs, parameters);
}

}  // namespace ferrule::detail
