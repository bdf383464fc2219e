// Products of a few rows with a large matrix, which is most of what a decoder does.
#include "kernels/cpu/gemm/matmul.h"
#include "kernels/cpu/simd/targets.h"
#include "kernels/cpu/tuning.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/gemm/gemv.cpp"
#include <hwy/foreach_target.h>

#include "kernels/cpu/gemm/gemv-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::detail::cpu::HWY_NAMESPACE {
namespace {

/// ManyRuns is for a single row of `a`.
template <Fetching How, typename T>
void dots_of(const Product& product, const ProductBlock& block) {
  // Long dot products are sums of shorter ones, so that the small terms are not lost.
  constexpr std::int64_t longest = 8192;
  constexpr bool is_one_run = How == Fetching::OneRun;
  constexpr int width = How == Fetching::ManyRuns ? 2 * dot_group : dot_group;
  const Rows<const T> x{reinterpret_cast<const T*>(block.a), product.a.row};
  const Rows<const T> w{reinterpret_cast<const T*>(block.b), product.b.column};
  auto* out = reinterpret_cast<T*>(block.out);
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
      if constexpr (How == Fetching::ManyRuns) {
        dot_rows<false, 1, width>(x.from(0, at), runs, taken, depth, sums);
      } else {
        dot_rows<is_one_run>(x.from(0, at), block.m, runs, taken, depth, sums);
      }
      for (std::int64_t i = 0; at > 0 && i < block.m * width; ++i) totals[i] += later[i];
    }
    for (std::int64_t i = 0; i < block.m; ++i) {
      for (std::int64_t j = 0; j < taken; ++j) {
        out[i * product.out.row + (first + j * gap) * product.out.column] =
            T(totals[i * width + j]);
      }
    }
  }
}

template <bool Fetches, typename T>
void rows_of(const Product& product, const ProductBlock& block) {
  std::memset(block.sums, 0, block.m * product.block_n * sizeof(Wide<T>));
  add_products<Fetches>(Rows<const T>{reinterpret_cast<const T*>(block.a), product.a.row},
                        product.a.column, block.m,
                        Rows<const T>{reinterpret_cast<const T*>(block.b), product.b.row}, block.k,
                        block.n, {reinterpret_cast<Wide<T>*>(block.sums), product.block_n});
}

template <typename T>
void total_of(const Product& product, const ProductBlock& block, std::int64_t parts) {
  const Rows<const Wide<T>> sums{reinterpret_cast<const Wide<T>*>(block.sums), product.block_n};
  for (std::int64_t row = 0; row < block.m; ++row) {
    T* out = reinterpret_cast<T*>(block.out) + row * product.out.row;
    for (std::int64_t at = 0; at < block.n; at += lanes<T>) {
      Vector<T> total = load(sums[row] + at);
      for (std::int64_t part = 1; part < parts; ++part) {
        total = hn::Add(total, load(sums[part * product.block_m + row] + at));
      }
      if (product.out.column == 1) {
        store_up_to(total, out + at, block.n - at);
        continue;
      }
      T values[lanes<T>];
      store(total, values);
      for (std::int64_t i = 0; i < std::min(lanes<T>, block.n - at); ++i) {
        out[(at + i) * product.out.column] = values[i];
      }
    }
  }
}

}  // namespace

void run_dots(const Product& product, const ProductBlock& block) {
  const Fetching how = best_fetching();
  visit_real(product.dtype, [&]<typename T>(std::type_identity<T>) {
    if (how == Fetching::OneRun) return dots_of<Fetching::OneRun, T>(product, block);
    if (how == Fetching::FewRuns || block.m > 1 || block.n <= dot_group)
      return dots_of<Fetching::FewRuns, T>(product, block);
    dots_of<Fetching::ManyRuns, T>(product, block);
  });
}
void run_rows(const Product& product, const ProductBlock& block) {
  // A shorter row is over before the core has seen that it is a run.
  const bool is_followed =
      best_fetching() == Fetching::ManyRuns && block.n * size_of(product.dtype) >= 2 * kibibyte;
  visit_real(product.dtype, [&]<typename T>(std::type_identity<T>) {
    is_followed ? rows_of<false, T>(product, block) : rows_of<true, T>(product, block);
  });
}
void run_total(const Product& product, const ProductBlock& block, std::int64_t parts) {
  visit_real(product.dtype,
             [&]<typename T>(std::type_identity<T>) { total_of<T>(product, block, parts); });
}

}  // namespace ferrule::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ferrule::detail::cpu {

HWY_EXPORT(run_dots);
HWY_EXPORT(run_rows);
HWY_EXPORT(run_total);

void multiply_by_dots(const Product& product, const ProductBlock& block) {
  HWY_DYNAMIC_DISPATCH(run_dots)(product, block);
}
void multiply_by_rows(const Product& product, const ProductBlock& block) {
  HWY_DYNAMIC_DISPATCH(run_rows)(product, block);
}
void add_up_sums(const Product& product, const ProductBlock& block, std::int64_t parts) {
  HWY_DYNAMIC_DISPATCH(run_total)(product, block, parts);
}

}  // namespace ferrule::detail::cpu
#endif
