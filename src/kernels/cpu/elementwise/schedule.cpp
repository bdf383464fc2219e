#include "kernels/cpu/elementwise/schedule.h"

#include <algorithm>
#include <map>
#include <tuple>
#include <utility>

#include "base/sizes.h"
#include "kernels/cpu/elementwise/assembly/assembled_strip.h"

namespace ferrule::detail::cpu {
namespace {

/// Whether the result is a 16-bit float already when the operands are.
bool is_exact(MapOp op) {
  using enum MapOp;
  constexpr std::array ops{Abs, Negative, Sign, Floor, Ceil, Round, Maximum, Minimum, Select};
  return std::find(ops.begin(), ops.end(), op) != ops.end();
}

/// Whether a cast between them changes none.
bool have_same_bits(Dtype a, Dtype b) {
  return a == b || (is_integer(a) && is_integer(b) && size_of(a) == size_of(b));
}

bool is_map(const Instruction& instruction, MapOp op) {
  return instruction.opcode == Opcode::Map && instruction.map_op == op;
}

int cost_in_strip(const Step& step) {
  return step.is_in_strip ? static_cast<int>(cost_of(step.meaning.op)) : 0;
}

enum StripKind : std::uint8_t { of_words, of_doubles, interpreted };
constexpr int strip_kinds = 3;

/// Turns instructions into steps, depth first from the stores, and then gives them registers.
/// Until then a step's `args` are indices of nodes. A *sweep* is the element phase of a pass or its
/// centred phase, so each pass has two.
class Scheduler {
 public:
  Scheduler(const Program& program, int passes)
      : code_(program.code),
        depths_(program.depths()),
        passes_(passes),
        forms_(std::max(2 * passes_, 1), std::vector<Forms>(code_.size())) {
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
    const int sweep = last_sweep();
    for (const Instruction& store : code_) {
      if (store.opcode != Opcode::Store) continue;
      stores.emplace_back(&store, at_level(stored(store.args[0], sweep), store.level, sweep));
    }
    for (const Instruction& scatter : code_) {
      if (scatter.opcode != Opcode::Scatter) continue;
      emit_indexed(Action::Scatter, scatter, {stored(scatter.args[0], sweep)}, sweep, 0);
    }
    // Stores come last, as an output may share its memory with an input.
    for (const auto& [store, value] : stores) {
      const bool rows = store->level == Level::Row;
      add({.action = Action::Store, .level = store->level, .slot = store->slot}, store->dtype,
          {value}, rows ? row_section(passes_) : sweep_section(sweep));
      if (!rows) nodes_[value].step.destination = store->slot;
    }
    return allocate();
  }

 private:
  static constexpr int none = -1;
  static constexpr int constant_section = -1;

  struct Node {
    Step step;
    std::array<int, 4> args{none, none, none, none};
    int section = 0;
    /// Both count the section's steps in the order that they run.
    int place = 0;
    int last_use = 0;
    int strip = 0;                    ///< Of its section. The kinds take turns.
    int spread = none;                ///< Of a Row value, the latest.
    std::uint32_t read_in_place = 0;  ///< A bit for each operand that is one of its indices.
    bool is_half_arithmetic = false;  ///< In bfloat16.
  };
  /// The nodes that hold one instruction's value. The forms differ only for 16-bit floats.
  struct Forms {
    int stored = none;
    int unrounded = none;
    int computed = none;
  };

  [[nodiscard]] int section_of(int pass, Phase phase) const {
    return passes_ > 0 ? phase_count * pass + phase : 0;
  }
  [[nodiscard]] int row_section(int depth) const { return section_of(depth, row_phase); }
  [[nodiscard]] int sweep_section(int sweep) const {
    return section_of(sweep / 2, sweep % 2 == 0 ? element_phase : centred_phase);
  }
  /// The first in which an instruction's value can be had.
  [[nodiscard]] int sweep_of(int index) const { return passes_ > 0 ? 2 * depths_[index] : 0; }
  [[nodiscard]] int last_sweep() const {
    if (passes_ == 0) return 0;
    const int first = 2 * (passes_ - 1);
    const auto is_there = [&](const Instruction& sum) {
      return is_online(sum.opcode) && sweep_of(sum.args[0]) == first;
    };
    return std::any_of(code_.begin(), code_.end(), is_there) ? first + 1 : first;
  }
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
    const bool after_pass = from.step.action == Action::Reduce;
    cast.has_short_nans = from.is_half_arithmetic && cast.precision == Dtype::BFloat16;
    Step step{.level = from.step.level, .meaning = cast};
    step.loop = cast.operand == cast.result ? rounding_loop(cast.precision)
                                            : map_loop(MapOp::Cast, cast.operand, cast.result);
    return add(step, cast.result, {arg},
               after_pass ? round_up(from.section, phase_count) : from.section);
  }

