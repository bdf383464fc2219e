#include "kernels/gpu/cuda/dnn_graph.h"

#include "ferrule/error.h"

namespace ferrule::detail::cuda {
namespace {

// The numbers of these three are those of cudnn_graph.h.
enum class Kind : int {
  Pointwise = 0,
  Configuration = 3,
  Heuristics = 4,
  Plan = 5,
  PointwiseOperation = 13,
  Graph = 15,
  Pointers = 16,
  Tensor = 17,
  Product = 18,
  ProductOperation = 19,
  Reduction = 21,
  ReductionOperation = 22,
  ViewOperation = 31,
};
enum class Type : int {
  Handle = 0,
  DataType = 1,
  Boolean = 2,
  Int64 = 3,
  Pointer = 6,
  HeuristicsMode = 8,
  PointwiseMode = 14,
  Descriptor = 15,
  ReductionMode = 18
};
enum class Attribute : int {
  PointwiseMode = 0,
  PointwisePrecision = 1,
  PointwiseAxis = 9,
  HeuristicsMode = 200,
  HeuristicsGraph = 201,
  HeuristicsResults = 202,
  PlanHandle = 400,
  PlanConfiguration = 401,
  PlanWorkspace = 402,

  PointwiseOp = 750,
  PointwiseFirst = 751,
  PointwiseSecond = 752,
  PointwiseOut = 753,
  PointwiseThird = 758,
  GraphHandle = 800,
  GraphOperations = 801,

  TensorAlignment = 900,
  TensorType = 901,
  TensorSizes = 902,
  TensorStrides = 903,
  TensorId = 906,
  TensorIsVirtual = 907,
  TensorIsByValue = 908,
  PointerIds = 1000,
  PointerValues = 1001,
  PointerWorkspace = 1003,
  ProductPrecision = 1500,
  ProductLeft = 1520,
  ProductRight = 1521,
  ProductOut = 1522,
  ProductOp = 1523,
  ReductionMode = 1600,
  ReductionPrecision = 1601,
  ReductionIn = 1610,
  ReductionOut = 1611,
  ReductionOp = 1612,
  ViewIn = 2200,
  ViewOut = 2201,

};
constexpr int quick_heuristics = 3;
constexpr std::int64_t first_passing_id = 1000;

class Describer {
 public:
  explicit Describer(Kind kind) {
    DnnApi::Descriptor made = nullptr;
    check_dnn(dnn().descriptor_create(static_cast<int>(kind), &made), "describe a graph");
    descriptor_ = {made, dnn().descriptor_destroy};
  }

