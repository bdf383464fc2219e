#include "kernels/cpu/elementwise/assembly/assembled_strip.h"

#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <new>

#include "base/environment.h"
#include "base/sizes.h"

namespace ferrule::detail::cpu {
namespace {

// A variant's key has a bit for each port, which is set if it is uniform or non-temporal. After
// those comes the size of each prefetched array's elements.
constexpr int bits_for_size = 4;
static_assert(AssembledStrip::most_ports + AssembledStrip::most_prefetched * bits_for_size <= 64);

constexpr std::size_t most_bytes_in_turn = std::size_t{vectors_in_turn} * line_bytes;

std::atomic<bool>& is_assembling() {
  static std::atomic<bool> on{environment_flag("FERRULE_ASSEMBLE", true)};
  return on;
}

std::atomic<std::uint64_t> loop_count{0};

}  // namespace

/// Its pages are never both writable and executable.
struct AssembledStrip::Variant {
  Variant(std::uint64_t own_key, std::span<const std::uint8_t> code)
      : key(own_key), size_bytes(code.size()) {
    if (pages == MAP_FAILED) return;
    std::memcpy(pages, code.data(), size_bytes);
    if (::mprotect(pages, size_bytes, PROT_READ | PROT_EXEC) == 0)
      loop = reinterpret_cast<AssembledLoop>(pages);
  }
  Variant(const Variant&) = delete;
  Variant& operator=(const Variant&) = delete;
  ~Variant() {
    if (pages != MAP_FAILED) ::munmap(pages, size_bytes);
  }

