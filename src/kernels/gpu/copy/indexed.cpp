// Launches the kernel of indexed.device.h.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "base/sizes.h"
#include "kernels/gpu/kernels.h"
#include "kernels/launches/indexed.h"

namespace ferrule::detail {

namespace {

constexpr std::int64_t group_threads = 256;

shader::IndexType index_type(Dtype dtype) {
  if (dtype == Dtype::Int64) return shader::IndexType::Int64;
  return dtype == Dtype::UInt32 ? shader::IndexType::UInt32 : shader::IndexType::Int32;
}

// Whether the last axis runs through neighbouring elements on both sides, under the same indices.
bool copies_runs(const IndexedLaunch& launch) {
  return launch.table.strides.back() == 1 && launch.items.strides.back() == 1 &&
         std::all_of(launch.indices.begin(), launch.indices.end(),
                     [](const IndexOperand& index) { return index.values.strides.back() == 0; });
}

// How many bytes a thread moves: an element, or as much of a run as alignment allows.
std::int64_t piece_bytes(const IndexedLaunch& launch) {
  const auto element_bytes = static_cast<std::int64_t>(launch.element_bytes);
  if (launch.combine || !copies_runs(launch)) return element_bytes;
  Alignment alignment;
  alignment.include(2, launch.shape.back() * element_bytes);
  for (const Operand* side : {&launch.table, &launch.items}) {
    alignment.include(side->data);
    for (std::size_t axis = 0; axis + 1 < launch.shape.size(); ++axis) {
      alignment.include(launch.shape[axis], side->strides[axis] * element_bytes);
    }
  }
  for (const IndexOperand& index : launch.indices) {
    alignment.include(index.axis_size, index.axis_stride * element_bytes);
  }
  return static_cast<std::int64_t>(alignment.bytes());
}

void append_parameters(ParameterBlock& parameters, const IndexedLaunch& launch,
                       std::int64_t piece) {
  const auto element_bytes = static_cast<std::int64_t>(launch.element_bytes);
  const auto rank = static_cast<int>(launch.shape.size());
  parameters.append(piece);
  parameters.append(launch.fill);
  parameters.append(std::int64_t{launch.faults.buffer != nullptr});
  for (const IndexOperand& index : launch.indices) {
    parameters.append(shader::IndexedAxis{index.axis_size, index.axis_stride * element_bytes,
                                          index_type(index.dtype)});
  }
  if (launch.indices.empty()) parameters.append(shader::IndexedAxis{});
  parameters.append_walk(
      {OffsetWidth::Wide, 2 + static_cast<int>(launch.indices.size()), walk_capacity(rank)}, rank,
      [&](int i) {
        return i == 0 ? launch.shape.back() * element_bytes / piece : launch.shape[rank - 1 - i];
      },
      [&](int i, int operand) {
        if (operand >= 2) {
          const IndexOperand& index = launch.indices[operand - 2];
          return index.values.strides[rank - 1 - i] *
                 static_cast<std::int64_t>(size_of(index.dtype));
        }
        const Operand& side = operand == 0 ? launch.table : launch.items;
        return side.strides[rank - 1 - i] * (i == 0 ? piece : element_bytes);
      });
}

Work work_of(const IndexedLaunch& launch) {
  Work work{.bytes = 2 * element_count(launch.shape) * launch.element_bytes};
  for (const IndexOperand& index : launch.indices) {
    std::uint64_t bytes = size_of(index.dtype);
    for (std::size_t axis = 0; axis < launch.shape.size(); ++axis) {
      if (index.values.strides[axis] != 0) bytes *= launch.shape[axis];
    }
    work.bytes += bytes;
  }
  return work;
}

}  // namespace

void encode_indexed(Encoder& encoder, const PipelineTable& table, IndexedCopy copy,
                    const IndexedLaunch& launch) {
  const std::int64_t piece = piece_bytes(launch);
  ParameterBlock parameters;
  append_parameters(parameters, launch, piece);

  const bool gathers = copy == IndexedCopy::Gather;
  SmallVector<Arg, max_arguments> args{(gathers ? launch.table : launch.items).data.read(),
                                       (gathers ? launch.items : launch.table).data.write()};
  for (const IndexOperand& index : launch.indices) args.push_back(index.values.data.read());
  args.push_back(launch.faults.buffer != nullptr ? launch.faults.write()
                                                 : unused_argument(*launch.items.data.buffer));
  args.push_back(parameters.arg());

  const auto indices = static_cast<int>(launch.indices.size());
  const int capacity = walk_capacity(launch.shape.size());
  const auto& combine = launch.combine;
  const std::uint64_t key =
      combine ? variant_key(1, combine->op, combine->dtype, copy, indices, capacity)
              : variant_key(copy, indices, capacity);
  const Pipeline& pipeline =
      table.get(encoder, key, [&] { return define_indexed(copy, indices, capacity, combine); });
  const std::int64_t pieces =
      element_count(launch.shape) * static_cast<std::int64_t>(launch.element_bytes) / piece;
  encoder.commands().dispatch(pipeline, make_size(ceil_div(pieces, group_threads)),
                              make_size(group_threads), args, work_of(launch));
}

KernelDefinition define_indexed(IndexedCopy copy, int indices, int axes,
                                std::optional<IndexedLaunch::Combination> combine) {
  std::vector<KernelArgument> arguments{{Arg::Kind::Read, "uint8", "source"},
                                        {Arg::Kind::Write, "uint8", "target"}};
  std::vector<std::string> names;
  for (int i = 0; i < indices; ++i) {
    names.push_back(fmt::format("index{}", i));
    arguments.push_back({Arg::Kind::Read, "uint8", names.back()});
  }
  arguments.push_back({Arg::Kind::Write, "int64", "faults"});
  arguments.push_back(
      {Arg::Kind::Inline, fmt::format("IndexedLaunch<{}, {}>", indices, axes), "launch"});
  const bool gathers = copy == IndexedCopy::Gather;
  constexpr std::array structs{"Add", "Multiply", "Maximum", "Minimum"};
  const std::string mover =
      combine ? fmt::format("Combine<op::{}, {}>", structs[static_cast<std::size_t>(combine->op)],
                            kernel_type(combine->dtype))
              : "Overwrite";
  return {.label = combine
                       ? fmt::format("scatter_{}_{}", name_of(combine->op), name_of(combine->dtype))
                   : gathers ? "gather"
                             : "scatter",
          .header = "indexed.h",
          .arguments = std::move(arguments),
          .max_threads = group_threads,
          .call = fmt::format("copy_indexed<{}, {}>(context, memory, source, target, "
                              "IndexBuffers<{}>{{{{{}}}}}, faults, launch)",
                              !gathers, mover, indices, fmt::join(names, ", "))};
}

}  // namespace ferrule::detail
