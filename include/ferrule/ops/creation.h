// Ops that make an array from a description. None takes memory unless it is evaluated itself.
#pragma once

#include <cstdint>
#include <optional>

#include "ferrule/ops/arguments.h"

namespace ferrule {

/// `value` broadcast to `shape`. The dtype is by default the value's.
Array full(const Shape& shape, ArrayOrScalar value, std::optional<Dtype> dtype = {},
           StreamOrDevice where = {});
Array zeros(const Shape& shape, Dtype dtype = Dtype::Float32, StreamOrDevice where = {});
Array ones(const Shape& shape, Dtype dtype = Dtype::Float32, StreamOrDevice where = {});
/// The same as `zeros`: no array has undefined elements.
Array empty(const Shape& shape, Dtype dtype = Dtype::Float32, StreamOrDevice where = {});

// These take the shape of `a`, and by default its dtype.
Array full_like(const Array& a, ArrayOrScalar value, std::optional<Dtype> dtype = {},
                StreamOrDevice where = {});
Array zeros_like(const Array& a, std::optional<Dtype> dtype = {}, StreamOrDevice where = {});
Array ones_like(const Array& a, std::optional<Dtype> dtype = {}, StreamOrDevice where = {});
Array empty_like(const Array& a, std::optional<Dtype> dtype = {}, StreamOrDevice where = {});

/// start, start + step, ... short of `stop`. By default float32 if any of the three is a float,
/// and otherwise int32, or int64 if that is too narrow.
Array arange(Scalar start, Scalar stop, Scalar step = 1, std::optional<Dtype> dtype = {},
             StreamOrDevice where = {});
Array arange(Scalar stop, std::optional<Dtype> dtype = {}, StreamOrDevice where = {});
/// `count` evenly spaced values from `start`; with `endpoint`, the last is `stop`.
Array linspace(double start, double stop, std::int64_t count = 50, bool endpoint = true,
               Dtype dtype = Dtype::Float32, StreamOrDevice where = {});

// Diagonal `k` is above the main one if it is positive. A matrix is square by default.

/// Ones on diagonal `k`.
Array eye(std::int64_t rows, std::optional<std::int64_t> columns = {}, std::int64_t k = 0,
          Dtype dtype = Dtype::Float32, StreamOrDevice where = {});
Array identity(std::int64_t rows, Dtype dtype = Dtype::Float32, StreamOrDevice where = {});
/// Ones on and below diagonal `k`.
Array tri(std::int64_t rows, std::optional<std::int64_t> columns = {}, std::int64_t k = 0,
          Dtype dtype = Dtype::Float32, StreamOrDevice where = {});
/// `a` with zeros above diagonal `k` of its last two axes.
Array tril(const Array& a, std::int64_t k = 0, StreamOrDevice where = {});
/// `a` with zeros below diagonal `k` of its last two axes.
Array triu(const Array& a, std::int64_t k = 0, StreamOrDevice where = {});

}  // namespace ferrule
