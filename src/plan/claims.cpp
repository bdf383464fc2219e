#include "plan/claims.h"

#include <utility>

#include "plan/subgraphs.h"

namespace ferrule::detail {
namespace {

thread_local bool has_claim = false;

}  // namespace

Claims& claims() {
  static auto* const instance = new Claims;  // Threads may outlive static destructors.
  return *instance;
}

void Claims::begin(std::uint64_t claim) {
  running.push_back(claim);
  has_claim = true;
}

void Claims::end(std::uint64_t claim) {
  has_claim = false;
  const std::lock_guard lock(mutex);
  std::erase(running, claim);
  ended.notify_all();
}

bool is_inside_eval() { return has_claim; }

NestedEval::NestedEval() : was_inside_eval_(std::exchange(has_claim, false)) {}
NestedEval::~NestedEval() { has_claim = was_inside_eval_; }

}  // namespace ferrule::detail
