// Einstein summation: a greedy order of pairs, each of which is one matmul.
#include <algorithm>
#include <array>
#include <cctype>
#include <limits>

#include "ferrule/ops.h"
#include "ops/checks.h"

namespace ferrule {

using namespace detail;

namespace {

constexpr std::string_view op = "einsum";

/// A letter for each axis. Those of an ellipsis are the numbers up to `max_rank`, from the last.
using Labels = std::string;

bool has(const Labels& labels, char label) { return labels.find(label) != Labels::npos; }

template <typename Test>
Labels those_of(const Labels& labels, Test test) {
  Labels kept;
  for (const char label : labels) {
    if (test(label) && !has(kept, label)) kept += label;
  }
  return kept;
}

/// With `hidden` axes in the place of its ellipsis, if it has one.
Labels expand(std::string term, std::size_t hidden) {
  const std::size_t dots = term.find("...");
  if (dots != std::string::npos) term.erase(dots, 3);
  if (!std::all_of(term.begin(), term.end(),
                   [](unsigned char c) { return c < 128 && std::isalpha(c) != 0; })) {
    refuse(op, "a term may have only letters and one '...', but one has '{}'.", term);
  }
  for (std::size_t i = 1; i <= hidden && dots != std::string::npos; ++i)
    term.insert(dots, 1, static_cast<char>(i));
  return term;
}

class Equation {
 public:
  Equation(std::string text, const std::vector<Array>& operands) {
    std::erase(text, ' ');
    const std::size_t arrow = text.find("->");
    const std::string left = text.substr(0, arrow) + ",";
    const std::size_t count = std::count(left.begin(), left.end(), ',');
    if (count != operands.size())
      refuse(op, "'{}' has {} terms, and there are {} operands.", text, count, operands.size());
    sizes_.fill(1);
    std::size_t start = 0;
    for (const Array& operand : operands) {
      const std::size_t comma = left.find(',', start);
      add_term(left.substr(start, comma - start), operand);
      start = comma + 1;
    }
    read_output(arrow == std::string::npos ? implied_output() : text.substr(arrow + 2));
  }

  [[nodiscard]] std::int64_t size(char label) const {
    return sizes_[static_cast<unsigned char>(label)];
  }

  [[nodiscard]] double elements(const Labels& labels) const {
    double count = 1;
    for (const char label : those_of(labels, [](char) { return true; }))
      count *= static_cast<double>(size(label));
    return count;
  }

  std::vector<Labels> terms;
  Labels output;

 private:
  void add_term(const std::string& term, const Array& operand) {
    const std::size_t named = expand(term, 0).size();
    const Labels labels = expand(term, std::max<std::size_t>(operand.ndim(), named) - named);
    if (labels.size() != operand.shape().size())
      refuse(op, "the term '{}' does not fit an operand of shape {}.", term, operand.shape());
    hidden_ = std::max(hidden_, labels.size() - named);
    for (std::size_t axis = 0; axis < labels.size(); ++axis) {
      std::int64_t& known = sizes_[static_cast<unsigned char>(labels[axis])];
      const std::int64_t own = operand.shape()[axis];
      if ((own != 1 && known != 1 && own != known) ||
          own != operand.shape()[labels.find(labels[axis])]) {
        refuse(op, "axis {} of '{}', in shape {}, meets an axis of size {}.", axis, term,
               operand.shape(), known);
      }
      if (own != 1) known = own;
    }
    terms.push_back(labels);
    all_ += labels;
  }

  [[nodiscard]] std::string implied_output() const {
    Labels once = those_of(
        all_, [&](char label) { return label >= 'A' && all_.find(label) == all_.rfind(label); });
    std::sort(once.begin(), once.end());
    return "..." + once;
  }

  void read_output(const std::string& term) {
    output = expand(term, hidden_);
    if (those_of(output, [&](char label) { return has(all_, label); }) != output) {
      refuse(op, "the output '{}' repeats a letter, or has one that no operand has.", term);
    }
  }

  std::array<std::int64_t, 128> sizes_{};
  std::size_t hidden_ = 0;
  Labels all_;
};

/// What the output and all terms but these two still need.
Labels needed_beyond(const std::vector<Labels>& terms, const Labels& output, std::size_t i,
                     std::size_t j) {
  Labels needed = output;
  for (std::size_t other = 0; other < terms.size(); ++other) {
    if (other != i && other != j) needed += terms[other];
  }
  return needed;
}

template <typename T>
void replace_pair(std::vector<T>& items, std::pair<int, int> pair, T result) {
  items.erase(items.begin() + pair.second);
  items.erase(items.begin() + pair.first);
  items.push_back(std::move(result));
}

/// At each step, the pair that leaves the least in memory, and of those the least work. An outer
/// product is the last resort.
EinsumPath find_path(const Equation& equation) {
  EinsumPath path;
  std::vector<Labels> terms = equation.terms;
  Labels all;
  for (const Labels& term : terms) all += term;
  path.naive_multiplications = equation.elements(all) * static_cast<double>(terms.size() - 1);
  while (terms.size() > 1) {
    std::array<double, 3> least{std::numeric_limits<double>::infinity()};
    Labels best;
    path.pairs.emplace_back();
    for (std::size_t j = 1; j < terms.size(); ++j) {
      for (std::size_t i = 0; i < j; ++i) {
        const Labels needed = needed_beyond(terms, equation.output, i, j);
        const Labels result =
            those_of(terms[i] + terms[j], [&](char label) { return has(needed, label); });
        const std::array cost{
            terms[i].find_first_of(terms[j]) == Labels::npos ? 1.0 : 0.0,
            equation.elements(result) - equation.elements(terms[i]) - equation.elements(terms[j]),
            equation.elements(terms[i] + terms[j])};
        if (cost >= least) continue;
        least = cost;
        best = result;
        path.pairs.back() = {i, j};
      }
    }
    path.multiplications += least[2];
    replace_pair(terms, path.pairs.back(), best);
  }
  return path;
}

struct Term {
  Array array;
  Labels labels;
};

/// Whether it takes more than one sum or one matmul. In 16 bits each would round, and might
/// overflow.
bool has_intermediates(const std::vector<Term>& terms, const Labels& output) {
  if (terms.size() != 2) return terms.size() > 2;
  return terms[0].labels.find_first_not_of(terms[1].labels + output) != Labels::npos ||
         terms[1].labels.find_first_not_of(terms[0].labels + output) != Labels::npos;
}

class Contractor {
 public:
  Contractor(const Equation& equation, StreamOrDevice where) : equation_(equation), where_(where) {}

