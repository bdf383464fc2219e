// A strip as instructions on vectors of 32-bit lanes, and their registers. See Note [Assembled
// strips]. A strip of float64 has only ops whose formulas for float32 are exact, and takes those in
// lanes of 64 bits.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "kernels/cpu/elementwise/schedule.h"

namespace ferrule::detail::cpu {

/// A *mask* has all bits or none in each lane.
enum class Operation : std::uint8_t {
  Constant,  ///< The immediate's bits.
  Load,      ///< From the port that the immediate names. It extends with zeros, or widens float16.
  Store,     ///< The reverse, for values that fit.
  Add,
  Subtract,
  Multiply,
  Divide,
  Sqrt,
  Min,  ///< The second operand, if either is NaN.
  Max,
  MulAdd,
  NegMulAdd,
  Scale,  ///< By a power of two. Only with AVX-512.
  RoundToFloat16,
  Round,  ///< To a whole number, by the Rounding in the immediate.
  And,
  AndNot,  ///< The first operand is the negated one.
  Or,
  Xor,
  AddWords,
  SubtractWords,
  MultiplyWords,
  MinWords,  ///< From here on, words are signed.
  MaxWords,
  EqualWords,  ///< To a mask.
  GreaterWords,
  WordsToFloats,
  FloatsToWords,  ///< Toward zero. What is out of range gives the least word.
  ShiftLeft,      ///< By the immediate.
  ShiftRight,
  ShiftRightSigned,
  ShiftLeftBy,  ///< By the second operand. From 32 on, all bits are shifted out.
  ShiftRightBy,
  ShiftRightSignedBy,
  Compare,  ///< To a mask, by the Relation in the immediate.
  Choose,   ///< (mask, if set, if not).
  Spill,    ///< To the slot that the immediate names. These two come from `allocate_registers`.
  Reload,
};

/// With x86's numbers.
enum class Relation : std::uint8_t { Equal, Less, LessEqual, Unordered };
enum class Rounding : std::uint8_t { Nearest, Down, Up };

struct Term {
  Operation operation;
  std::array<int, 3> args{-1, -1, -1};  ///< Earlier terms, or once it is allocated, registers.
  std::uint32_t immediate = 0;
  /// `allocate_registers` sets these. The result may have an argument's register.
  int result = -1;
  int vector = 0;  ///< Which of those that a turn of the loop takes.
};

/// A value that a strip takes in or gives out.
struct Port {
  int held;      ///< Its register.
  int step;      ///< That which reads it first, or makes it.
  int position;  ///< Among the arguments of that step, or `result_position`.
  Dtype dtype;
  int size = static_cast<int>(size_of(dtype));  ///< In bytes.
};

struct Ports {
  std::vector<Port> all;  ///< The inputs come first.
  int input_count = 0;
};

/// Whether `formula_of` takes the step.
bool is_traceable(const Step& step);

Ports ports_of(std::span<const Step> steps);

/// It gives the same bits as the steps' loops, but for which NaN. `uniform` has a bit for each
/// port.
std::vector<Term> formula_of(std::span<const Step> steps, const Ports& ports, std::uint64_t uniform,
                             bool can_scale);

struct Allocation {
  std::vector<Term> terms;
  int spill_slots = 0;
};

/// Each term is done for so many vectors before the next is for any, as the processor does not look
/// far enough ahead to overlap long formulas by itself. What depends only on constants and on the
/// `uniform` ports is done once for them all. The registers are numbered from 0.
Allocation allocate_registers(std::span<const Term> formula, std::uint64_t uniform, int vectors,
                              int registers);

}  // namespace ferrule::detail::cpu
