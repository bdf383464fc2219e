#include "kernels/cpu/elementwise/schedule.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "kernels/cpu/elementwise/assembly/assembled_strip.h"

namespace ferrule::detail::cpu {
namespace {

constexpr Dtype computed_as(Dtype dtype) { return is_half(dtype) ? Dtype::Float32 : dtype; }

/// Whether the result is a 16-bit float already when the operands are.
bool is_exact(MapOp op) {
  using enum MapOp;
  constexpr std::array ops{Abs, Negative, Sign, Floor, Ceil, Round, Maximum, Minimum, Select};
  return std::find(ops.begin(), ops.end(), op) != ops.end();
}

int cost_in_strip(const Step& step) {
  return step.is_in_strip ? static_cast<int>(cost_of(step.meaning.op)) : 0;
}

/// Turns instructions into steps, depth first from the stores, and then gives them registers.
/// Until then a step's `args` are indices of nodes.
class Scheduler {
 public:
  Scheduler(const Program& program, int passes)
      : code_(program.code),
        depths_(program.depths()),
        passes_(passes),
        forms_(std::max(passes_, 1), std::vector<Forms>(code_.size())) {
    for (const Instruction& instruction : code_) {
      const auto is_fixed = [&](int arg) { return arg == none || constants_[arg]; };
      constants_.push_back(
          instruction.opcode == Opcode::Scalar ||
          (instruction.opcode == Opcode::Map &&
           std::all_of(instruction.args.begin(), instruction.args.end(), is_fixed)));
    }
  }

  Schedule run() && {
    std::vector<std::pair<const Instruction*, int>> stores;
    const int last_pass = std::max(passes_ - 1, 0);
    for (const Instruction& store : code_) {
      if (store.opcode != Opcode::Store) continue;
      const int value = stored(store.args[0], last_pass);
      stores.emplace_back(&store, at_level(value, store.level, last_pass));
    }
    // Stores come last, as an output may share its memory with an input.
    for (const auto& [store, value] : stores) {
      const bool rows = store->level == Level::Row;
      add({.action = Action::Store, .level = store->level, .slot = store->slot}, store->dtype,
          {value}, rows ? row_section(passes_) : pass_section(last_pass));
      if (!rows) nodes_[value].step.destination = store->slot;
    }
    return allocate();
  }

 private:
  static constexpr int none = -1;
  static constexpr int constant_section = -1;

  struct Node {
    Step step;
    std::array<int, 3> args{none, none, none};
    int section = 0;
    /// Both count the section's steps in the order that they run.
    int place = 0;
    int last_use = 0;
    int spread = none;                ///< Of a Row value, the latest.
    bool is_half_arithmetic = false;  ///< In bfloat16.
  };
  /// The nodes that hold one instruction's value. The forms differ only for 16-bit floats.
  struct Forms {
    int stored = none;
    int unrounded = none;
    int computed = none;
  };

  [[nodiscard]] int row_section(int depth) const { return passes_ > 0 ? 2 * depth : 0; }
  [[nodiscard]] int pass_section(int pass) const { return passes_ > 0 ? 2 * pass + 1 : 0; }
  [[nodiscard]] bool is_constant(int node) const {
    return nodes_[node].section == constant_section;
  }

  int add(Step step, Dtype dtype, const std::vector<int>& args, int section) {
    const int index = static_cast<int>(nodes_.size());
    Node node{.step = step, .section = section};
    node.step.size = static_cast<std::uint8_t>(size_of(dtype));
    for (const int arg : args) {
      node.args[node.step.arity] = arg;
      node.step.arg_sizes[node.step.arity++] = nodes_[arg].step.size;
    }
    node.step.is_in_strip =
        step.action == Action::Map && step.level == Level::Element && section != constant_section;
    nodes_.push_back(node);
    return index;
  }

  /// A step that changes the form of a value, and runs as soon as that exists.
  int add_conversion(Meaning cast, int arg) {
    const Node from = nodes_[arg];
    const bool after_pass = from.step.action == Action::Reduce && passes_ > 0;
    cast.has_short_nans = from.is_half_arithmetic && cast.precision == Dtype::BFloat16;
    Step step{.level = from.step.level, .meaning = cast};
    step.loop = cast.operand == cast.result ? rounding_loop(cast.precision)
                                            : map_loop(MapOp::Cast, cast.operand, cast.result);
    return add(step, cast.result, {arg}, from.section + (after_pass ? 1 : 0));
  }

