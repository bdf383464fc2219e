#include "io/gguf_blocks.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <cmath>
#include <cstring>
#include <vector>

#include "base/sizes.h"
#include "base/thread_pool.h"
#include "ferrule/scalar.h"
#include "io/gguf.h"
#include "io/input.h"

namespace ferrule::detail::gguf {
namespace {

using Byte = std::uint8_t;

constexpr int largest_block = 256;

float half_at(const Byte* bytes) { return Scalar::load(bytes, Dtype::Float16).as<float>(); }

/// Field `i` of `Bits` bits. Runs of `Width` bytes give first all their lowest fields, then the
/// next.
template <int Bits, int Width>
int field(const Byte* bytes, int i) {
  constexpr int run = Width * 8 / Bits;
  return bytes[i / run * Width + i % Width] >> (i % run / Width * Bits) & ((1 << Bits) - 1);
}

float signed_byte(Byte byte) { return static_cast<std::int8_t>(byte); }

/// Q4_0, Q4_1, Q5_0 and Q5_1: a scale, perhaps a minimum, perhaps fifth bits, and nibbles.
template <int Bits, bool HasMinimum>
void decode_small(const Byte* block, float* values) {
  const float scale = half_at(block);
  const float bias = HasMinimum ? half_at(block + 2) : -scale * (1 << (Bits - 1));
  const Byte* fifths = block + (HasMinimum ? 4 : 2);
  const Byte* nibbles = fifths + (Bits == 5 ? 4 : 0);
  for (int i = 0; i < 32; ++i)
    values[i] =
        scale * (field<4, 16>(nibbles, i) | (Bits == 5 ? field<1, 1>(fifths, i) << 4 : 0)) + bias;
}

/// Q8_0, Q8_1 and Q8_K: a scale, and bytes from `Start` on. Sums of those bytes are passed over.
template <Dtype Scale, int Start, int Count>
void decode_bytes(const Byte* block, float* values) {
  const auto scale = Scalar::load(block, Scale).as<float>();
  for (int i = 0; i < Count; ++i) values[i] = scale * signed_byte(block[Start + i]);
}

void decode_q1_0(const Byte* block, float* values) {
  const float scale = half_at(block);
  for (int i = 0; i < 128; ++i) values[i] = field<1, 1>(block + 2, i) != 0 ? scale : -scale;
}

void decode_q2_k(const Byte* block, float* values) {
  const float scale = half_at(block + 80);
  const float minimum = half_at(block + 82);
  for (int i = 0; i < 256; ++i)
    values[i] =
        scale * (block[i / 16] & 15) * field<2, 32>(block + 16, i) - minimum * (block[i / 16] >> 4);
}

void decode_q3_k(const Byte* block, float* values) {
  const float scale = half_at(block + 108);
  for (int i = 0; i < 256; ++i) {
    const int step = (field<4, 8>(block + 96, i / 16) | field<2, 4>(block + 104, i / 16) << 4) - 32;
    values[i] = scale * step * ((field<2, 32>(block + 32, i) | field<1, 32>(block, i) << 2) - 4);
  }
}

/// Q4_K and Q5_K, whose 12 bytes hold a 6-bit step and a 6-bit minimum for each 32 elements.
template <int Bits>
void decode_q4_k(const Byte* block, float* values) {
  const float scale = half_at(block);
  const float minimum = half_at(block + 2);
  const Byte* sixes = block + 4;
  const Byte* nibbles = block + (Bits == 5 ? 48 : 16);
  for (int j = 0; j < 8; ++j) {
    const int step = j < 4 ? sixes[j] & 63 : (sixes[j + 4] & 15) | sixes[j - 4] >> 6 << 4;
    const int low = j < 4 ? sixes[j + 4] & 63 : sixes[j + 4] >> 4 | sixes[j] >> 6 << 4;
    for (int i = 32 * j; i < 32 * j + 32; ++i)
      values[i] =
          scale * step *
              (field<4, 32>(nibbles, i) | (Bits == 5 ? field<1, 32>(block + 16, i) << 4 : 0)) -
          minimum * low;
  }
}

void decode_q6_k(const Byte* block, float* values) {
  const float scale = half_at(block + 208);
  for (int i = 0; i < 256; ++i)
    values[i] = scale * signed_byte(block[192 + i / 16]) *
                ((field<4, 64>(block, i) | field<2, 32>(block + 128, i) << 4) - 32);
}

constexpr std::array<float, 16> iq4_levels{-127, -104, -83, -65, -49, -35, -22, -10,
                                           1,    13,   25,  38,  53,  69,  89,  113};

void decode_iq4_nl(const Byte* block, float* values) {
  const float scale = half_at(block);
  for (int i = 0; i < 32; ++i) values[i] = scale * iq4_levels[field<4, 16>(block + 2, i)];
}

void decode_iq4_xs(const Byte* block, float* values) {
  const float scale = half_at(block);
  for (int i = 0; i < 256; ++i) {
    const int step = (field<4, 1>(block + 4, i / 32) | field<2, 1>(block + 2, i / 32) << 4) - 32;
    values[i] = scale * step * iq4_levels[field<4, 16>(block + 8, i)];
  }
}

/// Three runs of bytes, each byte a fraction whose digits in base 3 are the elements.
void decode_tq1_0(const Byte* block, float* values) {
  const float scale = half_at(block + 52);
  for (const int width : {32, 16, 4}) {
    for (int power = 1; power < (width == 4 ? 81 : 243); power *= 3) {
      for (int i = 0; i < width; ++i) *values++ = scale * (((block[i] * power & 255) * 3 >> 8) - 1);
    }
    block += width;
  }
}

void decode_tq2_0(const Byte* block, float* values) {
  const float scale = half_at(block + 64);
  for (int i = 0; i < 256; ++i) values[i] = scale * (field<2, 32>(block, i) - 1);
}

float from_e2m1(int code) {
  constexpr std::array<float, 8> sizes{0, 0.5, 1, 1.5, 2, 3, 4, 6};
  return code < 8 ? sizes[code] : -sizes[code - 8];
}

void decode_mxfp4(const Byte* block, float* values) {
  const float scale = std::ldexp(1.0F, block[0] - 127);
  for (int i = 0; i < 32; ++i) values[i] = scale * from_e2m1(field<4, 16>(block + 1, i));
}

/// Four scales in E4M3 with no sign, of which the NaN counts as 0, and 16 nibbles for each.
void decode_nvfp4(const Byte* block, float* values) {
  for (int j = 0; j < 4; ++j) {
    const int exponent = block[j] >> 3 & 15;
    const int digits = block[j] == 0x7f ? 0 : (block[j] & 7) + (exponent != 0 ? 8 : 0);
    const float scale = std::ldexp(static_cast<float>(digits), std::max(exponent, 1) - 10);
    for (int i = 16 * j; i < 16 * j + 16; ++i)
      values[i] = scale * from_e2m1(field<4, 8>(block + 4, i));
  }
}

constexpr std::array<BlockType, 19> block_types{{
    {2, "Q4_0", 32, 18, decode_small<4, false>, 4},
    {3, "Q4_1", 32, 20, decode_small<4, true>, 4},
    {6, "Q5_0", 32, 22, decode_small<5, false>},
    {7, "Q5_1", 32, 24, decode_small<5, true>},
    {8, "Q8_0", 32, 34, decode_bytes<Dtype::Float16, 2, 32>, 8},
    {9, "Q8_1", 32, 36, decode_bytes<Dtype::Float16, 4, 32>},
    {10, "Q2_K", 256, 84, decode_q2_k},
    {11, "Q3_K", 256, 110, decode_q3_k},
    {12, "Q4_K", 256, 144, decode_q4_k<4>},
    {13, "Q5_K", 256, 176, decode_q4_k<5>},
    {14, "Q6_K", 256, 210, decode_q6_k},
    {15, "Q8_K", 256, 292, decode_bytes<Dtype::Float32, 4, 256>},
    {20, "IQ4_NL", 32, 18, decode_iq4_nl},
    {23, "IQ4_XS", 256, 136, decode_iq4_xs},
    {34, "TQ1_0", 256, 54, decode_tq1_0},
    {35, "TQ2_0", 256, 66, decode_tq2_0},
    {39, "MXFP4", 32, 17, decode_mxfp4},
    {40, "NVFP4", 64, 36, decode_nvfp4},
    {41, "Q1_0", 128, 18, decode_q1_0},
}};

class BlockSource final : public Source {
 public:
  BlockSource(std::shared_ptr<const Source> blocks, const BlockType& type, BlockPart part,
              Dtype floats, std::string file = {}, std::string tensor = {})
      : blocks_(std::move(blocks)),
        type_(type),
        part_(part),
        floats_(floats),
        out_bytes_(part == BlockPart::Values  ? type.elements * size_of(floats)
                   : part == BlockPart::Codes ? type.elements * type.affine_bits / 8
                                              : size_of(floats)),
        file_(std::move(file)),
        tensor_(std::move(tensor)) {}

