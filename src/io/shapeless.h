// A trace that serves inputs of other sizes.
//
// Note [Shapeless traces]
// An op's sizes and attributes are plain numbers, and the function may have computed them in any
// way. So it is traced at a sample of sizes, which computes nothing. All the traces must have the
// same ops. Each number in their JSON that varies gets a formula of the inputs' sizes, which
// further samples must confirm. A call fills the numbers in, and the result is loaded, and so
// checked, as any trace in a file is.
#pragma once

#include <mutex>
#include <nlohmann/json.hpp>

#include "ferrule/transforms.h"
#include "io/free_sizes.h"
#include "io/size_formulas.h"

namespace ferrule::detail {

class ShapelessTrace {
 public:
  /// Throws InvalidArgument if the function's ops depend on the sizes, or no formula fits.
  ShapelessTrace(const Function& function, const Arrays& examples);
  /// From what `to_json` gave.
  ShapelessTrace(const nlohmann::json& description,
                 const std::function<Array(const std::string&)>& fetch);

  [[nodiscard]] nlohmann::json to_json(const std::function<std::string(const Array&)>& store) const;
  /// None if it does not take such inputs. Safe from any thread.
  [[nodiscard]] std::optional<TracedFunction> for_inputs(const Arrays& inputs) const;

 private:
  class Sampler;

  /// Sets the formulas and the fields, and gives `SizeFitter::alternatives`.
  std::vector<SizeFormula> fit(const Sampler& sampler);
  [[nodiscard]] TracedFunction at(const std::vector<std::int64_t>& free_values) const;

  std::vector<FreeSize> free_sizes_;
  std::vector<SizeFormula> formulas_;
  nlohmann::json graph_;  ///< Of one sample. Its arrays are named by their places in `captured_`.
  Arrays captured_;
  /// For each number of the graph that varies: its place among them all, and which size it is.
  std::vector<std::pair<std::size_t, std::size_t>> fields_;
  DeviceId device_ = default_device();
  mutable std::mutex mutex_;
  mutable TraceCache<std::monostate> recent_{32};
};

}  // namespace ferrule::detail
