// Attention for many columns, as in a prompt.
//
// Everything is transposed, so that each lane has a column: scores^T = k q^T and out^T = v^T p^T.
// The softmax then needs no work across lanes, and keys and values need no packing.
#include "kernels/cpu/attention.h"
#include "kernels/cpu/support.h"
#include "kernels/cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/attention_lanes.cpp"
#include <hwy/foreach_target.h>

#include "kernels/cpu/math-inl.h"
#include "kernels/cpu/panel-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::detail::cpu::HWY_NAMESPACE {
namespace {

constexpr std::int64_t block_keys = 10 * strip_rows;

/// Each array but the last has a row of `block_columns` for each feature or key.
struct Workspace {
  float queries[max_head_size * block_columns];
  float sums[max_head_size * block_columns];
  float scores[block_keys * block_columns];
  float tops[block_columns];
  float weights[block_columns];
  float widened[block_columns * max_head_size];
};
static_assert(sizeof(Workspace) <= workspace_bytes && block_keys <= block_columns);

std::byte* bytes_of(float* data) { return reinterpret_cast<std::byte*>(data); }

/// out = a @ b or out += a @ b, where `b` and `out` have rows of `block_columns`.
void multiply(StripProduct<float> whole, std::int64_t rows, std::int64_t columns) {
  for (std::int64_t column = 0; column < columns; column += panel_width<float>) {
    for (std::int64_t row = 0; row < rows; row += strip_rows) {
      StripProduct<float> strip = whole;
      strip.a += row * whole.a_strides.row;
      strip.b = whole.b.from(0, column);
      strip.out = whole.out.from(row, column);
      multiply_strip<MultiplyAdd>(strip, std::min<std::int64_t>(strip_rows, rows - row),
                                  columns - column);
    }
  }
}

/// Turns the scores of `keys` keys into weights, and scales the sums so far to match.
void weigh(Workspace& space, std::int64_t keys, std::int64_t columns, std::int64_t value_size) {
  for (std::int64_t c = 0; c < columns; c += lanes<float>) {
    const Rows<float> scores{space.scores + c, block_columns};
    const Floats old_top = load(space.tops + c);
    Floats top = old_top;
    for (std::int64_t key = 0; key < keys; ++key) top = hn::Max(top, load(scores[key]));
    Floats total = splat(0.0F);
    for (std::int64_t key = 0; key < keys; ++key) {
      const Floats weights = math::exp(hn::Sub(load(scores[key]), top));
      store(weights, scores[key]);
      total = hn::Add(total, weights);
    }
    const Floats factor = math::exp(hn::Sub(old_top, top));
    store(top, space.tops + c);
    store(hn::MulAdd(load(space.weights + c), factor, total), space.weights + c);
    if (hn::AllTrue(float_tag, hn::Eq(top, old_top))) continue;
    const Rows<float> sums{space.sums + c, block_columns};
    for (std::int64_t i = 0; i < value_size; ++i) store(hn::Mul(load(sums[i]), factor), sums[i]);
  }
}

template <typename T>
class ColumnBlock {
 public:
  ColumnBlock(const AttentionJob& job, std::int64_t group, std::int64_t first_column)
      : job_(job),
        plan_(job.plan),
        shape_(plan_.shape),
        group_(group),
        count_(std::min(block_columns, plan_.columns() - first_column)),
        space_(*reinterpret_cast<Workspace*>(thread_workspace())) {
    for (std::int64_t c = 0; c < count_; ++c)
      columns_[c] = locate_column(plan_, group, first_column + c);
  }

  void run() {
    begin();
    const std::int64_t end = columns_[count_ - 1].keys;
    for (std::int64_t first = 0; first < end; first += block_keys) {
      const std::int64_t taken = std::min(block_keys, end - first);
      const Rows<const float> keys = as_floats(job_.k, plan_.k, first, taken, shape_.key_size);
      multiply({keys.data,
                {keys.stride, 1},
                {space_.queries, block_columns},
                shape_.key_size,
                {space_.scores, block_columns},
                false},
               taken, count_);
      mask(first, taken);
      weigh(space_, taken, count_, shape_.value_size);
      const Rows<const float> values = as_floats(job_.v, plan_.v, first, taken, shape_.value_size);
      multiply({values.data,
                {1, values.stride},
                {space_.scores, block_columns},
                taken,
                {space_.sums, block_columns},
                true},
               shape_.value_size, count_);
    }
    finish();
  }

