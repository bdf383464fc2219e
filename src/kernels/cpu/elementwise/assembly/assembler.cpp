#include "kernels/cpu/elementwise/assembly/assembler.h"

#if defined(__x86_64__) && defined(__linux__)

#include <xbyak/xbyak.h>

#include <algorithm>
#include <map>
#include <utility>

#include "base/sizes.h"

namespace ferrule::detail::cpu {
namespace {

/// rdi has the addresses, rsi the element at hand and rdx the end. rcx has the element to prefetch.
/// The last vector register is for narrowing.
class Assembler : private Xbyak::CodeGenerator {
 public:
  Assembler(const LoopSpec& spec, std::span<std::uint8_t> buffer)
      : CodeGenerator(buffer.size(), buffer.data()), spec_(spec) {}

  static int register_count(const LoopSpec& spec) { return spec.lanes == 16 ? 31 : 15; }

  /// Gives the length of the code.
  std::size_t write(const Allocation& allocation) {
    const int turn = vectors_in_turn * spec_.lanes;
    endbr64();
    push(rbp);
    mov(rbp, rsp);
    sub(rsp, allocation.spill_slots * line_bytes);
    and_(rsp, -line_bytes);
    xor_(ecx, ecx);
    const Xbyak::Label start = L();
    prefetch(turn * spec_.prefetched_sixteenths / 16);
    for (const Term& term : allocation.terms) write(term);
    add(rsi, turn);
    cmp(rsi, rdx);
    jl(start, T_NEAR);
    vzeroupper();
    leave();
    ret();
    while (getSize() % sizeof(std::uint32_t) != 0) db(0);
    for (auto& [bits, label] : constants_) {
      L(label);
      dd(bits);
    }
    return getSize();
  }

 private:
  using Vector = Xbyak::Ymm;

  [[nodiscard]] bool is_wide() const { return spec_.lanes == 16; }
  [[nodiscard]] Vector vector(int index) const {
    return is_wide() ? Vector(index, Xbyak::Operand::ZMM, 512) : Vector(index);
  }
  /// With room for a vector's worth of 16-bit values.
  [[nodiscard]] Xbyak::Xmm narrow_register() const {
    const int index = register_count(spec_);
    return is_wide() ? Xbyak::Xmm(index, Xbyak::Operand::YMM, 256) : Xbyak::Xmm(index);
  }

  void point_at(std::size_t address) {
    if (std::exchange(in_rax_, address) != address) mov(rax, ptr[rdi + address * sizeof(void*)]);
  }

  Xbyak::Address address_of(const Term& term) {
    point_at(term.immediate);
    if ((spec_.uniform >> term.immediate & 1) != 0) return ptr[rax];
    const auto size = static_cast<int>(size_of(spec_.ports[term.immediate].dtype));
    return ptr[rax + rsi * size + term.vector * spec_.lanes * size];
  }

  void prefetch(int elements) {
    for (std::size_t i = 0; i < spec_.prefetched_sizes.size(); ++i) {
      const int size = spec_.prefetched_sizes[i];
      point_at(spec_.ports.size() + i);
      for (int offset = 0; offset < elements * size; offset += line_bytes)
        prefetcht1(ptr[rax + rcx * size + offset]);
    }
    add(rcx, elements);
  }

  void load(const Term& term) {
    const Vector to = vector(term.result);
    switch (spec_.ports[term.immediate].dtype) {
      case Dtype::Bool: return vpmovzxbd(to, address_of(term));
      case Dtype::BFloat16: return vpmovzxwd(to, address_of(term));
      case Dtype::Float16: return vcvtph2ps(to, address_of(term));
      default: return vmovups(to, address_of(term));
    }
  }

  void pack_words(const Xbyak::Xmm& to, const Vector& from) {
    if (is_wide()) return vpmovdw(to, from);
    vextracti128(to, from, 1);
    vpackusdw(to, Xbyak::Xmm(from.getIdx()), to);
  }

  void store(const Term& term) {
    const Dtype dtype = spec_.ports[term.immediate].dtype;
    const Vector from = vector(term.args[0]);
    const Xbyak::Address to = address_of(term);
    const Xbyak::Xmm narrow = narrow_register();
    if (dtype == Dtype::Bool) {
      if (is_wide()) return vpmovdb(to, from);
      pack_words(narrow, from);
      vpackuswb(narrow, narrow, narrow);
      return vmovq(to, narrow);
    }
    if (dtype == Dtype::BFloat16) pack_words(narrow, from);
    if (dtype == Dtype::Float16) vcvtps2ph(narrow, from, 0);
    const Xbyak::Xmm& stored = is_half(dtype) ? narrow : from;
    (spec_.non_temporal >> term.immediate & 1) != 0 ? vmovntps(to, stored) : vmovups(to, stored);
  }

