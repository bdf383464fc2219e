// What only C++ callers meet. The values of the ops are tested from Python, against NumPy.
#include <doctest/doctest.h>

#include <cstdint>
#include <iomanip>
#include <sstream>
#include <type_traits>
#include <vector>

#include "ferrule/ferrule.h"

namespace ferrule {
namespace {

using Floats = std::vector<float>;
using Integers = std::vector<std::int32_t>;

TEST_CASE("operators take a number of any C++ type as weak, on either side") {
  const Array halves = astype(Array{1.0F, 2.0F}, Dtype::Float16);
  const Array result = 1 - halves * 0.5 / std::uint64_t{2};
  CHECK(result.dtype() == Dtype::Float16);
  CHECK(astype(result, Dtype::Float32).to_vector<float>() == Floats{0.75F, 0.5F});

  Array counts = arange(4);
  counts += 1;
  CHECK(where(counts > 1 && counts != 4, counts << 1, -counts).to_vector<std::int32_t>() ==
        Integers{-1, 4, 6, -4});
  CHECK((counts * 0.5).dtype() == Dtype::Float32);
  CHECK_THROWS_AS(astype(counts, Dtype::UInt8) + 300, InvalidArgument);
}

TEST_CASE("a reduction takes no axis, one or several") {
  const Array a = reshape(arange(24), {2, 3, -1});
  CHECK(sum(a).item<int>() == 276);
  CHECK(sum(a, -1).shape() == Shape{2, 3});
  CHECK(sum(a, {0}, true).shape() == Shape{1, 3, 4});
  CHECK(max(a, {0, 2}).to_vector<std::int32_t>() == Integers{15, 19, 23});
  CHECK_THROWS_AS(sum(a, 3), OutOfRange);
}

TEST_CASE("arrays are indexed with brackets, and printed") {
  const Array a = reshape(arange(12), {3, 4});
  CHECK(a[1][-1].item<int>() == 7);
  CHECK(to_string(a[{Slice{.stop = 2}, 0}]) == "array([0, 4], dtype=int32)");
  CHECK(a[Array{2, 0}][{Ellipsis{}, NewAxis{}}].shape() == Shape{2, 4, 1});
  static_assert(!std::is_assignable_v<Array, Array>, "`a[0] = b` would be lost");
  std::ostringstream out;
  out << nn::relu(Array{-1.0F, 0.5F}) << std::fixed << std::setprecision(2)
      << nn::silu(Array(1.0F));
  CHECK(out.str() == "array([0, 0.5], dtype=float32)array(0.73, dtype=float32)");
  CHECK(version().find('.') != std::string_view::npos);
}

TEST_CASE("subscripts are written as lists") {
  const Array a = reshape(arange(12), {3, 4});
  CHECK(get_items(a, {-1, Slice{.step = -2}}).to_vector<std::int32_t>() == Integers{11, 9});
  CHECK(get_items(a, {Ellipsis{}, NewAxis{}, Array{0, 3}}).shape() == Shape{3, 1, 2});
  CHECK(sum(set_items(a, {Slice{1}}, 0)).item<int>() == 6);
  CHECK(sum(a).item<int>() == 66);
}

TEST_CASE("an index out of range throws wherever its result is read") {
  const Array bad = take(arange(3), Array{1, 3});
  async_eval(bad);
  CHECK_THROWS_AS(eval(bad + 1), OutOfRange);
  CHECK_THROWS_AS((void)bad.host_view(), OutOfRange);
  CHECK_THROWS_AS((void)bad.device_view(), OutOfRange);
}

TEST_CASE("a write through a view reaches no op or copy that is made after it") {
  Array a{1.0F, 2.0F};
  const HostView view = a.writable_host_view();
  const Array made[] = {copy(a), snapshot(a), contiguous(a), a * 1, reshape(a, {2, 1})};
  *static_cast<float*>(view.data) = 7;
  CHECK(a.to_vector<float>() == Floats{7, 2});
  for (const Array& each : made) CHECK(each.to_vector<float>() == Floats{1, 2});
}

TEST_CASE("an op that changes nothing makes no node") {
  const Array a = ones({2, 3});
  for (const Array& same : {astype(a, a.dtype()), reshape(a, {-1, 3}), transpose(a, {0, 1}),
                            broadcast_to(a, a.shape()), get_items(a, {Ellipsis{}, Slice{}})}) {
    CHECK(same.node() == a.node());
  }
}

}  // namespace
}  // namespace ferrule
