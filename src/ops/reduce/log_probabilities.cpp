// log_softmax, and the loss that is made of it.
#include <limits>

#include "ferrule/activations.h"
#include "ferrule/fast.h"
#include "ferrule/ops.h"
#include "graph/trace.h"
#include "ops/checks.h"
#include "ops/indexing/gathers.h"
#include "runtime/device_scope.h"

namespace ferrule {

using namespace detail;

namespace {

/// The logsumexp in two terms, as their sum would round the second away. Where all logits are -inf,
/// both are 0.
struct LogNormalizer {
  Array shift;  ///< The largest logit.
  Array rest;
};

LogNormalizer log_normalizer(const Array& logits, int axis) {
  const Array largest = max(stop_gradient(logits), axis, true);
  const Array is_impossible = largest == -std::numeric_limits<double>::infinity();
  const Array shift = where(is_impossible, 0, largest);
  return {shift, log(sum(exp(logits - shift), axis, true) + is_impossible)};
}

/// One pass over the logits as they are stored. The formula's own gradient would keep their
/// exponentials in float32. The outputs are the loss and the two terms of the normalizer.
Arrays cross_entropy_vjp(const Arrays& primals, const Arrays& cotangents, const Arrays& outputs) {
  const std::int64_t count = primals[0].shape(-1);
  const Array wrapped = where(primals[1] < 0, primals[1] + count, primals[1]);
  // Only a NaN loss can be of a class out of range. Asking puts these ops in the forward kernel.
  const Array classes = where(isnan(outputs[0]) && wrapped >= count, Array(-1), wrapped);
  // Or the cast would be merged with the forward pass's, and stored.
  const Array x = astype(make_mark(primals[0], Mark::Barrier), outputs[0].dtype());
  const Array shares = exp(x - outputs[1] - outputs[2]);
  const Array slopes = (shares - (arange(count, classes.dtype()) == classes)) * cotangents[0];
  return {where(classes >= 0, slopes, 0), zeros_like(classes)};
}

}  // namespace

Array nn::log_softmax(const Array& x, int axis, StreamOrDevice where) {
  const DeviceScope scope(where);
  checked_axis("log_softmax", axis, x.ndim());
  const Dtype dtype = inexact_dtype(x.dtype());
  if (x.size() == 0) return astype(x, dtype);
  const Array wide = astype(x, working_dtype(dtype));
  const auto [shift, rest] = log_normalizer(wide, axis);
  // If it shared `x - shift` with the sum, that would be stored wherever the two do not fuse.
  return astype((0 - rest) - (shift - wide), dtype);
}

Array fast::cross_entropy(const Array& logits, const Array& targets, StreamOrDevice stream) {
  constexpr std::string_view op = "cross_entropy";

  const DeviceScope scope(stream);
  const Shape& shape = logits.shape();
  if (shape.empty() || targets.shape() != Shape(shape.begin(), shape.end() - 1)) {
    refuse(op, "the targets need the shape of the logits without their last axis, but {} meets {}.",
           targets.shape(), shape);
  }
  if (logits.dtype() == Dtype::Complex64) refuse(op, "the logits must be real.");
  const Dtype dtype = working_dtype(logits.dtype());
  const Array classes = expand_dims(as_indices(op, targets, default_device()), -1);
  if (logits.size() == 0)
    return full(targets.shape(), std::numeric_limits<double>::quiet_NaN(), dtype);

  const Array x = astype(logits, dtype);
  const auto [shift, rest] = log_normalizer(x, -1);
  const Array& primal = is_floating(logits.dtype()) ? logits : x;
  // A class out of range is how a caller ignores a row, so the checker must not see it gathered.
  const Array is_valid = are_in_range({shape.back()}, {classes.shape(), {&classes, 1}, {0}, {}});
  const Array picked = astype(take_along_axis(primal, where(is_valid, classes, 0)), dtype);
  const Array loss =
      where(is_valid, (shift - picked) + rest, std::numeric_limits<double>::quiet_NaN());
  return squeeze(with_rules({primal, classes}, {loss, shift, rest}, {cross_entropy_vjp}).front(),
                 -1);
}

}  // namespace ferrule