  int at_level(int node, Level level, int sweep) {
    if (is_constant(node) || nodes_[node].step.level == level) return node;
    const int latest = nodes_[node].spread;
    if (latest != none && nodes_[latest].section == sweep_section(sweep)) return latest;
    const int spread = add({.action = Action::Spread}, Dtype::Bool, {node}, sweep_section(sweep));
    nodes_[spread].step.size = nodes_[node].step.size;
    return nodes_[node].spread = spread;
  }

  int stored(int index, int sweep) {
    Forms& forms = forms_of(index, sweep);
    const Dtype dtype = code_[index].dtype;
    if (forms.stored == none) {
      forms.stored = add_conversion({.result = dtype, .precision = dtype},
                                    forms.unrounded != none ? forms.unrounded : forms.computed);
    }
    return forms.stored;
  }

  int computed(int index, int sweep) {
    Forms& forms = forms_of(index, sweep);
    const Dtype dtype = code_[index].dtype;
    if (forms.computed == none) {
      forms.computed = forms.unrounded != none
                           ? add_conversion({.precision = dtype}, forms.unrounded)
                           : add_conversion({.operand = dtype}, forms.stored);
    }
    return forms.computed;
  }

  /// Row values and constants are made once; other values once in each sweep that needs them.
  Forms& forms_of(int index, int sweep) {
    const Instruction& instruction = code_[index];
    const bool once = instruction.level == Level::Row || constants_[index];
    Forms& forms = forms_[once ? 0 : sweep][index];
    if (forms.stored == none && forms.unrounded == none && forms.computed == none) {
      forms = emit(index, sweep);
      if (!is_half(instruction.dtype)) {
        forms.stored = forms.computed = std::max({forms.stored, forms.unrounded, forms.computed});
      }
    }
    return forms;
  }

  Forms emit(int index, int sweep) {
    const Instruction& instruction = code_[index];
    const int section = constants_[index]                 ? constant_section
                        : instruction.level == Level::Row ? row_section(depths_[index])
                                                          : sweep_section(sweep);
    if (instruction.opcode == Opcode::Map) return emit_map(instruction, sweep, section);
    if (instruction.opcode == Opcode::Reduce) return {.unrounded = emit_reduce(instruction)};
    if (instruction.opcode == Opcode::ArgReduce) return {.stored = emit_arg_reduce(instruction)};
    if (is_online(instruction.opcode)) return {.stored = emit_online(instruction, section)};
    if (instruction.opcode == Opcode::Gather)
      return {.stored = emit_indexed(Action::Gather, instruction, {}, sweep, section)};
    const Action action = instruction.opcode == Opcode::Load    ? Action::Load
                          : instruction.opcode == Opcode::Index ? Action::Index
                                                                : Action::Scalar;
    return {.stored = add({.action = action, .level = instruction.level, .slot = instruction.slot},
                          instruction.dtype, {}, section)};
  }

  Forms emit_map(const Instruction& instruction, int sweep, int section) {
    const MapOp op = instruction.map_op;
    const int arity = row_of(op).arity;
    const Dtype operand = code_[instruction.args[arity - 1]].dtype;
    const Dtype result = computed_as(instruction.dtype);
    if (op == MapOp::Cast && have_same_bits(computed_as(operand), result))
      return emit_copy(instruction, sweep);

    std::vector<int> args(instruction.args.begin(), instruction.args.begin() + arity);
    for (int& arg : args) arg = computed(arg, sweep);
    for (int& arg : args) arg = at_level(arg, instruction.level, sweep);
    const int node = add_map({op, computed_as(operand), result}, instruction.level, args, section);
    nodes_[node].is_half_arithmetic =
        instruction.dtype == Dtype::BFloat16 && op >= MapOp::Add && op <= MapOp::Divide;
    return is_exact(op) ? Forms{.computed = node} : Forms{.unrounded = node};
  }

