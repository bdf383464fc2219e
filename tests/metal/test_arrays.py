"""What arrays do on Metal and nowhere else."""

import json

import numpy as np
import pytest

import ferrule
import ferrule.core as mx
from ferrule import llm
from tiny_models import LLAMA, write_model


def kernels_of(result):
    ferrule.profile.reset()
    ferrule.profile.enable(True)
    mx.eval(result)
    ferrule.profile.enable(False)
    return " ".join(name for name, *_ in ferrule.profile.report())


def test_the_gpu_is_metal_and_the_default():
    assert mx.metal.is_available() and not mx.cuda.is_available()
    assert mx.default_device() == mx.gpu
    assert mx.metal.device_info() == mx.device_info(mx.gpu)
    assert mx.metal.device_info()["architecture"] == "applegpu_g16s"


def test_a_seeded_llama_gives_the_cpus_tokens(tmp_path):
    write_model(tmp_path, LLAMA)
    tokens = []
    for device in (mx.cpu, mx.gpu):
        with mx.stream(device):
            tokens.append(list(llm.generate(llm.load_model(tmp_path), list(range(40)), 32)))
    assert tokens[0] == tokens[1]
    assert len(set(tokens[0])) > 4


def test_float64_is_computed_on_the_cpu():
    x = mx.arange(3.0).astype(mx.float64) + 1e-12
    assert ((x - mx.arange(3.0)).astype(mx.float32) * 1e12).tolist() == pytest.approx([1] * 3, 1e-3)


def test_the_cpu_and_the_gpu_count_one_memory_once():
    before = ferrule.memory.stats().active
    x = mx.ones(1 << 20, stream=mx.cpu)
    total = mx.sum(x, stream=mx.gpu)
    view = np.asarray(x)
    assert total.item() == view.sum() == 1 << 20
    assert 4 << 20 <= ferrule.memory.stats().active - before < 5 << 20
    assert ferrule.memory.stats(mx.cpu).active == ferrule.memory.stats(mx.gpu).active


def test_the_default_limit_is_the_recommended_working_set():
    working_set = mx.device_info()["max_recommended_working_set_size"]
    assert ferrule.memory.stats().memory_limit == working_set


def test_dlpack_gives_and_takes_metal_buffers():
    class OnMetal:
        def __init__(self, array):
            self.array = array

        def __dlpack_device__(self):
            return (8, 0)

        def __dlpack__(self, max_version):
            return self.array.__dlpack__(max_version=max_version, dl_device=(8, 0))

    neighbour, a = mx.ones(3) * 2, mx.arange(12.0).reshape(3, 4) + 1
    mx.eval(neighbour, a)
    shared, copied = mx.from_dlpack(OnMetal(a), copy=False), mx.from_dlpack(OnMetal(a), copy=True)
    np.from_dlpack(a)[0, 0] = 7
    assert (shared[0].tolist(), (copied + 0)[0].tolist()) == ([7, 2, 3, 4], [1, 2, 3, 4])


def test_products_of_tensors_at_8_bytes_past_16(tmp_path):
    w = np.random.default_rng(0).integers(-3, 4, (128, 512)).astype(np.float32)
    packed, *factors = mx.quantize(mx.array(w), bits=8)
    tensors = {"a": np.zeros(2, np.uint32), "b": np.array(packed), "c": w}
    header, start = {}, 0
    for name, tensor in tensors.items():
        kind, ends = "F32" if name == "c" else "U32", [start, start := start + tensor.nbytes]
        header[name] = {"dtype": kind, "shape": tensor.shape, "data_offsets": ends}
    data = b"".join(tensor.tobytes() for tensor in tensors.values())
    path = tmp_path / "w.safetensors"
    path.write_bytes((504).to_bytes(8, "little") + json.dumps(header).encode().ljust(504) + data)
    loaded = mx.load(path, mapped=True)
    for rows in (1, 6):
        x = mx.array(w[:rows])
        np.testing.assert_array_equal(x @ loaded["c"].T, w[:rows] @ w.T)
        quantized = (mx.quantized_matmul(x, q, *factors, bits=8) for q in (loaded["b"], packed))
        np.testing.assert_array_equal(*quantized)


@pytest.mark.parametrize(
    ("dtype", "key_size", "value_size", "options"),
    [
        (mx.bfloat16, 64, 64, {"mask": "causal", "sinks": mx.array([1.0, -np.inf], mx.bfloat16)}),
        (mx.float32, 20, 40, {"window_size": 9, "mask": mx.arange(45 * 70).reshape(45, 70) > 99}),
        (mx.float16, 256, 8, {}),
    ],
)
def test_a_prompts_attention_is_one_kernel(dtype, key_size, value_size, options):
    shapes = (1, 2, 45, key_size), (1, 1, 70, key_size), (1, 1, 70, value_size)
    operands = [mx.random.normal(shape, dtype, key=mx.random.key(shape[2])) for shape in shapes]
    mx.eval(operands)
    got = mx.fast.scaled_dot_product_attention(*operands, scale=0.1, **options)
    assert "matrix_attention" in kernels_of(got)
    want = mx.fast.scaled_dot_product_attention(*operands, scale=0.1, stream=mx.cpu, **options)
    assert mx.allclose(got, want, 0, 4 * mx.finfo(dtype).eps)


@pytest.mark.parametrize(
    ("dtype", "format", "transpose", "picks"),
    [
        (mx.bfloat16, {"bits": 4}, True, None),
        (mx.float32, {"bits": 3, "group_size": 32}, False, None),
        (mx.float16, {"mode": "mxfp4"}, True, np.arange(70) * 7 % 3),
        (mx.float16, {"mode": "mxfp4"}, True, np.arange(70) // 30),
    ],
)
def test_a_prompt_meets_quantized_weights_as_they_are(dtype, format, transpose, picks):
    def product(device):
        with mx.stream(device):
            if picks is None:
                return mx.quantized_matmul(x, *weights, transpose=transpose, **format)
            return mx.gather_qmm(x[:, None], *weights, rhs_indices=mx.array(picks), **format)

    with mx.stream(mx.cpu):
        x = mx.random.normal((70, 128), dtype, key=mx.random.key(1))
        shape = (128, 128) if picks is None else (3, 72, 128)
        weights = mx.quantize(mx.random.normal(shape, dtype, key=mx.random.key(2)), **format)
    mx.eval(x, weights)
    got, want = product(mx.gpu), product(mx.cpu)
    assert "quantized_tiled_gemm" in kernels_of(got)
    assert mx.allclose(got, want, 0, 4 * mx.finfo(dtype).eps * want.max().item())
