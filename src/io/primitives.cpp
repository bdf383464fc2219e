#include "ferrule/primitives.h"

#include <algorithm>
#include <cctype>
#include <numeric>

#include "ferrule/ops.h"
#include "ferrule/transforms.h"
#include "graph/traced_graph.h"
#include "ops/checks.h"

namespace ferrule {

using namespace detail;

namespace {

using Value = std::size_t;
using Values = std::vector<Value>;
using Arguments = std::vector<PrimitiveGraph::Primitive::Argument>;

struct Named {
  std::string name;
  Arguments arguments = {};
};

/// Most are the op's own name in PascalCase.
Named primitive_of(const Op& op) {
  using enum MapOp;
  const MapOp code = op.as<MapAttributes>().op;
  switch (code) {
    case Cast: return {"AsType", {op.dtype}};
    case Sqrt:
    case Rsqrt: return {"Sqrt", {code == Rsqrt}};
    case Log2: return {"Log", {0}};
    case Log10: return {"Log", {1}};
    case Log: return {"Log", {2}};
    case Equal: return {"Equal", {false}};
    case Erfinv: return {"ErfInv"};
    case Select: return {"Select"};
    case BitwiseNot: return {op.dtype == Dtype::Bool ? "LogicalNot" : "BitwiseInvert"};
    case BitwiseAnd:
    case BitwiseOr:
    case BitwiseXor:
    case LeftShift:
    case RightShift:
      return {"BitwiseBinary", {static_cast<int>(code) - static_cast<int>(BitwiseAnd)}};
    default: break;
  }
  Named named;
  bool starts_word = true;
  for (const char letter : row_of(code).name) {
    if (letter != '_') named.name += starts_word ? static_cast<char>(std::toupper(letter)) : letter;
    starts_word = letter == '_' || named.name == "Arc";
  }
  return named;
}

/// MLX's number for one of ours, from a list in the order of our enum.
template <typename Code>
std::int64_t code_of(Code code, std::initializer_list<int> theirs) {
  return std::data(theirs)[static_cast<std::size_t>(code)];
}

/// The starts, stops and steps of a slice that has this shape.
Arguments bounds_of(const Op& op, const Shape& shape, const Shape& whole) {
  const Window window = window_of(op, shape);
  Shape stops;
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    const std::int64_t step = window.steps[axis];
    const std::int64_t stop = window.starts[axis] + (shape[axis] - 1) * step + (step > 0 ? 1 : -1);
    stops.push_back(stop >= 0 ? stop : -whole[axis] - 1);
  }
  return {window.starts, stops, window.steps};
}

class Translation {
 public:
  PrimitiveGraph run(const TracedGraph& graph) && {
    graph_.values = graph.inputs;
    Values inputs(graph.inputs.size());
    std::iota(inputs.begin(), inputs.end(), 0);
    graph_.outputs = translate(graph, inputs);
    return std::move(graph_);
  }

 private:
  /// In MLX's form: the table's last axes are taken whole, and each other has an array.
  struct Indices {
    Values arrays;
    Axes axes;
    Shape slice;
    Shape with_slices;  ///< The arrays' shape, and then the slice's.
  };

  [[nodiscard]] Shape shape_of(Value value) const { return graph_.values[value].shape; }
  [[nodiscard]] Dtype dtype_of(Value value) const { return graph_.values[value].dtype; }

  Value emit(Named named, Values inputs, const ArraySpec& result) {
    graph_.primitives.push_back({std::move(named.name), std::move(named.arguments),
                                 std::move(inputs), graph_.values.size()});
    graph_.values.push_back(result);
    return graph_.values.size() - 1;
  }
  Value constant(const Array& a) {
    graph_.constants.emplace(graph_.values.size(), a);
    graph_.values.push_back({a.shape(), a.dtype()});
    return graph_.values.size() - 1;
  }
  Value shaped(const char* name, Value value, const Shape& shape) {
    return shape_of(value) == shape ? value
                                    : emit({name, {shape}}, {value}, {shape, dtype_of(value)});
  }
  Value broadcast(Value value, const Shape& shape) { return shaped("Broadcast", value, shape); }
  Value range(std::int64_t count, Dtype dtype) {
    return emit({"Arange", {0.0, static_cast<double>(count), 1.0}}, {}, {{count}, dtype});
  }

