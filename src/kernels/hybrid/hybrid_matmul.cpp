#include "kernels/hybrid/hybrid_matmul.h"

#include <algorithm>
#include <cmath>

#include "base/sizes.h"
#include "kernels/hybrid/exchange.h"
#include "kernels/kernel_set.h"
#include "runtime/device_state.h"

namespace ferrule::detail {
namespace {

/// Rows of weights are shared out in so many portions, which bounds the shapes that kernels meet.
constexpr std::int64_t portions = 32;
constexpr std::int64_t row_alignment = 64;

constexpr std::array weight_parts{&QuantizedMatmulLaunch::weights, &QuantizedMatmulLaunch::scales,
                                  &QuantizedMatmulLaunch::biases};

/// Of one row of each of those.
std::array<std::size_t, 3> row_sizes(const QuantizedMatmulShape& shape) {
  const std::size_t groups = shape.groups();
  const std::size_t biases = shape.format.has_biases() ? groups * size_of(shape.dtype) : 0;
  return {static_cast<std::size_t>(shape.row_bytes()), std::max(groups, biases), biases};
}

std::size_t weight_bytes(const QuantizedMatmulShape& shape, std::int64_t rows) {
  const auto [codes, scales, biases] = row_sizes(shape);
  return rows * (codes + scales + biases);
}

Buffer temporary(Encoder& encoder, std::size_t size_bytes) {
  return encoder.device().state().allocator.allocate(
      {size_bytes, Ordering::QueueOrdered, {"a matmul on the host"}});
}

/// A matmul whose result is `lines` runs, each with a cell for each of the weights' `shape.n` rows.
struct Split {
  QuantizedMatmulShape shape;
  std::int64_t lines;
  std::size_t cell_bytes;
  Location x;
  std::size_t x_bytes;
  Location out;
};

std::int64_t rows_for_gpu(const Rates& rates, std::int64_t rows) {
  const double cpu_time = rates.cpu.seconds_per_byte();
  const double share = cpu_time / (cpu_time + rates.link.seconds_per_byte());
  const std::int64_t portion = round_up(ceil_div(rows, portions), row_alignment);
  return std::min<std::int64_t>(
      std::llround(share * static_cast<double>(rows) / static_cast<double>(portion)) * portion,
      rows);
}

std::shared_ptr<Exchange> exchange_for(Encoder& encoder, const Split& split, Buffer& scratch) {
  const std::size_t out_bytes = split.lines * split.shape.n * split.cell_bytes;
  return std::make_shared<Exchange>(encoder.device(),
                                    split.x_bytes + out_bytes + 2 * Exchange::alignment,
                                    rates_for(split.shape), scratch);
}

/// `multiply(encoder, x, first, count, out)` records the product with some rows of the weights,
/// which the exchange holds.
template <typename Multiply>
void encode_split(Encoder& encoder, Exchange& exchange, const Split& split,
                  const Multiply& multiply) {
  const std::int64_t rows = split.shape.n;
  const std::int64_t gpu_rows = rows_for_gpu(exchange.rates, rows);
  const std::size_t gpu_line = gpu_rows * split.cell_bytes;
  const std::size_t cpu_line = (rows - gpu_rows) * split.cell_bytes;
  const Location x = exchange.take(split.x_bytes);
  const Location cpu_out = exchange.take(split.lines * cpu_line);
  const Exchange::Part on_cpu = [=](Encoder& host) {
    multiply(host, x, gpu_rows, rows - gpu_rows, cpu_out);
  };
  if (gpu_rows != rows) exchange.prepare(on_cpu);

  exchange.copies.add(address_of(x), address_of(split.x), split.x_bytes);
  const Arg posted = split.x.read();
  exchange.record(encoder, "post_to_host", {&posted, 1}, {2 * split.x_bytes, 0},
                  [&exchange, link_bytes = weight_bytes(split.shape, gpu_rows)](void* queue) {
                    exchange.post(queue);
                    exchange.begin_fetch(link_bytes);
                  });

  const bool is_in_place = split.lines == 1 || gpu_rows == 0 || gpu_rows == rows;
  const Buffer apart = is_in_place ? Buffer() : temporary(encoder, split.lines * gpu_line);
  const Location gpu_out = is_in_place ? split.out : Location{&apart};
  if (gpu_rows != 0) multiply(encoder, split.x, 0, gpu_rows, gpu_out);

  const std::size_t cpu_bytes = weight_bytes(split.shape, rows - gpu_rows);

  const auto finish = [=, &exchange, lines = split.lines, out = address_of(split.out),
                       from_gpu = address_of(gpu_out)](void* queue) {
    exchange.end_fetch();
    exchange.run_on_cpu(on_cpu, cpu_bytes);
    for (std::int64_t line = 0; line < lines; ++line) {
      const Address start = out + line * (gpu_line + cpu_line);
      if (!is_in_place) exchange.copies.add(start, from_gpu + line * gpu_line, gpu_line);
      exchange.copies.add(start + gpu_line, address_of(cpu_out) + line * cpu_line, cpu_line);
    }
    exchange.copies.start(queue);
  };
  const Arg written[] = {split.out.write(), gpu_out.read()};
  exchange.record(encoder, "matmul_on_host", written, {cpu_bytes, 0}, finish);
  exchange.finish_recording(encoder);
}

QuantizedMatmulLaunch with_held_weights(Exchange& exchange, QuantizedMatmulLaunch launch) {
  for (const auto part : weight_parts) launch.*part = exchange.hold(launch.*part);
  return launch;
}

/// One gathered matmul, from its recording to its end.
class Gathering {
 public:
  Gathering(Encoder& encoder, const QuantizedMatmulLaunch& launch, const ExpertSlots& cache,
            Buffer& scratch)
      : shape_(launch.shape),
        x_bytes_(shape_.lefts * shape_.m * shape_.k * size_of(shape_.dtype)),
        index_bytes_(shape_.pairs * sizeof(std::uint32_t)),
        result_bytes_(shape_.m * shape_.n * size_of(shape_.dtype)),
        exchange_(std::make_shared<Exchange>(
            encoder.device(),
            x_bytes_ + 3 * index_bytes_ + shape_.pairs * result_bytes_ + 5 * Exchange::alignment,
            rates_for(shape_), scratch)),
        on_cpu_(with_held_weights(*exchange_, launch)),
        experts_(cache.experts),
        slots_(cache.slots),
        out_(address_of(launch.out)) {
    on_cpu_.x = exchange_->take(x_bytes_);
    on_cpu_.left_indices = exchange_->take(index_bytes_);
    on_cpu_.right_indices = exchange_->take(index_bytes_);
    on_cpu_.out = exchange_->take(shape_.pairs * result_bytes_);
    chosen_slots_ = exchange_->take(index_bytes_);
    exchange_->prepare(cpu_part());
    CopyList& copies = exchange_->copies;
    copies.add(address_of(on_cpu_.x), address_of(launch.x), x_bytes_);
    copies.add(address_of(on_cpu_.left_indices), address_of(launch.left_indices), index_bytes_);
    copies.add(address_of(on_cpu_.right_indices), address_of(launch.right_indices), index_bytes_);
  }