  /// Takes the diagonals of repeated labels, and drops the axes that only broadcast.
  [[nodiscard]] Term simplify(Array array, Labels labels) const {
    for (std::size_t axis = labels.size(); axis-- > 0;) {
      if (array.shape()[axis] == equation_.size(labels[axis])) continue;
      array = squeeze(array, static_cast<int>(axis), where_);
      labels.erase(axis, 1);
    }
    for (std::size_t first = 0; first < labels.size();) {
      const std::size_t second = labels.rfind(labels[first]);
      if (second == first) {
        ++first;
        continue;
      }
      array = diagonal(array, 0, static_cast<int>(first), static_cast<int>(second), where_);
      labels += labels[first];
      labels.erase(second, 1).erase(first, 1);
    }
    return {std::move(array), std::move(labels)};
  }

  /// With the axes of `wanted`, in that order; the others are summed.
  [[nodiscard]] Array arrange(const Term& term, const Labels& wanted) const {
    Axes order;
    Axes summed;
    for (const char label : those_of(wanted + term.labels, [](char) { return true; })) {
      if (!has(wanted, label)) summed.push_back(static_cast<int>(order.size()));
      order.push_back(static_cast<int>(term.labels.find(label)));
    }
    return sum(transpose(term.array, order, where_), summed, false, where_);
  }

  [[nodiscard]] Term contract(const Term& a, const Term& b, const Labels& needed) const {
    const auto pick = [&](const Term& own, const Term& other, bool is_shared, bool is_needed) {
      return those_of(own.labels, [&](char label) {
        return has(other.labels, label) == is_shared && has(needed, label) == is_needed;
      });
    };
    const Labels batch = pick(a, b, true, true);
    const Labels depth = pick(a, b, true, false);
    const Labels rows = pick(a, b, false, true);
    const Labels columns = pick(b, a, false, true);
    const auto as_matrices = [&](const Term& term, const Labels& first, const Labels& second) {
      Shape shape = shape_of(batch);
      for (const Labels* merged : {&first, &second})
        shape.push_back(element_count(shape_of(*merged)));
      return reshape(arrange(term, batch + first + second), shape, where_);
    };
    const Labels labels = batch + rows + columns;
    return {reshape(multiply_matrices(as_matrices(a, rows, depth), as_matrices(b, depth, columns)),
                    shape_of(labels), where_),
            labels};
  }

 private:
  [[nodiscard]] Shape shape_of(const Labels& labels) const {
    Shape shape;
    for (const char label : labels) shape.push_back(equation_.size(label));
    return shape;
  }

  /// Integers have no matmul, and a dot product for each item of a batch is no use for one.
  [[nodiscard]] Array multiply_matrices(const Array& a, const Array& b) const {
    if (a.shape(-1) == 1) return multiply(a, b, where_);
    const bool is_dot = a.shape(-2) == 1 && b.shape(-1) == 1;
    if (is_inexact(a.dtype()) && !is_dot) return matmul(a, b, where_);
    const Dtype working = is_half(a.dtype()) ? Dtype::Float32 : a.dtype();
    const Array products =
        multiply(astype(expand_dims(a, -1), working, where_), expand_dims(b, -3), where_);
    const Array totals = sum(products, -2, false, where_);
    return is_half(a.dtype()) ? astype(totals, a.dtype(), where_) : totals;
  }

  const Equation& equation_;
  StreamOrDevice where_;
};

}  // namespace

EinsumPath einsum_path(const std::string& subscripts, const std::vector<Array>& operands) {
  return find_path(Equation(subscripts, operands));
}

Array einsum(const std::string& subscripts, const std::vector<Array>& operands,
             StreamOrDevice where) {
  const Equation equation(subscripts, operands);
  const Contractor contractor(equation, where);
  Dtype dtype = Dtype::Bool;
  for (const Array& operand : operands) dtype = promote_types(dtype, operand.dtype());
  std::vector<Term> terms;
  terms.reserve(operands.size());
  for (std::size_t i = 0; i < operands.size(); ++i)
    terms.push_back(contractor.simplify(astype(operands[i], dtype, where), equation.terms[i]));
  const bool is_widened = is_half(dtype) && has_intermediates(terms, equation.output);
  if (is_widened) {
    for (Term& term : terms) term.array = astype(term.array, Dtype::Float32, where);
  }
  for (const auto& [i, j] : find_path(equation).pairs) {
    std::vector<Labels> labels;
    labels.reserve(terms.size());
    for (const Term& term : terms) labels.push_back(term.labels);
    replace_pair(
        terms, {i, j},
        contractor.contract(terms[i], terms[j], needed_beyond(labels, equation.output, i, j)));
  }
  const Array result = contractor.arrange(terms.front(), equation.output);
  return is_widened ? astype(result, dtype, where) : result;
}

}  // namespace ferrule
