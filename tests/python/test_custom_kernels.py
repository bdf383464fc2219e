"""Kernels of the user's own, in each of the three languages."""

import numpy as np
import pytest

import ferrule.core as mx
from arrays import assert_matches, name_of, sample

needs_cuda = pytest.mark.skipif(not mx.cuda.is_available(), reason="there is no CUDA device")
needs_gpu = pytest.mark.skipif(not mx.is_available(mx.gpu), reason="there is no GPU")


def over(x, group=32, **options):
    like = {"inputs": [x], "output_shapes": [x.shape], "output_dtypes": [x.dtype]}
    return like | {"grid": (x.size, 1, 1), "threadgroup": (group, 1, 1)} | options


def cube(**options):
    body = """const float value = widen(x[position.x]);
    y[position.x] = narrow<T>(Negate ? -cubed(value) : cubed(value) + Shift);"""
    header = "FERRULE_FUNCTION float cubed(float v) { return v * v * v; }"
    kernel = mx.fast.kernel("cube", ["x"], ["y"], body, header, **options)
    return lambda x: kernel(**over(x, template=[("T", x.dtype), ("Negate", False), ("Shift", 2)]))[
        0
    ]


@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16], ids=name_of)
def test_a_portable_kernel_with_a_cpu_body(device, dtype):
    a, x = (t.T for t in sample((7, 9), dtype))
    f = cube(cpu=lambda v: v.astype(mx.float32) ** 3 + 2)
    assert_matches(f(a), x**3 + 2, dtype, 4, 2)
    assert_matches(mx.grad(lambda v: f(v).sum())(a), 3 * x**2, dtype, 4)
    assert_matches(mx.vmap(mx.compile(f))(a), x**3 + 2, dtype, 4, 2)


def test_a_gradient_of_the_users_own(device):
    f = cube(
        cpu=lambda v: v**3 + 2, vjp=lambda inputs, cotangents, outputs: [cotangents[0] * outputs[0]]
    )
    assert mx.grad(lambda v: f(v).sum())(mx.array([1.0, 2.0])).tolist() == [3, 10]


@needs_gpu
def test_a_portable_kernel_shares_memory_and_knows_shapes():
    body = """memory.row[position.x] = x[position.y * x_strides[0] + position.x];
    context.barrier();
    y[position.y * x_shape[1] + position.x] = memory.row[x_shape[1] - 1 - position.x] * x_ndim;"""
    kernel = mx.fast.kernel("flip", ["x"], ["y"], body, shared="float row[64];")
    a, x = sample((3, 40))
    (y,) = kernel(**over(a, 64, grid=(40, 2, 1), init_value=7))
    assert_matches(y, np.concatenate([2 * x[:2, ::-1], np.full((1, 40), 7)]))
    with pytest.raises(ValueError, match="no derivative"):
        mx.grad(lambda v: cube()(v).sum())(a)


@needs_cuda
@pytest.mark.parametrize("dtype", [mx.float32, mx.float16, mx.bfloat16], ids=name_of)
def test_a_cuda_kernel(dtype):
    body = """auto elem = cooperative_groups::this_grid().thread_rank();
    T value = inp[elem_to_loc(elem, inp_shape.data(), inp_strides.data(), inp_ndim)];
    out[elem] = exp(value);"""
    kernel = mx.fast.cuda_kernel("myexp", ["inp"], ["out"], body, ensure_row_contiguous=False)
    a, x = (t[::2] for t in sample((8, 16), dtype))
    assert_matches(kernel(**over(a, template=[("T", dtype)]))[0], np.exp(x), dtype, 4)


@needs_cuda
def test_a_cuda_kernel_with_much_shared_memory():
    body = """extern __shared__ float room[];
    room[16000 + threadIdx.x] = x[threadIdx.x];
    __syncthreads();
    atomicAdd(total, room[16031 - threadIdx.x]);"""
    call = over(mx.arange(32.0), output_shapes=[()], init_value=4)
    assert (
        mx.fast.cuda_kernel("total", ["x"], ["total"], body, shared_memory=65536)(**call)[0].item()
        == 500
    )
    with pytest.raises(RuntimeError, match="shared memory"):
        mx.fast.cuda_kernel("total", ["x"], ["total"], body, shared_memory=2**24)(**call)