  std::uint64_t key;
  std::size_t size_bytes;
  void* pages =
      ::mmap(nullptr, size_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  AssembledLoop loop = nullptr;  ///< Null if the system refused.
};

bool set_assembling(bool on) { return is_assembling().exchange(on); }
std::uint64_t assembled_loop_count() { return loop_count; }

std::unique_ptr<AssembledStrip> AssembledStrip::of(std::span<const Step> strip) {
  const int lanes = vector_lanes();
  if (!is_assembling() || !has_assembler || lanes < 8) return nullptr;
  Ports ports = ports_of(strip);
  if (ports.all.size() > most_ports) return nullptr;
  return std::make_unique<AssembledStrip>(strip, std::move(ports), lanes);
}

AssembledStrip::AssembledStrip(std::span<const Step> strip, Ports ports, int lanes)
    : steps_(strip), ports_(std::move(ports)), lanes_(lanes) {}

AssembledStrip::~AssembledStrip() {
  for (const std::atomic<const Variant*>& variant : variants_) delete variant.load();
}

LoopSpec AssembledStrip::spec_for(std::uint64_t key) const {
  const std::uint64_t uniform = key % (std::uint64_t{1} << ports_.input_count);
  LoopSpec spec{.formula = formula_of(steps_, ports_, uniform, lanes_ == 16),
                .ports = ports_.all,
                .uniform = uniform,
                .non_temporal = key % (std::uint64_t{1} << most_ports) - uniform,
                .prefetched_sizes = {},
                .prefetched_sixteenths = steps_.front().prefetch_to - steps_.front().prefetch_from,
                .lanes = lanes_};
  for (key >>= most_ports; key != 0; key >>= bits_for_size)
    spec.prefetched_sizes.push_back(static_cast<int>(key % (1U << bits_for_size)));
  return spec;
}

// It takes no lock, which a fork could leave held. Threads that come at once may all assemble.
AssembledLoop AssembledStrip::loop_for(std::uint64_t key) const {
  std::unique_ptr<const Variant> made;
  for (std::atomic<const Variant*>& place : variants_) {
    const Variant* variant = place.load(std::memory_order_acquire);
    if constexpr (has_assembler) {
      if (variant == nullptr) {
        try {
          if (!made) made = std::make_unique<const Variant>(key, assemble(spec_for(key)));
        } catch (const std::bad_alloc&) {
          return nullptr;
        }
        if (place.compare_exchange_strong(variant, made.get())) {
          variant = made.release();
          loop_count += variant->loop != nullptr ? 1 : 0;
        }
      }
    }
    if (variant != nullptr && variant->key == key) return variant->loop;
  }
  return nullptr;
}

/// Gives the element at which the non-temporal outputs reach a cache line. Those that disagree, and
/// those of which a turn fills no line, get plain stores.
std::int64_t AssembledStrip::align_non_temporal(Binding& binding) const {
  std::int64_t first = -1;
  for (std::uint64_t rest = binding.non_temporal; rest != 0; rest &= rest - 1) {
    const int port = std::countr_zero(rest);
    const auto size = static_cast<std::int64_t>(size_of(ports_.all[port].dtype));
    const std::int64_t lead_bytes = bytes_to_boundary(binding.addresses[port], line_bytes);
    const std::int64_t own = first < 0 ? lead_bytes / size : first;
    if (size > 1 && own * size % line_bytes == lead_bytes) {
      first = own;
    } else {
      binding.non_temporal ^= std::uint64_t{1} << port;
    }
  }
  return std::max<std::int64_t>(first, 0);
}

/// Runs the turn that starts at `first`, and keeps the results from `begin` to `end`. The other
/// lanes may read what has been overwritten.
void AssembledStrip::run_edge(AssembledLoop loop, const Binding& binding, std::int64_t first,
                              std::int64_t begin, std::int64_t end) const {
  alignas(line_bytes) std::byte results[most_ports][most_bytes_in_turn];
  std::array<const std::byte*, most_ports> addresses;
  const auto count = static_cast<int>(ports_.all.size());
  for (int port = 0; port < count; ++port) {
    const std::int64_t element = (binding.uniform >> port & 1) != 0 ? 0 : first;
    addresses[port] = port < ports_.input_count
                          ? binding.addresses[port] + element * size_of(ports_.all[port].dtype)
                          : results[port];
  }
  loop(addresses.data(), 0, turn());
  for (int port = ports_.input_count; port < count; ++port) {
    const std::size_t size = size_of(ports_.all[port].dtype);
    std::memcpy(const_cast<std::byte*>(binding.addresses[port]) + begin * size,
                results[port] + (begin - first) * size, (end - begin) * size);
  }
}

bool AssembledStrip::run(Binding& binding, std::int64_t count,
                         const TilePrefetcher& prefetcher) const {
  const std::int64_t begin = align_non_temporal(binding);
  const std::int64_t end = begin + ((count - begin) & -turn());
  const Step& first = steps_.front();
  std::uint64_t key = binding.uniform | binding.non_temporal;
  if (first.prefetch_from != first.prefetch_to) {
    for (int i = 0; i < std::min(prefetcher.operand_count(), most_prefetched); ++i) {
      const TilePrefetcher::Tile tile = prefetcher.tile(i);
      binding.addresses[ports_.all.size() + i] =
          tile.first + count * first.prefetch_from / 16 * tile.element_bytes;
      key |= static_cast<std::uint64_t>(tile.element_bytes) << (most_ports + i * bits_for_size);
    }
  }
  const AssembledLoop middle = loop_for(key);
  const AssembledLoop edge = end - begin == count ? middle : loop_for(binding.uniform);
  if (middle == nullptr || edge == nullptr) return false;
  // The tail of a non-temporal output has plain stores, and later ones would queue behind its miss.
  for (std::uint64_t rest = end < count ? binding.non_temporal : 0; rest != 0; rest &= rest - 1) {
    const int port = std::countr_zero(rest);
    const auto size = static_cast<std::int64_t>(size_of(ports_.all[port].dtype));
    prefetch_run<2>(binding.addresses[port] + end * size, (count - end) * size);
  }
  if (begin > 0) run_edge(edge, binding, 0, 0, begin);
  if (end > begin) middle(binding.addresses.data(), begin, end);
  if (end < count) run_edge(edge, binding, count - turn(), end, count);
  return true;
}

}  // namespace ferrule::detail::cpu
