"""Times plain kernels in Metal's language on the default device, beside ferrule's own ops.

Each figure is the least of five evals.
"""

import timeit
from collections.abc import Callable, Iterator

import ferrule.core as mx

SILU = """const uint i = thread_position_in_grid.x;
if (i >= x_shape[0] * N) return;
const float v = x[i];
out[i] = T(v / (1 + exp(-v)));"""
NORM = """threadgroup float sums[8];
const uint own = thread_index_in_threadgroup, start = threadgroup_position_in_grid.x * N;
float sum = 0;
for (uint i = own; i < N; i += 256) sum += float(x[start + i]) * float(x[start + i]);
sum = simd_sum(sum);
if (own % 32 == 0) sums[own / 32] = sum;
threadgroup_barrier(mem_flags::mem_threadgroup);
const float factor = rsqrt(simd_sum(own % 32 < 8 ? sums[own % 32] : 0) / N);
for (uint i = own; i < N; i += 256) out[start + i] = T(x[start + i] * factor);"""
SQUARE = """const uint2 corner = 32 * threadgroup_position_in_grid.xy;
simdgroup_matrix<T, 8, 8> left[4], right[4];
simdgroup_float8x8 sums[16];
for (int i = 0; i < 16; ++i) sums[i] = simdgroup_float8x8(0);
for (uint k = 0; k < N; k += 8) {
  for (int i = 0; i < 4; ++i) {
    simdgroup_load(left[i], x, N, ulong2(k, corner.y + 8 * i));
    simdgroup_load(right[i], x, N, ulong2(corner.x + 8 * i, k));
  }
  for (int i = 0; i < 16; ++i)
    simdgroup_multiply_accumulate(sums[i], left[i / 4], right[i % 4], sums[i]);
}
for (int i = 0; i < 16; ++i) {
  left[0].thread_elements() = vec<T, 2>(sums[i].thread_elements());
  simdgroup_store(left[0], out, N, ulong2(corner + 8 * uint2(i % 4, i / 4)));
}"""

Run = Callable[[], mx.array]


def kernel_on(x: mx.array, source: str, grid: tuple[int, int], threads: int) -> Run:
    kernel = mx.fast.metal_kernel("timed", ["x"], ["out"], source)
    call = {"inputs": [x], "output_shapes": [x.shape], "output_dtypes": [x.dtype]}
    sizes = {"grid": (*grid, 1), "threadgroup": (threads, 1, 1)}
    template = [("T", x.dtype), ("N", x.shape[1])]
    return lambda: kernel(**call, **sizes, template=template)[0]  # type: ignore[operator]


def cases(dtype: mx.Dtype) -> Iterator[tuple[str, Run, Run]]:
    rows, side = (16384, 2048) if mx.default_device() == mx.gpu else (1024, 256)
    x, a = mx.random.normal((rows, 4096), dtype), mx.random.normal((side, side), dtype)
    mx.eval(x, a)
    yield "silu", kernel_on(x, SILU, (x.size, 1), 256), lambda: x * mx.sigmoid(x)
    yield "norm", kernel_on(x, NORM, (256 * rows, 1), 256), lambda: mx.fast.rms_norm(x, None, 0)
    yield "matmul", kernel_on(a, SQUARE, (side, side // 32), 32), lambda: a @ a


def milliseconds(run: Run) -> float:
    return 1e3 * min(timeit.repeat(lambda: mx.eval(run()), number=1, repeat=5))


def main() -> None:
    print(f"{'ms':30} {'kernel':>8} {'own op':>8} {'error':>8}")
    for dtype in (mx.float32, mx.bfloat16):
        for name, kernel, own in cases(dtype):
            error = (mx.abs(kernel() - own()).max() / mx.abs(own()).max()).item()
            times = f"{milliseconds(kernel):8.3f} {milliseconds(own):8.3f}"
            print(f"{name:7}{dtype!s:23} {times} {error:8.0e}", flush=True)


if __name__ == "__main__":
    main()
