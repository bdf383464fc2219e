"""What a model and a context need, found with no weights read and no memory taken."""

import json
import math
import os
import tempfile
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple, cast

import ferrule.core as mx
from ferrule import memory
from ferrule.llm import checkpoint
from ferrule.llm.config import Config
from ferrule.llm.decoding import PROMPT_CHUNK
from ferrule.llm.errors import ModelError
from ferrule.llm.matrices import Format
from ferrule.llm.model import Model
from ferrule.llm.weights import DTYPES, Weights

_CODES = {
    mx.float32: "F32",
    mx.float16: "F16",
    mx.bfloat16: "BF16",
    mx.uint32: "U32",
    mx.uint8: "U8",
}


class Needs(NamedTuple):
    """In bytes, for a prompt that fills the context."""

    context: int
    weights: int
    cache: int
    prediction: memory.Prediction


class _Survey(Weights):
    """Notes which tensors a model asks for."""

    def __init__(self, dtype: mx.Dtype, stored: Config | None) -> None:
        super().__init__({}, "", dtype, stored)
        self.asked: dict[str, mx.array] = {}

    def _is_quantized(self, layer: str, inputs: int) -> bool:
        return self._stored is not None and inputs % Format.read(self._stored).group_size == 0

    def _checked(self, name: str, shape: tuple[int, ...], dtypes: Collection[mx.Dtype]) -> mx.array:
        dtype = self.dtype if self.dtype in dtypes else next(iter(dtypes))
        self.asked[name] = mx.zeros(shape, dtype)
        return self.asked[name]


def _hollow_tensors(like: dict[str, mx.array]) -> dict[str, mx.array]:
    """They come from a file that is all one hole, so that they count as a checkpoint's would."""
    entries, end = {}, 0
    for name, tensor in like.items():
        start, end = end, end + tensor.nbytes
        layout = {"shape": tensor.shape, "data_offsets": [start, end]}
        entries[name] = {"dtype": _CODES[tensor.dtype], **layout}
    header = json.dumps(entries).encode()
    header = header.ljust(math.ceil(len(header) / 64) * 64 + 56)
    with tempfile.NamedTemporaryFile(suffix=".safetensors") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(8 + len(header) + end)
        file.flush()
        tensors: dict[str, mx.array] = mx.load(file.name, format="safetensors")
    return tensors


def _lazy_model(folder: Path, dtype: mx.Dtype | None, bits: int | None) -> Model:
    if all((folder / name).is_file() for name in checkpoint.weight_files(folder)):
        return checkpoint.load_model(folder, dtype, lazy=True, bits=bits)
    settings, stored = checkpoint.read_settings(folder), checkpoint.stored_quantization(folder)
    values = Config.read(folder / "config.json").values
    named = values.get("dtype") or values.get("torch_dtype")
    survey = _Survey(DTYPES.get(str(named), mx.float32), stored)
    settings.build(survey)
    return settings.build(Weights(_hollow_tensors(survey.asked), str(folder), dtype, stored, bits))


def predict_needs(
    folder: str | os.PathLike[str],
    context: int | None = None,
    dtype: mx.Dtype | None = None,
    bits: int | None = None,
) -> Needs:
    """For `context` tokens, by default the model's most. `folder` needs only its config.json."""
    model = _lazy_model(Path(folder), dtype, bits)
    context = model.context_length if context is None else context
    if not 1 <= context <= model.context_length:
        raise ModelError(
            f"the context must be of 1 to {model.context_length} tokens, not {context}"
        )
    tokens = mx.zeros((1, min(context, PROMPT_CHUNK)), mx.uint32)
    cache = model.new_cache(context)
    for layer in cache.layers:
        layer.skip(context - tokens.shape[1])
    if not memory.is_spilling():  # All the weights are there before the first token.
        weights = sorted(model.weights, key=lambda weight: -weight.nbytes)
        tokens = cast(mx.array, mx.depends(tokens, weights))
    logits = model.logits(model.hidden_states(tokens, cache)[:, -1:])
    return Needs(context, model.nbytes, cache.nbytes, memory.predict(logits))
