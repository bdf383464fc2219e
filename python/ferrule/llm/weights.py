"""Hands a checkpoint's tensors to a model, checked against the shapes that its config implies."""

from collections.abc import Collection

import ferrule.core as mx
from ferrule.llm.config import Config
from ferrule.llm.errors import ModelError
from ferrule.llm.matrices import Dense, Format, Matrix, Quantized

DTYPES = {"float32": mx.float32, "float16": mx.float16, "bfloat16": mx.bfloat16}
_HEAD = "lm_head"


def _unprefixed(name: str) -> str:
    """A model that was saved without its head has no prefix."""
    return name.removeprefix("model.").removeprefix("transformer.")


def _name_of(dtype: mx.Dtype) -> str:
    return str(dtype).rpartition(".")[2]


class Weights:
    """Nothing here evaluates, so a tensor that no layer takes is never read."""

    def __init__(
        self,
        tensors: dict[str, mx.array],
        source: str,
        dtype: mx.Dtype | None,
        stored: Config | None = None,
        bits: int | None = None,
    ) -> None:
        """`stored` says how the checkpoint is quantized. With `bits`, the other matrices are."""
        self._tensors = {_unprefixed(name): tensor for name, tensor in tensors.items()}
        self._source = source
        self._stored = stored
        self._bits = bits
        self._own_formats = {
            _unprefixed(name): Format.read(stored.section(name))
            for name, value in (stored.values.items() if stored else ())
            if stored and isinstance(value, dict)
        }
        floats = (tensor.dtype for tensor in tensors.values() if tensor.dtype in DTYPES.values())
        self._asked_dtype = dtype
        self._usual_dtype = next(floats, mx.float32)
        self.taken: list[list[mx.array]] = []
        """For each tensor of the checkpoint, the arrays that it has become."""

    @property
    def dtype(self) -> mx.Dtype:
        """The one asked for, or else that of the first floats taken."""
        return self._usual_dtype if self._asked_dtype is None else self._asked_dtype

    def _checked(self, name: str, shape: tuple[int, ...], dtypes: Collection[mx.Dtype]) -> mx.array:
        tensor = self._tensors.pop(name, None)
        if tensor is None:
            raise ModelError(f"{self._source}: the checkpoint has no tensor {name}")
        if tensor.shape != shape:
            raise ModelError(
                f"{self._source}: {name} has shape {tensor.shape}, but config.json implies {shape}"
            )
        if tensor.dtype not in dtypes:
            raise ModelError(
                f"{self._source}: {name} is stored as {_name_of(tensor.dtype)}, "
                f"but must be one of {', '.join(map(_name_of, dtypes))}"
            )
        return tensor

    def _floats(self, name: str, *shape: int) -> mx.array:
        tensor = self._checked(name, shape, DTYPES.values())
        if self._asked_dtype is None:
            self._asked_dtype = tensor.dtype
        return tensor if tensor.dtype == self.dtype else tensor.astype(self.dtype)

    def take(self, name: str, *shape: int) -> mx.array:
        """The tensor in the model's dtype."""
        return self._keep([self._floats(name, *shape)])[0]

    def _keep(self, parts: list[mx.array]) -> list[mx.array]:
        self.taken.append(parts)
        return parts

    def _is_quantized(self, layer: str, inputs: int) -> bool:
        return f"{layer}.scales" in self._tensors

    def _stored_parts(self, layer: str, outputs: int, inputs: int) -> tuple[list[mx.array], Format]:
        if self._stored is None:
            raise ModelError(f"{self._source}: {layer} has scales, but config.json no quantization")
        form = self._own_formats.get(layer) or Format.read(self._stored)
        groups = (outputs, inputs // form.group_size)
        parts = [self._checked(f"{layer}.weight", (outputs, inputs * form.bits // 32), [mx.uint32])]
        if form.mode == "affine":
            parts += [self._floats(f"{layer}.{name}", *groups) for name in ("scales", "biases")]
        else:
            parts.append(self._checked(f"{layer}.scales", groups, [mx.uint8]))
        return parts, form

    def take_matrix(
        self, layer: str, outputs: int, inputs: int, transposed: bool = False
    ) -> Matrix:
        """With `transposed`, a checkpoint that is not quantized has it as (inputs, outputs)."""
        if self._is_quantized(layer, inputs):
            parts, form = self._stored_parts(layer, outputs, inputs)
        else:
            name = f"{layer}.weight"
            full = (
                self._floats(name, inputs, outputs)
                if transposed
                else self._floats(name, outputs, inputs)
            )
            if self._bits is None or inputs % 32:
                (full,) = self._keep([full])
                return Dense(full.T if transposed else full)
            form = Format(32 if inputs % 64 else 64, self._bits)
            parts = list(mx.quantize(full.T if transposed else full, form.group_size, form.bits))
        return Quantized(self._keep(parts), form, self.dtype)

    def take_embedding(
        self, layer: str, rows: int, width: int, tied: bool
    ) -> tuple[Matrix, Matrix]:
        """The token table and the output head.

        Of a tied pair, a writer may have kept either. If both are stored, each is used: a head that
        was trained apart often keeps its base model's config.
        """
        has_table, has_head = (f"{name}.weight" in self._tensors for name in (layer, _HEAD))
        if tied and not (has_table and has_head):
            table = self.take_matrix(_HEAD if has_head else layer, rows, width)
            return table, table
        return self.take_matrix(layer, rows, width), self.take_matrix(_HEAD, rows, width)
