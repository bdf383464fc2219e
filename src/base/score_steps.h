// What attention does to its scores between their scale and the softmax.
#pragma once

#include <algorithm>
#include <array>
#include <compare>
#include <cstdint>
#include <limits>

namespace ferrule::detail {

enum class ScoreOp : std::int32_t {
  Scale,  ///< Multiplies by the step's value.
  Tanh,
  /// Takes the next *score array*. If that is bool, the step's value takes the place of the scores
  /// where it is false. Otherwise it is added.
  Array,
};

struct ScoreStep {
  ScoreOp op = ScoreOp::Scale;
  float value = 0;  ///< Never NaN.

  auto operator<=>(const ScoreStep&) const = default;
};

/// The step of an attention's mask.
inline constexpr ScoreStep mask_step{ScoreOp::Array, -std::numeric_limits<float>::infinity()};

inline constexpr int most_score_steps = 8;
inline constexpr int most_score_arrays = 4;

/// They are taken in turn.
struct ScoreSteps {
  std::int32_t count = 0;
  std::array<ScoreStep, most_score_steps> all = {};

  auto operator<=>(const ScoreSteps&) const = default;

  [[nodiscard]] const ScoreStep* begin() const { return all.data(); }
  [[nodiscard]] const ScoreStep* end() const { return all.data() + count; }
  [[nodiscard]] bool empty() const { return count == 0; }
  [[nodiscard]] const ScoreStep& operator[](int index) const { return all[index]; }
  void push_back(ScoreStep step) { all[count++] = step; }

  /// Which score array the step at `index` takes, if it takes one.
  [[nodiscard]] int arrays_before(int index) const {
    return static_cast<int>(std::count_if(
        begin(), begin() + index, [](const ScoreStep& step) { return step.op == ScoreOp::Array; }));
  }
  [[nodiscard]] int array_count() const { return arrays_before(count); }
};

/// All that decides an attention's weights, apart from its arrays.
///
/// Note [Literal attention]
/// `fast.scaled_dot_product_attention` gives zeros for a query with no key, and nothing of a hidden
/// key reaches its result. Attention that was written out of basic ops is *literal*: it has their
/// NaNs. A row of minus infinities gives NaN, and so does a weight of 0 times an infinite value.
struct ScoreFunction {
  float scale = 1;
  /// The last query is at the last key. With this, each sees only the keys up to its own.
  bool causal = false;
  bool is_literal = false;  ///< It is then not causal, and has no window and no sinks.
  bool has_sinks = false;
  bool must_fuse = false;  ///< A kernel runs it even where its decomposition would be quicker.
  /// Unless it is 0, a query sees only the keys that are fewer places away than this.
  std::int32_t window = 0;
  ScoreSteps steps = {};

  auto operator<=>(const ScoreFunction&) const = default;

  /// Whether there may be keys of which nothing must reach a query. See Note [Hidden keys].
  [[nodiscard]] bool hides_keys() const {
    return !is_literal && (causal || window != 0 || !steps.empty());
  }
};

}  // namespace ferrule::detail
