"""Kernels in Metal's language, on every device. Each test has one kernel, as each is compiled."""

import math
import shutil

import numpy as np
import pytest

import ferrule.core as mx
from arrays import assert_matches, rounded, sample

pytestmark = pytest.mark.skipif(not shutil.which("c++"), reason="there is no compiler")
# The stand-in for Metal has only the part of the library that ferrule's own kernels use.
whole_library = pytest.mark.heavy


def run(body, shape, grid, group, header="", dtype=mx.float32, options=None, **inputs):
    options = dict(options or {})
    atomic = options.pop("atomic_outputs", False)
    kernel = mx.fast.metal_kernel("mine", list(inputs), ["out"], body, header, True, atomic)
    return kernel(
        inputs=list(inputs.values()),
        output_shapes=[shape],
        output_dtypes=[dtype],
        grid=(*grid, 1, 1)[:3],
        threadgroup=(*group, 1, 1)[:3],
        **options,
    )[0]


def check_table(table, setup, threads=1, header="", **inputs):
    """`table` has expressions, and their values for each of the threads of one threadgroup."""
    stores = "".join(
        f"out[{row * threads} + thread_position_in_grid.x] = float({expression});\n"
        for row, expression in enumerate(table)
    )
    out = run(setup + stores, (len(table), threads), [threads], [threads], header, **inputs)
    for (expression, want), got in zip(table.items(), np.array(out), strict=True):
        np.testing.assert_allclose(got, want, rtol=2e-6, err_msg=expression)


HEADER = """
#include <metal_stdlib>
using namespace metal;
#define LARGER(a, b) ((a) > (b) ? (a) : (b))
#define SCRATCH(name) thread float name[2]
constant float WEIGHTS[] = {0.5, 1.5, 2.5};
constant float TWICE = WEIGHTS[1] * 2;
constant constexpr int COUNT = 2 > 1 ? 3 : 4;
constant half TENTH = 0.1h;
struct Body { float3 place; float mass; float rg; };
struct Tight { packed_float3 place; float mass; };
struct Sizes { static constant constexpr const int side = 8; };
template <typename T> inline T first(const device T* values) { return values[0]; }
template <typename T> inline T first(const thread T* values) { return values[0]; }
inline float2 exp(float2 z, int) { return exp(z.x) * float2(cos(z.y), sin(z.y)); }
inline void swap_ends(thread float4& v) { v.xw = v.wx; }
inline float erf(float x) { return 7 * x; }
"""


