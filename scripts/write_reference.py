"""Writes the Python API's reference from the package's signatures and docstrings: `make docs`."""

import argparse
import functools
import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import ferrule.llm
import ferrule.nn
import ferrule.optimizers
import ferrule.utils

PAGES = {
    "core": "core",
    "core-modules": "core.random core.fft core.linalg core.fast core.distributed core.cuda "
    "core.metal core.config",
    "nn": "nn nn.losses nn.init nn.utils nn.layers.distributed",
    "optimizers": "optimizers utils",
    "runtime": ". memory profile faults llm",
}
ALIASES = {
    "Stream | ThreadLocalStream | Device | DeviceType | None": "Where",
    "array | bool | int | float | complex": "Operand",
}


def is_bound(member: Any) -> bool:
    return hasattr(member, "__nb_signature__")


def public_members(module: ModuleType) -> Iterator[tuple[str, Any]]:
    """Without what it only imports."""
    listed = getattr(module, "__all__", None)
    is_extension = module.__name__.startswith("ferrule.core")
    for name in sorted(listed or vars(module), key=str.lower):
        member = getattr(module, name)
        is_own = getattr(member, "__module__", "").startswith(module.__name__)
        is_public = not name.startswith("_") and not inspect.ismodule(member)
        if is_public and (listed or is_extension or is_own):
            yield name, member


def shortened(signature: str) -> str:
    signature = re.sub(
        r"<function (\w+)[^>]*>|<[^<>]* at 0x\w+>", lambda m: m[1] or "...", signature
    )
    for long, short in ALIASES.items():
        signature = without_modules(signature).replace(long, short)
    return signature


def without_modules(signature: str) -> str:
    return re.sub(r"\b(ferrule|mlx|collections\.abc|typing)(\.[a-z_]+)*\.(?=\w)", "", signature)


def described(name: str, member: Any) -> tuple[list[str], str]:
    """The signatures and the text."""
    text = inspect.getdoc(member) or ""
    if is_bound(member):
        rows = member.__nb_signature__
        signatures = [line for line in text.splitlines() if re.match(r"\w+\(.*\) -> ", line)]
        text = "\n\n".join(dict.fromkeys(inspect.cleandoc(row[1]) for row in rows if row[1]))
        return [re.sub(r"^\w+", name, line) for line in signatures], text
    if inspect.isdatadescriptor(member):
        return [], re.sub(r"^\(self\) -> .*", "", text).strip()
    if not callable(member):
        return [], ""
    if inspect.isclass(member) and is_bound(member.__init__):
        signatures = described(name, member.__init__)[0]
        return [re.sub(r"\(self(, )?(.*) -> None", r"(\2", line) for line in signatures], text
    try:
        signature = inspect.signature(member)
    except (TypeError, ValueError):
        return [], text
    if inspect.isclass(member):
        signature = signature.replace(return_annotation=signature.empty)
    return [f"{name}{signature}"], text


def entry(heading: str, name: str, member: Any) -> str:
    signatures, text = described(name.rpartition(".")[2], member)
    code = "```\n" + "\n".join(map(shortened, signatures)) + "\n```" if signatures else ""
    return "\n\n".join(filter(None, [f"{heading} `{name}`", code, text]))


def section(path: str) -> Iterator[str]:
    module = functools.reduce(getattr, filter(None, path.split(".")), ferrule)
    yield f"## `{module.__name__}`"
    if module.__doc__:
        yield inspect.cleandoc(module.__doc__)
    for name, member in public_members(module):
        yield entry("###", name, member)
        if not inspect.isclass(member):
            continue
        for part_name in sorted(vars(member)):
            part = getattr(member, part_name, None)
            if not part_name.startswith("_") and described(part_name, part)[1]:
                yield entry("####", f"{name}.{part_name}", part)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    links = ", ".join(f"[{page}]({page}.md)" for page in PAGES)
    for page, modules in PAGES.items():
        parts = [
            f"# Python API: {page}",
            f"`make docs` writes these pages from the docstrings: {links}.",
            "For C++, the headers in [`include/ferrule`](../../include/ferrule) are the reference.",
            " ".join(f"`{short}` stands for `{long}`." for long, short in ALIASES.items()),
            *(part for path in modules.split() for part in section(path)),
        ]
        (folder / f"{page}.md").write_text("\n\n".join(parts) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
