#include "plan/index_checks.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <deque>
#include <map>
#include <mutex>
#include <queue>

#include "base/sizes.h"
#include "ferrule/error.h"
#include "graph/subgraph.h"
#include "kernels/launches/indexed.h"
#include "kernels/linalg/linalg_parameters.device.h"
#include "runtime/device_state.h"

namespace ferrule::detail {
namespace {

/// The slots of one device. They are outside the memory limit, and never given back.
class Slots {
 public:
  using Slot = std::array<std::int64_t, max_index_operands>;

  [[nodiscard]] bool is_empty() const { return free_.empty(); }
  /// The lowest, so that a loop's launches repeat their arguments, as CUDA's graphs want.
  int take(const Device& device) {
    if (free_.empty()) add_page(device);
    const int slot = free_.top();
    free_.pop();
    return slot;
  }
  void give_back(int slot) { free_.push(slot); }

  [[nodiscard]] Location locate(int slot) const {
    const std::size_t offset = slot % in_a_page * sizeof(Slot);
    return {&pages_[slot / in_a_page], offset, offset, sizeof(Slot)};
  }
  [[nodiscard]] Slot& operator[](int slot) const {
    return static_cast<Slot*>(pages_[slot / in_a_page].contents())[slot % in_a_page];
  }

 private:
  static constexpr std::size_t page_bytes = 64 * kibibyte;
  static constexpr int in_a_page = page_bytes / sizeof(Slot);
  struct alignas(page_bytes) Page {
    std::array<Slot, in_a_page> slots{};
  };

  void add_page(const Device& device) {
    const auto page = std::make_shared<Page>();
    Buffer buffer = Device::cpu().wrap(page.get(), page_bytes, [page] {});
    if (device.id() != cpu) buffer = share_with(device, buffer);
    if (!buffer) throw OutOfMemory("the system refused a GPU the use of a page of the host's.");
    // Or a thread would be woken to let go of it, after each command buffer.
    buffer.allocation()->ordering = Ordering::QueueOrdered;
    for (int i = 0; i < in_a_page; ++i) free_.push(static_cast<int>(pages_.size()) * in_a_page + i);
    pages_.push_back(std::move(buffer));
  }

  std::deque<Buffer> pages_;
  std::priority_queue<int, std::vector<int>, std::greater<>> free_;
};

std::string_view cause_of(shader::Fault fault) {
  switch (fault) {
    case shader::Fault::Singular: return "a matrix is singular. pinv gives a least-squares answer.";
    case shader::Fault::NotSemidefinite: return "a matrix is not positive semi-definite.";
    case shader::Fault::NotFinite: return "a matrix has NaN or an infinity.";
    default: return "the iteration did not converge.";
  }
}

/// What to throw.
struct Verdict {
  std::string message;
  bool is_of_index;
};

}  // namespace

/// Of one op and of those before it, or only of those. Guarded by the ledger's lock until it is
/// settled, and constant from then on.
struct IndexCheck : std::enable_shared_from_this<IndexCheck> {
  /// What is kept of an op until its slot has been read.
  struct Pending {
    bool writes;
    Shape table;
    Axes axes;
    std::string_view linalg_op = {};  ///< If it is one, in place of those three.
    std::string_view subgraph = {};   ///< The same, for a node whose graphs have such ops.
    Slots* slots = nullptr;
    int slot = 0;
    Submitted work = {};
  };

  [[nodiscard]] bool has_passed() const { return is_settled && !fault; }
  [[nodiscard]] bool follows(const IndexCheck* other) const {
    return earlier[0].get() == other || earlier[1].get() == other;
  }

  /// All its ops share the slot. Factorizations write to its end.
  void read_slot_of_subgraph(Slots::Slot& found) {
    const auto* first = std::ranges::find_if(found, [](std::int64_t index) { return index != 0; });
    if (first == found.end()) return;
    const bool is_of_index = first != &found.back();
    const std::string cause =
        is_of_index ? fmt::format(
                          "index {} in an index array is out of bounds. Its results have no "
                          "value, nor has what is computed from them.",
                          *first)
                    : std::string(cause_of(static_cast<shader::Fault>(*first)));
    fault = std::make_shared<const Verdict>(
        Verdict{fmt::format("{}: {}", pending->subgraph, cause), is_of_index});
    found = {};
  }

