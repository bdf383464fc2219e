"""Makes the rows of sweep.toml ready to be timed, in ferrule or in PyTorch."""

import importlib
import inspect
import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tomllib

import frameworks
from frameworks import Array

TABLE = tomllib.loads(Path(__file__).with_name("sweep.toml").read_text())


class Row(NamedTuple):
    """Each has ferrule's expression and PyTorch's."""

    calls: tuple[str, str]
    layers: tuple[str, str] | None
    has_gradient: bool


def _pair(expressions: str | list[str]) -> tuple[str, str]:
    return (
        (expressions, expressions)
        if isinstance(expressions, str)
        else (expressions[0], expressions[1])
    )


def _rows() -> dict[str, Row]:
    rows = {}
    for section, has_gradient in (("ops", True), ("forward_only", False)):
        for names, calls in TABLE[section].items():
            for name in names.split():
                ours, theirs = (call.replace("@@", name) for call in _pair(calls))
                rows[name] = Row((ours, theirs), None, has_gradient)
    for names, (layers, calls) in TABLE["layers"].items():
        for name in names.split():
            ours, theirs = (layer.replace("@@", name) for layer in _pair(layers))
            rows[name] = Row(_pair(calls), (ours, theirs), "Q" not in name)
    return rows


ROWS = _rows()


def cases() -> list[str]:
    return [
        f"{size} {name}{way}"
        for size in TABLE["sizes"]["cpu"]
        for name, row in ROWS.items()
        for way in ["", " grad"][: 1 + row.has_gradient]
    ]


def is_compared(name: str) -> bool:
    return ROWS[name].layers is None and name not in TABLE["uncompared"].split()


def unused_names() -> list[str]:
    """The public ops and layers that no row uses."""
    mx, nn = (importlib.import_module(f"ferrule.{name}") for name in ("core", "nn"))
    text = " ".join(row.calls[0] + (row.layers or ("",))[0] for row in ROWS.values())
    used = {*re.findall(r"\.(\w+)", text), *TABLE["untimed"].split()}
    return sorted(
        name
        for module in (mx, mx.linalg, mx.fft, mx.random, mx.fast, nn, nn.losses)
        for name, value in vars(module).items()
        if name not in used and not name.startswith("_") and callable(value)
        if not inspect.isclass(value) or issubclass(value, nn.Module)
        if re.fullmatch(r"ferrule(\.[a-z]\w*)*", getattr(value, "__module__", ""))
    )


class Bench(ABC):
    """The operands of one size, made as rows ask for them."""

    side: int

    def __init__(self, framework: frameworks.Framework, sizes: dict[str, int], nn: Any) -> None:
        self.framework = framework
        self.names = {"m": framework.xp, "nn": nn, **sizes}
        self._operands: dict[str, Array] = {}

    @abstractmethod
    def convert(self, values: Any, has_channels: bool) -> Array: ...

    @abstractmethod
    def place(self, layer: Any) -> Any: ...

    @abstractmethod
    def with_gradient(
        self, call: Callable[..., Any], layer: Any, operands: list[Array]
    ) -> Callable[[], Any]:
        """Gives the first result and the gradients, for that result as the cotangent."""

    def operand(self, name: str) -> Array:
        if name not in self._operands:
            rng = np.random.default_rng(list(name.encode()))
            # Of a prime length, so that no two rows are alike.
            pool = rng.standard_normal(262_139, np.float32)
            drawn = {"np": np, "rng": rng, "normal": lambda *shape: np.resize(pool, shape)}
            has_channels = name in TABLE["channels_last"]
            expression = TABLE["channels_last" if has_channels else "operands"][name]
            self._operands[name] = self.convert(eval(expression, self.names | drawn), has_channels)
            self.framework.finish(self._operands[name])
        return self._operands[name]

    def prepare(self, name: str, has_gradient: bool) -> Callable[[], Any]:
        row = ROWS[name]
        expression = row.calls[self.side]
        words = dict.fromkeys(re.findall(r"(?<![.\w])\w+(?!=)\b", expression))
        given = {
            word: self.operand(word)
            for word in words
            if word in TABLE["operands"] | TABLE["channels_last"]
        }
        varied = [word for word, x in given.items() if "float" in str(x.dtype)]
        call = eval(f"lambda f, {', '.join(varied)}: {expression}", self.names | given)
        layer = self.place(eval(row.layers[self.side], self.names)) if row.layers else None
        operands = [given[word] for word in varied]
        compute = (
            self.with_gradient(call, layer, operands)
            if has_gradient
            else lambda: call(layer, *operands)
        )

        def run() -> Any:
            self.framework.finish(result := compute())
            return result

        return run

    def magnitude(self, result: Any) -> float:
        """Of the last array of a result, whatever its layout. It catches work that was skipped."""
        while isinstance(result, list | tuple):
            result = result[-1]
        whole = abs(result) if "complex" in str(result.dtype) else result
        return float(abs(self.framework.cast(whole, self.framework.float32)).sum())


def _first(result: Any) -> Array:
    return result[0] if isinstance(result, list | tuple) else result


class Ferrule(Bench):
    side = 0

    def convert(self, values: Any, has_channels: bool) -> Array:
        mx = self.framework.xp
        return mx.array(values, {"int64": mx.int32, "float64": mx.float64}.get(values.dtype.name))

    def place(self, layer: Any) -> Any:
        self.framework.finish(layer.parameters())
        return layer

    def with_gradient(
        self, call: Callable[..., Any], layer: Any, operands: list[Array]
    ) -> Callable[[], Any]:
        mx, utils = self.framework.xp, importlib.import_module("ferrule.utils")
        weights = (
            dict(utils.tree_flatten(layer.trainable_parameters())) if layer is not None else {}
        )

        def function(*arrays: Array) -> Array:
            if weights:
                layer.update(utils.tree_unflatten(list(zip(weights, arrays, strict=False))))
            return _first(call(layer, *arrays[len(weights) :]))

        primals = [*weights.values(), *operands]
        self.framework.finish(cotangent := function(*primals))
        return lambda: mx.vjp(function, primals, [cotangent])


class Torch(Bench):
    side = 1

    def convert(self, values: Any, has_channels: bool) -> Array:
        """Channels stay last in memory, which is PyTorch's faster layout too."""
        x = self.framework.floats(values)
        return x.movedim(-1, 1) if has_channels else x

    def place(self, layer: Any) -> Any:
        return layer.to(self.names["here"]).requires_grad_(False)

    def with_gradient(
        self, call: Callable[..., Any], layer: Any, operands: list[Array]
    ) -> Callable[[], Any]:
        leaves = [x.detach().requires_grad_() for x in operands]
        primals = [*(layer.requires_grad_().parameters() if layer is not None else []), *leaves]
        cotangent = _first(call(layer, *leaves)).detach()

        def compute() -> Any:
            result = _first(call(layer, *leaves))
            return result.detach(), self.framework.xp.autograd.grad(result, primals, cotangent)

        return compute


def open_bench(name: str, device: str, size: str) -> Bench:
    framework = frameworks.open_framework(name, device)
    sizes = TABLE["sizes"][device][size]
    if name == "ferrule":
        return Ferrule(framework, sizes, importlib.import_module("ferrule.nn"))
    torch = framework.xp
    torch.backends.cudnn.allow_tf32 = False
    place = "cuda" if device == "gpu" else "cpu"
    return Torch(framework, sizes | {"F": torch.nn.functional, "here": place}, torch.nn)
