#include "kernels/harness.h"

#include <doctest/doctest.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <numeric>
#include <set>

#include "base/convert.h"
#include "base/environment.h"
#include "kernels/cpu/support.h"
#include "kernels/cpu/tuning.h"
#include "kernels/launches/fused.h"

namespace ferrule::detail::testing {
namespace {

constexpr std::size_t guard_bytes = 256;
constexpr std::byte guard{0xff};  ///< NaN, in case a kernel computes with what it should not read.

}  // namespace

const Device& tested_device() {
  static const Device& device =
      Device::get(parse_device(environment_text("KERNEL_TESTS_ON").value_or("cpu")));
  return device;
}

double rounded(double value, Dtype dtype) {
  return visit_dtype(
      dtype, [&]<typename T>(std::type_identity<T>) { return convert<double>(convert<T>(value)); });
}

Tensor::Tensor(Dtype element, const Shape& sizes, const Strides& steps)
    : dtype(element), shape(sizes), strides(steps) {
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    (strides[axis] < 0 ? lowest_ : highest_) += (shape[axis] - 1) * strides[axis];
  }
  origin_ = guard_bytes + (1 - lowest_) * size_of(dtype);
  buffer_ = tested_device().alloc_shared(origin_ + (highest_ + 1) * size_of(dtype) + guard_bytes);
  std::memset(buffer_.contents(), static_cast<int>(guard), buffer_.size());
}

std::byte* Tensor::address(std::int64_t offset) const {
  return static_cast<std::byte*>(buffer_.contents()) + origin_ +
         offset * static_cast<std::int64_t>(size_of(dtype));
}

double Tensor::get(std::int64_t offset) const {
  return visit_dtype(dtype, [&]<typename T>(std::type_identity<T>) {
    return convert<double>(*reinterpret_cast<const T*>(address(offset)));
  });
}

void Tensor::set(std::int64_t offset, double value) const {
  visit_dtype(dtype, [&]<typename T>(std::type_identity<T>) {
    *reinterpret_cast<T*>(address(offset)) = convert<T>(value);
  });
}

void Tensor::fill(Random& random, std::int64_t low, std::int64_t high, double unit) const {
  // A prime period lines up with no size, and repeating is far quicker than drawing.
  const std::int64_t count = highest_ - lowest_ + 1;
  const std::int64_t period = std::min<std::int64_t>(count, 1009);
  for (std::int64_t i = 0; i < period; ++i) {
    set(lowest_ + i, static_cast<double>(random.between(low, high)) * unit);
  }
  for (std::int64_t i = period; i < count; i += period) {
    std::memcpy(address(lowest_ + i), address(lowest_),
                std::min(period, count - i) * size_of(dtype));
  }
}

void Tensor::poison_gaps() const {
  std::vector<char> is_element(highest_ - lowest_ + 1);
  for (const std::int64_t offset : offsets()) is_element[offset - lowest_] = 1;
  for (std::int64_t offset = lowest_; offset < highest_; ++offset) {
    if (is_element[offset - lowest_] == 0) std::fill_n(address(offset), size_of(dtype), guard);
  }
}

std::vector<std::int64_t> Tensor::offsets() const { return offsets_over(shape, strides); }

std::vector<double> Tensor::values() const {
  const std::vector<std::int64_t> places = offsets();
  std::vector<double> result(places.size());
  visit_dtype(dtype, [&]<typename T>(std::type_identity<T>) {
    const T* origin = reinterpret_cast<const T*>(address(0));
    double* next = result.data();
    for (const std::int64_t place : places) *next++ = convert<double>(origin[place]);
  });
  return result;
}

bool Tensor::guards_are_whole() const {
  const auto whole = [](const std::byte* from) {
    return std::count(from, from + guard_bytes, guard) == guard_bytes;
  };
  return whole(address(lowest_) - guard_bytes) && whole(address(highest_ + 1));
}

std::vector<std::int64_t> offsets_over(const Shape& shape, const Strides& strides) {
  std::vector<std::int64_t> result(element_count(shape));
  std::int64_t* offsets = result.data();
  std::int64_t done = 1;
  for (std::size_t axis = shape.size(); axis-- > 0; done *= shape[axis]) {
    const std::int64_t stride = strides[axis];
    const std::int64_t end = done * shape[axis];
    for (std::int64_t i = done; i < end; ++i) offsets[i] = offsets[i - done] + stride;
  }
  return result;
}

Strides random_strides(Random& random, const Shape& shape, bool may_broadcast) {
  if (random.one_in(3)) return contiguous_strides(shape);
  std::vector<std::size_t> order(shape.size());
  std::iota(order.rbegin(), order.rend(), 0);
  if (random.one_in(2)) std::swap(order[0], order[random.bits() % order.size()]);
  Strides strides(shape.size());
  std::int64_t step = random.one_in(6) ? 2 : 1;
  for (const std::size_t axis : order) {
    if (may_broadcast && random.one_in(4)) continue;
    strides[axis] = random.one_in(8) ? -step : step;
    step = step * shape[axis] + (random.one_in(4) ? 3 : 0);
  }
  return strides;
}

