"""Every name of MLX's interface that ferrule promises is there, documented, typed and tested."""

import functools
import inspect
import re
from pathlib import Path

import pytest

import ferrule
import ferrule.core as mx
import ferrule.nn
import ferrule.optimizers
from drawn_calls import DRAWS

HERE = Path(__file__).parent
ENTRIES = re.findall(r"^(\S+):((?:.|\n )*)", (HERE / "names.txt").read_text(), re.MULTILINE)
OWNERS = {owner: names.split() for owner, names in ENTRIES}
IN_PYTHON = {name for owner in OWNERS if not owner.startswith("core") for name in OWNERS[owner]}


def words_in(paths):
    return set(re.findall(r"\w+", " ".join(path.read_text() for path in paths)))


@pytest.mark.parametrize("owner", OWNERS)
def test_names_exist_and_functions_are_documented(owner):
    scope = functools.reduce(getattr, owner.split("."), ferrule)
    assert [name for name in OWNERS[owner] if not hasattr(scope, name)] == []
    for name in OWNERS[owner]:
        member = getattr(scope, name)
        if type(member).__name__ in ("nb_func", "nb_method") and not name.startswith("_"):
            assert any(text for _, text, _ in member.__nb_signature__), name
        elif inspect.isfunction(member) or (inspect.isclass(member) and name in IN_PYTHON):
            assert member.__doc__, name


def test_names_are_in_the_stubs_and_in_a_test():
    names = {name for names in OWNERS.values() for name in names if not name.startswith("__")}
    assert len(names) > 350
    assert names - words_in(Path(ferrule.__file__).parent.rglob("*.pyi")) <= IN_PYTHON
    assert names - words_in(HERE.parent.rglob("*.py")) == set()


def test_every_op_on_arrays_is_drawn():
    """So that a new op cannot go without the checks of its values and of its transforms."""
    takes_arrays = {
        prefix + name
        for prefix, scope in (
            ("", mx),
            ("fast.", mx.fast),
            ("fft.", mx.fft),
            ("linalg.", mx.linalg),
        )
        for name, member in vars(scope).items()
        for signature, *_ in getattr(member, "__nb_signature__", ())
        if "stream" in signature and re.match(r"def \w+\(\*?\w+: [^,]*array", signature, re.I)
    }
    assert len(takes_arrays) > 180
    # These take or give packed bits. test_packed_numbers and test_quantized check the same of them.
    packed = {"from_fp8", "to_fp8", "quantize", "dequantize", "quantized_matmul", "gather_qmm"}
    assert takes_arrays - DRAWS.keys() == packed | {"qqmm", "gather_qqmm"}
