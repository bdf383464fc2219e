// Custom kernels compile for CUDA, which needs no GPU. The Python tests run them.
#include "ferrule/custom_kernel.h"

#include "gpu/needs.h"
#include "helpers.h"
#include "runtime/compile/library.h"
#include "runtime/cuda/compiler.h"

namespace ferrule::detail::testing {

TEST_CASE("custom kernels compile for CUDA" * needs_nvrtc()) {
  const auto compiled = [](fast::KernelLanguage language, const std::string& body) {
    const fast::CustomKernel kernel({language, "mine", {"x"}, {"y"}, body});
    const fast::KernelCall call{
        {ones({4}, Dtype::BFloat16)}, {{{4}, Dtype::BFloat16}}, {4}, {4}, {{"T", Dtype::BFloat16}}};
    return cuda::compile("mine",
                         inline_gpu_headers(Backend::Cuda, kernel.text(call, Backend::Cuda)), 75);
  };
  CHECK_FALSE(compiled(fast::KernelLanguage::Portable,
                       "y[position.x] = narrow<T>(widen(x[0]) * x_shape[0]);")
                  .empty());
  CHECK_FALSE(compiled(fast::KernelLanguage::Cuda,
                       "T v = x[elem_to_loc(cg::this_grid().thread_rank(), x_shape.data(), "
                       "x_strides.data(), x_ndim)];"
                       "v += 1; y[0] = exp(v) * v + max(v, v);")
                  .empty());
  CHECK_FALSE(compiled(fast::KernelLanguage::Metal,
                       "threadgroup half4 v[2]; simdgroup_matrix<T, 8> m(1); m = m * m; v[1].yx = "
                       "x[0] > 0 ? x[0] : 0;"
                       "if (thread_index_in_simdgroup < 9) y[0] = simd_sum(exp(v[0].x)) + "
                       "m.thread_elements()[0];")
                  .empty());
  CHECK_THROWS_WITH_AS(compiled(fast::KernelLanguage::Cuda, "\nmissing;"),
                       doctest::Contains("mine(2)"), PipelineError);
}

}  // namespace ferrule::detail::testing
