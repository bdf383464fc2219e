"""Greedy decoding."""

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
) -> Iterator[int]:
    """Yields the most likely token at each step.

    It ends before a token in `stop`, after `max_tokens`, or when the model's context is full. A
    step is queued before the token of the one before it is read, so the device does not wait for
    Python; `cache` may therefore hold one token more than was yielded.
    """
    if cache is None:
        cache = model.new_cache(min(len(prompt) + max_tokens, model.context_length))
    if max_tokens <= 0:
        return
    queued = mx.argmax(process_prompt(model, prompt, cache), axis=-1)
    mx.async_eval(queued)
    # The last token is never fed back, so it needs no position.
    count = min(max_tokens, model.context_length - cache.length + 1)
    for index in range(count):
        current = queued
        if index + 1 < count:
            queued = mx.argmax(model(current, cache), axis=-1)
            mx.async_eval(queued)
        token = int(current.item())
        if token in stop:
            return
        yield token
