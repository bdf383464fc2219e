// Putting one's own dispatches into the lazy graph.
#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "ferrule/array.h"
#include "ferrule/command_buffer.h"
#include "ferrule/device.h"

namespace ferrule {

struct ArraySpec {
  Shape shape;
  Dtype dtype;
};

/// Records an op's dispatches. Each argument leads to the first element of a row-major array. It
/// runs during `eval`, perhaps more than once, and must not evaluate arrays.
using RecordOp = std::function<void(const Device& device, CommandBuffer& commands,
                                    std::span<const Arg> inputs, std::span<const Arg> outputs)>;

/// One lazy node with several outputs. They are computed together, and it is never merged with
/// another node.
std::vector<Array> custom_op(std::string name, std::span<const Array> inputs,
                             std::span<const ArraySpec> outputs, RecordOp record,
                             StreamOrDevice where = {});

}  // namespace ferrule
