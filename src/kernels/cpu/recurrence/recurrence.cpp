// Linear recurrences and their gradients. See Note [Recurrences].
//
// The positions go by in chunks, whose operands are widened once. A few rows of the state go
// through a whole chunk while they are in the first cache. The matmuls that a GPU makes of a chunk
// would take more arithmetic here.
#include "kernels/launches/recurrence.h"

#include <algorithm>
#include <array>

#include "kernels/cpu/kernels.h"
#include "kernels/cpu/simd/targets.h"
#include "kernels/cpu/support.h"

#define HWY_TARGET_INCLUDE "kernels/cpu/recurrence/recurrence.cpp"
#include <hwy/foreach_target.h>

#include "kernels/cpu/simd/math-inl.h"

#ifndef FERRULE_CPU_RECURRENCE_PLAN
#define FERRULE_CPU_RECURRENCE_PLAN
namespace ferrule::detail::cpu {

using In = RecurrenceOperand;

/// The arguments are the operands, then those named here.
struct RecurrencePlan {
  enum : std::uint8_t { of_outputs = In::most, of_state, outputs, state, gradient, scratch, plan };

  static constexpr std::int64_t chunk = 16;
  static constexpr std::int64_t group = 4;   ///< Rows that are computed side by side.
  static constexpr std::int64_t block = 64;  ///< Rows that are widened at once.
  /// What a block needs must fit in a thread's workspace.
  static constexpr std::int64_t largest_key = 512;

  RecurrenceShape shape;
  std::array<std::array<std::int64_t, 3>, outputs> strides;
  bool has_outputs;
  bool has_state;

  /// A row of the state, in whole vectors of any target.
  [[nodiscard]] std::int64_t width() const { return round_up<std::int64_t>(shape.key_size, 16); }
  [[nodiscard]] std::int64_t chunks() const { return ceil_div(shape.length, chunk); }
  /// Of a thread: the sums for each operand, the states within a chunk, those before each chunk,
  /// and the cotangent.
  [[nodiscard]] std::int64_t scratch_floats() const {
    return (In::most * chunk + (chunk + 1) * group + (chunks() + 1) * block) * width();
  }
};

}  // namespace ferrule::detail::cpu
#endif

HWY_BEFORE_NAMESPACE();
namespace ferrule::detail::cpu::HWY_NAMESPACE {
namespace {

using Plan = RecurrencePlan;
using Rule = RecurrenceRule;
using Gate = RecurrenceGate;

constexpr std::int64_t group = Plan::group;
/// The operands that have a number for each column of the state.
constexpr std::array<std::size_t, 5> by_column{In::q, In::k, In::decay, In::a, In::b};

/// The place of one of those among them.
constexpr std::int64_t slot_of(std::size_t operand) {
  return std::ranges::find(by_column, operand) - by_column.begin();
}

void widen_run(Dtype dtype, const void* from, std::int64_t offset, float* to, std::int64_t count) {
  visit_float(dtype, [&]<typename T>(std::type_identity<T>) {
    convert_run(static_cast<const T*>(from) + offset, to, count);
  });
}

/// Adjacent rows of the state that share their vectors, and the operands of one chunk for them. It
/// lies in the thread's workspace, with zeros beyond the last row and the last column.
struct Block {
  Block(const Launch& given, std::int64_t own_item, std::int64_t first_row, std::int64_t row_count)
      : launch(given),
        plan(given.value<Plan>(Plan::plan)),
        width(plan.width()),
        item(own_item),
        first(first_row),
        count(row_count),
        state{reinterpret_cast<float*>(thread_workspace()), width},
        vectors(state.from(Plan::block)),
        exponents(vectors.from(slot_of(In::decay) * Plan::chunk)) {
    load_rows(In::state, state);
    if (plan.shape.gate != Gate::Selective) return;
    fill_rows(
        exponents, [&](std::int64_t head, std::int64_t) { return at(In::decay, 0, head); },
        In::decay);
  }

  [[nodiscard]] bool has_vectors(std::size_t operand) const {
    return operand == In::decay ? plan.shape.gate == Gate::Channel
                                : operand < plan.shape.operand_count();
  }
  [[nodiscard]] std::int64_t at(std::size_t operand, std::int64_t i, std::int64_t j) const {
    const auto& strides = plan.strides[operand];
    return item * strides[0] + i * strides[1] + j * strides[2];
  }

