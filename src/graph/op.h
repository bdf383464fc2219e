// What a node computes: its kind, and the attributes of that kind.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <type_traits>
#include <utility>
#include <variant>
#include <vector>

#include "base/indexing.h"
#include "base/map_ops.h"
#include "ferrule/array.h"
#include "ferrule/custom_op.h"
#include "ferrule/function.h"
#include "graph/composite.h"
#include "graph/layout.h"

namespace ferrule::detail {

/// After each kind, its inputs. `X` has `XAttributes` if those are declared below.
enum class Kind : std::uint8_t {
  Input,        ///< None. It has storage from the start.
  Constant,     ///< None.
  Iota,         ///< None.
  Placeholder,  ///< None. It stands for an input of a traced function, and has no value.
  Capture,      ///< None. In a traced graph, an array that the function did not get as an input.
  Map,          ///< The operands.
  Reduce,       ///< One.
  ArgReduce,    ///< One.
  Scan,         ///< One, contiguous.
  ArgSort,      ///< One, contiguous. Along the last axis.
  Sort,         ///< The same. Only a rewrite makes it.
  SliceUpdate,  ///< The array, and the update in the window's shape. It has SliceAttributes.
  Concatenate,  ///< The parts.
  Gather,       ///< The table, then the indices.
  Scatter,      ///< The table, the updates in the domain's shape, then the indices.
  Matmul,       ///< Two.
  Composite,    ///< See composite.h.
  Formula,      ///< Any. See Note [Formulas].
  Custom,       ///< Any. See Note [Several outputs].
  Result,       ///< None.
  Call,         ///< A function's arguments, then its results. See Note [Calls].
  // The rest are views of their one input.
  Output,  ///< A Custom.
  Reshape,
  Transpose,
  Broadcast,
  Slice,
  Alias,  ///< No kernel is fused through it.
  // These views change nothing of the layout.
  Mark,
  CallResult,
  Replaced,  ///< What a node is once it stands for another: see `Node::stand_for`.
};

constexpr bool is_view(Kind kind) { return kind >= Kind::Output; }
constexpr bool is_identity(Kind kind) { return kind >= Kind::Mark; }
/// The kinds that a fused kernel makes from nothing.
constexpr bool has_no_inputs(Kind kind) { return kind == Kind::Constant || kind == Kind::Iota; }

struct ConstantAttributes {
  std::uint64_t bits;  ///< As `Scalar::bits`.
};

struct CaptureAttributes {
  std::size_t index;  ///< In `TracedGraph::captured`.
};

struct MapAttributes {
  MapOp op;
};

struct ReduceAttributes {
  ReduceOp op;
  AxisMask axes;
};

struct ArgReduceAttributes {
  ArgReduceOp op;
  int axis;
};

struct ScanAttributes {
  ScanOp op;
  int axis;
  bool reverse;
  bool inclusive;
};

struct ConcatenateAttributes {
  int axis;
};

/// What a user's read does.
constexpr OutOfBounds checked_read(Dtype dtype) {
  return is_inexact(dtype) ? OutOfBounds::Fill : OutOfBounds::Raise;
}

/// How the points of a domain choose elements of a table. At each point, table axis
/// `indexed_axes[j]` is at index j, and table axis `walked_axes[d]` is at the point's own
/// coordinate d. Each table axis is in exactly one of the two lists.
struct GatherAttributes {
  Axes indexed_axes;  ///< None of them is empty, unless the domain is.
  /// For each axis of the domain, a table axis, or -1. A table axis of size 1 broadcasts.
  Axes walked_axes;
  OutOfBounds out_of_bounds = OutOfBounds::Ignore;
};

struct ScatterAttributes : GatherAttributes {
  ScatterOp op;
};

struct CompositeAttributes {
  CompositeParameters parameters;
  Decomposition decomposition = nullptr;
};

struct Formula;
struct TracedGraph;

struct FormulaAttributes {
  const Formula* formula;
  double number = 0;
  std::shared_ptr<const TracedGraph> graph = {};
};

struct Subgraph;

/// Note [Several outputs]
/// A node with several outputs owns a Result node for each, which gets the storage. Users hold
/// Output nodes: views of a result, with an edge to its producer. No edge points back, so siblings
/// form no cycle.
struct CustomAttributes {
  std::string name;
  RecordOp record;
  std::vector<Array> results;
  /// Its kernel may refuse the values that it meets. It then runs in a stage of its own, which eval
  /// waits for, so that the error spoils no other array.
  bool may_fail = false;
  /// If it has one, the node runs that and has no `record`. See Note [Subgraphs].
  std::shared_ptr<const Subgraph> subgraph = {};
};

struct OutputAttributes {
  std::size_t index;  ///< Among the Custom's results.
};

/// Note [Calls]
/// Only transforms see a Call: it hangs on a CallResult for each of its results, until the
/// outermost trace ends.
struct CallAttributes {
  CustomRules rules;
  std::size_t argument_count = 0;
};

struct CallResultAttributes {
  Array call;  ///< Null once the trace has ended.
  std::size_t index;
};

struct TransposeAttributes {
  Axes order;
};

struct SliceAttributes {
  struct Range {
    std::int64_t start;
    std::int64_t step;
  };
  SmallVector<Range, 2> axes;
};

struct AliasAttributes {
  Strides strides;
  std::int64_t offset_bytes;
};

enum class Mark : std::uint8_t {
  Barrier,  ///< Ops on it are no common subexpressions with the same ops on its input.
  StopGradient,
};

struct MarkAttributes {
  Mark mark;
};

/// A value that lies on the heap, and is copied with its owner.
template <typename T>
class Boxed {
 public:
  // NOLINTNEXTLINE(google-explicit-constructor)
  Boxed(T value) : value_(std::make_unique<T>(std::move(value))) {}
  Boxed(const Boxed& other) : Boxed(other.unboxed()) {}
  Boxed(Boxed&&) noexcept = default;
  Boxed& operator=(Boxed other) noexcept {
    value_.swap(other.value_);
    return *this;
  }
  ~Boxed() = default;

