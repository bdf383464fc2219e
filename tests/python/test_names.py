"""Every name of MLX's interface that ferrule promises is there, documented, typed and tested."""

import functools
import re
from pathlib import Path

import pytest

import ferrule
import ferrule.core as mx

HERE = Path(__file__).parent
ENTRIES = re.findall(r"^(\S+):((?:.|\n )*)", (HERE / "core_names.txt").read_text(), re.MULTILINE)
OWNERS = {owner: names.split() for owner, names in ENTRIES}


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


def test_names_are_in_the_stubs_and_in_a_test():
    names = {name for names in OWNERS.values() for name in names if not name.startswith("__")}
    assert len(names) > 350
    assert names - words_in(Path(mx.__file__).with_name("core").rglob("*.pyi")) == set()
    assert names - words_in(HERE.parent.rglob("*.py")) == set()
