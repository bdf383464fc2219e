#include "graph/nodes.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>

#include "base/environment.h"
#include "ferrule/error.h"
#include "graph/copies.h"
#include "graph/file_parts.h"
#include "graph/formula.h"
#include "graph/subgraph.h"
#include "graph/trace.h"
#include "runtime/device_traits.h"

namespace ferrule {
namespace detail {
namespace {

/// An empty array has nothing to compute, so no kernel ever meets one.
Array make_empty(Dtype dtype, const Shape& shape, DeviceId device) {
  return new_input(std::make_shared<Storage>(), dtype, shape, device);
}

bool is_empty(const Shape& shape) {
  return std::find(shape.begin(), shape.end(), 0) != shape.end();
}

/// Ops that take or give float64 run on the CPU, if the device has none.
bool must_leave(DeviceId device, Dtype dtype, std::span<const Array> inputs) {
  const auto is_double = [](const Array& a) { return a.node()->dtype == Dtype::Float64; };
  return (dtype == Dtype::Float64 || std::any_of(inputs.begin(), inputs.end(), is_double)) &&
         !traits_of(device).has_float64;
}

/// Inputs that are not const are moved from.
template <typename Input = const Array, typename Attributes = std::monostate>
Array make_node(Kind kind, Dtype dtype, const Shape& shape, DeviceId device,
                std::span<std::type_identity_t<Input>> inputs, Attributes attributes = {}) {
  if (is_empty(shape)) return make_empty(dtype, shape, device);
  const bool leaves_gpu = device != cpu && must_leave(device, dtype, inputs);
  Array result = new_node(kind, dtype, shape, leaves_gpu ? cpu : device);
  Node& node = *result.node();
  node.set(std::move(attributes));
  if (leaves_gpu && !is_view(kind) && debug_enabled()) {
    debug_log(fmt::format("{} runs on the CPU, as the GPU has no float64", op_name(node)));
  }
  for (Input& input : inputs) node.add_input(std::move(input));
  return result;
}

/// None for a Reshape that strides cannot express.
template <typename Attributes = std::monostate>
std::optional<Array> make_view(Kind kind, const Array& a, const Shape& shape,
                               Attributes attributes = {}) {
  const Node& input = *a.node();
  Array result = make_node(kind, input.dtype, shape, input.device, {&a, 1}, std::move(attributes));
  Node& view = *result.node();
  if (view.size == 0) return result;
  view.share_storage_of(input);
  if ((kind == Kind::Reshape || is_identity(kind)) && input.contiguous) {
    view.layout.offset = input.layout.offset;
    return result;
  }
  std::optional<Layout> layout = apply_view(view, input.shape, input.layout);
  if (!layout) return std::nullopt;
  view.set_layout(std::move(*layout));
  return result;
}

SliceAttributes attributes_of(const Window& window) {
  SliceAttributes slice;
  // The step along an axis of size 1 is never taken, and may be too large to multiply.
  for (std::size_t axis = 0; axis < window.shape.size(); ++axis)
    slice.axes.push_back({window.starts[axis], window.shape[axis] == 1 ? 1 : window.steps[axis]});
  return slice;
}

GatherAttributes attributes_of(const Indexing& indexing) {
  return {indexing.indexed_axes, indexing.walked_axes, indexing.out_of_bounds};
}

bool covers_in_order(const Window& window, const Array& a) {
  for (std::size_t axis = 0; axis < window.shape.size(); ++axis) {
    if (window.steps[axis] != 1 && window.shape[axis] != 1) return false;
  }
  return window.shape == a.shape();
}

/// Whether the window is a small, contiguous part of a large array that is still in its file.
bool is_read_by_itself(const Node& whole, const Window& window) {
  constexpr std::size_t fewest_bytes = 32 * mebibyte;
  constexpr std::int64_t least_ratio = 8;
  if (whole.kind != Kind::Input || whole.size_bytes() < fewest_bytes || is_empty(window.shape) ||
      element_count(window.shape) > whole.size / least_ratio || !is_in_file(whole))
    return false;
  const Op slice{Kind::Slice, whole.dtype, whole.device, window.shape, attributes_of(window)};
  return is_contiguous(window.shape, apply_view(slice, whole.shape, whole.layout)->strides);
}

Array with_unit_last_stride(const Array& a, DeviceId device) {
  const bool fits = a.size() == 1 || a.shape().back() == 1 || a.strides().back() == 1;
  return fits ? a : make_contiguous(a, device);
}

}  // namespace

Array make_constant(Scalar value, const Shape& shape, DeviceId device) {
  return make_node(Kind::Constant, value.dtype(), shape, device, {},
                   ConstantAttributes{value.bits()});
}

Array make_iota(std::int64_t count, Dtype dtype, DeviceId device) {
  return make_node(Kind::Iota, dtype, {count}, device, {});
}

std::optional<Scalar> constant_value(const Array& a) {
  const Node& node = *a.node();
  if (node.kind != Kind::Constant) return std::nullopt;
  return Scalar::load(&node.as<ConstantAttributes>().bits, node.dtype);
}

Array make_map(MapOp op, Dtype dtype, const Shape& shape, std::span<const Array> inputs,
               DeviceId device) {
  return make_node(Kind::Map, dtype, shape, device, inputs, MapAttributes{op});
}

Array make_map(MapOp op, Dtype dtype, const Shape& shape, Array a, Array b, DeviceId device) {
  Array inputs[] = {std::move(a), std::move(b)};
  return make_node<Array>(Kind::Map, dtype, shape, device, inputs, MapAttributes{op});
}

Array make_contiguous(const Array& a, DeviceId device) {
  return a.is_contiguous() ? a : make_map(MapOp::Cast, a.dtype(), a.shape(), {&a, 1}, device);
}

Array make_aligned(const Array& a, DeviceId device) {
  if (a.is_contiguous() && is_aligned(a, storage_alignment)) return a;
  return make_map(MapOp::Cast, a.dtype(), a.shape(), {&a, 1}, device);
}

Array make_reduce(ReduceOp op, const Array& a, const Axes& axes, DeviceId device) {
  Shape shape = a.shape();
  AxisMask mask = 0;
  for (const int axis : axes) {
    if (std::exchange(shape[axis], 1) != 1) mask |= AxisMask{1} << axis;
  }
  if (mask == 0) return a;
  if (a.size() == 0) {
    return make_constant(Scalar(op == ReduceOp::Product).cast(a.dtype()), shape, device);
  }
  return make_node(Kind::Reduce, a.dtype(), shape, device, {&a, 1}, ReduceAttributes{op, mask});
}

Axes reduced_axes(const Op& reduce) {
  Axes axes;
  for (int axis = 0; axis < std::ssize(reduce.shape); ++axis) {
    if (has_axis(reduce.as<ReduceAttributes>().axes, axis)) axes.push_back(axis);
  }
  return axes;
}

Array make_arg_reduce(ArgReduceOp op, const Array& a, int axis, DeviceId device) {
  Shape shape = a.shape();
  if (std::exchange(shape[axis], 1) == 1)
    return make_constant(Scalar(0).cast(Dtype::UInt32), shape, device);
  return make_node(Kind::ArgReduce, Dtype::UInt32, shape, device, {&a, 1},
                   ArgReduceAttributes{op, axis});
}

Array make_scan(ScanOp op, const Array& a, int axis, bool reverse, bool inclusive,
                DeviceId device) {
  const Array input = make_contiguous(a, device);
  return make_node(Kind::Scan, a.dtype(), a.shape(), device, {&input, 1},
                   ScanAttributes{op, axis, reverse, inclusive});
}

Array make_arg_sort(const Array& a, DeviceId device) {
  const Array input = make_contiguous(a, device);
  return make_node(Kind::ArgSort, Dtype::UInt32, a.shape(), device, {&input, 1});
}

Array make_sort(const Array& a, DeviceId device) {
  const Array input = make_contiguous(a, device);
  return make_node(Kind::Sort, a.dtype(), a.shape(), device, {&input, 1});
}

Array make_reshape(const Array& a, const Shape& shape, DeviceId device) {
  if (shape == a.shape()) return a;
  if (std::optional<Array> view = make_view(Kind::Reshape, a, shape)) return std::move(*view);
  return *make_view(Kind::Reshape, make_contiguous(a, device), shape);
}

Array make_mark(const Array& a, Mark mark) {
  return *make_view(Kind::Mark, a, a.node()->shape, MarkAttributes{mark});
}

Array make_call_result(const Array& a, const Array& call, std::size_t index) {
  Array result =
      *make_view(Kind::CallResult, a, a.node()->shape, CallResultAttributes{call, index});
  result.node()->trace = call.node()->trace;
  return result;
}

Array make_transpose(const Array& a, const Axes& order) {
  if (std::is_sorted(order.begin(), order.end())) return a;
  Shape shape;
  for (const int axis : order) shape.push_back(a.shape()[axis]);
  return *make_view(Kind::Transpose, a, shape, TransposeAttributes{order});
}

Array make_broadcast(const Array& a, const Shape& shape) {
  return shape == a.shape() ? a : *make_view(Kind::Broadcast, a, shape);
}

Array make_alias(const Array& a, Dtype dtype, const Shape& shape, const Strides& strides,
                 std::int64_t offset_bytes) {
  const Node& input = *a.node();
  Array result = make_node(Kind::Alias, dtype, shape, input.device, {&a, 1},
                           AliasAttributes{strides, offset_bytes});
  Node& alias = *result.node();
  if (alias.size == 0) return result;
  offset_bytes += input.layout.offset * static_cast<std::int64_t>(a.itemsize());
  alias.set_layout({strides, offset_bytes / static_cast<std::int64_t>(size_of(dtype))});
  alias.share_storage_of(input);
  return result;
}

bool is_aligned(const Array& a, std::size_t bytes) {
  const Node& node = *a.node();
  return bytes <= a.itemsize() ||
         (node.has_aligned_storage && node.layout.offset * a.itemsize() % bytes == 0);
}

Array make_slice(const Array& a, const Window& window) {
  if (covers_in_order(window, a)) return a;
  if (const Node& node = *a.node();
      node.is_exported && !is_empty(window.shape) && has_writable_view(node)) {
    const Op slice{Kind::Slice, node.dtype, node.device, window.shape, attributes_of(window)};
    return snapshot_of(node, window.shape, *apply_view(slice, node.shape, node.layout));
  }
  if (is_read_by_itself(*a.node(), window)) return load_window(a, window);
  return *make_view(Kind::Slice, a, window.shape, attributes_of(window));
}

Window window_of(const Op& op, const Shape& shape) {
  Window window{{}, {}, shape};
  for (const auto& [start, step] : op.as<SliceAttributes>().axes) {
    window.starts.push_back(start);
    window.steps.push_back(step);
  }
  return window;
}

Array make_slice_update(const Array& a, const Array& update, const Window& window,
                        DeviceId device) {
  if (is_empty(window.shape)) return a;
  if (covers_in_order(window, a)) {
    return make_contiguous(make_broadcast(update, window.shape), device);
  }
  // A view may be of `a` itself. The planner then runs this copy apart, so that the update can
  // still work in place; otherwise it fuses the copy away. A border of padding is never in place.
  const Array items = is_view(update.node()->kind) && a.node()->kind != Kind::Broadcast
                          ? make_map(MapOp::Cast, a.dtype(), update.shape(), {&update, 1}, device)
                          : update;
  const Array inputs[] = {a, make_broadcast(items, window.shape)};
  return make_node(Kind::SliceUpdate, a.dtype(), a.shape(), device, inputs, attributes_of(window));
}

Array make_concatenate(std::span<const Array> parts, int axis, DeviceId device) {
  Shape shape = parts.front().shape();
  shape[axis] = 0;
  SmallVector<Array, 8> filled;
  for (const Array& part : parts) {
    shape[axis] += part.shape()[axis];
    if (part.size() != 0) filled.push_back(part);
  }
  if (filled.size() == 1) return filled.front();
  return make_node(Kind::Concatenate, parts.front().dtype(), shape, device, filled,
                   ConcatenateAttributes{axis});
}

Indexing indexing_of(const Op& op, std::span<const Array> inputs) {
  const bool gathers = op.kind == Kind::Gather;
  return {gathers ? op.shape : inputs[1].shape(),
          inputs.subspan(gathers ? 1 : 2),
          op.places().indexed_axes,
          op.places().walked_axes,
          false,
          op.places().out_of_bounds};
}

Array make_gather(const Array& table, const Indexing& indexing, DeviceId device) {
  SmallVector<Array, 4> inputs{table};
  inputs.append(indexing.indices.begin(), indexing.indices.end());
  return make_node(Kind::Gather, table.dtype(), indexing.shape, device, inputs,
                   attributes_of(indexing));
}

Array make_scatter(const Array& table, const Array& updates, const Indexing& indexing,
                   DeviceId device, std::optional<ReduceOp> combine) {
  if (is_empty(indexing.shape)) return table;
  if (combine && table.itemsize() == 8 && !traits_of(device).has_64_bit_atomics) device = cpu;
  SmallVector<Array, 4> inputs{table, make_broadcast(updates, indexing.shape)};
  inputs.append(indexing.indices.begin(), indexing.indices.end());
  const ScatterOp op = combine                ? static_cast<ScatterOp>(*combine)
                       : indexing.is_distinct ? ScatterOp::OverwriteDistinct
                                              : ScatterOp::Overwrite;
  return make_node(Kind::Scatter, table.dtype(), table.shape(), device, inputs,
                   ScatterAttributes{attributes_of(indexing), op});
}

namespace {

Array as_matrix(const Array& operand, DeviceId device) {
  const bool fits = matrix_strides(operand.shape(), operand.strides()).has_value();
  return fits ? operand : make_contiguous(operand, device);
}

}  // namespace

Array make_matmul(const Array& a, const Array& b, Dtype dtype, const Shape& shape,
                  DeviceId device) {
  if (a.size() == 0 || b.size() == 0) return make_constant(Scalar(0).cast(dtype), shape, device);
  const Array inputs[] = {as_matrix(a, device), as_matrix(b, device)};
  return make_node(Kind::Matmul, dtype, shape, device, inputs);
}

Array make_load(std::shared_ptr<const Source> source, const Shape& shape, Dtype dtype,
                DeviceId device) {
  if (is_empty(shape)) return make_empty(dtype, shape, device);
  Array result = new_node(Kind::Input, dtype, shape, device);
  result.node()->has_aligned_storage = source->is_aligned(storage_alignment);
  result.node()->set_evaluated(make_storage(std::move(source), result.nbytes()));
  return result;
}

Array make_composite(const CompositeParameters& parameters, Decomposition decomposition,
                     std::span<const Array> inputs, const Shape& shape, DeviceId device,
                     std::optional<Dtype> wanted) {
  const Dtype dtype = wanted.value_or(inputs.front().dtype());
  const auto has_no_elements = [](const Array& a) { return a.size() == 0; };
  if (is_empty(shape)) return make_empty(dtype, shape, device);
  if (std::any_of(inputs.begin(), inputs.end(), has_no_elements)) {
    return decomposition(inputs, parameters, device);
  }
  Array result = make_node(Kind::Composite, dtype, shape, device, {},
                           CompositeAttributes{parameters, decomposition});
  Node& node = *result.node();
  if (std::holds_alternative<FftParameters>(parameters) ||
      std::holds_alternative<LinalgParameters>(parameters)) {
    for (const Array& input : inputs) node.add_input(input);
    return result;
  }
  if (std::holds_alternative<MaskedMatmulParameters>(parameters)) {
    for (const Array& operand : inputs.first(2)) node.add_input(as_matrix(operand, device));
    node.add_input(make_contiguous(inputs[2], device));
    return result;
  }
  const auto* attention = attention_in(parameters);
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    const bool has_any_strides = attention != nullptr && attention->is_score_array(i);
    const bool is_dense = attention != nullptr
                              ? attention->has_sinks && i == attention->end_of_arrays()
                              : std::holds_alternative<QuantizedMatmulParameters>(parameters);
    node.add_input(has_any_strides ? inputs[i]
                   : is_dense      ? make_contiguous(inputs[i], device)
                                   : with_unit_last_stride(inputs[i], device));
  }
  return result;
}

namespace {

bool must_expand(std::span<const Array> inputs, Dtype dtype, DeviceId device) {
  const auto is_special = [](const Array& a) {
    return a.node()->size == 0 || is_traced(*a.node());
  };
  return current_trace() != 0 || is_checking() || std::ranges::any_of(inputs, is_special) ||
         (device != cpu && must_leave(device, dtype, inputs));
}

/// What an expansion gave.
struct Inference {
  using Question = SmallVector<std::int64_t, 28>;

