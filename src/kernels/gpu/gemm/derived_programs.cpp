#include "kernels/gpu/gemm/derived_programs.h"

#include <algorithm>
#include <limits>
#include <tuple>

#include "ferrule/scalar.h"

namespace ferrule::detail {
namespace {

using Source = DerivedProgram::Operand::Source;
using Id = InstructionId;

ReduceOp best_of(const Instruction& arg_reduce) {
  return arg_reduce.arg_reduce_op == ArgReduceOp::ArgMax ? ReduceOp::Max : ReduceOp::Min;
}

/// Copies from a given program what its Stores need, with some values replaced.
class Builder {
 public:
  /// What it copies or makes of Element values has level `elements`.
  explicit Builder(const Program* given, Level elements = Level::Element)
      : given_(given),
        elements_(elements),
        copies_(given != nullptr ? given->code.size() : 0, -1) {}

  [[nodiscard]] Dtype dtype(Id id) const { return made_.program.code[id].dtype; }
  void replace(int given, Id made) { copies_[given] = made; }

  Id operand(Opcode opcode, Dtype dtype, Level level, DerivedProgram::Operand source,
             Id value = -1) {
    made_.operands.push_back(source);
    return emit({.opcode = opcode,
                 .dtype = dtype,
                 .level = level,
                 .slot = static_cast<std::int16_t>(made_.program.operand_count++),
                 .args = {value}});
  }
  void store(Id value, Level level, DerivedProgram::Operand source) {
    stores_.emplace_back(value, level, source);
  }

  Id constant(Scalar value) { return scalar(value.dtype(), {-1, value.bits()}); }

  /// It has the level of its most varying argument.
  Id map(MapOp op, Dtype result, Arguments args) {
    const auto is_element = [&](Id arg) {
      return arg >= 0 && made_.program.code[arg].opcode != Opcode::Scalar &&
             made_.program.code[arg].level == Level::Element;
    };
    const Level level = std::ranges::any_of(args, is_element) ? Level::Element : Level::Row;
    return emit(
        {.opcode = Opcode::Map, .dtype = result, .level = level, .map_op = op, .args = args});
  }
  Id map(MapOp op, Id a, Id b = -1) { return map(op, dtype(a), {a, b}); }
  Id cast(Id value, Dtype to) { return dtype(value) == to ? value : map(MapOp::Cast, to, {value}); }

  Id reduce(ReduceOp op, Id value) {
    const std::vector<Instruction>& code = made_.program.code;
    const auto known = std::ranges::find_if(code, [&](const Instruction& each) {
      return each.opcode == Opcode::Reduce && each.reduce_op == op && each.args[0] == value;
    });
    if (known != code.end()) return static_cast<Id>(known - code.begin());
    return emit({.opcode = Opcode::Reduce,
                 .dtype = dtype(value),
                 .level = Level::Row,
                 .reduce_op = op,
                 .args = {value}});
  }

  /// The least of the indices whose value is the best, where NaN is the best of all.
  Id first_best(Id values, Id best, Id indices) {
    const Id wins = map(MapOp::BitwiseOr, map(MapOp::Equal, Dtype::Bool, {values, best}),
                        map(MapOp::NotEqual, Dtype::Bool, {values, values}));
    const Id none = constant(std::numeric_limits<std::uint32_t>::max());
    return reduce(ReduceOp::Min, map(MapOp::Select, Dtype::UInt32, {wins, indices, none}));
  }
  Id columns() {
    return cast(operand(Opcode::Index, Dtype::Int32, Level::Element, {Source::Column}),
                Dtype::UInt32);
  }
  Id exponentials(Id values, Id shift) {
    return map(MapOp::Exp, map(MapOp::Subtract, values, shift));
  }

  /// The recursion is no deeper than the program is long.
  Id copy(Id id) {
    if (id >= 0 && copies_[id] < 0) copies_[id] = make_copy(given_->code[id]);
    return id < 0 ? id : copies_[id];
  }

