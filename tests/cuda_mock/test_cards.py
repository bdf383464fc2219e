"""Every kernel of the workloads compiles for each card, and fits it."""

import itertools
import os

import pytest

from workloads import WORKLOADS

CARDS = [75, 80, 86, 89, 90, 100, 120]
# The oldest driver that NVRTC 12.4 asks for, and the first for CUDA 13.
DRIVERS = {12: 12040, 13: 13000}
# Where kernels differ most: the least shared memory, no bfloat16, Hopper's own instructions, and
# their absence after it.
SHARE = [
    (75, 12, "selftest-bfloat16"),
    (75, 13, "attention-256-float16"),
    (75, 13, "quantized-4-float16"),
    (80, 13, "quantized-mxfp4-bfloat16"),
    (86, 13, "qwen3_5-4b"),
    (89, 12, "attention-128-bfloat16"),
    (90, 12, "quantized-4-bfloat16"),
    (100, 13, "products-bfloat16"),
    (120, 13, "qwen3_moe-4bit"),
]
EVERY = list(itertools.product(CARDS, DRIVERS, WORKLOADS))


@pytest.mark.parametrize(
    ("card", "cuda", "workload"), EVERY if os.environ.get("CUDA_MOCK") == "all" else SHARE
)
def test_kernels_compile_and_fit(on_mock, card, cuda, workload):
    code = f"import workloads; workloads.WORKLOADS['{workload}']()"
    done = on_mock(
        code,
        cuda == 12,
        MOCK_SM=card,
        MOCK_DRIVER=DRIVERS[cuda],
        MOCK_TRACE=1,
        FERRULE_DEVICE="cuda",
    )
    assert done.stderr.count("launch ") > 5


def test_the_mock_refuses_what_a_card_would(on_mock):
    code = """
kernel = mx.fast.cuda_kernel("large", [], ["out"], "out[0] = 1;", shared_memory=70_000)
options = {"grid": (1, 1, 1), "threadgroup": (1, 1, 1), "output_dtypes": [mx.float32]}
mx.eval(kernel(inputs=[], output_shapes=[(1,)], **options))
"""
    on_mock(code, MOCK_SM=86)
    with pytest.raises(AssertionError, match=r"the mock refuses .* 70000 bytes of shared memory"):
        on_mock(code, MOCK_SM=75)
