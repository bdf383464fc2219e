// Making a node's op again, on other inputs.
#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include "graph/node.h"
#include "graph/nodes.h"

namespace ferrule::detail {

/// A node without its inputs.
struct Op {
  Kind kind;
  std::uint8_t code;
  Dtype dtype;
  DeviceId device;
  Shape shape;
  SmallVector<std::int64_t, 4> attributes = {};
  std::shared_ptr<const Payload> payload = {};

  template <typename T>
  [[nodiscard]] const T& payload_as() const {
    return static_cast<const T&>(*payload);
  }
  [[nodiscard]] bool has_several_results() const {
    return kind == Kind::Custom || kind == Kind::Call;
  }

  // The attributes of some kinds.
  [[nodiscard]] Axes reduced_axes() const;
  [[nodiscard]] Window window(const Shape& window_shape) const;
  [[nodiscard]] Indexing indexing(const Shape& domain, std::span<const Array> indices) const;
};

/// Of a node that still has its inputs.
Op op_of(const Node& node);

/// The op on inputs of the dtypes and shapes that it had, in any layout.
Array apply_one(const Op& op, std::span<const Array> inputs);

}  // namespace ferrule::detail