  int at_level(int node, Level level, int pass) {
    if (is_constant(node) || nodes_[node].step.level == level) return node;
    const int latest = nodes_[node].spread;
    if (latest != none && nodes_[latest].section == pass_section(pass)) return latest;
    const int spread = add({.action = Action::Spread}, Dtype::Bool, {node}, pass_section(pass));
    nodes_[spread].step.size = nodes_[node].step.size;
    return nodes_[node].spread = spread;
  }

  int stored(int index, int pass) {
    Forms& forms = forms_of(index, pass);
    const Dtype dtype = code_[index].dtype;
    if (forms.stored == none) {
      forms.stored = add_conversion({.result = dtype, .precision = dtype},
                                    forms.unrounded != none ? forms.unrounded : forms.computed);
    }
    return forms.stored;
  }

  int computed(int index, int pass) {
    Forms& forms = forms_of(index, pass);
    const Dtype dtype = code_[index].dtype;
    if (forms.computed == none) {
      forms.computed = forms.unrounded != none
                           ? add_conversion({.precision = dtype}, forms.unrounded)
                           : add_conversion({.operand = dtype}, forms.stored);
    }
    return forms.computed;
  }

  /// Row values and constants are made once; other values once in each pass that needs them.
  Forms& forms_of(int index, int pass) {
    const Instruction& instruction = code_[index];
    const bool once = instruction.level == Level::Row || constants_[index];
    Forms& forms = forms_[once ? 0 : pass][index];
    if (forms.stored == none && forms.unrounded == none && forms.computed == none) {
      forms = emit(index, pass);
      if (!is_half(instruction.dtype)) {
        forms.stored = forms.computed = std::max({forms.stored, forms.unrounded, forms.computed});
      }
    }
    return forms;
  }

  Forms emit(int index, int pass) {
    const Instruction& instruction = code_[index];
    const int section = constants_[index]                 ? constant_section
                        : instruction.level == Level::Row ? row_section(depths_[index])
                                                          : pass_section(pass);
    if (instruction.opcode == Opcode::Map) return emit_map(instruction, pass, section);
    if (instruction.opcode == Opcode::Reduce) {
      return emit_reduce(instruction, passes_ > 0 ? depths_[index] - 1 : 0);
    }
    const Action action = instruction.opcode == Opcode::Load    ? Action::Load
                          : instruction.opcode == Opcode::Index ? Action::Index
                                                                : Action::Scalar;
    return {.stored = add({.action = action, .level = instruction.level, .slot = instruction.slot},
                          instruction.dtype, {}, section)};
  }

  Forms emit_map(const Instruction& instruction, int pass, int section) {
    const MapOp op = instruction.map_op;
    const int arity = row_of(op).arity;
    const Dtype operand = code_[instruction.args[arity - 1]].dtype;
    const Dtype result = computed_as(instruction.dtype);
    if (op == MapOp::Cast && computed_as(operand) == result) return emit_copy(instruction, pass);

    std::vector<int> args(instruction.args.begin(), instruction.args.begin() + arity);
    const MapLoop loop = map_loop(op, computed_as(operand), result);
    for (int& arg : args) arg = computed(arg, pass);
    for (int& arg : args) arg = at_level(arg, instruction.level, pass);
    const int node = add({.level = instruction.level, .loop = loop}, result, args, section);
    nodes_[node].step.meaning = {op, computed_as(operand), result};
    nodes_[node].is_half_arithmetic =
        instruction.dtype == Dtype::BFloat16 && op >= MapOp::Add && op <= MapOp::Divide;
    return is_exact(op) ? Forms{.computed = node} : Forms{.unrounded = node};
  }

  /// A cast that needs no step of its own. Its users spread it, if it is of a Row value.
  Forms emit_copy(const Instruction& cast, int pass) {
    const int source = cast.args[0];
    if (code_[source].dtype == cast.dtype) return forms_of(source, pass);
    return {.unrounded = computed(source, pass)};
  }

  Forms emit_reduce(const Instruction& instruction, int pass) {
    const ReduceOp op = instruction.reduce_op;
    const Dtype dtype = computed_as(instruction.dtype);
    const Instruction& term = code_[instruction.args[0]];
    const bool squares = op == ReduceOp::Sum && term.dtype == Dtype::Float32 &&
                         term.opcode == Opcode::Map && term.map_op == MapOp::Multiply &&
                         term.args[0] == term.args[1];
    const int arg =
        at_level(computed((squares ? term : instruction).args[0], pass), Level::Element, pass);
    const ReduceLoops loops = reduce_loops(op, dtype);
    Step step{.action = Action::Reduce,
              .level = Level::Row,
              .loop = map_loop(combining_op(op), dtype, dtype),
              .reduce = squares ? loops.squares : loops.rows};
    if (squares) {
      step.square = map_loop(MapOp::Multiply, dtype, dtype);
    } else if (nodes_[arg].step.action == Action::Load) {
      step.reduce_columns = loops.columns;
    }
    return {.unrounded = add(step, dtype, {arg}, pass_section(pass))};
  }

