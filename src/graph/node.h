// What an Array is inside.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "ferrule/copies.h"
#include "graph/op.h"
#include "storage/storage.h"

namespace ferrule::detail {

inline constexpr std::size_t storage_alignment = 16;

/// See Note [Traces].
using TraceNumber = std::uint64_t;

/// Note [Who may touch a node]
/// The op and the first group of fields never change once the node has a second reference. The
/// second is for the one eval that has claimed the node, until `evaluated` is set; from then on
/// `storage` is fixed and anyone may read it. The last is guarded by the graph's lock.
struct Node : Op {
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
    if (input.node()->is_exported) [[unlikely]]
      input = snapshot(std::move(input));
    trace = std::max(trace, input.node()->trace);
    inputs.push_back(std::move(input));
  }
  /// For a view of `input`.
  void share_storage_of(const Node& input) {
    has_aligned_storage = input.has_aligned_storage;
    viewed_bytes = input.viewed_bytes != 0 ? input.viewed_bytes : input.size_bytes();
  }

  std::atomic<std::uint32_t> references{1};
  bool contiguous = true;
  /// Whether its storage starts at a multiple of `storage_alignment`, as all that is computed does.
  bool has_aligned_storage = true;
  bool is_exported = false;  ///< See Note [Writable views].
  AxisMask unit_axes = 0;    ///< Those of size 1.
  std::uint32_t serial;      ///< Counts the nodes that its thread has made, and wraps around.
  std::int64_t size = 1;
  std::size_t viewed_bytes = 0;  ///< Of a view: the size of the array that it lies in.
  Layout layout;
  TraceNumber trace = 0;
  TraceNumber made_in = 0;             ///< Its thread's innermost trace at the time.
  std::unique_ptr<std::string> where;  ///< The user's source line, if it is wanted.

  std::atomic<bool> evaluated{false};
  std::atomic<bool> keeps_inputs{false};
  bool is_replaced = false;  ///< Its only input is now its value: see `stand_for`.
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

/// What a node that still has its inputs does with them.
Op op_of(const Node& node);
/// A node like the claimed `node`, over inputs that are laid out as its own are.
Array clone_of(const Node& node, std::span<const Array> inputs);

/// The name of the op that made it. Static text.
std::string_view op_name(const Op& op);
inline Label label_of(const Node& node) {
  return {op_name(node), &node.shape, node.dtype, node.where.get()};
}

/// What a view, or the window of a SliceUpdate, makes of any layout of its input. None only for a
/// Reshape that strides cannot express.
std::optional<Layout> apply_view(const Op& view, const Shape& input_shape, const Layout& input);

bool is_checking();

}  // namespace ferrule::detail
