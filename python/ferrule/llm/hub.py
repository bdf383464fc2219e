"""Finds a model's folder, and downloads it from Hugging Face if it has to."""

import glob
import os
from pathlib import Path

from ferrule.llm.checkpoint import INDEX_FILE, read_settings, weight_files
from ferrule.llm.errors import ModelError, needs_extra

_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    INDEX_FILE,
]


def refuse_gguf(name: str) -> None:
    """For a file, a folder or a Hugging Face model that has GGUF files and no config."""
    path = Path(os.path.expanduser(name))
    is_gguf = name.lower().endswith("gguf") or (path.is_dir() and any(path.glob("*.gguf")))
    if is_gguf and not (path / "config.json").exists():
        raise ModelError(
            f"{name} is in GGUF, which cannot be run. Give a folder or a Hugging Face model with "
            "config.json and safetensors weights, plain or quantized by mlx-lm"
        )


def find_model(name: str | os.PathLike[str], *, weights: bool = True) -> Path:
    """The folder of that name, or else the Hugging Face model of that name.

    A model that is whole in Hugging Face's cache is used as it is, with no network. Without
    `weights`, only its small files are downloaded.
    """
    name = os.fspath(name)
    refuse_gguf(name)
    path = Path(os.path.expanduser(name))
    if name and path.is_dir():
        return path
    if path.is_file():
        raise ModelError(f"{name} is a file; give the model's folder, which holds config.json")
    with needs_extra(f"there is no folder {name!r}, and downloading a model"):
        from huggingface_hub import errors, try_to_load_from_cache
    try:
        config = try_to_load_from_cache(name, "config.json")
    except errors.HFValidationError as error:
        raise ModelError(f"there is no folder {name!r}") from error
    if isinstance(config, str) and _is_whole(Path(config).parent):
        return Path(config).parent
    return _download(name) if weights else _fetch(name, _SMALL_FILES, revision=None)


def _is_whole(folder: Path) -> bool:
    return all((folder / file).is_file() for file in ("tokenizer.json", *weight_files(folder)))


def _download(name: str) -> Path:
    # The weights come last: none are fetched for a model that cannot run, and a download that has
    # them all has everything.
    folder = _fetch(name, _SMALL_FILES, revision=None)
    read_settings(folder)
    return _fetch(name, weight_files(folder), revision=folder.name)


def _fetch(name: str, files: list[str], revision: str | None) -> Path:
    from huggingface_hub import errors, snapshot_download

    patterns = [glob.escape(file) for file in files]
    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=patterns))
    except errors.GatedRepoError as error:
        raise ModelError(
            f"{name} is gated: ask for access on its Hugging Face page, then run `hf auth login`"
        ) from error
    except errors.RepositoryNotFoundError as error:
        raise ModelError(
            f"{name} is neither a folder nor a model on Hugging Face (for a private one, run "
            "`hf auth login`)"
        ) from error
    except Exception as error:  # The client's HTTP library, and so its errors, vary by version.
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise ModelError(f"{name} is not a folder, and could not be downloaded: {cause}") from error
