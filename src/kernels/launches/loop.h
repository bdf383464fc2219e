// A loop that runs as one kernel.
//
// Note [Loop kernels]
// Each row of the loop (Note [Independent rows]) goes through all turns on one *team*: a thread, a
// warp or a threadgroup. Element i of every value is in a register of member i modulo the team's
// width, so Maps need neither memory nor a barrier. A value that some op reads in another order is
// *exchanged* through shared memory. A member loads its elements of a sequence a turn ahead, and
// keeps those of the constants in registers while there is room. A row's sizes are compiled in. The
// numbers of rows and of turns, and all scalars, are arguments. On CUDA a loop that has no rows may
// have the whole grid as its team, and exchanges through scratch space.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "base/indexing.h"
#include "base/map_ops.h"
#include "ferrule/shape.h"
#include "kernels/encoder.h"

namespace ferrule::detail {

/// The first three are the inputs. The others have the arguments of the kinds of node.
enum class LoopOp : std::uint8_t {
  State,
  Slice,
  Constant,
  Scalar,
  Iota,
  Map,
  Reduce,
  ArgReduce,
  Scan,
  Matmul,
  Gather,
  Scatter,
  Concatenate,
  Update,
};

/// One turn of one row.
struct LoopProgram {
  /// Elements of a value. Those of a Slice or a Constant are counted as they lie in memory, and the
  /// others in row-major order.
  struct View {
    int value;
    Shape shape;
    Strides strides;
    std::int64_t offset = 0;
  };

  struct Value {
    LoopOp opcode;
    Dtype dtype;
    Shape shape;
    std::vector<View> args = {};
    MapOp map_op = MapOp::Cast;
    /// None for a Scatter that overwrites. Max or Min for an ArgReduce.
    std::optional<ReduceOp> reduce_op = {};
    /// Those that it reduces, scans, joins or indexes.
    Axes axes = {};
    Axes walked_axes = {};
    OutOfBounds out_of_bounds = OutOfBounds::Ignore;
    bool reverse = false;
    bool inclusive = true;
    Shape starts = {};  ///< Of an Update's window.
    Shape steps = {};
    std::uint64_t bits = 0;  ///< Of a Scalar.

    [[nodiscard]] std::int64_t size() const { return element_count(shape); }
    [[nodiscard]] bool is_in_memory() const {
      return opcode == LoopOp::Slice || opcode == LoopOp::Constant;
    }
  };

  /// How an input or an output lies in memory, in elements.
  struct Place {
    Strides strides;
    Strides row_strides;  ///< For each of `rows`. 0 where all rows have the same.
    std::int64_t turn_stride = 0;
    /// A constant that has no argument of its own lies so many bytes into a common one.
    std::optional<std::int64_t> packed_offset = {};
  };

  std::vector<Value> values;  ///< The inputs come first.
  std::vector<View> outputs;
  std::vector<Place> places;  ///< Of the inputs, and then of the outputs.
  Shape rows;                 ///< The last varies fastest from team to team.
  std::size_t state_count = 0;
  bool is_while = false;   ///< Its first state is then one bool, and it ends once that is false.
  bool may_raise = false;  ///< Whether it has an argument for faults.

  [[nodiscard]] std::size_t input_count() const { return places.size() - outputs.size(); }
};

/// Those of a view that is broadcast to that rank.
Strides strides_over(const LoopProgram::View& view, std::size_t rank);

/// A Reduce or a Matmul: for each point of `outer`, its terms at all points of `inner` combined.
struct LoopSum {
  struct Factor {
    const LoopProgram::View* view;
    Strides outer;
    Strides inner;
  };

  explicit LoopSum(const LoopProgram::Value& value);

  Shape outer;
  Shape inner;
  std::vector<Factor> factors;
  std::int64_t results;
  std::int64_t terms;
};

/// For the CPU: a kernel for a program with one row of a few numbers, or none. It takes the places,
/// and the most turns as an int64.
std::optional<Pipeline> small_loop_pipeline(const LoopProgram& program);

// The rest is for GPUs.

struct LoopTeam {
  int width;
  double cycles;  ///< About how long a turn of all rows takes.
};

/// Of those that are not packed, and one for all that are.
inline constexpr std::size_t most_loop_places = max_arguments - 3;

/// The fastest, or none if a row is too large for any.
std::optional<LoopTeam> choose_team(const LoopProgram& program, const DeviceInfo& device);
/// About how long a turn takes as separate launches.
double cycles_as_launches(const LoopProgram& program, const DeviceInfo& device);

class LoopKernel {
 public:
  /// None if it needs more shared memory or more scalars than there is room for.
  static std::optional<LoopKernel> build(const Device& device, const LoopProgram& program,
                                         int width);

  /// Runs up to so many turns. `args` has each place, and then one for faults if an op may raise.
  /// No state may be where its next value is.
  void encode(Encoder& encoder, std::span<const Arg> args, std::int64_t turns) const;

 private:
  explicit LoopKernel(Pipeline pipeline) : pipeline_(std::move(pipeline)) {}

  Pipeline pipeline_;
  Size3 grid_;
  Size3 group_;
  std::size_t scratch_bytes_ = 0;
  std::vector<std::size_t> passed_;    ///< The args that the kernel takes.
  std::vector<std::int64_t> numbers_;  ///< The first is for the turns.
};

}  // namespace ferrule::detail