  T& unboxed() { return *value_; }
  [[nodiscard]] const T& unboxed() const { return *value_; }

 private:
  std::unique_ptr<T> value_;
};

/// A node without its inputs.
struct Op {
  /// Attributes that are too large for every node to have room for are boxed, or else are shared
  /// and never change.
  template <typename T>
  static constexpr bool is_boxed =
      std::is_base_of_v<GatherAttributes, T> || std::is_same_v<T, AliasAttributes>;
  template <typename T>
  static constexpr bool is_shared =
      std::is_same_v<T, CompositeAttributes> || std::is_same_v<T, CustomAttributes> ||
      std::is_same_v<T, CallAttributes>;
  template <typename T>
  using Stored = std::conditional_t<is_shared<T>, std::shared_ptr<const T>,
                                    std::conditional_t<is_boxed<T>, Boxed<T>, T>>;
  template <typename... T>
  using OneOf = std::variant<std::monostate, Stored<T>...>;

  template <typename T>
  [[nodiscard]] const T& as() const {
    if constexpr (is_shared<T>) {
      return *std::get<Stored<T>>(attributes);
    } else if constexpr (is_boxed<T>) {
      return std::get<Stored<T>>(attributes).unboxed();
    } else {
      return std::get<T>(attributes);
    }
  }
  template <typename T>
  requires(!is_shared<T>) T& as() { return const_cast<T&>(std::as_const(*this).as<T>()); }

  template <typename T>
  void set(T value) {
    if constexpr (is_shared<T>) {
      attributes = std::make_shared<const T>(std::move(value));
    } else {
      attributes.emplace<Stored<T>>(std::move(value));
    }
  }

  [[nodiscard]] bool is_map(MapOp op) const {
    return kind == Kind::Map && as<MapAttributes>().op == op;
  }
  /// Null unless it is a Composite with such parameters.
  template <typename Parameters>
  [[nodiscard]] const Parameters* composite() const {
    return kind == Kind::Composite ? std::get_if<Parameters>(&as<CompositeAttributes>().parameters)
                                   : nullptr;
  }
  /// Null unless it is a Custom that holds one.
  [[nodiscard]] const Subgraph* subgraph() const {
    return kind == Kind::Custom ? as<CustomAttributes>().subgraph.get() : nullptr;
  }
  /// Of a Gather or a Scatter.
  [[nodiscard]] const GatherAttributes& places() const {
    return kind == Kind::Gather ? as<GatherAttributes>() : as<ScatterAttributes>();
  }
  [[nodiscard]] bool has_several_results() const {
    return kind == Kind::Custom || kind == Kind::Call;
  }

  Kind kind;
  Dtype dtype;
  DeviceId device;
  Shape shape;
  OneOf<ConstantAttributes, CaptureAttributes, MapAttributes, ReduceAttributes, ArgReduceAttributes,
        ScanAttributes, ConcatenateAttributes, GatherAttributes, ScatterAttributes,
        CompositeAttributes, FormulaAttributes, CustomAttributes, OutputAttributes, CallAttributes,
        CallResultAttributes, TransposeAttributes, SliceAttributes, AliasAttributes, MarkAttributes>
      attributes = {};
};

/// Calls `visit` with the attributes of an op. Those that are shared come as their pointers.
template <typename AnyOp, typename Visit>
void visit_attributes(AnyOp& op, const Visit& visit) {
  std::visit(
      [&](auto& stored) {
        if constexpr (requires { stored.unboxed(); }) {
          visit(stored.unboxed());
        } else {
          visit(stored);
        }
      },
      op.attributes);
}

}  // namespace ferrule::detail