  [[nodiscard]] Exchange& exchange() const { return *exchange_; }

  /// The GPU's part will find its experts in `cache`, by `indices`.
  void share_out(void* queue, Address cache, Address indices) {
    exchange_->post(queue);
    exchange_->wait_for_post();
    const std::span<std::uint32_t> picks = indices_at(on_cpu_.right_indices);
    for (std::uint32_t& pick : picks) pick = std::min<std::uint32_t>(pick, shape_.rights - 1);
    const Rates& rates = exchange_->rates;
    assignment_ = experts_->assign(picks, slots_,
                                   rates.link.seconds_per_byte() / rates.cpu.seconds_per_byte());
    if (slots_.count == 0) return;
    const std::array<std::size_t, 3> sizes = row_sizes(shape_);
    const std::array<std::size_t, 4> offsets = slot_offsets(shape_, slots_.count);
    for (const auto [expert, slot] : assignment_.fetches) {
      for (int part = 0; part < shape_.format.parts(); ++part) {
        const std::size_t size = shape_.n * sizes[part];
        exchange_->copies.add(cache + offsets[part] + slot * size,
                              address_of(on_cpu_.*weight_parts[part]) + expert * size, size);
      }
    }
    std::ranges::copy(assignment_.slots, indices_at(chosen_slots_).begin());
    exchange_->copies.add(indices, address_of(chosen_slots_), index_bytes_);
    exchange_->begin_fetch(weight_bytes(shape_, shape_.n * std::ssize(assignment_.fetches)));
    exchange_->copies.start(queue);
    exchange_->end_fetch();
  }

