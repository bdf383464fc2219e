#include "runtime/queue/hazards.h"

#include <doctest/doctest.h>

#include <bitset>
#include <random>

namespace ferrule::detail {
namespace {

TEST_CASE("a barrier is needed exactly where a byte is written and touched again") {
  constexpr std::size_t bytes = 400;
  std::mt19937 engine(5);
  Hazards hazards;
  std::bitset<bytes> read;
  std::bitset<bytes> written;
  for (int round = 0; round < 20000; ++round) {
    BoundArg arg{};
    arg.kind = engine() % 4 == 0 ? Arg::Kind::Write : Arg::Kind::Read;
    arg.reach.begin = engine() % (bytes - 12);
    arg.reach.end = arg.reach.begin + engine() % 12;
    std::bitset<bytes> touched;
    for (Address at = arg.reach.begin; at < arg.reach.end; ++at) touched.set(at);
    const bool writes = arg.kind == Arg::Kind::Write;
    const bool conflicts = (touched & (writes ? read | written : written)).any();
    REQUIRE(hazards.add({&arg, 1}) == conflicts);
    if (conflicts) read = written = {};
    (writes ? written : read) |= touched;
  }
}

}  // namespace
}  // namespace ferrule::detail
