#include "graph/node.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "base/environment.h"
#include "base/sizes.h"
#include "ferrule/check.h"
#include "ferrule/error.h"
#include "graph/formula.h"
#include "graph/nodes.h"
#include "graph/subgraph.h"
#include "graph/trace.h"
#include "runtime/memory/footprint.h"
#include "runtime/profile/capture.h"

namespace ferrule {
namespace detail {
namespace {

/// Byte offsets must fit in 63 bits, with room to round them up.
constexpr std::int64_t most_elements = std::int64_t{1} << 59;

/// A graph's nodes are made and freed by the thousand, which malloc's own thread cache is too small
/// for. It has no destructor, so it is still there for arrays that static destructors free.
struct SpareNodes {
  struct Link {
    Link* next;
  };
  Link* first;
  int room;
};
constinit thread_local SpareNodes spare_nodes{};

/// The last nodes that a thread has made: as many as a pass handles during one cache miss.
struct RecentNodes {
  std::uint32_t count;
  std::array<std::uintptr_t, 16> addresses;
};
constinit thread_local RecentNodes recent_nodes{};

/// With its alignment, and malloc's own word.
constexpr std::size_t bytes_per_node = sizeof(Node) + node_line_bytes + 16;
constexpr int most_spare_nodes = 32'768;
std::atomic<std::size_t> allocated_nodes{0};

/// At the start of a cache line, which takes malloc several times as long to find.
void* allocate_node() {
  void* const block = ::operator new(sizeof(Node) + node_line_bytes);
  const auto start = reinterpret_cast<std::uintptr_t>(block);
  auto* const node = reinterpret_cast<void**>(round_up(start + 1, node_line_bytes));
  node[-1] = block;
  allocated_nodes.fetch_add(1, std::memory_order_relaxed);
  note_heap_reused(bytes_per_node);
  return static_cast<void*>(node);
}

void free_node(void* node) noexcept {
  ::operator delete(static_cast<void**>(node)[-1]);
  allocated_nodes.fetch_sub(1, std::memory_order_relaxed);
  note_heap_freed(bytes_per_node);
}

/// Other threads' spare nodes count too.
std::size_t bytes_of_graphs() {
  const SpareNodes& spare = spare_nodes;
  const std::size_t own_spares = spare.first != nullptr ? most_spare_nodes - spare.room : 0;
  return (allocated_nodes - own_spares) * bytes_per_node;
}

void free_spare_nodes() noexcept {
  for (SpareNodes& spare = spare_nodes; spare.first != nullptr; ++spare.room)
    free_node(std::exchange(spare.first, spare.first->next));
}

[[maybe_unused]] const bool is_counted =
    set_owner(Footprint::Graphs, {&bytes_of_graphs, nullptr, &free_spare_nodes});

/// Opens the calling thread's list of spare nodes, and frees them when the thread ends.
struct SpareNodesOwner {
  SpareNodesOwner() {
#if !defined(__SANITIZE_ADDRESS__)
    spare_nodes.room = most_spare_nodes;
#endif
  }
  SpareNodesOwner(const SpareNodesOwner&) = delete;
  SpareNodesOwner& operator=(const SpareNodesOwner&) = delete;
  ~SpareNodesOwner() {
    free_spare_nodes();
    spare_nodes.room = 0;
  }
};

std::atomic<bool>& checking() {
  static std::atomic<bool> on{environment_flag("FERRULE_CHECK", false)};
  return on;
}

std::atomic<std::string (*)()> source_locator{nullptr};

}  // namespace

Node::Node(Kind node_kind, Dtype node_dtype, const Shape& node_shape, DeviceId node_device)
    : Op{node_kind, node_dtype, node_device, node_shape}, made_in(current_trace()) {
  RecentNodes& recent = recent_nodes;
  serial = ++recent.count;
  made_earlier = std::exchange(recent.addresses[serial % recent.addresses.size()],
                               reinterpret_cast<std::uintptr_t>(this));
  if (shape.size() > max_rank) {
    throw InvalidArgument(
        fmt::format("an array can have {} axes at most, not {}.", max_rank, shape.size()));
  }
  layout.strides.resize(shape.size());
  std::int64_t step = 1;
  for (std::size_t axis = shape.size(); axis-- > 0;) {
    if (shape[axis] < 0) {
      throw InvalidArgument(fmt::format("the shape {} has a negative size.", to_string(shape)));
    }
    layout.strides[axis] = step;
    if (__builtin_mul_overflow(step, std::max<std::int64_t>(shape[axis], 1), &step) ||
        step > most_elements) {
      throw SizeOverflow(fmt::format("an array of shape {} is too large.", to_string(shape)));
    }
    size *= shape[axis];
    if (shape[axis] == 1) unit_axes |= AxisMask{1} << axis;
  }
  static const bool traces_memory = environment_flag("FERRULE_TRACE_MEMORY", false);
  if (traces_memory || is_checking() || is_reporting()) {
    if (const auto locate = source_locator.load()) where = std::make_unique<std::string>(locate());
  }
}

void* Node::operator new(std::size_t /*size*/) {
  SpareNodes& spare = spare_nodes;
  if (spare.first == nullptr) {
    thread_local const SpareNodesOwner owner;
    return allocate_node();
  }
  ++spare.room;
  SpareNodes::Link* const taken = std::exchange(spare.first, spare.first->next);
  // On Intel's cores the next update of a count waits for all earlier stores, so for any miss.
  const auto next = reinterpret_cast<std::uintptr_t>(spare.first);
#pragma GCC unroll 8
  for (std::size_t at = 0; at < sizeof(Node); at += node_line_bytes)
    __builtin_prefetch(reinterpret_cast<const void*>(next + at), 1);
  return taken;
}

void Node::operator delete(void* memory) noexcept {
  SpareNodes& spare = spare_nodes;
  if (spare.room == 0) return free_node(memory);
  --spare.room;
  spare.first = new (memory) SpareNodes::Link{spare.first};
}

void Node::destroy(Node* node) noexcept {
  node->next_dead = nullptr;
  std::size_t count = 0;
  for (; node != nullptr; ++count) {
    Node* next = node->next_dead;
    node->prefetch_earlier<lines_in_node>();
    for (Array& input : node->inputs) {
      Node* child = std::exchange(input.node_, nullptr);
      if (child->drop_reference()) {
        child->next_dead = std::exchange(next, child);
      }
    }
    delete std::exchange(node, next);
  }
  if (count > most_spare_nodes) trim_heap();
}

void Node::set_evaluated(std::shared_ptr<Storage> value) noexcept {
  storage = std::move(value);
  if (keeps_inputs.load(std::memory_order_acquire)) return finish_kept(*this);
  inputs.clear();
  evaluated.store(true, std::memory_order_release);
}

void Node::set_layout(Layout view) {
  layout = std::move(view);
  contiguous = is_contiguous(shape, layout.strides);
}

void Node::take_line_of(const Node& original) {
  // One with other references is not new.
  if (original.where && references == 1) where = std::make_unique<std::string>(*original.where);
}

void Node::stand_for(Array value) {
  if (!value.node()->is_dense() || !value.node()->has_aligned_storage)
    value = make_map(MapOp::Cast, dtype, shape, {&value, 1}, device);
  value.node()->take_line_of(*this);
  inputs = {std::move(value)};
  is_replaced = true;
}

Op op_of(const Node& node) {
  if (node.is_replaced) return {Kind::Replaced, node.dtype, node.device, node.shape};
  if (node.kind != Kind::CallResult) return node;
  // Its call belongs to its trace.
  return {Kind::Mark, node.dtype, node.device, node.shape, MarkAttributes{Mark::Barrier}};
}

Array clone_of(const Node& node, std::span<const Array> inputs) {
  Op op = op_of(node);
  Array result = new_node(op.kind, op.dtype, op.shape, op.device);
  Node& clone = *result.node();
  clone.attributes = std::move(op.attributes);
  clone.set_layout(node.layout);
  clone.has_aligned_storage = node.has_aligned_storage;
  clone.take_line_of(node);
  clone.inputs.append(inputs.begin(), inputs.end());
  if (op.kind != Kind::Custom) return result;
  CustomAttributes custom = node.as<CustomAttributes>();
  for (Array& each : custom.results) each = clone_of(*each.node(), {});
  clone.set(std::move(custom));
  return result;
}

Array new_input(std::shared_ptr<Storage> storage, Dtype dtype, const Shape& shape,
                DeviceId device) {
  Array result = new_node(Kind::Input, dtype, shape, device);
  result.node()->set_evaluated(std::move(storage));
  return result;
}

std::string_view op_name(const Op& op) {
  switch (op.kind) {
    case Kind::Input:
    case Kind::Capture: return "input data";
    case Kind::Constant: return "full";
    case Kind::Iota: return "arange";
    case Kind::Map: return row_of(op.as<MapAttributes>().op).name;
    case Kind::Reduce: return name_of(op.as<ReduceAttributes>().op);
    case Kind::ArgReduce:
      return op.as<ArgReduceAttributes>().op == ArgReduceOp::ArgMax ? "argmax" : "argmin";
    case Kind::Scan: return name_of(op.as<ScanAttributes>().op);
    case Kind::ArgSort: return "argsort";
    case Kind::Sort: return "sort";
    case Kind::Mark:
      return op.as<MarkAttributes>().mark == Mark::StopGradient ? "stop_gradient" : "identity";
    case Kind::CallResult:
    case Kind::Replaced: return "identity";
    case Kind::Reshape: return "reshape";
    case Kind::Transpose: return "transpose";
    case Kind::Broadcast: return "broadcast_to";
    case Kind::Slice: return "slice";
    case Kind::Alias: return "view";
    case Kind::SliceUpdate: return "slice_update";
    case Kind::Concatenate: return "concatenate";
    case Kind::Gather: return "gather";
    case Kind::Scatter: return "scatter";
    case Kind::Matmul: return "matmul";
    case Kind::Composite:
      return std::visit([](const auto& parameters) { return parameters.name; },
                        op.as<CompositeAttributes>().parameters);
    case Kind::Formula: return op.as<FormulaAttributes>().formula->name;
    case Kind::Placeholder: return "input";
    case Kind::Call: return "custom_function";
    case Kind::Custom: return op.subgraph() != nullptr ? op.subgraph()->name() : "custom_op";
    case Kind::Result:
    case Kind::Output: break;
  }
  return "custom_op";
}

std::optional<Layout> apply_view(const Op& view, const Shape& input_shape, const Layout& input) {
  if (is_identity(view.kind)) return input;
  const std::size_t rank = view.shape.size();
  Layout result{{}, input.offset};
  if (view.kind == Kind::Reshape) {
    std::optional<Strides> strides = reshaped_strides(input_shape, input.strides, view.shape);
    if (!strides) return std::nullopt;
    result.strides = std::move(*strides);
  } else if (view.kind == Kind::Broadcast) {
    result.strides = broadcast_strides(input_shape, input.strides, rank);
  } else if (view.kind == Kind::Transpose) {
    for (const int axis : view.as<TransposeAttributes>().order)
      result.strides.push_back(input.strides[axis]);
  } else {
    for (std::size_t axis = 0; axis < rank; ++axis) {
      const auto [start, step] = view.as<SliceAttributes>().axes[axis];
      result.offset += start * input.strides[axis];
      result.strides.push_back(step * input.strides[axis]);
    }
  }
  return result;
}

bool is_checking() { return checking().load(std::memory_order_relaxed); }

}  // namespace detail

bool set_checking(bool on) { return detail::checking().exchange(on); }
void set_source_locator(std::string (*locate)()) { detail::source_locator = locate; }

}  // namespace ferrule