  void load_vector(Dtype dtype, std::size_t operand, std::int64_t offset, float* to) const {
    widen_run(dtype, launch.pointer<void>(operand), offset, to, plan.shape.key_size);
    std::fill(to + plan.shape.key_size, to + width, 0.0F);
  }
  template <typename Offset>
  void fill_rows(Rows<float> to, const Offset& offset_of, std::size_t operand) const {
    const std::int64_t size = plan.shape.value_size;
    for (std::int64_t row = first; row < first + count; ++row)
      load_vector(Dtype::Float32, operand, offset_of(row / size, row % size), to[row - first]);
    std::fill(to[count], to[round_up(count, group)], 0.0F);
  }
  /// Of an argument in the shape of the state.
  void load_rows(std::size_t operand, Rows<float> to) const {
    fill_rows(
        to, [&](std::int64_t head, std::int64_t row) { return at(operand, head, row); }, operand);
  }
  /// To the dense states of the block's item.
  void store_rows(Rows<float> from, float* to) const {
    const std::int64_t size = plan.shape.key_size;
    for (std::int64_t row = 0; row < count; ++row)
      std::copy_n(from[row], size, to + (first + row) * size);
  }

  /// Of an argument in the shape of v, or with a number for each head.
  void load_numbers(std::size_t operand, std::int64_t position, float* to) const {
    const std::int64_t size = plan.shape.value_size;
    const std::int64_t step = plan.strides[operand][2];
    const bool is_by_head = operand == In::rate || operand == In::decay;
    const bool is_one_run = step == size && (size == 1 || !is_by_head);
    std::int64_t offset = at(operand, position, first / size);
    for (std::int64_t done = 0, feature = first % size; done < count; feature = 0) {
      const std::int64_t run = is_one_run ? count : std::min(count - done, size - feature);
      if (is_by_head && !is_one_run) {
        std::fill_n(to + done, run, launch.pointer<const float>(operand)[offset]);
      } else {
        widen_run(is_by_head ? Dtype::Float32 : plan.shape.dtype, launch.pointer<void>(operand),
                  offset + feature, to + done, run);
      }
      done += run;
      offset += step;
    }
    std::fill(to + count, to + round_up(count, group), 0.0F);
  }

  /// Gives how many positions it has.
  std::int64_t load_chunk(std::int64_t start) {
    const RecurrenceShape& shape = plan.shape;
    const std::int64_t head = first / shape.value_size;
    const std::int64_t key_head = head / (shape.heads / shape.key_heads);
    const std::int64_t positions = std::min(Plan::chunk, shape.length - start);
    for (std::int64_t t = 0; t < positions; ++t) {
      for (const std::size_t operand : by_column) {
        const bool is_decay = operand == In::decay;
        if (!has_vectors(operand)) continue;
        load_vector(is_decay ? Dtype::Float32 : shape.dtype, operand,
                    at(operand, start + t, is_decay ? head : key_head),
                    vectors[slot_of(operand) * Plan::chunk + t]);
      }
      load_numbers(In::v, start + t, values[t]);
      load_numbers(In::rate, start + t, rates[t]);
      if (shape.gate == Gate::Head) load_numbers(In::decay, start + t, gates[t]);
    }
    return positions;
  }

  const Launch& launch;
  const Plan& plan;
  std::int64_t width;
  std::int64_t item;
  std::int64_t first;
  std::int64_t count;
  Rows<float> state;
  Rows<float> vectors;    ///< A chunk of each of `by_column`.
  Rows<float> exponents;  ///< Of a selective gate, in place of the vectors that it lacks.
  // Each is written before it is read.
  float values[Plan::chunk][Plan::block];
  float rates[Plan::chunk][Plan::block];
  float gates[Plan::chunk][Plan::block];
};

/// A number for each row of a group.
using Numbers = std::array<float, group>;

/// What a group reads at one position. Unlike the block, it can stay in registers across stores.
template <Gate G>
struct Position {
  HWY_INLINE Position(const Block& block, std::int64_t t, std::int64_t row)
      : first(block.vectors[t]), step(Plan::chunk * block.width), exponents(block.exponents) {
    if constexpr (G == Gate::Selective) exponents = exponents.from(row);
    FERRULE_UNROLL
    for (int i = 0; i < group; ++i)
      numbers[i] = splat((G == Gate::Head ? block.gates : block.rates)[t][row + i]);
  }

