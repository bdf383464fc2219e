#include "kernels/gpu/cuda/dnn_graph.h"

#include <algorithm>

#include "ferrule/error.h"
#include "runtime/cuda/dnn_backend.h"

namespace ferrule::detail::cuda {
namespace {

using namespace dnn_backend;

constexpr std::int64_t first_virtual_id = 1000;

class Describer {
 public:
  explicit Describer(Kind kind) {
    cudnnBackendDescriptor_t made = nullptr;
    check_dnn(dnn().cudnnBackendCreateDescriptor(static_cast<int>(kind), &made),
              "describe a graph");
    descriptor_ = {made, dnn().cudnnBackendDestroyDescriptor};
  }

  template <typename T>
  Describer& set(Attribute attribute, Type type, const T* values, std::size_t count) {
    check_dnn(dnn().cudnnBackendSetAttribute(
                  descriptor_.get(), static_cast<int>(attribute), static_cast<int>(type),
                  static_cast<std::int64_t>(count), static_cast<const void*>(values)),
              "describe a graph");
    return *this;
  }
  template <typename T>
  Describer& set(Attribute attribute, Type type, T value) {
    return set(attribute, type, &value, 1);
  }
  Describer& set(Attribute attribute, const DnnDescriptor& other) {
    return set(attribute, Type::Descriptor, other.get());
  }
  Describer& set(Attribute attribute, const DnnTensor& tensor) {
    return set(attribute, tensor.descriptor);
  }

  [[nodiscard]] const DnnDescriptor& unfinished() const { return descriptor_; }
  DnnDescriptor finish() {
    check_dnn(dnn().cudnnBackendFinalize(descriptor_.get()), "take a graph");
    return descriptor_;
  }