  [[nodiscard]] std::size_t size_bytes() const override {
    return blocks_->size_bytes() / type_.size_bytes * out_bytes_;
  }
  [[nodiscard]] bool is_readable() const override { return blocks_->is_readable(); }

  void read(void* destination, std::size_t offset, std::size_t size_bytes) const override {
    if (decode(static_cast<Byte*>(destination), offset, size_bytes)) return;
    fail_to_load(file_, "tensor " + shown(tensor_) +
                            " has values that float16 cannot hold. Load it from a file object, "
                            "which gives float32 for those.");
  }

  /// Whether all the numbers fit. With no destination, it only finds that out.
  bool decode(Byte* destination, std::size_t offset, std::size_t size_bytes) const {
    const std::size_t task_blocks = 64 * kibibyte / type_.size_bytes;
    const std::size_t end = offset + size_bytes;
    const std::size_t blocks_end = ceil_div(end, out_bytes_);
    std::atomic<bool> fits{true};
    parallel_for(ceil_div(blocks_end - offset / out_bytes_, task_blocks), [&](std::int64_t task) {
      const std::size_t first = offset / out_bytes_ + task * task_blocks;
      const std::size_t count = std::min(task_blocks, blocks_end - first);
      std::vector<Byte> in(count * type_.size_bytes);
      std::vector<Byte> out(count * out_bytes_);
      blocks_->read(in.data(), first * type_.size_bytes, in.size());
      for (std::size_t i = 0; i < count; ++i) {
        if (!convert(&in[i * type_.size_bytes], &out[i * out_bytes_])) fits = false;
      }
      if (destination == nullptr) return;
      const std::size_t start = std::max(first * out_bytes_, offset);
      std::memcpy(destination + (start - offset), &out[start - first * out_bytes_],
                  std::min((first + count) * out_bytes_, end) - start);
    });
    return fits;
  }

