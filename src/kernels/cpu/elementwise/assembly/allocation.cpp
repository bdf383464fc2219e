// Register allocation for a formula. See Note [Assembled strips].
#include <algorithm>
#include <limits>

#include "kernels/cpu/elementwise/assembly/formula.h"

namespace ferrule::detail::cpu {
namespace {

constexpr int none = -1;

/// The result of each is its own index, and so are the arguments.
std::vector<Term> interleave(std::span<const Term> formula, std::uint64_t uniform, int vectors) {
  std::vector<Term> terms;
  std::vector<int> firsts;
  std::vector<bool> shared;
  for (const Term& term : formula) {
    const bool is_shared =
        term.operation == Operation::Load
            ? (uniform >> term.immediate & 1) != 0
            : term.operation != Operation::Store && std::ranges::all_of(term.args, [&](int arg) {
                return arg == none || shared[arg];
              });
    firsts.push_back(static_cast<int>(terms.size()));
    shared.push_back(is_shared);
    for (int vector = 0; vector < (is_shared ? 1 : vectors); ++vector) {
      Term copy{term.operation, term.args, term.immediate, static_cast<int>(terms.size()), vector};
      for (int& arg : copy.args) {
        if (arg != none) arg = firsts[arg] + (shared[arg] ? 0 : vector);
      }
      terms.push_back(copy);
    }
  }
  return terms;
}

/// When it lacks a register, it spills the value that is needed last.
class Allocator {
 public:
  Allocator(std::vector<Term> terms, int registers)
      : terms_(std::move(terms)), values_(terms_.size()), holders_(registers, none) {
    for (auto user = static_cast<int>(terms_.size()); user-- > 0;) {
      for (const int arg : terms_[user].args) {
        if (arg != none) values_[arg].uses.push_back(user);
      }
    }
  }

  Allocation run() && {
    for (const Term& term : terms_) {
      Term placed = term;
      for (int& arg : placed.args) {
        if (arg != none) arg = bring(arg);
      }
      int freed = none;
      for (const int arg : term.args) {
        if (arg != none && use_up(arg) && freed == none) freed = values_[arg].place;
      }
      placed.result = term.operation == Operation::Store ? none
                      : freed != none                    ? freed
                                                         : free_register();
      if (placed.result != none) hold(term.result, placed.result);
      allocation_.terms.push_back(placed);
    }
    return std::move(allocation_);
  }

 private:
  struct Value {
    std::vector<int> uses;  ///< Those still to come, with the next at the back.
    int place = none;
    int slot = none;
  };

  void hold(int value, int place) { holders_[values_[value].place = place] = value; }

  int bring(int value) {
    if (values_[value].place == none) {
      hold(value, free_register());
      allocation_.terms.push_back({.operation = Operation::Reload,
                                   .immediate = static_cast<std::uint32_t>(values_[value].slot),
                                   .result = values_[value].place});
    }
    return values_[value].place;
  }

  /// Whether that was its last use.
  bool use_up(int index) {
    Value& value = values_[index];
    value.uses.pop_back();
    if (!value.uses.empty()) return false;
    holders_[value.place] = none;
    if (value.slot != none) free_slots_.push_back(value.slot);
    return true;
  }

  int free_register() {
    const auto next_use = [&](int holder) {
      return holder == none || values_[holder].uses.empty() ? std::numeric_limits<int>::max()
                                                            : values_[holder].uses.back();
    };
    const auto latest = std::ranges::max_element(holders_, {}, next_use);
    if (*latest != none && !values_[*latest].uses.empty()) spill(values_[*latest]);
    return static_cast<int>(latest - holders_.begin());
  }

  void spill(Value& value) {
    if (value.slot == none) {
      if (free_slots_.empty()) free_slots_.push_back(allocation_.spill_slots++);
      value.slot = free_slots_.back();
      free_slots_.pop_back();
      allocation_.terms.push_back({.operation = Operation::Spill,
                                   .args = {value.place, none, none},
                                   .immediate = static_cast<std::uint32_t>(value.slot)});
    }
    value.place = none;
  }

  std::vector<Term> terms_;
  std::vector<Value> values_;
  std::vector<int> holders_;  ///< The value in each register.
  std::vector<int> free_slots_;
  Allocation allocation_;
};

}  // namespace

Allocation allocate_registers(std::span<const Term> formula, std::uint64_t uniform, int vectors,
                              int registers) {
  return Allocator(interleave(formula, uniform, vectors), registers).run();
}

}  // namespace ferrule::detail::cpu
