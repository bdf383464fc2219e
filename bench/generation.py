"""Compares greedy generation in ferrule and transformers, in one run.

    generation.py openai-community/gpt2 HuggingFaceTB/SmolLM2-135M-Instruct
    generation.py --device gpu --dtype float32,bfloat16 gpt2-shape llama-shape

A model is a Hugging Face name, a folder, or a real architecture with seeded weights, which needs no
download: gpt2-shape, smollm2-shape, qwen2-shape or llama-shape. PEER_PYTHON names the interpreter
that has transformers.

Columns: the largest difference of a logit, with both fed transformers' tokens; how many greedy
tokens are the same before the first that differs; tokens a second after the first; ferrule's peak
memory over its weights plus KV cache; and what ferrule did in steady decoding: plans built, kernels
built, caches copied, and requests to the system for memory.

It fails if float32 logits differ by more than 1e-3, or float32 tokens differ. In 16 bits the two
round in different places, and sooner or later part ways.
"""

import argparse
import pickle
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import ferrule
import ferrule.core as mx
import peers
from ferrule import llm, memory
from generation_cases import SHAPES, Case, tokens_per_second

PROMPT = "The history of computing began long before the first electronic machine, when"
WARM_UP_TOKENS = 4
ROW = "{:<24} {:<9} {:>8} {:>7} {:>9} {:>12} {:>7} {:>6}  {}"
TITLES = ("model", "dtype", "logits", "same", "ferrule", "transformers", "ratio", "peak", "steady")


def make_cases(options: argparse.Namespace, scratch: Path) -> list[Case]:
    cases: list[Case] = []
    for name in options.models:
        for dtype in options.dtype.split(","):
            if name in SHAPES:
                folder = scratch / str(len(cases))
                prompt = np.random.default_rng(0).integers(3, 49152, 16).tolist()
            else:
                folder = llm.find_model(name)
                prompt = llm.Tokenizer(folder).encode(PROMPT)
            reference = str(scratch / f"{len(cases)}.npz")
            counts = (options.tokens, options.repeats)
            cases.append(Case(name, dtype, options.device, str(folder), prompt, *counts, reference))
    return cases


def slow_events() -> NDArray[np.int64]:
    counters = ferrule.counters()
    requests = memory.stats().system_allocations
    return np.array(
        [counters.plans_built, counters.kernels_built, counters.update_copies, requests]
    )


def forced_logits(model: llm.Model, prompt: list[int], tokens: list[int]) -> NDArray[np.float32]:
    """The logits before each of `tokens`, a step at a time as in decoding."""
    cache = model.new_cache()
    steps = [prompt, *([token] for token in tokens[:-1])]
    rows = (llm.process_prompt(model, step, cache).astype(mx.float32) for step in steps)
    return np.stack([np.array(row)[0, 0] for row in rows])


def compare(case: Case) -> bool:
    """Prints the case's row, and returns whether it is as accurate as its dtype should be."""
    reference = np.load(case.reference)
    expected = reference["tokens"].tolist()
    memory.clear_cache()
    memory.reset_peak_memory()
    model = llm.load_model(case.folder, getattr(mx, case.dtype))

    cache = model.new_cache(len(case.prompt) + case.token_count)
    tokens, events = [], []
    for token in llm.generate(model, case.prompt, case.token_count, cache=cache):
        tokens.append(token)
        events.append(slow_events())
    peak = memory.peak_memory() / (model.nbytes + cache.nbytes)

    def arrival_times() -> list[float]:
        return [time.perf_counter() for _ in llm.generate(model, case.prompt, case.token_count)]

    ours = tokens_per_second(arrival_times, case.repeats)
    theirs = float(reference["tokens_per_second"])
    difference = np.abs(forced_logits(model, case.prompt, expected) - reference["logits"]).max()
    same = int(np.cumprod(np.equal(tokens, expected)).sum())
    row = ROW.format(
        case.name.rstrip("/").rpartition("/")[2],
        case.dtype,
        f"{difference:.1e}",
        f"{same}/{len(expected)}",
        f"{ours:.1f}",
        f"{theirs:.1f}",
        f"{ours / theirs:.2f}x",
        f"{peak:.3f}",
        " ".join(map(str, events[-1] - events[WARM_UP_TOKENS])),
    )
    print(row, flush=True)
    return case.dtype != "float32" or (difference <= 1e-3 and tokens == expected)


def main() -> str | None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("models", nargs="+")
    parser.add_argument("--device", choices=["cpu", "gpu"], default="cpu")
    parser.add_argument("--dtype", default="float32", help="one, or several with commas")
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--repeats", type=int, default=3, help="timed generations on each side")
    options = parser.parse_args()
    if options.tokens <= WARM_UP_TOKENS or options.repeats < 1:
        parser.error(f"it takes more than {WARM_UP_TOKENS} tokens, and at least one repeat")

    mx.set_default_device(getattr(mx, options.device))
    with tempfile.TemporaryDirectory() as scratch:
        cases = make_cases(options, Path(scratch))
        script = Path(__file__).with_name("generation_transformers.py")
        peer = subprocess.run(
            [peers.interpreter("transformers"), script],
            input=pickle.dumps(cases),
            env=peers.environment("transformers"),
        )
        if peer.returncode != 0:
            return "transformers did not run"
        print(ROW.format(*TITLES))
        wrong = [case.name for case in cases if not compare(case)]
    return f"ferrule disagrees with transformers on: {', '.join(wrong)}" if wrong else None


if __name__ == "__main__":
    sys.exit(main())