 private:
  /// An infinity in the file is no overflow.
  [[nodiscard]] bool holds(float value) const {
    constexpr float first_overflow = 65520;
    return !(std::abs(value) >= first_overflow) || floats_ == Dtype::Float32 || std::isinf(value);
  }

  bool put(float value, Byte* out) const {
    if (floats_ == Dtype::Float32) {
      std::memcpy(out, &value, sizeof value);
    } else {
      const Float16 half(value);
      std::memcpy(out, &half, sizeof half);
    }
    return holds(value);
  }

  bool convert(const Byte* block, Byte* out) const {
    const int bits = type_.affine_bits;
    const Byte* codes = block + type_.size_bytes - 4 * bits;
    switch (part_) {
      case BlockPart::Scales: return put(half_at(block), out);
      case BlockPart::Biases: {
        const float scale = half_at(block);
        const float bias = codes == block + 4 ? half_at(block + 2) : -scale * (1 << (bits - 1));
        return put(bias, out) && holds(bias + scale * ((1 << bits) - 1));
      }
      case BlockPart::Codes:
        for (int i = 0; i < 4 * bits; ++i)
          out[i] = bits == 8 ? codes[i] ^ 0x80
                             : field<4, 16>(codes, 2 * i) | field<4, 16>(codes, 2 * i + 1) << 4;
        return true;
      case BlockPart::Values: break;
    }
    std::array<float, largest_block> values;
    type_.decode(block, values.data());
    const std::size_t item = size_of(floats_);
    bool fits = true;
    for (int i = 0; i < type_.elements; ++i) fits &= put(values[i], out + item * i);
    return fits;
  }

  std::shared_ptr<const Source> blocks_;
  const BlockType& type_;
  BlockPart part_;
  Dtype floats_;
  std::size_t out_bytes_;  ///< For each block.
  std::string file_;
  std::string tensor_;
};

}  // namespace

const BlockType wide_q8_1{9, "Q8_1", 32, 40, decode_bytes<Dtype::Float32, 8, 32>};

const BlockType* block_type(std::uint32_t code) {
  return find_row(block_types, &BlockType::code, code);
}

std::string block_type_names() {
  std::string names;
  for (const BlockType& type : block_types)
    names.append(names.empty() ? "" : ", ").append(type.name);
  return names;
}

std::shared_ptr<const Source> block_source(std::shared_ptr<const Source> blocks,
                                           const BlockType& type, BlockPart part, Dtype floats,
                                           std::string file, std::string tensor) {
  return std::make_shared<BlockSource>(std::move(blocks), type, part, floats, std::move(file),
                                       std::move(tensor));
}

bool fits_float16(std::shared_ptr<const Source> blocks, const BlockType& type, BlockPart part) {
  const BlockSource source(std::move(blocks), type, part, Dtype::Float16);
  return source.decode(nullptr, 0, source.size_bytes());
}

}  // namespace ferrule::detail::gguf