  void multiply_add(const Vector& to, const Vector& a, const Vector& b, const Vector& c,
                    bool negates) {
    if (to == a || to == b) {
      const Vector& other = to == a ? b : a;
      return negates ? vfnmadd213ps(to, other, c) : vfmadd213ps(to, other, c);
    }
    if (to != c) vmovaps(to, c);
    negates ? vfnmadd231ps(to, a, b) : vfmadd231ps(to, a, b);
  }

  /// `write_to(mask)` writes the comparison, which with AVX-512 goes to a register of another kind.
  template <typename WriteTo>
  void compare(const Vector& to, const WriteTo& write_to) {
    if (!is_wide()) return write_to(to);
    write_to(k1);
    vpmovm2d(to, k1);
  }

  void choose(const Vector& to, const Vector& mask, const Vector& set, const Vector& clear) {
    if (!is_wide()) return vblendvps(to, clear, set, mask);
    // The immediates are tables of truth, whose first input is `to`.
    if (to == set) return vpternlogd(to, mask, clear, 0xe2);
    if (to == clear) return vpternlogd(to, mask, set, 0xb8);
    if (to != mask) vmovaps(to, mask);
    vpternlogd(to, set, clear, 0xca);
  }

  void write(const Term& term) {
    const auto named = [&](int index) { return vector(std::max(index, 0)); };
    const Vector to = named(term.result);
    const Vector a = named(term.args[0]);
    const Vector b = named(term.args[1]);
    const auto immediate = static_cast<std::uint8_t>(term.immediate);
    switch (term.operation) {
      case Operation::Constant: return vbroadcastss(to, ptr[rip + constants_[term.immediate]]);
      case Operation::Load: return load(term);
      case Operation::Store: return store(term);
      case Operation::Add: return vaddps(to, a, b);
      case Operation::Subtract: return vsubps(to, a, b);
      case Operation::Multiply: return vmulps(to, a, b);
      case Operation::Divide: return vdivps(to, a, b);
      case Operation::Sqrt: return vsqrtps(to, a);
      case Operation::Min: return vminps(to, a, b);
      case Operation::Max: return vmaxps(to, a, b);
      case Operation::MulAdd: return multiply_add(to, a, b, named(term.args[2]), false);
      case Operation::NegMulAdd: return multiply_add(to, a, b, named(term.args[2]), true);
      case Operation::Scale: return vscalefps(to, a, b);
      case Operation::RoundToFloat16:
        vcvtps2ph(narrow_register(), a, 0);
        return vcvtph2ps(to, narrow_register());
      case Operation::And: return vandps(to, a, b);
      case Operation::AndNot: return vandnps(to, a, b);
      case Operation::Or: return vorps(to, a, b);
      case Operation::Xor: return vxorps(to, a, b);
      case Operation::AddWords: return vpaddd(to, a, b);
      case Operation::SubtractWords: return vpsubd(to, a, b);
      case Operation::MultiplyWords: return vpmulld(to, a, b);
      case Operation::MinWords: return vpminsd(to, a, b);
      case Operation::MaxWords: return vpmaxsd(to, a, b);
      case Operation::EqualWords:
        return compare(to, [&](const auto& mask) { vpcmpeqd(mask, a, b); });
      case Operation::GreaterWords:
        return compare(to, [&](const auto& mask) { vpcmpgtd(mask, a, b); });
      case Operation::WordsToFloats: return vcvtdq2ps(to, a);
      case Operation::ShiftLeft: return vpslld(to, a, immediate);
      case Operation::ShiftRight: return vpsrld(to, a, immediate);
      case Operation::ShiftRightSigned: return vpsrad(to, a, immediate);
      case Operation::Compare:
        return compare(to, [&](const auto& mask) { vcmpps(mask, a, b, immediate); });
      case Operation::Choose: return choose(to, a, b, named(term.args[2]));
      case Operation::Spill: return vmovaps(ptr[rsp + term.immediate * line_bytes], a);
      case Operation::Reload: return vmovaps(to, ptr[rsp + term.immediate * line_bytes]);
    }
  }

  const LoopSpec& spec_;
  std::size_t in_rax_ = SIZE_MAX;  ///< Which of the addresses.
  std::map<std::uint32_t, Xbyak::Label> constants_;
};

}  // namespace

std::vector<std::uint8_t> assemble(const LoopSpec& spec) {
  constexpr std::size_t most_bytes_for_term = 48;
  const Allocation allocation = allocate_registers(spec.formula, spec.uniform, vectors_in_turn,
                                                   Assembler::register_count(spec));
  std::vector<std::uint8_t> code(kibibyte + allocation.terms.size() * most_bytes_for_term);
  const std::size_t length = Assembler(spec, code).write(allocation);
  code.resize(length);
  return code;
}

}  // namespace ferrule::detail::cpu

#endif