  int add_map(Meaning meaning, Level level, const std::vector<int>& args, int section) {
    const MapLoop loop = map_loop(meaning.op, meaning.operand, meaning.result);
    return add({.level = level, .loop = loop, .meaning = meaning}, meaning.result, args, section);
  }

  /// A cast that needs no step of its own. Its users spread it, if it is of a Row value.
  Forms emit_copy(const Instruction& cast, int sweep) {
    const int source = cast.args[0];
    if (code_[source].dtype == cast.dtype) return forms_of(source, sweep);
    return {.unrounded = computed(source, sweep)};
  }

  /// `args` has what comes before the indices.
  int emit_indexed(Action action, const Instruction& instruction, std::vector<int> args, int sweep,
                   int section) {
    std::uint32_t read_in_place = 0;
    for (std::size_t i = args.size(); i < instruction.args.size(); ++i) {
      const int index = instruction.args[i];
      if (index == none) continue;
      if (code_[index].opcode == Opcode::Load) {
        read_in_place |= 1U << code_[index].slot;
      } else {
        args.push_back(computed(index, sweep));
      }
    }
    const int node = add({.action = action, .level = instruction.level, .slot = instruction.slot},
                         instruction.dtype, args, section);
    nodes_[node].read_in_place = read_in_place;
    return node;
  }

  int elements_of(int index, int sweep) {
    return at_level(computed(index, sweep), Level::Element, sweep);
  }

  int add_reduce(ReduceOp op, Dtype dtype, int arg, int sweep, bool sums_squares = false) {
    const ReduceLoops loops = reduce_loops(op, dtype);
    if (sums_squares && nodes_[arg].step.size != sizeof(float)) {
      const Meaning product{MapOp::Multiply, dtype, dtype};
      arg = add_map(product, Level::Element, {arg, arg}, sweep_section(sweep));
      sums_squares = false;
    }
    int& node = reduces_.try_emplace({op, arg, sweep, sums_squares}, none).first->second;
    if (node != none) return node;
    return node = add({.action = Action::Reduce,
                       .level = Level::Row,
                       .loop = map_loop(combining_op(op), dtype, dtype),
                       .reduce = sums_squares ? loops_of_squares(dtype) : loops,
                       .reduce_totals = loops.rows,

                       .meaning = {combining_op(op), dtype, dtype}},
                      dtype, {arg}, sweep_section(sweep));
  }

  int emit_reduce(const Instruction& instruction) {
    const ReduceOp op = instruction.reduce_op;
    const int sweep = sweep_of(instruction.args[0]);
    const Instruction& term = code_[instruction.args[0]];
    const bool squares = op == ReduceOp::Sum && is_map(term, MapOp::Multiply) &&
                         term.args[0] == term.args[1] &&
                         (term.dtype == Dtype::Float32 || term.dtype == Dtype::Float64);
    int value = (squares ? term : instruction).args[0];
    // The loops of squares widen float32 by themselves.
    if (const Instruction& cast = code_[value];
        squares && is_map(cast, MapOp::Cast) && code_[cast.args[0]].dtype == Dtype::Float32)
      value = cast.args[0];
    const int arg = elements_of(value, sweep);
    return add_reduce(op, computed_as(instruction.dtype), arg, sweep, squares);
  }

  int emit_arg_reduce(const Instruction& instruction) {
    const int sweep = sweep_of(instruction.args[0]);
    const Dtype dtype = computed_as(code_[instruction.args[0]].dtype);
    const int arg = elements_of(instruction.args[0], sweep);
    const bool is_max = instruction.arg_reduce_op == ArgReduceOp::ArgMax;
    const int extreme = add_reduce(is_max ? ReduceOp::Max : ReduceOp::Min, dtype, arg, sweep);
    return add({.action = Action::Locate, .level = Level::Row, .locate = locate_loops(dtype)},
               instruction.dtype, {arg, extreme}, sweep_section(sweep));
  }

