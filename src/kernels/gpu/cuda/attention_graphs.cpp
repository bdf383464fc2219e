// The library finds its kernels by matching these patterns, so the order of the operations and the
// types between them are its choice.
#include "kernels/gpu/cuda/attention_graphs.h"

namespace ferrule::detail::cuda {
namespace {

using enum DnnGraph::Pointwise;
using DataType = cudnnDataType_t;
using Reduction = DnnGraph::Reduction;
using Slot = AttentionSlot;

DataType type_of(const AttentionShape& shape) {
  return shape.dtype == Dtype::Float16 ? DataType::Float16 : DataType::BFloat16;
}

class Builder {
 public:
  Builder(const AttentionShape& shape, const AttentionLayout& layout)
      : shape_(shape), layout_(layout) {}

  DnnGraph forward() && {
    const DnnTensor v = graph_.stored(Slot::v, operand(values_, layout_.v));
    const DnnTensor masked = causal(scores());
    const DnnTensor top = graph_.reduce(Reduction::Max, masked, graph_.virtual_tensor({rows_}));
    const DnnTensor weights = graph_.map(Exp, {graph_.map(Subtract, {masked, top})});
    const DnnTensor total = graph_.reduce(Reduction::Sum, weights, graph_.virtual_tensor({rows_}));
    // Without this result the library takes the graph for another.
    graph_.map(Add, {top, graph_.map(Log, {total})}, graph_.stored(Slot::logsumexp, {rows_}));
    graph_.matmul(graph_.map(Divide, {weights, total}, type_), v, out());
    return std::move(graph_);
  }

  DnnGraph backward() && {
    const PackedGradients packed(shape_);
    const auto gradient = [&](int slot, const Four& sizes, PackedGradients::Part where) {
      return graph_.stored(slot, {sizes, type_, {packed.size, sizes[3], where.position_step, 1}});
    };
    const DnnTensor cotangent =
        graph_.stored(Slot::cotangent, operand(results_, layout_.cotangent.value()));
    const DnnTensor terms = graph_.map(Multiply, {cotangent, out()});
    const DnnTensor means =
        graph_.map(Multiply,
                   {graph_.reduce(Reduction::Sum, terms, graph_.virtual_tensor({rows_})),
                    graph_.scalar(Slot::one)},
                   graph_.stored(Slot::means, {rows_}));

    const DnnTensor weights = graph_.map(
        Exp, {causal(graph_.map(Subtract, {scores(), graph_.stored(Slot::logsumexp, {rows_})}))});
    sum_over_queries(weights, cotangent, gradient(Slot::of_v, values_, packed.v));

    const DnnTensor v = graph_.stored(Slot::v, operand(values_, layout_.v).transpose());
    const DnnTensor centred =
        graph_.map(Subtract, {graph_.matmul(cotangent, v, graph_.virtual_tensor({pairs_})), means});
    const DnnTensor of_products =
        graph_.map(Multiply, {graph_.map(Multiply, {centred, weights}), scale_});
    sum_over_queries(of_products, q_, gradient(Slot::of_k, keys_, packed.k));

    DnnLayout k = transposed_k_.layout.transpose();
    k.type = DataType::Float32;
    const DnnTensor sums =
        graph_.matmul(of_products, graph_.view(transposed_k_, graph_.virtual_tensor(k)),
                      graph_.stored(Slot::sums_of_q, {queries_}));
    graph_.map(Identity, {sums}, gradient(Slot::of_q, queries_, packed.q));
    return std::move(graph_);
  }

 private:
  [[nodiscard]] DnnLayout operand(const Four& sizes, Four strides) const {
    for (int axis = 3; axis-- > 0;) {
      if (sizes[axis] == 1)
        strides[axis] = std::max(strides[2] * sizes[2], std::max(sizes[3], strides[1] * sizes[1]));
    }
    return {sizes, type_, strides};
  }

  DnnTensor out() {
    const std::int64_t position = shape_.query_heads * shape_.value_size;
    return graph_.stored(
        Slot::out, {results_, type_, {shape_.queries * position, shape_.value_size, position, 1}});
  }

  DnnTensor scores() {
    return graph_.map(Multiply,
                      {graph_.matmul(q_, transposed_k_, graph_.virtual_tensor({pairs_})), scale_});
  }

  DnnTensor causal(const DnnTensor& x) {
    if (!shape_.score.causal) return x;
    constexpr DataType integer = DataType::Int32;
    DnnTensor last_seen = graph_.index(x, 2, graph_.virtual_tensor({pairs_, integer}));
    const DnnTensor key = graph_.index(x, 3, graph_.virtual_tensor({pairs_, integer}));
    if (shape_.queries != shape_.keys) {
      last_seen = graph_.map(Add, {last_seen, graph_.scalar(Slot::keys, integer)}, integer);
      last_seen = graph_.map(Subtract, {last_seen, graph_.scalar(Slot::queries, integer)}, integer);
    }
    return graph_.map(Select, {x, graph_.scalar(Slot::minus_infinity),
                               graph_.map(NotLess, {last_seen, key}, DataType::Boolean)});
  }

  /// out = x^T y, summed over the heads that share a key head.
  void sum_over_queries(const DnnTensor& x, const DnnTensor& y, const DnnTensor& out) {
    const DnnTensor turned =
        graph_.view(x, graph_.virtual_tensor(DnnLayout{pairs_, type_}.transpose()));
    if (shape_.query_heads == shape_.key_heads) {
      graph_.matmul(turned, y, out);
      return;
    }
    const Four each_head{shape_.batch, shape_.query_heads, shape_.keys, y.layout.sizes[3]};
    graph_.reduce(Reduction::Sum,
                  graph_.matmul(turned, y, graph_.virtual_tensor({each_head, type_})), out);
  }

  const AttentionShape& shape_;
  const AttentionLayout& layout_;
  DataType type_ = type_of(shape_);
  Four queries_{shape_.batch, shape_.query_heads, shape_.queries, shape_.key_size};
  Four keys_{shape_.batch, shape_.key_heads, shape_.keys, shape_.key_size};
  Four values_{shape_.batch, shape_.key_heads, shape_.keys, shape_.value_size};
  Four results_{shape_.batch, shape_.query_heads, shape_.queries, shape_.value_size};
  Four pairs_{shape_.batch, shape_.query_heads, shape_.queries, shape_.keys};
  Four rows_{shape_.batch, shape_.query_heads, shape_.queries, 1};
  DnnGraph graph_;
  DnnTensor q_ = graph_.stored(Slot::q, operand(queries_, layout_.q));
  DnnTensor transposed_k_ = graph_.stored(Slot::k, operand(keys_, layout_.k).transpose());
  DnnTensor scale_ = graph_.scalar(Slot::scale);
};

}  // namespace

DnnGraph attention_graph(const AttentionShape& shape, const AttentionLayout& layout) {
  return Builder(shape, layout).forward();
}

DnnGraph attention_gradient_graph(const AttentionShape& shape, const AttentionLayout& layout) {
  return Builder(shape, layout).backward();
}

}  // namespace ferrule::detail::cuda
