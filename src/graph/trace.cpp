#include "graph/trace.h"

#include <algorithm>
#include <map>
#include <mutex>

#include "graph/live_traces.h"

namespace ferrule::detail {
namespace {

/// The low bits of a number count the traces within an outermost one.
constexpr int inner_bits = 24;
constexpr TraceNumber inner_mask = (TraceNumber{1} << inner_bits) - 1;

struct Outermost {
  std::mutex mutex;
  TraceNumber last = 0;
  /// The nodes that must let go of something when each ends.
  std::map<TraceNumber, Arrays> live;
  std::atomic<TraceNumber> oldest{UINT64_MAX};
};

Outermost& outermost() {
  static auto* const instance = new Outermost;  // Threads may outlive static destructors.
  return *instance;
}

constinit thread_local TraceNumber innermost = 0;
constinit thread_local TraceNumber latest = 0;

/// Under the lock. A node may also have a later number from another thread.
Arrays* list_for(const Node& node) {
  auto found = outermost().live.find(node.trace & ~inner_mask);
  if (found == outermost().live.end() && innermost != 0 && node.trace >= (innermost & ~inner_mask))
    found = outermost().live.find(innermost & ~inner_mask);
  return found != outermost().live.end() ? &found->second : nullptr;
}

}  // namespace

Trace::Trace() : outer_(innermost) {
  if (innermost == 0) {
    const std::lock_guard lock(outermost().mutex);
    latest = outermost().last += inner_mask + 1;
    outermost().live[latest];
    outermost().oldest = outermost().live.begin()->first;
  } else if ((latest & inner_mask) != inner_mask) {
    ++latest;
  }
  number_ = innermost = latest;
}

Trace::~Trace() {
  innermost = outer_;
  if (outer_ != 0) return;
  // Freed outside the lock, as a rule's destructor may run anything.
  Arrays calls;
  Arrays nodes;
  const std::lock_guard lock(outermost().mutex);
  nodes = std::move(outermost().live.extract(number_).mapped());
  outermost().oldest = outermost().live.empty() ? UINT64_MAX : outermost().live.begin()->first;
  for (const Array& a : nodes) {
    Node& node = *a.node();
    if (auto* result = std::get_if<CallResultAttributes>(&node.attributes))
      calls.push_back(std::exchange(result->call, Array(nullptr)));
    if (node.keeps_inputs && node.is_evaluated()) node.inputs.clear();
    node.keeps_inputs = false;
  }
}

Array Trace::follow(const Array& a) const {
  Array result = make_mark(a, Mark::Barrier);
  result.node()->trace = std::max(result.node()->trace, number_);
  return result;
}

Array Trace::placeholder(const ArraySpec& spec, DeviceId device) const {
  Array result = new_node(Kind::Placeholder, spec.dtype, spec.shape, device);
  result.node()->trace = number_;
  return result;
}

TraceNumber current_trace() { return innermost; }

bool are_traces_live() { return outermost().oldest.load(std::memory_order_relaxed) != UINT64_MAX; }

bool is_traced(const Node& node) {
  if (node.trace < outermost().oldest.load(std::memory_order_relaxed)) return false;
  if (innermost != 0 && node.trace >= (innermost & ~inner_mask)) return true;
  const std::lock_guard lock(outermost().mutex);
  return list_for(node) != nullptr;
}

void keep_inputs(const Array& a) {
  const std::lock_guard lock(outermost().mutex);
  if (Arrays* list = list_for(*a.node()); list != nullptr && !a.node()->keeps_inputs) {
    list->push_back(a);
    a.node()->keeps_inputs = true;
  }
}

void finish_kept(Node& node) noexcept {
  const std::lock_guard lock(outermost().mutex);
  if (!node.keeps_inputs) node.inputs.clear();
  node.evaluated.store(true, std::memory_order_release);
}

Arrays with_rules(const Arrays& arguments, Arrays results, CustomRules rules) {
  const auto follows = [](const Array& a) { return is_traced(*a.node()); };
  if (std::none_of(arguments.begin(), arguments.end(), follows)) return results;
  const Array call = new_node(Kind::Call, Dtype::Bool, {},
                              results.empty() ? default_device() : results.front().device());
  for (const Array& a : arguments) call.node()->add_input(a);
  for (const Array& a : results) call.node()->add_input(a);
  call.node()->set(CallAttributes{std::move(rules), arguments.size()});

  const std::lock_guard lock(outermost().mutex);
  Arrays* list = list_for(*call.node());
  for (std::size_t i = 0; i < results.size() && list != nullptr; ++i) {
    if (results[i].node()->size == 0) continue;
    results[i] = make_call_result(results[i], call, i);
    list->push_back(results[i]);
  }
  return results;
}

}  // namespace ferrule::detail
