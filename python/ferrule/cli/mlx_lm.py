"""What is left to mlx-lm: `chat`, `serve`, and the architectures that `ferrule.llm` lacks."""

import argparse
import contextlib
import importlib
import importlib.util
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import ferrule
import ferrule.core as mx
from ferrule import nn
from ferrule.cli.common import add_memory_arguments, exit_when_a_thread_runs_out, set_memory
from ferrule.llm.hub import refuse_gguf


def import_mlx_lm(name: str, purpose: str) -> ModuleType:
    """One of its modules, on ferrule."""
    if importlib.util.find_spec("mlx_lm") is None:
        raise ValueError(f"{purpose} needs the package mlx-lm. Run: pip install mlx-lm")
    ferrule.stand_in_for_mlx()
    return importlib.import_module(f"mlx_lm.{name}")


@dataclass
class Command:
    """One of mlx-lm's, with the memory flags. It gets all the other arguments."""

    name: str
    module: str
    summary: str
    defaults: tuple[str, ...] = ()

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        parser.usage = "%(prog)s [MODEL] [options]"
        parser.epilog = f"Other options go to mlx-lm: see `mlx_lm.{self.module} --help`."
        add_memory_arguments(parser)
        parser.set_defaults(others=[])

    def main(self, options: argparse.Namespace) -> int:
        arguments = options.others
        if arguments and not arguments[0].startswith("-"):
            refuse_gguf(arguments[0])
            arguments = ["--model", *arguments]
        set_memory(options)
        module = import_mlx_lm(self.module, f"`ferrule {self.name}`")
        sys.argv = [f"ferrule {self.name}", *self.defaults, *arguments]
        exit_when_a_thread_runs_out(lambda: None)
        with contextlib.suppress(EOFError):  # Ctrl-D ends a chat.
            module.main()
        return 0


chat = Command("chat", "chat", "Chat with a language model, by mlx-lm.")
serve = Command(
    "serve",
    "server",
    "Serve language models over an OpenAI-style HTTP API, by mlx-lm.",
    # mlx-lm would let any web page in the user's browser load models and read the answers.
    ("--host", "127.0.0.1", "--allowed-origins", ""),
)


def _load(options: argparse.Namespace) -> tuple[Any, Any]:
    utils = import_mlx_lm("utils", "generating")
    model, tokenizer = utils.load(options.model, lazy=True)
    if options.dtype is not None:
        model.set_dtype(getattr(mx, options.dtype))
    if options.quantize is not None:

        def groups_for(_: str, layer: nn.Module) -> bool | dict[str, int]:
            if not hasattr(layer, "to_quantized") or layer.weight.shape[-1] % 32:
                return False
            return {
                "group_size": 32 if layer.weight.shape[-1] % 64 else 64,
                "bits": options.quantize,
            }

        nn.quantize(model, class_predicate=groups_for)
    return model, tokenizer


def generate(options: argparse.Namespace, prompt: str) -> Iterator[Any]:
    """mlx-lm's responses, one for each token, for the options of `ferrule generate`."""
    model, tokenizer = _load(options)
    tokens = tokenizer.encode(prompt)
    if tokenizer.has_chat_template and not options.raw:
        message = {"role": "user", "content": prompt}
        text = tokenizer.apply_chat_template([message], tokenize=False, add_generation_prompt=True)
        tokens = tokenizer.encode(text, add_special_tokens=False)
    if options.seed is not None:
        mx.random.seed(options.seed)
    if options.max_tokens > 0:
        sampler = import_mlx_lm("sample_utils", "generating").make_sampler(options.temperature)
        stream = import_mlx_lm("generate", "generating").stream_generate
        yield from stream(model, tokenizer, tokens, options.max_tokens, sampler=sampler)
