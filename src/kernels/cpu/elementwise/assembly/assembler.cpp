#include "kernels/cpu/elementwise/assembly/assembler.h"

#if defined(__x86_64__) && defined(__linux__)

#include <xbyak/xbyak.h>

#include <algorithm>
#include <bit>
#include <map>
#include <utility>

#include "base/sizes.h"

namespace ferrule::detail::cpu {
namespace {

/// rdi has the frame, rsi the element at hand and rdx the end. rcx has the element to prefetch. The
/// last vector register is for narrowing. In a banded loop r8 has the band's first row and r11 the
/// number of rows, k1 to k4 the lanes in use of each row, and k5 to k7 whether the last three
/// exist.
class Assembler : private Xbyak::CodeGenerator {
 public:
  Assembler(const LoopSpec& spec, std::span<std::uint8_t> buffer)
      : CodeGenerator(buffer.size(), buffer.data()), spec_(spec), form_(spec.form) {}

  static int register_count(const LoopSpec& spec) { return spec.is_wide ? 31 : 15; }

  /// Gives the length of the code.
  std::size_t write(const Allocation& allocation) {
    const int turn = vectors_in_turn * spec_.lanes;
    endbr64();
    push(rbp);
    mov(rbp, rsp);
    sub(rsp, allocation.spill_slots * line_bytes);
    and_(rsp, -line_bytes);
    xor_(ecx, ecx);
    if (form_.is_banded) {
      mov(r11, rsi);
      xor_(r8d, r8d);
    }
    const Xbyak::Label band = L();
    if (form_.is_banded) start_band();
    const Xbyak::Label start = L();
    if (is_masked()) mask_columns();
    prefetch(turn * spec_.prefetched_sixteenths / 16);
    for (const Term& term : allocation.terms) has_doubles() ? write_for_doubles(term) : write(term);
    add(rsi, form_.is_banded ? spec_.lanes : turn);
    cmp(rsi, rdx);
    jl(start, T_NEAR);
    if (form_.is_banded) {
      add(r8, vectors_in_turn);
      cmp(r8, r11);
      jl(band, T_NEAR);
    }
    vzeroupper();
    leave();
    ret();
    while (getSize() % sizeof(double) != 0) db(0);
    for (auto& [bits, label] : constants_) {
      L(label);
      const double widened = std::bit_cast<float>(bits);
      has_doubles() ? dq(bits == ~0U ? UINT64_MAX : std::bit_cast<std::uint64_t>(widened))
                    : dd(bits);
    }
    return getSize();
  }

 private:
  using Vector = Xbyak::Ymm;

  [[nodiscard]] bool is_wide() const { return spec_.is_wide; }
  [[nodiscard]] bool has_doubles() const { return is_wide() && spec_.lanes == 8; }
  [[nodiscard]] Vector vector(int index) const {
    return is_wide() ? Vector(index, Xbyak::Operand::ZMM, 512) : Vector(index);
  }
  /// With room for a vector's worth of 16-bit values.
  [[nodiscard]] Xbyak::Xmm narrow_register() const {
    const int index = register_count(spec_);
    return is_wide() ? Xbyak::Xmm(index, Xbyak::Operand::YMM, 256) : Xbyak::Xmm(index);
  }

  [[nodiscard]] bool is_masked() const { return form_.is_banded && is_wide(); }
  static bool has(std::uint64_t ports, const Term& term) {
    return (ports >> term.immediate & 1) != 0;
  }

  void start_band() {
    xor_(esi, esi);
    for (int row = 1; row < vectors_in_turn && is_masked(); ++row) {
      lea(rax, ptr[r8 + row]);
      cmp(rax, r11);
      sbb(eax, eax);
      kmovw(Xbyak::Opmask(4 + row), eax);
    }
  }

  void mask_columns() {
    mov(r9, rdx);
    sub(r9, rsi);
    mov(eax, spec_.lanes);
    cmp(r9, rax);
    cmovg(r9, rax);
    mov(eax, UINT16_MAX);
    bzhi(eax, eax, r9d);
    kmovw(k1, eax);
    for (int row = 1; row < vectors_in_turn; ++row)
      kandw(Xbyak::Opmask(1 + row), k1, Xbyak::Opmask(4 + row));
  }

  void point_at(std::size_t address) {
    if (std::exchange(in_rax_, address) != address) mov(rax, ptr[rdi + address * sizeof(void*)]);
  }

  /// It leaves the step from row to row in r9, and three times that in r10.
  void point_into_band(std::size_t port, int column_bytes) {
    if (std::exchange(in_rax_, port) == port) return;
    mov(r9, ptr[rdi + offsetof(LoopFrame, row_bytes) + port * sizeof(std::int64_t)]);
    mov(rax, r9);
    imul(rax, r8);
    add(rax, ptr[rdi + port * sizeof(void*)]);
    if (column_bytes != 0) lea(rax, ptr[rax + rsi * column_bytes]);
    lea(r10, ptr[r9 + r9 * 2]);
  }

  Xbyak::Address address_of(const Term& term) {
    const int size = has(form_.uniform | form_.spread, term) ? 0 : spec_.ports[term.immediate].size;
    if (!form_.is_banded || has(form_.uniform, term)) {
      point_at(term.immediate);
      return size == 0 ? ptr[rax] : ptr[rax + rsi * size + term.vector * spec_.lanes * size];
    }
    point_into_band(term.immediate, size);
    if (term.vector == 0) return ptr[rax];
    return term.vector == 3 ? ptr[rax + r10] : ptr[rax + r9 * term.vector];
  }