  [[nodiscard]] HWY_INLINE Floats vector(std::size_t operand, std::int64_t column) const {
    return load(first + slot_of(operand) * step + column);
  }
  [[nodiscard]] HWY_INLINE Floats gate(int row, std::int64_t column) const {
    if constexpr (G == Gate::Head) return numbers[row];
    if constexpr (G == Gate::Channel) return vector(In::decay, column);
    return math::exp(hn::Mul(numbers[row], load(exponents[row] + column)));
  }

  const float* first;
  std::int64_t step;
  Rows<float> exponents;
  Floats numbers[group];
};

/// The sum of each vector's lanes. Every round adds neighbours, and halves the lanes that each has.
HWY_INLINE Numbers sums_of(const Floats (&parts)[group]) {
  const auto join = [](Floats lower, Floats upper) {
    return hn::Add(hn::ConcatEven(float_tag, upper, lower), hn::ConcatOdd(float_tag, upper, lower));
  };
  Floats all = join(join(parts[0], parts[1]), join(parts[2], parts[3]));
  FERRULE_UNROLL
  for (std::int64_t each = lanes<float> / group; each > 1; each /= 2) all = join(all, all);
  HWY_ALIGN float sums[lanes<float>];
  store(all, sums);
  return {sums[0], sums[1], sums[2], sums[3]};
}

/// The sum of each row of a group times `factor(row, column)`.
template <typename Factor>
HWY_INLINE Numbers sum_products(Rows<float> rows, const Factor& factor) {
  Floats sums[group];
  FERRULE_UNROLL
  for (Floats& sum : sums) sum = splat(0.0F);
  for (std::int64_t column = 0; column < rows.stride; column += lanes<float>) {
    FERRULE_UNROLL
    for (int i = 0; i < group; ++i)
      sums[i] = hn::MulAdd(load(rows[i] + column), factor(i, column), sums[i]);
  }
  return sums_of(sums);
}

/// What a position found for a group.
struct Terms {
  Numbers recalled;  ///< S g k, or S a.
  Numbers target;    ///< The update, before the rate scales it.
  Numbers output;
};

/// Takes the group from `row` on through position `t` of the chunk. `to` may be `from`.
template <Rule R, Gate G>
HWY_INLINE Terms advance(const Block& block, std::int64_t t, std::int64_t row, Rows<float> from,
                         Rows<float> to) {
  const Position<G> now(block, t, row);
  Terms terms{};
  if constexpr (R != Rule::Additive) {
    terms.recalled = sum_products(from, [&](int i, std::int64_t column) {
      if constexpr (R == Rule::LowRank) return now.vector(In::a, column);
      if constexpr (G == Gate::Head) return now.vector(In::k, column);
      return hn::Mul(now.gate(i, column), now.vector(In::k, column));
    });
  }
  Floats updates[group];
  Floats sums[group];
  FERRULE_UNROLL
  for (int i = 0; i < group; ++i) {
    if constexpr (R == Rule::Delta && G == Gate::Head) terms.recalled[i] *= block.gates[t][row + i];
    terms.target[i] = block.values[t][row + i] - (R == Rule::Delta ? terms.recalled[i] : 0.0F);
    updates[i] = splat(terms.target[i] * block.rates[t][row + i]);
    sums[i] = splat(0.0F);
  }
  for (std::int64_t column = 0; column < from.stride; column += lanes<float>) {
    const Floats q = now.vector(In::q, column);
    const Floats k = now.vector(In::k, column);
    FERRULE_UNROLL
    for (int i = 0; i < group; ++i) {
      Floats s = hn::Mul(load(from[i] + column), now.gate(i, column));
      s = hn::MulAdd(updates[i], k, s);
      if constexpr (R == Rule::LowRank)
        s = hn::MulAdd(splat(terms.recalled[i]), now.vector(In::b, column), s);
      store(s, to[i] + column);
      sums[i] = hn::MulAdd(s, q, sums[i]);
    }
  }
  terms.output = sums_of(sums);
  return terms;
}

using ChunkNumbers = float[Plan::chunk][Plan::block];

template <Rule R, Gate G>
HWY_NOINLINE void advance_block(const Block& block, std::int64_t positions, ChunkNumbers& outputs) {
  for (std::int64_t row = 0; row < block.count; row += group) {
    const Rows<float> own = block.state.from(row);
    for (std::int64_t t = 0; t < positions; ++t)
      std::ranges::copy(advance<R, G>(block, t, row, own, own).output, outputs[t] + row);
  }
}

template <Rule R, Gate G>
void run_block(const Launch& launch, std::int64_t item, std::int64_t first, std::int64_t count) {
  Block block(launch, item, first, count);
  const RecurrenceShape& shape = block.plan.shape;
  ChunkNumbers outputs;
  for (std::int64_t start = 0; start < shape.length; start += Plan::chunk) {
    const std::int64_t positions = block.load_chunk(start);
    advance_block<R, G>(block, positions, outputs);
    if (!block.plan.has_outputs) continue;
    visit_float(shape.dtype, [&]<typename T>(std::type_identity<T>) {
      const Rows<T> to{launch.pointer<T>(Plan::outputs) + first, shape.rows()};
      for (std::int64_t t = 0; t < positions; ++t)
        convert_run(outputs[t], to[item * shape.length + start + t], count);
    });
  }
  if (block.plan.has_state) {
    block.store_rows(block.state,
                     launch.pointer<float>(Plan::state) + item * shape.rows() * shape.key_size);
  }
}

/// The gradient of a block within one head. It keeps the state before each chunk, and then goes
/// back through the chunks, finding the states within each again.
template <Rule R, Gate G>
class Backward {
 public:
  explicit Backward(Block& block)
      : block_(block),
        shape_(block.plan.shape),
        out_(block.launch.pointer<float>(Plan::gradient) + block.item * shape_.gradient_size()),
        sums_{
            block.launch.pointer<float>(Plan::scratch) + pool_slot() * block.plan.scratch_floats(),
            block.width},
        history_(sums_.from(In::most * Plan::chunk)),
        cotangent_(history_.from((Plan::chunk + 1) * group)),
        checkpoints_(cotangent_.from(Plan::block)) {}

