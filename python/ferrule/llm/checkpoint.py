"""Turns a folder, as transformers writes it, into a model."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

import ferrule.core as mx
from ferrule.llm.config import Config
from ferrule.llm.errors import ModelError, UnknownArchitectureError
from ferrule.llm.gpt2 import Gpt2Settings
from ferrule.llm.llama import LlamaSettings
from ferrule.llm.model import Model
from ferrule.llm.weights import Weights

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"


class Settings(Protocol):
    def build(self, weights: Weights) -> Model: ...


_ARCHITECTURES: dict[str, Callable[[Config], Settings]] = {
    "gpt2": Gpt2Settings.read,
    "llama": LlamaSettings.read,
    "qwen2": LlamaSettings.read,
}


def read_settings(folder: Path) -> Settings:
    """Everything that can be checked without the weights."""
    config = Config.read(folder / "config.json")
    kind = config.values.get("model_type")
    if isinstance(kind, str) and kind not in _ARCHITECTURES:
        wanted = f"one that ferrule supports: {', '.join(_ARCHITECTURES)}"
        raise UnknownArchitectureError(str(config.invalid("model_type", wanted)))
    read = _ARCHITECTURES[config.choice("model_type", _ARCHITECTURES)]
    if not config.values.get("quantization"):
        config.refuse("quantization_config", "weights that are quantized other than by MLX")
    return read(config)


def stored_quantization(folder: Path) -> Config | None:
    config = Config.read(folder / "config.json")
    return config.section("quantization") if config.values.get("quantization") else None


def weight_files(folder: Path) -> list[str]:
    """The names of the files that should hold the weights, whether or not they are there."""
    if (folder / SINGLE_FILE).exists() or not (folder / INDEX_FILE).exists():
        return [SINGLE_FILE]
    index = Config.read(folder / INDEX_FILE)
    names = index.section("weight_map").values.values()
    if not names or any(not isinstance(name, str) or Path(name).name != name for name in names):
        raise index.invalid("weight_map", "a map from tensors to files in the same folder")
    return sorted(set(names))


def read_tensors(folder: Path, mapped: bool) -> dict[str, mx.array]:
    tensors: dict[str, mx.array] = {}
    for name in weight_files(folder):
        path = folder / name
        if not path.is_file():
            hint = "; only safetensors checkpoints can be loaded" if name == SINGLE_FILE else ""
            raise ModelError(f"{path} is missing{hint}")
        try:
            tensors |= mx.load(path, format="safetensors", mapped=mapped)
        except (RuntimeError, ValueError) as error:
            raise ModelError(str(error)) from error
    return tensors


def load_model(
    folder: str | os.PathLike[str],
    dtype: mx.Dtype | None = None,
    *,
    lazy: bool = False,
    bits: int | None = None,
    mapped: bool = False,
) -> Model:
    """The model in `folder`, on the default device, in `dtype` or else the checkpoint's own.

    With `mapped`, as for `load`, nothing may write to the files while the model lives.

    With `lazy`, the weights are read when they are first evaluated. With `bits`, the matrices that
    are not quantized yet are, in groups of 64 or 32 if that divides their rows.
    """
    folder = Path(folder)
    settings, stored = read_settings(folder), stored_quantization(folder)
    model = settings.build(Weights(read_tensors(folder, mapped), str(folder), dtype, stored, bits))
    if not lazy:
        model.load_weights()
    return model