@needs_cuda
def test_a_cuda_kernel_with_the_toolkits_names():
    body = """if constexpr (N < 0) T::missing();
    const auto tile = cg::tiled_partition<N>(cg::this_thread_block());
    const auto pair = reinterpret_cast<const __nv_bfloat162*>(x)[threadIdx.x];
    const float2 both = __bfloat1622float2(__hfma2(pair, pair, __float2bfloat162_rn(1)));
    const float most = cg::reduce(tile, fmaxf(both.x - both.y, -INFINITY), cg::greater<float>());
    if (tile.thread_rank() == 0) atomicAdd(y + tile.meta_group_rank() / 2, T(most));"""
    header = "#include <cuda_bf16.h>\n#include <cooperative_groups/reduce.h>"
    a, x = sample((4, 2, 8, 2), mx.int32)
    call = over(a.astype(mx.bfloat16), 64, grid=(64, 1, 1), output_shapes=[(4,)], init_value=0)
    kernel = mx.fast.cuda_kernel("names", ["x"], ["y"], body, header)
    (y,) = kernel(**call, template=[("T", mx.bfloat16), ("N", 8)])
    assert_matches(y, (x[..., 0] ** 2 - x[..., 1] ** 2).max(2).sum(1))


FILL = b""".version 7.0
.target sm_75
.address_size 64
.visible .entry fill(.param .u64 x, .param .u64 out, .param .f32 value) {
  .reg .b64 address;
  .reg .f32 number;
  ld.param.u64 address, [out];
  ld.param.f32 number, [value];
  st.f32 [address], number;
  ret;
}"""


@needs_cuda
def test_a_precompiled_cuda_kernel():
    call = over(mx.ones(2), init_value=1, name="fill", scalars=[2.5])
    assert mx.fast.precompiled_cuda_kernel(compiled_source=FILL, **call)[0].tolist() == [2.5, 1]
    with pytest.raises(RuntimeError, match="does not load"):
        mx.fast.precompiled_cuda_kernel(compiled_source=b"no code", **call)


def test_a_metal_kernel(device):
    body = """uint elem = thread_position_in_grid.x;
    T value = inp[elem_to_loc(elem, inp_shape, inp_strides, inp_ndim)];
    out[elem] = value * factor + threadgroup_position_in_grid.x + threads_per_grid.x;"""
    kernel = mx.fast.metal_kernel("scaled", ["inp", "factor"], ["out"], body)
    a, x = (t.T for t in sample((7, 9)))
    (y,) = kernel(**over(a, inputs=[a, 2.0], template=[("T", mx.float32)]))
    assert_matches(y, 2 * x + np.arange(63).reshape(9, 7) // 32 + 63, mx.float32, 2)


@pytest.mark.parametrize(
    "make",
    [
        pytest.param(mx.fast.kernel, marks=needs_gpu),
        pytest.param(mx.fast.cuda_kernel, marks=needs_cuda),
        mx.fast.metal_kernel,
    ],
)
def test_the_compilers_message_has_the_users_line(make):
    kernel = make("broken", ["x"], ["y"], "y[0] = x[0];\n\ny[0] = missing;", "// one\n// two")
    with pytest.raises(RuntimeError, match=r"broken[(:]3.*missing"):
        kernel(**over(mx.ones(1)))


@pytest.mark.parametrize("make", [mx.fast.kernel, mx.fast.cuda_kernel, mx.fast.metal_kernel])
def test_a_kernel_can_be_made_anywhere_and_refuses_bad_calls(make):
    kernel, x = make("copy", ["x"], ["y"], "y[0] = x[0];"), mx.ones(1)
    if make is not mx.fast.metal_kernel:
        with pytest.raises(RuntimeError, match="needs"):
            kernel(**over(x), stream=mx.cpu)
    faults = {
        "1 inputs": {"inputs": [x, x]},
        "as many": {"output_dtypes": []},
        "threadgroup": {"threadgroup": (0, 1, 1)},
        "grid": {"grid": (-1, 1, 1)},
        "identifier": {"template": [("T = int; //", 1)]},
        "twice": {"template": [("x", 1)]},
        "template argument": {"template": [("T", 1.5)]},
    }
    for cause, fault in faults.items():
        with pytest.raises(ValueError, match=cause):
            kernel(**over(x) | fault)
    with pytest.raises(ValueError, match="identifier"):
        make("a b", ["x"], ["y"], "")
