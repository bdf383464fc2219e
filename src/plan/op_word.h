// What a tape's key has of a node's op, in one word.
#pragma once

#include <cstdint>

#include "graph/node.h"

namespace ferrule::detail {

/// Which op of its kind a node is, where a plan may depend on that.
inline std::uint32_t op_code(Kind kind, const Node& node) {
  if (kind == Kind::Map) return static_cast<std::uint32_t>(node.as<MapAttributes>().op);
  if (kind == Kind::Reduce) return static_cast<std::uint32_t>(node.as<ReduceAttributes>().op);
  if (kind == Kind::ArgReduce) {
    const auto [op, axis] = node.as<ArgReduceAttributes>();
    return static_cast<std::uint32_t>(op) | axis << 1;
  }
  if (kind == Kind::Gather) return static_cast<std::uint32_t>(node.places().out_of_bounds);
  if (kind == Kind::Scatter) {
    const auto& scatter = node.as<ScatterAttributes>();
    return static_cast<std::uint32_t>(scatter.out_of_bounds) |
           static_cast<std::uint32_t>(scatter.op) << 2;
  }
  return kind == Kind::Composite ? node.as<CompositeAttributes>().parameters.index() : 0;
}

/// Its kind on the tape, dtype, rank, op and device, in the lowest 29 bits.
inline std::uint32_t op_word(Kind kind, const Node& node) {
  static_assert(static_cast<int>(Kind::Replaced) < 32 && map_ops.size() <= 128 &&
                dtype_table.size() <= 16);
  const std::uint32_t word = static_cast<std::uint32_t>(kind) |
                             static_cast<std::uint32_t>(node.dtype) << 5 |
                             static_cast<std::uint32_t>(node.shape.size()) << 9;
  // Where an input came from, and whether it may be overwritten, is settled when it is bound.
  if (kind == Kind::Input) return word;
  const std::uint32_t device = node.device.type == DeviceType::Cpu ? 0 : 1 + node.device.index;
  return word | op_code(kind, node) << 15 | device << 22;
}

}  // namespace ferrule::detail
