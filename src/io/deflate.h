// Raw deflate streams and CRC-32, by zlib, which is opened when it is first needed.
#pragma once

#include <cstdint>
#include <functional>
#include <initializer_list>
#include <memory>
#include <string_view>

#include "storage/source.h"

namespace ferrule::detail {

/// No stream inflates to more than this many times its size.
inline constexpr std::size_t most_deflate_ratio = 1032;

/// Goes on from `checksum`, which starts at 0.
std::uint32_t extend_crc(std::uint32_t checksum, std::string_view bytes);

/// One stream of all the parts.
void deflate_to(const std::function<void(std::string_view)>& write,
                std::initializer_list<std::string_view> parts);

class Inflater {
 public:
  /// The source must outlive this.
  explicit Inflater(const Source& stream);
  Inflater(const Inflater&) = delete;
  Inflater& operator=(const Inflater&) = delete;
  ~Inflater();

  /// The next bytes. False if the stream is damaged or has fewer.
  [[nodiscard]] bool read(char* destination, std::size_t size_bytes);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace ferrule::detail
