"""The kernels that multiply quantized weights on CUDA's tensor cores, at awkward sizes."""

import numpy as np
import pytest

import ferrule.core as mx
from arrays import assert_matches, sample, to_numpy

pytestmark = pytest.mark.skipif(not mx.cuda.is_available(), reason="it needs CUDA")

every_format = pytest.mark.parametrize(
    ("form", "dtype"),
    [
        ({"bits": 4}, mx.bfloat16),
        ({"bits": 4, "group_size": 32}, mx.float16),
        ({"bits": 2}, mx.float16),
        ({"bits": 3, "group_size": 32}, mx.bfloat16),
        ({"bits": 5, "group_size": 128}, mx.float16),
        ({"bits": 6}, mx.bfloat16),
        ({"bits": 8}, mx.bfloat16),
        ({"mode": "mxfp4"}, mx.bfloat16),
        ({"mode": "mxfp8"}, mx.float16),
        ({"mode": "nvfp4"}, mx.bfloat16),
    ],
    ids=str,
)


def weights(lead, lines, groups, form, dtype):
    """Their lines have an odd number of groups. Gives the parts and their values."""
    shape = (*lead, lines, groups * max(form.get("group_size", 64 if "bits" in form else 32), 32))
    parts = mx.quantize(sample(shape, dtype, -1, 1, 1)[0], **form, stream=mx.cpu)
    return parts, to_numpy(mx.dequantize(*parts, **form, dtype=dtype, stream=mx.cpu)).astype("f")


@every_format
@pytest.mark.parametrize(("rows", "transpose"), [(13, True), (700, True), (150, False)])
def test_any_number_of_rows(form, dtype, rows, transpose):
    parts, w = weights((), 1000, 19, form, dtype)
    w = w.T if transpose else w
    a, x = sample((rows, len(w)), dtype, -1, 1)
    got = mx.quantized_matmul(a, *parts, transpose=transpose, **form, stream=mx.gpu)
    assert_matches(got, x.astype("f") @ w, dtype, 1, 4)


@pytest.mark.parametrize("form", [{"bits": 4}, {"mode": "mxfp4"}], ids=str)
@pytest.mark.parametrize("transpose", [True, False])
@pytest.mark.parametrize("is_sorted", [True, False])
def test_experts_of_unequal_shares(form, transpose, is_sorted):
    parts, w = weights((7,), 520, 9, form, mx.bfloat16)
    w = w.mT if transpose else w
    picks = np.repeat(np.arange(7), [3, 0, 70, 130, 170, 300, 610])
    if not is_sorted:
        np.random.default_rng(0).shuffle(picks)
    a, x = sample((len(picks), 1, w.shape[1]), mx.bfloat16, -1, 1)
    got = mx.gather_qmm(
        a, *parts, rhs_indices=mx.array(picks), transpose=transpose, **form, stream=mx.gpu
    )
    want = np.zeros(got.shape)
    for expert, matrix in enumerate(w):
        want[picks == expert, 0] = x[picks == expert, 0] @ matrix
    assert_matches(got, want, mx.bfloat16, 1, 4)


@pytest.mark.parametrize("transpose", [True, False])
def test_the_weights_are_not_unpacked(transpose):
    parts, x = mx.quantize(mx.ones((4096, 4096), mx.bfloat16)), mx.ones((256, 4096), mx.bfloat16)
    mx.eval(parts, x)
    mx.synchronize()
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    assert mx.quantized_matmul(x, *parts, transpose=transpose).min().item() == 4096
    assert mx.get_peak_memory() - before < 2 * 4096**2