  void run() {
    const std::int64_t chunks = block_.plan.chunks();
    for (std::int64_t chunk = 0; chunk < chunks; ++chunk) {
      std::copy(block_.state[0], block_.state[round_up(block_.count, group)],
                checkpoints_[chunk * Plan::block]);
      if (chunk + 1 < chunks)
        advance_block<R, G>(block_, block_.load_chunk(chunk * Plan::chunk), of_outputs_);
    }
    block_.load_rows(Plan::of_state, cotangent_);
    for (std::int64_t chunk = chunks; chunk-- > 0;) go_back(chunk);
    block_.store_rows(cotangent_, out_ + shape_.gradient_offset(In::state));
  }

 private:
  void go_back(std::int64_t chunk) {
    const std::int64_t start = chunk * Plan::chunk;
    const std::int64_t positions = block_.load_chunk(start);
    for (std::int64_t t = 0; t < positions; ++t)
      block_.load_numbers(Plan::of_outputs, start + t, of_outputs_[t]);
    std::fill(sums_[0], history_[0], 0.0F);
    for (std::int64_t row = 0; row < block_.count; row += group) {
      std::copy_n(checkpoints_[chunk * Plan::block + row], group * block_.width, history_[0]);
      std::array<Terms, Plan::chunk> terms;
      for (std::int64_t t = 0; t < positions; ++t)
        terms[t] = advance<R, G>(block_, t, row, state_before(t), state_before(t + 1));
      for (std::int64_t t = positions; t-- > 0;) step_back(start, t, row, terms[t]);
    }
    // The head's later blocks add to what its first one wrote.
    const bool is_first = block_.first % shape_.value_size == 0;
    const std::int64_t size = shape_.key_size;
    for (const std::size_t operand : by_column) {
      for (std::int64_t t = 0; t < positions && operand < shape_.operand_count(); ++t) {
        float* const to = out_ + shape_.gradient_offset(operand) +
                          ((start + t) * shape_.heads + block_.first / shape_.value_size) * size;
        const float* const sums = sums_[operand * Plan::chunk + t];
        for (std::int64_t i = 0; i < size; ++i) to[i] = is_first ? sums[i] : to[i] + sums[i];
      }
    }
  }