  /// No index that is out of range is 0.
  void read_slot() {
    Slots::Slot& found = (*pending->slots)[pending->slot];
    if (!pending->subgraph.empty()) read_slot_of_subgraph(found);
    if (!pending->linalg_op.empty() && found[0] != 0) {
      const auto cause = cause_of(static_cast<shader::Fault>(std::exchange(found[0], 0)));
      fault = std::make_shared<const Verdict>(
          Verdict{fmt::format("{}: {}", pending->linalg_op, cause), false});
    }
    for (std::size_t i = 0; i < pending->axes.size(); ++i) {
      if (found[i] == 0) continue;
      fault = std::make_shared<const Verdict>(
          Verdict{fmt::format("index {} in an index array is out of bounds for axis {} of the "
                              "shape {}. The result of "
                              "that {} has no value, nor has what is computed from it.",
                              std::exchange(found[i], 0), pending->axes[i],
                              to_string(pending->table), pending->writes ? "write" : "read"),
                  true});
    }
    pending->slots->give_back(pending->slot);
    pending.reset();
  }

  /// The first fault is the cause.
  bool try_to_settle() {
    const auto is_open = [](const auto& check) { return check && !check->is_settled; };
    if (pending || std::ranges::any_of(earlier, is_open)) return false;
    for (std::shared_ptr<IndexCheck>& check : earlier) {
      if (check && check->fault) fault = check->fault;
      check.reset();
    }
    return is_settled = true;
  }

  std::atomic<bool> is_settled{false};
  std::shared_ptr<const Verdict> fault;
  std::array<std::shared_ptr<IndexCheck>, 2> earlier;
  std::optional<Pending> pending;
};

namespace {

struct Ledger {
  void read_finished_slots() {
    std::erase_if(in_flight, [](IndexCheck* check) {
      if (!check->pending->work.submission()->is_done()) return false;
      check->read_slot();
      return true;
    });
  }
  void settle() {
    read_finished_slots();
    std::erase_if(unsettled, [](const auto& check) { return check->try_to_settle(); });
  }

