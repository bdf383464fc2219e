#include "linalg/batches.h"

#include <algorithm>

#include "ferrule/ops.h"
#include "ops/checks.h"
#include "ops/composites.h"
#include "ops/indexing/windows.h"
#include "ops/linalg_routine.h"

namespace ferrule::detail {

void check_matrices(std::string_view op, const Array& a, Shapes shapes, Numbers numbers) {
  const Dtype dtype = a.dtype();
  const bool takes_complex = numbers == Numbers::ComplexToo;
  if (dtype != Dtype::Float32 && dtype != Dtype::Float64 &&
      !(dtype == Dtype::Complex64 && takes_complex)) {
    refuse(op, "it needs float32{} float64{}, not {}. Convert the array with astype.",
           takes_complex ? "," : " or", takes_complex ? " or complex64" : "", name_of(dtype));
  }
  if (a.ndim() < 2 || (shapes == Shapes::Square && a.shape(-1) != a.shape(-2))) {
    refuse(op, "it needs {}matrices on the last two axes, but the shape is {}.",
           shapes == Shapes::Square ? "square " : "", a.shape());
  }
  if (std::max({a.shape(-2) * a.shape(-1), a.shape(-2), a.shape(-1)}) > INT32_MAX)
    refuse<SizeOverflow>(op, "the shape {} is too large for LAPACK's 32 bits.", a.shape());
}

Arrays run_batched(std::string_view op, LinalgRoutine routine, const Arrays& inputs) {
  using enum LinalgPart::Form;
  const Shape batch(inputs[0].shape().begin(), inputs[0].shape().end() - 2);
  const std::int64_t count = element_count(batch);
  Arrays stacks;
  for (const Array& input : inputs)
    stacks.push_back(reshape(input, {count, input.shape(-2), input.shape(-1)}));
  const LinalgShape shape = linalg_shape(stacks, routine);
  const bool is_empty = std::ranges::any_of(inputs, [](const Array& a) { return a.size() == 0; });
  const Array packed = is_empty ? zeros({count, shape.result_size()}, shape.result_dtype())
                                : composite_of(stacks, LinalgParameters{routine, op});
  Arrays parts;
  std::int64_t first = 0;
  for (const auto& [form, rows, columns] : shape.parts()) {
    const Array whole =
        form != Indices ? packed
                        : view(packed, size_of(shape.dtype) == 8 ? Dtype::UInt64 : Dtype::UInt32);
    Shape sizes = batch;
    sizes.push_back(form == ColumnMajor ? columns : rows);
    if (form >= ColumnMajor) sizes.push_back(form == ColumnMajor ? rows : columns);
    const Array part = reshape(slice_axis(whole, 1, {first, first + rows * columns}), sizes);
    parts.push_back(form == ColumnMajor ? matrix_transpose(part)
                    : form == Indices   ? astype(part, Dtype::UInt32)
                                        : part);
    first += rows * columns;
  }
  return parts;
}

}  // namespace ferrule::detail
