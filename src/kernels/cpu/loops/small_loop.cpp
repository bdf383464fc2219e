// A loop over a few numbers, where a launch would take far longer than its work.
//
// Every value has a place in one block of memory. A turn is a list of calls of the vector loops,
// and of copies by tables that bring their operands into order.
#include <algorithm>
#include <cstring>

#include "base/cancellation.h"
#include "kernels/cpu/elementwise/loops.h"
#include "kernels/cpu/support.h"
#include "kernels/launches/loop.h"

namespace ferrule::detail {
namespace {

using namespace cpu;
using Value = LoopProgram::Value;
using View = LoopProgram::View;

// Measured on Zen 5.
constexpr std::int64_t most_elements = 512;
/// A launch takes as long as copying so many elements.
constexpr std::size_t copies_in_a_launch = 400;
constexpr std::int64_t turns_between_cancellation_points = 1024;

/// In the place of a buffer's number.
constexpr int block = -1;

/// The offset of each element of a view that is broadcast to `domain`.
std::vector<std::int64_t> offsets_of(const Shape& domain, const Strides& strides,
                                     std::int64_t first) {
  std::vector<std::int64_t> offsets{first};
  for (std::size_t axis = 0; axis < domain.size(); ++axis) {
    std::vector<std::int64_t> longer;
    for (const std::int64_t offset : offsets) {
      for (std::int64_t i = 0; i < domain[axis]; ++i) longer.push_back(offset + i * strides[axis]);
    }
    offsets = std::move(longer);
  }
  return offsets;
}

std::vector<std::int64_t> offsets_of(const View& view, const Shape& domain) {
  return offsets_of(domain, strides_over(view, domain.size()), view.offset);
}

/// A copy, a Map or a reduction. Offsets are in bytes.
struct Step {
  int from = block;
  int to = block;
  std::size_t item_bytes = 0;
  std::vector<std::pair<std::int64_t, std::int64_t>> moves = {};

  MapLoop map = nullptr;
  ReduceLoop reduce = nullptr;
  std::int64_t out = 0;
  std::array<std::int64_t, 3> sources = {};
  std::int64_t count = 0;
  std::int64_t columns = 0;

  /// `buffers[block]` is the block.
  void run(std::byte* const* buffers) const {
    std::byte* const own = buffers[block];
    if (map != nullptr) {
      const Source given[] = {{own + sources[0], 1}, {own + sources[1], 1}, {own + sources[2], 1}};
      return map(own + out, given, count);
    }
    if (reduce != nullptr) return reduce(own + out, own + sources[0], count, columns);
    visit_width(item_bytes, [&]<typename T>(std::type_identity<T>) {
      for (const auto& [source, target] : moves)
        std::memcpy(buffers[to] + target, buffers[from] + source, sizeof(T));
    });
  }
};

class SmallLoop {
 public:
  explicit SmallLoop(const LoopProgram& program) : is_while_(program.is_while) {
    for (const Value& value : program.values) add_value(program, value);
    std::vector<Step> handover;
    for (std::size_t i = 0; i < program.outputs.size(); ++i) {
      const View& output = program.outputs[i];
      const auto place = static_cast<int>(program.input_count() + i);
      const auto targets = offsets_of(output.shape, program.places[place].strides, 0);
      const Home& home = homes_[output.value];
      if (i >= program.state_count) {
        turn_.push_back(copy(home, offsets_of(output, output.shape), {place, 0}, targets));
        continue;
      }
      // A state that another becomes must be read before it is overwritten.
      const bool is_state = static_cast<std::size_t>(output.value) < program.state_count;
      const Home next = is_state ? gathered(home, offsets_of(output, output.shape)) : home;
      const auto dense = in_order(element_count(output.shape));
      handover.push_back(
          copy(next, is_state ? dense : offsets_of(output, output.shape), homes_[i], dense));
      after_.push_back(copy(homes_[i], dense, {place, 0}, targets));
    }
    turn_.insert(turn_.end(), handover.begin(), handover.end());
    for (std::size_t i = 0; i < program.places.size(); ++i) {
      const int value = i < program.input_count()
                            ? static_cast<int>(i)
                            : program.outputs[i - program.input_count()].value;
      turn_bytes_.push_back(program.places[i].turn_stride * homes_[value].item_bytes);
    }
  }

