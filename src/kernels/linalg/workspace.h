// The working memory that a team's routine takes from its problem. See Note [Matrix teams].
#pragma once

#include <cstdint>

#include "base/linalg_shape.h"

namespace ferrule::detail {

struct TeamWorkspace {
  std::int64_t numbers;
  std::int64_t integers;

  [[nodiscard]] std::int64_t size_bytes(Dtype dtype) const {
    return numbers * static_cast<std::int64_t>(size_of(dtype)) + integers * 4;
  }
};

inline bool has_team_routine(const LinalgShape& shape) {
  return shape.dtype != Dtype::Complex64 && !shape.is_general_eig();
}

inline TeamWorkspace team_workspace(const LinalgShape& shape) {
  using enum LinalgRoutine;
  const auto room = [](std::int64_t rows, std::int64_t columns) { return (rows | 1) * columns; };
  const std::int64_t least = shape.least();
  const std::int64_t most = shape.most();
  const std::int64_t whole =
      room(shape.rows, shape.columns) + (shape.is_solve() ? room(shape.sides, shape.rows) : 0);
  switch (shape.routine) {
    case Determinant: return {whole, 3 * least};
    case Cofactors: return {3 * whole, 4 * least};
    case Qr: return {whole + room(shape.rows, least) + room(least, 1), 1};
    case Eigvalsh: return {whole + room(least / 2, 4), least};
    case Eigh: return {room(2 * least, least) + room(least / 2, 4), least};
    case Svdvals: return {room(most, least) + room(least, 1), least};
    case ThinSvd:
    case Svd:
      return {room(most + least, least) + room(least, 2) +
                  room(most, shape.routine == Svd ? most : least),
              least};
    default: return {whole, least};
  }
}

}  // namespace ferrule::detail
