"""Layers whose weights are quantized to few bits, in the layouts of `quantize`."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import ferrule.core as mx
from ferrule.nn.layers._arguments import uniform_weights
from ferrule.nn.layers.base import Module
from ferrule.utils import tree_map_with_path

_USUAL = {"affine": (64, 4), "mxfp4": (32, 4), "mxfp8": (32, 8), "nvfp4": (16, 4)}


class _Quantized(Module):
    def __init__(self, group_size: int | None, bits: int | None, mode: str) -> None:
        super().__init__()
        if mode not in _USUAL:
            raise ValueError(f"{type(self).__name__}: mode is {mode!r}, not one of {list(_USUAL)}.")
        self.group_size = group_size or _USUAL[mode][0]
        self.bits = bits or _USUAL[mode][1]
        self.mode = mode

    def _format(self) -> dict[str, Any]:
        return {"group_size": self.group_size, "bits": self.bits, "mode": self.mode}

    def _format_repr(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self._format().items())

    def _set_quantized(self, weight: mx.array) -> None:
        self.weight, self.scales, *biases = mx.quantize(weight, **self._format())
        self.biases = biases[0] if biases else None

    def _sizes(self) -> tuple[int, int]:
        rows, columns = self.weight.shape
        return rows, columns * 32 // self.bits if "scales" in self else columns

    def _never_trained(self) -> Iterable[str]:
        return ("weight",) if "scales" in self else ()

    def _matmul(self, x: mx.array) -> mx.array:
        return mx.quantized_matmul(
            x,
            self["weight"],
            self["scales"],
            self.get("biases"),
            True,
            self.group_size,
            self.bits,
            self.mode,
        )


class QuantizedLinear(_Quantized):
    """`Linear` with a quantized weight. It starts frozen, and passes gradients on, as for LoRA."""

    def __init__(
        self,
        input_dims: int,
        output_dims: int,
        bias: bool = True,
        group_size: int | None = None,
        bits: int | None = None,
        mode: str = "affine",
    ) -> None:
        super().__init__(group_size, bits, mode)
        self._set_quantized(uniform_weights((output_dims, input_dims), input_dims))
        if bias:
            self.bias = mx.zeros((output_dims,))
        self.freeze()

    @classmethod
    def from_linear(
        cls,
        linear_layer: Module,
        group_size: int | None = None,
        bits: int | None = None,
        mode: str = "affine",
    ) -> QuantizedLinear:
        """With that layer's weight quantized, and its bias."""
        outputs, inputs = linear_layer.weight.shape
        layer = cls(inputs, outputs, False, group_size, bits, mode)
        layer._set_quantized(linear_layer.weight)
        if "bias" in linear_layer:
            layer.bias = linear_layer.bias
        return layer

    def _extra_repr(self) -> str:
        outputs, inputs = self._sizes()
        sizes = f"input_dims={inputs}, output_dims={outputs}"
        return f"{sizes}, bias={'bias' in self}, {self._format_repr()}"

    def __call__(self, x: mx.array) -> mx.array:
        return mx.add(self._matmul(x), self["bias"]) if "bias" in self else self._matmul(x)


class QuantizedEmbedding(_Quantized):
    """`Embedding` with a quantized table. Only the rows that are asked for are dequantized."""

    def __init__(
        self,
        num_embeddings: int,
        dims: int,
        group_size: int | None = None,
        bits: int | None = None,
        mode: str = "affine",
    ) -> None:
        super().__init__(group_size, bits, mode)
        self._set_quantized(mx.random.normal((num_embeddings, dims), scale=max(dims, 1) ** -0.5))
        self.num_embeddings = num_embeddings
        self.dims = dims
        self.freeze()

    @classmethod
    def from_embedding(
        cls,
        embedding_layer: Module,
        group_size: int | None = None,
        bits: int | None = None,
        mode: str = "affine",
    ) -> QuantizedEmbedding:
        """With that layer's table quantized."""
        rows, dims = embedding_layer.weight.shape
        layer = cls(rows, dims, group_size, bits, mode)
        layer._set_quantized(embedding_layer.weight)
        return layer

    def _extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.dims}, {self._format_repr()}"

    def __call__(self, x: mx.array) -> mx.array:
        parts = [self[name][x][None] for name in ("weight", "scales", "biases") if name in self]
        codes, scales, *biases = parts
        return mx.dequantize(
            codes, scales, biases[0] if biases else None, **self._format()
        ).squeeze(0)

    def as_linear(self, x: mx.array) -> mx.array:
        """x @ weight.T, for a model whose output shares the table."""
        return self._matmul(x)


