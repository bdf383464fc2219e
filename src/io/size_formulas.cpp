#include "io/size_formulas.h"

#include <algorithm>
#include <numeric>

#include "ops/checks.h"

namespace ferrule::detail {
namespace {

using Column = SizeFitter::Column;

constexpr std::size_t most_factors = 4;
constexpr std::int64_t largest_divisor = 4096;
/// Below this, no step of a fit overflows 128 bits.
constexpr std::int64_t largest_size = std::int64_t{1} << 48;

/// The line through all the points, if there is one.
std::optional<SizeFormula> fit_line(const Column& x, const Column& y) {
  const auto other = std::ranges::find_if(x, [&](std::int64_t value) { return value != x[0]; });
  if (other == x.end()) return std::nullopt;
  const std::int64_t run = *other - x[0];
  const std::int64_t rise = y[other - x.begin()] - y[0];
  const std::int64_t common = run > 0 ? std::gcd(run, rise) : -std::gcd(run, rise);
  SizeFormula line{.factors = {}, .scale = rise / common, .divisor = run / common};
  const auto offset_at = [&](std::size_t i) {
    return __int128_t{y[i]} * line.divisor - __int128_t{x[i]} * line.scale;
  };
  for (std::size_t i = 1; i < x.size(); ++i) {
    if (offset_at(i) != offset_at(0)) return std::nullopt;
  }
  if (offset_at(0) > largest_size || offset_at(0) < -largest_size) return std::nullopt;
  line.offset = static_cast<std::int64_t>(offset_at(0));
  return line;
}

}  // namespace

std::vector<std::int64_t> evaluate(std::span<const SizeFormula> formulas,
                                   std::vector<std::int64_t> sizes) {
  constexpr std::string_view op = "import_function";
  const auto size = [&](std::size_t number) {
    if (number >= sizes.size()) throw InvalidArgument("a formula uses a size before that is made.");
    return sizes[number];
  };
  for (const SizeFormula& formula : formulas) {
    if (formula.divisor < 1) throw InvalidArgument("a formula's divisor is not positive.");
    std::int64_t value = formula.scale;
    for (const std::size_t factor : formula.factors)
      value = checked_product(op, value, size(factor));
    value = checked_sum(op, value, formula.offset);
    value = value / formula.divisor - (value % formula.divisor < 0 ? 1 : 0);
    sizes.push_back(checked_sum(op, value, checked_product(op, formula.sign, size(formula.term))));
  }
  return sizes;
}

SizeFitter::SizeFitter(std::vector<Column> free_sizes) : sizes_(std::move(free_sizes)) {
  for (std::size_t i = 0; i < sizes_.size(); ++i) numbers_.emplace(sizes_[i], i);
}

std::optional<std::size_t> SizeFitter::explain(const Column& values) {
  if (const auto found = numbers_.find(values); found != numbers_.end()) return found->second;
  if (std::ranges::any_of(
          values, [](std::int64_t value) { return value > largest_size || value < -largest_size; }))
    return std::nullopt;
  const std::optional<SizeFormula> exact = fit_exact(values);
  const std::vector<SizeFormula> choices = exact ? std::vector{*exact} : fit_quotients(values);
  if (choices.empty()) return std::nullopt;
  formulas_.push_back(choices.front());
  alternatives_.push_back(choices.back());
  sizes_.push_back(values);
  return numbers_[values] = sizes_.size() - 1;
}

/// A line in a product of `degree` sizes, which starts with `factors`.
std::optional<SizeFormula> SizeFitter::fit_product(const Column& values, std::size_t degree,
                                                   std::vector<std::size_t> factors) const {
  if (factors.size() < degree) {
    factors.push_back(factors.empty() ? 0 : factors.back());
    for (; factors.back() < sizes_.size(); ++factors.back()) {
      if (auto found = fit_product(values, degree, factors)) return found;
    }
    return std::nullopt;
  }
  Column product(values.size(), 1);
  for (const std::size_t factor : factors) {
    for (std::size_t i = 0; i < product.size(); ++i) {
      if (__builtin_mul_overflow(product[i], sizes_[factor][i], &product[i]) ||
          product[i] > largest_size || product[i] < -largest_size)
        return std::nullopt;
    }
  }
  std::optional<SizeFormula> line = fit_line(product, values);
  if (line) line->factors = std::move(factors);
  return line;
}

std::optional<SizeFormula> SizeFitter::fit_exact(const Column& values) const {
  for (std::size_t degree = 1; degree <= most_factors; ++degree) {
    if (auto found = fit_product(values, degree)) return found;
    for (std::size_t term = 0; degree <= 2 && term < sizes_.size(); ++term) {
      for (const std::int64_t sign : {1, -1}) {
        Column rest = values;
        for (std::size_t i = 0; i < rest.size(); ++i) rest[i] -= sign * sizes_[term][i];
        if (auto found = fit_product(rest, degree)) {
          found->term = term;
          found->sign = sign;
          return found;
        }
      }
    }
  }
  return std::nullopt;
}

/// Those of the first size that has any: for each divisor that fits, the lowest and highest offset.
std::vector<SizeFormula> SizeFitter::fit_quotients(const Column& values) const {
  std::vector<SizeFormula> choices;
  for (std::size_t number = 0; number < sizes_.size() && choices.empty(); ++number) {
    for (std::int64_t divisor = 2; divisor <= largest_divisor; ++divisor) {
      std::int64_t low = INT64_MIN;
      std::int64_t high = INT64_MAX;
      for (std::size_t i = 0; i < values.size() && low <= high; ++i) {
        const std::int64_t least = values[i] * divisor - sizes_[number][i];
        low = std::max(low, least);
        high = std::min(high, least + divisor - 1);
      }
      if (low > high) continue;
      for (const std::int64_t offset : {low, high})
        choices.push_back({.factors = {number}, .offset = offset, .divisor = divisor});
    }
  }
  return choices;
}

}  // namespace ferrule::detail
