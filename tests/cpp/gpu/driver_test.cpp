// What is particular to the CUDA driver. All but the first case need a GPU.
#include <doctest/doctest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdlib>
#include <numeric>
#include <thread>
#include <vector>

#include "base/system.h"
#include "ferrule/cuda.h"
#include "ferrule/error.h"
#include "gpu/needs.h"
#include "runtime/cuda/driver_api.h"
#include "runtime/driver.h"

namespace ferrule::detail::testing {
namespace {

void copy(Driver& driver, Address destination, const void* source, std::size_t size_bytes) {
  alignas(16) std::size_t count = size_bytes;
  const BoundArg args[] = {{reinterpret_cast<void*>(destination), size_bytes, Arg::Kind::Write},
                           {const_cast<void*>(source), size_bytes, Arg::Kind::Read},
                           {&count, sizeof(count), Arg::Kind::Inline}};
  const Launch launch{driver.copy_pipeline().kernel().get(), {}, {}, args, {}};
  driver.run({&launch, 1});
  driver.fence(Timing::Off)->wait();
}

template <typename Call>
bool throws_with(const char* part, Call&& call) {
  try {
    call();
  } catch (const BackendError& error) {
    return std::string_view(error.what()).find(part) != std::string_view::npos;
  }
  return false;
}

template <typename Child>
bool succeeds_in_child(Child&& child) {
  const pid_t process = fork();
  if (process == 0) _exit(child() ? 0 : 1);
  int status = -1;
  waitpid(process, &status, 0);
  return status == 0;
}

}  // namespace

TEST_CASE("cuda: it is available, or says why not") {
  const std::string reason = ferrule::cuda::unavailable_reason();
  CHECK(ferrule::cuda::is_available() == reason.empty());
  CHECK((cuda_device_count() > 0) == reason.empty());
  CHECK_THROWS_AS(open_cuda_driver(cuda_device_count()), BackendError);
  for (const auto& library : ferrule::cuda::libraries()) CHECK_FALSE(library.detail.empty());
}

TEST_CASE("cuda: any granule can be given back, and its neighbours keep their bytes" *
          needs_cuda()) {
  const auto driver = open_cuda_driver(0);
  PageSource& pages = driver->pages();
  const std::size_t granule = pages.granule();
  const Address start = pages.reserve(3 * granule).value();
  REQUIRE(pages.commit(start, 3 * granule));
  std::vector<std::uint32_t> words(3 * granule / 4);
  std::iota(words.begin(), words.end(), 0);
  copy(*driver, start, words.data(), 3 * granule);

  pages.decommit(start + granule, granule);
  std::uint32_t word = 0;
  driver->read(&word, start + 2 * granule, sizeof(word));
  CHECK(word == 2 * granule / 4);
  REQUIRE(pages.commit(start + granule, granule));
  pages.decommit(start, 3 * granule);
  pages.release(start, 3 * granule);
}

TEST_CASE("cuda: a copy takes host memory that is locked only in part" * needs_cuda()) {
  const auto driver = open_cuda_driver(0);
  const std::size_t granule = driver->pages().granule();
  const Address start = driver->pages().reserve(granule).value();
  REQUIRE(driver->pages().commit(start, granule));

  const std::size_t page = page_size();
  std::vector<std::uint8_t> bytes(8 * page);
  for (std::size_t i = 0; i < bytes.size(); ++i) bytes[i] = i % 251;
  std::uint8_t* locked = bytes.data() + page - reinterpret_cast<Address>(bytes.data()) % page;
  REQUIRE(driver->lock_host(locked, 2 * page, Access::ReadWrite));
  std::vector<std::uint8_t> back(5 * page + 3);
  copy(*driver, start, locked + 1, back.size());
  driver->read(back.data(), start, back.size());
  CHECK(std::equal(back.begin(), back.end(), locked + 1));

  driver->unlock_host(locked, 2 * page);
  driver->pages().decommit(start, granule);
  driver->pages().release(start, granule);
}

TEST_CASE("cuda: calls leave a thread's context as they found it" * needs_cuda()) {
  std::thread([] {
    const auto driver = open_cuda_driver(0);
    driver->fence(Timing::On)->wait();
    CHECK(driver->free_memory() <= driver->info().memory_size);
    cuda::CUcontext current = nullptr;
    cuda::api().cuCtxGetCurrent(&current);
    CHECK(current == nullptr);
  }).join();
}

TEST_CASE("cuda: a kernel knows its parameters, and needs its entry point" * needs_cuda()) {
  const auto driver = open_cuda_driver(0);
  const std::string source = "extern \"C\" __global__ void set(int* x, short y) { *x = y; }";
  const auto sizes = driver->compile("set", source).kernel()->traits().parameter_sizes;
  if (cuda::api().version >= 12040) CHECK(sizes == std::vector<std::size_t>{8, 2});
  CHECK(throws_with("no entry point", [&] { driver->compile("other", source); }));
}

TEST_CASE("cuda: a forked child is told that it cannot use the GPU" * needs_cuda()) {
  auto driver = open_cuda_driver(0);
  CHECK(succeeds_in_child([&] {
    const bool told = throws_with("forked", [&] { driver->fence(Timing::Off); });
    driver.reset();
    return told && !ferrule::cuda::is_available();
  }));
}

// The next case runs this one in a process of its own.
TEST_CASE("cuda: losing the GPU" * doctest::skip()) {
  const Device device = Device::shared().value();
  const Buffer buffer = device.alloc_private(4);
  CommandBuffer commands = device.command_buffer();
  const auto source = [] { return "extern \"C\" __global__ void stop() { __trap(); }"; };
  commands.dispatch(device.pipeline_from_source("stop", source), {}, {}, std::span<const Arg>());
  CHECK(throws_with("lost for this process", [&] { commands.commit().wait(); }));
  int word = 0;
  CHECK(throws_with("CUDA_ERROR_", [&] { buffer.upload(&word, sizeof(word)); }));
  CHECK(throws_with("lost for this process", [&] { (void)device.pipeline("fill_uint32"); }));
  CHECK(throws_with("lost for this process", [] { (void)Device::system_default(); }));
  device.drain();
  CHECK_NOTHROW(Device::cpu().alloc_shared(4).upload(&word, sizeof(word)));
}

TEST_CASE("cuda: after a fatal fault every call says so, and the process still ends cleanly" *
          needs_cuda()) {
  CHECK(succeeds_in_child([] {
    return execl("/proc/self/exe", "ferrule_tests", "--no-skip", "--minimal",
                 "--test-case=cuda: losing the GPU", nullptr) == 0;
  }));
}

}  // namespace ferrule::detail::testing