class QQLinear(_Quantized):
    """A linear layer, with no bias, that rounds its input to a float mode too.

    In training it uses its weight in full. `eval` quantizes that, and keeps it for `train` to go on
    from. To let go of it, call `quantize`; a layer that is made from one in `eval` mode has none.
    """

    def __init__(
        self,
        input_dims: int,
        output_dims: int,
        group_size: int | None = None,
        bits: int | None = None,
        mode: str = "nvfp4",
    ) -> None:
        super().__init__(group_size, bits, mode)
        self.weight = uniform_weights((output_dims, input_dims), input_dims)

    @classmethod
    def from_linear(
        cls,
        linear_layer: Module,
        group_size: int | None = None,
        bits: int | None = None,
        mode: str = "nvfp4",
    ) -> QQLinear:
        """With that layer's weight, in training if that layer is."""
        if linear_layer.get("bias") is not None:
            raise NotImplementedError("QQLinear: the layer has a bias, which this one cannot have.")
        outputs, inputs = linear_layer.weight.shape
        layer = cls(inputs, outputs, group_size, bits, mode)
        layer.weight = linear_layer.weight
        if not linear_layer.training:
            layer.quantize()
        return layer.train(linear_layer.training)

    def quantize(self) -> None:
        """Quantizes the weight, if it is not quantized, and lets go of the full one."""
        self.__dict__.pop("_full_weight", None)
        if "scales" not in self:
            self._set_quantized(self.weight)

    def dequantize(self) -> None:
        """Gives the layer a full weight again, if it is quantized."""
        if "scales" not in self:
            return
        stored = self.weight, self.pop("scales")
        self.weight = mx.dequantize(*stored, **self._format())
        full = self.__dict__.pop("_full_weight", None)
        if full is not None:  # It is stale if other weights have been loaded since.
            codes, scales = map(mx.array_equal, mx.quantize(full, **self._format()), stored)
            self.weight = mx.where(codes & scales, full, self.weight.astype(full.dtype))

    def _set_training_mode(self, mode: bool) -> None:
        super()._set_training_mode(mode)
        if mode:
            self.dequantize()
        elif "scales" not in self:
            self.__dict__["_full_weight"] = self.weight  # Not an item, so it is not in `state`.
            self._set_quantized(self.weight)

    def _extra_repr(self) -> str:
        outputs, inputs = self._sizes()
        return f"input_dims={inputs}, output_dims={outputs}, {self._format_repr()}"

    def __call__(self, x: mx.array) -> mx.array:
        return mx.qqmm(x, self["weight"], self.get("scales"), **self._format())


def quantize(
    model: Module,
    group_size: int | None = None,
    bits: int | None = None,
    *,
    mode: str = "affine",
    quantize_input: bool = False,
    class_predicate: Callable[[str, Module], bool | dict[str, Any]] | None = None,
) -> None:
    """Replaces the model's layers by what their `to_quantized` gives.

    `class_predicate` gets each leaf module and its path, and gives whether to quantize it, or the
    arguments for that. If any layer fails, none is replaced.
    """
    usual = {"group_size": group_size, "bits": bits, "mode": mode, "quantize_input": quantize_input}

    def convert(path: str, layer: Module) -> Any:
        can = hasattr(layer, "to_quantized")
        choice = class_predicate(path, layer) if class_predicate else can
        if not choice:
            return layer
        if not can:
            raise ValueError(f"quantize: {path} is a {type(layer).__name__}, with no to_quantized.")
        arguments = dict(choice if isinstance(choice, dict) else usual)
        if not arguments.get("quantize_input"):  # Most layers of users' own do not take it.
            arguments.pop("quantize_input", None)
        try:
            return layer.to_quantized(**arguments)
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None

    model.update_modules(
        tree_map_with_path(convert, model.leaf_modules(), is_leaf=Module.is_module)
    )
