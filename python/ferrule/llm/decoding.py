"""Decoding, greedily or by sampling."""

import math
import secrets
from collections.abc import Collection, Iterator, Sequence

import ferrule.core as mx
from ferrule.llm.cache import KVCache
from ferrule.llm.model import Model

PROMPT_CHUNK = 512
"""Tokens. It bounds the temporaries of a long prompt, and is enough to keep a GPU busy."""


def process_prompt(
    model: Model, prompt: Sequence[int], cache: KVCache, chunk: int = PROMPT_CHUNK
) -> mx.array:
    """Adds the prompt to `cache`, and returns the logits that follow it: (1, 1, vocabulary)."""
    model.check_prompt(prompt, cache.length)
    tokens = mx.array([list(prompt)], mx.uint32)
    last_start = (len(prompt) - 1) // chunk * chunk
    for start in range(0, last_start, chunk):
        model.hidden_states(tokens[:, start : start + chunk], cache)
        mx.eval(cache.arrays)
    return model.logits(model.hidden_states(tokens[:, last_start:], cache)[:, -1:])


def generate(
    model: Model,
    prompt: Sequence[int],
    max_tokens: int,
    stop: Collection[int] = (),
    cache: KVCache | None = None,
    temperature: float = 0.0,
    seed: int | None = None,
) -> Iterator[int]:
    """Yields the most likely token at each step, or above a `temperature` of 0 a sampled one.

    It ends before a token in `stop`, after `max_tokens`, or when the model's context is full. A
    step is queued before the token of the one before it is read, so the device does not wait for
    Python; `cache` may therefore hold one token more than was yielded.
    """
    if not 0 <= temperature < math.inf:
        raise ValueError(f"the temperature is {temperature}, but must be finite and not negative")
    key = mx.random.key(secrets.randbits(64) if seed is None else seed)

    def choose(logits: mx.array) -> mx.array:
        nonlocal key
        if temperature == 0:
            return mx.argmax(logits, axis=-1)
        key, own = mx.random.split(key)
        return mx.random.categorical(logits.astype(mx.float32) / temperature, key=own)

    if cache is None:
        cache = model.new_cache(min(len(prompt) + max_tokens, model.context_length))
    if max_tokens <= 0:
        return
    queued = choose(process_prompt(model, prompt, cache))
    mx.async_eval(queued)
    # The last token is never fed back, so it needs no position.
    count = min(max_tokens, model.context_length - cache.length + 1)
    for index in range(count):
        current = queued
        if index + 1 < count:
            queued = choose(model(current, cache))
            mx.async_eval(queued)
        token = int(current.item())
        if token in stop:
            return
        yield token