  [[nodiscard]] std::size_t copies_in_a_turn() const {
    std::size_t count = 0;
    for (const Step& step : turn_) count += step.moves.size() + step.count / 8;
    return count;
  }

  void run(const Launch& launch) const {
    // Loops read past the end of a value, by less than a granule.
    std::vector<std::byte> memory = first_block_;
    memory.resize(memory.size() + granule_bytes);
    SmallVector<std::byte*, 32> all{memory.data()};
    for (std::size_t i = 0; i < turn_bytes_.size(); ++i)
      all.push_back(launch.pointer<std::byte>(i));
    std::byte** const buffers = all.data() + 1;
    for (const Step& step : before_) step.run(buffers);
    const auto turns = launch.value<std::int64_t>(launch.args.size() - 1);
    for (std::int64_t turn = 0; turn < turns && (!is_while_ || memory[0] != std::byte{0}); ++turn) {
      if (turn % turns_between_cancellation_points == 0) cancellation_point();
      for (const Step& step : turn_) step.run(buffers);
      for (std::size_t i = 0; i < turn_bytes_.size(); ++i) buffers[i] += turn_bytes_[i];
    }
    for (const Step& step : after_) step.run(buffers);
  }

 private:
  using Offsets = std::vector<std::int64_t>;

  /// Where a value's first element is.
  struct Home {
    int buffer;
    std::int64_t start;
    std::int64_t item_bytes = 0;
    bool is_invariant = false;
  };

  static Offsets in_order(std::int64_t count) { return offsets_of({count}, {1}, 0); }

  Home reserve(std::int64_t count, std::int64_t item_bytes) {
    const auto start = std::ssize(first_block_);
    first_block_.resize(start + round_up(round_up(count, granule) * item_bytes, std::int64_t{64}));
    return {block, start, item_bytes};
  }

  static Step copy(const Home& from, const Offsets& sources, const Home& to,
                   const Offsets& targets) {
    const std::int64_t item = from.item_bytes;
    Step step{from.buffer, to.buffer, static_cast<std::size_t>(item)};
    for (std::size_t i = 0; i < sources.size(); ++i)
      step.moves.emplace_back(from.start + sources[i] * item, to.start + targets[i] * item);
    return step;
  }

  Home gathered(const Home& from, const Offsets& offsets) {
    const Home to = reserve(std::ssize(offsets), from.item_bytes);
    (from.is_invariant ? before_ : turn_)
        .push_back(copy(from, offsets, to, in_order(std::ssize(offsets))));
    return to;
  }

  /// Where those elements of a value lie side by side in the block.
  std::int64_t dense(int value, const Offsets& offsets) {
    const Home home = homes_[value];
    const auto is_apart = [](std::int64_t a, std::int64_t b) { return b != a + 1; };
    return home.buffer == block && std::ranges::adjacent_find(offsets, is_apart) == offsets.end()
               ? home.start + offsets[0] * home.item_bytes
               : gathered(home, offsets).start;
  }

  void add_value(const LoopProgram& program, const Value& value) {
    const auto id = static_cast<int>(homes_.size());
    const auto item = static_cast<std::int64_t>(size_of(value.dtype));
    if (value.is_in_memory())
      return homes_.push_back({id, 0, item, value.opcode == LoopOp::Constant});
    Home home = reserve(value.size(), item);
    switch (value.opcode) {
      case LoopOp::State:
        before_.push_back(copy({id, 0, item},
                               offsets_of(value.shape, program.places[id].strides, 0), home,
                               in_order(value.size())));
        break;
      case LoopOp::Scalar:
        std::memcpy(&first_block_[home.start], &value.bits, item);
        home.is_invariant = true;
        break;
      case LoopOp::Map: add_map(program, value, home); break;
      case LoopOp::Reduce:
      case LoopOp::Matmul: add_contraction(value, home); break;
      default: add_parts(value, home);
    }
    homes_.push_back(home);
  }

