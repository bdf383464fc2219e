// The upper factor U is made in *panels* of a few vectors of columns. A panel's rows come from the
// top down, by forward substitution with the columns before it. So a thread can start a panel while
// another still works on the one before, and waits only as it comes to those rows.
#include "kernels/cpu/linalg/cholesky.h"

#include <atomic>
#include <cmath>
#include <thread>

#include "kernels/cpu/copy/copy.h"
#include "kernels/cpu/simd/targets.h"
#include "kernels/cpu/support.h"

#define HWY_TARGET_INCLUDE "kernels/cpu/linalg/cholesky.cpp"
#include <hwy/foreach_target.h>

#include "kernels/cpu/gemm/panel-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::detail::cpu::HWY_NAMESPACE {
namespace {

template <typename T>
class PanelCholesky {
  static constexpr std::int64_t width = panel_width<T>;

 public:
  explicit PanelCholesky(const HostProblem& problem) : problem_(problem), n_(problem.rows) {}

  bool run() {
    const std::int64_t panels = ceil_div(n_, width);
    // Panels are taken in their order, so the one that a thread waits for is always under way.
    parallel_for(std::clamp<std::int64_t>(n_ / 128, 1, pool_size()), [&](std::int64_t /*task*/) {
      for (std::int64_t index = next_++; index < panels; index = next_++) make_panel(index);
    });
    return is_definite_;
  }

 private:
  /// It has the rows down to the diagonal.
  [[nodiscard]] Rows<T> panel(std::int64_t index) const {
    return {problem_.scratch<T>(0) + index * (index + 1) / 2 * width * width, width};
  }

  void make_panel(std::int64_t index) {
    const Rows<T> own = panel(index);
    const std::int64_t left = index * width;
    const std::int64_t columns = std::min(width, n_ - left);
    const std::int64_t rows = left + columns;
    const HostProblem::Input<T> a = problem_.matrix<T>();
    if (columns < width) std::fill_n(own.data, rows * width, T{0});
    cpu::copy_tile(reinterpret_cast<std::byte*>(own.data), {width, 1},
                   reinterpret_cast<const std::byte*>(&a(static_cast<int>(left), 0)),
                   {a.column, a.row}, {rows, columns}, sizeof(T));
    for (std::int64_t earlier = 0; earlier <= index; ++earlier) {
      while (earlier < index && finished_ <= earlier) std::this_thread::yield();
      const std::int64_t height = earlier < index ? width : columns;
      for (std::int64_t i = 0; i < height; i += strip_rows) {
        substitute(own, panel(earlier).from(0, i), earlier * width + i,
                   std::min<std::int64_t>(strip_rows, height - i), earlier == index);
      }
    }
    finished_ = index + 1;
    for (std::int64_t row = 0; row < n_; ++row) {
      T* const out = problem_.result<T>() + row * n_ + left;
      const std::int64_t zeros = std::clamp<std::int64_t>(row - left, 0, columns);
      std::fill_n(out, zeros, T{0});
      if (zeros < columns) convert_run(own[row] + zeros, out + zeros, columns - zeros);
    }
  }

  /// Finishes a few rows from `top` on. `factors` starts at the columns of U with those numbers.
  void substitute(Rows<T> own, Rows<const T> factors, std::int64_t top, std::int64_t count,
                  bool is_diagonal) {
    HWY_ALIGN T sums[strip_rows * width];
    multiply_strip<MultiplyAdd, T>({factors.data, {1, width}, own, top, {sums, width}, false},
                                   count, width);
    for (std::int64_t i = 0; i < count; ++i) {
      T* const row = own[top + i];
      Vector<T> rest[panel_vectors];
      FERRULE_UNROLL
      for (int j = 0; j < panel_vectors; ++j)
        rest[j] = hn::Sub(load(row + j * lanes<T>), load(sums + i * width + j * lanes<T>));
      for (std::int64_t k = top; k < top + i; ++k) {
        FERRULE_UNROLL
        for (int j = 0; j < panel_vectors; ++j)
          rest[j] = hn::NegMulAdd(splat(factors[k][i]), load(own[k] + j * lanes<T>), rest[j]);
      }
      FERRULE_UNROLL
      for (int j = 0; j < panel_vectors; ++j) store(rest[j], row + j * lanes<T>);
      T pivot = factors[top + i][i];
      if (is_diagonal) {
        if (!(pivot > 0)) is_definite_ = false;
        pivot = std::sqrt(pivot);
      }
      FERRULE_UNROLL
      for (int j = 0; j < panel_vectors; ++j)
        store(hn::Div(rest[j], splat(pivot)), row + j * lanes<T>);
      if (is_diagonal) row[(top + i) % width] = pivot;
    }
  }

  const HostProblem& problem_;
  const std::int64_t n_;
  std::atomic<std::int64_t> next_ = 0;
  std::atomic<std::int64_t> finished_ = 0;
  std::atomic<bool> is_definite_ = true;
};

}  // namespace

bool factor_in_panels(const HostProblem& problem) {
  return problem.shape.dtype == Dtype::Float64 ? PanelCholesky<double>(problem).run()
                                               : PanelCholesky<float>(problem).run();
}

}  // namespace ferrule::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
FERRULE_DISPATCH(factor_in_panels);
#endif