  /// The CPU's results replace what the GPU has made of their stand-ins.
  void finish(void* queue) {
    const std::vector<std::uint32_t>& places = assignment_.host_picks;
    for (const Location& indices : {on_cpu_.left_indices, on_cpu_.right_indices}) {
      const std::span<std::uint32_t> values = indices_at(indices);
      for (std::size_t i = 0; i < places.size(); ++i) values[i] = values[places[i]];
    }
    on_cpu_.shape.pairs = std::ssize(places);
    exchange_->run_on_cpu(cpu_part(), weight_bytes(shape_, shape_.n * std::ssize(places)));
    for (std::size_t i = 0; i < places.size(); ++i) {
      exchange_->copies.add(out_ + places[i] * result_bytes_,
                            address_of(on_cpu_.out) + i * result_bytes_, result_bytes_);
    }
    exchange_->copies.start(queue);
  }

 private:
  [[nodiscard]] Exchange::Part cpu_part() const {
    return [this](Encoder& host) { kernels_for(cpu).quantized_matmul(host, on_cpu_); };
  }

  [[nodiscard]] std::span<std::uint32_t> indices_at(const Location& place) const {
    void* const start = static_cast<char*>(place.buffer->contents()) + place.offset;
    return {static_cast<std::uint32_t*>(start), static_cast<std::size_t>(shape_.pairs)};
  }

