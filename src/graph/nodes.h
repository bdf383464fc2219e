// The one way to make each kind of node.
//
// These take arguments that the ops have checked, promoted and normalised (axes are not negative);
// they check only that the result's rank and size can be represented. They handle empty arrays, and
// insert a copy where a kernel needs another layout.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>

#include "graph/op.h"

namespace ferrule::detail {

/// Every element is `value`. It takes no memory unless it is evaluated itself.
Array make_constant(Scalar value, const Shape& shape, DeviceId device);
/// 0, 1, ..., count - 1, as int32 or int64. It takes no memory unless it is evaluated itself.
Array make_iota(std::int64_t count, Dtype dtype, DeviceId device);
/// The value of an array that `make_constant` made, so that ops can fold casts of it.
std::optional<Scalar> constant_value(const Array& a);

/// The inputs broadcast to `shape` by themselves; they need no Broadcast node.
Array make_map(MapOp op, Dtype dtype, const Shape& shape, std::span<const Array> inputs,
               DeviceId device);
/// Takes over the two handles, which spares their counts four atomic updates.
Array make_map(MapOp op, Dtype dtype, const Shape& shape, Array a, Array b, DeviceId device);
/// `a` itself if it is dense and row-major, and otherwise a copy that is.
Array make_contiguous(const Array& a, DeviceId device);

/// The same, and its first element is aligned to 16 bytes, as vendors' libraries want it.
Array make_aligned(const Array& a, DeviceId device);

/// Reduced axes stay, with size 1. Max and Min need them not to be empty.
Array make_reduce(ReduceOp op, const Array& a, const Axes& axes, DeviceId device);
Axes reduced_axes(const Op& reduce);
/// uint32. The axis stays, with size 1, and is not empty.
Array make_arg_reduce(ArgReduceOp op, const Array& a, int axis, DeviceId device);

/// `op` accepts the dtype of `a`.
Array make_scan(ScanOp op, const Array& a, int axis, bool reverse, bool inclusive, DeviceId device);
/// uint32, along the last axis, which is no longer than that can count. Not for complex64.
Array make_arg_sort(const Array& a, DeviceId device);
/// The values in that order, for a device that has a kernel for them.
Array make_sort(const Array& a, DeviceId device);

// Views share the memory of `a`. A reshape that cannot do so copies on `device`.
Array make_reshape(const Array& a, const Shape& shape, DeviceId device);
Array make_mark(const Array& a, Mark mark);
Array make_call_result(const Array& a, const Array& call, std::size_t index);
Array make_transpose(const Array& a, const Axes& order);
Array make_broadcast(const Array& a, const Shape& shape);
/// Any elements of the storage of `a`, which the caller has checked to be inside it and aligned.
/// The offset counts from the first element of `a`, in bytes.
Array make_alias(const Array& a, Dtype dtype, const Shape& shape, const Strides& strides,
                 std::int64_t offset_bytes = 0);
/// Whether the first element of `a` is known to lie at a multiple of `bytes`, which is at most 16.
bool is_aligned(const Array& a, std::size_t bytes);

/// Along each axis, the `shape[i]` indices `starts[i] + j * steps[i]`, all in range.
struct Window {
  Shape starts;
  Shape steps;
  Shape shape;
};
/// Of a Slice or a SliceUpdate.
Window window_of(const Op& op, const Shape& shape);
Array make_slice(const Array& a, const Window& window);
/// `update` has the dtype of `a`, and broadcasts to the window's shape.
Array make_slice_update(const Array& a, const Array& update, const Window& window, DeviceId device);

/// A Concatenate of more is not fused with anything.
inline constexpr std::size_t most_fused_parts = 8;
/// The parts have one dtype, and one shape apart from `axis`.
Array make_concatenate(std::span<const Array> parts, int axis, DeviceId device);

/// The elements of a table that a Gather or a Scatter reaches. See GatherAttributes.
struct Indexing {
  Shape shape;  ///< The domain.
  /// At most 16, of int32, uint32 or int64; each broadcasts to `shape`.
  std::span<const Array> indices;
  Axes indexed_axes;
  Axes walked_axes;
  bool is_distinct = false;  ///< A promise that no two points reach one element.
  OutOfBounds out_of_bounds = OutOfBounds::Ignore;
};
/// Of a Gather or a Scatter with these inputs.
Indexing indexing_of(const Op& op, std::span<const Array> inputs);
Array make_gather(const Array& table, const Indexing& indexing, DeviceId device);
/// `updates` has the table's dtype, and broadcasts to the domain. `combine` is for elements of 4 or
/// 8 bytes that it accepts.
Array make_scatter(const Array& table, const Array& updates, const Indexing& indexing,
                   DeviceId device, std::optional<ReduceOp> combine = {});

/// Real floating operands of one dtype and of rank 2 or more, whose leading axes broadcast to those
/// of `shape`, the result's.
/// `dtype` is that of the operands. After rewriting, it may also be float32 for 16-bit ones.
Array make_matmul(const Array& a, const Array& b, Dtype dtype, const Shape& shape, DeviceId device);

/// As `custom_op`, for a kernel that may throw because of the values that it meets.
std::vector<Array> make_fallible_op(std::string name, std::span<const Array> inputs,
                                    std::span<const ArraySpec> outputs, RecordOp record,
                                    DeviceId device);

/// Elements that are kept outside any device, as in a file.
class Source;
/// Row-major elements that are fetched when they are first needed.
Array make_load(std::shared_ptr<const Source> source, const Shape& shape, Dtype dtype,
                DeviceId device);

}  // namespace ferrule::detail
