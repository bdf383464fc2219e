#include "linalg/batches.h"

#include <cmath>

#include "base/cancellation.h"
#include "base/sizes.h"
#include "base/thread_pool.h"
#include "ferrule/ops.h"
#include "graph/nodes.h"
#include "ops/checks.h"
#include "runtime/compile/kernel.h"

namespace ferrule::detail {
namespace {

/// Larger matrices go one at a time, on LAPACK's own threads.
constexpr std::int64_t most_elements_in_parallel = 64 * 64;

/// The sizes in bytes of what one problem has.
struct Steps {
  std::vector<std::size_t> inputs;
  std::vector<std::size_t> outputs;
  std::vector<std::size_t> scratches;
  std::size_t all_scratches = 0;
};

Problem problem_at(const Launch& launch, const Steps& steps, std::int64_t index, int slot) {
  Problem problem;
  std::size_t argument = 0;
  for (const std::size_t bytes : steps.inputs)
    problem.inputs.push_back(launch.pointer<std::byte>(argument++) + index * bytes);
  for (const std::size_t bytes : steps.outputs)
    problem.outputs.push_back(launch.pointer<std::byte>(argument++) + index * bytes);
  std::byte* next = launch.pointer<std::byte>(argument) + slot * steps.all_scratches;
  for (const std::size_t bytes : steps.scratches)
    problem.scratches.push_back(std::exchange(next, next + bytes));
  return problem;
}

RecordOp recorder(std::string_view name, const Steps& steps, std::int64_t count,
                  std::int64_t elements, std::function<void(const Problem&)> run) {
  const bool in_parallel = count > 1 && elements <= most_elements_in_parallel;
  const std::int64_t grain = in_parallel ? most_elements_in_parallel / elements / 4 : count;
  const Pipeline pipeline = function_pipeline(
      std::string(name), {.device = cpu}, [=, run = std::move(run)](const Launch& launch, void*) {
        parallel_ranges(count, grain, [&](std::int64_t begin, std::int64_t end) {
          const int slot = end - begin == count ? 0 : pool_slot();
          for (std::int64_t index = begin; index < end; ++index) {
            cancellation_point();
            run(problem_at(launch, steps, index, slot));
          }
        });
      });
  const std::size_t scratch_bytes = steps.all_scratches * (in_parallel ? pool_size() : 1);
  // About what an eigendecomposition takes, with a share for small problems.
  const Work work{
      .flops = static_cast<std::uint64_t>(count * elements * (32 * std::sqrt(elements) + 256))};
  return [=](const Device& device, CommandBuffer& commands, std::span<const Arg> inputs,
             std::span<const Arg> outputs) {
    const Buffer scratch = device.alloc_private(std::max<std::size_t>(scratch_bytes, 1));
    std::vector<Arg> arguments(inputs.begin(), inputs.end());
    arguments.insert(arguments.end(), outputs.begin(), outputs.end());
    arguments.push_back(Arg::write(scratch));
    commands.dispatch(pipeline, {}, {}, arguments, work);
  };
}

}  // namespace

std::vector<Array> run_batched(BatchedRoutine routine) {
  const Shape first = routine.inputs.front().shape();
  const Shape batch(first.begin(), first.end() - 2);
  Steps steps;
  std::int64_t elements = 0;
  bool is_empty = false;
  for (Array& input : routine.inputs) {
    elements = std::max(elements, input.shape(-2) * input.shape(-1));
    steps.inputs.push_back(input.shape(-2) * input.shape(-1) * input.itemsize());
    is_empty |= input.size() == 0;
    input = contiguous(swapaxes(input, -1, -2));
  }
  for (ArraySpec& output : routine.outputs) {
    steps.outputs.push_back(element_count(output.shape) * size_of(output.dtype));
    std::reverse(output.shape.begin(), output.shape.end());
    for (std::size_t axis = 0; axis < batch.size(); ++axis)
      output.shape.insert(output.shape.begin() + axis, batch[axis]);
  }
  for (const Scratch& scratch : routine.scratches) {
    if (scratch.count > INT32_MAX)
      refuse<SizeOverflow>(routine.name, "the shape {} is too large for LAPACK's 32 bits.", first);
    steps.scratches.push_back(round_up(scratch.count * size_of(scratch.dtype), 64));
    steps.all_scratches += steps.scratches.back();
  }

  std::vector<Array> results;
  if (is_empty) {
    for (const ArraySpec& output : routine.outputs)
      results.push_back(zeros(output.shape, output.dtype));
  } else {
    lapack::variants_of({});  // A missing library is an error of the call.
    results = make_fallible_op(
        std::string(routine.name), routine.inputs, routine.outputs,
        recorder(routine.name, steps, element_count(batch), elements, std::move(routine.run)), cpu);
  }
  for (Array& result : results) {
    if (result.shape().size() == first.size()) result = swapaxes(result, -1, -2);
  }
  return results;
}

MatrixSizes::MatrixSizes(std::string_view op, const Array& a, Shapes shapes, Numbers numbers) {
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
  elements = a.shape(-2) * a.shape(-1);
  if (std::max({elements, a.shape(-2), a.shape(-1)}) > INT32_MAX)
    refuse<SizeOverflow>(op, "the shape {} is too large for LAPACK's 32 bits.", a.shape());
  rows = static_cast<int>(a.shape(-2));
  columns = static_cast<int>(a.shape(-1));
  least = std::min(rows, columns);
}

void fail_on_values(std::string_view op, std::string_view cause) { refuse<Error>(op, "{}", cause); }

}  // namespace ferrule::detail
