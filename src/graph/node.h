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
inline constexpr std::size_t node_line_bytes = 64;
inline constexpr int lines_in_node = 5;

/// See Note [Traces].
using TraceNumber = std::uint64_t;

/// All that a walk over the graph needs of a node, in its first cache line.
struct Links {
  /// Whether it was the last. A sole owner is spared the atomic update.
  [[nodiscard]] bool drop_reference() noexcept {
    return references.load(std::memory_order_acquire) == 1 ||
           references.fetch_sub(1, std::memory_order_acq_rel) == 1;
  }
  [[nodiscard]] bool is_evaluated() const noexcept {
    return evaluated.load(std::memory_order_acquire);
  }

  std::atomic<std::uint32_t> references{1};
  std::int32_t entry = 0;  ///< Its place on the tape of the eval that `claim` names.
  union {
    std::uint64_t claim = 0;  ///< The last eval that met it.
    Node* next_dead;          ///< While it is destroyed.
  };
  std::atomic<bool> evaluated{false};
  std::atomic<bool> keeps_inputs{false};
  bool is_replaced = false;  ///< Its only input is now its value: see `stand_for`.
  bool contiguous = true;
  /// Whether its storage starts at a multiple of `storage_alignment`, as all that is computed does.
  bool has_aligned_storage = true;
  bool is_exported = false;  ///< See Note [Writable views].
  SmallVector<Array, 3> inputs;
};

/// Note [Who may touch a node]
/// `claim` and `entry` are guarded by the graph's lock. `inputs`, `is_replaced` and `storage` are
/// for the one eval that has claimed the node, until `evaluated` is set; from then on `storage` is
/// fixed and anyone may read it. The op and its layout never change once the node has a second
/// reference.
///
/// A long loop's graph outgrows the caches, so the host's time goes by the lines that it touches. A
/// node has five, and most nodes are compared with an executable's by the first three.
struct Node : Links, Op {
  Node(Kind node_kind, Dtype node_dtype, const Shape& node_shape, DeviceId node_device);

  static void* operator new(std::size_t size);
  static void operator delete(void* memory) noexcept;
  /// Destroys a node, and those that only it kept alive, without recursion.
  static void destroy(Node* node) noexcept;

  /// For a pass that goes against the order in which nodes were made, and reads so many lines.
  template <int Lines>
  void prefetch_earlier() const noexcept {
#pragma GCC unroll 5
    for (int line = 0; line < Lines; ++line)
      __builtin_prefetch(reinterpret_cast<const void*>(made_earlier + line * node_line_bytes), 1);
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
  void add_input(Array&& input) {
    if (input.node()->is_exported) [[unlikely]]
      input = snapshot(std::move(input));
    trace = std::max(trace, input.node()->trace);
    inputs.push_back(std::move(input));
  }
  void add_input(const Array& input) { add_input(input.node()->share()); }
  /// Another handle on it.
  Array share() noexcept {
    references.fetch_add(1, std::memory_order_relaxed);
    return Array(this);
  }
  /// For a view of `input`.
  void share_storage_of(const Node& input) {
    has_aligned_storage = input.has_aligned_storage;
    viewed_bytes = input.viewed_bytes != 0 ? input.viewed_bytes : input.size_bytes();
  }

  /// Where its thread made a node a little before it. That may be gone.
  std::uintptr_t made_earlier;

  AxisMask unit_axes = 0;  ///< Those of size 1.
  std::uint32_t serial;    ///< Counts the nodes that its thread has made, and wraps around.
  std::int64_t size = 1;
  std::size_t viewed_bytes = 0;  ///< Of a view: the size of the array that it lies in.
  TraceNumber trace = 0;
  TraceNumber made_in;                 ///< Its thread's innermost trace at the time.
  std::unique_ptr<std::string> where;  ///< The user's source line, if it is wanted.
  std::shared_ptr<Storage> storage;

  Layout layout;
};
static_assert(sizeof(Node) <= lines_in_node * node_line_bytes);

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
