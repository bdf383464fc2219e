// The programs that a matmul's kernels run, derived from the epilogue that the planner gave.
//
// Note [Partial epilogues]
// A tile holds only a part of most reductions. Its program then stores a partial result for each,
// and an ordinary fused kernel combines those and does the rest of the Row instructions. The part
// of a sum of exponentials is a shift and a sum, and that of an arg-reduction a value and an index.
// Where the depth is split, that second kernel instead adds up the parts and runs all of the
// epilogue.
#pragma once

#include <cstdint>
#include <vector>

#include "kernels/launches/matmul.h"

namespace ferrule::detail {

/// It has no reduction but Reduce.
struct DerivedProgram {
  struct Operand {
    enum class Source : std::uint8_t {
      Given,    ///< Operand `index` of the given program.
      Matrix,   ///< What an epilogue is handed, or a prologue hands over. It has no memory.
      Product,  ///< The launch's `out`.
      Column,   ///< An Index that counts the columns.
      Partial,  ///< The partial results number `index`.
    };

    Source source;
    int index = 0;
  };
  struct Scalar {
    int given = -1;  ///< Its slot in the given program, or else it is `bits`.
    std::uint64_t bits = 0;
  };

  Program program;
  std::vector<Operand> operands;  ///< By slot, as are the scalars.
  std::vector<Scalar> scalars;
};

/// With a Store of the product too, if that is wanted. With no `given` program, that is all.
struct GivenEpilogue {
  const Program* given;
  int slot;
  Dtype product;
  bool stores_product;
};

/// For a kernel that has whole rows.
DerivedProgram whole_program(const GivenEpilogue& epilogue);
DerivedProgram prologue_program(const Program& given);

struct PartialPrograms {
  DerivedProgram tile;
  DerivedProgram finish;  ///< Its rows are those of the partial results.
  std::vector<Dtype> partials;
};
/// Whether `partial_programs` takes it.
bool has_partial_form(const Program& program, Reduced reduced);
PartialPrograms partial_programs(const GivenEpilogue& epilogue);

/// For an epilogue with no rows. Each of its elements is a row, of partial sums of that dtype.
DerivedProgram after_split_depth(const GivenEpilogue& epilogue, Dtype sums);

}  // namespace ferrule::detail
