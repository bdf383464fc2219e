// Traced functions in files, so that one program can run what another has defined.
// docs/transforms.md has the format.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "ferrule/io.h"
#include "ferrule/transforms.h"

namespace ferrule {

namespace detail {
class ShapelessTrace;
}

/// A function as one or more traces, each for inputs of certain shapes and dtypes.
class ExportedFunction {
 public:
  /// Traces `function`, which gets the positional arrays and then the named ones, in the order of
  /// their names. With `shapeless` it also takes other sizes. Unless it is element-wise, it is then
  /// called some tens of times, and must throw InvalidArgument for sizes that it refuses.
  void add_trace(const Function& function, const Arrays& examples, const NamedArrays& named = {},
                 bool shapeless = false);

  /// Runs the trace that takes these inputs. Throws InvalidArgument, listing the traces, if none
  /// does.
  Arrays operator()(const Arrays& inputs, const NamedArrays& named = {}) const;

  /// With the values that the traces captured. Throws InvalidArgument for a factorization or a
  /// custom op.
  void save(const SaveTo& to) const;
  /// Its ops will run on the device that is the default now, unless they were placed on the CPU.
  /// Throws IoError for a damaged file.
  static ExportedFunction load(const LoadFrom& from);

  std::string metadata;  ///< The user's own.

 private:
  struct Extra {
    DeviceId device;  ///< The default one when it was traced.
    std::shared_ptr<const detail::ShapelessTrace> other_sizes;  ///< Or null.
  };
  /// By the names of their inputs.
  using Traces = TraceCache<std::vector<std::string>, Extra>;
  Traces traces_{SIZE_MAX};
};

/// The unevaluated graph behind the arrays, in Graphviz's language. Names label their arrays.
std::string to_dot(const Arrays& outputs, const NamedArrays& names = {});

}  // namespace ferrule
