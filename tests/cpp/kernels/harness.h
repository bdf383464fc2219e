// Running kernels on test data: the CPU's on each SIMD target, or with KERNEL_TESTS_ON=gpu a GPU's.
#pragma once

#include <cstdint>
#include <functional>
#include <random>
#include <vector>

#include "base/environment.h"
#include "kernels/kernel_set.h"
#include "kernels/launches/fused.h"
#include "kernels/launches/operand.h"

namespace ferrule::detail::testing {

const Device& tested_device();
/// It opens no device, so a test's decorator may call it.
inline bool on_gpu() { return environment_text("KERNEL_TESTS_ON").value_or("cpu") != "cpu"; }
/// Metal has no float64, and may flush subnormals.
inline bool on_metal() { return tested_device().info().backend == Backend::Metal; }
inline bool is_tested(Dtype dtype) { return dtype != Dtype::Float64 || !on_metal(); }
/// The dtype, or float32 in place of one that the device lacks.
inline Dtype tested(Dtype dtype) { return is_tested(dtype) ? dtype : Dtype::Float32; }
/// On a GPU most rounds of a random test compile a kernel, so there are fewer.
inline int rounds(int on_cpu, int otherwise) { return on_gpu() ? otherwise : on_cpu; }

class Random {
 public:
  explicit Random(std::uint64_t seed) : engine_(seed) {}

  std::uint64_t bits() { return engine_(); }
  /// Both ends are included.
  std::int64_t between(std::int64_t low, std::int64_t high) {
    return low + static_cast<std::int64_t>(bits() % static_cast<std::uint64_t>(high - low + 1));
  }
  bool one_in(std::int64_t count) { return between(1, count) == 1; }
  template <typename T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[bits() % choices.size()];
  }

 private:
  std::mt19937_64 engine_;
};

/// The nearest value of a real dtype.
double rounded(double value, Dtype dtype);

/// A strided array that is aligned only to its dtype, with guard bytes at both ends.
class Tensor {
 public:
  Tensor(Dtype element, const Shape& sizes, const Strides& steps);
  Tensor(Dtype element, const Shape& sizes) : Tensor(element, sizes, contiguous_strides(sizes)) {}

  [[nodiscard]] Location location() const { return {&buffer_, origin_}; }
  [[nodiscard]] Operand operand() const { return {location(), strides}; }
  /// These take an offset from the element at (0, ..., 0).
  [[nodiscard]] std::byte* address(std::int64_t offset) const;
  [[nodiscard]] double get(std::int64_t offset) const;
  void set(std::int64_t offset, double value) const;

  /// Fills the whole extent with whole numbers, times `unit`.
  void fill(Random& random, std::int64_t low, std::int64_t high, double unit = 1) const;
  /// Puts NaN between the elements, where no result may depend on it.
  void poison_gaps() const;
  /// The offsets of the elements, and their values, in row-major order.
  [[nodiscard]] std::vector<std::int64_t> offsets() const;
  [[nodiscard]] std::vector<double> values() const;
  [[nodiscard]] bool guards_are_whole() const;

  Dtype dtype;
  Shape shape;
  Strides strides;
  /// For a table, of which `shape` and `strides` then say only how the domain walks over it.
  std::vector<IndexedAxis> indexed_axes;
  Location faults;

 private:
  std::int64_t lowest_ = 0;
  std::int64_t highest_ = 0;
  std::size_t origin_ = 0;
  Buffer buffer_;
};

std::vector<std::int64_t> offsets_over(const Shape& shape, const Strides& strides);

/// Strides that may be permuted, padded, stepped or reversed, and broadcast if that is allowed.
Strides random_strides(Random& random, const Shape& shape, bool may_broadcast);

/// The largest difference. NaN differs infinitely from a number, and not at all from NaN.
double worst_difference(const std::vector<double>& actual, const std::vector<double>& expected);

using Recorder = std::function<void(const KernelSet&, Encoder&)>;
void run_kernels(const Recorder& record);
void for_each_target(const std::function<void()>& body);
/// The same, with a row of the CPU's tuning for each order of reads.
void for_each_tuning(const std::function<void()>& body);

/// Appends instructions to a program. Each call gives the index of its instruction.
class ProgramBuilder {
 public:
  int load(Dtype dtype, Level level = Level::Element);
  int index(Dtype dtype);
  int scalar(Dtype dtype);
  int map(MapOp op, Dtype dtype, const std::vector<int>& args, Level level = Level::Element);
  int reduce(ReduceOp op, int arg);
  int arg_reduce(ArgReduceOp op, int arg);
  int online(Opcode sum, int arg, int centre);
  int store(int arg);
  int gather(Dtype dtype, const std::vector<int>& indices, OutOfBounds out_of_bounds,
             Level level = Level::Element);
  /// The first argument is the value, and the others are the indices.
  int scatter(ScatterOp op, const std::vector<int>& args, OutOfBounds out_of_bounds);

  Program program;

 private:
  int add(Instruction instruction, const std::vector<int>& args = {});
};

/// Runs a program whose operands are these tensors. The first has the domain's shape.
void run_program(const Program& program, const std::vector<const Tensor*>& operands,
                 int reduced_rank = 0, const std::vector<std::uint64_t>& scalars = {});

}  // namespace ferrule::detail::testing