  const QuantizedMatmulShape shape_;
  const std::size_t x_bytes_;
  const std::size_t index_bytes_;
  const std::size_t result_bytes_;  ///< Of one pair.
  const std::shared_ptr<Exchange> exchange_;
  QuantizedMatmulLaunch on_cpu_;
  const std::shared_ptr<HotExperts> experts_;
  const HotExperts::Slots slots_;
  const Address out_;
  Location chosen_slots_;
  HotExperts::Assignment assignment_;
};

}  // namespace

void hybrid_matmul(Encoder& encoder, const MatmulLaunch& launch, Buffer& scratch) {
  const bool is_right = launch.b.data.buffer->contents() != nullptr;
  const auto weights = is_right ? &MatmulLaunch::b : &MatmulLaunch::a;
  const auto other = is_right ? &MatmulLaunch::a : &MatmulLaunch::b;
  const auto rows = is_right ? &MatmulLaunch::n : &MatmulLaunch::m;
  const std::int64_t tokens = is_right ? launch.m : launch.n;
  const std::int64_t batch = element_count(launch.batch);
  const std::size_t size = size_of(launch.dtype);

  const MatrixOperand& x = launch.*other;
  std::int64_t extent = 1 + ((is_right ? launch.m : launch.k) - 1) * x.row_stride +
                        ((is_right ? launch.k : launch.n) - 1) * x.column_stride;
  for (std::size_t axis = 0; axis < launch.batch.size(); ++axis)
    extent += (launch.batch[axis] - 1) * x.batch_strides[axis];
  const Split split{
      {.dtype = launch.dtype, .format = {}, .m = batch * tokens, .n = launch.*rows, .k = launch.k},
      batch * (is_right ? tokens : 1),
      (is_right ? 1 : tokens) * size_of(launch.out_dtype()),
      x.data,
      extent * size,
      launch.out};

  const std::shared_ptr<Exchange> exchange = exchange_for(encoder, split, scratch);
  MatmulLaunch whole = launch;
  (whole.*weights).data = exchange->hold((launch.*weights).data);
  const std::size_t row_bytes = (is_right ? launch.b.column_stride : launch.a.row_stride) * size;
  encode_split(encoder, *exchange, split,
               [=](Encoder& on, const Location& from, std::int64_t first, std::int64_t count,
                   const Location& out) {
                 MatmulLaunch part = whole;
                 (part.*weights).data = (whole.*weights).data + first * row_bytes;
                 (part.*other).data = from;
                 part.*rows = count;
                 part.out = out;
                 kernels_for(on.device().id()).matmul(on, part);
               });
}

void hybrid_matmul(Encoder& encoder, const QuantizedMatmulLaunch& launch, Buffer& scratch) {
  const QuantizedMatmulShape& shape = launch.shape;
  const std::size_t size = size_of(shape.dtype);
  const Split split{shape, shape.m, size, launch.x, shape.m * shape.k * size, launch.out};
  const std::shared_ptr<Exchange> exchange = exchange_for(encoder, split, scratch);
  encode_split(encoder, *exchange, split,
               [whole = with_held_weights(*exchange, launch)](
                   Encoder& on, const Location& from, std::int64_t first, std::int64_t count,
                   const Location& out) {
                 QuantizedMatmulLaunch part = whole;
                 for (int i = 0; i < whole.shape.format.parts(); ++i)
                   part.*weight_parts[i] =
                       whole.*weight_parts[i] + first * row_sizes(whole.shape)[i];
                 part.x = from;
                 part.shape.n = count;
                 part.out = out;
                 kernels_for(on.device().id()).quantized_matmul(on, part);
               });
}

std::array<std::size_t, 4> slot_offsets(const QuantizedMatmulShape& shape, std::size_t count) {
  const std::array<std::size_t, 3> sizes = row_sizes(shape);
  std::array<std::size_t, 4> offsets{};
  for (std::size_t part = 0; part < sizes.size(); ++part)
    offsets[part + 1] =
        offsets[part] + round_up(count * shape.n * sizes[part], Exchange::alignment);
  return offsets;
}

void hybrid_gather_matmul(Encoder& encoder, const QuantizedMatmulLaunch& launch,
                          const ExpertSlots& cache, Buffer& scratch) {
  const auto gathering = std::make_shared<Gathering>(encoder, launch, cache, scratch);
  Exchange& exchange = gathering->exchange();
  const Buffer indices = temporary(encoder, launch.shape.pairs * sizeof(std::uint32_t));
  const Buffer& slots = cache.buffer ? cache.buffer : indices;
  const Arg posted[] = {launch.x.read(), launch.left_indices.read(), launch.right_indices.read(),
                        Arg::write(slots), Arg::write(indices)};
  exchange.record(encoder, "fetch_experts", posted, {},
                  [gathering, to = address_of(slots, 0), by = address_of(indices, 0)](void* queue) {
                    gathering->share_out(queue, to, by);
                  });
  if (cache.buffer) {
    QuantizedMatmulLaunch on_gpu = launch;
    on_gpu.shape.rights = cache.slots.count;
    on_gpu.right_indices = {&indices};
    const std::array<std::size_t, 4> offsets = slot_offsets(launch.shape, cache.slots.count);
    for (int part = 0; part < launch.shape.format.parts(); ++part)
      on_gpu.*weight_parts[part] = {&cache.buffer, offsets[part]};
    kernels_for(encoder.device().id()).quantized_matmul(encoder, on_gpu);
  }
  const Arg written = launch.out.write();
  exchange.record(encoder, "matmul_on_host", {&written, 1}, {},
                  [gathering](void* queue) { gathering->finish(queue); });
  exchange.finish_recording(encoder);
}

}  // namespace ferrule::detail
