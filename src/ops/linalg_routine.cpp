#include "ops/linalg_routine.h"

#include <algorithm>

#include "ferrule/ops.h"
#include "graph/node.h"
#include "graph/nodes.h"
#include "ops/composites.h"
#include "runtime/device_scope.h"

namespace ferrule::detail {
namespace {

/// From this size on, factorizing a matrix again takes longer than moving its right-hand sides.
constexpr std::int64_t fewest_rows_shared = 17;

/// The CPU has a kernel for every routine.
Array on_the_cpu(std::span<const Array> inputs, const CompositeParameters& parameters,
                 DeviceId /*device*/) {
  const DeviceScope scope(cpu);
  return composite_of(inputs, std::get<LinalgParameters>(parameters));
}

/// So that BLAS can read its matrices where they are.
Array with_leading_dimension(const Array& a) {
  const Strides& strides = a.node()->layout.strides;
  for (const int along : {1, 2}) {
    const std::int64_t leading = strides[3 - along];
    if ((a.shape(along) == 1 || strides[along] == 1) &&
        (a.shape(3 - along) == 1 || (leading >= a.shape(along) && leading <= INT32_MAX)))
      return a;
  }
  return make_contiguous(a, default_device());
}

/// One matrix serves the whole batch, whose right-hand sides become those of one problem.
Array solve_as_one(const Array& a, const Array& b, const LinalgShape& shape,
                   const LinalgParameters& parameters) {
  const Array sides = reshape(swapaxes(b, 0, 1), {1, shape.rows, -1});
  const Array joined = composite_of(Arrays{expand_dims(take(a, 0, 0), 0), sides}, parameters);
  if (shape.parts()[0].form == LinalgPart::Form::ColumnMajor)
    return reshape(joined, {shape.count, -1});
  return flatten(swapaxes(reshape(joined, {shape.rows, shape.count, -1}), 0, 1), 1);
}

}  // namespace

LinalgShape linalg_shape(std::span<const Array> inputs, LinalgRoutine routine) {
  const Shape& a = inputs[0].shape();
  return {routine, inputs[0].dtype(), a[0], a[1], a[2], inputs.size() > 1 ? inputs[1].shape(2) : 0};
}

bool suits_routine(std::span<const Array> inputs, LinalgRoutine routine) {
  using enum LinalgRoutine;
  const Array& a = inputs[0];
  const auto fits = [&](const Array& x) {
    return x.ndim() == 3 && x.dtype() == a.dtype() && x.shape(0) == a.shape(0) &&
           x.shape(1) == a.shape(1) && x.shape(1) * x.shape(2) <= INT32_MAX;
  };
  if (routine > Eig || !std::ranges::all_of(inputs, fits)) return false;
  const LinalgShape shape = linalg_shape(inputs, routine);
  return inputs.size() == (shape.is_solve() ? 2 : 1) &&
         (shape.rows == shape.columns || routine == Lu || routine == Qr || shape.is_svd()) &&
         (shape.dtype == Dtype::Float32 || shape.dtype == Dtype::Float64 ||
          (shape.dtype == Dtype::Complex64 && shape.is_spectral()));
}

Array composite_of(std::span<const Array> inputs, const LinalgParameters& parameters) {
  const LinalgShape shape = linalg_shape(inputs, parameters.routine);
  if (shape.is_solve() && shape.count > 1 && shape.rows >= fewest_rows_shared &&
      inputs[0].node()->layout.strides[0] == 0 && inputs[1].size() <= INT32_MAX)
    return solve_as_one(inputs[0], inputs[1], shape, parameters);
  Arrays operands;
  for (const Array& input : inputs) operands.push_back(with_leading_dimension(input));
  return make_composite(parameters, on_the_cpu, operands, {shape.count, shape.result_size()},
                        default_device(), shape.result_dtype());
}

}  // namespace ferrule::detail
