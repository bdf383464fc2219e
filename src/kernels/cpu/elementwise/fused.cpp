#include "kernels/cpu/elementwise/fused.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "ferrule/small_vector.h"
#include "kernels/cpu/elementwise/packing.h"
#include "kernels/cpu/elementwise/splitting.h"
#include "kernels/cpu/elementwise/tasks.h"
#include "kernels/cpu/kernels.h"
#include "kernels/cpu/support.h"
#include "runtime/cpu/launches.h"

namespace ferrule::detail::cpu {
namespace {

/// A launch is a list of numbers: this, the shape, each operand's first index, strides and indexed
/// axes, and the scalars. Its arguments are the list, each operand's buffer and faults, and any
/// scratch space.
struct Header {
  Tiling tiling;
  // A bit for each operand.
  std::uint32_t has_buffer;
  std::uint32_t has_faults;
};
constexpr std::size_t header_numbers = sizeof(Header) / sizeof(std::int64_t);
static_assert(sizeof(Header) % sizeof(std::int64_t) == 0);

class Recording {
 public:
  Recording(const CompiledProgram& program, const FusedLaunch& launch, const Tiling& tiling,
            const Location& scratch) {
    Header header{tiling, 0, 0};
    args.emplace_back();
    numbers.resize(header_numbers);
    numbers.append(launch.shape.begin(), launch.shape.end());
    work.flops = product(element_count(launch.shape), program.ops_per_element);
    for (std::size_t i = 0; i < launch.operands.size(); ++i) {
      const FusedOperand& operand = launch.operands[i];
      const OperandUse& use = program.operands[i];
      numbers.push_back(use.opcode == Opcode::Index ? operand.first_index : 0);
      numbers.append(operand.strides.begin(), operand.strides.end());
      for (const IndexedAxis& axis : operand.indexed_axes) {
        numbers.push_back(axis.size);
        numbers.push_back(axis.stride);
      }
      if (use.opcode == Opcode::Index || operand.data.buffer == nullptr) continue;
      header.has_buffer |= 1U << i;
      const bool writes = use.opcode == Opcode::Store || use.opcode == Opcode::Scatter;
      args.push_back(writes ? operand.data.write() : operand.data.read());
      work.bytes += use.size * (use.is_table() && use.level == Level::Element
                                    ? element_count(launch.shape)
                                    : distinct_elements(launch.shape, operand.strides));
      if (!use.indexing.raises || operand.faults.buffer == nullptr) continue;
      header.has_faults |= 1U << i;
      args.push_back(operand.faults.write());
    }
    numbers.append(launch.scalars.begin(), launch.scalars.end());
    if (tiling.scratch_bytes > 0) args.push_back(scratch.write());
    std::memcpy(numbers.data(), &header, sizeof(header));
    args[0] = Arg::bytes(numbers.data(), numbers.size() * sizeof(std::int64_t));
  }
  Recording(const Recording&) = delete;
  Recording& operator=(const Recording&) = delete;

  [[nodiscard]] bool fits_a_dispatch() const {
    std::size_t bytes = 0;
    for (const Arg& arg : args) bytes += round_up(arg.inline_bytes.size(), 16);
    return args.size() <= max_arguments && bytes <= max_inline_bytes;
  }