  [[nodiscard]] Rows<float> state_before(std::int64_t t) const { return history_.from(t * group); }

  HWY_INLINE void step_back(std::int64_t start, std::int64_t t, std::int64_t row,
                            const Terms& terms) {
    const Position<G> now(block_, t, row);
    const Rows<float> own = cotangent_.from(row);

    const float* const of_output = of_outputs_[t] + row;
    for (std::int64_t column = 0; column < own.stride; column += lanes<float>) {
      const Floats q = now.vector(In::q, column);
      FERRULE_UNROLL
      for (int i = 0; i < group; ++i)
        store(hn::MulAdd(splat(of_output[i]), q, load(own[i] + column)), own[i] + column);
    }
    const auto times = [&](std::size_t operand) {
      return sum_products(own, [&](int, std::int64_t at) { return now.vector(operand, at); });
    };
    const Numbers of_update = times(In::k);
    Numbers of_recalled = R == Rule::LowRank ? times(In::b) : Numbers{};
    Numbers update{};
    float* const by_row = out_ + (start + t) * shape_.rows() + block_.first + row;
    for (int i = 0; i < std::min(group, block_.count - row); ++i) {
      const float rate = block_.rates[t][row + i];
      by_row[value_offset_ + i] = of_update[i] * rate;
      by_row[rate_offset_ + i] = of_update[i] * terms.target[i];
      update[i] = terms.target[i] * rate;
      if constexpr (R == Rule::Delta) of_recalled[i] = -of_update[i] * rate;
    }
    sum_down_columns(t, row, terms.recalled, update, of_recalled);
  }

  /// Adds the group's share to the gradients of the vectors, and takes its cotangent past the gate.
  HWY_INLINE void sum_down_columns(std::int64_t t, std::int64_t row, Numbers recalled,
                                   Numbers update, Numbers of_recalled) {
    const Position<G> now(block_, t, row);
    const Rows<float> own = cotangent_.from(row);
    const Rows<float> states = state_before(t);
    const Rows<float> all_sums{sums_[t], Plan::chunk * sums_.stride};
    const float* const of_output = of_outputs_[t] + row;
    for (std::int64_t column = 0; column < own.stride; column += lanes<float>) {
      Floats sums[In::most];
      FERRULE_UNROLL
      for (const std::size_t operand : by_column) {
        if (operand < In::count(R)) sums[operand] = load(all_sums[operand] + column);
      }
      const auto add = [&](std::size_t operand, Floats x, Floats y) {
        sums[operand] = hn::MulAdd(x, y, sums[operand]);
      };
      FERRULE_UNROLL
      for (int i = 0; i < group; ++i) {
        const Floats before = load(states[i] + column);
        const Floats gate = now.gate(i, column);
        const Floats recall = splat(of_recalled[i]);
        Floats of = load(own[i] + column);
        add(In::q, load(states[group + i] + column), splat(of_output[i]));
        add(In::k, of, splat(update[i]));
        if constexpr (R == Rule::Delta) {
          add(In::k, hn::Mul(before, gate), recall);
          of = hn::MulAdd(recall, now.vector(In::k, column), of);
        }
        add(In::decay, of, before);
        Floats earlier = hn::Mul(of, gate);
        if constexpr (R == Rule::LowRank) {
          add(In::a, before, recall);
          add(In::b, of, splat(recalled[i]));
          earlier = hn::MulAdd(recall, now.vector(In::a, column), earlier);
        }
        store(earlier, own[i] + column);
      }
      FERRULE_UNROLL
      for (const std::size_t operand : by_column) {
        if (operand < In::count(R)) store(sums[operand], all_sums[operand] + column);
      }
    }
  }