  /// Of the given Stores, those of that level.
  void copy_stores(Level level) {
    for (const Instruction& instruction : given_->code) {
      if (instruction.opcode == Opcode::Store && instruction.level == level)
        store(copy(instruction.args[0]), level_of(instruction), {Source::Given, instruction.slot});
    }
  }

  /// Stores come last, as they do in the planner's programs.
  DerivedProgram finish() && {
    for (const auto& [value, level, source] : stores_)
      operand(Opcode::Store, dtype(value), level, source, value);
    return std::move(made_);
  }

 private:
  Id emit(const Instruction& instruction) {
    made_.program.code.push_back(instruction);
    return static_cast<Id>(made_.program.code.size() - 1);
  }

  Id scalar(Dtype dtype, DerivedProgram::Scalar source) {
    made_.scalars.push_back(source);
    return emit({.opcode = Opcode::Scalar,
                 .dtype = dtype,
                 .slot = static_cast<std::int16_t>(made_.program.scalar_count++)});
  }

  [[nodiscard]] Level level_of(const Instruction& given) const {
    return given.level == Level::Row ? Level::Row : elements_;
  }

  Id make_copy(Instruction given) {
    for (Id& arg : given.args) arg = copy(arg);
    const Id x = given.args[0];
    switch (given.opcode) {
      case Opcode::Scalar: return scalar(given.dtype, {given.slot});
      case Opcode::Map: given.level = level_of(given); return emit(given);
      case Opcode::Reduce: return reduce(given.reduce_op, x);
      case Opcode::ArgReduce: return first_best(x, reduce(best_of(given), x), columns());
      case Opcode::SumOfExponentials: return reduce(ReduceOp::Sum, exponentials(x, given.args[1]));
      case Opcode::SumOfSquares: {
        const Id difference = map(MapOp::Subtract, x, given.args[1]);
        return reduce(ReduceOp::Sum, map(MapOp::Multiply, difference, difference));
      }
      default:
        return operand(given.opcode, given.dtype, level_of(given), {Source::Given, given.slot});
    }
  }

  const Program* given_;
  Level elements_;
  std::vector<Id> copies_;  ///< For each given instruction, or -1.
  std::vector<std::tuple<Id, Level, DerivedProgram::Operand>> stores_;
  DerivedProgram made_;
};

/// Has the program see that value as the product.
void supply_product(Builder& builder, const GivenEpilogue& epilogue, Id product, Level level) {
  if (epilogue.stores_product) builder.store(product, level, {Source::Product});
  if (epilogue.given == nullptr) return;
  const std::vector<Instruction>& code = epilogue.given->code;
  const auto load = std::ranges::find_if(code, [&](const Instruction& instruction) {
    return is_operand(instruction.opcode) && instruction.slot == epilogue.slot;
  });
  builder.replace(static_cast<int>(load - code.begin()), product);
}

void take_product(Builder& builder, const GivenEpilogue& epilogue) {
  const Id product =
      builder.operand(Opcode::Load, epilogue.product, Level::Element, {Source::Matrix});
  supply_product(builder, epilogue, product, Level::Element);
}

class Splitter {
 public:
  explicit Splitter(GivenEpilogue epilogue)
      : program_(with_online_reductions(*epilogue.given)), tile_(&program_), finish_(&program_) {
    epilogue.given = &program_;
    take_product(tile_, epilogue);
  }

  PartialPrograms split() && {
    for (int id = 0; id < std::ssize(program_.code); ++id) {
      if (is_reduction(program_.code[id].opcode)) finish_.replace(id, combine(program_.code[id]));
    }
    tile_.copy_stores(Level::Element);
    finish_.copy_stores(Level::Row);
    return {std::move(tile_).finish(), std::move(finish_).finish(), std::move(partials_)};
  }

 private:
  /// From a Row value of the tile's program to an Element value of the other.
  Id pass(Id value) {
    const auto known = std::ranges::find(passed_, value, &std::pair<Id, Id>::first);
    if (known != passed_.end()) return known->second;
    const DerivedProgram::Operand source{Source::Partial, static_cast<int>(partials_.size())};
    partials_.push_back(tile_.dtype(value));
    tile_.store(value, Level::Row, source);
    const Id load = finish_.operand(Opcode::Load, partials_.back(), Level::Element, source);
    return passed_.emplace_back(value, load).second;
  }