@whole_library
def test_types_and_functions(device):
    setup = """
    const float f = x[0]; const int n = int(x[1]); const half h = half(x[2]); bfloat b = bfloat(f);
    float4 v = float4(f, float2(2, 3), 4); float4 w = v; swap_ends(w); w.yz *= 2; w[0] += 1;
    const float4 loose = *(const device float4*)(x + 1);
    SCRATCH(own); own[0] = 9; float other = 0; (n > 0 ? own[1] : other) = 6;
    Body body = {float3(1), 2, 5}; int power; float cosine;
    float2x2 m = float2x2(float2(1, 2), float2(3, f));
    """
    tenth = float(np.float16(0.1))
    table = {
        "sizeof(0.5) + sizeof(1e3) + sizeof(1.0h) + sizeof(h * 2) + sizeof(h * f)": 16,
        "TENTH": tenth,
        "h * h": np.float16(tenth) ** 2,
        "half(65520 + f)": np.inf,
        "half(f * 0x1p-24)": 2**-23,
        "bfloat(257 + f - 1.5) + 0.0f": 256,
        "b * b - b": 0.75,
        "n > 0 ? h : 0": tenth,
        "n < 0 ? 0.5 : n > 9 ? f : h": tenth,
        "LARGER(h, 0.0f)": tenth,
        "as_type<ushort>(n > 0 ? h : -h)": np.float16(0.1).view(np.uint16),
        "as_type<uchar4>(0x01020304 * n).y": 15,
        "own[1] + other": 6,
        "dot(w, float4(1, 10, 100, 1000))": 5 + 40 + 600 + 1500,
        "v.zyx.x + v.gb.r + body.rg": 10,
        "loose.x + loose.w": 5 + 8,
        "(vec<half, 8>(vec<float, 8>(v, w)) * 2 + vec<half, 8>(1))[5]": 9,
        "select(v, -v, v > 2).z + any(v == 3) + all(v == 3)": -2,
        "(uint2(n, 64) >> 1 | 1).x + int3(v.xyz * 1.5).z": 7,
        "sizeof(Body) + sizeof(Tight) + sizeof(half3)": 32 + 16 + 8,
        "WEIGHTS[n - 3] + TWICE + COUNT + Sizes::side": 16.5,
        "first(x) + first(&own[0]) + ::erf(1)": 17.5,
        "exp(float2(0, f), 0).y + metal::precise::exp(f)": math.sin(1.5) + math.exp(1.5),
        "fast::tanh(v).x + rsqrt(v.w) + pow(f, 2)": math.tanh(1.5) + 0.5 + 2.25,
        "max(NAN, f) + min(f, NAN) + clamp(n, 0, 3)": 6,
        "round(2.5) + rint(2.5) + fract(-f) + sign(-f)": 4.5,
        "mix(2.0, 4.0, f) + smoothstep(1.0, 2.0, f) + step(2.0, f)": 5.5,
        "sinpi(f) + cospi(1e6 + f) + log1p(1e-10f) * 2e10": 1,
        "frexp(f * 4, power)": 0.75,
        "power + ldexp(f, 3)": 15,
        "sincos(f, cosine)": math.sin(1.5),
        "cosine": math.cos(1.5),
        "(nextafter(f, 2.0f) - f) * 0x1p23": 1,
        "length(cross(v.xyz, float3(0, 0, 2))) + normalize(v.zw).y": 5.8,
        "(m * float2(1, 1)).y + determinant(m * transpose(m))": 3.5 + 4.5**2,
        "popcount(-n) + clz(uchar(n)) + ctz(n * 8) + ctz(0u)": 31 + 5 + 3 + 32,
        "reverse_bits(uchar(n)) + rotate(uchar(129), uchar(1))": 160 + 3,
        "extract_bits(-n, 1, 3) + insert_bits(255, n, 1, 4)": -3 + 235,
        "mulhi(-n, 1 << 30) + mulhi(ulong(n) << 62, 12ul)": -2 + 3,
        "addsat(uchar(254), uchar(n)) + subsat(char(-126), char(n)) + absdiff(2, n)": 130,
        "pack_float_to_unorm4x8(float4(f, 0.2, 0, -1))": 255 + 51 * 256,
        "numeric_limits<half>::max() + numeric_limits<short>::lowest()": 65504 - 32768,
        "isinf(Limits<bfloat>::min) + Limits<uchar>::max": 256,
        "ceildiv(n, 2) + elem_to_loc(n, x_shape, x_strides, x_ndim)": 8,
    }
    check_table(table, setup, header=HEADER, x=mx.array([[1.5, 5, 0.1], [7, 8, 9]]))


def test_bfloat16_limits_and_complex_numbers(device):
    setup = """const bfloat16_t b = x[0];
    complex64_t z = complex64_t(1, 2);
    z *= complex64_t(float(b), 1);"""
    table = {
        "precise::exp(b)": rounded(math.exp(1.5), mx.bfloat16),
        "sizeof(fma(b, b, b))": 2,
        "float(Limits<bfloat16_t>::min) < Limits<float>::finite_min": 1,
        "Limits<half>::finite_max": 65504,
        "(z / complex64_t(1, 2) - 1).real + z.imag + (z == z)": 5.5,
        "log1p(1e-10f)": 1e-10,
    }
    check_table(table, setup, x=mx.full(1, 1.5, mx.bfloat16))


@whole_library
def test_every_float16_converts_both_ways(device):
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    body = "uint i = thread_position_in_grid.x; out[i] = half(x[i] * scale);"
    with np.errstate(all="ignore"):
        for scale in np.float32([1, 1.00049, 0.37]):
            call = {"dtype": mx.float16, "x": mx.array(halves), "scale": mx.array(scale)}
            assert_matches(run(body, halves.shape, [2**16], [256], **call), halves * scale)