  Values translate(const TracedGraph& graph, Values values) {
    for (const TracedGraph::Instruction& instruction : graph.code) {
      const Op& op = instruction.op;
      Values in;
      for (const ValueId id : instruction.inputs) in.push_back(values[id]);
      if (op.kind == Kind::Capture) {
        values.push_back(constant(graph.captured[op.as<CaptureAttributes>().index]));
      } else if (op.kind == Kind::Call) {
        values.insert(values.end(), in.end() - instruction.result_count, in.end());
      } else {
        values.push_back(translate(op, std::move(in)));
      }
    }
    Values outputs;
    for (const ValueId id : graph.outputs) outputs.push_back(values[id]);
    return outputs;
  }

  Value translate(const Op& op, Values in) {
    const auto give = [&](Named named) { return emit(std::move(named), in, {op.shape, op.dtype}); };
    switch (op.kind) {
      case Kind::Constant:
        return broadcast(constant(Array(Scalar::load(&op.as<ConstantAttributes>().bits, op.dtype))),
                         op.shape);
      case Kind::Iota: return range(op.shape[0], op.dtype);
      case Kind::Map:
        for (Value& operand : in) operand = broadcast(operand, op.shape);
        if (op.is_map(MapOp::Cast) && op.dtype == dtype_of(in[0])) return in[0];
        return give(primitive_of(op));
      case Kind::Reduce:
        return give(
            {"Reduce", {code_of(op.as<ReduceAttributes>().op, {2, 3, 5, 4}), reduced_axes(op)}});
      case Kind::ArgReduce: {
        const auto& reduce = op.as<ArgReduceAttributes>();
        return give({"ArgReduce", {code_of(reduce.op, {1, 0}), reduce.axis}});
      }
      case Kind::Scan: {
        const auto& scan = op.as<ScanAttributes>();
        return give(
            {"Scan", {code_of(scan.op, {2, 3, 0, 1, 4}), scan.axis, scan.reverse, scan.inclusive}});
      }
      case Kind::ArgSort: return give({"ArgSort", {std::ssize(op.shape) - 1}});
      case Kind::Mark:
      case Kind::Replaced: return in[0];
      case Kind::Reshape: return shaped("Reshape", in[0], op.shape);
      case Kind::Broadcast: return broadcast(in[0], op.shape);
      case Kind::Transpose: return give({"Transpose", {op.as<TransposeAttributes>().order}});
      case Kind::Concatenate: return give({"Concatenate", {op.as<ConcatenateAttributes>().axis}});
      case Kind::Slice: return give({"Slice", bounds_of(op, op.shape, shape_of(in[0]))});
      case Kind::SliceUpdate: {
        Arguments arguments = bounds_of(op, shape_of(in[1]), op.shape);
        arguments.insert(arguments.begin(), overwrite);
        return give({"SliceUpdate", arguments});
      }
      case Kind::Alias: {
        if (op.dtype != dtype_of(in[0])) return give({"View", {op.dtype}});
        const auto& [strides, offset_bytes] = op.as<AliasAttributes>();
        return give(
            {"AsStrided",
             {op.shape, strides, offset_bytes / static_cast<std::int64_t>(size_of(op.dtype))}});
      }
      case Kind::Matmul: return matmul(op, std::move(in));
      case Kind::Gather: return gather(op, in);
      case Kind::Scatter: return scatter(op, in);
      case Kind::Composite: return composite(op, std::move(in));
      default: refuse_op(op);
    }
  }

  [[noreturn]] static void refuse_op(const Op& op) {
    refuse("export_function", "{} cannot be exported to a callback.",
           op.kind == Kind::Custom ? op.as<CustomAttributes>().name : op_name(op));
  }

  Value matmul(const Op& op, Values in) {
    for (Value& operand : in) {
      const Shape own = shape_of(operand);
      Shape shape = op.shape;
      std::copy(own.end() - 2, own.end(), shape.end() - 2);
      operand = broadcast(operand, shape);
    }
    return emit({"Matmul"}, in, {op.shape, op.dtype});
  }