  /// The sum of an online instruction's terms about a centre, and then the differences from it.
  std::pair<int, int> add_sum_about(int centre, const Instruction& sum, int sweep) {
    const Dtype dtype = sum.dtype;
    const int section = sweep_section(sweep);
    const int x = elements_of(sum.args[0], sweep);
    const int differences = add_map({MapOp::Subtract, dtype, dtype}, Level::Element,
                                    {x, at_level(centre, Level::Element, sweep)}, section);
    const bool squares = sum.opcode == Opcode::SumOfSquares;
    const int terms =
        squares ? differences
                : add_map({MapOp::Exp, dtype, dtype}, Level::Element, {differences}, section);
    return {add_reduce(ReduceOp::Sum, dtype, terms, sweep, squares), differences};
  }

  /// See Note [Chunks].
  int emit_online(const Instruction& sum, int section) {
    const int given = computed(sum.args[1], 0);
    if (passes_ == 0) return add_sum_about(given, sum, 0).first;
    const Dtype dtype = sum.dtype;
    const bool squares = sum.opcode == Opcode::SumOfSquares;
    const auto add_step = [&](Action action, const std::vector<int>& args, int own_section) {
      const Meaning meaning{squares ? MapOp::Multiply : MapOp::Exp, dtype, dtype};
      return add({.action = action, .level = Level::Row, .meaning = meaning}, dtype, args,
                 own_section);
    };
    const int sweep = sweep_of(sum.args[0]);
    const int so_far = add_reduce(squares ? ReduceOp::Sum : ReduceOp::Max, dtype,
                                  elements_of(sum.args[0], sweep), sweep);
    const int centre = add_step(Action::Centre, {so_far}, section_of(sweep / 2, centre_phase));
    const auto [total, differences] = add_sum_about(centre, sum, sweep + 1);
    std::vector<int> sums{centre, total};
    if (squares) sums.push_back(add_reduce(ReduceOp::Sum, dtype, differences, sweep + 1));
    const int moments = add_step(Action::Absorb, sums, section_of(sweep / 2, absorb_phase));
    return add_step(Action::Settle, {moments, given}, section);
  }

  [[nodiscard]] bool has_element_register(int node) const {
    const Step& step = nodes_[node].step;
    return !is_constant(node) && step.level == Level::Element && step.action != Action::Store &&
           step.action != Action::Scatter;
  }

  void give_row_registers(Node& node, Schedule& schedule) const {
    Step& step = node.step;
    const bool is_reduce = step.action == Action::Reduce;
    const int count = is_reduce && passes_ > 0        ? reduce_registers
                      : step.action == Action::Locate ? locate_registers
                      : step.action == Action::Absorb ? absorb_registers
                                                      : 1;
    step.result = schedule.constant_registers + schedule.row_registers;
    schedule.row_registers += count;
    step.partial = schedule.partial_registers;
    if (count > 1 && node.section != centred_phase)
      schedule.partial_registers += is_reduce ? 1 : count;
  }

  Schedule allocate() {
    Schedule schedule;
    for (Node& node : nodes_) {
      if (node.section == constant_section) node.step.result = schedule.constant_registers++;
    }
    for (Node& node : nodes_) {
      if (node.section != constant_section && node.step.level == Level::Row)
        give_row_registers(node, schedule);
    }
    schedule.sections.resize(phase_count * passes_ + 1);
    for (int section = constant_section; section <= phase_count * passes_; ++section) {
      Section& own = section < 0 ? schedule.constants : schedule.sections[section];
      const std::vector<int> order = order_section(section);
      mark_strips(order);
      share_out_prefetching(order);
      give_registers(order, schedule);
      for (const int index : order) own.push_back(nodes_[index].step);
    }
    return schedule;
  }

  /// Whether the step needs a strip before it to have run over the whole tile.
  [[nodiscard]] bool ends_strip(const Node& node) const {
    const Action action = node.step.action;
    const auto is_in_strip = [&](int arg) { return arg != none && nodes_[arg].step.is_in_strip; };
    return action == Action::Reduce || action == Action::Locate || action == Action::Scatter ||
           (action == Action::Gather && std::ranges::any_of(node.args, is_in_strip));
  }

