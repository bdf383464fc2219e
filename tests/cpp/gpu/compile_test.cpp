// Every kind of kernel, variant, op and dtype compiles. NVRTC needs no GPU for that.
#include <doctest/doctest.h>

#include <string>
#include <vector>

#include "base/environment.h"
#include "gpu/needs.h"
#include "gpu/programs.h"
#include "kernels/gpu/conv/few_filters.h"
#include "kernels/gpu/cuda/flash_attention.h"
#include "kernels/gpu/cuda/solver/solver.h"
#include "kernels/gpu/fft/fft.h"
#include "kernels/gpu/gemm/gemv.h"
#include "kernels/gpu/kernels.h"
#include "kernels/gpu/linalg/linalg.h"
#include "kernels/gpu/quantized/quantized_gemv.h"
#include "kernels/gpu/recurrence/recurrence.h"
#include "kernels/gpu/sort/selection.h"
#include "kernels/launches/indexed.h"
#include "runtime/compile/library.h"

namespace ferrule::detail::testing {
namespace {

constexpr std::array real_floats{Dtype::Float16, Dtype::BFloat16, Dtype::Float32, Dtype::Float64};

// The back end's header takes other paths for the oldest and for Hopper.
constexpr int oldest = 75;
constexpr int ampere = 80;  // The first with the tensor cores' instructions that kernels use.
constexpr int hopper = 90;
constexpr int newest = 1000;

/// With KERNEL_TESTS_ARCHITECTURES=all, also for every other that NVRTC knows from `first` on.
void check_compiles(const KernelDefinition& definition, int generation, int first = oldest) {
  const std::string name = unique_name(definition);
  const std::string source =
      inline_gpu_headers(Backend::Cuda, kernel_source(Backend::Cuda, definition, name));
  const bool wants_all = environment_text("KERNEL_TESTS_ARCHITECTURES") == "all";
  for (const int each : Loaded<cuda::CompilerApi>::get().generations) {
    if (each != cuda::target_generation(generation) && !(wants_all && each >= first)) continue;
    INFO(definition.call, " for sm_", each);
    CHECK(cuda::compile(name, source, each).find(name) != std::string::npos);
  }
}

// A program that applies every op that takes `dtype`, and folds the results into one output.
ProgramTraits every_op(Dtype dtype) {
  ProgramBuilder builder;
  const auto other = builder.scalar(dtype);
  auto value = builder.load(dtype);
  const auto condition = builder.load(Dtype::Bool);
  builder.store(builder.load(Dtype::Int64));  // A wide operand keeps the lanes, and the time, down.
  for (const MapRow& row : map_ops) {
    if (row.op == MapOp::Cast || row.op == MapOp::RandomWord || !accepts(row.op, dtype)) continue;
    if (row.op == MapOp::MakeComplex && dtype != Dtype::Float32) continue;
    const Dtype result = row.dtype_rule == DtypeRule::Compare ? Dtype::Bool
                         : row.op == MapOp::Imag              ? Dtype::Float32
                         : row.op == MapOp::MakeComplex       ? Dtype::Complex64
                                                              : dtype;
    value = row.arity == 3   ? builder.map(row.op, result, condition, value, other)
            : row.arity == 2 ? builder.map(row.op, result, value, other)
                             : builder.map(row.op, result, value);
    if (result != dtype) value = builder.map(MapOp::Cast, dtype, value);
  }
  for (const DtypeRow& row : dtype_table) {
    value = builder.map(MapOp::Cast, dtype, builder.map(MapOp::Cast, row.dtype, value));
  }
  builder.store(value);
  return builder.traits();
}

ProgramTraits every_reduction(Dtype dtype) {
  ProgramBuilder builder;
  const auto x = builder.load(dtype);
  if (size_of(dtype) >= 4 || is_half(dtype)) {
    builder.store(builder.reduce(ReduceOp::Sum, x));
    builder.store(builder.reduce(ReduceOp::Product, x));
  }
  if (dtype != Dtype::Complex64) {
    builder.store(builder.reduce(ReduceOp::Max, x));
    builder.store(builder.reduce(ReduceOp::Min, x));
  }
  return builder.traits();
}

// Loads, indices, ops and stores of both levels.
ProgramTraits every_instruction() {
  constexpr Dtype dtype = Dtype::Int64;
  ProgramBuilder builder;
  const auto x = builder.load(dtype);
  const auto sum = builder.map(MapOp::Add, dtype, x, builder.index(dtype));
  const auto bias = builder.load(dtype, Level::Row);
  const auto row = builder.map(MapOp::Add, dtype, bias, builder.index(dtype, Level::Row));
  const auto total = builder.map(MapOp::Add, dtype, row, builder.reduce(ReduceOp::Sum, sum));
  builder.store(builder.map(MapOp::Multiply, dtype, total, builder.scalar(dtype)));
  builder.store(builder.map(MapOp::Subtract, dtype, sum, total));
  return builder.traits();
}

ProgramTraits every_total(Dtype dtype) {
  ProgramBuilder builder;
  const auto x = builder.gather(dtype, OutOfBounds::Fill, builder.load(Dtype::Int32));
  const auto winner = builder.reduce(Opcode::ArgReduce, Dtype::UInt32, x);
  const auto centre = builder.gather(dtype, OutOfBounds::Raise, winner);
  builder.store(builder.reduce(Opcode::SumOfExponentials, dtype, x, centre));
  builder.store(builder.reduce(Opcode::SumOfSquares, dtype, x, centre));
  return builder.traits();
}

ProgramTraits scatter_of(ScatterOp op, Dtype dtype) {
  ProgramBuilder builder;
  const auto index = builder.load(Dtype::Int64);
  builder.scatter(op, builder.load(dtype), index);
  return builder.traits();
}

}  // namespace

TEST_CASE("gpu: every op and cast compiles for every dtype" * needs_nvrtc()) {
  for (const DtypeRow& row : dtype_table) {
    INFO(row.name);
    check_compiles(define_fused(every_op(row.dtype), {}), hopper);
    if (is_floating(row.dtype)) check_compiles(define_fused(every_op(row.dtype), {}), oldest);
  }
}

TEST_CASE("gpu: every reduction compiles for every dtype" * needs_nvrtc()) {
  for (const DtypeRow& row : dtype_table) {
    INFO(row.name);
    const ProgramTraits traits = every_reduction(row.dtype);
    check_compiles(define_fused(traits, {.form = FusedForm::Rows, .inner_capacity = 1}), hopper);
    check_compiles(define_fused(traits, {.form = FusedForm::Columns, .inner_capacity = 1}), oldest);
  }
}

TEST_CASE("gpu: every form of fused kernel compiles, with both widths of offset" * needs_nvrtc()) {
  using enum OperandAccess;
  for (const OffsetWidth width : {OffsetWidth::Narrow, OffsetWidth::Wide}) {
    const int generation = width == OffsetWidth::Narrow ? hopper : oldest;
    for (const Dtype dtype : {Dtype::UInt8, Dtype::BFloat16, Dtype::Complex64}) {
      const ProgramTraits sum = sum_of_two(dtype);
      check_compiles(
          define_fused(sum, {FusedForm::Elements, width, 1, 8, {Same, Strided, Strided}}),
          generation);
      check_compiles(define_fused(sum, {FusedForm::Tiles, width, 4, 2, {Transposed, Transposed}}),
                     generation);
    }
    for (const FusedForm form : {FusedForm::Rows, FusedForm::Columns}) {
      check_compiles(define_fused(softmax(Dtype::Float16), {form, width, 4, 1}), generation);
      check_compiles(define_fused(every_instruction(), {form, width, 8, 4}), generation);
    }
  }
}

TEST_CASE("gpu: fused gathers, scatters, arg-reductions and online sums compile" * needs_nvrtc()) {
  using enum FusedForm;
  using enum OffsetWidth;
  const ProgramTraits totals = every_total(Dtype::Float32);
  check_compiles(define_fused(totals, {ShortRows, Narrow, 4, 1, {}, 0, 1}), hopper);
  check_compiles(define_fused(totals, {Merge, Wide, 4, 2}), oldest);
  check_compiles(define_fused(every_total(Dtype::Float64), {Columns, Narrow, 4, 1}), hopper);
  check_compiles(define_fused(row_sum(Dtype::Float16), {OddRows, Wide, 4, 1}), oldest);

  constexpr OperandAccess same = OperandAccess::Same;
  const ProgramTraits sum = scatter_of(ScatterOp::Sum, Dtype::Float32);
  check_compiles(define_fused(sum, {CachedScatter, Narrow, 1, 4, {same}}), hopper);
  check_compiles(define_fused(sum, {Scatter, Wide, 1, 4, {OperandAccess::Strided}, 2}), oldest);
  check_compiles(define_fused(scatter_of(ScatterOp::Sum, Dtype::Complex64),
                              {PrivateScatter, Narrow, 1, 4, {same}}),
                 hopper);
  check_compiles(define_fused(scatter_of(ScatterOp::Max, Dtype::Int64), {PrivateScatter}), oldest);
  check_compiles(define_prologue(define_lookback_scan(ScanOp::Sum, Dtype::Float32),
                                 sum_of_two(Dtype::Float32), {Prologue}),
                 hopper);
}

TEST_CASE("gpu: the GEMV kernels compile" * needs_nvrtc()) {
  for (const Dtype dtype : real_floats) {
    const Dtype summed = is_half(dtype) ? Dtype::Float32 : dtype;
    for (const GemvForm form : {GemvForm::Along, GemvForm::Across}) {
      check_compiles(define_gemv(dtype, dtype, form, 1, 4), hopper);
      check_compiles(define_gemv(dtype, summed, form, 4, 8), oldest);
    }
    check_compiles(define_gemv(dtype, summed, GemvForm::Short, 1, 4), oldest);
    check_compiles(define_gemv(dtype, summed, GemvForm::Single, 1, 1), hopper);
  }
}

TEST_CASE("gpu: batches compile" * needs_nvrtc()) {
  for (const int generation : {oldest, hopper}) {
    KernelDefinition gemv = define_gemv(Dtype::BFloat16, Dtype::BFloat16, GemvForm::Along, 4, 4);
    gemv.jobs = generation == hopper ? 4 : 100;
    check_compiles(gemv, generation);
  }
}

TEST_CASE("gpu: gather and scatter compile" * needs_nvrtc()) {
  for (const int indices : {0, 1, static_cast<int>(max_index_operands)}) {
    check_compiles(define_indexed(IndexedCopy::Gather, indices, 4), hopper);
    check_compiles(define_indexed(IndexedCopy::Scatter, indices, 8), oldest);
  }
}

TEST_CASE("gpu: rope and attention compile" * needs_nvrtc()) {
  for (const Dtype dtype : {Dtype::Float16, Dtype::BFloat16, Dtype::Float32}) {
    check_compiles(define_rope(dtype), hopper);
    check_compiles(define_attention({.dtype = dtype, .is_aligned = true}, 32, 1), hopper);
    check_compiles(define_attention({.dtype = dtype, .steps = 0x4321}, 1, 1), oldest);
  }
  check_compiles(define_rope(Dtype::BFloat16), oldest);
  check_compiles(define_attention_repair({.dtype = Dtype::BFloat16, .bits = 3}, 3), hopper);
}

TEST_CASE("gpu: recurrences and their gradients compile" * needs_nvrtc()) {
  using enum RecurrencePass;
  using enum RecurrenceRule;
  using enum RecurrenceGate;
  check_compiles(
      define_recurrence({Forward, Dtype::Float16, Additive, Selective, 4, 1, 1, 1, true}), oldest);
  for (const RecurrencePass pass : {Summaries, States, Cotangents, Columns})
    check_compiles(define_recurrence({pass, Dtype::Float32, LowRank, Channel, 2, 1, 1, 4}), hopper);
  for (const RecurrencePass pass : {Factors, Chunks}) {
    check_compiles(define_chunked_recurrence({pass, Dtype::Float16, Delta, Head, 0, 1}), ampere,
                   ampere);
    check_compiles(define_chunked_recurrence({pass, Dtype::BFloat16, LowRank, Channel, 0, 1}),
                   hopper, ampere);
  }
}

TEST_CASE("gpu: FlashAttention and its gradients compile" * needs_nvrtc()) {
  using enum FlashPass;
  const AttentionForm every_step{Dtype::BFloat16, 0x54321, true, 0, true};
  const FlashTiling small{.key_features = 16, .value_features = 16, .tile = 16};
  for (const FlashPass pass : {Forward, Queries, Keys, Bias})
    check_compiles(define_flash_attention(every_step, small, pass, 3), hopper, ampere);
  check_compiles(define_flash_attention({}, small, Keys), ampere, ampere);
  check_compiles(define_flash_attention({.dtype = Dtype::Float16, .bits = 4},
                                        {64, 64, 1, 4, 16, true}, Forward),
                 newest, ampere);
  for (const auto define :
       {define_attention_survey, define_attention_merge, define_attention_statistics})
    check_compiles(define(every_step), hopper, ampere);
  check_compiles(define_sum_of_parts(Dtype::Float16), hopper, ampere);
}

TEST_CASE("gpu kernels: scans and sorts compile" * needs_nvrtc()) {
  check_compiles(define_scan(ScanOp::LogSumExp, Dtype::BFloat16, Along::X), oldest);
  check_compiles(define_scan(ScanOp::Product, Dtype::Complex64, Along::Y), hopper);
  check_compiles(define_lookback_scan(ScanOp::Max, Dtype::Float16), oldest);
  check_compiles(define_lookback_scan(ScanOp::Sum, Dtype::Int32), hopper);
  check_compiles(define_sort(SortStep::MoveValues, Dtype::Float64), oldest);
  check_compiles(define_sort(SortStep::ShortRows, Dtype::Float16), oldest);
  check_compiles(define_sort(SortStep::Rows, Dtype::Float64), oldest);
  check_compiles(define_sort(SortStep::CountDigits, Dtype::Bool), hopper);
  check_compiles(define_sort(SortStep::MoveByDigit, Dtype::UInt32), hopper);
}

TEST_CASE("gpu kernels: combining scatters, random words and the kernels for signals compile" *
          needs_nvrtc()) {
  using enum ReduceOp;
  for (const IndexedLaunch::Combination combine : {IndexedLaunch::Combination{Sum, Dtype::Float64},
                                                   {Sum, Dtype::Int64},
                                                   {Sum, Dtype::Complex64},
                                                   {Product, Dtype::Complex64},
                                                   {Max, Dtype::Float32}}) {
    check_compiles(define_indexed(IndexedCopy::Scatter, 1, 4, combine), oldest);
  }
  ProgramBuilder builder;
  const auto index = builder.load(Dtype::UInt32);
  builder.store(
      builder.map(MapOp::RandomWord, Dtype::UInt32, builder.scalar(Dtype::UInt64), index, index));
  check_compiles(define_fused(builder.traits(), {}), hopper);
  check_compiles(define_spectrum_copy(), hopper);
  for (const int lanes : {1, 8}) check_compiles(define_im2col(lanes), hopper);
  check_compiles(define_group_repair(Dtype::Float16), oldest);
  using enum QuantizedGemvForm::Body;
  for (const QuantizedGemvForm form : {QuantizedGemvForm{Nibbles, 1}, {Nibbles, 2}, {Batch, 32}})
    check_compiles(define_quantized_gemv(Dtype::Float16, {Coding::Affine, 4, 64}, form, true),
                   ampere, ampere);
  for (const QuantizedFormat format :
       {QuantizedFormat{}, {Coding::Affine, 3, 64}, {Coding::Nvfp4, 4, 16}})
    check_compiles(define_quantized_gemv(Dtype::BFloat16, format, {Teams, 4}, true), oldest);
  check_compiles(define_quantized_gemv(Dtype::Float16, {Coding::Nvfp4, 4, 16}, {Teams, 1}, false),
                 hopper);
  check_compiles(
      define_fused(softmax(Dtype::BFloat16), {.form = FusedForm::Rows, .inner_capacity = 1}),
      newest);
  check_compiles(define_depthwise(Dtype::BFloat16, 4), oldest);
  check_compiles(define_depthwise(Dtype::Float64, 1), hopper);
}

TEST_CASE("nvrtc: linear algebra, selection and Fourier transforms compile" * needs_nvrtc()) {
  using enum LinalgRoutine;
  check_compiles(define_matrix_teams({Solve, Dtype::Float32, 999, 3, 3, 3}), oldest);
  check_compiles(define_matrix_teams({Eigh, Dtype::Float64, 1, 9, 9}), hopper);
  check_compiles(define_matrix_teams({Svd, Dtype::Float32, 1, 40, 30}), hopper);
  check_compiles(define_matrix_teams({Determinant, Dtype::Float32, 1, 200, 200}), hopper);
  check_compiles(define_few_filters(Dtype::BFloat16, 3, 8), oldest);
  check_compiles(define_matrix_copy(Dtype::Complex64), oldest);
  check_compiles(define_diagonal_block(Dtype::Float64, true), oldest);
  check_compiles(define_solver_aid(SolverAid::Start, Svd, Dtype::Complex64), hopper);
  check_compiles(define_solver_aid(SolverAid::Finish, Cholesky, Dtype::Float32), hopper);
  check_compiles(define_solver_aid(SolverAid::Finish, Eig, Dtype::Float64), hopper);
  check_compiles(define_selection(SelectedRows::Short, Dtype::BFloat16, 8), oldest);
  check_compiles(define_selection(SelectedRows::Long, Dtype::Int64, 0), hopper);
  check_compiles(define_fft({FftKind::RealInverse, 1, {400, 1, 1}}, {}, Backend::Cuda), oldest);
}

}  // namespace ferrule::detail::testing