  /// The value, but finite unless it is NaN. So a part that holds only -inf has a sum of 0.
  static Id clamped(Builder& builder, Id value) {
    const bool is_double = builder.dtype(value) == Dtype::Float64;
    const auto bound = [&](int sign) {
      return builder.constant(is_double ? Scalar(sign * std::numeric_limits<double>::max())
                                        : Scalar(sign * std::numeric_limits<float>::max()));
    };
    const Id below = builder.map(MapOp::Minimum, value, bound(1));
    return builder.map(MapOp::Maximum, below, bound(-1));
  }

  Id combine(const Instruction& reduction) {
    Id x = tile_.copy(reduction.args[0]);
    if (is_half(tile_.dtype(x))) x = tile_.cast(x, Dtype::Float32);
    if (reduction.opcode == Opcode::Reduce) {
      const Id parts = pass(tile_.reduce(reduction.reduce_op, x));
      return finish_.cast(finish_.reduce(reduction.reduce_op, parts), reduction.dtype);
    }
    if (reduction.opcode == Opcode::ArgReduce) {
      const ReduceOp op = best_of(reduction);
      const Id best = tile_.reduce(op, x);
      const Id values = pass(best);
      const Id indices = pass(tile_.first_best(x, best, tile_.columns()));
      return finish_.first_best(values, finish_.reduce(op, values), indices);
    }
    const Id largest = tile_.reduce(ReduceOp::Max, x);
    const Id sums =
        pass(tile_.reduce(ReduceOp::Sum, tile_.exponentials(x, clamped(tile_, largest))));
    const Id shifts = clamped(finish_, pass(largest));
    const Id scales = finish_.exponentials(shifts, finish_.copy(reduction.args[1]));
    return finish_.reduce(ReduceOp::Sum, finish_.map(MapOp::Multiply, sums, scales));
  }

  const Program program_;
  Builder tile_;
  Builder finish_;
  std::vector<Dtype> partials_;
  std::vector<std::pair<Id, Id>> passed_;
};

}  // namespace

DerivedProgram whole_program(const GivenEpilogue& epilogue) {
  Builder builder(epilogue.given);
  take_product(builder, epilogue);
  if (epilogue.given != nullptr) {
    builder.copy_stores(Level::Element);
    builder.copy_stores(Level::Row);
  }
  return std::move(builder).finish();
}

DerivedProgram prologue_program(const Program& given) {
  Builder builder(&given);
  const auto store = std::ranges::find(given.code, Opcode::Store, &Instruction::opcode);
  builder.store(builder.copy(store->args[0]), Level::Element, {Source::Matrix});
  return std::move(builder).finish();
}

bool has_partial_form(const Program& program, Reduced reduced) {
  const Program online = with_online_reductions(program);
  const std::vector<int> depths = online.depths();
  for (std::size_t id = 0; id < depths.size(); ++id) {
    const Instruction& instruction = online.code[id];
    const bool needs_rows =
        instruction.opcode == Opcode::ArgReduce || instruction.opcode == Opcode::SumOfExponentials;
    if (depths[id] > (instruction.level == Level::Row ? 1 : 0) ||
        instruction.opcode == Opcode::SumOfSquares || (needs_rows && reduced != Reduced::EachRow))
      return false;
  }
  return true;
}

PartialPrograms partial_programs(const GivenEpilogue& epilogue) {
  return Splitter(epilogue).split();
}

DerivedProgram after_split_depth(const GivenEpilogue& epilogue, Dtype sums) {
  Builder builder(epilogue.given, Level::Row);
  const Id parts = builder.operand(Opcode::Load, sums, Level::Element, {Source::Partial});
  const Id product = builder.cast(builder.reduce(ReduceOp::Sum, parts), epilogue.product);
  supply_product(builder, epilogue, product, Level::Row);
  if (epilogue.given != nullptr) builder.copy_stores(Level::Element);
  return std::move(builder).finish();
}

}  // namespace ferrule::detail