 private:
  void begin() {
    const std::int64_t size = shape_.key_size;
    const Rows<float> scaled{space_.widened, round_up(size, 16)};
    for (std::int64_t c = 0; c < count_; ++c) {
      const T* query = reinterpret_cast<const T*>(job_.q) + columns_[c].q;
      for (std::int64_t i = 0; i < size; i += lanes<float>) {
        store(hn::Mul(load_up_to(query + i, size - i), splat(plan_.scale)), scaled[c] + i);
      }
    }
    std::fill(scaled[count_], scaled[block_columns], 0.0F);
    copy_tile(bytes_of(space_.queries), {block_columns, 1}, bytes_of(scaled.data),
              {1, scaled.stride}, {size, block_columns}, sizeof(float));
    std::fill_n(space_.sums, shape_.value_size * block_columns, 0.0F);
    std::fill_n(space_.weights, block_columns, 0.0F);
    // Unlike -infinity, this can be subtracted from a masked score.
    std::fill_n(space_.tops, block_columns, std::numeric_limits<float>::lowest());
  }

  Rows<const float> as_floats(const std::byte* array, const AttentionPlan::Strides4& strides,
                              std::int64_t first, std::int64_t count, std::int64_t size) {
    const T* data = reinterpret_cast<const T*>(array) + group_offset(plan_, strides, group_);
    const Rows<const T> rows{data + first * strides[2], strides[2]};
    if constexpr (std::is_same_v<T, float>) {
      return rows;
    } else {
      for (std::int64_t i = 0; i < count; ++i)
        convert_run(rows[i], space_.widened + i * size, size);
      return {space_.widened, size};
    }
  }

  void mask(std::int64_t first, std::int64_t taken) {
    if (shape_.mask == MaskKind::None ||
        (job_.mask == nullptr && first + taken <= columns_[0].keys)) {
      return;
    }
    const std::int64_t step = plan_.mask[3];
    for (std::int64_t c = 0; c < count_; ++c) {
      const Rows<float> scores{space_.scores + c, block_columns};
      const std::int64_t start = columns_[c].mask + first * step;
      if (shape_.mask == MaskKind::Boolean) {
        for (std::int64_t key = 0; key < taken; ++key) {
          if (job_.mask[start + key * step] == std::byte{0}) *scores[key] = -infinity;
        }
      } else if (shape_.mask == MaskKind::Additive) {
        const T* addends = reinterpret_cast<const T*>(job_.mask) + start;
        for (std::int64_t key = 0; key < taken; ++key) {
          *scores[key] += static_cast<float>(addends[key * step]);
        }
      }
      for (std::int64_t key = std::max<std::int64_t>(0, columns_[c].keys - first); key < taken;
           ++key) {
        *scores[key] = -infinity;
      }
    }
  }

  void finish() {
    const std::int64_t size = shape_.value_size;
    const Rows<float> sums{space_.widened, round_up(size, 16)};
    copy_tile(bytes_of(sums.data), {sums.stride, 1}, bytes_of(space_.sums), {1, block_columns},
              {block_columns, size}, sizeof(float));
    for (std::int64_t c = 0; c < count_; ++c) {
      T* out = reinterpret_cast<T*>(job_.out) + columns_[c].out;
      const float weight = space_.weights[c];
      for (std::int64_t i = 0; i < size; i += lanes<float>) {
        store_up_to(weight == 0 ? splat(0.0F) : hn::Div(load(sums[c] + i), splat(weight)), out + i,
                    size - i);
      }
    }
  }

  const AttentionJob& job_;
  const AttentionPlan& plan_;
  const AttentionShape& shape_;
  std::int64_t group_;
  std::int64_t count_;
  Workspace& space_;
  std::array<Column, block_columns> columns_;
};

}  // namespace

void run_lanes(const AttentionJob& job, std::int64_t group, std::int64_t first_column) {
  visit_float(job.plan.shape.dtype, [&]<typename T>(std::type_identity<T>) {
    ColumnBlock<T>(job, group, first_column).run();
  });
}

}  // namespace ferrule::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ferrule::detail::cpu {

HWY_EXPORT(run_lanes);

void attend_in_lanes(const AttentionJob& job, std::int64_t group, std::int64_t first_column) {
  HWY_DYNAMIC_DISPATCH(run_lanes)(job, group, first_column);
}

}  // namespace ferrule::detail::cpu
#endif
