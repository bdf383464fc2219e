// The submodule `fast`.
#include "ferrule/fast.h"

#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "ferrule/error.h"

namespace ferrule::python {
namespace {

using OptionalArray = std::optional<Array>;

fast::AttentionMask read_mask(nb::handle mask) {
  if (mask.is_none()) return {};
  if (const Array* array = as_array(mask)) return *array;
  if (PyUnicode_Check(mask.ptr()) && PyUnicode_CompareWithASCIIString(mask.ptr(), "causal") == 0) {
    return fast::CausalMask{};
  }
  throw InvalidArgument(
      "scaled_dot_product_attention: the mask must be None, 'causal' or an array.");
}

fast::RopeOffset read_offset(nb::handle offset) {
  if (const Array* array = as_array(offset)) return *array;
  return to_integer(offset);
}

}  // namespace

void bind_fast(nb::module_& core) {
  nb::module_ m = core.def_submodule(
      "fast", "The building blocks of a transformer. 16-bit inputs are computed in float32.");
  bind_custom_kernels(m);
  m.def(
      "rms_norm",
      [](const Array& x, const OptionalArray& weight, double eps, StreamArgument s) {
        return fast::rms_norm(x, weight, eps, s);
      },
      "x"_a, "weight"_a.none(), "eps"_a, nb::kw_only(), stream_keyword(),
      "x / sqrt(mean(x ** 2) + eps) * weight, over the last axis.");
  m.def(
      "layer_norm",
      [](const Array& x, const OptionalArray& weight, const OptionalArray& bias, double eps,
         StreamArgument s) { return fast::layer_norm(x, weight, bias, eps, s); },
      "x"_a, "weight"_a.none(), "bias"_a.none(), "eps"_a, nb::kw_only(), stream_keyword(),
      "(x - mean(x)) / sqrt(var(x) + eps) * weight + bias, over the last axis.");
  m.def(
      "cross_entropy",
      [](const Array& logits, const Array& targets, StreamArgument s) {
        return fast::cross_entropy(logits, targets, s);
      },
      "logits"_a, "targets"_a, nb::kw_only(), stream_keyword(),
      "-log softmax(logits) at the targets, along the last axis, in float32 or float64.\n\n"
      "It is one kernel, and so is its gradient. A target out of range gives NaN.");
  m.def(
      "gated_delta_update",
      [](const Array& q, const Array& k, const Array& v, const Array& decay, const Array& rate,
         const OptionalArray& state, const OptionalArray& mask, StreamArgument s) {
        const auto [outputs, last] = fast::gated_delta_update(q, k, v, decay, rate, state, mask, s);
        return std::vector{outputs, last};
      },
      "q"_a, "k"_a, "v"_a, "gamma"_a, "beta"_a, "initial_state"_a = nb::none(),
      "mask"_a = nb::none(), stream_keyword(),
      "The outputs of a gated delta network, and its last state in float32.\n\n"
      "At each position a head's state S becomes gamma S, then S + beta (v - S k) k.T, and gives S "
      "q. "
      "q, k and v are (batch, positions, heads, features); v may have a multiple of the heads. "
      "Where `mask` is False, S stays and the output is 0.");
  m.def(
      "gated_linear_attention",
      [](const Array& q, const Array& k, const Array& v, const Array& decay,
         const OptionalArray& state, const OptionalArray& mask,
         const std::optional<fast::LowRank>& low_rank, StreamArgument s) {
        return fast::gated_linear_attention(q, k, v, decay, state, mask, low_rank, s);
      },
      "q"_a, "k"_a, "v"_a, "gamma"_a, "initial_state"_a = nb::none(), "mask"_a = nb::none(),
      nb::kw_only(), "low_rank"_a = nb::none(), stream_keyword(),
      "The outputs of gated linear attention, and its last state in float32.\n\n"
      "At each position a head's state S becomes gamma S + v k.T, and gives S q. With "
      "`low_rank=(a, b)`, both in the shape of k, it gains S a b.T too, as in RWKV-7. The rest is "
      "as "
      "for `gated_delta_update`.");
  m.def(
      "state_space_scan",
      [](const Array& x, const Array& step, const Array& a, const Array& b, const Array& c,
         const OptionalArray& state, const OptionalArray& mask,
         StreamArgument s) { return fast::state_space_scan(x, step, a, b, c, state, mask, s); },
      "x"_a, "dt"_a, "A"_a, "B"_a, "C"_a, "initial_state"_a = nb::none(), "mask"_a = nb::none(),
      nb::kw_only(), stream_keyword(),
      "The outputs of Mamba's selective scan, and its last state in float32.\n\n"
      "At each position a head's state S becomes exp(dt A) S + dt x B.T, and gives S C. x is "
      "(batch, "
      "positions, heads, features), dt is (batch, positions, heads), and B and C are (batch, "
      "positions, groups, states). A is (heads,) as in Mamba-2, or (heads, states) as in Mamba-1. "
      "Where `mask` is False, S stays and the output is 0.");
  m.def(
      "rope",
      [](const Array& x, std::int64_t dims, bool traditional, std::optional<float> base,
         float scale, nb::handle offset, const OptionalArray& frequencies, StreamArgument s) {
        return fast::rope(x, dims, traditional, base, scale, read_offset(offset), frequencies, s);
      },
      "a"_a, "dims"_a, nb::kw_only(), "traditional"_a, "base"_a.none(), "scale"_a, "offset"_a,
      "freqs"_a = nb::none(), stream_keyword(),
      "Rotary position embedding of the first `dims` features of (batch, ..., positions, "
      "features).\n\n"
      "Pair i turns by (offset + position) * scale / freqs[i]. Give `freqs`, or `base` for "
      "base ** (2 * i / dims). Pairs are neighbours if `traditional`, and otherwise dims / 2 "
      "apart. "
      "`offset` is an integer, or an array with one for all or for each of the batch.");
  m.def(
      "scaled_dot_product_attention",
      [](const Array& q, const Array& k, const Array& v, float scale, std::int64_t window_size,
         nb::handle mask, const OptionalArray& sinks, bool force_fused, StreamArgument s) {
        return fast::scaled_dot_product_attention(q, k, v, scale, read_mask(mask), sinks,
                                                  {window_size, force_fused}, s);
      },
      "q"_a, "k"_a, "v"_a, nb::kw_only(), "scale"_a, "window_size"_a = -1, "mask"_a = nb::none(),
      "sinks"_a = nb::none(), "force_fused"_a = false, stream_keyword(),
      "softmax(scale * q @ k.T + mask) @ v, for shapes (batch, heads, positions, features).\n\n"
      "Several query heads may share a head of k and v. The mask is 'causal' (with the last query "
      "at the last key), a bool array in which True keeps a key, or an array to add. With "
      "`window_size`, a query sees only the keys that are fewer places away than that. `sinks` has "
      "a score for each query head that joins the softmax and has no value. A query with no key "
      "gives zeros. With `force_fused`, one kernel runs it even where separate ops would be "
      "quicker, and it raises if there is none.");
}

}  // namespace ferrule::python
