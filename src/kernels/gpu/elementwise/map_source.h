// Writes a program's Maps as device code, for any kernel that runs some. That code works on
// `Vector<T, Lanes>` values, and needs "ferrule/gpu/maps.h".
#pragma once

#include <functional>
#include <span>
#include <string>
#include <string_view>

#include "kernels/program.h"

namespace ferrule::detail {

/// The expression of the Map `map`. `lanes` is a constant expression, and `value` names the result
/// of an earlier instruction.
std::string map_expression(const Program& program, int map, std::string_view lanes,
                           const std::function<std::string(int)>& value);

/// A function that computes the instructions `outputs` from `inputs`, with only Maps and Scalars
/// between them. Levels are ignored. An output that is a Store gives what it would store.
///
///     template <int Lanes>
///     void name(Vector<T, Lanes> input..., FERRULE_THREAD Vector<T, Lanes>& output...,
///               FERRULE_CONSTANT uint64* scalars)
///
/// `scalars` are those of the launch. The function has no side effect, so it may be given any
/// lanes.
std::string maps_function(const Program& program, std::string_view name,
                          std::span<const int> inputs, std::span<const int> outputs);

/// The same for a whole program. The outputs are its Stores and the inputs its other operands, both
/// in the order of their slots.
std::string maps_function(const Program& program, std::string_view name);

}  // namespace ferrule::detail
