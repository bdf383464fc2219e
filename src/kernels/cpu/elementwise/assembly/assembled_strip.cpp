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

constexpr std::size_t most_bytes_in_turn = std::size_t{vectors_in_turn} * line_bytes;

std::atomic<bool>& is_assembling() {
  static std::atomic<bool> on{environment_flag("FERRULE_ASSEMBLE", true)};
  return on;
}

std::atomic<std::uint64_t> loop_count{0};

}  // namespace

/// Its pages are never both writable and executable.
struct AssembledStrip::Variant {
  Variant(const LoopForm& own_form, std::span<const std::uint8_t> code)
      : form(own_form), size_bytes(code.size()) {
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

  LoopForm form;
  std::size_t size_bytes;
  void* pages =
      ::mmap(nullptr, size_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  AssembledLoop loop = nullptr;  ///< Null if the system refused.
};

bool set_assembling(bool on) { return is_assembling().exchange(on); }
std::uint64_t assembled_loop_count() { return loop_count; }

bool can_assemble(const Step& step) {
  return has_assembler && is_traceable(step) &&
         vector_lanes() >= (step.meaning.operand == Dtype::Float64 ? 16 : 8);
}

std::unique_ptr<AssembledStrip> AssembledStrip::of(std::span<const Step> strip) {
  if (!is_assembling()) return nullptr;
  Ports ports = ports_of(strip);
  if (ports.all.size() > most_ports) return nullptr;
  return std::make_unique<AssembledStrip>(strip, std::move(ports));
}

AssembledStrip::AssembledStrip(std::span<const Step> strip, Ports ports)
    : steps_(strip),
      ports_(std::move(ports)),
      has_masks_(vector_lanes() == 16),
      lanes_(vector_lanes() / (strip.front().meaning.operand == Dtype::Float64 ? 2 : 1)) {}

AssembledStrip::~AssembledStrip() {
  for (const std::atomic<const Variant*>& variant : variants_) delete variant.load();
}

// It takes no lock, which a fork could leave held. Threads that come at once may all assemble.
AssembledLoop AssembledStrip::loop_for(const LoopForm& form) const {
  std::unique_ptr<const Variant> made;
  for (std::atomic<const Variant*>& place : variants_) {
    const Variant* variant = place.load(std::memory_order_acquire);
    if constexpr (has_assembler) {
      if (variant == nullptr) {
        try {
          if (!made) {
            made = std::make_unique<const Variant>(
                form, assemble({formula_of(steps_, ports_, form.shared(), has_masks_), ports_.all,
                                form, steps_.front().prefetch_to - steps_.front().prefetch_from,
                                lanes_, has_masks_}));
          }
        } catch (const std::bad_alloc&) {
          return nullptr;
        }
        if (place.compare_exchange_strong(variant, made.get())) {
          variant = made.release();
          loop_count += variant->loop != nullptr ? 1 : 0;
        }
      }
    }
    if (variant != nullptr && variant->form == form) return variant->loop;
  }
  return nullptr;
}

/// Gives the element at which the non-temporal outputs reach a cache line. Those that disagree, and
/// those of which a turn fills no line, get plain stores.
std::int64_t AssembledStrip::align_non_temporal(const LoopFrame& frame, LoopForm& form) const {
  std::int64_t first = -1;
  for (std::uint64_t rest = form.non_temporal; rest != 0; rest &= rest - 1) {
    const int port = std::countr_zero(rest);
    const int size = ports_.all[port].size;
    const std::int64_t lead_bytes = bytes_to_boundary(frame.addresses[port], line_bytes);
    const std::int64_t own = first < 0 ? lead_bytes / size : first;
    if (size > 1 && own * size % line_bytes == lead_bytes) {
      first = own;
    } else {
      form.non_temporal ^= std::uint64_t{1} << port;
    }
  }
  return std::max<std::int64_t>(first, 0);
}

/// Runs the turn that starts at `first`, and keeps the results from `begin` to `end`. The other
/// lanes may read what has been overwritten.
void AssembledStrip::run_edge(AssembledLoop loop, const Binding& binding, std::int64_t first,
                              std::int64_t begin, std::int64_t end) const {
  alignas(line_bytes) std::byte results[most_ports][most_bytes_in_turn];
  const auto& addresses = binding.frame.addresses;
  LoopFrame own;
  const auto count = static_cast<int>(ports_.all.size());
  for (int port = 0; port < ports_.input_count; ++port) {
    const std::int64_t element = (binding.form.shared() >> port & 1) != 0 ? 0 : first;
    own.addresses[port] = addresses[port] + element * ports_.all[port].size;
  }
  for (int port = ports_.input_count; port < count; ++port) own.addresses[port] = results[port];
  std::copy_n(&addresses[count], most_prefetched, &own.addresses[count]);
  loop(&own, 0, turn());
  for (int port = ports_.input_count; port < count; ++port) {
    const std::size_t size = ports_.all[port].size;
    std::memcpy(const_cast<std::byte*>(addresses[port]) + begin * size,
                results[port] + (begin - first) * size, (end - begin) * size);
  }
}

void AssembledStrip::run_row(AssembledLoop plain, const Binding& binding,
                             std::int64_t count) const {
  AssembledLoop middle = plain;
  std::int64_t begin = 0;
  if (LoopForm form = binding.form; form.non_temporal != 0) {
    begin = align_non_temporal(binding.frame, form);
    if (const AssembledLoop own = loop_for(form)) middle = own;
  }
  const std::int64_t end = begin + ((count - begin) & -turn());
  // The tail of a non-temporal output has plain stores, and later ones would queue behind its miss.
  for (std::uint64_t rest = end < count ? binding.form.non_temporal : 0; rest != 0;
       rest &= rest - 1) {
    const int port = std::countr_zero(rest);
    const int size = ports_.all[port].size;
    prefetch_run<2>(binding.frame.addresses[port] + end * size, (count - end) * size);
  }
  if (begin > 0) run_edge(plain, binding, 0, 0, begin);
  if (end > begin) middle(&binding.frame, begin, end);
  if (end < count) run_edge(plain, binding, count - turn(), end, count);
}

bool AssembledStrip::run_rows(Binding& binding, TileSize size) const {
  LoopForm form = binding.form;
  form.non_temporal = 0;
  const AssembledLoop plain = size.columns >= turn() ? loop_for(form) : nullptr;
  if (plain == nullptr) return false;
  const std::size_t count = ports_.all.size();
  const std::int64_t prefetched =
      size.columns * (steps_.front().prefetch_to - steps_.front().prefetch_from) / 16;
  for (std::int64_t left = size.rows;;) {
    run_row(plain, binding, size.columns);
    if (--left == 0) return true;
    for (std::size_t port = 0; port < count; ++port)
      binding.frame.addresses[port] += binding.frame.row_bytes[port];
    for (std::size_t i = 0; i < most_prefetched && form.prefetched_sizes[i] != 0; ++i)
      binding.frame.addresses[count + i] += prefetched * form.prefetched_sizes[i];
  }
}

bool AssembledStrip::run_bands(Binding& binding, TileSize size) const {
  const bool is_whole = size.rows % vectors_in_turn == 0 && size.columns % granule == 0;
  for (std::uint64_t rest = binding.form.non_temporal; rest != 0; rest &= rest - 1) {
    const int port = std::countr_zero(rest);
    if (!is_whole || ports_.all[port].size != sizeof(float) ||
        bytes_to_boundary(binding.frame.addresses[port], line_bytes) != 0 ||
        binding.frame.row_bytes[port] % line_bytes != 0)
      binding.form.non_temporal ^= std::uint64_t{1} << port;
  }
  binding.form.is_banded = true;
  const AssembledLoop loop = loop_for(binding.form);
  if (loop != nullptr) loop(&binding.frame, size.rows, size.columns);
  return loop != nullptr;
}

/// By the number of turns, of which a row's start and its edge each take about one more.
bool AssembledStrip::prefers_bands(TileSize size) const {
  if (size.rows == 1 ||
      (!has_masks_ && (size.rows % vectors_in_turn != 0 || size.columns % lanes_ != 0)))
    return false;
  const int shift = std::countr_zero(static_cast<unsigned>(lanes_));
  const std::int64_t vectors = (size.columns + lanes_ - 1) >> shift;
  const std::int64_t edge = (size.columns & (turn() - 1)) != 0 ? 1 : 0;
  return size.columns < turn() || ceil_div(size.rows, vectors_in_turn) * vectors <
                                      size.rows * (ceil_div(vectors, vectors_in_turn) + 1 + edge);
}

bool AssembledStrip::run(Binding& binding, TileSize size, const TilePrefetcher& prefetcher) const {
  const Step& first = steps_.front();
  if (first.prefetch_from != first.prefetch_to) {
    for (int i = 0; i < std::min(prefetcher.operand_count(), most_prefetched); ++i) {
      const TilePrefetcher::Tile tile = prefetcher.tile(i);
      binding.frame.addresses[ports_.all.size() + i] =
          tile.first + size.count() * first.prefetch_from / 16 * tile.element_bytes;
      binding.form.prefetched_sizes[i] = static_cast<std::uint8_t>(tile.element_bytes);
    }
  }
  return prefers_bands(size) ? run_bands(binding, size) : run_rows(binding, size);
}

}  // namespace ferrule::detail::cpu
