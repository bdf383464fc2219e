// What an Array is inside.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/map_ops.h"
#include "ferrule/array.h"
#include "ferrule/custom_op.h"
#include "graph/composite.h"
#include "graph/layout.h"
#include "storage/storage.h"

namespace ferrule::detail {

/// After each kind: its inputs; its attributes.
enum class Kind : std::uint8_t {
  Input,        ///< Has storage from the start.
  Constant,     ///< None; the value's bits.
  Iota,         ///< None.
  Map,          ///< The operands.
  Reduce,       ///< One; an AxisMask.
  ArgReduce,    ///< One; the axis.
  Scan,         ///< One, contiguous; the axis, whether it is reversed, whether it is inclusive.
  ArgSort,      ///< One, contiguous. Along the last axis.
  Reshape,      ///< One. Its op is a Mark.
  Transpose,    ///< One; the order.
  Broadcast,    ///< One.
  Slice,        ///< One; the starts, then the steps.
  Alias,        ///< One; the strides, then the offset in bytes. No kernel is fused through it.
  SliceUpdate,  ///< The array, and the update in the window's shape; as for Slice.
  Concatenate,  ///< The parts; the axis.
  Gather,       ///< The table, then the indices; the indexed axes, then the walked ones.
  Scatter,    ///< The table, the updates in the domain's shape, the indices; as for Gather. Its op
              ///< is a ScatterOp.
  Matmul,     ///< Two.
  Composite,  ///< See composite.h.
  Custom,     ///< Any. See Note [Several outputs].
  Result,     ///< None.
  Output,     ///< A Custom; the number of one of its results.
  Placeholder,  ///< None. It stands for an input of a traced function, and has no value.
  Call,         ///< See trace.h.
};

constexpr bool is_view(Kind kind) {
  return kind == Kind::Reshape || kind == Kind::Transpose || kind == Kind::Broadcast ||
         kind == Kind::Slice || kind == Kind::Alias || kind == Kind::Output;
}

/// The kinds that a fused kernel makes from nothing.
constexpr bool has_no_inputs(Kind kind) { return kind == Kind::Constant || kind == Kind::Iota; }

/// Those that combine are in the order of ReduceOp.
enum class ScatterOp : std::uint8_t { Sum, Product, Max, Min, Overwrite, OverwriteDistinct };

inline constexpr std::size_t storage_alignment = 16;

/// See Note [Traces].
using TraceNumber = std::uint64_t;

/// What few kinds need, kept out of the node.
struct Payload {
  virtual ~Payload() = default;
};

struct CompositePayload final : Payload {
  CompositeParameters parameters;
  Decomposition decomposition = nullptr;
};

/// Note [Several outputs]
/// A node with several outputs owns a Result node for each, which gets the storage. Users hold
/// Output nodes: views of a result, with an edge to its producer. No edge points back, so siblings
/// form no cycle.
struct CustomPayload final : Payload {
  std::string name;
  RecordOp record;
  std::vector<Array> results;
  /// Its kernel may refuse the values that it meets. It then runs in a stage of its own, which eval
  /// waits for, so that the error spoils no other array.
  bool may_fail = false;
};

/// Note [Who may touch a node]
/// The first group of fields never changes once the node has a second reference. The second is for
/// the one eval that has claimed the node, until `evaluated` is set; from then on `storage` is
/// fixed and anyone may read it. The last is guarded by the graph's lock.
struct Node {
  Node(Kind node_kind, Dtype node_dtype, const Shape& node_shape, DeviceId node_device);

  static void* operator new(std::size_t size);
  static void operator delete(void* memory) noexcept;
  /// Destroys a node, and those that only it kept alive, without recursion.
  static void destroy(Node* node) noexcept;

  /// Whether it was the last. A sole owner is spared the atomic update.
  [[nodiscard]] bool drop_reference() noexcept {
    return references.load(std::memory_order_acquire) == 1 ||
           references.fetch_sub(1, std::memory_order_acq_rel) == 1;
  }
  [[nodiscard]] bool is_evaluated() const noexcept {
    return evaluated.load(std::memory_order_acquire);
  }
  [[nodiscard]] std::size_t size_bytes() const noexcept {
    return static_cast<std::size_t>(size) * size_of(dtype);
  }
  /// Whether it is laid out as a computed node is.
  [[nodiscard]] bool is_dense() const noexcept { return contiguous && layout.offset == 0; }
  /// Gives the node its value, and lets go of its inputs.
  void set_evaluated(std::shared_ptr<Storage> value) noexcept;
  void set_layout(Layout view);
  /// For a node that eval made, in place of one that the user did.
  void take_line_of(const Node& original);
  /// Makes a claimed, computed node stand for `value`, which has its shape and dtype.
  void stand_for(Array value);
  void add_input(Array input) {
    trace = std::max(trace, input.node()->trace);
    inputs.push_back(std::move(input));
  }

  template <typename T>
  [[nodiscard]] T& payload_as() const {
    return static_cast<T&>(*payload);
  }

  std::atomic<std::uint32_t> references{1};
  const Kind kind;
  std::uint8_t op = 0;  ///< The kind's own enum of ops, or the index of a composite's kind.
  const Dtype dtype;
  bool contiguous = true;
  /// Whether its storage starts at a multiple of `storage_alignment`, as all that is computed does.
  bool has_aligned_storage = true;
  const DeviceId device;
  AxisMask unit_axes = 0;  ///< Those of size 1.
  std::int64_t size = 1;
  const Shape shape;
  Layout layout;
  SmallVector<std::int64_t, 4> attributes;
  std::shared_ptr<Payload> payload;
  TraceNumber trace = 0;
  TraceNumber made_in = 0;             ///< Its thread's innermost trace at the time.
  std::unique_ptr<std::string> where;  ///< The user's source line, if it is wanted.

  std::atomic<bool> evaluated{false};
  std::atomic<bool> keeps_inputs{false};
  bool decomposed = false;  ///< Its only input is now its value: see `stand_for`.
  SmallVector<Array, 3> inputs;
  std::shared_ptr<Storage> storage;

  std::uint64_t claim = 0;  ///< The last eval that met it.
  union {
    std::int32_t entry = 0;  ///< Its place on that eval's tape.
    Node* next_dead;         ///< While it is destroyed.
  };
};

inline Array new_node(Kind kind, Dtype dtype, const Shape& shape, DeviceId device) {
  return Array(new Node(kind, dtype, shape, device));
}
/// Dense, unless its layout is set afterwards.
Array new_input(std::shared_ptr<Storage> storage, Dtype dtype, const Shape& shape, DeviceId device);

/// A node like the claimed `node`, over inputs that are laid out as its own are.
Array clone_of(const Node& node, std::span<const Array> inputs);

/// The name of the op that made it. Static text.
std::string_view op_name(const Node& node);
inline Label label_of(const Node& node) {
  return {op_name(node), &node.shape, node.dtype, node.where.get()};
}

/// What a view, or the window of a SliceUpdate, makes of any layout of its input. None only for a
/// Reshape that strides cannot express.
std::optional<Layout> apply_view(const Node& view, const Shape& input_shape, const Layout& input);

bool is_checking();

}  // namespace ferrule::detail