 private:
  DnnDescriptor descriptor_;
};

/// Gives how many there are.
std::int64_t get(const DnnDescriptor& descriptor, Attribute attribute, Type type, std::int64_t room,
                 void* values) {
  std::int64_t count = 0;
  check_dnn(dnn().cudnnBackendGetAttribute(descriptor.get(), static_cast<int>(attribute),
                                           static_cast<int>(type), room, &count, values),
            "choose a kernel");
  return count;
}

std::vector<DnnDescriptor> configurations_for(const DnnDescriptor& heuristics) {
  std::vector<DnnDescriptor> found;
  std::array<cudnnBackendDescriptor_t, 24> raw{};
  for (cudnnBackendDescriptor_t& one : raw)
    one = found.emplace_back(Describer(Kind::Configuration).unfinished()).get();
  const auto count = get(heuristics, Attribute::HeuristicsResults, Type::Descriptor, raw.size(),
                         static_cast<void*>(raw.data()));
  found.resize(std::min(static_cast<std::size_t>(count), found.size()));
  return found;
}

bool has_any(const DnnDescriptor& configuration, std::span<const DnnGraph::NumericalNote> notes) {
  if (notes.empty()) return false;
  const DnnDescriptor engine = Describer(Kind::Engine).unfinished();
  cudnnBackendDescriptor_t raw = engine.get();
  get(configuration, Attribute::ConfigurationEngine, Type::Descriptor, 1, static_cast<void*>(&raw));
  std::array<DnnGraph::NumericalNote, 10> own{};
  const auto end =
      own.begin() + std::min<std::int64_t>(get(engine, Attribute::EngineNotes, Type::NumericalNote,
                                               own.size(), own.data()),
                                           own.size());
  return std::find_first_of(own.begin(), end, notes.begin(), notes.end()) != end;
}

}  // namespace

void DnnPlan::run(CUstream stream, std::span<void* const> slots, void* workspace) const {
  std::vector<void*> values;
  values.reserve(slots_.size());
  for (const std::int64_t id : slots_) values.push_back(slots[id - 1]);
  const DnnDescriptor pointers =
      Describer(Kind::VariantPack)
          .set(Attribute::PointerIds, Type::Int64, slots_.data(), slots_.size())
          .set(Attribute::PointerValues, Type::Pointer, values.data(), values.size())
          .set(Attribute::PointerWorkspace, Type::Pointer, workspace)
          .finish();
  check_dnn(dnn().cudnnSetStream(handle_.get(), stream), "take a stream");
  check_dnn(dnn().cudnnBackendExecute(handle_.get(), plan_.get(), pointers.get()), "run a graph");
}

DnnDescriptor DnnGraph::tensor(std::int64_t id, cudnnDataType_t type,
                               std::span<const std::int64_t> sizes,
                               std::span<const std::int64_t> strides, Storage storage) {
  if (storage != Storage::None) slots_.push_back(id);
  parts_.push_back(Describer(Kind::Tensor)
                       .set(Attribute::TensorId, Type::Int64, id)
                       .set(Attribute::TensorType, Type::DataType, type)
                       .set(Attribute::TensorSizes, Type::Int64, sizes.data(), sizes.size())
                       .set(Attribute::TensorStrides, Type::Int64, strides.data(), strides.size())
                       .set(Attribute::TensorAlignment, Type::Int64, std::int64_t{16})
                       .set(Attribute::TensorIsVirtual, Type::Boolean, storage == Storage::None)
                       .set(Attribute::TensorIsByValue, Type::Boolean, storage == Storage::Host)
                       .finish());
  return parts_.back();
}

DnnTensor DnnGraph::tensor(std::int64_t id, const DnnLayout& layout, Storage storage) {
  return {tensor(id, layout.type, layout.sizes, layout.strides, storage), layout};
}

DnnTensor DnnGraph::stored(int slot, const DnnLayout& layout) {
  return tensor(slot + 1, layout, Storage::Device);
}

DnnTensor DnnGraph::scalar(int slot, cudnnDataType_t type) {
  return tensor(slot + 1, {{1, 1, 1, 1}, type}, Storage::Host);
}

DnnTensor DnnGraph::virtual_tensor(const DnnLayout& layout) {
  return tensor(first_virtual_id + static_cast<std::int64_t>(parts_.size()), layout, Storage::None);
}

DnnTensor DnnGraph::pointwise(Pointwise op, std::span<const DnnTensor> inputs,
                              std::optional<std::int64_t> axis, const DnnTensor& out) {
  using enum cudnnDataType_t;
  const bool is_exact = !axis && (out.layout.type == Int32 || out.layout.type == Boolean);
  Describer kind(Kind::Pointwise);
  kind.set(Attribute::PointwiseMode, Type::PointwiseMode, op)
      .set(Attribute::PointwisePrecision, Type::DataType, is_exact ? out.layout.type : Float32);

  if (axis) kind.set(Attribute::PointwiseAxis, Type::Int64, *axis);
  Describer operation(Kind::PointwiseOperation);
  operation.set(Attribute::PointwiseOp, parts_.emplace_back(kind.finish()))
      .set(Attribute::PointwiseOut, out);
  constexpr std::array places{Attribute::PointwiseFirst, Attribute::PointwiseSecond,
                              Attribute::PointwiseThird};
  for (std::size_t i = 0; i < inputs.size(); ++i) operation.set(places.at(i), inputs[i]);
  operations_.push_back(parts_.emplace_back(operation.finish()).get());
  return out;
}

DnnTensor DnnGraph::map(Pointwise op, std::initializer_list<DnnTensor> inputs,
                        const DnnTensor& out) {
  return pointwise(op, inputs, {}, out);
}

DnnTensor DnnGraph::index(const DnnTensor& x, std::int64_t axis, const DnnTensor& out) {
  return pointwise(Pointwise::Index, {&x, 1}, axis, out);
}

DnnTensor DnnGraph::matmul(const DnnTensor& a, const DnnTensor& b, const DnnTensor& out) {
  const DnnDescriptor kind = parts_.emplace_back(
      Describer(Kind::Matmul)
          .set(Attribute::MatmulPrecision, Type::DataType, cudnnDataType_t::Float32)
          .finish());
  parts_.push_back(Describer(Kind::MatmulOperation)
                       .set(Attribute::MatmulDescriptor, kind)
                       .set(Attribute::MatmulA, a)
                       .set(Attribute::MatmulB, b)
                       .set(Attribute::MatmulC, out)
                       .finish());
  operations_.push_back(parts_.back().get());
  return out;
}

DnnTensor DnnGraph::reduce(Reduction op, const DnnTensor& x, const DnnTensor& out) {
  const DnnDescriptor kind = parts_.emplace_back(
      Describer(Kind::Reduction)
          .set(Attribute::ReductionMode, Type::ReductionMode, op)
          .set(Attribute::ReductionPrecision, Type::DataType, cudnnDataType_t::Float32)
          .finish());
  parts_.push_back(Describer(Kind::ReductionOperation)
                       .set(Attribute::ReductionOp, kind)
                       .set(Attribute::ReductionIn, x)
                       .set(Attribute::ReductionOut, out)
                       .finish());
  operations_.push_back(parts_.back().get());
  return out;
}

DnnTensor DnnGraph::view(const DnnTensor& x, const DnnTensor& out) {
  parts_.push_back(Describer(Kind::ViewOperation)
                       .set(Attribute::ViewIn, x)
                       .set(Attribute::ViewOut, out)
                       .finish());
  operations_.push_back(parts_.back().get());
  return out;
}

void DnnGraph::convolve(const ConvolutionShape& shape) {
  using enum cudnnDataType_t;
  const cudnnDataType_t summed = shape.dtype == Dtype::Float64 ? Float64 : Float32;
  const cudnnDataType_t type = shape.dtype == Dtype::Float16    ? Float16
                               : shape.dtype == Dtype::BFloat16 ? BFloat16
                                                                : summed;
  const std::int64_t rank = shape.axes[0] == ConvolutionAxis{} ? 2 : 3;
  Describer kind(Kind::Convolution);
  kind.set(Attribute::ConvolutionPrecision, Type::DataType, summed)
      .set(Attribute::ConvolutionMode, Type::ConvolutionMode, cross_correlation)
      .set(Attribute::ConvolutionRank, Type::Int64, rank);
  const auto set_axes = [&](Attribute attribute, std::int64_t ConvolutionAxis::*size) {
    const std::array all{shape.axes[0].*size, shape.axes[1].*size, shape.axes[2].*size};
    kind.set(attribute, Type::Int64, all.data() + 3 - rank, rank);
  };
  set_axes(Attribute::ConvolutionDilations, &ConvolutionAxis::dilation);
  set_axes(Attribute::ConvolutionStrides, &ConvolutionAxis::stride);
  set_axes(Attribute::ConvolutionPaddingBefore, &ConvolutionAxis::padding);
  set_axes(Attribute::ConvolutionPaddingAfter, &ConvolutionAxis::padding);

  // The library lists the channels second, wherever they lie in memory.
  const auto stored_at = [&](int slot, Shape sizes) {
    if (rank == 2) sizes.erase(sizes.begin() + 1);
    Strides strides = contiguous_strides(sizes);
    for (Shape* list : {&sizes, &strides})
      std::rotate(list->begin() + 1, list->end() - 1, list->end());
    return tensor(slot + 1, type, sizes, strides, Storage::Device);
  };
  struct Pass {
    Kind kind;
    Attribute first;
    int weights;
    int input;
    int output;
  };
  constexpr std::array passes{
      Pass{Kind::ForwardConvolution, Attribute::ForwardConvolution, 1, 0, 2},
      Pass{Kind::InputGradient, Attribute::InputGradient, 1, 2, 0},
      Pass{Kind::WeightGradient, Attribute::WeightGradient, 2, 0, 1}};
  const Pass& pass = passes[static_cast<std::size_t>(shape.pass)];
  const auto nth = [&](int n) { return static_cast<Attribute>(static_cast<int>(pass.first) + n); };
  Describer operation(pass.kind);
  if (summed == Float64) {
    operation.set(nth(0), Type::Float64, 1.0).set(nth(1), Type::Float64, 0.0);
  } else {
    operation.set(nth(0), Type::Float32, 1.0F).set(nth(1), Type::Float32, 0.0F);
  }
  operation.set(nth(2), parts_.emplace_back(kind.finish()));
  operation.set(nth(3), stored_at(pass.weights, shape.weights_shape()))
      .set(nth(4), stored_at(pass.input, shape.input_shape()))
      .set(nth(5), stored_at(pass.output, shape.output_shape()));
  operations_.push_back(parts_.emplace_back(operation.finish()).get());
}

DnnPlan DnnGraph::plan(const DnnHandle& handle, std::size_t most_workspace_bytes,
                       std::span<const NumericalNote> unwanted) && {
  const DnnDescriptor graph =
      Describer(Kind::Graph)
          .set(Attribute::GraphHandle, Type::Handle, handle.get())
          .set(Attribute::GraphOperations, Type::Descriptor, operations_.data(), operations_.size())
          .finish();
  std::string failure = "cuDNN has no kernel for a graph, or none with a small enough workspace.";
  for (const int mode : {quick_heuristics, fallback_heuristics}) {
    const DnnDescriptor heuristics = Describer(Kind::Heuristics)
                                         .set(Attribute::HeuristicsGraph, graph)
                                         .set(Attribute::HeuristicsMode, Type::HeuristicsMode, mode)
                                         .finish();
    for (const DnnDescriptor& configuration : configurations_for(heuristics)) {
      DnnPlan plan;
      try {
        if (has_any(configuration, unwanted)) continue;
        plan.plan_ = Describer(Kind::Plan)
                         .set(Attribute::PlanHandle, Type::Handle, handle.get())
                         .set(Attribute::PlanConfiguration, configuration)
                         .finish();
      } catch (const BackendError& error) {
        failure = error.what();
        continue;
      }
      get(plan.plan_, Attribute::PlanWorkspace, Type::Int64, 1, &plan.workspace_bytes_);
      if (plan.workspace_bytes_ > most_workspace_bytes) continue;
      parts_.insert(parts_.end(), {graph, heuristics, configuration});
      plan.handle_ = handle;
      plan.parts_ = std::move(parts_);
      plan.slots_ = std::move(slots_);
      return plan;
    }
    if (unwanted.empty()) break;  // The fallbacks serve where the notes rule out all the rest.
  }
  throw BackendError(failure);
}

}  // namespace ferrule::detail::cuda
