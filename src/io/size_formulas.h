// Formulas for sizes, found from their values in a few samples.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <vector>

namespace ferrule::detail {

/// floor((scale * the product of `factors` + offset) / divisor) + sign * `term`. The factors and
/// the term are numbers of earlier sizes.
struct SizeFormula {
  std::vector<std::size_t> factors;
  std::int64_t scale = 1;
  std::int64_t offset = 0;
  std::int64_t divisor = 1;
  std::size_t term = 0;
  std::int64_t sign = 0;
};

/// The free sizes, and then the value of each formula. Throws InvalidArgument on an overflow, and
/// for a formula that is not sound.
std::vector<std::int64_t> evaluate(std::span<const SizeFormula> formulas,
                                   std::vector<std::int64_t> sizes);

class SizeFitter {
 public:
  /// The values of one size, in each sample.
  using Column = std::vector<std::int64_t>;

  explicit SizeFitter(std::vector<Column> free_sizes);

  /// The number of a size with these values, which gets a formula if it is new. None if none fits.
  std::optional<std::size_t> explain(const Column& values);

  [[nodiscard]] const std::vector<SizeFormula>& formulas() const { return formulas_; }
  /// The same, but where the samples leave a quotient open, the choice at the other extreme.
  [[nodiscard]] const std::vector<SizeFormula>& alternatives() const { return alternatives_; }

 private:
  [[nodiscard]] std::optional<SizeFormula> fit_product(const Column& values, std::size_t degree,
                                                       std::vector<std::size_t> factors = {}) const;
  [[nodiscard]] std::optional<SizeFormula> fit_exact(const Column& values) const;
  [[nodiscard]] std::vector<SizeFormula> fit_quotients(const Column& values) const;

  std::vector<Column> sizes_;
  std::map<Column, std::size_t> numbers_;
  std::vector<SizeFormula> formulas_;
  std::vector<SizeFormula> alternatives_;
};

}  // namespace ferrule::detail
