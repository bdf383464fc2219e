"""Generate text with a Hugging Face model or a folder that holds one."""

import argparse
import contextlib
import fcntl
import io
import math
import sys
import termios
import time
from collections.abc import Iterable, Iterator
from typing import TextIO

import ferrule.core as mx
from ferrule import llm, memory
from ferrule.cli import mlx_lm
from ferrule.cli.common import SIZE_HELP, add_spill_arguments, complain, read_size, set_spill
from ferrule.core import _runtime
from ferrule.llm.errors import UnknownArchitectureError
from ferrule.llm.matrices import BITS
from ferrule.llm.weights import DTYPES


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a count of tokens")
    return int(text)


def _temperature(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text} is not a finite number from 0 up")
    return float(text)


def _seed(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**64:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 0 to 2**64 - 1")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a folder, or a name such as openai-community/gpt2")
    add("--prompt", metavar="TEXT", help="by default what is piped in; - reads a terminal too")
    add("--max-tokens", type=_count, default=256, metavar="N", help="at most this many (256)")
    add("--dtype", choices=DTYPES, help="compute in this dtype, not the checkpoint's")
    add("--quantize", type=int, choices=BITS, metavar="BITS", help="bits a weight: 2 to 6, or 8")
    add(
        "--temperature", type=_temperature, default=0.0, metavar="T", help="sample; 0 is greedy (0)"
    )
    add("--seed", type=_seed, metavar="N", help="for sampling; by default a new one")
    add("--raw", action="store_true", help="continue the prompt, with no chat template")
    add("--memory-limit", metavar="SIZE", help=f"the device's hard limit, {SIZE_HELP}")
    add_spill_arguments(parser)
    add("--dry-run", action="store_true", help="print the memory that it would need, and stop")
    add("--context", type=_count, metavar="N", help="for --dry-run, in tokens; by default the most")
    add("--device", help="cpu, gpu or cuda:1; by default the best one present")


class _Meter:
    """Notes when the tokens that pass through it arrive."""

    def __init__(self) -> None:
        self.count = 0
        self.start = self.first = self.last = time.perf_counter()

    def watch(self, tokens: Iterable[int]) -> Iterator[int]:
        for token in tokens:
            self.last = time.perf_counter()
            if self.count == 0:
                self.first = self.last
            self.count += 1
            yield token


def _rate(tokens: int, seconds: float) -> str:
    return f", {tokens / seconds:.1f} tokens/s" if tokens > 0 and seconds > 0 else ""


def _report(prompt: str, generation: str, note: str) -> None:
    print(
        f"Prompt: {prompt}\nGeneration: {generation}\n"
        f"Peak memory: {memory.format_size(memory.peak_memory())} on "
        f"{_runtime.device_name(mx.default_device())} ({note})",
        file=sys.stderr,
    )


def _report_own(model: llm.Model, prompt_length: int, meter: _Meter, max_tokens: int) -> None:
    # The first token's time is the prompt's.
    prompt_rate = _rate(prompt_length, meter.first - meter.start)
    decode_rate = _rate(meter.count - 1, meter.last - meter.first)
    is_full = meter.count < max_tokens and prompt_length + meter.count > model.context_length
    ending = f" (stopped: the context of {model.context_length} tokens is full)" if is_full else ""
    _report(
        f"{prompt_length} tokens{prompt_rate}",
        f"{meter.count} tokens{decode_rate}{ending}",
        f"weights: {memory.format_size(model.nbytes)}",
    )


def _write(pieces: Iterable[str]) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    started = False
    try:
        for piece in pieces:
            started = True
            print(piece, end="", flush=True)
    finally:
        if started:
            print(flush=True)


