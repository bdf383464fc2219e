// Recording a launch of a fused program.
#include <algorithm>
#include <memory>
#include <vector>

#include "ferrule/small_vector.h"
#include "kernels/cpu/elementwise/interpreter.h"
#include "kernels/cpu/kernels.h"
#include "kernels/cpu/support.h"
#include "kernels/launches/fused.h"
#include "runtime/cpu/launches.h"

namespace ferrule::detail::cpu {
namespace {

/// The shape, each operand's first index and strides, and the scalars.
using Numbers = SmallVector<std::int64_t, (max_inline_bytes - 256) / sizeof(std::int64_t)>;
static_assert(sizeof(Tiling) <= 240);

/// The arguments are the operands that have buffers, the scratch space if any, and the tiling.
void run_program(const CompiledProgram& program, const Launch& launch, std::size_t tiling_index,
                 const std::int64_t* numbers) {
  FusedJob job;
  job.program = &program;
  job.tiling = launch.value<Tiling>(tiling_index);
  job.shape = numbers;
  numbers += job.tiling.rank;
  std::size_t next = 0;
  for (std::size_t i = 0; i < program.operands.size(); ++i, numbers += 1 + job.tiling.rank) {
    const bool has_buffer = program.operands[i].opcode != Opcode::Index;
    job.operands[i] = {has_buffer ? launch.pointer<std::byte>(next++) : nullptr, numbers + 1,
                       numbers[0]};
  }
  job.scalars = numbers;
  job.partials = job.tiling.parts > 1 ? launch.pointer<std::byte>(next) : nullptr;
  interpret(job);
}

class InterpretedKernel final : public FusedKernel {
 public:
  explicit InterpretedKernel(const Program& program)
      : program_(std::make_shared<const CompiledProgram>(program)),
        pipeline_(reentrant_pipeline(program.name(), [compiled = program_](const Launch& launch) {
          const std::size_t last = launch.args.size() - 1;
          run_program(*compiled, launch, last - 1, launch.pointer<const std::int64_t>(last));
        })) {}

  void encode(Encoder& encoder, const FusedLaunch& launch) const override {
    const Tiling tiling = choose_tiling(*program_, launch);
    SmallVector<Arg, max_arguments> args;
    Numbers numbers(launch.shape.begin(), launch.shape.end());
    for (std::size_t i = 0; i < launch.operands.size(); ++i) {
      const FusedOperand& operand = launch.operands[i];
      const Opcode opcode = program_->operands[i].opcode;
      if (opcode != Opcode::Index) {
        args.push_back(opcode == Opcode::Load ? operand.data.read() : operand.data.write());
      }
      numbers.push_back(operand.first_index);
      numbers.append(operand.strides.begin(), operand.strides.end());
    }
    numbers.append(launch.scalars.begin(), launch.scalars.end());
    if (tiling.parts > 1) args.push_back(encoder.scratch(partial_bytes(*program_, tiling)).write());
    args.push_back(Arg::value(tiling));

    const std::size_t number_bytes = numbers.size() * sizeof(std::int64_t);
    if (number_bytes > max_inline_bytes - 256) {
      return encoder.commands().dispatch(pipeline_holding(numbers), {}, {},
                                         {args.data(), args.size()}, work_of(launch));
    }
    args.push_back(Arg::bytes(numbers.data(), number_bytes));
    encoder.commands().dispatch(pipeline_, {}, {}, {args.data(), args.size()}, work_of(launch));
  }

 private:
  /// For the rare launch with so many operands and axes that their strides cannot go inline.
  [[nodiscard]] Pipeline pipeline_holding(const Numbers& numbers) const {
    return host_pipeline(pipeline_.name(), [compiled = program_, numbers](const Launch& launch) {
      run_program(*compiled, launch, launch.args.size() - 1, numbers.data());
    });
  }

  [[nodiscard]] Work work_of(const FusedLaunch& launch) const {
    Work work{.flops = product(element_count(launch.shape), program_->ops_per_element)};
    for (std::size_t i = 0; i < launch.operands.size(); ++i) {
      if (program_->operands[i].opcode == Opcode::Index) continue;
      work.bytes +=
          distinct_elements(launch.shape, launch.operands[i].strides) * program_->operands[i].size;
    }
    return work;
  }

  std::shared_ptr<const CompiledProgram> program_;
  Pipeline pipeline_;
};

}  // namespace

std::shared_ptr<const FusedKernel> CpuKernels::fused(const Program& program) const {
  return std::make_shared<InterpretedKernel>(program);
}

}  // namespace ferrule::detail::cpu
