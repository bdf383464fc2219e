"""Chat templates. They come with the download, so they run in Jinja's sandbox."""

import json
import re
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

from ferrule.llm.config import Config, read_file
from ferrule.llm.errors import ModelError, needs_extra

# transformers' own tag, which marks the answers for training and changes no text.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")


def read_template(folder: Path, tokenizer_config: Config) -> str | None:
    """transformers 5 writes a file of its own; 4 wrote a text, or a list of named ones."""
    path = folder / "chat_template.jinja"
    if path.exists():
        try:
            return read_file(path).decode("utf-8-sig")
        except UnicodeDecodeError as error:
            raise ModelError(f"{path} is not UTF-8: {error}") from error
    template = tokenizer_config.values.get("chat_template")
    if template is None or isinstance(template, str):
        return template
    for entry in template if isinstance(template, list) else []:
        match entry:
            case {"name": "default", "template": str(text)}:
                return text
    raise tokenizer_config.invalid("chat_template", "a text, or a list with one named default")


def _raise_exception(message: str) -> NoReturn:
    raise ValueError(message)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes for HTML, which is not what models were trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def render(template: str, message: str, special_tokens: Mapping[str, str]) -> str:
    """A conversation of one user's message, up to where the answer begins."""
    with needs_extra("a chat template"):
        from jinja2.sandbox import ImmutableSandboxedEnvironment

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _to_json
    source = _GENERATION_TAG.sub(
        lambda tag: tag[1] + ("endif" if tag[2] else "if true") + tag[3], template
    )
    try:
        return environment.from_string(source).render(
            messages=[{"role": "user", "content": message}],
            add_generation_prompt=True,
            tools=None,
            documents=None,
            raise_exception=_raise_exception,
            strftime_now=time.strftime,
            **special_tokens,
        )
    except Exception as error:  # A template is a program, and can fail in any way.
        raise ModelError(f"the model's chat template failed: {error} (--raw skips it)") from error