  std::mutex mutex;
  std::map<const DeviceState*, Slots> slots;
  std::vector<IndexCheck*> in_flight;
  /// Each comes after those that it covers, so neither settling nor freeing them recurses.
  std::vector<std::shared_ptr<IndexCheck>> unsettled;
};

Ledger& ledger() {
  static auto* const instance = new Ledger;  // Threads may outlive static destructors.
  return *instance;
}

bool must_raise(const Tape& tape, EntryId id) {
  if (tape[id].kind == Kind::Custom) {
    const Subgraph* held = tape.node(id).subgraph();
    return held != nullptr && held->may_raise;
  }
  if (tape[id].kind == Kind::Composite)
    return tape.node(id).composite<LinalgParameters>() != nullptr;
  return (tape[id].kind == Kind::Gather || tape[id].kind == Kind::Scatter) &&
         tape.node(id).places().out_of_bounds == OutOfBounds::Raise;
}

IndexCheck* inherited(const Tape& tape, EntryId id) {
  const Storage* storage = tape[id].kind == Kind::Input ? tape.node(id).storage.get() : nullptr;
  IndexCheck* check = storage != nullptr ? storage->index_check.get() : nullptr;
  return check != nullptr && !check->has_passed() ? check : nullptr;
}

}  // namespace

bool may_have_bad_indices(const Storage& storage) {
  if (!storage.index_check) return false;
  if (!storage.index_check->is_settled) {
    const std::lock_guard lock(ledger().mutex);
    ledger().settle();
  }
  return !storage.index_check->has_passed();
}

void verify_indices(const Storage& storage) {
  if (!may_have_bad_indices(storage) || !storage.index_check->is_settled) return;
  const Verdict& fault = *storage.index_check->fault;
  if (fault.is_of_index) throw OutOfRange(fault.message);
  throw Error(fault.message);
}

bool has_index_check(const Tape& tape, EntryId id) { return must_raise(tape, id); }

std::vector<EntryId> entries_with_checks(const Tape& tape) {
  std::vector<EntryId> entries;
  for (EntryId id = 0; id < tape.size(); ++id) {
    if (must_raise(tape, id) || inherited(tape, id) != nullptr) entries.push_back(id);
  }
  return entries;
}

IndexChecks::IndexChecks(const Tape& tape, const Plan& plan, std::span<const EntryId> suspects)
    : tape_(tape) {
  auto suspect = std::ranges::find_if(
      suspects, [&](EntryId id) { return must_raise(tape, id) || inherited(tape, id) != nullptr; });
  if (suspect == suspects.end()) return;
  covering_.resize(tape.size());
  has_own_.resize(tape.size());
  const std::lock_guard lock(ledger().mutex);
  ledger().settle();
  for (EntryId id = *suspect; id < tape.size(); ++id) {
    const bool is_suspect = suspect != suspects.end() && *suspect == id;
    if (is_suspect) ++suspect;
    IndexCheck*& check = covering_[id];
    if (plan.original_of[id] != id) {
      check = covering_[plan.original_of[id]];
      continue;
    }
    check = is_suspect ? inherited(tape, id) : nullptr;
    if (check != nullptr) held_.push_back(check->shared_from_this());
    for (const EntryId input : tape.inputs(id)) check = join(check, covering_[input]);
    if (!is_suspect || !must_raise(tape, id)) continue;
    has_own_[id] = true;
    const Node& node = tape.node(id);
    check = add(check, nullptr);
    if (node.kind == Kind::Custom) {
      check->pending = {false, {}, {}, {}, op_name(node)};
    } else if (node.kind == Kind::Composite) {
      check->pending = {false, {}, {}, op_name(node)};
    } else {
      check->pending = {node.kind == Kind::Scatter, tape.node(tape.inputs(id).front()).shape,
                        node.places().indexed_axes};
    }
    own_.push_back(check);
  }
}

/// No storage carries the check of an op that did not run.
IndexChecks::~IndexChecks() {
  if (own_.empty()) return;
  const std::lock_guard lock(ledger().mutex);
  for (IndexCheck* check : own_) {
    if (!check->pending || check->pending->work.submission()) continue;
    if (check->pending->slots != nullptr) check->pending->slots->give_back(check->pending->slot);
    check->pending.reset();
  }
}

IndexCheck* IndexChecks::join(IndexCheck* a, IndexCheck* b) {
  if (b == nullptr || a == b) return a;
  if (a == nullptr || b->follows(a)) return b;
  return a->follows(b) ? a : add(a, b);
}

IndexCheck* IndexChecks::add(IndexCheck* a, IndexCheck* b) {
  const auto& check = held_.emplace_back(std::make_shared<IndexCheck>());
  if (a != nullptr) check->earlier[0] = a->shared_from_this();
  if (b != nullptr) check->earlier[1] = b->shared_from_this();
  ledger().unsettled.push_back(check);
  return check.get();
}

Location IndexChecks::slot_for(EntryId op, const Device& device) {
  if (shared_slot_.buffer != nullptr) {
    const bool is_linalg = tape_[op].kind == Kind::Composite;
    return shared_slot_ + (is_linalg ? sizeof(Slots::Slot) - sizeof(std::int64_t) : 0);
  }
  const std::lock_guard lock(ledger().mutex);
  IndexCheck::Pending& pending = *covering_[op]->pending;
  if (pending.slots == nullptr) {
    Slots& slots = ledger().slots[&device.state()];
    if (slots.is_empty()) ledger().read_finished_slots();
    pending.slot = slots.take(device);
    pending.slots = &slots;
  }
  return pending.slots->locate(pending.slot);
}

void IndexChecks::note_commit(std::span<const Step> steps, const Submitted& work) {
  if (own_.empty()) return;
  const auto note = [&](EntryId op) {
    if (!has_own_[op]) return;
    const std::lock_guard lock(ledger().mutex);
    IndexCheck& check = *covering_[op];
    if (check.pending->slots == nullptr) {  // Another step's kernel has done its work.
      check.pending.reset();
      return;
    }
    check.pending->work = work;
    ledger().in_flight.push_back(&check);
  };
  const auto note_gathers = [&](const FusedStep& fused, EntryId root) {
    for (const ProgramOperand& operand : fused.operands) {
      if (operand.opcode == Opcode::Gather && operand.entry != root) note(operand.entry);
    }
  };
  for (const Step& step : steps) {
    note(step.root);
    if (step.fused) note_gathers(*step.fused, step.root);
    for (const FusedStep& part : step.parts) note_gathers(part, step.root);
  }
}

std::shared_ptr<IndexCheck> IndexChecks::covering(EntryId value) const {
  return covering_.empty() || covering_[value] == nullptr ? nullptr
                                                          : covering_[value]->shared_from_this();
}

}  // namespace ferrule::detail
