#include "ferrule/dtype.h"

#include <algorithm>

#include "base/convert.h"
#include "ferrule/scalar.h"

namespace ferrule {
namespace {

/// The narrowest signed type that holds both; there is none for uint64.
Dtype promote_mixed_integers(Dtype unsigned_type, Dtype signed_type) {
  const std::size_t size_bytes = std::max(2 * size_of(unsigned_type), size_of(signed_type));
  for (const DtypeRow& row : dtype_table) {
    if (row.kind == DtypeKind::Signed && row.size_bytes == size_bytes) return row.dtype;
  }
  return Dtype::Float32;
}

}  // namespace

Dtype promote_types(Dtype a, Dtype b) {
  if (a == b) return a;
  // The enum lists kinds from the weakest, and each kind from the narrowest.
  const Dtype weaker = std::min(a, b);
  const Dtype stronger = std::max(a, b);
  if (is_half(weaker) && is_half(stronger)) return Dtype::Float32;
  if (kind_of(weaker) == DtypeKind::Unsigned && kind_of(stronger) == DtypeKind::Signed) {
    return promote_mixed_integers(weaker, stronger);
  }
  return stronger;
}

Scalar Scalar::load(const void* element, Dtype dtype) {
  if (dtype == Dtype::Bool) return *static_cast<const std::uint8_t*>(element) != 0;
  Scalar result(false);
  result.dtype_ = dtype;
  std::memcpy(&result.bits_, element, size_of(dtype));
  return result;
}

Scalar Scalar::cast(Dtype dtype) const {
  if (dtype == dtype_) return *this;
  return visit_dtype(dtype_, [&]<typename From>(std::type_identity<From>) {
    From value;
    std::memcpy(static_cast<void*>(&value), &bits_, sizeof(From));
    return visit_dtype(dtype, [&]<typename To>(std::type_identity<To>) {
      return Scalar(detail::convert<To>(value));
    });
  });
}

}  // namespace ferrule