  [[nodiscard]] bool has_element_register(int node) const {
    return !is_constant(node) && nodes_[node].step.level == Level::Element &&
           nodes_[node].step.action != Action::Store;
  }

  Schedule allocate() {
    Schedule schedule;
    for (Node& node : nodes_) {
      if (node.section == constant_section) node.step.result = schedule.constant_registers++;
    }
    for (Node& node : nodes_) {
      if (node.section == constant_section || node.step.level != Level::Row) continue;
      node.step.result = schedule.constant_registers + schedule.row_registers;
      schedule.row_registers +=
          node.step.action == Action::Reduce && passes_ > 0 ? reduce_registers : 1;
    }
    schedule.sections.resize(2 * passes_ + 1);
    for (int section = constant_section; section <= 2 * passes_; ++section) {
      Section& own = section < 0 ? schedule.constants : schedule.sections[section];
      const std::vector<int> order = order_section(section);
      mark_strips(order);
      share_out_prefetching(order);
      give_registers(order, schedule);
      for (const int index : order) own.push_back(nodes_[index].step);
    }
    return schedule;
  }

  /// Between two Reduces, all that a strip takes in comes before it.
  std::vector<int> order_section(int section) {
    std::vector<std::pair<int, int>> keys;
    int reduces = 0;
    for (int index = 0; index < std::ssize(nodes_); ++index) {
      const Step& step = nodes_[index].step;
      if (nodes_[index].section != section) continue;
      const bool is_last = step.action == Action::Reduce || step.action == Action::Store;
      keys.emplace_back(3 * reduces + (is_last ? 2 : step.is_in_strip ? 1 : 0), index);
      reduces += step.action == Action::Reduce ? 1 : 0;
    }
    std::sort(keys.begin(), keys.end());
    std::vector<int> order;
    for (const auto& [key, index] : keys) {
      Node& node = nodes_[index];
      node.place = node.last_use = static_cast<int>(order.size());
      for (int i = 0; i < node.step.arity; ++i) nodes_[node.args[i]].last_use = node.place;
      order.push_back(index);
    }
    return order;
  }

  void mark_strips(const std::vector<int>& order) {
    int strip_start = 0;
    for (const int index : order) {
      Node& node = nodes_[index];
      Step& step = node.step;
      if (!step.is_in_strip) strip_start = node.place + 1;
      step.ends_with_strip = step.is_in_strip;
      for (int i = 0; i < step.arity; ++i) {
        Node& arg = nodes_[node.args[i]];
        if (arg.place < strip_start &&
            (step.action != Action::Store || step.slot != arg.step.destination))
          arg.step.ends_with_strip = false;
      }
      step.lifetime = static_cast<std::int16_t>(node.last_use - node.place);
      if (step.destination != none) step.unread = unread_after(node);
    }
  }

  /// Each strip prefetches in proportion to the time that it takes.
  void share_out_prefetching(const std::vector<int>& order) {
    int total = 0;
    for (const int index : order) total += cost_in_strip(nodes_[index].step);
    int done = 0;
    Step* first = nullptr;
    for (const int index : order) {
      Step& step = nodes_[index].step;
      if (!step.is_in_strip) {
        first = nullptr;
        continue;
      }
      if (first == nullptr) (first = &step)->prefetch_from = 16 * done / total;
      done += cost_in_strip(step);
      first->prefetch_to = 16 * done / total;
    }
  }

  /// A local register is reused as soon as its value is dead, and an Element one after its strip.
  void give_registers(const std::vector<int>& order, Schedule& schedule) {
    const int first_element = schedule.constant_registers + schedule.row_registers;
    std::vector<int> elements;  // The node that has each register, or had it last.
    std::vector<int> locals;
    int strip_start = 0;
    const auto take = [](std::vector<int>& holders, int index, const auto& is_free) {
      const auto found = std::find_if(holders.begin(), holders.end(), is_free);
      const auto number = static_cast<int>(found - holders.begin());
      (found == holders.end() ? holders.emplace_back() : *found) = index;
      return number;
    };
    for (const int index : order) {
      Node& node = nodes_[index];
      Step& step = node.step;
      if (!step.is_in_strip) strip_start = node.place + 1;
      for (int i = 0; i < step.arity; ++i) step.args[i] = nodes_[node.args[i]].step.result;
      if (step.is_local()) {
        // A loop of one step or several can overwrite an input only if their elements line up.
        step.result = max_registers - 1 - take(locals, index, [&](int holder) {
                        const Node& old = nodes_[holder];
                        return old.last_use <= node.place && old.step.size == step.size;
                      });
      } else if (has_element_register(index)) {
        step.result = first_element + take(elements, index, [&](int holder) {
                        return nodes_[holder].last_use < std::min(strip_start, node.place);
                      });
      }
    }
    schedule.element_registers = std::max<int>(schedule.element_registers, elements.size() + 1);
    schedule.local_registers = std::max<int>(schedule.local_registers, locals.size());
  }