def _prompt_source(prompt: str | None) -> TextIO:
    """Standard input is not read if there is a prompt, so an idle pipe holds nothing up."""
    is_piped = sys.stdin is not None and not sys.stdin.isatty()
    if prompt not in (None, "-"):
        with contextlib.suppress(OSError):  # Such as /dev/null, which cannot say what it holds.
            if is_piped and any(fcntl.ioctl(sys.stdin, termios.FIONREAD, bytes(4))):
                complain("standard input is not read, as --prompt is given")
        return io.StringIO(prompt)
    if is_piped or (prompt == "-" and sys.stdin is not None):
        # Bytes that are not UTF-8 are left for the tokenizer to refuse.
        stream = open(sys.stdin.fileno(), "rb", closefd=False)  # noqa: SIM115
        if prompt == "-" or stream.peek(1):
            return io.TextIOWrapper(stream, "utf-8", "surrogateescape", newline="")
    return io.StringIO("" if prompt == "-" else "Hello!")


def _dry_run(options: argparse.Namespace) -> int:
    folder = llm.find_model(options.model, weights=False)
    needs = llm.predict_needs(folder, options.context, DTYPES.get(options.dtype), options.quantize)
    size, prediction = memory.format_size, needs.prediction
    verdict = "It fits." if prediction.fits else "It does not fit."
    if not prediction.fits and not memory.is_spilling():
        verdict += " Try a shorter --context, --quantize, or --spill."
    print(
        f"Weights:  {size(needs.weights)}\n"
        f"KV cache: {size(needs.cache)} for {needs.context} tokens\n"
        f"Peak:     {size(prediction.peak)} on {_runtime.device_name(mx.default_device())}\n"
        f"Limit:    {size(memory.stats().memory_limit)}\n{verdict}"
    )
    return 0 if prediction.fits else 1


def _generate_with_mlx_lm(options: argparse.Namespace, lack: UnknownArchitectureError) -> int:
    mlx_lm.import_mlx_lm("utils", f"{lack}. Any other")
    last = None

    def pieces() -> Iterator[str]:
        nonlocal last
        for last in mlx_lm.generate(
            options, _prompt_source(options.prompt).read().removeprefix("\ufeff")
        ):
            yield last.text

    _write(pieces())
    if last is not None:
        _report(
            f"{last.prompt_tokens} tokens, {last.prompt_tps:.1f} tokens/s",
            f"{last.generation_tokens} tokens, {last.generation_tps:.1f} tokens/s",
            "by mlx-lm",
        )
    return 0


def main(options: argparse.Namespace) -> int:
    if options.device is not None:
        mx.set_default_device(_runtime.parse_device(options.device))
    device = mx.default_device()
    if options.memory_limit is not None:
        memory.set_memory_limit(read_size("--memory-limit", options.memory_limit, device))
    set_spill(options)
    if options.dry_run:
        return _dry_run(options)
    if options.context is not None:
        raise ValueError("--context is only for --dry-run")

    dtype = DTYPES.get(options.dtype)
    try:
        folder = llm.find_model(options.model)
        # Mapped weights give the first token soonest, and this process has nothing to lose.
        model = llm.load_model(folder, dtype, lazy=True, bits=options.quantize, mapped=True)
    except UnknownArchitectureError as lack:
        return _generate_with_mlx_lm(options, lack)
    tokenizer = llm.Tokenizer(folder)
    is_chat = bool(tokenizer.chat_template) and not options.raw
    source = _prompt_source(options.prompt)
    prompt = tokenizer.encode_prompt(source, model.context_length, is_chat=is_chat)
    model.check_prompt(prompt)

    limit = memory.stats().memory_limit
    if model.nbytes > limit and not memory.is_spilling():
        raise MemoryError(
            f"out of memory: the weights take {memory.format_size(model.nbytes)}, but the memory "
            f"limit is {memory.format_size(limit)}. Raise --memory-limit, add --spill, or use a "
            "smaller model."
        )
    if device == mx.gpu and mx.metal.is_available() and not memory.is_spilling():
        # Otherwise macOS lets go of the weights between tokens.
        memory.set_wired_limit(mx.device_info()["max_recommended_working_set_size"])
    model.load_weights()

    meter = _Meter()
    tokens = llm.generate(
        model,
        prompt,
        options.max_tokens,
        tokenizer.end_tokens,
        temperature=options.temperature,
        seed=options.seed,
    )
    _write(tokenizer.stream(meter.watch(tokens), after=[] if is_chat else prompt))
    _report_own(model, len(prompt), meter, options.max_tokens)
    return 0
