"""What a model and a context need, found with no weights read and no memory taken."""

import json
import math
import os
import tempfile
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple, cast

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
    """Of loading a tensor or of the prompt, whichever takes more."""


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


class _Loaded(Weights):
    """Gives a model arrays that need no converting, as it has them once it is loaded."""

    def __init__(self, like: Weights, *arguments: Any) -> None:
        super().__init__(*arguments)
        parts = (part for each in like.taken for part in each)
        hollow = _hollow_tensors({str(number): part for number, part in enumerate(parts)})
        self._arrays = (hollow[str(number)] for number in range(len(hollow)))

    def _keep(self, parts: list[mx.array]) -> list[mx.array]:
        return super()._keep([next(self._arrays) for _ in parts])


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
        tensors: dict[str, mx.array] = mx.load(file.name, format="safetensors", mapped=True)
    return tensors


def _lazy_models(folder: Path, dtype: mx.Dtype | None, bits: int | None) -> tuple[Model, Model]:
    """One that is yet to be loaded, and one whose weights are in a file as they will be."""
    settings, stored = checkpoint.read_settings(folder), checkpoint.stored_quantization(folder)
    if all((folder / name).is_file() for name in checkpoint.weight_files(folder)):
        tensors = checkpoint.read_tensors(folder, mapped=True)
    else:
        values = Config.read(folder / "config.json").values
        named = values.get("dtype") or values.get("torch_dtype")
        survey = _Survey(DTYPES.get(str(named), mx.float32), stored)
        settings.build(survey)
        tensors = _hollow_tensors(survey.asked)
    arguments = (tensors, str(folder), dtype, stored, bits)
    weights = Weights(*arguments)
    return settings.build(weights), settings.build(_Loaded(weights, *arguments))


def _predict_loading(model: Model) -> Iterator[memory.Prediction]:
    """For each tensor, with the room that the ones before it leave."""
    limit, loaded = memory.stats().memory_limit, 0
    for parts in model.loading_order():
        with memory.limit(max(limit - loaded, 0)):
            prediction = memory.predict(parts)
        yield prediction._replace(peak=prediction.peak + loaded)
        if not memory.is_spilling():
            loaded += sum(part.nbytes for part in parts)


def predict_needs(
    folder: str | os.PathLike[str],
    context: int | None = None,
    dtype: mx.Dtype | None = None,
    bits: int | None = None,
) -> Needs:
    """For `context` tokens, by default the model's most. `folder` needs only its config.json."""
    unloaded, model = _lazy_models(Path(folder), dtype, bits)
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
    predictions = [memory.predict(logits), *_predict_loading(unloaded)]
    worst = max(predictions, key=lambda prediction: (not prediction.fits, prediction.peak))
    return Needs(context, model.nbytes, cache.nbytes, worst)