  /// Bools fill the vectors of their own loops, so logic is assembled only where its operands are.
  [[nodiscard]] StripKind kind_of(const Node& node) const {
    const Meaning& meaning = node.step.meaning;
    if (!can_assemble(node.step)) return interpreted;
    if (meaning.operand == Dtype::Float64) return of_doubles;
    if (meaning.operand != Dtype::Bool || meaning.result != Dtype::Bool) return of_words;
    const auto is_assembled = [&](int arg) {
      return arg != none && nodes_[arg].step.suits_assembler;
    };
    const auto* const arg = std::ranges::find_if(node.args, is_assembled);
    return arg == node.args.end() ? interpreted
                                  : static_cast<StripKind>(nodes_[*arg].strip % strip_kinds);
  }

  /// The first from `earliest` on that can take the step.
  void choose_strip(Node& node, int earliest) {
    const StripKind kind = kind_of(node);
    node.step.suits_assembler = kind != interpreted;
    node.strip = earliest;
    for (int i = 0; i < node.step.arity; ++i)
      node.strip = std::max(node.strip, nodes_[node.args[i]].strip);
    while (node.strip % strip_kinds != kind) ++node.strip;
  }

  /// All that strips take in comes before them.
  std::vector<int> order_section(int section) {
    std::vector<std::tuple<int, int, int>> keys;
    int stage = 0;
    int first_strip = 0;
    int last_strip = 0;
    for (int index = 0; index < std::ssize(nodes_); ++index) {
      Node& node = nodes_[index];
      if (node.section != section) continue;
      if (node.step.is_in_strip) choose_strip(node, first_strip);
      last_strip = std::max(last_strip, node.strip);
      const bool is_last = ends_strip(node) || node.step.action == Action::Store;
      keys.emplace_back(3 * stage + (is_last                 ? 2
                                     : node.step.is_in_strip ? 1
                                                             : 0),
                        node.strip, index);
      if (!ends_strip(node)) continue;
      ++stage;
      first_strip = round_up(last_strip + 1, strip_kinds);
    }
    std::sort(keys.begin(), keys.end());
    std::vector<int> order;
    for (const auto& [key, strip, index] : keys) {
      Node& node = nodes_[index];
      node.place = node.last_use = static_cast<int>(order.size());
      for (int i = 0; i < node.step.arity; ++i) nodes_[node.args[i]].last_use = node.place;
      node.step.closes_strip = node.step.is_in_strip;
      if (node.step.is_in_strip && !order.empty() && nodes_[order.back()].strip == strip)
        nodes_[order.back()].step.closes_strip = false;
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
      if (step.destination != none) step.unread = unread_after(node);
      if (step.closes_strip) strip_start = node.place + 1;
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
      if (!step.is_in_strip) continue;
      if (first == nullptr) (first = &step)->prefetch_from = 16 * done / total;
      done += cost_in_strip(step);
      first->prefetch_to = 16 * done / total;
      if (step.closes_strip) first = nullptr;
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
      if (step.closes_strip) strip_start = node.place + 1;
    }
    schedule.element_registers = std::max<int>(schedule.element_registers, elements.size() + 1);
    schedule.local_registers = std::max<int>(schedule.local_registers, locals.size());
  }

  [[nodiscard]] std::uint32_t unread_after(const Node& writer) const {
    std::uint32_t operands = 0;
    for (const Node& node : nodes_) {
      if (node.section != writer.section) continue;
      if (node.step.action == Action::Load && node.last_use > writer.place)
        operands |= 1U << node.step.slot;
      if (node.place > writer.place) operands |= node.read_in_place;
    }
    return operands;
  }

  const std::vector<Instruction>& code_;
  std::vector<int> depths_;
  std::vector<bool> constants_;  ///< Whether an instruction depends on scalars alone.
  int passes_;                   ///< 0 for whole rows.
  std::vector<std::vector<Forms>> forms_;
  std::vector<Node> nodes_;
  /// By their op, argument and sweep, and whether they sum squares.
  std::map<std::tuple<ReduceOp, int, int, bool>, int> reduces_;
};

}  // namespace

Schedule schedule_of(const Program& program, int passes) {
  return Scheduler(program, passes).run();
}

}  // namespace ferrule::detail::cpu