  SmallVector<std::int64_t, max_inline_bytes / sizeof(std::int64_t)> numbers;
  SmallVector<Arg, max_arguments> args;
  Work work;
};

/// Gives the arguments that are left.
std::span<const BoundArg> bind(FusedJob& job, const CompiledProgram& program,
                               const std::int64_t* numbers, std::span<const BoundArg> buffers) {
  Header header;
  std::memcpy(static_cast<void*>(&header), numbers, sizeof(header));
  numbers += header_numbers;
  const auto take = [&](bool is_there) -> void* {
    return is_there ? std::exchange(buffers, buffers.subspan(1)).front().address : nullptr;
  };
  job.program = &program;
  job.tiling = header.tiling;
  const int rank = job.tiling.rank;
  std::copy_n(numbers, rank, job.shape.begin());
  numbers += rank;
  for (std::size_t i = 0; i < program.operands.size(); ++i) {
    job.operands[i] = {static_cast<std::byte*>(take((header.has_buffer >> i & 1) != 0)),
                       numbers + 1, numbers[0],
                       static_cast<std::int64_t*>(take((header.has_faults >> i & 1) != 0))};
    numbers += 1 + rank + 2 * program.operands[i].indexing.indices.size();
  }
  job.scalars = numbers;
  job.scratch = static_cast<std::byte*>(take(job.tiling.scratch_bytes > 0));
  return buffers;
}

/// Apart, so that other launches need no such room on the stack.
[[gnu::noinline]] void run_packed(const FusedJob& job) { run_job(PackedJob(job).job()); }

void run_program(const CompiledProgram& program, const std::int64_t* numbers,
                 std::span<const BoundArg> buffers) {
  FusedJob job;
  bind(job, program, numbers, buffers);
  job.tiling.packed != 0 ? run_packed(job) : run_job(job);
}

}  // namespace

InterpretedKernel::InterpretedKernel(const Program& program)
    : program_(std::make_shared<const CompiledProgram>(program)),
      pipeline_(reentrant_pipeline(program.name(), [compiled = program_](const Launch& launch) {
        run_program(*compiled, launch.pointer<const std::int64_t>(0), launch.args.subspan(1));
      })) {}

void InterpretedKernel::encode(Encoder& encoder, const FusedLaunch& launch) const {
  Tiling tiling = choose_packed_tiling(*program_, launch);
  split_into_tasks(tiling, *program_, launch);
  const Recording recording(
      *program_, launch, tiling,
      tiling.scratch_bytes > 0 ? encoder.scratch(tiling.scratch_bytes) : Location{});
  const std::span args(recording.args.data(), recording.args.size());
  if (recording.fits_a_dispatch())
    return encoder.commands().dispatch(pipeline_, {}, {}, args, recording.work);
  // For the rare launch with so many operands and axes that their strides cannot go inline.
  const Pipeline holding = host_pipeline(
      pipeline_.name(), [compiled = program_, numbers = recording.numbers](const Launch& bound) {
        run_program(*compiled, numbers.data(), bound.args);
      });
  encoder.commands().dispatch(holding, {}, {}, args.subspan(1), recording.work);
}

bool InterpretedKernel::encode_within(Encoder& encoder, const AnchorLaunch& anchor,
                                      const FusedLaunch& launch, const Tiling& tiling) const {
  Recording recording(*program_, launch, tiling, anchor.scratch);
  recording.args.append(anchor.args.begin(), anchor.args.end());
  if (!recording.fits_a_dispatch()) return false;
  encoder.commands().dispatch(
      pipeline_within(anchor), {}, {}, {recording.args.data(), recording.args.size()},
      {recording.work.bytes + anchor.work.bytes, recording.work.flops + anchor.work.flops});
  return true;
}

const Pipeline& InterpretedKernel::pipeline_within(const AnchorLaunch& anchor) const {
  const std::lock_guard lock(mutex_);
  if (const auto found = anchored_.find(anchor.run); found != anchored_.end()) return found->second;
  const auto run = [compiled = program_, run_anchor = anchor.run](const Launch& launch) {
    FusedJob job;
    Launch own = launch;
    own.args = bind(job, *compiled, launch.pointer<const std::int64_t>(0), launch.args.subspan(1));
    run_anchor(own, job);
  };
  const std::string name = std::string(anchor.name) + "_" + pipeline_.name();
  return anchored_.emplace(anchor.run, host_pipeline(name, run)).first->second;
}

/// One thread takes each whole row, so a few very long ones would leave the others idle. Rows that
/// are interleaved are read in many short runs, which only the cache serves quickly.
bool CpuKernels::takes_whole_rows(const RowsShape& shape) const {
  if (shape.interleaved == 1) return shape.rows >= 16 || shape.length <= 2 * most_cached;
  if (shape.run >= 256) return shape.rows >= 16 && shape.length <= 2 * most_cached;
  const bool has_many_units = shape.rows >= 8 * shape.interleaved;
  return shape.length <= 16 * shape.run ||
         shape.length * shape.interleaved <= (has_many_units ? most_cached : most_cached / 4);
}

std::shared_ptr<const FusedKernel> CpuKernels::fused(const Program& program) const {
  return std::make_shared<InterpretedKernel>(program);
}

}  // namespace ferrule::detail::cpu
