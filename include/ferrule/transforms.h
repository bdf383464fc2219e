// Derivatives, batching and compiling. They nest in any order.
//
// A function may evaluate arrays while it is differentiated, but not while it is batched or
// compiled. Only floats and complex numbers have derivatives; those of other arrays are zeros.
#pragma once

#include <cstdint>
#include <memory>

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
/// constants.
Function custom_function(Function function, CustomRules rules);

struct Scanned {
  Arrays carry;
  Arrays outputs;  ///< Stacked along a first axis.
};

/// `step` takes the carry and then a slice of each sequence along its first axis, and gives the
/// next carry and then its outputs. It is called once, and its graph is repeated.
Scanned scan(const Function& step, const Arrays& carry, const Arrays& sequences,
             std::optional<std::int64_t> length = {}, bool reverse = false);

namespace detail {
struct TracedGraph;
}

enum class RandomKeys : std::uint8_t {
  Frozen,  ///< Draws from the thread's state are made once.
  Fresh,   ///< Each call draws again, as the function itself would.
};

/// The graph that a function built for inputs of certain shapes and dtypes. A call builds it again
/// on other inputs, as part of the caller's graph, so it fuses with what is around it.
class TracedFunction {
 public:
  /// Arrays that the function captures keep the values that they have now.
  TracedFunction(const Function& function, const Arrays& examples,
                 RandomKeys keys = RandomKeys::Fresh);
  explicit TracedFunction(std::shared_ptr<const detail::TracedGraph> graph)
      : graph_(std::move(graph)) {}

  /// Whether it is element-wise, so that only the dtypes and ranks of the inputs matter.
  [[nodiscard]] bool takes_any_sizes() const;
  [[nodiscard]] bool takes(const Arrays& inputs, bool any_sizes = false) const;
  /// Throws InvalidArgument unless it takes them at some sizes.
  Arrays operator()(const Arrays& inputs) const;

  [[nodiscard]] const detail::TracedGraph& graph() const { return *graph_; }

 private:
  std::shared_ptr<const detail::TracedGraph> graph_;
};

/// Whether the calling thread is inside a function that is being traced for `TracedFunction`.
bool is_compiling();

/// Traces the function once for each set of shapes and dtypes, and remembers the latest 64. With
/// `shapeless`, an element-wise function is traced once for all sizes.
Function compile(Function function, bool shapeless = false);
/// With it off, compiled functions just call their function. FERRULE_COMPILE=0 starts with it off.
/// Returns the previous setting.
bool set_compiling(bool on);
bool is_compiling_on();

}  // namespace ferrule