  void prefetch(int elements) {
    for (std::size_t i = 0; i < most_prefetched && form_.prefetched_sizes[i] != 0; ++i) {
      const int size = form_.prefetched_sizes[i];
      point_at(spec_.ports.size() + i);
      for (int offset = 0; offset < elements * size; offset += line_bytes)
        prefetcht1(ptr[rax + rcx * size + offset]);
    }
    add(rcx, elements);
  }

  void load(const Term& term) {
    Vector to = vector(term.result);
    if (is_masked() && !has(form_.uniform, term)) to = to | Xbyak::Opmask(1 + term.vector) | T_z;
    if (has(form_.spread, term)) return vbroadcastss(to, address_of(term));
    switch (spec_.ports[term.immediate].dtype) {
      case Dtype::Bool:
        return has_doubles() ? vpmovzxbq(to, address_of(term)) : vpmovzxbd(to, address_of(term));
      case Dtype::Float64: return vmovupd(to, address_of(term));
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
    const bool is_non_temporal = has(form_.non_temporal, term);
    const bool masks = is_masked() && !is_non_temporal;
    const Xbyak::Address to =
        masks ? address_of(term) | Xbyak::Opmask(1 + term.vector) : address_of(term);
    const Xbyak::Xmm narrow = narrow_register();
    if (dtype == Dtype::Bool) {
      if (is_wide()) return has_doubles() ? vpmovqb(to, from) : vpmovdb(to, from);
      pack_words(narrow, from);
      vpackuswb(narrow, narrow, narrow);
      return vmovq(to, narrow);
    }
    if (dtype == Dtype::BFloat16) pack_words(narrow, from);
    if (dtype == Dtype::Float16) vcvtps2ph(narrow, from, 0);
    const Xbyak::Xmm& stored = is_half(dtype) ? narrow : from;
    if (is_non_temporal) return vmovntps(to, stored);
    if (has_doubles()) return vmovupd(to, stored);
    masks&& is_half(dtype) ? vmovdqu16(to, stored) : vmovups(to, stored);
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
    write_to(k0);
    has_doubles() ? vpmovm2q(to, k0) : vpmovm2d(to, k0);
  }

  void choose(const Vector& to, const Vector& mask, const Vector& set, const Vector& clear) {
    if (!is_wide()) return vblendvps(to, clear, set, mask);
    // The immediates are tables of truth, whose first input is `to`.
    if (to == set) return vpternlogd(to, mask, clear, 0xe2);
    if (to == clear) return vpternlogd(to, mask, set, 0xb8);
    if (to != mask) vmovaps(to, mask);
    vpternlogd(to, set, clear, 0xca);
  }

  [[nodiscard]] Vector named(int index) const { return vector(std::max(index, 0)); }

  /// The other operations that such a formula has are the same in lanes of any width.
  void write_for_doubles(const Term& term) {
    const Vector to = named(term.result);
    const Vector a = named(term.args[0]);
    const Vector b = named(term.args[1]);
    const auto immediate = static_cast<std::uint8_t>(term.immediate);
    switch (term.operation) {
      case Operation::Constant: return vbroadcastsd(to, ptr[rip + constants_[term.immediate]]);
      case Operation::Add: return vaddpd(to, a, b);
      case Operation::Subtract: return vsubpd(to, a, b);
      case Operation::Multiply: return vmulpd(to, a, b);
      case Operation::Divide: return vdivpd(to, a, b);
      case Operation::Sqrt: return vsqrtpd(to, a);
      case Operation::Min: return vminpd(to, a, b);
      case Operation::Max: return vmaxpd(to, a, b);
      case Operation::Round: return vrndscalepd(to, a, immediate);
      case Operation::SubtractWords: return vpsubq(to, a, b);
      case Operation::Compare:
        return compare(to, [&](const auto& mask) { vcmppd(mask, a, b, immediate); });
      default: return write(term);
    }
  }

  void write(const Term& term) {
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
      case Operation::Round:
        return is_wide() ? vrndscaleps(to, a, immediate) : vroundps(to, a, immediate);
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
      case Operation::FloatsToWords: return vcvttps2dq(to, a);
      case Operation::ShiftLeft: return vpslld(to, a, immediate);
      case Operation::ShiftRight: return vpsrld(to, a, immediate);
      case Operation::ShiftRightSigned: return vpsrad(to, a, immediate);
      case Operation::ShiftLeftBy: return vpsllvd(to, a, b);
      case Operation::ShiftRightBy: return vpsrlvd(to, a, b);
      case Operation::ShiftRightSignedBy: return vpsravd(to, a, b);
      case Operation::Compare:
        return compare(to, [&](const auto& mask) { vcmpps(mask, a, b, immediate); });
      case Operation::Choose: return choose(to, a, b, named(term.args[2]));
      case Operation::Spill: return vmovaps(ptr[rsp + term.immediate * line_bytes], a);
      case Operation::Reload: return vmovaps(to, ptr[rsp + term.immediate * line_bytes]);
    }
  }

  const LoopSpec& spec_;
  const LoopForm& form_;
  std::size_t in_rax_ = SIZE_MAX;  ///< Which of the addresses.
  std::map<std::uint32_t, Xbyak::Label> constants_;
};

}  // namespace

std::vector<std::uint8_t> assemble(const LoopSpec& spec) {
  constexpr std::size_t most_bytes_for_term = 64;
  const Allocation allocation = allocate_registers(
      spec.formula, spec.form.shared(), vectors_in_turn, Assembler::register_count(spec));
  std::vector<std::uint8_t> code(kibibyte + allocation.terms.size() * most_bytes_for_term);
  const std::size_t length = Assembler(spec, code).write(allocation);
  code.resize(length);
  return code;
}

}  // namespace ferrule::detail::cpu

#endif
