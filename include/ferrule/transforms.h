// Derivatives, batching and compiling. They nest in any order.
//
// A function may evaluate arrays while it is differentiated, but not while it is batched or
// compiled. Arithmetic on integers has the derivative of the same on floats, as float32.
#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <variant>

#include "ferrule/function.h"

namespace ferrule {

/// The outputs, and the cotangents times the Jacobian: one for each primal. For complex numbers it
/// is the conjugate Jacobian, so that a gradient points uphill.
std::pair<Arrays, Arrays> vjp(const Function& function, const Arrays& primals,
                              const Arrays& cotangents);
/// The outputs, and the Jacobian times the tangents: one for each output.
std::pair<Arrays, Arrays> jvp(const Function& function, const Arrays& primals,
                              const Arrays& tangents);

/// Gives the outputs, and the gradient of the first, which is one number, for the inputs that are
/// named; by default for all.
std::function<std::pair<Arrays, Arrays>(const Arrays&)> value_and_grad(
    Function function, std::optional<std::vector<int>> inputs = {});
Function grad(Function function, std::optional<std::vector<int>> inputs = {});

// These give a block for each output and each input, in that order, whose shape is the output's
// followed by the input's. They take real floats.

/// By one `jvp` for each element of the inputs, in one batch.
Function jacfwd(Function function);
/// By one `vjp` for each element of the outputs.
Function jacrev(Function function);
Function hessian(Function function);

/// Runs the function on each of a batch, as one graph. With no axes given, all are 0.
Function vmap(Function function, BatchAxes input_axes = {}, BatchAxes output_axes = {});
/// For outputs whose axes are known only once the function has run.
Function vmap(Function function, BatchAxes input_axes, std::function<BatchAxes()> find_output_axes);

/// The same function, but `vjp` computes its intermediate values again instead of keeping them.
Function checkpoint(Function function);
/// The same function with rules of one's own. To a rule, arrays that the function captures are
/// constants. Rules are not exported, so an imported copy has no derivative, unless they
/// `only_refine` what the function's own ops give.
Function custom_function(Function function, CustomRules rules, bool only_refine = false);

struct Scanned {
  Arrays carry;
  Arrays outputs;  ///< Stacked along a first axis.
};

/// `step` takes the carry and then a slice of each sequence along its first axis, and gives the
/// next carry and then its outputs. It is called once, and its graph runs in every turn.
Scanned scan(const Function& step, const Arrays& carry, const Arrays& sequences,
             std::optional<std::int64_t> length = {}, bool reverse = false);

/// Replaces the state by `body` of it while `condition` of it, one bool, is true. Each is called
/// once. It has a `jvp`, but no `vjp`.
Arrays while_loop(const std::function<Array(const Arrays&)>& condition, const Function& body,
                  const Arrays& state);
/// What one of the two functions gives for the operands. The predicate is one number. Each function
/// is called once, and only the graph of the chosen one runs.
Arrays cond(const Array& predicate, const Function& if_true, const Function& if_false,
            const Arrays& operands = {});

namespace detail {
class CompiledCall;
struct TracedGraph;
}  // namespace detail

enum class RandomKeys : std::uint8_t {
  Frozen,  ///< Draws from the thread's state are made once.
  Fresh,   ///< Each call draws again, as the function itself would.
};

/// The graph that a function built for inputs of certain shapes and dtypes. A call makes it a part
/// of the caller's graph, on other inputs, so it fuses with what is around it.
class TracedFunction {
 public:
  /// Arrays that the function captures keep the values that they have now.
  TracedFunction(const Function& function, const Arrays& examples,
                 RandomKeys keys = RandomKeys::Fresh);
  explicit TracedFunction(std::shared_ptr<const detail::TracedGraph> graph);

  /// Whether it is element-wise and read no size, so that only dtypes and ranks matter.
  [[nodiscard]] bool takes_any_sizes() const;
  [[nodiscard]] bool takes(const Arrays& inputs, bool any_sizes = false) const;
  /// Throws InvalidArgument unless it takes them at some sizes.
  Arrays operator()(const Arrays& inputs) const;

  /// For each array, whether the function captured it.
  [[nodiscard]] std::vector<bool> captures(const Arrays& arrays) const;
  [[nodiscard]] const detail::TracedGraph& graph() const { return *graph_; }

 private:
  std::shared_ptr<const detail::TracedGraph> graph_;
  std::shared_ptr<const detail::CompiledCall> call_;
};

/// The traces of one function. `Key` is what a trace depends on besides the shapes and dtypes of
/// its inputs, and `Extra` is kept with it. Its owner guards it from other threads.
template <typename Key, typename Extra = std::monostate>
class TraceCache {
 public:
  struct Entry {
    Key key;
    TracedFunction function;
    bool shapeless;
    Extra extra = {};
  };

  /// Beyond its capacity it forgets the oldest trace.
  explicit TraceCache(std::size_t capacity = 256) : capacity_(capacity) {}

  /// Null if no trace takes them.
  [[nodiscard]] std::shared_ptr<const Entry> find(const Key& key, const Arrays& inputs) const {
    for (const auto& entry : entries_) {
      if (entry->function.takes(inputs, entry->shapeless) && entry->key == key) return entry;
    }
    return nullptr;
  }
  void add(std::shared_ptr<const Entry> entry) {
    entries_.push_back(std::move(entry));
    if (entries_.size() <= capacity_) return;
    const auto oldest = std::move(entries_.front());  // Its destructor may come back here.
    entries_.pop_front();
  }
  [[nodiscard]] const std::deque<std::shared_ptr<const Entry>>& entries() const { return entries_; }

 private:
  std::size_t capacity_;
  std::deque<std::shared_ptr<const Entry>> entries_;
};

/// Whether the calling thread is inside a function that is being traced for `TracedFunction`.
bool is_compiling();

/// Traces the function once for each set of shapes and dtypes, and remembers the latest 256. With
/// `shapeless`, an element-wise function that reads no size is traced once for all sizes.
Function compile(Function function, bool shapeless = false);
/// With it off, compiled functions just call their function. FERRULE_COMPILE=0 starts with it off.
/// Returns the previous setting.
bool set_compiling(bool on);
bool is_compiling_on();

}  // namespace ferrule