@whole_library
def test_simd_group_functions(device):
    """The second SIMD group has 12 lanes."""
    a, x = sample(44, mx.int32, 1, 9)
    index, lane = np.arange(44), np.arange(44) % 32

    def over(f, size=32):
        parts = np.split(x, range(size, 44, size))
        return np.concatenate([np.broadcast_to(f(part), part.shape) for part in parts])

    table = {
        "simd_sum(half(v))": over(np.sum),
        "simd_max(float2(v, -v)).y + simd_min(v)": 0,
        "simd_xor(v) + simd_and(v | 16)": over(np.bitwise_xor.reduce) + 16,
        "simd_prefix_exclusive_sum(v)": over(np.cumsum) - x,
        "simd_prefix_inclusive_product(v > 8 ? 2.0 : 1.0)": over(lambda p: np.cumprod(1 + p // 9)),
        "simd_shuffle_xor(v, 3)": x[index ^ 3],
        "simd_shuffle_up(float4(v), 2).w": x[index - 2 * (lane >= 2)],
        "simd_shuffle_down(v, 1) * (lane != 11)": np.append(x, 0)[index + (lane < 31)]
        * (lane != 11),
        "simd_broadcast(v, 5) + simd_shuffle(v, lane / 2)": over(lambda p: p[5])
        + x[index - lane + lane // 2],
        "simd_shuffle_and_fill_down(v, -v, 1, 4)": over(lambda p: np.append(p[1:], -p[0]), 4),
        "popcount(uint(simd_vote::vote_t(simd_ballot(v > 4))))": over(lambda p: sum(p > 4)),
        "simd_any(lane == 20) + 2 * simd_all(lane < 20) + 4 * simd_is_first()": 1
        + index // 32
        + 4 * (lane == 0),
        "quad_sum(v) + quad_broadcast_first(v)": over(lambda p: p.sum() + p[0], 4),
    }
    setup = "const int v = x[thread_position_in_grid.x]; uint lane = thread_index_in_simdgroup;"
    check_table(table, setup, 44, x=a)


@whole_library
def test_lanes_that_part_come_together_again(device):
    """Each `simd_sum(1)` counts the lanes that Metal has active there."""
    header = """
    inline int count() { return simd_sum(1); }
    inline int unless(bool leaves) { if (leaves) return -1; return count(); }
    #define TIMES(n) for (uint i = 0; i < (n); ++i)
    #define COUNT_IF(test, result) if (test) result = simd_sum(1)
    """
    setup = """
    const uint lane = thread_index_in_simdgroup;
    if (lane >= 30) { for (int i = 0; i < 12; ++i) out[i * 32 + lane] = 0; return; }
    int a = 0, c = 0, d = 0, e = 0, g = 0, j = 0, k = 0;
    if (lane < 8) a = count(); else if (lane < 12) a = count();
    const int b = count();
    #pragma unroll
    for (uint i = 0; i < lane % 3; ++i) c += simd_sum(1);
    TIMES(lane % 2) { c += 100 * simd_sum(1); }
    for (int i = 0; i < 2; ++i) {
      d += simd_sum(1);
      if (lane % 2 == i) continue;
      e += simd_sum(1);
    }
    const int f = lane < 5 ? simd_sum(1) : 0;
    do { if (lane < 20) break; g = simd_sum(1); } while (false);
    const int h = unless(lane < 3), after = simd_sum(1);
    COUNT_IF(lane < 7, j);
    if (lane < 9) k = simd_sum(1);
    threadgroup_barrier(mem_flags::mem_none);
    """
    lane = np.arange(32)
    table = {
        "a": np.select([lane < 8, lane < 12], [8, 4]),
        "b": 30,
        "c": np.array([0, 20, 30])[lane % 3] + lane % 2 * 1500,
        "d": 60,
        "e": 15,
        "f": 5 * (lane < 5),
        "g": 10 * (lane >= 20),
        "h": np.where(lane < 3, -1, 27),
        "after": 30,
        "j": 7 * (lane < 7),
        "k": 9 * (lane < 9),
        "lane > 3 && simd_all(lane > 3)": lane > 3,
    }
    check_table({name: want * (lane < 30) for name, want in table.items()}, setup, 32, header)


@pytest.mark.parametrize(
    "barrier", ["", "threadgroup_barrier(mem_flags::mem_none);"], ids=["loops", "turns"]
)
def test_threadgroups_at_the_edges_are_cut(device, barrier):
    body = """const uint3 p = thread_position_in_grid, n = threads_per_grid;
    device uint* own = out + ((p.z * n.y + p.y) * n.x + p.x) * 6;
    own[0] = threads_per_threadgroup.y;
    own[1] = thread_index_in_threadgroup;
    own[2] = thread_position_in_threadgroup.x + 100 * threadgroup_position_in_grid.z;
    own[3] = simdgroup_index_in_threadgroup * 32 + thread_index_in_simdgroup;
    own[4] = simdgroups_per_threadgroup;
    own[5] = threadgroups_per_grid.x;"""
    if barrier:  # The stand-in refuses a barrier that spare threads miss.
        body += f"if (threads_per_threadgroup.x * threads_per_threadgroup.y == 32) {barrier}"
    out = run(body, (4, 7, 19, 6), (19, 7, 4), (8, 4, 2), dtype=mx.uint32)
    z, y, x = np.indices((4, 7, 19))
    width, height = np.where(x < 16, 8, 3), np.where(y < 4, 4, 3)
    index = (z % 2 * height + y % 4) * width + x % 8
    columns = [height, index, x % 8 + z // 2 * 100, index, -(-2 * width * height // 32), 3 + 0 * x]
    assert_matches(out, np.stack(columns, -1))


def test_as_many_arrays_as_metal_takes(device):
    inputs = {f"x{i}": mx.array(i) for i in range(30)}
    body = f"out[thread_position_in_grid.y] = threads_per_grid.y + {' + '.join(inputs)};"
    assert run(body, (3,), (1, 3), [1], **inputs).tolist() == [438] * 3
    with pytest.raises(ValueError, match="32 arguments"):
        run(body, (3,), (1, 3), [1], **inputs, more=0)


@whole_library
def test_a_grid_may_be_long_along_any_axis_or_empty(device):
    body = "const uint3 p = thread_position_in_grid; out[p.y + p.z] = p.y + p.z;"
    for grid in [(1, 70_000, 1), (1, 1, 70_000)]:
        assert_matches(run(body, (70_000,), grid, (1, 1, 128)), np.arange(70_000))
    assert run(body, (1,), (0, 1, 1), [1], options={"init_value": 3}).item() == 3
    with pytest.raises(ValueError, match="threadgroups"):
        run(body, (1,), (2**16, 2**16, 1), [1])


@whole_library
def test_a_softmax_in_threadgroup_memory_as_a_template(device):
    header = """template <int Size> float total(float v, threadgroup float* sums, uint index) {
      v = simd_sum(v);
      if (index % 32 == 0) sums[index / 32] = v;
      threadgroup_barrier(mem_flags::mem_threadgroup);
      if (index < 32) {
        v = simd_sum(index < Size / 32 ? sums[index] : 0);
        if (index == 0) sums[32] = v;
      }
      threadgroup_barrier(mem_flags::mem_threadgroup);
      return sums[32];
    }"""
    body = """threadgroup float sums[33], unused;
    threadgroup T row[N];
    const uint i = thread_index_in_threadgroup, start = threadgroup_position_in_grid.y * N;
    if constexpr (Absent) { T::missing(); }
    row[i] = x[start + i];
    const float sum = total<N>(exp(float(row[i])), sums, i);
    out[start + i] = T(exp(float(row[N - 1 - i])) / sum);"""
    a, x = sample((5, 1024), mx.bfloat16)
    template = {"template": [("T", mx.bfloat16), ("N", 1024), ("Absent", False)]}
    out = run(body, x.shape, (1024, 5), [1024], header, mx.bfloat16, template, x=a)
    assert_matches(out, np.exp(x[:, ::-1]) / np.exp(x).sum(1, keepdims=True), mx.bfloat16, 1)


@whole_library
def test_memory_that_is_used_again_with_no_barrier():
    """Published kernels have such races, which a GPU nearly always wins."""
    header = """float total(float v, threadgroup float* sums, uint i) {
      v = simd_sum(v);
      if (i % 32 == 0) sums[i / 32] = v;
      threadgroup_barrier(mem_flags::mem_threadgroup);
      return simd_sum(i % 32 < 4 ? sums[i % 32] : 0);
    }"""
    body = """threadgroup float row[128], sums[4];
    const uint i = thread_index_in_threadgroup;
    row[i] = i;
    threadgroup_barrier(mem_flags::mem_threadgroup);
    for (uint step = 64; step > 0; step /= 2) {
      if (i < step) row[i] = max(row[i], row[i + step]);
      threadgroup_barrier(mem_flags::mem_threadgroup);
    }
    const float most = row[0];
    if (i % 2 == 0) { row[i] = -1; } else row[i] = -2;
    const float first = total(most, sums, i);
    out[i] = first + total(row[i], sums, i);"""
    with mx.stream(mx.cpu):
        assert_matches(run(body, (128,), [128], [128], header), np.full(128, 127 * 128 - 192))


@whole_library
def test_simd_group_matrices(device):
    body = """simdgroup_half8x8 a, b;
    simdgroup_float8x8 sums(2.0f), c, d;
    for (uint k = 0; k < 24; k += 8) {
      simdgroup_load(a, x, 24, ulong2(k, 8 * simdgroup_index_in_threadgroup));
      simdgroup_load(b, x + k, 24, 0, true);
      simdgroup_multiply_accumulate(sums, a, b, sums);
    }
    const uint lane = thread_index_in_simdgroup;
    const float row = (lane / 4 & 4) + lane / 2 % 4, column = (lane / 4 & 2) * 2 + lane % 2 * 2;
    reinterpret_cast<thread float2&>(c.thread_elements()) = 8 * row + column + float2(0, 1);
    simdgroup_multiply(d, sums, c);
    simdgroup_store(d, out + 64 * simdgroup_index_in_threadgroup);"""
    a, x = sample((16, 24), mx.int8)
    want = (x.astype(int) @ x[:8].T + 2 * np.tile(np.eye(8), (2, 1))) @ np.arange(64).reshape(8, 8)
    assert_matches(run(body, (16, 8), [64], [64], x=a.astype(mx.float16)), want)


@whole_library
def test_atomics(device):
    body = """threadgroup atomic_uint most, bits;
    const uint i = thread_position_in_grid.x, own = thread_index_in_threadgroup;
    if (own == 0) {
      atomic_store_explicit(&most, 0, memory_order_relaxed);
      atomic_exchange_explicit(&bits, 0, memory_order_relaxed);
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
    atomic_fetch_max_explicit(&most, i, memory_order_relaxed);
    atomic_fetch_or_explicit(&bits, 1u << own % 5, memory_order_relaxed);
    atomic_fetch_add_explicit(&out[x[i]], 1, memory_order_relaxed);
    threadgroup_barrier(mem_flags::mem_threadgroup);
    if (own != 0) return;
    atomic_fetch_sub_explicit(out + 8, atomic_load_explicit(&bits, memory_order_relaxed),
                              memory_order_relaxed);
    const float mine = atomic_load_explicit(&most, memory_order_relaxed);
    float seen = 0;
    while (seen < mine && !atomic_compare_exchange_weak_explicit(
        out + 9, &seen, mine, memory_order_relaxed, memory_order_relaxed)) {}"""
    a, x = sample(6400, mx.int32, 0, 7)
    options = {"atomic_outputs": True, "init_value": 0}
    out = run(body, (10,), [6400], [64], options=options, x=a)
    assert_matches(out, [*np.bincount(x), -3100, 6399])


@whole_library
@pytest.mark.parametrize(
    ("header", "line", "message"),
    [
        ("", "double wide = 1;", "double.*Line 2 of its source is: double wide = 1;"),
        ("", "texture2d<float> image;", "texture2d.*Line 2 of its source"),
        ('#if 0\n#include <a>\n#endif\n#include "own.h"', "", 'Line 4 of its header.*"own.h"'),
    ],
    ids=["double", "texture", "include"],
)
def test_what_cannot_run_is_named_with_its_line(device, header, line, message):
    with pytest.raises(RuntimeError, match="(?s)" + message):
        run(f"out[0] = true ? 1.0 : 2.0;\n{line}", (1,), [1], [1], header)


def test_float64_and_endless_nesting_are_refused():
    with mx.stream(mx.cpu):
        with pytest.raises(ValueError, match="x is of float64"):
            run("", (1,), [1], [1], x=mx.zeros(1, mx.float64))
        with pytest.raises(ValueError, match="nests"):
            run("{" * 2000 + "}" * 2000, (1,), [1], [1])


@pytest.mark.heavy
def test_the_cpus_compiler_and_its_cache(tmp_path, monkeypatch):
    compiler, cache, scratch = tmp_path / "a $(compiler)", tmp_path / "cache", tmp_path / "tmp"
    scratch.mkdir()
    monkeypatch.setenv("FERRULE_CXX", str(compiler))
    monkeypatch.setenv("FERRULE_CACHE_DIR", str(cache))
    monkeypatch.setenv("TMPDIR", str(scratch))
    with mx.stream(mx.cpu):
        with pytest.raises(RuntimeError, match=r"needs a C\+\+ compiler.*\$\(compiler\)"):
            run("out[0] = 41;", (1,), [1], [1])
        compiler.symlink_to(shutil.which("c++"))
        assert run("out[0] = 41;", (1,), [1], [1]).item() == 41
        with pytest.raises(RuntimeError, match="bytes of variables"):
            run("volatile float big[1 << 20]; big[x] = 1; out[0] = big[x];", (), [1], [1], x=3)
    (entry,) = cache.glob("*/*.kernel")
    assert entry.parent.stat().st_mode & 0o077 == 0
    assert list(scratch.iterdir()) == []