double worst_difference(const std::vector<double>& actual, const std::vector<double>& expected) {
  REQUIRE(actual.size() == expected.size());
  double worst = 0;
  const double* next = expected.data();
  for (const double value : actual) {
    const double wanted = *next++;
    if (value == wanted || (std::isnan(value) && std::isnan(wanted))) continue;
    const double difference = std::abs(value - wanted);
    if (std::isnan(difference)) return std::numeric_limits<double>::infinity();
    worst = std::max(worst, difference);
  }
  return worst;
}

void run_kernels(const Recorder& record) {
  Encoder encoder(tested_device());
  record(kernels_for(tested_device().id()), encoder);
  encoder.commands().commit(Commit::WillWait).wait();
}

void for_each_target(const std::function<void()>& body) {
  if (on_gpu()) return body();
  struct Restorer {
    ~Restorer() { cpu::select_simd_target(0); }
  } const restorer;
  for (const std::int64_t target : cpu::simd_targets()) {
    CAPTURE(target);
    cpu::select_simd_target(target);
    body();
  }
}

void for_each_tuning(const std::function<void()>& body) {
  if (on_gpu()) return body();
  struct Restorer {
    ~Restorer() { cpu::select_tuning(nullptr); }
  } const restorer;
  std::set<cpu::ReadOrder> seen;
  for (const cpu::Tuning& row : cpu::tunings) {
    if (!seen.insert(row.read_order).second) continue;
    INFO(std::string(row.name));
    cpu::select_tuning(&row);
    for_each_target(body);
  }
}

int ProgramBuilder::add(Instruction instruction, const std::vector<int>& args) {
  std::copy(args.begin(), args.end(), instruction.args.begin());
  const Opcode opcode = instruction.opcode;
  if (is_operand(opcode) || opcode == Opcode::Scalar) {
    int& count = opcode == Opcode::Scalar ? program.scalar_count : program.operand_count;
    instruction.slot = static_cast<std::int16_t>(count++);
  }
  program.code.push_back(instruction);
  return static_cast<int>(program.code.size()) - 1;
}

int ProgramBuilder::load(Dtype dtype, Level level) { return add({Opcode::Load, dtype, level}); }
int ProgramBuilder::index(Dtype dtype) { return add({Opcode::Index, dtype}); }
int ProgramBuilder::scalar(Dtype dtype) { return add({Opcode::Scalar, dtype}); }
int ProgramBuilder::map(MapOp op, Dtype dtype, const std::vector<int>& args, Level level) {
  return add({Opcode::Map, dtype, level, op}, args);
}
int ProgramBuilder::reduce(ReduceOp op, int arg) {
  return add({Opcode::Reduce, program.code[arg].dtype, Level::Row, MapOp::Cast, op}, {arg});
}
int ProgramBuilder::arg_reduce(ArgReduceOp op, int arg) {
  return add({.opcode = Opcode::ArgReduce,
              .dtype = Dtype::UInt32,
              .level = Level::Row,
              .arg_reduce_op = op},
             {arg});
}
int ProgramBuilder::online(Opcode sum, int arg, int centre) {
  return add({sum, program.code[arg].dtype, Level::Row}, {arg, centre});
}
int ProgramBuilder::gather(Dtype dtype, const std::vector<int>& indices, OutOfBounds out_of_bounds,
                           Level level) {
  return add(
      {.opcode = Opcode::Gather, .dtype = dtype, .level = level, .out_of_bounds = out_of_bounds},
      indices);
}
int ProgramBuilder::scatter(ScatterOp op, const std::vector<int>& args, OutOfBounds out_of_bounds) {
  return add({.opcode = Opcode::Scatter,
              .dtype = program.code[args[0]].dtype,
              .scatter_op = op,
              .out_of_bounds = out_of_bounds},
             args);
}
int ProgramBuilder::store(int arg) {
  return add({Opcode::Store, program.code[arg].dtype, program.code[arg].level}, {arg});
}

void run_program(const Program& program, const std::vector<const Tensor*>& operands,
                 int reduced_rank, const std::vector<std::uint64_t>& scalars) {
  std::vector<FusedOperand> bound;
  bound.reserve(operands.size());
  for (const Tensor* tensor : operands)
    bound.push_back({tensor->location(), tensor->strides, 0, tensor->indexed_axes, tensor->faults});
  run_kernels([&](const KernelSet& kernels, Encoder& encoder) {
    kernels.fused(program)->encode(encoder, {operands[0]->shape, reduced_rank, bound, scalars});
  });
  for (const Tensor* tensor : operands) REQUIRE(tensor->guards_are_whole());
}

}  // namespace ferrule::detail::testing
