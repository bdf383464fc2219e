"""Hands a checkpoint's tensors to a model, checked against the shapes that its config implies."""

import ferrule.core as mx
from ferrule.llm.errors import ModelError

DTYPES = {"float32": mx.float32, "float16": mx.float16, "bfloat16": mx.bfloat16}
_HEAD = "lm_head.weight"


class Weights:
    """Nothing here evaluates, so a tensor that no layer takes is never read."""

    def __init__(self, tensors: dict[str, mx.array], source: str, dtype: mx.Dtype | None) -> None:
        # A model that was saved without its head has no prefix.
        self._tensors = {
            name.removeprefix("model.").removeprefix("transformer."): tensor
            for name, tensor in tensors.items()
        }
        self._source = source
        self._dtype = dtype
        self.taken: list[mx.array] = []

    def take(self, name: str, *shape: int) -> mx.array:
        """The tensor in the model's dtype: the one asked for, or else that of the first taken."""
        tensor = self._tensors.pop(name, None)
        if tensor is None:
            raise ModelError(f"{self._source}: the checkpoint has no tensor {name}")
        if tensor.shape != shape:
            raise ModelError(
                f"{self._source}: {name} has shape {tensor.shape}, but config.json implies {shape}"
            )
        if tensor.dtype not in DTYPES.values():
            raise ModelError(
                f"{self._source}: {name} is stored as {str(tensor.dtype).rpartition('.')[2]}, "
                f"but must be one of {', '.join(DTYPES)}"
            )
        if self._dtype is None:
            self._dtype = tensor.dtype
        if tensor.dtype != self._dtype:
            tensor = tensor.astype(self._dtype)
        self.taken.append(tensor)
        return tensor

    def take_embedding(self, name: str, *shape: int, tied: bool) -> tuple[mx.array, mx.array]:
        """The token table and the output head. Of a tied pair, a writer may have kept either."""
        if tied and name not in self._tensors and _HEAD in self._tensors:
            name = _HEAD
        table = self.take(name, *shape)
        return table, table if tied else self.take(_HEAD, *shape)
