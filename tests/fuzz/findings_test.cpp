// Every input that a fuzzer has found a fault with, in findings/PARSER/.
#include <iterator>

#include "helpers.h"
#include "parsers.h"

namespace ferrule::testing {

TEST_CASE("what the fuzzers found is refused") {
  int count = 0;
  for (const Parser& parser : parsers()) {
    const auto folder = std::filesystem::path(FERRULE_FINDINGS) / parser.name;
    if (!exists(folder)) continue;
    for (const auto& finding : std::filesystem::directory_iterator(folder)) {
      INFO(finding.path().string());
      std::ifstream file(finding.path(), std::ios::binary);
      const std::string bytes(std::istreambuf_iterator<char>(file), {});
      CHECK_THROWS_AS(parser.run(bytes), Error);
      ++count;
    }
  }
  CHECK(count > 0);
}

}  // namespace ferrule::testing
