// scan, while_loop and cond: their checks, and their random numbers.
#include <optional>

#include "ferrule/ops.h"
#include "ferrule/transforms.h"
#include "ops/checks.h"
#include "ops/random_keys.h"
#include "transforms/hoisting.h"

namespace ferrule {
namespace detail {
namespace {

/// Gives the draws of a loop's body their keys. The first takes one from around the loop, which
/// becomes a state that counts on in every turn, and each adds a number of its own to that.
class LoopKeys {
 public:
  explicit LoopKeys(LoopBuilder& loop) : loop_(loop) {
    scope_.emplace([this] { return draw(); });
  }

  /// Adds its own next state, if it has any, to the first `state_count` outputs.
  [[nodiscard]] Arrays around(Arrays outputs, std::size_t state_count) {
    scope_.reset();
    if (seed_) outputs.insert(outputs.begin() + offset(state_count), *seed_ + golden_ratio);
    return outputs;
  }
  [[nodiscard]] Arrays without_own(Arrays results, std::size_t state_count) const {
    if (seed_) results.erase(results.begin() + offset(state_count));
    return results;
  }

 private:
  static constexpr std::uint64_t golden_ratio = 0x9e3779b97f4a7c15;
  static constexpr std::uint64_t multiplier = 0xbf58476d1ce4e5b9;

  static std::ptrdiff_t offset(std::size_t count) { return static_cast<std::ptrdiff_t>(count); }

  Array draw() {
    if (!seed_) {
      // Mixed, or the keys of a loop within a loop would meet those of the outer one's next turn.
      const Array key = scope_->outer_key(default_device());
      const Array spread = (key ^ (key >> 30)) * multiplier;
      seed_ = loop_.add_state(spread ^ (spread >> 27));
    }
    return draws_++ == 0 ? *seed_ : *seed_ + draws_ * multiplier;
  }

  LoopBuilder& loop_;
  std::optional<RandomKeyScope> scope_;
  std::optional<Array> seed_;
  std::uint64_t draws_ = 0;
};

void check_state(std::string_view op, std::string_view what, const Arrays& before,
                 std::span<const Array> after) {
  if (after.size() < before.size())
    refuse(op, "the {} has {} arrays, but {} came back.", what, before.size(), after.size());
  for (std::size_t i = 0; i < before.size(); ++i) {
    if (after[i].shape() == before[i].shape() && after[i].dtype() == before[i].dtype()) continue;
    refuse(op, "{} {} is {} of shape {}, but came back as {} of shape {}.", what, i,
           name_of(before[i].dtype()), before[i].shape(), name_of(after[i].dtype()),
           after[i].shape());
  }
}

void check_branches(const Arrays& first, const Arrays& second) {
  if (first.size() != second.size())
    refuse("cond", "one branch gives {} arrays, and the other {}.", first.size(), second.size());
  for (std::size_t i = 0; i < first.size(); ++i) {
    if (first[i].shape() == second[i].shape() && first[i].dtype() == second[i].dtype()) continue;
    refuse("cond", "result {} is {} of shape {} in one branch, and {} of shape {} in the other.", i,
           name_of(first[i].dtype()), first[i].shape(), name_of(second[i].dtype()),
           second[i].shape());
  }
}

Array as_flag(std::string_view op, std::string_view what, const Array& a) {
  if (a.size() != 1) {
    refuse(op, "{} must be one number, but has shape {}. Reduce it with any or all, or use vmap.",
           what, a.shape());
  }
  return reshape(astype(a, Dtype::Bool), {});
}

}  // namespace
}  // namespace detail

using namespace detail;

Scanned scan(const Function& step, const Arrays& carry, const Arrays& sequences,
             std::optional<std::int64_t> length, bool reverse) {
  for (std::size_t i = 0; i < sequences.size(); ++i) {
    const Shape& shape = sequences[i].shape();
    if (shape.empty() || shape[0] != length.value_or(shape[0]))
      refuse("scan", "sequence {} has shape {}, but all need a first axis of one length.", i,
             shape);
    length = shape[0];
  }
  if (!length || *length < 0)
    refuse("scan", "it needs a sequence, or a length that is not negative.");

  LoopBuilder loop;
  Arrays inputs;
  for (const Array& first : carry) inputs.push_back(loop.add_state(first));
  for (const Array& sequence : sequences) inputs.push_back(loop.add_sequence(sequence));
  LoopKeys keys(loop);
  Arrays outputs = step(inputs);
  check_state("scan", "carry", carry, outputs);
  if (*length == 0) {
    Scanned scanned{carry, {}};
    for (const Array& row : std::span(outputs).subspan(carry.size()))
      scanned.outputs.push_back(zeros(with_first_axis(0, row.shape()), row.dtype()));
    return scanned;
  }
  outputs = keys.around(std::move(outputs), carry.size());
  hoist(loop, outputs, *length);
  const Arrays results = keys.without_own(loop.scan(outputs, *length, reverse), carry.size());
  const auto first_row = results.begin() + std::ssize(carry);
  return {{results.begin(), first_row}, {first_row, results.end()}};
}

Arrays while_loop(const std::function<Array(const Arrays&)>& condition, const Function& body,
                  const Arrays& state) {
  // The answer for the next turn is part of the state, so that it fuses with the body.
  const TracedFunction test(
      [&](const Arrays& given) {
        return Arrays{as_flag("while_loop", "the condition's result", condition(given))};
      },
      state);
  const Array goes_on = test(state).front();
  LoopBuilder loop;
  loop.add_state(goes_on);
  Arrays inputs;
  for (const Array& first : state) inputs.push_back(loop.add_state(first));
  LoopKeys keys(loop);
  Arrays next = body(inputs);
  check_state("while_loop", "state", state, next);
  if (next.size() != state.size())
    refuse("while_loop", "the state has {} arrays, but {} came back.", state.size(), next.size());
  next.insert(next.begin(), test(next).front());
  const Arrays results = loop.while_loop(keys.around(next, next.size()));
  return {results.begin() + 1, results.begin() + std::ssize(next)};
}

Arrays cond(const Array& predicate, const Function& if_true, const Function& if_false,
            const Arrays& operands) {
  return make_cond(
      as_flag("cond", "the predicate", predicate), [&] { return if_true(operands); },
      [&] { return if_false(operands); }, check_branches);
}

}  // namespace ferrule