  Block& block_;
  const RecurrenceShape& shape_;
  float* out_;
  std::int64_t value_offset_ = shape_.gradient_offset(In::v);
  std::int64_t rate_offset_ = shape_.gradient_offset(In::rate);
  Rows<float> sums_;
  Rows<float> history_;
  Rows<float> cotangent_;
  Rows<float> checkpoints_;
  ChunkNumbers of_outputs_;
};

template <Rule R, Gate G>
void run_gradient_block(const Launch& launch, std::int64_t item, std::int64_t first,
                        std::int64_t count) {
  Block block(launch, item, first, count);
  Backward<R, G>(block).run();
}

using BlockFunction = void (*)(const Launch&, std::int64_t, std::int64_t, std::int64_t);

template <Rule R>
BlockFunction function_for(Gate gate, bool is_gradient) {
  if (gate == Gate::Selective) return run_block<Rule::Additive, Gate::Selective>;
  if (gate == Gate::Head)
    return is_gradient ? run_gradient_block<R, Gate::Head> : run_block<R, Gate::Head>;
  return is_gradient ? run_gradient_block<R, Gate::Channel> : run_block<R, Gate::Channel>;
}

}  // namespace

void run_recurrence(const Launch& launch) {
  const auto& plan = launch.value<Plan>(Plan::plan);
  const RecurrenceShape& shape = plan.shape;
  const bool is_gradient = !plan.has_outputs && !plan.has_state;
  const BlockFunction run =
      shape.rule == Rule::Additive ? function_for<Rule::Additive>(shape.gate, is_gradient)
      : shape.rule == Rule::Delta  ? function_for<Rule::Delta>(shape.gate, is_gradient)
                                   : function_for<Rule::LowRank>(shape.gate, is_gradient);
  // The rows of a unit share their vectors. A gradient's task takes all of them, in order.
  const std::int64_t units = is_gradient ? shape.heads : shape.units();
  const std::int64_t rows = shape.rows() / units;
  const std::int64_t share = is_gradient ? rows : Plan::block;
  const std::int64_t shares = ceil_div(rows, share);
  const std::int64_t work = std::min(rows, share) * plan.width() * shape.length;
  parallel_items(shape.batch * units * shares, 16 * 1024 / work, [&](std::int64_t task) {
    const std::int64_t unit = task / shares;
    const std::int64_t end = std::min(rows, (task % shares + 1) * share);
    for (std::int64_t row = task % shares * share; row < end; row += Plan::block)
      run(launch, unit / units, unit % units * rows + row, std::min(Plan::block, end - row));
  });
}

}  // namespace ferrule::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ferrule::detail::cpu {

HWY_EXPORT(run_recurrence);

bool CpuKernels::has_recurrence(const RecurrenceShape& shape) const {
  return shape.key_size <= RecurrencePlan::largest_key;
}

void CpuKernels::recurrence(Encoder& encoder, const RecurrenceLaunch& launch) const {
  const auto run = [](const Launch& bound) { HWY_DYNAMIC_DISPATCH(run_recurrence)(bound); };
  static const auto& forward = *new PipelinesByDtype("recurrence", run);
  static const auto& backward = *new PipelinesByDtype("recurrence_gradient", run);
  RecurrencePlan plan{launch.shape, {}, launch.outputs.has_value(), launch.state.has_value()};
  const Arg unused = unused_argument(*launch.operands[In::k].data.buffer);
  SmallVector<Arg, RecurrencePlan::plan + 1> args(RecurrencePlan::plan + 1, unused);
  const auto read = [&](std::size_t place, const Operand& operand) {
    args[place] = operand.data.read();
    std::copy_n(operand.strides.begin(), 3, plan.strides[place].begin());
  };
  for (std::size_t i = 0; i < launch.shape.operand_count(); ++i) read(i, launch.operands[i]);
  if (launch.outputs) args[RecurrencePlan::outputs] = launch.outputs->write();
  if (launch.state) args[RecurrencePlan::state] = launch.state->write();
  if (launch.gradient) {
    read(RecurrencePlan::of_outputs, launch.gradient->of_outputs);
    read(RecurrencePlan::of_state, launch.gradient->of_state);
    args[RecurrencePlan::gradient] = launch.gradient->out.write();
    args[RecurrencePlan::scratch] =
        encoder.scratch(product(pool_size(), plan.scratch_floats(), sizeof(float))).write();
  }
  args[RecurrencePlan::plan] = Arg::value(plan);
  encoder.commands().dispatch((launch.gradient ? backward : forward)[launch.shape.dtype], {}, {},
                              {args.data(), args.size()}, launch.work());
}

}  // namespace ferrule::detail::cpu
#endif
