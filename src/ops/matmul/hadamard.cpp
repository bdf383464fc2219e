// The Walsh-Hadamard transform. Its matrix is a Kronecker product of small ones, each of which
// multiplies an axis of its own.
#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

#include "ferrule/ops.h"
#include "ops/checks.h"
#include "runtime/device_scope.h"

namespace ferrule {

using namespace detail;

namespace {

constexpr std::int64_t largest_factor = 64;

// The matrices that MLX's results have, so that weights rotated by either agree. A word is a row,
// and a set bit a -1.
constexpr std::array<std::uint32_t, 12> order_12{0x2,   0xaab, 0x3c8, 0x96e, 0xf20, 0x5ba,
                                                 0xc8c, 0x6e6, 0x23c, 0xb96, 0x8f0, 0xe5a};
constexpr std::array<std::uint32_t, 20> order_20{
    0x6cc3e, 0xd1c5d, 0xab89b, 0x5f117, 0xb660f, 0x9cbde, 0x397bd, 0x72b7b, 0xe52f7, 0xca5ef,
    0xf79ac, 0xef758, 0xdeeb1, 0xbdd63, 0x7bec6, 0xf0592, 0xe8b05, 0xd922a, 0xba074, 0x7c0c9};
constexpr std::array<std::uint32_t, 28> order_28{
    0x32961fe, 0x65283fd, 0xc85477b, 0x92a8e77, 0x2751c6f, 0x4ca785f, 0x994b0bf,
    0x4b9bf3c, 0x9537ef8, 0x2a6fdf1, 0x54dbbe3, 0xa9b37c7, 0x5366f8f, 0xa4cdf9e,
    0x79f8cda, 0xf1f5935, 0xe3ef26a, 0xc7de4d5, 0x8fbc9ab, 0x1f7d356, 0x3cfe62d,
    0xfd0ed66, 0xfa1dacd, 0xf63b51b, 0xee72ab6, 0xdee15ec, 0xbfc2b59, 0x7f856b3};

bool is_negative(std::uint32_t order, std::uint32_t row, std::uint32_t column) {
  if (std::has_single_bit(order)) return std::popcount(row & column) % 2 != 0;
  const std::uint32_t* rows = order == 12   ? order_12.data()
                              : order == 20 ? order_20.data()
                                            : order_28.data();
  return (rows[row] >> column & 1) != 0;
}

Array hadamard_matrix(std::uint32_t order) {
  return Array::from_writer({order, order}, Dtype::Float32, [&](void* data) {
    for (std::uint32_t i = 0; i < order * order; ++i)
      static_cast<float*>(data)[i] = is_negative(order, i / order, i % order) ? -1 : 1;
  });
}

}  // namespace

Array hadamard_transform(const Array& a, std::optional<double> scale, StreamOrDevice where) {
  constexpr std::string_view op = "hadamard_transform";
  const DeviceScope scope(where);
  if (a.ndim() == 0) refuse(op, "the array has no axes.");
  if (a.size() == 0) return astype(a, inexact_dtype(a.dtype()));
  const std::int64_t length = a.shape(-1);
  const std::int64_t odd = length >> std::countr_zero(static_cast<std::uint64_t>(length));
  const std::int64_t first = odd == 1 ? 1 : 4 * odd;
  if (odd > 7 || length % first != 0)
    refuse(op, "the last axis of the shape {} is not a power of two times 1, 12, 20 or 28.",
           a.shape());

  Array x = astype(a, working_dtype(a.dtype()));
  for (std::int64_t done = 1; done < length;) {
    const std::int64_t order =
        done * first == length ? first : std::min(length / first / done, largest_factor);
    const Array matrix = hadamard_matrix(order);
    x = done == 1 ? matmul(reshape(x, {-1, order}), matrix)
                  : matmul(transpose(matrix), reshape(x, {-1, order, done}));
    done *= order;
  }
  const double factor = scale.value_or(1 / std::sqrt(static_cast<double>(length)));
  return astype(reshape(x, a.shape()) * factor, inexact_dtype(a.dtype()));
}

}  // namespace ferrule
