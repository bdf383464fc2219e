// The library is column-major, and a row-major matrix is its transpose there. So it is asked for
// out^T = b^T a^T: its A is our b, and its B our a.
#include "kernels/gpu/cuda/blas_plan.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "base/sizes.h"
#include "ferrule/error.h"
#include "runtime/process/shared_library.h"

namespace ferrule::detail::cuda {

namespace {

const BlasApi& blas() { return Loaded<BlasApi>::get(); }

void check_status(int status, std::string_view action) {
  if (status == 0) return;
  const std::string message =
      fmt::format("cuBLASLt could not {}: {}", action, blas().status_name(status));
  if (status == BlasApi::allocation_failed) throw OutOfMemory(message);
  throw BackendError(message);
}

template <typename Object, typename Attribute, typename Value>
void set(int (*setter)(Object, Attribute, const void*, std::size_t), Object object,
         Attribute attribute, Value value) {
  check_status(setter(object, attribute, &value, sizeof(value)), "describe a product");
}

BlasApi::DataType data_type(Dtype dtype) {
  if (dtype == Dtype::Float16) return BlasApi::DataType::Float16;
  if (dtype == Dtype::BFloat16) return BlasApi::DataType::BFloat16;
  return dtype == Dtype::Float64 ? BlasApi::DataType::Float64 : BlasApi::DataType::Float32;
}

// The workspace counts against the memory limit, so it stays small beside the operands. 32 MiB is
// the most that NVIDIA recommends.
std::uint64_t workspace_limit(const BlasProblem& problem) {
  const std::size_t elements = problem.k * (problem.m + problem.n) + problem.m * problem.n;
  return std::clamp(elements * size_of(problem.dtype) / 4, 4 * mebibyte, 32 * mebibyte);
}

// The other schemes add up parts of the depth in the output's type, where 16 bits lose precision.
std::uint32_t reduction_schemes(Dtype dtype) {
  return is_half(dtype) ? BlasApi::reduce_in_compute_type : BlasApi::reduce_in_any_way;
}

}  // namespace

BlasHandle make_blas_handle(Context context) {
  BlasApi::Handle handle = nullptr;
  check_status(blas().create(&handle), "start");
  return {handle,
          [context](BlasApi::Handle made) { release_in(context, [&] { blas().destroy(made); }); }};
}

BlasPlan::BlasPlan(BlasHandle handle, const BlasProblem& problem)
    : handle_(std::move(handle)),
      dtype_(problem.dtype),
      addend_(problem.addend),
      product_(describe_product(problem)),
      a_(describe_matrix(problem, problem.a, problem.m, problem.k)),
      b_(describe_matrix(problem, problem.b, problem.k, problem.n)),
      out_(describe_matrix(problem, problem.out, problem.m, problem.n)) {
  choose_algorithm(problem);
}

BlasPlan::Owned<BlasApi::Product> BlasPlan::describe_product(const BlasProblem& problem) {
  const bool doubles = problem.dtype == Dtype::Float64;
  BlasApi::Product made = nullptr;
  check_status(blas().product_create(
                   &made, doubles ? BlasApi::ComputeType::Float64 : BlasApi::ComputeType::Float32,
                   data_type(doubles ? Dtype::Float64 : Dtype::Float32)),
               "describe a product");
  Owned<BlasApi::Product> product(made, blas().product_destroy);
  using enum BlasApi::ProductAttribute;
  set(blas().product_set, made, TransposeA, std::int32_t{problem.b.transposed});
  set(blas().product_set, made, TransposeB, std::int32_t{problem.a.transposed});
  if (problem.addend == Addend::Form::Row) {
    set(blas().product_set, made, Epilogue, BlasApi::bias_epilogue);
    // The choice of an algorithm looks only at its alignment.
    set(blas().product_set, made, Bias, std::uintptr_t{16});
  }
  return product;
}

BlasPlan::Owned<BlasApi::Layout> BlasPlan::describe_matrix(const BlasProblem& problem,
                                                           const BlasMatrix& matrix,
                                                           std::int64_t rows,
                                                           std::int64_t columns) {
  if (!matrix.transposed) std::swap(rows, columns);
  BlasApi::Layout made = nullptr;
  check_status(
      blas().layout_create(&made, data_type(problem.dtype), rows, columns, matrix.leading_stride),
      "describe a matrix");
  Owned<BlasApi::Layout> layout(made, blas().layout_destroy);
  set(blas().layout_set, made, BlasApi::LayoutAttribute::BatchCount, problem.batch);
  set(blas().layout_set, made, BlasApi::LayoutAttribute::BatchStride, matrix.batch_stride);
  return layout;
}

void BlasPlan::choose_algorithm(const BlasProblem& problem) {
  BlasApi::Preference made = nullptr;
  check_status(blas().preference_create(&made), "describe a product");
  const Owned<BlasApi::Preference> preference(made, blas().preference_destroy);
  using enum BlasApi::PreferenceAttribute;
  set(blas().preference_set, made, WorkspaceBytes, workspace_limit(problem));
  set(blas().preference_set, made, ReductionSchemes, reduction_schemes(problem.dtype));
  set(blas().preference_set, made, AlignmentA, problem.b.alignment_bytes);
  set(blas().preference_set, made, AlignmentB, problem.a.alignment_bytes);
  set(blas().preference_set, made, AlignmentC, problem.out.alignment_bytes);
  set(blas().preference_set, made, AlignmentD, problem.out.alignment_bytes);

  int found = 0;
  const int status = blas().heuristic(handle_.get(), product_.get(), b_.get(), a_.get(), out_.get(),
                                      out_.get(), made, 1, &choice_, &found);
  if (status != BlasApi::not_supported) check_status(status, "choose an algorithm");
  supported_ = status == 0 && found > 0;
}

void BlasPlan::run(const void* a, const void* b, const void* addend, void* out, void* workspace,
                   Stream stream) const {
  static constexpr float one = 1;
  static constexpr double double_one = 1;
  static constexpr double zero = 0;  // Its first bytes are a float's zero too.
  const void* alpha = dtype_ == Dtype::Float64 ? static_cast<const void*>(&double_one) : &one;
  const bool adds_matrix = addend_ == Addend::Form::Matrix;
  if (addend_ == Addend::Form::Row) {
    set(blas().product_set, product_.get(), BlasApi::ProductAttribute::Bias,
        reinterpret_cast<std::uintptr_t>(addend));
  }
  const int status =
      blas().matmul(handle_.get(), product_.get(), alpha, b, b_.get(), a, a_.get(),
                    adds_matrix ? alpha : &zero, adds_matrix ? addend : out, out_.get(), out,
                    out_.get(), &choice_.algorithm, workspace, choice_.workspace_bytes, stream);
  // The library's status does not tell its own failure from an earlier fault of the GPU.
  if (status != 0) granted(api().stream_query(stream));
  check_status(status, "multiply");
}

}  // namespace ferrule::detail::cuda
