// Random numbers: the same from the same seed on every device. 16-bit floats are the float32
// numbers, rounded once. See docs/mlx.md for where they are MLX's.
//
// A key is a uint32 array of shape (2). A call with no key takes the next one from the calling
// thread's state, when it is called and not when its result is evaluated. Parameters broadcast to
// the result's shape. They are not for secrets.
#pragma once

#include <cstdint>
#include <optional>

#include "ferrule/ops/arguments.h"

namespace ferrule::random {

using Key = std::optional<Array>;

/// Until this is called, a thread's state comes from the system's entropy.
void seed(std::uint64_t value);
/// The calling thread's state, as a key.
Array state();
/// Evaluates the key.
void set_state(const Array& key);
Array key(std::uint64_t seed);
/// `count` new keys, as the rows of an array.
Array split(const Array& key, std::int64_t count = 2, StreamOrDevice where = {});

/// At least `low` and less than `high`. float64 gets 53 random bits.
Array uniform(ArrayOrScalar low = 0, ArrayOrScalar high = 1, const Shape& shape = {},
              Dtype dtype = Dtype::Float32, const Key& key = {}, StreamOrDevice where = {});
/// complex64 has a variance of 1 in all, half of it in each part.
Array normal(const Shape& shape = {}, Dtype dtype = Dtype::Float32,
             std::optional<ArrayOrScalar> mean = {}, std::optional<ArrayOrScalar> scale = {},
             const Key& key = {}, StreamOrDevice where = {});
/// A standard normal, kept between two bounds. The shape is by default theirs.
Array truncated_normal(ArrayOrScalar lower, ArrayOrScalar upper,
                       const std::optional<Shape>& shape = {}, Dtype dtype = Dtype::Float32,
                       const Key& key = {}, StreamOrDevice where = {});
Array gumbel(const Shape& shape = {}, Dtype dtype = Dtype::Float32, const Key& key = {},
             StreamOrDevice where = {});
Array laplace(const Shape& shape = {}, Dtype dtype = Dtype::Float32, double mean = 0,
              double scale = 1, const Key& key = {}, StreamOrDevice where = {});

/// From `low` to `high - 1`, which must fit the dtype, each with the same chance.
Array randint(ArrayOrScalar low, ArrayOrScalar high, const Shape& shape = {},
              Dtype dtype = Dtype::Int32, const Key& key = {}, StreamOrDevice where = {});
/// True with probability `p`, whose shape is the default.
Array bernoulli(ArrayOrScalar p = 0.5, const std::optional<Shape>& shape = {}, const Key& key = {},
                StreamOrDevice where = {});

/// uint32 classes along `axis`, with probabilities softmax(logits). The other axes broadcast to
/// `shape`, and are its default.
Array categorical(const Array& logits, int axis = -1, const std::optional<Shape>& shape = {},
                  const Key& key = {}, StreamOrDevice where = {});
/// `count` samples of each distribution, along a new last axis.
Array categorical_samples(const Array& logits, int axis, std::int64_t count, const Key& key = {},
                          StreamOrDevice where = {});

/// 0 to `count - 1` in a random order, as uint32.
Array permutation(std::int64_t count, const Key& key = {}, StreamOrDevice where = {});
Array permutation(const Array& a, int axis = 0, const Key& key = {}, StreamOrDevice where = {});

}  // namespace ferrule::random
