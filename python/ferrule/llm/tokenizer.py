"""Between text and a model's tokens."""

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from ferrule.llm import chat
from ferrule.llm.config import Config, read_file
from ferrule.llm.errors import ModelError, needs_extra

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
_TAIL = 8
"""More tokens than one character can span."""


def _open(path: Path) -> Any:
    with needs_extra("reading a tokenizer"):
        import tokenizers

    content = read_file(path)
    try:
        tokenizer: Any = tokenizers.Tokenizer.from_str(content.decode("utf-8-sig"))
        # Truncation left in the file from training would cut the prompt short with no word.
        if hasattr(tokenizer, "compile"):  # From tokenizers 1.0 on.
            tokenizer.truncation = tokenizer.padding = None
            return tokenizer.compile()
        tokenizer.no_truncation()
        tokenizer.no_padding()
    except Exception as error:  # tokenizers raises no narrower type.
        raise ModelError(f"{path} is cut off or is not a tokenizer: {error}") from error
    return tokenizer


def _special_tokens(*configs: Config) -> dict[str, str]:
    """Such as `bos_token`. Each is written as a text, or as an object that holds it."""
    tokens = {}
    for config in configs:
        for key, value in config.values.items():
            text = value.get("content") if isinstance(value, dict) else value
            if key.endswith("_token") and isinstance(text, str):
                tokens[key] = text
    return tokens


class Tokenizer:
    """A model's tokenizer, with its chat template and the tokens that end an answer."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        def optional(name: str) -> Config:
            return Config.read(Path(folder, name), optional=True)

        self._tokenizer = _open(Path(folder, "tokenizer.json"))
        settings = optional("tokenizer_config.json")
        self._special_tokens = _special_tokens(optional("special_tokens_map.json"), settings)
        self.chat_template = chat.read_template(Path(folder), settings)

        config = optional("config.json")
        self._start_tokens = config.token_ids("bos_token_id")[:1]
        self.end_tokens = {
            *config.token_ids("eos_token_id"),
            *optional("generation_config.json").token_ids("eos_token_id"),
        }
        named_end = self._tokenizer.token_to_id(self._special_tokens.get("eos_token", ""))
        if named_end is not None:
            self.end_tokens.add(named_end)

    def encode(self, text: str) -> list[int]:
        """Text to be continued. Empty text gives the token that starts a document, if any."""
        return self._encode(text, add_special_tokens=True) or list(self._start_tokens)

    def encode_chat(self, message: str) -> list[int]:
        """A user's message to be answered."""
        if not self.chat_template:
            raise ModelError("the model has no chat template")
        text = chat.render(self.chat_template, message, self._special_tokens)
        return self._encode(text, add_special_tokens=False)

    def _encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ModelError("the prompt is not valid UTF-8") from error
        return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(tokens), skip_special_tokens=False))

    def stream(self, tokens: Iterable[int], after: Sequence[int] = ()) -> Iterator[str]:
        """Yields the text that `tokens` add to `after`, as soon as its characters are whole.

        Some tokenizers drop the space that starts a text, so each piece is decoded behind the one
        before it. Looking back no further keeps the time linear in the length.
        """
        before = list(after)
        pending: list[int] = []
        for token in tokens:
            pending.append(token)
            if not self.decode(pending[-_TAIL:]).endswith(_INCOMPLETE):
                yield self._added_text(before, pending)
                before, pending = pending, []
        if pending:
            yield self._added_text(before, pending)

    def _added_text(self, before: list[int], tokens: list[int]) -> str:
        return self.decode(before + tokens)[len(self.decode(before)) :]
