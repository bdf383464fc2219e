"""Between text and a model's tokens."""

import functools
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from ferrule.llm import chat
from ferrule.llm.config import Config, read_file
from ferrule.llm.errors import ModelError, needs_extra

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
_TAIL = 8
"""More tokens than one character can span."""
_PIECE = 1 << 16
"""Characters of a long prompt that are counted at a time."""
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def _listed_tokens(settings: Config) -> list[dict[str, Any]]:
    """Those of `added_tokens_decoder`, as tokenizer.json writes its added tokens."""
    listed, tokens = settings.section("added_tokens_decoder"), []
    for key in listed.values:
        token = listed.section(key)
        content = token.values.get("content")
        if not key.isdecimal() or not isinstance(content, str):
            raise listed.invalid(key, "a token with its content, under its id")
        flags = {name: token.flag(name, False) for name in _TOKEN_FLAGS}
        flags["normalized"] = token.flag("normalized", not flags["special"])
        tokens.append({"id": int(key), "content": content, **flags})
    return tokens


def _with_added_tokens(text: str, listed: Sequence[dict[str, Any]]) -> str:
    """The text of a tokenizer.json, with the listed tokens that it lacks."""
    file = json.loads(text)
    added, vocabulary = file.get("added_tokens", []), file["model"]["vocab"]
    known = {token["content"] for token in added}
    missing = [token for token in listed if token["content"] not in known]
    by_id = {token["id"]: token for token in added + missing}
    added = file["added_tokens"] = [by_id[number] for number in sorted(by_id)]
    # The library numbers added tokens in turn, whatever their ids, unless the vocabulary has them.
    if isinstance(vocabulary, dict):
        for token in added:
            vocabulary.setdefault(token["content"], token["id"])
    return json.dumps(file)


def _open(path: Path, listed: Sequence[dict[str, Any]] = ()) -> Any:
    with needs_extra("reading a tokenizer"):
        import tokenizers

    content = read_file(path)
    try:
        text = content.decode("utf-8-sig")
        text = _with_added_tokens(text, listed) if listed else text
        tokenizer: Any = tokenizers.Tokenizer.from_str(text)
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


class _Cuts(NamedTuple):
    """How a piece that is cut from a text may have more tokens than it has within the text."""

    most_tokens: int  # From the tokens at its two ends, which may fall apart into bytes.
    may_drop_spaces: bool  # Whether a token beyond the cut may swallow the white space at its ends.


class Tokenizer:
    """A model's tokenizer, with its chat template and the tokens that end an answer."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        def optional(name: str) -> Config:
            return Config.read(Path(folder, name), optional=True)

        settings = optional("tokenizer_config.json")
        self._path, self._listed = Path(folder, "tokenizer.json"), _listed_tokens(settings)
        self._tokenizer = _open(self._path)
        if any(
            self._encode(token["content"], add_special_tokens=False) != [token["id"]]
            for token in self._listed
        ):
            self._tokenizer = _open(self._path, self._listed)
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

    def encode_prompt(self, source: TextIO, context_length: int, *, is_chat: bool) -> list[int]:
        """`encode_chat` or `encode` of all that `source` has, less a byte order mark.

        A long text is counted in pieces as it is read. At twice `context_length`, it is refused
        with the rest unread.
        """
        encode = self.encode_chat if is_chat else self.encode
        pieces, count = [source.read(_PIECE)], 0
        while len(pieces[-1]) == _PIECE:  # A terminal says only once that it has ended.
            # Each piece is encoded as a whole prompt is, so what that would drop is not counted.
            piece = pieces[-1].strip() if self._cuts.may_drop_spaces else pieces[-1]
            count += max(len(encode(piece)) - len(encode("a")) - self._cuts.most_tokens, 0)
            if count > 2 * context_length:
                raise ModelError(
                    f"the prompt has more than {count} tokens, but the model's context holds only "
                    f"{context_length}"
                )
            pieces.append(source.read(_PIECE))
        return encode("".join(pieces).removeprefix("\ufeff"))

    @functools.cached_property
    def _cuts(self) -> _Cuts:
        file = json.loads(read_file(self._path))
        added = file.get("added_tokens", []) + self._listed
        texts = [word if isinstance(word, str) else word[0] for word in file["model"]["vocab"]]
        texts += [token["content"] for token in added]
        return _Cuts(
            most_tokens=2 * max(len(text.encode()) for text in texts),
            may_drop_spaces=any(token["lstrip"] or token["rstrip"] for token in added),
        )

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
