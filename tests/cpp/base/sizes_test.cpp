// Sizes as text, the environment, and a container's limits.
#include <cstdlib>

#include "base/environment.h"
#include "base/system.h"
#include "helpers.h"

namespace ferrule::testing {

using detail::gibibyte;

TEST_CASE("sizes are read as people type them") {
  const std::pair<const char*, std::size_t> cases[] = {{"8GiB", 8 * gibibyte},
                                                       {"8 gb", 8'000'000'000},
                                                       {"1.5G", 3 * gibibyte / 2},
                                                       {" 512 ", 512},
                                                       {"80%", 800},
                                                       {"12.5 %", 125},
                                                       {"4Mi", 4 * mebibyte},
                                                       {"1e6", 1'000'000},
                                                       {"0", 0},
                                                       {"3 kB", 3000},
                                                       {"10 bytes", 10},
                                                       {".5KiB", 512}};
  for (const auto& item : cases) {
    INFO(item.first);
    CHECK(detail::parse_size(item.first, 1000) == item.second);
  }
  for (const char* text :
       {"", "GiB", "-1G", "1,5G", "8 GBs", "1.2.3", "101%", "1e30", "nan", "8 G B"}) {
    INFO(text);
    CHECK_THROWS_AS(detail::parse_size(text, 1000), InvalidArgument);
  }
  CHECK(detail::format_size(1023) == "1023 B");
  CHECK(detail::format_size(3 * gibibyte / 2) == "1.50 GiB");
}

TEST_CASE("a variable that cannot be read is named in the error") {
  constexpr auto name = "FERRULE_TEST_VARIABLE";
  setenv(name, "plenty", 1);
  CHECK(contains(message_of<Error>([] { return detail::environment_size(name, 1); }), name));
  CHECK(contains(message_of<Error>([] { return detail::environment_flag(name, true); }), name));
  CHECK(contains(message_of<Error>([] { return detail::environment_integer(name, 1, 9); }), name));
  setenv(name, " Off", 1);
  CHECK_FALSE(detail::environment_flag(name, true));
  setenv(name, "", 1);
  CHECK(detail::environment_flag(name, true));
  unsetenv(name);
}

TEST_CASE("a container's limits are the tightest of its groups") {
  const TemporaryFolder root;
  CHECK_FALSE(detail::container_limits(root.path()).memory_bytes);

  SUBCASE("version 2") {
    root.write("proc/self/cgroup", "0::/pod/app\n");
    root.write("sys/fs/cgroup/pod/memory.max", "1073741824\n");
    root.write("sys/fs/cgroup/pod/cpu.max", "max 100000\n");
    root.write("sys/fs/cgroup/pod/app/memory.max", "max\n");
    root.write("sys/fs/cgroup/pod/app/cpu.max", "150000 100000\n");
  }
  SUBCASE("version 2, which throttles before it kills") {
    root.write("proc/self/cgroup", "0::/app\n");
    root.write("sys/fs/cgroup/app/memory.max", "2147483648\n");
    root.write("sys/fs/cgroup/app/memory.high", "1073741824\n");
    root.write("sys/fs/cgroup/app/cpu.max", "150000 100000\n");
  }
  SUBCASE("version 1, with the container's own group mounted at the top") {
    root.write("proc/self/cgroup", "5:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc\n0::/\n");
    root.write("sys/fs/cgroup/memory/memory.limit_in_bytes", "1073741824\n");
    root.write("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "75000\n");
    root.write("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us", "50000\n");
  }
  const detail::ContainerLimits limits = detail::container_limits(root.path());
  CHECK(limits.memory_bytes == gibibyte);
  CHECK(limits.processors == 1.5);
}

TEST_CASE("the last cache counts once for each group of processors that shares one") {
  const TemporaryFolder root;
  CHECK(detail::last_cache_bytes(root.path()) == 0);
  const std::string folder = "sys/devices/system/cpu/cpu0/cache/index3/";
  root.write(folder + "size", "8192K\n");
  root.write(folder + "shared_cpu_map", "00000000,00000101\n");
  CHECK(detail::last_cache_bytes(root.path()) ==
        8 * detail::mebibyte * ((detail::thread_count() + 1) / 2));
  root.write(folder + "size", "307200K\n");
  CHECK(detail::last_cache_bytes(root.path()) == 16 * detail::mebibyte * detail::thread_count());
}

}  // namespace ferrule::testing
