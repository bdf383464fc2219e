#include "runtime/compile/disk_cache.h"

#include <doctest/doctest.h>

#include <atomic>
#include <fstream>
#include <set>
#include <thread>

#include "ferrule/error.h"
#include "gpu/scratch.h"
#include "runtime/compile/digest.h"

namespace ferrule::detail::testing {

namespace fs = std::filesystem;

TEST_CASE("disk cache: another handle finds what was stored, under that key alone") {
  const ScratchFolder folder;
  const std::string value("a\0b\n", 4);
  CHECK(DiskCache(folder.path() / "made" / "on demand").store("key", value));
  const DiskCache other(folder.path() / "made" / "on demand");
  CHECK(other.find("key") == value);
  CHECK_FALSE(other.find("kez"));
}

TEST_CASE("disk cache: an entry that is cut short or has any byte changed is a miss") {
  const ScratchFolder folder;
  DiskCache cache(folder.path());
  cache.store("key", "value");
  const fs::path file = folder.files().at(0);
  std::ifstream stored(file, std::ios::binary);
  const std::string whole(std::istreambuf_iterator<char>(stored), {});
  for (std::size_t i = 0; i < whole.size(); ++i) {
    std::string changed = whole;
    changed[i] ^= 1;
    for (const std::string& damaged : {changed, whole.substr(0, i)}) {
      std::ofstream(file, std::ios::binary) << damaged;
      CHECK_FALSE(cache.find("key"));
    }
  }
  cache.store("key", "value");
  CHECK(cache.find("key") == "value");
}

TEST_CASE("disk cache: a folder that cannot be written is no error") {
  const ScratchFolder folder;
  std::ofstream(folder.path() / "file") << "in the way";
  DiskCache cache(folder.path() / "file" / "cache");
  CHECK_FALSE(cache.store("key", "value"));
  CHECK_FALSE(cache.find("key"));
}

TEST_CASE("disk cache: it stays within its size, and drops only its own least used entries") {
  const ScratchFolder folder;
  const std::string value(1000, 'x');
  std::ofstream(folder.path() / "notes.kernel") << value;
  DiskCache cache(folder.path(), 16'000);
  cache.store("in use", value);
  for (int i = 0; i < 60; ++i) {
    // A clock's tick may be longer than this whole loop.
    for (const fs::path& file : folder.files()) {
      fs::last_write_time(file, fs::last_write_time(file) - std::chrono::hours(1));
    }
    CHECK(cache.find("in use"));
    cache.store(std::to_string(i), value);
    std::size_t total_bytes = 0;
    for (const fs::path& file : folder.files()) total_bytes += fs::file_size(file);
    CHECK(total_bytes <= 16'000 + value.size());
  }
  CHECK(cache.peek("59"));
  CHECK_FALSE(cache.peek("0"));
  CHECK(fs::exists(folder.path() / "notes.kernel"));
}

TEST_CASE("disk cache: a reader never sees half of an entry") {
  const ScratchFolder folder;
  const std::string value(100'000, 'x');
  DiskCache(folder.path()).store("key", value);
  std::atomic<int> misses = 0;
  const auto work = [&] {
    DiskCache cache(folder.path());
    for (int i = 0; i < 30; ++i) misses += !cache.store("key", value) || cache.find("key") != value;
  };
  std::thread other(work);
  work();
  other.join();
  CHECK(misses == 0);
  CHECK(folder.files().size() == 1);
}

TEST_CASE("disk cache: the environment names its folder") {
  const ScopedVariable home("HOME", "/home/user");
  const ScopedVariable unset("FERRULE_CACHE_DIR", "");
  const ScopedVariable relative("XDG_CACHE_HOME", "relative");
  CHECK(kernel_cache_folder() == "/home/user/.cache/ferrule");
  const ScopedVariable absolute("XDG_CACHE_HOME", "/caches");
  CHECK(kernel_cache_folder() == "/caches/ferrule");
  const ScopedVariable own("FERRULE_CACHE_DIR", "/kernels");
  CHECK(kernel_cache_folder() == "/kernels");
}

TEST_CASE("digest: each quarter of it tells similar texts apart") {
  std::set<std::string> quarters;
  std::size_t texts = 0;
  for (std::size_t length = 1; length < 40; ++length) {
    for (std::size_t i = 0; i <= length; ++i, ++texts) {
      std::string text(length, '\0');
      if (i < length) text[i] = 1;
      for (int part = 0; part < 4; ++part) quarters.insert(digest(text).substr(8 * part, 8));
    }
  }
  CHECK(quarters.size() == 4 * texts);
}

}  // namespace ferrule::detail::testing
