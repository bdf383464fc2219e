// Exactly which bytes some kernels have read and written.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <unordered_map>

namespace stand_in {

class ByteSet {
 public:
  ByteSet() = default;
  ByteSet(const ByteSet&) = delete;
  ByteSet& operator=(const ByteSet&) = delete;

  void add(std::uintptr_t address, std::size_t size) {
    while (size != 0) {
      const std::size_t bit = address % 64;
      const std::size_t part = std::min(size, 64 - bit);
      chunk(address / chunk_bytes)[address % chunk_bytes / 64] |= ~std::uint64_t{0} >> (64 - part)
                                                                                           << bit;
      address += part;
      size -= part;
    }
  }

  void add(const ByteSet& other) {
    for (const auto& [number, words] : other.chunks_) {
      Chunk& own = chunk(number);
      for (std::size_t i = 0; i < own.size(); ++i) own[i] |= words[i];
    }
  }

  [[nodiscard]] bool meets(const ByteSet& other) const {
    if (other.chunks_.size() < chunks_.size()) return other.meets(*this);
    for (const auto& [number, words] : chunks_) {
      const auto found = other.chunks_.find(number);
      for (std::size_t i = 0; found != other.chunks_.end() && i < words.size(); ++i) {
        if ((words[i] & found->second[i]) != 0) return true;
      }
    }
    return false;
  }

 private:
  static constexpr std::size_t chunk_bytes = 16384;
  using Chunk = std::array<std::uint64_t, chunk_bytes / 64>;

  Chunk& chunk(std::uintptr_t number) {
    auto& [held, words] = recent_[number % recent_.size()];
    if (held != number) words = &chunks_[held = number];
    return *words;
  }

  std::unordered_map<std::uintptr_t, Chunk> chunks_;
  std::array<std::pair<std::uintptr_t, Chunk*>, 61> recent_{};
};

struct Footprint {
  void add(const Footprint& other) {
    read.add(other.read);
    written.add(other.written);
  }
  /// Whether the result would depend on which ran first.
  [[nodiscard]] bool races_with(const Footprint& other) const {
    return written.meets(other.written) || written.meets(other.read) || read.meets(other.written);
  }

  ByteSet read;
  ByteSet written;
};

}  // namespace stand_in