  Indices indices_of(const Op& op, const Shape& table, Shape domain, Values arrays) {
    const GatherAttributes& places = op.places();
    Indices indices{std::move(arrays), places.indexed_axes, Shape(table.size(), 1), {}};
    const std::size_t rank = domain.size();
    const auto is_whole_axis = [&](std::size_t back) {
      const auto is_constant = [&](Value index) {
        const Shape shape = shape_of(index);
        return shape.size() < back || shape[shape.size() - back] == 1;
      };
      return back <= std::min(rank, table.size()) &&
             std::cmp_equal(places.walked_axes[rank - back], table.size() - back) &&
             table[table.size() - back] == domain[rank - back] &&
             std::ranges::all_of(indices.arrays, is_constant);
    };
    std::size_t kept = rank;
    for (std::size_t back = 1; is_whole_axis(back); ++back)
      indices.slice[table.size() - back] = domain[--kept];
    Shape aligned = domain;
    std::fill(aligned.begin() + kept, aligned.end(), 1);
    for (std::size_t axis = 0; axis < kept; ++axis) {
      const int walked = places.walked_axes[axis];
      if (walked < 0) continue;
      Shape along(rank, 1);
      along[axis] = table[walked];
      indices.arrays.push_back(
          shaped("Reshape", range(table[walked], dtype_of(indices.arrays[0])), along));
      indices.axes.push_back(walked);
    }
    domain.resize(kept);
    for (Value& index : indices.arrays)
      index = shaped("Reshape", broadcast(index, aligned), domain);
    indices.with_slices = domain;
    indices.with_slices.append(indices.slice.begin(), indices.slice.end());
    return indices;
  }

  Value gather(const Op& op, const Values& in) {
    Indices indices = indices_of(op, shape_of(in[0]), op.shape, {in.begin() + 1, in.end()});
    indices.arrays.insert(indices.arrays.begin(), in[0]);
    const Value slices = emit({"Gather", {indices.axes, indices.slice}}, indices.arrays,
                              {indices.with_slices, op.dtype});
    return shaped("Reshape", slices, op.shape);
  }

  Value scatter(const Op& op, const Values& in) {
    Indices indices = indices_of(op, op.shape, shape_of(in[1]), {in.begin() + 2, in.end()});
    indices.arrays.insert(indices.arrays.begin(), in[0]);
    indices.arrays.push_back(shaped("Reshape", in[1], indices.with_slices));
    const std::int64_t code =
        code_of(op.as<ScatterAttributes>().op, {2, 3, 0, 1, overwrite, overwrite});
    return emit({"Scatter", {code, indices.axes}}, indices.arrays, {op.shape, op.dtype});
  }

  /// Without the leading axes of size 1 that make up three.
  Value convolution(const Op& op, const ConvolutionShape& shape, Values in) {
    Axes strides;
    Axes before;
    Axes after;
    Axes dilations;
    for (const ConvolutionAxis& axis : shape.axes) {
      if (strides.empty() && axis == ConvolutionAxis{} && &axis != &shape.axes.back()) continue;
      strides.push_back(static_cast<int>(axis.stride));
      before.push_back(static_cast<int>(axis.padding));
      after.push_back(std::max(static_cast<int>(axis.reach() - axis.padding - axis.input), 0));
      dilations.push_back(static_cast<int>(axis.dilation));
    }
    const auto trimmed = [&](Shape sizes) {
      while (sizes.size() > strides.size() + 2) sizes.erase(sizes.begin() + 1);
      return sizes;
    };
    for (Value& operand : in) operand = shaped("Reshape", operand, trimmed(shape_of(operand)));
    const Named named{
        "Convolution",
        {strides, before, after, dilations, Axes(strides.size(), 1), shape.groups, false}};
    return shaped("Reshape", emit(named, in, {trimmed(op.shape), op.dtype}), op.shape);
  }

  Value composite(const Op& op, Values in) {
    const auto* sliding = op.composite<ConvolutionParameters>();
    if (sliding != nullptr && sliding->shape.pass == ConvolutionPass::Forward)
      return convolution(op, sliding->shape, std::move(in));
    const auto& attributes = op.as<CompositeAttributes>();
    if (attributes.decomposition == nullptr) refuse_op(op);
    Arrays examples;
    for (const Value value : in) examples.push_back(zeros(shape_of(value), dtype_of(value)));
    const TracedFunction parts(
        [&](const Arrays& inputs) {
          return Arrays{attributes.decomposition(inputs, attributes.parameters, op.device)};
        },
        examples);
    return translate(parts.graph(), std::move(in)).front();
  }

  static constexpr int overwrite = 4;  ///< MLX's code for an update that combines nothing.

  PrimitiveGraph graph_;
};

}  // namespace

PrimitiveGraph to_primitives(const Function& function, const Arrays& examples) {
  return Translation().run(TracedFunction(function, examples, RandomKeys::Frozen).graph());
}

}  // namespace ferrule
