#include "io/deflate.h"

#define ZLIB_CONST
#include <zlib.h>

#include <algorithm>
#include <vector>

#include "base/sizes.h"
#include "runtime/process/shared_library.h"

namespace ferrule::detail {
namespace {

constexpr int raw_window_bits = -15;
constexpr int default_memory_level = 8;
constexpr std::size_t chunk_bytes = 256 * kibibyte;

struct Zlib {
  Zlib() {
    const SharedLibrary library({"libz.so.1", "libz.1.dylib"});
    library.bind(crc, "crc32_z");
    library.bind(start_deflating, "deflateInit2_");
    library.bind(deflate, "deflate");
    library.bind(end_deflating, "deflateEnd");
    library.bind(start_inflating, "inflateInit2_");
    library.bind(inflate, "inflate");
    library.bind(end_inflating, "inflateEnd");
  }

  decltype(&::crc32_z) crc = nullptr;
  decltype(&::deflateInit2_) start_deflating = nullptr;
  decltype(&::deflate) deflate = nullptr;
  decltype(&::deflateEnd) end_deflating = nullptr;
  decltype(&::inflateInit2_) start_inflating = nullptr;
  decltype(&::inflate) inflate = nullptr;
  decltype(&::inflateEnd) end_inflating = nullptr;
};

const Zlib& zlib() { return Loaded<Zlib>::get(); }

void check_started(int status) {
  if (status == Z_MEM_ERROR) throw OutOfMemory("zlib could not get its working memory.");
  if (status != Z_OK) throw BackendError("zlib refused to start: error " + std::to_string(status));
}

}  // namespace

std::uint32_t extend_crc(std::uint32_t checksum, std::string_view bytes) {
  if (bytes.empty()) return checksum;
  return zlib().crc(checksum, reinterpret_cast<const Bytef*>(bytes.data()), bytes.size());
}

void deflate_to(const std::function<void(std::string_view)>& write,
                std::initializer_list<std::string_view> parts) {
  z_stream stream{};
  check_started(zlib().start_deflating(&stream, Z_DEFAULT_COMPRESSION, Z_DEFLATED, raw_window_bits,
                                       default_memory_level, Z_DEFAULT_STRATEGY, ZLIB_VERSION,
                                       sizeof stream));
  const std::unique_ptr<z_stream, int (*)(z_stream*)> owner(&stream, zlib().end_deflating);
  std::vector<char> out(chunk_bytes);
  const auto feed = [&](std::string_view bytes, int flush) {
    stream.next_in = reinterpret_cast<const Bytef*>(bytes.data());
    stream.avail_in = bytes.size();
    do {
      stream.next_out = reinterpret_cast<Bytef*>(out.data());
      stream.avail_out = out.size();
      zlib().deflate(&stream, flush);
      write({out.data(), out.size() - stream.avail_out});
    } while (stream.avail_out == 0);
  };
  for (const std::string_view part : parts) {
    for (std::size_t done = 0; done < part.size(); done += gibibyte)
      feed(part.substr(done, gibibyte), Z_NO_FLUSH);
  }
  feed({}, Z_FINISH);
}

struct Inflater::State {
  const Source& source;
  std::size_t taken = 0;
  std::vector<Bytef> chunk = {};
  z_stream stream{};
};

Inflater::Inflater(const Source& stream) : state_(std::make_unique<State>(State{stream})) {
  check_started(
      zlib().start_inflating(&state_->stream, raw_window_bits, ZLIB_VERSION, sizeof(z_stream)));
}

Inflater::~Inflater() { Loaded<Zlib>::find()->end_inflating(&state_->stream); }

bool Inflater::read(char* destination, std::size_t size_bytes) {
  auto& [source, taken, chunk, stream] = *state_;
  stream.next_out = reinterpret_cast<Bytef*>(destination);
  while (size_bytes > 0) {
    if (stream.avail_in == 0 && taken < source.size_bytes()) {
      // The chunks grow, as most streams are opened only for a header.
      chunk.resize(std::min({taken + kibibyte, chunk_bytes, source.size_bytes() - taken}));
      source.read(chunk.data(), taken, chunk.size());
      taken += chunk.size();
      stream.next_in = chunk.data();
      stream.avail_in = chunk.size();
    }
    const std::size_t wanted = std::min(size_bytes, gibibyte);
    stream.avail_out = wanted;
    const int status = zlib().inflate(&stream, Z_NO_FLUSH);
    size_bytes -= wanted - stream.avail_out;
    if (status != Z_OK) return status == Z_STREAM_END && size_bytes == 0;
  }
  return true;
}

}  // namespace ferrule::detail