  Question question;
  Dtype dtype = Dtype::Bool;
  Shape shape;
};

/// The thread's entry for a question, which may hold another's.
Inference& inference_for(const Inference::Question& question) {
  constexpr int bits = 8;
  thread_local std::vector<Inference> known(1 << bits);
  std::uint64_t hash = 0;
  for (const std::int64_t word : question) hash = std::rotl(hash, 11) + word;
  return known[(hash ^ hash >> 32) * 0x9e3779b97f4a7c15 >> (64 - bits)];
}

}  // namespace

Array infer_formula(const Formula& formula, double number, std::span<const Array> inputs,
                    DeviceId device) {
  FormulaAttributes attributes{&formula, number};
  if (must_expand(inputs, Dtype::Bool, device)) return formula.expand(inputs, attributes, device);
  Inference::Question question{reinterpret_cast<std::intptr_t>(&formula),
                               std::bit_cast<std::int64_t>(number),
                               device == cpu ? -1 : device.index};
  for (const Array& input : inputs) {
    const Node& node = *input.node();
    question.push_back(std::ssize(node.shape) << 8 | static_cast<int>(node.dtype));
    question.append(node.shape.begin(), node.shape.end());
  }
  Inference& known = inference_for(question);
  if (known.question != question) {
    const Array result = formula.expand(inputs, attributes, device);
    known = {std::move(question), result.dtype(), result.node()->shape};
  }
  return make_node(Kind::Formula, known.dtype, known.shape, device, inputs, std::move(attributes));
}

Array make_formula(FormulaAttributes attributes, std::span<const Array> inputs, Dtype dtype,
                   const Shape& shape, DeviceId device) {
  if (must_expand(inputs, dtype, device))
    return attributes.formula->expand(inputs, attributes, device);
  return make_node(Kind::Formula, dtype, shape, device, inputs, std::move(attributes));
}

namespace {

std::vector<Array> make_dense_custom(CustomAttributes custom, std::span<const Array> inputs,
                                     std::span<const ArraySpec> outputs, DeviceId device) {
  SmallVector<Array, 8> dense;
  for (const Array& input : inputs) dense.push_back(make_contiguous(input, device));
  return make_custom(std::move(custom), dense, outputs, device);
}

}  // namespace

std::vector<Array> make_custom(CustomAttributes custom, std::span<const Array> inputs,
                               std::span<const ArraySpec> outputs, DeviceId device) {
  const Array producer = new_node(Kind::Custom, Dtype::Bool, {}, device);
  for (const Array& input : inputs) producer.node()->add_input(input);
  std::vector<Array> views;
  for (const ArraySpec& output : outputs) {
    custom.results.push_back(new_node(Kind::Result, output.dtype, output.shape, device));
    views.push_back(make_node(Kind::Output, output.dtype, output.shape, device, {&producer, 1},
                              OutputAttributes{views.size()}));
  }
  producer.node()->set(std::move(custom));
  return views;
}

std::vector<Array> make_fallible_op(std::string name, std::span<const Array> inputs,
                                    std::span<const ArraySpec> outputs, RecordOp record,
                                    DeviceId device) {
  return make_dense_custom({std::move(name), std::move(record), {}, true}, inputs, outputs, device);
}

}  // namespace detail

std::vector<Array> custom_op(std::string name, std::span<const Array> inputs,
                             std::span<const ArraySpec> outputs, RecordOp record,
                             StreamOrDevice where) {
  if (outputs.empty() || !record) {
    throw InvalidArgument(fmt::format("custom_op: {} needs an output and a function.", name));
  }
  return detail::make_dense_custom({std::move(name), std::move(record), {}}, inputs, outputs,
                                   where.device());
}

}  // namespace ferrule
