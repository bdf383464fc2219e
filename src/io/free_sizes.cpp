#include "io/free_sizes.h"

#include <algorithm>
#include <bit>

#include "ferrule/error.h"
#include "ferrule/ops/creation.h"
#include "graph/traced_graph.h"

namespace ferrule::detail {
namespace {

using Place = std::pair<std::size_t, std::size_t>;
using Places = std::vector<Place>;

class Search {
 public:
  Search(const Function& function, const Arrays& examples)
      : function_(function), examples_(examples) {
    for (std::size_t input = 0; input < examples.size(); ++input) {
      for (std::size_t axis = 0; axis < examples[input].shape().size(); ++axis)
        open_.emplace_back(input, axis);
    }
  }

  /// The sizes that were found stay changed, and differ, so that a broadcast hides no tie.
  std::vector<FreeSize> run() && {
    while (!open_.empty()) {
      const Place place = open_.front();
      open_.erase(open_.begin());
      if (!add_new(place)) join_earlier(place);
    }
    return std::move(found_);
  }

 private:
  [[nodiscard]] std::int64_t size_of(Place place) const {
    return examples_[place.first].shape()[place.second];
  }
  [[nodiscard]] std::size_t from_end(Place place) const {
    return examples_[place.first].shape().size() - place.second;
  }
  /// 0 if the function refuses the present values.
  [[nodiscard]] std::size_t value_count() const {
    const std::optional<TracedFunction> traced = trace_at(function_, examples_, found_, values_);
    return traced ? traced->graph().value_count : 0;
  }

  /// The sets of axes of one size that may have to change together, the smaller first.
  [[nodiscard]] std::vector<Places> ties_of(Place place) const {
    std::vector<Places> ties{{place}};
    const auto add = [&](const auto& is_tied) {
      Places tie{place};
      std::ranges::copy_if(open_, std::back_inserter(tie), [&](Place other) {
        return size_of(other) == size_of(place) && is_tied(other);
      });
      if (std::ranges::find(ties, tie) == ties.end()) ties.push_back(std::move(tie));
    };
    for (const Place& one : open_) add([&](Place other) { return other == one; });
    add([&](Place other) { return other.second == place.second; });
    add([&](Place other) { return from_end(other) == from_end(place); });
    add([](Place /*other*/) { return true; });
    return ties;
  }

  /// Small divisors, powers of two and the size itself, as reshapes and pooling need them; then
  /// downwards.
  static std::vector<std::int64_t> steps_for(std::int64_t size) {
    std::vector<std::int64_t> steps;
    for (std::int64_t step = 1; step <= 64; ++step) {
      if (size % step == 0 || std::has_single_bit(static_cast<std::uint64_t>(step)))
        steps.push_back(step);
    }
    if (size > 64) steps.push_back(size);
    steps.push_back(-1);
    return steps;
  }

  bool add_new(Place place) {
    const std::int64_t size = size_of(place);
    for (const std::int64_t step : steps_for(size)) {
      for (const Places& tie : ties_of(place)) {
        if (try_new({tie, size, step})) return true;
      }
    }
    return false;
  }

  /// Several values in a row must give as many ops: a slice that cuts nothing off leaves none.
  bool try_new(const FreeSize& candidate) {
    constexpr int values_tried = 4;
    found_.push_back(candidate);
    values_.push_back(candidate.example);
    std::size_t first_count = 0;
    for (int tried = 0; tried < values_tried; ++tried) {
      do values_.back() += candidate.step;
      while (std::ranges::count(values_, values_.back()) > 1);
      const std::size_t count = values_.back() < 2 ? 0 : value_count();
      if (tried == 0) first_count = count;
      if (count == 0 || count != first_count) {
        found_.pop_back();
        values_.pop_back();
        return false;
      }
    }
    std::erase_if(open_,
                  [&](Place place) { return std::ranges::count(candidate.axes, place) != 0; });
    return true;
  }

  /// An axis of size 1 has passed so far by broadcasting. It follows one in the same position.
  void join_earlier(Place place) {
    for (FreeSize& earlier : found_) {
      const Place first = earlier.axes.front();
      if (earlier.example != size_of(place) || first.second != place.second ||
          from_end(first) != from_end(place))
        continue;
      earlier.axes.push_back(place);
      if (value_count() != 0) return;
      earlier.axes.pop_back();
    }
  }

  const Function& function_;
  const Arrays& examples_;
  Places open_;
  std::vector<FreeSize> found_;
  std::vector<std::int64_t> values_;
};

}  // namespace

std::vector<FreeSize> find_free_sizes(const Function& function, const Arrays& examples) {
  return Search(function, examples).run();
}

std::optional<TracedFunction> trace_at(const Function& function, const Arrays& examples,
                                       const std::vector<FreeSize>& free_sizes,
                                       const std::vector<std::int64_t>& values) {
  std::vector<Shape> shapes;
  for (const Array& example : examples) shapes.push_back(example.shape());
  for (std::size_t i = 0; i < free_sizes.size(); ++i) {
    for (const auto& [input, axis] : free_sizes[i].axes) shapes[input][axis] = values[i];
  }
  Arrays inputs;
  for (std::size_t i = 0; i < examples.size(); ++i)
    inputs.push_back(zeros(shapes[i], examples[i].dtype()));
  try {
    return TracedFunction(function, inputs);
  } catch (const InvalidArgument&) {
    return std::nullopt;
  }
}

}  // namespace ferrule::detail
