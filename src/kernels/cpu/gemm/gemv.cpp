// GEMV: a few rows times a large matrix, which is most of what a decoder does.
#include "kernels/cpu/gemm/matmul.h"
#include "kernels/cpu/simd/targets.h"
#include "kernels/cpu/tuning.h"

#define HWY_TARGET_INCLUDE "kernels/cpu/gemm/gemv.cpp"
#include <hwy/foreach_target.h>

#include "kernels/cpu/gemm/gemv-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::detail::cpu::HWY_NAMESPACE {
namespace {

/// ManyRuns is for a single row of `a`.
template <ReadOrder How, typename T>
void dots_of(const Matmul& matmul, const MatmulBlock& block) {
  // Long dot products are sums of shorter ones, so that the small terms are not lost.
  constexpr std::int64_t longest = 8192;
  constexpr bool is_one_run = How == ReadOrder::OneRun;
  constexpr int width = How == ReadOrder::ManyRuns ? 2 * dot_group : dot_group;
  const Rows<const T> x{reinterpret_cast<const T*>(block.a), matmul.a.row};
  const Rows<const T> w{reinterpret_cast<const T*>(block.b), matmul.b.column};
  const std::int64_t groups = ceil_div(block.n, width);
  // A group's columns are neighbours, or else each is followed in memory by one of the next group.
  const std::int64_t gap = is_one_run ? 1 : groups;
  for (std::int64_t group = 0; group < groups; ++group) {
    const std::int64_t first = is_one_run ? group * width : group;
    const std::int64_t taken = std::min<std::int64_t>(width, ceil_div(block.n - first, gap));
    Wide<T> totals[2 * few_rows * width];
    Wide<T> later[2 * few_rows * width];
    for (std::int64_t at = 0; at < block.k; at += longest) {
      const Rows<const T> runs{w[first] + at, gap * w.stride};
      const std::int64_t depth = std::min(longest, block.k - at);
      const Rows<Wide<T>> sums{at == 0 ? totals : later, width};
      if constexpr (How == ReadOrder::ManyRuns) {
        dot_rows<false, 1, width>(x.from(0, at), runs, taken, depth, sums);
      } else {
        dot_rows<is_one_run>(x.from(0, at), block.m, runs, taken, depth, sums);
      }
      for (std::int64_t i = 0; at > 0 && i < block.m * width; ++i) totals[i] += later[i];
    }
    for (std::int64_t i = 0; i < block.m; ++i) {
      for (std::int64_t j = 0; j < taken; ++j) {
        const std::int64_t at = i * matmul.out.row + (first + j * gap) * matmul.out.column;
        if (matmul.keeps_float32) {
          reinterpret_cast<Wide<T>*>(block.out)[at] = totals[i * width + j];
        } else {
          reinterpret_cast<T*>(block.out)[at] = T(totals[i * width + j]);
        }
      }
    }
  }
}

template <bool Prefetches, typename T>
void rows_of(const Matmul& matmul, const MatmulBlock& block) {
  std::memset(block.sums, 0, block.m * matmul.block_n * sizeof(Wide<T>));
  add_gemv<Prefetches>(Rows<const T>{reinterpret_cast<const T*>(block.a), matmul.a.row},
                       matmul.a.column, block.m,
                       Rows<const T>{reinterpret_cast<const T*>(block.b), matmul.b.row}, block.k,
                       block.n, {reinterpret_cast<Wide<T>*>(block.sums), matmul.block_n});
}

template <typename T>
void total_of(const Matmul& matmul, const MatmulBlock& block, std::int64_t parts) {
  const Rows<const Wide<T>> sums{reinterpret_cast<const Wide<T>*>(block.sums), matmul.block_n};
  for (std::int64_t row = 0; row < block.m; ++row) {
    T* out = reinterpret_cast<T*>(block.out) + row * matmul.out.row;
    for (std::int64_t at = 0; at < block.n; at += lanes<T>) {
      Vector<T> total = load(sums[row] + at);
      for (std::int64_t part = 1; part < parts; ++part) {
        total = hn::Add(total, load(sums[part * matmul.block_m + row] + at));
      }
      if (matmul.out.column == 1) {
        store_up_to(total, out + at, block.n - at);
        continue;
      }
      T values[lanes<T>];
      store(total, values);
      for (std::int64_t i = 0; i < std::min(lanes<T>, block.n - at); ++i) {
        out[(at + i) * matmul.out.column] = values[i];
      }
    }
  }
}

}  // namespace

void gemv_by_dots(const Matmul& matmul, const MatmulBlock& block) {
  const ReadOrder how = tuning().read_order;
  visit_real(matmul.dtype, [&]<typename T>(std::type_identity<T>) {
    if (how == ReadOrder::OneRun) return dots_of<ReadOrder::OneRun, T>(matmul, block);
    if (how == ReadOrder::FewRuns || block.m > 1 || block.n <= dot_group)
      return dots_of<ReadOrder::FewRuns, T>(matmul, block);
    dots_of<ReadOrder::ManyRuns, T>(matmul, block);
  });
}
void gemv_by_rows(const Matmul& matmul, const MatmulBlock& block) {
  // A shorter row is over before the core has seen that it is a run.
  const bool is_followed =
      tuning().read_order == ReadOrder::ManyRuns && block.n * size_of(matmul.dtype) >= 2 * kibibyte;
  visit_real(matmul.dtype, [&]<typename T>(std::type_identity<T>) {
    is_followed ? rows_of<false, T>(matmul, block) : rows_of<true, T>(matmul, block);
  });
}
void add_up_sums(const Matmul& matmul, const MatmulBlock& block, std::int64_t parts) {
  visit_real(matmul.keeps_float32 ? Dtype::Float32 : matmul.dtype,
             [&]<typename T>(std::type_identity<T>) { total_of<T>(matmul, block, parts); });
}

}  // namespace ferrule::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
FERRULE_DISPATCH(gemv_by_dots);
FERRULE_DISPATCH(gemv_by_rows);
FERRULE_DISPATCH(add_up_sums);
#endif