  void add_map(const LoopProgram& program, const Value& value, const Home& home) {
    const Dtype operand = program.values[value.args.back().value].dtype;
    if (value.map_op == MapOp::Cast && operand == value.dtype) {
      const View& arg = value.args[0];
      return turn_.push_back(
          copy(homes_[arg.value], offsets_of(arg, value.shape), home, in_order(value.size())));
    }
    Step step{.map = map_loop(value.map_op, operand, value.dtype),
              .out = home.start,
              .count = round_up(value.size(), granule)};
    for (std::size_t i = 0; i < value.args.size(); ++i) {
      const View& arg = value.args[i];
      step.sources[i] = dense(arg.value, offsets_of(arg, value.shape));
    }
    turn_.push_back(step);
  }

  void add_contraction(const Value& value, const Home& home) {
    const LoopSum sum(value);
    Shape domain = sum.outer;
    domain.append(sum.inner.begin(), sum.inner.end());
    std::array<std::int64_t, 3> factors{};
    for (std::size_t i = 0; i < sum.factors.size(); ++i) {
      const auto& [view, outer, inner] = sum.factors[i];
      Strides strides = outer;
      strides.append(inner.begin(), inner.end());
      factors[i] = dense(view->value, offsets_of(domain, strides, view->offset));
    }
    if (sum.factors.size() == 2) {
      const std::int64_t count = round_up(sum.results * sum.terms, granule);
      turn_.push_back({.map = map_loop(MapOp::Multiply, value.dtype, value.dtype),
                       .out = reserve(count, home.item_bytes).start,
                       .sources = factors,
                       .count = count});
      factors[0] = turn_.back().out;
    }
    turn_.push_back(
        {.reduce = reduce_loops(value.reduce_op.value_or(ReduceOp::Sum), value.dtype).rows,
         .out = home.start,
         .sources = factors,
         .count = sum.results,
         .columns = sum.terms});
  }

  /// Of a Concatenate or an Update.
  void add_parts(const Value& value, const Home& home) {
    const Strides whole = contiguous_strides(value.shape);
    std::int64_t first = 0;
    for (const View& part : value.args) {
      Strides strides = whole;
      if (value.opcode == LoopOp::Update && &part != value.args.data()) {
        for (std::size_t axis = 0; axis < whole.size(); ++axis) {
          first += value.starts[axis] * whole[axis];
          strides[axis] *= value.steps[axis];
        }
      }
      turn_.push_back(copy(homes_[part.value], offsets_of(part, part.shape), home,
                           offsets_of(part.shape, strides, first)));
      if (value.opcode == LoopOp::Concatenate)
        first += part.shape[value.axes[0]] * whole[value.axes[0]];
    }
  }

  bool is_while_;
  std::vector<Home> homes_;  ///< For each value.
  std::vector<std::byte> first_block_;
  std::vector<std::int64_t> turn_bytes_;  ///< For each buffer.
  std::vector<Step> before_;
  std::vector<Step> turn_;
  std::vector<Step> after_;
};

bool is_small(const Value& value) {
  if (is_half(value.dtype)) return false;
  switch (value.opcode) {
    case LoopOp::Reduce:
    case LoopOp::Matmul: return value.size() * LoopSum(value).terms <= 4 * most_elements;
    case LoopOp::Iota:
    case LoopOp::ArgReduce:
    case LoopOp::Scan:
    case LoopOp::Gather:
    case LoopOp::Scatter: return false;
    default: return value.is_in_memory() || value.size() <= most_elements;
  }
}

}  // namespace

std::optional<Pipeline> small_loop_pipeline(const LoopProgram& program) {
  const auto is_large = [](const View& view) { return element_count(view.shape) > most_elements; };
  if (!std::ranges::all_of(program.values, is_small) ||
      std::ranges::any_of(program.outputs, is_large) || program.places.size() >= max_arguments)
    return std::nullopt;
  const auto loop = std::make_shared<const SmallLoop>(program);
  const auto is_launch = [](const Value& value) { return value.opcode > LoopOp::Map; };
  if (loop->copies_in_a_turn() >
      copies_in_a_launch * (1 + std::ranges::count_if(program.values, is_launch)))
    return std::nullopt;
  return host_pipeline("small_loop", [loop](const Launch& launch) { loop->run(launch); });
}

}  // namespace ferrule::detail