  template <typename T>
  Describer& set(Attribute attribute, Type type, const T* values, std::size_t count) {
    check_dnn(
        dnn().descriptor_set(descriptor_.get(), static_cast<int>(attribute), static_cast<int>(type),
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
    check_dnn(dnn().descriptor_finalize(descriptor_.get()), "take a graph");
    return descriptor_;
  }

 private:
  DnnDescriptor descriptor_;
};

/// Gives how many there are.
std::int64_t get(const DnnDescriptor& descriptor, Attribute attribute, Type type, std::int64_t room,
                 void* values) {
  std::int64_t count = 0;
  check_dnn(dnn().descriptor_get(descriptor.get(), static_cast<int>(attribute),
                                 static_cast<int>(type), room, &count, values),
            "choose a kernel");
  return count;
}

std::vector<DnnDescriptor> configurations_for(const DnnDescriptor& heuristics) {
  std::vector<DnnDescriptor> found;
  std::array<DnnApi::Descriptor, 8> raw{};
  for (DnnApi::Descriptor& one : raw)
    one = found.emplace_back(Describer(Kind::Configuration).unfinished()).get();
  const auto count = get(heuristics, Attribute::HeuristicsResults, Type::Descriptor, raw.size(),
                         static_cast<void*>(raw.data()));
  found.resize(std::min(static_cast<std::size_t>(count), found.size()));
  return found;
}

}  // namespace

void DnnPlan::run(Stream stream, std::span<void* const> slots, void* workspace) const {
  std::vector<void*> values;
  values.reserve(slots_.size());
  for (const std::int64_t id : slots_) values.push_back(slots[id - 1]);
  const DnnDescriptor pointers =
      Describer(Kind::Pointers)
          .set(Attribute::PointerIds, Type::Int64, slots_.data(), slots_.size())
          .set(Attribute::PointerValues, Type::Pointer, values.data(), values.size())
          .set(Attribute::PointerWorkspace, Type::Pointer, workspace)
          .finish();
  check_dnn(dnn().set_stream(handle_.get(), stream), "take a stream");
  check_dnn(dnn().execute(handle_.get(), plan_.get(), pointers.get()), "run a graph");
}

DnnTensor DnnGraph::tensor(std::int64_t id, const DnnLayout& layout, Storage storage) {
  if (storage != Storage::None) slots_.push_back(id);
  parts_.push_back(Describer(Kind::Tensor)
                       .set(Attribute::TensorId, Type::Int64, id)
                       .set(Attribute::TensorType, Type::DataType, layout.type)
                       .set(Attribute::TensorSizes, Type::Int64, layout.sizes.data(), 4)
                       .set(Attribute::TensorStrides, Type::Int64, layout.strides.data(), 4)
                       .set(Attribute::TensorAlignment, Type::Int64, std::int64_t{16})
                       .set(Attribute::TensorIsVirtual, Type::Boolean, storage == Storage::None)
                       .set(Attribute::TensorIsByValue, Type::Boolean, storage == Storage::Host)
                       .finish());
  return {parts_.back(), layout};
}

DnnTensor DnnGraph::stored(int slot, const DnnLayout& layout) {
  return tensor(slot + 1, layout, Storage::Device);
}

DnnTensor DnnGraph::scalar(int slot, DnnApi::DataType type) {
  return tensor(slot + 1, {{1, 1, 1, 1}, type}, Storage::Host);
}

DnnTensor DnnGraph::passing(const DnnLayout& layout) {
  return tensor(first_passing_id + static_cast<std::int64_t>(parts_.size()), layout, Storage::None);
}

DnnTensor DnnGraph::pointwise(Pointwise op, std::span<const DnnTensor> inputs,
                              std::optional<std::int64_t> axis, const DnnTensor& out) {
  using enum DnnApi::DataType;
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

DnnTensor DnnGraph::product(const DnnTensor& a, const DnnTensor& b, const DnnTensor& out) {
  const DnnDescriptor kind = parts_.emplace_back(
      Describer(Kind::Product)
          .set(Attribute::ProductPrecision, Type::DataType, DnnApi::DataType::Float32)
          .finish());
  parts_.push_back(Describer(Kind::ProductOperation)
                       .set(Attribute::ProductOp, kind)
                       .set(Attribute::ProductLeft, a)
                       .set(Attribute::ProductRight, b)
                       .set(Attribute::ProductOut, out)
                       .finish());
  operations_.push_back(parts_.back().get());
  return out;
}

DnnTensor DnnGraph::reduce(Reduction op, const DnnTensor& x, const DnnTensor& out) {
  const DnnDescriptor kind = parts_.emplace_back(
      Describer(Kind::Reduction)
          .set(Attribute::ReductionMode, Type::ReductionMode, op)
          .set(Attribute::ReductionPrecision, Type::DataType, DnnApi::DataType::Float32)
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

DnnPlan DnnGraph::plan(const DnnHandle& handle, std::size_t most_workspace_bytes) && {
  const DnnDescriptor graph =
      Describer(Kind::Graph)
          .set(Attribute::GraphHandle, Type::Handle, handle.get())
          .set(Attribute::GraphOperations, Type::Descriptor, operations_.data(), operations_.size())

          .finish();
  const DnnDescriptor heuristics =
      Describer(Kind::Heuristics)
          .set(Attribute::HeuristicsGraph, graph)
          .set(Attribute::HeuristicsMode, Type::HeuristicsMode, quick_heuristics)
          .finish();
  std::string failure = "cuDNN has no kernel for a graph, or none with a small enough workspace.";
  for (const DnnDescriptor& configuration : configurations_for(heuristics)) {
    DnnPlan plan;
    try {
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
  throw BackendError(failure);
}

}  // namespace ferrule::detail::cuda