  [[nodiscard]] std::uint32_t unread_after(const Node& writer) const {
    std::uint32_t operands = 0;
    for (const Node& node : nodes_) {
      if (node.step.action == Action::Load && node.section == writer.section &&
          node.last_use > writer.place) {
        operands |= 1U << node.step.slot;
      }
    }
    return operands;
  }

  const std::vector<Instruction>& code_;
  std::vector<int> depths_;
  std::vector<bool> constants_;  ///< Whether an instruction depends on scalars alone.
  int passes_;                   ///< 0 for whole rows.
  std::vector<std::vector<Forms>> forms_;
  std::vector<Node> nodes_;
};

/// Long enough to repay the calls of its loops, while the local values fit the first cache.
std::int64_t choose_piece(const Schedule& schedule, std::size_t widest_bytes) {
  const std::size_t fitting =
      32 * kibibyte / (std::max(schedule.local_registers, 1) * widest_bytes);
  return std::clamp<std::int64_t>(std::bit_floor(fitting), vectors_in_turn * granule, 512);
}

void assemble_strips(Schedule& schedule, std::vector<std::unique_ptr<AssembledStrip>>& strips) {
  const auto suits = [](const Step& step) { return step.is_in_strip && is_traceable(step); };
  for (Section& section : schedule.sections) {
    for (auto last = section.begin(); last != section.end();) {
      const auto first = std::find_if(last, section.end(), suits);
      last = std::find_if_not(first, section.end(), suits);
      if (first == last) continue;
      // A section ends with a Reduce or a Store.
      const bool is_whole =
          !last->is_in_strip && (first == section.begin() || !first[-1].is_in_strip);
      if (is_whole || last - first > 1)
        first->assembled = strips.emplace_back(AssembledStrip::of({first, last})).get();
      first->assembles_strip = is_whole && first->assembled != nullptr;
    }
  }
}

}  // namespace

CompiledProgram::~CompiledProgram() = default;

CompiledProgram::CompiledProgram(const Program& program)
    : whole(Scheduler(program, 0).run()),
      operands(program.operand_count),
      scalar_count(program.scalar_count) {
  const std::vector<int> depths = program.depths();
  for (std::size_t i = 0; i < program.code.size(); ++i) {
    const Instruction& instruction = program.code[i];
    const Opcode opcode = instruction.opcode;
    const bool per_element = instruction.level == Level::Element && opcode != Opcode::Scalar;
    passes = std::max(passes, depths[i] + (per_element ? 1 : 0));
    widest_bytes = std::max(widest_bytes, size_of(computed_as(instruction.dtype)));
    if (opcode == Opcode::Load || opcode == Opcode::Index || opcode == Opcode::Store) {
      operands[instruction.slot] = {opcode, instruction.level,
                                    static_cast<std::uint8_t>(size_of(instruction.dtype))};
    }
    if (opcode == Opcode::Store) outputs |= 1U << instruction.slot;
    if (opcode == Opcode::Reduce) ++reduce_count;
    if (opcode == Opcode::Reduce || (opcode == Opcode::Map && per_element)) ++ops_per_element;
    if (opcode == Opcode::Reduce || per_element) {
      cost_per_element += opcode == Opcode::Map ? cost_of(instruction.map_op) : 1;
    }
  }
  cost_per_element = std::max<std::int64_t>(cost_per_element, 1);
  const Section& first = whole.sections[0];
  only_copies = program.code.size() == 2 && first.size() == 2 && first[0].action == Action::Load;
  whole.piece = choose_piece(whole, widest_bytes);
  assemble_strips(whole, assembled_strips);
  if (!program.has_rows()) return;
  multipass = Scheduler(program, passes).run();
  multipass.piece = choose_piece(multipass, widest_bytes);
  assemble_strips(multipass, assembled_strips);
  const Section& pass = multipass.sections[1];
  only_reduces_loads = passes == 1 && std::all_of(pass.begin(), pass.end(), [](const Step& step) {
                         return step.action == Action::Load || step.reduce_columns != nullptr;
                       });
}

}  // namespace ferrule::detail::cpu
