// The submodule `random`.
#include "ferrule/random.h"

#include "bindings.h"
#include "ferrule/error.h"
#include "ferrule/linalg.h"

namespace ferrule::python {
namespace {

using random::Key;
using OptionalDtype = std::optional<Dtype>;

/// Stands for the state of whichever thread reads it.
struct RandomState {};

std::optional<Shape> optional_shape(ShapeArgument shape) {
  if (shape.object.is_none()) return std::nullopt;
  return Shape(shape);
}

Array normal(ShapeArgument shape, OptionalDtype dtype, OperandArgument loc, OperandArgument scale,
             const Key& key, StreamArgument s) {
  std::optional<Operand> mean;
  std::optional<Operand> deviation;
  if (!loc.object.is_none()) mean.emplace(loc.object);
  if (!scale.object.is_none()) deviation.emplace(scale.object);
  return random::normal(shape, dtype.value_or(Dtype::Float32), mean, deviation, key, s);
}

Array categorical(const Array& logits, int axis, ShapeArgument shape,
                  std::optional<std::int64_t> count, const Key& key, StreamArgument s) {
  if (!count) return random::categorical(logits, axis, optional_shape(shape), key, s);
  if (!shape.object.is_none())
    throw InvalidArgument("categorical: give shape or num_samples, not both.");
  return random::categorical_samples(logits, axis, *count, key, s);
}

Array permutation(nb::handle x, int axis, const Key& key, StreamArgument s) {
  if (const Array* array = as_array(x)) return random::permutation(*array, axis, key, s);
  return random::permutation(to_integer(x), key, s);
}

/// A subclass of `array`, an assignment to which sets the calling thread's state.
nb::object state_key_class(const nb::module_& m) {
  const nb::handle base(reinterpret_cast<PyObject*>(array_type));
  nb::dict members;
  members["__module__"] = m.attr("__name__");
  members["__setitem__"] = nb::cpp_function(
      [](nb::handle self, nb::handle index, nb::handle value) {
        const nb::object key = nb::cast(nb::cast<Array>(self));
        // A temporary would be refused.
        // NOLINTNEXTLINE(performance-unnecessary-copy-initialization)
        const nb::object named = key;
        named[index] = value;
        call_without_gil(random::set_state, Array(*as_array(key)));
        *as_array(self) = *as_array(key);
      },
      nb::is_method(), "key"_a.none(), "value"_a,
      nb::sig("def __setitem__(self, key: object, value: object) -> None"));
  return base.type()("_StateKey", nb::make_tuple(base), members);
}

void bind_keys(nb::module_& m) {
  m.attr("_StateKey") = state_key_class(m);
  nb::class_<RandomState>(m, "_RandomState", "A sequence of one key: the calling thread's state.")
      .def("__len__", [](const RandomState&) { return 1; })
      .def("__getitem__",
           [key_class = nb::handle(m.attr("_StateKey"))](const RandomState&, std::int64_t index) {
             if (index != 0 && index != -1) throw OutOfRange("random.state has only one element.");
             return key_class(random::state());
           });
  m.attr("state") = RandomState{};
  m.def("seed", &random::seed, "seed"_a, "Sets the calling thread's state.");
  m.def("key", &random::key, "seed"_a, "The key of a seed. The same key gives the same numbers.");
  m.def(
      "split",
      [](const Array& key, std::int64_t count, StreamArgument s) {
        return random::split(key, count, s);
      },
      "key"_a, "num"_a = 2, stream_keyword(),
      "New keys that are independent, as the rows of an array.");
}

}  // namespace

void bind_random(nb::module_& core) {
  nb::module_ m = core.def_submodule(
      "random",
      "Random numbers. A call with no key takes the next one from the calling thread's state.");
  bind_keys(m);
  const auto shape = "shape"_a = nb::tuple();
  const auto floats = "dtype"_a.none() = Dtype::Float32;
  const auto key = "key"_a = nb::none();
  m.def(
      "uniform",
      [](OperandArgument low, OperandArgument high, ShapeArgument sizes, OptionalDtype dtype,
         const Key& k, StreamArgument s) {
        return random::uniform(Operand(low.object), Operand(high.object), sizes,
                               dtype.value_or(Dtype::Float32), k, s);
      },
      "low"_a = 0, "high"_a = 1, shape, floats, key, stream_keyword(),
      "Floats that are at least `low` and less than `high`.");
  m.def("normal", &normal, shape, floats, "loc"_a = nb::none(), "scale"_a = nb::none(), key,
        stream_keyword(), "Normal numbers, by default of mean 0 and standard deviation 1.");
  m.def(
      "truncated_normal",
      [](OperandArgument lower, OperandArgument upper, ShapeArgument sizes, OptionalDtype dtype,
         const Key& k, StreamArgument s) {
        return random::truncated_normal(Operand(lower.object), Operand(upper.object),
                                        optional_shape(sizes), dtype.value_or(Dtype::Float32), k,
                                        s);
      },
      "lower"_a, "upper"_a, "shape"_a = nb::none(), floats, key, stream_keyword(),
      "Standard normal numbers, kept between two bounds.");
  m.def(
      "gumbel",
      [](ShapeArgument sizes, OptionalDtype dtype, const Key& k, StreamArgument s) {
        return random::gumbel(sizes, dtype.value_or(Dtype::Float32), k, s);
      },
      shape, floats, key, stream_keyword(), "Standard Gumbel numbers: -log(-log(u)).");
  m.def(
      "laplace",
      [](ShapeArgument sizes, OptionalDtype dtype, double loc, double scale, const Key& k,
         StreamArgument s) {
        return random::laplace(sizes, dtype.value_or(Dtype::Float32), loc, scale, k, s);
      },
      shape, floats, "loc"_a = 0.0, "scale"_a = 1.0, key, stream_keyword(),
      "Numbers whose density is proportional to exp(-|x - loc| / scale).");
  m.def(
      "randint",
      [](OperandArgument low, OperandArgument high, ShapeArgument sizes, OptionalDtype dtype,
         const Key& k, StreamArgument s) {
        return random::randint(Operand(low.object), Operand(high.object), sizes,
                               dtype.value_or(Dtype::Int32), k, s);
      },
      "low"_a, "high"_a, shape, "dtype"_a.none() = Dtype::Int32, key, stream_keyword(),
      "Integers from `low` to `high - 1`, each with the same chance.");
  m.def(
      "bernoulli",
      [](OperandArgument p, ShapeArgument sizes, const Key& k, StreamArgument s) {
        return random::bernoulli(Operand(p.object), optional_shape(sizes), k, s);
      },
      "p"_a = 0.5, "shape"_a = nb::none(), key, stream_keyword(), "True with probability `p`.");
  m.def(
      "categorical", &categorical, "logits"_a, "axis"_a = -1, "shape"_a = nb::none(),
      "num_samples"_a = nb::none(), key, stream_keyword(),
      "Classes along an axis, with probabilities softmax(logits). `num_samples` adds a last axis.");
  m.def(
      "multivariate_normal",
      [](const Array& mean, const Array& covariance, ShapeArgument sizes, OptionalDtype dtype,
         const Key& k, StreamArgument s) {
        if (dtype && dtype != Dtype::Float32)
          throw InvalidArgument("multivariate_normal: the dtype must be float32.");
        return random::multivariate_normal(mean, covariance, sizes, k, s);
      },
      "mean"_a, "cov"_a, shape, floats, key, stream_keyword(),
      "Normal vectors along a last axis, with this mean and covariance.");
  m.def("permutation", &permutation, "x"_a, "axis"_a = 0, key, stream_keyword(),
        "An array shuffled along an axis, or for an int, the numbers below it in a random order.");
}

}  // namespace ferrule::python
